"""A resumed run has the data and the micro-batches of the unbroken one, or loading says that it cannot."""

import io
import random

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.data import DataLoader, Subset, TensorDataset, random_split
from tests.helpers import ROOT, assert_same


def saved(**parts):
    mg.save_checkpoint(file := io.BytesIO(), **parts)
    return io.BytesIO(file.getvalue())


def after_one_batch(loader):
    next(iter(loader))
    return loader


class Files:
    """A data set over names, such as a folder lists them."""

    def __init__(self, names):
        self.names = list(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return (np.float32(len(self.names[index])),)


ROWS = np.arange(100.0)
# Each of these functions makes the data as a script does at its start, from a seed that the checkpoint does not hold.
ORDERS = {
    "random_split": lambda rng: (mg.seed(int(rng.integers(99))), random_split(TensorDataset(ROWS), [80, 20])[0])[1],
    "a subset": lambda rng: Subset(TensorDataset(ROWS), rng.permutation(100)[:80]),
    "a subset of a subset": lambda rng: Subset(Subset(TensorDataset(ROWS), rng.permutation(100)), range(80)),
    "an array that was split by hand": lambda rng: rng.permutation(ROWS)[:80],
    "a shuffled tensor": lambda rng: mg.tensor(rng.permutation(ROWS)),
    "data that is drawn": lambda rng: TensorDataset(rng.normal(size=(80, 3))),
    "files in another order": lambda rng: Files(f"{'x' * n}.png" for n in rng.permutation(40)),
}


@pytest.mark.parametrize("name", ORDERS)
def test_other_data_is_refused_and_the_same_data_goes_on(name):
    def loader_for(seed):
        return DataLoader(ORDERS[name](np.random.default_rng(seed)), batch_size=10, shuffle=True)

    batches = iter(unbroken := loader_for(1))
    next(batches)
    file = saved(loader=unbroken)
    with pytest.raises(mg.CheckpointError, match="another split|other data"):
        mg.load_checkpoint(file, loader=loader_for(2))

    resumed, _ = loader_for(1), file.seek(0)
    mg.load_checkpoint(file, loader=resumed)
    assert [x.tolist() for (x,) in resumed] == [x.tolist() for (x,) in batches]


class Noisy:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return (np.float32(index + self.draw()),)


class OwnOrder:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(6).tolist())

    def __len__(self):
        return 6


FOREIGN = {
    "np.random in a data set": lambda: DataLoader(Noisy(np.random.rand), batch_size=2),
    "random in a data set": lambda: DataLoader(Noisy(random.random), batch_size=2),
    "a sampler's own generator": lambda: DataLoader(ROWS[:6], batch_size=2, sampler=OwnOrder()),
    "a collate_fn": lambda: DataLoader(Noisy(float), batch_size=2, collate_fn=lambda _: (np.random.rand(2),)),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_draws_that_no_checkpoint_holds_are_named(name):
    file = saved(loader=after_one_batch(FOREIGN[name]()))
    with pytest.warns(UserWarning, match="whose state is in no checkpoint"):
        mg.load_checkpoint(file, loader=FOREIGN[name]())


class Stream:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return ((np.float32(x),) for x in self.order)


def test_an_iterable_that_comes_in_another_order_is_reported():
    file = saved(loader=after_one_batch(DataLoader(Stream([1, 2, 3, 4]), batch_size=2)))
    mg.load_checkpoint(file, loader=(resumed := DataLoader(Stream([4, 3, 2, 1]), batch_size=2)))
    with pytest.warns(UserWarning, match="not as it was"):
        list(resumed)


@pytest.mark.parametrize(
    "make", [np.asarray, mg.tensor, lambda x: mg.tensor(x, "float64"), lambda x: mg.tensor(x)[::-1]]
)
def test_a_loader_sees_its_data_refilled(make):
    data = make(np.zeros(4, "float32"))
    loader, step = DataLoader(data, batch_size=2), mg.jit(lambda x: x.sum())
    for value in range(5):
        data[:] = value
        assert [x.tolist() for (x,) in loader] == [[value] * 2] * 2
        assert step.for_each(loader).tolist() == [2 * value] * 2


def test_random_split_gives_whole_shares_exactly():
    for percent in range(1, 100):
        parts = random_split(TensorDataset(ROWS), [percent / 100, (100 - percent) / 100])
        assert [len(part) for part in parts] == [percent, 100 - percent]


# Accumulators


def a_run():
    """The weight is 1, and the gradient of a micro-batch is its one number."""
    model = nn.Linear(1, 1, bias=False)
    model.weight.assign(1)
    loader = DataLoader(Subset(TensorDataset(np.arange(6.0)[:, None]), [5, 1, 4, 2]), batch_size=1)
    parts = {"model": model, "optimizer": optim.SGDConfig().init(), "loader": loader}
    return parts | {"accumulator": optim.GradientsAccumulator()}


def take_micro_batches(parts, wrap=lambda f: f, most=None):
    model = parts["model"]
    add = wrap(lambda x: parts["accumulator"].accumulate(model, model(x).sum().backward(), weight=1))
    for count, (x,) in enumerate(parts["loader"], 1):
        add(x)
        if count == most:
            break


def assert_ends_with_the_mean_gradient(parts):
    parts["optimizer"].step(0.25, parts["model"], parts["accumulator"].grads())
    assert_same(parts["model"].weight, np.float32([[1 - 0.25 * (5 + 1 + 4 + 2) / 4]]))


def test_a_checkpoint_between_micro_batches_keeps_them(run):
    take_micro_batches(first := a_run(), run, most=3)
    take_micro_batches(resumed := a_run(), run, most=1)  # the load must replace what this accumulates
    mg.load_checkpoint(saved(**first), **resumed)
    take_micro_batches(resumed, run)
    assert_ends_with_the_mean_gradient(resumed)


def test_version_1_with_an_accumulator_and_notes_on_the_data_still_opens():
    """The stored file is a checkpoint of `a_run`, saved after two micro-batches."""
    path = ROOT / "tests/formats/checkpoint-v1-between-steps.safetensors"
    mg.load_checkpoint(path, **(resumed := a_run()))
    take_micro_batches(resumed)
    assert_ends_with_the_mean_gradient(resumed)
    with pytest.raises(mg.CheckpointError, match="another split"):
        mg.load_checkpoint(path, loader=DataLoader(Subset(TensorDataset(ROWS[:6, None]), [0, 1, 2, 3]), batch_size=1))


def test_an_accumulator_that_is_left_out_is_missed():
    take_micro_batches(parts := a_run(), most=2)
    without = {key: value for key, value in parts.items() if key != "accumulator"}
    with pytest.warns(UserWarning, match="accumulator="):
        saved(**without)
    with pytest.raises(mg.CheckpointError, match="pass accumulator= too"):
        mg.load_checkpoint(saved(**parts), **without)

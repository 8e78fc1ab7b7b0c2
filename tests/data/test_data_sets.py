"""Loaders over data sets, iterables, samplers and memory maps."""

import collections
import dataclasses
import itertools
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import minigrad as mg
from minigrad.capture.cached_trace import CachedTrace
from minigrad.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler, pad_sequence, random_split
from tests.helpers import assert_close, assert_same, leaf, peer


class Made:
    """It makes up an item for any index, so only its length says where it ends."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        return self.make(index)


class Shuffled:
    """An iterable that draws as it starts, and as it goes."""

    def __init__(self, length, make=lambda i: i):
        self.length, self.make = length, make

    def __iter__(self):
        return map(self.make, mg.random.permutation(self.length).tolist())


class Unseeded:
    """A sampler whose order no seed can bring back."""

    def __len__(self):
        return 11

    def __iter__(self):
        return iter(np.random.default_rng().permutation(11))


def noisy(i):
    return i + mg.random.uniform(2), i


def as_lists(batches):
    return mg.tree.map(lambda x: x.tolist() if isinstance(x, mg.Tensor) else x, list(batches))


def test_a_data_set_ends_at_its_length_and_is_read_afresh_on_every_pass():
    reads = itertools.count()
    loader = DataLoader(dataset := Made(4, lambda i: (i, next(reads))), batch_size=3)
    assert as_lists(loader) == [([0, 1, 2], [0, 1, 2]), ([3], [3])]
    dataset.length = 2
    assert (as_lists(loader), len(loader), loader.epoch) == ([([0, 1], [4, 5])], 1, 2)
    assert loader.dataset is dataset


def test_the_overrides_of_a_subclass_of_a_list_or_a_data_set_are_respected():
    class Negated(list):
        def __getitem__(self, i):
            return -super().__getitem__(i)

    class Swapped(TensorDataset):
        def __getitem__(self, i):
            return super().__getitem__(i)[::-1]

    assert as_lists(DataLoader(Negated([1, 2]), batch_size=2)) == [([-1, -2],)]
    assert as_lists(DataLoader(Subset(Swapped([1, 2], [3, 4]), [1]), batch_size=2)) == [([4], [2])]


def test_items_may_be_trees(device):
    Pair, Box = collections.namedtuple("Pair", "box rest"), dataclasses.make_dataclass("Box", ["corner", "gap"])

    def make(i):
        return Pair(Box(np.full(2, i / 2), None), {"ids": [i, 7], "name": f"n{i}", "both": [mg.ones(1), i > 0]})

    ((box, rest),) = batches = list(DataLoader(Made(2, make), batch_size=2, device=device, dtype="float64"))
    assert type(batches[0]) is Pair and box.gap is None and rest["name"] == ["n0", "n1"]
    expected = [np.array([[0, 0], [0.5, 0.5]]), np.array([[0, 7], [1, 7]]), np.ones((2, 1)), np.array([False, True])]
    for got, wanted in zip([box.corner, rest["ids"], *rest["both"]], expected, strict=True):
        assert_same(got, wanted)
        assert got.device == device


@pytest.mark.parametrize(
    ("sources", "batch"),
    [
        ([[(1, 2), (3, 4)]], ([[1, 2], [3, 4]],)),  # it reads as an array
        ([collections.deque([[1, 2], [3, 4]])], ([[1, 2], [3, 4]],)),
        ([[([1, 2], 0), ([3, 4], 1)]], ([[1, 2], [3, 4]], [0, 1])),
        ([[[np.ones(1), 0], [np.ones(1), 1]]], ([[1], [1]], [0, 1])),
        ([[("a", 0), ("b", 1)]], (["a", "b"], [0, 1])),
        ([[{"x": 1, "y": 2}, {"y": 4, "x": 3}]], ({"x": [1, 3], "y": [2, 4]},)),
        ([[collections.UserDict(x=1), collections.UserDict(x=2)]], ({"x": [1, 2]},)),
        ([{0: 5, 1: 6}], ([5, 6],)),
        ([Made(2, lambda i: [i, 2])], ([[0, 2], [1, 2]],)),
        ([Made(2, str)], (["0", "1"],)),
        ([Made(2, lambda i: [i]), np.array([8, 9])], ([[0], [1]], [8, 9])),
        ([zip([1, 2], [3, 4])], ([1, 2], [3, 4])),
        ([Subset(pd.Series([5, 6, 7], index=[2, 1, 0]), [0, -1])], ([5, 7],)),
    ],
)
def test_a_batch_is_always_a_tuple(sources, batch):
    assert as_lists(DataLoader(*sources, batch_size=2)) == [batch]


def test_collate_fn_gets_the_items_as_they_are_and_its_arrays_become_tensors(device):
    def collate(items):
        assert items == [([1, 2], [3, 4]), ([5, 6], [7, 8])]
        return {"x": np.ones(2), "sizes": [2, 2], "text": np.array(["a"])}

    rows = [([1, 2], [3, 4]), ([5, 6], [7, 8])]
    for sources in ([rows], zip(*rows)):
        ((batch,),) = DataLoader(*sources, batch_size=2, collate_fn=collate, device=device)
        assert (batch["x"].dtype, batch["x"].device, batch["sizes"], batch["text"]) == ("float32", device, [2, 2], "a")
    padded = DataLoader([[1], [2, 3], [4]], batch_size=2, collate_fn=pad_sequence)
    assert as_lists(padded) == [([[1, 0], [2, 3]],), ([[4]],)]


def test_pytorchs_data_sets_samplers_and_collation_give_pytorchs_batches():
    torch = peer("torch")
    theirs = torch.utils.data

    class Counting(theirs.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return ((torch.full((2,), i / 2), i) for i in range(5))

    table = theirs.TensorDataset(torch.rand(7, 2), torch.arange(7))
    for dataset, options in [
        (table, {"drop_last": True}),
        (theirs.Subset(table, [5, 1, 3]) + table, {"collate_fn": theirs.default_collate}),
        (table, {"sampler": theirs.SequentialSampler(range(3))}),
        (Counting(), {}),
    ]:
        ours, expected = (kind(dataset, batch_size=2, **options) for kind in (DataLoader, theirs.DataLoader))
        assert len(ours) == len(expected)
        for batch, wanted in zip(ours, expected, strict=True):
            mg.tree.map(assert_same, batch, wanted)
    with pytest.raises(TypeError, match="Pass its .dataset"):
        DataLoader(expected, batch_size=2)


def test_an_iterable_is_read_only_as_far_as_needed_and_an_iterator_only_once():
    endless = DataLoader(itertools.count(), batch_size=2)
    assert [next(iter(endless))[0].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match="no length"):
        len(endless)
    sampled = DataLoader(np.array([5, 6, 7]), batch_size=2, sampler=itertools.cycle([2, 0, 0]))
    assert as_lists(itertools.islice(sampled, 2)) == [([7, 5],), ([5, 7],)]
    once = DataLoader((i for i in range(5)), batch_size=2, drop_last=True)
    assert as_lists(once) == [([0, 1],), ([2, 3],)]
    with pytest.raises(RuntimeError, match="used up"):
        list(once)


def test_our_base_class_ends_a_loop_and_may_be_only_an_iterable():
    class Three(Made, Dataset):
        pass

    class Flow(Dataset):
        def __iter__(self):
            yield from (1, 2)

    assert list(Three(3, float)) == [0, 1, 2]
    assert as_lists(DataLoader(Flow(), batch_size=2)) == [([1, 2],)]


KINDS = {
    "data set": lambda: DataLoader(Made(11, noisy), batch_size=3, shuffle=True),
    "subset": lambda: DataLoader(
        Subset(TensorDataset(np.eye(12, 2), range(12)), range(1, 12)), batch_size=3, shuffle=True
    ),
    "weighted": lambda: DataLoader(Made(5, noisy), batch_size=3, sampler=WeightedRandomSampler(range(5), 11)),
    "sampled arrays": lambda: DataLoader(
        np.eye(5, 2), range(5), batch_size=3, sampler=WeightedRandomSampler(range(5), 11)
    ),
    "unsized sampler": lambda: DataLoader(Made(11, noisy), batch_size=3, sampler=Shuffled(11)),
    "iterable": lambda: DataLoader(Shuffled(11, noisy), batch_size=3),
    "trees": lambda: DataLoader(Made(11, lambda i: ({"x": noisy(i)[0]}, i)), batch_size=3, drop_last=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [1, 4, 6])
@pytest.mark.sampled(every=2)
def test_every_kind_resumes_exactly(tmp_path, kind, stop):
    def go(loader, stop=None):
        seen = []
        while loader.epoch < 3:
            for batch in loader:
                seen.append(as_lists([batch, mg.random.uniform()]))  # a step draws too
                if len(seen) == stop:
                    mg.save_checkpoint(tmp_path / "run", loader=loader)
        return seen

    unbroken = go(KINDS[kind](), stop)
    assert unbroken[0][0] != unbroken[-3 if kind == "trees" else -4][0]  # the passes differ
    mg.load_checkpoint(tmp_path / "run", loader=(loader := KINDS[kind]()))
    assert go(loader) == unbroken[stop:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(11), batch_size=3, sampler=Unseeded()),
        lambda: DataLoader(iter(range(11)), batch_size=3),
    ],
)
def test_a_pass_resumes_with_any_sampler_and_with_a_new_iterator(make):
    next(batches := iter(first := make()))
    (second := make()).load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert as_lists(second) == as_lists(batches)


def test_a_position_that_does_not_fit_is_refused():
    next(iter(loader := DataLoader(range(11), batch_size=3, sampler=Unseeded())))
    with pytest.raises(ValueError, match="sampler=True"):
        DataLoader(range(11), batch_size=3).load_state_dict(loader.state_dict())
    for change in ({"key": [11]}, {"key": 5}, {"served": 5}, {"served": False}):
        with pytest.raises(ValueError, match="not valid"):
            loader.load_state_dict(loader.state_dict() | change)
    start = (once := DataLoader(iter(range(11)), batch_size=3)).state_dict()
    next(iter(once))
    with pytest.raises(ValueError, match="cannot go back"):
        once.load_state_dict(start)


@pytest.mark.slow
def test_for_each_matches_a_python_loop_and_reads_rows_of_arrays_in_stacks(monkeypatch):
    runs, replay_many = collections.Counter(), CachedTrace.replay_many
    monkeypatch.setattr(CachedTrace, "replay_many", lambda *args: (runs.update([kind]), replay_many(*args))[1])
    step = mg.jit(lambda x, y: (mg.tree.leaves(x)[0].sum(1) * y).sum() + mg.random.uniform())
    for kind in KINDS:
        first, second = KINDS[kind](), KINDS[kind]()
        mg.seed(0)
        expected = [step(*batch).item() for batch in first]
        mg.seed(0)
        assert (step.for_each(second).tolist(), second.state_dict()) == (expected, first.state_dict())
    assert set(runs) == {"subset", "sampled arrays"}


@pytest.fixture
def on_disk(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float64", (2000, 500))
    rows[:, 0], rows[1003, 7] = range(2000), np.nan
    return np.load(tmp_path / "x.npy", "r")


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: np.asarray(x)[:, :9], TensorDataset, lambda x: Made(len(x), x.__getitem__)],
    ids=["map", "view", "TensorDataset", "data set"],
)
def test_a_memory_map_is_read_and_checked_batch_by_batch(on_disk, view):
    tracemalloc.start()
    batches = iter(DataLoader(view(on_disk), batch_size=10, sampler=range(980, 1100)))
    assert [next(batches)[0][0, 0].item() for _ in range(2)] == [980, 990]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < on_disk.nbytes / 10
    with pytest.raises(ValueError, match="NaN, first in (row|item) 1003, column 7"):
        next(batches)


def test_for_each_stops_at_the_batch_that_fails_its_check(on_disk):
    count, loader = mg.zeros(()), DataLoader(on_disk[:, :8], batch_size=10)
    with pytest.raises(ValueError, match="row 1003"):
        mg.jit(lambda x: count.assign(count + 1)).for_each(loader)
    assert count.item() == loader.state_dict()["served"] == 100


def test_the_check_for_nan_can_be_turned_off():
    gaps = [1, np.nan]
    for source in (
        gaps,
        pd.Series([1, None], dtype="Int64"),
        TensorDataset(gaps),
        Made(2, gaps.__getitem__),
        set(gaps),
    ):
        ((x,),) = DataLoader(source, batch_size=2, check_nan=False)
        assert_same(np.sort(x.numpy()), np.float32(gaps))
        with pytest.raises(ValueError, match="check_nan=False"):
            list(DataLoader(source, batch_size=2))
    with pytest.raises(ValueError, match="too large"):
        DataLoader([np.nan, np.inf, 1e300], batch_size=2, check_nan=False)


MASKED = np.ma.masked_equal([[1, 2], [3, 4]], 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda: DataLoader(MASKED, batch_size=2),
        lambda: DataLoader(list(MASKED), batch_size=2),
        lambda: DataLoader([[1.0, np.ma.masked]], batch_size=2, check_nan=False),
        lambda: DataLoader(MASKED, batch_size=2, collate_fn=np.stack),
        lambda: list(DataLoader(Subset(MASKED, [1]), batch_size=2)),
        lambda: list(DataLoader([0], batch_size=2, collate_fn=lambda items: MASKED)),
        lambda: TensorDataset(MASKED),
        lambda: pad_sequence(MASKED),
        lambda: WeightedRandomSampler(MASKED[1], 1),
        lambda: mg.tensor(MASKED),
        lambda: mg.tensor([[1.0, np.ma.masked]]),
        lambda: mg.ones(2) * MASKED,
        lambda: mg.ones(5)[MASKED],
        lambda: mg.zeros((2, 2)).assign(MASKED),
        lambda: mg.nn.Linear(2, 1)(MASKED),
        lambda: mg.jit(mg.nn.Linear(2, 1))(MASKED),
        lambda: mg.grad(mg.sum)(MASKED / 2),
        lambda: mg.vmap(mg.sum)(MASKED),
    ],
)
def test_a_mask_is_never_dropped(use):
    with pytest.raises(ValueError, match=r"masked values.*\.filled"):
        use()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            Made(2, lambda i: {"x": np.ones(i + 1)}),
            {},
            r"'x' has shape \(1,\) in item 0, but \(2,\) in item 1.*pad_seq",
        ),
        (Made(2, lambda i: (0,) * (i + 1)), {}, "nested differently in items 0 and 1"),
        (Made(2, lambda i: None if i else 1), {}, "item 1 it is a NoneType"),
        (Made(2, lambda i: 1 if i else None), {}, "nested differently"),
        (Made(2, lambda i: (0, object())), {}, "'1' is not numeric.*collate_fn"),
        (Made(2, lambda i: 1e300), {}, "too large"),
        (Made(2, [0].__getitem__), {}, "reading item 1"),
        (type("Endless", (), {"__getitem__": lambda self, i: i})(), {}, "no __len__"),
        ({"x": [1]}, {}, "Pass its arrays"),
        ("data.csv", {}, "single str"),
        (iter([1]), {"shuffle": True}, "own order"),
        ([1], {"shuffle": True, "sampler": [0]}, "leave out shuffle"),
        ([1], {"sampler": [1]}, "index 1, but there are 1"),
        ([1], {"sampler": [0.5]}, "whole numbers"),
        ([1], {"sampler": [[0]]}, "flat list"),
        ([1], {"sampler": 3}, "iterable of indices"),
        ([1, 2, 3], {"sampler": WeightedRandomSampler([1, 1], 3)}, r"class_weights\[labels\]"),
        ([1], {"collate_fn": lambda items: None}, "returned None"),
    ],
)
def test_bad_data_sets_are_named(source, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        list(DataLoader(source, batch_size=2, **options))


def test_a_tensor_dataset_shows_later_writes_and_keeps_devices(device):
    x = mg.zeros(4, device=device)
    loader = DataLoader(Subset(Subset(TensorDataset(x, [5, 6, 7, 8]), [3, 2, 0]), mg.tensor([2, 0])), batch_size=2)
    x.assign([1, 2, 3, 4])
    assert as_lists(loader) == [([1, 4], [5, 8])] and next(iter(loader))[0].device == device
    assert as_lists([loader.dataset[1]]) == [(4, 8)]
    with pytest.raises(mg.ShapeError, match=r"\[4, 1\]"):
        TensorDataset(x, [1])


@pytest.mark.parametrize("lengths", [[3, 0, 8], [0.8, 0.2], [0.3, 0.3, 0.4], [1 / 3] * 3, [1.0], [11]])
def test_a_split_has_pytorchs_sizes_and_every_item_once(lengths):
    parts = random_split(range(11), lengths)
    assert sorted(items := [item for part in parts for item in part]) == list(range(11)) != items
    mg.seed(0)
    assert random_split(range(11), lengths)[0].indices == parts[0].indices
    assert list(map(len, parts)) == list(map(len, peer("torch").utils.data.random_split(range(11), lengths)))


@pytest.mark.parametrize("lengths", [[3, 3], [0.5, 0.4], [12, -1], [5.5, 5.5], [], ["a"]])
def test_a_split_that_does_not_add_up_is_refused(lengths):
    with pytest.raises(ValueError, match="add up to 11"):
        random_split(range(11), lengths)


def test_weighted_sampling_follows_the_weights():
    counts = np.bincount(list(WeightedRandomSampler(np.array([0, 1, 0, 3, 6, 0]) * 2e307, 20_000)), minlength=6)
    assert_close(counts / 20_000, [0, 0.1, 0, 0.3, 0.6, 0], 0.01)
    assert not counts[[0, 2, 5]].any()
    sampler = WeightedRandomSampler(mg.tensor([1.0, 0.0, 3.0, 6.0]), 2, replacement=False)
    pairs = collections.Counter(tuple(sampler) for _ in range(1000))
    shares = {0: 0.1, 2: 0.3, 3: 0.6}
    expected = {(a, b): shares[a] * shares[b] / (1 - shares[a]) for a, b in itertools.permutations(shares, 2)}
    assert pairs.keys() == expected.keys()
    assert_close([pairs[pair] / 1000 for pair in expected], list(expected.values()), 0.04)


@pytest.mark.parametrize("arguments", [([-1, 2], 1), ([0], 1), ([np.nan], 1), ([[1]], 1), ([1], 0), ([1, 0], 2, False)])
def test_bad_weights_are_refused(arguments):
    with pytest.raises(ValueError, match="weights|num_samples"):
        WeightedRandomSampler(*arguments)


def test_padding_has_the_right_values_and_gradients(run, device):
    def pad(a, b, c):
        out = pad_sequence([a, b, c], -np.inf, multiple_of=4)
        grads = (out.exp() * mg.arange(4, device=device)[:, None]).sum().backward()
        return out, grads[a], grads[c]

    a, b, c = (np.random.default_rng(n).normal(size=(n, 2)) for n in (3, 0, 1))
    expected = np.full((3, 4, 2), -np.inf)
    expected[0, :3], expected[2, :1] = a, c
    got = run(pad)(*(leaf(x, device=device) for x in (a, b, c)))
    for ours, wanted in zip(got, [expected, np.exp(a) * [[0], [1], [2]], 0 * c]):
        assert_close(ours, wanted)


def test_padding_keeps_integers_and_names_what_it_cannot_do():
    assert_same(pad_sequence([[], [1, 2]], 0.0), np.array([[0, 0], [1, 2]]))
    assert_same(pad_sequence(iter([np.uint8([1]), np.uint8([])]), 9), np.uint8([[1], [9]]))
    assert pad_sequence([[], []]).shape == (2, 0)
    mapped = mg.vmap(lambda x: pad_sequence([x, x[:1]]))(mg.tensor([[1, 2], [3, 4]]))
    assert mapped.tolist() == [[[1, 2], [1, 0]], [[3, 4], [3, 0]]]
    for arguments, message in [
        (([],), "at least one"),
        (([[1], [[1]]],), "first axis"),
        (([1, 2],), "first axis"),
        (([[1]], 0.5), "Make them floats"),
        (([[1]], True), "batch always comes first"),
        (([[1]], 0, 0), "multiple_of"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            pad_sequence(*arguments)


def test_a_loader_shows_what_it_holds_and_where_it_is():
    next(iter(loader := DataLoader(np.ones((5, 3)), range(5), batch_size=2, shuffle=True)))
    assert repr(loader) == "DataLoader(arrays of (5, 3) and (5,), batch_size=2, shuffle=True, epoch=0, at batch 1)"
    assert len(loader.dataset) == 5
    assert (
        repr(KINDS["weighted"]()) == "DataLoader(Made of 5 items, batch_size=3, sampler=WeightedRandomSampler, epoch=0)"
    )
    assert repr(KINDS["iterable"]()) == "DataLoader(Shuffled, batch_size=3, epoch=0)"

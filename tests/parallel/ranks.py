"""What each MPI rank runs for test_world.py: `ranks.py FOLDER`. A check that passes leaves a file."""

import doctest
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, parallel
from minigrad.data import DataLoader
from minigrad.parallel import channel
from tests.data.test_data_sets import KINDS, Unseeded
from tests.helpers import assert_close, assert_same
from tests.parallel.problem import CONFIGS, LR, STEPS, X, Y, gradients, new_model, on_one_device, weights

CHECKS = {}


def check(function):
    """Register a function for every rank to run. test_world.py has one test for each."""
    CHECKS[function.__name__] = function
    return function


def from_all_ranks(world, number):
    """Return the list of every rank's `number`."""
    return [world.mean(number, weight=world.rank == rank) for rank in range(world.size)]


def train(world, rule, loader, passes, compile=lambda function: function):
    model, opt = world.broadcast(new_model(seed=world.rank)), CONFIGS[rule].init()
    backward, update = compile(gradients), compile(lambda grads: opt.step(LR, model, grads))
    mg.seed(world.rank)
    for _ in range(passes):
        for x, y in loader:
            update(world.all_reduce(model, backward(model, x, y)[1], weight=len(x)))
    return weights(model)


@check
def uneven_shards_reach_the_full_batchs_weights(world):
    for rule in CONFIGS:
        loader = world.shard(DataLoader(X, Y, batch_size=11, dtype="float64"))
        assert_close(train(world, rule, loader, STEPS), on_one_device(rule), 1e-10)


@check
def shuffled_batches_with_empty_shards_train_as_in_one_process_compiled_or_not(world):
    loader = DataLoader(X, Y, batch_size=10, shuffle=True, dtype="float64")  # the last batch has one row
    mg.seed(0)
    expected = on_one_device("AdamW", [batch for _ in range(STEPS // 2) for batch in loader])
    for compile in (lambda function: function, mg.jit):
        assert_close(train(world, "AdamW", world.shard(loader), STEPS // 2, compile), expected, 1e-10)


@check
def every_kind_of_loader_is_shared_out_row_by_row(world):
    def rows_of_all_ranks(rows):
        places = [from_all_ranks(world, rows[i] if i < len(rows) else -1) for i in range(2)]
        return [row for ranks_rows in zip(*places) for row in ranks_rows if row >= 0]

    for make in KINDS.values():
        mg.seed(0)
        expected = [y.tolist() for _, y in make()]
        mg.seed(world.rank)
        assert [rows_of_all_ranks(y.tolist()) for _, y in world.shard(make())] == expected
    unseeded = world.shard(DataLoader(range(11), batch_size=3, sampler=Unseeded()))
    assert sorted(row for (y,) in unseeded for row in rows_of_all_ranks(y.tolist())) == list(range(11))


@check
def an_empty_share_looks_like_any_other(world):
    items, rows = [{"x": np.ones(2), "name": "a"}], int(world.rank == 0)
    for source in (items, iter(items)):
        ((batch,),) = world.shard(DataLoader(source, batch_size=2))
        assert (batch["x"].shape, batch["name"]) == ((rows, 2), ["a"] * rows)
    padded = world.shard(DataLoader([[1, 2, 3]], batch_size=2, collate_fn=mg.data.pad_sequence))
    assert mg.jit(lambda x: x.sum()).for_each(padded).tolist() == [6 * rows]


@check
def each_rank_may_have_replicas(world):
    model = world.broadcast(new_model())
    ((x, y),) = world.shard(DataLoader(X, Y, batch_size=11, dtype="float64"))
    grads = world.all_reduce(model, parallel.Replicas(model, ["cpu:1", "cpu:2"]).run(gradients, x, y)[1], len(x))
    assert_close(grads[model[0].weight], gradients(model, X, Y)[1][model[0].weight])


@check
def gradients_are_matched_by_path_and_may_be_missing(world):
    names = ["all", "first", "none"][:: -1 if world.rank else 1]  # so the ids and the order differ
    model = {name: mg.ones((2, 3), device=f"cpu:{world.rank}", requires_grad=True) for name in names}
    grads = mg.GradientsParams()
    grads.register(model["all"], mg.arange(6.0, device=f"cpu:{world.rank}").reshape(3, 2).T)
    if world.rank == 0:
        grads.register(model["first"], np.full((2, 3), 8.0))
    mean = world.all_reduce(model, grads, weight=[3, 1, 0][world.rank])
    assert (mean[model["all"]].tolist(), mean[model["first"]].tolist()) == ([[0, 2, 4], [1, 3, 5]], [[6] * 3] * 2)
    assert (mean[model["all"]].dtype, mean[model["all"]].device) == ("float32", f"cpu:{world.rank}")
    assert model["none"] not in mean
    alone = world.all_reduce(model, None if world.rank else grads, weight=world.rank == 0)
    assert alone[model["first"]].tolist() == [[8] * 3] * 2
    assert world.mean([1.0, 5.0, np.nan][world.rank], weight=[3, 1, 0][world.rank]) == 2


@check
def broadcast_copies_buffers_and_separates_the_random_streams(world):
    mg.seed(0)
    model = nn.BatchNorm1d(2)
    model.num_batches_tracked.assign(7 + world.rank)
    model.running_mean.assign(0.5 + world.rank)
    world.broadcast(model)
    assert (model.num_batches_tracked.item(), model.running_mean.tolist()) == (7, [0.5, 0.5])
    draws = from_all_ranks(world, mg.random.uniform())
    mg.seed(0)
    assert (len(set(draws)), draws[0], world.local_rank) == (world.size, mg.random.uniform().item(), world.rank)


@check
def a_run_resumes_in_mid_pass_bit_for_bit(world):
    def go(seed, resume):
        model = world.broadcast(nn.Sequential(new_model(seed), nn.Dropout(0.3)))
        loader = world.shard(DataLoader(X, Y, batch_size=4, shuffle=True, dtype="float64"))
        parts = {"model": model, "optimizer": (opt := CONFIGS["AdamW"].init()), "loader": loader}
        if resume:
            assert world.load_checkpoint("run", **parts) == {"rank": 0}
        while loader.epoch < 3:
            for x, y in loader:
                opt.step(LR, model, world.all_reduce(model, gradients(model, x, y)[1], weight=len(x)))
                if opt.step_count == 4:
                    world.save_checkpoint("run", **parts, extra={"rank": world.rank})
        assert opt.step_count == 9
        return weights(model)

    assert_same(go(0, resume=False), go(1, resume=True))
    assert mg.load_checkpoint("run") == {"rank": 0}


@check
def a_checkpoint_from_one_process_gives_each_rank_its_own_stream(world):
    if world.rank == 0:
        mg.save_checkpoint("single", model=new_model(5))
    world.mean(0)
    world.load_checkpoint("single", model=(model := new_model()))
    assert len(set(from_all_ranks(world, mg.random.uniform()))) == world.size
    assert_same(weights(model), weights(new_model(5)))


@check
def a_failed_save_or_load_raises_everywhere_and_changes_nothing(world):
    with pytest.raises(FileNotFoundError, match="no folder"):
        world.save_checkpoint("absent/run", model=new_model())
    for seed in (1, 2):
        world.save_checkpoint(f"seed{seed}", model=new_model(seed))
    model = new_model()
    with pytest.raises(mg.CheckpointError, match="has no place to go"):
        world.load_checkpoint("seed1", model=nn.Linear(1, 1) if world.rank == 1 else model)
    with pytest.raises(mg.CheckpointError, match="different files"):
        world.load_checkpoint("seed2" if world.rank else "seed1", model=model)
    assert_same(weights(model), weights(new_model()))


@check
def ranks_that_differ_all_get_an_error(world):
    odd = world.rank == 1
    with pytest.raises(mg.ShapeError, match=r"only rank 1 has 'weight', float32 of shape \(3, 2\)"):
        world.broadcast(nn.Linear(2, 3) if odd else nn.Linear(3, 2))
    with pytest.raises(mg.ShapeError, match="only rank 1 has rows=10"):
        world.shard(DataLoader(X[odd:], batch_size=2))
    with pytest.raises(TypeError, match="not sharded yet"):
        world.shard(world.shard(DataLoader(X, batch_size=2)))
    model = new_model(seed=world.rank)
    grads = gradients(model, X, Y)[1]
    with pytest.raises(ValueError, match="different weights.*broadcast"):
        world.all_reduce(model, grads)
    world.broadcast(model)
    with pytest.raises(ValueError, match="not negative"):
        world.all_reduce(model, grads, weight=-1 if odd else 1)
    with pytest.raises(ValueError, match="Every rank has the weight 0"):
        world.all_reduce(model, grads, weight=0)
    with pytest.raises(ValueError, match="another model"):
        world.all_reduce(model, gradients(new_model(), X, Y)[1] if odd else grads)
    with pytest.raises(RuntimeError, match="same calls in the same order"):
        world.mean(1.0) if odd else world.all_reduce(model, grads)
    model[0].bias.requires_grad = not odd
    with pytest.raises(mg.ShapeError, match="only rank 1 has '0.bias'.*frozen"):
        world.all_reduce(model, grads)


@check
def large_buffers_go_in_pieces(world):
    link, counts = channel.connect(), np.arange(11.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channel, "LARGEST_MESSAGE", 20)
        assert [piece.nbytes for piece in channel._pieces(counts)] == [16] * 5 + [8]
        link.add_up(total := counts * (world.rank + 1))
        link.copy_from_first(first := counts + world.rank)
    assert_same(total, counts * sum(range(world.size + 1)))
    assert_same(first, counts)


@check
def all_reduce_inside_jit_shows_the_way(world):
    model = new_model()
    with pytest.raises(mg.JitError, match=r"ranks.py:\d+.*between two compiled functions"):
        mg.jit(lambda x, y: world.all_reduce(model, gradients(model, x, y)[1]))(X, Y)


@check
def the_docstrings_example_holds(world):
    text, names = parallel.World.__doc__.replace("# doctest: +SKIP", ""), {"mg": mg, "nn": nn}
    example = doctest.DocTestParser().get_doctest(text, names, "World", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 4)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    world = parallel.World()
    for name, function in CHECKS.items():
        function(world)
        Path(f"{name}.{world.rank}").touch()

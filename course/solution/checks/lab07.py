"""The checks of lab 7. The right answers come from arithmetic, and from minigrad on the whole batch."""

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, is_close, require, trying
from checks.derivatives import data_of, true_gradients
from engine import parallel
from engine.backward import Gradients
from engine.grad_adaptor import GradAdaptor, MultiGradientsParams
from engine.nn import Linear, Module, Sequential, cross_entropy
from engine.tensors import Tensor
from milestones import lab07
from minigrad.nn import functional as F


def check_7_1(rng: Generator) -> None:
    for examples, devices in [(12, 3), (11, 3), (2, 4), (5, 1), rng.integers([20, 5], [99, 9]).tolist()]:
        sizes = parallel.shard_sizes(examples, devices)
        right = [len(shard) for shard in np.array_split(range(examples), devices)]
        problem = f"For {examples} examples and {devices} devices, the sizes are {sizes}, and not {right}."
        is_ints = isinstance(sizes, list) and all(isinstance(size, (int, np.integer)) for size in sizes)
        require(is_ints, problem, "return a list of ints. `//` divides without a fraction.")
        require(len(sizes) == devices, problem, "each device needs a size, even if that is 0.")
        require(
            sum(sizes) == examples, problem, "the examples that the division leaves over are lost or counted twice."
        )
        require(sizes == right, problem, "give the examples that are left over to the first devices, one each.")


def check_7_2(rng: Generator) -> None:
    model = Sequential(Linear(2, 3, rng), Tensor.relu, Linear(3, 1, rng))
    replica = parallel.fork(model, "cpu:2")
    require(isinstance(replica, Module), f"fork returns {type(replica).__name__}.", "return the copy of the model.")
    originals, copies = model.parameters(), replica.parameters()
    hint = "the copy shares its parameters, which `copy.deepcopy` prevents. Or the loop is over the original's."
    require(all(param.device == "cpu:0" for param in originals), "fork has moved the original model.", hint)
    hint = "a new `Parameter` gets a new id. Keep the ones that `copy.deepcopy` made, and change their `device`."
    require([x.id for x in copies] == [x.id for x in originals], "The copy's parameters have other ids.", hint)
    hint = "set the `device` of each of the copy's parameters."
    require(all(param.device == "cpu:2" for param in copies), "The copy's parameters are not on the device.", hint)
    for original, copy in zip(originals, copies):
        expect("A parameter of the copy", copy.data, original.data, "the copy has the same values.")


def shards_with(id: int, grads: list[np.ndarray | None], weights: list[int]) -> MultiGradientsParams:
    """Return shards on cpu:1, cpu:2 and so on, each with the given gradient under the id, or with none."""
    multi = MultiGradientsParams([], weights)
    for number, grad in enumerate(grads, 1):
        shard, device = Gradients(), f"cpu:{number}"
        if grad is not None:
            shard.by_id[id] = Tensor(grad, device=device)
        multi.shards.append((shard, device))
    return multi


def check_7_3(rng: Generator) -> None:
    grads, weights = rng.normal(size=(3, 4)), [int(rng.integers(6, 20)), 5, 2]
    shares = np.array(weights) / sum(weights)
    hint = "the result is the sum of each gradient times its shard's share of the examples."

    multi = shards_with(7, list(grads), weights)
    advice = "first copy each gradient to one device, with `Tensor(grad.data, device=...)`."
    with trying("Combining gradients from three devices", advice):
        combined = GradAdaptor(multi).remove(7)
    suspects = {
        "the gradients are only added up. Each is a mean over its shard, so it needs a weight.": grads.sum(0),
        "the shards count equally. A larger shard must count for more.": grads.mean(0),
        "the weighted sum is not divided by the total number of examples.": weights @ grads,
        "each shard's gradient overwrites the last. Add them up.": shares[2] * grads[2],
    }
    expect("The combined gradient", data_of("The combined gradient", combined), shares @ grads, hint, suspects)
    is_kept = all(is_close(shard.by_id[7].data, grad) for (shard, _), grad in zip(multi.shards, grads))
    is_in_place = all(shard.by_id[7].device == device for shard, device in multi.shards)
    require(is_kept and is_in_place, "Combining has changed a shard's own gradient.", "compute on copies.")

    advice = "a shard with no gradient for this id counts as zero, but its examples still count in the total."
    with trying("Combining gradients when the first shard has none", advice):
        partial = GradAdaptor(shards_with(7, [None, grads[1], grads[2]], weights)).remove(7)
    what = "When the first shard has no gradient, the result"
    require(partial is not None, f"{what} is None.", advice)
    expect(what, data_of(what, partial), shares[1:] @ grads[1:], advice)
    for result in (combined, partial):
        assert result is not None
        problem = f"The result is on {result.device}, but the first shard's device is cpu:1."
        require(result.device == "cpu:1", problem, "take the device from `multi.shards[0]`.")

    advice = "return None, so that the optimizer leaves the parameter alone. Zeros would still let its weight decay."
    with trying("Combining an id that no shard has", advice):
        require(GradAdaptor(multi).remove(8) is None, "An id that no shard has gets a gradient.", advice)


def check_7_4(rng: Generator) -> None:
    model = Linear(3, 4, rng)
    devices = ["cpu:1", "cpu:2", "cpu:3"]
    for sizes in ([3, 3, 2], [1, 1]):
        x, y = rng.normal(size=(sum(sizes), 3)), rng.integers(0, 4, sum(sizes))
        hint = "each device needs a `fork` of the model, and its own rows of x in a `Tensor(rows, device=device)`."
        empty_hint = "the mean over no examples is 0 / 0. Leave out a device that has none, and its weight too."
        with trying(f"Sharing {len(x)} examples among 3 devices", hint if len(x) > 3 else empty_hint):
            multi = parallel.sharded_gradients(model, cross_entropy, x, y, devices)
        problem = f"sharded_gradients returns {type(multi).__name__}."
        require(isinstance(multi, MultiGradientsParams), problem, "return `MultiGradientsParams(shards, weights)`.")
        is_pairs = all(isinstance(shard, tuple) and isinstance(shard[0], Gradients) for shard in multi.shards)
        require(
            is_pairs, "A shard is not a pair `(gradients, device)`.", "each shard is `(its_loss.backward(), device)`."
        )
        problem = f"For {len(x)} examples, the weights are {multi.weights}, and not {sizes}."
        require(
            list(multi.weights) == sizes, problem, "the weights are the shards' sizes." if len(x) > 3 else empty_hint
        )
        used = [device for _, device in multi.shards]
        require(used == devices[: len(sizes)], f"The shards are on {used}.", "list each device that has examples.")

        ends = np.cumsum(sizes)
        for (grads, device), start, end in zip(multi.shards, ends - sizes, ends):
            require(model.weight.id in grads.by_id, f"The shard on {device} has no gradient for the weight.", hint)
            problem = f"The gradients listed under {device} are on {grads[model.weight].device}."
            require(grads[model.weight].device == device, problem, hint)
            advice = f"this shard should be rows {start}:{end} of both x and y. Each starts where the last one ended."
            right = weight_gradient(model, x[start:end], y[start:end])
            expect(f"The weight's gradient on {device}", grads[model.weight].data, right, advice)


def weight_gradient(model: Linear, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    arrays = [x, model.weight.data, model.bias.data]
    return true_gradients(lambda *tensors: F.cross_entropy(F.linear(*tensors), y), arrays, np.ones(()))[1]


def check_7_5(rng: Generator) -> None:
    gap = lab07.run(rng)
    require(gap < 1e-9, f"The two models' weights differ by {gap:.3g}.", "the shards do not add up to the batch.")

"""The checks of `mg.diagnose`: one function for each classic way in which a net fails to learn."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.models import Parameter, members
from minigrad.core import Tensor
from minigrad.core.slots import name_of, owner_of
from minigrad.core.trees import join_path
from minigrad.explain.evidence import Evidence, Layer
from minigrad.explain.probing import norm_of, rms_of
from minigrad.explain.tapes import inputs_of, key_of, live_modules, only_moves, op_of, source_of
from minigrad.text import listed


class Finding(NamedTuple):
    """One problem that `mg.diagnose` found: its stable `name`, the paths `where` it shows, what it is and the cure."""

    name: str
    where: tuple[str, ...]
    problem: str
    cure: str


def non_finite(seen: Evidence) -> Iterator[Finding]:
    grads = {path: seen.gradient(param) for path, param in seen.params.items()}
    paths = tuple(path for path, grad in grads.items() if grad is not None and not np.isfinite(grad).all())
    loss = seen.loss.item()
    if paths or not math.isfinite(loss):
        problem = f"The gradient of {listed(paths)} is not finite." if math.isfinite(loss) else f"The loss is {loss}."
        cure = "Run the step inside `with mg.detect_anomaly():` to find the op that makes it so."
        yield Finding("non_finite", paths, problem, cure)


def no_gradient(seen: Evidence) -> Iterator[Finding]:
    trainable = [path for path, param in seen.params.items() if param.requires_grad]
    missing = tuple(path for path in trainable if seen.params[path].id not in seen.grads)
    if not trainable:
        problem = "Every parameter is frozen." if seen.params else "The model has no parameters."
        cure = "Call model.unfreeze()." if seen.params else "Keep its weights in attributes, as nn.Parameter."
        yield Finding("no_gradient", tuple(seen.params), problem, cure)
    elif missing:
        cure = "Check that forward uses them, with no .detach(), .numpy() or mg.no_grad() on the way to the loss."
        yield Finding("no_gradient", missing, f"No gradient reaches {listed(missing)}.", cure)


def zero_gradient(seen: Evidence) -> Iterator[Finding]:
    moves = {path: grad.any() for path, p in seen.params.items() if (grad := seen.gradient(p)) is not None}
    stuck = tuple(layer.path for layer in seen.layers if not moves.get(layer.path, True))
    if not stuck or seen.loss.item() == 0 or seen.has_learnt:
        return
    # A head, an adapter or a gain that starts at zero blocks the layers before it for one step only.
    if not any(moves[path] and "bias" not in path and not seen.params[path].numpy().any() for path in moves):
        cure = "Look for weights that start at zero, dead units, or a flat op such as round or sign."
        yield Finding("zero_gradient", stuck, f"The gradient of {listed(stuck)} is exactly zero.", cure)


def unregistered_parameters(seen: Evidence) -> Iterator[Finding]:
    strangers = {id(x): x for x in seen.leaves if x.requires_grad and id(x) not in seen.names.paths}
    if not strangers:
        return
    paths = [
        join_path(path, name)
        for path, module in seen.model.named_modules()
        for name, value in vars(module).items()
        if id(value) in strangers
    ]
    # Another model's parameters are no mistake (a GAN's), but those of a layer that is already gone are.
    owned = {id(member) for module in live_modules() for _, member in members(module)}
    lost = [x for x in strangers.values() if isinstance(x, Parameter) and id(x) not in owned]
    paths += filter(None, map(name_of, lost))
    if paths:
        problem = (
            f"The loss depends on {listed(paths)}, which model.parameters() does not list, so no step trains them."
        )
        cure = "Make layers in __init__, not in forward, and wrap a tensor of weights in nn.Parameter."
        yield Finding("unregistered_parameters", tuple(paths), problem, cure)


def activated_logits(seen: Evidence) -> Iterator[Finding]:
    for result in seen.classifiers:
        source = source_of(inputs_of(result)[0])
        op, where = op_of(source), _at(seen.place_of(source))
        cure = f"Remove the {op}: cross_entropy takes the last layer's raw scores."
        if op == "softmax":
            problem = "A softmax feeds cross-entropy, which applies softmax again, so the loss can hardly fall."
            yield Finding("softmax_before_cross_entropy", where, problem, cure)
        elif op in ("relu", "sigmoid", "tanh"):
            problem = f"The logits come out of a {op}, which limits their range and blocks their gradients."
            yield Finding("squashed_logits", where, problem, cure)


def broadcast_target(seen: Evidence) -> Iterator[Finding]:
    for result in seen.results:
        if op_of(result) == "subtract" and key_of(result) not in seen.hidden:
            a, b = inputs_of(result)
            rows = a.size
            if rows > 1 and {a.shape, b.shape} == {(rows,), (rows, 1)} and a.requires_grad != b.requires_grad:
                problem = (
                    f"The loss subtracts shapes {a.shape} and {b.shape}, which broadcast to {result.shape}: "
                    "every prediction is compared with every target."
                )
                cure = "Give both one shape with .squeeze(-1), or use F.mse_loss, which checks."
                yield Finding("broadcast_target", _at(seen.place_of(result)), problem, cure)


def missing_activation(seen: Evidence) -> Iterator[Finding]:
    hidden = [x for x in seen.results if key_of(x) in seen.hidden and not only_moves(x)]
    is_stack = len(seen.layers) > 1 and all(op_of(x) == "linear" for layer in seen.layers for x in layer.results)
    if is_stack and hidden and all(op_of(x) == "linear" for x in hidden):
        where = tuple(map(seen.module_of, seen.layers))
        problem = f"Nothing stands between the linear layers {listed(where)}, so together they are one linear map."
        yield Finding("missing_activation", where, problem, "Put an activation such as nn.ReLU() between them.")


def identical_units(seen: Evidence) -> Iterator[Finding]:
    def has_twins(layer: Layer) -> bool:
        weight, grad = layer.weight.numpy(), seen.gradient(layer.weight)
        if grad is None or len(weight) < 2 or key_of(layer.results[0]) not in seen.hidden:
            return False
        return bool((weight == weight[0]).all() and abs(grad - grad[0]).max() <= 1e-4 * abs(grad).max() + 1e-7)

    if where := tuple(layer.path for layer in seen.layers if has_twins(layer)):
        problem = f"All the units of {listed(where)} have the same weights and the same gradient, so they stay alike."
        yield Finding("identical_units", where, problem, "Start from random weights, as the layers do by default.")


def unscaled_inputs(seen: Evidence) -> Iterator[Finding]:
    for layer in seen.layers:
        data = [
            x for x in inputs_of(layer.results[0]) if not x.requires_grad and id(owner_of(x)) not in seen.names.paths
        ]
        size = max((rms_of(x.numpy()) for x in data if x.dtype.kind == "f"), default=0)
        if layer.depth == 0 and size > 20 and not seen.has_learnt:
            where = seen.module_of(layer)
            problem = f"The inputs of '{where}' have a typical size of {size:.3g}, but initial weights expect about 1."
            cure = "Standardise them: subtract the mean and divide by the deviation, or divide pixels by 255."
            yield Finding("unscaled_inputs", (where,), problem, cure)


def dead_units(seen: Evidence) -> Iterator[Finding]:
    shares = {}
    for (place, _, _), results in _activations(seen, "relu").items():
        is_image = seen.last_layer[key_of(results[0])].weight.ndim > 2 and results[0].ndim > 2
        rows = [np.moveaxis(x.numpy(), 1 if is_image else -1, -1) for x in results]
        fires = np.concatenate([row.reshape(-1, row.shape[-1]) for row in rows]) != 0
        dead, units = 1 - fires.any(0).mean(), fires.shape[1]
        # In a deep net with good weights, half of the units are silent by chance; in a narrow one, more.
        if len(fires) >= 8 and units >= 4 and dead >= min(1, max(0.75, 0.5 + 1.75 / math.sqrt(units))):
            shares[place] = dead
    if shares:
        problem = (
            f"Up to {max(shares.values()):.0%} of the ReLU units after {listed(shares)} are zero for every example "
            "in this batch, so they get no gradient."
        )
        cure = "Lower the learning rate and start again, check the initial biases, or use nn.LeakyReLU or nn.GELU."
        yield Finding("dead_units", tuple(shares), problem, cure)


def saturated_units(seen: Evidence) -> Iterator[Finding]:
    shares = {}
    for (place, op, _), results in _activations(seen, "tanh", "sigmoid").items():
        values = np.concatenate([x.numpy().ravel() for x in results])
        flat = (abs(values if op == "tanh" else 2 * values - 1) > 0.99).mean()
        if flat > (0.9 if _is_gate(seen, results[0]) else 0.6) and not seen.has_learnt:
            shares[place] = flat
    if shares:
        problem = (
            f"Up to {max(shares.values()):.0%} of the tanh or sigmoid outputs after {listed(shares)} are saturated: "
            "they lie at the ends of their range, where the slope is nearly zero."
        )
        cure = "Start from smaller weights, standardise the inputs, or add a normalisation layer."
        yield Finding("saturated_units", tuple(shares), problem, cure)


def _activations(seen: Evidence, *ops: str) -> dict[tuple[str, str, tuple[int, ...]], list[Tensor]]:
    """The hidden results of these ops, by the layer before. A recurrent layer has one for each step."""
    groups = defaultdict(list)
    for x in seen.results:
        if op_of(x) in ops and x.ndim and x.size and key_of(x) in seen.hidden and key_of(x) in seen.last_layer:
            groups[seen.place_of(x), op_of(x), x.shape].append(x)
    return groups


def _is_gate(seen: Evidence, result: Tensor) -> bool:
    """Whether it soon multiplies another result, as in an LSTM or a GELU. Gates are meant to open and shut."""
    nearby = [result]
    for _ in range(3):
        nearby = [user for x in nearby for user in seen.users[key_of(x)]]
        nearby = [x for x in nearby if op_of(x) in ("add", "subtract", "multiply", "chain")]
        if any(op_of(x) in ("multiply", "chain") and all(y.requires_grad for y in inputs_of(x)) for x in nearby):
            return True
    return False


def gradients_by_depth(seen: Evidence) -> Iterator[Finding]:
    strongest: dict[int, tuple[float, Layer]] = {}
    for layer in seen.layers:
        if (signal := seen.signal(layer)) > strongest.get(layer.depth, (0,))[0]:
            strongest[layer.depth] = signal, layer
    if len(strongest) < 3 or seen.has_learnt:
        return
    signals, layers = zip(*(strongest[depth] for depth in sorted(strongest)))
    steps = [early / late for early, late in itertools.pairwise(signals)]
    ratio, where = signals[0] / signals[-1], (seen.module_of(layers[0]), seen.module_of(layers[-1]))
    way = f"on its way back from '{where[1]}' to '{where[0]}'"
    grad = seen.gradient(layers[0].weight)
    # One big step is a choice, such as a head that starts small. The disease is a trend.
    if ratio < 1e-3 and ratio / min(steps) < 0.03:
        problem = f"The gradient shrinks {_roughly(1 / ratio)} times {way}, so the early layers hardly learn."
        cure = "Use ReLU with nn.init.kaiming_normal_, residual connections or normalisation layers."
        yield Finding("vanishing_gradients", where, problem, cure)
    elif (
        ratio > 100
        and ratio / max(steps) > 10
        and grad is not None
        and norm_of(grad) > norm_of(layers[0].weight.numpy())
    ):
        problem = f"The gradient grows {_roughly(ratio)} times {way}, so no learning rate suits both."
        cure = "Start from smaller weights (nn.init.kaiming_normal_), add normalisation layers, or clip the gradients."
        yield Finding("exploding_gradients", where, problem, cure)


def loss_far_from_chance(seen: Evidence) -> Iterator[Finding]:
    for loss, classes, result in seen.class_losses:
        if loss > 1.5 * math.log(classes) + 1:
            problem = (
                f"The cross-entropy is {loss:.3g}, but guessing among {classes} classes would give "
                f"{math.log(classes):.3g}: the net is confidently wrong."
            )
            cure = "At the start, make the last layer's weights smaller. Later on, lower the rate and check the labels."
            yield Finding("loss_far_from_chance", _at(seen.place_of(result)), problem, cure)


def _roughly(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}" if factor < 1e9 else f"{factor:.0e}"


def _at(place: str) -> tuple[str, ...]:
    return (place,) if place else ()


# Causes come before their symptoms.
CHECKS = (
    no_gradient,
    unregistered_parameters,
    activated_logits,
    broadcast_target,
    missing_activation,
    unscaled_inputs,
    identical_units,
    dead_units,
    saturated_units,
    zero_gradient,
    gradients_by_depth,
    loss_far_from_chance,
)

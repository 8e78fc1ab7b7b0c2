"""The checks of `mg.diagnose`: one function for each classic way in which a network fails to learn.

Each check takes the `Evidence` from one batch, and yields a `Finding` for each problem that it sees. To add a check,
write such a function and list it in `CHECKS`. The thresholds are rules of thumb, which docs/debugging.md lists too.

A *result* is a tensor that an op made. It is *hidden* if it goes on into a layer, as an activation inside the network
does. A *unit* is one output feature or channel of a layer. The *logits* are the last layer's scores for the classes.
A *classifier* is the result of a `cross_entropy` or `log_softmax` op that is not hidden. A model `has_learnt` if its
loss is already under half that of guessing. Several checks then stay silent, however odd the model looks.
"""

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

_LARGEST_INPUT_RMS = 20  # Inputs with a larger root mean square than this count as unscaled.
_FEWEST_EXAMPLES = 8  # With fewer examples than this, a unit may be zero for all of them by chance.
_FEWEST_UNITS = 4  # A narrower layer than this is not checked for dead units.
_SATURATED_ABOVE = 0.99  # A tanh counts as saturated where its absolute value is above this.
_MOST_SATURATED = 0.6  # A layer is reported if a larger fraction of its outputs than this is saturated.
_MOST_SATURATED_IN_A_GATE = 0.9  # A gate is meant to open and shut fully, so it is allowed a larger fraction.
_VANISHING_BELOW = 1e-3  # Gradients vanish if the first layer's gradient over the last layer's is below this.
_EXPLODING_ABOVE = 100  # Gradients explode if that ratio is above this.


class Finding(NamedTuple):
    """One problem that `mg.diagnose` found.

    Attributes:
        name: The kind of problem, such as `"dead_units"`. These names are stable, so a program may test for them.
        where: The paths of the layers or parameters where the problem shows.
        problem: A sentence that says what is wrong.
        cure: A sentence that says how to fix it.

    Examples:
        >>> model = nn.Linear(2, 1).freeze()
        >>> (finding,) = mg.diagnose(model, model(mg.ones((4, 2))).mean())
        >>> finding.name, finding.where, finding.cure
        ('no_gradient', ('weight', 'bias'), 'Call model.unfreeze().')
    """

    name: str
    where: tuple[str, ...]
    problem: str
    cure: str


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    """Report a loss or a parameter's gradient that is NaN or infinite."""
    grads = {path: evidence.gradient(param) for path, param in evidence.params.items()}
    paths = tuple(path for path, grad in grads.items() if grad is not None and not np.isfinite(grad).all())
    loss = evidence.loss.item()
    if paths or not math.isfinite(loss):
        problem = f"The gradient of {listed(paths)} is not finite." if math.isfinite(loss) else f"The loss is {loss}."
        cure = "Run the step inside `with mg.detect_anomaly():` to find the op that made the NaN or infinity."
        yield Finding("non_finite", paths, problem, cure)


def no_gradient(evidence: Evidence) -> Iterator[Finding]:
    """Report trainable parameters that the loss does not depend on, or a model with nothing to train."""
    trainable = [path for path, param in evidence.params.items() if param.requires_grad]
    missing = tuple(path for path in trainable if evidence.params[path].id not in evidence.grads)
    if not trainable:
        problem = "Every parameter is frozen." if evidence.params else "The model has no parameters."
        cure = "Call model.unfreeze()." if evidence.params else "Keep its weights in attributes, as nn.Parameter."
        yield Finding("no_gradient", tuple(evidence.params), problem, cure)
    elif missing:
        cure = "Check that forward uses them, with no .detach(), .numpy() or mg.no_grad() on the way to the loss."
        yield Finding("no_gradient", missing, f"No gradient reaches {listed(missing)}.", cure)


def zero_gradient(evidence: Evidence) -> Iterator[Finding]:
    """Report layers that the loss depends on, but whose gradient is exactly zero."""
    has_nonzero_gradient = {}
    for path, param in evidence.params.items():
        grad = evidence.gradient(param)
        if grad is not None:
            has_nonzero_gradient[path] = grad.any()
    stuck = tuple(layer.path for layer in evidence.layers if not has_nonzero_gradient.get(layer.path, True))
    if not stuck or evidence.loss.item() == 0 or evidence.has_learnt:
        return
    # A last layer, an adapter or a gain may start at zero on purpose. If that weight has a gradient itself, it blocks
    # the layers before it for the first training step only, so there is nothing to report.
    is_temporary = any(
        is_nonzero and "bias" not in path and not evidence.params[path].numpy().any()
        for path, is_nonzero in has_nonzero_gradient.items()
    )
    if not is_temporary:
        cure = "Look for weights that start at zero, dead units, or an op with zero slope, such as round or sign."
        yield Finding("zero_gradient", stuck, f"The gradient of {listed(stuck)} is exactly zero.", cure)


def unregistered_parameters(evidence: Evidence) -> Iterator[Finding]:
    """Report trainable tensors that the loss depends on, but that `model.parameters()` does not list."""
    unlisted = {id(x): x for x in evidence.leaves if x.requires_grad and id(x) not in evidence.names.paths}
    if not unlisted:
        return
    paths = [
        join_path(path, name)
        for path, module in evidence.model.named_modules()
        for name, value in vars(module).items()
        if id(value) in unlisted
    ]
    # A loss may rightly use another model's parameters, as in a GAN. But a parameter that no living module holds came
    # from a layer that was made in `forward` and then thrown away.
    owned = {id(member) for module in live_modules() for _, member in members(module)}
    lost = [x for x in unlisted.values() if isinstance(x, Parameter) and id(x) not in owned]
    paths += filter(None, map(name_of, lost))
    if paths:
        problem = (
            f"The loss depends on {listed(paths)}, which model.parameters() does not list, so they are never trained."
        )
        cure = "Make layers in __init__, not in forward, and wrap a tensor of weights in nn.Parameter."
        yield Finding("unregistered_parameters", tuple(paths), problem, cure)


def activated_logits(evidence: Evidence) -> Iterator[Finding]:
    """Report an activation function between the last layer and the cross-entropy."""
    for result in evidence.classifiers:
        source = source_of(inputs_of(result)[0])
        op = op_of(source)
        where = _at(evidence.place_of(source))
        cure = f"Remove the {op}: cross_entropy takes the last layer's raw scores."
        if op == "softmax":
            problem = "A softmax feeds cross-entropy, which applies softmax again, so the loss can hardly fall."
            yield Finding("softmax_before_cross_entropy", where, problem, cure)
        elif op in ("relu", "sigmoid", "tanh"):
            problem = f"The logits come out of a {op}, which limits their range and blocks their gradients."
            yield Finding("squashed_logits", where, problem, cure)


def broadcast_target(evidence: Evidence) -> Iterator[Finding]:
    """Report a loss that subtracts shapes `(n,)` and `(n, 1)`, which silently broadcast to `(n, n)`."""
    for result in evidence.results:
        if op_of(result) == "subtract" and key_of(result) not in evidence.hidden:
            a, b = inputs_of(result)
            rows = a.size
            if rows > 1 and {a.shape, b.shape} == {(rows,), (rows, 1)} and a.requires_grad != b.requires_grad:
                problem = (
                    f"The loss subtracts shapes {a.shape} and {b.shape}, which broadcast to {result.shape}: "
                    "every prediction is compared with every target."
                )
                cure = "Give both the same shape with .squeeze(-1), or use F.mse_loss, which checks the shapes."
                yield Finding("broadcast_target", _at(evidence.place_of(result)), problem, cure)


def missing_activation(evidence: Evidence) -> Iterator[Finding]:
    """Report a model that consists of linear layers with nothing nonlinear between them."""
    hidden = [x for x in evidence.results if key_of(x) in evidence.hidden and not only_moves(x)]
    is_stack = len(evidence.layers) > 1 and all(
        op_of(x) == "linear" for layer in evidence.layers for x in layer.results
    )
    if is_stack and hidden and all(op_of(x) == "linear" for x in hidden):
        where = tuple(map(evidence.module_of, evidence.layers))
        problem = f"Nothing stands between the linear layers {listed(where)}, so together they are one linear map."
        yield Finding("missing_activation", where, problem, "Put an activation such as nn.ReLU() between them.")


def identical_units(evidence: Evidence) -> Iterator[Finding]:
    """Report hidden layers whose units all have the same weights and gradients, and so can never come to differ."""

    def has_identical_units(layer: Layer) -> bool:
        weight = layer.weight.numpy()
        grad = evidence.gradient(layer.weight)
        if grad is None or len(weight) < 2 or key_of(layer.results[0]) not in evidence.hidden:
            return False
        # Each row belongs to one unit. The rows of the gradient may differ by rounding.
        return bool((weight == weight[0]).all() and abs(grad - grad[0]).max() <= 1e-4 * abs(grad).max() + 1e-7)

    if where := tuple(layer.path for layer in evidence.layers if has_identical_units(layer)):
        problem = f"All the units of {listed(where)} have the same weights and the same gradient, so they stay alike."
        yield Finding("identical_units", where, problem, "Start from random weights, as the layers do by default.")


def unscaled_inputs(evidence: Evidence) -> Iterator[Finding]:
    """Report inputs to a first layer that are far larger than its initial weights were chosen for."""
    for layer in evidence.layers:
        data = [
            x
            for x in inputs_of(layer.results[0])
            if not x.requires_grad and id(owner_of(x)) not in evidence.names.paths
        ]
        size = max((rms_of(x.numpy()) for x in data if x.dtype.kind == "f"), default=0)
        if layer.depth == 0 and size > _LARGEST_INPUT_RMS and not evidence.has_learnt:
            where = evidence.module_of(layer)
            problem = f"The inputs of '{where}' have a typical size of {size:.3g}, but initial weights expect about 1."
            cure = "Subtract their mean and divide by their standard deviation, or divide pixels by 255."
            yield Finding("unscaled_inputs", (where,), problem, cure)


def dead_units(evidence: Evidence) -> Iterator[Finding]:
    """Report ReLU layers in which most units are zero for every example in the batch."""
    fractions = {}
    for (place, _, _), results in _activations(evidence, "relu").items():
        # The units are on axis 1 after a convolution, and on the last axis otherwise.
        is_image = evidence.last_layer[key_of(results[0])].weight.ndim > 2 and results[0].ndim > 2
        rows = [np.moveaxis(x.numpy(), 1 if is_image else -1, -1) for x in results]
        is_active = np.concatenate([row.reshape(-1, row.shape[-1]) for row in rows]) != 0
        dead = 1 - is_active.any(0).mean()
        examples, units = is_active.shape
        # Even with good weights, half of the units in a deep network are zero by chance. A narrow layer may have more
        # by chance, so its threshold is higher.
        threshold = min(1, max(0.75, 0.5 + 1.75 / math.sqrt(units)))
        if examples >= _FEWEST_EXAMPLES and units >= _FEWEST_UNITS and dead >= threshold:
            fractions[place] = dead
    if fractions:
        problem = (
            f"Up to {max(fractions.values()):.0%} of the ReLU units after {listed(fractions)} are zero for every "
            "example in this batch, so they get no gradient."
        )
        cure = "Lower the learning rate and start again, check the initial biases, or use nn.LeakyReLU or nn.GELU."
        yield Finding("dead_units", tuple(fractions), problem, cure)


def saturated_units(evidence: Evidence) -> Iterator[Finding]:
    """Report hidden tanh and sigmoid layers whose outputs lie mostly at the flat ends of their range."""
    fractions = {}
    for (place, op, _), results in _activations(evidence, "tanh", "sigmoid").items():
        values = np.concatenate([x.numpy().ravel() for x in results])
        centred = values if op == "tanh" else 2 * values - 1  # This maps a sigmoid's range onto that of tanh.
        saturated = (abs(centred) > _SATURATED_ABOVE).mean()
        limit = _MOST_SATURATED_IN_A_GATE if _is_gate(evidence, results[0]) else _MOST_SATURATED
        if saturated > limit and not evidence.has_learnt:
            fractions[place] = saturated
    if fractions:
        problem = (
            f"Up to {max(fractions.values()):.0%} of the tanh or sigmoid outputs after {listed(fractions)} are "
            "saturated: they lie at the ends of their range, where the slope is nearly zero."
        )
        cure = "Start from smaller weights, standardise the inputs, or add a normalisation layer."
        yield Finding("saturated_units", tuple(fractions), problem, cure)


def _activations(evidence: Evidence, *ops: str) -> dict[tuple[str, str, tuple[int, ...]], list[Tensor]]:
    """Return the hidden results of the ops with these names, grouped by `(path of the layer before, op, shape)`.

    The group of a recurrent layer has one result for each time step.
    """
    groups = defaultdict(list)
    for x in evidence.results:
        if op_of(x) in ops and x.ndim and x.size and key_of(x) in evidence.hidden and key_of(x) in evidence.last_layer:
            groups[evidence.place_of(x), op_of(x), x.shape].append(x)
    return groups


def _is_gate(evidence: Evidence, result: Tensor) -> bool:
    """Return whether `result` multiplies another trainable value within three ops, as in an LSTM or a GELU."""
    nearby = [result]
    for _ in range(3):
        nearby = [user for x in nearby for user in evidence.users[key_of(x)]]
        nearby = [x for x in nearby if op_of(x) in ("add", "subtract", "multiply", "chain")]
        if any(op_of(x) in ("multiply", "chain") and all(y.requires_grad for y in inputs_of(x)) for x in nearby):
            return True
    return False


def gradients_by_depth(evidence: Evidence) -> Iterator[Finding]:
    """Report a gradient that shrinks or grows steadily on its way back from the last layer to the first."""
    # Several layers may share a depth. Each depth is represented by the layer whose output has the largest gradient.
    strongest: dict[int, tuple[float, Layer]] = {}
    for layer in evidence.layers:
        norm = evidence.output_gradient_norm(layer)
        if norm > strongest.get(layer.depth, (0,))[0]:
            strongest[layer.depth] = norm, layer
    if len(strongest) < 3 or evidence.has_learnt:
        return
    norms, layers = zip(*(strongest[depth] for depth in sorted(strongest)))
    factors = [early / late for early, late in itertools.pairwise(norms)]
    ratio = norms[0] / norms[-1]
    where = (evidence.module_of(layers[0]), evidence.module_of(layers[-1]))
    way = f"on its way back from '{where[1]}' to '{where[0]}'"
    grad = evidence.gradient(layers[0].weight)
    # One extreme factor may be deliberate, as with a last layer whose weights start small. The problem is a trend over
    # many layers, so the ratio must stay far from 1 when its most extreme factor is divided out.
    if ratio < _VANISHING_BELOW and ratio / min(factors) < 0.03:
        problem = f"The gradient shrinks {_roughly(1 / ratio)} times {way}, so the early layers hardly learn."
        cure = "Use ReLU with nn.init.kaiming_normal_, residual connections or normalisation layers."
        yield Finding("vanishing_gradients", where, problem, cure)
    elif (
        ratio > _EXPLODING_ABOVE
        and ratio / max(factors) > 10
        and grad is not None
        and norm_of(grad) > norm_of(layers[0].weight.numpy())
    ):
        problem = f"The gradient grows {_roughly(ratio)} times {way}, so no learning rate suits both layers."
        cure = "Start from smaller weights (nn.init.kaiming_normal_), add normalisation layers, or clip the gradients."
        yield Finding("exploding_gradients", where, problem, cure)


def loss_far_from_chance(evidence: Evidence) -> Iterator[Finding]:
    """Report a cross-entropy far above `log(classes)`, which is what giving every class equal odds would score."""
    for loss, classes, result in evidence.class_losses:
        if loss > 1.5 * math.log(classes) + 1:
            problem = (
                f"The cross-entropy is {loss:.3g}, but guessing among {classes} classes would give "
                f"{math.log(classes):.3g}: the net is confidently wrong."
            )
            cure = (
                "If training has just begun, make the last layer's weights smaller. "
                "Otherwise, lower the learning rate and check the labels."
            )
            yield Finding("loss_far_from_chance", _at(evidence.place_of(result)), problem, cure)


def _roughly(factor: float) -> str:
    """Format a factor with one or two significant digits, such as "1,200" or "3e+12"."""
    return f"{float(f'{factor:.2g}'):,.0f}" if factor < 1e9 else f"{factor:.0e}"


def _at(place: str) -> tuple[str, ...]:
    """Return the `where` of a finding at one path, which is empty if the path is."""
    return (place,) if place else ()


# Findings are reported in this order, which puts causes before their symptoms. `non_finite` is run before these.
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

"""`mg.detect_anomaly`: finding the op that made a NaN or an infinity, which this file calls a *bad value*.

Raising at the first bad value would give false alarms, because correct programs make such values and throw them away.
In `where(x > 0, log(x), 0)`, `log` makes a NaN for each negative `x`, and `where` drops it. So each tensor with a bad
value is given an *origin*, which describes the op that first made the value, and the origin is handed on from op to op.
The error, which prints the origin, is raised only once it is clear that the bad value does harm:

- it fills the whole result of an op such as a sum, so that no good element is left to select;
- arithmetic hides it, as `1 / inf` does;
- the backward pass shows that the loss depends on it, or it reaches the gradient of a parameter or another leaf;
- or the block ends, and no op has used it.

An infinity that the user supplied is usually a *mask*, such as the `-inf` that hides a position from attention. A mask
is an error only if the loss depends on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.core import Attrs, Device, Node, Primitive, Tensor, apply, refuse_while_tracing, trees, wrap
from minigrad.core.errors import AnomalyError, user_line
from minigrad.core.slots import describe_tensor, name_of, node_of, node_or_leaf, owner_of, unmapped
from minigrad.explain.probing import Observer, values_of
from minigrad.explain.tapes import op_node, source_of
from minigrad.nn.module import Module
from minigrad.nn.module_paths import path_of, running_modules, title_of
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.ops.logic import where

# These families of ops act on elements separately or only move them. Even if such a result is all bad, a later op may
# still drop it.
_NON_MIXING_FAMILIES = (families.ELEMENTWISE, families.VIEW, families.GATHER, families.SCATTER, families.JOIN)
# These ops choose among values, so they may rightly drop a bad one. `chain(g, slope)` is `g * slope`, but 0 wherever
# `g` is 0.
_SELECTING_OPS = ("where", "chain", "maximum", "minimum", "min", "slice", "gather")
# The detector remembers at least this many ops. In a long loop it forgets the oldest, to bound its memory.
_REMEMBERED_OPS = 200_000
# Advice for a bad value that one of these ops made. Any other op gets `_OVERFLOW_FIX`.
_FIXES = {
    "log": "log needs values above 0. Use x.clip(1e-12), or log_softmax in place of the log of a softmax.",
    "sqrt": "sqrt needs values of at least 0, and its slope at 0 is infinite. Add a little: sqrt(x + 1e-12).",
    "divide": "Keep the divisor away from 0, as in a / (b + 1e-8).",
    "exp": "exp overflows above 88 in float32. Subtract the maximum first, or use softmax or logsumexp.",
    "power": "A negative base needs a whole exponent, and a base of 0 an exponent of at least 1.",
}
# Advice for an op whose infinite slope met a zero gradient in the backward pass.
_INFINITE_SLOPE_FIXES = {
    "sqrt": "Or add a little under the root: sqrt(x + 1e-12), or sqrt((x * x).sum() + 1e-12) for a norm.",
    "power": "Or add a little to the base: (x + 1e-12) ** p.",
    "log": "Or keep the input above 0: log(x + 1e-12).",
    "divide": "Or keep the divisor away from 0: a / (b + 1e-8).",
    "exp": "For log(1 + exp(x)), write F.softplus(x); for the log of a sum, mg.logsumexp.",
}
_OVERFLOW_FIX = "If the inputs are huge, training has diverged: lower the learning rate, or clip the gradients."


class _Site(NamedTuple):
    """Where an op ran: the user's line, as "file:number", and the running modules, the outermost first."""

    line: str
    modules: tuple[Module, ...]

    def __str__(self) -> str:
        import linecache

        file, _, number = self.line.rpartition(":")
        lines = [f"  at {self.line}"]
        if code := linecache.getline(file, int(number)).strip():
            lines.append(f"    {code}")
        if self.modules:
            path = path_of(self.modules)
            layer = f"layer {path!r}, " if path else ""
            lines.append(f"  in {layer}{title_of(self.modules[-1])}")
        return "\n".join(lines)


T = TypeVar("T")


class _Origin(NamedTuple):
    """Where a bad value comes from. As a string, it is the message of the error.

    Attributes:
        kind: "made" if an op made the value in the forward pass, "given" if it was already in the data or a parameter,
            "mask" for a supplied infinity that may be deliberate, and "gradient" if the backward pass made it.
        time: The id of the op's result. Ids count upwards, so a smaller number means an earlier origin.
        event: The first line of the message, which says what happened.
        site: Where the op ran, or None if it ran before the block began.
        details: The remaining lines of the message, which describe the op's inputs and suggest a fix.
    """

    kind: str
    time: int
    event: str
    site: _Site | None
    details: list[str]

    @property
    def is_suspect(self) -> bool:
        """Whether the forward pass may raise for this value, without waiting to see if the loss depends on it."""
        return self.kind in ("made", "given")

    def __str__(self) -> str:
        site = self.site or "  in an op that ran before the block; put the forward pass inside it to see the line"
        return "\n".join([self.event, str(site), *self.details])


class _Detector(Observer):
    """The interpreter that sees each op and each derivative in the block, and follows the bad values among them."""

    def __init__(self) -> None:
        # Where each op ran, by the id of its result or node.
        self._sites: dict[int, _Site | None] = {}
        # The origin of each tensor that holds a bad value, by the tensor's id.
        self._origins: dict[int, _Origin] = {}
        # The origin of each bad gradient that is on its way back to a node, by that node's id.
        self._gradient_origins: dict[int, _Origin] = {}
        # The suspect results that no op has used yet, by id.
        self._unused: dict[int, tuple[Tensor, _Origin]] = {}
        # A stack of the sites of the ops whose derivative rules are running. It is empty in the forward pass.
        self._derivative_sites: list[_Site | None] = []

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        results = apply(primitive, *inputs, **attrs)
        for out in trees.leaves(results):
            # An op with a bool or integer result, such as isnan, does not count as using a bad value. The exception
            # is argmax, which passes over a -inf just as max does.
            if out.dtype.kind == "f" or primitive.name == "argmax":
                self._check_result(primitive, inputs, out)
        return results

    def _site_of(self, node: Node, device: Device) -> _Site | None:
        """Return where the node's op ran, if that is known.

        Under `mg.vmap`, the detector may have seen the op on the whole batch rather than on one example, so the result
        for the whole batch is looked up too.
        """
        output = next(iter(node.output.items.values())) if isinstance(node.output, Bundle) else node.output
        return self._sites.get(node.id) or self._sites.get(unmapped(wrap(output, device)).id)

    def _check_result(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor) -> None:
        """Note where an op ran and the origin of any bad value in its result `out`. Raise if harm is already clear."""
        site = self._derivative_sites[-1] if self._derivative_sites else _here()
        _remember(self._sites, out.id, site)
        if node := op_node(out):
            _remember(self._sites, node.id, site)
        # The ops inside a derivative rule are not checked one by one. `pull_back` checks what the rule returns.
        if self._derivative_sites:
            return
        values = values_of(out)
        is_clean = np.isfinite(values).all()
        for x in inputs:
            self._unused.pop(x.id, None)
            origin = self._origins.get(x.id)
            # Arithmetic may rightly absorb a -inf, as exp does with a log-probability. Absorbing a NaN or +inf, as in
            # x / inf, hides an overflow.
            is_absorbed = is_clean and primitive.name not in _SELECTING_OPS
            if is_absorbed and origin and origin.is_suspect and not (values_of(x) < np.inf).all():
                self._fail(origin)
        if is_clean:
            return
        origin = self._origin_of(primitive, inputs, out, values)
        _remember(self._origins, out.id, origin)
        if origin.is_suspect:
            if primitive.family not in _NON_MIXING_FAMILIES and not np.isfinite(values).any():
                # The bad value has spread to every element, so nothing good is left for a later op to select.
                self._fail(origin)
            self._unused[out.id] = out, origin

    def _origin_of(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor, values: np.ndarray) -> _Origin:
        """Return the origin of the bad values in an op's result `out`, whose values are `values`.

        In order of preference, it is the oldest origin among the inputs that is not a mask, then an input that was bad
        before the block saw it, then this op itself, and last a mask.
        """
        name = primitive.name
        arrays = [values_of(x) for x in inputs]
        # These are the inputs' values, as far as they can affect the result.
        effective = arrays
        # Under `mg.vmap`, broadcast each input to the result's shape, so that the examples line up in the arrays.
        # `where` does the broadcasting: both its choices are `x`, and its condition only supplies the shape of `out`.
        if primitive.family is families.ELEMENTWISE and unmapped(out) is not out:
            effective = arrays = [values_of(where(out == out, x, x)) for x in inputs]
        # The elements that `where` does not choose have no effect.
        if name == "where":
            effective = [arrays[0], np.where(arrays[0], arrays[1], 0), np.where(arrays[0], 0, arrays[2])]
        bad = [(x, array) for x, array in zip(inputs, effective) if not np.isfinite(array).all()]
        inherited = sorted((self._origins[x.id] for x, _ in bad if x.id in self._origins), key=lambda o: o.time)
        for origin in inherited:
            if origin.kind != "mask":
                return origin

        details = [f"  input {i}: {_describe_values(array)}" for i, array in enumerate(arrays)]
        # A mask has no place in a matrix product, so an infinity there is never taken for a mask.
        is_product = primitive.family is families.CONTRACTION or name == "linear"
        for x, array in bad:
            if x.id not in self._origins and (is_product or isinstance(x, Parameter) or np.isnan(array).any()):
                holder = describe_tensor(x) if name_of(owner_of(x)) else "an input"
                cure = "Check your data for such values, or the code that last wrote to this tensor."
                event = f"{name} got {_nan_or_infinity(array)} in {holder}, which no op in this block made."
                return _Origin("given", out.id, event, _here(), [*details, cure])

        # Decide whether this op made a new bad value, or only passed on an infinity from a mask.
        if np.isnan(values).any() or not bad or is_product:
            is_new = True
        elif primitive.family is families.ELEMENTWISE:
            inputs_are_finite = functools.reduce(np.logical_and, (np.isfinite(array) for _, array in bad))
            is_new = (np.isinf(values) & inputs_are_finite).any()
        else:
            is_new = False
        if is_new:
            cure = _FIXES.get(name, _OVERFLOW_FIX)
            if bad:
                cure = "An input holds an infinity, and inf - inf and 0 * inf are NaN. Apply masks with mg.where."
            event = f"{name} made {_nan_or_infinity(values)} in the forward pass."
            return _Origin("made", out.id, event, _here(), [*details, cure])
        if inherited:
            return inherited[0]
        cure = "If the infinity is a mask, it hides something that the loss needs, such as the right class."
        return _Origin("mask", out.id, f"{name} got an infinity that reaches the loss.", _here(), [cure])

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Run a node's derivative rule on `grad`, the gradient of its result, and check what goes in and comes out.

        The backward pass calls this for each node. It returns the gradients of the node's inputs. `self.rest` is the
        rest of the stack of interpreters, which runs the rule.
        """
        if self._derivative_sites:
            return self.rest.pull_back(node, grad, derivative)
        incoming = values_of(grad)
        origin = self._origins.get(node.id)
        if origin and origin.kind != "gradient":
            is_bad = ~np.isfinite(values_of(wrap(node.output, grad.device)))
            if (is_bad & (incoming != 0)).any():
                # A bad element has a gradient that is not zero, so the loss depends on that element.
                self._fail(origin)
        site = self._site_of(node, grad.device)
        # `note_nan` may need the site after the node has been freed.
        _remember(self._sites, node.id, site)
        # `UNKNOWN_SLOPE` is a copy whose derivative is NaN. An earlier backward pass has put it into a gradient whose
        # own slope is not known.
        if node.primitive is UNKNOWN_SLOPE and incoming.any():
            self._fail(_zero_times_infinity(node, site))
        self._derivative_sites.append(site)
        try:
            parts = self.rest.pull_back(node, grad, derivative)
        finally:
            self._derivative_sites.pop()

        origin = self._gradient_origins.pop(node.id, None)
        sent = [
            (x, part) for x, needed, part in zip(node.inputs or (), node.needs, parts) if needed and part is not None
        ]
        if origin and not sent:
            # The bad gradient goes no further. This node is the input of a transform such as `mg.grad`, so the gradient
            # would be returned to the user.
            self._fail(origin)
        for x, part in sent:
            tensor = unmapped(part if isinstance(part, Tensor) else part.values)
            values = tensor.numpy()
            if np.isfinite(values).all():
                continue
            origin = origin or self._blame_derivative(node, site, incoming, values)
            # The op that made x may still stop a bad gradient, as relu does in sqrt(relu(x)), so the origin is handed
            # on to that op. A leaf has no such op. Views are looked through, since they never stop a gradient and the
            # backward pass may skip their nodes.
            target = node_of(source_of(x))
            if target is None:
                self._fail(origin)
            self._gradient_origins.setdefault(target.id, origin)
            self._gradient_origins.setdefault(node_or_leaf(x).id, origin)
            _remember(self._origins, tensor.id, origin)
        return parts

    def note_nan(self, node: Node, places: Tensor) -> None:
        """Raise if `places` is true anywhere. It marks where a zero gradient met the infinite slope of `node`."""
        if values_of(places).any():
            self._fail(_zero_times_infinity(node, self._sites.get(node.id)))

    def _blame_derivative(self, node: Node, site: _Site | None, incoming: np.ndarray, values: np.ndarray) -> _Origin:
        """Return the origin for a node whose derivative rule turned the gradient `incoming` into the bad `values`."""
        name = node.primitive.name
        arrays = [values_of(x) for x in node.inputs or ()]
        details = [f"  input {i}: {_describe_values(array)}" for i, array in enumerate(arrays)]
        details += [f"  gradient of its output: {_describe_values(incoming)}", _FIXES.get(name, _OVERFLOW_FIX)]
        verb = "made" if np.isfinite(incoming).all() else "got"
        event = f"The gradient of {name} {verb} {_nan_or_infinity(values)} in the backward pass."
        return _Origin("gradient", node.id, event, site, details)

    def oldest_unused(self) -> _Origin | None:
        """Return the origin of the oldest bad result that no op has used and no write has repaired, or None."""
        origins = [origin for tensor, origin in self._unused.values() if not np.isfinite(values_of(tensor)).all()]
        return min(origins, key=lambda origin: origin.time, default=None)

    def _fail(self, origin: _Origin) -> NoReturn:
        """Raise the `AnomalyError` that describes `origin`."""
        # The detector does not see writes such as `assign`, so a NaN that was written into a parameter looks "given".
        # An earlier bad result that no op used is taken to be the value that was written.
        if origin.kind == "given":
            earlier = self.oldest_unused()
            if earlier and earlier.time < origin.time:
                origin = earlier
        self._unused.clear()
        self._gradient_origins.clear()
        raise AnomalyError(str(origin))


def _zero_times_infinity(node: Node, site: _Site | None) -> _Origin:
    """Return the origin of a NaN that arose when a zero gradient met the infinite slope of `node`."""
    if node.primitive is UNKNOWN_SLOPE:
        event = "A second derivative met 0 * infinity at a root, a norm or an abs of 0, so it is NaN."
        name = "sqrt"
    else:
        name = node.primitive.name
        event = (
            f"The gradient of {name} met 0 * infinity, so it is NaN: "
            f"the slope of {name} is infinite here, and the slope of a later op is 0."
        )
    cure = _INFINITE_SLOPE_FIXES.get(name, "Keep the input away from the point where the slope is infinite.")
    return _Origin("gradient", node.id, event, site, [f"Simplify the formula, so that the two ops cancel. {cure}"])


def _here() -> _Site:
    return _Site(user_line(), tuple(running_modules()))


def _remember(table: dict[int, T], key: int, value: T) -> None:
    """Set `table[key]`, and forget the oldest half of the table once it has grown too large."""
    table[key] = value
    if len(table) > 2 * _REMEMBERED_OPS:
        for old in list(table)[:_REMEMBERED_OPS]:
            del table[old]


def _nan_or_infinity(values: np.ndarray) -> str:
    return "a NaN" if np.isnan(values).any() else "an infinity"


def _describe_values(values: np.ndarray) -> str:
    """Describe an array for the error message, as in "shape (4,), from -1 to 2, 1 NaN"."""
    if values.ndim == 0:
        return f"{values.item():.4g}"
    finite = values[np.isfinite(values)]
    nans = np.isnan(values).sum()
    infinities = np.isinf(values).sum()
    parts = [f"shape {values.shape}"]
    if finite.size:
        low, high = finite.min().item(), finite.max().item()
        parts.append(f"all {low:.4g}" if (values == low).all() else f"from {low:.4g} to {high:.4g}")
    if nans:
        parts.append(f"{nans} NaN")
    if infinities:
        parts.append(f"{infinities} infinite")
    return ", ".join(parts)


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Within this `with` block, raise `AnomalyError` for the first op that makes a NaN or an infinity.

    Both the forward and the backward pass are checked, and the error names the op, your line of code and the layer. A
    value that `where` or `clip` throws away raises nothing, and neither does a mask of `-inf`. Where a derivative is
    zero times infinity, as for `cos(sqrt(x))` at 0, the error names the op with the infinite slope.

    Every op is slower in the block, and functions that are wrapped in `mg.jit` run in eager mode, op by op.

    Examples:
        >>> x = mg.tensor([0.0, 4.0], requires_grad=True)
        >>> try:
        ...     with mg.detect_anomaly():
        ...         grads = x.sqrt().sum().backward()
        ... except mg.AnomalyError as error:
        ...     print(str(error).splitlines()[0])
        The gradient of sqrt made an infinity in the backward pass.
    """
    refuse_while_tracing("mg.detect_anomaly", "Put the `with` around the call of the jitted function.")
    detector = _Detector()
    try:
        with detector:
            yield
    except Exception as error:
        # A bad value may be the cause of some other error, so that error gets a note about it.
        if not isinstance(error, AnomalyError) and (origin := detector.oldest_unused()):
            error.add_note(f"Before this error, {origin}")
        raise
    if origin := detector.oldest_unused():
        raise AnomalyError(str(origin))

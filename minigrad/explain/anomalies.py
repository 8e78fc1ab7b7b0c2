"""`mg.detect_anomaly`: tracing a NaN or an infinity to the op that made it.

Correct programs make such values all the time, and then throw them away: `where(x > 0, log(x), 0)`.
So a bad value is followed from op to op with its origin, and the error comes once it is clear that it stays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.core import Device, Node, Primitive, Tensor, apply, host_only, trees, wrap
from minigrad.core.errors import AnomalyError, user_line
from minigrad.core.slots import mention, name_of, node_of, node_or_leaf, owner_of, unmapped
from minigrad.explain.probing import Observer, values_of
from minigrad.explain.tapes import op_node, source_of
from minigrad.nn.module import Module
from minigrad.nn.module_paths import path_of, running_modules, title_of
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.ops.logic import where

_CARRIERS = (families.ELEMENTWISE, families.VIEW, families.GATHER, families.SCATTER, families.JOIN)
_SELECTORS = ("where", "chain", "maximum", "minimum", "min", "slice", "gather")
_REMEMBERED = 200_000  # ops; a long loop forgets the oldest
_CURES = {
    "log": "log needs values above 0. Use x.clip(1e-12), or log_softmax in place of the log of a softmax.",
    "sqrt": "sqrt needs values of at least 0, and its slope at 0 is infinite. Add a little: sqrt(x + 1e-12).",
    "divide": "Keep the divisor away from 0, as in a / (b + 1e-8).",
    "exp": "exp overflows above 88 in float32. Subtract the maximum first, or use softmax or logsumexp.",
    "power": "A negative base needs a whole exponent, and a base of 0 an exponent of at least 1.",
}
_AWAY_FROM_THE_POINT = {
    "sqrt": "Or add a little under the root: sqrt(x + 1e-12), or sqrt((x * x).sum() + 1e-12) for a norm.",
    "power": "Or add a little to the base: (x + 1e-12) ** p.",
    "log": "Or keep the input above 0: log(x + 1e-12).",
    "divide": "Or keep the divisor away from 0: a / (b + 1e-8).",
    "exp": "For log(1 + exp(x)), write F.softplus(x); for the log of a sum, mg.logsumexp.",
}
_OVERFLOW = "If the inputs are huge, training has diverged: lower the learning rate, or clip the gradients."


class _Site(NamedTuple):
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
            lines.append(f"  in {f'layer {path!r}, ' * bool(path)}{title_of(self.modules[-1])}")
        return "\n".join(lines)


class _Origin(NamedTuple):
    """Where a bad value comes from: an op "made" it, or it was "given", or is a "mask" or a "gradient"."""

    kind: str
    time: int
    event: str
    site: _Site | None
    details: list[str]

    @property
    def is_suspect(self) -> bool:
        return self.kind in ("made", "given")

    def __str__(self) -> str:
        site = self.site or "  in an op that ran before the block; put the forward pass inside it to see the line"
        return "\n".join([self.event, str(site), *self.details])


class _Detector(Observer):
    def __init__(self) -> None:
        self._sites: dict[int, _Site | None] = {}  # of the ops on the tape
        self._origins: dict[int, _Origin] = {}  # of the tensors that hold bad values
        self._gradients: dict[int, _Origin] = {}  # of the bad gradients on their way to a node
        self._loose: dict[int, tuple[Tensor, _Origin]] = {}  # bad results that no op has used yet
        self._deriving: list[_Site | None] = []  # of the ops whose derivatives are running

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        results = apply(primitive, *inputs, **attrs)
        for out in trees.leaves(results):
            # A test such as isnan settles nothing, but argmax passes over a -inf as max does.
            if out.dtype.kind == "f" or primitive.name == "argmax":
                self._judge(primitive, inputs, out)
        return results

    def _site_of(self, node: Node, device: Device) -> _Site | None:
        """Under `vmap`, it may be the op on the whole batch that came by."""
        output = next(iter(node.output.items.values())) if isinstance(node.output, Bundle) else node.output
        return self._sites.get(node.id) or self._sites.get(unmapped(wrap(output, device)).id)

    def _judge(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor) -> None:
        site = self._deriving[-1] if self._deriving else _here()
        _remember(self._sites, out.id, site)
        if node := op_node(out):
            _remember(self._sites, node.id, site)
        if self._deriving:  # a derivative is judged by its result
            return
        values = values_of(out)
        is_clean = np.isfinite(values).all()
        for x in inputs:
            self._loose.pop(x.id, None)
            origin = self._origins.get(x.id)
            # Only -inf may vanish in arithmetic, as a log-probability does in exp. x / inf hides an overflow.
            is_absorbed = is_clean and primitive.name not in _SELECTORS
            if is_absorbed and origin and origin.is_suspect and not (values_of(x) < np.inf).all():
                self._fail(origin)
        if is_clean:
            return
        origin = self._origin_of(primitive, inputs, out, values)
        _remember(self._origins, out.id, origin)
        if origin.is_suspect:
            if primitive.family not in _CARRIERS and not np.isfinite(values).any():
                self._fail(origin)  # it has spread everywhere, so there is nothing left to select
            self._loose[out.id] = out, origin

    def _origin_of(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor, values: np.ndarray) -> _Origin:
        name, arrays = primitive.name, [values_of(x) for x in inputs]
        counting = arrays
        if primitive.family is families.ELEMENTWISE and unmapped(out) is not out:  # line the examples up
            counting = arrays = [values_of(where(out == out, x, x)) for x in inputs]
        if name == "where":  # what it leaves out is gone
            counting = [arrays[0], np.where(arrays[0], arrays[1], 0), np.where(arrays[0], 0, arrays[2])]
        bad = [(x, array) for x, array in zip(inputs, counting) if not np.isfinite(array).all()]
        inherited = sorted((self._origins[x.id] for x, _ in bad if x.id in self._origins), key=lambda o: o.time)
        for origin in inherited:
            if origin.kind != "mask":
                return origin

        details = [f"  input {i}: {_in_numbers(array)}" for i, array in enumerate(arrays)]
        is_product = primitive.family is families.CONTRACTION or name == "linear"  # no mask belongs in one
        for x, array in bad:
            if x.id not in self._origins and (is_product or isinstance(x, Parameter) or np.isnan(array).any()):
                holder = mention(x) if name_of(owner_of(x)) else "an input"
                cure = "Check the data, or the step that last wrote to it."
                event = f"{name} got {_kind(array)} in {holder}, which no op in this block made."
                return _Origin("given", out.id, event, _here(), [*details, cure])

        if np.isnan(values).any() or not bad or is_product:
            is_new = True
        elif primitive.family is families.ELEMENTWISE:
            is_new = (np.isinf(values) & functools.reduce(np.logical_and, (np.isfinite(a) for _, a in bad))).any()
        else:
            is_new = False
        if is_new:
            cure = _CURES.get(name, _OVERFLOW)
            if bad:
                cure = "An input holds an infinity, and inf - inf and 0 * inf are NaN. Apply masks with mg.where."
            event = f"{name} made {_kind(values)} in the forward pass."
            return _Origin("made", out.id, event, _here(), [*details, cure])
        if inherited:
            return inherited[0]
        cure = "If it is a mask, it hides something that the loss needs, such as the right class."
        return _Origin("mask", out.id, f"{name} got an infinity that reaches the loss.", _here(), [cure])

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        if self._deriving:
            return self.rest.pull_back(node, grad, derivative)
        incoming = values_of(grad)
        if (origin := self._origins.get(node.id)) and origin.kind != "gradient":
            is_bad = ~np.isfinite(values_of(wrap(node.output, grad.device)))
            if (is_bad & (incoming != 0)).any():
                self._fail(origin)  # the loss depends on it
        site = self._site_of(node, grad.device)
        _remember(self._sites, node.id, site)  # `gave_nan` may need it once the node has been freed
        if node.primitive is UNKNOWN_SLOPE and incoming.any():
            self._fail(_indeterminate(node, site))
        self._deriving.append(site)
        try:
            parts = self.rest.pull_back(node, grad, derivative)
        finally:
            self._deriving.pop()

        origin = self._gradients.pop(node.id, None)
        sent = [
            (x, part) for x, needed, part in zip(node.inputs or (), node.needs, parts) if needed and part is not None
        ]
        if origin and not sent:
            self._fail(origin)  # this node is the input of a transform
        for x, part in sent:
            tensor = unmapped(part if isinstance(part, Tensor) else part.values)
            if np.isfinite(values := tensor.numpy()).all():
                continue
            origin = origin or self._blame_derivative(node, site, incoming, values)
            # The sweep may skip a view's node, and no view drops a gradient. Another op may: sqrt(relu(x)).
            target = node_of(source_of(x))
            if target is None:
                self._fail(origin)
            self._gradients.setdefault(target.id, origin)
            self._gradients.setdefault(node_or_leaf(x).id, origin)
            _remember(self._origins, tensor.id, origin)
        return parts

    def gave_nan(self, node: Node, places: Tensor) -> None:
        if values_of(places).any():
            self._fail(_indeterminate(node, self._sites.get(node.id)))

    def _blame_derivative(self, node: Node, site: _Site | None, incoming: np.ndarray, values: np.ndarray) -> _Origin:
        name, arrays = node.primitive.name, [values_of(x) for x in node.inputs or ()]
        details = [f"  input {i}: {_in_numbers(array)}" for i, array in enumerate(arrays)]
        details += [f"  gradient of its output: {_in_numbers(incoming)}", _CURES.get(name, _OVERFLOW)]
        verb = "made" if np.isfinite(incoming).all() else "got"
        event = f"The gradient of {name} {verb} {_kind(values)} in the backward pass."
        return _Origin("gradient", node.id, event, site, details)

    def first_loose(self) -> _Origin | None:
        """The origin of the oldest bad result that nothing has dropped or overwritten."""
        origins = [origin for tensor, origin in self._loose.values() if not np.isfinite(values_of(tensor)).all()]
        return min(origins, key=lambda origin: origin.time, default=None)

    def _fail(self, origin: _Origin) -> NoReturn:
        # Writes are not ops: a NaN found in a parameter was made by whatever was assigned to it.
        if origin.kind == "given" and (earlier := self.first_loose()) and earlier.time < origin.time:
            origin = earlier
        self._loose.clear()
        self._gradients.clear()
        raise AnomalyError(str(origin))


def _indeterminate(node: Node, site: _Site | None) -> _Origin:
    """For a zero that has met an infinite slope."""
    if node.primitive is UNKNOWN_SLOPE:
        event = "A second derivative met 0 * infinity at a root, a norm or an abs of 0, so it is NaN."
        name = "sqrt"
    else:
        name = node.primitive.name
        event = f"The gradient of {name} met 0 * infinity, so it is NaN: a later op is flat where {name} is steep."
    cure = _AWAY_FROM_THE_POINT.get(name, "Keep the input away from the point where the slope is infinite.")
    return _Origin("gradient", node.id, event, site, [f"Simplify the formula, so that the two ops cancel. {cure}"])


def _here() -> _Site:
    return _Site(user_line(), tuple(running_modules()))


def _remember(table: dict[int, Any], key: int, value: object) -> None:
    table[key] = value
    if len(table) > 2 * _REMEMBERED:
        for old in list(table)[:_REMEMBERED]:
            del table[old]


def _kind(values: np.ndarray) -> str:
    return "a NaN" if np.isnan(values).any() else "an infinity"


def _in_numbers(values: np.ndarray) -> str:
    if values.ndim == 0:
        return f"{values.item():.4g}"
    finite, nans, infinities = values[np.isfinite(values)], np.isnan(values).sum(), np.isinf(values).sum()
    parts = [f"shape {values.shape}"]
    if finite.size:
        low, high = finite.min().item(), finite.max().item()
        parts.append(f"all {low:.4g}" if (values == low).all() else f"from {low:.4g} to {high:.4g}")
    return ", ".join(parts + [f"{nans} NaN"] * bool(nans) + [f"{infinities} infinite"] * bool(infinities))


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """In this block, raise `AnomalyError` for the first op that makes a NaN or an infinity, forward or backward.

    The error names the op, the line and the layer. A value that `where` or `clip` throws away raises
    nothing, and neither does a -inf mask. Jitted functions run plain here, and every op is slower.
    Where a derivative is 0 * infinity, as for `cos(sqrt(x))` at 0, it names the op with the infinite slope.

    >>> x = mg.tensor([0.0, 4.0], requires_grad=True)
    >>> try:
    ...     with mg.detect_anomaly():
    ...         grads = x.sqrt().sum().backward()
    ... except mg.AnomalyError as error:
    ...     print(str(error).splitlines()[0])
    The gradient of sqrt made an infinity in the backward pass.
    """
    host_only("mg.detect_anomaly", "Put the `with` around the call of the jitted function.")
    detector = _Detector()
    try:
        with detector:
            yield
    except Exception as error:
        if not isinstance(error, AnomalyError) and (origin := detector.first_loose()):
            error.add_note(f"Before this error, {origin}")
        raise
    if origin := detector.first_loose():
        raise AnomalyError(str(origin))

"""Finding the place at which a wrong gradient first goes wrong.

A gradient is a chain of derivative rules. So either one of those rules is wrong, or the chain is broken:

- `first_wrong_op` checks each op of the forward pass by itself, on the inputs that it really had.
- `where_the_tape_is_cut` finds a value that changes with a variable although it is off the tape.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.singularities import is_custom_op
from minigrad.core import Attrs, Interpreter, Primitive, Tensor, apply, trees, using
from minigrad.core.errors import MinigradError, user_line
from minigrad.nn.module_paths import path_of, running_modules, title_of
from minigrad.testing.finite_differences import Comparison
from minigrad.testing.probes import Probe, first_wrong
from minigrad.testing.subject import ByVariable, Subject, random_weights
from minigrad.transforms.attached_rules import ATTACH_RULE

_MOST_CALLS_OF_A_KIND = 4  # How many calls of one op, with the same shapes, are checked.
_MAX_ELEMENTS_OF_AN_OP = 64  # An op with more input elements is checked along a few directions.


class OpCall(NamedTuple):
    """One op that the function has applied."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    attrs: Attrs
    results: list[Tensor]
    place: str  # The user's line, and the layer if there is one.

    @property
    def is_handwritten(self) -> bool:
        """Whether the user has written its derivative rule."""
        return self.primitive is ATTACH_RULE or is_custom_op(self.primitive)

    @property
    def name(self) -> str:
        name: str = self.attrs["rule"].name if self.primitive is ATTACH_RULE else self.primitive.name
        return "a custom op" if name == "<lambda>" else name

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """The inputs as the user sees them. The op of a `custom_vjp` has its results in front of those."""
        return self.inputs[self.attrs["rule"].value_count :] if self.primitive is ATTACH_RULE else self.inputs

    def as_subject(self) -> Subject:
        """Return this call by itself, as a function of those operands that need a gradient."""
        positions = [i for i, x in enumerate(self.operands) if x.requires_grad]

        def run(*variables: Tensor) -> Any:
            replaced = dict(zip(positions, variables))
            operands = [replaced.get(i, x) for i, x in enumerate(self.operands)]
            if self.primitive is ATTACH_RULE:
                results = self.attrs["rule"].compute(operands)
                return results[0] if len(results) == 1 else results
            return apply(self.primitive, *operands, **self.attrs)

        return Subject(run, [self.operands[i] for i in positions], [f"input {i}" for i in positions])


class OpLog(Interpreter):
    """An interpreter that lists the ops which run under it, in `calls`."""

    # With this flag, `mg.remat` simply calls its function, with no recomputing, so the ops in that function are seen.
    observes_derivatives = True

    def __init__(self, opens_composites: bool = False) -> None:
        self.calls: list[OpCall] = []
        self._opens_composites = opens_composites

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        """Return whether a composite op, such as a softmax, is to run as the simpler ops that define it."""
        return self._opens_composites

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        result = apply(primitive, *inputs, **attrs)
        self.calls.append(OpCall(primitive, inputs, attrs, trees.leaves(result), current_place()))
        # A composite's own ops are listed after it. The newest op is suspected first, so they are blamed before it is.
        if self._opens_composites and primitive.definition and primitive is not ATTACH_RULE:
            with using(interpreter=self):
                primitive.definition(*inputs, **attrs)
        return result


def current_place() -> str:
    """Return the user's line that is running, and the layer if there is one."""
    modules = running_modules()
    if not modules:
        return f"at {user_line()}"
    path = path_of(modules)
    layer = f"layer '{path}', {title_of(modules[-1])}" if path else title_of(modules[-1])
    return f"in {layer}, at {user_line()}"


def calls_of(subject: Subject, shifts: ByVariable | None = None) -> list[OpCall]:
    """Return the ops of the function's forward pass."""
    log = OpLog(opens_composites=subject.by_definition)
    subject.changed(order=1).outputs(shifts, log)
    return log.calls


def _suspects(subject: Subject) -> list[tuple[OpCall, Subject]]:
    """Return the ops on the tape, each as a subject. The user's own come first, and otherwise the newest does."""
    calls = [call for call in reversed(calls_of(subject)) if any(x.requires_grad for x in call.results)]
    calls.sort(key=lambda call: not call.is_handwritten)
    counts = Counter[object]()
    suspects = []
    for call in calls:
        kind = call.name, call.place if call.is_handwritten else "", *(x.shape for x in call.inputs)
        counts[kind] += 1
        if counts[kind] <= _MOST_CALLS_OF_A_KIND:
            suspects.append((call, call.as_subject().changed(order=subject.order, by_definition=subject.by_definition)))
    return suspects


def first_wrong_op(whole: Comparison) -> tuple[OpCall, Comparison, Probe] | None:
    """Return an op whose derivative is wrong by itself, with its comparison and the wrong probe."""
    # The fault may show only with the very large or very small incoming gradients that `whole` was given.
    size_of_weights = np.abs(whole.weights).max() / 2  # before they are scaled, the random weights are about 2
    scale = 1.0 if 0.1 < size_of_weights < 10 else size_of_weights
    for call, subject in _suspects(whole.subject):
        # An op that cannot run by itself, or whose result is infinite, as a mask's is, gives no evidence.
        with suppress(MinigradError, ValueError):
            values = subject.values()
            if not np.isfinite(values).all():
                continue
            for sign in (1, -1) if values.size == 1 else (1,):
                comparison = Comparison(subject, sign * scale * random_weights(values.size), whole.tolerances)
                probe = first_wrong(comparison, _MAX_ELEMENTS_OF_AN_OP)
                if probe:
                    return call, comparison, probe
    return None


def op_that_raises(subject: Subject, error: Exception) -> OpCall | None:
    """Return an op whose backward pass raises the same error by itself."""
    for call, alone in _suspects(subject):
        try:
            alone.gradients(random_weights(alone.values().size))
        except type(error):
            return call
    return None


def where_the_tape_is_cut(subject: Subject, shifts: ByVariable) -> list[str]:
    """Describe each place where a value that changes with the shift leaves the tape, or comes from off the tape."""
    # The shift is small, so both runs apply the same ops, and their calls can be paired.
    calls, shifted_calls = calls_of(subject), calls_of(subject, shifts)
    if [call.name for call in calls] != [call.name for call in shifted_calls]:
        return []
    changed_constants: set[int] = set()
    results_of_ops = {x.id for call in calls for x in call.results}
    for call, shifted in zip(calls, shifted_calls):
        for x, other in zip([*call.inputs, *call.results], [*shifted.inputs, *shifted.results]):
            if x.dtype.kind == "f" and not x.requires_grad and not np.array_equal(x.numpy(), other.numpy()):
                changed_constants.add(x.id)

    def is_changed(x: Tensor) -> bool:
        return x.id in changed_constants

    places = []
    for call in calls:
        if any(x.requires_grad for x in call.inputs) and any(map(is_changed, call.results)):
            places.append(f"a value leaves the tape {call.place}")
        elif any(is_changed(x) and x.id not in results_of_ops for x in call.inputs):
            places.append(f"{call.name} gets a value that was computed off the tape, {call.place}")
    return list(dict.fromkeys(places))

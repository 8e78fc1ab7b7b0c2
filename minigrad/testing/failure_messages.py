"""The message of a failed `gradcheck`: two numbers to check by hand, the op at fault, and the probable mistake."""

from __future__ import annotations

import math

import numpy as np

from minigrad.autodiff.custom_rules import GradientShapeError
from minigrad.core.errors import MinigradError, ShapeError
from minigrad.testing.evidence import Evidence
from minigrad.testing.finite_differences import Comparison
from minigrad.testing.localising import OpCall, first_wrong_op, op_that_raises, where_the_tape_is_cut
from minigrad.testing.mistakes import probable_mistake
from minigrad.testing.probes import Probe, wrong_element
from minigrad.testing.results import CheckFailure, Mistake
from minigrad.testing.subject import Subject, unit

_MOST_PLACES = 3  # How many places at which the tape is cut are listed.
_CUT_OFF = Mistake(
    "missing",
    "a gradient is missing, because part of the computation is off the tape. `.detach()`, `.item()`, `.numpy()`, "
    "`float(x)`, `mg.tensor(x)` and `mg.no_grad()` all cut the tape. Use tensor ops on the tensor itself.",
)


def wrong_gradient_failure(comparison: Comparison, probe: Probe) -> CheckFailure:
    """Return the error for a probe that has found a wrong slope."""
    subject = comparison.subject
    position = wrong_element(comparison, probe)
    numbers, meaning = _two_numbers(comparison, probe, position)
    element = _index(probe.direction.shape, position)
    lines = [f"The derivative of order {subject.order} is wrong for {probe.name}, at element {element}: {numbers}."]
    lines.append(f"Both numbers are {meaning}.")
    if subject.by_definition:
        lines.append(
            "The mistake is in an op's definition. It shows only under mg.definitions_only(), since otherwise a faster "
            "kernel runs in the definition's place."
        )

    culprit = first_wrong_op(comparison)
    if culprit:
        call, op_comparison, op_probe = culprit
        op_position = wrong_element(op_comparison, op_probe)
        lines.append(f"The numbers first differ at {_rule_of(call)}, for its {op_probe.name}.")
        op_numbers, op_meaning = _two_numbers(op_comparison, op_probe, op_position)
        if op_numbers != numbers:
            op_element = _index(op_probe.direction.shape, op_position)
            lines.append(f"For that op alone, at element {op_element}, {op_numbers}. Those are {op_meaning}.")
        return probable_mistake(Evidence(op_comparison, op_probe, op_position, call)).failure(*lines)

    step = probe.verdict.measured.step
    places = where_the_tape_is_cut(subject, {probe.name: step * unit(probe.direction.shape, position)})
    if places:
        lines.append(f"The numbers first differ where {', or where '.join(places[:_MOST_PLACES])}.")
    if places or subject.order > 1 or not comparison.grads[probe.name].any():
        return _CUT_OFF.failure(*lines)
    return probable_mistake(Evidence(comparison, probe, position, None)).failure(*lines)


def backward_pass_failure(subject: Subject, error: Exception) -> CheckFailure:
    """Return the error for a backward pass that has raised, although the forward pass has run."""
    lines = [f"The backward pass raises {type(error).__name__}: {error}"]
    call = op_that_raises(subject, error)
    if call:
        lines.append(f"That happens in {_rule_of(call)}.")
    if isinstance(error, GradientShapeError):
        explanations = {
            "broadcast": "the input was broadcast in the forward pass, and its gradient is not summed over those axes.",
            "transpose": "the gradient is transposed.",
            "axis": "the gradient is summed or sliced along the wrong axis.",
            "shape": "the gradient does not have the shape of its input.",
        }
        return Mistake(error.mistake, explanations[error.mistake]).failure(*lines)
    if isinstance(error, ShapeError) and "matmul" in str(error):
        explanation = "a transpose is missing or misplaced. For a @ b, the gradients are g @ b.T and a.T @ g."
        return Mistake("transpose", explanation).failure(*lines)
    if isinstance(error, ShapeError) and "broadcast" in str(error):
        explanation = (
            "two tensors meet along the wrong axis. Put back each axis that a sum removed, with keepdims=True."
        )
        return Mistake("axis", explanation).failure(*lines)
    return CheckFailure("\n".join(lines), "error")


def _rule_of(call: OpCall) -> str:
    return f"the derivative rule of {call.name}, which is called {call.place}"


def _index(shape: tuple[int, ...], position: int) -> list[int]:
    return [int(i) for i in np.unravel_index(position, shape)]


def _two_numbers(comparison: Comparison, probe: Probe, position: int) -> tuple[str, str]:
    """Return the two slopes of one output with respect to one element, and a phrase that says what they are."""
    name = probe.name
    direction = {name: unit(probe.direction.shape, position)}
    subject = comparison.subject
    value = subject.point(name).flat[position]
    if subject.order > 1:
        # The gradient of the plain sum of the outputs is one that a student can work out. Use it, if it is wrong too.
        summed = Comparison(subject.changed(sums_outputs=True), comparison.weights, comparison.tolerances)
        if summed.judge(direction).outcome == "wrong":
            comparison = summed
            subject = summed.subject

    output = _wrong_output(comparison, direction, probe.verdict.measured.step)
    own_weight = comparison.weights[output]  # the random incoming gradient with which this output failed
    one_digit = float(f"{own_weight:.0e}")  # the same, rounded so that it is easy to work with by hand
    # A rule that ignores the incoming gradient is right for a gradient of 1, so some others may have to be tried.
    for incoming in (1.0, 2.0, -2.0, one_digit, own_weight):
        weights = incoming * unit(comparison.weights.shape, output)
        try:
            verdict = Comparison(subject, weights, comparison.tolerances).judge(direction, looks_elsewhere=False)
        except MinigradError:
            continue
        if verdict.outcome == "wrong":
            meaning = f"the slope of {_output_name(subject, output)} with respect to that element, at {value:.6g}"
            if incoming != 1:
                meaning += f", times an incoming gradient of {incoming:.6g}"
            break
    else:
        verdict = comparison.judge(direction, looks_elsewhere=False)
        meaning = "slopes of one fixed random mix of the outputs, since each output by itself is right"
    if subject.order > 1:
        meaning += f". That gradient is of {'the sum' if subject.sums_outputs else 'a fixed random mix'} of the outputs"
    # Adding 0.0 turns a negative zero into a plain one.
    claimed, measured = verdict.claimed + 0.0, verdict.measured.slope + 0.0
    return f"the tape gives {claimed:.6g}, but finite differences give {measured:.6g}", meaning


def _wrong_output(comparison: Comparison, direction: dict[str, np.ndarray], step: float) -> int:
    """Return the flat position of an output whose slope along the direction is wrong, by halving the outputs."""
    ((name, along),) = direction.items()
    slopes = comparison.slopes(direction, step)

    def discrepancy(outputs: np.ndarray) -> float:
        weights = np.zeros(comparison.weights.shape)
        weights[outputs] = comparison.weights[outputs]
        claimed = comparison.subject.gradients(weights)[name][along != 0].sum()
        return float(np.nan_to_num(abs(claimed - weights @ slopes), nan=math.inf))

    # An output that really depends on the element makes the clearer example, if one of those is wrong.
    outputs = np.flatnonzero(slopes)
    if not len(outputs) or discrepancy(outputs) <= 1e-4 * np.abs(comparison.weights * slopes).sum():
        outputs = np.arange(len(slopes))
    while len(outputs) > 1:
        outputs = max(np.array_split(outputs, 2), key=discrepancy)
    return int(outputs[0])


def _output_name(subject: Subject, position: int) -> str:
    """Name the element at a position of the flat vector of all the outputs."""
    for name, values in subject.outputs().items():
        if position < values.size:
            return f"element {_index(values.shape, position)} of {name}" if values.ndim else name
        position -= values.size
    raise IndexError(position)

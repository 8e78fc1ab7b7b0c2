"""`gradcheck`: comparing the derivatives on the tape with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import refuse_while_tracing
from minigrad.core.errors import MinigradError
from minigrad.testing.failure_messages import backward_pass_failure, wrong_gradient_failure
from minigrad.testing.finite_differences import DEFAULT_ATOL, Comparison, Tolerances
from minigrad.testing.probes import Probe, probe_all
from minigrad.testing.results import CheckFailure, Mistake
from minigrad.testing.subject import Subject, random_weights, unit

# A right derivative rule is linear in the incoming gradient. These factors expose a rule that clips it, or thresholds
# it.
_SCALES_OF_THE_INCOMING_GRADIENT = (-(2.0**20), 2.0**-30)


class ReportRow(NamedTuple):
    """What was compared for one input or parameter, at one order."""

    name: str
    order: int
    shape: tuple[int, ...]
    probes: int  # The number of elements or directions that were compared.
    is_sampled: bool  # Whether those were a few directions, rather than all the elements.
    worst_error: float  # The largest difference between the tape's slope and the measured slope.
    kinks: int  # The number of probes at which the function has no slope.


@dataclass(frozen=True)
class GradcheckReport:
    """What `gradcheck` has compared. Print it, or let a notebook show it.

    Attributes:
        rows: One row for each input or parameter, and for each order of derivative.
    """

    rows: tuple[ReportRow, ...]

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.rows)
        lines = []
        for row in self.rows:
            what = "sampled directions" if row.is_sampled else "elements"
            line = f"{row.name:{width}}  order {row.order}  shape {row.shape}: {row.probes} {what}"
            line += f", largest error {row.worst_error:.1e}"
            if row.kinks:
                line += f", {row.kinks} at a kink"
            lines.append(line)
        return "\n".join(lines)

    __repr__ = __str__


def gradcheck(
    f: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    max_elements: int = 400,
    definitions: bool = True,
    linearity: bool = True,
) -> GradcheckReport:
    """Check the derivatives of `f(*inputs)` against finite differences, and diagnose any that are wrong.

    The float tensors, arrays, numbers and modules among the inputs are copied to float64 and checked. So is `f`, if it
    is a module. Every evaluation sees the same random draws and running statistics, so dropout and batch norm are fine.
    A kink, such as that of `relu` at 0, is only counted.

    Args:
        f: A function or a module that returns float tensors, which may be nested.
        *inputs: The arguments of `f`, which may be nested.
        order: The highest order of derivative to check.
        eps: The first step of the finite differences. Other steps are tried where it does not suit.
        rtol: The relative difference between two slopes that is accepted.
        atol: An absolute difference that is accepted too. It counts only if it is raised above the default, so
            that by default tiny gradients are checked as strictly as others.
        max_elements: Up to this many elements in all are checked one by one. Beyond that, each input is checked along
            a few directions.
        definitions: Whether to check each built-in op's plain definition too, besides the faster code (its *kernel*)
            that usually runs in its place.
        linearity: Whether to check with very large and very small incoming gradients too.

    Raises:
        CheckFailure: If a derivative is wrong. The message names the op, shows two numbers, and gives the probable
            cause.

    Examples:
        >>> mg.testing.gradcheck(mg.relu, mg.tensor([-1.0, 0.0, 1.0])).rows[0].kinks
        1
        >>> cube = mg.custom_op(lambda x: x**3, lambda g, out, x: g * x**2)
        >>> try:
        ...     mg.testing.gradcheck(cube, mg.tensor([2.0, 1.0]))
        ... except mg.testing.CheckFailure as failure:
        ...     print(failure.mistake)
        factor
    """
    __tracebackhide__ = True  # This keeps pytest from showing this function's source beside the message.
    refuse_while_tracing("gradcheck", "Call it outside the function.")
    if order < 1:
        raise ValueError(f"order must be at least 1, but got {order}.")
    if not (eps > 0 and rtol >= 0 and atol >= 0):
        raise ValueError(f"eps must be above 0, and rtol and atol at least 0, but got {eps}, {rtol} and {atol}.")
    subject = Subject(f, inputs)
    if not subject.variables:
        raise ValueError("gradcheck has nothing to check. Pass float tensors, or a module, after the function.")
    subject.require_float64_outputs()

    rows = []
    try:
        with np.errstate(all="ignore"):
            for each_order in range(1, order + 1):
                comparison = _compare(subject.changed(order=each_order), Tolerances(eps, rtol, atol))
                rows += _check(comparison, max_elements)
                for variant, factor in _variants(comparison, definitions, linearity):
                    _check_where_it_differs(variant, comparison, factor)
    except CheckFailure as failure:
        # The frames of the search would only bury the message. An error from the user's own rule stays as the cause.
        raise failure.with_traceback(None) from failure.__cause__
    return GradcheckReport(tuple(rows))


def _compare(subject: Subject, tolerances: Tolerances) -> Comparison:
    """Run the subject forwards and backwards, after making sure that finite differences can say anything about it."""
    values = subject.values()
    if not np.isfinite(values).all():
        what = "The function" if subject.order == 1 else f"A derivative of order {subject.order - 1}"
        problem = f"{what} is {values[~np.isfinite(values)][0]} at these inputs, so there is no slope to compare."
        raise CheckFailure(problem, "not finite")
    if not np.allclose(values, subject.values(), rtol=1e-12, atol=1e-12 * np.abs(values).max(initial=0)):
        explanation = (
            "it draws from np.random, or keeps state in a Python variable. Draw from mg.random instead, whose draws "
            "gradcheck repeats, and keep state in a module."
        )
        raise Mistake("not repeatable", explanation).failure("The function gives two results for the same inputs.")
    try:
        return Comparison(subject, random_weights(values.size), tolerances)
    except (MinigradError, ValueError, IndexError) as error:
        raise backward_pass_failure(subject, error) from error


def _check(comparison: Comparison, max_elements: int) -> list[ReportRow]:
    probes: dict[str, list[Probe]] = {name: [] for name in comparison.grads}
    for probe in probe_all(comparison, max_elements):
        if probe.verdict.outcome == "wrong":
            raise wrong_gradient_failure(comparison, probe)
        probes[probe.name].append(probe)

    rows = []
    for name, its_probes in probes.items():
        right = [probe.verdict for probe in its_probes if probe.verdict.outcome == "right"]
        row = ReportRow(
            name,
            comparison.subject.order,
            comparison.grads[name].shape,
            probes=len(its_probes),
            is_sampled=any(probe.is_sampled for probe in its_probes),
            worst_error=max((abs(verdict.claimed - verdict.measured.slope) for verdict in right), default=0.0),
            kinks=len(its_probes) - len(right),
        )
        rows.append(row)
    return rows


def _variants(comparison: Comparison, definitions: bool, linearity: bool) -> Iterator[tuple[Comparison, float]]:
    """Yield other ways to get the gradients, each with the factor by which its gradients should differ."""
    subject, weights, tolerances = comparison.subject, comparison.weights, comparison.tolerances
    if definitions:
        yield _compare(subject.changed(by_definition=True), tolerances), 1.0
    if linearity:
        for factor in _SCALES_OF_THE_INCOMING_GRADIENT:
            yield Comparison(subject, factor * weights, tolerances._replace(atol=0)), factor


def _check_where_it_differs(variant: Comparison, checked: Comparison, factor: float) -> None:
    """Probe a variant only where its gradients differ from those that have passed, which is usually nowhere."""
    _, rtol, atol = checked.tolerances
    for name, grad in checked.grads.items():
        gaps = np.nan_to_num(np.abs(variant.grads[name] / factor - grad), nan=np.inf)
        is_only_rounding = gaps.max(initial=0) <= rtol * np.abs(grad).max(initial=0)
        if is_only_rounding or (atol > DEFAULT_ATOL and gaps.max() <= atol):
            continue
        direction = unit(grad.shape, int(gaps.argmax()))
        verdict = variant.judge({name: direction})
        if verdict.outcome == "wrong":
            raise wrong_gradient_failure(variant, Probe(name, direction, verdict, is_sampled=False))

"""Checking gradients against finite differences."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.backward import gradients
from minigrad.autodiff.pruning import between
from minigrad.core import QUIET, Node, Tensor, float64, host_only, mode, tick, trees, using
from minigrad.core.errors import DTypeError
from minigrad.nn.module import Module
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import as_tensor
from minigrad.ops.undo import Undo

__all__ = ["GradcheckReport", "gradcheck"]

_DIRECTIONS = 2  # for each input that is too big to check whole, beside its steepest element


class Checked(NamedTuple):
    name: str
    order: int
    shape: tuple[int, ...]
    probes: int
    is_sampled: bool
    worst_error: float
    kinks: int


@dataclass(frozen=True)
class GradcheckReport:
    """What `gradcheck` compared: one row for each input or parameter, and order."""

    rows: tuple[Checked, ...]

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.rows)
        return "\n".join(
            f"{row.name:{width}}  order {row.order}  shape {row.shape}: {row.probes} "
            f"{'sampled directions' if row.is_sampled else 'elements'}, largest error {row.worst_error:.1e}"
            + f", {row.kinks} at a kink"
            * bool(row.kinks)
            for row in self.rows
        )

    __repr__ = __str__


def gradcheck(
    f: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    max_elements: int = 400,
) -> GradcheckReport:
    """Compare the derivatives of `f(*inputs)` on the tape with finite differences, up to `order`.

    Float tensors, arrays and modules among the inputs (and `f`, if it is a module) are copied to
    float64 and checked; nothing that was passed in changes. Every evaluation sees the same random
    draws and running statistics. Up to `max_elements` elements in all are checked one by one; beyond
    that, each input along a few directions. A wrong derivative raises `AssertionError`; a kink is only counted.

    >>> mg.testing.gradcheck(mg.relu, mg.tensor([-1.0, 0.0, 1.0])).rows[0].kinks
    1
    """
    host_only("gradcheck", "Call it outside the function.")
    if order < 1:
        raise ValueError(f"order must be at least 1, but got {order}.")
    problem = _Problem(f, inputs)
    is_small = sum(x.size for x in problem.variables.values()) <= max_elements
    whole = {name for name, x in problem.variables.items() if is_small or x.size <= _DIRECTIONS + 1}
    rows: list[Checked] = []
    for each_order in range(1, order + 1):
        comparison = _Comparison(problem, each_order, eps, rtol, atol)
        rows += [QUIET.copy().run(comparison.check, name, name in whole) for name in problem.variables]
    return GradcheckReport(tuple(rows))


class _Problem:
    """Float64 copies of the inputs, and `f` as one number that depends on them."""

    def __init__(self, f: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self._since = tick()
        self.variables: dict[str, Tensor] = {}
        self._copies: dict[int, Any] = {}  # shared with deepcopy, so that ties between inputs survive
        self._f = self._copy("", f) if isinstance(f, Module) else f
        self._inputs = [
            trees.map_with_paths(self._copy, value, is_leaf=trees.is_settings, path=f"input {position}")
            for position, value in enumerate(inputs)
        ]
        if not self.variables:
            raise ValueError("gradcheck has nothing to check. Pass float tensors, or a module, after the function.")
        self.is_weighted = False

    def _copy(self, name: str, value: Any) -> Any:
        if isinstance(value, Module):
            twin = copy.deepcopy(value, self._copies).astype(float64)
            for path, param in twin.named_parameters():
                if param.requires_grad and not any(param is known for known in self.variables.values()):
                    self.variables[f"'{path}'" + (f" of {name}" if name else "")] = param
            return twin
        if isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f":
            self.variables[name] = Tensor(value, float64, requires_grad=True)
            return self.variables[name]
        return value

    def evaluate(self, order: int, with_gradients: bool = False) -> tuple[float, float, dict[str, np.ndarray]]:
        """The number for this order, the size of its terms, and perhaps its gradients.

        For order 1 it is a fixed random mix of the outputs; for each next order, of the gradients.
        """
        rng = np.random.default_rng(0)
        # Each evaluation sees the same random state and running statistics.
        with using(grad=True, differentiating=mode.differentiating or self._since), Undo():
            parts = [as_tensor(out) for out in trees.leaves(self._f(*self._inputs))]
            parts = [part for part in parts if part.dtype.kind == "f"]
            if with_gradients:
                self._refuse_float32(parts)
            self.is_weighted = order > 1 or sum(part.size for part in parts) != 1
            for _ in range(order - 1):
                parts = list(self._gradients(_mixed(parts, rng)[0], create_graph=True).values())
            total, size = _mixed(parts, rng)
            grads = self._gradients(total, create_graph=False) if with_gradients else {}
            return total.item(), size, {name: grad.numpy() for name, grad in grads.items()}

    def _gradients(self, total: Tensor, create_graph: bool) -> dict[str, Tensor]:
        with using(grad=create_graph):
            found = gradients([(total, as_tensor(1.0, float64, total.device))]) if total.requires_grad else {}
            return {name: found[x] if x in found else zeros_like(x) for name, x in self.variables.items()}

    def _refuse_float32(self, outputs: list[Tensor]) -> None:
        if not outputs:
            raise ValueError("gradcheck needs a function that returns float tensors.")
        nodes, _ = between(list(self.variables.values()), outputs, self._since)
        if narrow := [node for node in nodes if isinstance(node, Node) and node.output.dtype != float64]:
            raise DTypeError(
                f"The function computes {narrow[0].primitive.name} in float32, which is too coarse for finite "
                "differences.",
                "Pass each module that it uses as an input, so that gradcheck can copy it to float64.",
            )


def _mixed(parts: list[Tensor], rng: np.random.Generator) -> tuple[Tensor, float]:
    """A sum of all the elements with fixed weights, which differ so that errors cannot cancel."""
    is_single = sum(part.size for part in parts) == 1
    total, size = as_tensor(0.0, float64), 0.0
    for part in parts:
        terms = part * (1.0 if is_single else rng.uniform(0.5, 1.5, part.shape) * rng.choice([-1, 1], part.shape))
        total, size = total + terms.sum().to("cpu"), size + float(np.abs(terms.numpy()).sum())
    return total, size


class _Comparison:
    def __init__(self, problem: _Problem, order: int, eps: float, rtol: float, atol: float) -> None:
        self.problem, self.order, self.eps, self.rtol = problem, order, eps, rtol
        self.value, size, self.grads = problem.evaluate(order, with_gradients=True)
        if not math.isfinite(self.value):
            what = "The function" if order == 1 else f"A derivative of order {order - 1}"
            raise AssertionError(f"{what} is {self.value} at these inputs, so there is no slope to compare.")
        self.atol = atol + 4e-15 * size / eps  # what rounding alone does to a difference quotient
        self.rng = np.random.default_rng(order)
        self._nearby: list[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]] = []

    def check(self, name: str, whole: bool) -> Checked:
        grad, errors, kinks = self.grads[name], [0.0], 0
        if not np.isfinite(grad).all():
            raise self._failure(name, _unit(grad.shape, int(np.argmin(np.isfinite(grad)))))
        for direction in self._directions(grad, whole):
            claimed = float((grad * direction).sum())
            measured = self._measure(name, direction, claimed)
            if self._agree(claimed, measured):
                errors.append(abs(claimed - measured))
            elif self._is_kink(name, direction, claimed):
                kinks += 1
            else:
                raise self._failure(name, direction)
        return Checked(name, self.order, grad.shape, len(errors) - 1 + kinks, not whole, max(errors), kinks)

    def _directions(self, grad: np.ndarray, whole: bool) -> Iterator[np.ndarray]:
        for position in range(grad.size) if whole or not grad.size else [int(np.abs(grad).argmax())]:
            yield _unit(grad.shape, position)
        for _ in range(0 if whole else _DIRECTIONS):
            yield self.rng.normal(size=grad.shape) / math.sqrt(grad.size)

    def _agree(self, a: float, b: float) -> bool:
        return math.isfinite(a - b) and abs(a - b) <= self.atol + self.rtol * max(abs(a), abs(b))

    def _moved(
        self, shifts: dict[str, np.ndarray], with_gradients: bool = False
    ) -> tuple[float, dict[str, np.ndarray]]:
        variables = self.problem.variables
        start = {name: variables[name].numpy() for name in shifts}
        try:
            for name, shift in shifts.items():
                variables[name].assign(start[name] + shift)
            value, _, grads = self.problem.evaluate(self.order, with_gradients)
        finally:
            for name, values in start.items():
                variables[name].assign(values)
        return value, grads

    def _sides(self, name: str, direction: np.ndarray, step: float, base: dict[str, np.ndarray]) -> list[float]:
        return [self._moved({**base, name: base.get(name, 0) + sign * step * direction})[0] for sign in (-1, 1)]

    def _measure(
        self, name: str, direction: np.ndarray, claimed: float, base: dict[str, np.ndarray] | None = None
    ) -> float:
        """The central difference. If it disagrees, a longer step may beat rounding, and a shorter one curvature."""
        slopes = []
        for step in (self.eps, self.eps * 100, self.eps / 100):
            below, above = self._sides(name, direction, step, base or {})
            slopes.append((above - below) / (2 * step))
            if self._agree(claimed, slopes[-1]):
                return slopes[-1]
        return slopes[0]

    def _is_kink(self, name: str, direction: np.ndarray, claimed: float) -> bool:
        """Whether the slope jumps here, the tape picks a value in that region, and it is right close by."""
        slopes = []
        for step in (self.eps, 10 * self.eps):  # a jump can look the same from both sides, but not at two lengths
            below, above = self._sides(name, direction, step, {})
            slopes += [(self.value - below) / step, (above - self.value) / step]
        if self._agree(min(slopes), max(slopes)) or not math.isfinite(sum(slopes)):
            return False
        while len(self._nearby) < 4:
            shifts = {key: 1e-4 * self.rng.normal(size=grad.shape) for key, grad in self.grads.items()}
            for shift in (shifts, {key: -values for key, values in shifts.items()}):
                self._nearby.append((shift, self._moved(shift, with_gradients=True)[1]))
        around = [float((grads[name] * direction).sum()) for _, grads in self._nearby]
        right = [
            self._agree(slope, self._measure(name, direction, slope, shift))
            for slope, (shift, _) in zip(around, self._nearby)
        ]
        low, high = min(slopes + around), max(slopes + around)
        # Several kinks at one point can add up to a little outside what the samples saw.
        return sum(right) >= 3 and low - (high - low) / 2 <= claimed <= high + (high - low) / 2

    def _failure(self, name: str, direction: np.ndarray) -> AssertionError:
        """Halve a failing direction until one element is left, and describe that."""
        grad, positions = self.grads[name], np.flatnonzero(direction)

        def compare(chosen: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
            part = np.zeros(grad.shape)
            part.flat[chosen] = weights.flat[chosen]
            claimed = float((grad.flat[chosen] * part.flat[chosen]).sum())
            return claimed, self._measure(name, part, claimed)

        while len(positions) > 1:
            positions = max(np.array_split(positions, 2), key=lambda half: abs(np.subtract(*compare(half, direction))))
        claimed, measured = compare(positions, np.ones(grad.shape))
        element = [int(i) for i in np.unravel_index(positions[0], grad.shape)]
        return AssertionError(
            f"The derivative of order {self.order} is wrong for {name}, at element {element}: the tape gives "
            f"{claimed:.6g}, but finite differences give {measured:.6g}."
            + " Both are for one fixed random mix of the outputs."
            * self.problem.is_weighted
        )


def _unit(shape: tuple[int, ...], position: int) -> np.ndarray:
    direction = np.zeros(shape)
    direction.flat[position] = 1
    return direction

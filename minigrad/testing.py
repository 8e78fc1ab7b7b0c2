"""`gradcheck`, which checks the derivatives that backpropagation gives against finite differences.

A finite difference measures a slope by running the function twice: `(f(x + eps) - f(x - eps)) / (2 * eps)`. It needs no
derivative rule, so it is an independent check. Four ideas make it practical:

- The function's outputs are added up with fixed random weights, which gives one number with one gradient. To check
  second derivatives, the first derivatives are added up in the same way, and so on.
- The slope is measured along a *direction*, an array of the input's shape, and compared with the dot product of the
  gradient and the direction. A direction with a single 1 checks one element, and a random one checks a whole input.
- Everything runs in float64, since the subtraction would lose too many digits in float32.
- At a *kink*, such as `relu` has at 0, there is no single slope, so a mismatch there is counted and not raised.
"""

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

# An input that is too big to check element by element is checked along this many random directions, and at the element
# with the largest gradient.
_RANDOM_DIRECTIONS = 2
# To judge a kink, the gradient is also checked at this many random points, about this far away.
_NEARBY_POINTS = 4
_NEARBY_DISTANCE = 1e-4


class Checked(NamedTuple):
    """One row of a `GradcheckReport`: the outcome for one input or parameter, at one order of derivative.

    Attributes:
        name: The input or parameter, such as "input 0".
        order: 1 for first derivatives, 2 for second derivatives, and so on.
        shape: The shape of the input.
        probes: How many elements or directions were checked.
        is_sampled: Whether a few directions were checked, rather than every element.
        worst_error: The largest absolute difference between the two slopes, leaving out kinks.
        kinks: How many of the probes met a kink.
    """

    name: str
    order: int
    shape: tuple[int, ...]
    probes: int
    is_sampled: bool
    worst_error: float
    kinks: int


@dataclass(frozen=True)
class GradcheckReport:
    """What a successful `gradcheck` compared. Print it to see one line for each row.

    Attributes:
        rows: A named tuple `(name, order, shape, probes, is_sampled, worst_error, kinks)` for each input or parameter
            and each order of derivative. `probes` counts the elements that were checked, or the directions if
            `is_sampled`.

    Examples:
        >>> (row,) = mg.testing.gradcheck(mg.sin, mg.ones(3)).rows
        >>> row.name, row.probes, row.worst_error < 1e-6
        ('input 0', 3, True)
    """

    rows: tuple[Checked, ...]

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.rows)
        lines = []
        for row in self.rows:
            unit = "sampled directions" if row.is_sampled else "elements"
            line = (
                f"{row.name:{width}}  order {row.order}  shape {row.shape}: "
                f"{row.probes} {unit}, largest error {row.worst_error:.1e}"
            )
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
) -> GradcheckReport:
    r"""Check the derivatives that backpropagation gives for `f(*inputs)` against finite differences.

    For each element $x$ of an input, the derivative is compared with the central difference

    $$
    \frac{f(x + \epsilon) - f(x - \epsilon)}{2 \epsilon}
    $$

    The check runs on float64 copies, so nothing that was passed in changes. Every evaluation of `f` sees the same
    random draws and running statistics. A kink, where the slope jumps as that of `relu` does at 0, is counted but is
    not an error.

    Args:
        f: A function or a module that returns float tensors. If it is a module, its parameters are checked too.
        *inputs: The arguments of `f`. The floats, float tensors and float arrays among them are checked, and so are the
            parameters of modules.
        order: The highest order of derivative to check. With 2, first and second derivatives are checked.
        eps: The step $\epsilon$. If the two slopes disagree, steps 100 times longer and shorter are tried too.
        rtol: The difference that is allowed between the two slopes, as a fraction of the larger.
        atol: A further absolute difference that is allowed. An allowance for rounding is added to it.
        max_elements: If the inputs have at most this many elements in all, each element is checked. Otherwise each
            input is checked along a few directions.

    Returns:
        A `GradcheckReport` of what was compared.

    Raises:
        AssertionError: A derivative is wrong. The message names the input and the element.

    Examples:
        >>> mg.testing.gradcheck(mg.relu, mg.tensor([-1.0, 0.0, 1.0])).rows[0].kinks
        1
    """
    host_only("gradcheck", "Call it outside the function.")
    if order < 1:
        raise ValueError(f"order must be at least 1, but got {order}.")
    function = _ScalarFunction(f, inputs)
    is_small = sum(x.size for x in function.variables.values()) <= max_elements
    elementwise_names = {name for name, x in function.variables.items() if is_small or x.size <= _RANDOM_DIRECTIONS + 1}
    rows: list[Checked] = []
    for each_order in range(1, order + 1):
        comparison = _Comparison(function, each_order, eps, rtol, atol)
        # In the context `QUIET`, NumPy does not warn about overflow or NaN.
        rows += [QUIET.copy().run(comparison.check, name, name in elementwise_names) for name in function.variables]
    return GradcheckReport(tuple(rows))


class _ScalarFunction:
    """The user's function as a single number that depends on float64 copies of the inputs.

    Attributes:
        variables: The copies to differentiate with respect to, by the names that messages give them.
        is_weighted: Whether the latest evaluation added up several values with random weights.
    """

    def __init__(self, f: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        # Tensors and nodes take their ids from this clock, so all that the check makes is newer than this.
        self._start_time = tick()
        self.variables: dict[str, Tensor] = {}
        # All the calls of `deepcopy` share this memo, so a parameter that two modules share is shared by their copies.
        self._copies: dict[int, Any] = {}
        self._f = self._copy("", f) if isinstance(f, Module) else f
        self._inputs = [
            trees.map_with_paths(self._copy, value, is_leaf=trees.is_settings, path=f"input {position}")
            for position, value in enumerate(inputs)
        ]
        if not self.variables:
            raise ValueError("gradcheck has nothing to check. Pass float tensors, or a module, after the function.")
        self.is_weighted = False

    def _copy(self, name: str, value: Any) -> Any:
        """Return a float64 copy of a module or a float input, and add it to `variables`. Return all else as it is."""
        if isinstance(value, Module):
            duplicate = copy.deepcopy(value, self._copies).astype(float64)
            for path, param in duplicate.named_parameters():
                if param.requires_grad and not any(param is known for known in self.variables.values()):
                    self.variables[f"'{path}'" + (f" of {name}" if name else "")] = param
            return duplicate
        if isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f":
            self.variables[name] = Tensor(value, float64, requires_grad=True)
            return self.variables[name]
        return value

    def evaluate(self, order: int, with_gradients: bool = False) -> tuple[float, float, dict[str, np.ndarray]]:
        """Run the function, and return `(value, size, gradients)`.

        For order 1, the value is a sum of the outputs with fixed random weights. For each higher order, it is such a
        sum of the gradients of the order below. `size` is the sum of the terms' absolute values, which bounds the
        rounding error. The gradients of the value, by variable, are computed only if `with_gradients` is set.
        """
        rng = np.random.default_rng(0)
        # `Undo` reverts all writes, so that each evaluation sees the same random state and running statistics.
        with using(grad=True, differentiating=mode.differentiating or self._start_time), Undo():
            parts = [as_tensor(out) for out in trees.leaves(self._f(*self._inputs))]
            parts = [part for part in parts if part.dtype.kind == "f"]
            if with_gradients:
                self._refuse_float32(parts)
            self.is_weighted = order > 1 or sum(part.size for part in parts) != 1
            for _ in range(order - 1):
                parts = list(self._gradients(_weighted_sum(parts, rng)[0], create_graph=True).values())
            total, size = _weighted_sum(parts, rng)
            grads = self._gradients(total, create_graph=False) if with_gradients else {}
            return total.item(), size, {name: grad.numpy() for name, grad in grads.items()}

    def _gradients(self, total: Tensor, create_graph: bool) -> dict[str, Tensor]:
        """Return the gradient of `total` for each variable, with zeros for a variable that it does not depend on."""
        with using(grad=create_graph):
            found = gradients([(total, as_tensor(1.0, float64, total.device))]) if total.requires_grad else {}
            return {name: found[x] if x in found else zeros_like(x) for name, x in self.variables.items()}

    def _refuse_float32(self, outputs: list[Tensor]) -> None:
        """Raise if there is no output, or if an op between the variables and the outputs is not in float64."""
        if not outputs:
            raise ValueError("gradcheck needs a function that returns float tensors.")
        nodes, _ = between(list(self.variables.values()), outputs, self._start_time)
        narrow = [node for node in nodes if isinstance(node, Node) and node.output.dtype != float64]
        if narrow:
            raise DTypeError(
                f"The function computes {narrow[0].primitive.name} in float32, which is too coarse for finite "
                "differences.",
                "Pass each module that it uses as an input, so that gradcheck can copy it to float64.",
            )


def _weighted_sum(parts: list[Tensor], rng: np.random.Generator) -> tuple[Tensor, float]:
    """Return a weighted sum of all the elements of `parts`, and the sum of the absolute values of its terms.

    The weights differ, so that errors in different elements cannot cancel. A single element gets the weight 1.
    """
    is_single = sum(part.size for part in parts) == 1
    total = as_tensor(0.0, float64)
    size = 0.0
    for part in parts:
        weights = 1.0 if is_single else rng.uniform(0.5, 1.5, part.shape) * rng.choice([-1, 1], part.shape)
        terms = part * weights
        total = total + terms.sum().to("cpu")
        size += float(np.abs(terms.numpy()).sum())
    return total, size


class _Comparison:
    """The check of one order of derivative.

    A *claimed* slope comes from backpropagation, and a *measured* slope from finite differences. `name` is always a key
    of the function's `variables`, and a *shift* is an array that is added to a variable.
    """

    def __init__(self, function: _ScalarFunction, order: int, eps: float, rtol: float, atol: float) -> None:
        self.function = function
        self.order = order
        self.eps = eps
        self.rtol = rtol
        self.value, size, self.grads = function.evaluate(order, with_gradients=True)
        if not math.isfinite(self.value):
            what = "The function" if order == 1 else f"A derivative of order {order - 1}"
            raise AssertionError(f"{what} is {self.value} at these inputs, so there is no slope to compare.")
        # The second term allows for rounding in the function's value, which dividing by `eps` magnifies.
        self.atol = atol + 4e-15 * size / eps
        self.rng = np.random.default_rng(order)
        # The points near the inputs that `_is_kink` has visited, each as `(shifts, gradients there)`.
        self._nearby: list[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]] = []

    def check(self, name: str, elementwise: bool) -> Checked:
        """Check one variable, at every element or along a few directions, and return its row of the report."""
        grad = self.grads[name]
        errors = [0.0]  # The 0 is the worst error if there is no other. It does not count as a probe.
        kinks = 0
        if not np.isfinite(grad).all():
            raise self._failure(name, _unit_direction(grad.shape, int(np.argmin(np.isfinite(grad)))))
        for direction in self._directions(grad, elementwise):
            claimed = float((grad * direction).sum())
            measured = self._measure(name, direction, claimed)
            if self._agree(claimed, measured):
                errors.append(abs(claimed - measured))
            elif self._is_kink(name, direction, claimed):
                kinks += 1
            else:
                raise self._failure(name, direction)
        return Checked(name, self.order, grad.shape, len(errors) - 1 + kinks, not elementwise, max(errors), kinks)

    def _directions(self, grad: np.ndarray, elementwise: bool) -> Iterator[np.ndarray]:
        """Yield a direction for each element, or else for the steepest element and for a few random directions."""
        positions = range(grad.size) if elementwise or not grad.size else [int(np.abs(grad).argmax())]
        for position in positions:
            yield _unit_direction(grad.shape, position)
        if not elementwise:
            for _ in range(_RANDOM_DIRECTIONS):
                yield self.rng.normal(size=grad.shape) / math.sqrt(grad.size)

    def _agree(self, a: float, b: float) -> bool:
        return math.isfinite(a - b) and abs(a - b) <= self.atol + self.rtol * max(abs(a), abs(b))

    def _evaluate_shifted(
        self, shifts: dict[str, np.ndarray], with_gradients: bool = False
    ) -> tuple[float, dict[str, np.ndarray]]:
        """Return the value, and the gradients if asked, with the variables shifted. Then put the variables back."""
        variables = self.function.variables
        start = {name: variables[name].numpy() for name in shifts}
        try:
            for name, shift in shifts.items():
                variables[name].assign(start[name] + shift)
            value, _, grads = self.function.evaluate(self.order, with_gradients)
        finally:
            for name, values in start.items():
                variables[name].assign(values)
        return value, grads

    def _values_either_side(
        self, name: str, direction: np.ndarray, step: float, base: dict[str, np.ndarray]
    ) -> list[float]:
        """Return the values one step back and one step on along `direction`, from the point shifted by `base`."""
        values = []
        for sign in (-1, 1):
            shifts = {**base, name: base.get(name, 0) + sign * step * direction}
            values.append(self._evaluate_shifted(shifts)[0])
        return values

    def _measure(
        self, name: str, direction: np.ndarray, claimed: float, base: dict[str, np.ndarray] | None = None
    ) -> float:
        """Return the central difference along `direction`, at the point shifted by `base`.

        If it disagrees with `claimed`, two more steps are tried: a longer step suffers less from rounding, and a
        shorter step less from curvature. If none agrees, the result is that of the first step.
        """
        slopes = []
        for step in (self.eps, self.eps * 100, self.eps / 100):
            below, above = self._values_either_side(name, direction, step, base or {})
            slopes.append((above - below) / (2 * step))
            if self._agree(claimed, slopes[-1]):
                return slopes[-1]
        return slopes[0]

    def _is_kink(self, name: str, direction: np.ndarray, claimed: float) -> bool:
        """Return whether a kink, rather than a wrong derivative rule, explains a mismatch.

        Three things must hold. The slope jumps at this point, the claimed slope lies within or near the range of the
        slopes around the point, and backpropagation is right at nearly all of a few points close by.
        """
        slopes = []
        # If the value itself jumps, both sides can give the same slope, but two lengths of step cannot.
        for step in (self.eps, 10 * self.eps):
            below, above = self._values_either_side(name, direction, step, {})
            slopes += [(self.value - below) / step, (above - self.value) / step]
        if self._agree(min(slopes), max(slopes)) or not math.isfinite(sum(slopes)):
            return False
        while len(self._nearby) < _NEARBY_POINTS:
            shifts = {key: _NEARBY_DISTANCE * self.rng.normal(size=grad.shape) for key, grad in self.grads.items()}
            for shift in (shifts, {key: -values for key, values in shifts.items()}):
                self._nearby.append((shift, self._evaluate_shifted(shift, with_gradients=True)[1]))
        around = [float((grads[name] * direction).sum()) for _, grads in self._nearby]
        is_right = [
            self._agree(slope, self._measure(name, direction, slope, shift))
            for slope, (shift, _) in zip(around, self._nearby)
        ]
        low, high = min(slopes + around), max(slopes + around)
        # Several kinks at one point can add up to a little outside what the samples saw.
        return sum(is_right) >= _NEARBY_POINTS - 1 and low - (high - low) / 2 <= claimed <= high + (high - low) / 2

    def _failure(self, name: str, direction: np.ndarray) -> AssertionError:
        """Return the error for a direction that failed.

        The direction is halved repeatedly, keeping the half with the larger mismatch, until one element is left to
        report.
        """
        grad = self.grads[name]
        positions = np.flatnonzero(direction)

        def compare(chosen: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
            """Return the claimed and the measured slope along `weights`, kept only at the `chosen` positions."""
            part = np.zeros(grad.shape)
            part.flat[chosen] = weights.flat[chosen]
            claimed = float((grad.flat[chosen] * part.flat[chosen]).sum())
            return claimed, self._measure(name, part, claimed)

        def mismatch(half: np.ndarray) -> float:
            return abs(np.subtract(*compare(half, direction)))

        while len(positions) > 1:
            positions = max(np.array_split(positions, 2), key=mismatch)
        claimed, measured = compare(positions, np.ones(grad.shape))
        element = [int(i) for i in np.unravel_index(positions[0], grad.shape)]
        message = (
            f"The derivative of order {self.order} is wrong for {name}, at element {element}: the tape gives "
            f"{claimed:.6g}, but finite differences give {measured:.6g}."
        )
        if self.function.is_weighted:
            message += " Both numbers are derivatives of a sum of the outputs with fixed random weights."
        return AssertionError(message)


def _unit_direction(shape: tuple[int, ...], position: int) -> np.ndarray:
    """Return an array of zeros with a single 1, at the flat index `position`."""
    direction = np.zeros(shape)
    direction.flat[position] = 1
    return direction

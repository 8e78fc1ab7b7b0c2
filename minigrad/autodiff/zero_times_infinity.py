"""Decides what the chain rule gives when a zero gradient meets an infinite slope.

The slope of `y = sqrt(x)` is infinite at x = 0. If the gradient of `y` is zero there, the chain rule asks for
0 * infinity. The right answer depends on why the gradient is zero:

- In `where(x > 0, y, 0)`, the gradient is zero *by choice*. Indexing, `relu` and masks make such choices too. The
  result does not depend on `y` even nearby, so the answer is 0. Derivative rules give that answer by themselves,
  because they multiply with the op `chain`, for which 0 times anything is 0.
- In `cos(y)`, the gradient is zero *by chance*: the slope of `cos` just happens to be zero at y = 0. The true slope of
  `cos(sqrt(x))` is -1/2, which no single op can know. An answer of 0 would be silently wrong, so it must be NaN.

To tell the two apart, the sweep sends *marks* back beside the gradients. Marks are a tensor with the shape of the
gradient, in which an element is marked if it is not zero. There are two kinds:

1. *Live* marks say that the result does depend on an element. A curved op, such as `cos`, puts them on its input. They
   go back through the same derivative rules as gradients do, so a choice stops them. Therefore a zero gradient that
   has a live mark is zero by chance.
2. *Unknown* marks are put on an op's input where a zero by chance meets the op's infinite slope. They go back in the
   same way, because a slope of zero further back still makes the gradient zero, as in the distance between two equal
   points. Wherever an unknown mark survives, the gradient becomes NaN.

So for `cos(sqrt(x))` at 0: `cos` marks `y` as live, `sqrt` finds a live zero at its singular point and marks `x` as
unknown, and `x` is a leaf, so its gradient becomes NaN.

`annotations.py` calls this file. `singularities.py` defines the terms *hazard*, *curved* and *hide*. A hazard is
*behind* a tensor if it belongs to one of the ops that computed the tensor. `Hazard.UNKNOWN` is not an unknown mark: it
says that a tensor is a gradient whose own derivative cannot be known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.accumulation import add_up, whole
from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.autodiff.singularities import (
    FINITE_VALUE_HAZARDS,
    PRODUCTS,
    Hazard,
    TensorFacts,
    hidden_by,
    is_custom_op,
    is_piecewise_linear,
    own_hazard,
    singular_input,
    singular_places,
)
from minigrad.autodiff.tape_survey import Source
from minigrad.core import Node, Tensor, apply, current, mode, no_grad, wrap
from minigrad.core.slots import array_of, node_of, node_or_leaf
from minigrad.ops import families
from minigrad.ops.basics import sum_to
from minigrad.ops.data_movement import Piece
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.ops.logic import isinf, isnan, where
from minigrad.ops.squared_roots import EXACT_SQUARE
from minigrad.ops.views import broadcast_to


class Marks:
    """The marks of one kind that have been sent to each node or leaf. They add up in the same way as gradients."""

    def __init__(self) -> None:
        self._totals: dict[Source, Any] = {}

    def send(self, x: Tensor, marks: Tensor | Piece | None) -> None:
        """Mark the elements of `x` at which `marks` is not zero."""
        if marks is None:
            return
        with no_grad():
            if isinstance(marks, Tensor):
                # Reset each mark to 1, so that two marks cannot cancel, and no mark shrinks until it underflows.
                marks = (marks != 0).astype(x.dtype)
                if marks.shape != x.shape:
                    marks = sum_to(broadcast_to(marks, np.broadcast_shapes(marks.shape, x.shape)), x.shape)
            source = node_or_leaf(x)
            self._totals[source] = add_up(self._totals.get(source), marks)

    def peek(self, source: Source) -> Tensor | None:
        """Return the marks that a node or a leaf has received, or `None` if it has received none."""
        if source in self._totals:
            with no_grad():
                self._totals[source] = whole(self._totals[source])
        return self._totals.get(source)

    def take(self, source: Source) -> Tensor | None:
        """Return the same as `peek`, and forget those marks."""
        marks = self.peek(source)
        self._totals.pop(source, None)
        return marks


class ChanceZeros:
    """Moves the live marks and the unknown marks along with one sweep, and puts NaN into the gradients where it is due.

    In the methods, `grad`, `live` and `unknown` are the gradient and the marks of the node's result. `parts` holds the
    gradients of the node's inputs, and is changed in place.

    Args:
        facts_of: Returns the `TensorFacts` of any tensor on the tape.
        keep: The nodes whose gradients the caller of the sweep wants, besides those of the leaves.
    """

    def __init__(self, facts_of: Callable[[Tensor], TensorFacts], keep: Container[Node | None]) -> None:
        self.live = Marks()
        self._unknown = Marks()
        self._facts_of = facts_of
        self._keep = keep
        # For each node or leaf with unknown marks, the op whose infinite slope caused them. `detect_anomaly` names it.
        self._causes: dict[Source, Node] = {}
        self._is_differentiable = mode.grad  # whether the sweep itself goes on the tape, for a second derivative

    def hazards_of(self, x: Tensor) -> Hazard:
        """Return the hazards behind `x` that matter in this sweep. A kink matters only to a second derivative."""
        hazards = self._facts_of(x).hazards
        return hazards if self._is_differentiable else hazards & ~Hazard.KINK

    def arrive(self, source: Source, grad: Tensor) -> Tensor:
        """Return the complete gradient of a node or a leaf. Unknown marks that can go no further become NaN in it."""
        marks_end_here = not isinstance(source, Node) or source in self._keep or not _takes_marks(source)
        if marks_end_here:
            unknown = self._unknown.take(source)
            if unknown is not None:
                return _with_nan(grad, unknown, self._causes.pop(source))
        return grad

    def follow(self, node: Node, needs: Sequence[bool], grad: Tensor, parts: Sequence[Any]) -> list[Any]:
        """Pass the node's marks on to its inputs. Return the inputs' gradients, `parts`, with NaN where it is due."""
        parts = list(parts)
        live = self.live.take(node)
        unknown = self._unknown.take(node)
        if unknown is not None:
            self._pass_unknown(node, needs, unknown, parts)
        if live is not None:
            self._meet_singularity(node, needs, grad, live, parts)
        with no_grad():
            self._pass_live(node, needs, grad, live)
        return parts

    def pass_through_view(self, node: Node) -> None:
        """Pass on the marks of a reshape or a transpose. Unlike `follow`, this does not need the gradient."""
        assert node.inputs is not None
        unknown = self._unknown.take(node)
        if unknown is not None:
            self._mark_unknown(node.inputs[0], _pull_back_marks(node, [True], unknown)[0], self._causes.pop(node))
        live = self.live.take(node)
        if live is not None:
            self.live.send(node.inputs[0], _pull_back_marks(node, [True], live)[0])

    def _meet_singularity(
        self, node: Node, needs: Sequence[bool], grad: Tensor, live: Tensor, parts: list[Any]
    ) -> None:
        """Find the elements at which a zero by chance meets this op's own singular point, and mark them as unknown."""
        primitive = node.primitive
        inputs = node.inputs or ()
        hazard = own_hazard(primitive, list(map(self._facts_of, inputs)))
        if not hazard or (hazard is Hazard.KINK and not self._is_differentiable):
            return
        places = (live != 0) & (grad == 0) & singular_places(primitive, wrap(node.output, grad.device), inputs)
        positions = (0, 1) if primitive.name == "hypot" else (singular_input(primitive),)
        for i in positions:
            if not needs[i]:
                continue
            x = inputs[i]
            if hazard is Hazard.UNKNOWN:
                parts[i] = _with_nan(parts[i], places, node)
                continue
            if hazard is not Hazard.KINK:  # at a kink the slope is finite, so the first derivative is right
                self._mark_unknown(x, places, node)
            if self._is_differentiable:
                # Even if the gradient turns out to be zero, its own derivative is not known. So add a term whose value
                # is zero, and whose derivative with respect to `x` is NaN.
                parts[i] = parts[i] + where(places, apply(UNKNOWN_SLOPE, x - x.detach(), dtype=x.dtype), 0)

    def _mark_unknown(self, x: Tensor, marks: Tensor | Piece, cause: Node) -> None:
        self._unknown.send(x, marks)
        self._causes.setdefault(node_or_leaf(x), cause)

    def _pass_unknown(self, node: Node, needs: Sequence[bool], unknown: Tensor, parts: list[Any]) -> None:
        """Send the node's unknown marks on to its inputs, or turn the marks into NaN in the inputs' gradients."""
        primitive = node.primitive
        cause = self._causes.pop(node)
        # The marks go on only through cheap ops. To follow them through a whole net would cost compiled code a second
        # backward pass.
        is_cheap = primitive.family is families.ELEMENTWISE or is_piecewise_linear(primitive)
        for i, (x, marks) in enumerate(zip(node.inputs or (), _pull_back_marks(node, needs, unknown))):
            if marks is None:
                continue
            if is_cheap:
                self._mark_unknown(x, marks, cause)
            else:
                parts[i] = _with_nan(parts[i], marks, cause)

    def _pass_live(self, node: Node, needs: Sequence[bool], grad: Tensor, live: Tensor | None) -> None:
        """Send live marks to those inputs of the node that have a hazard behind them. No other input needs any."""
        inputs = node.inputs or ()
        hazards = [self.hazards_of(x) if needed else Hazard.NONE for x, needed in zip(inputs, needs)]
        if not any(hazards):
            return
        hidden = self._hidden_hazards(node, needs, hazards)
        if live is None and not any(hidden):
            return
        if not _takes_marks(node):
            self._mark_whole_inputs(node, hazards, grad, live)
            return

        if live is not None:
            # Marks from later ops go through the derivative rule. An input whose hazards this op could hide gets new
            # marks below, which cover those. But the new marks of a multiplication do not, so it passes on both.
            if node.primitive.name in ("multiply", "chain"):
                wanted = list(map(bool, hazards))
            else:
                wanted = [bool(behind and not hides) for behind, hides in zip(hazards, hidden)]
            if any(wanted):
                for x, marks in zip(inputs, _pull_back_marks(node, wanted, live)):
                    self.live.send(x, marks)
        if any(hidden):
            self._start_live_marks(node, hidden, grad, live)

    def _start_live_marks(self, node: Node, hidden: list[Hazard], grad: Tensor, live: Tensor | None) -> None:
        """Mark the elements that a curved op's result depends on, in each input whose hazards the op could hide."""
        primitive = node.primitive
        inputs = node.inputs or ()
        # An element of the result matters if its gradient is not zero, or is zero only by chance.
        matters = grad != 0 if live is None else (grad != 0) | (live != 0)
        if primitive.name in ("multiply", "chain"):  # a product hides a root only where both factors are zero
            matters = matters & (inputs[0] == 0) & (inputs[1] == 0)

        if primitive.family is families.ELEMENTWISE:
            input_marks: Sequence[Any] = [matters] * len(inputs)
        else:
            # To find the input elements behind those results, send NaN through the derivative rule. A NaN gets
            # through any slope, even a slope of zero, but it does not get through a choice.
            probe = where(matters, grad.dtype.type(math.nan), grad.dtype.type(0))
            probed = _pull_back_marks(node, list(map(bool, hidden)), probe)
            input_marks = [None if x is None else isnan(x) for x in probed]
            if primitive.name == "softmax":  # its derivative rule treats a probability of zero as a choice
                input_marks = [input_marks[0] | matters]

        for x, hides, marks in zip(inputs, hidden, input_marks):
            if hides and marks is not None:
                # A hazard outside `FINITE_VALUE_HAZARDS` makes the value infinite, so only infinite elements can have
                # met one.
                self.live.send(x, marks if hides & FINITE_VALUE_HAZARDS else marks & isinf(x))

    def _hidden_hazards(self, node: Node, needs: Sequence[bool], hazards: list[Hazard]) -> list[Hazard]:
        """Given the hazards behind each input, return for each input those that a zero slope of this op could hide."""
        primitive = node.primitive
        nothing = [Hazard.NONE] * len(hazards)
        if is_piecewise_linear(primitive):
            return nothing
        if is_custom_op(primitive):
            return [behind & hidden_by(primitive) for behind in hazards]
        if primitive.name == "divide":  # a quotient is linear in its numerator
            return [Hazard.NONE, hazards[1] & hidden_by(primitive)]
        if primitive.name not in PRODUCTS:
            return [behind & hidden_by(primitive) for behind in hazards]
        # The first two inputs of a product are its factors. A factor that is zero with a finite slope rightly cancels a
        # root in the other factor: x * sqrt(x) has the slope 0 at 0. But two roots, as in sqrt(x) * sqrt(y), hide each
        # other.
        factors = [
            self._hazards_of_factor(x) if behind else behind for x, behind in zip(node.inputs or (), hazards[:2])
        ]
        is_unknown = all(needs[:2]) and Hazard.UNKNOWN in factors[0] | factors[1]
        if is_unknown or (all(factors) and primitive.name != "chain"):
            return [Hazard.ROOT if behind else Hazard.NONE for behind in hazards[:2]] + nothing[2:]
        return nothing

    def _hazards_of_factor(self, x: Tensor) -> Hazard:
        """Return the hazards that `x` has where it is zero.

        `ops/squared_roots.py` records a square such as `sqrt(u) ** 2` as a choice between two formulas. Only the first
        formula, which has no root, is used where the square is zero.
        """
        node = node_of(x)
        if node is not None and node.primitive is EXACT_SQUARE and node.inputs:
            return self.hazards_of(node.inputs[1])
        return self.hazards_of(x)

    def _mark_whole_inputs(self, node: Node, hazards: list[Hazard], grad: Tensor, live: Tensor | None) -> None:
        """Mark every element of the inputs as live if any element of the result matters.

        This is the fallback for an op that cannot tell which elements of its inputs lead to which of its results.
        """
        if isinstance(array_of(grad), Bundle):  # the op has several results, and each has sent it a single mark
            matters = live
        elif live is None:
            matters = (grad != 0).any()
        else:
            matters = ((grad != 0) | (live != 0)).any()
        for x, behind in zip(node.inputs or (), hazards):
            if behind and matters is not None:
                self.live.send(x, matters.to(x.device))


def _takes_marks(node: Node) -> bool:
    """Return whether the op's derivative rule can be given marks in place of a gradient.

    That is not so for factorisations and opaque ops, whose rules may check what they get, or with several results.
    Nor is it so for a Fourier transform, in whose sums the marks could cancel.
    """
    primitive = node.primitive
    if primitive.family is families.FOURIER:
        return False
    is_special = primitive.family in (families.MATRIX, families.OPAQUE) or isinstance(node.output, Bundle)
    return not is_special or (primitive.name in ("slice", "matmul") and not is_custom_op(primitive))


def _pull_back_marks(node: Node, needs: Sequence[bool], marks: Tensor) -> Sequence[Any]:
    """Send `marks` through the op's derivative rule. Return the marks of each input, or `None` where not needed."""
    primitive = node.primitive
    inputs = node.inputs or ()
    with no_grad():
        if primitive.name in PRODUCTS and primitive.family is not families.ELEMENTWISE:
            # The derivative of such a product is a sum, whose terms must not cancel.
            inputs = tuple(abs(x) for x in inputs)
        found = primitive.vjp(needs, marks, wrap(node.output, marks.device), *inputs, **node.attrs)
    input_marks = [part if needed else None for part, needed in zip(found, needs)]
    # A derivative rule may leave out the last inputs, such as indices, if they never have a gradient.
    return input_marks + [None] * (len(needs) - len(found))


def _with_nan(grad: Tensor, marks: Tensor, cause: Node) -> Tensor:
    """Return `grad` with NaN at the marked elements. `cause` is the op whose infinite slope is to blame."""
    places = marks != 0
    current().note_nan(cause, places)
    # Multiply by NaN rather than choose it, so that the derivatives of those elements are NaN as well.
    return grad * where(places, grad.dtype.type(math.nan), grad.dtype.type(1))

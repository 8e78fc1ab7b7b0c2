"""Deciding what a zero gradient times an infinite slope is.

A gradient is zero *by choice* behind `where`, an index, `relu` or a mask. It is then zero nearby too, so zero is
right whatever the slope before it, and that is what `chain` gives. But it may be zero *by chance*, as the slope of
`cos(y)` is at y = 0. If `y` is `sqrt(x)`, the true slope is -1/2, which no op can know. The answer must then be NaN.

To tell the two apart, the sweep sends *marks* back beside the gradients. Marks are a tensor of a gradient's shape,
and an element is marked if it is not zero. There are two kinds:

1. A curved op, such as `cos`, marks the elements of its input as *live*. Those marks go back through the same
   derivative rules as gradients do, so a choice stops them. A zero that is marked live is a zero by chance.
2. Where such a zero meets an infinite slope, the input is marked as *unknown*. A slope of zero further back still
   settles the matter, as for the distance between two equal points. Any mark that is left makes the gradient NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.accumulation import add_up, whole
from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.autodiff.singularities import (
    FINITE,
    PRODUCTS,
    Facts,
    Hazard,
    hidden_by,
    is_custom_op,
    is_straight,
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
    """The marks that are on their way to each node or leaf."""

    def __init__(self) -> None:
        self._totals: dict[Source, Any] = {}

    def send(self, x: Tensor, marks: Tensor | Piece | None) -> None:
        if marks is None:
            return
        with no_grad():
            if isinstance(marks, Tensor):
                marks = (marks != 0).astype(x.dtype)  # so that no two cancel, and none underflows
                if marks.shape != x.shape:
                    marks = sum_to(broadcast_to(marks, np.broadcast_shapes(marks.shape, x.shape)), x.shape)
            source = node_or_leaf(x)
            self._totals[source] = add_up(self._totals.get(source), marks)

    def peek(self, source: Source) -> Tensor | None:
        """All the marks that have arrived, if any have."""
        if source in self._totals:
            with no_grad():
                self._totals[source] = whole(self._totals[source])
        return self._totals.get(source)

    def take(self, source: Source) -> Tensor | None:
        marks = self.peek(source)
        self._totals.pop(source, None)
        return marks


class ChanceZeros:
    """Follows one sweep. `facts_of` knows each tensor on its tape, and `ends` are nodes whose gradient is wanted."""

    def __init__(self, facts_of: Callable[[Tensor], Facts], ends: Container[Node | None]) -> None:
        self.live = Marks()
        self._unknown = Marks()
        self._facts_of, self._ends = facts_of, ends
        self._culprits: dict[Source, Node] = {}  # the op with the infinite slope, for each tensor marked as unknown
        self._is_differentiable = mode.grad  # whether a second derivative may follow

    def hazards_of(self, x: Tensor) -> Hazard:
        hazards = self._facts_of(x).hazards
        return hazards if self._is_differentiable else hazards & ~Hazard.KINK

    def arrive(self, source: Source, grad: Tensor) -> Tensor:
        """The whole gradient of a node or a leaf, with NaN for what is unknown and can be followed no further."""
        is_end = not isinstance(source, Node) or source in self._ends or not _takes_marks(source)
        if is_end and (unknown := self._unknown.take(source)) is not None:
            return _with_nan(grad, unknown, self._culprits.pop(source))
        return grad

    def follow(self, node: Node, needs: Sequence[bool], grad: Tensor, parts: Sequence[Any]) -> list[Any]:
        """Pass the marks of `node` on to its inputs. Returns their gradients, `parts`, with NaN where it is due."""
        parts, live = list(parts), self.live.take(node)
        if (unknown := self._unknown.take(node)) is not None:
            self._pass_unknown(node, needs, unknown, parts)
        if live is not None:
            self._meet_singularity(node, needs, grad, live, parts)
        with no_grad():
            self._pass_live(node, needs, grad, live)
        return parts

    def pass_through_view(self, node: Node) -> None:
        """As `follow`, for a view, which needs no gradient to pass its marks on."""
        assert node.inputs is not None
        if (unknown := self._unknown.take(node)) is not None:
            self._mark_unknown(node.inputs[0], _pulled_back(node, [True], unknown)[0], self._culprits.pop(node))
        if (live := self.live.take(node)) is not None:
            self.live.send(node.inputs[0], _pulled_back(node, [True], live)[0])

    def _meet_singularity(self, node: Node, needs: Sequence[bool], grad: Tensor, live: Tensor, parts: Any) -> None:
        primitive, inputs = node.primitive, node.inputs or ()
        hazard = own_hazard(primitive, list(map(self._facts_of, inputs)))
        if not hazard or (hazard is Hazard.KINK and not self._is_differentiable):
            return
        places = (live != 0) & (grad == 0) & singular_places(primitive, wrap(node.output, grad.device), inputs)
        for i in (0, 1) if primitive.name == "hypot" else (singular_input(primitive),):
            if not needs[i]:
                continue
            x = inputs[i]
            if hazard is Hazard.UNKNOWN:
                parts[i] = _with_nan(parts[i], places, node)
                continue
            if hazard is not Hazard.KINK:
                self._mark_unknown(x, places, node)
            if self._is_differentiable:
                # Even if the gradient turns out to be zero, its own derivative is not known.
                parts[i] = parts[i] + where(places, apply(UNKNOWN_SLOPE, x - x.detach(), dtype=x.dtype), 0)

    def _mark_unknown(self, x: Tensor, marks: Tensor | Piece, culprit: Node) -> None:
        self._unknown.send(x, marks)
        self._culprits.setdefault(node_or_leaf(x), culprit)

    def _pass_unknown(self, node: Node, needs: Sequence[bool], unknown: Tensor, parts: list[Any]) -> None:
        primitive, culprit = node.primitive, self._culprits.pop(node)
        # Following them through a whole net would cost compiled code a second backward pass.
        is_cheap = primitive.family is families.ELEMENTWISE or is_straight(primitive)
        for i, (x, marks) in enumerate(zip(node.inputs or (), _pulled_back(node, needs, unknown))):
            if marks is not None and is_cheap:
                self._mark_unknown(x, marks, culprit)
            elif marks is not None:
                parts[i] = _with_nan(parts[i], marks, culprit)

    def _pass_live(self, node: Node, needs: Sequence[bool], grad: Tensor, live: Tensor | None) -> None:
        primitive, inputs = node.primitive, node.inputs or ()
        hazards = [self.hazards_of(x) if needed else Hazard.NONE for x, needed in zip(inputs, needs)]
        if not any(hazards):
            return
        hidden = self._hidden_at(node, needs, hazards)
        if live is None and not any(hidden):
            return
        if not _takes_marks(node):
            return self._mark_everything(node, hazards, grad, live)

        if live is not None:
            straight = [bool(own and not hides) for own, hides in zip(hazards, hidden)]
            wanted = list(map(bool, hazards)) if primitive.name in ("multiply", "chain") else straight
            for x, marks in zip(inputs, _pulled_back(node, wanted, live) if any(wanted) else ()):
                self.live.send(x, marks)
        if not any(hidden):
            return
        reached = grad != 0 if live is None else (grad != 0) | (live != 0)
        if primitive.name in ("multiply", "chain"):
            reached = reached & (inputs[0] == 0) & (inputs[1] == 0)
        if primitive.family is families.ELEMENTWISE:
            found: Sequence[Any] = [reached] * len(inputs)
        else:  # a NaN gets through any slope, even one of zero, but not through a choice
            probe = where(reached, grad.dtype.type(math.nan), grad.dtype.type(0))
            found = [None if x is None else isnan(x) for x in _pulled_back(node, list(map(bool, hidden)), probe)]
            if primitive.name == "softmax":  # its rule takes a probability of zero for a choice
                found = [found[0] | reached]
        for x, hides, marks in zip(inputs, hidden, found):
            if hides and marks is not None:
                self.live.send(x, marks if hides & FINITE else marks & isinf(x))

    def _hidden_at(self, node: Node, needs: Sequence[bool], hazards: list[Hazard]) -> list[Hazard]:
        """For each input, those of its hazards that a zero in the op's slope could hide."""
        primitive, nothing = node.primitive, [Hazard.NONE] * len(hazards)
        if is_straight(primitive):
            return nothing
        if is_custom_op(primitive):
            return [each & hidden_by(primitive) for each in hazards]
        if primitive.name == "divide":
            return [Hazard.NONE, hazards[1] & hidden_by(primitive)]
        if primitive.name not in PRODUCTS:
            return [each & hidden_by(primitive) for each in hazards]
        # A factor of zero that has a finite slope beats any root. Two roots, as in sqrt(x) * sqrt(y), do not.
        factors = [self._hazards_at_zero(x) if own else own for x, own in zip(node.inputs or (), hazards[:2])]
        is_unknown = all(needs[:2]) and Hazard.UNKNOWN in factors[0] | factors[1]
        if is_unknown or (all(factors) and primitive.name != "chain"):
            return [Hazard.ROOT if own else own for own in hazards[:2]] + nothing[2:]
        return nothing

    def _hazards_at_zero(self, x: Tensor) -> Hazard:
        node = node_of(x)
        if node is not None and node.primitive is EXACT_SQUARE and node.inputs:
            return self.hazards_of(node.inputs[1])
        return self.hazards_of(x)

    def _mark_everything(self, node: Node, hazards: list[Hazard], grad: Tensor, live: Tensor | None) -> None:
        """For an op that cannot say which of its inputs' elements lead to which of its results'."""
        if isinstance(array_of(grad), Bundle):  # each result has sent it one mark
            reached = live
        else:
            reached = (grad != 0).any() if live is None else ((grad != 0) | (live != 0)).any()
        for x, own in zip(node.inputs or (), hazards):
            if own and reached is not None:
                self.live.send(x, reached.to(x.device))


def _takes_marks(node: Node) -> bool:
    """Whether its derivative rule can be given marks. Some check what they get, or have several results."""
    primitive = node.primitive
    is_special = primitive.family in (families.MATRIX, families.OPAQUE) or isinstance(node.output, Bundle)
    return not is_special or (primitive.name in ("slice", "matmul") and not is_custom_op(primitive))


def _pulled_back(node: Node, needs: Sequence[bool], marks: Tensor) -> Sequence[Any]:
    """What the op's derivative rule makes of `marks`."""
    primitive, inputs = node.primitive, node.inputs or ()
    with no_grad():
        if primitive.name in PRODUCTS and primitive.family is not families.ELEMENTWISE:
            inputs = tuple(abs(x) for x in inputs)  # so that no two terms of a sum cancel
        found = primitive.vjp(needs, marks, wrap(node.output, marks.device), *inputs, **node.attrs)
    return [*(each if needed else None for each, needed in zip(found, needs)), *[None] * (len(needs) - len(found))]


def _with_nan(grad: Tensor, marks: Tensor, culprit: Node) -> Tensor:
    """A product, so that the derivatives of the marked elements are NaN as well."""
    places = marks != 0
    current().gave_nan(culprit, places)
    return grad * where(places, grad.dtype.type(math.nan), grad.dtype.type(1))

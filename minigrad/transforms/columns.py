"""Forward mode in many directions at once: one for each element of the inputs, and so for each column of a Jacobian.

Usually the directions are the examples of a `vmap`, so that one op handles them all. But a formula in a few named
parameters, such as `a * exp(-b * t) + c`, would then compute mostly zeros: `exp(-b * t)` has a tangent in only one of
the three directions. So a single element of an input starts with a **sparse** tangent, which is a dict that has only
the columns that are not zero. It stays sparse through cheap ops, and becomes a mapped tensor when it meets any other.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.singularities import TensorFacts
from minigrad.core import Node, Tensor, trees, wrap
from minigrad.core.slots import node_or_leaf
from minigrad.core.trees import Tree
from minigrad.ops import families
from minigrad.ops.creation import eye, ones_like, zeros, zeros_like
from minigrad.ops.data_movement import ELEMENT, SLICE, stacked
from minigrad.ops.views import moveaxis
from minigrad.transforms.batching import BatchInterpreter
from minigrad.transforms.forward_mode import ForwardSweep, Tangent, tangents_of_results
from minigrad.transforms.variables import Variables

Sparse: TypeAlias = dict[int, Tangent]

# With more columns than this in all, no tangent is sparse, since each would take long to turn into a mapped tensor.
_MOST_COLUMNS = 32
# An op on sparse tangents is repeated for each of their columns. It stays sparse if that makes at most this many ops.
_MOST_REPEATS = 4


def size_of(tree: Tree) -> int:
    return sum(x.size for x in trees.leaves(tree))


class ColumnSweep(ForwardSweep):
    """A `ForwardSweep` for all the columns of a Jacobian."""

    def __init__(self, tangents: MutableMapping[Any, Any], variables: Variables) -> None:
        super().__init__(tangents)
        self._variables = variables
        self._inputs = inputs = variables.tree
        self._count = size_of(inputs)
        # Only the tangent rules run inside this `vmap`, so the user's function does not notice it.
        self.batch: BatchInterpreter = BatchInterpreter(self._count)
        self._first_columns: dict[Tensor, int] = {}
        start = 0
        for x in trees.leaves(inputs):
            self._first_columns[x] = start
            start += x.size

    def unit_tangents(self) -> Iterator[tuple[Tensor, Tangent]]:
        """Yield each input with its tangent, which in each direction is 1 for one element or for none."""
        for x, start in self._first_columns.items():
            if x.size:
                units = eye(self._count, x.size, -start, dtype=x.dtype, device=x.device)
                yield x, Tangent(self.batch.wrap(units.reshape(self._count, *x.shape)))

    def visit(self, node: Node) -> None:
        """Give the node a sparse tangent if that pays, and otherwise a mapped one."""
        sparse = self._sparse_result(node) if self._count <= _MOST_COLUMNS else None
        if sparse:
            self.tangents[node] = sparse
        else:
            super().visit(node)

    def _sparse_result(self, node: Node) -> Sparse | None:
        inputs = node.inputs or ()
        if node.primitive in (SLICE, ELEMENT) and inputs[0] in self._first_columns and node.output.size == 1:
            position = np.arange(inputs[0].size).reshape(inputs[0].shape)[node.attrs["key"]].item()
            one = ones_like(wrap(node.output, inputs[0].device))
            return {self._first_columns[inputs[0]] + position: Tangent(one)}
        if not (node.primitive.family is families.ELEMENTWISE or node.primitive.family.is_view):
            return None
        given = [self._sparse_tangent_of(x) if needed else {} for x, needed in zip(inputs, node.needs)]
        if None in given:
            return None
        return _column_by_column(node, given)  # type: ignore[arg-type]

    def _sparse_tangent_of(self, x: Tensor) -> Sparse | None:
        """Return the tangent of `x` if it is sparse or zero, and `None` if it is mapped."""
        if x in self._first_columns and x.size == 1:
            return {self._first_columns[x]: Tangent(ones_like(x))}
        found = self.tangents.get(node_or_leaf(x)) or {}
        return found if isinstance(found, dict) else None

    def tangent_of(self, x: Tensor) -> Tangent | None:
        """Return the tangent of `x` as a mapped tensor, even if it is sparse."""
        found: Any = super().tangent_of(x)
        if not isinstance(found, dict):
            return found
        zero = zeros_like(x)
        values = stacked([found[column].values if column in found else zero for column in range(self._count)])
        hazards = functools.reduce(operator.or_, [tangent.facts.hazards for tangent in found.values()])
        return Tangent(self.batch.wrap(values), TensorFacts(varies=True, hazards=hazards))

    def jacobian_of(self, out: Tensor) -> Tree:
        """Return the Jacobian of one output, nested as the inputs are. Like a gradient, it has the input's dtype."""
        tangent = self.tangent_of(out)

        def block_for(x: Tensor) -> Tensor:
            dtype = self._variables.dtype_for(x)
            if tangent is None:
                return zeros(out.shape + x.shape, dtype, x.device)
            start = self._first_columns[x]
            # Each column stays contiguous in memory. That saves a transposition, and suits `J.T @ J`.
            columns = self.batch.stacked(tangent.values)[start : start + x.size].astype(dtype).to(x.device)
            return moveaxis(columns, 0, -1).reshape(out.shape + x.shape)

        return trees.map(block_for, self._inputs)


def _column_by_column(node: Node, given: Sequence[Sparse]) -> Sparse | None:
    """Return the op's sparse tangent, given those of its inputs, or `None` if that would take too many ops."""
    columns = sorted(set().union(*given))
    repeats = len(columns)
    if node.primitive.name in ("add", "subtract"):  # a column that only one of the inputs has is simply passed on
        repeats = len(given[0].keys() & given[1].keys())
    if repeats > _MOST_REPEATS:
        return None
    found = {column: tangents_of_results(node, [each.get(column) for each in given])[0] for column in columns}
    return {column: tangent for column, tangent in found.items() if tangent}

"""The trees that go into and come out of a loop's body, as flat lists of tensors, and the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, bool_, current, float64, int64, trees
from minigrad.core.errors import DeviceError, DTypeError, ShapeError
from minigrad.core.slots import fits, is_result, is_scalar, node_of, owner_of, set_scalar
from minigrad.ops.operands import Proxy, as_tensor, scalar
from minigrad.ops.views import alias

_NUMBERS = {bool: bool_, int: int64, float: float64}
_KINDS = "buif"  # each holds those before it


def as_value(leaf: Any) -> Any:
    """A number becomes a scalar, which takes the dtype of what it meets. What is not numeric stays as it is."""
    if type(leaf) in _NUMBERS or (isinstance(leaf, Proxy) and leaf.is_number):
        return scalar(leaf, leaf.tensor.dtype if isinstance(leaf, Proxy) else _NUMBERS[type(leaf)])
    return as_tensor(leaf) if isinstance(leaf, (np.ndarray, np.generic, Proxy)) else leaf


def snapshot(x: Tensor) -> Tensor:
    """`x`, safe from later writes. What is on the tape cannot be written."""
    return x if node_of(owner_of(x)) else set_scalar(x.copy(), is_scalar(x))


def _with_sure_leaves(tree: Any) -> Any:
    """A loop passes on only tensors, so a gradient map that goes through one must know its keys."""
    return tree if current().values_known else trees.settled(tree)


class Flat:
    """A tree's tensors. Its other leaves, such as modules, are part of its shape."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = trees.flatten(_with_sure_leaves(tree))
        self._leaves = list(map(as_value, leaves))
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def around(self, tensors: Sequence[Tensor]) -> Any:
        """The tree with other tensors."""
        supply = iter(tensors)
        return trees.unflatten(self._structure, [next(supply) if isinstance(x, Tensor) else x for x in self._leaves])

    def paths(self) -> list[str]:
        paths = trees.leaves(trees.map_with_paths(lambda path, leaf: path, self.around(self.tensors)))
        return [f" at '{path}'" * bool(path) for path, leaf in zip(paths, self._leaves) if isinstance(leaf, Tensor)]

    def matching(self, tree: Any, context: str) -> list[Tensor]:
        """The tensors of a tree that has to be nested as this one is."""
        tree = _with_sure_leaves(tree)
        leaves, structure = trees.flatten(tree)
        if structure != self._structure:  # a list may still stand for a tuple, and a dict have another order
            count, leaves = len(leaves), []
            try:
                trees.map(lambda own, other: leaves.append(other), self.around(self.tensors), tree)
            except ValueError as error:
                raise TypeError(f"{context} {error}") from None
            if count != len(leaves) or any(trees.split(leaf) for leaf in leaves):
                raise TypeError(
                    f"{context} One is {_graph_key(self.around(self.tensors))}, the other {_graph_key(tree)}."
                )
        found = []
        for own, leaf in zip(self._leaves, map(as_value, leaves)):
            if isinstance(own, Tensor) and isinstance(leaf, Tensor):
                found.append(leaf)
            elif own is not leaf and not (isinstance(own, str) and isinstance(leaf, str) and own == leaf):
                kinds = f"{type(own).__name__} becomes another {type(leaf).__name__}"
                raise TypeError(f"{context} Only tensors, arrays and numbers may differ, but a {kinds}.")
        return found

    def refuse_misfit(self, position: int, a: Tensor, b: Tensor, problem: str, cure: str) -> None:
        """`problem` has places for the leaf's path, and for what `a` and `b` are. A scalar may take any dtype."""
        follows = any(is_scalar(x) and np.can_cast(x.dtype, y.dtype, "same_kind") for x, y in ((a, b), (b, a)))
        if a.shape != b.shape:
            kind, words = ShapeError, [f"shape {x.shape}" for x in (a, b)]
        elif a.dtype != b.dtype and not follows:
            kind, words = DTypeError, [f"dtype {x.dtype}" for x in (a, b)]  # type: ignore[assignment]
        elif a.device is not b.device and not (is_scalar(a) or is_scalar(b)):
            kind, words = DeviceError, [f"device '{x.device}'" for x in (a, b)]  # type: ignore[assignment]
        else:
            return
        raise kind(problem.format(self.paths()[position], *words), cure)


def _graph_key(tree: Any) -> str:
    return repr(trees.map(lambda leaf: ..., tree)).replace("Ellipsis", "...")


class Carry(Flat):
    """What one turn hands to the next."""

    def __init__(self, name: str, tree: Any) -> None:
        super().__init__(tree)
        self._name, self._given = name, self.tensors
        self.tensors = list(map(_twin, self.tensors))

    def next(self, held: list[Tensor], tree: Any) -> list[Tensor]:
        """The tensors of what the body returned for `held`."""
        new = self.matching(tree, f"The body of {self._name} must return a carry that is nested as the one it got.")
        for i, (old, x) in enumerate(zip(held, new)):
            if x is old:
                continue
            if not fits(x, old):
                problem = f"In {self._name}, the carry{{}} has {{}} before a turn and {{}} after it."
                self.refuse_misfit(i, old, x, problem, "It must stay the same: start it as the body returns it.")
            if is_scalar(x) and not (is_scalar(old) and _KINDS.index(x.dtype.kind) > _KINDS.index(old.dtype.kind)):
                x = set_scalar(x.astype(old.dtype).to(old.device), is_scalar(old))
            new[i] = snapshot(x)
        return new

    def last(self, held: list[Tensor]) -> Any:
        return self.around([given if x is first else x for x, first, given in zip(held, self.tensors, self._given)])


def _twin(x: Tensor) -> Tensor:
    """The same tensor, but as a result, so that `carry += x` leaves the caller's alone."""
    if is_result(x) or x.requires_grad:
        return x
    twin = set_scalar(alias(x), is_scalar(x))
    twin.id = x.id
    return twin

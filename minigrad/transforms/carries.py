"""Flattening the nested values that go into and come out of a loop's body, and checking that they keep their form.

The user's body works on **trees**, such as `{"h": tensor, "count": 0}`. The loops underneath `control.py` work on flat
lists of tensors. `FlatTree` converts between the two. `Carry` adds the checks for the **carry**, the tree that each
iteration hands to the next. A compiled loop has one graph for all its iterations, so the carry must keep its nesting,
shapes, dtypes and devices. Eager mode checks the carry in the same way.

A Python number in a tree becomes a **scalar**: a 0-d tensor that, like a number, takes the dtype of whatever it meets.
Elsewhere, as in `is_weak_scalar`, such a tensor is called a weak scalar.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, bool_, current, float64, int64, trees
from minigrad.core.errors import DeviceError, DTypeError, MinigradError, ShapeError
from minigrad.core.slots import (
    is_result,
    is_weak_scalar,
    node_of,
    owner_of,
    same_shape_dtype_device,
    set_weak_scalar,
    written_at,
)
from minigrad.core.trees import Tree
from minigrad.ops.operands import Proxy, as_tensor, scalar
from minigrad.ops.unrounding import number_in_float64, rounded
from minigrad.ops.views import alias_keeping_weak_scalar

_NUMBER_DTYPES = {bool: bool_, int: int64, float: float64}
_KINDS_BY_WIDTH = "buif"  # NumPy's letters for bool, unsigned, signed and float, from narrowest to widest


def _tensor_if_numeric(leaf: Any) -> Any:
    """Return a scalar for a number, a tensor for an array, and any other leaf as it is."""
    if type(leaf) in _NUMBER_DTYPES or (isinstance(leaf, Proxy) and leaf.is_number):
        return scalar(leaf, leaf.tensor.dtype if isinstance(leaf, Proxy) else _NUMBER_DTYPES[type(leaf)])
    return as_tensor(leaf) if isinstance(leaf, (np.ndarray, np.generic, Proxy, complex)) else leaf


def snapshot(x: Tensor) -> Tensor:
    """Return the values of `x`, safe from later writes.

    A result on the tape cannot be written to, so neither that result nor a view of it needs a copy.
    """
    return x if node_of(owner_of(x)) else set_weak_scalar(x.copy(), is_weak_scalar(x))


def _with_fixed_leaves(tree: Tree) -> Tree:
    """Return `tree` with a definite set of leaves.

    `backward()` returns a map from tensors to their gradients. Under `mg.jit`, a branch may decide at run time whether
    one of those gradients exists. A loop passes on nothing but tensors, so a map that goes through a loop must first
    settle which keys it has.
    """
    return tree if current().values_known else trees.with_certain_keys(tree)


class FlatTree:
    """A tree, split into a list of its `tensors` and the rest. Any other leaves, such as modules, must never change."""

    def __init__(self, tree: Tree) -> None:
        leaves, self._structure = trees.flatten(_with_fixed_leaves(tree))
        self._leaves = list(map(_tensor_if_numeric, leaves))
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def unflatten(self, tensors: Sequence[Tensor]) -> Tree:
        """Return the tree, with `tensors` in the place of its own."""
        supply = iter(tensors)
        return trees.unflatten(self._structure, [next(supply) if isinstance(x, Tensor) else x for x in self._leaves])

    def flatten_alike(self, tree: Tree, requirement: str) -> list[Tensor]:
        """Return the tensors of another tree, in the order of this one's.

        Unless it is nested as this one is and has the same other leaves, raise an error that starts with `requirement`.
        """
        tree = _with_fixed_leaves(tree)
        leaves, structure = trees.flatten(tree)
        if structure != self._structure:
            # The trees may match all the same: a list can stand for a tuple, and a dict can have another order.
            count = len(leaves)
            leaves = []
            try:
                trees.map(lambda own, other: leaves.append(other), self.unflatten(self.tensors), tree)
            except ValueError as error:
                raise TypeError(f"{requirement} {error}") from None
            if count != len(leaves) or any(trees.split(leaf) for leaf in leaves):
                expected = _nesting_as_text(self.unflatten(self.tensors))
                raise TypeError(f"{requirement} One is {expected}, the other {_nesting_as_text(tree)}.")
        tensors = []
        for own, leaf in zip(self._leaves, map(_tensor_if_numeric, leaves)):
            if isinstance(own, Tensor) and isinstance(leaf, Tensor):
                tensors.append(leaf)
            elif own is not leaf and not (isinstance(own, str) and isinstance(leaf, str) and own == leaf):
                change = f"{type(own).__name__} becomes another {type(leaf).__name__}"
                raise TypeError(f"{requirement} Only tensors, arrays and numbers may differ, but a {change}.")
        return tensors

    def check_same_type(self, position: int, a: Tensor, b: Tensor, template: str, fix: str) -> None:
        """Raise unless `a` and `b`, two values for the tensor at `position`, agree in shape, dtype and device.

        A scalar may be on any device, and may differ in dtype if it can be cast to that of the other value. `template`
        is the error's message, with three `{}`: for the place in the tree, for what `a` has, and for what `b` has.
        """
        can_adapt = any(is_weak_scalar(x) and np.can_cast(x.dtype, y.dtype, "same_kind") for x, y in ((a, b), (b, a)))
        error: type[MinigradError]
        if a.shape != b.shape:
            error, descriptions = ShapeError, [f"shape {x.shape}" for x in (a, b)]
        elif a.dtype != b.dtype and not can_adapt:
            error, descriptions = DTypeError, [f"dtype {x.dtype}" for x in (a, b)]
        elif a.device is not b.device and not (is_weak_scalar(a) or is_weak_scalar(b)):
            error, descriptions = DeviceError, [f"device '{x.device}'" for x in (a, b)]
        else:
            return
        path = self._paths()[position]
        place = f" at '{path}'" if path else ""
        raise error(template.format(place, *descriptions), fix)

    def _paths(self) -> list[str]:
        """Return the path of each tensor in the tree."""
        paths = trees.leaves(trees.map_with_paths(lambda path, leaf: path, self.unflatten(self.tensors)))
        return [path for path, leaf in zip(paths, self._leaves) if isinstance(leaf, Tensor)]


def _nesting_as_text(tree: Tree) -> str:
    """Return the tree's repr with dots for its leaves, such as `{'h': (..., ...)}`."""
    return repr(trees.map(lambda leaf: ..., tree)).replace("Ellipsis", "...")


class Carry(FlatTree):
    """The tree that each iteration hands to the next. `tensors` are its first values.

    Args:
        name: The name of the loop function, for errors.
        tree: The first carry, as the caller gave it.

    Attributes:
        has_unrounded: Whether some float32 number in the carry has been replaced by a scalar.
    """

    def __init__(self, name: str, tree: Tree) -> None:
        super().__init__(tree)
        self._name = name
        self._given = self.tensors
        self.has_unrounded = False
        self.tensors = [_as_result(self._unrounded(x)) for x in self.tensors]

    def _unrounded(self, x: Tensor) -> Tensor:
        """Return a scalar in place of a number such as `mg.sqrt(2.0)`, whose recipe a compiled loop could not carry."""
        number = number_in_float64(x)
        self.has_unrounded |= number is not x
        return number

    def next(self, before: list[Tensor], tree: Tree) -> list[Tensor]:
        """Check and flatten the carry `tree` that the body has returned, after it was given the tensors `before`."""
        after = self.flatten_alike(
            tree, f"The body of {self._name} must return a carry that is nested as the one it got."
        )
        for i, (old, new) in enumerate(zip(before, after)):
            if new is old:
                continue
            if is_weak_scalar(old):
                new = self._unrounded(new)
            if not same_shape_dtype_device(new, old):
                template = f"In {self._name}, the carry{{}} has {{}} before an iteration and {{}} after it."
                self.check_same_type(i, old, new, template, "It must stay the same: start it as the body returns it.")
            if is_weak_scalar(new):
                # A scalar takes the type that the carry had, unless that was a narrower scalar, as when 0 becomes 0.5.
                widens = is_weak_scalar(old) and (
                    _KINDS_BY_WIDTH.index(new.dtype.kind) > _KINDS_BY_WIDTH.index(old.dtype.kind)
                )
                if not widens:
                    new = set_weak_scalar(new.astype(old.dtype).to(old.device), is_weak_scalar(old))
            after[i] = snapshot(new)
        return after

    def result(self, last: list[Tensor]) -> Tree:
        """Return the loop's last carry as a tree. A tensor that was only passed on comes back as the caller's own."""
        results = []
        for x, first, given in zip(last, self.tensors, self._given):
            if x is first:
                if written_at(x) and is_weak_scalar(x) and not is_weak_scalar(given):
                    given.assign(x)  # the body has written into the scalar that stood for the caller's tensor
                x = given
            elif is_weak_scalar(x) and not is_weak_scalar(given):  # `_unrounded` made it a scalar
                x = rounded(x)
            results.append(x)
        return self.unflatten(results)


def _as_result(x: Tensor) -> Tensor:
    """Return a tensor with the memory and id of `x` that counts as the result of an op.

    `+=` writes into a tensor that was made from data, but gives a new tensor for a result. So this keeps `carry += x`
    in the body from changing the caller's tensor.
    """
    if is_result(x) or x.requires_grad:
        return x
    result = alias_keeping_weak_scalar(x)
    result.id = x.id
    return result

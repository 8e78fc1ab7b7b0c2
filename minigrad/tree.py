"""Nested values, as every part of minigrad takes and returns them.

Lists, tuples, named tuples, dicts and their subclasses, dataclasses and gradient maps are trees, and `None` is an
empty one. Anything else is a leaf, a module too.
"""

from typing import Any

from minigrad.core import current, trees
from minigrad.core.trees import IsLeaf, Structure, map, register, unflatten

__all__ = ["flatten", "leaves", "map", "register", "unflatten"]


def leaves(tree: Any, *, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, in order. A dict's come in the order of its keys.

    >>> mg.tree.leaves({"w": 1, "rest": (2, None, [3])})
    [1, 2, 3]
    """
    return trees.leaves(_with_sure_leaves(tree, is_leaf), is_leaf=is_leaf)


def flatten(tree: Any, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and the structure that `unflatten` can put them or others back into."""
    return trees.flatten(_with_sure_leaves(tree, is_leaf), is_leaf=is_leaf)


def _with_sure_leaves(tree: Any, is_leaf: IsLeaf) -> Any:
    """Under `mg.jit`, a branch may decide which gradients a map has."""
    return tree if current().values_known else trees.settled(tree, is_leaf)

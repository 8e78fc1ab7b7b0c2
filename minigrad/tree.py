"""Functions on trees: values that are nested to any depth, such as a dict of lists of tensors.

Every part of minigrad takes and returns nested values in the same way. Lists, tuples, named tuples, dicts, their
subclasses, dataclasses and the gradient maps that `backward()` returns are containers, and `None` is an empty
container. Any other value is a *leaf*, even a module. `mg.tree.register` makes a class of your own a container.
"""

from typing import Any

from minigrad.core import current, trees
from minigrad.core.trees import IsLeaf, Structure, map, register, unflatten

__all__ = ["flatten", "leaves", "map", "register", "unflatten"]


def leaves(tree: object, *, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of `tree` as a list, depth first. The values of a dict come in the dict's own order.

    Args:
        tree: Any value.
        is_leaf: If given, a container for which `is_leaf(container)` is true counts as one leaf.

    Examples:
        >>> mg.tree.leaves({"w": 1, "rest": (2, None, [3])})
        [1, 2, 3]
    """
    return trees.leaves(_with_definite_leaves(tree, is_leaf), is_leaf=is_leaf)


def flatten(tree: object, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` and its structure. `mg.tree.unflatten` builds a tree from such a pair.

    Args:
        tree: Any value.
        is_leaf: If given, a container for which `is_leaf(container)` is true counts as one leaf.

    Examples:
        >>> leaves, structure = mg.tree.flatten({"a": 1, "b": (2, 3)})
        >>> leaves
        [1, 2, 3]
        >>> mg.tree.unflatten(structure, [10 * leaf for leaf in leaves])
        {'a': 10, 'b': (20, 30)}
    """
    return trees.flatten(_with_definite_leaves(tree, is_leaf), is_leaf=is_leaf)


def _with_definite_leaves(tree: object, is_leaf: IsLeaf) -> object:
    """Return `tree` with a definite set of leaves.

    Under `mg.jit`, a branch of `mg.cond` may decide at run time whether a gradient map has some gradient. To list the
    leaves, the trace assumes that all such gradients exist. A call in which one is missing then runs in eager mode.
    """
    return tree if current().values_known else trees.with_certain_keys(tree, is_leaf)

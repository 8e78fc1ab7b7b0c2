"""Trees: containers nested to any depth, such as a dict of lists of tensors.

Transforms, `mg.jit`, modules, optimizers and checkpoints all accept nested values, and all take them apart with this
file. `minigrad/tree.py` exports the public part as `mg.tree`. Lists, tuples, dicts, dataclasses and their subclasses
are containers, and `None` is a container with nothing in it. Any other value is a *leaf*. (This is unrelated to the
leaves of the tape.)

Every walk over a tree is built on two functions. `split` opens the outermost container, and returns its *children*
and a `ContainerSpec`, which describes the container without them. `join` builds such a container around new children:

    >>> shell, children = split({"w": 1, "rest": [2, 3]})
    >>> shell.kind, shell.keys, children
    (<class 'dict'>, ('w', 'rest'), [1, [2, 3]])
    >>> join(shell, ["a", "b"])
    {'w': 'a', 'rest': 'b'}

Each type of container has a `TreeHandler`, which holds the code that splits and joins it.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# A leaf, or a container of trees. Every value is one or the other, so a type checker can rule nothing out.
Tree: TypeAlias = Any
# An optional test that stops a walk early: a container for which it returns true is treated as a leaf.
IsLeaf: TypeAlias = Callable[[Any], bool] | None
# What a `TreeHandler` splits a container into: the keys, the children, and the value for `ContainerSpec.extra`.
_KeysChildrenExtra: TypeAlias = tuple[Sequence[Any], Sequence[Tree], Any]


class ContainerSpec(NamedTuple):
    """The description of one container, without its children."""

    kind: type  # the container's class
    keys: Sequence[Any]  # one key for each child: a range for a sequence, and otherwise a tuple
    extra: Any = None  # anything else that is needed to rebuild the container, such as a defaultdict's factory


class TreeHandler(NamedTuple):
    """How to take one type of container apart, and how to put it together again."""

    split: Callable[[Tree], _KeysChildrenExtra]
    join: Callable[[ContainerSpec, list[Tree]], Tree]
    # A gradient map, such as `backward` returns, holds gradients under the ids of their tensors. Under `mg.jit`, it may
    # have keys that exist only in the calls that take a certain branch. For such a container, `settle` returns a
    # version whose keys are certain. See `with_certain_keys`.
    settle: Callable[[Tree], Tree] | None = None


# The classes that were given to `set_handler`. An entry also applies to the subclasses.
_REGISTERED: dict[type, TreeHandler | None] = {}
_SEQUENCE = TreeHandler(lambda tree: (range(len(tree)), tree, None), lambda shell, children: shell.kind(children))
# These entries apply only to the exact types. Their subclasses go through `_split_object`.
_BUILT_IN = {
    list: _SEQUENCE,
    tuple: _SEQUENCE,
    dict: TreeHandler(
        lambda tree: (tuple(tree), [*tree.values()], None), lambda shell, items: dict(zip(shell.keys, items))
    ),
    types.NoneType: TreeHandler(lambda tree: ((), (), None), lambda shell, children: None),
}


def set_handler(kind: type, rule: TreeHandler | None) -> None:
    """Set how a class and its subclasses are split. `None` makes them leaves, even if they are dataclasses or lists."""
    _REGISTERED[kind] = rule
    _find_rule.cache_clear()


@functools.lru_cache(1024)
def _find_rule(kind: type) -> TreeHandler | None:
    """Return the `TreeHandler` for a class, or `None` if its instances are leaves."""
    for base in kind.__mro__:
        if base in _REGISTERED:
            return _REGISTERED[base]
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    if issubclass(kind, (list, tuple, dict)) or dataclasses.is_dataclass(kind):
        return TreeHandler(_split_object, _join_object)
    return None


handler_for: Callable[[type], TreeHandler | None] = _find_rule


def _split_object(tree: Tree) -> _KeysChildrenExtra:
    """Split a dataclass, or an instance of a subclass of list, tuple or dict.

    The children are the container's items or the dataclass's fields, followed by any other attributes that hold
    arrays. The remaining attributes are *settings*, which a rebuilt object gets unchanged.

    The `extra` has three parts: the number of items, the names of the attributes that merely repeat an item (as in a
    dict that offers `d["x"]` as `d.x` too), and the settings as `(name, value)` pairs.
    """
    is_sequence = isinstance(tree, (list, tuple))
    attributes = dict(getattr(tree, "__dict__", {}))
    items: dict[Hashable, Tree] = {}
    fields = []
    if is_sequence:
        items = dict(enumerate(tree))
    elif isinstance(tree, dict):
        items = dict(tree.items())
    else:
        fields = [field.name for field in dataclasses.fields(tree)]

    item_aliases = tuple(name for name, value in attributes.items() if name in items and items[name] is value)
    others = {name: value for name, value in attributes.items() if name not in fields and name not in item_aliases}
    child_names = [name for name in fields if hasattr(tree, name)]
    child_names += [name for name, value in others.items() if any_leaf(value, _is_array)]
    if isinstance(tree, defaultdict):
        others["default_factory"] = tree.default_factory
    settings = tuple((name, value) for name, value in others.items() if name not in child_names)

    keys = range(len(items)) if is_sequence and not child_names else (*items, *child_names)
    children = [*items.values(), *(getattr(tree, name) for name in child_names)]
    return keys, children, (len(items), item_aliases, settings)


def _join_object(shell: ContainerSpec, children: list[Tree]) -> Tree:
    """Rebuild what `_split_object` took apart.

    The class's own constructor is bypassed, since it may take other arguments, or may check or convert them.
    """
    kind: Any = shell.kind
    item_count, item_aliases, settings = shell.extra
    items = dict(zip(shell.keys, children[:item_count]))
    if issubclass(kind, tuple):
        # A `__new__` that is written in Python, as a named tuple's is, counts as a constructor. A built-in subclass of
        # tuple can be created only by its own `__new__`.
        creator = tuple if isinstance(kind.__new__, types.FunctionType) else kind
        tree = creator.__new__(kind, children[:item_count])
    elif issubclass(kind, list):
        tree = list.__new__(kind)
        list.extend(tree, children[:item_count])
    else:
        base: Any = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
        tree = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(tree, key, item)

    attributes = [*settings, *zip(shell.keys[item_count:], children[item_count:])]
    for name in item_aliases:
        attributes.append((name, items[name]))
    for name, value in attributes:
        object.__setattr__(tree, name, value)  # this works on a frozen dataclass too
    return tree


def any_leaf(value: Tree, test: Callable[[Any], bool], depth: int = 6) -> bool:
    """Return whether any leaf of `value` passes `test`.

    The search goes only `depth` levels down, so it ends even if an object contains itself.
    """
    rule = handler_for(type(value))
    if rule is None:
        return test(value)
    # `_split_object` itself calls this function, which would start the count of `depth` afresh, and might never end.
    # So the containers that it would split are opened by hand here.
    if rule.split is not _split_object:
        inside = rule.split(value)[1]
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        inside = [*items, *getattr(value, "__dict__", {}).values()]
    else:
        names = {*value.__dataclass_fields__, *getattr(value, "__dict__", ())}
        inside = [getattr(value, name, None) for name in names]
    return depth > 0 and any(any_leaf(child, test, depth - 1) for child in inside)


def _is_array(value: object) -> bool:
    """Return whether the value is a tensor, an array that follows NumPy's protocol, or a NumPy float."""
    return hasattr(type(value), "__array_function__") or isinstance(value, np.floating)


def is_settings(value: object) -> bool:
    """Return whether the value is a user's own dataclass or container class with no array in it, such as a config.

    Transforms use this function as `is_leaf`, so that they pass such an object on whole instead of rebuilding it.
    """
    kind = type(value)
    rule = handler_for(kind)
    is_standard = kind in (OrderedDict, defaultdict, Counter) or hasattr(kind, "_fields")  # named tuples have `_fields`
    return rule is not None and rule.split is _split_object and not is_standard and not any_leaf(value, _is_array)


def split(tree: Tree, is_leaf: IsLeaf = None) -> tuple[ContainerSpec, Sequence[Tree]] | None:
    """Open the outermost container of `tree`, and return its shell and its children. Return `None` for a leaf."""
    if is_leaf and is_leaf(tree):
        return None
    rule = handler_for(type(tree))
    if rule is None:
        return None
    keys, children, extra = rule.split(tree)
    return ContainerSpec(type(tree), keys, extra), children


def join(shell: ContainerSpec, children: list[Tree]) -> Tree:
    """Build the container that `shell` describes, with these children. This is the inverse of `split`."""
    rule = handler_for(shell.kind)
    assert rule is not None
    return rule.join(shell, children)


def children_like(shell: ContainerSpec, other: Tree) -> Sequence[Tree]:
    """Return the children of `other` in the order of the keys of `shell`. Raise if the two containers do not match.

    Only the keys have to match, and not the classes. So a list matches a tuple, and any kind of map matches a dict.
    For a registered class, the `extra` has to be equal too.
    """
    # A leaf gets keys that no container has, so that it matches nothing.
    other_shell, children = split(other) or (ContainerSpec(type(other), range(-1, 0)), ())
    extra_matters = any(base in _REGISTERED for base in shell.kind.__mro__) and shell.extra is not None
    if type(other_shell.keys) is type(shell.keys) and not (extra_matters and other_shell.extra != shell.extra):
        if other_shell.keys == shell.keys:
            return children
        if set(other_shell.keys) == set(shell.keys):
            by_key = dict(zip(other_shell.keys, children))
            return [by_key[key] for key in shell.keys]
    got = _describe(other_shell) if handler_for(type(other)) else f"a {type(other).__name__}"
    raise ValueError(f"Expected something nested like {_describe(shell)}, but got {got}.")


def _describe(shell: ContainerSpec) -> str:
    """Return a phrase for an error message, such as "a list of 2"."""
    size = f"of {len(shell.keys)}" if isinstance(shell.keys, range) else f"with the keys {list(shell.keys)}"
    return f"a {shell.kind.__name__} {size}"


def join_path(prefix: str, name: object) -> str:
    """Add one key to a dotted path: "layers" and 0 give "layers.0"."""
    return f"{prefix}.{name}" if prefix else str(name)


def map_with_paths(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None, path: str = "") -> Tree:
    """Do the same as `map`, but pass each leaf's path, such as "layers.0", to `f` as its first argument."""
    level = split(tree, is_leaf)
    if level is None:
        return f(path, tree, *rest)
    shell, children = level
    # A `None` in `tree` has no leaves, so it matches anything in the other trees.
    rows = zip(shell.keys, children, *(children_like(shell, other) for other in rest if tree is not None))
    return join(shell, [map_with_paths(f, *row, is_leaf=is_leaf, path=join_path(path, key)) for key, *row in rows])


def map(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Apply `f` to each leaf of `tree`, and return the results in a new tree that is nested in the same way.

    Args:
        f: Called as `f(leaf, *others)`, where `others` are the values at the same place in the trees of `rest`.
        tree: The tree whose nesting the result gets.
        *rest: More trees, each nested like `tree` down to the leaves of `tree`. Dicts are matched by key.
        is_leaf: If given, a container for which `is_leaf(container)` is true is passed to `f` whole.

    Examples:
        >>> mg.tree.map(lambda w, g: w - 0.5 * g, {"a": 1.0, "b": [2.0]}, {"a": 2.0, "b": [2.0]})
        {'a': 0.0, 'b': [1.0]}
    """
    level = split(tree, is_leaf)
    if level is None:
        return f(tree, *rest)
    shell, children = level
    # A `None` in `tree` has no leaves, so it matches anything in the other trees.
    rows = zip(children, *(children_like(shell, other) for other in rest if tree is not None))
    return join(shell, [map(f, *row, is_leaf=is_leaf) for row in rows])


def with_certain_keys(tree: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Return `tree` with every gradient map in it replaced by a map whose keys are certain.

    Under `mg.jit`, a branch may decide at run time whether a gradient exists. Code that depends on which leaves a
    tree has, as by listing them, calls this function first. The trace then assumes that all those gradients exist,
    and a call in which one is missing runs in eager mode. See `autodiff/conditional_gradients.py`.
    """
    level = split(tree, is_leaf)
    if level is None:
        return tree
    shell, children = level
    rule = handler_for(shell.kind)
    if rule is not None and rule.settle is not None:
        return tree if shell.extra is None else rule.settle(tree)  # a map has an `extra` only if a key is uncertain
    new_children = [with_certain_keys(child, is_leaf) for child in children]
    is_unchanged = all(new is old for new, old in zip(new_children, children))
    return tree if is_unchanged else join(shell, new_children)


def leaves(tree: Tree, *, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of `tree`, depth first."""
    level = split(tree, is_leaf)
    if level is None:
        return [tree]
    _, children = level
    found = []
    for child in children:
        found += leaves(child, is_leaf=is_leaf)
    return found


class Structure(NamedTuple):
    """How a tree is nested, without its leaves. Two trees that are nested alike have equal structures."""

    shell: ContainerSpec | None  # the outermost container, or None if the tree is a single leaf
    children: tuple[Structure, ...] = ()
    num_leaves: int = 1


def flatten(tree: Tree, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` and its structure, from which `unflatten` can rebuild it."""
    level = split(tree, is_leaf)
    if level is None:
        return [tree], Structure(None)
    shell, children = level
    found, structures = [], []
    for child in children:
        child_leaves, child_structure = flatten(child, is_leaf=is_leaf)
        found += child_leaves
        structures.append(child_structure)
    return found, Structure(shell, tuple(structures), len(found))


def unflatten(structure: Structure, leaves: Iterable[object]) -> Tree:
    """Build a tree from a structure that `mg.tree.flatten` returned, and one value for each of its leaves.

    Examples:
        >>> _, structure = mg.tree.flatten({"a": 1, "b": (2, 3)})
        >>> mg.tree.unflatten(structure, ["x", "y", "z"])
        {'a': 'x', 'b': ('y', 'z')}
    """
    if not isinstance(structure, Structure):
        raise TypeError("unflatten takes the structure that flatten returns, and then the leaves.")
    leaves = list(leaves)
    if len(leaves) != structure.num_leaves:
        raise ValueError(f"This structure has {structure.num_leaves} leaves, but unflatten got {len(leaves)}.")
    return _build(structure, iter(leaves))


def _build(structure: Structure, remaining_leaves: Iterator[object]) -> Tree:
    shell, children, _ = structure
    if shell is None:
        return next(remaining_leaves)
    return join(shell, [_build(child, remaining_leaves) for child in children])


def register(
    cls: type, flatten: Callable[[Any], tuple[Iterable[Any], Hashable]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make a class of your own a container, so that `mg.tree`, `mg.grad`, `mg.jit` and the rest look inside it.

    Dataclasses and subclasses of list, tuple and dict are containers already.

    Args:
        cls: The class. Its subclasses become containers too.
        flatten: `flatten(x)` returns a pair: a list or tuple of the children of `x`, and a hashable `extra`. The
            `extra` holds anything else that is needed to rebuild `x`, and may be `None`.
        unflatten: `unflatten(extra, children)` builds an instance from a tuple of children.

    Examples:
        >>> class Length:
        ...     def __init__(self, value, unit):
        ...         self.value, self.unit = value, unit
        >>> mg.tree.register(Length, lambda x: ([x.value], x.unit), lambda unit, children: Length(*children, unit))
        >>> doubled = mg.tree.map(lambda value: 2 * value, Length(3, "m"))
        >>> doubled.value, doubled.unit
        (6, 'm')
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)) or cls in (*_BUILT_IN, object):
        raise TypeError(f"register takes a class of your own and two functions, but got {cls!r} first.")

    def take_apart(tree: Tree) -> _KeysChildrenExtra:
        parts = flatten(tree)
        if not (isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], (list, tuple, Iterator))):
            raise TypeError(f"The flatten of {cls.__name__} must return a pair: (a list of children, extra or None).")
        children = list(parts[0])
        return range(len(children)), children, parts[1]

    set_handler(cls, TreeHandler(take_apart, lambda shell, children: unflatten(shell.extra, tuple(children))))

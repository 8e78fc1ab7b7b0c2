"""Trees: nested containers. `split` and `join` are the one rule for them, and every walk is built on those two."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

IsLeaf: TypeAlias = Callable[[Any], bool] | None


class Shell(NamedTuple):
    """One level of a tree, without its children."""

    kind: type
    keys: Sequence[Any]  # one for each child: a range for a sequence, else a tuple
    extra: Any = None  # whatever else it takes to build another


class Rule(NamedTuple):
    split: Callable[[Any], tuple[Sequence[Any], Sequence[Any], Any]]  # to the keys, the children and the extra
    join: Callable[[Shell, list[Any]], Any]
    # For a tree whose keys compiled code decides, as a gradient map's may be: one whose keys are sure.
    settle: Callable[[Any], Any] | None = None


_RULES: dict[type, Rule | None] = {}  # each holds for subclasses too
_SEQUENCE = Rule(lambda tree: (range(len(tree)), tree, None), lambda shell, children: shell.kind(children))
_BUILT_IN = {
    list: _SEQUENCE,
    tuple: _SEQUENCE,
    dict: Rule(lambda tree: (tuple(tree), [*tree.values()], None), lambda shell, items: dict(zip(shell.keys, items))),
    types.NoneType: Rule(lambda tree: ((), (), None), lambda shell, children: None),
}


def set_rule(kind: type, rule: Rule | None) -> None:
    """With `None`, instances are leaves even if they are dataclasses or containers too."""
    _RULES[kind] = rule
    _find_rule.cache_clear()


@functools.lru_cache(1024)
def _find_rule(kind: type) -> Rule | None:
    for base in kind.__mro__:
        if base in _RULES:
            return _RULES[base]
    is_tree = issubclass(kind, (list, tuple, dict)) or dataclasses.is_dataclass(kind)
    return _BUILT_IN.get(kind, Rule(_split_object, _join_object) if is_tree else None)


rule_for: Callable[[type], Rule | None] = _find_rule


def _split_object(tree: Any) -> tuple[Sequence[Any], Sequence[Any], Any]:
    """A dataclass, or a subclass of a container. Beyond its fields, an attribute is a child if it holds arrays."""
    is_sequence, attributes = isinstance(tree, (list, tuple)), dict(getattr(tree, "__dict__", {}))
    items = dict(enumerate(tree) if is_sequence else tree.items() if isinstance(tree, dict) else ())
    names = [] if isinstance(tree, (list, tuple, dict)) else [spec.name for spec in dataclasses.fields(tree)]
    echoes = tuple(name for name, value in attributes.items() if name in items and items[name] is value)
    others = {name: value for name, value in attributes.items() if name not in names and name not in echoes}
    names = [name for name in names if hasattr(tree, name)]
    names += [name for name, value in others.items() if holds(value, _is_array)]
    if isinstance(tree, defaultdict):
        others["default_factory"] = tree.default_factory
    extra = len(items), echoes, tuple(pair for pair in others.items() if pair[0] not in names)
    keys = range(len(items)) if is_sequence and not names else (*items, *names)
    return keys, [*items.values(), *(getattr(tree, name) for name in names)], extra


def _join_object(shell: Shell, children: list[Any]) -> Any:
    """No constructor runs, since it may take other arguments, or check or convert them."""
    kind: Any = shell.kind
    count, echoes, settings = shell.extra
    items = dict(zip(shell.keys, children[:count]))
    if issubclass(kind, tuple):
        tree = (tuple if isinstance(kind.__new__, types.FunctionType) else kind).__new__(kind, children[:count])
    elif issubclass(kind, list):
        list.extend(tree := list.__new__(kind), children[:count])
    else:
        base: Any = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
        tree = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(tree, key, item)
    for name, value in (*settings, *zip(shell.keys[count:], children[count:]), *((key, items[key]) for key in echoes)):
        object.__setattr__(tree, name, value)
    return tree


def holds(value: Any, test: Callable[[Any], bool], depth: int = 6) -> bool:
    """Whether a leaf near the top of `value` passes `test`. It is safe on an object that holds itself."""
    if (rule := rule_for(type(value))) is None:
        return test(value)
    if rule.split is not _split_object:
        inside = rule.split(value)[1]
    elif isinstance(value, (list, tuple, dict)):
        inside = [*(value.values() if isinstance(value, dict) else value), *getattr(value, "__dict__", {}).values()]
    else:
        inside = [getattr(value, name, None) for name in {*value.__dataclass_fields__, *getattr(value, "__dict__", ())}]
    return depth > 0 and any(holds(child, test, depth - 1) for child in inside)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array_function__") or isinstance(value, np.floating)


def is_settings(value: object) -> bool:
    """Whether this is a user's own class with no array in it, such as a config. It is passed on whole."""
    kind, rule = type(value), rule_for(type(value))
    is_standard = kind in (OrderedDict, defaultdict, Counter) or hasattr(kind, "_fields")
    return rule is not None and rule.split is _split_object and not is_standard and not holds(value, _is_array)


def split(tree: Any, is_leaf: IsLeaf = None) -> tuple[Shell, Sequence[Any]] | None:
    """The top level of `tree` and its children, or `None` for a leaf."""
    if (is_leaf and is_leaf(tree)) or (rule := rule_for(type(tree))) is None:
        return None
    keys, children, extra = rule.split(tree)
    return Shell(type(tree), keys, extra), children


def join(shell: Shell, children: list[Any]) -> Any:
    rule = rule_for(shell.kind)
    assert rule is not None
    return rule.join(shell, children)


def children_like(shell: Shell, other: Any) -> Sequence[Any]:
    """The children of `other`, in the order of the keys of `shell`. A list matches a tuple, and any map a dict."""
    theirs, children = split(other) or (Shell(type(other), range(-1, 0)), ())
    is_registered = any(base in _RULES for base in shell.kind.__mro__) and shell.extra is not None
    if type(theirs.keys) is type(shell.keys) and not (is_registered and theirs.extra != shell.extra):
        if theirs.keys == shell.keys:
            return children
        if set(theirs.keys) == set(shell.keys):
            by_key = dict(zip(theirs.keys, children))
            return [by_key[key] for key in shell.keys]
    got = _in_words(theirs) if rule_for(type(other)) else f"a {type(other).__name__}"
    raise ValueError(f"Expected something nested like {_in_words(shell)}, but got {got}.")


def _in_words(shell: Shell) -> str:
    size = f"of {len(shell.keys)}" if isinstance(shell.keys, range) else f"with the keys {list(shell.keys)}"
    return f"a {shell.kind.__name__} {size}"


def join_path(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def map_with_paths(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None, path: str = "") -> Any:
    """As `map`, with each leaf's path, such as `layers.0`, as the first argument."""
    if (level := split(tree, is_leaf)) is None:
        return f(path, tree, *rest)
    shell, children = level
    rows = zip(shell.keys, children, *(children_like(shell, other) for other in rest if tree is not None))
    return join(shell, [map_with_paths(f, *row, is_leaf=is_leaf, path=join_path(path, key)) for key, *row in rows])


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree` with `f(leaf, *the matching parts of rest)` for each leaf. `is_leaf` can stop the walk early.

    >>> mg.tree.map(lambda w, g: w - 0.5 * g, {"a": 1.0, "b": [2.0]}, {"a": 2.0, "b": [2.0]})
    {'a': 0.0, 'b': [1.0]}
    """
    if (level := split(tree, is_leaf)) is None:
        return f(tree, *rest)
    rows = zip(level[1], *(children_like(level[0], other) for other in rest if tree is not None))
    return join(level[0], [map(f, *row, is_leaf=is_leaf) for row in rows])


def settled(tree: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree`, for code that counts on which leaves it has. See `Rule.settle`."""
    if (level := split(tree, is_leaf)) is None:
        return tree
    shell, children = level
    rule = rule_for(shell.kind)
    if rule is not None and rule.settle is not None:
        return tree if shell.extra is None else rule.settle(tree)
    new = [settled(child, is_leaf) for child in children]
    return tree if all(a is b for a, b in zip(new, children)) else join(shell, new)


def leaves(tree: Any, *, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, in order."""
    level = split(tree, is_leaf)
    return [tree] if level is None else [leaf for child in level[1] for leaf in leaves(child, is_leaf=is_leaf)]


class Structure(NamedTuple):
    """A tree without its leaves. Those of two trees that are nested alike are equal."""

    shell: Shell | None  # None for a leaf
    children: tuple[Structure, ...] = ()
    num_leaves: int = 1


def flatten(tree: Any, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and the structure that `unflatten` can put them or others back into."""
    if (level := split(tree, is_leaf)) is None:
        return [tree], Structure(None)
    parts = [flatten(child, is_leaf=is_leaf) for child in level[1]]
    found = [leaf for its_leaves, _ in parts for leaf in its_leaves]
    return found, Structure(level[0], tuple(structure for _, structure in parts), len(found))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves.

    >>> mg.tree.unflatten(mg.tree.flatten({"a": 1, "b": (2, 3)})[1], "xyz")
    {'a': 'x', 'b': ('y', 'z')}
    """
    if not isinstance(structure, Structure):
        raise TypeError("unflatten takes the structure that flatten returns, and then the leaves.")
    if len(leaves := list(leaves)) != structure.num_leaves:
        raise ValueError(f"This structure has {structure.num_leaves} leaves, but unflatten got {len(leaves)}.")
    return _filled(structure, iter(leaves))


def _filled(structure: Structure, supply: Iterator[Any]) -> Any:
    shell, children, _ = structure
    return next(supply) if shell is None else join(shell, [_filled(child, supply) for child in children])


def register(
    cls: type, flatten: Callable[[Any], tuple[Iterable[Any], Hashable]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make `cls` a tree. `flatten(x)` returns `(children, extra)`, and `unflatten(extra, children)` builds one."""
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)) or cls in (*_BUILT_IN, object):
        raise TypeError(f"register takes a class of your own and two functions, but got {cls!r} first.")

    def take_apart(tree: Any) -> tuple[Sequence[Any], Sequence[Any], Any]:
        parts = flatten(tree)
        if not (isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], (list, tuple, Iterator))):
            raise TypeError(f"The flatten of {cls.__name__} must return a pair: (a list of children, extra or None).")
        children = list(parts[0])
        return range(len(children)), children, parts[1]

    set_rule(cls, Rule(take_apart, lambda shell, children: unflatten(shell.extra, tuple(children))))

"""Checking that the members of an `Ensemble` differ in nothing but the values of their parameters and buffers.

An ensemble runs the code and the settings of its first member for all of them, so any other difference would be lost
silently. To find one, each member is flattened into a description: a dict from the path of everything that the member
holds to a summary that `==` can compare. The description of `nn.Linear(4, 2)` includes:

    ""             the class Linear
    "in_features"  4
    "weight"       a parameter of shape (2, 4) and dtype float32 on 'cpu'

The search goes into lists, closures, partials and other objects too, since two members may differ only there.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import itertools
import reprlib
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.models import Parameter, walk
from minigrad.core import Tensor, trees
from minigrad.core.trees import join_path
from minigrad.core.wrappers import Wrapper
from minigrad.nn.containers import ParameterDict
from minigrad.nn.module import Hook, Module

# How many hexadecimal digits of a hash stand for the values of a tensor.
_HASH_DIGITS = 16


class _Phrase(str):
    """A summary in words. An error message shows it without quotes, unlike a string that a module holds."""


class _Dissection(NamedTuple):
    """One value of a member, taken apart by one level."""

    summary: object  # what must be equal in all the members, such as the value's class or the value itself
    parts: Iterable[tuple[Hashable, object]]  # `(key, part)` for each value inside this value
    # Whether a layer or a weight may be among the parts. To run as a member, the ensemble copies itself and replaces
    # its layers and weights (see `transforms/substitution.py`). It can do so inside a list, but not inside a closure.
    may_hold_layers: bool


def require_same_architecture(members: Sequence[Module]) -> None:
    """Raise a `ValueError` that names the first place where a member's description differs from the first member's."""
    expected = _describe(members[0])
    absent = _Phrase("absent")
    for number, member in enumerate(members[1:], 1):
        actual = _describe(member)
        for path in itertools.chain(expected, actual):
            a, b = expected.get(path, absent), actual.get(path, absent)
            if a is not b and a != b:
                place = repr(path) if path else "their class"
                raise ValueError(
                    f"The members differ in {place}: it is {_shown(a)} in member 0, "
                    f"but {_shown(b)} in member {number}. Only the values of parameters and buffers may differ. Keep a "
                    "number or an array that differs in a buffer (register_buffer), or make an ensemble of each kind."
                )


def _shown(summary: object) -> str:
    """Return a summary as an error message shows it: a class or a function by its name, and a long value cut short."""
    if isinstance(summary, _Phrase):
        return summary
    return getattr(summary, "__name__", None) or reprlib.repr(summary)


def _describe(member: Module) -> dict[str, object]:
    """Return the summary of everything that `member` holds, by path."""
    own_ids = {id(item) for _, item, _ in walk(member)}  # of the member's layers, parameters and buffers
    # The first path of each object that has been met, by its id. The object is kept too, so that its id is not reused.
    seen: dict[int, tuple[str, object]] = {}

    def visit(path: str, value: object, opaque_holder: str | None) -> Iterator[tuple[str, object]]:
        """Yield `(path, summary)` for `value` and for all that it holds.

        `opaque_holder` is the path of the outermost object around `value` that must not hold layers or weights, if any.
        """
        is_own = id(value) in own_ids
        if is_own and opaque_holder is not None:
            raise ValueError(
                f"'{opaque_holder}' holds on to a layer or a weight of its module, so every member would use the same "
                "one. Use a method or a layer in place of the closure or object."
            )
        if id(value) in seen:  # a tied layer or weight, or an object that holds itself
            first_path, _ = seen[id(value)]
            yield path, _Phrase(f"the same as '{first_path}'")
        elif isinstance(value, (Tensor, np.ndarray)):
            if is_own:
                seen[id(value)] = path, value
            # Only parameters and buffers are stacked, so any other tensor must have the same values in all members.
            yield path, _summarise_tensor(value, with_values=not is_own)
        else:
            summary, parts, may_hold_layers = _dissect(value)
            yield path, summary
            seen[id(value)] = path, value
            holder_of_parts = opaque_holder or (None if may_hold_layers else path)
            for key, part in parts:
                yield from visit(join_path(path, key), part, holder_of_parts)
            # Ties matter only among layers and weights. Whether two equal settings are one object makes no difference.
            if not is_own:
                del seen[id(value)]

    return dict(visit("", member, None))


def _summarise_tensor(x: Tensor | np.ndarray, with_values: bool) -> _Phrase:
    """Return the kind, shape, dtype and device of `x` in words, and with `with_values` a hash of its values."""
    if not isinstance(x, Parameter):
        kind = "a tensor"
    elif x.requires_grad:
        kind = "a parameter"
    else:
        kind = "a frozen parameter"
    words = f"{kind} of shape {x.shape} and dtype {x.dtype} on '{x.device}'"
    if with_values:
        array = x.numpy() if isinstance(x, Tensor) else x
        words += f" whose values have the hash {hashlib.sha256(array.tobytes()).hexdigest()[:_HASH_DIGITS]}"
    return _Phrase(words)


def _is_global(function: types.FunctionType) -> bool:
    """Return whether `function` is defined at the top level of a file, and so is one object for all the members."""
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _dissect(value: object) -> _Dissection:
    """Take apart any value but a tensor. A key in brackets is not an attribute, but a label for error messages."""
    parts: list[tuple[Hashable, object]]
    if isinstance(value, Module):
        # A `forward` may loop over the layers, or over the parameters of a `ParameterDict`, so their order matters.
        item_type = Parameter if isinstance(value, ParameterDict) else Module
        order = " ".join(name for name, part in vars(value).items() if isinstance(part, item_type))
        return _Dissection(type(value), [*vars(value).items(), ("(order of layers)", order)], may_hold_layers=True)

    level = trees.split(value)
    if level is not None:  # a list, a dict, a dataclass or another tree; `None` counts as an empty tree
        shell, children = level  # the shell is the container's type, its keys, and any `extra` settings
        contents = list(shell.keys) if isinstance(value, dict) else len(shell.keys)
        summary = None if value is None else _Phrase(f"a {shell.kind.__name__} of {contents}")
        parts = list(zip(shell.keys, children))
        if shell.extra is not None:
            parts.append(("(settings)", shell.extra))
        return _Dissection(summary, parts, may_hold_layers=True)

    if isinstance(value, types.MethodType):
        is_method_of_module = isinstance(value.__self__, Module)
        return _Dissection(value.__func__, [("__self__", value.__self__)], may_hold_layers=is_method_of_module)

    if isinstance(value, Hook):
        return _Dissection(Hook, [("function", value.function)], may_hold_layers=False)

    if isinstance(value, Wrapper):  # such as `mg.remat(function)`
        transform, *options = value.recipe()
        return _Dissection(transform, [("function", value.__wrapped__), ("(options)", options)], may_hold_layers=True)

    if isinstance(value, types.FunctionType) and not _is_global(value):
        # Each member may have made its own lambda or closure. They match if their code and their variables do.
        parts = [(name, cell.cell_contents) for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ())]
        parts.append(("defaults", (value.__defaults__, value.__kwdefaults__)))
        return _Dissection(value.__code__, parts, may_hold_layers=False)

    if isinstance(value, functools.partial):
        parts = [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
        # `transforms/rebinding.py` can replace the layers in a plain partial, but not in an instance of a subclass.
        return _Dissection(type(value), parts, may_hold_layers=type(value) is functools.partial)

    if _is_compared_by_attributes(value):
        return _Dissection(type(value), vars(value).items(), may_hold_layers=False)
    return _Dissection(value, (), may_hold_layers=False)


def _is_compared_by_attributes(value: object) -> bool:
    """Return whether `value` is an ordinary object with no `__eq__` of its own, so that `==` would only test identity.

    Classes, global functions, Python modules and enum members are left out, since for them identity is the right test.
    """
    if not hasattr(value, "__dict__") or isinstance(value, (type, types.FunctionType, types.ModuleType, enum.Enum)):
        return False
    bases_but_object = type(value).__mro__[:-1]
    return not any("__eq__" in vars(base) for base in bases_but_object)

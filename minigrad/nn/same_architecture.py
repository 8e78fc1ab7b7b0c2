"""Telling whether modules differ in nothing but the values of their parameters and buffers."""

from __future__ import annotations

import enum
import functools
import hashlib
import itertools
import reprlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.models import Parameter, walk
from minigrad.core import Tensor, trees
from minigrad.core.trees import join_path
from minigrad.core.wrappers import Wrapper
from minigrad.nn.containers import ParameterDict
from minigrad.nn.module import Hook, Module


class _Words(str):
    """A description, which a message shows without quotes."""


def require_alike(members: Sequence[Module]) -> None:
    """An ensemble runs the code and the settings of its first member, so they must be those of all."""
    first, absent = _facts(members[0]), _Words("absent")
    for number, facts in enumerate(map(_facts, members[1:]), 1):
        for path in itertools.chain(first, facts):
            a, b = first.get(path, absent), facts.get(path, absent)
            if a is not b and a != b:
                raise ValueError(
                    f"The members differ in {f'{path!r}' if path else 'their class'}: it is {_shown(a)} in member 0, "
                    f"but {_shown(b)} in member {number}. Only the values of parameters and buffers may differ. Keep a "
                    "number or an array that differs in a buffer (register_buffer), or make an ensemble of each kind."
                )


def _shown(fact: Any) -> str:
    return fact if isinstance(fact, _Words) else getattr(fact, "__name__", None) or reprlib.repr(fact)


def _facts(member: Module) -> dict[str, Any]:
    """All that `member` holds, by path, as values that `==` can compare."""
    own, seen = {id(item) for _, item, _ in walk(member)}, dict[int, tuple[str, Any]]()

    def visit(path: str, value: Any, holder: str | None) -> Iterator[tuple[str, Any]]:
        """`holder` is the path of the object that `value` is in, if substitution cannot reach into that."""
        if id(value) in own and holder is not None:
            raise ValueError(
                f"'{holder}' holds on to a layer or a weight of its module, so every member would use the same one. "
                "Use a method or a layer in place of the closure or object."
            )
        if id(value) in seen:  # a tie, or a circle
            yield path, _Words(f"the same as '{seen[id(value)][0]}'")
        elif isinstance(value, (Tensor, np.ndarray)):
            seen.update({id(value): (path, value)} if id(value) in own else {})
            yield path, _tensor_in_words(value, with_values=id(value) not in own)
        else:
            fact, parts, is_open = _taken_apart(value)
            yield path, fact
            seen[id(value)] = path, value
            for key, part in parts:
                yield from visit(join_path(path, key), part, holder or (None if is_open else path))
            if id(value) not in own:  # whether equal settings are one object is of no account
                del seen[id(value)]

    return dict(visit("", member, None))


def _tensor_in_words(x: Any, with_values: bool) -> _Words:
    kind = ("a parameter" if x.requires_grad else "a frozen parameter") if isinstance(x, Parameter) else "a tensor"
    words = f"{kind} of shape {x.shape} and dtype {x.dtype} on '{x.device}'"
    if with_values:
        array = x.numpy() if isinstance(x, Tensor) else x
        words += f" whose values have the hash {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
    return _Words(words)


def _is_global(function: types.FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _taken_apart(value: Any) -> tuple[Any, Any, bool]:
    """What `value` is, its parts by name, and whether a `ShallowCopy` looks into it."""
    if isinstance(value, Module):
        ordered = Parameter if isinstance(value, ParameterDict) else Module  # a forward may loop over these
        layers = [name for name, part in vars(value).items() if isinstance(part, ordered)]
        return type(value), [*vars(value).items(), ("(order of layers)", " ".join(layers))], True
    if level := trees.split(value):
        shell, children = level
        order = list(shell.keys) if isinstance(value, dict) else len(shell.keys)
        parts = [*zip(shell.keys, children), *([] if shell.extra is None else [("(settings)", shell.extra)])]
        return None if value is None else _Words(f"a {shell.kind.__name__} of {order}"), parts, True
    if isinstance(value, types.MethodType):
        return value.__func__, [("__self__", value.__self__)], isinstance(value.__self__, Module)
    if isinstance(value, Hook):
        return Hook, [("function", value.function)], False
    if isinstance(value, Wrapper):
        kind, *options = value.recipe()
        return kind, [("function", value.__wrapped__), ("(options)", options)], True
    if isinstance(value, types.FunctionType) and not _is_global(value):  # each member may have made its own
        cells = zip(value.__code__.co_freevars, (cell.cell_contents for cell in value.__closure__ or ()))
        return value.__code__, [*cells, ("defaults", (value.__defaults__, value.__kwdefaults__))], False
    if isinstance(value, functools.partial):
        parts = [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
        return type(value), parts, type(value) is functools.partial
    is_plain = hasattr(value, "__dict__") and not any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
    if is_plain and not isinstance(value, (type, types.FunctionType, types.ModuleType, enum.Enum)):
        return type(value), vars(value).items(), False
    return value, (), False

"""Reading the table of habits, and finding the rows that fit a mistake."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minigrad.porting.table import TABLE

# What a row's first word stands for: a namespace of ours, or else a kind of object. Any other word is a tensor.
_NAMESPACES = {"torch": "mg", "jax": "mg", "np": "mg", "nn": "mg.nn", "F": "mg.nn.functional", "scipy": "scipy"}
_NAMESPACES |= {"optim": "mg.optim", "data": "mg.data", "D": "mg.distributions"}
_OBJECTS = ("model", "opt", "config", "scheduler", "device")
_CALLS = ("Keywords", "Other arguments", "Arguments of draws")  # the name exists, and the arguments do not fit
_ELSEWHERE = ("Inside a module's forward", "Checked by the function itself")
_LITERALS = (bool, int, float, str, tuple)


class PortingHint(NamedTuple):
    section: str
    typed: str
    line: str
    note: str
    path: str  # the name that it starts with, in our words: `mg.nn.utils.clip_grad_norm_`, `tensor.clone`

    def __str__(self) -> str:
        return f"For `{self.typed}`, write `{self.line}`. {self.note}".strip()


def rows() -> Iterator[tuple[str, list[str], str, str, str]]:
    """Each row's section, the names in its braces, and its habit, line and note, with `{}` for such a name."""
    for block in TABLE.split("\n## ")[1:]:
        section, *lines = block.replace("\n  # ", "  # ").strip().splitlines()
        for row in lines:
            code, _, note = row.partition("  # ")
            typed, line = code.split(" -> ")
            names = re.search(r"\{([\w ]+)\}", typed)
            yield (
                section,
                names[1].split() if names else [""],
                typed.replace(names[0], "{}") if names else typed,
                line,
                note,
            )


def _habits() -> Iterator[PortingHint]:
    for section, names, pattern, line, note in rows():
        for name in names:
            typed = pattern.replace("{}", name)
            first, _, rest = re.split(r"[(\[ ]", typed)[0].partition(".")
            owner = _NAMESPACES.get(first) or (first if first in _OBJECTS else "tensor")
            yield PortingHint(section, typed, line.replace("{}", name), note, f"{owner}.{rest}")


HINTS = list(_habits())
CALLS = [habit for habit in HINTS if habit.section in _CALLS]
_NAMES = [habit for habit in HINTS if habit.section not in _CALLS + _ELSEWHERE]


def _in_words(habits: Iterable[PortingHint]) -> str:
    sentences = list(map(str, habits))
    return "".join(f"\n  {sentence}" for sentence in sentences) if len(sentences) > 1 else "".join(sentences)


@functools.cache
def attributes_of(kind: str) -> dict[str, str]:
    """The attributes that habits look for on this kind of object, each with its advice."""
    found: dict[str, list[PortingHint]] = {}
    for habit in _NAMES:
        is_of_at = habit.path == "tensor.at"
        if kind == ("at" if is_of_at else habit.path.partition(".")[0]):
            for name in re.findall(r"(?:^\w+|[)\]])\.(\w+)", habit.typed)[is_of_at:]:  # `x.max(1).values` has two
                found.setdefault(name, []).append(habit)
    return {name: _in_words(habits) for name, habits in found.items()}


def _under(path: str) -> list[PortingHint]:
    return [habit for habit in _NAMES if f"{habit.path}.".startswith(f"{path}.")]


def for_attribute(kind: str, name: str) -> str:
    return attributes_of(kind).get(name, "")


def for_name(namespace: str, name: str) -> str:
    """The advice, if any. PyTorch has most methods as functions too, and one row serves both."""
    found = _under(f"{namespace}.{name}")
    return _in_words(found or (_under(f"tensor.{name}") if namespace == "mg" else []))


def for_foreign_function(name: str) -> str:
    """The advice for a function of NumPy's or SciPy's that cannot take our tensors."""
    return _in_words(habit for habit in _NAMES if habit.typed.startswith(f"{name}("))


def for_called_size() -> str:
    return _in_words(habit for habit in HINTS if habit.path == "tensor.size")


def for_call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The advice for a call that raised. `args` has a method's tensor, but not a constructor's `self`."""
    known = inspect.signature(function).parameters
    own = [(habit, *_arguments(habit)) for habit in CALLS if habit.path.rpartition(".")[2] == name]
    if strange := kwargs.keys() - known.keys():
        advice = [
            f"Write {ours}= instead of {theirs}=."
            for theirs, ours in _renamed_keywords()
            if theirs in strange and ours in known
        ]
        fitting = [habit for habit, _, keywords in own if habit.section != "Keywords" and strange & keywords]
        return " ".join([*dict.fromkeys(advice), _in_words(fitting)]).strip()
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return _in_words(
            habit for habit, _, keywords in own if habit.section != "Keywords" and keywords <= known.keys()
        )
    # The function itself refused. That is this habit only if the arguments are of the same kinds.
    kinds = [type(value) if type(value) in _LITERALS else None for value in args]
    return _in_words(habit for habit, its_kinds, keywords in own if its_kinds == kinds and keywords == kwargs.keys())


def _call_in(code: str) -> ast.Call:
    """The call that runs first, as `vmap(f)` in `vmap(f)(x)`."""
    call: Any = ast.parse(code, mode="eval").body
    return call.func if isinstance(call.func, ast.Call) else call


def _keywords(code: str) -> set[str]:
    return {str(keyword.arg) for keyword in _call_in(code).keywords}


def _arguments(habit: PortingHint) -> tuple[list[type | None], set[str]]:
    """The type of each argument that is a constant, and the keywords."""
    kinds: list[type | None] = [None] * habit.path.startswith("tensor.")
    for node in _call_in(habit.typed).args:
        kinds.append(
            tuple if isinstance(node, ast.Tuple) else type(node.value) if isinstance(node, ast.Constant) else None
        )
    return kinds, _keywords(habit.typed)


def _renamed_keywords() -> Iterator[tuple[str, str]]:
    """A row under Keywords has one keyword on each side. It holds for every function that has ours."""
    for habit in CALLS:
        if habit.section == "Keywords":
            yield from zip(_keywords(habit.typed), _keywords(habit.line))

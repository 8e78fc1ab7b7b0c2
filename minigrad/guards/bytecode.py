"""What each line of a function reads, by its bytecode."""

from __future__ import annotations

import dis
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from minigrad.guards import opcodes

# What is taken from a value next: ("attribute", name), ("item", a constant key) or ("length", None).
Path: TypeAlias = tuple[tuple[str, Any], ...]

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_CALLS = {"PRECALL", "CALL"}
_ROOTS = {
    **dict.fromkeys(opcodes.GLOBALS, "global"),
    **dict.fromkeys(opcodes.ATTRIBUTES, "attribute"),
    **dict.fromkeys(opcodes.MODULES, "module"),
}
_LOADS_ONE_VALUE = opcodes.LOADS_A_VARIABLE | opcodes.LOADS_A_CONSTANT | {"LOAD_GLOBAL"}
_COMMON_CONSTANTS = {repr(value): value for value in (True, False, -1, "")}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTION = {"vars", "dir", "__dict__", "__getattribute__", "__reduce_ex__", "__getstate__", "__reduce__"}
_REFLECTION |= {"attrgetter", "methodcaller"}


class Read(NamedTuple):
    root: str  # "global", "cell", "module", or the "attribute" of any object
    name: str
    path: Path = ()


@dataclass
class Line:
    reads: list[Read] = field(default_factory=list)
    reads_any_attribute: bool = False
    makes_text: bool = False  # C code then reads the attributes of a namespace
    compares_identity: bool = False  # with anything but a constant
    compares_with_bool: bool = False
    unknown: str = ""  # an instruction that could read anything, for all that is known of it
    typed: list[str | None] = field(default_factory=list)  # the locals that go to `type`; None for an expression


@functools.lru_cache(4096)
def attributes_in(code: CodeType) -> frozenset[str]:
    """Every name that the code may use as an attribute, and some more. This is quicker than `lines_of`."""
    return frozenset([*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))])


@functools.lru_cache(4096)
def computes_names(code: CodeType) -> bool:
    """Whether it has a `getattr` with a name that is not written out."""
    return "getattr" in code.co_names and any(line.reads_any_attribute for line in lines_of(code).values())


def attributes_in_format(text: str) -> list[str]:
    """Those that `text.format` would read."""
    return [name for field in re.findall(r"{([^{}]*)}", text) for name in re.findall(r"\.(\w+)", field)]


def has_open_field(text: str) -> bool:
    """Whether `text` may be part of a format string that gets the name of an attribute from elsewhere, as "{0." may."""
    return re.search(r"{[\w.]*\.(?![\w.])", text) is not None


def _texts_in(constant: Any) -> list[str]:
    if isinstance(constant, (tuple, frozenset)):
        return [text for item in constant for text in _texts_in(item)]
    return [constant] if isinstance(constant, str) else []


def lines_of(code: CodeType) -> dict[int, Line]:
    return _lines_of(code, code.co_firstlineno, tuple(code.co_lines()))


@functools.lru_cache(4096)
def _lines_of(code: CodeType, *position: object) -> dict[int, Line]:
    found: dict[int, Line] = defaultdict(Line)
    stored: dict[int, set[Any]] = defaultdict(set)  # the variables that each line assigns to
    steps, number, taken = _instructions(code), code.co_firstlineno, -1
    for i, step in enumerate(steps):
        number = (step.positions and step.positions.lineno) or number
        line, kind, name = found[number], step.opname, step.argval
        line.compares_identity |= kind == "IS_OP" and steps[i - 1].opname not in opcodes.LOADS_A_CONSTANT
        line.compares_with_bool |= kind == "IS_OP" and type(steps[i - 1].argval) is bool
        line.reads_any_attribute |= kind == "MATCH_CLASS"
        line.makes_text |= kind.startswith("FORMAT_") or (kind in _ROOTS and name in ("repr", "str", "format"))
        if kind not in opcodes.KNOWN:
            line.unknown = kind
        for text in _texts_in(name) if step.opcode in dis.hasconst else ():
            line.reads += [Read("attribute", each) for each in attributes_in_format(text)]
            line.reads_any_attribute |= has_open_field(text)
        if kind.startswith("STORE_"):
            stored[number].update(name if isinstance(name, tuple) else [name])
        if kind not in _ROOTS:
            if step.opcode in (*dis.hasfree, *dis.haslocal):
                names = name if isinstance(name, tuple) else (name,)
                path = _path(steps, i) if kind == "LOAD_DEREF" else ()
                line.reads += [Read("cell", each, path) for each in names if each in code.co_freevars]
            continue
        path = _path(steps, i) if kind in ("LOAD_GLOBAL", *_ATTRIBUTES) else ()
        if i > taken:
            line.reads.append(Read(_ROOTS[kind], name, path))
        if kind == "LOAD_GLOBAL":  # its attributes may be a module's, so they count only as a part of its path
            taken = i + sum(2 if what == "item" else what == "attribute" for what, _ in path)
            if name == "type":
                line.typed += _typed(steps[i + 1 : i + 5])
        if name in _BY_NAME and kind == "LOAD_GLOBAL" and (constant := _named_attribute(steps, i)):
            line.reads.append(Read("attribute", constant))
        else:
            line.reads_any_attribute |= name in _REFLECTION or name in _BY_NAME
    for number, line in found.items():  # a line is looked at before it runs, so it is too early to see those
        line.typed = [None if name in stored[number] else name for name in line.typed]
    return dict(found)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    steps, is_target = [], False
    for step in dis.get_instructions(code):
        if is_target := is_target or step.is_jump_target:
            steps.append(step._replace(opname="NOP", opcode=dis.opmap["NOP"], argval=None))  # no path crosses it
        if step.opname == "LOAD_COMMON_CONSTANT":  # its `argval` may be only a place in Python's table
            step = step._replace(argval=_COMMON_CONSTANTS.get(step.argrepr))
        if step.opname != "EXTENDED_ARG":
            steps.append(step)
            is_target = False
    return steps + [steps[0]._replace(opname="NOP", opcode=dis.opmap["NOP"], argval=None)] * 4


def _is_constant(step: dis.Instruction) -> bool:
    return step.opname in opcodes.LOADS_A_CONSTANT and type(step.argval) in (int, str)


def _path(steps: list[dis.Instruction], start: int) -> Path:
    path: list[tuple[str, Any]] = []
    end = start + 1
    while True:
        if steps[end].opname in _ATTRIBUTES:
            path.append(("attribute", steps[end].argval))
            end += 1
        elif _is_constant(steps[end]) and (steps[end + 1].opname == "BINARY_SUBSCR" or steps[end + 1].argrepr == "[]"):
            path.append(("item", steps[end].argval))
            end += 2
        else:
            break
    while steps[start].opname in _ATTRIBUTES:
        start -= 1
    is_variable = steps[start].opname in _LOADS_ONE_VALUE
    is_argument = is_variable and steps[end].opname in _CALLS and steps[end].arg == 1
    is_measured = is_argument and (steps[start - 1].opname, steps[start - 1].argval) == ("LOAD_GLOBAL", "len")
    return (*path, ("length", None)) if is_measured else tuple(path)


def _named_attribute(steps: list[dis.Instruction], start: int) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`."""
    at = start + 2
    while steps[at].opname in _ATTRIBUTES:
        at += 1
    has_default = steps[at + 1].opname in _LOADS_ONE_VALUE
    call = steps[at + 1 + has_default]
    is_plain = steps[start + 1].opname in _LOADS_ONE_VALUE and call.opname in _CALLS and call.arg == 2 + has_default
    return steps[at].argval if is_plain and _is_constant(steps[at]) and isinstance(steps[at].argval, str) else None


def _typed(after: list[dis.Instruction]) -> list[str | None]:
    is_variable = after[0].opname in opcodes.LOADS_A_VARIABLE
    return [after[0].argval if is_variable and after[1].opname in _CALLS else None]

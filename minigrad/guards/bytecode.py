"""Finds out what each line of a function reads, by looking at its bytecode. `read_set.py` turns the answer into guards.

A *guard* checks that a value that a jitted function read while it was traced is still the same. `mg.jit` reuses a trace
only while all its guards hold, and otherwise runs the function's Python again.

A line's reads are listed by name, together with the *path* of attributes and constant keys that the line takes from
each name. The path lets a guard cover only the part that is used. For example, the line

    return x * config["loss"].weight + len(vocabulary)

has three reads:

    Read("global", "config", path=(("item", "loss"), ("attribute", "weight")))
    Read("global", "len", path=())
    Read("global", "vocabulary", path=(("length", None),))

So a change to another key of `config`, or to a word in `vocabulary`, does not make the Python run again. The local
`x` is not listed, since a local's value comes from an argument or from some other read.
"""

from __future__ import annotations

import dis
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from minigrad.guards import opcodes

# The accesses that a line makes on a value, in order. Each is ("attribute", name), ("item", a constant key) or
# ("length", None).
Path: TypeAlias = tuple[tuple[str, Any], ...]

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_CALLS = {"PRECALL", "CALL"}
# For each instruction that names a *place* (a global, an attribute or a module), the `Read.root` of that place.
_ROOTS = {
    **dict.fromkeys(opcodes.GLOBALS, "global"),
    **dict.fromkeys(opcodes.ATTRIBUTES, "attribute"),
    **dict.fromkeys(opcodes.MODULES, "module"),
}
_LOADS_ONE_VALUE = opcodes.LOADS_A_VARIABLE | opcodes.LOADS_A_CONSTANT | {"LOAD_GLOBAL"}
# The values of LOAD_COMMON_CONSTANT that matter here, by the text that `dis` shows for them.
_COMMON_CONSTANTS = {repr(value): value for value in (True, False, -1, "")}
# These built-in functions take an attribute's name as a string, which may be computed at run time.
_TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr"}
# A line that uses any of these names can read every attribute of an object.
_REFLECTION = {"vars", "dir", "__dict__", "__getattribute__", "__reduce_ex__", "__getstate__", "__reduce__"}
_REFLECTION |= {"attrgetter", "methodcaller"}
# How many instructions the pattern matching below may look ahead.
_LOOKAHEAD = 4


class Read(NamedTuple):
    """One name that a line reads or assigns to, and the path that the line takes from its value."""

    # What the name is: a "global", a closure's "cell", an imported "module", or an "attribute" of an unknown object.
    root: str
    name: str
    path: Path = ()


@dataclass
class Line:
    """What the bytecode of one source line shows."""

    reads: list[Read] = field(default_factory=list)
    # Whether the line can read an attribute without naming it, as `vars(x)` and `getattr(x, name)` do.
    reads_any_attribute: bool = False
    # Whether the line formats a value as text. For a `SimpleNamespace`, C code then reads all its attributes.
    makes_text: bool = False
    # Whether the line has `a is b`, where `b` is not a constant.
    compares_identity: bool = False
    # Whether the line has `a is True` or `a is False`.
    compares_with_bool: bool = False
    # The name of an instruction that `opcodes.py` does not list, and that may therefore read anything.
    unknown_opcode: str = ""
    # For each `type(...)` in the line, the name of the variable that is passed, or None for any other expression.
    type_arguments: list[str | None] = field(default_factory=list)


@functools.lru_cache(4096)
def attributes_in(code: CodeType) -> frozenset[str]:
    """Return every name that the code may use as an attribute. This is quicker than `lines_of`, but lists too many."""
    return frozenset([*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))])


@functools.lru_cache(4096)
def computes_names(code: CodeType) -> bool:
    """Return whether the code calls `getattr` with a name that is only known at run time."""
    return "getattr" in code.co_names and any(line.reads_any_attribute for line in lines_of(code).values())


def attributes_in_format(text: str) -> list[str]:
    """Return the attributes that `text.format(...)` would read, such as "lr" for "{0.lr}"."""
    return [name for field in re.findall(r"{([^{}]*)}", text) for name in re.findall(r"\.(\w+)", field)]


def has_open_field(text: str) -> bool:
    """Return whether `text` may be a piece of a format string that an attribute's name is added to, as "{0." may."""
    return re.search(r"{[\w.]*\.(?![\w.])", text) is not None


def _strings_in(constant: object) -> list[str]:
    if isinstance(constant, (tuple, frozenset)):
        return [text for item in constant for text in _strings_in(item)]
    return [constant] if isinstance(constant, str) else []


def lines_of(code: CodeType) -> dict[int, Line]:
    """Return what each line of the code reads, by line number."""
    return _lines_of(code, code.co_firstlineno, tuple(code.co_lines()))


@functools.lru_cache(4096)
def _lines_of(code: CodeType, *line_numbers: object) -> dict[int, Line]:
    """Do the work of `lines_of`. `line_numbers` only keys the cache, since equal code may lie on different lines."""
    lines: dict[int, Line] = defaultdict(Line)
    assigned: dict[int, set[str]] = defaultdict(set)  # the variables that each line assigns to
    instructions = _instructions(code)
    number = code.co_firstlineno
    end_of_path = -1  # the index of the last instruction in the path of the latest global
    for i, instruction in enumerate(instructions):
        number = (instruction.positions and instruction.positions.lineno) or number
        line = lines[number]
        opname, name = instruction.opname, instruction.argval
        _note_special_cases(line, instruction, previous=instructions[i - 1])
        if opname.startswith("STORE_"):
            assigned[number].update(name if isinstance(name, tuple) else [name])

        if opname not in _ROOTS:
            if instruction.opcode in (*dis.hasfree, *dis.haslocal):
                names = name if isinstance(name, tuple) else (name,)  # some instructions handle two variables
                path = _path(instructions, i) if opname == "LOAD_DEREF" else ()
                line.reads += [Read("cell", each, path) for each in names if each in code.co_freevars]
            continue

        path = _path(instructions, i) if opname in ("LOAD_GLOBAL", *_ATTRIBUTE_LOADS) else ()
        if i > end_of_path:
            line.reads.append(Read(_ROOTS[opname], name, path))
        if opname == "LOAD_GLOBAL":
            # The global may be a module, as in `np.size`. Its attributes therefore count only as a part of its path,
            # and not as reads of their own, which would guard the `size` of every object.
            end_of_path = i + _instruction_count(path)
            if name == "type":
                line.type_arguments.append(_type_argument(instructions, i))

        literal_name = None
        if opname == "LOAD_GLOBAL" and name in _TAKE_A_NAME:
            literal_name = _literal_attribute_name(instructions, i)
        if literal_name:
            line.reads.append(Read("attribute", literal_name))
        elif name in _REFLECTION or name in _TAKE_A_NAME:
            line.reads_any_attribute = True

    # The read set inspects a line before the line runs, which is too early to see a variable that the line assigns.
    for number, line in lines.items():
        line.type_arguments = [None if name in assigned[number] else name for name in line.type_arguments]
    return dict(lines)


def _note_special_cases(line: Line, instruction: dis.Instruction, previous: dis.Instruction) -> None:
    """Note in `line` what an instruction does besides naming a place: `is`, `match`, formatting, or the unknown."""
    opname, argument = instruction.opname, instruction.argval
    if opname == "IS_OP":
        line.compares_identity |= previous.opname not in opcodes.LOADS_A_CONSTANT
        line.compares_with_bool |= type(previous.argval) is bool
    if opname == "MATCH_CLASS":
        line.reads_any_attribute = True
    if opname.startswith("FORMAT_") or (opname in _ROOTS and argument in ("repr", "str", "format")):
        line.makes_text = True
    if opname not in opcodes.KNOWN:
        line.unknown_opcode = opname
    if instruction.opcode in dis.hasconst:  # any string constant may be used as a format string
        for text in _strings_in(argument):
            line.reads += [Read("attribute", name) for name in attributes_in_format(text)]
            line.reads_any_attribute |= has_open_field(text)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions in a form that is easy to match patterns against.

    `EXTENDED_ARG` prefixes are dropped. A `NOP` goes before each target of a jump, so that no path continues across
    a point where two branches meet. More `NOP`s pad the end, so that looking ahead never runs off the list.
    """
    instructions = []
    is_jump_target = False
    for instruction in dis.get_instructions(code):
        is_jump_target = is_jump_target or instruction.is_jump_target
        if is_jump_target:
            instructions.append(_as_nop(instruction))
        if instruction.opname == "LOAD_COMMON_CONSTANT":  # its `argval` may be only an index into a table of Python's
            instruction = instruction._replace(argval=_COMMON_CONSTANTS.get(instruction.argrepr))
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
            is_jump_target = False
    return instructions + [_as_nop(instructions[0])] * _LOOKAHEAD


def _as_nop(instruction: dis.Instruction) -> dis.Instruction:
    return instruction._replace(opname="NOP", opcode=dis.opmap["NOP"], argval=None)


def _loads_int_or_str(instruction: dis.Instruction) -> bool:
    return instruction.opname in opcodes.LOADS_A_CONSTANT and type(instruction.argval) in (int, str)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"  # newer Pythons use BINARY_OP


def _path(instructions: list[dis.Instruction], start: int) -> Path:
    """Return the accesses that are made on the value that instruction number `start` loads."""
    path: list[tuple[str, Any]] = []
    end = start + 1
    while True:
        if instructions[end].opname in _ATTRIBUTE_LOADS:
            path.append(("attribute", instructions[end].argval))
            end += 1
        elif _loads_int_or_str(instructions[end]) and _is_subscript(instructions[end + 1]):
            path.append(("item", instructions[end].argval))
            end += 2
        else:
            break

    # Go back to the variable that the whole expression starts with, to see whether it is the argument of `len`.
    while instructions[start].opname in _ATTRIBUTE_LOADS:
        start -= 1
    starts_with_variable = instructions[start].opname in _LOADS_ONE_VALUE
    is_only_argument = starts_with_variable and instructions[end].opname in _CALLS and instructions[end].arg == 1
    function = instructions[start - 1]
    if is_only_argument and (function.opname, function.argval) == ("LOAD_GLOBAL", "len"):
        path.append(("length", None))
    return tuple(path)


def _instruction_count(path: Path) -> int:
    """Return how many instructions make the accesses in `path`. An item takes two: the key and the subscript."""
    return sum({"attribute": 1, "item": 2, "length": 0}[access] for access, _ in path)


def _literal_attribute_name(instructions: list[dis.Instruction], start: int) -> str | None:
    """Return the name in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`, or None for other forms of call.

    Instruction number `start` loads `getattr`, or another function that takes a name.
    """
    name_at = start + 2
    while instructions[name_at].opname in _ATTRIBUTE_LOADS:
        name_at += 1
    defaults = 1 if instructions[name_at + 1].opname in _LOADS_ONE_VALUE else 0
    holder, name, call = instructions[start + 1], instructions[name_at], instructions[name_at + 1 + defaults]
    is_simple_call = holder.opname in _LOADS_ONE_VALUE and call.opname in _CALLS and call.arg == 2 + defaults
    if is_simple_call and _loads_int_or_str(name) and isinstance(name.argval, str):
        return name.argval
    return None


def _type_argument(instructions: list[dis.Instruction], start: int) -> str | None:
    """Return the variable in `type(variable)`, or None for other arguments. Instruction `start` loads `type`."""
    argument, call = instructions[start + 1], instructions[start + 2]
    return argument.argval if argument.opname in opcodes.LOADS_A_VARIABLE and call.opname in _CALLS else None

"""What the rewriter knows of a value without running the program: its kind, and a few facts about it.

`x.std()` must gain `ddof=1` if `x` is a tensor, and must stay as it is if `x` is an array. So `inference.py` finds a
`Value` for every expression. Where two paths of the program give different values, `join` keeps what holds for both.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

from minigrad.porting.rewriter.syntax import Node


class Kind(enum.Enum):
    PENDING = enum.auto()  # No value has reached this place yet, as for the elements of an empty list.
    UNKNOWN = enum.auto()  # It may be a tensor, or anything else.
    OTHER = enum.auto()  # It is certainly nothing of PyTorch's.
    NONE = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()
    ARRAY = enum.auto()  # It is from NumPy or pandas.
    LIST = enum.auto()  # Any collection or iterator whose elements are all described by one part.
    TUPLE = enum.auto()  # It has a part for each element.
    DICT = enum.auto()  # Its one part describes the values.
    TENSOR = enum.auto()
    SHAPE = enum.auto()
    DTYPE = enum.auto()
    DEVICE = enum.auto()
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    PARAMETER_GROUP = enum.auto()
    SCHEDULER = enum.auto()
    DATASET = enum.auto()  # Its one part describes an item.
    LOADER = enum.auto()  # Its one part describes a batch.
    DISTRIBUTION = enum.auto()
    LOADED = enum.auto()  # It is what `torch.load` returned.
    IMPORTED = enum.auto()  # It is a name from a library, such as `torch.nn.Linear`.
    FUNCTION = enum.auto()  # This and the next two are defined in the program itself.
    CLASS = enum.auto()
    INSTANCE = enum.auto()


class Gradient(enum.IntEnum):
    """Whether a tensor needs a gradient. The result of an op has the largest answer of its inputs."""

    NO = 0
    MAYBE = 1
    YES = 2


class Mark(enum.Flag):
    """Facts that may hold for a value, and that change how some use of it is ported."""

    NONE = 0
    LEAF = enum.auto()  # It is a parameter, or another tensor that was told to need a gradient.
    BORROWED = enum.auto()  # Another variable may hold the same tensor, so a write must really be in place.
    SHARED = enum.auto()  # It shares memory with another value in PyTorch, but not in minigrad.
    BYTES = enum.auto()  # Its dtype is uint8. PyTorch reads such an index as a mask.
    EMPTY = enum.auto()  # It is `torch.tensor([])`, which PyTorch joins to a tensor of any shape.
    IN_PLACE = enum.auto()  # It is a layer with `inplace=True`.
    PAIR = enum.auto()  # It is the values and indices from a call such as `x.max(1)`.
    PACKED = enum.auto()  # It is a packed sequence.
    OR_NUMBER = enum.auto()  # It may still be the number that it started as, like a running total.
    BOUND = enum.auto()  # It is a method that has its `self` already.


class Value(NamedTuple):
    """A description of every value that an expression can have.

    Attributes:
        kind: What sort of thing it is.
        name: The full name of an imported thing, or the name of the PyTorch class that made this object.
        parts: What a container holds.
        definitions: The `def` or `class` statements that it may come from.
        origins: The places in the program that made it. They tell one model or optimizer from another.
        gradient: Whether it needs a gradient.
        marks: Further facts.
    """

    kind: Kind
    name: str = ""
    parts: tuple[Value, ...] = ()
    definitions: frozenset[Node] = frozenset()
    origins: frozenset[Node] = frozenset()
    gradient: Gradient = Gradient.NO
    marks: Mark = Mark.NONE

    @property
    def is_unknown(self) -> bool:
        return self.kind in (Kind.UNKNOWN, Kind.PENDING, Kind.NONE, Kind.LOADED)

    def marked(self, mark: Mark) -> Value:
        return self._replace(marks=self.marks | mark)


PENDING = Value(Kind.PENDING)
UNKNOWN = Value(Kind.UNKNOWN, gradient=Gradient.MAYBE)
OTHER, NONE, NUMBER, TEXT, ARRAY = map(Value, (Kind.OTHER, Kind.NONE, Kind.NUMBER, Kind.TEXT, Kind.ARRAY))
DATA = Value(Kind.TENSOR)
TENSOR = Value(Kind.TENSOR, gradient=Gradient.MAYBE)
RESULT = Value(Kind.TENSOR, gradient=Gradient.YES)
_PLAIN_KINDS = {Kind.OTHER, Kind.NUMBER, Kind.TEXT, Kind.ARRAY}
_DEEPEST = 4  # Containers are described to this depth, so that a loop such as `x = [x]` does not go on for ever.


def container(kind: Kind, *parts: Value) -> Value:
    return Value(kind, parts=tuple(_cut(part, _DEEPEST) for part in parts), gradient=gradient_of(parts))


def _cut(value: Value, depth: int) -> Value:
    if not value.parts:
        return value
    return value._replace(parts=tuple(_cut(part, depth - 1) for part in value.parts)) if depth else UNKNOWN


def list_of(element: Value) -> Value:
    return container(Kind.LIST, element)


def tuple_of(*parts: Value) -> Value:
    return container(Kind.TUPLE, *parts)


def gradient_of(values: Iterable[Value]) -> Gradient:
    return max((value.gradient for value in values), default=Gradient.NO)


def join(a: Value, b: Value) -> Value:
    """Return a description that fits both values."""
    if a == b or b.kind is Kind.PENDING:
        return a
    # No method is called on None. Nor is a tensor's method called on the 0 that a running total starts from.
    if a.kind in (Kind.PENDING, Kind.NONE):
        return b
    if b.kind is Kind.NONE:
        return a
    if {a.kind, b.kind} in ({Kind.NUMBER, Kind.TENSOR}, {Kind.NUMBER, Kind.ARRAY}):
        return (b if a.kind is Kind.NUMBER else a).marked(Mark.OR_NUMBER)
    if a.kind is not b.kind or len(a.parts) != len(b.parts):
        if {a.kind, b.kind} <= {Kind.LIST, Kind.TUPLE}:
            return list_of(join(element_of(a), element_of(b)))
        if {a.kind, b.kind} <= _PLAIN_KINDS:
            return OTHER
        # A call of such a value may still run one of the program's functions.
        functions = [value.definitions for value in (a, b) if value.kind in (Kind.FUNCTION, Kind.UNKNOWN)]
        return UNKNOWN._replace(definitions=frozenset().union(*functions))
    if a.kind is Kind.IMPORTED and a.name != b.name:
        return UNKNOWN
    return Value(
        a.kind,
        a.name if a.name == b.name else "",
        tuple(map(join, a.parts, b.parts)),
        a.definitions | b.definitions,
        # A dict's origins must account for all of its entries.
        frozenset() if a.kind is Kind.DICT and not (a.origins and b.origins) else a.origins | b.origins,
        max(a.gradient, b.gradient),
        a.marks | b.marks,
    )


def join_all(values: Iterable[Value]) -> Value:
    return functools.reduce(join, values, PENDING)


def element_of(value: Value) -> Value:
    """Return what a loop over this value gives."""
    if value.kind is Kind.TENSOR:
        return Value(Kind.TENSOR, gradient=value.gradient, marks=value.marks & (Mark.SHARED | Mark.BYTES))
    if value.kind in (Kind.LIST, Kind.TUPLE, Kind.DATASET, Kind.LOADER):
        return join_all(value.parts)
    if value.kind is Kind.SHAPE:
        return NUMBER
    if value.kind is Kind.MODULE:
        return value.parts[0] if value.parts else Value(Kind.MODULE, origins=value.origins)
    return value if value.kind in (Kind.PENDING, Kind.ARRAY, Kind.TEXT) else UNKNOWN


def origins_in(value: Value) -> frozenset[Node]:
    """Return the origins of a value and of everything that it holds."""
    own = frozenset() if value.is_unknown or value.kind is Kind.DICT else value.origins
    return own.union(*map(origins_in, value.parts))

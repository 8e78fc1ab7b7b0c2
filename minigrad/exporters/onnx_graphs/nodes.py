"""ONNX's graphs as plain data, and values whose operators add nodes, so that a rule reads as a formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core.dtypes import DType, bool_, int64


class Unsupported(Exception):
    """What cannot be written, and the cure. Whoever knows the user's line makes a refusal of it."""


@dataclass(eq=False, slots=True)
class Value:
    dtype: DType
    name: str = ""  # a wish: the file makes it unique
    data: np.ndarray | None = None  # a constant's
    shape: Sequence[int | str | None] = ()  # of a graph's inputs and outputs
    source: Node | None = None

    def __add__(self, other: Any) -> Value:
        return op("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return op("Sub", self, other)

    def __mul__(self, other: Any) -> Value:
        return op("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return op("Div", self, other)

    def __rsub__(self, other: Any) -> Value:
        return op("Sub", other, self)

    def __rtruediv__(self, other: Any) -> Value:
        return op("Div", other, self)

    def __neg__(self) -> Value:
        return op("Neg", self)

    def __abs__(self) -> Value:
        return op("Abs", self)

    def __lt__(self, other: Any) -> Value:
        return op("Less", self, other, dtype=bool_)

    def __le__(self, other: Any) -> Value:
        return op("LessOrEqual", self, other, dtype=bool_)

    def __gt__(self, other: Any) -> Value:
        return op("Greater", self, other, dtype=bool_)

    def __ge__(self, other: Any) -> Value:
        return op("GreaterOrEqual", self, other, dtype=bool_)

    def __and__(self, other: Value) -> Value:
        return op("And" if self.dtype == bool_ else "BitwiseAnd", self, other)

    def __or__(self, other: Value) -> Value:
        return op("Or" if self.dtype == bool_ else "BitwiseOr", self, other)

    def __xor__(self, other: Value) -> Value:
        return op("Xor" if self.dtype == bool_ else "BitwiseXor", self, other)

    def __invert__(self) -> Value:
        return op("Not", self)

    def equals(self, other: Any) -> Value:
        return op("Equal", self, other, dtype=bool_)

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else op("Cast", self, dtype=dtype, to=dtype)


@dataclass(eq=False, slots=True)
class Node:
    kind: str
    inputs: list[Value]
    attrs: dict[str, Any]
    outputs: list[Value]
    origin: Any  # of the call that it comes from
    terms: float = 0  # for a sum, how many
    label: str = ""  # what a runtime prints if it fails


@dataclass(eq=False)
class Block:
    """A graph, or the body of a loop or branch, which may read the values around it."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in bodies_of(node):
                yield from body.all_nodes()

    def prune(self) -> set[Value]:
        """Drop the nodes that no output needs. Returns the values that are read."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs, *(body.prune() for body in bodies_of(node)))
                kept.append(node)
        self.nodes = kept[::-1]
        return needed


def bodies_of(node: Node) -> list[Block]:
    return [value for value in node.attrs.values() if isinstance(value, Block)]


_place: ContextVar[tuple[Block, Any]] = ContextVar("place")


@contextmanager
def adding_to(block: Block | None, origin: Any = None) -> Iterator[Block]:
    """New nodes go to `block`, and come from `origin`. `None` leaves either as it is."""
    outer, earlier = _place.get((Block(), None))
    token = _place.set((block or outer, origin or earlier))
    try:
        yield block or outer
    finally:
        _place.reset(token)


def add_node(kind: str, inputs: Sequence[Value], dtypes: Sequence[DType], **attrs: Any) -> Node:
    block, origin = _place.get()
    block.nodes.append(node := Node(kind, list(inputs), attrs, [], origin))
    node.outputs = [Value(dtype, source=node) for dtype in dtypes]
    return node


def constant(data: Any, dtype: DType | None = None, name: str = "") -> Value:
    array = np.asarray(data, dtype)
    return Value(array.dtype, name, array)


def ints(values: Any) -> Value:
    return constant(values, int64)


# The integer types that ONNX, or its Runtime, has these ops for. The others go through int64.
_INTEGERS = dict.fromkeys(["CumSum", "ReduceSum", "ReduceProd", "MatMul", "Neg"], "i4 i8")
_INTEGERS |= dict.fromkeys(["ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK", "Where", "Pad"], "i4 i8 u1")
_INTEGERS |= dict.fromkeys(["Max", "Min"], "i4 i8 u1 u4 u8")
_NOT_FOR_BOOLS = {"Abs", "Add", "Mul", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ScatterElements", "Sign"}
_ORDERING = {"ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"}


def op(kind: str, *inputs: Any, dtype: DType | None = None, terms: int = 0, **attrs: Any) -> Value:
    """One node, and its last result. Python numbers take the type of the first value, as the result does by default."""
    own = next(x.dtype for x in inputs[kind == "Where" :] if isinstance(x, Value))
    values = [x if isinstance(x, Value) else constant(x, own) for x in inputs]
    is_missing = own.kind != "f" and own.str[1:] not in _INTEGERS.get(kind, own.str)
    if is_missing or (own == bool_ and kind in _NOT_FOR_BOOLS):
        if own == np.uint64 and kind in _ORDERING:
            raise Unsupported("an ordering of uint64, which ONNX Runtime lacks", "Use .astype('int64').")
        wide = [x.astype(int64) if x.dtype == own and (i or kind != "Where") else x for i, x in enumerate(values)]
        return op(kind, *wide, dtype=dtype, **attrs).astype(dtype or own)
    node = add_node(kind, values, [own] * (kind == "TopK") + [dtype or own], **attrs)
    node.terms = terms
    return node.outputs[-1]


def unary(kind: str) -> Callable[[Value], Value]:
    return lambda x: op(kind, x)


def where(condition: Value, a: Any, b: Any) -> Value:
    return op("Where", condition, a, b)


def isnan(x: Value) -> Value:
    return op("IsNaN", x, dtype=bool_)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if x.name and x.data is not None and x.data.size in x.data.shape:  # a bias is stored as it is used
        return Value(x.dtype, x.name, x.data.reshape(shape))
    return op("Reshape", x, ints(shape), allowzero=int(0 in shape))


def expand(x: Value, shape: Sequence[int]) -> Value:
    return op("Expand", x, ints(shape))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    return op("Unsqueeze", x, ints(axes)) if axes else x


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    return op("Squeeze", x, ints(axes)) if axes else x


def zeros(shape: Sequence[int], dtype: DType) -> Value:
    return expand(constant(0, dtype), shape)


def reduce(kind: str, x: Value, axis: Sequence[int], keepdims: bool, terms: int = 0) -> Value:
    return op(f"Reduce{kind}", x, ints(axis), keepdims=int(keepdims), terms=terms) if axis else x


def any_of(mask: Value, axis: Sequence[int], keepdims: bool) -> Value:
    return reduce("Max", mask.astype(np.dtype("int32")), axis, keepdims).astype(bool_)

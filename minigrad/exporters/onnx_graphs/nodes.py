"""ONNX graphs as plain Python data, and the functions with which the rest of this package builds them.

A `Block` is a list of `Node`s, and each node is one ONNX op that reads and produces `Value`s. Arithmetic on a `Value`
computes nothing. It adds a node to the current block, so that the translation of an op reads like its formula:

    with adding_to(Block()) as block:
        y = 1 / (op("Exp", -x) + 1)  # adds the nodes Neg, Exp, Add and Div to the block
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minigrad.capture.origins import Origin
from minigrad.core.dtypes import DType, bool_, int64

Operand: TypeAlias = "Value | ArrayLike"  # an input of a node; a number or an array becomes a constant


class Unsupported(Exception):
    """Raised for something that ONNX cannot express. Its arguments are a description and a remedy.

    A caller that has the trace turns it into a `JitError`, with the user's line. `batches.py` adds a third argument,
    the origin of the node that is at fault.
    """


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in an ONNX graph: an input, a constant or a node's result. Its operators add nodes."""

    dtype: DType
    name: str = ""  # the preferred name, which gets a suffix in the file if it is taken
    data: np.ndarray | None = None  # the array, if the value is a constant; a constant with a name is a weight
    # Only inputs and outputs of graphs have a shape. A size is a number, a name such as "batch", or None if unknown.
    shape: Sequence[int | str | None] = ()
    source: Node | None = None  # the node that computes the value

    def __add__(self, other: Operand) -> Value:
        return op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return op("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return op("Div", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return op("Sub", other, self)

    def __rtruediv__(self, other: Operand) -> Value:
        return op("Div", other, self)

    def __neg__(self) -> Value:
        return op("Neg", self)

    def __abs__(self) -> Value:
        return op("Abs", self)

    def __lt__(self, other: Operand) -> Value:
        return op("Less", self, other, dtype=bool_)

    def __le__(self, other: Operand) -> Value:
        return op("LessOrEqual", self, other, dtype=bool_)

    def __gt__(self, other: Operand) -> Value:
        return op("Greater", self, other, dtype=bool_)

    def __ge__(self, other: Operand) -> Value:
        return op("GreaterOrEqual", self, other, dtype=bool_)

    def __and__(self, other: Value) -> Value:
        return op("And" if self.dtype == bool_ else "BitwiseAnd", self, other)

    def __or__(self, other: Value) -> Value:
        return op("Or" if self.dtype == bool_ else "BitwiseOr", self, other)

    def __xor__(self, other: Value) -> Value:
        return op("Xor" if self.dtype == bool_ else "BitwiseXor", self, other)

    def __invert__(self) -> Value:
        return op("Not", self)

    def equals(self, other: Operand) -> Value:
        return op("Equal", self, other, dtype=bool_)

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else op("Cast", self, dtype=dtype, to=dtype)


@dataclass(eq=False, slots=True)
class Node:
    """One ONNX op in a graph."""

    kind: str  # ONNX's name for the op, such as "Add"
    inputs: list[Value]
    attrs: dict[str, Any]  # the op's settings, such as an axis or the body of a loop
    outputs: list[Value]
    origin: Origin | None  # the user's line and layer, from the traced call that this node translates
    # For a sum, the number of terms, which is infinite if it depends on the batch size. `onnx_files.py` makes a long
    # float32 sum add up in float64.
    terms: float = 0
    label: str = ""  # a name for the node, which a runtime prints if the node fails


@dataclass(eq=False)
class Block:
    """A whole graph, or the body of a loop or a branch. A body may also read the values of the blocks around it."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def all_nodes(self) -> Iterator[Node]:
        """Yield the nodes in order, each followed by the nodes of its bodies."""
        for node in self.nodes:
            yield node
            for body in bodies_of(node):
                yield from body.all_nodes()

    def prune(self) -> set[Value]:
        """Drop the nodes that no output depends on, and return the values that are still needed."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs, *(body.prune() for body in bodies_of(node)))
                kept.append(node)
        self.nodes = kept[::-1]
        return needed


def bodies_of(node: Node) -> list[Block]:
    """Return the blocks inside a node: the body of a Loop, or the two branches of an If."""
    return [value for value in node.attrs.values() if isinstance(value, Block)]


# The block that new nodes are added to, and the origin that they are given. `adding_to` sets both.
_destination: ContextVar[tuple[Block, Origin | None]] = ContextVar("place")


@contextmanager
def adding_to(block: Block | None, origin: Origin | None = None) -> Iterator[Block]:
    """Add new nodes to `block` inside the `with` statement, and give them `origin`.

    Passing None for either argument keeps the setting of the enclosing `adding_to`.
    """
    outer, earlier = _destination.get((Block(), None))
    token = _destination.set((block or outer, origin or earlier))
    try:
        yield block or outer
    finally:
        _destination.reset(token)


def add_node(kind: str, inputs: Sequence[Value], dtypes: Sequence[DType], **attrs: object) -> Node:
    """Add a node to the current block, with one output for each of `dtypes`, and return the node."""
    block, origin = _destination.get()
    node = Node(kind, list(inputs), attrs, [], origin)
    block.nodes.append(node)
    node.outputs = [Value(dtype, source=node) for dtype in dtypes]
    return node


def constant(data: ArrayLike, dtype: DType | None = None, name: str = "") -> Value:
    array = np.asarray(data, dtype)
    return Value(array.dtype, name, array)


def ints(values: ArrayLike) -> Value:
    """Return an int64 constant, which is how ONNX takes shapes, axes and indices."""
    return constant(values, int64)


# ONNX, or ONNX Runtime, supports these ops for only some integer types. The types are listed by their NumPy codes: "i4"
# is int32, and "u1" is uint8. Other integers, and bools, are cast to int64 and back.
_SUPPORTED_INTEGERS = dict.fromkeys(["CumSum", "ReduceSum", "ReduceProd", "MatMul", "Neg"], "i4 i8")
_SUPPORTED_INTEGERS |= dict.fromkeys(["ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK", "Where", "Pad"], "i4 i8 u1")
_SUPPORTED_INTEGERS |= dict.fromkeys(["Max", "Min"], "i4 i8 u1 u4 u8")
# These ops do not take bools, which are therefore cast to int64 and back.
_NOT_FOR_BOOLS = {"Abs", "Add", "Mul", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ScatterElements", "Sign"}
# These ops depend on the order of the values, which a cast from uint64 to int64 would change.
_ORDERING = {"ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"}


def _supports(kind: str, dtype: DType) -> bool:
    """Return whether the ONNX op `kind` takes operands of this dtype."""
    if dtype.kind != "f" and kind in _SUPPORTED_INTEGERS:
        code = dtype.str[1:]  # the first character is the byte order
        return code in _SUPPORTED_INTEGERS[kind].split()
    return dtype != bool_ or kind not in _NOT_FOR_BOOLS


def op(kind: str, *inputs: Operand, dtype: DType | None = None, terms: int = 0, **attrs: Any) -> Value:
    """Add a node of this kind, and return its last result. For TopK, that is the indices.

    Python numbers among the inputs take the dtype of the first `Value`, and so does the result unless `dtype` is given.
    If the op is not supported for that dtype, it is computed in int64. `terms` becomes `Node.terms`.
    """
    # The first input of Where is the condition, which stays a bool whatever the dtype of the other two.
    first_operand = 1 if kind == "Where" else 0
    operand_dtype = next(x.dtype for x in inputs[first_operand:] if isinstance(x, Value))
    values = [x if isinstance(x, Value) else constant(x, operand_dtype) for x in inputs]
    if not _supports(kind, operand_dtype):
        if operand_dtype == np.uint64 and kind in _ORDERING:
            raise Unsupported("an ordering of uint64, which ONNX Runtime lacks", "Use .astype('int64').")
        wide = [x.astype(int64) if x.dtype == operand_dtype and i >= first_operand else x for i, x in enumerate(values)]
        return op(kind, *wide, dtype=dtype, **attrs).astype(dtype or operand_dtype)
    result_dtype = dtype or operand_dtype
    node = add_node(kind, values, [operand_dtype, result_dtype] if kind == "TopK" else [result_dtype], **attrs)
    node.terms = terms
    return node.outputs[-1]


def unary(kind: str) -> Callable[[Value], Value]:
    """Return a function that applies the ONNX op `kind` to one value."""
    return lambda x: op(kind, x)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return op("Where", condition, a, b)


def isnan(x: Value) -> Value:
    return op("IsNaN", x, dtype=bool_)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    # A weight that is a vector, such as a bias, is stored in the shape in which it is used, and needs no node.
    # An array's size is among its axes' lengths when one axis holds all the elements.
    if x.name and x.data is not None and x.data.size in x.data.shape:
        return Value(x.dtype, x.name, x.data.reshape(shape))
    # Without `allowzero`, ONNX reads a size of 0 as "keep the size of this axis".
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
    """Reduce `x` over the axes by "Sum", "Prod", "Max" or "Min". With no axes, return `x` unchanged."""
    return op(f"Reduce{kind}", x, ints(axis), keepdims=int(keepdims), terms=terms) if axis else x


def any_of(mask: Value, axis: Sequence[int], keepdims: bool) -> Value:
    """Return whether any element of a boolean mask is true, along the axes."""
    return reduce("Max", mask.astype(np.dtype("int32")), axis, keepdims).astype(bool_)

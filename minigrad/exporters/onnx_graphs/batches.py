"""Merging the ONNX graphs for several batch sizes into one graph that accepts any size, for `dynamic_batch=True`.

While a function is traced, `len(x)` is an ordinary int, so the batch size ends up inside the graph's constants. To find
it there, `exporters/onnx_files.py` traces the function at several sizes and calls `merge`. The graphs must have the
same nodes, and may differ only in their constants. For `x.sum() * (1 / len(x))`, they are:

    2 rows:     Mul(ReduceSum(x), 0.5)
    3 rows:     Mul(ReduceSum(x), 0.333...)
    8 rows:     Mul(ReduceSum(x), 0.125)

For each constant that differs, a few simple formulas in the batch size `n` are tried, until one matches at every size.
Here that is `n ** -1`. The constant is replaced by nodes that compute the formula from the shape of the input. If no
formula matches, the export is refused.

A batch of one row is treated apart, since Python often takes another path for it. If the merged graph is wrong for one
row, the file holds both graphs and an If that chooses between them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.capture.origins import Origin
from minigrad.core import Array
from minigrad.core.dtypes import float64, int64
from minigrad.exporters.onnx_graphs.nodes import (
    Block,
    Node,
    Unsupported,
    Value,
    add_node,
    adding_to,
    bodies_of,
    constant,
    ints,
    op,
    reshape,
)

# The name of the batch axis in the shapes that the file declares.
BATCH = "batch"
# The values of one constant, keyed by batch size in increasing order.
Arrays = dict[int, np.ndarray]
_REMEDY = (
    "Treat the rows alike, with tensor ops, mg.scan or mg.vmap, and take len(x) only as a size or a factor. "
    "Or export without dynamic_batch."
)


class Formula(NamedTuple):
    """A constant as a function of the batch size, in two versions that compute the same thing."""

    at: Callable[[int], Array]  # computes the constant in NumPy, to test the formula
    emit: Callable[[Value], Value]  # adds the ONNX nodes that compute the constant from the batch size


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _holds(formula: Formula, n: int, expected: np.ndarray) -> bool:
    """Return whether the formula gives `expected` at batch size `n`. Floats may differ by a few rounding errors."""
    with np.errstate(all="ignore"):
        found = np.asarray(formula.at(n)).astype(expected.dtype)
        if expected.dtype.kind != "f" or found.shape != expected.shape:
            return _same(found, expected)
        return np.allclose(found, expected, 8 * np.finfo(expected.dtype).eps, 0, equal_nan=True)


def _fit(arrays: Arrays) -> Formula | None:
    """Return the first candidate formula that gives the constant at every batch size, or None if there is none."""
    first, *others = arrays.values()
    if all(_same(first, x) for x in others):
        return Formula(lambda n: first, lambda n: constant(first))
    if any(x.ndim != first.ndim for x in others):
        return None
    growing = [axis for axis in range(first.ndim) if any(x.shape[axis] != first.shape[axis] for x in others)]
    with np.errstate(all="ignore"):
        candidates = _growing_shape_formulas(arrays, growing[0]) if growing else _fixed_shape_formulas(arrays)
        for formula in candidates:
            if all(_holds(formula, n, x) for n, x in arrays.items()):
                return formula
    return None


def _fixed_shape_formulas(arrays: Arrays) -> Iterator[Formula]:
    """Yield candidate formulas for a constant whose values depend on the batch size, but whose shape does not.

    Sizes and counts are polynomials in `n`, and factors such as `1 / n` or `n ** -0.5` are powers of polynomials.
    """
    dtype = next(iter(arrays.values())).dtype
    if dtype.kind not in "iuf":
        return
    for degree in (1, 2):
        yield _polynomial(arrays, degree)
        if dtype.kind == "f":
            for power in (-1, 0.5, -0.5):
                bases = {n: x.astype(float64) ** (1 / power) for n, x in arrays.items()}
                yield _raised(_polynomial(bases, degree), power)


def _raised(base: Formula, power: float) -> Formula:
    return Formula(lambda n: base.at(n) ** power, lambda n: op("Pow", base.emit(n), power))


def _polynomial(arrays: Arrays, degree: int) -> Formula:
    """Return the polynomial that passes through the constant's values at the `degree` smallest sizes and the largest.

    The polynomial is in Newton's form, `c0 + (n - n0) * (c1 + (n - n1) * c2)`, where `n0` and `n1` are the first sizes
    and the coefficients are divided differences.
    """
    sizes = [*list(arrays)[:degree], max(arrays)]
    dtype = float64 if arrays[sizes[0]].dtype.kind == "f" else int64
    differences = [arrays[n].astype(dtype) for n in sizes]
    coefficients = []
    for order in range(1, degree + 2):
        coefficients.append(differences[0])
        gaps = zip(differences, differences[1:], sizes, sizes[order:])
        differences = [(b - a) / (q - p) if dtype is float64 else (b - a) // (q - p) for a, b, p, q in gaps]

    def evaluate(n: Any, lift: Callable[[Any], Any]) -> Any:
        """Evaluate the polynomial at `n`. `lift` turns a coefficient into a NumPy array or an ONNX constant."""
        total = lift(coefficients[-1])
        for coefficient, size in zip(coefficients[-2::-1], sizes[-2::-1]):
            total = total * (n - size) + lift(coefficient)
        return total

    return Formula(lambda n: evaluate(n, np.asarray), lambda n: evaluate(n.astype(dtype), constant))


def _growing_shape_formulas(arrays: Arrays, axis: int) -> Iterator[Formula]:
    """Yield candidate formulas for a constant whose length along `axis` depends on the batch size.

    The first candidate repeats one slice along the axis, as `zeros(n)` does. The second rises in equal steps, as
    `arange(n)` does. The length, the first slice and the step each get a formula of their own.
    """
    lengths = _fit({n: np.array(x.shape[axis]) for n, x in arrays.items()})
    if not lengths or any(x.shape[axis] < 2 for x in arrays.values()):
        return
    start = _fit({n: x.take([0], axis) for n, x in arrays.items()})
    if not start:
        return
    sample = next(iter(arrays.values()))
    mask = np.array([i == axis for i in range(sample.ndim)], int64)  # 1 at `axis`, and 0 elsewhere
    yield Formula(
        lambda n: np.repeat(start.at(n), max(0, lengths.at(n)), axis),
        lambda n: op("Expand", start.emit(n), lengths.emit(n) * ints(mask) + ints(1 - mask)),
    )
    wide_dtype = float64 if sample.dtype.kind == "f" else int64
    along_axis = [-1 if i == axis else 1 for i in range(sample.ndim)]  # the shape that lays a vector along `axis`
    step = _fit({n: np.diff(x.take([0, 1], axis).astype(wide_dtype), axis=axis) for n, x in arrays.items()})
    if step:

        def emit(n: Value) -> Value:
            numbers = reshape(op("Range", 0, lengths.emit(n), 1), along_axis)
            return numbers.astype(wide_dtype) * step.emit(n) + start.emit(n).astype(wide_dtype)

        yield Formula(lambda n: np.arange(lengths.at(n)).reshape(along_axis) * step.at(n) + start.at(n), emit)


@dataclass
class _VaryingConstant:
    """An input of a node that is a different constant at different batch sizes, and the formula that fits it."""

    node: Node
    position: int  # the index in `node.inputs`
    arrays: Arrays
    formula: Formula


def _node_keys(block: Block) -> Iterator[tuple[tuple[object, ...], Node | None]]:
    """Yield a key for each node, together with the node. Corresponding nodes of two graphs have equal keys.

    A key holds the op, its attributes and where its inputs come from, but of a constant input only the dtype.
    """
    numbers = {x: i for i, x in enumerate(block.inputs)}
    for node in block.all_nodes():
        for x in [*node.outputs, *(x for body in bodies_of(node) for x in body.inputs)]:
            numbers[x] = len(numbers)
        attrs = {name: len(x.nodes) if isinstance(x, Block) else x for name, x in node.attrs.items()}
        wiring = [numbers[x] if x.data is None else x.dtype.name for x in node.inputs]
        yield (node.kind, attrs, wiring, [len(x.shape) for x in node.outputs]), node


def paired(first: Block, other: Block) -> list[tuple[Node, Node]]:
    """Return the corresponding nodes of two graphs in pairs, or raise `Unsupported` if more than constants differ."""
    pairs = []
    for a, b in itertools.zip_longest(_node_keys(first), _node_keys(other), fillvalue=(None, None)):
        if a[0] != b[0]:
            raise Unsupported("a function whose ops change with the batch size", _REMEDY, _origin(b[1], a[1]))
        pairs.append((a[1], b[1]))
    return pairs  # type: ignore[return-value]


def _origin(*nodes: Node | None) -> Origin | None:
    """Return the first origin (the user's line and layer) that any of the nodes has."""
    return next((node.origin for node in nodes if node and node.origin), None)


def _varying_constants(blocks: dict[int, Block]) -> list[_VaryingConstant]:
    """Return the constants of the first graph that differ in the others, or raise `Unsupported` if no formula fits one.

    A sum whose number of terms depends on the batch size is also marked as having infinitely many. The exporter
    then treats it as a long sum, and adds it up in float64 for accuracy.
    """
    first = next(iter(blocks.values()))
    varying = []
    # Each column holds the same node at every batch size.
    for column in zip(*([b for _, b in paired(first, block)] for block in blocks.values())):
        node = column[0]
        if len({each.terms for each in column}) != 1:
            node.terms = math.inf
        for position, x in enumerate(node.inputs):
            arrays: Any = {n: each.inputs[position].data for n, each in zip(blocks, column)}
            if x.data is None or all(_same(x.data, data) for data in arrays.values()):
                continue
            formula = _fit(arrays)
            if not formula:
                few = list(arrays.items())[:2] + list(arrays.items())[-1:]
                seen = [f"{data.tolist() if data.size < 6 else f'of shape {data.shape}'} at {n}" for n, data in few]
                what = f"a constant that follows the batch size by no simple rule: it is {', '.join(seen)}"
                raise Unsupported(what, _REMEDY, node.origin)
            varying.append(_VaryingConstant(node, position, arrays, formula))
    return varying


def _is_right_for_one_row(block: Block, varying: list[_VaryingConstant], single: Block) -> bool:
    """Return whether `block`, with its formulas evaluated at one row, equals `single`, the graph traced at one row."""
    formulas = {(entry.node, entry.position): entry.formula for entry in varying}
    try:
        pairs = paired(block, single)
    except Unsupported:
        return False
    return all(
        _holds(formulas[a, i], 1, y.data) if (a, i) in formulas else _same(x.data, y.data)
        for a, b in pairs
        for i, (x, y) in enumerate(zip(a.inputs, b.inputs))
        if x.data is not None and y.data is not None
    )


def _declared_shape(values: dict[int, Value]) -> list[int | str | None]:
    """Return the shape to declare for an input or an output, given its value at each batch size.

    An axis is declared as a number if it never changes, as `BATCH` if it equals the batch size, and otherwise as None.
    """
    shape: list[int | str | None] = []
    for sizes in zip(*(x.shape for x in values.values())):
        if len(set(sizes)) == 1:
            shape.append(sizes[0])
        elif list(sizes) == list(values):
            shape.append(BATCH)
        else:
            shape.append(None)
    return shape


def merge(blocks: dict[int, Block], single: Block | None) -> Block:
    """Return one graph that accepts any batch size. The given graphs are changed in the process.

    `blocks` holds the graph at each of several batch sizes above 1, in increasing order. `single` is the graph for one
    row, or None if the function fails on one row.
    """
    block = next(iter(blocks.values()))
    all_blocks = blocks | ({1: single} if single else {})
    if len({tuple((len(x.shape), x.dtype) for x in each.outputs) for each in all_blocks.values()}) > 1:
        raise Unsupported(
            "results whose number, dtypes or axes change with the batch size",
            "A squeeze() with no axis also drops a batch of one: give it its axis. Or export without dynamic_batch.",
            None,
        )
    varying = _varying_constants(blocks)
    is_special = single is not None and not _is_right_for_one_row(block, varying, single)
    for side in ("inputs", "outputs"):
        for column in zip(*(getattr(each, side) for each in all_blocks.values())):
            column[0].shape = _declared_shape(dict(zip(all_blocks, column)))

    with adding_to(Block(block.inputs, [], block.outputs)) as merged:
        leading = next(x for x in block.inputs if BATCH in x.shape)
        size = op("Gather", op("Shape", leading, dtype=int64), ints(0))
        # Constants that are equal at every batch size share the nodes of one formula.
        emitted: dict[Hashable, Value] = {}
        for entry in varying:
            dtype = entry.node.inputs[entry.position].dtype
            key = dtype, *((x.shape, x.tobytes()) for x in entry.arrays.values())
            emitted[key] = emitted.get(key) or entry.formula.emit(size).astype(dtype)
            entry.node.inputs[entry.position] = _with_one_size_free(entry) or emitted[key]
        if single and is_special:
            _branch_on_one_row(size, merged, block, single)
        else:
            merged.nodes += block.nodes
    merged.prune()
    return merged


def _with_one_size_free(entry: _VaryingConstant) -> Value | None:
    """Return a constant shape with a -1 in it, if this is the shape of a Reshape and only one of its sizes varies.

    Reshape works out the -1 by itself, and tools that analyse ONNX files can follow that more easily than a formula.
    For any other constant, return None.
    """
    if (entry.node.kind, entry.position) != ("Reshape", 1):
        return None
    shapes = np.array(list(entry.arrays.values()))
    if shapes.min() < 1:
        return None
    varies = (shapes != shapes[0]).any(0)
    if varies.sum() > 1:
        return None
    return ints(np.where(varies, -1, shapes[0]))


def _branch_on_one_row(size: Value, merged: Block, general: Block, single: Block) -> None:
    """End `merged` with an If that runs `single` when `size` is 1, and otherwise `general`. They share the weights."""
    merged_inputs = dict(zip(single.inputs, merged.inputs))
    for node in single.all_nodes():
        node.inputs = [merged_inputs.get(x, x) for x in node.inputs]
    branches = {"then_branch": Block([], single.nodes, single.outputs)}
    branches["else_branch"] = Block([], general.nodes, general.outputs)
    merged.outputs = add_node("If", [size.equals(1)], [x.dtype for x in general.outputs], **branches).outputs
    for out, a, b in zip(merged.outputs, single.outputs, general.outputs):
        out.name, out.shape = b.name, b.shape
        for branch_output in (a, b):
            branch_output.name = ""
            branch_output.shape = [None] * len(branch_output.shape)

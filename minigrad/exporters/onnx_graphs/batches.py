"""Freeing the batch size. Python sees only plain sizes, so the function is traced at several.

The graphs must be the same but for their constants, and each that differs must follow a formula in the batch size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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

BATCH = "batch"
Arrays = dict[int, np.ndarray]  # a constant, at each batch size
_CURE = (
    "Treat the rows alike, with tensor ops, mg.scan or mg.vmap, and take len(x) only as a size or a factor. "
    "Or export without dynamic_batch."
)


class Formula(NamedTuple):
    """A constant as a function of the batch size: on arrays, and as nodes."""

    at: Callable[[int], Any]
    emit: Callable[[Value], Value]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _holds(formula: Formula, n: int, expected: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        found = np.asarray(formula.at(n)).astype(expected.dtype)
        if expected.dtype.kind != "f" or found.shape != expected.shape:
            return _same(found, expected)
        return np.allclose(found, expected, 8 * np.finfo(expected.dtype).eps, 0, equal_nan=True)


def _fit(arrays: Arrays) -> Formula | None:
    first, *others = arrays.values()
    if all(_same(first, x) for x in others):
        return Formula(lambda n: first, lambda n: constant(first))
    if any(x.ndim != first.ndim for x in others):
        return None
    growing = [axis for axis in range(first.ndim) if any(x.shape[axis] != first.shape[axis] for x in others)]
    with np.errstate(all="ignore"):
        for formula in _along(arrays, growing[0]) if growing else _in_place(arrays):
            if all(_holds(formula, n, x) for n, x in arrays.items()):
                return formula
    return None


def _in_place(arrays: Arrays) -> Iterator[Formula]:
    """Sizes and counts are polynomials, and factors such as 1 / n or n ** -0.5 are their powers."""
    dtype = next(iter(arrays.values())).dtype
    for degree in (1, 2) if dtype.kind in "iuf" else ():
        yield _polynomial(arrays, degree)
        for power in (-1, 0.5, -0.5) if dtype.kind == "f" else ():
            yield _raised(_polynomial({n: x.astype(float64) ** (1 / power) for n, x in arrays.items()}, degree), power)


def _raised(base: Formula, power: float) -> Formula:
    return Formula(lambda n: base.at(n) ** power, lambda n: op("Pow", base.emit(n), power))


def _polynomial(arrays: Arrays, degree: int) -> Formula:
    """Newton's form, through the first sizes and the largest."""
    places = [*list(arrays)[:degree], max(arrays)]
    dtype = float64 if arrays[places[0]].dtype.kind == "f" else int64
    column, coefficients = [arrays[n].astype(dtype) for n in places], []
    for order in range(1, degree + 2):
        coefficients.append(column[0])
        gaps = zip(column, column[1:], places, places[order:])
        column = [(b - a) / (q - p) if dtype is float64 else (b - a) // (q - p) for a, b, p, q in gaps]

    def evaluate(n: Any, lift: Callable[[Any], Any]) -> Any:
        total = lift(coefficients[-1])
        for coefficient, place in zip(coefficients[-2::-1], places[-2::-1]):
            total = total * (n - place) + lift(coefficient)
        return total

    return Formula(lambda n: evaluate(n, np.asarray), lambda n: evaluate(n.astype(dtype), constant))


def _along(arrays: Arrays, axis: int) -> Iterator[Formula]:
    """It repeats along an axis that grows, as zeros do, or rises evenly, as arange does."""
    lengths = _fit({n: np.array(x.shape[axis]) for n, x in arrays.items()})
    if not lengths or any(x.shape[axis] < 2 for x in arrays.values()):
        return
    if not (start := _fit({n: x.take([0], axis) for n, x in arrays.items()})):
        return
    sample = next(iter(arrays.values()))
    mask = np.array([i == axis for i in range(sample.ndim)], int64)
    yield Formula(
        lambda n: np.repeat(start.at(n), max(0, lengths.at(n)), axis),
        lambda n: op("Expand", start.emit(n), lengths.emit(n) * ints(mask) + ints(1 - mask)),
    )
    wide, column = float64 if sample.dtype.kind == "f" else int64, 1 - 2 * mask
    if step := _fit({n: np.diff(x.take([0, 1], axis).astype(wide), axis=axis) for n, x in arrays.items()}):

        def emit(n: Value) -> Value:
            numbers = reshape(op("Range", 0, lengths.emit(n), 1), list(column))
            return numbers.astype(wide) * step.emit(n) + start.emit(n).astype(wide)

        yield Formula(lambda n: np.arange(lengths.at(n)).reshape(column) * step.at(n) + start.at(n), emit)


@dataclass
class _Use:
    node: Node
    position: int
    arrays: Arrays
    formula: Formula


def _walk(block: Block) -> Iterator[tuple[Any, Node | None]]:
    """Each node as a key that leaves out the values of its constants."""
    numbers = {x: i for i, x in enumerate(block.inputs)}
    for node in block.all_nodes():
        for x in [*node.outputs, *(x for body in bodies_of(node) for x in body.inputs)]:
            numbers[x] = len(numbers)
        attrs = {name: len(x.nodes) if isinstance(x, Block) else x for name, x in node.attrs.items()}
        wiring = [numbers[x] if x.data is None else x.dtype.name for x in node.inputs]
        yield (node.kind, attrs, wiring, [len(x.shape) for x in node.outputs]), node


def paired(first: Block, other: Block) -> list[tuple[Node, Node]]:
    """Their nodes side by side, if the graphs are alike."""
    pairs = []
    for a, b in itertools.zip_longest(_walk(first), _walk(other), fillvalue=(None, None)):
        if a[0] != b[0]:
            raise Unsupported("a function whose ops change with the batch size", _CURE, _origin(b[1], a[1]))
        pairs.append((a[1], b[1]))
    return pairs  # type: ignore[return-value]


def _origin(*nodes: Node | None) -> Any:
    return next((node.origin for node in nodes if node and node.origin), None)


def _changing_constants(blocks: dict[int, Block]) -> list[_Use]:
    first, uses = next(iter(blocks.values())), []
    for column in zip(*([b for _, b in paired(first, block)] for block in blocks.values())):
        node = column[0]
        node.terms = node.terms if len({each.terms for each in column}) == 1 else math.inf
        for position, x in enumerate(node.inputs):
            arrays: Any = {n: each.inputs[position].data for n, each in zip(blocks, column)}
            if x.data is None or all(_same(x.data, data) for data in arrays.values()):
                continue
            if not (formula := _fit(arrays)):
                few = list(arrays.items())[:2] + list(arrays.items())[-1:]
                seen = [f"{data.tolist() if data.size < 6 else f'of shape {data.shape}'} at {n}" for n, data in few]
                what = f"a constant that follows the batch size by no simple rule: it is {', '.join(seen)}"
                raise Unsupported(what, _CURE, node.origin)
            uses.append(_Use(node, position, arrays, formula))
    return uses


def _covers(block: Block, uses: list[_Use], single: Block) -> bool:
    """Whether the general graph is right for one row too, where Python often takes a way of its own."""
    formulas = {(use.node, use.position): use.formula for use in uses}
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


def _sizes(values: dict[int, Value]) -> list[int | str | None]:
    columns = [list(sizes) for sizes in zip(*(x.shape for x in values.values()))]
    return [sizes[0] if len(set(sizes)) == 1 else BATCH if sizes == list(values) else None for sizes in columns]


def merge(blocks: dict[int, Block], single: Block | None) -> Block:
    """One graph for any batch size, from those for several in rising order, and that for one row if it has one."""
    block, every = next(iter(blocks.values())), blocks | ({1: single} if single else {})
    if len({tuple((len(x.shape), x.dtype) for x in each.outputs) for each in every.values()}) > 1:
        raise Unsupported(
            "results whose number, dtypes or axes change with the batch size",
            "A squeeze() with no axis also drops a batch of one: give it its axis. Or export without dynamic_batch.",
            None,
        )
    uses = _changing_constants(blocks)
    is_special = single is not None and not _covers(block, uses, single)
    for side in ("inputs", "outputs"):
        for column in zip(*(getattr(each, side) for each in every.values())):
            column[0].shape = _sizes(dict(zip(every, column)))

    with adding_to(Block(block.inputs, [], block.outputs)) as whole:
        leading = next(x for x in block.inputs if BATCH in x.shape)
        size = op("Gather", op("Shape", leading, dtype=int64), ints(0))
        made: dict[Any, Value] = {}
        for use in uses:
            dtype = use.node.inputs[use.position].dtype
            key = dtype, *((x.shape, x.tobytes()) for x in use.arrays.values())
            made[key] = made.get(key) or use.formula.emit(size).astype(dtype)
            use.node.inputs[use.position] = _with_one_size_free(use) or made[key]
        if single and is_special:
            _choose(size, whole, block, single)
        else:
            whole.nodes += block.nodes
    whole.prune()
    return whole


def _with_one_size_free(use: _Use) -> Value | None:
    """A Reshape works one size out by itself, and tools can see through that."""
    shapes = np.array(list(use.arrays.values())) if (use.node.kind, use.position) == ("Reshape", 1) else None
    if shapes is None or shapes.min() < 1 or (varies := (shapes != shapes[0]).any(0)).sum() > 1:
        return None
    return ints(np.where(varies, -1, shapes[0]))


def _choose(size: Value, whole: Block, general: Block, single: Block) -> None:
    """Both graphs, and an If. They share the weights."""
    ours = dict(zip(single.inputs, whole.inputs))
    for node in single.all_nodes():
        node.inputs = [ours.get(x, x) for x in node.inputs]
    branches = {"then_branch": Block([], single.nodes, single.outputs)}
    branches["else_branch"] = Block([], general.nodes, general.outputs)
    whole.outputs = add_node("If", [size.equals(1)], [x.dtype for x in general.outputs], **branches).outputs
    for out, a, b in zip(whole.outputs, single.outputs, general.outputs):
        out.name, out.shape = b.name, b.shape
        a.name, b.name, a.shape, b.shape = "", "", [None] * len(a.shape), [None] * len(b.shape)

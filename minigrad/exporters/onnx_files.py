"""Writing a traced function as an ONNX file. `mg.export` calls `write` for a `.onnx` path.

ONNX is a standard file format for graphs of tensor ops, which programs such as ONNX Runtime can run. `onnx_graphs/`
translates the trace into a `Block`, a graph of ONNX ops held as plain Python data. This module adjusts the block, and
converts it to the classes of the `onnx` package.

With `dynamic_batch`, the file must accept any batch size, although a trace has fixed shapes. So the function is traced
at several sizes, and `onnx_graphs/batches.py` merges the graphs into one. A few sizes cannot reveal a branch such as
`if len(x) == 7`, so `size_uses.py` then looks for Python code that makes decisions from the size.
"""

from __future__ import annotations

import copy
import hashlib
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.core import Tensor, sums
from minigrad.core.dtypes import float32, float64
from minigrad.core.errors import JitError, ShapeError
from minigrad.exporters.onnx_graphs.batches import merge, paired
from minigrad.exporters.onnx_graphs.nodes import Block, Unsupported, Value, add_node, adding_to, bodies_of
from minigrad.exporters.onnx_graphs.translation import translate
from minigrad.exporters.size_uses import first_decision, observing_size_uses
from minigrad.exporters.traces import ExportTrace, FunctionToExport
from minigrad.files.atomic import replacing

try:
    import onnx
except ImportError:
    # `write` reports the missing package. Tools that import every module must be able to import this one without it.
    onnx = None

# An opset is a version of ONNX's set of ops. A file asks for `_OPSET`, unless it uses an op that came in a later one.
_OPSET = 18
_NEWER_OPS = {"Gelu": 20, "Attention": 23}
# The most bytes of weights: the 2 GiB limit of Protocol Buffers, which is ONNX's encoding, less room for the nodes.
_MOST_BYTES = 2**31 - 2**20
# With `dynamic_batch`, the function is traced at these small batch sizes and at one large size.
_SMALL_BATCHES = 2, 3, 8
_LARGE_BATCH = 5120
# The large size is reduced to keep the inputs within `_MOST_ELEMENTS` elements, but never below `_LEAST_LARGE_BATCH`.
_MOST_ELEMENTS = 1 << 24
_LEAST_LARGE_BATCH = 64


def write(target: FunctionToExport, path: Path, dynamic_batch: bool) -> None:
    """Trace `target`, and write it to `path` as an ONNX model."""
    if onnx is None:
        raise ImportError("Export to ONNX needs the onnx package. Run `pip install onnx`.")
    traced = target.trace()
    size = sum(data.nbytes for data in traced.state.values())
    if size > _MOST_BYTES:
        # A refusal's message starts with "mg.export cannot write".
        raise traced.refusal(
            f"{size / 2**30:.1f} GiB of weights to one ONNX file, which holds 2 GiB", "Export it in parts."
        )
    block = translate(traced)
    if dynamic_batch:
        block = _for_any_batch(target, traced, block)
    _widen_long_sums(block)
    model = _Writer().model(block, path.stem)
    onnx.checker.check_model(model)
    with replacing(path) as draft:
        Path(draft).write_bytes(model.SerializeToString())


def _for_any_batch(target: FunctionToExport, traced: ExportTrace, given: Block) -> Block:
    """Return a graph that accepts any batch size. `given` is the graph at the batch size of the examples.

    The batch is the first axis of the first input that has axes, and of every input whose first axis is as long.
    """
    rows = next((len(x) for x in target.examples if x.ndim), 0)
    if not rows:
        raise ShapeError("dynamic_batch needs an example input with at least one row.")
    batched = [x for x in target.examples if x.shape[:1] == (rows,)]
    rows_that_fit = _MOST_ELEMENTS * rows // max(1, sum(x.size for x in batched))
    large = max(_LEAST_LARGE_BATCH, min(_LARGE_BATCH, rows_that_fit))

    def translate_at(n: int) -> Block | None:
        """Return the graph for `n` rows, or None if `n` is 1 and the function fails on a single row."""
        if n == rows:
            return given
        try:
            other = _resized(target, rows, n).trace()
        except (ValueError, IndexError, ArithmeticError, AssertionError) as error:
            # Some functions need several rows, as batch statistics do. The file need not work where they fail.
            if n == 1:
                return None
            remedy = (
                f"It says: {error} Write -1 or len(x) for the batch size. Every input with {rows} rows counts as a "
                "batch: close over one that is not. Or export without dynamic_batch."
            )
            raise traced.refusal(f"a free batch size, since the function fails at {n} rows", remedy) from error
        return translate(other)

    try:
        blocks: dict[int, Any] = {}
        for n in sorted({*_SMALL_BATCHES, rows, large} - {1}):
            blocks[n] = translate_at(n)
            # This raises if the ops differ between sizes. Comparing at once catches a Python loop over the rows before
            # the large size, at which that loop would be slow to trace.
            paired(blocks[2], blocks[n])
        merged = merge(blocks, translate_at(1))
    except Unsupported as error:
        raise traced.refusal(*error.args) from None
    _refuse_decisions(target, rows, list(blocks))
    return merged


def _resized(target: FunctionToExport, rows: int, n: int) -> FunctionToExport:
    """Return a copy of `target` in which each example with `rows` rows has `n` rows instead."""
    resized = copy.copy(target)
    resized.examples = [
        Tensor(x.numpy()[np.arange(n) % rows], x.dtype, x.device, requires_grad=x.requires_grad)
        if x.shape[:1] == (rows,)
        else x
        for x in target.examples
    ]
    return resized


def _refuse_decisions(target: FunctionToExport, rows: int, sizes: list[int]) -> None:
    """Raise an error if the function's Python might take another path at a batch size that is not among `sizes`."""
    uses = {}
    for n in sizes:
        resized = _resized(target, rows, n)
        with observing_size_uses() as uses[n]:
            resized.run_python()
        # Usually the function never compares or rounds a size, and there is no need to run it again.
        if not uses[sizes[0]]:
            return
    if use := first_decision(uses):
        raise JitError(
            "mg.export cannot write a function whose Python compares, rounds or limits the batch size, "
            "since a file could not follow that at every size.",
            "Take len(x) only as a size or a factor, or compare it in tensor ops: mg.minimum(mg.tensor(len(x)), 8192). "
            "Or export without dynamic_batch.",
            f"{use.line}:",
        )


def _widen_long_sums(block: Block) -> None:
    """Make each long float32 sum add up in float64, as minigrad does, since a long total in float32 drifts."""
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for body in bodies_of(node):
            _widen_long_sums(body)
        if node.terms > sums.SHORT_SUM and node.outputs[0].dtype == float32:
            with adding_to(block):
                wide = add_node(node.kind, [node.inputs[0].astype(float64), *node.inputs[1:]], [float64], **node.attrs)
                # The cast back to float32 takes over the old node's outputs, so that later nodes need no change.
                cast_back = add_node("Cast", wide.outputs, [], to=float32)
                cast_back.outputs = node.outputs
        else:
            block.nodes.append(node)


class _Writer:
    """Converts a `Block` to an `onnx.ModelProto`, and gives each value and node the unique name that ONNX requires."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        # The last numeric suffix that each preferred name was given.
        self._counts: Counter[str] = Counter()
        # The constants as ONNX tensors, keyed by name and content, so that equal constants are stored once.
        self._constants: dict[Hashable, onnx.TensorProto] = {}

    def model(self, block: Block, name: str) -> onnx.ModelProto:
        # The inputs and outputs are named first, so that no inner value takes their preferred names.
        for x in [*block.inputs, *block.outputs]:
            self._name(x, "value")
        graph = self._graph(block, name or "model")
        graph.initializer.extend(self._constants.values())
        version = max(_NEWER_OPS.get(node.kind, _OPSET) for node in block.all_nodes())
        return onnx.helper.make_model_gen_version(
            graph, opset_imports=[onnx.helper.make_opsetid("", version)], producer_name="minigrad"
        )

    def _unique(self, preferred: str) -> str:
        """Reserve and return the preferred name, with a number added if it is already taken."""
        name = preferred
        while name in self._taken:
            self._counts[preferred] += 1
            name = f"{preferred}_{self._counts[preferred]}"
        self._taken.add(name)
        return name

    def _name(self, x: Value, default: str) -> str:
        """Return the value's name in the file, choosing it on first use. A constant's data is stored then too."""
        if x not in self._names and x.data is None:
            self._names[x] = self._unique(x.name or default)
        elif x not in self._names and x.data is not None:
            key = x.name, x.dtype, x.data.shape, hashlib.sha256(x.data.tobytes()).digest()
            if key not in self._constants:
                self._constants[key] = onnx.numpy_helper.from_array(x.data, self._unique(x.name or "constant"))
            self._names[x] = self._constants[key].name
        return self._names[x]

    def _graph(self, block: Block, name: str) -> onnx.GraphProto:
        """Return the block as an `onnx.GraphProto`."""

        def declared(x: Value) -> onnx.ValueInfoProto:
            return onnx.helper.make_tensor_value_info(self._name(x, "value"), self._attribute(x.dtype), x.shape)

        inputs = list(map(declared, block.inputs))
        nodes = []
        for node in block.nodes:
            # A node is named after its layer, as in "0/Gemm". It gets no prefix if it has no layer, or if its layer
            # is the whole model, whose path is "(model)".
            layer = getattr(node.origin, "path", "")
            prefix = f"{layer}/" if layer and not layer.startswith("(") else ""
            title = self._unique(node.label or prefix + node.kind)
            given = [self._name(x, "value") for x in node.inputs]
            attrs = {key: self._attribute(value) for key, value in node.attrs.items()}
            results = [self._name(x, f"{node.kind}.out") for x in node.outputs]
            nodes.append(onnx.helper.make_node(node.kind, given, results, title, **attrs))
        return onnx.helper.make_graph(nodes, name, inputs, list(map(declared, block.outputs)))

    def _attribute(self, value: object) -> object:
        """Return an attribute of a node in ONNX's form: a dtype as its code number, and a block as a graph."""
        if isinstance(value, np.dtype):
            return onnx.helper.np_dtype_to_tensor_dtype(value)
        return self._graph(value, self._unique("body")) if isinstance(value, Block) else value

"""Writing an ONNX file."""

from __future__ import annotations

import copy
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.core import Tensor, sums
from minigrad.core.dtypes import float32, float64
from minigrad.core.errors import JitError, ShapeError
from minigrad.exporters.onnx_graphs.batches import merge, paired
from minigrad.exporters.onnx_graphs.nodes import Block, Unsupported, Value, add_node, adding_to, bodies_of
from minigrad.exporters.onnx_graphs.translation import translate
from minigrad.exporters.size_uses import first_decision, noting_uses
from minigrad.exporters.traces import Subject, Traced
from minigrad.files.atomic import replacing

try:
    import onnx
except ImportError:  # `write` says so. Tools import every module, and must be able to.
    onnx = None

_OPSET, _NEWER_OPS = 18, {"Gelu": 20, "Attention": 23}  # a file asks for no more than it needs
_MOST_BYTES = 2**31 - 2**20  # Protocol Buffers' limit, less some room for the nodes
_SMALL_BATCHES = 2, 3, 8
_LARGE_BATCH, _LEAST_LARGE_BATCH, _MOST_ELEMENTS = 5120, 64, 1 << 24  # it is less where the inputs are large


def write(subject: Subject, path: Path, dynamic_batch: bool) -> None:
    if onnx is None:
        raise ImportError("Export to ONNX needs the onnx package. Run `pip install onnx`.")
    traced = subject.trace()
    if (size := sum(data.nbytes for data in traced.state.values())) > _MOST_BYTES:
        raise traced.refusal(
            f"{size / 2**30:.1f} GiB of weights to one ONNX file, which holds 2", "Export it in parts."
        )
    block = translate(traced)
    block = _for_any_batch(subject, traced, block) if dynamic_batch else block
    _widen_long_sums(block)
    model = _Writer().model(block, path.stem)
    onnx.checker.check_model(model)
    with replacing(path) as draft:
        Path(draft).write_bytes(model.SerializeToString())


def _for_any_batch(subject: Subject, traced: Traced, given: Block) -> Block:
    """The batch is the first axis of the first input that has one, and of all whose first axis is as long."""
    rows = next((len(x) for x in subject.examples if x.ndim), 0)
    if not rows:
        raise ShapeError("dynamic_batch needs an example input with at least one row.")
    batched = [x for x in subject.examples if x.shape[:1] == (rows,)]
    large = max(_LEAST_LARGE_BATCH, min(_LARGE_BATCH, _MOST_ELEMENTS * rows // max(1, sum(x.size for x in batched))))

    def at(n: int) -> Block | None:
        if n == rows:
            return given
        try:
            other = _resized(subject, rows, n).trace()
        except (ValueError, IndexError, ArithmeticError, AssertionError) as error:
            if n == 1:  # as with batch statistics. The file need not work where the function does not.
                return None
            cure = (
                f"It says: {error} Write -1 or len(x) for the batch size. Every input with {rows} rows counts as a "
                "batch: close over one that is not. Or export without dynamic_batch."
            )
            raise traced.refusal(f"a free batch size, since the function fails at {n} rows", cure) from error
        return translate(other)

    try:
        blocks: dict[int, Any] = {}
        for n in sorted({*_SMALL_BATCHES, rows, large} - {1}):
            blocks[n] = at(n)
            paired(blocks[2], blocks[n])  # at once, since a Python loop over many rows is slow to trace
        merged = merge(blocks, at(1))
    except Unsupported as error:
        raise traced.refusal(*error.args) from None
    _refuse_decisions(subject, rows, list(blocks))
    return merged


def _resized(subject: Subject, rows: int, n: int) -> Subject:
    """With `n` rows in each input that has so many `rows`."""
    resized = copy.copy(subject)
    resized.examples = [
        Tensor(x.numpy()[np.arange(n) % rows], x.dtype, x.device, requires_grad=x.requires_grad)
        if x.shape[:1] == (rows,)
        else x
        for x in subject.examples
    ]
    return resized


def _refuse_decisions(subject: Subject, rows: int, sizes: list[int]) -> None:
    uses = {}
    for n in sizes:
        resized = _resized(subject, rows, n)
        with noting_uses() as uses[n]:
            resized.run_python()
        if not uses[sizes[0]]:  # the usual case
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
    """As minigrad does: a long running total in float32 drifts."""
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for body in bodies_of(node):
            _widen_long_sums(body)
        if node.terms > sums.SHORT_SUM and node.outputs[0].dtype == float32:
            with adding_to(block):
                wide = add_node(node.kind, [node.inputs[0].astype(float64), *node.inputs[1:]], [float64], **node.attrs)
                add_node("Cast", wide.outputs, [], to=float32).outputs = node.outputs
        else:
            block.nodes.append(node)


class _Writer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken, self._counts = set[str](), Counter[str]()
        self._constants: dict[Any, Any] = {}  # equal ones are stored once

    def model(self, block: Block, name: str) -> Any:
        for x in [*block.inputs, *block.outputs]:  # these get their wishes first
            self._name(x, "value")
        graph = self._graph(block, name or "model")
        graph.initializer.extend(self._constants.values())
        version = max(_NEWER_OPS.get(node.kind, _OPSET) for node in block.all_nodes())
        return onnx.helper.make_model_gen_version(
            graph, opset_imports=[onnx.helper.make_opsetid("", version)], producer_name="minigrad"
        )

    def _unique(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name

    def _name(self, x: Value, default: str) -> str:
        if x not in self._names and x.data is None:
            self._names[x] = self._unique(x.name or default)
        elif x not in self._names and x.data is not None:
            key = x.name, x.dtype, x.data.shape, hashlib.sha256(x.data.tobytes()).digest()
            if key not in self._constants:
                self._constants[key] = onnx.numpy_helper.from_array(x.data, self._unique(x.name or "constant"))
            self._names[x] = self._constants[key].name
        return self._names[x]

    def _graph(self, block: Block, name: str) -> Any:
        def declared(x: Value) -> Any:
            return onnx.helper.make_tensor_value_info(self._name(x, "value"), self._attribute(x.dtype), x.shape)

        inputs, nodes = list(map(declared, block.inputs)), []
        for node in block.nodes:
            layer = getattr(node.origin, "path", "")
            title = self._unique(node.label or (f"{layer}/{node.kind}" if layer[:1] not in "(" else node.kind))
            given = [self._name(x, "value") for x in node.inputs]
            attrs = {key: self._attribute(value) for key, value in node.attrs.items()}
            results = [self._name(x, f"{node.kind}.out") for x in node.outputs]
            nodes.append(onnx.helper.make_node(node.kind, given, results, title, **attrs))
        return onnx.helper.make_graph(nodes, name, inputs, list(map(declared, block.outputs)))

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return onnx.helper.np_dtype_to_tensor_dtype(value)
        return self._graph(value, self._unique("body")) if isinstance(value, Block) else value

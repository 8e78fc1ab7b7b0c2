"""Writing a C file and its header."""

from __future__ import annotations

import contextlib
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minigrad.compiler.c_text import block, c_type, literal
from minigrad.compiler.ir import Boundary, Buffer, Kind, Op
from minigrad.compiler.lowered_loops import all_ops, move_to
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import PORTABLE_PASSES, plan_for_export, run_passes
from minigrad.compiler.portable.emit import FunctionBody, has_c, place_of, scratch_name
from minigrad.compiler.portable.names import distinct, function_name, in_comment
from minigrad.compiler.portable.preamble import preamble
from minigrad.core import CPU
from minigrad.core.errors import warn
from minigrad.exporters.traces import Subject, Traced
from minigrad.files.atomic import replacing
from minigrad.nn.module import Module
from minigrad.ops import families

_IN_A_LINE, _AT_A_TIME = 8, 1 << 16  # numbers
_SIGNATURE = "Exported by minigrad."  # at the top of a header


def write(subject: Subject, path: Path, dynamic_batch: bool) -> None:
    if dynamic_batch:
        raise ValueError(
            "A C file has fixed shapes, so dynamic_batch is only for .onnx. Export a batch of one, and loop in C."
        )
    traced = subject.trace()
    ops, boundary = _lowered(traced)
    ops = run_passes(PORTABLE_PASSES, ops)
    for op in all_ops(ops):
        if not has_c(op):
            raise traced.refusal(
                f"{op.primitive.name} as C, since it runs through NumPy",
                "Write it in tensor ops; or compute it outside the function, and pass the result in.",
                op.output.buffer.origin,
            )
    _refuse_to_replace(path.with_suffix(".h"))
    if traced.graph.updates and isinstance(subject.function, Module) and subject.function.training:
        warn("This module is in training mode, so each call of the C draws or changes state. To predict, .eval() it.")
    file = _File(function_name(path.stem), traced, ops, boundary)
    with replacing(path.with_suffix(".h")) as header, replacing(path) as source:
        Path(header).write_text(file.header(), encoding="ascii", newline="\n")
        with open(source, "w", encoding="ascii", newline="\n") as out:
            out.writelines(f"{part}\n" for part in file.source())


def _lowered(traced: Traced) -> tuple[list[Op], Boundary]:
    """The state has its first values as its arrays. What no call changes of it is constant."""
    ops, boundary = lower(traced.graph, traced.sources, is_portable=True)
    move_to(CPU, ops)  # a file knows no devices
    for buffer, (var, data) in zip(boundary.given, traced.state.items()):
        buffer.array = data.reshape(-1)
        buffer.kind = Kind.STATE if var in traced.graph.updates else Kind.CONSTANT
    return ops, boundary


def _refuse_to_replace(header: Path) -> None:
    """The user has named only the source file, and may have a header of that name for something else."""
    if not os.path.isfile(found := os.path.expanduser(header)):
        return
    with open(found, "rb") as file:
        start = file.read(200)
    if start and _SIGNATURE.encode() not in start:
        raise FileExistsError(
            f"mg.export would write the header '{header}', but there is a file of that name that it did not write. "
            "Export under another name, or move that file away."
        )


class _File:
    def __init__(self, name: str, traced: Traced, ops: list[Op], boundary: Boundary) -> None:
        taken = set[str]()
        names = [distinct("in", text, taken) for text in traced.inputs.values()]
        names += [distinct("out", text.removeprefix("output"), taken) for text in traced.outputs]
        parameters = dict(zip([*boundary.inputs, *(value.buffer for value in boundary.results)], names))
        declared = [
            f"{'const ' * (buffer.kind is Kind.ARGUMENT)}{'bool' if buffer.dtype.kind == 'b' else c_type(buffer.dtype)}"
            f" *{name}"
            for buffer, name in parameters.items()
        ]
        self._shapes = dict(zip(names, (var.shape for var in (*traced.inputs, *traced.graph.outputs))))
        self._name, self._head = name, f"int {name}({', '.join(declared) or 'void'})"
        self._preamble = preamble(ops)
        self._body = FunctionBody(plan_for_export(ops), parameters)

    def header(self) -> str:
        body, width = self._body, max(map(len, self._shapes), default=0)
        fixed, state = (
            sum(buffer.size * buffer.dtype.itemsize for buffer in body.arrays if buffer.kind is kind)
            for kind in (Kind.CONSTANT, Kind.STATE)
        )
        scratch = sum(size * dtype.itemsize for dtype, size in body.scratch.items())
        notes = [f"{_SIGNATURE} Each pointer is to a dense array in row-major order, and no output may overlap"]
        notes += ["another array.", ""]
        for name, shape in self._shapes.items():
            notes.append(f"  {name:{width}}  {''.join(f'[{size}]' for size in shape) or 'one number'}")
        notes += [
            "",
            f"Its memory is static: {fixed:,} bytes of constants, {scratch:,} of scratch, and {state:,} of state",
        ]
        notes += ["that lasts from call to call. So only one call may run at a time.", ""]
        if body.checks:
            notes += [
                "It returns 0, or the number of a failed check. Then the state is as it was, and the outputs mean"
            ]
            notes += ["nothing.", ""]
        for number, op in enumerate(body.checks, 1):
            notes += textwrap.wrap(_meaning(op), 110, initial_indent=f"{number:3}  ", subsequent_indent=" " * 5)
        notes += [] if body.checks else ["It returns 0, as it has nothing to check."]
        guard = f"MG_EXPORTED_{self._name}_H"
        lines = ["/*", *(f" * {note}".rstrip() for note in notes), " */", f"#ifndef {guard}", f"#define {guard}", ""]
        lines += ["#include <stdbool.h>", "#include <stdint.h>", "", *self._with_c_linkage(), f"{self._head};"]
        return "\n".join([*lines, "", "#endif", ""])

    def _with_c_linkage(self) -> list[str]:
        return ["#ifdef __cplusplus", 'extern "C"', "#endif"]

    def source(self) -> Iterator[str]:
        body, code = self._body, []
        for name, kernel in body.kernels.values():
            head = f"{kernel.declaration} {name}({kernel.parameters()})"
            code += [f"/* {kernel.comment} */", *block(head, kernel.body), ""]
        yield "/* Exported by minigrad. Its header says how to call it. Read it from the end: the function, its memory,"
        yield "   then its kernels. */"
        yield from (self._preamble, *code)
        for buffer, name in body.arrays.items():
            yield from _array(buffer, name)
        for dtype, size in body.scratch.items():
            yield f"static {c_type(dtype)} {scratch_name(dtype)}[{size}] MG_ALIGNED;"
        unused = [f"(void){name};" for name in body.unused.values()]
        yield from ("", *self._with_c_linkage(), f"{self._head};", "")
        yield from block(self._head, [*unused, *body.statements, "return 0;"])


def _meaning(check: Op) -> str:
    place = f"{place_of(check)}: ".removeprefix(": ")
    if check.family is families.MATRIX:
        also = ", or not positive definite" * (check.primitive.name == "cholesky")
        return f"{place}{check.primitive.name} got a matrix that is not finite, or singular or nearly so{also}."
    low, high, example = check.attrs["low"], check.attrs["high"], ""
    with contextlib.suppress(Exception):  # the message may need values
        error = check.attrs["error"](low - 1 if low >= 0 and high > 1e18 else high + 1)
        example = f' Python would say, for example: "{error}"'
    example = re.sub(rf"[^\s\"']*{re.escape(os.sep)}(?=[^\s{re.escape(os.sep)}]+:\d)", "", example)
    return place + in_comment(f"a value is not between {low:g} and {high:g}.{example}")


def _array(buffer: Buffer, name: str) -> Iterator[str]:
    data = np.asarray(buffer.array)
    head = f"static {'const ' * (buffer.kind is Kind.CONSTANT)}{c_type(buffer.dtype)} {name}[{max(1, data.size)}]"
    if not data.view(np.uint8).any():
        yield f"{head} MG_ALIGNED = {{0}};"
        return
    yield f"{head} MG_ALIGNED = {{"
    for start in range(0, data.size, _AT_A_TIME):
        numbers = _literals(data[start : start + _AT_A_TIME])
        for i in range(0, len(numbers), _IN_A_LINE):
            yield f"    {', '.join(numbers[i : i + _IN_A_LINE])},"
    yield "};"


def _literals(data: np.ndarray) -> list[str]:
    """Each reads back as the same bits."""
    if data.dtype.kind != "f":
        return [str(int(x)) if abs(x) < 2**31 else literal(x, data.dtype) for x in data.tolist()]
    with np.printoptions(legacy=False):
        texts = [text + "f" * (data.itemsize == 4) for text in data.astype(str).tolist()]
    for i in np.flatnonzero(~np.isfinite(data)):
        texts[i] = literal(data[i], data.dtype)
    return texts

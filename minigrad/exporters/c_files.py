"""Writing a traced function as a stand-alone C file and its header. `mg.export` calls `write` for a `.c` path.

The compiler does most of the work. It *lowers* the traced graph to simple ops on flat buffers, fuses those ops into
*kernels* (small C functions), and `compiler/portable/` writes the statements that call the kernels. This module puts
the parts together. The weights and all other memory become static arrays, so the C allocates nothing.

A *check* is an op that can fail at run time, such as a test that an index is in range. The C function returns the
number of the check that failed, or 0, and the header explains each number.
"""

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
from minigrad.compiler.portable.emit import FunctionBody, has_c, origin_comment, scratch_name
from minigrad.compiler.portable.names import distinct, function_name, in_comment
from minigrad.compiler.portable.preamble import preamble
from minigrad.core import CPU
from minigrad.core.errors import warn
from minigrad.exporters.traces import ExportTrace, FunctionToExport
from minigrad.files.atomic import replacing
from minigrad.nn.module import Module
from minigrad.ops import families

_NUMBERS_PER_LINE = 8
# An array is converted to text this many numbers at a time, so that the text of a large array is never all in memory.
_NUMBERS_PER_CHUNK = 1 << 16
# Every exported header starts with these words, by which a later export knows that it may overwrite the file.
_SIGNATURE = "Exported by minigrad."


def write(target: FunctionToExport, path: Path, dynamic_batch: bool) -> None:
    """Trace `target`, and write its C source to `path` and its header beside it."""
    if dynamic_batch:
        raise ValueError(
            "A C file has fixed shapes, so dynamic_batch is only for .onnx. Export a batch of one, and loop in C."
        )
    traced = target.trace()
    ops, boundary = _lowered(traced)
    ops = run_passes(PORTABLE_PASSES, ops)
    for op in all_ops(ops):
        if not has_c(op):
            raise traced.refusal(
                f"{op.primitive.name} as C, since it runs through NumPy",
                "Write it in tensor ops; or compute it outside the function, and pass the result in.",
                op.output.buffer.origin,
            )
    _refuse_to_replace_foreign_header(path.with_suffix(".h"))
    if traced.graph.updates and isinstance(target.function, Module) and target.function.training:
        warn("This module is in training mode, so each call of the C draws or changes state. To predict, .eval() it.")
    file = _CFile(function_name(path.stem), traced, ops, boundary)
    with replacing(path.with_suffix(".h")) as header, replacing(path) as source:
        Path(header).write_text(file.header(), encoding="ascii", newline="\n")
        with open(source, "w", encoding="ascii", newline="\n") as out:
            out.writelines(f"{part}\n" for part in file.source())


def _lowered(traced: ExportTrace) -> tuple[list[Op], Boundary]:
    """Lower the graph. Return its ops, and the buffers that hold its inputs and results.

    The buffers of the state (the weights and the like) get their current values, which the file will start from. A part
    of the state that the function never changes becomes a constant.
    """
    ops, boundary = lower(traced.graph, traced.sources, is_portable=True)
    # The model may be on a GPU, but the file always runs on a CPU.
    move_to(CPU, ops)
    # `boundary.given` starts with the buffers of the state, in the order of `traced.state`.
    for buffer, (var, data) in zip(boundary.given, traced.state.items()):
        buffer.array = data.reshape(-1)
        buffer.kind = Kind.STATE if var in traced.graph.updates else Kind.CONSTANT
    return ops, boundary


def _refuse_to_replace_foreign_header(header: Path) -> None:
    """Raise an error if the header's name is taken by a file that no export wrote.

    The user named only the `.c` file, and may have an unrelated header of the same name.
    """
    found = os.path.expanduser(header)
    if not os.path.isfile(found):
        return
    with open(found, "rb") as file:
        start = file.read(200)
    if start and _SIGNATURE.encode() not in start:
        raise FileExistsError(
            f"mg.export would write the header '{header}', but there is a file of that name that it did not write. "
            "Export under another name, or move that file away."
        )


class _CFile:
    """The text of one exported function, called `name`: its header and its source."""

    def __init__(self, name: str, traced: ExportTrace, ops: list[Op], boundary: Boundary) -> None:
        taken = set[str]()
        names = [distinct("in", text, taken) for text in traced.inputs.values()]
        names += [distinct("out", text.removeprefix("output"), taken) for text in traced.outputs]
        parameters = dict(zip([*boundary.inputs, *(value.buffer for value in boundary.results)], names))
        declared = [_parameter_declaration(buffer, parameter) for buffer, parameter in parameters.items()]
        self._shapes = dict(zip(names, (var.shape for var in (*traced.inputs, *traced.graph.outputs))))
        self._name = name
        self._prototype = f"int {name}({', '.join(declared) or 'void'})"
        self._preamble = preamble(ops)
        self._body = FunctionBody(plan_for_export(ops), parameters)

    def header(self) -> str:
        """Return the header: a comment on the shapes, the memory and the return values, and then the prototype."""
        body = self._body
        width = max(map(len, self._shapes), default=0)

        def bytes_of(kind: Kind) -> int:
            return sum(buffer.size * buffer.dtype.itemsize for buffer in body.arrays if buffer.kind is kind)

        constants, state = bytes_of(Kind.CONSTANT), bytes_of(Kind.STATE)
        scratch = sum(size * dtype.itemsize for dtype, size in body.scratch.items())
        notes = [f"{_SIGNATURE} Each pointer is to a dense array in row-major order, and no output may overlap"]
        notes += ["another array.", ""]
        for name, shape in self._shapes.items():
            notes.append(f"  {name:{width}}  {''.join(f'[{size}]' for size in shape) or 'one number'}")
        notes += [
            "",
            f"Its memory is static: {constants:,} bytes of constants, {scratch:,} of scratch, and {state:,} of state",
        ]
        notes += ["that lasts from call to call. So only one call may run at a time.", ""]
        if body.checks:
            notes += [
                "It returns 0, or the number of a failed check. Then the state is as it was, and the outputs mean"
            ]
            notes += ["nothing.", ""]
        for number, op in enumerate(body.checks, 1):
            notes += textwrap.wrap(_describe_check(op), 110, initial_indent=f"{number:3}  ", subsequent_indent=" " * 5)
        if not body.checks:
            notes.append("It returns 0, as it has nothing to check.")
        include_guard = f"MG_EXPORTED_{self._name}_H"
        lines = [
            "/*",
            *(f" * {note}".rstrip() for note in notes),
            " */",
            f"#ifndef {include_guard}",
            f"#define {include_guard}",
            "",
        ]
        lines += ["#include <stdbool.h>", "#include <stdint.h>", "", *self._with_c_linkage(), f"{self._prototype};"]
        return "\n".join([*lines, "", "#endif", ""])

    def _with_c_linkage(self) -> list[str]:
        """Return the lines that go before the prototype, so that C++ programs can call the function too."""
        return ["#ifdef __cplusplus", 'extern "C"', "#endif"]

    def source(self) -> Iterator[str]:
        """Yield the source in pieces: the preamble, the kernels, the static arrays, and last the exported function."""
        body = self._body
        code = []
        for name, kernel in body.kernels.values():
            head = f"{kernel.declaration} {name}({kernel.parameters()})"
            code += [f"/* {kernel.comment} */", *block(head, kernel.body), ""]
        yield "/* Exported by minigrad. Its header says how to call it. Read it from the end: the function, its memory,"
        yield "   then its kernels. */"
        yield from (self._preamble, *code)
        for buffer, name in body.arrays.items():
            yield from _array_definition(buffer, name)
        for dtype, size in body.scratch.items():
            yield f"static {c_type(dtype)} {scratch_name(dtype)}[{size}] MG_ALIGNED;"
        # A cast to void keeps the C compiler from warning about an unused parameter.
        unused = [f"(void){name};" for name in body.unused.values()]
        yield from ("", *self._with_c_linkage(), f"{self._prototype};", "")
        yield from block(self._prototype, [*unused, *body.statements, "return 0;"])


def _parameter_declaration(buffer: Buffer, name: str) -> str:
    """Return the declaration of an input or an output, such as `const float *in_x` or `float *out`."""
    qualifier = "const " if buffer.kind is Kind.ARGUMENT else ""
    element_type = "bool" if buffer.dtype.kind == "b" else c_type(buffer.dtype)
    return f"{qualifier}{element_type} *{name}"


def _describe_check(check: Op) -> str:
    """Return the header's explanation of what has gone wrong when this check fails."""
    origin = origin_comment(check)
    place = f"{origin}: " if origin else ""
    if check.family is families.MATRIX:
        also = ", or not positive definite" if check.primitive.name == "cholesky" else ""
        return f"{place}{check.primitive.name} got a matrix that is not finite, or singular or nearly so{also}."
    low, high = check.attrs["low"], check.attrs["high"]
    example = ""
    # Quote the error that Python would raise for a value just out of range: below the range if it has no real upper
    # end, and otherwise above. The quotation is left out if building the message needs the values of tensors.
    with contextlib.suppress(Exception):
        error = check.attrs["error"](low - 1 if low >= 0 and high > 1e18 else high + 1)
        example = f' Python would say, for example: "{error}"'
    # Strip the folders from any "folder/file.py:12", so that the header reveals no paths of this machine.
    example = re.sub(rf"[^\s\"']*{re.escape(os.sep)}(?=[^\s{re.escape(os.sep)}]+:\d)", "", example)
    return place + in_comment(f"a value is not between {low:g} and {high:g}.{example}")


def _array_definition(buffer: Buffer, name: str) -> Iterator[str]:
    """Yield the lines that define a static C array with the buffer's values."""
    data = np.asarray(buffer.array)
    qualifier = "const " if buffer.kind is Kind.CONSTANT else ""
    head = f"static {qualifier}{c_type(buffer.dtype)} {name}[{max(1, data.size)}]"
    # An array of zero bytes needs no list of values. Testing the bytes keeps -0.0 from passing for 0.
    if not data.view(np.uint8).any():
        yield f"{head} MG_ALIGNED = {{0}};"
        return
    yield f"{head} MG_ALIGNED = {{"
    for start in range(0, data.size, _NUMBERS_PER_CHUNK):
        numbers = _literals(data[start : start + _NUMBERS_PER_CHUNK])
        for i in range(0, len(numbers), _NUMBERS_PER_LINE):
            yield f"    {', '.join(numbers[i : i + _NUMBERS_PER_LINE])},"
    yield "};"


def _literals(data: np.ndarray) -> list[str]:
    """Return a C literal for each number, with enough digits that the C compiler reads back the same bits."""
    if data.dtype.kind != "f":
        return [str(int(x)) if abs(x) < 2**31 else literal(x, data.dtype) for x in data.tolist()]
    suffix = "f" if data.itemsize == 4 else ""
    with np.printoptions(legacy=False):
        texts = [text + suffix for text in data.astype(str).tolist()]
    for i in np.flatnonzero(~np.isfinite(data)):
        texts[i] = literal(data[i], data.dtype)
    return texts

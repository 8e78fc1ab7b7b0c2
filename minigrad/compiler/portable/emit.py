"""Writes the body of an exported C function: calls of the compiler's kernels, in order, on static arrays.

The input is a `Plan` (see `cpu/plans.py`): a list of fused kernels and of loops, each of which is a `PlannedLoop`.
`exporters/c_files.py` puts the body into a file, together with the kernels and the arrays that it turns out to use.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from minigrad.compiler.c_text import KernelSource, block
from minigrad.compiler.cpu import factorisations
from minigrad.compiler.cpu.kernels import sources_for
from minigrad.compiler.cpu.plans import Plan, PlannedLoop
from minigrad.compiler.data_movement import move
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body
from minigrad.compiler.memory import Use, plan_memory
from minigrad.compiler.portable.names import distinct, in_comment
from minigrad.compiler.portable.products import product_kernel
from minigrad.core import DType
from minigrad.ops import families


def has_c(op: Op) -> bool:
    """Return whether the op can be written in C. `mg.jit` runs the other ops through NumPy, which an export cannot."""
    if op.family is families.MATRIX:
        has_empty_matrices = 0 in op.inputs[-1].shape[-2:]
        return op.primitive.name in factorisations.PLAIN_OPS and not has_empty_matrices
    return op.family is families.LOOP or "c" in op.family.kernels


def _uses(plan: Plan) -> Iterator[Use]:
    """Yield what each kernel reads and writes, in order, including the kernels inside loops."""
    for item in plan:
        yield Use(item.inputs, item.outputs)
        if isinstance(item, PlannedLoop):
            # A loop has one share for each thread that runs it, and exported code has only one thread.
            _, iteration = item.shares[0]
            yield from _uses(iteration)
            # A further use after the body keeps the loop's own buffers alive through all the iterations.
            yield Use([*item.inputs, *item.outputs], [])


class FunctionBody:
    """The statements of an exported function, and all that the file has to define for them.

    Args:
        parameters: The name of the C parameter for each buffer that the function's caller passes in.

    Attributes:
        statements: The lines of the function's body.
        kernels: The name and the source of each distinct kernel, keyed by its text.
        arrays: The name of the static array for each constant and each piece of state.
        scratch: For each dtype, the number of elements in the static array for its temporaries. Every dtype has an
            array of its own, since C does not let values of different types share memory.
        checks: The ops that can fail. The function returns the position of a failed check here, counted from 1.
        unused: The parameters that no statement mentions.
    """

    def __init__(self, plan: Plan, parameters: dict[Buffer, str]) -> None:
        self.kernels: dict[tuple[str, ...], tuple[str, KernelSource]] = {}
        self.arrays: dict[Buffer, str] = {}
        self.scratch: dict[DType, int] = {}
        self.checks: list[Op] = []
        self.unused = dict(parameters)
        self._parameters = parameters
        self._array_names: set[str] = set()
        self._last_origin = ""  # the text of the latest comment on where the ops come from
        self._offsets: dict[Buffer, int] = {}  # of each temporary, in bytes, within the array for its dtype
        uses = list(_uses(plan))
        for dtype in dict.fromkeys(buffer.dtype for use in uses for buffer in use.outputs):
            of_dtype = [Use(use.inputs, [buffer for buffer in use.outputs if buffer.dtype == dtype]) for use in uses]
            self._offsets |= plan_memory(of_dtype).offsets
        self.statements = self._statements(plan)

    def _statements(self, plan: Plan) -> list[str]:
        statements = []
        for item in plan:
            if isinstance(item, PlannedLoop):
                statements += self._loop(*item.shares[0])
                continue
            assert isinstance(item, FusedKernel), "A portable plan has no tiles."
            origin = origin_comment(item.ops[0])
            if origin and origin != self._last_origin:
                statements.append(f"/* {origin} */")
                self._last_origin = origin
            for source in _sources(item):
                can_fail = source.declaration.endswith("int")  # such a kernel returns a status
                if can_fail:
                    self.checks.append(item.ops[0])
                    statements.append(f"if ({self._call(source)}) return {len(self.checks)};")
                else:
                    statements.append(f"{self._call(source)};")
        return statements

    def _loop(self, body: Body, iteration: Plan) -> list[str]:
        """Return the statements that give a loop's carries their first values, followed by the loop itself.

        A carry is a value that each iteration hands on to the next (see `lowered_loops.py`).
        """
        starts = (move(KernelSource, carry.start, carry.last.buffer, carry.last.layout, "=") for carry in body.carries)
        before = [f"{self._call(source)};" for source in starts if source.body]
        counter = f"iteration{body.depth}"
        conditions = []
        if body.length is not None:
            conditions.append(f"{counter} < {body.length}")
        if body.stops:
            goes_on = body.carries[1].last  # the second carry is a flag, which ends the loop once it is false
            conditions.append(f"*({self._address(goes_on.buffer, 0)})")
        inside = self._statements(iteration)
        if body.length is not None or any(counter in line for line in inside):
            head = f"for (int64_t {counter} = 0; {' && '.join(conditions)}; {counter}++)"
        else:
            head = f"while ({conditions[0]})"
        return before + block(head, inside)

    def _call(self, source: KernelSource) -> str:
        """Return a call of this kernel, and add the kernel to `kernels` unless an equal one is there already."""
        text = (source.parameters(), *source.body)
        name, _ = self.kernels.setdefault(text, (f"mg_{source.kind}_{len(self.kernels)}", source))
        return f"{name}({', '.join(self._address(*argument) for argument in source.arguments)})"

    def _address(self, buffer: Buffer, offset: int) -> str:
        """Return a C pointer to element `offset` of `buffer`, and note that the array behind it is needed."""
        itemsize = buffer.dtype.itemsize
        terms = []
        # A buffer may be a *window*: a part of the buffer `parent`, which may move with the iterations of a loop.
        while buffer.parent is not None:
            if buffer.counter_stride:
                terms.append(f"{buffer.counter_stride // itemsize} * iteration{buffer.counter}")
            offset += buffer.start // itemsize
            buffer = buffer.parent

        if buffer.kind is Kind.TEMPORARY:
            name = scratch_name(buffer.dtype)
            start = self._offsets[buffer] // itemsize
            self.scratch[buffer.dtype] = max(self.scratch.get(buffer.dtype, 1), start + buffer.size)
            offset += start
        elif buffer in self._parameters:
            name = self._parameters[buffer]
            if buffer.dtype.kind == "b":  # the caller passes `bool`, but kernels work on bytes
                name = f"(uint8_t *){name}"
            self.unused.pop(buffer, None)
        else:
            if buffer not in self.arrays:
                prefix = "mg_state" if buffer.kind is Kind.STATE else "mg_fixed"
                self.arrays[buffer] = distinct(prefix, buffer.name, self._array_names)
            name = self.arrays[buffer]

        if offset:
            terms.insert(0, str(offset))
        return f"{name} + ({' + '.join(terms)})" if len(terms) > 1 else " + ".join([name, *terms])


def scratch_name(dtype: DType) -> str:
    """Return the name of the static array that holds the temporaries of this dtype."""
    return f"mg_{dtype.name}s"


def origin_comment(op: Op) -> str:
    """Return where the op comes from in the user's program, as text for a comment, or "" if that is not known.

    A file is named without its folders, since the exported code may be passed on to other people.
    """
    origin = op.output.buffer.origin
    if not origin:
        return ""
    phrases = []
    if origin.layer:
        phrases.append(f"{origin.path}: {origin.layer}")
    elif origin.path == "(optimizer)":
        phrases.append("optimizer")
    if origin.is_backward:
        phrases.append("backward")
    if line := os.path.basename(origin.line):
        phrases.append(line)
    return in_comment(", ".join(phrases))


def _sources(fused: FusedKernel) -> list[KernelSource]:
    """Return the C functions for a fused kernel. Apart from products, they come from the CPU target."""
    op = fused.ops[0]
    if op.family is families.CONTRACTION and not fused.is_scalarised:
        sources = [product_kernel(op)]
    elif op.family is families.MATRIX:
        # Here and in a sort, the working memory can be of any size, so it must not be on the stack.
        sources = factorisations.plain_kernel(op, storage="static ", has_numpy=False)
    elif op.family is families.SORT:
        sources = op.family.kernels["c"](op, storage="static ")
    else:
        sources = sources_for(fused)
    return [source for source in sources if source.body]

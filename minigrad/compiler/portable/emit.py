"""The body of an exported function: the compiler's kernels, called in order on static memory."""

from __future__ import annotations

import os
from collections.abc import Iterator

from minigrad.compiler.c_text import KernelSource, block
from minigrad.compiler.cpu import factorise_and_sort
from minigrad.compiler.cpu.kernels import kernels_for
from minigrad.compiler.cpu.plans import Plan, Repeat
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
    if op.family is families.MATRIX:
        return op.primitive.name in factorise_and_sort.FACTORISATIONS and 0 not in op.inputs[-1].shape[-2:]
    return op.family is families.LOOP or "c" in op.family.kernels


def _uses(plan: Plan) -> Iterator[Use]:
    for item in plan:
        yield Use(item.inputs, item.outputs)
        if isinstance(item, Repeat):
            yield from _uses(item.shares[0][1])
            yield Use([*item.inputs, *item.outputs], [])  # these have to last through all the iterations


class FunctionBody:
    """`parameters` names the buffers that the caller brings."""

    def __init__(self, plan: Plan, parameters: dict[Buffer, str]) -> None:
        self.kernels: dict[tuple[str, ...], tuple[str, KernelSource]] = {}  # each distinct one, with its name
        self.arrays: dict[Buffer, str] = {}  # the constants and the state
        self.scratch: dict[DType, int] = {}  # elements. Each type has its own, since C lets no two share memory.
        self.checks: list[Op] = []
        self.unused = dict(parameters)
        self._parameters, self._taken, self._origin = parameters, set[str](), ""
        self._offsets: dict[Buffer, int] = {}
        uses = list(_uses(plan))
        for dtype in dict.fromkeys(buffer.dtype for use in uses for buffer in use.outputs):
            own = [Use(use.inputs, [buffer for buffer in use.outputs if buffer.dtype == dtype]) for use in uses]
            self._offsets |= plan_memory(own).offsets
        self.statements = self._statements(plan)

    def _statements(self, plan: Plan) -> list[str]:
        statements = []
        for item in plan:
            if isinstance(item, Repeat):
                statements += self._loop(*item.shares[0])
                continue
            assert isinstance(item, FusedKernel), "A portable plan has no tiles."
            if (origin := place_of(item.ops[0])) not in ("", self._origin):
                statements.append(f"/* {origin} */")
                self._origin = origin
            for kernel in _kernels(item):
                if kernel.declaration.endswith("int"):
                    self.checks.append(item.ops[0])
                    statements.append(f"if ({self._call(kernel)}) return {len(self.checks)};")
                else:
                    statements.append(f"{self._call(kernel)};")
        return statements

    def _loop(self, body: Body, iteration: Plan) -> list[str]:
        starts = (move(KernelSource, start, last.buffer, last.layout, "=") for start, _, _, last in body.carries)
        before, counter = [f"{self._call(kernel)};" for kernel in starts if kernel.body], f"iteration{body.depth}"
        tests = [f"{counter} < {body.length}"] * (body.length is not None)
        tests += [f"*({self._address(body.carries[1].last.buffer, 0)})"] if body.stops else []
        inside = self._statements(iteration)
        is_counted = body.length is not None or any(counter in line for line in inside)
        head = (
            f"for (int64_t {counter} = 0; {' && '.join(tests)}; {counter}++)" if is_counted else f"while ({tests[0]})"
        )
        return before + block(head, inside)

    def _call(self, kernel: KernelSource) -> str:
        text = (kernel.parameters(), *kernel.body)
        name, _ = self.kernels.setdefault(text, (f"mg_{kernel.kind}_{len(self.kernels)}", kernel))
        return f"{name}({', '.join(self._address(*argument) for argument in kernel.arguments)})"

    def _address(self, buffer: Buffer, offset: int) -> str:
        terms, width = [], buffer.dtype.itemsize
        while buffer.whole is not None:
            terms += [f"{buffer.step // width} * iteration{buffer.counter}"] * bool(buffer.step)
            buffer, offset = buffer.whole, offset + buffer.start // width
        if buffer.kind is Kind.TEMPORARY:
            name, start = scratch_name(buffer.dtype), self._offsets[buffer] // width
            self.scratch[buffer.dtype] = max(self.scratch.get(buffer.dtype, 1), start + buffer.size)
            offset += start
        elif buffer in self._parameters:
            name = "(uint8_t *)" * (buffer.dtype.kind == "b") + self._parameters[buffer]
            self.unused.pop(buffer, None)
        else:
            if buffer not in self.arrays:
                prefix = "mg_state" if buffer.kind is Kind.STATE else "mg_fixed"
                self.arrays[buffer] = distinct(prefix, buffer.name, self._taken)
            name = self.arrays[buffer]
        terms = [str(offset)] * bool(offset) + terms
        return f"{name} + ({' + '.join(terms)})" if terms[1:] else " + ".join([name, *terms])


def scratch_name(dtype: DType) -> str:
    return f"mg_{dtype.name}s"


def place_of(op: Op) -> str:
    """For a comment. It leaves out the folders, which are nobody else's business."""
    if not (origin := op.output.buffer.origin):
        return ""
    layer = f"{origin.path}: {origin.layer}" if origin.layer else "optimizer" * (origin.path == "(optimizer)")
    return in_comment(", ".join(filter(None, [layer, "backward" * origin.is_backward, os.path.basename(origin.line)])))


def _kernels(step: FusedKernel) -> list[KernelSource]:
    op = step.ops[0]
    if op.family is families.CONTRACTION and not step.is_scalar:
        kernels = [product_kernel(op)]
    elif op.family in (families.MATRIX, families.SORT):  # of any size, so not on the stack
        kernels = op.family.kernels["c"](op, storage="static ")
    else:
        kernels = kernels_for(step)
    return [kernel for kernel in kernels if kernel.body]

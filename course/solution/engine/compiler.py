"""Lab 10: tracing a step, and generating C for it. In the C, the tensor with the id 7 is the flat array `t7`."""

import ctypes
import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.tensors import Node, Tensor, tape

Step = Callable[..., Sequence[Tensor]]


class Trace(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    tensors: list[Tensor]  # the inputs, and all that the outputs were computed from, each once and the oldest first


def trace(step: Step, examples: Sequence[np.ndarray]) -> Trace:
    """Call `step` once, with a tensor for each example, and record every op that depends on those tensors."""
    # BEGIN TASK 10.3
    inputs = [Tensor(example, requires_grad=True) for example in examples]
    outputs = list(step(*inputs))
    return Trace(inputs, outputs, tape(*inputs, *outputs))
    # END TASK


def offset(shape: Sequence[int], counters: Sequence[str]) -> str:
    """Return a C expression for an element's place in a flat array. The shape broadcasts against the counters."""
    # BEGIN TASK 10.4
    terms = []
    stride = 1
    for length, counter in zip(reversed(shape), reversed(counters)):
        if length > 1:
            terms.append(f"{stride} * {counter}")
        stride *= length
    return " + ".join(reversed(terms)) or "0"
    # END TASK


def element(x: Tensor, counters: Sequence[str]) -> str:
    return f"t{x.id}[{offset(x.shape, counters)}]"


def counters_for(shape: Sequence[int]) -> list[str]:
    return [f"i{axis}" for axis in range(len(shape))]


def loops(shape: Sequence[int], statement: str) -> str:
    """Return C that runs the statement for each element of the shape, with the counters of `counters_for`."""
    headers = [f"for (int {i} = 0; {i} < {length}; {i}++)" for i, length in zip(counters_for(shape), shape)]
    return "\n".join("    " * depth + line for depth, line in enumerate([*headers, statement]))


def elementwise_code(out: Tensor, node: Node) -> str:
    # BEGIN TASK 10.5
    counters = counters_for(out.shape)
    operands = [element(x, counters) for x in node.inputs]
    return loops(out.shape, f"{element(out, counters)} = {node.primitive.kernel.format(*operands, **node.attrs)};")
    # END TASK


def matmul_code(out: Tensor, node: Node) -> str:
    # BEGIN TASK 10.5
    a, b = node.inputs
    shape = (*out.shape, a.shape[-1])
    *batch, row, column, k = counters_for(shape)
    product = f"{element(a, [*batch, row, k])} * {element(b, [*batch, k, column])}"
    return zeroing_code(out) + loops(shape, f"{element(out, [*batch, row, column])} += {product};")
    # END TASK


def zeroing_code(out: Tensor) -> str:
    return loops([out.data.size], f"t{out.id}[i0] = 0;\n")


def code_for(out: Tensor, node: Node) -> str:
    """Return the C that computes one tensor from its inputs."""
    name, x = node.primitive.name, node.inputs[0]
    counters = counters_for(x.shape)
    if node.primitive.kernel:
        return elementwise_code(out, node)
    if name == "matmul":
        return matmul_code(out, node)
    if name == "sum":
        kept = [i for axis, i in enumerate(counters) if node.attrs["keepdims"] or axis not in node.attrs["axis"]]
        return zeroing_code(out) + loops(x.shape, f"{element(out, kept)} += {element(x, counters)};")
    if name == "transpose":
        moved = [counters[axis] for axis in node.attrs["axes"]]
        return loops(x.shape, f"{element(out, moved)} = {element(x, counters)};")
    if name == "reshape":
        return loops([math.prod(x.shape)], f"t{out.id}[i0] = t{x.id}[i0];")
    raise ValueError(f"There is no C for the op {name}.")


def generate_c(traced: Trace) -> str:
    pointers = [f"double *t{x.id} = arrays[{i}];" for i, x in enumerate(traced.tensors)]
    ops = [code_for(x, x.node) for x in traced.tensors if x.node is not None]
    return "\n".join(["#include <math.h>", "void step(double **arrays) {", *pointers, *ops, "}"])


def compile_c(source: str) -> ctypes.CDLL:
    """Compile the source with the compiler that the environment variable CC names, and load the result."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "step.c").write_text(source)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, "-O2", "-shared", "-fPIC", "step.c", "-o", "step.so", "-lm"]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
        if done.returncode:
            raise ValueError(f"The C does not compile: {done.stderr}")
        return ctypes.CDLL(os.path.join(folder, "step.so"))


def jit(step: Step, examples: Sequence[np.ndarray]) -> Callable[..., list[np.ndarray]]:
    """Return a compiled version of `step`, which takes arrays of the examples' shapes and returns arrays."""
    traced = trace(step, examples)
    library = compile_c(generate_c(traced))
    # Each tensor gets an array for the C to work in. A constant's array keeps the values that it had in the trace.
    arrays = {x.id: x.data.copy() for x in traced.tensors}
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays.values()))

    def compiled(*arguments: np.ndarray) -> list[np.ndarray]:
        for x, argument in zip(traced.inputs, arguments, strict=True):
            if np.shape(argument) != x.shape:
                raise ValueError(f"The step was traced for the shape {x.shape}, but got {np.shape(argument)}.")
            arrays[x.id][...] = argument
        library.step(pointers)
        return [arrays[x.id].copy() for x in traced.outputs]

    return compiled

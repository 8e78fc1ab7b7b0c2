"""The registry of kernels: faster implementations of ops, which give the same results as the ops' definitions.

An op such as layer norm is defined once, in tensor ops, for clarity. Running that definition takes many passes over
the data. So another package may register a kernel for the op, and the definition does not need to know. A kernel may
*decline* any call by returning `None`, so it has to handle only the cases that it is good at. Eager mode tries:

1. A `CompiledKernel`: generated C for large inputs on the CPU. These come from `minigrad/eager/`.
2. A `BackendKernel`: a function on NumPy or CuPy arrays. These come from `minigrad/numpy_kernels/`.
3. The op's definition, or in the backward pass its derivative rule.

For example, a NumPy kernel for a composite op `SQUARE` that handles only float32 would be:

    def forward(xp, x):
        return (x * x, ()) if x.dtype == "float32" else None  # the result, and what to save for `backward`

    def backward(needs, g, out, saved, x):
        return [2 * g * x]

    register(SQUARE, "numpy", forward, backward)

The forward kernels are called from `ops/composites.py`, and the backward kernels from `autodiff/visits.py`. Inside
`mg.definitions_only()`, no kernel runs. On the CPU, each kernel is called through `QUIET.copy().run`, which turns off
NumPy's warnings about infinities and NaNs (see `device.py`).
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import asarray

from minigrad.core.device import QUIET, Array, Device, run_on
from minigrad.core.modes import mode
from minigrad.core.primitive import Attrs
from minigrad.core.tensors import Node, Tensor, wrap

# What a forward kernel returns: the op's result (a tuple if it has several), and whatever the backward kernel needs.
ResultAndSaved: TypeAlias = tuple[Array, object]
# What a backward kernel returns: a gradient for each input, with `None` for any that is not needed.
GradArrays: TypeAlias = Sequence[Array | None]


class BackendKernel(NamedTuple):
    """An op's kernels for one back end. Both work on arrays rather than tensors, and may return `None` to decline.

    Attributes:
        forward: `forward(xp, *arrays, **attrs)` returns a pair: the result, and whatever `backward` will need. The
            second item is stored in `Node.saved`, and must not be `None`.
        backward: `backward(needs, g, out, saved, *arrays, **attrs)` returns a gradient for each input, given the
            gradient `g` of the result `out`. `needs` says which inputs need a gradient.
    """

    forward: Any = None
    backward: Any = None


class CompiledKernel(NamedTuple):
    """An op's compiled kernels, for eager mode on the CPU. They are tried before its NumPy kernels, and may decline.

    Attributes:
        forward: `forward(needs, *arrays, **attrs)` returns the result and what to save. If this field is `None`, only
            the backward pass has a compiled kernel, which then gets `None` for `saved`.
        backward: The same as in `BackendKernel`.
        min_size: The fewest elements for which the kernel is tried. What counts is the size of the first input,
            or, if there is no `forward`, the size of the gradient.
        suits: `suits(*tensors, **attrs)` returns whether `forward` should be tried for this call.
    """

    forward: Any
    backward: Any
    min_size: int
    suits: Any = None


class _SavedByCompiledKernel(NamedTuple):
    """Wraps what a compiled forward kernel has saved, so that the matching backward kernel is the one to get it."""

    saved: object


COMPILED_KERNELS: dict[object, CompiledKernel] = {}
# The back ends "numpy" and "cupy" hold functions on arrays, for eager mode. "c" and "cuda" hold generated code.
BACKEND_KERNELS: dict[str, dict[object, BackendKernel]] = {"numpy": {}, "cupy": {}, "c": {}, "cuda": {}}
# Some kernels are imported only on first use. This maps a function's name to the module that registers its kernels.
ON_DEMAND: dict[str, str] = {}


def register(definition: object, backend: str, forward: Any = None, backward: Any = None) -> None:
    """Register the kernels of `definition` for one back end.

    `definition` is usually a `Primitive`, whose kernels are as `BackendKernel` describes. It may also be an ordinary
    function, such as an optimizer's update, whose docstring then says what its kernels take and return. The compiler
    also registers kernels for "c" here, some of them under the name of a composite.
    """
    BACKEND_KERNELS[backend][definition] = BackendKernel(forward, backward)


def attempt_backend_kernel(
    forward: Callable[..., ResultAndSaved | None], device: Device, inputs: Sequence[Tensor], attrs: Attrs
) -> ResultAndSaved | None:
    """Run the `forward` of a `BackendKernel`. Return `(result, saved)`, or `None` if the kernel declines.

    A call with an empty input is declined here, so that no kernel has to handle that case.
    """
    arrays = []
    for x in inputs:
        if not x._data.size:
            return None
        arrays.append(x._data)
    if device.kind == "cpu":
        return QUIET.copy().run(forward, np, *arrays, **attrs)
    return run_on(device, forward, *arrays, **attrs)


def may_use_kernels(device: Device) -> bool:
    """Return whether an op on this device would be offered to its compiled kernels, in the current mode."""
    return mode.use_kernels and mode.interpreter is None and device.kind == "cpu"


def attempt_compiled_kernel(kernel: CompiledKernel, inputs: Sequence[Tensor], attrs: Attrs) -> ResultAndSaved | None:
    """Run the `forward` of a `CompiledKernel`. Return `(result, saved)`, or `None` if the kernel declines."""
    if inputs[0].device.kind != "cpu" or not all(x.size for x in inputs) or not kernel.suits(*inputs, **attrs):
        return None
    arrays = [x._data for x in inputs]
    needs = [x._requires_grad and mode.grad for x in inputs]
    result = QUIET.copy().run(kernel.forward, needs, *arrays, **attrs)
    if not result:
        return result
    return result[0], _SavedByCompiledKernel(result[1])


def attempt_backward(node: Node, needs: list[bool], grad: Tensor) -> list[Tensor | None] | None:
    """Return the gradients of the node's inputs from a backward kernel, or `None` if no kernel takes the node."""
    saved = node.saved
    compiled = COMPILED_KERNELS.get(node.primitive)
    if type(saved) is _SavedByCompiledKernel and compiled:
        return _run_backward(compiled.backward, node, needs, grad, saved.saved)
    if compiled and not compiled.forward and grad._data.size >= compiled.min_size:
        grads = _run_backward(compiled.backward, node, needs, grad, None)
        if grads is not None:
            return grads

    numpy_kernel = BACKEND_KERNELS["numpy"].get(node.primitive)
    if numpy_kernel is None or numpy_kernel.backward is None:
        return None
    if numpy_kernel.forward and saved is None:  # the forward kernel did not run, so it has saved nothing
        return None
    return _run_backward(numpy_kernel.backward, node, needs, grad, saved)


def _run_backward(
    backward: Callable[..., GradArrays | None], node: Node, needs: list[bool], grad: Tensor, saved: object
) -> list[Tensor | None] | None:
    """Call a backward kernel on the node's arrays, and wrap its gradients in tensors. Return `None` if it declines."""
    device = grad.device
    arrays = []
    for x in node.inputs or ():
        arrays.append(x._data)
    # Backward kernels run only on the CPU, and not for an op from a single number to a single number.
    if device.kind != "cpu" or not (arrays[0].ndim or grad._data.ndim):
        return None
    grad_arrays = QUIET.copy().run(backward, needs, grad._data, node.output, saved, *arrays, **node.attrs)
    if not grad_arrays:
        return None
    grads: list[Tensor | None] = []
    for array in grad_arrays:  # in Python 3.11 a comprehension costs a function call, and this runs for every node
        grads.append(None if array is None else wrap(asarray(array, None, "C"), device))
    return grads


def kernel_for(definition: Callable[..., Any], backend: str) -> Any:
    """Return the kernel that is registered for an ordinary function, or `None` if the function itself must run.

    The function must run whenever an interpreter is active, because the interpreter has to see its ops and writes.
    """
    if mode.interpreter is not None or not mode.use_kernels:
        return None
    if definition not in BACKEND_KERNELS[backend] and definition.__name__ in ON_DEMAND:
        importlib.import_module(ON_DEMAND[definition.__name__])
    return BACKEND_KERNELS[backend].get(definition, BackendKernel()).forward

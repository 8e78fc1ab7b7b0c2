"""Fast forms: quicker ways to get what a definition gives. They register from outside, and may always decline.

The back ends are "numpy" and "cupy" in eager mode, and "c" and "cuda" for generated code.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import asarray

from minigrad.core.device import QUIET, Device, run_on
from minigrad.core.modes import mode
from minigrad.core.tensors import Node, Tensor, wrap


class BackendKernel(NamedTuple):
    """For an op in eager mode, each is as the op's own, but on arrays, and returns `None` to decline.

    `forward(xp, *arrays, **attrs)` returns the result and what to save, which must not be `None`.
    `backward(needs, g, out, saved, *arrays, **attrs)` returns the gradients.
    """

    forward: Any = None
    backward: Any = None


class CompiledKernel(NamedTuple):
    """An op's compiled kernels for eager mode on the CPU. They are asked before its NumPy form, and may decline too.

    If `suits(*tensors, **attrs)` holds, `forward(needs, *arrays, **attrs)` returns the result and what to save.
    `backward` is as in `BackendKernel`. With no `forward`, it follows the op's own.
    """

    forward: Any
    backward: Any
    least_size: int  # of the first input or the gradient. A smaller op does not even ask.
    suits: Any = None


class FromKernel(NamedTuple):
    """What a node has saved if a kernel has made its result."""

    saved: Any


MANY_ELEMENTS = 1 << 16  # From this size on, element-wise ops run on kernels.
COMPILED_KERNELS: dict[object, CompiledKernel] = {}
BACKEND_KERNELS: dict[str, dict[object, BackendKernel]] = {"numpy": {}, "cupy": {}, "c": {}, "cuda": {}}
ON_DEMAND: dict[str, str] = {}  # by a definition's name: the module that registers its forms


def register(definition: object, backend: str, forward: Any = None, backward: Any = None) -> None:
    """`definition` is an op, or a function whose docstring says what its forms take and return."""
    BACKEND_KERNELS[backend][definition] = BackendKernel(forward, backward)


def attempt(forward: Any, device: Device, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Any:
    """Run the forward of an op's form. None takes an empty input."""
    arrays = []
    for x in inputs:
        if not x._data.size:
            return None
        arrays.append(x._data)
    if device.kind == "cpu":
        return QUIET.copy().run(forward, np, *arrays, **attrs)
    return run_on(device, forward, *arrays, **attrs)


def may_use_kernels(device: Device) -> bool:
    """Whether an op on this device would be offered to its kernels now."""
    return mode.use_kernels and mode.interpreter is None and device.kind == "cpu"


def attempt_kernel(kernel: CompiledKernel, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Any:
    """As `attempt`."""
    if inputs[0].device.kind != "cpu" or not (all(x.size for x in inputs) and kernel.suits(*inputs, **attrs)):
        return None
    arrays, needs = [x._data for x in inputs], [x._requires_grad and mode.grad for x in inputs]
    result = QUIET.copy().run(kernel.forward, needs, *arrays, **attrs)
    return result and (result[0], FromKernel(result[1]))


def attempt_backward(node: Node, needs: list[bool], grad: Tensor) -> list[Tensor | None] | None:
    """The gradients of a node's inputs from a kernel or a NumPy form, if one of them takes the node."""
    saved, kernel = node.saved, COMPILED_KERNELS.get(node.primitive)
    if type(saved) is FromKernel and kernel:
        return _run_backward(kernel.backward, node, needs, grad, saved.saved)
    if kernel and not kernel.forward and grad._data.size >= kernel.least_size:
        grads = _run_backward(kernel.backward, node, needs, grad, None)
        if grads is not None:
            return grads
    form = BACKEND_KERNELS["numpy"].get(node.primitive)
    if form is None or form.backward is None or (form.forward and saved is None):  # it needs what its forward saves
        return None
    return _run_backward(form.backward, node, needs, grad, saved)


def _run_backward(backward: Any, node: Node, needs: list[bool], grad: Tensor, saved: Any) -> Any:
    device, arrays = grad.device, []
    for x in node.inputs or ():
        arrays.append(x._data)
    if device.kind != "cpu" or not (arrays[0].ndim or grad._data.ndim):
        return None
    parts = QUIET.copy().run(backward, needs, grad._data, node.output, saved, *arrays, **node.attrs)
    if not parts:
        return None
    grads: list[Tensor | None] = []
    for part in parts:  # in Python 3.11 a comprehension costs a call, and this runs for every node
        grads.append(None if part is None else wrap(asarray(part, None, "C"), device))
    return grads


def kernel_for(definition: Callable[..., Any], backend: str) -> Any:
    """The form of a function, if there is one, and no interpreter needs to see its ops and writes."""
    if mode.interpreter is not None or not mode.use_kernels:
        return None
    if definition not in BACKEND_KERNELS[backend] and definition.__name__ in ON_DEMAND:
        importlib.import_module(ON_DEMAND[definition.__name__])
    return BACKEND_KERNELS[backend].get(definition, BackendKernel()).forward

"""Composites: ops that are short for other ops, such as a convolution. Their definitions say what they compute."""

from __future__ import annotations

from typing import Any

from minigrad.core import Primitive, Tensor, define, mode, no_grad, put_on_tape, wrap
from minigrad.core.arrays import dense
from minigrad.core.kernel_registry import BACKEND_KERNELS, COMPILED_KERNELS, attempt, attempt_kernel
from minigrad.core.slots import array_of
from minigrad.ops import families


def composite(name: str, definition: Any, vjp: Any = None, *, is_optional: bool = False, **fields: Any) -> Primitive:
    """Define a composite. In eager mode a kernel or a NumPy form runs it if one can, and otherwise its definition.

    With `is_optional`, `vjp` only saves time, so `mg.definitions_only` shows the single ops instead.
    A fast form may give several results, if the definition lets a gradient through the first alone.
    """

    def run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        device, result = inputs[0].device, None
        if mode.use_kernels:
            kernel = COMPILED_KERNELS.get(primitive)
            if kernel is not None and array_of(inputs[0]).size >= kernel.least_size:
                result = attempt_kernel(kernel, inputs, attrs)
            if result is None and (form := BACKEND_KERNELS["numpy" if device.kind == "cpu" else "cupy"].get(primitive)):
                result = attempt(form.forward, device, inputs, attrs)
        if result is not None:
            data, saved = result
            if type(data) is not tuple:
                return put_on_tape(primitive, inputs, attrs, data, saved)
            return put_on_tape(primitive, inputs, attrs, data[0], saved), *(wrap(each, device) for each in data[1:])
        if primitive.is_inlined or (is_optional and not mode.use_kernels):
            return definition(*inputs, **attrs)
        with no_grad():
            out = definition(*inputs, **attrs)
        return put_on_tape(primitive, inputs, attrs, dense(device, array_of(out)))

    return define(name, families.COMPOSITE, None, vjp=vjp, run=run, definition=definition, **fields)

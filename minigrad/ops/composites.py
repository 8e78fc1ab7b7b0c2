"""Composites: ops, such as a convolution or a softmax, that are defined by a function written in simpler ops.

That function, the *definition*, says what the op computes. Both eager mode and the compiler can fall back on it. Giving
the whole computation a name lets faster code take its place: a *kernel* that computes the same result in fewer passes
over memory. Kernels are registered elsewhere, in `eager/` (compiled) and `numpy_kernels/` (written with arrays).

For example, `reductions.py` defines argmax in terms of `max`, `where` and `min`, which the compiler understands:

    ARGMAX = composite("argmax", lambda x, axis: _first_position_of(max, x, axis), axes=("axis",))

In eager mode, a kernel in `numpy_kernels/extremes.py` computes it with NumPy's own argmax instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.core import Attrs, Primitive, Tensor, define, mode, no_grad, put_on_tape, wrap
from minigrad.core.arrays import dense
from minigrad.core.kernel_registry import (
    BACKEND_KERNELS,
    COMPILED_KERNELS,
    attempt_backend_kernel,
    attempt_compiled_kernel,
)
from minigrad.core.slots import array_of
from minigrad.ops import families


def composite(
    name: str,
    definition: Callable[..., Any],
    vjp: Callable[..., Any] | None = None,
    *,
    is_optional: bool = False,
    **fields: object,
) -> Primitive:
    """Define a composite op, and return its primitive.

    In eager mode the op tries a compiled kernel, then a NumPy or CuPy kernel, and then its definition. A kernel may
    decline any call. It may also return several results, provided that the definition lets a gradient through only the
    first.

    Args:
        name: The op's name.
        definition: The function `definition(*inputs, **attrs)` that computes the result with tensor ops.
        vjp: The derivative (vector-Jacobian product) of the whole op, or None if the op has no derivative.
        is_optional: Whether `vjp` exists only to save time. If so, then inside `mg.definitions_only` the ops of the
            definition are recorded on the tape one by one, and `vjp` is not used.
        fields: Further fields of the `Primitive`. With `is_inlined=True`, the ops of the definition go on the tape one
            by one whenever no kernel takes the call.
    """

    def run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        device = inputs[0].device
        result = None
        if mode.use_kernels:
            kernel = COMPILED_KERNELS.get(primitive)
            if kernel is not None and array_of(inputs[0]).size >= kernel.min_size:
                result = attempt_compiled_kernel(kernel, inputs, attrs)
            if result is None:
                array_kernel = BACKEND_KERNELS["numpy" if device.kind == "cpu" else "cupy"].get(primitive)
                if array_kernel:
                    result = attempt_backend_kernel(array_kernel.forward, device, inputs, attrs)
        if result is not None:
            data, saved = result  # `saved` is whatever the kernel keeps for its derivative
            if type(data) is not tuple:
                return put_on_tape(primitive, inputs, attrs, data, saved)
            return put_on_tape(primitive, inputs, attrs, data[0], saved), *(wrap(each, device) for each in data[1:])
        # No kernel took the call. Either the ops of the definition go on the tape one by one...
        if primitive.is_inlined or (is_optional and not mode.use_kernels):
            return definition(*inputs, **attrs)
        # ...or they stay off the tape, and the composite is recorded as one node, whose derivative is `vjp`.
        with no_grad():
            out = definition(*inputs, **attrs)
        return put_on_tape(primitive, inputs, attrs, dense(device, array_of(out)))

    return define(name, families.COMPOSITE, None, vjp=vjp, run=run, definition=definition, **fields)

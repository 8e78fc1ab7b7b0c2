"""Running a function of several element-wise ops as a single op. Activations and losses use this for speed.

In eager mode, `x * x.sigmoid()` makes one pass over memory for each op, and more in the backward pass. As the single op
`FUSED`, the whole function can be compiled into a kernel that makes one pass forward and one backward.
"""

from __future__ import annotations

from collections.abc import Callable

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.core.kernel_registry import may_use_kernels
from minigrad.core.slots import share_float_dtype
from minigrad.ops.operands import TensorLike, as_tensor

# This op computes `function(*inputs)`, and is differentiated through the ops of that function.
FUSED = inlined_composite("fused", lambda *inputs, function: function(*inputs))


def fused(function: Callable[..., Tensor], *tensors: Tensor, numbers: tuple[TensorLike, ...] = ()) -> Tensor:
    """Return `function(*tensors, *numbers)`, computed as a single op if the tensors are large enough to gain by it.

    Args:
        function: An element-wise function. It must be defined at the top level of a module, because its kernel is
            cached with the function object as the key.
        tensors: Tensors that broadcast to the shape of the first.
        numbers: Further arguments. They become inputs of the kernel, so a new value needs no new compilation.
    """
    x = tensors[0]
    if x.size < MANY_ELEMENTS or not may_use_kernels(x.device):
        return function(*tensors, *numbers)
    if not (share_float_dtype(tensors) and all(type(number) in (int, float) for number in numbers)):
        return function(*tensors, *numbers)
    return apply(FUSED, *tensors, *(as_tensor(number, x.dtype) for number in numbers), function=function)

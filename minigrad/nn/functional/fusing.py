"""Running several element-wise ops as one, which in eager mode takes one pass over a large tensor each way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply
from minigrad.core.kernel_registry import MANY_ELEMENTS, may_use_kernels
from minigrad.core.slots import are_alike
from minigrad.ops.operands import as_tensor

FUSED = inlined_composite("fused", lambda *inputs, function: function(*inputs))


def fused(function: Callable[..., Tensor], *tensors: Tensor, numbers: tuple[Any, ...] = ()) -> Tensor:
    """`function(*tensors, *numbers)`, for tensors of one shape.

    The function must be element-wise, and defined at the top of a module, since its kernel is cached under it.
    The numbers become inputs of that kernel, so a new value needs no compile.
    """
    x = tensors[0]
    if x.size < MANY_ELEMENTS or not may_use_kernels(x.device):
        return function(*tensors, *numbers)
    if not (are_alike(tensors) and all(type(number) in (int, float) for number in numbers)):
        return function(*tensors, *numbers)
    return apply(FUSED, *tensors, *(as_tensor(number, x.dtype) for number in numbers), function=function)

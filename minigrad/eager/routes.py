"""Which calls run on a compiled kernel. All the others run on NumPy.

The choice follows from the op and its inputs' shapes and kinds alone, never from timing or from what the cache holds.
The two ways round differently, so a run would otherwise not repeat or resume bit for bit.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from minigrad.autodiff.models import Parameter
from minigrad.core import PRIMITIVES, Primitive, Tensor
from minigrad.core.kernel_registry import COMPILED_KERNELS, MANY_ELEMENTS, ON_DEMAND, CompiledKernel, register
from minigrad.core.slots import are_alike, owner_of
from minigrad.nn.functional.activations import GELU, LOG_SOFTMAX, SOFTMAX, TANH_GELU
from minigrad.nn.functional.attention import ATTENTION, MASKED_ATTENTION
from minigrad.nn.functional.convolution import CONVOLUTION, TRANSPOSED_CONVOLUTION
from minigrad.nn.functional.dense import LINEAR
from minigrad.nn.functional.fusing import FUSED
from minigrad.nn.functional.normalization import CHANNEL_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM
from minigrad.nn.functional.pooling import MAX_POOL, SUM_POOL
from minigrad.nn.functional.windows import Window
from minigrad.nn.recurrent import RECURRENCE
from minigrad.ops import families
from minigrad.ops.elementwise import on_a_kernel_if_large

LARGE = 1 << 15  # elements. With fewer, NumPy is nearly as quick, and a compile would never pay.
LARGE_PRODUCT = 1 << 21  # multiplications
LEAST_VECTORS = 64  # in the input of a linear layer
FLATTENED_IMAGE = 1024  # features. A linear layer this wide usually follows convolutions, which need the cores.
LEAST_QUERIES = 12  # in one head of attention. With fewer, the kernel's vectors would be mostly padding.
LARGEST_HEAD = 256  # features
LEAST_CLASSES, MOST_CLASSES = 8, 1 << 17  # in a row of a softmax
LEAST_SIDE, LARGEST_SIDE = 3, 512  # of an image
LARGEST_WINDOW = 81  # elements. A definition may be written out for each one, which takes long to compile.
LARGEST_WEIGHT = 1 << 22  # elements. Each thread keeps a prepared copy of it, and a gradient of its own.
# NumPy takes one pass at most for the derivatives of these.
_TRIVIAL = ("add", "subtract", "negative", "copy", "transfer", "sign", "floor", "ceil", "rint", "floor_divide")


def _later(module: str, name: str) -> Callable[..., Any]:
    """A function of this package. Its module, and the compiler with it, is imported when it is first called."""
    found: list[Callable[..., Any]] = []

    def call(*args: Any, **attrs: Any) -> Any:
        if not found:
            found.append(getattr(importlib.import_module(f"minigrad.eager.{module}"), name))
        return found[0](*args, **attrs)

    return call


def _route(op: Primitive, module: str, name: str, suits: Callable[..., bool], least_size: int = LARGE) -> None:
    """Send the calls that `suits` accepts to the function `name`, and their derivatives to `name_vjp`."""
    forward, backward = (partial(_later(module, each), op) for each in (name, f"{name}_vjp"))
    COMPILED_KERNELS[op] = CompiledKernel(forward, backward, least_size, suits)


def _always(*inputs: Tensor, **attrs: Any) -> bool:
    return True


def _need_no_broadcast(*inputs: Tensor, **attrs: Any) -> bool:
    """Whether the inputs are floats of one dtype and one shape. Some of them may be single numbers instead."""
    return are_alike(inputs) and len({x.shape for x in inputs} - {()}) == 1


def _is_along_rows(x: Tensor, axis: int) -> bool:
    return axis == x.ndim - 1 and LEAST_CLASSES <= x.shape[axis] <= MOST_CLASSES


def _has_a_fixed_width(x: Tensor, weight: Tensor, *bias: Tensor, **attrs: Any) -> bool:
    """A kernel serves one width. A parameter keeps its own, but any other weight may have a new one at each step.

    A third of a parameter counts too, since attention keeps its three projections in one.
    """
    owner = owner_of(weight)
    return isinstance(owner, Parameter) and owner.size in (weight.size, 3 * weight.size)


def _are_square_images(x: Tensor, *weights: Tensor, **attrs: Any) -> bool:
    """A kernel serves one size of image. Sequences, and pictures that were not cut to a square, come in many sizes."""
    return x.ndim == 4 and LEAST_SIDE <= x.shape[2] == x.shape[3] <= LARGEST_SIDE


def _is_a_small_plane(window: Window) -> bool:
    return len(window.kernel) == 2 and math.prod(window.kernel) <= LARGEST_WINDOW


def _suits_a_pool(x: Tensor, window: Window, **attrs: Any) -> bool:
    return _are_square_images(x) and _is_a_small_plane(window)


def _suits_a_convolution(x: Tensor, weight: Tensor, *bias: Tensor, window: Window, **attrs: Any) -> bool:
    if not (_are_square_images(x) and _is_a_small_plane(window) and weight.size <= LARGEST_WEIGHT):
        return False
    return x.size // x.shape[1] * max(x.shape[1], *weight.shape[:2]) >= LARGE


def _suits_a_linear_layer(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    """NumPy's product is nearly as quick as ours. But its threads go on spinning, and take the cores from ours."""
    least_vectors = LEAST_VECTORS // 2 if x.shape[1] >= FLATTENED_IMAGE else LEAST_VECTORS
    is_large = len(x) >= least_vectors and len(x) * weight.size >= LARGE_PRODUCT
    return is_large and weight.size <= LARGEST_WEIGHT and _has_a_fixed_width(x, weight)


def _suits_attention(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, drops: bool = False, **attrs: Any) -> bool:
    """The kernel has no dropout, and gives no gradient for a mask."""
    if drops or len(masks) > 2 or any(mask.requires_grad for mask in masks):
        return False
    if q.ndim not in (3, 4) or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return False
    is_large = q.shape[-2] >= LEAST_QUERIES and 4 * q.size * k.shape[-2] >= LARGE_PRODUCT
    return is_large and max(q.shape[-1], v.shape[-1]) <= LARGEST_HEAD


def _suits_a_recurrence(*inputs: Tensor, states: int, **attrs: Any) -> bool:
    """The layer has already checked that it is large enough."""
    return sum(weight.size for weight in inputs[2 + states :]) <= LARGEST_WEIGHT


for _op in (GELU, TANH_GELU):
    _route(_op, "layers", "elementwise", _always)
_route(FUSED, "layers", "fused", _always)
for _op in (SOFTMAX, LOG_SOFTMAX):
    _route(_op, "layers", "softmax", _is_along_rows, MANY_ELEMENTS)
for _op in (LAYER_NORM, RMS_NORM):
    _route(_op, "layers", "on_last_axes", _has_a_fixed_width)
for _op in (MAX_POOL, SUM_POOL):
    _route(_op, "layers", "on_last_axes", _suits_a_pool)
for _op in (CONVOLUTION, TRANSPOSED_CONVOLUTION):
    _route(_op, "layers", "weighted", _suits_a_convolution, least_size=1024)
for _op in (CHANNEL_NORM, GROUP_NORM):
    _route(_op, "channel_norms", "normalise", _are_square_images)
for _op in (ATTENTION, MASKED_ATTENTION):
    _route(_op, "attention", "attend", _suits_attention, least_size=1024)
_route(LINEAR, "layers", "weighted", _suits_a_linear_layer, least_size=2048)
_route(RECURRENCE, "recurrence", "recur", _suits_a_recurrence, least_size=0)

# Most element-wise ops are one quick pass in NumPy too, but their derivatives take several.
for _op in list(PRIMITIVES.values()):
    if _op.run is on_a_kernel_if_large:
        _route(_op, "layers", "elementwise", _need_no_broadcast, MANY_ELEMENTS)
    elif _op.family is families.ELEMENTWISE and _op.vjp and _op.name not in _TRIVIAL:
        COMPILED_KERNELS[_op] = CompiledKernel(None, partial(_later("layers", "elementwise_vjp"), _op), MANY_ELEMENTS)

register("large_update", "numpy", _later("updates", "job_for"))
ON_DEMAND["update_elements"] = "minigrad.eager.single_updates"  # `minigrad.optim` loads on first use

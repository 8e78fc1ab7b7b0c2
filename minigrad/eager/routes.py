"""Decides which calls in eager mode run on a compiled kernel. All other calls run on NumPy.

Importing this file fills the table `COMPILED_KERNELS` (see `core/kernel_registry.py`). An op's entry names its forward
function, its backward function or *vjp* (vector-Jacobian product), and a test of whether a call suits the kernel. A
call suits a kernel if it is large, and if its sizes are unlikely to keep changing, since new sizes mean a new compile.

Importing it also gives each family of primitives its kernel, which takes any shape.

The choice depends only on the op and on the shapes and kinds of its inputs, never on timing or on what the cache holds.
A kernel and NumPy round differently, so a run would otherwise not repeat or resume bit for bit.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from minigrad.autodiff.models import Parameter
from minigrad.core import PRIMITIVES, Primitive, Tensor, arrays
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.core.kernel_registry import COMPILED_KERNELS, ON_DEMAND, CompiledKernel, register
from minigrad.core.slots import node_of, owner_of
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
from minigrad.ops.floats import NEXT_AFTER
from minigrad.random import GAUSSIAN

# With fewer elements than this, NumPy is nearly as quick as a kernel, and compiling would never pay. Softmax and the
# primitives, such as `exp` and `sum`, use the higher limit `MANY_ELEMENTS` instead.
LARGE = 1 << 15
# The same limit for a matrix product, counted in multiplications.
LARGE_PRODUCT = 1 << 21
# The fewest vectors in the input of a linear layer.
LEAST_VECTORS = 64
# A linear layer with this many input features usually follows convolutions, whose kernels need the cores that NumPy's
# threads would occupy. So such a layer gets a kernel for half as many vectors.
FLATTENED_IMAGE = 1024
# The fewest queries in one head of attention. With fewer, the kernel's SIMD vectors would be mostly padding.
LEAST_QUERIES = 12
# The most features in one head of attention.
LARGEST_HEAD = 256
# The limits on the length of a softmax's axis.
LEAST_CLASSES, MOST_CLASSES = 8, 1 << 17
# The limits on the side of a square image, in pixels.
LEAST_SIDE, LARGEST_SIDE = 3, 512
# The fewest values in one channel of one example, for a norm of anything but square images.
LEAST_PLANE = 32
# The most elements in the window of a convolution or a pooling. An op's definition may repeat its code for each element
# of the window, which takes long to compile.
LARGEST_WINDOW = 81
# The most elements in a weight. Each thread keeps its own rearranged copy of the weight, and its own gradient of it.
LARGEST_WEIGHT = 1 << 22
# NumPy computes the derivatives of these ops in one pass at most, so a kernel would gain nothing.
_TRIVIAL_DERIVATIVES = (
    "add",
    "subtract",
    "negative",
    "copy",
    "transfer",
    "sign",
    "floor",
    "ceil",
    "rint",
    "floor_divide",
)


def _imported_lazily(module: str, name: str) -> Callable[..., Any]:
    """Return a function that calls `eager.<module>.<name>`. Its first call imports that module and the compiler."""
    found: list[Callable[..., Any]] = []

    def call(*args: object, **attrs: object) -> Any:
        if not found:
            found.append(getattr(importlib.import_module(f"minigrad.eager.{module}"), name))
        return found[0](*args, **attrs)

    return call


def _route(op: Primitive, module: str, name: str, suits: Callable[..., bool], min_size: int = LARGE) -> None:
    """Register the function `name` of `module` as the op's forward pass, and `<name>_vjp` as its backward pass.

    They get the calls whose first input has at least `min_size` elements, and for which `suits` returns true.
    """
    forward, backward = (partial(_imported_lazily(module, each), op) for each in (name, f"{name}_vjp"))
    COMPILED_KERNELS[op] = CompiledKernel(forward, backward, min_size, suits)


def _always(*inputs: Tensor, **attrs: object) -> bool:
    return True


def _suits_a_softmax(x: Tensor, axis: int) -> bool:
    return axis == x.ndim - 1 and LEAST_CLASSES <= x.shape[axis] <= MOST_CLASSES


def _has_a_fixed_width(x: Tensor, weight: Tensor, *bias: Tensor, **attrs: object) -> bool:
    """Return whether the weight is a parameter, or a leaf that is trained like one, and so will keep its shape.

    A kernel serves a single width, and any other tensor may have a new width in each training step. A third of a
    parameter counts too, since multi-head attention keeps its three projections in one parameter.
    """
    owner = owner_of(weight)
    is_parameter = isinstance(owner, Parameter) or (owner.requires_grad and node_of(owner) is None)
    return is_parameter and owner.size in (weight.size, 3 * weight.size)


def _are_square_images(x: Tensor, *weights: Tensor, **attrs: object) -> bool:
    """Return whether `x` is a batch of square images of a moderate size.

    A kernel serves a single size of image. Sequences, and pictures not cropped to a square, come in many sizes.
    """
    return x.ndim == 4 and LEAST_SIDE <= x.shape[2] == x.shape[3] <= LARGEST_SIDE


def _suits_a_channel_norm(x: Tensor, *weights: Tensor, **attrs: object) -> bool:
    """Return whether each channel of an example has many values, since NumPy works on a few numbers for each."""
    return _are_square_images(x) or (x.size >= MANY_ELEMENTS and math.prod(x.shape[2:]) >= LEAST_PLANE)


def _is_a_small_2d_window(window: Window) -> bool:
    return len(window.kernel) == 2 and math.prod(window.kernel) <= LARGEST_WINDOW


def _suits_a_pool(x: Tensor, window: Window, **attrs: object) -> bool:
    return _are_square_images(x) and _is_a_small_2d_window(window)


def _suits_a_convolution(x: Tensor, weight: Tensor, *bias: Tensor, window: Window, **attrs: object) -> bool:
    if not (_are_square_images(x) and _is_a_small_2d_window(window) and weight.size <= LARGEST_WEIGHT):
        return False
    # An input with few channels may still have a large output, so count the channels on the wider side.
    pixels = x.size // x.shape[1]
    return pixels * max(x.shape[1], *weight.shape[:2]) >= LARGE


def _suits_a_linear_layer(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    """Return whether the layer is large, and has a parameter as its weight.

    NumPy's matrix product is nearly as quick as the kernel. But its threads keep spinning afterwards, and take the
    cores away from the kernels of other layers.
    """
    least_vectors = LEAST_VECTORS // 2 if x.shape[1] >= FLATTENED_IMAGE else LEAST_VECTORS
    is_large = len(x) >= least_vectors and len(x) * weight.size >= LARGE_PRODUCT
    return is_large and weight.size <= LARGEST_WEIGHT and _has_a_fixed_width(x, weight)


def _suits_attention(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, drops: bool = False, **attrs: object) -> bool:
    """Return whether the call is large and simple enough. The kernel has no dropout, and no gradient for a mask."""
    if drops or len(masks) > 2 or any(mask.requires_grad for mask in masks):
        return False
    if q.ndim not in (3, 4) or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return False
    # The scores take `q.size * k.shape[-2]` multiplications. A quarter of a plain product's limit is enough for them.
    is_large = q.shape[-2] >= LEAST_QUERIES and 4 * q.size * k.shape[-2] >= LARGE_PRODUCT
    return is_large and max(q.shape[-1], v.shape[-1]) <= LARGEST_HEAD


def _suits_a_recurrence(*inputs: Tensor, states: int, **attrs: object) -> bool:
    """Return whether the weights are small enough. The layer has already checked that the call is large enough."""
    weights = inputs[2 + states :]  # they follow the sequence, the mask of its real steps, and the initial states
    return sum(weight.size for weight in weights) <= LARGEST_WEIGHT


for _op in (GELU, TANH_GELU):
    _route(_op, "elements", "composite", _always)
for _op in (GAUSSIAN, NEXT_AFTER):
    _route(_op, "elements", "composite", _always, MANY_ELEMENTS)
_route(FUSED, "elements", "fused", _always)
for _op in (SOFTMAX, LOG_SOFTMAX):
    _route(_op, "layers", "softmax", _suits_a_softmax, MANY_ELEMENTS)
for _op in (LAYER_NORM, RMS_NORM):
    _route(_op, "layers", "on_last_axes", _has_a_fixed_width)
for _op in (MAX_POOL, SUM_POOL):
    _route(_op, "layers", "on_last_axes", _suits_a_pool)
for _op in (CONVOLUTION, TRANSPOSED_CONVOLUTION):
    _route(_op, "layers", "weighted", _suits_a_convolution, min_size=1024)
for _op in (CHANNEL_NORM, GROUP_NORM):
    _route(_op, "channel_norms", "normalise", _suits_a_channel_norm)
for _op in (ATTENTION, MASKED_ATTENTION):
    _route(_op, "attention", "attend", _suits_attention, min_size=1024)
_route(LINEAR, "layers", "weighted", _suits_a_linear_layer, min_size=2048)
_route(RECURRENCE, "recurrence", "recur", _suits_a_recurrence, min_size=0)

# Any op of these families has a kernel, which `compute` in `core/arrays.py` tries if an input has `MANY_ELEMENTS`.
for _family, _module, _name in (
    (families.ELEMENTWISE, "elements", "primitive"),
    (families.CHECK, "elements", "checked_copy"),
    (families.REDUCTION, "along_axes", "reduction"),
    (families.CUMULATIVE, "along_axes", "running_total"),
    (families.GATHER, "indexed", "gather"),
    (families.SCATTER, "indexed", "scatter"),
    (families.SORT, "selection", "first_ranks"),
    (families.FOURIER, "fourier", "transform"),
):
    _family.kernels["eager"] = _imported_lazily(_module, _name)
arrays.compiled_copy = _imported_lazily("strided", "copy_into")

# The derivative rule of an element-wise op is several such ops, so it gets one kernel for them all.
for _op in list(PRIMITIVES.values()):
    if _op.family is families.ELEMENTWISE and _op.vjp and _op.name not in _TRIVIAL_DERIVATIVES:
        COMPILED_KERNELS[_op] = CompiledKernel(
            None, partial(_imported_lazily("elements", "composite_vjp"), _op), MANY_ELEMENTS
        )

# `numpy_kernels/updates.py` looks up this name to compile the update of a large parameter.
register("large_update", "numpy", _imported_lazily("updates", "job_for"))
# `single_updates` imports `minigrad.optim`, which should load only when it is used.
ON_DEMAND["update_elements"] = "minigrad.eager.single_updates"

"""minigrad: automatic differentiation, neural networks and optimizers, with a compiled training step."""

import importlib as _importlib
import typing as _typing

import numpy as _numpy

from minigrad import linalg, nn, random, tree
from minigrad.autodiff.custom import custom_op
from minigrad.autodiff.gradients import GradAdaptor, Gradients, GradientsParams, MultiGradientsParams
from minigrad.core.device import Device, devices
from minigrad.core.dtypes import bool_, float32, float64, int32, int64
from minigrad.core.errors import AnomalyError, CheckpointError, DeviceError, DTypeError, JitError, ShapeError, TapeError
from minigrad.core.modes import no_grad
from minigrad.core.tensors import Tensor
from minigrad.ops import interop as _interop
from minigrad.ops.arithmetic import (
    add,
    divide,
    floor_divide,
    multiply,
    negative,
    reciprocal,
    remainder,
    square,
    subtract,
)
from minigrad.ops.arranging import flip, pad, repeat, roll, split, tile
from minigrad.ops.creation import (
    arange,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from minigrad.ops.cumulative import cumprod, cumsum, prod
from minigrad.ops.einstein import einsum
from minigrad.ops.functions import (
    abs,
    ceil,
    clip,
    cos,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    power,
    relu,
    sigmoid,
    sign,
    sin,
    sqrt,
    tan,
    tanh,
)
from minigrad.ops.joining import concatenate, stack
from minigrad.ops.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from minigrad.ops.picking import diag, diagonal, sort, take, take_along_axis, top_k, trace, tril, triu
from minigrad.ops.products import dot, matmul, outer, tensordot
from minigrad.ops.reductions import all, any, argmax, argmin, argsort, logsumexp, max, mean, min, std, sum, var
from minigrad.ops.special import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cosh,
    erf,
    exp2,
    hypot,
    logaddexp,
    round,
    sinh,
)
from minigrad.ops.views import broadcast_to, expand_dims, moveaxis, ravel, reshape, squeeze, swapaxes, transpose
from minigrad.random import seed
from minigrad.transforms.batching import vmap
from minigrad.transforms.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp
from minigrad.transforms.substitution import functional_call

if _typing.TYPE_CHECKING:
    from minigrad import data, explain, optim, parallel, testing
    from minigrad.capture.jitted import jit
    from minigrad.checkpoint import load_checkpoint, save_checkpoint
    from minigrad.explain import detect_anomaly, diagnose, draw, summary

__version__ = "0.1.0"

__all__ = [
    "AnomalyError",
    "CheckpointError",
    "DTypeError",
    "Device",
    "DeviceError",
    "GradAdaptor",
    "Gradients",
    "GradientsParams",
    "JitError",
    "MultiGradientsParams",
    "ShapeError",
    "TapeError",
    "Tensor",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bool_",
    "broadcast_to",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "custom_op",
    "data",
    "detect_anomaly",
    "devices",
    "diag",
    "diagnose",
    "diagonal",
    "divide",
    "dot",
    "draw",
    "einsum",
    "equal",
    "erf",
    "exp",
    "exp2",
    "expand_dims",
    "explain",
    "expm1",
    "eye",
    "flip",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "functional_call",
    "grad",
    "greater",
    "greater_equal",
    "hessian",
    "hypot",
    "int32",
    "int64",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "jit",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load_checkpoint",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nn",
    "no_grad",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "pad",
    "parallel",
    "power",
    "prod",
    "random",
    "ravel",
    "reciprocal",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "roll",
    "round",
    "save_checkpoint",
    "seed",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "summary",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensor",
    "tensordot",
    "testing",
    "tile",
    "top_k",
    "trace",
    "transpose",
    "tree",
    "tril",
    "triu",
    "value_and_grad",
    "var",
    "vjp",
    "vmap",
    "where",
    "zeros",
    "zeros_like",
]

_interop.stand_in_for_numpy(
    {name: globals().get(name) for name in __all__} | {"amax": max, "amin": min, "around": round}
)
_interop.stand_in_for_numpy({name: getattr(linalg, name) for name in linalg.__all__}, _numpy.linalg)

# These load on first use, which halves the time of `import minigrad`.
_ON_DEMAND = {
    **dict.fromkeys(["data", "explain", "optim", "parallel", "testing"]),
    **dict.fromkeys(["detect_anomaly", "diagnose", "draw", "summary"], "explain"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "checkpoint"),
    "jit": "capture.jitted",
}


def _load(module: str) -> _typing.Any:
    return _importlib.import_module(f"minigrad.{module}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
        globals()[name] = getattr(_load(_ON_DEMAND[name]), name) if _ON_DEMAND[name] else _load(name)
        return globals()[name]


nn.module.ON_FAILURE.append(lambda *failure: _load("explain.layer_errors").name_the_layer(*failure))

"""The complex version of each op that has one. All but a few are derived from the real op by its kind.

- A *linear* op, such as a sum or a reshape, acts on each part by itself: `f(a + bi) = f(a) + f(b) i`.
- A *bilinear* op is a product, such as `matmul`. It multiplies out as numbers do:
  `f(a + bi, c + di) = f(a, c) - f(b, d) + (f(a, d) + f(b, c)) i`.
- The element-wise functions in `formulas.py` are neither, and have a formula each.

To give another linear or bilinear op a complex version, add its name to a list below.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from minigrad.complex_values import formulas
from minigrad.complex_values.pairs import Complex, as_complex, is_complex, parts, promoted_parts
from minigrad.core import DType, DTypeLike, Tensor, trees
from minigrad.core.errors import DTypeError
from minigrad.ops import array_api, creation, einstein_summation, products
from minigrad.ops.complex_operands import COMPLEX_VERSIONS, on_complex
from minigrad.ops.operands import TensorLike, promote
from minigrad.porting.hooks import advised

# These ops are linear in their first argument.
_LINEAR = [
    *("broadcast_to", "expand_dims", "matrix_transpose", "moveaxis", "ravel", "reshape", "squeeze", "swapaxes"),
    *("transpose", "flip", "repeat", "roll", "tile", "dynamic_slice", "take", "take_along_axis"),
    *("array_split", "column_stack", "concatenate", "hstack", "split", "stack", "unstack", "vstack"),
    *("diag", "diagonal", "trace", "tril", "triu", "cumsum", "cumulative_sum", "mean", "sum", "trapezoid"),
    *("empty_like", "positive", "zeros_like"),
]
# These ops are linear in several arguments together.
_LINEAR_IN = {
    "diff": ("a", "prepend", "append"),
    "dynamic_update_slice": ("x", "update"),
    "full_like": ("a", "fill_value"),
    "pad": ("array", "constant_values"),
    "where": ("x", "y"),
}
# These ops are linear in their first argument, and in their second.
_BILINEAR = ["convolve", "cross", "dot", "kron", "matmul", "outer", "tensordot"]
# These ops have a function of the same name in `formulas.py`.
_BY_FORMULA = [
    *("add", "subtract", "multiply", "divide", "power", "negative", "reciprocal", "square", "conj"),
    *("exp", "log", "sqrt", "equal", "not_equal", "isfinite", "isinf"),
]
# These ops catch `ComplexOperandError` themselves. Either the operators of tensors call them directly, or they are so
# quick that a wrapper would slow them down.
_CATCH_FOR_THEMSELVES = {
    *("add", "subtract", "multiply", "divide", "power", "negative", "reciprocal", "square", "equal", "not_equal"),
    *("abs", "exp", "log", "sqrt", "where", "dot", "matmul", "asarray", "ravel", "reshape", "swapaxes"),
}

_signature = functools.cache(inspect.signature)


def _dtype_of_parts(name: str, dtype: DTypeLike) -> DType:
    """Return float32 for complex64, and float64 for complex128. A real `dtype` would lose half of each value."""
    if np.dtype(dtype).kind != "c":
        raise DTypeError(f"{name} would drop the imaginary part to give {np.dtype(dtype)}.", "Use z.real or abs(z).")
    return np.finfo(dtype).dtype


def _refuse_leaf(requires_grad: bool) -> None:
    if requires_grad:
        raise DTypeError(
            "Only a real tensor can be a leaf that requires a gradient.",
            "Make one for each part, and join them with mg.complex(real, imag).",
        )


def _linear(function: Callable[..., Any], linear_in: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on the real parts of the arguments named in `linear_in`, and then on their imaginary parts."""
    name, signature = function.__name__, _signature(function)
    try:
        calls = signature.bind(*args, **kwargs), signature.bind(*args, **kwargs)
    except TypeError:
        function(*args, **kwargs)  # this raises a better error, with a porting hint for `dim=`
        raise
    for parameter, value in list(calls[0].arguments.items()):
        if value is None:
            continue
        if parameter in linear_in:
            if isinstance(value, Iterator):  # the real op has used it up
                raise TypeError(f"{name} takes complex values in a list or a tuple, not in an iterator.")
            calls[0].arguments[parameter], calls[1].arguments[parameter] = parts(value)
        elif parameter == "dtype":
            calls[0].arguments[parameter] = calls[1].arguments[parameter] = _dtype_of_parts(name, value)
        elif parameter == "requires_grad":
            _refuse_leaf(value)
    real, imag = (function(*call.args, **call.kwargs) for call in calls)
    return trees.map(_pair_of_results, real, imag)


def _pair_of_results(real: Tensor, imag: Tensor) -> Complex:
    # The two results may be integers, if the operand was real and only `dtype` or a fill value was complex.
    return Complex(*promote(real, imag, floating=True))


def _on_each(function: Callable[..., Any], *operands: TensorLike) -> Any:
    """Call a linear function that takes any number of operands, and returns one result for each."""
    results = [Complex(*function(*parts(as_complex(x)))) if is_complex(x) else function(x) for x in operands]
    return results[0] if len(results) == 1 else tuple(results)


def _with_common_dtype(*operands: TensorLike) -> list[Any]:
    """Return the operands with parts of one dtype. A real operand stays real, which halves the products."""
    found = promoted_parts(*operands)
    return [Complex(real, imag) if is_complex(x) else real for x, real, imag in zip(operands, found[::2], found[1::2])]


def _bilinear(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Complex:
    """Multiply out the product `function` of two operands, of which at least one is complex."""
    call = _signature(function).bind(*args, **kwargs)
    z, w = _with_common_dtype(*call.args[:2])

    def product(left: Tensor, right: Tensor) -> Tensor:
        return function(left, right, *call.args[2:], **call.kwargs)

    if isinstance(z, Tensor):
        return Complex(product(z, w.real), product(z, w.imag))
    if isinstance(w, Tensor):
        return Complex(product(z.real, w), product(z.imag, w))
    return Complex(product(z.real, w.real) - product(z.imag, w.imag), product(z.real, w.imag) + product(z.imag, w.real))


def _einsum(subscripts: str, *operands: TensorLike, optimize: object = True) -> Any:
    # `contract` uses only linear methods and products of two operands, so it works on complex values as it is.
    return einstein_summation.contract(subscripts, _with_common_dtype(*operands))


def _vecdot(x1: TensorLike, x2: TensorLike, *, axis: int = -1) -> Complex:
    # As in NumPy, the first operand is conjugated, so that `vecdot(z, z)` is the squared length of `z`.
    return _bilinear(products.vecdot, formulas.conj(x1) if is_complex(x1) else x1, x2, axis=axis)


def _asarray(obj: TensorLike, dtype: DTypeLike | None = None, *, device: Any = None, copy: bool | None = None) -> Any:
    if not isinstance(obj, Complex) and copy is None:
        copy = True  # or the real part could be the very tensor that was given
    z = _linear(creation.asarray, ("obj",), obj, dtype, device=device, copy=copy)
    return obj if isinstance(obj, Complex) and z.real is obj.real else z


def _array(
    object: TensorLike, dtype: Any = None, *, device: Any = None, copy: bool | None = True, requires_grad: bool = False
) -> Any:
    _refuse_leaf(requires_grad)
    return _asarray(object, dtype, device=device, copy=copy)


def _astype(x: TensorLike, dtype: DTypeLike, *, copy: bool = True, device: Any = None) -> Any:
    return _asarray(x, dtype, device=device, copy=copy or None)


def _result_type(*operands: Any) -> DType:
    def real_part(x: Any) -> Any:
        if isinstance(x, (np.dtype, type, str)):
            return np.empty(0, x).real.dtype
        return parts(x)[0]

    return np.result_type(array_api.result_type(*map(real_part, operands), 0.0), np.complex64)


def _ones_like(a: TensorLike, *args: Any, **kwargs: Any) -> Complex:
    return _linear(creation.full_like, _LINEAR_IN["full_like"], a, 1, *args, **kwargs)


COMPLEX_VERSIONS.update(
    {name: getattr(formulas, name) for name in _BY_FORMULA},
    abs=formulas.absolute,
    real=lambda val: as_complex(val).real,
    imag=lambda val: as_complex(val).imag,
    asarray=_asarray,
    array=_array,
    astype=_astype,
    result_type=_result_type,
    einsum=_einsum,
    vecdot=_vecdot,
    ones_like=_ones_like,
)


def extend(public: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Derive the complex versions of minigrad's `public` ops, and return the functions that replace some of those.

    A replacement calls the real op, and turns to the complex version if that raises `ComplexOperandError`. Many of the
    ops have a wrapper already, for porting hints, and the new one takes its place. The methods of tensors, and the
    calls inside minigrad, keep using the real ops directly.
    """
    for name in [*_LINEAR, *_LINEAR_IN]:
        first_parameter = inspect.unwrap(public[name]).__code__.co_varnames[0]
        COMPLEX_VERSIONS[name] = functools.partial(_linear, public[name], _LINEAR_IN.get(name, (first_parameter,)))
    for name in ("atleast_1d", "atleast_2d", "atleast_3d"):
        COMPLEX_VERSIONS[name] = functools.partial(_on_each, public[name])
    for name in _BILINEAR:
        COMPLEX_VERSIONS[name] = functools.partial(_bilinear, public[name])

    replacements = {}
    for name in COMPLEX_VERSIONS.keys() - _CATCH_FOR_THEMSELVES:
        replacement = advised(inspect.unwrap(public[name]), functools.partial(on_complex, name))
        replacement.__module__ = "minigrad"  # this is where pickle looks for the function
        replacements[id(public[name])] = replacement
    return {name: replacements[id(op)] for name, op in public.items() if id(op) in replacements}

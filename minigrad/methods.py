"""Tensor's methods. Most are ops, so they are attached last, once every op is there."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.autodiff.backward import backward
from minigrad.autodiff.gradient_maps import Gradients
from minigrad.core import AbstractArray, Device, DeviceLike, Tensor, current, host_only, no_grad, note_change, wrap
from minigrad.core.arrays import to_host
from minigrad.core.attached import Attached
from minigrad.core.dtypes import DTypeLike, as_dtype
from minigrad.core.errors import DTypeError, ShapeError, TapeError
from minigrad.core.id_maps import PICKLE_MEMO, note_copy
from minigrad.core.slots import (
    array_of,
    is_scalar,
    name_of,
    needs_grad,
    node_of,
    set_name,
    set_needs_grad,
    set_result,
    set_scalar,
)
from minigrad.ops import (
    arithmetic,
    array_api,
    basics,
    copies,
    cumulative,
    diagonals,
    exponentials,
    indexing,
    interop,
    logic,
    ordering,
    piecewise,
    products,
    reductions,
    repeats,
    shifts,
    special,
    taking,
    trigonometry,
    views,
    writes,
)
from minigrad.ops.at import Updater
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.porting.hooks import advise_on_attributes, advised


def _reflected(op: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: op(other, self)


def _traits(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.id, x.dtype.name, x.device, x.requires_grad and node_of(x) is None, name_of(x), is_scalar(x)


def _twin(values: TensorLike, memo: dict[Any, Any], kind: type[Tensor], *traits: Any) -> Tensor:
    """What a deep copy or a pickle makes of a tensor: a leaf with a fresh id and memory of its own."""
    old_id, dtype, device, requires_grad, name, acts_as_number = traits
    twin = object.__new__(kind)
    Tensor.__init__(twin, values, dtype, device, requires_grad)
    note_copy(old_id, twin.id, memo)
    return set_scalar(set_name(twin, name), acts_as_number)


class Methods:
    def __init__(
        self: Any,
        data: TensorLike,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool = False,
    ) -> None:
        dtype = None if dtype is None else as_dtype(dtype)
        device = None if device is None else Device(device)
        with no_grad() if isinstance(data, Tensor) else nullcontext():
            source = as_tensor(data, dtype, device)
            source = copies.to(source, device or source.device)
            if source is data:
                source = copies.copy(source)
        if source.requires_grad:
            raise TapeError("A new tensor would lose the gradients of those in this list.", "Use mg.stack.")
        current().made(wrap(array_of(source), source.device, blank=self))
        set_result(self, False).requires_grad = requires_grad

    @property
    def requires_grad(self: Any) -> bool:
        """Whether gradients flow to this tensor. It can be set on a leaf."""
        return needs_grad(self)

    @requires_grad.setter
    def requires_grad(self: Any, value: bool) -> None:
        if bool(value) == needs_grad(self):
            return
        if node_of(self) is not None:
            raise TapeError("requires_grad can be set only on a leaf, and this is a result.", "Use .detach().")
        if self.dtype.kind != "f":
            raise DTypeError(f"Only floats have gradients, not {self.dtype}.", "Write 1.0 for 1, or pass a dtype.")
        set_needs_grad(self, bool(value))
        note_change()

    def backward(
        self: Any,
        seed: TensorLike | None = None,
        *,
        keep: Tensor | Iterable[Tensor] = (),
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> Gradients:
        """The gradients of this tensor for every leaf it depends on, and for the results in `keep`.

        A non-scalar needs `seed`, the gradient to start from. The tape is freed unless
        `retain_graph` is set, or `create_graph`, which makes the gradients differentiable in turn.
        """
        return backward(self, seed, [keep] if isinstance(keep, Tensor) else keep, retain_graph, create_graph)

    def detach(self: Any) -> Tensor:
        """A copy that is off the tape."""
        return Tensor(self)

    def numpy(self: Any) -> np.ndarray:
        """A copy of the values, as a NumPy array."""
        host_only(
            "reading a tensor's value (.item(), .numpy(), `if t > 0`), since it differs from call to call",
            "Return the tensor and read it outside. Choose with mg.where or mg.cond, and write & and | for and and or.",
        )
        return to_host(array_of(self))

    def item(self: Any) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number.",
                "Reduce it first (.sum(), .any(), .all()), or use .tolist().",
            )
        return self.numpy().item()

    def tolist(self: Any) -> Any:
        return self.numpy().tolist()

    def __bool__(self: Any) -> bool:
        return bool(self.item())

    def __float__(self: Any) -> float:
        return float(self.item())

    def __int__(self: Any) -> int:
        return int(self.item())

    def __complex__(self: Any) -> complex:
        return complex(self.item())

    def __index__(self: Any) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"Only a 0-d integer tensor is an index, not {self.dtype} of shape {self.shape}.")
        host_only(
            "reading a tensor's value as a Python int, since it differs from call to call",
            "Index a tensor with it, rather than a list or an array. A slice needs a fixed size: x[i : i + n].",
        )
        return operator.index(self.item())

    def __len__(self: Any) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length and no rows. Use .item() for its value.")
        return self.shape[0]

    def __iter__(self: Any) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: Any, value: TensorLike) -> bool:
        return bool((self == value).any())

    def __format__(self: Any, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self: Any) -> str:
        if not current().values_known or isinstance(array_of(self), AbstractArray):
            return f"tensor(<recorded by mg.jit or mg.vmap>, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype.name not in ("float32", "int64", "bool"):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device='{self.device}'")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __deepcopy__(self: Any, memo: dict[Any, Any] | None = None) -> Any:
        return _twin(self, {} if memo is None else memo, *_traits(self))

    def __copy__(self: Any) -> Any:
        return self.__deepcopy__()

    def __reduce__(self: Any) -> tuple[Any, ...]:
        host_only("pickling a tensor", "Return it, and pickle it outside the function.")
        return _twin, (self.numpy(), PICKLE_MEMO, *_traits(self))

    def __eq__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return logic.equal(self, other) if interop.is_numeric(other) else NotImplemented

    def __ne__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return logic.not_equal(self, other) if interop.is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    # The rest is a table: every method below is the function of the same name.
    __add__, __radd__ = basics.add, _reflected(basics.add)
    __sub__, __rsub__ = arithmetic.subtract, _reflected(arithmetic.subtract)
    __mul__, __rmul__ = basics.multiply, _reflected(basics.multiply)
    __truediv__, __rtruediv__ = arithmetic.divide, _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = arithmetic.floor_divide, _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = arithmetic.remainder, _reflected(arithmetic.remainder)
    __pow__, __rpow__ = arithmetic.power, _reflected(arithmetic.power)
    __matmul__, __rmatmul__ = products.matmul, _reflected(products.matmul)
    __and__, __rand__ = logic.bitwise_and, _reflected(logic.bitwise_and)
    __or__, __ror__ = logic.bitwise_or, _reflected(logic.bitwise_or)
    __xor__, __rxor__ = logic.bitwise_xor, _reflected(logic.bitwise_xor)
    __lshift__, __rlshift__ = shifts.bitwise_left_shift, _reflected(shifts.bitwise_left_shift)
    __rshift__, __rrshift__ = shifts.bitwise_right_shift, _reflected(shifts.bitwise_right_shift)
    __lt__, __le__, __gt__, __ge__ = logic.less, logic.less_equal, logic.greater, logic.greater_equal
    __neg__, __pos__, __abs__, __invert__ = arithmetic.negative, copies.copy, piecewise.abs, logic.invert

    __iadd__, __isub__ = writes.augmented(basics.add), writes.augmented(arithmetic.subtract)
    __imul__, __itruediv__ = writes.augmented(basics.multiply), writes.augmented(arithmetic.divide)
    __ifloordiv__, __imod__ = writes.augmented(arithmetic.floor_divide), writes.augmented(arithmetic.remainder)
    __ipow__, __imatmul__ = writes.augmented(arithmetic.power), writes.augmented(products.matmul)
    __iand__, __ior__ = writes.augmented(logic.bitwise_and), writes.augmented(logic.bitwise_or)
    __ixor__ = writes.augmented(logic.bitwise_xor)
    __ilshift__, __irshift__ = writes.augmented(shifts.bitwise_left_shift), writes.augmented(shifts.bitwise_right_shift)
    __getitem__, __setitem__, assign = indexing.getitem, writes.setitem, writes.assign
    __array__, __array_ufunc__, __array_function__ = interop.to_array, interop.call_ufunc, interop.call_function

    astype, to, copy = copies.astype, advised(copies.to), copies.copy
    abs, sign, square, sqrt = piecewise.abs, piecewise.sign, arithmetic.square, arithmetic.sqrt
    exp, log, sin, cos = exponentials.exp, exponentials.log, trigonometry.sin, trigonometry.cos
    tanh, sigmoid, relu, clip = trigonometry.tanh, exponentials.sigmoid, piecewise.relu, piecewise.clip
    sum, mean, var, std = reductions.sum, reductions.mean, reductions.var, reductions.std
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    any, all, argsort = reductions.any, reductions.all, ordering.argsort
    reshape, transpose, flatten = views.reshape_method, views.transpose_method, views.flatten
    ravel, squeeze, swapaxes = views.ravel, views.squeeze, views.swapaxes
    prod, cumsum, cumprod, dot = cumulative.prod, cumulative.cumsum, cumulative.cumprod, products.dot
    take, repeat, diagonal, trace = taking.take, repeats.repeat, diagonals.diagonal, diagonals.trace
    log1p, expm1, erf = exponentials.log1p, exponentials.expm1, special.erf
    round, floor, ceil = piecewise.round, piecewise.floor, piecewise.ceil
    __dlpack__, __dlpack_device__ = interop.to_dlpack, interop.dlpack_device
    conj = conjugate = array_api.conj
    __array_namespace__, to_device, nonzero = array_api.namespace, copies.to_device, logic.nonzero

    @property
    def at(self: Any) -> Updater:
        """`x.at[key].set(v)`, `add`, `multiply`, `max` and `min`: changed copies, differentiable in `x` and `v`."""
        return Updater(self)

    @property
    def T(self: Any) -> Tensor:
        """The axes in reverse order."""
        return views.transpose(self)

    @property
    def mT(self: Any) -> Tensor:
        """The last two axes swapped."""
        return views.swapaxes(self, -1, -2)


for _name, _member in vars(Methods).items():
    if _name not in ("__module__", "__doc__", "__dict__", "__weakref__"):
        setattr(Attached, _name, _member)
    if inspect.isfunction(_member) and _member.__qualname__.startswith("Methods."):
        _member.__qualname__ = f"Tensor.{_name}"  # as Python's own errors will name it

advise_on_attributes(Tensor, "tensor")
advise_on_attributes(Updater, "at")

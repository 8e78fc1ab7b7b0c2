"""The tensor: an array, the device it lives on, an id, and its place on the tape."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import numpy as np

from minigrad.autodiff import tape
from minigrad.autodiff.gradients import Gradients
from minigrad.core.arrays import to_host
from minigrad.core.device import Array, Device, DeviceLike
from minigrad.core.dtypes import DType, DTypeLike, as_dtype
from minigrad.core.errors import DTypeError, ShapeError, TapeError
from minigrad.core.modes import NoValues, Tracked, mode, no_grad, refuse_in_jit
from minigrad.core.primitive import Node
from minigrad.ops import (
    arithmetic,
    arranging,
    changed_copies,
    copies,
    cumulative,
    functions,
    indexing,
    interop,
    logic,
    picking,
    products,
    reductions,
    special,
    views,
    writes,
)
from minigrad.ops.operands import TensorLike, as_tensor

# Gives ids, and dates in-place writes on the same scale.
tick = itertools.count(1).__next__


def _reflected(op: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: op(other, self)


def absent(advice: str) -> Any:
    """An attribute that users of other frameworks reach for: using it raises, with our way."""

    def refuse(*args: object) -> NoReturn:
        raise AttributeError(advice)

    return property(refuse, refuse)


GRADIENTS_ARE_VALUES = (
    "minigrad has no .grad and no zero_grad(): gradients are values, new from each backward pass. "
    "Write `grads = loss.backward()`, then read `grads[w]` or call `opt.step(lr, model, grads)`."
)


class Tensor:
    """An n-dimensional array that behaves as NumPy's and remembers how it was computed.

    >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()[x]
    tensor([2., 4.])
    """

    __slots__ = (
        "__weakref__",
        "_base",
        "_data",
        "_is_result",
        "_is_scalar",
        "_name",
        "_node",
        "_requires_grad",
        "_written_at",
        "device",
        "id",
    )
    id: int
    device: Device
    _data: Array
    _node: Node | None  # the op that made it, if that is on the tape
    _requires_grad: bool
    _base: Tensor | None  # for a view, the tensor that owns the memory
    _written_at: int  # the tick of the last in-place write
    _is_result: bool  # made by an op, rather than from data
    _is_scalar: bool  # see `operands.scalar`
    _name: str | None  # a path in a module, for messages

    def __init__(
        self,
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
        if source._requires_grad:
            raise TapeError("A new tensor would lose the gradients of those in this list.", "Use mg.stack.")
        wrap(source._data, source.device, self)
        self._is_result = False
        self.requires_grad = requires_grad

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def dtype(self) -> DType:
        return self._data.dtype

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor. It can be set on a leaf."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if bool(value) == self._requires_grad:
            return
        if self._node is not None:
            raise TapeError("requires_grad can be set only on a leaf, and this is a result.", "Use .detach().")
        if self.dtype.kind != "f":
            raise DTypeError(f"Only floats have gradients, not {self.dtype}.", "Write 1.0 for 1, or pass a dtype.")
        self._requires_grad = bool(value)
        Tracked._changes += 1

    @property
    def _owner(self) -> Tensor:
        return self if self._base is None else self._base

    def _describe(self) -> str:
        owner = self._owner
        return f"'{owner._name}'" if owner._name else f"tensor {owner.id} of shape {owner.shape}"

    def backward(
        self,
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
        return tape.backward(self, seed, [keep] if isinstance(keep, Tensor) else keep, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """A copy that is off the tape."""
        return Tensor(self)

    def numpy(self) -> np.ndarray:
        """A copy of the values, as a NumPy array."""
        refuse_in_jit(
            "reading a tensor's value (.item(), .numpy(), `if t > 0`), since it differs from call to call",
            "Return the tensor and read it outside, or choose with mg.where.",
        )
        return to_host(self._data)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number.",
                "Reduce it first (.sum(), .any(), .all()), or use .tolist().",
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"Only a 0-d integer tensor is an index, not {self.dtype} of shape {self.shape}.")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length and no rows. Use .item() for its value.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: TensorLike) -> bool:
        return bool((self == value).any())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if mode.recorder is not None or isinstance(self._data, NoValues):
            return f"tensor(<recorded by mg.jit or mg.vmap>, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype.name not in ("float32", "int64", "bool"):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device='{self.device}'")
        if self._requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __deepcopy__(self, memo: object = None) -> Self:
        twin = object.__new__(type(self))
        Tensor.__init__(twin, self, requires_grad=self._requires_grad and self._node is None)
        twin._name = self._name
        return twin

    def __copy__(self) -> Self:
        return self.__deepcopy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A tensor cannot be pickled: its id means nothing in another process. Use .numpy().")

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return logic.equal(self, other) if interop.is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return logic.not_equal(self, other) if interop.is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    # The rest is a table: every method below is the function of the same name.
    __add__, __radd__ = arithmetic.add, _reflected(arithmetic.add)
    __sub__, __rsub__ = arithmetic.subtract, _reflected(arithmetic.subtract)
    __mul__, __rmul__ = arithmetic.multiply, _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = arithmetic.divide, _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = arithmetic.floor_divide, _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = arithmetic.remainder, _reflected(arithmetic.remainder)
    __pow__, __rpow__ = functions.power, _reflected(functions.power)
    __matmul__, __rmatmul__ = products.matmul, _reflected(products.matmul)
    __and__, __rand__ = logic.bitwise_and, _reflected(logic.bitwise_and)
    __or__, __ror__ = logic.bitwise_or, _reflected(logic.bitwise_or)
    __xor__, __rxor__ = logic.bitwise_xor, _reflected(logic.bitwise_xor)
    __lt__, __le__, __gt__, __ge__ = logic.less, logic.less_equal, logic.greater, logic.greater_equal
    __neg__, __pos__, __abs__, __invert__ = arithmetic.negative, copies.copy, functions.abs, logic.invert

    __iadd__, __isub__ = writes.augmented(arithmetic.add), writes.augmented(arithmetic.subtract)
    __imul__, __itruediv__ = writes.augmented(arithmetic.multiply), writes.augmented(arithmetic.divide)
    __ifloordiv__, __imod__ = writes.augmented(arithmetic.floor_divide), writes.augmented(arithmetic.remainder)
    __ipow__, __imatmul__ = writes.augmented(functions.power), writes.augmented(products.matmul)
    __iand__, __ior__ = writes.augmented(logic.bitwise_and), writes.augmented(logic.bitwise_or)
    __ixor__ = writes.augmented(logic.bitwise_xor)
    __getitem__, __setitem__, assign = indexing.getitem, writes.setitem, writes.assign
    __array__, __array_ufunc__, __array_function__ = interop.to_array, interop.call_ufunc, interop.call_function

    astype, to, copy = copies.astype, copies.to, copies.copy
    abs, sign, square, sqrt = functions.abs, functions.sign, arithmetic.square, functions.sqrt
    exp, log, sin, cos = functions.exp, functions.log, functions.sin, functions.cos
    tanh, sigmoid, relu, clip = functions.tanh, functions.sigmoid, functions.relu, functions.clip
    sum, mean, var, std = reductions.sum, reductions.mean, reductions.var, reductions.std
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    any, all, argsort = reductions.any, reductions.all, reductions.argsort
    reshape, transpose, flatten = views.reshape_method, views.transpose_method, views.flatten
    ravel, squeeze, swapaxes = views.ravel, views.squeeze, views.swapaxes
    prod, cumsum, cumprod, round, dot = (
        cumulative.prod,
        cumulative.cumsum,
        cumulative.cumprod,
        special.round,
        products.dot,
    )
    take, repeat, diagonal, trace = picking.take, arranging.repeat, picking.diagonal, picking.trace
    log1p, expm1, erf, floor, ceil = functions.log1p, functions.expm1, special.erf, functions.floor, functions.ceil
    __dlpack__, __dlpack_device__ = interop.to_dlpack, interop.dlpack_device

    @property
    def at(self) -> changed_copies.Updater:
        """`x.at[key].set(v)` and `x.at[key].add(v)`: changed copies, differentiable in `x` and `v`."""
        return changed_copies.Updater(self)

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return views.transpose(self)

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return views.swapaxes(self, -1, -2)

    grad = zero_grad = absent(GRADIENTS_ARE_VALUES)
    view, permute = absent("Write x.reshape(...) for view."), absent("Write x.transpose(...) for permute.")
    unsqueeze = absent("Write x[:, None] or mg.expand_dims(x, axis) for unsqueeze.")
    numel = dim = absent("As in NumPy, x.size is the number of elements, x.ndim that of axes, and x.shape the sizes.")
    cpu = cuda = absent("Write x.to('cpu') or x.to('cuda'). x.numpy() works on any device.")
    double = long = absent("Write x.astype('float32'), x.astype('float64') or x.astype('int64').")
    sort = absent("A tensor is not sorted in place. Write x = mg.sort(x).")
    data = absent("A tensor has no .data. Read it with .numpy() or .detach(), and write it with .assign(value).")


def wrap(data: Array, device: Device, tensor: Tensor | None = None) -> Tensor:
    """A tensor around `data` itself, with no copy and no checks. It is a new one, unless a blank one is given."""
    if tensor is None:
        tensor = object.__new__(Tensor)
    tensor.id, tensor._data, tensor.device = tick(), data, device
    tensor._node = tensor._base = tensor._name = None
    tensor._requires_grad = tensor._is_scalar = False
    tensor._is_result = True
    tensor._written_at = 0
    return tensor

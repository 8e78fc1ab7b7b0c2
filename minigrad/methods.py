"""The methods and operators of `Tensor`.

Most of them call ops, and the ops import `Tensor`, so they cannot be defined in `core/tensors.py`. They are written
here in the class `Methods`, and the last lines of this file copy them onto `Attached`, the base class of `Tensor`.
In every method, `self` is a tensor.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.backward import backward
from minigrad.autodiff.gradient_maps import Gradients
from minigrad.core import (
    AbstractArray,
    Device,
    DeviceLike,
    Tensor,
    current,
    no_grad,
    note_change,
    refuse_while_tracing,
    wrap,
)
from minigrad.core.arrays import to_host
from minigrad.core.attached import Attached
from minigrad.core.dtypes import DTypeLike, as_dtype, get_default_dtype
from minigrad.core.errors import DTypeError, ShapeError, TapeError
from minigrad.core.id_maps import PICKLE_MEMO, note_copy
from minigrad.core.modes import definitions_only
from minigrad.core.recipes import Recipe, as_operand, recipe_of, set_recipe
from minigrad.core.slots import (
    array_of,
    is_weak_scalar,
    name_of,
    needs_grad,
    node_of,
    set_name,
    set_needs_grad,
    set_result,
    set_weak_scalar,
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
from minigrad.ops.operands import TensorLike, as_tensor, from_data
from minigrad.porting.hooks import advise_on_attributes, advised

# Merely making a tensor should not compile C or start threads.
_copy_without_kernels = definitions_only()(copies.copy)


def _reflected(op: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    """Return `op` with its operands swapped, for a method such as `__rsub__`, which Python calls for `2 - x`."""
    return lambda self, other: op(other, self)


def _traits(x: Tensor) -> tuple[Any, ...]:
    """Return all that `_twin` needs to copy `x`, apart from the values. Only a leaf's copy requires a gradient."""
    requires_grad = x.requires_grad and node_of(x) is None
    return type(x), x.id, x.dtype.name, x.device, requires_grad, name_of(x), is_weak_scalar(x)


def _twin(values: TensorLike, memo: dict[Any, Any], kind: type[Tensor], *traits: Any) -> Tensor:
    """Return a deep copy of a tensor: a leaf with a new id and memory of its own. Pickles name this function."""
    old_id, dtype, device, requires_grad, name, acts_as_number = traits
    new = object.__new__(kind)
    Tensor.__init__(new, values, dtype, device, requires_grad)
    note_copy(old_id, new.id, memo)  # lets an optimizer that is copied along follow the new id
    set_name(new, name)
    return set_weak_scalar(new, acts_as_number)


# In the methods below, `self` is always a `Tensor`. mypy allows only a base class of `Methods` as the type of `self`.
TensorSelf: TypeAlias = Any


class Methods:
    """The methods of `Tensor`. This class has no instances of its own."""

    def __init__(
        self: TensorSelf,
        data: TensorLike,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool = False,
    ) -> None:
        """Create a leaf tensor that holds a copy of `data`. `mg.tensor` is the usual way to call this.

        Args:
            data: A number, nested lists of numbers, an array or another tensor.
            dtype: The element type. By default an array or a tensor keeps its own, Python floats get
                `mg.get_default_dtype()`, and Python ints become int64.
            device: Where to store the values. By default they stay where `data` is, which for Python data is the CPU.
            requires_grad: Whether `backward` computes a gradient for this tensor. Only floats can have one.
        """
        dtype = None if dtype is None else as_dtype(dtype)
        device = None if device is None else Device(device)
        with no_grad() if isinstance(data, Tensor) else nullcontext():
            source = (as_tensor if isinstance(data, Tensor) else from_data)(data, dtype, device)
            source = copies.to(source, device or source.device)
            if source is data:
                source = _copy_without_kernels(source)
        if source.requires_grad:  # this can happen only if `data` is a list that holds tensors
            raise TapeError("A new tensor would lose the gradients of those in this list.", "Use mg.stack.")
        wrap(array_of(source), source.device, blank=self)  # fills in the fields of `self`
        current().note_tensor(self)  # a tracer keeps a list of the tensors that hold traced values
        set_result(self, False)
        self.requires_grad = requires_grad

    @property
    def requires_grad(self: TensorSelf) -> bool:
        """Whether gradients flow back to this tensor. It can be set only on a leaf, not on a result on the tape."""
        return needs_grad(self)

    @requires_grad.setter
    def requires_grad(self: TensorSelf, value: bool) -> None:
        if bool(value) == needs_grad(self):
            return
        if node_of(self) is not None:
            raise TapeError("requires_grad can be set only on a leaf, and this is a result.", "Use .detach().")
        if self.dtype.kind != "f":
            raise DTypeError(f"Only floats have gradients, not {self.dtype}.", "Write 1.0 for 1, or pass a dtype.")
        set_needs_grad(self, bool(value))
        note_change()  # makes `mg.jit` check its guards, since a compiled step depends on which tensors are trained

    def backward(
        self: TensorSelf,
        seed: TensorLike | None = None,
        *,
        keep: Tensor | Iterable[Tensor] = (),
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> Gradients:
        """Differentiate this tensor with respect to every leaf that it was computed from and that requires a gradient.

        The gradients are returned. They are not stored in the tensors, so there is nothing to zero between steps.

        Args:
            seed: The gradient to start from, with this tensor's shape. The result is then the gradient of
                `(self * seed).sum()`, with `seed` held constant. A tensor with one element needs no seed.
            keep: Intermediate results whose gradients should be returned too.
            retain_graph: Whether to keep the tape, so that `backward` can go through it again. By default it is freed.
            create_graph: Whether to record the backward pass itself on the tape, so that the gradients can be
                differentiated again. This also keeps the tape.

        Returns:
            A `Gradients` map, which is indexed by a tensor or by its id.

        Examples:
            >>> x = mg.tensor(2.0, requires_grad=True)
            >>> (x**3).backward()[x]
            tensor(12.)

            A second derivative:

            >>> slope = (x**4).backward(create_graph=True)[x]
            >>> slope.backward()[x]
            tensor(48.)
        """
        return backward(self, seed, [keep] if isinstance(keep, Tensor) else keep, retain_graph, create_graph)

    def detach(self: TensorSelf) -> Tensor:
        """Return a copy that is not on the tape, so that no gradient flows back through it.

        Examples:
            >>> x = mg.tensor(3.0, requires_grad=True)
            >>> (x * x.detach()).backward()[x]
            tensor(3.)
        """
        recipe = recipe_of(self)
        return set_recipe(Tensor(self), recipe and Recipe(Tensor, [as_operand(self, recipe)], recipe.work + self.size))

    def numpy(self: TensorSelf) -> np.ndarray:
        """Return a copy of the values as a NumPy array, from any device. No gradient flows through the copy."""
        refuse_while_tracing(
            "reading a tensor's value (.item(), .numpy(), `if t > 0`), since it differs from call to call",
            "Return the tensor and read it outside. Choose with mg.where or mg.cond, and write & and | for and and or.",
        )
        return to_host(array_of(self))

    def item(self: TensorSelf) -> Any:
        """Return the value of a tensor that has exactly one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number.",
                "Reduce it first (.sum(), .any(), .all()), or use .tolist().",
            )
        return self.numpy().item()

    def tolist(self: TensorSelf) -> Any:
        """Return the values as nested Python lists, or as one number if the tensor has no axes."""
        return self.numpy().tolist()

    def __bool__(self: TensorSelf) -> bool:
        return bool(self.item())

    def __float__(self: TensorSelf) -> float:
        return float(self.item())

    def __int__(self: TensorSelf) -> int:
        return int(self.item())

    def __complex__(self: TensorSelf) -> complex:
        return complex(self.item())

    def __index__(self: TensorSelf) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"Only a 0-d integer tensor is an index, not {self.dtype} of shape {self.shape}.")
        refuse_while_tracing(
            "reading a tensor's value as a Python int, since it differs from call to call",
            "Index a tensor with it, rather than a list or an array. A slice needs a fixed size: x[i : i + n].",
        )
        return operator.index(self.item())

    def __len__(self: TensorSelf) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length and no rows. Use .item() for its value.")
        return self.shape[0]

    def __iter__(self: TensorSelf) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: TensorSelf, value: TensorLike) -> bool:
        return bool((self == value).any())

    def __format__(self: TensorSelf, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self: TensorSelf) -> str:
        if not current().values_known or isinstance(array_of(self), AbstractArray):
            return f"tensor(<traced by mg.jit or mg.vmap>, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype.name not in (get_default_dtype().name, "int64", "bool"):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device='{self.device}'")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __deepcopy__(self: TensorSelf, memo: dict[Any, Any] | None = None) -> Any:
        return _twin(self, {} if memo is None else memo, *_traits(self))

    def __copy__(self: TensorSelf) -> Any:
        return self.__deepcopy__()

    def __reduce__(self: TensorSelf) -> tuple[object, ...]:
        refuse_while_tracing("pickling a tensor", "Return it, and pickle it outside the function.")
        return _twin, (self.numpy(), PICKLE_MEMO, *_traits(self))

    def __eq__(self: TensorSelf, other: Any) -> Tensor:  # type: ignore[override]
        return logic.equal(self, other) if interop.is_numeric(other) else NotImplemented

    def __ne__(self: TensorSelf, other: Any) -> Tensor:  # type: ignore[override]
        return logic.not_equal(self, other) if interop.is_numeric(other) else NotImplemented

    __hash__ = object.__hash__  # `==` compares elements, but as a dict key a tensor stands for itself

    # The rest is a table. Each method is a function from `ops/`, which takes the tensor as its first argument.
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

    # Augmented assignment such as `x += y`, indexing, and the protocols through which NumPy calls minigrad.
    __iadd__, __isub__ = writes.augmented(basics.add), writes.augmented(arithmetic.subtract)
    __imul__, __itruediv__ = writes.augmented(basics.multiply), writes.augmented(arithmetic.divide)
    __ifloordiv__, __imod__ = writes.augmented(arithmetic.floor_divide), writes.augmented(arithmetic.remainder)
    __ipow__, __imatmul__ = writes.augmented(arithmetic.power), writes.augmented(products.matmul)
    __iand__, __ior__ = writes.augmented(logic.bitwise_and), writes.augmented(logic.bitwise_or)
    __ixor__ = writes.augmented(logic.bitwise_xor)
    __ilshift__, __irshift__ = writes.augmented(shifts.bitwise_left_shift), writes.augmented(shifts.bitwise_right_shift)
    __getitem__, __setitem__, assign = indexing.getitem, writes.setitem, writes.assign
    __array__, __array_ufunc__, __array_function__ = interop.to_array, interop.call_ufunc, interop.call_function

    # The named methods: `x.sum(0)` is `mg.sum(x, 0)`.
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
    take, repeat, trace = taking.take, repeats.repeat, diagonals.trace
    diagonal = diagonals.diagonal  # type: ignore[has-type, unused-ignore]  # mypy may reach this before the decorator
    log1p, expm1, erf = exponentials.log1p, exponentials.expm1, special.erf
    round, floor, ceil = piecewise.round, piecewise.floor, piecewise.ceil
    __dlpack__, __dlpack_device__ = interop.to_dlpack, interop.dlpack_device
    conj = conjugate = array_api.conj
    __array_namespace__, to_device, nonzero = array_api.namespace, copies.to_device, logic.nonzero

    @property
    def at(self: TensorSelf) -> Updater:
        """Makes a copy in which some elements are changed: `x.at[key].set(v)`. The tensor `x` stays as it is.

        In place of `set`, there are also `add`, `multiply`, `max` and `min`. Unlike `x[key] = v`, all of them are
        differentiable with respect to both `x` and `v`.

        Examples:
            >>> mg.zeros(3).at[1].set(5)
            tensor([0., 5., 0.])
        """
        return Updater(self)

    @property
    def T(self: TensorSelf) -> Tensor:
        """The transpose: a view with all the axes in reverse order."""
        return views.transpose(self)

    @property
    def mT(self: TensorSelf) -> Tensor:
        """The matrix transpose: a view with the last two axes swapped, which transposes each matrix in a batch."""
        return views.swapaxes(self, -1, -2)


# Give `Tensor` the methods, by copying them onto its base class.
for _name, _member in vars(Methods).items():
    if _name not in ("__module__", "__doc__", "__dict__", "__weakref__"):
        setattr(Attached, _name, _member)
    if inspect.isfunction(_member) and _member.__qualname__.startswith("Methods."):
        _member.__qualname__ = f"Tensor.{_name}"  # Python's errors about wrong arguments show this name

# An attribute from another framework, such as `x.grad`, raises an error that says what to write in minigrad.
advise_on_attributes(Tensor, "tensor")
advise_on_attributes(Updater, "at")

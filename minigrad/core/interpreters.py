"""The stack of interpreters. `mg.jit`, `mg.vmap`, the observers and undo are each one, and nest by one rule:

the top one gets every op, and while it handles that, the ops that it applies go to those below.
Stateful code does not ask which are there. It calls `current()`, whose methods work in every mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from minigrad.core.arrays import receive, set_at
from minigrad.core.device import Array, Device, run_on
from minigrad.core.dispatch import apply
from minigrad.core.dtypes import DType
from minigrad.core.modes import mode, using
from minigrad.core.primitive import Primitive
from minigrad.core.tensors import Node, Tensor, wrap

R = TypeVar("R")


class EagerMode:
    """What an empty stack does."""

    values_known = True  # whether a tensor's values can be read
    observes_derivatives = False  # whether the ops inside a derivative must go through the stack one by one
    is_mapping = False  # whether a `vmap` is running
    is_followed = True  # whether the guards of `mg.jit` cover the Python that runs now
    trusts_python_state = True  # whether a loop's body may use Python state that cannot be watched
    started_at = 0  # a backward sweep cannot go through a node that is older than this tick

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        """A tensor of data that comes from Python."""
        array = np.asarray(array).astype(dtype, order="C")  # np.array would keep an unpickled copy of the dtype
        return wrap(array if device.kind == "cpu" else run_on(device, receive, array), device)

    def made(self, tensor: Tensor) -> Tensor:
        """Announce a tensor that has taken over an op's result."""
        return tensor

    def fixed_values(self, tensor: Tensor, action: str, cure: str) -> np.ndarray:
        """The values, for an action that compiled code can take only if they stay as they are."""
        return tensor.numpy()

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        """`a - b` for two integers whose values are not known, if that is."""
        return None

    def least(self, tensor: Tensor) -> float:
        """A number that no element of `tensor` is below, as far as that is known at no cost."""
        data = tensor._data
        return float(data.item()) if type(data) is np.ndarray and data.size == 1 else -math.inf

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        """Announce that eager mode would have a view of `base` here."""

    def sample(self, tensor: Tensor) -> Array:
        """Values that the tensor has in this call, for finding the shape of an op's result."""
        return tensor._data

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        run_on(target.device, set_at, target._data, [index._data for index in indices], values._data)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Called for each node of a backward sweep. It must return `derivative()`, the inputs' gradients."""
        return derivative()

    def as_one_event(self, function: Callable[..., R], *args: Any) -> R:
        """`function(*args)`, for a sweep or an update. `mg.jit` skips it where it knows the ops that it would apply."""
        return function(*args)

    def gave_nan(self, node: Node, places: Tensor) -> None:
        """Announce that a gradient gets NaN at `places`, since a zero has met the infinite slope of `node`."""

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """`draw(batch shape)`, with other numbers for each example that is being mapped over."""
        return draw(())

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> float | Tensor:
        """`compute(counter's value)`, asked anew on every call. `source` is the user's object that it consults."""
        return compute(0 if counter is None else int(counter._data))

    def host_only(self, action: str, cure: str) -> None:
        """Announce an action that only Python can take, and that compiled code could not repeat."""

    def note_custom_op(self) -> None:
        """Announce an op whose forward is the user's Python."""

    def for_compiled_code(self, compute: Callable[[int], float], source: object) -> Callable[[int], float]:
        """The `compute` of `from_host`, in the form in which compiled code is to call it."""
        return compute

    def note_assumption(self) -> None:
        """Announce a check whose failure sends the call back to eager mode."""

    def can_start_again(self) -> bool:
        """Whether all that the traced function has done so far could be taken back."""
        return False

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        """Announce that what happens next depends on `read(tensor)`, such as its id."""

    def changing(self, holder: object) -> None:
        """Announce that the attributes of `holder` are about to change."""


_EAGER_MODE = EagerMode()


class Interpreter:
    """A `with` block puts one on the stack. What it does not define of `EagerMode`'s, it leaves to the one below."""

    below: Interpreter | None = None

    def __enter__(self) -> Self:
        self.below, mode.interpreter = mode.interpreter, self
        return self

    def __exit__(self, *exception: object) -> None:
        mode.interpreter = self.below

    def __getattr__(self, name: str) -> Any:
        return getattr(self.below or _EAGER_MODE, name)

    def __call__(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        if primitive.is_inlined and self.looks_inside(inputs):
            return primitive.definition(*inputs, **attrs)
        try:
            mode.interpreter = self.below
            return self.apply(primitive, inputs, attrs)
        finally:
            mode.interpreter = self

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        return apply(primitive, *inputs, **attrs)

    def as_one_event(self, function: Callable[..., R], *args: Any) -> R:
        """It is not left to the interpreter below, since this one has to see the ops."""
        return function(*args)

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        """Whether it wants the single ops of a composite that has these inputs."""
        return False

    @property
    def rest(self) -> EagerMode:
        """The stack below this one."""
        return self.below or _EAGER_MODE  # type: ignore[return-value]


def current() -> EagerMode:
    return mode.interpreter or _EAGER_MODE


def host_only(action: str, cure: str) -> None:
    current().host_only(action, cure)


def outside_trace() -> using:
    """A block for making state that outlives the call, such as an optimizer's. No interpreter sees it."""
    return using(interpreter=None)


class AbstractArray:
    """What an interpreter puts in a tensor in place of an array. Any use of its values ends in `refuse`."""

    __slots__ = ()
    is_mapped = False  # whether it stands for many examples

    def refuse(self) -> NoReturn:
        raise NotImplementedError

    def _used(self, *args: object, **kwargs: object) -> NoReturn:
        self.refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __matmul__ = _used

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

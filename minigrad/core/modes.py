"""Per-thread modes: whether ops go on the tape, and whether `mg.jit` is recording them."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Protocol, TypeVar

from minigrad.core.errors import JitError, TapeError, user_line

if TYPE_CHECKING:
    import numpy as np

    from minigrad.core.device import Array, Device
    from minigrad.core.dtypes import DType
    from minigrad.core.primitive import Node, Primitive
    from minigrad.core.tensors import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class Recorder(Protocol):
    """All that the rest of minigrad knows of the compiler.

    While one is active, ops give placeholders with a shape and a dtype instead of arrays.
    """

    started_at: int

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Array:
        """Record an op."""

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Array:
        """Record data that comes from Python."""

    def host_input(self, compute: Callable[[], float], schedule: object = None) -> Array:
        """Record a double that `compute` supplies before every call, perhaps by asking a user's `schedule`."""

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Record `target[*indices] = values`."""

    def count_writes(self, target: Tensor) -> int:
        """How often the recording has written to `target` so far."""

    def pin(self, tensor: Tensor, attribute: str) -> None:
        """Note that the recording depends on this attribute of `tensor`, such as its id."""


class Batch(Protocol):
    """One running `vmap`. A tensor that it maps over has an example's shape, and holds the whole batch."""

    size: int

    def wrap(self, stacked: Tensor) -> Tensor:
        """The mapped tensor whose examples are the rows of `stacked`."""

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Array | None:
        """Run an op on all the examples; or return `None`, if it maps over none of the inputs."""


class Observer(Protocol):
    """Watches plain mode at work, for `mg.detect_anomaly` and its kin."""

    def after_op(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor) -> None:
        """Called for every op, those inside derivatives too."""

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Called for every node of a backward sweep. It must return `derivative()`, the inputs' gradients."""


class _Mode(threading.local):
    def __init__(self) -> None:  # once in each thread
        self.grad = True
        self.recorder: Recorder | None = None
        self.observer: Observer | None = None
        self.stream: Tensor | None = None  # a replica's own random state, so that timing plays no part in its draws
        self.transforms = 0  # how many of grad, vjp and vmap are running
        self.batches: tuple[Batch, ...] = ()  # one for each running vmap, the outermost first
        self.undo_log: list[tuple[Tensor, Array]] | None = None  # if set, gets each written tensor and its old values


mode = _Mode()


class using:
    """Change this thread's modes for the length of a block."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._before = {name: getattr(mode, name) for name in self._settings}
        mode.__dict__.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        mode.__dict__.update(self._before)


def is_plain(device: Device) -> bool:
    """Whether ops on `device` simply run on NumPy, with nothing that records, maps or watches them."""
    return device.kind == "cpu" and mode.recorder is None and not mode.batches and mode.observer is None


def grad_mode(enabled: bool) -> AbstractContextManager[None]:
    return using(grad=enabled)


def recording(recorder: Recorder | None) -> AbstractContextManager[None]:
    return using(recorder=recorder)


class no_grad:
    """Keep ops off the tape in this thread. Works as a `with` block and as a decorator.

    >>> w = mg.ones(2, requires_grad=True)
    >>> with mg.no_grad():
    ...     w -= 0.5
    >>> w.tolist()
    [0.5, 0.5]
    """

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(mode.grad)
        mode.grad = False

    def __exit__(self, *exception: object) -> None:
        mode.grad = self._before.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def without_grad(*args: P.args, **kwargs: P.kwargs) -> R:
            before, mode.grad = mode.grad, False
            try:
                return function(*args, **kwargs)
            finally:
                mode.grad = before

        return without_grad


def refuse_in_jit(action: str, cure: str) -> None:
    if mode.recorder is not None:
        raise JitError(f"{user_line()}: mg.jit cannot record {action}.", cure)


class NoValues:
    """Stands where a tensor's array would. Whatever array code does with it first, it ends in `refuse`."""

    __slots__ = ()

    def refuse(self) -> NoReturn:
        raise NotImplementedError

    def _used(self, *args: object, **kwargs: object) -> NoReturn:
        self.refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __matmul__ = _used

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


class Batched(NoValues):
    """What a tensor holds while `vmap` maps over it."""

    def __init__(self, batch: Batch, stacked: Tensor) -> None:
        self.batch, self.stacked = batch, stacked
        self.shape, self.ndim, self.dtype = stacked.shape[1:], stacked.ndim - 1, stacked.dtype
        self.size = math.prod(self.shape)

    def refuse(self) -> NoReturn:
        raise TapeError(
            "This tensor stands for every example of an mg.vmap, so it has no single value to read, to branch on or "
            "to store.",
            "Return it from the function; choose with mg.where, and set with x.at[i].set(v). Batch norm needs eval() "
            "here.",
        )


class Pending:
    """What a jitted function gets for a float or array argument while it is being recorded.

    Ops treat it as they would the float or array; `tensor` stands for its future values.
    """

    tensor: Tensor
    is_number: bool


class Tracked:
    """Counts every change to an attribute, so that `mg.jit` can tell at once that there was none."""

    _changes = 0
    _unwatched: tuple[str, ...] = ()  # attributes that no recording depends on

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        Tracked._changes += 1

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        Tracked._changes += 1

"""Each thread's settings, and the blocks that change them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, TypeVar

__all__ = ["definitions_only", "enable_grad", "no_grad"]

P = ParamSpec("P")
R = TypeVar("R")


class _Mode(threading.local):
    def __init__(self) -> None:  # once in each thread
        self.grad = True  # whether ops go on the tape
        self.use_kernels = True  # whether fast forms may run
        self.interpreter: Any = None  # the top of the stack: see `interpreters.py`
        self.differentiating = 0  # inside `mg.grad` and its kin, the tick at which the outermost began
        self.stream: Any = None  # the random state of a replica or of a loader's iterable, which have their own


mode = _Mode()


class using:
    """Change this thread's settings for the length of a block."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._before = mode.__dict__.copy()
        mode.__dict__.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        mode.__dict__.update(self._before)


class _Switch:
    """A `with` block and a decorator in one, which gives one setting one value."""

    _setting: ClassVar[str]
    _value: ClassVar[bool]

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(getattr(mode, self._setting))
        setattr(mode, self._setting, self._value)

    def __exit__(self, *exception: object) -> None:
        setattr(mode, self._setting, self._before.pop())

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        setting, value = self._setting, self._value

        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            before = getattr(mode, setting)
            try:
                setattr(mode, setting, value)
                return function(*args, **kwargs)
            finally:
                setattr(mode, setting, before)

        return switched


class no_grad(_Switch):
    """Keep ops off the tape in this thread. Works as a `with` block and as a decorator.

    >>> w = mg.ones(2, requires_grad=True)
    >>> with mg.no_grad():
    ...     w -= 0.5
    >>> w.tolist()
    [0.5, 0.5]
    """

    _setting, _value = "grad", False


class enable_grad(_Switch):
    """Undo `no_grad` for a block or a function.

    >>> with mg.no_grad(), mg.enable_grad():
    ...     (mg.ones(2, requires_grad=True) * 2).requires_grad
    True
    """

    _setting, _value = "grad", True


class definitions_only(_Switch):
    """Turn every fast form off in this thread, `mg.jit` included, so that a debugger steps through the definitions.

    The numbers are the same, up to rounding. Works as a `with` block and as a decorator.
    """

    _setting, _value = "use_kernels", False

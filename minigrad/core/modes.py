"""Each thread's settings, such as whether ops are recorded on the tape, and the `with` blocks that change them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, TypeVar

__all__ = ["definitions_only", "enable_grad", "nan_on_failure", "no_grad"]

P = ParamSpec("P")
R = TypeVar("R")


class _Mode(threading.local):
    """The settings. Each thread sees its own values, and starts with the defaults."""

    def __init__(self) -> None:  # this runs once in each thread
        self.grad = True  # whether ops are recorded on the tape
        self.use_kernels = True  # whether kernels may replace definitions: see `kernel_registry.py`
        self.nan_on_failure = False  # whether a numerical failure gives NaN, and no error: see `ops/failures.py`
        self.interpreter: Any = None  # the top of the stack of interpreters: see `interpreters.py`
        # Inside `mg.grad` and the other derivative transforms, the time at which the outermost one began, as `tick` in
        # `tensors.py` counts it. Otherwise 0.
        self.differentiating = 0
        # The state that random numbers are drawn from, if it is not the global one. In data-parallel training, each
        # device's copy of the model has its own state. So does the iterable that a data loader reads.
        self.stream: Any = None


mode = _Mode()


class using:
    """A `with` block that changes some of this thread's settings, as in `with using(grad=False, interpreter=None):`."""

    def __init__(self, **settings: object) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._before = mode.__dict__.copy()
        mode.__dict__.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        mode.__dict__.update(self._before)


class _Switch:
    """The base class of `no_grad` and the like. Each gives one setting one value, for a block or a function."""

    _setting: ClassVar[str]  # the name of an attribute of `mode`
    _value: ClassVar[bool]

    def __init__(self) -> None:
        self._before: list[bool] = []  # a stack, since one instance may be entered again inside its own block

    def __enter__(self) -> None:
        self._before.append(getattr(mode, self._setting))
        setattr(mode, self._setting, self._value)

    def __exit__(self, *exception: object) -> None:
        setattr(mode, self._setting, self._before.pop())

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        setting, value = self._setting, self._value

        # Ctrl-C can strike just as a `with` block begins or ends, and then the block's setting is never put back.
        # It cannot skip this `finally`, which therefore restores all the settings, for any such block in `function`.
        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            settings = mode.__dict__
            before = settings.copy()
            try:
                settings[setting] = value
                return function(*args, **kwargs)
            finally:
                settings.update(before)

        return switched


class no_grad(_Switch):
    """Stop recording ops on the tape in this thread. Use it as a `with` block, or as the decorator `@mg.no_grad()`.

    Results that are computed inside do not require gradients, which saves time and memory when a model is only
    evaluated. It is also the way to change a parameter in place.

    Examples:
        >>> w = mg.ones(2, requires_grad=True)
        >>> with mg.no_grad():
        ...     w -= 0.5
        >>> w.tolist()
        [0.5, 0.5]
    """

    _setting = "grad"
    _value = False


class enable_grad(_Switch):
    """Record ops on the tape again, inside `mg.no_grad`. Use it as a `with` block, or as a decorator.

    Examples:
        >>> with mg.no_grad(), mg.enable_grad():
        ...     (mg.ones(2, requires_grad=True) * 2).requires_grad
        True
    """

    _setting = "grad"
    _value = True


class definitions_only(_Switch):
    """Turn off `mg.jit` and every fast kernel in this thread, so that a debugger can step through the readable code.

    Normally a layer or an optimizer may run a kernel in place of its definition in tensor ops. Inside this block, the
    definition always runs. The results are the same, up to rounding. Use it as a `with` block, or as a decorator.

    Examples:
        >>> with mg.definitions_only():
        ...     F.softmax(mg.zeros(2))
        tensor([0.5, 0.5])
    """

    _setting = "use_kernels"
    _value = False


class nan_on_failure(_Switch):
    """Let a numerical failure give NaN for just that matrix, example or solve, where it would raise an error.

    The failures are a singular matrix, a Cholesky factorisation of a matrix that is not positive definite, a solver
    that does not converge, and a distribution's parameter or value that is out of range. A sampler can then reject one
    bad proposal and go on. A mistake in the program, such as an index out of range, still raises.

    Use it as a `with` block, or as a decorator. It holds in this thread, inside or around `mg.jit` and `mg.vmap`. An
    op that ran inside the block keeps the setting for its backward pass.

    Examples:
        >>> with mg.nan_on_failure():
        ...     mg.linalg.cholesky([[[4.0]], [[-1.0]]]).tolist()
        [[[2.0]], [[nan]]]
    """

    _setting = "nan_on_failure"
    _value = True

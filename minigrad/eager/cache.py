"""The kernels that this process has made. The compiler's cache on disk has their code for later processes."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from minigrad.compiler import background, toolchain
from minigrad.core.locks import new_lock
from minigrad.eager import notices
from minigrad.numpy_kernels.scratch import keep_freed_memory

MOST_KERNELS = 512


class Loadable(Protocol):
    @property
    def is_loaded(self) -> bool: ...

    def load(self) -> None:
        """Compile, or raise `toolchain.CannotBuild`."""


K = TypeVar("K", bound=Loadable)

# A kernel, None if its op has to run on NumPy, or why it could not be built. The one that was used last is at the end.
_kernels: OrderedDict[Hashable, Any] = OrderedDict()
_lock = new_lock()
_made = 0
_is_ahead_of_time = contextvars.ContextVar("is_ahead_of_time", default=False)


def cached(key: Hashable, name: str, make: Callable[[], K | None]) -> K | None:
    """The kernel that `make` gives, ready to run. None means that NumPy has to do the work."""
    try:
        _kernels.move_to_end(key)
        kernel = _kernels[key]
    except KeyError:
        kernel = _make(key, make)
    if _is_ahead_of_time.get():
        if kernel is not None and not isinstance(kernel, toolchain.CannotBuild):
            background.submit(kernel.load_quietly)
        return None
    if isinstance(kernel, toolchain.CannotBuild):
        notices.went_without(kernel)
        return None
    if kernel is None or kernel.is_loaded:
        return kernel
    try:
        with notices.compiling(name):
            kernel.load()
    except toolchain.CannotBuild as problem:
        _kernels[key] = problem.with_traceback(None)
        return None
    return kernel


def _make(key: Hashable, make: Callable[[], Any]) -> Any:
    global _made
    with _lock:
        if key in _kernels:  # another thread was quicker
            return _kernels[key]
        keep_freed_memory()
        try:
            toolchain.find_compiler()  # before the tracing, which would be wasted without one
            kernel = make()
        except toolchain.CannotBuild as problem:
            kernel = problem.with_traceback(None)
        _kernels[key], _made = kernel, _made + 1
        while len(_kernels) > MOST_KERNELS:
            _kernels.popitem(last=False)
        return kernel


def count_made() -> int:
    return _made


def ahead_of_time(use: Callable[[], object]) -> None:
    """Start to compile the kernel that `use` would ask for, in the background. `use` gets None for it."""
    token = _is_ahead_of_time.set(True)
    try:
        use()
    finally:
        _is_ahead_of_time.reset(token)

"""The in-memory cache of eager mode's compiled kernels. Every kernel in this package is fetched through `cached`.

A kernel gets ready in two stages. It is *made* when its op is traced and its C source is written. It is *loaded* when
that source has been compiled and opened as a shared library. The compiler also keeps the libraries in a cache on disk,
so a later process makes the kernel again but does not have to compile it.
"""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from minigrad.compiler import background, toolchain
from minigrad.core.locks import new_lock
from minigrad.eager import notices
from minigrad.numpy_kernels.scratch import keep_freed_memory

MOST_KERNELS = 512  # beyond this number, the least recently used kernel is dropped


class Loadable(Protocol):
    """What the cache needs of a kernel. `libraries.Library` is the usual implementation."""

    @property
    def is_loaded(self) -> bool: ...

    def load(self) -> None:
        """Compile and open the kernel's code, or raise `toolchain.CannotBuild`."""


K = TypeVar("K", bound=Loadable)

# Each value is a kernel, or None if the op has to run on NumPy, or the `CannotBuild` error that building it raised.
# The most recently used entry is at the end.
_kernels: OrderedDict[Hashable, Any] = OrderedDict()
_lock = new_lock()
_made = 0  # the number of entries that have ever been added to `_kernels`
_is_ahead_of_time = contextvars.ContextVar("is_ahead_of_time", default=False)


def cached(key: Hashable, name: str, make: Callable[[], K | None]) -> K | None:
    """Return the kernel for `key`, loaded and ready to run, or `None` if NumPy has to do the work.

    Args:
        key: Everything that the kernel's code depends on, such as the op and its inputs' shapes and dtypes.
        name: What to call the kernel in a message to the user.
        make: Makes the kernel if it is not in the cache. It returns `None` if the op cannot be compiled.
    """
    try:
        _kernels.move_to_end(key)
        kernel = _kernels[key]
    except KeyError:
        kernel = _make(key, make)
    if _is_ahead_of_time.get():
        if kernel is not None and not isinstance(kernel, toolchain.CannotBuild):
            # Only a `libraries.Library` is made ahead of time. Its `load_quietly` is a `load` that ignores a failure.
            background.submit(kernel.load_quietly)
        return None
    if isinstance(kernel, toolchain.CannotBuild):
        notices.note_missing_compiler(kernel)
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


def _make(key: Hashable, make: Callable[[], object]) -> object:
    """Call `make`, and store and return its result, or the `CannotBuild` error that took the result's place."""
    global _made
    with _lock:
        if key in _kernels:  # another thread made the kernel while this thread waited for the lock
            return _kernels[key]
        keep_freed_memory()  # this tunes `malloc` once, so that reusing large arrays' memory causes no page faults
        try:
            toolchain.find_compiler()  # check this first, since the tracing would be wasted without a compiler
            kernel = make()
        except toolchain.CannotBuild as problem:
            kernel = problem.with_traceback(None)
        _kernels[key] = kernel
        _made += 1
        while len(_kernels) > MOST_KERNELS:
            _kernels.popitem(last=False)
        return kernel


def count_made() -> int:
    """Return the number of cache misses so far. By comparing two counts, a caller sees whether a kernel was new."""
    return _made


def ahead_of_time(use: Callable[[], object]) -> None:
    """Start to compile, in the background, the kernel that the call `use()` needs.

    `use` is called, but `cached` returns `None` to it, so it stops before it computes anything.
    """
    token = _is_ahead_of_time.set(True)
    try:
        use()
    finally:
        _is_ahead_of_time.reset(token)

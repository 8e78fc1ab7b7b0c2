"""The base class of eager mode's kernels, which turns C source into a loaded shared library. `cache.py` loads them."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from pathlib import Path

from minigrad.compiler import toolchain
from minigrad.compiler.cpu import threads
from minigrad.core.locks import new_lock


def c_source(*names: str) -> str:
    """Return the text of these C files of this package, after that of `parts.h`, which they all use."""
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("parts.h", *names))


class Library:
    """The shared library of one kernel. The first `load` compiles it, and it is closed once nothing refers to it.

    Attributes:
        source: The kernel's C source.
        is_loaded: Whether the kernel is ready to be called.
        most_threads: The largest number of threads that a call of the kernel may use.
        pool: Once the kernel is loaded, the address of the thread pool's function, or 0 if there is one thread.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.is_loaded = False
        self._lock = new_lock()
        self.most_threads = threads.count()

    def load(self) -> None:
        """Compile the source, unless the cache on disk has it, and open it. May raise `toolchain.CannotBuild`."""
        with self._lock:
            if self.is_loaded:
                return
            library = toolchain.open_library(self.build())
            weakref.finalize(self, toolchain.close_library, library).atexit = False
            self.pool = (threads.pool() if self.most_threads > 1 else None) or 0
            self.bind(library)
            self.is_loaded = True

    def load_quietly(self) -> None:
        """Load, and ignore a failed build. Background threads call this. A later `load` will try again, and raise."""
        with contextlib.suppress(toolchain.CannotBuild):
            self.load()

    def build(self) -> bytes:
        """Return the compiled library, as the bytes of its file."""
        return toolchain.build(self.source)[0]

    def bind(self, library: ctypes.CDLL) -> None:
        """Look up the functions of the opened library, and keep them for later calls. Each subclass defines this."""
        raise NotImplementedError

"""A kernel's C, and the library that it becomes."""

from __future__ import annotations

import contextlib
import ctypes
import weakref

from minigrad.compiler import toolchain
from minigrad.compiler.cpu import threads
from minigrad.core.locks import new_lock


class Library:
    """A shared library of one kernel. The first `load` compiles it, and it is closed once nothing refers to it."""

    def __init__(self, source: str) -> None:
        self.source, self.is_loaded, self._lock = source, False, new_lock()
        self.most_threads = threads.count()

    def load(self) -> None:
        """Compile, unless the cache on disk has the code. Raises `toolchain.CannotBuild`."""
        with self._lock:
            if self.is_loaded:
                return
            library = toolchain.open_library(self.build())
            weakref.finalize(self, toolchain.close_library, library).atexit = False
            self.bind(library)
            self.is_loaded = True

    def load_quietly(self) -> None:
        """For another thread. If it fails, `load` will try again, and say why."""
        with contextlib.suppress(toolchain.CannotBuild):
            self.load()

    def build(self) -> bytes:
        return toolchain.build(self.source)[0]

    def bind(self, library: ctypes.CDLL) -> None:
        """Look up the library's functions."""
        raise NotImplementedError

"""Compiling `kernels.h` for the CPU or a GPU, and calling it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import handwritten
from minigrad.compiler.cpu import threads
from minigrad.compiler.cuda.threads import BLOCK, compile_module, prelude
from minigrad.core.arrays import address
from minigrad.core.device import Array

_UPDATES = "../optim/kernels.h"
_ELEMENTS_PER_THREAD = 32_768
_MOST_BLOCKS = 2048  # so that a thread's bias corrections serve several elements


def cuda_source() -> str:
    return prelude() + handwritten(_UPDATES)


def update(xp: Any, name: str, arrays: Sequence[Array], settings: ctypes.Structure | ctypes.c_double) -> bool:
    """Run the kernel on the dense arrays w, g, m and v. False if there is no compiler."""
    size, name = arrays[0].size, f"{name}_{arrays[0].dtype.name}"
    if xp is np:
        if (library := _library()) is None:
            return False
        count = max(1, min(threads.count(), size // _ELEMENTS_PER_THREAD))
        pointers = [ctypes.c_void_p(address(array)) for array in arrays]
        pool = ctypes.c_void_p(threads.pool() if count > 1 else None)
        library[name](*pointers, ctypes.c_int64(size), settings, pool, count)
    elif size:
        # CuPy passes a float as a double, and a structured array of one element as a struct by value.
        is_number = isinstance(settings, ctypes.c_double)
        by_value = settings.value if is_number else np.frombuffer(bytes(settings), [("fields", "float32", 8)]).copy()
        blocks = min(-(-size // BLOCK), _MOST_BLOCKS)
        _module(xp).get_function(name)((blocks,), (BLOCK,), (*arrays, size, by_value))
    return True


@functools.cache
def _library() -> ctypes.CDLL | None:
    return toolchain.load("".join(map(handwritten, ("cpu/prelude.h", "scalars.h", _UPDATES))), ["-fno-strict-aliasing"])


@functools.cache
def _module(xp: Any) -> Any:
    return compile_module(xp, cuda_source())

"""How many threads a compiled step may use, and the pool that provides them."""

from __future__ import annotations

import ctypes
import functools
import math
import os

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import handwritten

MOST = 64


def count() -> int:
    """`OMP_NUM_THREADS` if it is set; else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isascii() and asked.isdigit() and int(asked[:9]):
        return min(int(asked[:9]), MOST)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _container_limit(), MOST)


@functools.cache
def _container_limit() -> int:
    try:
        with open("/sys/fs/cgroup/cpu.max", encoding="ascii") as file:
            quota, period = map(int, file.read().split())
        return max(1, math.ceil(quota / period))
    except (OSError, ValueError, ZeroDivisionError):
        return MOST


@functools.cache
def pool() -> int | None:
    """The address of the function in pool.c that runs a region's parts. Without it they run in turn."""
    library = toolchain.load(handwritten("cpu/pool.c"), ["-pthread"], quietly=True)
    return None if library is None else ctypes.cast(library.mg_run_parts, ctypes.c_void_p).value

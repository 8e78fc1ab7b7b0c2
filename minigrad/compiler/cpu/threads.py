"""How many threads a compiled step may use, and the pool that provides them."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from pathlib import Path, PurePosixPath

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import handwritten

MOST = 64
POOL = handwritten("cpu/pool.c"), ["-pthread"] * (sys.platform != "win32")


def count() -> int:
    """`OMP_NUM_THREADS` if it is set; else the cores that this process may use, less a Mac's efficiency cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isascii() and asked.isdigit() and int(asked[:9]):
        return min(int(asked[:9]), MOST)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if sys.platform == "darwin":
        cores = max(cores - _efficiency_cores(), 1)
    return min(cores, _container_limit(), MOST)


@functools.cache
def _efficiency_cores() -> int:
    """Apple's slow cores. Every parallel loop would end with the fast ones waiting for them."""
    levels = int.from_bytes(_sysctl("hw.nperflevels"), "little")
    return sum(
        int.from_bytes(_sysctl(f"hw.perflevel{level}.logicalcpu"), "little")
        for level in range(levels)
        if _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
    )


def _sysctl(name: str) -> bytes:
    """The bytes of one of macOS's settings, or none if this Mac lacks it."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    has_failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


@functools.cache
def _container_limit(system: Path = Path("/")) -> int:
    """The tightest CPU quota of this process's control groups and of those around them, in version 1 or 2."""
    quotas = [MOST]
    for line in _text(system / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):  # a container may see its own group as the root
            folder = system / "sys/fs/cgroup" / controllers / level
            numbers = " ".join(_text(folder / file) for file in files).split()
            if len(numbers) == 2 and all(n.isdigit() and int(n) for n in numbers):  # no quota is "max" or -1
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(quotas)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


@functools.cache
def pool() -> int | None:
    """The address of the function in pool.c that runs a region's parts. Without it they run in turn."""
    library = toolchain.load(*POOL, quietly=True)
    return None if library is None else ctypes.cast(library.mg_run_parts, ctypes.c_void_p).value

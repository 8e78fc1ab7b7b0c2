"""How many threads compiled code may use, and the thread pool in `pool.c` that provides them.

The compiler calls `count` before it divides up the work, and a program calls `pool` once it has been built.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from pathlib import Path, PurePosixPath

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import handwritten

# The most threads that are ever used. It equals MAX_THREADS in pool.c.
MAX_THREADS = 64
# The pool's source, and the flags that it is compiled with.
POOL = handwritten("cpu/pool.c"), [] if sys.platform == "win32" else ["-pthread"]


def count() -> int:
    """Return the number of threads to use.

    That is `OMP_NUM_THREADS` if it is set. Otherwise it is the number of cores that this process may run on, without a
    Mac's efficiency cores, and no more than a container's CPU quota allows.
    """
    # OpenMP allows a list of numbers, of which the first counts. Only nine digits are read, however many there are.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isascii() and asked.isdigit() and int(asked[:9]):
        return min(int(asked[:9]), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if sys.platform == "darwin":
        cores = max(cores - _efficiency_cores(), 1)
    return min(cores, _container_limit(), MAX_THREADS)


@functools.cache
def _efficiency_cores() -> int:
    """Return how many slow cores this Mac has. If they were used, the fast cores would often wait for them."""
    levels = int.from_bytes(_sysctl("hw.nperflevels"), "little")
    return sum(
        int.from_bytes(_sysctl(f"hw.perflevel{level}.logicalcpu"), "little")
        for level in range(levels)
        if _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
    )


def _sysctl(name: str) -> bytes:
    """Return the bytes of one of macOS's system settings, or no bytes if this Mac lacks that setting."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    has_failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


@functools.cache
def _container_limit(system: Path = Path("/")) -> int:
    """Return the number of cores that Linux's control groups (cgroups), as used by containers, allow this process.

    A quota gives the CPU time that a group may use in each period, so 250000 in every 100000 is rounded up to 3 cores.
    The tightest quota of the process's groups and their parents applies. `system` is the root of the file system.
    """
    quotas = [MAX_THREADS]
    # Each line reads "id:controllers:group". Version 2 of cgroups leaves the controllers empty, and has other files.
    for line in _text(system / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):  # a container may see its own group as the root
            folder = system / "sys/fs/cgroup" / controllers / level
            numbers = " ".join(_text(folder / file) for file in files).split()
            if len(numbers) == 2 and all(n.isdigit() and int(n) for n in numbers):  # "max" or -1 means no quota
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(quotas)


def _text(path: Path) -> str:
    """Return the file's text, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


@functools.cache
def pool() -> int | None:
    """Return the address of `mg_run_parts` in pool.c, which shares out pieces of work among the threads.

    Return None if the pool cannot be built. The generated code then runs the pieces one after another.
    """
    library = toolchain.load(*POOL, quietly=True)
    return None if library is None else ctypes.cast(library.mg_run_parts, ctypes.c_void_p).value

"""What Windows needs for running a compiler, in place of process groups and signals."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Or each compile would flash a window, under IDLE for one. It also keeps Ctrl-C from a compile in the background.
NO_CONSOLE: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)
# Ctrl-C cannot break into a wait there, so a wait is cut into pieces of so many seconds.
LONGEST_WAIT = 0.1 if sys.platform == "win32" else None

_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000


@contextmanager
def tied_to_this_block(process: Any) -> Iterator[None]:
    """The process and its children end with the block, or with this process, however that ends."""
    if sys.platform == "win32":
        system = ctypes.WinDLL("kernel32")
        system.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(system.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_CLOSE)  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        system.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        system.AssignProcessToJobObject(job, ctypes.c_void_p(int(process._handle)))
        try:
            yield
        finally:
            system.CloseHandle(job)
    else:
        yield

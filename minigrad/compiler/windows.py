"""Support for running a C compiler on Windows, which lacks the process groups and signals that other systems use.

On other systems, all of this has no effect.
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A flag for starting a process with no console. Without it, each compile would flash a window, for example under IDLE.
# The flag also stops Ctrl-C from reaching a compiler that runs in the background.
NO_CONSOLE: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)
# On Windows, Ctrl-C cannot interrupt a wait for a process, so a long wait is cut into waits of this many seconds.
LONGEST_WAIT = 0.1 if sys.platform == "win32" else None

_EXTENDED_LIMITS = 9  # Windows calls this JobObjectExtendedLimitInformation
_KILL_ON_CLOSE = 0x2000  # Windows calls this JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE


@contextmanager
def tied_to_this_block(process: Any) -> Iterator[None]:
    """Make `process` and its children end when the block ends, or when Python does, even if Python is killed.

    The process is put in a *job*, whose members Windows ends as soon as the last handle to that job is closed.
    """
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

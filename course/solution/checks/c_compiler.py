"""Finding out whether this machine can compile C, without relying on the student's code."""

import functools
import os
import shlex
import subprocess
import tempfile


@functools.cache
def is_available() -> bool:
    """Return whether a compiler works. A Mac has a `cc` even when no compiler is installed, so this tries it."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-xc", "-", "-o", "probe.so"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(command, input="#include <math.h>", text=True, capture_output=True, cwd=folder)
        except OSError:
            return False
    return done.returncode == 0

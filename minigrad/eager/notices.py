"""Messages to the user about eager mode's kernels. `cache.py` calls both functions.

One message explains a wait while kernels compile. The other says that installing a C compiler would save time.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from minigrad.compiler.toolchain import CannotBuild
from minigrad.core.system import IN_A_BROWSER, is_interactive

# Nothing is shown until the process has spent this many seconds compiling kernels.
QUIET_SECONDS = 0.5
# A compiler is suggested once the process has spent this many seconds running large ops without a compiler.
SECONDS_WORTH_A_COMPILER = 20.0
# If two large ops are more than this many seconds apart, the program was busy with something else in between.
LONGEST_GAP = 1.0

_seconds_compiling = 0.0
_seconds_without_compiler = 0.0
_last_op_time = -math.inf  # when a large op last ran without a compiler
_has_suggested_a_compiler = False


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Show the kernel's name in a terminal or a notebook while the block runs, and erase the line afterwards.

    A network's first training step compiles many small kernels, and the user would otherwise not know why it is slow.
    """
    global _seconds_compiling
    line = f"minigrad: compiling {name}" if _seconds_compiling > QUIET_SECONDS and is_interactive() else ""
    started = time.monotonic()
    if line:
        print(line, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        _seconds_compiling += time.monotonic() - started
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


def note_missing_compiler(problem: CannotBuild) -> None:
    """Note that a large op runs on NumPy because its kernel could not be built.

    The time between such ops is added up. Once the sum is large, say how to get a working compiler, one time only.
    """
    global _seconds_without_compiler, _last_op_time, _has_suggested_a_compiler
    now = time.monotonic()
    if now - _last_op_time < LONGEST_GAP:
        _seconds_without_compiler += now - _last_op_time
    _last_op_time = now
    if _seconds_without_compiler >= SECONDS_WORTH_A_COMPILER and not (_has_suggested_a_compiler or IN_A_BROWSER):
        _has_suggested_a_compiler = True
        cause, remedy = problem.cause_and_remedy()
        print(f"{cause}, so large layers run on NumPy, which is slower. {remedy}", file=sys.stderr)

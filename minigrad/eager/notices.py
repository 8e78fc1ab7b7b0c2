"""What eager mode tells the user of its kernels: that it is compiling one, or that a compiler would save time."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from minigrad.compiler.toolchain import CannotBuild
from minigrad.core.system import IN_A_BROWSER, is_interactive

QUIET_SECONDS = 0.5  # of compiling, before anything is shown
SECONDS_WORTH_A_COMPILER = 20.0  # of running large ops without one
LONGEST_GAP = 1.0  # seconds. If two large ops are further apart, the program was busy with something else.

_seconds_compiling = 0.0
_seconds_without = 0.0
_last_without = -math.inf
_has_offered_the_cure = False


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """A net's first step compiles many small kernels. A terminal or a notebook shows each one while it is made."""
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


def went_without(problem: CannotBuild) -> None:
    """Note that a large op runs on NumPy for want of a compiler. Once that has cost real time, offer the cure."""
    global _seconds_without, _last_without, _has_offered_the_cure
    now = time.monotonic()
    if now - _last_without < LONGEST_GAP:
        _seconds_without += now - _last_without
    _last_without = now
    if _seconds_without >= SECONDS_WORTH_A_COMPILER and not (_has_offered_the_cure or IN_A_BROWSER):
        _has_offered_the_cure = True
        cause, cure = problem.cause_and_cure()
        print(f"{cause}, so large layers run on NumPy, which is slower. {cure}", file=sys.stderr)

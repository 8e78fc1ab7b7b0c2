"""Shows a progress line while `mg.jit` takes long to trace or compile, and names the Python loop that is to blame.

Tracing *unrolls* a Python loop: the graph gets the ops of every iteration, so a long loop makes a long compile. After a
few seconds, a terminal or a notebook therefore shows something like this:

    train.py:12: mg.jit unrolls this Python loop, and compiles each of its iterations. With mg.scan, it compiles ...
    mg.jit: compiling step, 12,000 ops, 4 s
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import NamedTuple

from minigrad.core.errors import PACKAGE_FOLDER
from minigrad.core.system import IN_A_BROWSER, is_interactive

# The progress line appears after the first of these delays, and is then refreshed at the second.
SECONDS_BEFORE_SHOWING = 3.0
SECONDS_BETWEEN_UPDATES = 0.5
# A Python loop is named only once it has added about this many ops to the graph.
OPS_IN_A_LONG_LOOP = 1000
# The stack is sampled once in this many ops. The number is prime, so that the samples fall all over a loop's body.
_OPS_PER_SAMPLE = 37


class UnrolledLoop(NamedTuple):
    line: str  # as "file:number"
    ops: int  # about how many ops the loop has added to the graph


class Progress:
    """The progress of tracing and compiling one call of the function `name`. One clock runs through both phases."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ops = 0  # how many have been traced
        self.long_loop: UnrolledLoop | None = None
        self._started = time.monotonic()
        self._has_named_the_loop = False

    @contextmanager
    def showing(self, phase: str) -> Iterator[None]:
        """Update the progress line from another thread during this block. `phase` is a word like "compiling"."""
        if IN_A_BROWSER or not is_interactive():
            yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._show, args=(phase, ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _show(self, phase: str, ended: threading.Event) -> None:
        shown = ""
        delay = max(0, self._started + SECONDS_BEFORE_SHOWING - time.monotonic())
        while not ended.wait(delay):
            if self.long_loop and not self._has_named_the_loop:
                self._has_named_the_loop = True
                problem = "mg.jit unrolls this Python loop, and compiles each of its iterations."
                _overwrite_line(shown, f"{self.long_loop.line}: {problem} ")
                print("With mg.scan, it compiles the body once.", file=sys.stderr)
            text = f"mg.jit: {phase} {self.name}, {self.ops:,} ops, {time.monotonic() - self._started:.0f} s"
            _overwrite_line(shown, text)
            shown = text
            delay = SECONDS_BETWEEN_UPDATES
        if shown:
            _overwrite_line(shown, "")


def _overwrite_line(old: str, new: str) -> None:
    print(f"\r{' ' * len(old)}\r{new}", end="", file=sys.stderr, flush=True)


class UnrolledLoopFinder:
    """Counts the ops of one attempt to trace, and samples the stack to see which of the user's loops they come from."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._ops_in_loops = Counter[FrameType]()  # for each frame, about how many ops have come from its loops
        progress.ops = 0

    def count_op(self, caller: FrameType) -> None:
        """Count one op. `caller` is a frame outside the traced function, beyond which loops do not count."""
        self._progress.ops += 1
        if self._progress.ops % _OPS_PER_SAMPLE == 0:
            self._sample_stack(caller)

    def _sample_stack(self, caller: FrameType) -> None:
        long_loops = []  # the innermost first
        frame = sys._getframe()
        while frame is not caller and frame.f_back:
            code = frame.f_code
            is_users = not code.co_filename.startswith(PACKAGE_FOLDER)
            line = _loop_around(code, frame.f_lasti) if is_users else None
            if line:
                self._ops_in_loops[frame] += _OPS_PER_SAMPLE
                if self._ops_in_loops[frame] >= OPS_IN_A_LONG_LOOP:
                    long_loops.append(UnrolledLoop(f"{code.co_filename}:{line}", self._ops_in_loops[frame]))
            frame = frame.f_back
        if not long_loops:
            return
        # Blame the innermost loop that is long within a single call of its function. It must be longer than any loop
        # that was blamed before, and must account for over a quarter of the ops of the outermost long loop.
        innermost, outermost = long_loops[0], long_loops[-1]
        blamed = self._progress.long_loop
        if (blamed is None or innermost.ops > blamed.ops) and 4 * innermost.ops > outermost.ops:
            self._progress.long_loop = innermost


@functools.lru_cache(1024)
def _loop_around(code: CodeType, offset: int) -> int | None:
    """Return the first line of the outermost loop around the instruction at `offset`, or None if there is no loop."""
    # In bytecode, a loop reaches from the target of a backward jump to the jump itself.
    jumps = (each for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname)
    starts = [jump.argval for jump in jumps if jump.argval <= offset <= jump.offset]
    if not starts:
        return None
    return next((line for _, end, line in code.co_lines() if line and end > min(starts)), None)

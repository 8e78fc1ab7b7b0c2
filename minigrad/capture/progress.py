"""What a terminal shows while a compile is long, and finding the Python loop that made it so."""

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

from minigrad.core.errors import PACKAGE_FOLDER
from minigrad.core.system import IN_A_BROWSER, is_interactive

PATIENCE, PULSE = 3.0, 0.5  # seconds
UNROLLED = 1000  # ops that a Python loop has to record before it is named
_EVERY = 37  # ops. A prime, so that it falls on all parts of a turn.


class Progress:
    """One compile. The clock runs on from phase to phase."""

    def __init__(self, name: str) -> None:
        self.name, self.ops, self._started = name, 0, time.monotonic()
        self.loop: tuple[str, int] | None = None  # its place, and about how many ops it has recorded
        self._has_named_it = False

    @contextmanager
    def of(self, phase: str) -> Iterator[None]:
        if IN_A_BROWSER or not is_interactive():
            yield
            return
        ended = threading.Event()
        (thread := threading.Thread(target=self._show, args=(phase, ended), daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _show(self, phase: str, ended: threading.Event) -> None:
        line = ""
        while not ended.wait(PULSE if line else max(0, self._started + PATIENCE - time.monotonic())):
            if self.loop and not self._has_named_it:
                self._has_named_it = True
                _over(line, f"{self.loop[0]}: mg.jit unrolls this Python loop, and compiles each of its turns. ")
                print("With mg.scan, it compiles the body once.", file=sys.stderr)
            new = f"mg.jit: {phase} {self.name}, {self.ops:,} ops, {time.monotonic() - self._started:.0f} s"
            _over(line, line := new)
        if line:
            _over(line, "")


def _over(old: str, new: str) -> None:
    print(f"\r{' ' * len(old)}\r{new}", end="", file=sys.stderr, flush=True)


class Unrolling:
    """It looks at the user's stack now and then, to see which loops the ops come from."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._seen, progress.ops = progress, Counter[FrameType](), 0

    def count(self, caller: FrameType) -> None:
        self._progress.ops += 1
        if self._progress.ops % _EVERY == 0:
            self._look(caller)

    def _look(self, caller: FrameType) -> None:
        """The innermost loop that is long within one call of its function is to blame. A later one must be longer."""
        frame, long = sys._getframe(), []
        while frame is not caller and frame.f_back:
            code = frame.f_code
            if not code.co_filename.startswith(PACKAGE_FOLDER) and (line := _loop_around(code, frame.f_lasti)):
                self._seen[frame] += _EVERY
                long += [(f"{code.co_filename}:{line}", self._seen[frame])] * (self._seen[frame] >= UNROLLED)
            frame = frame.f_back
        if long and long[0][1] > (self._progress.loop or ("", 0))[1] and 4 * long[0][1] > long[-1][1]:
            self._progress.loop = long[0]


@functools.lru_cache(1024)
def _loop_around(code: CodeType, offset: int) -> int | None:
    """The first line of the outermost loop that this instruction is in."""
    jumps = (each for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname)
    starts = [jump.argval for jump in jumps if jump.argval <= offset <= jump.offset]
    return next((line for _, end, line in code.co_lines() if line and end > min(starts)), None) if starts else None

"""Following a thread's Python from line to line, as a debugger does, and beside one."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FrameType
from typing import Any

from minigrad.core import mode
from minigrad.watching import trust
from minigrad.watching.reach import Reach


@contextmanager
def following(reach: Reach) -> Iterator[None]:
    """Tell `reach` of each function and line, before it runs.

    What runs with no interpreter on the stack is left out: that is done once, or done again by every replay.
    """
    previous, left_out, trusted = sys.gettrace(), list[FrameType](), dict[int, object]()
    collecting: set[int] = set()

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        """Nearly all calls end here, so it is kept short."""
        return None if id(frame.f_code) in trusted or mode.interpreter is None else on_new_call(frame, None)

    def beside_previous(frame: FrameType, event: Any, argument: Any) -> Any:
        theirs = previous and previous(frame, event, argument)
        sys.settrace(beside_previous)  # coverage.py has put itself back
        return theirs if id(frame.f_code) in trusted or mode.interpreter is None else on_new_call(frame, theirs)

    def on_new_call(frame: FrameType, theirs: Any) -> Any:
        if left_out or get_ident() in collecting or not mode.interpreter.is_followed:
            return theirs
        code, module = frame.f_code, trust.module_of(frame.f_globals)
        # A module's code runs once in any mode, and a stream such as a notebook's only shows what is printed.
        if code.co_filename.startswith("<frozen importlib") or _is_output(frame):
            left_out.append(frame)
        elif trust.is_pure(module) or (module, code.co_name) == ("threading", "RLock") or _serves_a_library(frame):
            if reach.enter_library(frame) and trust.is_pure(module):
                trusted[id(code)] = code
            return theirs
        else:
            reach.enter(code)

        def on_line(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal theirs
            theirs = theirs and (theirs(frame, event, argument) or theirs)
            if not left_out and event == "line":
                reach.at_line(frame)
            elif left_out and event == "return":
                left_out.clear()
            return on_line

        return on_line

    # The garbage collector runs other people's callbacks and finalizers, at any moment.
    def before(phase: str, info: object) -> None:
        collecting.update([get_ident()] * (phase == "start"))

    def after(phase: str, info: object) -> None:
        collecting.difference_update([get_ident()] * (phase == "stop"))

    # The tracer may switch this off for its own work. From Python 3.12 on, switching costs more than it saves.
    is_alone = previous is None or getattr(previous, "may_look_away", False)
    follower = on_call if previous is None else beside_previous
    vars(follower)["may_look_away"] = is_alone and sys.version_info < (3, 12)
    gc.callbacks.insert(0, before)
    gc.callbacks.append(after)
    sys.settrace(follower)
    try:
        yield
    finally:
        gc.callbacks.remove(before)
        gc.callbacks.remove(after)
        reach.on_doubt = bool
        if sys.gettrace() is follower or (sys.gettrace() is None and sys.exception()):  # Python drops one that raises
            sys.settrace(previous)
        else:
            reach.doubt(reach.root, "starts or stops a debugger")


def _is_output(frame: FrameType) -> bool:
    if frame.f_code.co_name not in ("write", "flush"):
        return False
    stream = frame.f_locals.get("self")
    return stream is not None and (stream is sys.stdout or stream is sys.stderr)


def _serves_a_library(frame: FrameType | None) -> bool:
    """Whether this is the standard library, at work for code that is trusted."""
    depth = 0
    while frame and trust.is_standard(module := trust.module_of(frame.f_globals)):
        if trust.is_volatile(module):
            return False
        frame, depth = frame.f_back, depth + 1
    return bool(depth and frame and trust.is_pure(module))

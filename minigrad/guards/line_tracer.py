"""Following a thread's Python from line to line, as a debugger does, and beside one.

Python has one trace function for each thread, and one for each frame. Debuggers and coverage tools want the same
two, so the follower passes every event on to the tool that was there before it. If a tool takes either place back,
lines run unseen. The follower then says that it has lost track, and the run is not replayed.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FrameType
from typing import Any

from minigrad.core import mode
from minigrad.guards import opcodes, trust
from minigrad.guards.read_set import Obstacle, ReadSet

_PDB = Obstacle("pdb is running, and hides the lines that it watches", "Clear its breakpoints, and continue.")
_LOST_TRACK = Obstacle("a debugger has started, stopped or paused in it", "Remove the breakpoint once you are done.")


def obstacle() -> Obstacle | None:
    """What keeps any function from being followed at this moment."""
    if sys.version_info[:2] > opcodes.NEWEST_PYTHON:
        running, newest = (".".join(map(str, version[:2])) for version in (sys.version_info, opcodes.NEWEST_PYTHON))
        return Obstacle(
            f"This minigrad does not know what the instructions of Python {running} read",
            f"Upgrade minigrad, or use Python {newest}.",
        )
    # From Python 3.14 on, pdb gets its events from sys.monitoring, and still overwrites each frame's trace function.
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) == "bdbtracer":
        return _PDB
    return None


def _real_settrace() -> Callable[[Any], None]:
    """pydevd, the debugger of VS Code and PyCharm, replaces `sys.settrace` with a function that complains."""
    return getattr(sys.modules.get("pydevd_tracing"), "_original_settrace", sys.settrace)


@contextmanager
def following(read_set: ReadSet) -> Iterator[None]:
    """Tell `read_set` of each function and line, before it runs.

    What runs with no interpreter on the stack is left out: that is done once, or done again by every replay.
    """
    if found := obstacle():
        read_set.lose_track(found)
    settrace, previous = _real_settrace(), sys.gettrace()
    trusted: dict[int, object] = {}  # code objects by their ids
    left_out: list[FrameType] = []  # the frame, if any, until whose return nothing is followed
    unfinished: set[FrameType] = set()  # the followed frames whose return has not been seen
    collecting: set[int] = set()  # the threads in which the garbage collector is running

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        """Nearly all calls end here, so it is kept short."""
        return None if id(frame.f_code) in trusted or mode.interpreter is None else on_new_call(frame, None)

    def beside_previous(frame: FrameType, event: Any, argument: Any) -> Any:
        theirs = previous and previous(frame, event, argument)
        if sys.gettrace() is not beside_previous:  # coverage.py and pydevd put themselves back
            settrace(beside_previous)
        return theirs if id(frame.f_code) in trusted or mode.interpreter is None else on_new_call(frame, theirs)

    def on_new_call(frame: FrameType, theirs: Any) -> Any:
        if left_out or get_ident() in collecting or not mode.interpreter.is_followed:
            return theirs
        code, module = frame.f_code, trust.module_of(frame.f_globals)
        if module == "bdb" and code.co_name == "set_trace":  # from here on, pdb needs the trace functions for itself
            settrace(None)
            return None
        # A module's code runs once in any mode, and a stream such as a notebook's only shows what is printed.
        if code.co_filename.startswith("<frozen importlib") or _is_output(frame):
            left_out.append(frame)
        elif trust.is_pure(module) or (module, code.co_name) == ("threading", "RLock") or _serves_a_library(frame):
            if read_set.enter_library(frame) and trust.is_pure(module):
                trusted[id(code)] = code
            return theirs
        else:
            read_set.enter(code)

        def on_line(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal theirs
            theirs = theirs and (theirs(frame, event, argument) or theirs)
            if event == "return":
                unfinished.discard(frame)
                left_out.clear()
            elif event == "line" and not left_out:
                read_set.at_line(frame)
            return on_line

        unfinished.add(frame)
        frame.f_trace_lines = True  # coverage.py switches them off in the files that it does not measure
        return on_line

    # The garbage collector runs other people's callbacks and finalizers, at any moment.
    def before(phase: str, info: object) -> None:
        collecting.update([get_ident()] * (phase == "start"))

    def after(phase: str, info: object) -> None:
        collecting.difference_update([get_ident()] * (phase == "stop"))

    # The tracer may switch this off for its own work. From Python 3.12 on, switching costs more than it saves.
    is_alone = settrace is sys.settrace and (previous is None or getattr(previous, "may_look_away", False))
    follower = on_call if previous is None else beside_previous
    vars(follower)["may_look_away"] = is_alone and sys.version_info < (3, 12)
    gc.callbacks.insert(0, before)
    gc.callbacks.append(after)
    settrace(follower)
    try:
        yield
    finally:
        gc.callbacks.remove(before)
        gc.callbacks.remove(after)
        read_set.on_doubt = bool
        if sys.gettrace() is None and sys.exception():  # Python drops a trace function that raises
            settrace(previous)
        elif sys.gettrace() is not follower:
            read_set.lose_track(_LOST_TRACK)
        else:
            settrace(previous)
            if unfinished:
                read_set.lose_track(_LOST_TRACK)
        unfinished.clear()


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

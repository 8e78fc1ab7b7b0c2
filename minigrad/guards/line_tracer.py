"""Follows a running function from line to line, as a debugger does, and reports each line to a `ReadSet`.

`mg.jit` must know which variables a function reads, including those in the helpers that it calls and on the branches
that it takes. So while the function is traced, this file installs a hook with `sys.settrace`. Python calls that hook
whenever a function starts. If the hook returns a second hook, Python calls the second before each line of the function:

    def helper(x):
        return x * scale        # 3. read_set.enter(helper's code), then read_set.at_line(frame)

    def step(x):                # 1. read_set.enter(step's code)
        y = helper(x)           # 2. read_set.at_line(frame)
        return np.tanh(2) * y   # 4. read_set.at_line(frame). The lines inside a trusted library are not followed.

A *trusted* library, such as NumPy, is one that is assumed to compute from its arguments alone (see `trust.py`).

Python has room for one such hook in each thread, and one in each frame. Debuggers and coverage tools want the same
hooks, so every event is passed on to the tool that was there before. If a tool takes a hook back, lines run unseen.
The read set is then told that it has lost track, and the trace is not reused for later calls.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, TypeAlias

from minigrad.core import mode
from minigrad.guards import opcodes, trust
from minigrad.guards.read_set import Obstacle, ReadSet

# A function for `sys.settrace`. It gets a frame, the name of an event and its argument, and returns the frame's hook.
Hook: TypeAlias = Callable[[FrameType, Any, object], "Hook | None"]

_PDB = Obstacle("pdb is running, and hides the lines that it watches", "Clear its breakpoints, and continue.")
_LOST_TRACK = Obstacle("a debugger has started, stopped or paused in it", "Remove the breakpoint once you are done.")


def obstacle() -> Obstacle | None:
    """Return the reason why no function's lines can be followed at this moment, or None if they can."""
    if sys.version_info[:2] > opcodes.NEWEST_PYTHON:
        running = ".".join(map(str, sys.version_info[:2]))
        newest = ".".join(map(str, opcodes.NEWEST_PYTHON[:2]))
        return Obstacle(
            f"This minigrad does not know what the instructions of Python {running} read",
            f"Upgrade minigrad, or use Python {newest}.",
        )
    # From Python 3.14 on, pdb gets its events from sys.monitoring, but still overwrites each frame's hook.
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) == "bdbtracer":
        return _PDB
    return None


def _real_settrace() -> Callable[[Hook | None], None]:
    """Return Python's own `sys.settrace`. pydevd, the debugger of VS Code and PyCharm, swaps in one that complains."""
    return getattr(sys.modules.get("pydevd_tracing"), "_original_settrace", sys.settrace)


@contextmanager
def follow_lines(read_set: ReadSet) -> Iterator[None]:
    """Within this block, tell `read_set` of each function and each line just before it runs.

    Code that runs in eager mode, as under `outside_trace()`, is left out. There `mode.interpreter` is None (see
    `core/interpreters.py`). Such code either sets something up once, or is run again by every replay of the trace, so
    it needs no guards.
    """
    if found := obstacle():
        read_set.lose_track(found)
    settrace = _real_settrace()
    other_tool = sys.gettrace()  # the hook of a debugger or a coverage tool, if there is one
    ignored_code: dict[int, CodeType] = {}  # by id, the trusted functions whose further calls can tell nothing new
    skipped_frame: list[FrameType] = []  # holds at most one frame, until whose return nothing is followed
    open_frames: set[FrameType] = set()  # the followed frames whose return has not been seen
    collecting_threads: set[int] = set()  # the threads in which the garbage collector is running

    def on_call(frame: FrameType, event: str, argument: object) -> Hook | None:
        """The thread's hook when no other tool has one. It runs for every Python call, so it is kept short."""
        if id(frame.f_code) in ignored_code or mode.interpreter is None:
            return None
        return choose_frame_hook(frame, None)

    def on_call_with_other_tool(frame: FrameType, event: Any, argument: object) -> Hook | None:
        """The thread's hook when it has displaced another tool's, which gets each event first."""
        tools_hook = other_tool and other_tool(frame, event, argument)
        if sys.gettrace() is not on_call_with_other_tool:  # coverage.py and pydevd reinstall themselves when called
            settrace(on_call_with_other_tool)
        if id(frame.f_code) in ignored_code or mode.interpreter is None:
            return tools_hook
        return choose_frame_hook(frame, tools_hook)

    def choose_frame_hook(frame: FrameType, tools_hook: Hook | None) -> Hook | None:
        """Return the hook for the lines of a new frame. `tools_hook` is the one that the other tool wants, or None."""
        if skipped_frame or get_ident() in collecting_threads or not mode.interpreter.is_guarded:
            return tools_hook
        code = frame.f_code
        module = trust.module_of(frame.f_globals)
        if module == "bdb" and code.co_name == "set_trace":  # `breakpoint()`: from here on, pdb needs the hooks
            settrace(None)
            return None
        if code.co_filename.startswith("<frozen importlib") or _is_printing(frame):
            # An import runs a module's code only once, in eager mode too. And an output stream that is written in
            # Python, as a notebook's is, only shows what is printed. Neither needs guards.
            skipped_frame.append(frame)
        elif trust.is_pure(module) or (module, code.co_name) == ("threading", "RLock") or _serves_trusted_code(frame):
            if read_set.enter_library(frame) and trust.is_pure(module):
                ignored_code[id(code)] = code
            return tools_hook
        else:
            read_set.enter(code)

        def on_frame_event(frame: FrameType, event: str, argument: object) -> Hook | None:
            nonlocal tools_hook
            if tools_hook:
                tools_hook = tools_hook(frame, event, argument) or tools_hook
            if event == "return":
                open_frames.discard(frame)
                skipped_frame.clear()
            elif event == "line" and not skipped_frame:
                read_set.at_line(frame)
            return on_frame_event

        open_frames.add(frame)
        frame.f_trace_lines = True  # coverage.py switches line events off in the files that it does not measure
        return on_frame_event

    # The garbage collector may run unrelated callbacks and finalizers at any moment, and those must not be followed.
    def before_collecting(phase: str, info: object) -> None:
        if phase == "start":
            collecting_threads.add(get_ident())

    def after_collecting(phase: str, info: object) -> None:
        if phase == "stop":
            collecting_threads.discard(get_ident())

    # `may_look_away` allows `graph/tracing.py` to remove the hook while it does its own work, which is then quicker.
    # That must not hide anything from another tool. And from Python 3.12 on, switching costs more than it saves.
    is_only_tool = settrace is sys.settrace and (other_tool is None or getattr(other_tool, "may_look_away", False))
    thread_hook = on_call if other_tool is None else on_call_with_other_tool
    vars(thread_hook)["may_look_away"] = is_only_tool and sys.version_info < (3, 12)
    gc.callbacks.insert(0, before_collecting)
    gc.callbacks.append(after_collecting)
    settrace(thread_hook)
    try:
        yield
    finally:
        gc.callbacks.remove(before_collecting)
        gc.callbacks.remove(after_collecting)
        read_set.on_unguardable_read = None  # this callback may raise to stop the function, which has now ended
        if sys.gettrace() is None and sys.exception():  # Python removes a hook that has raised
            settrace(other_tool)
        elif sys.gettrace() is not thread_hook:  # a tool has taken over the thread's hook
            read_set.lose_track(_LOST_TRACK)
        else:
            settrace(other_tool)
            if open_frames:  # a tool has taken over a frame's hook
                read_set.lose_track(_LOST_TRACK)
        open_frames.clear()


def _is_printing(frame: FrameType) -> bool:
    """Return whether the frame runs the `write` or `flush` method of standard output or standard error."""
    if frame.f_code.co_name not in ("write", "flush"):
        return False
    stream = frame.f_locals.get("self")
    return stream is not None and (stream is sys.stdout or stream is sys.stderr)


def _serves_trusted_code(frame: FrameType | None) -> bool:
    """Return whether the frame is in the standard library, and was called, perhaps indirectly, by a trusted library.

    A module that draws random numbers or reads the clock never counts, whoever calls it.
    """
    depth = 0
    while frame:
        module = trust.module_of(frame.f_globals)
        if not trust.is_standard(module):
            return depth > 0 and trust.is_pure(module)
        if trust.is_volatile(module):
            return False
        frame = frame.f_back
        depth += 1
    return False

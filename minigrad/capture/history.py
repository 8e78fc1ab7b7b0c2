"""Counts what a jitted function has done on its calls, and warns once if it keeps taking a slow way.

A call is quick if it replays a cached trace. A call that no cached trace fits is a *miss*, and the function's Python
has to run. It runs in one of three ways: to make a new trace, in eager mode, or as a *rerun*, in which compiled code
still does the work of the ops (see `reruns.py`). Traces are cached under the *description* of a call's arguments, which
is a `Spec` (see `arguments.py`).

`trace_cache.py` and `reruns.py` report each miss here, and `report.py` shows the counts and the reasons to the user.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from minigrad.capture.arguments import Arguments, Spec, children, parts
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.trace_attempt import NoReplayReason
from minigrad.core.errors import warn

# A warning comes after this many misses in a row.
WARN_AFTER_MISSES = 6
# A warning also comes once compiled code has handed this many calls over to eager mode, if that is over one in ten.
WARN_AFTER_FALLBACKS = 20
# The report lists this many of the latest traces and compiles.
MAX_ENTRIES = 20
# The ids of at most this many random streams are remembered.
_MAX_STREAMS = 1024


class HistoryEntry(NamedTuple):
    """One call that made a trace or compiled some code. It is one row of the table in `step.report()`."""

    call: int  # the number of the call, from 1
    why: str  # why the Python had to run
    ops: int  # how many ops the graph has
    seconds: float  # how long the Python took
    # This is None if later calls can replay the trace. Otherwise it says why not, or is "" for a compiled rerun.
    no_replay_cause: str | None
    code_status: list[str] | None  # the `CachedCode.status` of new code, which a background compile updates; else None


class History:
    """The record of one jitted function's calls.

    Attributes:
        calls: How many calls there have been. Do not rename this, since `compiler/cpu/bridge.c` increments it too.
        cached_traces: How many calls have made a trace that later calls may replay.
        reruns: How many calls have run the Python under a tracer, and left no trace that could be replayed.
        eager_calls: How many calls have run in eager mode.
        compiles: How many calls have needed new code.
        unreplayable_in_a_row: How many of the latest misses in a row had a reason why they could not be replayed.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.entries = deque[HistoryEntry](maxlen=MAX_ENTRIES)
        self.calls = self.reruns = self.cached_traces = self.eager_calls = self.compiles = 0
        self.unreplayable_in_a_row = 0
        self._fallbacks = 0  # the calls that compiled code has handed over to eager mode
        self._slow_misses_in_a_row = 0
        self._missed_at = 0  # the number of the latest call that missed
        self._has_warned = False
        self._previous_arguments: dict[str, Spec] | None = None  # as `explain_miss` last saw them
        self._streams: set[int] = set()  # the ids of the random streams under which calls have missed

    @property
    def previous_call_missed(self) -> bool:
        return self._missed_at == self.calls - 1

    def explain_miss(self, arguments: Arguments, last_trace: CachedTrace | None) -> str:
        """Return why the Python has to run. This is for a miss whose reason the search of the cache has not found.

        `last_trace` is the latest trace that was made for arguments with this description, if there is one.
        """
        before = self._previous_arguments
        self._previous_arguments = arguments.names
        if last_trace and last_trace.no_replay_reason:
            return last_trace.no_replay_reason.cause
        if before is None:
            return "the first call"
        for name, spec in arguments.names.items():
            for old, new in zip(parts(before.get(name, spec)), parts(spec)):
                # If two containers differ only in their items, a later part names the difference more exactly.
                # The first four entries of a container's `Spec` describe the container itself, and the rest its items.
                is_same_container = children(old) and len(old) == len(new) and old[:4] == new[:4]
                if old == new or is_same_container:
                    continue
                if old[0] == new[0] and old[0] in ("tensor", "array") and old[1] != new[1]:
                    return f"the shape of '{name}' was {old[1]} and now is {new[1]}"
                return f"the argument '{name}' was {_in_words(old)} and now is {_in_words(new)}"
        return "its arguments or the grad mode have changed"

    def note_trace(self, cached_trace: CachedTrace, why: str, seconds: float, is_new_code: bool) -> None:
        """Count a call that has made a new trace. `why` its Python ran, and for how many `seconds`, is for reports."""
        reason = cached_trace.no_replay_reason
        if reason is None:
            self.cached_traces += 1
        else:
            self.reruns += 1
        if is_new_code:
            self.compiles += 1
        cause = None if reason is None else reason.cause
        if reason is None or is_new_code or cause != why:  # otherwise the entry would only repeat an earlier one
            status = cached_trace.code.status if is_new_code else None
            self.entries.append(HistoryEntry(self.calls, why, len(cached_trace.graph.calls), seconds, cause, status))

    def note_compiled_rerun(self, why: str, ops: int, seconds: float, code_status: list[str]) -> None:
        self.compiles += 1
        self.entries.append(HistoryEntry(self.calls, why, ops, seconds, "", code_status))

    def note_fallback(self, cause: str, remedy: str) -> None:
        """Count a call that compiled code has handed over to eager mode. A few cost little, so only many warn."""
        self._fallbacks += 1
        is_common = self._fallbacks >= WARN_AFTER_FALLBACKS and 10 * self._fallbacks > self.calls
        if is_common and not self._has_warned:
            self._has_warned = True
            warn(
                f"mg.jit has run {self._fallbacks} of {self.calls} calls of {self.name} in eager mode, which is right "
                f"but slow. {cause}. {remedy}",
                RuntimeWarning,
            )

    def note_miss(
        self, key: Spec, why: str, reason: NoReplayReason | None, previous_reason: NoReplayReason | None, is_slow: bool
    ) -> None:
        """Count a call that no cached trace has fitted, and warn if such calls keep coming.

        Args:
            key: The description of the call, whose last item is the id of its random stream.
            why: Why the Python had to run.
            reason: Why later calls cannot replay this call, if they cannot.
            previous_reason: The same, for the previous trace of a call with this description.
            is_slow: Whether the miss counts towards a warning. Under `mg.jit(wait=False)`, calls do not wait for the
                compiler, so a call with a new description, such as a new shape, does not count.
        """
        # In data-parallel training, each device has a copy of the model, called a replica. Each replica has a random
        # stream of its own, and so is expected to need a trace of its own.
        stream_id = key[-1]
        is_new_replica = stream_id not in self._streams
        if len(self._streams) < _MAX_STREAMS:
            self._streams.add(stream_id)

        if not self.previous_call_missed:
            self._slow_misses_in_a_row = 0
        if is_slow and not is_new_replica:
            self._slow_misses_in_a_row += 1
        self._missed_at = self.calls
        self.unreplayable_in_a_row = self.unreplayable_in_a_row + 1 if reason else 0

        if self._has_warned:
            return
        has_recurred = previous_reason or self.unreplayable_in_a_row > 2
        # A reason with an empty cause has nothing to tell the user.
        if reason and reason.cause and not reason.may_be_temporary and has_recurred:
            message = (
                f"runs the Python of {self.name} on every call, which is right but slow. {reason.cause}. "
                f"{reason.remedy}"
            )
        elif self._slow_misses_in_a_row >= WARN_AFTER_MISSES - 1:  # the very first call counted as a new replica
            message = (
                f"has had to run the Python of {self.name} on {WARN_AFTER_MISSES} calls in a row, which is slow: "
                f"{why}. Pass what changes as a float or a tensor, and keep shapes the same; or give mg.jit wait=False."
            )
        else:
            return
        self._has_warned = True
        warn(f"mg.jit {message}", RuntimeWarning)


def _in_words(spec: Spec) -> str:
    """Return a phrase for the value that `spec` describes. `arguments.py` lists the items of each kind of `Spec`."""
    tag = spec[0]
    if tag in ("tensor", "array"):
        return f"a {spec[2]} {tag} of shape {spec[1]}"
    if tag == "number":
        return f"of type {spec[1].__name__}"
    if tag == "object":
        return f"the {type(spec[1].value).__name__} at {id(spec[1].value):#x}"
    if tag == "value":
        return f"the {spec[1].__name__} {spec[2]!r}"
    return f"a {spec[1].__name__} of {len(children(spec))}"

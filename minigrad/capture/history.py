"""What a jitted function has done on its calls, and the one warning if that is slow."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from minigrad.capture.arguments import Arguments, Spec, children, parts
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.trace_attempt import NoReplayReason
from minigrad.core.errors import warn

WARN_AFTER = 6  # calls in a row that no trace has fitted
WARN_AFTER_FALLBACKS = 20
MOST_EVENTS = 20


class Event(NamedTuple):
    call: int
    why: str
    ops: int
    seconds: float  # for the Python
    verdict: str | None
    code: list[str] | None  # its status, if it was new


class History:
    def __init__(self, name: str) -> None:
        self.name, self.events = name, deque[Event](maxlen=MOST_EVENTS)
        self.calls = self.reruns = self.cached_traces = self.eager_calls = self.compiles = 0
        self.unproven = 0  # runs in a row that could serve only their own call
        self._fallbacks = 0  # calls that compiled code has left to eager mode
        self._streak, self._missed_at, self._has_warned = 0, 0, False
        self._names: dict[str, Spec] | None = None
        self._streams: set[int] = set()

    @property
    def has_just_missed(self) -> bool:
        return self._missed_at == self.calls - 1

    def why_new(self, arguments: Arguments, watched: CachedTrace | None) -> str:
        before, self._names = self._names, arguments.names
        if watched and watched.verdict:
            return watched.verdict.cause
        if before is None:
            return "the first call"
        for name, spec in arguments.names.items():
            for a, b in zip(parts(before.get(name, spec)), parts(spec)):
                if a != b and not (children(a) and len(a) == len(b) and a[:4] == b[:4]):
                    if a[0] == b[0] in ("tensor", "array") and a[1] != b[1]:
                        return f"the shape of '{name}' was {a[1]} and now is {b[1]}"
                    return f"the argument '{name}' was {_in_words(a)} and now is {_in_words(b)}"
        return "its arguments or the grad mode have changed"

    def ran(self, cached_trace: CachedTrace, why: str, seconds: float, is_new_code: bool) -> None:
        verdict = cached_trace.verdict
        self.cached_traces += verdict is None
        self.reruns += verdict is not None
        self.compiles += is_new_code
        if verdict is None or is_new_code or verdict.cause != why:
            code = cached_trace.code.status if is_new_code else None
            self.events.append(
                Event(self.calls, why, len(cached_trace.graph.calls), seconds, verdict and verdict.cause, code)
            )

    def compiled_a_rerun(self, why: str, ops: int, seconds: float, code: list[str]) -> None:
        self.compiles += 1
        self.events.append(Event(self.calls, why, ops, seconds, "", code))

    def fell_back(self, cause: str, cure: str) -> None:
        """Now and then that costs little, so the warning waits until it has become common."""
        self._fallbacks += 1
        if not self._has_warned and self._fallbacks >= WARN_AFTER_FALLBACKS and 10 * self._fallbacks > self.calls:
            self._has_warned = True
            warn(
                f"mg.jit has run {self._fallbacks} of {self.calls} calls of {self.name} in eager mode, which is right "
                f"but slow. {cause}. {cure}",
                RuntimeWarning,
            )

    def missed(
        self, key: Spec, why: str, verdict: NoReplayReason | None, previous: NoReplayReason | None, is_slow: bool
    ) -> None:
        """`previous` is the verdict on the run before this one that had the same description."""
        is_new_replica = key[-1] not in self._streams  # each needs its own recording
        self._streams.update([key[-1]] * (len(self._streams) < 1024))
        self._streak = self._streak * self.has_just_missed + (is_slow and not is_new_replica)
        self._missed_at, self.unproven = self.calls, self.unproven + 1 if verdict else 0
        if self._has_warned:
            return
        if verdict and verdict.cause and not verdict.may_pass and (previous or self.unproven > 2):
            cause, cure, _ = verdict
            message = f"runs the Python of {self.name} on every call, which is right but slow. {cause}. {cure}"
        elif self._streak >= WARN_AFTER - 1:
            cure = "Pass what changes as a float or a tensor, and keep shapes the same; or give mg.jit wait=False."
            message = (
                f"has had to run the Python of {self.name} on {WARN_AFTER} calls in a row, which is slow: {why}. {cure}"
            )
        else:
            return
        self._has_warned = True
        warn(f"mg.jit {message}", RuntimeWarning)


def _in_words(spec: Spec) -> str:
    if spec[0] in ("tensor", "array"):
        return f"a {spec[2]} {spec[0]} of shape {spec[1]}"
    if spec[0] == "number":
        return f"of type {spec[1].__name__}"
    if spec[0] == "object":
        return f"the {type(spec[1].value).__name__} at {id(spec[1].value):#x}"
    kind = spec[1].__name__
    return f"the {kind} {spec[2]!r}" if spec[0] == "value" else f"a {kind} of {len(children(spec))}"

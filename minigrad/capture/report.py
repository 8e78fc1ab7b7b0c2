"""`step.report()`: what was recorded and compiled, and where the time of a call goes."""

from __future__ import annotations

import linecache
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.history import Event, History
from minigrad.capture.origins import Origin
from minigrad.compiler.timing import time_ops
from minigrad.text import counted, escaped, html_table, printable, text_table

MOST_LINES = 12
_UNKNOWN = Origin("(no layer)", "", "")


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or let a notebook show it."""

    parts: list[Any]  # each a sentence, or a table with its numeric columns

    def __repr__(self) -> str:
        return "\n\n".join(printable(part) if isinstance(part, str) else text_table(*part) for part in self.parts)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escaped(part)}</p>" if isinstance(part, str) else html_table(*part) for part in self.parts)


def report_on(history: History, cached_trace: CachedTrace | None) -> Report:
    parts: list[Any] = [f"mg.jit({history.name}): {summary_of(history)}."]
    if history.events:
        heading = ["Call", "Why the Python ran", "Ops", "Python", "Code", "Serves later calls"]
        parts.append(([heading, *map(_event_row, history.events)], [0, 2, 3]))
    if cached_trace is None or not cached_trace.graph.calls:
        return Report(parts)
    timing = time_ops(
        cached_trace.graph, cached_trace.sources, cached_trace.graph_key, cached_trace.example, cached_trace.answers
    )
    if isinstance(timing, str):
        return Report([*parts, f"Nothing was timed: {timing}."])
    whole, shares = timing
    by_layer: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    by_line: dict[str, float] = defaultdict(float)
    for origin, share in shares.items():
        origin = origin or _UNKNOWN
        by_layer[origin.path, origin.layer][origin.is_backward] += share
        by_line[origin.line] += share

    def cells(*shares: float) -> list[str]:
        return [*(_duration(whole * share) if share else "" for share in shares), f"{sum(shares):.0%}"]

    layers = [[*layer, *cells(*pair)] for layer, pair in sorted(by_layer.items(), key=lambda item: -sum(item[1]))]
    lines = [[*_quoted(line), *cells(by_line[line])] for line in sorted(by_line, key=lambda line: -by_line[line])]
    return Report(
        [
            *parts,
            f"The compiled code of the latest trace takes {_duration(whole)} a call. Fused ops share their time.",
            ([["Path", "Layer", "Forward", "Backward", "Share"], *layers], [2, 3, 4]),
            ([["Line", "Source", "Time", "Share"], *lines[:MOST_LINES]], [2, 3]),
        ]
    )


def summary_of(history: History) -> str:
    slow = [(history.reruns, "ran the Python again"), (history.eager_calls, "ran eagerly")]
    counts = [
        counted(history.calls, "call"),
        counted(history.cached_traces, "trace"),
        counted(history.compiles, "compile"),
    ]
    return ", ".join([*counts, *(f"{count:,} {what}" for count, what in slow if count)])


def _event_row(event: Event) -> list[str]:
    serves = "yes" if event.verdict is None else f"no: {_short(event.verdict)}".rstrip(": ")
    code = event.code[0] if event.code else "reused"
    return [f"{event.call:,}", _short(event.why), f"{event.ops:,}", _duration(event.seconds), code, serves]


def _short(text: str) -> str:
    """With a file's name in place of its path."""
    path, colon, rest = text.partition(".py:")
    return os.path.basename(path) + colon + rest if colon else text


def _quoted(line: str) -> list[str]:
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if line else ""
    return [os.path.basename(line) or "(minigrad)", source if len(source) <= 60 else f"{source[:57]}..."]


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{1 if seconds * scale < 10 else 0}f} {unit}"

"""`step.report()`: tells the user what `mg.jit` has traced and compiled and why, and where the time of a call goes.

The first part of a report comes from the function's `History`. For the second part, `compiler/timing.py` times the ops
of the latest trace, and this file adds the times up by the layer and by the line that each op came from.
"""

from __future__ import annotations

import linecache
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.history import History, HistoryEntry
from minigrad.capture.origins import Origin
from minigrad.compiler.timing import time_ops
from minigrad.text import counted, escaped, html_table, printable, text_table

# The table of source lines shows this many of the slowest, each cut to this many characters.
MAX_LINES = 12
_MAX_SOURCE_WIDTH = 60
_UNKNOWN_ORIGIN = Origin("(no layer)", "", "")

# A part of a report is a sentence or a table. A table is a pair: its rows, and the indices of its numeric columns.
_Part: TypeAlias = str | tuple[Sequence[Sequence[str]], Sequence[int]]


@dataclass(frozen=True, repr=False)
class Report:
    """What the `report` method of a jitted function returns. Print it, or let a notebook show it as HTML."""

    parts: list[_Part]

    def __repr__(self) -> str:
        return "\n\n".join(printable(part) if isinstance(part, str) else text_table(*part) for part in self.parts)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escaped(part)}</p>" if isinstance(part, str) else html_table(*part) for part in self.parts)


def report_on(history: History, cached_trace: CachedTrace | None) -> Report:
    """Return the report for a function that has this history, and whose latest trace is `cached_trace`."""
    parts: list[_Part] = [f"mg.jit({history.name}): {summary_of(history)}."]
    if history.entries:
        heading = ["Call", "Why the Python ran", "Ops", "Python", "Code", "Serves later calls"]
        parts.append(([heading, *map(_history_row, history.entries)], [0, 2, 3]))
    if cached_trace is not None and cached_trace.graph.calls:
        parts += _timing_parts(cached_trace)
    return Report(parts)


def _timing_parts(trace: CachedTrace) -> list[_Part]:
    """Time the trace's compiled code. Return a sentence, a table by layer and a table by line."""
    timing = time_ops(trace.graph, trace.sources, trace.graph_key, trace.example_inputs, trace.host_values)
    if isinstance(timing, str):
        return [f"Nothing was timed: {timing}."]
    seconds, share_by_origin = timing
    by_layer: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])  # forward, then backward
    by_line: dict[str, float] = defaultdict(float)
    for origin, share in share_by_origin.items():
        origin = origin or _UNKNOWN_ORIGIN
        by_layer[origin.path, origin.layer][origin.is_backward] += share
        by_line[origin.line] += share

    def time_cells(*shares: float) -> list[str]:
        """Return each share as a duration, and then their sum as a percentage."""
        durations = [_duration(seconds * share) if share else "" for share in shares]
        return [*durations, f"{sum(shares):.0%}"]

    slowest_layers = sorted(by_layer, key=lambda layer: -sum(by_layer[layer]))
    slowest_lines = sorted(by_line, key=lambda line: -by_line[line])[:MAX_LINES]
    layer_rows = [[*layer, *time_cells(*by_layer[layer])] for layer in slowest_layers]
    line_rows = [[*_source_cells(line), *time_cells(by_line[line])] for line in slowest_lines]
    return [
        f"The compiled code of the latest trace takes {_duration(seconds)} a call. Fused ops share their time.",
        ([["Path", "Layer", "Forward", "Backward", "Share"], *layer_rows], [2, 3, 4]),
        ([["Line", "Source", "Time", "Share"], *line_rows], [2, 3]),
    ]


def summary_of(history: History) -> str:
    """Return the counts as a phrase, such as "3 calls, 2 traces, 2 compiles"."""
    counts = [
        counted(history.calls, "call"),
        counted(history.cached_traces, "trace"),
        counted(history.compiles, "compile"),
    ]
    if history.reruns:
        counts.append(f"{history.reruns:,} ran the Python again")
    if history.eager_calls:
        counts.append(f"{history.eager_calls:,} ran eagerly")
    return ", ".join(counts)


def _history_row(entry: HistoryEntry) -> list[str]:
    """Return the cells of one row of the first table. `HistoryEntry` explains the fields that they show."""
    if entry.no_replay_cause is None:
        serves_later_calls = "yes"
    else:
        serves_later_calls = f"no: {_without_folder(entry.no_replay_cause)}".rstrip(": ")
    code = entry.code_status[0] if entry.code_status else "reused"
    why = _without_folder(entry.why)
    return [f"{entry.call:,}", why, f"{entry.ops:,}", _duration(entry.seconds), code, serves_later_calls]


def _without_folder(text: str) -> str:
    """Return a message that starts with "folder/file.py:" without the folder, and any other message unchanged."""
    path, separator, rest = text.partition(".py:")
    return os.path.basename(path) + separator + rest if separator else text


def _source_cells(line: str) -> list[str]:
    """Return the short name and the source text of a line, which is given as "path:number", or "" if not known."""
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if line else ""
    if len(source) > _MAX_SOURCE_WIDTH:
        source = source[: _MAX_SOURCE_WIDTH - 3] + "..."
    return [os.path.basename(line) or "(minigrad)", source]


def _duration(seconds: float) -> str:
    if seconds >= 1:
        amount, unit = seconds, "s"
    elif seconds >= 1e-3:
        amount, unit = seconds * 1e3, "ms"
    else:
        amount, unit = seconds * 1e6, "µs"
    decimals = 1 if amount < 10 else 0
    return f"{amount:.{decimals}f} {unit}"

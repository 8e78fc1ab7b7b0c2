"""Limits how often a function is compiled when its traces cannot be replayed.

A replay runs the compiled code of an earlier call, and skips the function's Python. If that Python has to run on every
call instead, its graph may be different every time:

    def step(x):
        seen.append(x)
        return mg.stack(seen).sum()    # one more input on each call

A compile takes far longer than a call, so compiling each of those graphs would be ruinous. `CompileBudget` therefore
allows a graph to be compiled only when its structure comes a second time, and allows each function only a few
structures. Any other graph is evaluated op by op. `trace_cache.py` and `reruns.py` consult the budget.
"""

from __future__ import annotations

from collections import deque

from minigrad.compiler import background
from minigrad.compiler.code_cache import CachedCode
from minigrad.compiler.ir import CompiledCall
from minigrad.compiler.toolchain import CannotBuild
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.tracing import Sources

# How many structures of graph one function may compile, and how many recent graphs are remembered to spot a repeat.
MAX_STRUCTURES = 12


def load(code: CachedCode, sources: Sources, graph_key: GraphKey, wait: bool) -> CompiledCall | None:
    """Return the compiled code as a function, bound to one graph's state and constants.

    The code is built first if need be, in the background unless `wait`. The result is None if the code is not ready
    yet. It is also None, after a warning, if the code cannot be built.
    """
    if not (code.is_built or code.problem):
        if wait:
            code.build()
        else:
            background.submit(code.build)
    try:
        if code.problem:
            raise code.problem
        return code.program.bind(code.given(sources, graph_key)) if code.is_built else None
    except CannotBuild as problem:
        code.problem = problem.with_traceback(None)
        problem.warn()
        return None


class CompileBudget:
    """Decides which of one function's graphs are compiled. `wait` says whether a call waits for the compiler."""

    def __init__(self, wait: bool) -> None:
        self.wait = wait
        # Both of these hold the hashes of graph keys, which identify a graph's structure.
        self._allowed: set[int] = set()
        self._seen_lately = deque[int](maxlen=MAX_STRUCTURES)
        # The code of the latest attempt to load, if that attempt failed.
        self._awaited: CachedCode | None = None

    def allows(self, graph_key: GraphKey) -> bool:
        """Note that this graph has come, and return whether it may be compiled."""
        structure = hash(graph_key.key)
        if structure in self._seen_lately and len(self._allowed) < MAX_STRUCTURES:
            self._allowed.add(structure)
        self._seen_lately.append(structure)
        return structure in self._allowed

    def has_allowed(self, graph_key: GraphKey) -> bool:
        """Return whether this graph has been allowed before, without noting that it has come again."""
        return hash(graph_key.key) in self._allowed

    def load(self, code: CachedCode, sources: Sources, graph_key: GraphKey) -> CompiledCall | None:
        """Call this file's function `load`, and remember for `can_run_code` whether that worked."""
        call = load(code, sources, graph_key, self.wait)
        self.note_outcome(code, is_loaded=call is not None)
        return call

    def note_outcome(self, code: CachedCode, is_loaded: bool) -> None:
        self._awaited = None if is_loaded else code

    @property
    def can_run_code(self) -> bool:
        """Whether compiled code is available: False if the latest build failed, or is still running."""
        return self._awaited is None or (self._awaited.is_built and not self._awaited.problem)

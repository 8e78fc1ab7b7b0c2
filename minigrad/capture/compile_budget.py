"""Which graphs are compiled for a function whose traces do not last, so that it cannot compile without end."""

from __future__ import annotations

from collections import deque
from typing import Any

from minigrad.compiler import background
from minigrad.compiler.code_cache import Code
from minigrad.compiler.toolchain import CannotBuild
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.tracing import Sources

MOST_STRUCTURES = 12


def load(code: Code, sources: Sources, graph_key: GraphKey, wait: bool) -> Any:
    """The code, bound to one graph's state and constants. None if it is not ready, or cannot be built."""
    if not (code.is_built or code.problem):
        code.build() if wait else background.submit(code.build)
    try:
        if code.problem:
            raise code.problem
        return code.program.bind(code.given(sources, graph_key)) if code.is_built else None
    except CannotBuild as problem:
        code.problem = problem.with_traceback(None)
        problem.warn()
        return None


class CompileBudget:
    """A graph is compiled when it comes a second time. The first time, NumPy runs it."""

    def __init__(self, wait: bool) -> None:
        self.wait = wait
        self._allowed: set[int] = set()  # the hashes of structures
        self._seen_lately = deque[int](maxlen=MOST_STRUCTURES)
        self._awaited: Code | None = None  # the latest that could not be loaded

    def allows(self, graph_key: GraphKey) -> bool:
        structure = hash(graph_key.key)
        if structure in self._seen_lately and len(self._allowed) < MOST_STRUCTURES:
            self._allowed.add(structure)
        self._seen_lately.append(structure)
        return structure in self._allowed

    def has_allowed(self, graph_key: GraphKey) -> bool:
        return hash(graph_key.key) in self._allowed

    def load(self, code: Code, sources: Sources, graph_key: GraphKey) -> Any:
        call = load(code, sources, graph_key, self.wait)
        self.note_outcome(code, call is not None)
        return call

    def note_outcome(self, code: Code, is_loaded: bool) -> None:
        self._awaited = None if is_loaded else code

    @property
    def can_run_code(self) -> bool:
        """It is false with no compiler, and while one is at work in the background."""
        return self._awaited is None or (self._awaited.is_built and not self._awaited.problem)

"""Compiled code, found by a graph's structure. Most numbers are inputs, so new ones cost no passes and no compile."""

from __future__ import annotations

import gc
import os
import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from minigrad.compiler import background, compilers, toolchain
from minigrad.compiler.cpu import threads
from minigrad.compiler.ir import Given
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import Program, make_program
from minigrad.core.locks import new_lock
from minigrad.core.system import IN_A_BROWSER
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.tracing import Sources

MOST_STRUCTURES = 64
LARGEST_FIXED = 1 << 16  # elements

_latest: OrderedDict[Hashable, Code] = OrderedDict()
_lock = new_lock()


class Code:
    """It serves every graph with this outline whose constants are the same, apart from those that are free.

    Free ones that one spot in the program gives again and again, as in a loop, share an input while they are equal.
    """

    def __init__(self, graph: Graph, sources: Sources, graph_key: GraphKey, free: set[int], loners: set[int]) -> None:
        constants, alike = list(graph_key.constants.items()), defaultdict[Hashable, list[int]](list)
        for i in sorted(free):
            var, data = constants[i]
            alike[
                i if i in loners or data.size > 1 else (var.site, var.shape, var.dtype, var.device, data.tobytes())
            ].append(i)
        self.free, self.loners = free, loners
        self._groups = [each for group in alike.values() for each in ([group] if group[2:] else [[i] for i in group])]
        self._fixed = {i: data.tobytes() for i, (_, data) in enumerate(constants) if i not in free}
        self.is_built, self.status = False, ["not ready"]  # in a list, so that a report can follow it without the code
        self.problem: Exception | None = None
        if IN_A_BROWSER:  # known at once, so no time goes on the passes, and no thread is started
            self.problem, self.status[0] = toolchain.CannotBuild(compilers.find()), "no compiler in a browser"
        self._unlowered = [(graph, sources, self.groups_in(graph_key), graph_key.callbacks)]
        self._lock = new_lock()

    def groups_in(self, graph_key: GraphKey) -> list[list[Var]]:
        variables = list(graph_key.constants)
        return [[variables[i] for i in group] for group in self._groups]

    def misfits(self, graph_key: GraphKey) -> set[int]:
        values = list(graph_key.constants.values())
        parted = [group for group in self._groups if group[1:] and len({values[i].tobytes() for i in group}) > 1]
        return {i for i, data in self._fixed.items() if values[i].tobytes() != data}.union(*parted)

    def given(self, sources: Sources, graph_key: GraphKey) -> Given:
        constants = list(graph_key.constants.values())
        arrays = [*sources.state.values(), *(constants[group[0]].reshape(-1) for group in self._groups)]
        return Given(arrays, graph_key.callbacks)

    @property
    def program(self) -> Program:
        with self._lock:
            if self._unlowered:
                with nullcontext() if background.is_current() else collector_paused():
                    self._program = make_program(*lower(*self._unlowered[0]))
                self._unlowered = []
        return self._program

    def build(self) -> None:
        with self._lock:
            if self.is_built or self.problem:
                return
            started = time.perf_counter()
            try:
                verb, self.is_built = "compiled" if self.program.build() else "loaded from the cache", True
                self.status[0] = f"{verb} in {time.perf_counter() - started:.2f} s"
            except Exception as error:
                if not (isinstance(error, toolchain.CannotBuild) or background.is_current()):
                    raise
                self.problem, self.status[0] = error, "failed"


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and few cycles. Collecting would take a tenth of its time, and find nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_code(graph: Graph, sources: Sources, graph_key: GraphKey) -> Code:
    roles = [(var in sources.state, var in sources.host, var in sources.numbers) for var in graph.inputs]
    key = _Key((graph_key.key, *roles, threads.count(), compilers.settings(), os.environ.get("MINIGRAD_CACHE_DIR")))
    with _lock:
        code = _latest.get(key)
        if code is None:
            code = _latest[key] = Code(graph, sources, graph_key, likely_to_vary(graph_key), set())
        elif misfits := code.misfits(graph_key):
            free = likely_to_vary(graph_key) | code.free | misfits
            code = _latest[key] = Code(graph, sources, graph_key, free, code.loners | misfits)
        _latest.move_to_end(key)
        while len(_latest) > MOST_STRUCTURES:
            _latest.popitem(last=False)
    return code


class _Key(tuple[Hashable, ...]):
    """It is long, so it is hashed only once."""

    def __hash__(self) -> int:
        return vars(self).get("hash") or vars(self).setdefault("hash", super().__hash__())


def likely_to_vary(graph_key: GraphKey) -> set[int]:
    """The floats, but for those that let the compiler leave out work. Any other constant is freed once it varies."""
    factors: set[Var] = set()
    sent: set[Var] = set()
    for call in (call for graph in graph_key.graphs for call in reversed(graph.calls)):
        name = call.primitive.name
        factors.update(call.inputs if name in ("multiply", "chain") else call.inputs[1:] if name == "divide" else ())
        sent.update(call.inputs if name == "transfer" else ())
        if call.primitive.family.is_view and call.outputs[0] in factors:
            factors.update(call.inputs)

    def varies(var: Var, data: np.ndarray) -> bool:
        if data.size != 1 or data.dtype.kind != "f":
            return data.size > LARGEST_FIXED
        return bool(np.isfinite(data) and data != 0 and not (data == 1 and var in factors))

    return {i for i, (var, data) in enumerate(graph_key.constants.items()) if varies(var, data) and var not in sent}

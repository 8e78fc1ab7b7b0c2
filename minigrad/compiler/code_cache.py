"""The in-memory cache of generated code. It lets a new trace reuse the code that was made for an earlier trace.

`mg.jit` traces a function again whenever some Python value that the function reads has changed. The new graph usually
has the same ops as before, and differs only in a few constants. So code is looked up by the graph's *structure* (its
`GraphKey`), and each constant is treated in one of two ways:

- A **fixed** constant is built into the code, where the compiler can exploit its value.
- A **run-time** constant is an input of the code. Each trace supplies its own value, at no cost in compiling.

Most floats are run-time constants from the start (see `likely_to_vary`). Any other constant starts out fixed, and
becomes a run-time constant the first time that it differs between two traces. With a tensor `i` of integers:

    trace 1    (i + 2) * 0.5    the integer 2 is fixed, and 0.5 is a run-time constant    compiles
    trace 2    (i + 2) * 0.7    only the run-time constant differs                        reuses the code
    trace 3    (i + 3) * 0.7    the fixed constant differs, so it stops being fixed       compiles again
    trace 4    (i + 4) * 0.9    only run-time constants differ                            reuses the code

The compiled libraries have a second cache, on disk, which is keyed by their source: see `disk_cache.py`.
"""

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
from minigrad.compiler.ir import TraceData
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import Program, make_program
from minigrad.core.locks import new_lock
from minigrad.core.system import IN_A_BROWSER
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.tracing import Sources

MOST_STRUCTURES = 64  # the size of the cache, which drops the entry that has gone unused the longest
LARGEST_FIXED = 1 << 16  # a constant of more elements than this is a run-time constant from the start
_FEWEST_TO_SHARE = 3  # so many equal run-time constants from one place in the program share an input

# The newest code for each structure, with the most recently used last.
_latest: OrderedDict[Hashable, CachedCode] = OrderedDict()
_lock = new_lock()


class CachedCode:
    """The code for every graph of one structure whose fixed constants have the same values.

    Nothing is done until it is needed: the passes run on the first use of `program`, and the C compiler in `build`.
    Constants are identified by their position in `GraphKey.constants`.

    Attributes:
        run_time: The positions of the run-time constants.
        varied: The positions of the constants that have made earlier code unusable. Each gets an input of its own.
        is_built: Whether the code has been compiled, and so is ready to run.
        status: A phrase for reports. It is in a list, so that a report can follow it without keeping the code alive.
        problem: The error that prevented the code from being built, if any.
    """

    def __init__(
        self, graph: Graph, sources: Sources, graph_key: GraphKey, run_time: set[int], varied: set[int]
    ) -> None:
        self.run_time, self.varied = run_time, varied
        self._groups = _share_inputs(graph_key, run_time, varied)
        self._fixed = {i: data.tobytes() for i, data in enumerate(graph_key.constants.values()) if i not in run_time}
        self.is_built = False
        self.status = ["not ready"]
        self.problem: Exception | None = None
        if IN_A_BROWSER:  # failing at once means that no time goes on the passes, and that no thread is started
            self.problem = toolchain.CannotBuild(compilers.find())
            self.status[0] = "no compiler in a browser"
        # The arguments for `lower`. The list is emptied once they have been used, so that the graph can be freed.
        self._unlowered = [(graph, sources, self.groups_in(graph_key), graph_key.callbacks)]
        self._lock = new_lock()

    def groups_in(self, graph_key: GraphKey) -> list[list[Var]]:
        """Return the run-time constants of a graph, in groups. Each group is one input of the code."""
        variables = list(graph_key.constants)
        return [[variables[i] for i in group] for group in self._groups]

    def mismatches(self, graph_key: GraphKey) -> set[int]:
        """Return the positions of the constants that prevent a graph from using this code.

        Those are the fixed constants that have another value, and the members of any group that are no longer equal.
        """
        values = list(graph_key.constants.values())
        unequal = [group for group in self._groups if len(group) > 1 and len({values[i].tobytes() for i in group}) > 1]
        return {i for i, data in self._fixed.items() if values[i].tobytes() != data}.union(*unequal)

    def given(self, sources: Sources, graph_key: GraphKey) -> TraceData:
        """Return what one trace must supply to this code: its state, its run-time constants and its callbacks.

        A *callback* is a Python function that an op calls, such as the one that makes the error of a failed check.
        """
        constants = list(graph_key.constants.values())
        arrays = [*sources.state.values(), *(constants[group[0]].reshape(-1) for group in self._groups)]
        return TraceData(arrays, graph_key.callbacks)

    @property
    def program(self) -> Program:
        """The generated program, which may not be compiled yet. The first use lowers the graph and runs the passes."""
        with self._lock:
            if self._unlowered:
                with nullcontext() if background.is_current() else collector_paused():
                    self._program = make_program(*lower(*self._unlowered[0]))
                self._unlowered = []
        return self._program

    def build(self) -> None:
        """Compile the program, unless that has been tried already.

        A `CannotBuild` is kept in `problem` and is not raised. In the background thread, so is any other error.
        """
        with self._lock:
            if self.is_built or self.problem:
                return
            started = time.perf_counter()
            try:
                verb = "compiled" if self.program.build() else "loaded from the cache"
                self.is_built = True
                self.status[0] = f"{verb} in {time.perf_counter() - started:.2f} s"
            except Exception as error:
                if not (isinstance(error, toolchain.CannotBuild) or background.is_current()):
                    raise
                self.problem = error
                self.status[0] = "failed"


def _share_inputs(graph_key: GraphKey, run_time: set[int], varied: set[int]) -> list[list[int]]:
    """Return the positions of the run-time constants, in groups that share one input of the code.

    A Python loop is unrolled by tracing, and creates the same constant once in each iteration. So equal numbers from
    one place in the program share a single input, for as long as they stay equal.
    """
    constants = list(graph_key.constants.items())
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for i in sorted(run_time):
        var, data = constants[i]
        if i in varied or data.size > 1:
            alike[i].append(i)
        else:
            alike[var.site, var.shape, var.dtype, var.device, data.tobytes()].append(i)
    groups = []
    for positions in alike.values():
        if len(positions) >= _FEWEST_TO_SHARE:
            groups.append(positions)
        else:
            groups += [[i] for i in positions]
    return groups


@contextmanager
def collector_paused() -> Iterator[None]:
    """Switch off Python's garbage collector for a block that makes many objects but few reference cycles.

    In tracing and compiling, collecting would take a tenth of the time, and would find nothing.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_code(graph: Graph, sources: Sources, graph_key: GraphKey) -> CachedCode:
    """Return code that can run this graph: the cached code if it fits, and otherwise new code that is not built yet."""
    roles = [(var in sources.state, var in sources.host, var in sources.numbers) for var in graph.inputs]
    key = _Key((graph_key.key, *roles, threads.count(), compilers.settings(), os.environ.get("MINIGRAD_CACHE_DIR")))
    with _lock:
        code = _latest.get(key)
        if code is None:
            code = _latest[key] = CachedCode(graph, sources, graph_key, likely_to_vary(graph_key), set())
        elif mismatches := code.mismatches(graph_key):
            run_time = likely_to_vary(graph_key) | code.run_time | mismatches
            code = _latest[key] = CachedCode(graph, sources, graph_key, run_time, code.varied | mismatches)
        _latest.move_to_end(key)
        while len(_latest) > MOST_STRUCTURES:
            _latest.popitem(last=False)
    return code


class _Key(tuple[Hashable, ...]):
    """A tuple that remembers its hash, since a key is as long as its graph and is looked up several times."""

    def __hash__(self) -> int:
        return vars(self).get("hash") or vars(self).setdefault("hash", super().__hash__())


def likely_to_vary(graph_key: GraphKey) -> set[int]:
    """Return the positions of the constants that should be run-time constants from the start.

    Those are the very large arrays, and the single floats. But a constant stays fixed if knowing it lets the compiler
    leave out work: a zero, an infinity or a NaN, a 1 that multiplies or divides, or a constant that is sent to another
    device.
    """
    factors: set[Var] = set()  # the values that something is multiplied or divided by
    transferred: set[Var] = set()
    for graph in graph_key.graphs:
        for call in reversed(graph.calls):  # backwards, so that a factor is known before the view that produces it
            name = call.primitive.name
            if name in ("multiply", "chain"):
                factors.update(call.inputs)
            elif name == "divide":
                factors.update(call.inputs[1:])
            elif name == "transfer":
                transferred.update(call.inputs)
            if call.primitive.family.is_view and call.outputs[0] in factors:
                factors.update(call.inputs)

    def varies(var: Var, data: np.ndarray) -> bool:
        if data.size != 1 or data.dtype.kind != "f":
            return data.size > LARGEST_FIXED
        return bool(np.isfinite(data) and data != 0 and not (data == 1 and var in factors))

    constants = graph_key.constants.items()
    return {i for i, (var, data) in enumerate(constants) if varies(var, data) and var not in transferred}

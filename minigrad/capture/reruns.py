"""Running a function's Python again, unwatched, for a call that no trace fits.

The function gets its real arguments. Its ops are only compared with those of earlier calls, and when it returns,
compiled code does their work. `rerun_tracer.py` has the comparing.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.compile_budget import CompileBudget
from minigrad.capture.grouped_events import TracerOfSteps
from minigrad.capture.history import History
from minigrad.capture.progress import Progress
from minigrad.capture.results import EscapedTensors, with_own_memory
from minigrad.capture.schedule_callbacks import Schedules
from minigrad.compiler.code_cache import find_code
from minigrad.compiler.cpu import bridge
from minigrad.compiler.cpu.program import CpuCall
from minigrad.core import Array, Tensor
from minigrad.core.arrays import root_array
from minigrad.core.errors import JitError
from minigrad.graph.analysis import work_of
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.tracing import Sources
from minigrad.random import stream

LEAST_OPS = 24  # A few ops on small tensors take less time in eager mode than a rerun takes to start and end.
MOST_DEBT = 12.0  # traces
CALLS_FOR_A_TRACE = 64  # A trace takes about as long as so many calls save by following the tree.
WORK_WORTH_A_TRACE = 60_000  # elements for each op. With less, eager mode is done before a trace would be.


class Ending(NamedTuple):
    """The compiled code for the calls that end at one event and leave the same tensors alive."""

    call: Callable[[list[Any]], list[Array]]
    sources: Sources


class Reruns:
    """Those of the calls with one description.

    A call that leaves the tree of events is traced, which costs more than eager mode. Each such call adds to a debt,
    and each call that stays on the tree pays some off. A function whose debt reaches a limit runs in eager mode.
    """

    def __init__(self, budget: CompileBudget, history: History, is_frozen: bool) -> None:
        self._budget, self._history, self._is_frozen = budget, history, is_frozen
        self._idle = deque[TracerOfSteps](maxlen=1)  # the tracer with the tree, while no call is using it
        self._varying_constants: set[tuple[Any, ...]] = set()
        self._suits_the_function = False
        self._debt = 0.0
        self._is_heavy = False  # whether the latest call had so much compiled work that it paid for its own trace

    def start_afresh(self, watched: CachedTrace) -> None:
        """Forget the tree, which may hold the tensors of a model that has been replaced, and allow a few traces."""
        self._idle.clear()
        self._debt = min(self._debt, MOST_DEBT - 2)
        is_trivial = len(watched.graph.calls) < LEAST_OPS and work_of(watched.graph) < WORK_WORTH_A_TRACE
        # What a rerun has changed cannot be taken back, so its compiled code must not give up on a call.
        self._suits_the_function = not (is_trivial or watched.may_need_eager_mode)

    @property
    def are_worth_it(self) -> bool:
        return self._suits_the_function and (self._debt < MOST_DEBT or self._is_heavy) and self._budget.can_run_code

    def run(self, call: Callable[[], Any], leaves: list[Any], watched: CachedTrace, why: str) -> Any:
        # No other thread gets this tracer meanwhile. Nor does a later call if this one fails and leaves tensors behind.
        try:
            tracer = self._idle.pop()
        except IndexError:
            tracer = self._new_tracer(watched)
        started = time.perf_counter()
        tracer.start()
        try:
            if self._debt >= MOST_DEBT:
                tracer.stop_remembering()
            returned = _run_python(call, leaves, tracer)
            self._take_the_step(tracer, why, started)
        except BaseException:
            tracer.end(has_failed=True)
            raise
        tracer.end(has_failed=False)
        self._idle.append(tracer)
        self._history.reruns += 1
        return with_own_memory(returned)

    def _new_tracer(self, watched: CachedTrace) -> TracerOfSteps:
        tracer = TracerOfSteps(watched.state, watched.sharing.written_state, self._varying_constants)
        vars(tracer).update(trusts_python_state=self._is_frozen, for_compiled_code=_ask_with_care)
        return tracer

    def _take_the_step(self, tracer: TracerOfSteps, why: str, started: float) -> None:
        survivors = EscapedTensors(tracer)
        ending = tracer.last.endings.get(survivors.memories) if tracer.is_following else None
        if ending is None:
            survivors.collect_garbage(generation=1)
            ending = tracer.last.endings.get(survivors.memories) if tracer.is_following else None

        if ending is not None:
            self._debt = max(0.0, self._debt - 1 / CALLS_FOR_A_TRACE)
            inputs = tracer.arguments + tracer.host_values
        else:
            self._debt = min(self._debt + 1, MOST_DEBT)
            ending = self._finish_the_trace(tracer, survivors, why, started)
            inputs = tracer.arguments + tracer.answers()

        if stream.generator in tracer.written:  # calls that draw take turns, so that no draw repeats
            with stream.lock:
                arrays = ending.call(inputs)
        else:
            arrays = ending.call(inputs)
        survivors.fill(arrays, ending.sources, inputs)

    def _finish_the_trace(self, tracer: TracerOfSteps, survivors: EscapedTensors, why: str, started: float) -> Ending:
        tracer.catch_up()
        graph, sources = tracer.finish([]), tracer.sources
        graph.outputs = survivors.outputs()
        tracer.note_written(tracer.written)
        _refuse_shared_memory(graph, sources, tracer.arguments)
        writes_an_argument = not graph.updates.keys().isdisjoint(sources.arguments)
        graph_key = GraphKey(graph)

        call = None
        if not tracer.has_run_users_ops and self._budget.allows(graph_key):  # such ops have run once already
            seconds, code = time.perf_counter() - started, find_code(graph, sources, graph_key)
            is_new = not code.is_built
            with Progress(self._history.name).of("compiling") if is_new else nullcontext():
                call = self._budget.load(code, sources, graph_key)
            if is_new:
                self._history.compiled_a_rerun(why, len(graph.calls), seconds, code.status)

        self._is_heavy = call is not None and work_of(graph) > WORK_WORTH_A_TRACE * len(graph.calls)
        if call is None:
            return Ending(lambda inputs: tracer.run_now(), sources)
        if tracer.is_repeatable and not writes_an_argument:  # the next call's argument might share memory with another
            tracer.last.endings[survivors.memories] = Ending(self._quickest_form(call), sources)
        return Ending(call, sources)

    def _quickest_form(self, call: Any) -> Any:
        is_worth_it = isinstance(call, CpuCall) and self._history.calls >= bridge.AFTER_CALLS
        loaded = bridge.load(self._budget.wait) if is_worth_it else None
        return call.in_c(loaded) if loaded else call


def _run_python(call: Callable[[], Any], leaves: list[Any], tracer: TracerOfSteps) -> Any:
    token = JitError.noted.set(refusals := list[JitError]())
    try:
        with tracer:
            for leaf in leaves:
                if isinstance(leaf, Tensor):
                    tracer.pass_in(leaf)
            returned = call()
    finally:
        JitError.noted.reset(token)
    if refusals:  # the function has caught it
        raise refusals[0]
    return returned


def _ask_with_care(compute: Callable[[int], float], source: object) -> Callable[[int], float]:
    return Schedules().for_compiled_code(compute, source)


def _refuse_shared_memory(graph: Graph, sources: Sources, arguments: list[Array]) -> None:
    """An argument was traced as memory of its own. That is wrong if a write goes to memory that it shares."""
    real: dict[Var, Array] = sources.state | dict(zip(sources.arguments, arguments))
    sharers = Counter(id(root_array(array)) for array in real.values())
    written = {id(root_array(real[home])) for home in graph.updates}
    for var, array in zip(sources.arguments, arguments):
        root = id(root_array(array))
        is_dense = array.flags.c_contiguous and getattr(array.flags, "writeable", True)
        if (root in written and sharers[root] > 1) or (var in graph.updates and not is_dense):
            raise JitError(
                "The function changes a tensor that shares memory with another, and mg.jit cannot start the call "
                "again, since it has changed Python state that cannot be put back.",
                "Write into a .copy(), or pass the whole tensor and take the view inside.",
            )

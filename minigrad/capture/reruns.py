"""Reruns: running a function's Python again on each call, while compiled code still does the work of its ops.

Usually `mg.jit` traces a function once, and *replays* it on later calls: it runs the compiled code and skips the
Python. *Guards* check that the Python values which the function read are still the same. But some functions can never
be replayed, because their Python has an effect of its own:

    @mg.jit
    def step(x, y):
        state.n += 1
        ...

Tracing such a step anew on every call would be far slower than eager mode. But its ops are nearly always those of an
earlier call. So in a *rerun*, the function gets its real arguments, and no guards are made. Its ops compute nothing:
`rerun_tracer.py` only compares them with a tree of the events of earlier calls (`event_tree.py`). When the function
returns, the code that was compiled for that branch of the tree runs, and the tensors that are still alive get their
values. `trace_cache.py` decides which calls are reruns.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

from minigrad.capture.arguments import Leaf
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.compile_budget import CompileBudget
from minigrad.capture.grouped_events import GroupingTracer
from minigrad.capture.history import History
from minigrad.capture.progress import Progress
from minigrad.capture.rerun_tracer import Site
from minigrad.capture.results import EscapedTensors, with_own_memory
from minigrad.capture.schedule_callbacks import Schedules
from minigrad.compiler.code_cache import find_code
from minigrad.compiler.cpu import bridge
from minigrad.compiler.cpu.program import CpuCall
from minigrad.compiler.ir import CompiledCall
from minigrad.core import Array, Tensor
from minigrad.core.arrays import root_array
from minigrad.core.errors import JitError
from minigrad.graph.analysis import work_of
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.tracing import Sources
from minigrad.random import stream

# Fewer ops than this, on small tensors, take less time in eager mode than a rerun takes just to start and to end.
MIN_OPS = 24
# The limit on the debt that `Reruns` describes. Its unit is the cost of tracing one call.
MAX_DEBT = 12.0
# Tracing one call costs about as much time as this many calls save by staying on the tree.
CALLS_TO_REPAY_A_TRACE = 64
# If an op handles fewer elements than this, eager mode computes it in less time than tracing it would take.
WORK_WORTH_A_TRACE = 60_000

R = TypeVar("R")


class Ending(NamedTuple):
    """The compiled code for the calls that end at one event of the tree, and that leave the same tensors alive."""

    call: CompiledCall
    sources: Sources


class Reruns:
    """Carries out the reruns of one function, for arguments with one description, and judges whether they pay.

    A description holds the arguments' structure, shapes and dtypes, but not the tensors' values (see `arguments.py`).

    A call that leaves the tree of events has to be traced, which costs more than eager mode. Each such call adds to a
    *debt*, and each call that stays on the tree pays a little of it off. If the debt reaches `MAX_DEBT`, the ops
    evidently keep changing, and the function runs in eager mode instead.
    """

    def __init__(self, budget: CompileBudget, history: History, is_frozen: bool) -> None:
        self._budget = budget
        self._history = history
        self._is_frozen = is_frozen
        # This holds the tracer, and so the tree, while no call is using it. A deque's `pop` is safe between threads.
        self._idle_tracer = deque[GroupingTracer](maxlen=1)
        self._varying_constants: set[Site] = set()  # see `RerunTracer`; this outlasts each tree
        self._suits_the_function = False
        self._debt = 0.0
        # Whether the latest traced call had so much work that compiled code paid for the tracing within that call.
        self._is_heavy = False

    def start_afresh(self, guarded_trace: CachedTrace) -> None:
        """Start again after the function has been traced with guards, which gave `guarded_trace`."""
        self._idle_tracer.clear()  # the tree may hold the tensors of a model that has since been replaced
        self._debt = min(self._debt, MAX_DEBT - 2)  # leave room for the traces that build a new tree
        graph = guarded_trace.graph
        is_trivial = len(graph.calls) < MIN_OPS and work_of(graph) < WORK_WORTH_A_TRACE
        # Some compiled code may stop at a failed check, and have the call start again in eager mode. A rerun cannot
        # allow that, since what its Python has changed cannot be undone.
        self._suits_the_function = not (is_trivial or guarded_trace.may_need_eager_mode)

    @property
    def are_worth_it(self) -> bool:
        """Whether the next call should be a rerun, rather than run in eager mode."""
        return self._suits_the_function and (self._debt < MAX_DEBT or self._is_heavy) and self._budget.can_run_code

    def run(self, call: Callable[[], R], leaves: list[Leaf], guarded_trace: CachedTrace, why: str) -> R:
        """Rerun the function, and return its result.

        Args:
            call: Calls the function with its arguments.
            leaves: The tensors, arrays and numbers among those arguments.
            guarded_trace: The latest trace that was made with guards. It shows which tensors are likely to be state.
            why: Why the Python has to run, for the report.
        """
        # The tracer is taken out, so that no other thread uses it meanwhile. If this call fails, the tracer is not put
        # back, since a later call would otherwise mistake the tensors that this one leaves behind for its own.
        try:
            tracer = self._idle_tracer.pop()
        except IndexError:
            tracer = self._new_tracer(guarded_trace)
        started = time.perf_counter()
        tracer.start()
        try:
            if self._debt >= MAX_DEBT:  # a heavy function still gains from compiled code, but its tree must not grow
                tracer.stop_remembering()
            returned = _run_python(call, leaves, tracer)
            self._run_ops(tracer, why, started)
        except BaseException:
            tracer.end(has_failed=True)
            raise
        tracer.end(has_failed=False)
        self._idle_tracer.append(tracer)
        self._history.reruns += 1
        return with_own_memory(returned)

    def _new_tracer(self, guarded_trace: CachedTrace) -> GroupingTracer:
        tracer = GroupingTracer(guarded_trace.state, guarded_trace.sharing.written_state, self._varying_constants)
        vars(tracer).update(trusts_python_state=self._is_frozen, for_compiled_code=_schedule_callback)
        return tracer

    def _run_ops(self, tracer: GroupingTracer, why: str, started: float) -> None:
        """Do the work of the ops that the Python has just requested, and give the live tensors their values."""
        escaped = EscapedTensors(tracer)  # in a rerun, these include the tensors that the function has returned
        ending = tracer.last_event.endings.get(escaped.memories) if tracer.is_on_tree else None
        if ending is None:  # some tensors may only seem alive, because the garbage collector has not run yet
            escaped.collect_garbage(generation=1)
            ending = tracer.last_event.endings.get(escaped.memories) if tracer.is_on_tree else None

        # The inputs are the arguments and the numbers that come from Python, such as a schedule's rate. The tracer has
        # those numbers in `host_values` if the call stayed on the tree, and `answers` gives them for a traced call.
        if ending is not None:
            self._debt = max(0.0, self._debt - 1 / CALLS_TO_REPAY_A_TRACE)
            inputs = tracer.arguments + tracer.host_values
        else:
            self._debt = min(self._debt + 1, MAX_DEBT)
            ending = self._make_ending(tracer, escaped, why, started)
            inputs = tracer.arguments + tracer.answers()

        if stream.generator in tracer.written:  # calls that draw random numbers run one at a time, so no draw repeats
            with stream.lock:
                arrays = ending.call(inputs)
        else:
            arrays = ending.call(inputs)
        escaped.fill(arrays, ending.sources, inputs)

    def _make_ending(self, tracer: GroupingTracer, escaped: EscapedTensors, why: str, started: float) -> Ending:
        """Finish this call's graph, and return a way to run it: compiled if the budget allows, or else op by op."""
        tracer.catch_up()
        graph = tracer.finish([])
        graph.outputs = escaped.outputs()
        sources = tracer.sources
        tracer.note_written(tracer.written)
        _refuse_shared_memory(graph, sources, tracer.arguments)
        writes_an_argument = not graph.updates.keys().isdisjoint(sources.arguments)
        graph_key = GraphKey(graph)

        call = None
        # A custom op has run already, while it was traced, and compiled code would run it a second time.
        if not tracer.has_run_custom_ops and self._budget.allows(graph_key):
            seconds = time.perf_counter() - started
            code = find_code(graph, sources, graph_key)
            is_new_code = not code.is_built
            with Progress(self._history.name).showing("compiling") if is_new_code else nullcontext():
                call = self._budget.load(code, sources, graph_key)
            if is_new_code:
                self._history.note_compiled_rerun(why, len(graph.calls), seconds, code.status)

        self._is_heavy = call is not None and work_of(graph) > WORK_WORTH_A_TRACE * len(graph.calls)
        if call is None:
            return Ending(lambda inputs: tracer.run_now(), sources)
        # Code that writes an argument is not kept, since the next call's argument might share memory with another.
        if tracer.is_fully_remembered and not writes_an_argument:
            tracer.last_event.endings[escaped.memories] = Ending(self._started_from_c(call), sources)
        return Ending(call, sources)

    def _started_from_c(self, call: Any) -> CompiledCall:
        """Return a twin of `call` that `bridge.c` starts, if that is worthwhile and possible. Else return `call`."""
        is_worth_it = isinstance(call, CpuCall) and self._history.calls >= bridge.AFTER_CALLS
        loaded = bridge.load(self._budget.wait) if is_worth_it else None
        return call.in_c(loaded) if loaded else call


def _run_python(call: Callable[[], R], leaves: list[Leaf], tracer: GroupingTracer) -> R:
    """Return `call()`, run under the tracer. A `JitError` is raised even if the function has caught it."""
    refusals: list[JitError] = []
    token = JitError.noted.set(refusals)
    try:
        with tracer:
            for leaf in leaves:
                if isinstance(leaf, Tensor):
                    tracer.pass_in(leaf)
            returned = call()
    finally:
        JitError.noted.reset(token)
    if refusals:
        raise refusals[0]
    return returned


def _schedule_callback(compute: Callable[[int], float], source: object) -> Callable[[int], float]:
    """Return `compute`, wrapped so that a user's schedule cannot write to tensors.

    In a replay, the wrapper also checks that the schedule has not broken a guard. A rerun has no guards to break.
    """
    return Schedules().for_compiled_code(compute, source)


def _refuse_shared_memory(graph: Graph, sources: Sources, arguments: list[Array]) -> None:
    """Raise if the graph writes to memory that an argument shares, or to an argument that is not dense and writeable.

    Each argument was traced as memory of its own, so the graph would be wrong in those cases.
    """
    real_arrays: dict[Var, Array] = sources.state | dict(zip(sources.arguments, arguments))
    users_of_root = Counter(id(root_array(array)) for array in real_arrays.values())
    written_roots = {id(root_array(real_arrays[var])) for var in graph.updates}
    for var, array in zip(sources.arguments, arguments):
        root = id(root_array(array))
        shares_written_memory = root in written_roots and users_of_root[root] > 1
        can_write_directly = array.flags.c_contiguous and getattr(array.flags, "writeable", True)
        if shares_written_memory or (var in graph.updates and not can_write_directly):
            raise JitError(
                "The function changes a tensor that shares memory with another, and mg.jit cannot start the call "
                "again, since it has changed Python state that cannot be put back.",
                "Write into a .copy(), or pass the whole tensor and take the view inside.",
            )

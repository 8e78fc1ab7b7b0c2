"""What happens when no trace fits a call: the Python runs again, which is always right.

Watching it costs a hundred times as much, and is the way to a trace. So a function that keeps missing is watched
ever more rarely. In between it is rerun (`reruns.py`), or runs in eager mode if its ops keep changing.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from minigrad.capture.arguments import Arguments, Spec
from minigrad.capture.cached_trace import CachedTrace, Sharing
from minigrad.capture.compile_budget import CompileBudget
from minigrad.capture.crosscheck import run_both
from minigrad.capture.history import History
from minigrad.capture.origins import LocatingTracer
from minigrad.capture.progress import Progress
from minigrad.capture.proxies import NeedsRealValue
from minigrad.capture.reruns import Reruns
from minigrad.capture.results import EscapedTensors, with_own_memory
from minigrad.capture.trace_attempt import KINDS, Choices, NoReplayReason, TraceAttempt, kind_of
from minigrad.compiler import compilers
from minigrad.compiler.code_cache import collector_paused
from minigrad.core.errors import JitError, NeedsEagerMode
from minigrad.core.locks import new_lock
from minigrad.graph.analysis import work_of
from minigrad.graph.tracing import Tracer
from minigrad.guards import line_tracer

MAX_TRACES = 32
LONGEST_UNWATCHED = 4**7  # calls
WORK_WORTH_A_COMPILE = 10**8  # elements. With fewer, NumPy is done before a compiler would be.


class Options(NamedTuple):
    check: bool
    static_argnums: Any
    static_argnames: Any
    frozen: bool
    wait: bool


@dataclass(eq=False, slots=True)
class Variant:
    """All that is known of the calls with one description."""

    reruns: Reruns
    cached_traces: list[CachedTrace] = field(default_factory=list)
    misses: int = 0  # in a row
    watched: CachedTrace | None = None  # the latest that was
    ints: dict[int, Any] = field(default_factory=dict)  # as they were then
    varying: frozenset[int] = frozenset()
    is_doubted: bool = False  # if so, the function gets its arguments as they are
    only_eager: NoReplayReason | None = None  # why its calls cannot be traced at all

    @property
    def is_due_for_watching(self) -> bool:
        patience = 3 if self.watched is None or self.watched.verdict else 8
        is_a_power_of_four = self.misses.bit_count() == 1 and self.misses.bit_length() % 2 == 1
        return self.misses <= patience or is_a_power_of_four or self.misses % LONGEST_UNWATCHED == 0


class TraceCache:
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self.options, self.history = function, options, History(name)
        self.variants: dict[Spec, Variant] = {}
        self.last: CachedTrace | None = None
        self._new_in_a_row = 0  # descriptions
        self._real: dict[str, str] = {}
        self._budget = CompileBudget(options.wait)
        self._forgotten: set[int] = set()  # for each trace that `_forget_replaced` has dropped, a hash of its state
        self._lock = new_lock()

    def call(self, key: Spec, arguments: Arguments, why: str | None) -> Any:
        is_new = key not in self.variants
        variant, history = self._variant(key), self.history
        variant.misses += 1
        self._new_in_a_row = (self._new_in_a_row * history.has_just_missed + 1) * is_new
        why = why or history.why_new(arguments, variant.watched)
        latest = variant.watched
        is_interactive = variant.is_due_for_watching or not latest or bool(latest.sharing.entangled(arguments.leaves))
        verdict: NoReplayReason | None
        if variant.only_eager:
            result, verdict = self.plainly(*arguments[:2]), variant.only_eager
        elif obstacle := line_tracer.obstacle():
            result, verdict = self.plainly(*arguments[:2]), NoReplayReason(*obstacle)
        elif is_new and self._new_in_a_row > 2 and (history.unproven > 1 or not self.options.wait):
            result, verdict = self.plainly(*arguments[:2]), self.last.verdict if self.last else None
        elif latest and not is_interactive:
            result, verdict = self._rerun(variant.reruns, latest, arguments, why), latest.verdict
        else:
            if variant.misses > MAX_TRACES:  # they are of no use, and every call tests their guards
                variant.cached_traces = []
            with compilers.asking_early() if self.options.wait and history.calls == 1 else nullcontext():
                result = self._take(variant, arguments, why)
            verdict = variant.only_eager or (variant.watched.verdict if variant.watched else None)
            self._forget_replaced(key, variant)
        previous = (latest.verdict if latest else None) or (variant.only_eager if variant.misses > 1 else None)
        history.missed(key, why, verdict, previous, self.options.wait or not is_new)
        return result

    def instead_of_compiled_code(self, error: NeedsEagerMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take a call in eager mode, after compiled code has given up on it and changed nothing."""
        self.history.fell_back(error.cause, error.cure)
        return self.plainly(args, kwargs)

    def _rerun(self, reruns: Reruns, latest: CachedTrace, arguments: Arguments, why: str) -> Any:
        if not reruns.are_worth_it:
            return self.plainly(*arguments[:2])
        return reruns.run(partial(self.function, *arguments.args, **arguments.kwargs), arguments.leaves, latest, why)

    def plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.history.eager_calls += 1
        return with_own_memory(self.function(*args, **kwargs))

    def _take(self, variant: Variant, arguments: Arguments, why: str) -> Any:
        started, progress = time.perf_counter(), Progress(self.history.name)
        try:
            run, cached_trace, survivors = self._record(variant, arguments, progress, takes_step=True)
        except NeedsEagerMode as error:
            if not error.is_repeatable:
                raise
            variant.only_eager = NoReplayReason(error.cause, error.cure)
            return self.plainly(*arguments[:2])
        if cached_trace.may_need_eager_mode and not run.can_undo:  # a later call could fail, with no way back
            variant.only_eager = cached_trace.verdict
        try:
            recorded, tracer, values = time.perf_counter(), run.tracer, run.inputs.formulas.values
            values[: len(arguments.leaves)] = arguments.leaves
            is_new_code = False
            if is_compiled := self._is_worth_compiling(cached_trace, tracer):
                is_new_code = not cached_trace.code.is_built
                with progress.of("compiling") if is_new_code else nullcontext():
                    is_compiled = cached_trace.load(self.options.wait)
                self._budget.note_outcome(cached_trace.code, is_compiled)
            self.history.ran(cached_trace, why, recorded - started, is_new_code)

            def step() -> Any:
                inputs = cached_trace.inputs_from(values)
                with cached_trace.lock:
                    arrays = cached_trace.call(inputs + cached_trace.answers) if is_compiled else tracer.run_now()
                cached_trace.date_writes(values)
                outputs = cached_trace.result.wrap(arrays)
                if survivors:
                    survivors.fill(arrays[len(outputs) :], cached_trace.sources, inputs)
                    outputs = [survivors.itself(x(), output) for x, output in zip(cached_trace.result.tensors, outputs)]
                return cached_trace.result.build(outputs, values)

            if not (self.options.check and cached_trace.verdict is None and is_compiled):
                return step()
            run.undo()
            return run_both(cached_trace, values, lambda: self.function(*arguments.args, **arguments.kwargs), step)
        except BaseException as error:
            run.undo()  # as after a replay that fails
            if not (isinstance(error, NeedsEagerMode) and run.can_undo):
                raise
            failure = error.with_traceback(None)
        finally:
            cached_trace.end_first_call()
            run.close()
        return self.instead_of_compiled_code(failure, *arguments[:2])

    def _is_worth_compiling(self, cached_trace: CachedTrace, tracer: Tracer) -> bool:
        if cached_trace.verdict is None:
            return True
        if tracer.has_run_users_ops:  # they have run once, in the Python state of that moment
            return False
        # A first call often changes state only to set it up. It must round as the replays after it do,
        # because it takes the place of one of them in a run that resumes from a checkpoint.
        if self.history.calls <= 1:
            return True
        # Such a run is seldom watched, and the reruns in between may have another graph, with no stand-ins.
        if work_of(cached_trace.graph) < WORK_WORTH_A_COMPILE:
            return self._budget.has_allowed(cached_trace.graph_key)
        return self._budget.allows(cached_trace.graph_key)

    def preview(self, key: Spec, arguments: Arguments) -> CachedTrace:
        """The trace for a call, with no step taken."""
        progress = Progress(self.history.name)
        run, cached_trace, _ = self._record(self._variant(key), arguments, progress, takes_step=False)
        run.undo()
        run.close()
        return cached_trace

    def _record(
        self, variant: Variant, arguments: Arguments, progress: Progress, takes_step: bool
    ) -> tuple[TraceAttempt, CachedTrace, EscapedTensors | None]:
        choices = Choices(self._real | dict.fromkeys(KINDS * variant.is_doubted, ""), is_frozen=self.options.frozen)
        ints = {i: leaf for i, leaf in enumerate(arguments.leaves) if kind_of(leaf) == "int"}
        if variant.watched and variant.watched.verdict is None:
            changed = {i for i, value in ints.items() if value != variant.ints[i]}
            variant.varying |= arguments.with_their_lists(changed)
            choices.ints = variant.varying
        variant.ints = ints
        run, sharing = self._run(arguments, choices, progress, takes_step)
        try:
            verdict, survivors = run.verdict(), None
            if verdict or self.options.frozen:
                survivors = EscapedTensors(run.tracer)
                survivors.collect_garbage(generation=2)
            cached_trace = CachedTrace(run, sharing, verdict, survivors)
        except BaseException as error:
            run.fail(error)
            raise
        variant.watched = self.last = cached_trace
        variant.reruns.start_afresh(cached_trace)
        variant.is_doubted = bool(verdict and run.read_set.doubts)
        if verdict is None:
            self._keep(variant, cached_trace)
        return run, cached_trace, survivors

    def _run(
        self, arguments: Arguments, choices: Choices, progress: Progress, asks: bool
    ) -> tuple[TraceAttempt, Sharing]:
        """Run the Python until it has been handed its arguments in a way that suits it."""
        while True:
            tracer = LocatingTracer(progress)
            tracer.asks_at_once = asks
            with progress.of("trace"), collector_paused():
                run = TraceAttempt(self.function, arguments, choices, tracer)
            real, error = run.kinds_to_make_real(), run.error
            sharing = Sharing(run)
            entangled = [] if error or real else sharing.entangled(arguments.leaves)
            if (real or entangled) and run.can_undo:
                run.undo()
                run.close()
                owners = {id(arguments.leaves[i]) for i in entangled}
                as_state = {i for i, leaf in enumerate(arguments.leaves) if id(leaf) in owners}
                choices = replace(choices, real=choices.real | real, as_state=choices.as_state | as_state)
                continue
            if not isinstance(error, Exception):  # with the line that needs it; a doubt holds for just one variant
                self._real = self._real | {kind: line for kind, line in (choices.real | real).items() if line}
            if entangled or (real and (isinstance(error, NeedsRealValue) or run.inputs.wants_real)):
                error = _too_late(real)
            if error is None:
                return run, sharing
            if isinstance(error, NeedsEagerMode):
                error.is_repeatable |= run.can_undo
            run.fail(error)
            run.close()
            try:
                raise error
            finally:
                del error

    def _variant(self, key: Spec) -> Variant:
        with self._lock:
            if key not in self.variants:
                idle = [old for old, variant in self.variants.items() if not variant.cached_traces]
                for old in idle[:-MAX_TRACES]:
                    del self.variants[old]
                self.variants[key] = Variant(Reruns(self._budget, self.history, self.options.frozen))
            return self.variants[key]

    def _forget_replaced(self, key: Spec, variant: Variant) -> None:
        """Drop the traces for a model or an optimizer that has been replaced, since they keep its tensors alive.

        A program may also go back and forth between several models. So those that come back once are kept from then on.
        """
        new = variant.watched
        if new is None:
            return
        new.has_returned = _fingerprint(new) in self._forgotten

        def is_dropped(old: CachedTrace | None, has_other_objects: bool) -> bool:
            if old is None or old is new or old.has_returned or old.state <= new.state:
                return False
            if not (has_other_objects or (old.verdict is None and old.is_for_replaced_objects())):
                return False
            if len(self._forgotten) < 100 * MAX_TRACES:
                self._forgotten.add(_fingerprint(old))
            return True

        with self._lock:
            for other_key, other in list(self.variants.items()):
                has_other_objects = other_key != key and _without_objects(other_key) == _without_objects(key)
                other.cached_traces = [old for old in other.cached_traces if not is_dropped(old, has_other_objects)]
                if is_dropped(other.watched, has_other_objects) and not other.cached_traces:
                    del self.variants[other_key]

    def _keep(self, variant: Variant, cached_trace: CachedTrace) -> None:
        with self._lock:
            cached_trace.used_at, variant.cached_traces = self.history.calls, [cached_trace, *variant.cached_traces]
            kept = [
                (each.used_at, -i, key) for key, v in self.variants.items() for i, each in enumerate(v.cached_traces)
            ]
            if len(kept) > MAX_TRACES:
                _, position, key = min(kept, key=lambda entry: entry[:2])
                oldest = self.variants[key]
                oldest.cached_traces = [each for i, each in enumerate(oldest.cached_traces) if i != -position]
                if not oldest.cached_traces:
                    del self.variants[key]


def _fingerprint(cached_trace: CachedTrace) -> int:
    return hash(frozenset(tensor.id for tensor in cached_trace.state))


def _without_objects(key: Any) -> Any:
    """A description of a call, apart from which objects were passed whole."""
    if type(key) is not tuple:
        return key
    return "object" if key and type(key[0]) is str and key[0] == "object" else tuple(map(_without_objects, key))


def _too_late(real: dict[str, str]) -> JitError:
    problem = "cannot start the call again, since the function uses Python state that cannot be put back."
    if not real:
        return JitError(
            f"An argument shares memory with a tensor that the function changes, and mg.jit {problem}",
            "Pass a .copy(), or pass the whole tensor and take the view inside.",
        )
    kind, line = next(iter(real.items()))
    return JitError(
        f"{line}: the function needs the {kind} argument itself, where it got a stand-in, and mg.jit {problem}",
        "Name that argument in static_argnums or static_argnames, or pass a tensor.",
    )

"""Keeps a jitted function's traces, and handles each *miss*: a call that none of those traces fits.

On a miss the function's Python has to run, which is always right. There are three ways to run it:

- As a *guarded trace* (`trace_attempt.py`), which follows the Python line by line to see what it reads. That costs a
  hundred times as much as running it, but only such a trace can be replayed by later calls.
- As a *rerun* (`reruns.py`), which makes no guards, and reuses the compiled code of earlier calls with the same ops.
- In eager mode, if the function is tiny, if its ops keep changing, or if it cannot be traced at all.

The first few misses in a row get guarded traces. If the function goes on missing, those are evidently wasted, so they
are made ever more rarely. A step that counts its own calls is traced with guards on calls 1 to 4, 16, 64, 256 and so
on, and is rerun in between. So if it ever stops changing Python state, as after a warm-up, replays take over.

Traces are cached by the *description* of the call (`arguments.py`): the structure, shapes and dtypes of its arguments.

This file also uses these terms:

- A *guard* checks that a Python value that the function read, such as a global, is still the same. An *unguardable
  read* uses a value whose changes cannot be detected, such as the clock. See `guards/__init__.py`.
- A *proxy* stands in for an argument during a trace, so that the trace also fits other values (`proxies.py`). Three
  *kinds* of argument can get proxies: "int", "float" and "array". If a kind is *made real*, the function gets the
  arguments of that kind themselves.
- A trace's `state` is the set of tensors that the function uses without getting them as arguments, such as parameters.
  *Python state* means globals, attributes and the like.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from minigrad.capture.argument_expressions import SlotValues
from minigrad.capture.arguments import Arguments, Spec
from minigrad.capture.cached_trace import CachedTrace, MemorySharing
from minigrad.capture.compile_budget import CompileBudget
from minigrad.capture.crosscheck import run_both
from minigrad.capture.history import History
from minigrad.capture.origins import LocatingTracer
from minigrad.capture.progress import Progress
from minigrad.capture.proxies import NeedsRealValue
from minigrad.capture.reruns import Reruns
from minigrad.capture.results import EscapedTensors, with_own_memory
from minigrad.capture.trace_attempt import PROXY_KINDS, ArgumentChoices, NoReplayReason, TraceAttempt, kind_of
from minigrad.compiler import compilers
from minigrad.compiler.code_cache import collector_paused
from minigrad.core.errors import JitError, NeedsEagerMode
from minigrad.core.locks import new_lock
from minigrad.graph.analysis import work_of
from minigrad.graph.tracing import Tracer
from minigrad.guards import line_tracer

# One function keeps at most this many traces. Beyond that, the least recently used is dropped.
MAX_TRACES = 32
# This many misses in a row all get guarded traces: more if the latest trace could be replayed, and fewer if not.
PATIENCE_IF_REPLAYABLE = 8
PATIENCE_OTHERWISE = 3
# However long a function has gone on missing, it gets a guarded trace once in this many calls.
MAX_CALLS_BETWEEN_GUARDED_TRACES = 4**7
# If a graph handles fewer elements than this, NumPy runs it once in less time than a compile would take.
WORK_WORTH_A_COMPILE = 10**8
# For at most this many dropped traces, the cache remembers which tensors they used, in case those are used again.
_MAX_DROPPED = 100 * MAX_TRACES


class Options(NamedTuple):
    """The options of `mg.jit`, which describes them."""

    check: bool
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    frozen: bool
    wait: bool


@dataclass(eq=False, slots=True)
class Variant:
    """All that is known about the calls of a function that have one description."""

    reruns: Reruns
    # The traces that can be replayed, with the most recently used first. They differ in the values that they guard.
    cached_traces: list[CachedTrace] = field(default_factory=list)
    # How many of the latest calls in a row none of those traces has fitted.
    misses: int = 0
    # The latest guarded trace, whether or not it can be replayed, and the int arguments that it had, by position.
    last_guarded_trace: CachedTrace | None = None
    last_ints: dict[int, Any] = field(default_factory=dict)
    # The positions of the int arguments that have differed between traces. Those get proxies.
    varying_ints: frozenset[int] = frozenset()
    # Whether an unguardable read kept the latest trace from being replayed. If so, the next attempt uses no proxies.
    had_unguardable_read: bool = False
    # Why these calls cannot be traced at all, and always run in eager mode, if that is so.
    eager_only_reason: NoReplayReason | None = None

    @property
    def is_due_for_guarded_trace(self) -> bool:
        was_replayable = self.last_guarded_trace is not None and not self.last_guarded_trace.no_replay_reason
        patience = PATIENCE_IF_REPLAYABLE if was_replayable else PATIENCE_OTHERWISE
        is_a_power_of_four = self.misses.bit_count() == 1 and self.misses.bit_length() % 2 == 1
        return self.misses <= patience or is_a_power_of_four or self.misses % MAX_CALLS_BETWEEN_GUARDED_TRACES == 0


class TraceCache:
    """The traces of one jitted function.

    Attributes:
        variants: What is known about each description of a call. `Jitted` looks its traces up here directly.
        last: The trace that was made or looked up most recently, for `source()` and `report()`.
    """

    def __init__(self, function: Callable[..., object], name: str, options: Options) -> None:
        self.function = function
        self.options = options
        self.history = History(name)
        self.variants: dict[Spec, Variant] = {}
        self.last: CachedTrace | None = None
        # How many of the latest calls in a row have each had a new description.
        self._new_descriptions_in_a_row = 0
        # The kinds of argument for which proxies have failed in this function, each with the line to blame.
        self._real_kinds: dict[str, str] = {}
        self._budget = CompileBudget(options.wait)
        # For each trace that `_drop_outdated_traces` has dropped, a hash of its state.
        self._dropped_states: set[int] = set()
        self._lock = new_lock()

    # Choosing how to handle a miss

    def call(self, key: Spec, arguments: Arguments, why: str | None) -> Any:
        """Handle a call that no cached trace fits, and return its result.

        `key` is the call's description. `why` is the reason that a cached trace gave, or None if there was none to ask.
        """
        history = self.history
        is_new = key not in self.variants
        variant = self._variant(key)
        variant.misses += 1
        if not (is_new and history.previous_call_missed):
            self._new_descriptions_in_a_row = 0
        if is_new:
            self._new_descriptions_in_a_row += 1

        latest = variant.last_guarded_trace
        latest_reason = latest.no_replay_reason if latest else None
        why = why or history.explain_miss(arguments, latest)
        # If an argument shares memory with something that the function writes into, the call may have to start again
        # (see `_attempt_until_success`). A guarded trace can do that, but a rerun cannot.
        needs_guarded_trace = (
            variant.is_due_for_guarded_trace or not latest or bool(latest.sharing.conflicts(arguments.leaves))
        )
        # If every call brings new shapes, tracing is in vain in two cases: the traces cannot be replayed, or under
        # `wait=False` the call would not wait for its code to be compiled.
        is_tracing_in_vain = self._new_descriptions_in_a_row > 2 and (
            history.unreplayable_in_a_row > 1 or not self.options.wait
        )

        reason: NoReplayReason | None
        if variant.eager_only_reason:
            result = self.run_eagerly(arguments.args, arguments.kwargs)
            reason = variant.eager_only_reason
        elif obstacle := line_tracer.obstacle():
            result = self.run_eagerly(arguments.args, arguments.kwargs)
            reason = NoReplayReason(*obstacle)
        elif is_new and is_tracing_in_vain:
            result = self.run_eagerly(arguments.args, arguments.kwargs)
            reason = self.last.no_replay_reason if self.last else None
        elif latest and not needs_guarded_trace:
            result = self._rerun(variant.reruns, latest, arguments, why)
            reason = latest_reason
        else:
            if variant.misses > MAX_TRACES:  # the cached traces are of no use, yet every call tests their guards
                variant.cached_traces = []
            # On the first call, the search for a C compiler runs while the function is being traced.
            with compilers.asking_early() if self.options.wait and history.calls == 1 else nullcontext():
                result = self._trace_and_run(variant, arguments, why)
            newest = variant.last_guarded_trace
            reason = variant.eager_only_reason or (newest.no_replay_reason if newest else None)
            self._drop_outdated_traces(key, variant)

        previous_reason = latest_reason or (variant.eager_only_reason if variant.misses > 1 else None)
        history.note_miss(key, why, reason, previous_reason, is_slow=self.options.wait or not is_new)
        return result

    def fall_back_to_eager_mode(
        self, error: NeedsEagerMode, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        """Run a call in eager mode, after compiled code has given up on it with `error`, and has changed nothing."""
        self.history.note_fallback(error.cause, error.cure)
        return self.run_eagerly(args, kwargs)

    def _rerun(self, reruns: Reruns, latest: CachedTrace, arguments: Arguments, why: str) -> Any:
        if not reruns.are_worth_it:
            return self.run_eagerly(arguments.args, arguments.kwargs)
        return reruns.run(partial(self.function, *arguments.args, **arguments.kwargs), arguments.leaves, latest, why)

    def run_eagerly(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        self.history.eager_calls += 1
        return with_own_memory(self.function(*args, **kwargs))

    # Guarded traces

    def _trace_and_run(self, variant: Variant, arguments: Arguments, why: str) -> Any:
        """Make a guarded trace of a call, run its graph, and return the call's result."""
        started = time.perf_counter()
        progress = Progress(self.history.name)
        try:
            attempt, cached_trace, escaped = self._make_trace(variant, arguments, progress, is_preview=False)
        except NeedsEagerMode as error:
            if not error.is_repeatable:
                raise
            variant.eager_only_reason = NoReplayReason(error.cause, error.cure)
            return self.run_eagerly(arguments.args, arguments.kwargs)
        if cached_trace.may_need_eager_mode and not attempt.can_undo:
            # If a later call's compiled code gave up, its Python would have run already, and could not run again.
            variant.eager_only_reason = cached_trace.no_replay_reason

        try:
            seconds = time.perf_counter() - started
            is_compiled = is_new_code = False
            if self._is_worth_compiling(cached_trace, attempt.tracer):
                is_new_code = not cached_trace.code.is_built
                with progress.showing("compiling") if is_new_code else nullcontext():
                    is_compiled = cached_trace.load(self.options.wait)
                self._budget.note_outcome(cached_trace.code, is_compiled)
            self.history.note_trace(cached_trace, why, seconds, is_new_code)

            values = attempt.proxy_context.expressions.values
            values[: len(arguments.leaves)] = arguments.leaves  # the caller's arrays, in place of read-only views
            run_graph = partial(_run_traced_call, cached_trace, attempt.tracer, escaped, values, is_compiled)
            if self.options.check and cached_trace.no_replay_reason is None and is_compiled:
                attempt.undo()  # the run in eager mode must start from the same Python state as the traced run
                run_eagerly = partial(self.function, *arguments.args, **arguments.kwargs)
                return run_both(cached_trace, values, run_eagerly, run_graph)
            return run_graph()
        except BaseException as error:
            attempt.undo()  # a replay that fails leaves Python state unchanged, so this call does the same
            if not (isinstance(error, NeedsEagerMode) and attempt.can_undo):
                raise
            failure = error.with_traceback(None)
        finally:
            cached_trace.end_first_call()
            attempt.close()
        return self.fall_back_to_eager_mode(failure, arguments.args, arguments.kwargs)

    def _is_worth_compiling(self, cached_trace: CachedTrace, tracer: Tracer) -> bool:
        """Return whether to compile a new trace. If not, its graph is evaluated op by op, for this one call."""
        if cached_trace.no_replay_reason is None:
            return True
        # A custom op has run while it was traced. Compiled code would run it again, after Python state has changed.
        if tracer.has_run_custom_ops:
            return False
        # A first call often changes Python state only to set it up, and is followed by replays. It is compiled so that
        # its rounding errors are those of a replay. Otherwise a training run that resumes from a checkpoint, and so
        # makes a first call where the original run made a replay, would get slightly different numbers.
        if self.history.calls <= 1:
            return True
        # Guarded traces of this function are rare. The reruns between them have no proxies, and so may have another
        # graph. So a small graph is compiled only if the budget has allowed it already.
        if work_of(cached_trace.graph) < WORK_WORTH_A_COMPILE:
            return self._budget.has_allowed(cached_trace.graph_key)
        return self._budget.allows(cached_trace.graph_key)

    def preview(self, key: Spec, arguments: Arguments) -> CachedTrace:
        """Return a trace for a call without running its graph, and undo what its Python has changed."""
        progress = Progress(self.history.name)
        attempt, cached_trace, _ = self._make_trace(self._variant(key), arguments, progress, is_preview=True)
        attempt.undo()
        attempt.close()
        return cached_trace

    def _make_trace(
        self, variant: Variant, arguments: Arguments, progress: Progress, is_preview: bool
    ) -> tuple[TraceAttempt, CachedTrace, EscapedTensors | None]:
        """Trace a call with guards, and cache the trace if it can be replayed.

        Returns:
            The attempt that succeeded, which the caller must close; the trace; and the tensors that outlive the call,
            or None if there can be none.
        """
        choices = self._first_choices(variant, arguments)
        attempt, sharing = self._attempt_until_success(arguments, choices, progress, is_preview)
        try:
            reason = attempt.no_replay_reason()
            escaped = None
            # A tensor can escape only through a change to Python state, which prevents replays unless `frozen=True`.
            if reason or self.options.frozen:
                escaped = EscapedTensors(attempt.tracer)
                escaped.collect_garbage(generation=2)
            cached_trace = CachedTrace(attempt, sharing, reason, escaped)
        except BaseException as error:
            attempt.clean_up_after(error)
            raise
        variant.last_guarded_trace = self.last = cached_trace
        variant.reruns.start_afresh(cached_trace)
        variant.had_unguardable_read = bool(reason and attempt.read_set.unguardable_reads)
        if reason is None:
            self._add_to_cache(variant, cached_trace)
        return attempt, cached_trace, escaped

    def _first_choices(self, variant: Variant, arguments: Arguments) -> ArgumentChoices:
        """Return which arguments get proxies in the first attempt, and note which ints have changed since last time."""
        real_kinds = dict(self._real_kinds)
        if variant.had_unguardable_read:
            real_kinds.update(dict.fromkeys(PROXY_KINDS, ""))
        choices = ArgumentChoices(real_kinds, is_frozen=self.options.frozen)
        ints = {i: leaf for i, leaf in enumerate(arguments.leaves) if kind_of(leaf) == "int"}
        if variant.last_guarded_trace and variant.last_guarded_trace.no_replay_reason is None:
            changed = {i for i, value in ints.items() if value != variant.last_ints[i]}
            variant.varying_ints |= arguments.with_their_lists(changed)
            choices.varying_ints = variant.varying_ints
        variant.last_ints = ints
        return choices

    def _attempt_until_success(
        self, arguments: Arguments, choices: ArgumentChoices, progress: Progress, is_preview: bool
    ) -> tuple[TraceAttempt, MemorySharing]:
        """Trace the function, and start again with other choices for as long as an argument was passed wrongly.

        An argument was passed wrongly if its proxy did not behave as the real value would, or if it was made an input
        of the graph although it shares memory with something that is written.
        """
        while True:
            tracer = LocatingTracer(progress)
            tracer.calls_schedules_while_tracing = not is_preview  # a mere preview does not call the user's schedules
            with progress.showing("tracing"), collector_paused():
                attempt = TraceAttempt(self.function, arguments, choices, tracer)
            needs_real = attempt.kinds_to_make_real()
            error = attempt.error
            sharing = MemorySharing(attempt)
            conflicts = [] if error or needs_real else sharing.conflicts(arguments.leaves)
            real_kinds = choices.real_kinds | needs_real

            if (needs_real or conflicts) and attempt.can_undo:
                attempt.undo()
                attempt.close()
                conflicting_ids = {id(arguments.leaves[i]) for i in conflicts}
                as_state = {i for i, leaf in enumerate(arguments.leaves) if id(leaf) in conflicting_ids}
                choices = replace(choices, real_kinds=real_kinds, as_state=choices.as_state | as_state)
                continue

            if not isinstance(error, Exception):
                # Spare later traces the failed attempts. A kind with no line to blame is left out: it was made real
                # because of an unguardable read, which concerns only this variant.
                self._real_kinds = self._real_kinds | {kind: line for kind, line in real_kinds.items() if line}
            proxy_has_failed = isinstance(error, NeedsRealValue) or attempt.proxy_context.needs_real
            if conflicts or (needs_real and proxy_has_failed):
                error = _cannot_start_again(needs_real)
            if error is None:
                return attempt, sharing
            if isinstance(error, NeedsEagerMode):
                error.is_repeatable |= attempt.can_undo
            attempt.clean_up_after(error)
            attempt.close()
            try:
                raise error
            finally:
                del error  # the error's traceback holds this frame, so the variable would make a reference cycle

    # Keeping the cache small

    def _variant(self, key: Spec) -> Variant:
        """Return the variant for a description. Making a new one drops the oldest of those that have no traces."""
        with self._lock:
            if key not in self.variants:
                without_traces = [old for old, variant in self.variants.items() if not variant.cached_traces]
                for old in without_traces[:-MAX_TRACES]:
                    del self.variants[old]
                self.variants[key] = Variant(Reruns(self._budget, self.history, self.options.frozen))
            return self.variants[key]

    def _drop_outdated_traces(self, key: Spec, variant: Variant) -> None:
        """Drop the traces for a model or an optimizer that has been replaced, since they keep its tensors alive.

        This runs after `variant` has got a new trace. A program may also go back and forth between several models. So
        if the tensors of a dropped trace come back, the new trace for them is not dropped again.
        """
        new = variant.last_guarded_trace
        if new is None:
            return
        new.state_has_come_back = _hash_of_state(new) in self._dropped_states

        def should_drop(old: CachedTrace | None, was_passed_other_objects: bool) -> bool:
            """Return whether `old` is outdated. If so, also remember its state."""
            if old is None or old is new or old.state_has_come_back or old.state <= new.state:
                return False
            if not (was_passed_other_objects or (old.no_replay_reason is None and old.is_for_replaced_objects())):
                return False
            if len(self._dropped_states) < _MAX_DROPPED:
                self._dropped_states.add(_hash_of_state(old))
            return True

        with self._lock:
            for other_key, other in list(self.variants.items()):
                # This is true of `step(old_model, x)` once `step(new_model, x)` has been called.
                has_other_objects = other_key != key and _without_objects(other_key) == _without_objects(key)
                other.cached_traces = [old for old in other.cached_traces if not should_drop(old, has_other_objects)]
                if should_drop(other.last_guarded_trace, has_other_objects) and not other.cached_traces:
                    del self.variants[other_key]

    def _add_to_cache(self, variant: Variant, cached_trace: CachedTrace) -> None:
        """Put a trace first in its variant's list. If that makes too many in all, drop the least recently used."""
        with self._lock:
            cached_trace.used_at = self.history.calls
            # The lists are replaced rather than changed, since another thread may be looping over one.
            variant.cached_traces = [cached_trace, *variant.cached_traces]
            entries = []
            for key, other in self.variants.items():
                entries += [(trace.used_at, position, key) for position, trace in enumerate(other.cached_traces)]
            if len(entries) > MAX_TRACES:
                # Of traces that were last used in the same call, the one furthest back in its list goes.
                _, position, key = min(entries, key=lambda entry: (entry[0], -entry[1]))
                oldest = self.variants[key]
                oldest.cached_traces = [trace for i, trace in enumerate(oldest.cached_traces) if i != position]
                if not oldest.cached_traces:
                    del self.variants[key]


def _run_traced_call(
    cached_trace: CachedTrace, tracer: Tracer, escaped: EscapedTensors | None, values: SlotValues, is_compiled: bool
) -> Any:
    """Run the graph for the very call that has just been traced, and return that call's result.

    This differs from a replay in that the Python has run. Flags such as a module's `training` are set already,
    schedules have given their values, and tensors may have escaped into Python state.
    """
    result = cached_trace.result
    inputs = cached_trace.inputs_from(values)
    with cached_trace.lock:
        arrays = cached_trace.call(inputs + cached_trace.host_values) if is_compiled else tracer.run_now()
    cached_trace.mark_writes(values)
    outputs = result.wrap(arrays)
    if escaped:
        escaped.fill(arrays[len(outputs) :], cached_trace.sources, inputs)
        outputs = [escaped.original_or(reference(), output) for reference, output in zip(result.tensors, outputs)]
    return result.build(outputs, values)


def _hash_of_state(cached_trace: CachedTrace) -> int:
    """Return a number that identifies the tensors that a trace uses, such as parameters, without keeping them alive."""
    return hash(frozenset(tensor.id for tensor in cached_trace.state))


def _without_objects(key: object) -> object:
    """Return a call's description with a placeholder for each object that is compared by identity, such as a model."""
    if type(key) is not tuple:
        return key
    if key and type(key[0]) is str and key[0] == "object":
        return "object"
    return tuple(map(_without_objects, key))


def _cannot_start_again(needs_real: dict[str, str]) -> JitError:
    """Return the error for an attempt that must be repeated but cannot be undone.

    `needs_real` has the kinds of argument whose proxies failed. If it is empty, the cause was shared memory.
    """
    problem = "cannot start the call again, since the function uses Python state that cannot be put back."
    if not needs_real:
        return JitError(
            f"An argument shares memory with a tensor that the function changes, and mg.jit {problem}",
            "Pass a .copy(), or pass the whole tensor and take the view inside.",
        )
    kind, line = next(iter(needs_real.items()))
    return JitError(
        f"{line}: the function needs the {kind} argument itself, where it got a proxy, and mg.jit {problem}",
        "Name that argument in static_argnums or static_argnames, or pass a tensor.",
    )

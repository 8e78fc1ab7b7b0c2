"""What happens when no recording fits a call: the Python runs again, which is always right.

Watching it costs several times as much, and is the way to a recording. So a function that keeps missing is watched
ever more rarely. In between, its graph finds the compiled code. It runs plainly if that graph keeps changing, or
is so light that NumPy is done before tracing would be.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minigrad.capture.arguments import Arguments, Spec
from minigrad.capture.crosscheck import run_both
from minigrad.capture.history import History
from minigrad.capture.origins import LocatingTracer
from minigrad.capture.progress import Progress
from minigrad.capture.proxies import NeedsRealValue
from minigrad.capture.replay import Recording, Sharing
from minigrad.capture.results import Survivors, with_own_memory
from minigrad.capture.runs import KINDS, Choices, Run, Verdict, kind_of
from minigrad.compiler import compilers
from minigrad.compiler.codes import collector_paused
from minigrad.core.errors import JitError, NeedsEagerMode
from minigrad.core.locks import new_lock
from minigrad.graph.tracing import Tracer
from minigrad.watching import following

MAX_RECORDINGS = 32
WORK_WORTH_TRACING = 60_000  # elements for each op
MOST_STRUCTURES = 8  # that are compiled for runs which serve one call, unless they come twice in a row


class Options(NamedTuple):
    check: bool
    static_argnums: Any
    static_argnames: Any
    frozen: bool
    wait: bool


@dataclass(eq=False, slots=True)
class Variant:
    """All that is known of the calls with one description."""

    recordings: list[Recording] = field(default_factory=list)
    misses: int = 0  # in a row
    watched: Recording | None = None  # the latest that was
    ints: dict[int, Any] = field(default_factory=dict)  # as they were then
    varying: frozenset[int] = frozenset()
    survivors: int | None = None
    is_doubted: bool = False  # if so, the function gets its arguments as they are
    only_eager: Verdict | None = None  # why its calls cannot be traced at all

    @property
    def is_due_for_watching(self) -> bool:
        patience = 3 if self.watched is None or self.watched.verdict else 8
        return self.misses <= patience or self.misses.bit_count() == 1 or self.misses % 128 == 0


class Recorder:
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self.options, self.history = function, options, History(name)
        self.variants: dict[Spec, Variant] = {}
        self.last: Recording | None = None
        self.last_watched: Recording | None = None
        self._new_in_a_row = 0  # descriptions
        self._real: dict[str, str] = {}
        self._compiled: set[int] = set()  # the hashes of structures
        self._structure, self._new_structures = 0, 0  # the latest, and how many in a row have been new
        self._forgotten: set[int] = set()  # for each recording that `_forget_replaced` has dropped, a hash of its state
        self._lock = new_lock()

    def call(self, key: Spec, arguments: Arguments, why: str | None) -> Any:
        is_new = key not in self.variants
        variant, history = self._variant(key), self.history
        variant.misses += 1
        self._new_in_a_row = (self._new_in_a_row * history.has_just_missed + 1) * is_new
        why = why or history.why_new(arguments, variant.watched)
        latest = variant.watched
        is_watched = variant.is_due_for_watching or not latest or bool(latest.sharing.entangled(arguments.leaves))
        verdict: Verdict | None
        if variant.only_eager:
            result, verdict = self.plainly(*arguments[:2]), variant.only_eager
        elif obstacle := following.obstacle():
            result, verdict = self.plainly(*arguments[:2]), Verdict(*obstacle)
        elif is_new and self._new_in_a_row > 2 and (history.unproven > 1 or not self.options.wait):
            result, verdict = self.plainly(*arguments[:2]), self.last.verdict if self.last else None
        elif not is_watched and latest and not self._is_worth_tracing(latest):
            result, verdict = self.plainly(*arguments[:2]), latest.verdict
        else:
            with compilers.asking_early() if self.options.wait and history.calls == 1 else nullcontext():
                result = self._take(variant, arguments, why, is_watched)
            verdict = variant.only_eager or (variant.watched.verdict if variant.watched else None)
            if is_watched:
                self._forget_replaced(key, variant)
        previous = (latest.verdict if latest else None) or (variant.only_eager if variant.misses > 1 else None)
        history.missed(key, why, verdict, previous, self.options.wait or not is_new)
        return result

    def instead_of_compiled_code(self, error: NeedsEagerMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take a call in eager mode, after compiled code has given up on it and changed nothing."""
        self.history.fell_back(error.cause, error.cure)
        return self.plainly(args, kwargs)

    def _is_worth_tracing(self, latest: Recording) -> bool:
        return (
            self._new_structures <= 2
            and not latest.may_need_eager_mode  # what an unwatched run has changed could not be taken back
            and latest.work_for_each_op > WORK_WORTH_TRACING
            and latest.load(self.options.wait)
        )

    def plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.history.plain += 1
        return with_own_memory(self.function(*args, **kwargs))

    def _take(self, variant: Variant, arguments: Arguments, why: str, is_watched: bool) -> Any:
        started, progress = time.perf_counter(), Progress(self.history.name)
        try:
            run, recording, survivors = self._record(variant, arguments, progress if is_watched else None, True)
        except NeedsEagerMode as error:
            if not error.is_repeatable:
                raise
            variant.only_eager = Verdict(error.cause, error.cure)
            return self.plainly(*arguments[:2])
        if recording.may_need_eager_mode and not run.can_undo:  # a later call could fail, with no way back
            variant.only_eager = recording.verdict
        try:
            recorded, tracer, values = time.perf_counter(), run.tracer, run.inputs.formulas.values
            values[: len(arguments.leaves)] = arguments.leaves
            is_new_code = False
            if is_compiled := self._is_worth_compiling(recording, tracer):
                is_new_code = not recording.code.is_built
                with progress.of("compiling") if is_new_code else nullcontext():
                    is_compiled = recording.load(self.options.wait)
            self.history.ran(recording, why, is_watched, recorded - started, is_new_code)

            def step() -> Any:
                inputs = recording.inputs_from(values)
                with recording.lock:
                    arrays = recording.call(inputs + recording.answers) if is_compiled else tracer.run_now()
                recording.date_writes(values)
                outputs = recording.result.wrap(arrays)
                if survivors:
                    survivors.fill(arrays[len(outputs) :], dict(zip(recording.sources.arguments, inputs)))
                    outputs = [survivors.itself(x(), output) for x, output in zip(recording.result.tensors, outputs)]
                return recording.result.build(outputs, values)

            if not (self.options.check and recording.verdict is None and is_compiled):
                return step()
            run.undo()
            return run_both(recording, values, lambda: self.function(*arguments.args, **arguments.kwargs), step)
        except BaseException as error:
            run.undo()  # as after a replay that fails
            if not (isinstance(error, NeedsEagerMode) and run.can_undo):
                raise
            failure = error.with_traceback(None)
        finally:
            recording.end_first_call()
            run.close()
        return self.instead_of_compiled_code(failure, *arguments[:2])

    def _is_worth_compiling(self, recording: Recording, tracer: Tracer) -> bool:
        if recording.verdict is None:
            return True
        if tracer.has_run_users_ops:  # they have run once, in the Python state of that moment
            return False
        structure, previous = hash(recording.outline.key), self._structure
        is_known = structure == previous or structure in self._compiled
        self._structure, self._new_structures = structure, 0 if is_known else self._new_structures + 1
        is_worth_it = is_known or (self._new_structures <= 2 and len(self._compiled) < MOST_STRUCTURES)
        if recording.work_for_each_op <= WORK_WORTH_TRACING:  # the first may be the only one that changes anything
            is_worth_it = structure in self._compiled or not self._compiled
        if is_worth_it:
            self._compiled.update([structure] * (len(self._compiled) < MAX_RECORDINGS))
        return is_worth_it

    def preview(self, key: Spec, arguments: Arguments) -> Recording:
        """The recording for a call, with no step taken."""
        progress = Progress(self.history.name)
        run, recording, _ = self._record(self._variant(key), arguments, progress, takes_step=False)
        run.undo()
        run.close()
        return recording

    def _record(
        self, variant: Variant, arguments: Arguments, progress: Progress | None, takes_step: bool
    ) -> tuple[Run, Recording, Survivors | None]:
        choices = Choices(self._real | dict.fromkeys(KINDS * variant.is_doubted, ""), is_frozen=self.options.frozen)
        if progress:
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
                survivors = Survivors(run.tracer, None if progress else variant.survivors or 0)
                variant.survivors = len(survivors.tensors)
            recording = Recording(run, sharing, verdict, survivors)
        except BaseException as error:
            run.fail(error)
            raise
        self.last = recording
        if progress:
            variant.watched = self.last_watched = recording
            variant.is_doubted = bool(verdict and run.reach and run.reach.doubts)
        if verdict is None:
            self._keep(variant, recording)
        return run, recording, survivors

    def _run(
        self, arguments: Arguments, choices: Choices, progress: Progress | None, asks: bool
    ) -> tuple[Run, Sharing]:
        """Run the Python until it has been handed its arguments in a way that suits it."""
        while True:
            tracer = LocatingTracer(progress) if progress else Tracer()
            tracer.asks_at_once = asks
            with progress.of("recording") if progress else nullcontext(), collector_paused():
                run = Run(self.function, arguments, choices, tracer, is_watched=progress is not None)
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
                idle = [old for old, variant in self.variants.items() if not variant.recordings]
                for old in idle[:-MAX_RECORDINGS]:
                    del self.variants[old]
            return self.variants.setdefault(key, Variant())

    def _forget_replaced(self, key: Spec, variant: Variant) -> None:
        """Drop the recordings for a model or an optimizer that has been replaced, since they keep its tensors alive.

        A program may also go back and forth between several models. So those that come back once are kept from then on.
        """
        new = variant.watched
        if new is None:
            return
        new.has_returned = _fingerprint(new) in self._forgotten

        def is_dropped(old: Recording | None, has_other_objects: bool) -> bool:
            if old is None or old is new or old.has_returned or old.state <= new.state:
                return False
            if not (has_other_objects or (old.verdict is None and old.is_for_replaced_objects())):
                return False
            if len(self._forgotten) < 100 * MAX_RECORDINGS:
                self._forgotten.add(_fingerprint(old))
            return True

        with self._lock:
            for other_key, other in list(self.variants.items()):
                has_other_objects = other_key != key and _without_objects(other_key) == _without_objects(key)
                other.recordings = [old for old in other.recordings if not is_dropped(old, has_other_objects)]
                if is_dropped(other.watched, has_other_objects) and not other.recordings:
                    del self.variants[other_key]

    def _keep(self, variant: Variant, recording: Recording) -> None:
        with self._lock:
            recording.used_at, variant.recordings = self.history.calls, [recording, *variant.recordings]
            kept = [(each.used_at, -i, key) for key, v in self.variants.items() for i, each in enumerate(v.recordings)]
            if len(kept) > MAX_RECORDINGS:
                _, position, key = min(kept, key=lambda entry: entry[:2])
                oldest = self.variants[key]
                oldest.recordings = [each for i, each in enumerate(oldest.recordings) if i != -position]
                if not oldest.recordings:
                    del self.variants[key]


def _fingerprint(recording: Recording) -> int:
    return hash(frozenset(tensor.id for tensor in recording.state))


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

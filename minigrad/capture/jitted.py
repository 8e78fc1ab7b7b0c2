"""`mg.jit`, and the `Jitted` object that it returns, which picks the cached trace that fits each call.

A *trace* is the graph of tensor ops from one run of a function's Python, and to *replay* it is to run its compiled code
in place of the function. A trace's *guards* check that the Python state that the run read, such as a global, has not
changed. A call goes through these stages, and stops at the first that can serve it:

1. The trace that the previous call replayed is tried by its *shortcut*, which works in C (`fast_dispatch.py`).
2. `Jitted._find` splits the arguments into *leaves* (tensors, arrays and numbers) and a hashable *description* of all
   the rest (`arguments.py`). It offers the call to each trace that is cached under that description, and the first
   trace whose guards hold is replayed (`cached_trace.py`).
3. No trace fits, so `TraceCache.call` runs the Python. It makes a new trace with guards, or runs in eager mode, or does
   a *rerun*, which makes no guards but reuses the compiled code of earlier calls with the same ops.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from minigrad.capture.argument_expressions import SlotValues
from minigrad.capture.arguments import Arguments, Leaf, Spec, describe
from minigrad.capture.batch_loop import for_each
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.crosscheck import run_both
from minigrad.capture.fast_dispatch import no_shortcut, shortcut_for
from minigrad.capture.report import Report, report_on, summary_of
from minigrad.capture.results import with_own_memory
from minigrad.capture.signatures import Signature
from minigrad.capture.trace_cache import Options, TraceCache
from minigrad.compiler.cpu import bridge
from minigrad.compiler.cpu.program import CpuCall
from minigrad.core import Tensor, mode
from minigrad.core.errors import JitError, NeedsEagerMode, warn
from minigrad.core.wrappers import Wrapper, lookup_by_name
from minigrad.guards.guard_kinds import MISSING

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Derivative

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

_NO_KEYWORDS = describe({}, [])


class Jitted(Wrapper, Generic[P, R]):
    """A function that runs as generated C or CUDA. `mg.jit` makes one."""

    # One jitted function may call another. The guards of the outer function must then ignore the caches of the inner
    # one, which are kept in these slots.
    __slots__ = ("__dict__", "__weakref__", "_handle", "_last_replayed", "_options", "_signature", "_trace_cache")
    __unguarded__ = __slots__
    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        if not callable(function):
            raise TypeError(
                f"mg.jit takes a function, not {type(function).__name__}. Write mg.jit(f), not mg.jit(f())."
            )
        super().__init__(function)
        self._options = options
        self._signature = Signature(function, options.static_argnums, options.static_argnames)
        self._trace_cache = TraceCache(function, getattr(function, "__name__", type(function).__name__), options)
        self._handle = _handle_of(function, options)
        # The trace that the latest call has replayed, if that trace has a shortcut in C.
        self._last_replayed: CachedTrace | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        cached_trace = self._last_replayed
        try:
            if cached_trace is not None and not kwargs:
                result = cached_trace.shortcut(cached_trace, args)
                if result is not MISSING:
                    return result
        except NeedsEagerMode as error:
            failure = error
        else:
            return self._call(args, kwargs)
        # This is outside the `except` block, so that an error in the eager call is not chained to `failure`.
        return self._trace_cache.fall_back_to_eager_mode(failure, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        """Handle a call that the shortcut in C has not taken."""
        # An enclosing `mg.jit` traces this function along with its own, and an enclosing transform must see each op.
        if mode.interpreter is not None or mode.differentiating:
            return self.__wrapped__(*args, **kwargs)
        if not mode.use_kernels:  # under `mg.definitions_only()`
            return with_own_memory(self.__wrapped__(*args, **kwargs))
        self._trace_cache.history.calls += 1
        try:
            key, leaves, cached_trace, values_or_reason = self._find(args, kwargs)
        except RecursionError:
            warn("An argument holds itself, so mg.jit runs in eager mode. Pass just the tensors.", RuntimeWarning)
            return self._trace_cache.run_eagerly(args, kwargs)
        if cached_trace is None:
            return self._trace_cache.call(key, self._arguments(args, kwargs, key, leaves), values_or_reason)
        if cached_trace.call is None and not cached_trace.load(self._options.wait):  # there is no compiled code yet
            return self._trace_cache.run_eagerly(args, kwargs)
        try:
            return self._replay(cached_trace, key, values_or_reason, args, kwargs)
        except NeedsEagerMode as error:
            failure = error
        return self._trace_cache.fall_back_to_eager_mode(failure, args, kwargs)

    def _replay(
        self, cached_trace: CachedTrace, key: Spec, values: SlotValues, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        if self._options.check:
            return run_both(
                cached_trace, values, lambda: self.__wrapped__(*args, **kwargs), lambda: cached_trace.replay(values)
            )
        if cached_trace.shortcut is None and self._trace_cache.history.calls >= bridge.AFTER_CALLS:
            self._add_shortcut(cached_trace, key, args)
        self._last_replayed = cached_trace if cached_trace.shortcut else None
        return cached_trace.replay(values)

    def _add_shortcut(self, cached_trace: CachedTrace, key: Spec, args: tuple[object, ...]) -> None:
        """Move as much of the trace's calls into C as is possible, if the C of `bridge.c` can be loaded."""
        # A step for a GPU needs no C compiler, so it never waits for one.
        loaded = bridge.load(wait=self._options.wait and isinstance(cached_trace.call, CpuCall))
        if not loaded:
            return
        cached_trace.use_bridge(loaded)
        args_spec, kwargs_spec = key[:2]
        if kwargs_spec or self._signature.has_static:
            cached_trace.shortcut = no_shortcut
        else:
            cached_trace.shortcut = shortcut_for(loaded, cached_trace, self._trace_cache.history, args_spec, args)

    def _find(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Spec, list[Leaf], CachedTrace | None, Any]:
        """Look for a cached trace that fits a call.

        Returns:
            The call's description, which is its key in the cache; the leaves of its arguments; the trace; and the
            values to replay the trace with. If no trace fits, the last two are None and the reason why the most
            recently used trace does not. That reason is None too if there was no trace to try.
        """
        if self._signature.has_static:
            args, kwargs = self._signature.marked(args, kwargs)
        self._last_replayed = None
        cache = self._trace_cache
        stream = mode.stream
        leaves: list[Leaf] = []
        settings = mode.grad, mode.nan_on_failure, stream and stream.id
        key = describe(args, leaves), describe(kwargs, leaves) if kwargs else None, *settings
        first_reason = None
        variant = cache.variants.get(key)  # the traces for this description, and how many calls in a row none fitted
        if variant is not None:
            for cached_trace in variant.cached_traces:
                values_or_reason = cached_trace.values_for(leaves)
                if type(values_or_reason) is list:
                    if first_reason:  # move the trace to the front, so that the next call tries it first
                        variant.cached_traces = sorted(
                            variant.cached_traces, key=lambda other: other is not cached_trace
                        )
                    variant.misses = 0
                    cached_trace.used_at = cache.history.calls
                    cache.last = cached_trace
                    return key, leaves, cached_trace, values_or_reason
                first_reason = first_reason or values_or_reason
        return key, leaves, None, first_reason

    def _arguments(
        self, args: tuple[object, ...], kwargs: dict[str, object], key: Spec, leaves: list[Leaf]
    ) -> Arguments:
        args_spec = key[0]
        kwargs_spec = key[1] or _NO_KEYWORDS
        spec_of_pair = ("tree", tuple, None, None, args_spec, kwargs_spec)
        return Arguments(args, kwargs, spec_of_pair, leaves, self._signature.named(args_spec, kwargs_spec, kwargs))

    def for_each(self, loader: Iterable[object], /, *args: object, **kwargs: object) -> Any:
        """Call the function on each batch of a loader, and return the results, stacked along a new first axis.

        This is the loop `[step(*batch, *args, **kwargs) for batch in loader]`, and gives the same numbers bit for bit.
        But with a `data.DataLoader`, C goes from batch to batch by itself, which is quicker for a small step.

        Args:
            loader: Any iterable of tuples.
            args: Further arguments, which each call gets after the batch.
            kwargs: Keyword arguments for each call.

        Examples:
            >>> loader = mg.data.DataLoader(np.arange(5.0), batch_size=2)
            >>> mg.jit(lambda x, scale: scale * x.sum()).for_each(loader, 10.0)
            tensor([10., 50., 40.])
        """
        return self._for_each((), loader, args, kwargs)

    def _for_each(
        self, bound: tuple[Any, ...], loader: Iterable[object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Do the work of `for_each`. `bound` goes before each batch: it holds the `self` of a jitted method."""

        def step(*batch: Any) -> R:
            return self(*bound, *batch, *args, **kwargs)

        def find_trace(batch: list[Tensor]) -> tuple[CachedTrace, SlotValues] | None:
            _, leaves, cached_trace, values = self._find((*bound, *batch, *args), kwargs)
            if cached_trace and cached_trace.load(self._options.wait) and cached_trace.can_repeat(batch, leaves):
                return cached_trace, values
            return None

        def count_calls(calls: int) -> None:
            self._trace_cache.history.calls += calls

        runs_compiled = mode.interpreter is None and not mode.differentiating and mode.use_kernels
        can_loop_in_c = runs_compiled and not self._options.check
        return for_each(step, find_trace if can_loop_in_c else None, count_calls, loader)

    def source(self, /, *args: object, **kwargs: object) -> str:
        """Return the generated C or CUDA of the latest call.

        Given arguments, return the code for a call with those arguments instead. The function is traced if need be,
        but no step is taken, so no tensor changes.
        """
        cached_trace = self._trace_cache.last
        if args or kwargs:
            key, leaves, cached_trace, _ = self._find(args, kwargs)
            cached_trace = cached_trace or self._trace_cache.preview(key, self._arguments(args, kwargs, key, leaves))
        if cached_trace is None:
            raise JitError("Nothing has been traced yet.", "Call the function first, or pass source() its arguments.")
        return cached_trace.code.program.source

    def report(self) -> Report:
        """Return a report to print: what has been traced and compiled and why, and where the time of a call goes.

        The time is broken down by layer and by line. To measure it, the latest trace is compiled with timers, and runs
        on copies of the parameters and other state, so no step is taken.
        """
        return report_on(self._trace_cache.history, self._trace_cache.last)

    def __repr__(self) -> str:
        return f"<mg.jit({self._trace_cache.history.name}): {summary_of(self._trace_cache.history)}>"

    # `__get__` lets `@mg.jit` decorate a method.
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: Jitted[Concatenate[Any, Q], T], instance: object, owner: type | None = None) -> Jitted[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(_OfInstance(self, instance), instance)

    # `Wrapper` describes the next three methods, which serve reloading, copying and `mg.functional_call`.

    def become(self, newer: Self) -> None:
        Jitted.__init__(self, newer.__wrapped__, newer._options)

    def recipe(self) -> tuple[object, ...]:
        return Jitted, self._options

    def for_one_call(self, function: Any) -> Any:
        return function  # tracing the function would take longer than its one call

    def __reduce__(self) -> tuple[object, ...]:
        if lookup_by_name(self.__wrapped__) is self:  # `mg.jit` was used as a decorator
            return _from_handle, (self._handle,)
        return Jitted, (self.__wrapped__, self._options)


def _handle_of(
    function: Callable[..., object], options: Options
) -> Callable[[], tuple[Callable[..., object], Options]]:
    """Return a small function that gives back `function` and `options`, and that can be pickled in their place.

    Pickle saves a function by its name. But after `@mg.jit`, the name `step` means the `Jitted`, and the original
    function has no name left. The handle is named `step._handle`, under which pickle finds it. And since the handle is
    an ordinary function, cloudpickle can send it by value to a process that has no `step`.
    """

    def handle() -> tuple[Callable[..., object], Options]:
        return function, options

    handle.__module__ = getattr(function, "__module__", "")
    handle.__qualname__ = f"{getattr(function, '__qualname__', '')}._handle"
    return handle


def _from_handle(handle: Callable[[], tuple[Callable[..., object], Options]]) -> Jitted[Any, Any]:
    """Unpickle a decorated function: return the `Jitted` that its module has already, or else a new one."""
    function, options = handle()
    found = lookup_by_name(function)
    return found if isinstance(found, Jitted) and found.__wrapped__ is function else Jitted(function, options)


class _OfInstance:
    """The `__func__` of a bound jitted method, which also knows the instance.

    Python passes `model.step.for_each` on to the method's `__func__`, but does not pass the instance along. `for_each`
    needs the instance, so this class keeps it.
    """

    __slots__ = ("__wrapped__", "_instance")

    def __init__(self, jitted: Jitted[Any, Any], instance: object) -> None:
        self.__wrapped__, self._instance = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def for_each(self, loader: Iterable[object], /, *args: object, **kwargs: object) -> Any:
        return self.__wrapped__._for_each((self._instance,), loader, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OfInstance) and other.__wrapped__ is self.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)


def unwrapped(
    function: Any, args: tuple[object, ...]
) -> tuple[Callable[..., object], tuple[object, ...], Signature, bool]:
    """Take `mg.jit` off a function, for `mg.export`. The function need not be jitted.

    Returns:
        The original function; `args`, with the instance in front for a jitted method; the `Signature`, which knows the
        static arguments; and whether the function was jitted with `frozen=True`.
    """
    if isinstance(getattr(function, "__func__", None), _OfInstance):
        args = (function.__self__, *args)
        function = function.__func__.__wrapped__
    if isinstance(function, Jitted):
        return function.__wrapped__, args, function._signature, function._options.frozen
    return function, args, Signature(function, (), ()), False


@overload
def jit(function: Derivative[Any, Any, T]) -> Jitted[..., T]: ...
@overload
def jit(
    function: Callable[P, T],
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    *,
    frozen: bool = False,
    wait: bool = True,
    check: bool = False,
) -> Jitted[P, T]: ...
@overload
def jit(
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    frozen: bool = False,
    wait: bool = True,
    check: bool = False,
) -> Callable[[Callable[P, T]], Jitted[P, T]]: ...
def jit(
    function: Callable[..., object] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    *,
    frozen: bool = False,
    wait: bool = True,
    check: bool = False,
) -> object:
    """Compile a function to C, or to CUDA on a GPU. It may hold a whole training step: forward, backward and update.

    The first call traces the function: its Python runs, and its tensor ops are collected into a graph and compiled.
    Later calls run only the compiled code, with new values for the tensor, array and float arguments. If the shapes
    change, or any Python variable that the function has read, the Python runs again. Compiled code is reused whenever
    the ops turn out the same.

    The jitted function does what the original does, or raises `JitError` and says why. The one exception is output,
    such as a `print`, which appears only when the Python runs.

    Args:
        function: The function or module to compile. Without it, `mg.jit` returns a decorator that has the options.
        static_argnums: The positions of arguments that are fixed in the trace, so that each value gets a trace of its
            own. Python may then branch on such an argument even if it is a float.
        static_argnames: The same, by name.
        frozen: Whether to read Python state, such as globals and attributes, only while tracing, and ignore later
            changes to it. Changes to tensors, to `training` and to minigrad's own settings still take effect.
        wait: Whether a call waits for the compiler. If not, calls run in eager mode until their code is ready.
        check: Whether to run each compiled call in eager mode too, and raise `JitError` if the two disagree.

    Returns:
        A function with the same arguments, which also has the methods `for_each`, `source` and `report`.

    Examples:
        Each step of gradient descent on $w^2$ with a rate of 0.25 halves $w$:

        >>> w = mg.tensor([1.0, 2.0], requires_grad=True)
        >>> @mg.jit
        ... def step(lr):
        ...     w.assign(w - lr * (w * w).sum().backward()[w])
        >>> step(0.25)
        >>> step(0.25)
        >>> w.tolist()
        [0.25, 0.5]
    """
    options = Options(check, static_argnums, static_argnames, frozen, wait)
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)

"""`mg.jit`: picking the trace that fits a call."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from minigrad.capture.arguments import Arguments, Spec, describe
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
from minigrad.core.wrappers import Wrapper, under_the_name_of
from minigrad.guards.guard_kinds import MISSING

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Derivative

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

_NO_KEYWORDS = describe({}, [])


class Jitted(Wrapper, Generic[P, R]):
    """A function that runs as generated C or CUDA. See `jit`."""

    # Slots are state of our own, which the guards of an enclosing jitted function must not watch.
    __slots__ = ("__dict__", "__weakref__", "_handle", "_options", "_signature", "_trace_cache", "_usual")
    __unguarded__ = __slots__
    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        if not callable(function):
            raise TypeError(
                f"mg.jit takes a function, not {type(function).__name__}. Write mg.jit(f), not mg.jit(f())."
            )
        super().__init__(function)
        self._options, self._signature = options, Signature(function, options.static_argnums, options.static_argnames)
        self._trace_cache = TraceCache(function, getattr(function, "__name__", type(function).__name__), options)
        self._handle = _handle_of(function, options)
        self._usual: CachedTrace | None = None  # the one that the latest call has replayed

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        usual = self._usual
        try:
            if usual is not None and not kwargs and (result := usual.shortcut(usual, args)) is not MISSING:
                return result
        except NeedsEagerMode as error:
            failure = error
        else:
            return self._call(args, kwargs)
        return self._trace_cache.instead_of_compiled_code(failure, args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> R:
        # An enclosing jit records this function too, and an enclosing transform needs its ops one by one.
        if mode.interpreter is not None or mode.differentiating:
            return self.__wrapped__(*args, **kwargs)
        if not mode.use_kernels:
            return with_own_memory(self.__wrapped__(*args, **kwargs))
        self._trace_cache.history.calls += 1
        try:
            key, leaves, cached_trace, values = self._find(args, kwargs)
        except RecursionError:
            warn("An argument holds itself, so mg.jit runs the plain function. Pass just the tensors.", RuntimeWarning)
            return self._trace_cache.plainly(args, kwargs)
        if cached_trace is None:
            return self._trace_cache.call(key, self._arguments(args, kwargs, key, leaves), values)
        if cached_trace.call is None and not cached_trace.load(self._options.wait):
            return self._trace_cache.plainly(args, kwargs)
        try:
            return self._replay(cached_trace, key, values, args, kwargs)
        except NeedsEagerMode as error:
            failure = error
        return self._trace_cache.instead_of_compiled_code(failure, args, kwargs)

    def _replay(self, cached_trace: CachedTrace, key: Spec, values: list[Any], args: Any, kwargs: Any) -> R:
        if self._options.check:
            return run_both(
                cached_trace, values, lambda: self.__wrapped__(*args, **kwargs), lambda: cached_trace.replay(values)
            )
        if cached_trace.shortcut is None and self._trace_cache.history.calls >= bridge.AFTER_CALLS:
            self._speed_up(cached_trace, key, args)
        self._usual = cached_trace if cached_trace.shortcut else None
        return cached_trace.replay(values)

    def _speed_up(self, cached_trace: CachedTrace, key: Spec, args: tuple[Any, ...]) -> None:
        # A step for a GPU needs no C compiler, so it never waits for one.
        if loaded := bridge.load(wait=self._options.wait and isinstance(cached_trace.call, CpuCall)):
            cached_trace.take_up(loaded)
            if key[1] or self._signature.has_static:
                cached_trace.shortcut = no_shortcut
            else:
                cached_trace.shortcut = shortcut_for(loaded, cached_trace, self._trace_cache.history, key[0], args)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Spec, list[Any], CachedTrace | None, Any]:
        """The description, the leaves, and a trace with its values; or else why the latest does not fit."""
        if self._signature.has_static:
            args, kwargs = self._signature.marked(args, kwargs)
        leaves: list[Any] = []
        stream, recorder, why, self._usual = mode.stream, self._trace_cache, None, None
        key = describe(args, leaves), describe(kwargs, leaves) if kwargs else None, mode.grad, stream and stream.id
        if (variant := recorder.variants.get(key)) is not None:
            for cached_trace in variant.cached_traces:
                if type(values := cached_trace.values_for(leaves)) is list:
                    if why:
                        variant.cached_traces = sorted(
                            variant.cached_traces, key=lambda other: other is not cached_trace
                        )
                    variant.misses, cached_trace.used_at, recorder.last = 0, recorder.history.calls, cached_trace
                    return key, leaves, cached_trace, values
                why = why or values
        return key, leaves, None, why

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Spec, leaves: list[Any]) -> Arguments:
        pair = key[0], key[1] or _NO_KEYWORDS
        return Arguments(args, kwargs, ("tree", tuple, None, None, *pair), leaves, self._signature.named(*pair, kwargs))

    def for_each(self, loader: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        """`[step(*batch, *args) for batch in loader]`, with the results stacked.

        With a `DataLoader`, C goes from batch to batch by itself. The numbers are those of the loop, bit for bit.

        >>> loader = mg.data.DataLoader(np.arange(5.0), batch_size=2)
        >>> mg.jit(lambda x, scale: scale * x.sum()).for_each(loader, 10.0)
        tensor([10., 50., 40.])
        """
        return self._for_each((), loader, args, kwargs)

    def _for_each(self, first: tuple[Any, ...], loader: Iterable[Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        def find(batch: list[Tensor]) -> tuple[CachedTrace, list[Any]] | None:
            _, leaves, cached_trace, values = self._find((*first, *batch, *args), kwargs)
            if cached_trace and cached_trace.load(self._options.wait) and cached_trace.can_repeat(batch, leaves):
                return cached_trace, values
            return None

        def count(calls: int) -> None:
            self._trace_cache.history.calls += calls

        is_native = (
            mode.interpreter is None and not mode.differentiating and mode.use_kernels and not self._options.check
        )
        return for_each(
            lambda *batch: self(*first, *batch, *args, **kwargs), find if is_native else None, count, loader
        )

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The code of the latest call; or, given arguments, the code for those, without taking a step."""
        cached_trace = self._trace_cache.last
        if args or kwargs:
            key, leaves, cached_trace, _ = self._find(args, kwargs)
            cached_trace = cached_trace or self._trace_cache.preview(key, self._arguments(args, kwargs, key, leaves))
        if cached_trace is None:
            raise JitError("Nothing has been recorded yet.", "Call the function first, or pass source() its arguments.")
        return cached_trace.code.program.source

    def report(self) -> Report:
        """What has been recorded and compiled and why, and where the time of a call goes, by layer and by line.

        It compiles the latest trace with timers, and runs that on copies of the state.
        """
        return report_on(self._trace_cache.history, self._trace_cache.last)

    def __repr__(self) -> str:
        return f"<mg.jit({self._trace_cache.history.name}): {summary_of(self._trace_cache.history)}>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: Jitted[Concatenate[Any, Q], T], instance: object, owner: type | None = None) -> Jitted[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(_OfInstance(self, instance), instance)

    def become(self, newer: Self) -> None:
        Jitted.__init__(self, newer.__wrapped__, newer._options)

    def recipe(self) -> tuple[Any, ...]:
        return Jitted, self._options

    def for_one_call(self, function: Any) -> Any:
        return function  # recording it would take longer than the call

    def __reduce__(self) -> tuple[Any, ...]:
        if under_the_name_of(self.__wrapped__) is self:
            return _from_handle, (self._handle,)
        return Jitted, (self.__wrapped__, self._options)


def _handle_of(function: Any, options: Options) -> Callable[[], tuple[Any, Options]]:
    """Under `@mg.jit` a function loses its name. This has one for pickle, and cloudpickle can send it by value."""

    def handle() -> tuple[Any, Options]:
        return function, options

    handle.__module__ = getattr(function, "__module__", "")
    handle.__qualname__ = f"{getattr(function, '__qualname__', '')}._handle"
    return handle


def _from_handle(handle: Callable[[], tuple[Any, Options]]) -> Jitted[Any, Any]:
    function, options = handle()
    found = under_the_name_of(function)
    return found if isinstance(found, Jitted) and found.__wrapped__ is function else Jitted(function, options)


class _OfInstance:
    """The function inside a jitted method. A method passes attributes on to it, but not the instance."""

    __slots__ = ("__wrapped__", "_instance")

    def __init__(self, jitted: Jitted[Any, Any], instance: object) -> None:
        self.__wrapped__, self._instance = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def for_each(self, loader: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__._for_each((self._instance,), loader, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OfInstance) and other.__wrapped__ is self.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)


def unwrapped(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], Signature, bool]:
    """For any function, jitted or not: the plain one, all its arguments, which are static, and whether it is frozen."""
    if isinstance(getattr(function, "__func__", None), _OfInstance):
        function, args = function.__func__.__wrapped__, (function.__self__, *args)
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
    function: Any = None,
    static_argnums: Any = (),
    static_argnames: Any = (),
    *,
    frozen: bool = False,
    wait: bool = True,
    check: bool = False,
) -> Any:
    """Record `function` (forward, backward and optimizer step together) and run it as generated C.

    It does what the plain function does, or raises and says why; only output, such as a `print`, is not repeated.
    Where a trace may no longer hold, the Python runs again, and the compiled code is reused.

    Python may branch on the floats in `static_argnums` and `static_argnames`: each value gets a trace.
    `frozen=True` reads other Python state only while tracing. `wait=False` runs calls plainly until their code is
    ready. `check=True` runs the plain function beside each replay, and raises if they differ.

    >>> w = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> @mg.jit
    ... def step(lr):
    ...     w.assign(w - lr * (w * w).sum().backward()[w])
    >>> step(0.25); step(0.25); w.tolist()
    [0.25, 0.5]
    """
    options = Options(check, static_argnums, static_argnames, frozen, wait)
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)

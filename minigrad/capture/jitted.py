"""`mg.jit`: picking the recording that fits a call, or making one."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from minigrad.capture.arguments import Spec, children, describe, keys_of, parts, rebuild
from minigrad.capture.crosscheck import run_both
from minigrad.capture.epochs import for_each
from minigrad.capture.progress import Progress
from minigrad.capture.replay import Recording
from minigrad.core import Tensor, mode
from minigrad.core.errors import JitError, warn
from minigrad.core.slots import is_result, owner_of, written_at

P = ParamSpec("P")
R = TypeVar("R")

MAX_RECORDINGS = 32
WARN_AFTER = 6  # calls in a row that each needed a new recording
_NO_KEYWORDS = describe({}, [])


class Jitted(Generic[P, R]):
    """A function that runs as generated C or CUDA. See `jit`."""

    # Slots are state of our own, which the guards of an enclosing jitted function must not watch.
    __slots__ = ("__dict__", "__weakref__", "_by_key", "_check", "_last", "_lock", "_recordings", "_streak")
    __unwatched__ = __slots__
    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], check: bool) -> None:
        if not callable(function):
            raise TypeError(
                f"mg.jit takes a function, not {type(function).__name__}. Write mg.jit(f), not mg.jit(f())."
            )
        functools.update_wrapper(self, function, updated=())
        self._check = check
        self._by_key: dict[Spec, list[Recording]] = {}
        self._recordings: dict[Recording, Spec] = {}  # the one unused for longest comes first
        self._last: Recording | None = None
        self._streak = 0
        self._lock = threading.RLock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # An enclosing jit records this function too, and an enclosing transform needs its ops one by one.
        if mode.interpreter is not None or mode.differentiating:
            return self.__wrapped__(*args, **kwargs)
        if not mode.fast:
            return _with_own_memory(self.__wrapped__(*args, **kwargs))
        leaves: list[Any] = []
        recording = self._find(args, kwargs, leaves)
        if not (recording.is_native or self._load(recording)):
            return _with_own_memory(self.__wrapped__(*args, **kwargs))
        if self._check:
            return run_both(recording, leaves, lambda: self.__wrapped__(*args, **kwargs))
        return recording.replay(leaves)

    def _load(self, recording: Recording) -> bool:
        if recording.is_native is None:
            with self._lock, recording.progress.of("compiling"):
                recording.is_native = recording.is_native or recording.program.load()
        return recording.is_native

    def for_each(self, loader: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        """`[step(*batch, *args) for batch in loader]`, with the results stacked.

        With a `DataLoader`, C goes from batch to batch by itself. The numbers are those of the loop, bit for bit.

        >>> loader = mg.data.DataLoader(np.arange(5.0), batch_size=2)
        >>> mg.jit(lambda x, scale: scale * x.sum()).for_each(loader, 10.0)
        tensor([10., 50., 40.])
        """
        return self._for_each((), loader, args, kwargs)

    def _for_each(self, first: tuple[Any, ...], loader: Iterable[Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        def find(batch: list[Tensor]) -> tuple[Recording, list[Any]] | None:
            leaves: list[Any] = []
            recording = self._find((*first, *batch, *args), kwargs, leaves)
            return (
                (recording, leaves)
                if leaves[0] is batch[0] and self._load(recording) and recording.can_repeat
                else None
            )

        is_native = mode.interpreter is None and not mode.differentiating and mode.fast and not self._check
        return for_each(lambda *batch: self(*first, *batch, *args, **kwargs), find if is_native else None, loader)

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The code of the latest call; or, given arguments, the code for those, without taking a step."""
        if args or kwargs:
            return self._find(args, kwargs, []).program.source
        if self._last is None:
            raise JitError("Nothing has been recorded yet.", "Call the function first, or pass source() its arguments.")
        return self._last.program.source

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Recording:
        stream = mode.stream
        key = (
            describe(args, leaves),
            describe(kwargs, leaves) if kwargs else None,
            mode.grad,
            0 if stream is None else stream.id,
        )
        cause = None
        for recording in self._by_key.get(key, ()):
            if (misfit := recording.misfit(leaves)) is None:
                self._streak = 0
                if recording is not self._last:
                    self._remember(recording, key)
                return recording
            cause = cause or misfit

        name = getattr(self, "__name__", "this function")
        self._streak += stream is None or key[3] in {known[3] for known in self._by_key}  # each replica needs its own
        if self._streak == WARN_AFTER and self._last is not None:
            cause = cause or self._difference(self._recordings[self._last], key)
            warn(
                f"mg.jit has had to record {name} on {WARN_AFTER} calls in a row, "
                f"which is slow: {cause}. Pass what changes as a float or a tensor, and keep shapes the same.",
                RuntimeWarning,
            )
        spec = ("tree", tuple, None, None, key[0], key[1] or _NO_KEYWORDS)
        with (progress := Progress(name)).of("recording"):
            recording = Recording(self.__wrapped__, spec, leaves, frozenset(), progress)
            while entangled := recording.entangled(leaves):
                recording = Recording(self.__wrapped__, spec, leaves, recording.fixed.union(entangled), progress)
        self._remember(recording, key)
        return recording

    def _remember(self, recording: Recording, key: Spec) -> None:
        """Put `recording` first in line, and keep the cache bounded."""
        with self._lock:
            self._recordings.pop(recording, None)
            self._recordings = {old: its_key for old, its_key in self._recordings.items() if old.guards.reusable}
            self._recordings[recording], self._last = key, recording
            if len(self._recordings) > MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            by_key: dict[Spec, list[Recording]] = {}
            for kept, its_key in reversed(self._recordings.items()):
                by_key.setdefault(its_key, []).append(kept)
            self._by_key = by_key

    def _difference(self, old: Spec, new: Spec) -> str:
        """Which argument tells two keys apart."""
        try:
            names = list(inspect.signature(self.__wrapped__).parameters)
        except (TypeError, ValueError):
            names = []

        def arguments(key: Spec) -> dict[str, Spec]:
            positional, keywords = key[0], key[1] or _NO_KEYWORDS
            found = {names[i] if i < len(names) else str(i): spec for i, spec in enumerate(children(positional))}
            return found | dict(zip(keys_of(keywords), children(keywords)))

        before = arguments(old)
        for name, spec in arguments(new).items():
            for a, b in zip(parts(before.get(name, spec)), parts(spec)):
                if a != b and not (children(a) and len(a) == len(b) and a[:4] == b[:4]):
                    return f"the argument '{name}' was {_in_words(a)} and now is {_in_words(b)}"
        return "its arguments or the grad mode change"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(_OfInstance(self, instance), instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted[P, R]:
        return Jitted(copy.deepcopy(self.__wrapped__, memo), self._check)


class _OfInstance:
    """The function inside a jitted method. A method passes attributes on to it, but not the instance."""

    __slots__ = ("__wrapped__", "_instance")

    def __init__(self, jitted: Jitted[Any, Any], instance: object) -> None:
        self.__wrapped__, self._instance = jitted, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def for_each(self, loader: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__._for_each((self._instance,), loader, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OfInstance) and other.__wrapped__ is self.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)


def _in_words(spec: Spec) -> str:
    if spec[0] in ("tensor", "array"):
        return f"a {spec[2]} {spec[0]} of shape {spec[1]}"
    if spec[0] == "float":
        return "a float"
    if spec[0] == "object":
        return f"the {type(spec[1].value).__name__} at {id(spec[1].value):#x}"
    return (
        f"the {spec[1].__name__} {spec[2]!r}"
        if spec[0] == "value"
        else f"a {spec[1].__name__} of {len(children(spec))}"
    )


def _with_own_memory(result: Any) -> Any:
    """A plain function's result, with copies of the tensors that a later step could change."""
    leaves: list[Any] = []
    spec = describe(result, leaves)
    copies = {
        x: x.copy()
        for x in leaves
        if isinstance(x, Tensor) and (owner_of(x) is not x or written_at(x) or not is_result(x))
    }
    return rebuild(spec, (copies.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves))


@overload
def jit(function: Callable[P, R], *, check: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, check: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, *, check: bool = False) -> Any:
    """Record `function` (forward, backward and optimizer step together) and run it as generated C.

    It does what the plain function does, or raises and says why. Tensors, arrays and floats among
    the arguments are run-time inputs; other arguments, shapes and dtypes select a recording.
    Python that is not a tensor op, such as a `print` or a counter, runs only while recording;
    `check=True` finds where that matters by running the plain function beside each call.

    >>> w = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> @mg.jit
    ... def step(lr):
    ...     w.assign(w - lr * (w * w).sum().backward()[w])
    >>> step(0.25); step(0.25); w.tolist()
    [0.25, 0.5]
    """
    return functools.partial(Jitted, check=check) if function is None else Jitted(function, check)

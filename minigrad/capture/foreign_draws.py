"""Catching draws from `np.random` and `random`, which a recording would freeze into constants."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Sequence
from types import FrameType, TracebackType
from typing import Any

import numpy as np

from minigrad.core.errors import PACKAGE_FOLDER, JitError


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if hasattr(generator, "get_state"):
        return lambda: generator.get_state(legacy=False), generator.set_state
    bits = generator.bit_generator
    return lambda: bits.state, lambda state: setattr(bits, "state", state)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_equal(a[key], b[key]) for key in a)
    return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b


class ForeignDraws:
    """Notes the state of the global generators, and of those that the function can reach."""

    def __init__(self, reachable: Sequence[tuple[str, Any]]) -> None:
        self._generators = []
        for name, generator in [("np.random", np.random), ("random", random), *reachable]:
            with contextlib.suppress(AttributeError):  # not a generator after all
                get, put = _accessors(generator)
                self._generators.append((name, get, put, get()))

    def _moved(self) -> str | None:
        return next((name for name, get, _, state in self._generators if not _equal(get(), state)), None)

    def _rewind(self) -> None:
        for _, _, put, state in self._generators:
            put(state)

    def refuse(self, record_again: Callable[[], object]) -> None:
        """If there was a draw, take it back and raise at its line, which a traced second run finds."""
        if (name := self._moved()) is None:
            return
        self._rewind()
        latest: list[tuple[FrameType, int, int]] = []

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_code.co_filename.startswith((PACKAGE_FOLDER, random.__file__, np.__path__[0])):
                return None
            if self._moved():
                raise _Found
            place = frame.f_back if event == "return" and frame.f_back else frame
            latest[:] = [(place, place.f_lasti, place.f_lineno)]
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(_Found):
                record_again()
        finally:
            sys.settrace(tracer)
            self._rewind()
        where = f"{latest[0][0].f_code.co_filename}:{latest[0][2]}: " if latest else ""
        raise JitError(
            f"{where}mg.jit cannot record a draw from {name}: every call would get the same numbers.",
            "Use mg.random, or draw outside the function and pass the numbers in.",
        ).with_traceback(TracebackType(None, *latest[0]) if latest else None)


class _Found(BaseException):
    pass

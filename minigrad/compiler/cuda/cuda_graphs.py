"""A run of launches on one GPU, replayed as a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from minigrad.core.errors import warn

Enqueue: TypeAlias = Callable[[Any], object]  # it puts the same work on a stream every time


class Replay:
    """The first run goes one by one, so that cuBLAS loads its kernels outside a capture. The second is captured."""

    def __init__(self, launches: list[Enqueue]) -> None:
        self._launches, self._runs = launches, 0
        self._graph: Any = None

    def __call__(self, xp: Any) -> None:
        self._runs += 1
        if self._runs == 2 and len(self._launches) > 1:
            try:
                self._graph = self._capture(xp)
            except RuntimeError as error:  # nothing has run
                _warn_once(str(error))
        stream = xp.cuda.get_current_stream()
        if self._graph is None:
            self._enqueue(stream)
        else:
            self._graph.launch(stream)

    def _enqueue(self, stream: Any) -> None:
        for launch in self._launches:
            launch(stream)

    def _capture(self, xp: Any) -> Any:
        stream = xp.cuda.Stream(non_blocking=True)  # so that other threads may go on using the default one
        stream.begin_capture()
        try:
            self._enqueue(stream)
        finally:
            graph = stream.end_capture()
        return graph


@functools.cache
def _warn_once(cause: str) -> None:
    warn(
        f"A compiled step could not be captured as a CUDA graph ({cause}), "
        "so its kernels are launched one by one: the same numbers, more slowly.",
        RuntimeWarning,
    )

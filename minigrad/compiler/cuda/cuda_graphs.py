"""Replays a series of launches on one GPU as a CUDA graph.

Launching a small kernel from Python takes longer than running it. But CUDA can *capture* the launches that are put on a
stream, without running them. The result is a CUDA graph, and a single call then launches the whole series again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from minigrad.core.errors import warn

if TYPE_CHECKING:
    import cupy

# A function that puts work on the stream that it is given. The work must be exactly the same every time.
Enqueue: TypeAlias = Callable[["cupy.cuda.Stream"], object]


class Replay:
    """A series of launches, which runs each time that this object is called.

    The first call makes the launches one by one, so that cuBLAS can load its kernels outside a capture. The second call
    captures them as a CUDA graph, and from then on that graph is launched. A call takes `xp`, the module of CuPy's
    functions.
    """

    def __init__(self, launches: list[Enqueue]) -> None:
        self._launches = launches
        self._runs = 0
        self._graph: cupy.cuda.Graph | None = None

    def __call__(self, xp: ModuleType) -> None:
        self._runs += 1
        if self._runs == 2 and len(self._launches) > 1:
            try:
                self._graph = self._capture(xp)
            except RuntimeError as error:  # a capture runs nothing, so it is safe to launch them one by one instead
                _warn_once(str(error))
        stream = xp.cuda.get_current_stream()
        if self._graph is None:
            self._enqueue(stream)
        else:
            self._graph.launch(stream)

    def _enqueue(self, stream: cupy.cuda.Stream) -> None:
        for launch in self._launches:
            launch(stream)

    def _capture(self, xp: ModuleType) -> cupy.cuda.Graph:
        # A non-blocking stream lets other threads go on using the default stream during the capture.
        stream = xp.cuda.Stream(non_blocking=True)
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

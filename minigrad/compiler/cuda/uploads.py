"""Copying bytes from the host to a GPU, in order with the current stream and without waiting for it.

CUDA copies asynchronously only from *pinned* memory, which the operating system may not move or swap out, and it reads
that memory at some later moment. So each upload gets a pinned buffer of its own. That buffer is kept here until an
event, which is a marker in the stream, shows that the copy is over.
"""

from __future__ import annotations

from collections import deque
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from minigrad.core.locks import new_lock

if TYPE_CHECKING:
    import cupy

# The most uploads that may be unfinished. Without a limit, a host that runs far ahead of the GPU would hold a pinned
# batch of data for every training step that it is ahead.
MOST_IN_FLIGHT = 16

# Each upload's event and its pinned buffer, the oldest first.
_in_flight: deque[tuple[cupy.cuda.Event, cupy.cuda.PinnedMemoryPointer]] = deque()
_lock = new_lock()


def upload(xp: ModuleType, destination: cupy.cuda.MemoryPointer, data: np.ndarray) -> None:
    """Copy an array of bytes to a pointer on the current GPU. The caller may change `data` at once."""
    if not data.size:
        return
    pinned = xp.cuda.alloc_pinned_memory(data.size)  # this comes from CuPy's pool, so it is cheap
    np.frombuffer(pinned, "uint8", data.size)[...] = data
    stream = xp.cuda.get_current_stream()
    destination.copy_from_host_async(pinned.ptr, data.size, stream)
    with _lock:
        _in_flight.append((stream.record(), pinned))
        _release_finished()


def _release_finished() -> None:
    """Let go of the pinned buffers whose copies are over. If too many uploads remain, wait for the oldest."""
    while _in_flight:
        event, _ = _in_flight[0]
        if len(_in_flight) > MOST_IN_FLIGHT:
            event.synchronize()
        elif not event.done:
            return
        _in_flight.popleft()

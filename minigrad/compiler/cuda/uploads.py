"""Copying bytes from the host to a GPU, in order with the current stream and without waiting for it.

CUDA copies asynchronously only from pinned memory, and reads that memory at some later moment. So each upload gets a
pinned buffer of its own, which is kept here until an event says that the copy is over.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from minigrad.core.locks import new_lock

MOST_IN_FLIGHT = 16  # a host that runs far ahead of the GPU would otherwise pin a batch for every step of its lead

_in_flight: deque[tuple[Any, Any]] = deque()  # each upload's event and its pinned buffer, the oldest first
_lock = new_lock()


def upload(xp: Any, destination: Any, data: np.ndarray) -> None:
    """Copy an array of bytes to a pointer on the current GPU. The caller may change `data` at once."""
    if not data.size:
        return
    pinned = xp.cuda.alloc_pinned_memory(data.size)  # from CuPy's pool, so it is cheap
    np.frombuffer(pinned, "uint8", data.size)[...] = data
    stream = xp.cuda.get_current_stream()
    destination.copy_from_host_async(pinned.ptr, data.size, stream)
    with _lock:
        _in_flight.append((stream.record(), pinned))
        _release_finished()


def _release_finished() -> None:
    while _in_flight:
        event, _ = _in_flight[0]
        if len(_in_flight) > MOST_IN_FLIGHT:
            event.synchronize()
        elif not event.done:
            return
        _in_flight.popleft()

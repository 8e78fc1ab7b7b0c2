"""A graph taken through the CPU's passes, and run."""

from __future__ import annotations

import ctypes
import threading
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.bodies import everywhere
from minigrad.compiler.buffers import Boundary, Buffer, Op
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.emit import FIRST_SLOT, emit
from minigrad.compiler.cpu.lines import FACTORISATIONS
from minigrad.compiler.cpu.packing import pack_weights
from minigrad.compiler.cpu.plans import make_plan
from minigrad.compiler.memory import ALIGNMENT
from minigrad.ops import families


def _address(array: Any) -> int:
    try:  # three times as fast as the usual way, which empty and read-only arrays need
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):
        return array.ctypes.data


class CpuProgram:
    """Implements `minigrad.compiler.backends.Program`."""

    def __init__(self, ops: list[Op], boundary: Boundary) -> None:
        plan, self._arena, _ = make_plan(everywhere(pack_weights, ops), threads.count())
        self._listing, self._boundary = emit(plan, self._arena, min(threads.count(), 8)), boundary
        self.source = self._listing.source

    def load(self) -> bool:
        listing, boundary = self._listing, self._boundary
        library = toolchain.load(self.source, units=listing.units)
        if library is None:
            return False
        self._step, self._step_many = library.step, library.step_many
        self._turns: Any = np.zeros(listing.depth + 1, np.int64)
        self._lock = threading.Lock()  # the calls of one program share its arena

        self._space = np.empty(self._arena.size + ALIGNMENT, np.uint8)
        start = -_address(self._space) % ALIGNMENT
        self._memory: dict[Buffer, np.ndarray] = {
            buffer: np.ndarray(buffer.size, buffer.dtype, self._space, start + offset)
            for buffer, offset in self._arena.offsets.items()
        }
        # Buffers that the code never mentions share one spare pointer, at the end.
        pool = threads.pool() if listing.threads > 1 else None
        self._pointers = (ctypes.c_void_p * (FIRST_SLOT + len(listing.slots) + 1))(
            _address(self._space) + start, pool, _address(self._turns)
        )
        for buffer, slot in listing.slots.items():
            if buffer.array is not None:
                self._memory[buffer], self._pointers[slot] = buffer.array, _address(buffer.array)
        used = (value for op in listing.pauses if op for value in (*op.inputs, *op.outputs))
        self._views = {v: v.view(self._memory) for v in used if v.buffer in self._memory}
        inputs = boundary.inputs + [buffer for buffer, _ in boundary.live_arrays + boundary.host_inputs]
        self._inputs = [(buffer, listing.slots.get(buffer, -1)) for buffer in inputs]
        self._live_arrays = [array for _, array in boundary.live_arrays]
        self._results = [(v.shape, v.dtype, listing.slots.get(v.buffer, -1)) for v in boundary.results]
        return True

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        boundary, pointers = self._boundary, self._pointers
        inputs = [*inputs, *self._live_arrays]
        for _, ask in boundary.host_inputs:
            inputs.append(ask())
        with self._lock:
            passed, results = {}, []
            for (buffer, slot), value in zip(self._inputs, inputs):
                if buffer.array is not None:
                    buffer.array[0] = value
                elif slot >= 0:
                    flags = value.flags
                    if not (flags.c_contiguous and flags.aligned and value.dtype.isnative):
                        value = np.array(value, buffer.dtype, order="C")
                    passed[buffer], pointers[slot] = value, _address(value)
            for shape, dtype, slot in self._results:
                results.append(np.empty(shape, dtype))
                pointers[slot] = _address(results[-1])
            status = self._step(pointers, 0)
            while status:
                self._attend(status, passed)
                status = self._step(pointers, status)
        return results

    def _attend(self, status: int, passed: dict[Buffer, np.ndarray]) -> None:
        """Raise for a failed check, or do what the C has paused for."""
        memory = ChainMap(passed, self._memory)
        if status > 0:
            check = self._listing.checks[status - 1]
            if check.family is families.MATRIX:
                raise np.linalg.LinAlgError(FACTORISATIONS[check.primitive.name])
            raise check.attrs["error"](check.output.view(memory, self._turns).flat[0].item())
        if op := self._listing.pauses[-status - 1]:
            op.run(lambda value: self._views[value] if value in self._views else value.view(memory, self._turns))

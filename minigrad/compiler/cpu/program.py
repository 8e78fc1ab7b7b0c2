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
from minigrad.compiler.buffers import Boundary, Buffer, Op, Value
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.emit import FIRST_SLOT, emit
from minigrad.compiler.cpu.packing import pack_weights
from minigrad.compiler.cpu.plans import make_plan
from minigrad.compiler.memory import ALIGNMENT
from minigrad.graph.tracing import ASK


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
        self._step, self._step_many = library.mg_step, library.mg_steps
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self._step_many.argtypes = [pointer, number, pointer, ctypes.c_int64, pointer, number]
        self._turns: Any = np.zeros(listing.counters, np.int64)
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
        self._views: dict[Value, np.ndarray] = {}
        inputs = boundary.inputs + [buffer for buffer, _ in boundary.live_arrays + boundary.host_inputs]
        self._inputs = [(buffer, listing.slots.get(buffer, -1)) for buffer in inputs]
        self._live_arrays = [array for _, array in boundary.live_arrays]
        self._results = [(v.shape, v.dtype, listing.slots.get(v.buffer, -1)) for v in boundary.results]
        return True

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        pointers, inputs = self._pointers, [*inputs, *self._live_arrays]
        for _, ask in self._boundary.host_inputs:
            inputs.append(ask())
        with self._lock:
            passed, results = self._point_at(inputs), []
            for shape, dtype, slot in self._results:
                results.append(np.empty(shape, dtype))
                pointers[slot] = _address(results[-1])
            status = self._step(pointers, 0)
            while status:
                self._attend(status, passed)
                status = self._step(pointers, status)
        return results

    def repeat(self, stacks: list[np.ndarray], others: Sequence[Any], done: np.ndarray, asks: bool) -> list[np.ndarray]:
        """One call for each row of the first inputs, with the results stacked. `done[0]` counts those that end.

        With `asks`, the values from the host are not the same for every call.
        """
        count, host = len(stacks[0]), self._boundary.host_inputs
        inputs = [*stacks, *others, *self._live_arrays, *(ask() for _, ask in host)]
        results = [np.empty((count, *shape), dtype) for shape, dtype, _ in self._results]
        slots = [slot for _, slot in self._inputs[: len(stacks)]] + [slot for _, _, slot in self._results]
        moving = [(slot, array) for slot, array in zip(slots, stacks + results) if slot >= 0]
        moves = np.array([(slot, array.nbytes // count) for slot, array in moving], np.int64)
        counter, table, status, taken = _address(done), _address(moves), 0, 0
        with self._lock:
            passed = self._point_at(inputs)
            for (_, _, slot), array in zip(self._results, results):
                self._pointers[slot] = _address(array)
            while taken < count:
                for buffer, ask in host if asks and taken and not status else ():
                    buffer.array[0] = ask()  # type: ignore[index]
                status = self._step_many(
                    self._pointers, status, counter, taken + 1 if asks else count, table, len(moves)
                )
                taken = done.item()
                if status:
                    rows = {
                        buffer: passed[buffer][taken:] for buffer, _ in self._inputs[: len(stacks)] if buffer in passed
                    }
                    self._attend(status, passed | rows)
        return results

    def _point_at(self, inputs: list[Any]) -> dict[Buffer, np.ndarray]:
        passed = {}
        for (buffer, slot), value in zip(self._inputs, inputs):
            if buffer.array is not None:
                buffer.array[0] = value
            elif slot >= 0:
                flags = value.flags
                if not (flags.c_contiguous and flags.aligned and value.dtype.isnative):
                    value = np.array(value, buffer.dtype, order="C")
                passed[buffer], self._pointers[slot] = value, _address(value)
        return passed

    def _attend(self, status: int, passed: dict[Buffer, np.ndarray]) -> None:
        """Raise for a failed check, or do what the C has paused for."""

        def view(value: Value) -> np.ndarray:
            if value not in self._views:
                array = value.view(ChainMap(passed, self._memory), self._turns)
                if not value.buffer.stays_put:
                    return array
                self._views[value] = array
            return self._views[value]

        if status > 0:
            check = self._listing.checks[status - 1]
            raise check.attrs["error"](view(check.output).flat[0].item())
        if (op := self._listing.pauses[-status - 1]) and op.primitive is ASK:  # in every turn, so it has to be quick
            view(op.output)[()] = op.attrs["compute"](view(op.inputs[0]).item())
        elif op:
            op.run(view)

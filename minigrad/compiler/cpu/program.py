"""Building the C that was generated for a graph, and running it."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.cpu import bridge, threads
from minigrad.compiler.cpu.emit import FIRST_SLOT, Listing
from minigrad.compiler.ir import Boundary, Buffer, Callback, Given, Kind, Op, Value
from minigrad.compiler.memory import ALIGNMENT, Arena, out_of_memory
from minigrad.core.locks import new_lock
from minigrad.graph.tracing import ASK

_pointer_at = ctypes.c_void_p.from_address
DENSE_AND_ALIGNED = 0x101


def address_of(array: np.ndarray) -> Any:
    """As `array.ctypes.data`, in a tenth of the time. NumPy's binary interface puts it after the object's head."""
    assert isinstance(array, np.ndarray)
    return _pointer_at(id(array) + bridge.HEAD).value


def _allocated(size: int) -> np.ndarray:
    try:
        return np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise out_of_memory(size) from None


class CpuProgram:
    """Implements `minigrad.compiler.pipeline.Program`."""

    def __init__(self, listing: Listing, arena: Arena, boundary: Boundary) -> None:
        self.listing, self.arena, self.boundary = listing, arena, boundary
        self.source = listing.source
        self._loaded: Callable[[], _Library | None] = type(None)

    def build(self) -> bool:
        has_threads = self.listing.threads > 1
        with toolchain.meanwhile(*threads.POOL) if has_threads else nullcontext():
            self._binary, is_new = toolchain.build(self.source, units=self.listing.units)
        self.pool = threads.pool() if has_threads else None
        return is_new

    def bind(self, given: Given) -> CpuCall:
        if (library := self._loaded()) is None:
            self._loaded = weakref.ref(library := _Library(self._binary))
        return CpuCall(self, library, given)


class _Library:
    """Code in memory. It is unloaded along with the last recording that uses it."""

    def __init__(self, binary: bytes) -> None:
        self.handle = toolchain.open_library(binary)
        weakref.finalize(self, toolchain.close_library, self.handle).atexit = False
        self.step, self.step_many = self.handle["mg_step"], self.handle["mg_steps"]
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self.step_many.argtypes = [pointer, number, pointer, ctypes.c_int64, pointer, number]
        self.spare_arenas: deque[np.ndarray] = deque(maxlen=1)  # one that has been used is quicker than a new one


class CpuCall:
    """A program with one trace's state and constants."""

    def __init__(self, program: CpuProgram, library: _Library, given: Given) -> None:
        self._listing, self._arena, self._given = program.listing, program.arena, given
        self.library, self._step = library, library.step
        self.pauses: dict[Op, float] | None = None  # if given, it gets the seconds that NumPy takes for each op
        boundary, slots = program.boundary, program.listing.slots
        self._iterations: Any = np.zeros(program.listing.counters, np.int64)
        self._lock = new_lock()  # its calls share one arena
        try:
            self._space = library.spare_arenas.pop()
        except IndexError:
            self._space = _allocated(program.arena.size + program.listing.room * program.listing.threads)
        self._start = -address_of(self._space) % ALIGNMENT

        inputs = boundary.inputs + boundary.asked
        numbers = {buffer: np.empty(1, buffer.dtype) for buffer in inputs if buffer.kind is Kind.HOST}
        self._memory = numbers | dict(zip(boundary.given, given.arrays))
        # Buffers that the code never mentions share one spare pointer, at the end.
        self._pointers = (ctypes.c_void_p * (FIRST_SLOT + len(slots) + 1))(
            address_of(self._space) + self._start, program.pool, address_of(self._iterations)
        )
        for buffer, slot in slots.items():
            if (array := self._memory.get(buffer, buffer.array)) is not None:
                self._memory[buffer], self._pointers[slot] = array, address_of(array)
        self._views: dict[Value, np.ndarray] = {}
        self._inputs = [(buffer, slots.get(buffer, -1)) for buffer in inputs]
        self._numbers = [(i, numbers[buffer]) for i, buffer in enumerate(inputs) if buffer in numbers]
        self._arrays = [(i, x, slots[x]) for i, x in enumerate(inputs) if x in slots and x not in numbers]
        self._asked = [numbers[buffer] for buffer in boundary.asked]
        self._results = [(v.shape, v.dtype, slots.get(v.buffer, -1)) for v in boundary.results]

    def __del__(self) -> None:
        self.library.spare_arenas.extend([self._space] if hasattr(self, "_space") else [])

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        results = []
        with self._lock:
            dense = self._point_at(inputs)
            for shape, dtype, slot in self._results:
                results.append(result := np.empty(shape, dtype))
                self._pointers[slot] = address_of(result)
            if status := self._step(self._pointers, 0):
                self._go_on(dense, status)
        return results

    def in_c(self, loaded: bridge.Bridge) -> Callable[[list[Any]], list[np.ndarray]]:
        """The same function, with less around the step."""
        table = bridge.Table(  # a `struct step` of bridge.c
            bridge.address_of(self._step),
            ctypes.addressof(self._pointers),
            *map(bridge.Object, (self, self._go_on, self._lock.acquire, self._lock.release, np.empty, 0)),
            [(i, bridge.Object(number)) for i, number in self._numbers],
            [(i, slot) for i, _, slot in self._arrays],
            [(bridge.Object((shape, dtype)), slot % len(self._pointers)) for shape, dtype, slot in self._results],
        )
        return loaded.function("run", table)

    def _go_on(self, inputs: Sequence[Any], status: int) -> None:
        passed = self._passed(inputs)
        while status:
            self._attend(status, passed)
            status = self._step(self._pointers, status)

    def repeat(
        self,
        stacks: list[np.ndarray],
        others: Sequence[Any],
        asks: Sequence[Callable[[], float]],
        varies: bool,
        done: np.ndarray,
    ) -> list[np.ndarray]:
        """One call for each row of the first inputs, with the results stacked. `done[0]` counts those that end.

        `asks` give the values from the host, anew for each call if one of them `varies`.
        """
        count, host = len(stacks[0]), list(zip(self._asked, asks))
        inputs = [*stacks, *others, *(ask() for ask in asks)]
        results = [np.empty((count, *shape), dtype) for shape, dtype, _ in self._results]
        slots = [slot for _, slot in self._inputs[: len(stacks)]] + [slot for _, _, slot in self._results]
        moving = [(slot, array) for slot, array in zip(slots, stacks + results) if slot >= 0]
        moves = np.array([(slot, array.nbytes // count) for slot, array in moving], np.int64)
        counter, table, status, taken = address_of(done), address_of(moves), 0, 0
        with self._lock:
            passed = self._passed(self._point_at(inputs))
            for (_, _, slot), array in zip(self._results, results):
                self._pointers[slot] = address_of(array)
            while taken < count:
                for number, ask in host if varies and taken and not status else ():
                    number[0] = ask()
                status = self.library.step_many(
                    self._pointers, status, counter, taken + 1 if varies else count, table, len(moves)
                )
                taken = done.item()
                if status:
                    rows = {
                        buffer: passed[buffer][taken:] for buffer, _ in self._inputs[: len(stacks)] if buffer in passed
                    }
                    self._attend(status, passed | rows)
        return results

    def _point_at(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs, with the copies that were needed, which have to outlive the call."""
        for i, number in self._numbers:
            number[0] = inputs[i]
        for i, _, slot in self._arrays:
            if (array := inputs[i]).flags.num & DENSE_AND_ALIGNED != DENSE_AND_ALIGNED:
                inputs = [*inputs[:i], array := array.copy(), *inputs[i + 1 :]]
            self._pointers[slot] = address_of(array)
        return inputs

    def _passed(self, inputs: Sequence[Any]) -> dict[Buffer, np.ndarray]:
        return {buffer: inputs[i] for i, buffer, _ in self._arrays}

    def _attend(self, status: int, passed: dict[Buffer, np.ndarray]) -> None:
        """Raise for a failed check, or do what the C has paused for."""

        def view(value: Value) -> np.ndarray:
            if value not in self._views:
                if (root := value.buffer.located(self._iterations)[0]) in self._arena.offsets:
                    offset = self._start + self._arena.offsets[root]
                    self._memory[root] = np.ndarray(root.size, root.dtype, self._space, offset)
                array = value.view(ChainMap(passed, self._memory), self._iterations)
                if not value.buffer.stays_put:
                    return array
                self._views[value] = array
            return self._views[value]

        def callback(op: Op, name: str) -> Any:
            return self._given.callbacks[f.number] if type(f := op.attrs[name]) is Callback else f

        if status > 0:
            check = self._listing.checks[status - 1]
            raise callback(check, "error")(view(check.output).flat[0].item())
        if (op := self._listing.pauses[-status - 1]) and op.primitive is ASK:  # in every turn, so it has to be quick
            view(op.output)[()] = callback(op, "compute")(view(op.inputs[0]).item())
        elif op:
            started = time.perf_counter()
            op.run(view)
            if self.pauses is not None:
                self.pauses[op] += time.perf_counter() - started

"""Compiling the C that was generated for a graph, and calling it.

A `CpuProgram` is the code, which several traces may share. Its `bind` gives a `CpuCall`: the code together with one
trace's state, constants and memory. `mg.jit` calls that object at each step.

The C function `mg_step` finds its buffers through an array of pointers, whose entries are called **slots** (see
`Listing` in emit.py). A call points the slots at the arguments and at new arrays for the results, and runs `mg_step`.
That returns a **status**: 0 when it has finished, a positive number if a check has failed, and a negative number if it
has paused so that Python can do something for it, such as run an op with NumPy.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import time
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.cpu import bridge, threads
from minigrad.compiler.cpu.emit import FIRST_SLOT, Listing
from minigrad.compiler.ir import Boundary, Buffer, Callback, CodeInput, Kind, Op, TraceData, Value
from minigrad.compiler.memory import ALIGNMENT, Arena, out_of_memory
from minigrad.core.locks import new_lock
from minigrad.graph.tracing import CALL_SCHEDULE

_pointer_at = ctypes.c_void_p.from_address
# The bits of `array.flags.num` that say that an array is C-contiguous and aligned.
DENSE_AND_ALIGNED = 0x101
# Buffers that the code never mentions have no slot. They share a spare one, at the end of the array of pointers.
_SPARE_SLOT = -1
_LARGE_ARENA_BYTES = 1 << 26


def address_of(array: np.ndarray) -> Any:
    """Return `array.ctypes.data`, in a tenth of the time.

    NumPy's binary interface puts that pointer straight after the header that every Python object has.
    """
    assert isinstance(array, np.ndarray)
    return _pointer_at(id(array) + bridge.OBJECT_HEADER_BYTES).value


def _allocate_arena(size: int, may_be_sparse: bool) -> np.ndarray:
    """Return memory that holds `size` bytes from its first aligned address on.

    A page of memory costs nothing until it is touched. But on Linux, NumPy asks for pages of 2 MB. If a loop fills only
    the first few rows of each of its many stacks, it would then occupy the whole arena. So such an arena, which
    `may_be_sparse`, gets ordinary pages.
    """
    try:
        if may_be_sparse and size > _LARGE_ARENA_BYTES and sys.platform == "linux":
            pages = mmap.mmap(-1, size + ALIGNMENT, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # the system may have no large pages to turn off
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            return np.frombuffer(pages, np.uint8)
        return np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, OSError, OverflowError):
        raise out_of_memory(size) from None


class CpuProgram:
    """The generated C for one graph. It implements `minigrad.compiler.pipeline.Program`.

    Attributes:
        listing: The source, and how to call it.
        arena: Where each temporary lies in the block of memory that they all share.
        boundary: The buffers through which values enter and leave.
        pool: After `build`, the address of the thread pool's function, or None if the code runs on one thread.
    """

    def __init__(self, listing: Listing, arena: Arena, boundary: Boundary) -> None:
        self.listing = listing
        self.arena = arena
        self.boundary = boundary
        self.source = listing.source
        # A weak reference to the loaded library. At first it is a function that gives None, as a dead reference does.
        self._loaded: Callable[[], _Library | None] = type(None)

    def build(self) -> bool:
        """Compile the source, and the thread pool if it is needed. Return False if the disk cache had the code."""
        has_threads = self.listing.threads > 1
        with toolchain.compiling_ahead(*threads.POOL) if has_threads else nullcontext():
            self._binary, is_new = toolchain.build(self.source, units=self.listing.units)
        self.pool = threads.pool() if has_threads else None
        return is_new

    def bind(self, given: TraceData) -> CpuCall:
        """Return a callable that runs this code on one trace's state and constants."""
        library = self._loaded()
        if library is None:
            library = _Library(self._binary)
            self._loaded = weakref.ref(library)
        return CpuCall(self, library, given)


class _Library:
    """Compiled code that has been loaded. It is unloaded along with the last trace that uses it.

    Attributes:
        step: The C function `mg_step`, which runs one call.
        step_many: The C function `mg_steps` in calls.h, which runs many calls in a row.
        spare_arenas: The arena of a `CpuCall` that is gone. Memory that has been used before is faster than new memory.
    """

    def __init__(self, binary: bytes) -> None:
        self.handle = toolchain.open_library(binary)
        weakref.finalize(self, toolchain.close_library, self.handle).atexit = False
        self.step = self.handle["mg_step"]
        self.step_many = self.handle["mg_steps"]
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self.step_many.argtypes = [pointer, number, pointer, ctypes.c_int64, pointer, number]
        self.spare_arenas: deque[np.ndarray] = deque(maxlen=1)


class CpuCall:
    """A compiled program that is bound to one trace's state and constants, and can be called.

    Its inputs are an array or a number for each argument of the graph, followed by the host values: numbers that Python
    supplies anew for each call, such as a scheduled learning rate.

    Attributes:
        library: The loaded code.
        pauses: None, unless a profiler sets it to a dict, which then collects the seconds of each op that NumPy runs.
    """

    def __init__(self, program: CpuProgram, library: _Library, given: TraceData) -> None:
        self._listing = program.listing
        self._arena = program.arena
        self._given = given
        self.library = library
        self._step = library.step
        self.pauses: dict[Op, float] | None = None
        boundary = program.boundary
        slots = program.listing.slots
        self._iterations: Any = np.zeros(program.listing.counters, np.int64)  # the counters of the loops
        self._lock = new_lock()  # all calls use the same arena, so only one may run at a time
        try:
            self._arena_memory = library.spare_arenas.pop()
        except IndexError:
            size = program.arena.size + program.listing.scratch_bytes * program.listing.threads
            self._arena_memory = _allocate_arena(size, program.listing.may_leave_rows_unused)
        self._arena_start = -address_of(self._arena_memory) % ALIGNMENT

        # Some slots are the same in every call: those of the state, of the constants, and of the inputs that are
        # numbers, since each of those is copied into an array of one element. `boundary.given` has the buffers of
        # the state and the constants, and `given.arrays` has this trace's memory for them.
        inputs = boundary.inputs + boundary.from_host
        numbers = {buffer: np.empty(1, buffer.dtype) for buffer in inputs if buffer.kind is Kind.HOST}
        self._memory = numbers | dict(zip(boundary.given, given.arrays))
        # Three pointers come before `FIRST_SLOT`: to the arena, the thread pool and the counters of the loops.
        self._pointers = (ctypes.c_void_p * (FIRST_SLOT + len(slots) + 1))(
            address_of(self._arena_memory) + self._arena_start, program.pool, address_of(self._iterations)
        )
        for buffer, slot in slots.items():
            array = self._memory.get(buffer, buffer.array)
            if array is not None:
                self._memory[buffer] = array
                self._pointers[slot] = address_of(array)
        self._views: dict[Value, np.ndarray] = {}  # a cache for `_handle_status`

        # These tables tell each call where its inputs and results go. `i` is a position among the inputs.
        self._inputs = [(buffer, slots.get(buffer, _SPARE_SLOT)) for buffer in inputs]
        self._numbers = [(i, numbers[buffer]) for i, buffer in enumerate(inputs) if buffer in numbers]
        self._arrays = [(i, x, slots[x]) for i, x in enumerate(inputs) if x in slots and x not in numbers]
        self._host_values = [numbers[buffer] for buffer in boundary.from_host]
        self._results = [(x.shape, x.dtype, slots.get(x.buffer, _SPARE_SLOT)) for x in boundary.results]

    def __del__(self) -> None:
        if hasattr(self, "_arena_memory"):  # it is missing if the allocation failed
            self.library.spare_arenas.append(self._arena_memory)

    def __call__(self, inputs: Sequence[CodeInput]) -> list[np.ndarray]:
        results = []
        with self._lock:
            dense_inputs = self._point_at(inputs)
            for shape, dtype, slot in self._results:
                result = np.empty(shape, dtype)
                results.append(result)
                self._pointers[slot] = address_of(result)
            status = self._step(self._pointers, 0)
            if status:
                self._resume(dense_inputs, status)
        return results

    def in_c(self, loaded: bridge.Bridge) -> Callable[[list[CodeInput]], list[np.ndarray]]:
        """Return a function that does what calling this object does, but with the work around `mg_step` done in C."""
        table = bridge.Table(  # the fields of `struct step` in bridge.c
            bridge.address_of(self._step),
            ctypes.addressof(self._pointers),
            *map(bridge.Object, (self, self._resume, self._lock.acquire, self._lock.release, np.empty, 0)),
            [(i, bridge.Object(number)) for i, number in self._numbers],
            [(i, slot) for i, _, slot in self._arrays],
            # C has no negative indices, so the remainder turns `_SPARE_SLOT` into the index of the last pointer.
            [(bridge.Object((shape, dtype)), slot % len(self._pointers)) for shape, dtype, slot in self._results],
        )
        return loaded.function("run", table)

    def _resume(self, inputs: Sequence[CodeInput], status: int) -> None:
        """Finish a call for which `mg_step` has returned a status other than 0."""
        arguments = self._array_arguments(inputs)
        while status:
            self._handle_status(status, arguments)
            status = self._step(self._pointers, status)

    def repeat(
        self,
        stacks: list[np.ndarray],
        others: Sequence[CodeInput],
        asks: Sequence[Callable[[], float]],
        varies: bool,
        done: np.ndarray,
    ) -> list[np.ndarray]:
        """Make one call for each row of `stacks`, with the loop in C, and return the stacked results.

        Args:
            stacks: The first inputs of all the calls, stacked along a new first axis.
            others: The remaining arguments, which are the same in every call.
            asks: The functions that give the host values.
            varies: Whether the host values must be asked for again before each call.
            done: An array whose one element counts the finished calls, so that the count survives an exception.
        """
        count = len(stacks[0])
        host_values = list(zip(self._host_values, asks))
        inputs = [*stacks, *others, *(ask() for ask in asks)]
        results = [np.empty((count, *shape), dtype) for shape, dtype, _ in self._results]

        # After each call, the C moves the pointer of every stacked input and result on by the bytes of one row.
        stacked_inputs = self._inputs[: len(stacks)]
        slots = [slot for _, slot in stacked_inputs] + [slot for _, _, slot in self._results]
        moving = [(slot, array) for slot, array in zip(slots, stacks + results) if slot != _SPARE_SLOT]
        moves = np.array([(slot, array.nbytes // count) for slot, array in moving], np.int64)
        done_address, moves_address = address_of(done), address_of(moves)

        status = 0
        finished = 0
        with self._lock:
            arguments = self._array_arguments(self._point_at(inputs))
            for (_, _, slot), array in zip(self._results, results):
                self._pointers[slot] = address_of(array)
            while finished < count:
                if varies and finished and not status:  # a new call begins, and it is not the first
                    for number, ask in host_values:
                        number[0] = ask()
                stop_at = finished + 1 if varies else count
                status = self.library.step_many(
                    self._pointers, status, done_address, stop_at, moves_address, len(moves)
                )
                finished = done.item()
                if status:
                    rows = {buffer: arguments[buffer][finished:] for buffer, _ in stacked_inputs if buffer in arguments}
                    self._handle_status(status, arguments | rows)
        return results

    def _point_at(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Point the slots at the inputs, after copying any array that is not contiguous and aligned.

        Return the inputs with those copies in place. The caller must keep them alive until the call has ended.
        """
        for i, number in self._numbers:
            number[0] = inputs[i]
        for i, _, slot in self._arrays:
            array = inputs[i]
            if array.flags.num & DENSE_AND_ALIGNED != DENSE_AND_ALIGNED:
                array = array.copy()
                inputs = [*inputs[:i], array, *inputs[i + 1 :]]
            self._pointers[slot] = address_of(array)
        return inputs

    def _array_arguments(self, inputs: Sequence[Any]) -> dict[Buffer, np.ndarray]:
        """Return the array that this call has brought for each argument's buffer."""
        return {buffer: inputs[i] for i, buffer, _ in self._arrays}

    def _handle_status(self, status: int, arguments: dict[Buffer, np.ndarray]) -> None:
        """Raise the error of a failed check, or do the work that the C has paused for."""

        def view(value: Value) -> np.ndarray:
            """Return a NumPy view of the memory that the C is using for this value at this moment."""
            if value not in self._views:
                root = value.buffer.locate(self._iterations)[0]
                between_workers = self._listing.private.get(root, 0)
                if root in self._arena.offsets:
                    worker = int(self._iterations[self._listing.worker_counter])
                    offset = self._arena_start + self._arena.offsets[root] + worker * between_workers
                    self._memory[root] = np.ndarray(root.size, root.dtype, self._arena_memory, offset)
                array = value.view(ChainMap(arguments, self._memory), self._iterations)
                if between_workers or not value.buffer.has_fixed_address:
                    return array  # its address changes between calls, iterations or workers, so it is not cached
                self._views[value] = array
            return self._views[value]

        def callback(op: Op, name: str) -> Callable[..., Any]:
            """Return the function in the op's attribute. A `Callback` there refers to a function of this trace."""
            function = op.attrs[name]
            return self._given.callbacks[function.number] if type(function) is Callback else function

        if status > 0:
            check = self._listing.checks[status - 1]
            raise callback(check, "error")(view(check.output).flat[0].item())
        op = self._listing.pauses[-status - 1]
        if op is None:  # the pause was only for Python to notice Ctrl-C
            return
        if op.primitive is CALL_SCHEDULE:
            # A schedule inside a loop is asked in every iteration, so this avoids the overhead of `op.run`.
            view(op.output)[()] = callback(op, "compute")(view(op.inputs[0]).item())
        else:
            started = time.perf_counter()
            op.run(view)
            if self.pauses is not None:
                self.pauses[op] += time.perf_counter() - started

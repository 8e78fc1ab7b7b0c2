"""Compiles the CUDA that `emit.py` has written, and runs it.

- A `CudaProgram` is the code for one graph.
- A `CudaCall` is that code together with one trace's state and constants, and with its own arena on each GPU.
- The `_Linker` turns the program's stages into Python functions ahead of time, so that each call has little to do.

In the best case, a call sends the upload buffer (its numbers, and the addresses of its tensors) to the GPU in one copy,
and replays one CUDA graph. Whatever the program computes on the CPU runs through NumPy. As a rule that is just a few
scalars: the learning rate, the step count and the random state. `__init__.py` defines the terms.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from minigrad.compiler.cuda import cublas
from minigrad.compiler.cuda.cuda_graphs import Enqueue, Replay
from minigrad.compiler.cuda.emit import ArenaLayout, HostLoop, Launch, Listing, Stage
from minigrad.compiler.cuda.matrices import FAILURES
from minigrad.compiler.cuda.products import Gemm
from minigrad.compiler.cuda.scalars_to_gpu import FEW_ELEMENTS
from minigrad.compiler.cuda.tasks import ReadFlag, is_upload
from minigrad.compiler.cuda.thread_mapping import BLOCK, compile_module
from minigrad.compiler.cuda.uploads import upload
from minigrad.compiler.ir import Boundary, Buffer, CodeInput, Kind, Op, TraceData, Value, with_callbacks
from minigrad.compiler.lowered_loops import Body
from minigrad.core import CPU, QUIET, Array, Device, run_on
from minigrad.core.arrays import address, to_host
from minigrad.core.locks import new_lock
from minigrad.ops import families

Memory = dict[Buffer, Array]  # the array behind each buffer that the host deals with
Action = Callable[[Memory], object]  # a function that carries out one or more stages
# A function that wraps the action of each stage, for example to time it. The stages then run with no CUDA graphs.
StageWrapper = Callable[[Stage, Action], Action]


class CudaProgram:
    """The code for a graph that uses one GPU or more. It implements the protocol `Program` of `pipeline.py`."""

    def __init__(self, ops: list[Op], boundary: Boundary) -> None:
        self.listing = Listing(ops)
        self.boundary = boundary
        self.source = self.listing.source

    def build(self) -> bool:
        self.modules = {device: run_on(device, compile_module, self.source) for device in self.listing.layouts}
        # CuPy would compile only on first use, but `mg.jit(wait=False)` wants it done here, in the background thread.
        for device, module in self.modules.items():
            run_on(device, lambda xp, module: module.compile(), module)
        return True

    def bind(self, given: TraceData, wrap_stage: StageWrapper | None = None) -> CudaCall:
        return CudaCall(self, given, wrap_stage)


class GpuArena:
    """A program's memory on one GPU, and the host's copy of the upload buffer within that memory.

    An arena belongs to the stream that was current when it was made. A call on any other stream first waits for the
    work on the arena's stream, and the arena's stream then waits for that call. So no two calls use the memory at once.

    Args:
        known: The arrays that are the same in every call: the constants and the state.
    """

    def __init__(self, xp: ModuleType, layout: ArenaLayout, known: Memory) -> None:
        self.layout = layout
        self.space = xp.empty(layout.size, "uint8")
        self._stream = xp.cuda.get_current_stream()
        # The constants are sent once, here, and the rest of these bytes start as zeros. Among them are the flag, which
        # any run-time check sets when it fails, and each check's *report* of the bad value that it found.
        initial_bytes = np.zeros(layout.initialised, "uint8")
        for buffer, offset in layout.offsets.items():
            if buffer.kind is Kind.CONSTANT:
                np.ndarray(buffer.size, buffer.dtype, initial_bytes, offset)[...] = known[buffer]
        upload(xp, self.space.data, initial_bytes)

        # The host's copy begins at the start of the arena, so that an offset means the same in both.
        self._upload_buffer = np.zeros(layout.upload_buffer.stop, "uint8")
        self._unsent: list[int] = []  # the start and the end of each range that has changed since the last `send`
        # The arena's first section: the flag, and then two words for each check.
        self.reports = xp.ndarray((layout.upload_buffer.start // 8,), "uint64", self.space.data)
        self.flag = self.reports[0]
        for buffer in layout.addresses.keys() & known.keys():
            self.put_address(buffer, known[buffer])

    def view(self, xp: ModuleType, buffer: Buffer) -> Array:
        """Return a flat CuPy array for a buffer that lies in the arena."""
        return xp.ndarray((buffer.size,), buffer.dtype, self.space.data + self.layout.offsets[buffer])

    def put_values(self, buffer: Buffer, values: np.ndarray) -> None:
        """Put a buffer's values in the upload buffer, ready for the next `send`."""
        self._write(self.layout.offsets[buffer], values, buffer.dtype)

    def put_address(self, buffer: Buffer, array: Array) -> None:
        """Put the address of a buffer's array in the upload buffer, if any kernel needs that address."""
        if buffer in self.layout.addresses:
            self._write(self.layout.addresses[buffer], np.uint64(array.data.ptr), np.uint64)

    def _write(self, offset: int, values: Array, dtype: DTypeLike) -> None:
        np.ndarray(values.shape, dtype, self._upload_buffer, offset)[...] = values
        self._unsent += offset, offset + values.nbytes

    def send(self, xp: ModuleType) -> None:
        """Copy whatever has changed in the upload buffer to the GPU, in one transfer."""
        if self._unsent:
            start, stop = min(self._unsent), max(self._unsent)
            upload(xp, self.space.data + start, self._upload_buffer[start:stop])
            self._unsent.clear()

    def start_call(self, xp: ModuleType) -> None:
        """Make the current stream wait for the work on the arena's stream."""
        current = xp.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:
            current.wait_event(self._stream.record())

    def end_call(self, xp: ModuleType) -> None:
        """Make the arena's stream wait for the work on the current stream."""
        current = xp.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:
            self._stream.wait_event(current.record())


class CudaCall:
    """A program together with one trace's state and constants. Calling it runs the program once."""

    def __init__(self, program: CudaProgram, given: TraceData, wrap_stage: StageWrapper | None) -> None:
        listing = program.listing
        self._boundary = program.boundary
        # The memory that all calls share: the constants, the state, and the small buffers on the CPU.
        self._memory: Memory = {buffer: buffer.array for buffer in listing.buffers if buffer.array is not None}
        self._memory.update(zip(program.boundary.given, given.arrays))
        for buffer in (*listing.buffers, *self._boundary.inputs, *self._boundary.from_host):
            if buffer.device is CPU and buffer.kind in (Kind.TEMPORARY, Kind.HOST) and buffer.size <= FEW_ELEMENTS:
                self._memory[buffer] = np.empty(buffer.size, buffer.dtype)
        self._arenas = {
            device: run_on(device, GpuArena, layout, self._memory) for device, layout in listing.layouts.items()
        }
        self._run = _Linker(program, given, self._memory, self._arenas, wrap_stage).link(listing.stages)
        self._lock = new_lock()  # all calls share the arenas, so only one call may run at a time

    def __call__(self, inputs: Sequence[CodeInput]) -> list[Array]:
        boundary, arenas = self._boundary, self._arenas
        with self._lock:
            memory = self._memory.copy()
            for buffer, value in zip(boundary.inputs + boundary.from_host, inputs):
                arena = arenas.get(buffer.device)
                if buffer.kind is Kind.HOST and arena and buffer in arena.layout.offsets:
                    arena.put_values(buffer, run_on(CPU, _dense, value, buffer))  # a number that kernels read
                elif buffer.device is CPU and buffer in memory:
                    memory[buffer][...] = run_on(CPU, _dense, value, buffer).ravel()  # a number that NumPy reads
                else:
                    memory[buffer] = run_on(buffer.device, _dense, value, buffer)
                    if arena:
                        arena.put_address(buffer, memory[buffer])
            for buffer, layout in boundary.results:
                memory[buffer] = run_on(buffer.device, _empty, layout.shape, buffer)
                if buffer.device in arenas:
                    arenas[buffer.device].put_address(buffer, memory[buffer])
            for device, arena in arenas.items():
                run_on(device, arena.start_call)
            try:
                self._run(memory)
            except BaseException:
                # A failed check must not leave its flag set for the next call.
                for device, arena in arenas.items():
                    run_on(device, lambda xp, reports: reports.fill(0), arena.reports)
                raise
            finally:
                for device, arena in arenas.items():
                    run_on(device, arena.end_call)
        return [memory[result.buffer] for result in boundary.results]


class _Linker:
    """Turns stages into actions. It does in advance all the work that would be the same in every call."""

    def __init__(
        self,
        program: CudaProgram,
        given: TraceData,
        memory: Memory,
        arenas: dict[Device, GpuArena],
        wrap_stage: StageWrapper | None,
    ) -> None:
        self._program = program
        self._given = given
        self._memory = memory
        self._arenas = arenas
        self._wrap_stage = wrap_stage
        self._iterations = [0] * program.listing.depth  # the current iteration of the host's loop at each depth
        self._workspaces: dict[Device, Array] = {}  # the scratch memory of cuBLAS on each GPU

    def link(self, stages: list[Stage]) -> Action:
        """Return one action for all these stages. Consecutive stages on one GPU become one CUDA graph."""
        actions: list[Action] = []
        for device, group in itertools.groupby(stages, _gpu_of):
            if self._wrap_stage:
                actions += [self._wrap_stage(stage, self._action(device, [stage])) for stage in group]
            elif device is None:
                actions += map(self._on_host, group)
            else:
                actions.append(self._action(device, list(group)))

        def run(memory: Memory) -> None:
            for action in actions:
                action(memory)

        return run

    def _action(self, device: Device | None, stages: list[Stage]) -> Action:
        """Return the action for a series of stages on one GPU, or, if `device` is None, for one stage on the host."""
        if device is None:
            return self._on_host(*stages)
        replay = Replay([run_on(device, self._on_gpu, device, stage) for stage in stages])
        return partial(run_on, device, partial(_replay, self._arenas[device], replay))

    def _on_gpu(self, xp: ModuleType, device: Device, stage: Launch | Gemm) -> Enqueue:
        """Return a function that puts a kernel's launch, or a call of cuBLAS, on a stream."""
        if isinstance(stage, Launch):
            kernel = self._program.modules[device].get_function(stage.name)
            space = self._arenas[device].space
            return lambda stream: kernel((stage.blocks,), (BLOCK,), (space,), stream=stream)
        values = (*stage.op.inputs, stage.op.output)
        self._make_views(values)
        locations = [value.buffer.locate(self._iterations) for value in values]
        addresses = [address(self._memory[root]) + offset * root.dtype.itemsize for root, offset in locations]
        if device not in self._workspaces:
            self._workspaces[device] = cublas.new_workspace(xp, device)
        return partial(cublas.multiply, cublas.handle_of(device), self._workspaces[device], stage, addresses)

    def _make_views(self, values: Sequence[Value]) -> None:
        """Give the host an array for each of these values that lies in an arena. Most buffers there never need one."""
        for root in (value.buffer.locate(self._iterations)[0] for value in values):
            if (arena := self._arenas.get(root.device)) and root in arena.layout.offsets:
                self._memory[root] = run_on(root.device, arena.view, root)

    def _on_host(self, stage: Stage) -> Action:
        """Return the action for a stage that the host carries out itself."""
        if isinstance(stage, ReadFlag):
            return partial(self._read_flag, self._arenas[stage.device])
        if isinstance(stage, HostLoop):
            # If the loop can stop early, the host reads its second carry to learn whether to go on.
            self._make_views([carry.last for carry in stage.body.carries[1:2]])
            return partial(self._repeat, stage.body, self.link(stage.stages))
        assert isinstance(stage, Op)
        op = with_callbacks(stage, self._given)
        values = (*stage.inputs, *stage.outputs)
        if is_upload(op):
            buffer = op.output.buffer
            arena = self._arenas[buffer.device]
            return lambda memory: arena.put_values(buffer, self._view(memory, op.inputs[0]))
        self._make_views(values)
        has_fixed_memory = all(buffer.device is CPU and buffer in self._memory for buffer, _ in values)
        if has_fixed_memory and op.family is families.ELEMENTWISE:
            # This is the usual arithmetic on scalars. Its views can be made now, once for all calls.
            *inputs, out = (value.view(self._memory) for value in values)
            forward = partial(op.primitive.forward, np, *inputs, **op.attrs)
            return lambda memory: out.__setitem__(..., QUIET.copy().run(forward))
        return partial(self._run_op, op)

    def _view(self, memory: Memory, value: Value) -> Array:
        """Return a value as an array. The upload buffer is sent first, in case the value is waiting in it."""
        if arena := self._arenas.get(value.buffer.device):
            run_on(value.buffer.device, arena.send)
        return value.view(memory, self._iterations)

    def _run_op(self, op: Op, memory: Memory) -> None:
        _allocate_on_host(op.outputs, memory)
        op.run(partial(self._view, memory))

    def _repeat(self, body: Body, run: Action, memory: Memory) -> None:
        """Drive a loop from the host. `run` carries out one iteration."""
        _allocate_on_host([stack for _, stack in body.stacks], memory)
        for iteration in itertools.islice(itertools.count(), body.length):
            self._iterations[body.depth] = iteration
            if body.stops and not to_host(self._view(memory, body.carries[1].last)):
                break
            run(memory)

    def _read_flag(self, arena: GpuArena, memory: Memory) -> None:
        """Wait for the GPU, and if any check has failed there, raise the error of the first such check."""
        if not arena.flag.item():
            return
        # A check's report is two words, which are zero if it has passed. Otherwise their low 32 bits together hold the
        # bad value: see `mg_report` in `parts.cuh`.
        halves = to_host(arena.reports)[1:].reshape(-1, 2)
        first = np.flatnonzero(halves[:, 0])[0]
        check = with_callbacks(self._program.listing.checks[first], self._given)
        if check.family is families.MATRIX:
            raise np.linalg.LinAlgError(FAILURES[check.primitive.name])
        bad_value = halves[first].astype("uint32").view(check.output.dtype)[0].item()
        raise check.attrs["error"](bad_value)


def _gpu_of(stage: Stage) -> Device | None:
    """Return the GPU on whose stream a stage is simply enqueued, or None if the stage needs more from the host."""
    if isinstance(stage, Launch):
        return stage.device
    if type(stage) is Gemm:
        return stage.op.output.buffer.device
    return None


def _replay(arena: GpuArena, replay: Replay, xp: ModuleType, memory: Memory) -> None:
    arena.send(xp)
    replay(xp)


def _dense(xp: ModuleType, value: CodeInput, buffer: Buffer) -> Array:
    """Return an array or a number as a contiguous array of the buffer's dtype."""
    return xp.asarray(value, buffer.dtype, order="C")


def _empty(xp: ModuleType, shape: tuple[int, ...], buffer: Buffer) -> Array:
    return xp.empty(shape, buffer.dtype)


def _allocate_on_host(values: Sequence[Value], memory: Memory) -> None:
    """Allocate memory for those of the values that are on the CPU and have none yet."""
    for buffer, _ in values:
        if buffer.device is CPU and buffer.parent is None and buffer not in memory:
            memory[buffer] = np.empty(buffer.size, buffer.dtype)

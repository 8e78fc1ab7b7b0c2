"""A graph that uses a GPU, taken through the passes, and run.

What the graph computes on the CPU is, as a rule, a few scalars: the rate, the step count and the random state.
NumPy does that part.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.cuda import cublas
from minigrad.compiler.cuda.cuda_graphs import Enqueue, Replay
from minigrad.compiler.cuda.emit import Iterations, Launch, Listing, Places, Stage
from minigrad.compiler.cuda.matrices import FAILURES
from minigrad.compiler.cuda.products import Gemm
from minigrad.compiler.cuda.scalars_to_gpu import FEW
from minigrad.compiler.cuda.tasks import ReadFlag, is_upload
from minigrad.compiler.cuda.thread_mapping import BLOCK, compile_module
from minigrad.compiler.cuda.uploads import upload
from minigrad.compiler.ir import Boundary, Buffer, Given, Kind, Op, Value, with_callbacks
from minigrad.compiler.lowered_loops import Body
from minigrad.core import CPU, QUIET, Array, Device, run_on
from minigrad.core.arrays import address, to_host
from minigrad.core.locks import new_lock
from minigrad.ops import families

Memory = dict[Buffer, Array]
Action = Callable[[Memory], object]
Guard = Callable[[Stage, Action], Action]  # it wraps each stage, and then there are no graphs


class CudaProgram:
    """Implements `minigrad.compiler.pipeline.Program`."""

    def __init__(self, ops: list[Op], boundary: Boundary) -> None:
        self.listing, self.boundary = Listing(ops), boundary
        self.source = self.listing.source

    def build(self) -> bool:
        self.modules = {device: run_on(device, compile_module, self.source) for device in self.listing.places}
        for device, module in self.modules.items():  # now, since `wait=False` builds in another thread
            run_on(device, lambda xp, module: module.compile(), module)
        return True

    def bind(self, given: Given, watch: Guard | None = None) -> CudaCall:
        return CudaCall(self, given, watch)


class Arena:
    """One GPU's memory for a call, and the host's copy of its mail.

    An arena belongs to the stream that was current when it was made. A call on any other stream starts after the
    work on that one, which in turn waits for the call. So no two calls use the memory at once.
    """

    def __init__(self, xp: Any, places: Places, known: Memory) -> None:
        self.places, self.space = places, xp.empty(places.size, "uint8")
        self._stream = xp.cuda.get_current_stream()
        image = np.zeros(places.prepared, "uint8")
        for buffer, offset in places.offsets.items():
            if buffer.kind is Kind.CONSTANT:
                np.ndarray(buffer.size, buffer.dtype, image, offset)[...] = known[buffer]
        upload(xp, self.space.data, image)

        self._mail = np.zeros(places.mail.stop, "uint8")
        self._unsent = list[int]()  # the ends of each changed stretch
        self.reports = xp.ndarray((places.mail.start // 8,), "uint64", self.space.data)
        self.flag = self.reports[0]
        for buffer in places.addresses.keys() & known.keys():
            self.point(buffer, known[buffer])

    def view(self, xp: Any, buffer: Buffer) -> Array:
        return xp.ndarray((buffer.size,), buffer.dtype, self.space.data + self.places.offsets[buffer])

    def post(self, buffer: Buffer, values: np.ndarray) -> None:
        self._write(self.places.offsets[buffer], values, buffer.dtype)

    def point(self, buffer: Buffer, array: Array) -> None:
        if buffer in self.places.addresses:
            self._write(self.places.addresses[buffer], np.uint64(array.data.ptr), np.uint64)

    def _write(self, offset: int, values: Any, dtype: Any) -> None:
        np.ndarray(values.shape, dtype, self._mail, offset)[...] = values
        self._unsent += offset, offset + values.nbytes

    def send(self, xp: Any) -> None:
        if self._unsent:
            start, stop = min(self._unsent), max(self._unsent)
            upload(xp, self.space.data + start, self._mail[start:stop])
            self._unsent.clear()

    def start_call(self, xp: Any) -> None:
        current = xp.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:
            current.wait_event(self._stream.record())

    def end_call(self, xp: Any) -> None:
        current = xp.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:
            self._stream.wait_event(current.record())


class CudaCall:
    """A program with one trace's state and constants."""

    def __init__(self, program: CudaProgram, given: Given, watch: Guard | None) -> None:
        listing, self._boundary = program.listing, program.boundary
        self._memory: Memory = {buffer: buffer.array for buffer in listing.buffers if buffer.array is not None}
        self._memory.update(zip(program.boundary.given, given.arrays))
        for buffer in (*listing.buffers, *self._boundary.inputs, *self._boundary.asked):
            if buffer.device is CPU and buffer.kind in (Kind.TEMPORARY, Kind.HOST) and buffer.size <= FEW:
                self._memory[buffer] = np.empty(buffer.size, buffer.dtype)
        self._arenas = {
            device: run_on(device, Arena, places, self._memory) for device, places in listing.places.items()
        }
        self._run = _Linker(program, given, self._memory, self._arenas, watch).link(listing.stages)
        self._lock = new_lock()  # its calls share the arenas

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        boundary, arenas = self._boundary, self._arenas
        with self._lock:
            memory = self._memory.copy()
            for buffer, value in zip(boundary.inputs + boundary.asked, inputs):
                arena = arenas.get(buffer.device)
                if buffer.kind is Kind.HOST and arena and buffer in arena.places.offsets:
                    arena.post(buffer, run_on(CPU, _dense, value, buffer))
                elif buffer.device is CPU and buffer in memory:
                    memory[buffer][...] = run_on(CPU, _dense, value, buffer).ravel()
                else:
                    memory[buffer] = run_on(buffer.device, _dense, value, buffer)
                    if arena:
                        arena.point(buffer, memory[buffer])
            for buffer, layout in boundary.results:
                memory[buffer] = run_on(buffer.device, _empty, layout.shape, buffer)
                if buffer.device in arenas:
                    arenas[buffer.device].point(buffer, memory[buffer])
            for device, arena in arenas.items():
                run_on(device, arena.start_call)
            try:
                self._run(memory)
            except BaseException:
                for device, arena in arenas.items():
                    run_on(device, lambda xp, reports: reports.fill(0), arena.reports)
                raise
            finally:
                for device, arena in arenas.items():
                    run_on(device, arena.end_call)
        return [memory[result.buffer] for result in boundary.results]


class _Linker:
    """It turns stages into functions of a call's memory, and does ahead of the calls all that it can."""

    def __init__(
        self, program: CudaProgram, given: Given, memory: Memory, arenas: dict[Device, Arena], watch: Guard | None
    ) -> None:
        self._program, self._given, self._memory, self._arenas, self._watch = program, given, memory, arenas, watch
        self._iterations, self._workspaces = [0] * program.listing.depth, dict[Device, Array]()

    def link(self, stages: list[Stage]) -> Action:
        actions: list[Action] = []
        for device, group in itertools.groupby(stages, _gpu_of):
            if self._watch:
                actions += [self._watch(stage, self._action(device, [stage])) for stage in group]
            elif device is None:
                actions += map(self._on_host, group)
            else:
                actions.append(self._action(device, list(group)))

        def run(memory: Memory) -> None:
            for action in actions:
                action(memory)

        return run

    def _action(self, device: Device | None, stages: list[Stage]) -> Action:
        if device is None:
            return self._on_host(*stages)
        replay = Replay([run_on(device, self._on_gpu, device, stage) for stage in stages])
        return partial(run_on, device, partial(_replay, self._arenas[device], replay))

    def _on_gpu(self, xp: Any, device: Device, stage: Launch | Gemm) -> Enqueue:
        if isinstance(stage, Launch):
            kernel, space = self._program.modules[device].get_function(stage.name), self._arenas[device].space
            return lambda stream: kernel((stage.blocks,), (BLOCK,), (space,), stream=stream)
        values = (*stage.op.inputs, stage.op.output)
        self._make_views(values)
        places = [value.buffer.located(self._iterations) for value in values]
        addresses = [address(self._memory[root]) + offset * root.dtype.itemsize for root, offset in places]
        if device not in self._workspaces:
            self._workspaces[device] = cublas.new_workspace(xp, device)
        return partial(cublas.multiply, cublas.handle_of(device), self._workspaces[device], stage, addresses)

    def _make_views(self, values: Sequence[Value]) -> None:
        """Most of an arena is known only to the kernels."""
        for root in (value.buffer.located(self._iterations)[0] for value in values):
            if (arena := self._arenas.get(root.device)) and root in arena.places.offsets:
                self._memory[root] = run_on(root.device, arena.view, root)

    def _on_host(self, stage: Stage) -> Action:
        if isinstance(stage, ReadFlag):
            return partial(self._read_flag, self._arenas[stage.device])
        if isinstance(stage, Iterations):
            self._make_views([carry.last for carry in stage.body.carries[1:2]])
            return partial(self._repeat, stage.body, self.link(stage.stages))
        assert isinstance(stage, Op)
        op, values = with_callbacks(stage, self._given), (*stage.inputs, *stage.outputs)
        if is_upload(op):
            buffer, arena = op.output.buffer, self._arenas[op.output.buffer.device]
            return lambda memory: arena.post(buffer, self._view(memory, op.inputs[0]))
        self._make_views(values)
        is_fixed = all(buffer.device is CPU and buffer in self._memory for buffer, _ in values)
        if is_fixed and op.family is families.ELEMENTWISE:
            *inputs, out = (value.view(self._memory) for value in values)
            forward = partial(op.primitive.forward, np, *inputs, **op.attrs)
            return lambda memory: out.__setitem__(..., QUIET.copy().run(forward))
        return partial(self._run_op, op)

    def _view(self, memory: Memory, value: Value) -> Array:
        """Numbers in the mail are sent first."""
        if arena := self._arenas.get(value.buffer.device):
            run_on(value.buffer.device, arena.send)
        return value.view(memory, self._iterations)

    def _run_op(self, op: Op, memory: Memory) -> None:
        _allocate_on_host(op.outputs, memory)
        op.run(partial(self._view, memory))

    def _repeat(self, body: Body, run: Action, memory: Memory) -> None:
        _allocate_on_host([stack for _, stack in body.stacks], memory)
        for iteration in itertools.islice(itertools.count(), body.length):
            self._iterations[body.depth] = iteration
            if body.stops and not to_host(self._view(memory, body.carries[1].last)):
                break
            run(memory)

    def _read_flag(self, arena: Arena, memory: Memory) -> None:
        if not arena.flag.item():
            return
        halves = to_host(arena.reports)[1:].reshape(-1, 2)
        first = np.flatnonzero(halves[:, 0])[0]
        check = with_callbacks(self._program.listing.checks[first], self._given)
        if check.family is families.MATRIX:
            raise np.linalg.LinAlgError(FAILURES[check.primitive.name])
        raise check.attrs["error"](halves[first].astype("uint32").view(check.output.dtype)[0].item())


def _gpu_of(stage: Stage) -> Device | None:
    """Whose stream it goes on, if it needs nothing else from the host."""
    return stage.device if isinstance(stage, Launch) else stage.op.output.buffer.device if type(stage) is Gemm else None


def _replay(arena: Arena, replay: Replay, xp: Any, memory: Memory) -> None:
    arena.send(xp)
    replay(xp)


def _dense(xp: Any, value: Any, buffer: Buffer) -> Array:
    return xp.asarray(value, buffer.dtype, order="C")


def _empty(xp: Any, shape: tuple[int, ...], buffer: Buffer) -> Array:
    return xp.empty(shape, buffer.dtype)


def _allocate_on_host(values: Sequence[Value], memory: Memory) -> None:
    for buffer, _ in values:
        if buffer.device is CPU and buffer.whole is None and buffer not in memory:
            memory[buffer] = np.empty(buffer.size, buffer.dtype)

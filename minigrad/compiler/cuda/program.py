"""A graph that uses a GPU, taken through the passes, and run.

What the graph computes on the CPU is, as a rule, a few scalars: the rate, the step count and the random state.
NumPy does that part.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad.compiler.buffers import Boundary, Buffer, Kind, Op
from minigrad.compiler.cuda.emit import Launch, ReadFlag, emit
from minigrad.compiler.cuda.loops import split_long_reductions
from minigrad.compiler.cuda.threads import BLOCK, compile_module
from minigrad.compiler.fuse import fuse
from minigrad.compiler.memory import Use, plan_memory
from minigrad.core import CPU, Array, Device, run_on, sums
from minigrad.core.arrays import receive, strided
from minigrad.ops import families

Memory = dict[Buffer, Array]
Action = Callable[[Any, Memory], object]  # (xp, memory); a true result says that a check has failed


class CudaProgram:
    """Implements `minigrad.compiler.backends.Program`."""

    def __init__(self, ops: list[Op], boundary: Boundary) -> None:
        self._steps, self._boundary = split_long_reductions(fuse(ops)), boundary
        self._listing = emit(self._steps)
        self.source = self._listing.source

    def load(self) -> bool:
        buffers = {value.buffer: None for step in self._steps for op in step.ops for value in (*op.inputs, *op.outputs)}
        self._memory: Memory = {buffer: buffer.array for buffer in buffers if buffer.array is not None}
        self._flags: dict[Device, Array] = {}
        self._modules: dict[Device, Any] = {}
        for device in {buffer.device for buffer in buffers} - {CPU}:
            run_on(device, self._set_up, device)
        self._runs: list[tuple[Device, list[Action]]] = []
        for device, stages in itertools.groupby(self._listing.stages, _device_of):
            self._runs.append((device, [run_on(device, self._prepare, stage) for stage in stages]))
        self._lock = threading.Lock()  # the calls of one program share its arenas
        return True

    def _set_up(self, xp: Any, device: Device) -> None:
        arena = plan_memory([Use(s.inputs, [b for b in s.outputs if b.device is device]) for s in self._steps])
        space = xp.empty(arena.size, "uint8")
        for buffer, offset in arena.offsets.items():
            self._memory[buffer] = xp.ndarray((buffer.size,), buffer.dtype, space.data + offset)
        for buffer, array in self._memory.items():
            if buffer.kind is Kind.CONSTANT and buffer.device is device:
                self._memory[buffer] = receive(xp, array)
        self._flags[device], self._modules[device] = xp.zeros(1, "int32"), compile_module(xp, self.source)

    def _prepare(self, xp: Any, stage: Launch | ReadFlag | Op) -> Action:
        if isinstance(stage, ReadFlag):
            flag = self._flags[stage.device]
            return lambda xp, memory: flag.item()
        if isinstance(stage, Op):
            return lambda xp, memory: _run_op(xp, stage, memory)
        kernel, grid = self._modules[stage.device].get_function(stage.name), (stage.blocks,)
        # Most pointers are the same on every call.
        varying = [(i, *place) for i, place in enumerate(stage.arguments) if place[0] not in self._memory]
        arguments = [_from(self._memory[b], offset) if b in self._memory else None for b, offset in stage.arguments]
        arguments += [self._flags[stage.device]] if stage.check else []

        def launch(xp: Any, memory: Memory) -> None:
            passed = arguments.copy()
            for position, buffer, offset in varying:
                passed[position] = _from(memory[buffer], offset)
            kernel(grid, (BLOCK,), tuple(passed))

        return launch

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        boundary = self._boundary
        given = [*zip(boundary.inputs, inputs), *boundary.live_arrays, *[(b, ask()) for b, ask in boundary.host_inputs]]
        with self._lock:
            memory = self._memory.copy()
            for buffer, value in given:
                memory[buffer] = run_on(buffer.device, _dense, value, buffer)
            for result in boundary.results:
                memory[result.buffer] = run_on(result.buffer.device, _empty, result.shape, result.buffer)
            try:
                for device, actions in self._runs:
                    if run_on(device, _until_failure, actions, memory):
                        self._raise_failure(memory)
            except BaseException:
                for device, flag in self._flags.items():
                    run_on(device, lambda xp, flag: flag.fill(0), flag)
                raise
        return [memory[result.buffer] for result in boundary.results]

    def _raise_failure(self, memory: Memory) -> NoReturn:
        """The flag does not say what was wrong. Nothing has changed yet, so go again, and check as plain mode does."""
        stages = self._listing.stages
        last_read = max(i for i, stage in enumerate(stages) if isinstance(stage, ReadFlag))
        for stage, action in zip(stages[:last_read], (action for _, run in self._runs for action in run)):
            if isinstance(stage, Launch) and stage.check:
                stage.check.forward(lambda value: value.view(memory))
            run_on(_device_of(stage), action, memory)
        raise RuntimeError("A range check failed on the GPU, but passed when it was repeated.")


def _device_of(stage: Launch | ReadFlag | Op) -> Device:
    return stage.output.buffer.device if isinstance(stage, Op) else stage.device


def _from(array: Array, offset: int) -> Array:
    return strided(array, (1,), (1,), offset) if offset else array


def _dense(xp: Any, value: Any, buffer: Buffer) -> Array:
    return xp.asarray(value, buffer.dtype, order="C")


def _empty(xp: Any, shape: tuple[int, ...], buffer: Buffer) -> Array:
    return xp.empty(shape, buffer.dtype)


def _until_failure(xp: Any, actions: list[Action], memory: Memory) -> bool:
    return any(action(xp, memory) for action in actions)


def _run_op(xp: Any, op: Op, memory: Memory) -> None:
    out = op.output
    for buffer, _ in op.outputs:
        if xp is np and buffer not in memory:
            memory[buffer] = np.empty(buffer.size, buffer.dtype)
    if xp is not np and op.family is families.CONTRACTION and not sums.stretch_of(*op.inputs):
        a, b, into = (value.view(memory) for value in (*op.inputs, out))
        xp.matmul(a, b, out=into)
    else:
        op.run(lambda value: value.view(memory))

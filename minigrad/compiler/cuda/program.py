"""A graph that uses a GPU, taken through the passes, and run.

What the graph computes on the CPU is, as a rule, a few scalars: the rate, the step count and the random state.
NumPy does that part.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from minigrad.compiler.bodies import Body
from minigrad.compiler.buffers import Boundary, Buffer, Given, Kind, Op, Value, with_callbacks
from minigrad.compiler.cuda.emit import Launch, Listing, ReadFlag, Stage, Turns
from minigrad.compiler.cuda.threads import BLOCK, compile_module
from minigrad.compiler.memory import Use, plan_memory
from minigrad.core import CPU, Array, Device, run_on, sums
from minigrad.core.arrays import receive, strided, to_host
from minigrad.core.locks import new_lock
from minigrad.ops import families

Memory = dict[Buffer, Array]
Action = Callable[[Any, Memory], object]  # (xp, memory); a true result says that a check has failed


class CudaProgram:
    """Implements `minigrad.compiler.backends.Program`."""

    def __init__(self, ops: list[Op], boundary: Boundary) -> None:
        self.listing, self.boundary = Listing(ops), boundary
        self.source = self.listing.source

    def build(self) -> bool:
        steps = (step for steps in self.listing.plans for step in steps)
        devices = {value.buffer.device for step in steps for op in step.ops for value in (*op.inputs, *op.outputs)}
        self.modules = {device: run_on(device, compile_module, self.source) for device in devices - {CPU}}
        return True

    def bind(self, given: Given) -> CudaCall:
        return CudaCall(self, given)


class CudaCall:
    """A program with one recording's state and constants."""

    def __init__(self, program: CudaProgram, given: Given) -> None:
        self._listing, self._boundary, self._given = program.listing, program.boundary, given
        ops = (op for steps in self._listing.plans for step in steps for op in step.ops)
        buffers = {value.buffer: None for op in ops for value in (*op.inputs, *op.outputs)}
        self._turns = [0] * len(self._listing.plans)
        self._memory: Memory = {buffer: buffer.array for buffer in buffers if buffer.array is not None}
        self._memory.update(pair for pair in zip(program.boundary.given, given.arrays) if pair[0] in buffers)
        self._flags: dict[Device, Array] = {}
        self._modules = program.modules
        for device in self._modules:
            run_on(device, self._set_up, device)
        self._run = self._runner(self._listing.stages)
        self._lock = new_lock()  # its calls share the arenas

    def _set_up(self, xp: Any, device: Device) -> None:
        for steps in self._listing.plans:
            arena = plan_memory([Use(s.inputs, [b for b in s.outputs if b.device is device]) for s in steps])
            space = xp.empty(arena.size, "uint8")
            for buffer, offset in arena.offsets.items():
                self._memory[buffer] = xp.ndarray((buffer.size,), buffer.dtype, space.data + offset)
        for buffer, array in self._memory.items():
            if buffer.kind is Kind.CONSTANT and buffer.device is device:
                self._memory[buffer] = receive(xp, array)
        self._flags[device] = xp.zeros(1, "int32")

    def _runner(self, stages: list[Stage]) -> Callable[[Memory], None]:
        runs = [
            (device, [run_on(device, self._prepare, stage) for stage in group])
            for device, group in itertools.groupby(stages, _device_of)
        ]

        def run(memory: Memory) -> None:
            for device, actions in runs:
                if run_on(device, _until_failure, actions, memory):
                    self._raise_failure(stages, [action for _, actions in runs for action in actions], memory)

        return run

    def _repeat(self, body: Body, run: Callable[[Memory], None], xp: Any, memory: Memory) -> None:
        _allocate_on_host([stack for _, stack in body.stacks], memory)
        for turn in itertools.islice(itertools.count(), body.length):
            self._turns[body.depth] = turn
            if body.stops and not to_host(body.carries[1].last.view(memory)):
                break
            run(memory)

    def _prepare(self, xp: Any, stage: Stage) -> Action:
        if isinstance(stage, Turns):
            return partial(self._repeat, stage.body, self._runner(stage.stages))
        if isinstance(stage, ReadFlag):
            flag = self._flags[stage.device]
            return lambda xp, memory: flag.item()
        if isinstance(stage, Op):
            op = with_callbacks(stage, self._given)
            return lambda xp, memory: _run_op(xp, op, memory, self._turns)
        kernel, grid = self._modules[stage.device].get_function(stage.name), (stage.blocks,)
        # Most pointers are the same on every call.
        varying = [(i, *place) for i, place in enumerate(stage.arguments) if place[0] not in self._memory]
        arguments = [_from(self._memory[b], offset) if b in self._memory else None for b, offset in stage.arguments]
        arguments += [self._flags[stage.device]] if stage.check else []

        def launch(xp: Any, memory: Memory) -> None:
            passed = arguments.copy()
            for position, buffer, offset in varying:
                root, start = buffer.located(self._turns)
                passed[position] = _from(memory[root], start + offset)
            kernel(grid, (BLOCK,), tuple(passed))

        return launch

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        boundary = self._boundary
        given = list(zip(boundary.inputs + boundary.asked, inputs))
        with self._lock:
            memory = self._memory.copy()
            for buffer, value in given:
                memory[buffer] = run_on(buffer.device, _dense, value, buffer)
            for result in boundary.results:
                memory[result.buffer] = run_on(result.buffer.device, _empty, result.shape, result.buffer)
            try:
                self._run(memory)
            except BaseException:
                self._lower_flags()
                raise
        return [memory[result.buffer] for result in boundary.results]

    def _lower_flags(self) -> None:
        for device, flag in self._flags.items():
            run_on(device, lambda xp, flag: flag.fill(0), flag)

    def _raise_failure(self, stages: list[Stage], actions: list[Action], memory: Memory) -> NoReturn:
        """The flag does not say what was wrong. Nothing has changed yet, so go again, and check as plain mode does."""
        self._lower_flags()
        last_read = max(i for i, stage in enumerate(stages) if isinstance(stage, ReadFlag))
        for stage, action in zip(stages[:last_read], actions):
            if isinstance(stage, Launch) and stage.check:
                with_callbacks(stage.check, self._given).forward(lambda value: value.view(memory, self._turns))
            run_on(_device_of(stage), action, memory)
        raise RuntimeError("A range check failed on the GPU, but passed when it was repeated.")


def _device_of(stage: Stage) -> Device:
    return stage.output.buffer.device if isinstance(stage, Op) else CPU if isinstance(stage, Turns) else stage.device


def _from(array: Array, offset: int) -> Array:
    return strided(array, (1,), (1,), offset) if offset else array


def _dense(xp: Any, value: Any, buffer: Buffer) -> Array:
    return xp.asarray(value, buffer.dtype, order="C")


def _empty(xp: Any, shape: tuple[int, ...], buffer: Buffer) -> Array:
    return xp.empty(shape, buffer.dtype)


def _until_failure(xp: Any, actions: list[Action], memory: Memory) -> bool:
    return any(action(xp, memory) for action in actions)


def _allocate_on_host(values: Sequence[Value], memory: Memory) -> None:
    for buffer, _ in values:
        if buffer.device is CPU and buffer.whole is None and buffer not in memory:
            memory[buffer] = np.empty(buffer.size, buffer.dtype)


def _run_op(xp: Any, op: Op, memory: Memory, turns: Sequence[int]) -> None:
    _allocate_on_host(op.outputs, memory)
    if xp is not np and op.family is families.CONTRACTION and not sums.stretch_of(*op.inputs):
        a, b, into = (value.view(memory, turns) for value in (*op.inputs, op.output))
        xp.matmul(a, b, out=into)
    else:
        op.run(lambda value: value.view(memory, turns))

"""The kernel of an optimizer's step in eager mode, which is derived from the optimizer's own update rule.

Calling the update rule on each parameter costs many tensor ops and many temporary arrays. So the update rule is instead
*traced* once for each shape: it runs one time, and its ops are noted as a graph. Where possible, the graph becomes a
*flat program* of NumPy calls on numbered arrays, or *registers* (see `flat_programs.py`). A `_Plan` then picks one of
four ways to update each parameter's *targets*, which are the parameter and its state:

1. Small parameters are concatenated, and share one run of the flat program.
2. A large parameter is updated in place, by a compiled kernel or in blocks that stay in the processor's cache.
3. If neither way is possible, as on a GPU, the graph runs op by op.
4. If the update rule cannot be traced, or may read more than its arguments, it is called as usual.

The plan is made once, and later steps only fill in the learning rate and the gradients.

A register is *per element* if it has a number for each element of the parameter, and otherwise it holds a single
number. A *fold* is a sum, a maximum or a minimum over the parameter's elements, as in a norm.

Ctrl-C finds a step either complete or not begun. Python handles a signal only while it runs Python code. So the writes
of the first two ways are a list of C functions with their arguments, and a single call into C goes through the list.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.core import QUIET, Array, DType, Tensor, float64, int64, run_on, wrap
from minigrad.core.arrays import receive
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.kernel_registry import BACKEND_KERNELS, register
from minigrad.core.slots import array_of, mark_written_calls, owner_of, set_weak_scalar, type_key
from minigrad.graph.graphs import Graph
from minigrad.graph.purity import Proof
from minigrad.graph.tracing import graph_of
from minigrad.numpy_kernels.flat_programs import (
    FIRST_TARGET,
    FOLDS,
    GRADIENT,
    RATE,
    Calls,
    FlatProgram,
    Instruction,
    flat_program_of,
)
from minigrad.numpy_kernels.scratch import keep_freed_memory
from minigrad.ops.creation import zeros
from minigrad.ops.writes import run_uninterrupted, write
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.ensemble_updates import StackedUpdate
from minigrad.optim.rule_calls import CONFIG_ATTRIBUTES_USED_BY_A_STEP, Update, assignments_of

# Up to this many elements, copying a parameter into a shared buffer costs less than giving it NumPy calls of its own.
SMALL = 8192
# The number of elements in a block that stays in the processor's cache.
BLOCK = 24_576
# The fewest elements in a parameter whose update is compiled.
WORTH_COMPILING = 1 << 14
# The limit on one optimizer's cached plans. Each set of parameters that the optimizer steps has its own plan.
MOST_PLANS = 16
# The limit on the entries in `_TRACES`.
MOST_RULES = 64
# The two caches of `_traced`: its answer for each kind of update, and the distinct programs among those answers.
_KnownTraces: TypeAlias = dict[Hashable, tuple[Graph | None, FlatProgram | None]]
_KnownPrograms: TypeAlias = dict[object, FlatProgram]
# For each class of config and each choice of settings: a `Proof`, the settings, and the two caches of `_traced`.
_TRACES: dict[Hashable, tuple[Proof, list[tuple[str, object]], _KnownTraces, _KnownPrograms]] = {}
_ONE = np.ones((), int64)


class _TracedUpdate(NamedTuple):
    """One parameter whose update rule has been traced."""

    position: int  # the parameter's index in the step's list of updates
    graph: Graph
    targets: list[Array]  # the arrays of the parameter and of its state


def _traces_of(config: BaseRule, proof: Proof) -> tuple[_KnownTraces, _KnownPrograms]:
    """Return the two caches that `_traced` needs for this config.

    Configs with equal settings share the caches, so a new optimizer starts quickly. `proof` shows that the update rule
    reads only its arguments and constants (see `graph/purity.py`). The caches are valid as long as the proof holds.
    """
    settings = [(name, getattr(config, name)) for name in (*config.__dataclass_fields__, *vars(config))]
    key = type(config), *((name, type(x), x.hex() if isinstance(x, float) else id(x)) for name, x in settings)
    entry = _TRACES.get(key)
    if entry is None or not entry[0].holds():
        if len(_TRACES) > MOST_RULES:
            _TRACES.clear()
        # The entry keeps the settings alive, so that no other object can take an id that is in the key.
        entry = _TRACES[key] = proof, settings, {}, {}
    return entry[2:]


def _traced(update: Update, known: _KnownTraces, programs: _KnownPrograms) -> tuple[Graph | None, FlatProgram | None]:
    """Return the graph and the flat program of one parameter's update, with `None` for whichever cannot be made.

    `known` caches the result by the targets' shapes and dtypes. `programs` lets different shapes share a program.
    """
    param = update.param
    targets = [param, *update.state.values()]
    if owner_of(param) is not param:  # the parameter is a view of another tensor
        return None, None
    key = (type(update), update.flush, get_default_dtype(), *update.state, *map(type_key, targets))
    if key not in known:
        try:
            # An ensemble stacks its members' parameters in one tensor, and has a learning rate for each member. A flat
            # program would treat the whole stack as a single parameter.
            is_stacked = isinstance(update, StackedUpdate)
            rate = set_weak_scalar(zeros(len(param) if is_stacked else (), float64, param.device), not is_stacked)
            graph = graph_of(update.new_values, [rate, update.grad, *targets])
            is_flat = param.device.kind == "cpu" and param.size and not is_stacked
            known[key] = graph, flat_program_of(graph, programs) if is_flat else None
        except Exception:
            # The update rule branches on a tensor's value, or draws random numbers. Or it has a mistake, which will be
            # raised when the update rule is called as usual.
            known[key] = None, None
    return known[key]


class _Plan:
    """The work of a step that can be prepared while the parameters, their state and their update rules stay the same.

    A *position* is a parameter's index in the step's list of updates.

    Attributes:
        kept: The objects whose ids are the plan's key in the cache. Holding them stops those ids from being reused.
        params: The parameters that the step changes.
        proofs: For each config's id, the proof that its update rule reads only its arguments and constants.
        rates: For each scale of the learning rate, the array that receives the scaled rate in each step.
        by_definition: The positions whose update rule is called as usual, on tensors.
        by_graph: The positions whose graph runs op by op, each with its graph.
        gathered: For each batch of small parameters, their positions and the buffer for their concatenated gradients.
        assumed_equal: Groups of single numbers, such as step counts, of which the plan reads only the first. The plan
            is valid only while the numbers in each group are equal.
        preparations: The calls that come first, and that change no parameter and no state.
        writes: The calls that change the parameters and their state.
        gradient_slots: Where `writes` needs a block of a gradient, which is a new array in each step. Each entry has
            the index of a call, the index of an argument in that call, and the position of the gradient.
        jobs: The compiled kernels among `writes`, each with the position of the gradient that it reads.
    """

    def __init__(self, updates: list[Update]) -> None:
        keep_freed_memory()
        self.kept = [(update.state, array_of(update.param)) for update in updates]
        self.params = {update.param for update in updates}
        # Tracing pays only for a config that will be used again. One that has just been replaced may be replaced again.
        configs = {id(update.config): update.config for update in updates if update.is_same_config}
        self.proofs = {key: Proof(config, CONFIG_ATTRIBUTES_USED_BY_A_STEP) for key, config in configs.items()}
        traces = {key: _traces_of(configs[key], proof) for key, proof in self.proofs.items() if proof.is_proved}
        self.rates = {update.scale: np.empty(()) for update in updates if not isinstance(update, StackedUpdate)}
        self.by_definition: list[int] = []
        self.by_graph: list[tuple[int, Graph]] = []
        self.gathered: list[tuple[list[int], Array]] = []
        self.assumed_equal: list[Sequence[Array]] = []
        self.preparations: Calls = []
        self.writes: Calls = []
        self.gradient_slots: list[tuple[int, int, int]] = []
        self.jobs: list[tuple[Any, int]] = []
        self._scratch: dict[tuple[int, DType, int], Array] = {}  # temporary registers, which all blocks share

        # Small parameters that have the same program and the same learning rate form batches of about one block each.
        batches_by_kind: dict[tuple[FlatProgram, float], list[list[_TracedUpdate]]] = {}
        for position, update in enumerate(updates):
            caches = traces.get(id(update.config))
            graph, program = _traced(update, *caches) if caches else (None, None)
            if graph is None:
                self.by_definition.append(position)
                continue
            traced = _TracedUpdate(position, graph, [array_of(x) for x in (update.param, *update.state.values())])
            if program and update.param.size <= SMALL:
                batches = batches_by_kind.setdefault((program, update.scale), [])
                if not batches or sum(other.targets[0].size for other in batches[-1]) >= BLOCK:
                    batches.append([])
                batches[-1].append(traced)
            elif program and all(instruction.is_in_c for instruction in program.instructions):
                # Each instruction is a NumPy function that is written in C, which Ctrl-C cannot interrupt.
                self._add_large(program, self.rates[update.scale], traced)
            else:
                self.by_graph.append((position, graph))
        for (program, scale), batches in batches_by_kind.items():
            for batch in batches:
                self._add_batch(program, self.rates[scale], batch)

    def _add_batch(self, program: FlatProgram, rate: Array, batch: list[_TracedUpdate]) -> None:
        """Plan to concatenate small parameters into buffers, run the program there, and copy the new values back."""
        positions, graphs, targets_by_param = zip(*batch)
        # A column has the same target of every parameter: first all the parameters, then all their momenta, and so on.
        columns = list(zip(*targets_by_param))
        sizes = [targets[0].size for targets in targets_by_param]
        starts = np.cumsum([0, *sizes])  # where each parameter starts in a buffer, and then the buffer's length
        owners = np.arange(len(sizes)).repeat(sizes)  # which parameter each element of a buffer belongs to
        per_element = program.per_element

        # Load the registers. A single number that is the same for all the parameters is read from the first of them.
        # A fold, such as a norm, may make their state differ later, so with folds only constants are read that way.
        registers = {RATE: rate} | {i: np.empty(starts[-1], dtype) for i, dtype in per_element.items()}
        self.gathered.append((list(positions), registers[GRADIENT]))
        constants = zip(*(graph.constants.values() for graph in graphs))
        for i, column in enumerate([*columns, *constants], FIRST_TARGET):
            is_constant = i >= FIRST_TARGET + len(columns)
            if i not in per_element and _are_equal(column) and (is_constant or not program.has_folds):
                registers[i] = column[0].reshape(())
                if not is_constant:
                    self.assumed_equal.append(column)
            else:
                registers.setdefault(i, np.empty(len(batch), column[0].dtype))
                self.preparations.append((np.concatenate, column, None, registers[i]))

        # Run the program.
        for instruction in program.instructions:
            values = [registers[i] for i in instruction.operands]
            is_fold = instruction.call.primitive in FOLDS
            if instruction.out not in per_element:
                shape = len(batch) if is_fold or any(x.ndim for x in values) else ()
                registers[instruction.out] = np.empty(shape, instruction.call.outputs[0].dtype)
            for place, (i, x) in enumerate(zip(instruction.operands, values)):
                if instruction.out in per_element and i not in per_element and x.size > 1:
                    # The operand has a number for each parameter, which must be repeated for each of its elements.
                    values[place] = np.empty(len(owners), x.dtype)
                    self.preparations.append((x.take, owners, 0, values[place], "clip"))
            if is_fold:
                values.append(starts[:-1])
            self.preparations += instruction.calls(values, registers[instruction.out])

        # Copy each parameter's share of the results back.
        for column, out in zip(columns, program.outputs):
            for i, target in enumerate(column):
                new = registers[out]
                if out in per_element:
                    new = new[starts[i] : starts[i + 1]].reshape(target.shape)
                elif new.ndim:
                    new = new[i, ...]
                self.writes.append((target.__setitem__, ..., new))

    def _add_large(self, program: FlatProgram, rate: Array, traced: _TracedUpdate) -> None:
        """Plan to update a large parameter in place, with a compiled kernel or else a block at a time."""
        size = traced.targets[0].size
        per_element = program.per_element
        outputs = list(enumerate(program.outputs, FIRST_TARGET))  # each target's register, and that of its new value
        given = dict(enumerate([*traced.targets, *traced.graph.constants.values()], FIRST_TARGET))
        # `numbers` has the registers that hold a single number, and `on_numbers` the instructions that write them.
        numbers = {RATE: rate} | {i: x.reshape(()) for i, x in given.items() if i not in per_element}
        on_numbers = [each for each in program.instructions if each.out not in per_element]
        numbers |= {each.out: np.empty((), each.call.outputs[0].dtype) for each in on_numbers}

        if program.has_folds:
            # A fold, such as a norm, needs the whole parameter at once, so there is a single block.
            length = size
            instructions = program.instructions
        else:
            # The single numbers do not depend on the elements, so they are computed once, before all the blocks.
            self.preparations += _calls_for(on_numbers, numbers)
            if self._add_kernel(program, numbers, traced):
                return
            block_count = -(-size // BLOCK)  # both divisions round up, which makes the blocks nearly equal
            length = -(-size // block_count)
            instructions = [each for each in program.instructions if each.out in per_element]

        not_in_place = [(i, out) for i, out in outputs if i != out and i in per_element]
        scratch_size = max(length, BLOCK)
        for start in range(0, size, length):
            block = slice(start, min(start + length, size))
            # The slice is a placeholder for the gradient. In each step, `take` replaces it with `gradient[block]`.
            registers: dict[int, Any] = numbers | {GRADIENT: block}
            for i, dtype in per_element.items():
                if i in given:
                    registers[i] = given[i].reshape(-1)[block]
                elif i != GRADIENT:
                    scratch = self._scratch.setdefault((i, dtype, scratch_size), np.empty(scratch_size, dtype))
                    registers[i] = scratch[: block.stop - start]
            copies = [(registers[i].__setitem__, ..., registers[out]) for i, out in not_in_place]
            for call in _calls_for(instructions, registers) + copies:
                for i, argument in enumerate(call):
                    if argument is block:
                        self.gradient_slots.append((len(self.writes), i, traced.position))
                self.writes.append(call)
        self.writes += [(numbers[i].__setitem__, ..., numbers[out]) for i, out in outputs if i in numbers]

    def _add_kernel(self, program: FlatProgram, numbers: dict[int, Array], traced: _TracedUpdate) -> bool:
        """Plan to run a compiled kernel. Return `False` if the parameter is too small or no kernel can be built."""
        if traced.targets[0].size < WORTH_COMPILING:
            return False
        flat = {i: x.reshape(-1) for i, x in enumerate(traced.targets, FIRST_TARGET) if i in program.per_element}
        # The parameter is a placeholder for the gradient, which `take` puts in as the job's first input in each step.
        registers = {GRADIENT: flat[FIRST_TARGET], **flat, **numbers}
        # This kernel is `job_for`, in `eager/updates.py`.
        job = BACKEND_KERNELS["numpy"]["large_update"].forward(program, registers)
        if job is None:
            return False
        self.jobs.append((job, traced.position))
        self.writes.append((job.run, job.address))
        outputs = enumerate(program.outputs, FIRST_TARGET)
        self.writes += [(numbers[i].__setitem__, ..., numbers[out]) for i, out in outputs if i in numbers]
        return True

    def holds(self) -> bool:
        """Return whether the plan is still valid: no update rule has changed, and equal numbers are still equal."""
        return all(map(Proof.holds, self.proofs.values())) and all(map(_are_equal, self.assumed_equal))

    def take(self, updates: list[Update], rate: float | Tensor, count: Tensor) -> None:
        """Take one step with the learning rate `rate`, and add 1 to the optimizer's step count `count`."""
        # First compute all that can be computed without changing a parameter or its state.
        for scale, array in self.rates.items():
            array[()] = rate * scale
        grads = [array_of(update.grad) for update in updates]
        for positions, buffer in self.gathered:
            np.concatenate([grads[i] for i in positions], None, buffer)
        _call_all(self.preparations)
        # Each pair is a target and its new value.
        pairs = [pair for i in self.by_definition for pair in updates[i].assignments(rate)]
        sent: dict[Hashable, Array] = {}  # the learning rates on each device, so that a GPU receives each only once
        for i, graph in self.by_graph:
            device = updates[i].param.device
            targets = [updates[i].param, *updates[i].state.values()]
            key = (device, updates[i].scale, graph.inputs[0].shape)
            if key not in sent:
                rates = (rate.numpy() if isinstance(rate, Tensor) else rate) * updates[i].scale
                sent[key] = run_on(device, receive, np.full(graph.inputs[0].shape, rates))
            values = graph.run([sent[key], grads[i], *map(array_of, targets)])
            pairs += [(target, wrap(value, device)) for target, value in zip(targets, values)]

        # Then put this step's gradients into the planned writes.
        for job, position in self.jobs:
            grads[position] = np.require(grads[position], requirements=("C_CONTIGUOUS", "ALIGNED"))
            job.point_at(0, grads[position])
        calls = [
            *self.writes,
            (np.add, array_of(count), _ONE, array_of(count)),
            *mark_written_calls([count, *self.params]),
        ]
        for index, argument, position in self.gradient_slots:
            call = list(calls[index])
            grads[position] = grads[position].reshape(-1)
            call[argument] = grads[position][call[argument]]
            calls[index] = tuple(call)

        # Finally, write. A deque of length 0 runs through an iterator in C, and keeps nothing. `run_uninterrupted` may
        # repeat an action after Ctrl-C, which is safe here because the iterator is then used up.
        write_in_c: Callable[[], object] = partial(deque, itertools.starmap(operator.call, calls), 0)
        if pairs:
            run_uninterrupted([*(partial(write, *pair) for pair in pairs), write_in_c])
        else:
            write_in_c()


def _calls_for(instructions: list[Instruction], registers: dict[int, Array]) -> Calls:
    """Return the NumPy calls that run these instructions for a single parameter."""
    calls: Calls = []
    for instruction in instructions:
        values = [registers[i] for i in instruction.operands]
        if instruction.call.primitive in FOLDS:
            values.append([0])  # the only parameter starts at index 0
        calls += instruction.calls(values, registers[instruction.out])
    return calls


def _call_all(calls: Calls) -> None:
    """Make each call in order, with no Python loop."""
    deque(itertools.starmap(operator.call, calls), 0)


def _are_equal(arrays: Sequence[Array]) -> bool:
    """Return whether all the arrays hold the same bytes."""
    return len(set(map(np.ndarray.tobytes, arrays))) == 1


def _apply_updates(updates: list[Update], rate: float | Tensor, count: Tensor, notes: dict[Hashable, _Plan]) -> bool:
    """Take an optimizer's step and return `True`, or return `False` to leave the step to `assignments_of`.

    Args:
        updates: For each parameter, its gradient, its state and its config.
        rate: The learning rate.
        count: The optimizer's step count.
        notes: A dict that belongs to the optimizer, in which this kernel caches its plans.
    """
    layout = [(id(u.state), id(array_of(u.param)), u.scale, u.flush, u.is_same_config) for u in updates]
    key = get_default_dtype(), *layout
    plan = notes.get(key)
    if plan is None or not plan.holds():
        if len(notes) > MOST_PLANS:
            notes.clear()
        plan = notes[key] = _Plan(updates)
    if not plan.params.isdisjoint([owner_of(update.grad) for update in updates]):
        return False  # a gradient shares a parameter's memory, so it would change while it is being read
    QUIET.copy().run(plan.take, updates, rate, count)  # in this context, NumPy gives no floating-point warnings
    return True


register(assignments_of, "numpy", _apply_updates)

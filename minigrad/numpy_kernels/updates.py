"""The NumPy form of an optimizer's step, derived from each rule's `update`.

A rule is traced once for each shape. Small parameters then share one pass over its ops, and large ones are
updated in place, in blocks that stay in the cache. All the writes are a list of calls into C, which one call
into C makes. So no signal handler can come between them, and Ctrl-C finds the step whole or not begun.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import QUIET, Array, DType, Tensor, float64, int64, run_on, wrap
from minigrad.core.arrays import receive
from minigrad.core.kernel_registry import BACKEND_KERNELS, register
from minigrad.core.slots import array_of, owner_of, set_scalar, type_of, version_bump_calls
from minigrad.graph.graphs import Graph
from minigrad.graph.purity import Proof
from minigrad.graph.tracing import graph_of
from minigrad.numpy_kernels.flat_programs import FOLDS, Calls, FlatProgram, Instruction, flat_program_of
from minigrad.numpy_kernels.scratch import keep_freed_memory
from minigrad.ops.creation import zeros
from minigrad.ops.writes import to_the_end, write
from minigrad.optim.ensemble_updates import StackedUpdate
from minigrad.optim.rule_calls import WHAT_A_STEP_CALLS, Update, assignments_of

SMALL = 8192  # elements. Up to this size, copying a parameter costs less than giving it calls of its own.
BLOCK = 24_576
WORTH_A_KERNEL = 1 << 14  # elements
MOST_PLANS = 16  # for one optimizer; each set of parameters that it steps has its own
MOST_RULES = 64
_TRACES: dict[Any, Any] = {}
_ONE = np.ones((), int64)


class _Member(NamedTuple):
    position: int  # among the updates
    graph: Graph
    targets: list[Array]


def _traces_of(config: Any, proof: Proof) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The graphs and recipes of a rule. Configs with equal settings share them, so a new optimizer starts quickly."""
    settings = [(name, getattr(config, name)) for name in (*config.__dataclass_fields__, *vars(config))]
    key = type(config), *((name, type(x), x.hex() if isinstance(x, float) else id(x)) for name, x in settings)
    if (entry := _TRACES.get(key)) is None or not entry[0].holds():
        if len(_TRACES) > MOST_RULES:
            _TRACES.clear()
        entry = _TRACES[key] = proof, settings, {}, {}  # with the settings, so that their ids stay theirs
    return entry[2:]


def _traced(update: Update, known: dict[Any, Any], recipes: dict[Any, Any]) -> tuple[Graph | None, FlatProgram | None]:
    param, targets = update.param, [update.param, *update.state.values()]
    if owner_of(param) is not param:
        return None, None
    if (kind := (type(update), update.flush, *update.state, *map(type_of, targets))) not in known:
        try:
            is_stacked = isinstance(update, StackedUpdate)  # a recipe would take the members for one parameter
            rate = set_scalar(zeros(len(param) if is_stacked else (), float64, param.device), not is_stacked)
            graph = graph_of(update.new_values, [rate, update.grad, *targets])
            is_flat = param.device.kind == "cpu" and param.size and not is_stacked
            known[kind] = graph, flat_program_of(graph, recipes) if is_flat else None
        except Exception:  # it branches on a value or draws numbers; or it is wrong, and the definition will say so
            known[kind] = None, None
    return known[kind]


class _Plan:
    """All of a step that stays the same for as long as the parameters, their state and their rules do."""

    def __init__(self, updates: list[Update]) -> None:
        keep_freed_memory()
        self.kept = [(update.state, array_of(update.param)) for update in updates]  # their ids are the plan's key
        self.params = {update.param for update in updates}
        configs = {id(update.config): update.config for update in updates if update.is_settled}
        self.proofs = {key: Proof(config, WHAT_A_STEP_CALLS) for key, config in configs.items()}
        traces = {key: _traces_of(configs[key], proof) for key, proof in self.proofs.items() if proof.is_found}
        self.rates = {update.scale: np.empty(()) for update in updates if not isinstance(update, StackedUpdate)}
        self.by_definition: list[int] = []
        self.by_graph: list[tuple[int, Graph]] = []
        self.gathered: list[tuple[list[int], Array]] = []  # which gradients go into each buffer
        self.alike: list[Sequence[Array]] = []  # numbers, such as step counts, of which the first stands for all
        self.before: Calls = []  # these change no parameter and no state
        self.writes: Calls = []
        self.gaps: list[tuple[int, int, int]] = []  # a write, its argument, and the gradient that goes there
        self.jobs: list[tuple[Any, int]] = []  # the kernels among the writes, each with the gradient that it reads
        self._scratch: dict[tuple[int, DType, int], Array] = {}

        batches: dict[tuple[FlatProgram, float], list[list[_Member]]] = {}
        for position, update in enumerate(updates):
            graph, recipe = _traced(update, *traces[id(update.config)]) if id(update.config) in traces else (None, None)
            if graph is None:
                self.by_definition.append(position)
                continue
            member = _Member(position, graph, [array_of(x) for x in (update.param, *update.state.values())])
            if recipe and update.param.size <= SMALL:
                alike = batches.setdefault((recipe, update.scale), [])
                if not alike or sum(other.targets[0].size for other in alike[-1]) >= BLOCK:
                    alike.append([])
                alike[-1].append(member)
            elif recipe and all(step.is_in_c for step in recipe.steps):
                self._add_large(recipe, self.rates[update.scale], member)
            else:
                self.by_graph.append((position, graph))
        for (recipe, scale), alike in batches.items():
            for members in alike:
                self._add_batch(recipe, self.rates[scale], members)

    def _add_batch(self, recipe: FlatProgram, rate: Array, members: list[_Member]) -> None:
        """Gather the parameters into buffers, compute there, and copy the new values back."""
        positions, graphs, rows = zip(*members)
        columns, sizes = list(zip(*rows)), [row[0].size for row in rows]
        starts, owners = np.cumsum([0, *sizes]), np.arange(len(sizes)).repeat(sizes)
        registers = {0: rate} | {i: np.empty(starts[-1], dtype) for i, dtype in recipe.whole.items()}
        self.gathered.append((list(positions), registers[1]))
        constants = zip(*(graph.constants.values() for graph in graphs))
        for i, column in enumerate([*columns, *constants], 2):
            if i not in recipe.whole and _are_equal(column) and (i >= len(columns) + 2 or not recipe.has_folds):
                registers[i] = column[0].reshape(())
                self.alike += [column] * (i < len(columns) + 2)
            else:
                registers.setdefault(i, np.empty(len(rows), column[0].dtype))
                self.before.append((np.concatenate, column, None, registers[i]))

        for step in recipe.steps:
            values, is_fold = [registers[i] for i in step.operands], step.call.primitive in FOLDS
            if step.out not in recipe.whole:
                shape = len(rows) if is_fold or any(x.ndim for x in values) else ()
                registers[step.out] = np.empty(shape, step.call.outputs[0].dtype)
            for place, (i, x) in enumerate(zip(step.operands, values)):
                if step.out in recipe.whole and i not in recipe.whole and x.size > 1:  # spread it over the elements
                    values[place] = np.empty(len(owners), x.dtype)
                    self.before.append((x.take, owners, 0, values[place], "clip"))
            self.before += step.calls(values + [starts[:-1]] * is_fold, registers[step.out])
        for column, out in zip(columns, recipe.outputs):
            for i, (target, new) in enumerate(zip(column, itertools.repeat(registers[out]))):
                if out in recipe.whole:
                    new = new[starts[i] : starts[i + 1]].reshape(target.shape)
                elif new.ndim:
                    new = new[i, ...]
                self.writes.append((target.__setitem__, ..., new))

    def _add_large(self, recipe: FlatProgram, rate: Array, member: _Member) -> None:
        """Work where the parameter lies, a block at a time. A norm needs all of it at once."""
        size, outputs = member.targets[0].size, list(enumerate(recipe.outputs, 2))
        length = size if recipe.has_folds else -(-size // -(-size // BLOCK))
        given = dict(enumerate([*member.targets, *member.graph.constants.values()], 2))
        numbers = {0: rate} | {i: x.reshape(()) for i, x in given.items() if i not in recipe.whole}
        on_numbers = [step for step in recipe.steps if step.out not in recipe.whole]
        numbers |= {step.out: np.empty((), step.call.outputs[0].dtype) for step in on_numbers}
        steps = recipe.steps if recipe.has_folds else [step for step in recipe.steps if step.out in recipe.whole]
        self.before += [] if recipe.has_folds else _calls(on_numbers, numbers)
        if not recipe.has_folds and self._add_kernel(recipe, numbers, member):
            return
        elsewhere = [(i, out) for i, out in outputs if i != out and i in recipe.whole]
        for start in range(0, size, length):
            block, room = slice(start, min(start + length, size)), max(length, BLOCK)
            registers: dict[int, Any] = numbers | {1: block}  # it holds the place of each step's gradient
            for i, dtype in recipe.whole.items():
                if i in given:
                    registers[i] = given[i].reshape(-1)[block]
                elif i != 1:
                    scratch = self._scratch.setdefault((i, dtype, room), np.empty(room, dtype))
                    registers[i] = scratch[: block.stop - start]
            copies = [(registers[i].__setitem__, ..., registers[out]) for i, out in elsewhere]
            for call in _calls(steps, registers) + copies:
                self.gaps += [(len(self.writes), i, member.position) for i, x in enumerate(call) if x is block]
                self.writes.append(call)
        self.writes += [(numbers[i].__setitem__, ..., numbers[out]) for i, out in outputs if i in numbers]

    def _add_kernel(self, recipe: FlatProgram, numbers: dict[int, Array], member: _Member) -> bool:
        """In place of the blocks, if the parameter is worth a compile and there is a compiler."""
        if member.targets[0].size < WORTH_A_KERNEL:
            return False
        whole = {i: x.reshape(-1) for i, x in enumerate(member.targets, 2) if i in recipe.whole}
        registers = {1: whole[2], **whole, **numbers}  # the parameter holds the place of each step's gradient
        if (job := BACKEND_KERNELS["numpy"]["large_update"].forward(recipe, registers)) is None:
            return False
        self.jobs.append((job, member.position))
        self.writes.append((job.run, job.address))
        outputs = enumerate(recipe.outputs, 2)
        self.writes += [(numbers[i].__setitem__, ..., numbers[out]) for i, out in outputs if i in numbers]
        return True

    def holds(self) -> bool:
        return all(map(Proof.holds, self.proofs.values())) and all(map(_are_equal, self.alike))

    def take(self, updates: list[Update], rate: float | Tensor, count: Tensor) -> None:
        for scale, array in self.rates.items():
            array[()] = rate * scale
        grads = [array_of(update.grad) for update in updates]
        for positions, buffer in self.gathered:
            np.concatenate([grads[i] for i in positions], None, buffer)
        _make(self.before)
        pairs = [pair for i in self.by_definition for pair in updates[i].assignments(rate)]
        sent: dict[Any, Array] = {}  # a GPU gets each rate once
        for i, graph in self.by_graph:
            device, targets = updates[i].param.device, [updates[i].param, *updates[i].state.values()]
            if (key := (device, updates[i].scale, graph.inputs[0].shape)) not in sent:
                rates = (rate.numpy() if isinstance(rate, Tensor) else rate) * updates[i].scale
                sent[key] = run_on(device, receive, np.full(graph.inputs[0].shape, rates))
            values = graph.run([sent[key], grads[i], *map(array_of, targets)])
            pairs += [(target, wrap(value, device)) for target, value in zip(targets, values)]

        for job, position in self.jobs:
            grads[position] = np.require(grads[position], requirements=("C_CONTIGUOUS", "ALIGNED"))
            job.point_at(0, grads[position])
        calls = [
            *self.writes,
            (np.add, array_of(count), _ONE, array_of(count)),
            *version_bump_calls([count, *self.params]),
        ]
        for index, argument, position in self.gaps:
            call, grads[position] = list(calls[index]), grads[position].reshape(-1)
            call[argument] = grads[position][call[argument]]
            calls[index] = tuple(call)
        in_c: Any = partial(deque, itertools.starmap(operator.call, calls), 0)  # run again, it finds nothing left
        if pairs:
            to_the_end([*(partial(write, *pair) for pair in pairs), in_c])
        else:
            in_c()


def _calls(steps: list[Instruction], registers: dict[int, Array]) -> Calls:
    calls: Calls = []
    for step in steps:
        values = [registers[i] for i in step.operands]
        calls += step.calls([*values, [0]] if step.call.primitive in FOLDS else values, registers[step.out])
    return calls


def _make(calls: Calls) -> None:
    deque(itertools.starmap(operator.call, calls), 0)


def _are_equal(arrays: Sequence[Array]) -> bool:
    return len(set(map(np.ndarray.tobytes, arrays))) == 1


def _apply_updates(updates: list[Update], rate: float | Tensor, count: Tensor, notes: dict[Any, Any]) -> bool:
    key = tuple([(id(u.state), id(array_of(u.param)), u.scale, u.flush, u.is_settled) for u in updates])
    if (plan := notes.get(key)) is None or not plan.holds():
        if len(notes) > MOST_PLANS:
            notes.clear()
        plan = notes[key] = _Plan(updates)
    if not plan.params.isdisjoint([owner_of(update.grad) for update in updates]):
        return False  # a gradient would change while it is being read
    QUIET.copy().run(plan.take, updates, rate, count)
    return True


register(assignments_of, "numpy", _apply_updates)

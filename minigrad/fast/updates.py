"""The NumPy form of an optimizer's step, derived from each rule's `update`.

A rule is traced once for each shape. Small parameters then share one pass over its ops, and large ones are
updated in place, in blocks that stay in the cache. All the writes are a list of calls into C, which one call
into C makes. So no signal handler can come between them, and Ctrl-C finds the step whole or not begun.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.core.arrays import receive
from minigrad.core.device import QUIET, Array, run_on
from minigrad.core.dtypes import float64, int64
from minigrad.core.fast_forms import register
from minigrad.core.slots import array_of, dating_call, owner_of, set_scalar
from minigrad.core.tensors import Tensor, tick, wrap
from minigrad.fast.recipes import Recipe, recipe_of
from minigrad.fast.scratch import keep_freed_memory
from minigrad.graph.graphs import Graph
from minigrad.graph.purity import Proof
from minigrad.graph.tracing import graph_of
from minigrad.ops.operands import as_tensor
from minigrad.ops.writes import to_the_end, write
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.rule_calls import Update, apply_updates

SMALL = 8192  # elements. Up to this size, copying a parameter costs less than giving it calls of its own.
BLOCK = 24_576

Calls: TypeAlias = list[tuple[Any, ...]]  # each a function and its arguments


class _Traced(NamedTuple):
    graph: Graph
    recipe: Recipe | None


class _Traces:
    """The traces of one config."""

    def __init__(self, config: BaseRule) -> None:
        self.proof = Proof(config, ["update", "weight_decay", "decoupled_weight_decay"])
        self._by_kind: dict[object, _Traced | None] = {}
        self._recipes: dict[object, Recipe] = {}

    def get(self, update: Update, arrays: list[Array]) -> _Traced | None:
        kind = (update.flush, id(update.param.device), *update.state, *map(_type_of, arrays))
        if kind not in self._by_kind:
            self._by_kind[kind] = self._trace(update) if self.proof.is_found else None
        return self._by_kind[kind]

    def _trace(self, update: Update) -> _Traced | None:
        keep_freed_memory()
        rate = set_scalar(as_tensor(update.rate, float64, update.param.device), True)
        try:
            graph = graph_of(update.new_values, [rate, update.grad, update.param, *update.state.values()])
        except Exception:  # it branches on a value or draws numbers; or it is wrong, and the definition will say so
            return None
        is_flat = update.param.device.kind == "cpu" and update.param.size > 0
        return _Traced(graph, recipe_of(graph, self._recipes) if is_flat else None)


_type_of = attrgetter("shape", "dtype")
_traces: dict[int, _Traces] = {}  # by the id of a config that is alive


def _traces_of(config: BaseRule) -> _Traces:
    known = _traces.get(id(config))
    if known is None:
        weakref.finalize(config, _traces.pop, id(config), None)
    if known is None or not known.proof.holds():
        known = _traces[id(config)] = _Traces(config)
    return known


def _apply_updates(updates: list[Update], count: Tensor) -> None:
    calls: Calls = []
    pairs = QUIET.copy().run(_prepare, updates, calls)
    now = tick()
    for tensor in (count, *(update.param for update in updates)):
        calls.append(dating_call(tensor, now))
    calls.append((np.add, array_of(count), _ONE, array_of(count)))
    in_c = partial(QUIET.copy().run, deque, itertools.starmap(operator.call, calls), 0)
    to_the_end([*(partial(write, *pair) for pair in pairs), in_c]) if pairs else in_c()


_ONE = np.ones((), int64)


def _prepare(updates: list[Update], calls: Calls) -> list[tuple[Tensor, Tensor]]:
    """All that can fail. It adds to `calls`, and returns the writes that are not among them."""
    config, pairs, params = None, [], {update.param for update in updates}
    small: dict[tuple[Recipe, Any], list[tuple[Graph, list[Array]]]] = {}
    for update in updates:
        param, targets = update.param, [update.param, *update.state.values()]
        arrays, traced = [array_of(update.grad), *map(array_of, targets)], None
        if update.is_settled and owner_of(param) is param and owner_of(update.grad) not in params:
            if update.config is not config:
                config, traces = update.config, _traces_of(update.config)
            traced = traces.get(update, arrays)
        if traced is None:
            pairs += update.assignments()
        elif (recipe := traced.recipe) is None:
            values = traced.graph.run([run_on(param.device, receive, np.array(update.rate)), *arrays])
            pairs += [(target, wrap(value, param.device)) for target, value in zip(targets, values)]
        elif param.size <= SMALL:
            small.setdefault((recipe, update.rate), []).append((traced.graph, arrays))
        elif recipe.runs_in_place:
            _in_blocks(recipe, update.rate, traced.graph, arrays, calls)
        else:
            _together(recipe, update.rate, [(traced.graph, arrays)], calls)
    for (recipe, rate), members in small.items():
        start = total = 0
        for end, (_, arrays) in enumerate(members, 1):
            total += arrays[0].size
            if total >= BLOCK or end == len(members):
                _together(recipe, rate, members[start:end], calls)
                start, total = end, 0
    return pairs


def _numbers(column: Sequence[Array]) -> Array:
    """One number for each parameter; or if they are all the same, as step counts mostly are, just that."""
    return column[0].reshape(()) if len(set(map(np.ndarray.tobytes, column))) == 1 else np.concatenate(column, None)


@functools.lru_cache(256)
def _constants(graphs: tuple[Graph, ...]) -> list[Array]:
    return [_numbers(column) for column in zip(*(graph.constants.values() for graph in graphs))]


def _together(recipe: Recipe, rate: Any, members: list[tuple[Graph, list[Array]]], calls: Calls) -> None:
    """Compute the new values of several parameters as one, and add the calls that copy them back."""
    graphs, rows = zip(*members)
    columns, sizes, whole = list(zip(*rows)), [row[0].size for row in rows], recipe.whole
    registers: list[Any] = [np.array(rate)]
    registers += [
        np.concatenate(column, None) if i in whole else _numbers(column) for i, column in enumerate(columns, 1)
    ]
    registers += _constants(graphs)
    starts = [0, *itertools.accumulate(sizes)]
    differs = recipe.has_folds or any(x.ndim for i, x in enumerate(registers) if i not in whole)
    registers += [None] * (recipe.size - len(registers))
    for function, operands, out, is_whole, is_fold, _ in recipe.steps:
        values = [registers[i] for i in operands]
        if is_fold:
            values.append(starts[:-1])
        elif differs and is_whole and len(rows) > 1:
            values = [x.repeat(sizes) if x.ndim and i not in whole else x for i, x in zip(operands, values)]
        registers[out] = function(*values)
    for column, out in zip(columns[1:], recipe.outputs):
        new = registers[out]
        if out in whole:
            calls += [(x.__setitem__, ..., new[a:b].reshape(x.shape)) for x, a, b in zip(column, starts, starts[1:])]
        else:
            calls += [(x.__setitem__, ..., new[i] if new.ndim else new) for i, x in enumerate(column)]


def _in_blocks(recipe: Recipe, rate: Any, graph: Graph, arrays: list[Array], calls: Calls) -> None:
    """Compute the numbers, and add the calls that update one parameter where it lies."""
    registers: list[Any] = [np.array(rate), *arrays, *_constants((graph,))]
    registers += [None] * (recipe.size - len(registers))
    for step in recipe.on_numbers:
        registers[step.out] = np.asarray(step.function(*[registers[i] for i in step.operands]))
    flat = {i: registers[i].reshape(-1) for i in recipe.whole if i <= len(arrays)}
    size, targets = arrays[0].size, list(enumerate(recipe.outputs, 2))
    length = -(-size // -(-size // BLOCK))
    scratch = {i: np.empty(length, dtype) for i, dtype in recipe.whole.items() if i not in flat}
    for start in range(0, size, length):
        for i, array in flat.items():
            registers[i] = array[start : start + length]
        for i, array in scratch.items():
            registers[i] = array[: size - start]
        for step in recipe.on_elements:
            values, out = [registers[i] for i in step.operands], registers[step.out]
            if step.into is np.where:
                calls += [(out.__setitem__, ..., values[2]), (np.copyto, out, values[1], "no", values[0])]
            elif step.into is np.copyto:
                calls.append((out.__setitem__, ..., values[0]))
            elif step.into in (np.maximum, np.minimum):  # NumPy wants their `out` by name
                calls.append((partial(step.into, out=out), *values))
            else:
                calls.append((step.into, *values, out))
        calls += [(registers[i].__setitem__, ..., registers[out]) for i, out in targets if i in flat and i != out]
    calls += [(registers[i].__setitem__, ..., registers[out]) for i, out in targets if i not in flat]


register(apply_updates, "numpy", _apply_updates)

"""Tracing a function for a file. No Python runs beside a file, so one trace has to stand for every call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from minigrad.autodiff.gradient_maps import Gradients
from minigrad.capture.arguments import Arguments, Static, describe, rebuild
from minigrad.capture.jitted import unwrapped
from minigrad.capture.origins import LocatingTracer
from minigrad.capture.progress import Progress
from minigrad.capture.trace_attempt import Choices, TraceAttempt
from minigrad.core import CPU, Array, Tensor, float64, trees
from minigrad.core.arrays import address, to_host
from minigrad.core.errors import JitError, ShapeError, user_line
from minigrad.core.slots import is_scalar, set_scalar
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.tracing import ASK, Sources
from minigrad.guards.guard_kinds import Guard, most_telling
from minigrad.nn.module import Module
from minigrad.ops.operands import scalar

ONLY_A_RATE = "Make the rate an argument of the function, and compute it in the program that calls the file."
_KEEP_IN_A_TENSOR = (
    "Do that outside the function, or keep the state in a tensor and .assign() to it. If it only fills a cache, call "
    "the function once first."
)
_TAKE_OUTSIDE = "Use mg.random, or take the value outside the function and pass it in."
_PASS_IT_IN = "Pass the value in or make it a tensor; or, if it never changes, export mg.jit(f, frozen=True)."


@dataclass
class Traced:
    """A pure graph, with composites, views and loops still whole. Its inputs are the arguments and the state."""

    graph: Graph  # its `updates` are the state that a call changes
    inputs: dict[Var, str]  # the arguments in order, with their names. Those may be any text, and may repeat.
    outputs: list[str]  # a name for each of the graph's
    state: dict[Var, np.ndarray]  # weights, buffers and so on, each in the shape of its `Var`, which has its name
    addresses: list[int]  # where the state lives, on whichever device
    line: str  # of the call of `mg.export`

    @property
    def sources(self) -> Sources:
        return Sources(list(self.inputs), state={var: data.reshape(-1) for var, data in self.state.items()})

    def refusal(self, what: str, cure: str, origin: Any = None) -> JitError:
        """`origin` is a call's."""
        layer = f" (in '{origin.path}', a {origin.layer})" if origin and origin.layer else ""
        return JitError(f"mg.export cannot write {what}{layer}.", cure, f"{(origin and origin.line) or self.line}:")


class Subject:
    """A function and its example inputs. A jitted one brings its static arguments and its `frozen`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, args, self._signature, self._is_frozen = unwrapped(function, args)
        self.line, leaves = user_line(), list[Any]()
        marked, _ = self._signature.marked(args, {})
        self._spec = describe(marked, leaves)
        self.examples = [_as_input(leaf) for leaf in leaves]
        names = self._signature.named(self._spec, describe({}, []), ())
        self._names = [path for name, arg in zip(names, marked) for path in _paths(arg, name)]

    def trace(self, batch: int | None = None) -> Traced:
        """With `batch`, every input that has an axis is given that many rows, which repeat the example's."""
        inputs = [_with_rows(x, batch) for x in self.examples]
        with ExitStack() as undoing:
            run = self._run(inputs, undoing)
            traced = self._finish(run)
            if changes := run.changes():  # a cache or an optimizer's state may be new. Then all must be settled.
                try:
                    first, traced = traced, self._finish(run := self._run(inputs, undoing))
                except JitError:
                    raise _changes_python(changes) from None
                if (again := run.changes()) or _essence(first) != _essence(traced):
                    raise _changes_python(again or changes)
            return traced

    def run_python(self) -> None:
        """Run the function's Python once, and keep nothing of it."""
        with ExitStack() as undoing:
            self._run([_with_rows(x, None) for x in self.examples], undoing)

    def _run(self, inputs: list[Tensor], undoing: ExitStack) -> TraceAttempt:
        args, nothing = rebuild(self._spec, iter(inputs)), describe({}, [])
        names = self._signature.named(self._spec, nothing, ())
        arguments = Arguments(args, {}, ("tree", tuple, None, None, self._spec, nothing), inputs, names)
        tracer = _ExportTracer(Progress(""))
        run = TraceAttempt(self.function, arguments, Choices({}, is_frozen=self._is_frozen), tracer)
        undoing.callback(run.close)
        undoing.callback(run.undo)
        if run.error is not None:
            raise run.error
        if run.result.logs:
            raise _cannot_follow(f"{run.read_set.root.line}: it changes a list, by appending to it", _KEEP_IN_A_TENSOR)
        if run.read_set.doubts and not self._is_frozen:
            source, problem, is_volatile = run.read_set.doubts[0]
            cure = _TAKE_OUTSIDE if is_volatile else _PASS_IT_IN
            raise _cannot_follow(f"{source.line}: {source.label} {problem}", cure)
        if run.result.new_object:
            cure = "Return tensors in a tuple, a dict or a dataclass, or register the class with mg.tree.register."
            raise _cannot_follow(f"{run.read_set.root.line}: it returns a new {run.result.new_object}", cure)
        return run

    def _finish(self, run: TraceAttempt) -> Traced:
        tracer, result = run.tracer, run.result
        graph, sources = tracer.finish([]), tracer.sources
        stand_ins = result.wrap([np.broadcast_to(np.ones((), var.dtype), var.shape) for var in result.vars])
        returned, leaves = result.build(stand_ins, run.arguments.leaves), list[Any]()
        returned = trees.map(_without_flags, returned, is_leaf=_is_whole)
        describe(returned, leaves)
        variables = dict(zip(stand_ins, result.vars))
        graph.outputs = [variables[x] if isinstance(x, Tensor) else _constant(graph, x) for x in leaves]
        _name_by_path(run)
        state = {var: _on_host(flat).reshape(var.shape) for var, flat in sources.state.items()}
        inputs, addresses = dict(zip(sources.arguments, self._names)), list(map(address, sources.state.values()))
        traced = Traced(graph, inputs, _paths(returned, "output"), state, addresses, self.line)
        for var, name in traced.inputs.items():
            if var in graph.updates:
                raise traced.refusal(
                    f"a function that changes its argument '{name}', since a file only reads its inputs",
                    "Return the new value; or, to keep it between calls, let the function close over the tensor.",
                )
        for call in calls_in(graph):
            if call.primitive is ASK:
                raise traced.refusal("a schedule, which is Python", ONLY_A_RATE, call.origin)
        return traced


class _ExportTracer(LocatingTracer):
    def host_only(self, action: str, cure: str) -> NoReturn:
        self.has_refused = True
        if any(map(is_scalar, self._arguments)):
            cure += " A number among the arguments is an input: to fix it instead, use functools.partial."
        raise JitError(f"mg.export cannot trace {action}.", cure, f"{user_line()}:")

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        if source is not None:
            raise JitError("mg.export cannot write a schedule, which is Python.", ONLY_A_RATE, f"{user_line()}:")
        return scalar(compute(0))


def calls_in(graph: Graph) -> list[Call]:
    """With those in the bodies of its loops."""
    return [call for each in GraphKey(graph).graphs for call in each.calls]


def _on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else to_host(array)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Gradients) or trees.is_settings(value)


def _without_flags(value: Any) -> Any:
    """A file has the same outputs in every call, so a gradient that a branch leaves out comes as zeros."""
    return type(value)({key: value[key] for key in value}) if isinstance(value, Gradients) else value


def _as_input(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if type(leaf) in (int, float):
        return set_scalar(Tensor(leaf, float64 if type(leaf) is float else "int64"), True)
    array = np.asarray(leaf)
    return Tensor(array, array.dtype)


def _with_rows(x: Tensor, batch: int | None) -> Tensor:
    """A tensor of its own in any case, so that one that is passed twice gives two inputs."""
    data = x.numpy()
    if batch is not None and x.ndim:
        if not len(data):
            raise ShapeError("dynamic_batch needs example inputs with at least one row.")
        data = data[np.arange(batch) % len(data)]
    return set_scalar(Tensor(data, x.dtype, x.device, requires_grad=x.requires_grad), is_scalar(x))


def _paths(value: Any, path: str) -> list[str]:
    """For each leaf that `describe` finds."""
    describe(value, leaves := list[Any]())
    if not leaves or leaves[0] is value:
        return [path] * len(leaves)
    if type(value) is Static or (level := trees.split(value)) is None:
        return [f"{path}.{i}" for i in range(len(leaves))]
    keys = getattr(value, "_fields", level[0].keys)
    return [each for key, child in zip(keys, level[1]) for each in _paths(child, f"{path}.{key}")]


def _constant(graph: Graph, value: Any) -> Var:
    data = _as_input(value).numpy()
    graph.constants[var := Var(data.shape, data.dtype, CPU)] = data
    return var


def _name_by_path(run: TraceAttempt) -> None:
    """A tensor of a module gets its path in the outermost one."""
    modules = [x for x in run.read_set.seen.values() if isinstance(x, Module)] if run.read_set else []
    for module in sorted(modules, key=lambda module: len(list(module.modules()))):
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            if (traced := run.tracer.state.get(tensor)) and traced.memory.home:
                traced.memory.home.name = path


def _essence(traced: Traced) -> object:
    """It is equal for two traces only if they compute the same from the same state."""
    graph_key = GraphKey(traced.graph)
    constants = [data.tobytes() for data in graph_key.constants.values()]
    return graph_key.key, constants, traced.addresses


def _changes_python(changes: list[Guard]) -> JitError:
    source = most_telling(changes).source
    return _cannot_follow(f"{source.line}: it changes {source.label}", _KEEP_IN_A_TENSOR)


def _cannot_follow(cause: str, cure: str) -> JitError:
    return JitError(f"{cause}. An exported file cannot follow that.", cure)

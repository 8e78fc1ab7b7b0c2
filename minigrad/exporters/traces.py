"""Tracing a function for export, so that one trace stands for every call of the file.

The writers of both formats, `c_files.py` and `onnx_files.py`, start from the trace that is made here.

To *trace* a function is to run its Python once and collect its tensor ops in a graph. `mg.jit` can trace again when a
Python value that the function reads has changed. An exported file has no Python beside it, so a function whose next
call might do something else has to be refused. Take this function:

    def f(x):
        counter["calls"] += 1
        return x * counter["calls"]

Its trace multiplies by 1, and so would every call of the file, while Python goes on to 2 and 3. Yet a change to a
Python object can be harmless: a first call may fill a cache, or create an optimizer's state. So if the first trace
changes anything, the function is traced again. It is accepted only if the second trace changes nothing more and gives
the same graph. `f` fails that test.

The *state* is the tensors that the function uses besides its arguments, such as weights. A *leaf* is a tensor, array or
number inside nested arguments or results.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from minigrad.autodiff.gradient_maps import Gradients
from minigrad.capture.arguments import Arguments, Leaf, Static, describe, rebuild
from minigrad.capture.jitted import unwrapped
from minigrad.capture.origins import LocatingTracer, Origin
from minigrad.capture.progress import Progress
from minigrad.capture.trace_attempt import ArgumentChoices, TraceAttempt
from minigrad.core import CPU, Array, Tensor, float64, trees
from minigrad.core.arrays import address, to_host
from minigrad.core.errors import JitError, ShapeError, user_line
from minigrad.core.slots import is_weak_scalar, set_weak_scalar
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.tracing import CALL_SCHEDULE, Sources
from minigrad.guards.guard_kinds import Guard, best_change_to_report
from minigrad.nn.module import Module
from minigrad.ops.operands import scalar

# The remedies that the error messages suggest.
_PASS_THE_RATE = "Make the rate an argument of the function, and compute it in the program that calls the file."
_KEEP_IN_A_TENSOR = (
    "Do that outside the function, or keep the state in a tensor and .assign() to it. If it only fills a cache, call "
    "the function once first."
)
_TAKE_OUTSIDE = "Use mg.random, or take the value outside the function and pass it in."
_PASS_IT_IN = "Pass the value in or make it a tensor; or, if it never changes, export mg.jit(f, frozen=True)."


@dataclass
class ExportTrace:
    """The result of tracing a function for export: a graph, and the names and values that a file needs with it.

    The graph has no side effects, and its inputs are the arguments and the state. It has not been lowered: loops, views
    and composites (ops that are defined by simpler ops, such as softmax) are still single calls.
    """

    # `graph.updates` gives the new value of each part of the state that a call changes.
    graph: Graph
    # The arguments in order, with their names. A name may be any text, and two names may be equal.
    inputs: dict[Var, str]
    # A name for each of the graph's outputs.
    outputs: list[str]
    # The values of the weights, buffers and other state. Each array has the shape of its `Var`, which holds the name.
    state: dict[Var, np.ndarray]
    # The memory address of each part of the state, on its device. These show whether two traces use the same tensors.
    addresses: list[int]
    # The file and line of the call of `mg.export`, for errors that have no better line to blame.
    line: str

    @property
    def sources(self) -> Sources:
        """Where the values of the graph's inputs come from, in the form that the compiler takes."""
        return Sources(list(self.inputs), state={var: data.reshape(-1) for var, data in self.state.items()})

    def refusal(self, what: str, remedy: str, origin: Origin | None = None) -> JitError:
        """Return the error "mg.export cannot write `what`", with advice on what to do instead.

        `origin` is the `origin` of the call that is at fault, which tells the user's line and the layer.
        """
        layer = f" (in '{origin.path}', a {origin.layer})" if origin and origin.layer else ""
        line = origin.line if origin and origin.line else self.line
        return JitError(f"mg.export cannot write {what}{layer}.", remedy, f"{line}:")


class FunctionToExport:
    """A function and its example inputs, ready to be traced.

    A function under `mg.jit` is unwrapped, but its static arguments and its `frozen` setting still apply. `examples`
    holds a tensor for each leaf of the arguments, and these become the inputs of the file.
    """

    def __init__(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self.function, args, self._signature, self._is_frozen = unwrapped(function, args)
        self.line = user_line()
        leaves: list[Leaf] = []
        marked, _ = self._signature.marked(args, {})  # the arguments, with each static one wrapped in `Static`
        # `describe` appends the leaves to the list, and returns the structure from which `rebuild` restores the
        # arguments.
        self._spec = describe(marked, leaves)
        self.examples = [_as_input(leaf) for leaf in leaves]
        names = self._signature.named(self._spec, describe({}, []), ())
        self._names = [path for name, arg in zip(names, marked) for path in _leaf_paths(arg, name)]

    def trace(self, batch: int | None = None) -> ExportTrace:
        """Trace the function, or raise a `JitError` if one trace cannot stand for every call.

        If `batch` is given, each input that has an axis gets that many rows, by repeating the example's rows.
        """
        inputs = [_with_rows(x, batch) for x in self.examples]
        with ExitStack() as cleanup:
            attempt = self._attempt(inputs, cleanup)
            traced = self._finish(attempt)
            changes = attempt.changes()
            if not changes:
                return traced
            # The function changed a Python object. That is harmless if it was only setting up a cache or an
            # optimizer's state, in which case a second trace changes nothing and gives the same graph.
            try:
                attempt = self._attempt(inputs, cleanup)
                retraced = self._finish(attempt)
            except JitError:
                raise _changes_python(changes) from None
            further_changes = attempt.changes()
            if further_changes or _fingerprint(traced) != _fingerprint(retraced):
                raise _changes_python(further_changes or changes)
            return retraced

    def run_python(self) -> None:
        """Run the function's Python once and discard the trace, so that `size_uses.py` can observe the run."""
        with ExitStack() as cleanup:
            self._attempt([_with_rows(x, None) for x in self.examples], cleanup)

    def _attempt(self, inputs: list[Tensor], cleanup: ExitStack) -> TraceAttempt:
        """Run the function under the tracer, and refuse it if it did something in Python that a file cannot repeat.

        The run's changes are undone when `cleanup` closes. Until then, a second run can see them.
        """
        args = rebuild(self._spec, iter(inputs))
        no_kwargs = describe({}, [])
        names = self._signature.named(self._spec, no_kwargs, ())
        # This describes the pair `(args, kwargs)`, in the format that `capture/arguments.py` explains.
        spec_of_pair = ("tree", tuple, None, None, self._spec, no_kwargs)
        arguments = Arguments(args, {}, spec_of_pair, inputs, names)
        tracer = _ExportTracer(Progress(""))
        attempt = TraceAttempt(self.function, arguments, ArgumentChoices({}, is_frozen=self._is_frozen), tracer)
        cleanup.callback(attempt.close)
        cleanup.callback(attempt.undo)
        if attempt.error is not None:
            raise attempt.error
        if attempt.result.logs:
            cause = f"{attempt.read_set.root.line}: it changes a list, by appending to it"
            raise _cannot_follow(cause, _KEEP_IN_A_TENSOR)
        # `unguardable_reads` lists the reads of Python values whose changes minigrad cannot detect, such as the clock.
        if attempt.read_set.unguardable_reads and not self._is_frozen:
            source, problem, is_volatile = attempt.read_set.unguardable_reads[0]
            remedy = _TAKE_OUTSIDE if is_volatile else _PASS_IT_IN
            raise _cannot_follow(f"{source.line}: {source.label} {problem}", remedy)
        if attempt.result.new_object:
            remedy = "Return tensors in a tuple, a dict or a dataclass, or register the class with mg.tree.register."
            raise _cannot_follow(f"{attempt.read_set.root.line}: it returns a new {attempt.result.new_object}", remedy)
        return attempt

    def _finish(self, attempt: TraceAttempt) -> ExportTrace:
        """Turn a completed run into an `ExportTrace`, or refuse a graph that no format can hold."""
        tracer, result = attempt.tracer, attempt.result
        graph = tracer.finish([])
        sources = tracer.sources
        # Rebuild the function's result with a proxy tensor in place of each traced value, and flatten it. This gives
        # the outputs their order and their names, and includes any plain numbers and arrays that the function returned.
        proxies = result.wrap([np.broadcast_to(np.ones((), var.dtype), var.shape) for var in result.vars])
        returned = result.build(proxies, attempt.arguments.leaves)
        returned = trees.map(_with_every_gradient, returned, is_leaf=_is_leaf_of_result)
        leaves: list[Leaf] = []
        describe(returned, leaves)
        variables = dict(zip(proxies, result.vars))
        graph.outputs = [variables[x] if isinstance(x, Tensor) else _constant(graph, x) for x in leaves]
        _name_by_path(attempt)
        state = {var: _as_numpy(flat).reshape(var.shape) for var, flat in sources.state.items()}
        inputs = dict(zip(sources.arguments, self._names))
        addresses = list(map(address, sources.state.values()))
        traced = ExportTrace(graph, inputs, _leaf_paths(returned, "output"), state, addresses, self.line)
        for var, name in traced.inputs.items():
            if var in graph.updates:
                raise traced.refusal(
                    f"a function that changes its argument '{name}', since a file only reads its inputs",
                    "Return the new value; or, to keep it between calls, let the function close over the tensor.",
                )
        for call in calls_in(graph):
            # This op calls back into Python at run time, for the value of a learning-rate schedule.
            if call.primitive is CALL_SCHEDULE:
                raise traced.refusal("a schedule, which is Python", _PASS_THE_RATE, call.origin)
        return traced


class _ExportTracer(LocatingTracer):
    """A tracer that refuses whatever would need Python while the file runs."""

    is_exporting = True  # ops that choose a method by their sizes must then take one that suits every batch size

    def refuse_while_tracing(self, action: str, cure: str) -> NoReturn:
        """Refuse an action that needs a tensor's value in Python, such as `.item()`."""
        self.has_refused = True
        if any(map(is_weak_scalar, self._arguments)):
            cure += " A number among the arguments is an input: to fix it instead, use functools.partial."
        raise JitError(f"mg.export cannot trace {action}.", cure, f"{user_line()}:")

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        """Return a number from Python as a constant. Refuse it if it comes from a schedule, which is `source`."""
        if source is not None:
            raise JitError("mg.export cannot write a schedule, which is Python.", _PASS_THE_RATE, f"{user_line()}:")
        return scalar(compute(0))


def calls_in(graph: Graph) -> list[Call]:
    """Return all the calls of a graph, including the calls in the bodies of its loops."""
    return [call for each in GraphKey(graph).graphs for call in each.calls]


def _as_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else to_host(array)


def _is_leaf_of_result(value: object) -> bool:
    """Return whether `trees.map` should pass this value on whole, instead of looking inside it."""
    return isinstance(value, Gradients) or trees.is_settings(value)


def _with_every_gradient(value: object) -> object:
    """Return `Gradients` without the flags that say which gradients are present, and any other value unchanged.

    A file has the same outputs in every call, so a gradient that a branch leaves out is returned as zeros.
    """
    return type(value)({key: value[key] for key in value}) if isinstance(value, Gradients) else value


def _as_input(leaf: Leaf) -> Tensor:
    """Return a leaf as a tensor. A Python number is marked as a scalar, so that it promotes dtypes as numbers do."""
    if isinstance(leaf, Tensor):
        return leaf
    if type(leaf) in (int, float):
        return set_weak_scalar(Tensor(leaf, float64 if type(leaf) is float else "int64"), True)
    array = np.asarray(leaf)
    return Tensor(array, array.dtype)


def _with_rows(x: Tensor, batch: int | None) -> Tensor:
    """Return a copy of `x`, with its rows repeated or cut to `batch` rows if `batch` is given.

    Copying matters even without `batch`: a tensor that is passed as two arguments must become two inputs.
    """
    data = x.numpy()
    if batch is not None and x.ndim:
        if not len(data):
            raise ShapeError("dynamic_batch needs example inputs with at least one row.")
        data = data[np.arange(batch) % len(data)]
    return set_weak_scalar(Tensor(data, x.dtype, x.device, requires_grad=x.requires_grad), is_weak_scalar(x))


def _leaf_paths(value: object, path: str) -> list[str]:
    """Return a name for each leaf of `value`, such as "output.0" or "output.loss", in the order of `describe`."""
    leaves: list[Leaf] = []
    describe(value, leaves)
    if not leaves or leaves[0] is value:
        return [path] * len(leaves)
    if type(value) is Static or (level := trees.split(value)) is None:
        return [f"{path}.{i}" for i in range(len(leaves))]
    keys = getattr(value, "_fields", level[0].keys)
    return [each for key, child in zip(keys, level[1]) for each in _leaf_paths(child, f"{path}.{key}")]


def _constant(graph: Graph, value: Leaf) -> Var:
    """Add a number or an array to the graph as a constant, and return its variable."""
    data = _as_input(value).numpy()
    var = Var(data.shape, data.dtype, CPU)
    graph.constants[var] = data
    return var


def _name_by_path(attempt: TraceAttempt) -> None:
    """Name each parameter and buffer by its path, such as "0.weight", in the outermost module that holds it."""
    modules = [x for x in attempt.read_set.seen.values() if isinstance(x, Module)] if attempt.read_set else []
    # Larger modules come later, so their paths overwrite the paths given by their submodules.
    for module in sorted(modules, key=lambda module: len(list(module.modules()))):
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            traced = attempt.tracer.state.get(tensor)
            if (
                traced and traced.memory.input_var
            ):  # `input_var` is the input of the graph that stands for the tensor's memory
                traced.memory.input_var.name = path


def _fingerprint(traced: ExportTrace) -> object:
    """Return a value that is equal for two traces only if they compute the same thing from the same state."""
    graph_key = GraphKey(traced.graph)
    constants = [data.tobytes() for data in graph_key.constants.values()]
    return graph_key.key, constants, traced.addresses


def _changes_python(changes: list[Guard]) -> JitError:
    """Return the error for a function that keeps changing Python objects. It names the most informative change."""
    source = best_change_to_report(changes).source
    return _cannot_follow(f"{source.line}: it changes {source.label}", _KEEP_IN_A_TENSOR)


def _cannot_follow(cause: str, remedy: str) -> JitError:
    return JitError(f"{cause}. An exported file cannot follow that.", remedy)

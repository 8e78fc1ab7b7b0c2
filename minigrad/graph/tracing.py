"""The tracer: an interpreter that turns ops and in-place writes into a graph, and changes nothing."""

from __future__ import annotations

import contextvars
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import is_custom_op
from minigrad.core import (
    CPU,
    AbstractArray,
    Array,
    Device,
    Family,
    Interpreter,
    Node,
    Primitive,
    Tensor,
    apply,
    mode,
    no_grad,
    outside_trace,
    require,
    run_on,
    tick,
    trees,
    wrap,
)
from minigrad.core.arrays import compute, memory_around, receive, root_array, set_at, to_host
from minigrad.core.dtypes import DType, as_dtype, float64
from minigrad.core.errors import PACKAGE_FOLDER, JitError, user_line
from minigrad.core.slots import (
    array_of,
    is_mapped,
    is_scalar,
    mark_written,
    name_of,
    needs_grad,
    owner_of,
    set_scalar,
    type_of,
    unmapped,
    written_at,
)
from minigrad.graph.analysis import difference, roots_of
from minigrad.graph.cache_key import frozen
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED, Layout, view_layout
from minigrad.ops import families
from minigrad.ops.copies import TRANSFER
from minigrad.ops.operands import scalar
from minigrad.ops.views import BROADCAST


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share. A write puts a new value in `current`, and all of them see it."""

    tracer: Tracer
    current: Var
    home: Var | None = None  # the input that it started as, if it outlives the call
    writes: int = 0
    is_choice: bool = False  # whether it is a copy of one of two tensors, where eager mode has that tensor itself
    pretends: tuple[Memory, int] | None = None  # if eager mode has a view here: of what, and after how many writes


class TracedArray(AbstractArray):
    """What a tensor holds while it is traced. `var` is its value, as of the memory's first `writes` writes."""

    __slots__ = ("dtype", "layout", "memory", "ndim", "shape", "size", "var", "writes")

    def __init__(self, memory: Memory, layout: Layout, var: Var | None) -> None:
        self.memory, self.layout, self.var, self.writes = memory, layout, var, memory.writes
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size
        self.dtype = memory.current.dtype

    def refuse(self) -> NoReturn:
        raise JitError(
            "This tensor has no values. It was made in the body of a compiled loop, branch or mg.remat, or in a call "
            "of a jitted function that failed.",
            "Return it from the body, or copy it into an existing tensor with .assign().",
        )


def forbid_writes(chosen: Tensor) -> None:
    if type(data := array_of(chosen)) is TracedArray:
        data.memory.is_choice = True


@dataclass
class Sources:
    """Where each input of a graph comes from on a later call."""

    arguments: list[Var] = field(default_factory=list)
    numbers: set[Var] = field(default_factory=set)  # the arguments that are single numbers
    state: dict[Var, Array] = field(default_factory=dict)  # the flat memory of tensors that outlive the call
    host: dict[Var, Callable[[], float]] = field(default_factory=dict)


ASK = Primitive(
    "schedule",
    Family("host", lambda op, count, compute: ((), float64), families.OPAQUE.batch),
    lambda xp, count, compute: np.asarray(compute(int(count)), float64),
)


def ask_host(compute: Callable[[int], float], counter: Tensor) -> Tensor:
    """`from_host` as an op, for a count that is not known before the call."""
    return scalar(apply(ASK, counter, compute=compute))


_bodies: dict[object, Graph] = {}  # of composites, for each kind of inputs
_MOST_BODIES = 512
_OPS_FOLDER = f"{PACKAGE_FOLDER}ops"
_PRETENDS = (
    "Compiled, a slice at a place that is not fixed is a copy, so it shares no writes with the tensor that it is from.",
    "Write `x[i : i + n] = value` in one go, and take the slice after the write, or take its .copy() before.",
)


def _unfollowed(function: Callable[..., Any], *args: Any) -> Any:
    """Call code that reads nothing of the user's. It takes a third of the time with no one following its lines."""
    follower = sys.gettrace()
    if not getattr(follower, "may_look_away", False):
        return function(*args)
    try:
        sys.settrace(None)
        return function(*args)
    finally:
        sys.settrace(follower)


class Tracer(Interpreter):
    """`locate` gives each call its origin."""

    values_known, observes_derivatives = False, True

    def __init__(self, locate: Callable[[], object] = NoneType) -> None:
        self.started_at, self.graph, self.sources = tick(), Graph(), Sources()
        self.state: dict[Tensor, TracedArray] = {}  # real tensors that the function found by itself
        self.written: dict[Tensor, int] = {}  # owners of real memory that was written, and their old dates
        self.dependencies: set[tuple[Tensor, Callable[[Tensor], object]]] = set()
        self.fixed: dict[Var, tuple[str, str]] = {}  # inputs whose values the graph rests on, and the refusal if not
        self.tensors: list[weakref.ref[Tensor]] = []  # all that it has made
        self.has_loops = self.has_run_users_ops = False
        self.makes_assumptions = False  # whether a check may send a call back to eager mode
        self.asks_at_once = False  # whether schedules are asked where eager mode asks them, for this call
        self.has_refused = False  # even if the function caught the error
        self.locate, self.known_shapes = locate, dict[object, Any]()
        self._arguments: dict[Tensor, TracedArray] = {}
        self._lasting: dict[object, Memory] = {}
        self._producers: dict[Var, Call] = {}
        self._samples: dict[Var, Array] = {}  # this call's values, for `_run_on_samples`
        self._outcomes: dict[Call, Sequence[Array]] = {}  # of the ops that have run already

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        for owner, date in self.written.items():  # no write has really happened
            mark_written(owner, date=date)

    # Inputs

    def add_argument(self, sample: Any, device: Device, tensor: Tensor | None = None) -> TracedArray:
        """Add the call's next argument, a number or an array. `tensor`, if given, is read through it from now on."""
        if is_number := isinstance(sample, (int, float, np.generic)):
            sample = np.asarray(sample)
        var = Var(sample.shape, as_dtype(sample.dtype), device)
        self.sources.arguments.append(var)
        self.sources.numbers.update([var] * is_number)
        if not isinstance(sample, AbstractArray):
            sample = run_on(device, lambda xp: xp.asarray(sample, var.dtype, order="C"))
        traced = self._input(var, "argument", sample)
        if tensor is not None:
            traced.memory.home, self._lasting[var], self._arguments[tensor] = var, traced.memory, traced
        return traced

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        require(device)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OPS_FOLDER):
            frame = frame.f_back
        return _unfollowed(
            self._constant, array, Var(array.shape, dtype, device, "", (id(frame.f_code), frame.f_lasti))
        )

    def _constant(self, array: np.ndarray, var: Var) -> Tensor:
        self.graph.constants[var] = np.array(array, var.dtype, order="C")
        return self.made(wrap(self._fresh(var), var.device))

    def made(self, tensor: Tensor) -> Tensor:
        self.tensors.append(weakref.ref(tensor))
        return tensor

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        if source is not None:
            compute = self.for_compiled_code(compute, source)
        var = Var((), float64, CPU)
        if source is None:  # it has nothing to consult, so one answer will do
            self.sources.host[var] = cache(lambda: compute(0))
        elif counter is None:
            self.sources.host[var] = lambda: compute(0)
        elif (memory := self._traced(counter).memory).writes and self.has_loops:  # they may have counted any number
            return ask_host(compute, counter)
        else:
            count, earlier = array_of(counter), memory.writes  # steps earlier in the same call
            self.sources.host[var] = lambda: compute(int(count) + earlier)
        with outside_trace():
            answer = np.asarray(self.sources.host[var](), float64) if self.asks_at_once else None
        return scalar(wrap(self._input(var, "rate", answer), CPU))

    def note_assumption(self) -> None:
        self.makes_assumptions = True

    def note_custom_op(self) -> None:
        self.has_run_users_ops = True

    def answers(self) -> list[Array]:
        """This call's values from the host."""
        return [self._samples.get(var, 0.0) for var in self.sources.host]

    def host_only(self, action: str, cure: str) -> NoReturn:
        self.has_refused = True
        raise JitError(f"mg.jit cannot trace {action}.", cure, f"{user_line()}:")

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        real = [x for x in (tensor, owner_of(tensor)) if not isinstance(array_of(x), AbstractArray)]
        self.dependencies.update((x, read) for x in real)

    def fixed_values(self, tensor: Tensor, action: str, cure: str) -> np.ndarray:
        roots = roots_of(self.value_of(tensor), self._producers)
        for var in [None] if roots is None else roots - self.graph.constants.keys():
            if var is None or not self._can_stay_fixed(var, action, cure):
                self.host_only(action, cure)
            self.fixed[var] = f"{user_line()}: mg.jit cannot trace {action}.", cure
        return to_host(self.sample(tensor))

    def _can_stay_fixed(self, var: Var, action: str, cure: str) -> bool:
        users = [x for x, traced in self.state.items() if traced.memory.home is var]
        return bool(users) and not any(needs_grad(owner_of(x)) for x in users)

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        if is_mapped(a) or is_mapped(b):
            return None
        return difference(self.value_of(a), self.value_of(b), self.graph, self._producers)

    def least(self, tensor: Tensor) -> float:
        data = array_of(tensor)
        is_own = type(data) is TracedArray and data.memory.tracer is self
        values = self.graph.constants.get(data.memory.current) if is_own else None
        return float(values.min()) if values is not None and values.size else -math.inf

    def gave_nan(self, node: Node, places: Tensor) -> None:
        """An observer below would find no values."""

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        memory = self._traced(unmapped(base)).memory
        self._traced(unmapped(copy)).memory.pretends = memory.pretends or (memory, memory.writes)

    def value_of(self, tensor: Tensor) -> Var:
        return self._value(self._traced(tensor))

    def _input(self, var: Var, name: str, sample: Array | None) -> TracedArray:
        var.name = name
        self.graph.inputs.append(var)
        if sample is not None:
            self._samples[var] = sample
        return self._fresh(var)

    def _fresh(self, var: Var) -> TracedArray:
        return TracedArray(Memory(self, var), Layout.dense(var.shape), var)

    def _traced(self, tensor: Tensor) -> TracedArray:
        data = array_of(tensor)
        if type(data) is TracedArray and data.memory.tracer is self:
            return data
        known = self._arguments.get(tensor) or self.state.get(tensor)
        if known is None:
            if isinstance(data, AbstractArray):
                data.refuse()
            known = self.state[tensor] = self._add_state(data, tensor.device)
        return known

    def _add_state(self, data: Array, device: Device) -> TracedArray:
        """Make the memory behind a real tensor an input. Views that were taken before the call share that input."""
        flat = memory_around(data)
        layout = Layout.within(data, flat)
        key = id(root_array(data)), flat.dtype
        if key not in self._lasting:
            var = Var(data.shape if layout.is_all_of(flat.size) else flat.shape, as_dtype(flat.dtype), device)
            memory = self._input(var, "tensor", Layout.dense(var.shape).view(flat)).memory
            memory.home = var
            self._lasting[key], self.sources.state[var] = memory, flat
        return TracedArray(self._lasting[key], layout, None)

    def _value(self, traced: TracedArray) -> Var:
        """The tensor's value now. After a write through any view of its memory, it is read from that again."""
        if (pretends := traced.memory.pretends) and pretends[0].writes != pretends[1]:
            raise JitError(*_PRETENDS, f"{user_line()}:")
        if traced.var is None or traced.writes != traced.memory.writes:
            traced.var, traced.writes = (base := traced.memory.current), traced.memory.writes
            if traced.layout != Layout.dense(base.shape):
                traced.var = self._emit(STRIDED, [base], {"layout": traced.layout}, traced.shape, base.dtype)
        return traced.var

    # Ops

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        if primitive.family.shape is None and not primitive.family.is_view:  # it may run a definition, or users' code
            return self._apply(primitive, inputs, attrs)
        return _unfollowed(self._apply, primitive, inputs, attrs)

    def _apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        traced = [self._traced(x) for x in inputs]
        values, family = [self._value(x) for x in traced], primitive.family
        data: Any
        count = len(self.graph.calls)
        if primitive is STRIDED:
            data = self._fresh(self._emit(primitive, values, attrs, attrs["layout"].shape, traced[0].dtype))
        elif family.is_view:
            layout = view_layout(primitive, traced[0].layout, attrs)
            var = self._emit(primitive, values, attrs, layout.shape if layout else attrs["shape"], traced[0].dtype)
            data = TracedArray(traced[0].memory, layout, var) if layout else self._fresh(var)
        elif family is families.CHECK and traced[0].memory.current in self.graph.constants:
            self._run_on_samples(Call(primitive, values, attrs))  # it passes on every call, or on none
            data = self._fresh(values[0])
        elif family.shape is not None:
            require(device := attrs["device"] if primitive is TRANSFER else inputs[0].device)
            shape, dtype = _type_of_result(primitive, inputs, attrs)
            data = self._fresh(self._emit(primitive, values, attrs, shape, dtype, device))
        else:
            data = self._apply_whole(Call(primitive, values, attrs), inputs)
        if mode.grad and len(self.graph.calls) > count:
            self.graph.calls[-1].is_taped = any(map(needs_grad, inputs))
        out = put_all_on_tape(primitive, inputs, attrs, data)
        self.tensors += map(weakref.ref, out if type(out) is tuple else (out,))
        return out

    def _apply_whole(self, call: Call, inputs: tuple[Tensor, ...]) -> Any:
        """An op with no shape rule. A loop knows its results, a composite has its definition traced, any other runs."""
        device, definition = inputs[0].device, call.primitive.definition
        if call.primitive.family is families.LOOP:
            is_tuple, results, self.has_loops = True, call.attrs["loop"].results, True
        elif definition is None:
            if is_custom_op(call.primitive):
                self.note_custom_op()
            is_tuple, results = self._run_for_shapes(call, inputs)
        else:
            if (body := _bodies.get(key := (call.primitive, frozen(call.attrs), *map(type_of, inputs)))) is None:
                if len(_bodies) > _MOST_BODIES:
                    _bodies.clear()
                body = _bodies[key] = graph_of(partial(definition, **call.attrs), inputs)
            call.body, call.scalars = body, list(map(is_scalar, inputs))
            is_tuple, results = body.returns_tuple, body.outputs
        spans = call.primitive.spans_devices
        call.outputs = [Var(result.shape, result.dtype, result.device if spans else device) for result in results]
        self._add(call)
        return tuple(map(self._fresh, call.outputs)) if is_tuple else self._fresh(call.outputs[0])

    def _run_for_shapes(self, call: Call, inputs: tuple[Tensor, ...]) -> tuple[bool, list[Var]]:
        out = self._run_on_samples(call)
        self._outcomes[call] = arrays = out if type(out) is tuple else (out,)
        return type(out) is tuple, [Var(array.shape, array.dtype, inputs[0].device) for array in arrays]

    def _emit(self, op: Primitive, inputs: list[Var], attrs: Any, shape: Any, dtype: DType, device: Any = None) -> Var:
        self._add(Call(op, inputs, attrs, [out := Var(shape, dtype, device or inputs[0].device)]))
        return out

    def _add(self, call: Call) -> None:
        self.graph.calls.append(call)
        call.origin = self.locate()
        for var in call.outputs:
            self._producers[var] = call

    def _run_on_samples(self, call: Call) -> Any:
        """Run an op on this call's real values, since made-up ones might not be valid."""
        return compute(call.primitive, call.inputs[0].device, list(map(self._sample, call.inputs)), call.attrs)

    def sample(self, tensor: Tensor) -> Array:
        return self._sample(self.value_of(tensor))

    def _sample(self, wanted: Var) -> Array:
        samples, pending = self._samples, [wanted]
        with outside_trace():
            while pending:
                if (var := pending.pop()) in samples:
                    continue
                if var in self.graph.constants:
                    samples[var] = run_on(var.device, receive, self.graph.constants[var])
                elif (producer := self._producers.get(var)) is None:
                    samples[var] = self._input_sample(var)
                elif unknown := [x for x in producer.inputs if x not in samples]:
                    pending += [var, *unknown]
                else:
                    arrays = self._outcomes.get(producer) or producer.run([samples[x] for x in producer.inputs])
                    samples.update(zip(producer.outputs, arrays))
        return samples[wanted]

    def _input_sample(self, var: Var) -> Array:
        return np.asarray(self.sources.host[var]())

    # Writes

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        place, inputs = self._traced(target), list(map(self.value_of, (values, *indices)))
        if place.size and any(size > 1 and not stride for size, stride in zip(*place.layout[:2])):
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        memory, old = place.memory, place.memory.current
        if memory.pretends:
            raise JitError(*_PRETENDS, f"{user_line()}:")
        if memory.is_choice:
            raise JitError(
                "Compiled, cond returns a copy of the tensor that a branch passes on, so a write would not reach that.",
                "Write inside the branches, or into a .copy() of the result.",
            )
        if indices or not place.layout.is_all_of(math.prod(old.shape)):
            memory.current = self._emit(OVERWRITE, [old, *inputs], {"into": place.layout}, old.shape, old.dtype)
        elif values.shape != place.shape:
            memory.current = self._emit(BROADCAST, inputs, {"shape": place.shape}, place.shape, old.dtype)
        else:
            memory.current = inputs[0]
        memory.writes += 1
        if memory.home is not None:
            self.written.setdefault(owner_of(target), written_at(target))

    def is_written(self, argument: Tensor) -> bool:
        return self._arguments[argument].memory.writes > 0

    def finish(self, results: Sequence[Tensor]) -> Graph:
        self.graph.outputs = list(map(self.value_of, results))
        for tensor, traced in self.state.items():
            if traced.memory.home is not None:
                traced.memory.home.name = name_of(owner_of(tensor)) or traced.memory.home.name
        for memory in self._lasting.values():
            if (home := memory.home) is not None and memory.writes:
                if home in self.fixed:
                    raise JitError(*self.fixed[home])
                self.graph.updates[home] = self.whole(memory)
        return self.graph

    def run_now(self) -> list[Array]:
        """Take this call's step with no compiler: write the updates, and return the outputs."""
        graph = self.graph
        arrays = graph.run(list(map(self._sample, graph.inputs)), self._outcomes)
        variables = [*graph.outputs, *graph.updates.values()]
        arrays = [run_on(var.device, lambda xp, x: xp.array(x, order="C"), x) for var, x in zip(variables, arrays)]
        for home, array in zip(graph.updates, arrays[len(graph.outputs) :]):
            run_on(home.device, set_at, self._samples[home], (), array)
        return arrays[: len(graph.outputs)]

    def whole(self, memory: Memory) -> Var:
        return self._value(TracedArray(memory, Layout.dense((memory.home or memory.current).shape), None))


_types: dict[object, Any] = {}


def _type_of_result(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
    rule: Any = primitive.family.shape
    if primitive.family is not families.ELEMENTWISE:
        return rule(primitive, *inputs, **attrs)
    if (found := _types.get(key := (primitive, (attrs and frozen(attrs)) or None, *map(type_of, inputs)))) is None:
        if len(_types) > 10_000:
            _types.clear()
        found = _types[key] = rule(primitive, *inputs, **attrs)  # this runs the op, so it is worth remembering
    return found


def graph_of(function: Callable[..., Any], examples: Sequence[Tensor]) -> Graph:
    """The graph of a function of tensors like `examples`. It may read and change nothing else."""
    tracer = Tracer()
    inputs = [set_scalar(wrap(array_of(x), x.device), is_scalar(x)) for x in examples]
    for x in inputs:
        tracer.add_argument(array_of(x), x.device, x)
    with outside_trace(), no_grad(), tracer:
        result = contextvars.Context().run(function, *inputs)  # a refusal here is not the jitted function's
    graph = tracer.finish(trees.leaves(result))
    graph.returns_tuple = type(result) is tuple
    if tracer.has_refused or graph.updates or len(graph.inputs) > len(inputs):
        raise JitError("This function reads or changes more than its inputs, so it has no graph of its own.")
    return graph

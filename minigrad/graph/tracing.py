"""The tracer: an interpreter that turns ops and in-place writes into a graph, and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np

from minigrad.autodiff.bundles import put_all_on_tape
from minigrad.core import (
    CPU,
    AbstractArray,
    Array,
    Device,
    Family,
    Interpreter,
    Primitive,
    Tensor,
    apply,
    lasting,
    mode,
    no_grad,
    require,
    run_on,
    tick,
    trees,
    wrap,
)
from minigrad.core.arrays import compute, receive, root_array, strided
from minigrad.core.dtypes import DType, as_dtype, float64
from minigrad.core.errors import JitError, user_line
from minigrad.core.slots import (
    array_of,
    is_scalar,
    mark_written,
    name_of,
    needs_grad,
    owner_of,
    set_scalar,
    type_of,
    written_at,
)
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED, Layout, view_layout
from minigrad.ops import families
from minigrad.ops.copies import TRANSFER, cast, to
from minigrad.ops.operands import scalar
from minigrad.ops.views import BROADCAST


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share. A write puts a new value in `current`, and all of them see it."""

    tracer: Tracer
    current: Var
    home: Var | None = None  # the input that it started as, if it outlives the call
    writes: int = 0
    is_choice: bool = False  # whether it is a copy of one of two tensors, where plain mode has that tensor itself


class TracedArray(AbstractArray):
    """What a tensor holds while it is traced. `var` is its value, as of the memory's first `writes` writes."""

    __slots__ = ("dtype", "layout", "memory", "ndim", "only_if", "shape", "size", "var", "writes")

    def __init__(self, memory: Memory, layout: Layout, var: Var | None) -> None:
        self.memory, self.layout, self.var, self.writes = memory, layout, var, memory.writes
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size
        self.dtype, self.only_if = memory.current.dtype, None

    def refuse(self) -> NoReturn:
        raise JitError(
            "This tensor was made while mg.jit recorded a function, or while the body of a loop, a branch or mg.remat "
            "was recorded, and has no values outside it.",
            "Return it from the function, or copy it into an existing tensor with .assign().",
        )


def forbid_writes(chosen: Tensor) -> None:
    if type(data := array_of(chosen)) is TracedArray:
        data.memory.is_choice = True


@dataclass
class Sources:
    """Where each input of a graph comes from on a later call."""

    arguments: list[Var] = field(default_factory=list)
    numbers: set[Var] = field(default_factory=set)  # the arguments that are Python floats
    state: dict[Var, Array] = field(default_factory=dict)  # the flat memory of tensors that outlive the call
    arrays: dict[Var, np.ndarray] = field(default_factory=dict)  # read anew each time
    host: dict[Var, Callable[[], float]] = field(default_factory=dict)


ASK = Primitive(
    "schedule",
    Family("host", lambda op, count, compute: ((), float64), families.OPAQUE.batch),
    lambda xp, count, compute: np.asarray(compute(int(count)), float64),
)


def ask_host(compute: Callable[[int], float], counter: Tensor) -> Tensor:
    """`from_host` as an op, for a count that is not known before the call."""
    return scalar(apply(ASK, counter, compute=compute))


class Tracer(Interpreter):
    """`is_live` says which of the NumPy arrays that ops get are inputs, and not constants."""

    values_known, watches_derivatives = False, True

    def __init__(self, is_live: Callable[[np.ndarray], bool] = lambda array: False, bodies: Any = None) -> None:
        self.started_at, self.graph, self.sources = tick(), Graph(), Sources()
        self.state: dict[Tensor, TracedArray] = {}  # real tensors that the function found by itself
        self.written: dict[Tensor, int] = {}  # owners of real memory that was written, and their old dates
        self.dependencies: set[tuple[Tensor, Callable[[Tensor], object]]] = set()
        self.host_sources: list[object] = []
        self.has_refused = False  # even if the function caught the error
        self.has_loops = False
        self.is_live, self._bodies = is_live, {} if bodies is None else bodies
        self._arguments: dict[Tensor, TracedArray] = {}
        self._lasting: dict[object, Memory] = {}
        self._producers: dict[Var, Call] = {}
        self._samples: dict[Var, Array] = {}  # this call's values, for `_run_on_samples`
        self._outcomes: dict[Call, Sequence[Array]] = {}  # of the ops that have run already

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        for owner, date in self.written.items():  # no write has really happened
            mark_written(owner, date=date)
        self._samples.clear()
        self._outcomes.clear()

    # Inputs

    def add_argument(self, sample: Array, device: Device, tensor: Tensor | None = None) -> TracedArray:
        """Add the call's next argument, a float or an array. `tensor`, if given, is read through it from now on."""
        is_number = isinstance(sample, float)
        var = Var((), float64, device) if is_number else Var(sample.shape, as_dtype(sample.dtype), device)
        self.sources.arguments.append(var)
        self.sources.numbers.update([var] * is_number)
        if not isinstance(sample, AbstractArray):
            sample = run_on(device, lambda xp: xp.asarray(sample, var.dtype, order="C"))
        traced = self._input(var, "argument", sample)
        if tensor is not None:
            traced.memory.home, self._lasting[var], self._arguments[tensor] = var, traced.memory, traced
        return traced

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> TracedArray:
        require(device)
        if not (self.is_live(array) and array.dtype.isnative and array.dtype != np.float16):
            self.graph.constants[var := Var(array.shape, dtype, device)] = np.array(array, dtype, order="C")
            return self._fresh(var)
        self.sources.arrays[var := Var(array.shape, array.dtype, CPU)] = array
        live = wrap(self._input(var, "array", np.asarray(array, order="C")), CPU)
        return array_of(to(cast(live, dtype), device))

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        self.host_sources += [source] * (source is not None)
        var = Var((), float64, CPU)
        if counter is None or source is None:
            self.sources.host[var] = lambda: compute(0)
        elif (memory := self._traced(counter).memory).writes and self.has_loops:  # they may have counted any number
            return ask_host(compute, counter)
        else:
            count, earlier = array_of(counter), memory.writes  # steps earlier in the same call
            self.sources.host[var] = lambda: compute(int(count) + earlier)
        return scalar(wrap(self._input(var, "rate", None), CPU))

    def host_only(self, action: str, cure: str) -> NoReturn:
        self.has_refused = True
        raise JitError(f"mg.jit cannot record {action}.", cure, f"{user_line()}:")

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        self.dependencies.update([(tensor, read), (owner_of(tensor), read)])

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
            root = data.refuse() if isinstance(data, AbstractArray) else root_array(data)
            layout = Layout.within(data, root)
            if id(root) not in self._lasting:  # views that were taken before the call share one Memory too
                var = Var(data.shape if layout.is_all_of(root.size) else (root.size,), root.dtype, tensor.device)
                flat = root.ravel("K") if isinstance(root, np.ndarray) else strided(root, (root.size,), (1,))
                memory = self._lasting[id(root)] = self._input(var, "tensor", Layout.dense(var.shape).view(flat)).memory
                memory.home, self.sources.state[var] = var, flat
            known = self.state[tensor] = TracedArray(self._lasting[id(root)], layout, None)
        return known

    def _value(self, traced: TracedArray) -> Var:
        """The tensor's value now. After a write through any view of its memory, it is read from that again."""
        if traced.var is None or traced.writes != traced.memory.writes:
            traced.var, traced.writes = (base := traced.memory.current), traced.memory.writes
            if traced.layout != Layout.dense(base.shape):
                traced.var = self._emit(STRIDED, [base], {"layout": traced.layout}, traced.shape, base.dtype)
        return traced.var

    # Ops

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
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
            shape, dtype = family.shape(primitive, *inputs, **attrs)
            data = self._fresh(self._emit(primitive, values, attrs, shape, dtype, device))
        else:
            data = self._apply_whole(Call(primitive, values, attrs), inputs)
        if mode.grad and len(self.graph.calls) > count:
            self.graph.calls[-1].is_taped = any(map(needs_grad, inputs))
        return put_all_on_tape(primitive, inputs, attrs, data)

    def _apply_whole(self, call: Call, inputs: tuple[Tensor, ...]) -> Any:
        """An op with no shape rule. A loop knows its results, a composite has its definition traced, any other runs."""
        device, definition = inputs[0].device, call.primitive.definition
        if call.primitive.family is families.LOOP:
            is_tuple, results, self.has_loops = True, call.attrs["loop"].results, True
        elif definition is None:
            is_tuple, results = self._run_for_shapes(call, inputs)
        else:
            key = call.primitive, repr(call.attrs), *map(type_of, inputs)
            if key not in self._bodies:
                self._bodies[key] = graph_of(partial(definition, **call.attrs), inputs, self._bodies)
            call.body, call.scalars = self._bodies[key], list(map(is_scalar, inputs))
            is_tuple, results = self._bodies[key].returns_tuple, self._bodies[key].outputs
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
        for var in call.outputs:
            self._producers[var] = call

    def _run_on_samples(self, call: Call) -> Any:
        """Run an op on this call's real values, since made-up ones might not be valid."""
        return compute(call.primitive, call.inputs[0].device, list(map(self._sample, call.inputs)), call.attrs)

    def sample(self, tensor: Tensor) -> Array:
        return self._sample(self._value(self._traced(tensor)))

    def _sample(self, wanted: Var) -> Array:
        samples, pending = self._samples, [wanted]
        with lasting():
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
        place, inputs = self._traced(target), [self._value(self._traced(x)) for x in (values, *indices)]
        if place.size and any(size > 1 and not stride for size, stride in zip(*place.layout[:2])):
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        memory, old = place.memory, place.memory.current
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
        self.graph.outputs = [self._value(self._traced(tensor)) for tensor in results]
        for tensor, traced in self.state.items():
            if traced.memory.home is not None:
                traced.memory.home.name = name_of(owner_of(tensor)) or traced.memory.home.name
        for memory in self._lasting.values():
            if (home := memory.home) is not None and memory.writes:
                self.graph.updates[home] = self._value(TracedArray(memory, Layout.dense(home.shape), None))
        return self.graph


def graph_of(function: Callable[..., Any], examples: Sequence[Tensor], bodies: Any = None) -> Graph:
    """The graph of a function of tensors like `examples`. It may read and change nothing else."""
    tracer = Tracer(bodies=bodies)
    inputs = [set_scalar(wrap(array_of(x), x.device), is_scalar(x)) for x in examples]
    for x in inputs:
        tracer.add_argument(array_of(x), x.device, x)
    with lasting(), no_grad(), tracer:
        result = function(*inputs)
    graph = tracer.finish(trees.leaves(result))
    graph.returns_tuple = type(result) is tuple
    if tracer.has_refused or graph.updates or len(graph.inputs) > len(inputs):
        raise JitError("This function reads or changes more than its inputs, so it has no graph of its own.")
    return graph

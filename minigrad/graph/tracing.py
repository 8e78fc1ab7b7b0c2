"""The tracer, which turns a function's ops and in-place writes into a graph, and changes no real tensor.

The tracer is an interpreter: inside `with tracer:`, `apply` hands it every op. It appends a `Call` to its graph, and
returns a tensor that holds a `TracedArray`, which has a shape and a dtype but no values. Those tensors are recorded on
the tape as usual, so `backward()` works, and its ops are traced too. `mg.jit` and the loops use subclasses of `Tracer`,
and other callers use `graph_of`. A real tensor that the function uses without getting it as an argument, such as a
parameter, is called **state**, and becomes an extra input of the graph.

The hard part is **aliasing**. In Python, a view shares memory with its base, and a write through either is seen by
both. In a graph, no value ever changes. So a tensor and all its views share one `Memory` object, which points at the
`Var` that holds the memory's current contents, and each of them has a `Layout` that says which part it sees. A write
makes a new `Var` for the whole memory, and moves the pointer. A view that is used afterwards notices that it is out of
date, and is read again from the new `Var`:

>>> def f(x, column):
...     table = x.exp()       # t0 = exp(x)
...     row = table[0]        # r0 = slice(t0)
...     table[:, 1] = column  # t1 = overwrite(t0, column), which is the memory's new value
...     return -row           # r1 = strided(t1), since r0 is out of date; then negative(r1)
>>> [call.primitive.name for call in graph_of(f, [mg.ones((2, 2)), mg.ones(2)]).calls]
['exp', 'slice', 'slice', 'broadcast_to', 'overwrite', 'strided', 'negative']

The second slice is the target `table[:, 1]`, and the broadcast fits `column` to that. Nothing reads either slice, so
the compiler drops both. If the memory that is written belongs to an input, its last value goes into `Graph.updates`,
and is stored back when the graph has run.

The **owner** of a real tensor's memory is the tensor itself, or its base if it is a view. Each write is dated with a
**tick**, the next number from a counter that only grows. A **host** value, such as a scheduled learning rate, is one
that Python computes for each call, outside the compiled code.
"""

from __future__ import annotations

import contextvars
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import NoneType
from typing import Any, NoReturn, TypeVar

import numpy as np

from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import is_custom_op
from minigrad.core import (
    CPU,
    AbstractArray,
    Array,
    Attrs,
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
from minigrad.core.dtypes import DType, as_dtype, float64, get_default_dtype
from minigrad.core.errors import PACKAGE_FOLDER, JitError, user_line
from minigrad.core.recipes import set_recipe
from minigrad.core.slots import (
    array_of,
    is_mapped,
    is_weak_scalar,
    mark_written,
    name_of,
    needs_grad,
    owner_of,
    set_weak_scalar,
    type_key,
    unmapped,
    written_at,
)
from minigrad.core.trees import Tree
from minigrad.graph.analysis import difference, roots_of
from minigrad.graph.cache_key import frozen
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED, Layout, view_layout
from minigrad.ops import families
from minigrad.ops.copies import TRANSFER
from minigrad.ops.operands import scalar
from minigrad.ops.views import BROADCAST

R = TypeVar("R")


@dataclass(eq=False, slots=True)
class Memory:
    """The memory that a traced tensor shares with its views. A write replaces `current`, and all of them see that."""

    tracer: Tracer
    current: Var  # the contents of the whole memory, after all the writes so far
    input_var: Var | None = None  # if the memory outlives the call, the graph input that holds its first contents
    writes: int = 0  # how many writes there have been
    # Whether this is a result of `mg.cond` that is a copy, where eager mode would return an existing tensor itself.
    # A write could not reach that tensor, so it is refused.
    is_cond_copy: bool = False
    # `x[i : i + n]` with a traced `i` has to be a copy, which pretends to be the view that eager mode would give. For
    # such a copy, this holds the memory of `x` and its count of writes when the copy was made. A copy and a view behave
    # alike only until a write, so the tracer refuses to write into the copy, and to read it once `x` has changed.
    eager_view_of: tuple[Memory, int] | None = None


class TracedArray(AbstractArray):
    """What a traced tensor holds in place of an array: the part of a `Memory` that `layout` selects.

    Attributes:
        var: The tensor's value in the graph, or `None` if it has not been read from the memory yet.
        writes: The memory's count of writes when `var` was set. If the count has grown since, `var` is out of date.
    """

    __slots__ = ("dtype", "layout", "memory", "ndim", "shape", "size", "var", "writes")

    def __init__(self, memory: Memory, layout: Layout, var: Var | None) -> None:
        self.memory = memory
        self.layout = layout
        self.var = var
        self.writes = memory.writes
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size
        self.dtype = memory.current.dtype

    def refuse(self) -> NoReturn:
        raise JitError(
            "This tensor has no values. It was made in the body of a compiled loop, branch or mg.remat, or in a call "
            "of a jitted function that failed.",
            "Return it from the body, or copy it into an existing tensor with .assign().",
        )


def forbid_writes(cond_result: Tensor) -> None:
    """Make a later write into this result of `mg.cond` raise, if it is traced. See `Memory.is_cond_copy`."""
    data = array_of(cond_result)
    if type(data) is TracedArray:
        data.memory.is_cond_copy = True


@dataclass
class Sources:
    """Where each input of a graph gets its value when the graph is run for a later call."""

    arguments: list[Var] = field(default_factory=list)  # the inputs that the caller passes, in order
    numbers: set[Var] = field(default_factory=set)  # the arguments that are single numbers rather than arrays
    state: dict[Var, Array] = field(default_factory=dict)  # the flat memory of each tensor that outlives the call
    # The inputs that Python computes anew for each call, such as a learning rate, and the function for each.
    host: dict[Var, Callable[[], float]] = field(default_factory=dict)


# The op that calls back into Python, in the middle of a graph, for the value of a schedule at some count of steps.
CALL_SCHEDULE = Primitive(
    "schedule",
    Family("host", lambda op, count, compute: ((), float64), families.OPAQUE.batch),
    lambda xp, count, compute: np.asarray(compute(int(count)), float64),
)


def call_host(compute: Callable[[int], float], counter: Tensor) -> Tensor:
    """Return `compute(counter)` as an op, for a count that is known only once the graph is running."""
    return scalar(apply(CALL_SCHEDULE, counter, compute=compute))


# The traced definitions of composites, by the op, its attributes and the types of its inputs.
_composite_bodies: dict[object, Graph] = {}
# The shape and dtype of the results of element-wise ops, by the same kind of key.
_elementwise_types: dict[object, tuple[tuple[int, ...], DType]] = {}
# Each of those caches is emptied when it grows beyond its limit.
_MOST_COMPOSITE_BODIES = 512
_MOST_ELEMENTWISE_TYPES = 10_000

_OPS_FOLDER = f"{PACKAGE_FOLDER}ops"
_SLICE_IS_A_COPY = (
    "Compiled, a slice at a place that is not fixed is a copy, so it shares no writes with the tensor that it is from.",
    "Write `x[i : i + n] = value` in one go, and take the slice after the write, or take its .copy() before.",
)


def _without_line_tracer(function: Callable[..., R], *args: object) -> R:
    """Return `function(*args)`, with the line tracer of `guards/` switched off if it allows that.

    `mg.jit` follows the traced function line by line, to learn which Python state it reads. The tracer's own code reads
    none of the user's state, and takes a third of the time when it is not followed.
    """
    line_tracer = sys.gettrace()
    if not getattr(line_tracer, "may_look_away", False):
        return function(*args)
    try:
        sys.settrace(None)
        return function(*args)
    finally:
        sys.settrace(line_tracer)


class Tracer(Interpreter):
    """An interpreter that adds each op to a graph instead of running it.

    Declare the arguments with `add_argument`, run the function inside `with tracer:`, and then call `finish`. Many of
    the other methods answer the requests that `EagerMode` lists, in `core/interpreters.py`.

    Args:
        locate: Returns where in the user's program the current op comes from, for `Call.origin`. The default,
            `NoneType`, returns `None` when it is called.
    """

    values_known = False
    observes_derivatives = True  # the graph needs each op inside a derivative rule, so no backward kernel may run

    def __init__(self, locate: Callable[[], object] = NoneType) -> None:
        self.started_at = tick()
        self.graph = Graph()
        self.sources = Sources()
        self.locate = locate
        self.state: dict[Tensor, TracedArray] = {}  # the real tensors that the function used, other than arguments
        # The owner of each real memory that the function wrote into, and the tick of its last write before the trace.
        self.written: dict[Tensor, int] = {}
        # Pairs `(tensor, read)` for which the trace holds only while `read(tensor)` stays the same.
        self.dependencies: set[tuple[Tensor, Callable[[Tensor], object]]] = set()
        # The inputs whose values the trace has relied on, each with the error to raise if the function writes into it.
        self.fixed: dict[Var, tuple[str, str]] = {}
        self.tensors: list[weakref.ref[Tensor]] = []  # every tensor that the tracer has made
        self.has_loops = False
        self.has_run_custom_ops = False  # whether the forward of a `custom_op` has really run
        self.makes_assumptions = False  # whether the graph has a check whose failure sends a call back to eager mode
        self.calls_schedules_while_tracing = (
            False  # whether a schedule is called during the trace, at the point where eager mode would
        )
        self.has_refused = False  # whether `refuse_while_tracing` has raised, even if the function caught the error
        # The results of `_run_for_shapes`, which the tracers of loop bodies inside this trace share.
        self.known_shapes: dict[object, tuple[bool, list[Var]]] = {}
        self._arguments: dict[Tensor, TracedArray] = {}
        self._persistent_memories: dict[object, Memory] = {}  # each memory that outlives the call
        self._producers: dict[Var, Call] = {}  # the call that computes each value
        self._samples: dict[Var, Array] = {}  # the real values in the call being traced, as far as they are known
        self._results_of_calls_run: dict[Call, Sequence[Array]] = {}  # the results of the calls that have really run

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        # No write has really happened, so each tensor gets back the date of its last real one.
        for owner, date in self.written.items():
            mark_written(owner, date=date)
        # No recipe can be followed once the trace has ended. And it would keep the arguments' proxies alive.
        for reference in self.tensors:
            x = reference()
            if x is not None:
                set_recipe(x, None)

    # Inputs and constants

    def add_argument(self, sample: Array | float, device: Device, tensor: Tensor | None = None) -> TracedArray:
        """Add the call's next argument as an input of the graph.

        Args:
            sample: The argument's value in this call: a number or an array.
            device: The device that the argument is on.
            tensor: The real tensor that the function gets for it, if any. From here on that tensor stands for the new
                input, and a write into it becomes one of the graph's updates.
        """
        is_number = isinstance(sample, (int, float, np.generic))
        array: Array = np.asarray(sample) if is_number else sample
        var = Var(array.shape, as_dtype(array.dtype), device)
        self.sources.arguments.append(var)
        if is_number:
            self.sources.numbers.add(var)
        if not isinstance(array, AbstractArray):
            array = run_on(device, lambda xp: xp.asarray(array, var.dtype, order="C"))
        traced = self._add_input(var, "argument", array)
        if tensor is not None:
            traced.memory.input_var = var
            self._persistent_memories[var] = traced.memory
            self._arguments[tensor] = traced
        return traced

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        """Add a constant to the graph.

        The constant's *site* is the Python instruction, outside `ops/`, that led to its creation. By the site,
        `compiler/code_cache.py` recognises the copies of one constant that the iterations of an unrolled loop make.
        """
        require(device)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OPS_FOLDER):
            frame = frame.f_back
        site = id(frame.f_code), frame.f_lasti
        return _without_line_tracer(self._add_constant, array, Var(array.shape, dtype, device, "", site))

    def _add_constant(self, array: np.ndarray, var: Var) -> Tensor:
        self.graph.constants[var] = np.array(array, var.dtype, order="C")
        return self.note_tensor(wrap(self._in_new_memory(var), var.device))

    def note_tensor(self, tensor: Tensor) -> Tensor:
        """Remember a traced tensor, which `mg.jit` must fill with real values if it is still in use at the end."""
        self.tensors.append(weakref.ref(tensor))
        return tensor

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        """Return a scalar that Python computes anew for each call, such as a learning rate.

        Args:
            compute: Computes the number from a count of steps.
            counter: The tensor that holds the count, or `None` to use 0.
            source: The user's object that `compute` consults, such as a schedule, or `None` if the number is fixed.
        """
        if source is not None:
            compute = self.for_compiled_code(compute, source)
        var = Var((), float64, CPU)
        if source is None:
            self.sources.host[var] = cache(lambda: compute(0))
        elif counter is None:
            self.sources.host[var] = lambda: compute(0)
        else:
            # Each write to the counter so far is one step that this same call has taken.
            earlier_steps = self._traced(counter).memory.writes
            if earlier_steps and self.has_loops:  # but a loop may have taken any number of steps
                return call_host(compute, counter)
            count = array_of(counter)
            self.sources.host[var] = lambda: compute(int(count) + earlier_steps)
        with outside_trace():
            sample = np.asarray(self.sources.host[var](), float64) if self.calls_schedules_while_tracing else None
        return scalar(wrap(self._add_input(var, "rate", sample), CPU))

    def answers(self) -> list[Array]:
        """Return this call's value for each input in `sources.host`, or 0 where it has not been computed."""
        return [self._samples.get(var, 0.0) for var in self.sources.host]

    # What the traced code announces or asks

    def note_assumption(self) -> None:
        self.makes_assumptions = True

    def note_custom_op(self) -> None:
        self.has_run_custom_ops = True

    def refuse_while_tracing(self, action: str, fix: str) -> NoReturn:
        """Refuse an action that compiled code could not repeat. `fix` tells the user what to write instead."""
        self.has_refused = True
        raise JitError(f"mg.jit cannot trace {action}.", fix, f"{user_line()}:")

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        """Note that the trace holds only while `read` gives the same for `tensor`, and for the owner of its memory."""
        real_tensors = [x for x in (tensor, owner_of(tensor)) if not isinstance(array_of(x), AbstractArray)]
        self.dependencies.update((x, read) for x in real_tensors)

    def fixed_values(self, tensor: Tensor, action: str, fix: str) -> np.ndarray:
        """Return the tensor's real values, for an action that needs them to be the same in every call.

        The tensor may depend only on constants, and on inputs that `_can_stay_fixed` accepts. Otherwise this raises.
        """
        roots = roots_of(self.value_of(tensor), self._producers)
        if roots is None:
            self.refuse_while_tracing(action, fix)
        for var in roots - self.graph.constants.keys():
            if not self._can_stay_fixed(var, action, fix):
                self.refuse_while_tracing(action, fix)
            self.fixed[var] = f"{user_line()}: mg.jit cannot trace {action}.", fix
        return to_host(self.sample(tensor))

    def _can_stay_fixed(self, var: Var, action: str, fix: str) -> bool:
        """Return whether the input `var` can be expected to keep its values: it is state, and needs no gradient."""
        tensors = [x for x, traced in self.state.items() if traced.memory.input_var is var]
        return bool(tensors) and not any(needs_grad(owner_of(x)) for x in tensors)

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        """Return `a - b` for two traced integers if it is known to be the same in every call, and else `None`."""
        if is_mapped(a) or is_mapped(b):
            return None
        return difference(self.value_of(a), self.value_of(b), self.graph, self._producers)

    def lower_bound(self, tensor: Tensor) -> float:
        """Return a lower bound for the tensor's elements. Only for a constant is it better than minus infinity."""
        data = array_of(tensor)
        is_own = type(data) is TracedArray and data.memory.tracer is self
        values = self.graph.constants.get(data.memory.current) if is_own else None
        return float(values.min()) if values is not None and values.size else -math.inf

    def note_nan(self, node: Node, places: Tensor) -> None:
        """Ignore the report that a gradient becomes NaN at `places`.

        Otherwise an enclosing `mg.detect_anomaly` would get the report, and `places` has no values for it to look at.
        """

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        """Note that `copy` would be a view of `base` in eager mode. See `Memory.eager_view_of`."""
        memory = self._traced(unmapped(base)).memory
        self._traced(unmapped(copy)).memory.eager_view_of = memory.eager_view_of or (memory, memory.writes)

    # From tensors to values of the graph

    def value_of(self, tensor: Tensor) -> Var:
        """Return the `Var` that holds the tensor's current value."""
        return self._value(self._traced(tensor))

    def _add_input(self, var: Var, name: str, sample: Array | None) -> TracedArray:
        """Make `var` the graph's next input. `sample` is its real value in this call, if that is at hand."""
        var.name = name
        self.graph.inputs.append(var)
        if sample is not None:
            self._samples[var] = sample
        return self._in_new_memory(var)

    def _in_new_memory(self, var: Var) -> TracedArray:
        """Return a traced array that holds `var`, and so far shares its memory with nothing."""
        return TracedArray(Memory(self, var), Layout.dense(var.shape), var)

    def _traced(self, tensor: Tensor) -> TracedArray:
        """Return the traced array that stands for `tensor`. A real tensor that is new to the tracer becomes state."""
        data = array_of(tensor)
        if type(data) is TracedArray and data.memory.tracer is self:
            return data
        traced = self._arguments.get(tensor) or self.state.get(tensor)
        if traced is None:
            if isinstance(data, AbstractArray):
                data.refuse()
            traced = self.state[tensor] = self._add_state(data, tensor.device)
        return traced

    def _add_state(self, data: Array, device: Device) -> TracedArray:
        """Make the whole memory behind a real array an input, and return the array's part of it.

        Views that were taken before the call thus share one input, and see each other's writes.
        """
        flat = memory_around(data)
        layout = Layout.within(data, flat)
        key = id(root_array(data)), flat.dtype
        if key not in self._persistent_memories:
            var = Var(data.shape if layout.is_all_of(flat.size) else flat.shape, as_dtype(flat.dtype), device)
            memory = self._add_input(var, "tensor", Layout.dense(var.shape).view(flat)).memory
            memory.input_var = var
            self._persistent_memories[key] = memory
            self.sources.state[var] = flat
        return TracedArray(self._persistent_memories[key], layout, None)

    def _value(self, traced: TracedArray) -> Var:
        """Return the array's current value. After a write through any view, it is read from the memory again."""
        memory = traced.memory
        if memory.eager_view_of:
            base_memory, writes_when_copied = memory.eager_view_of
            if base_memory.writes != writes_when_copied:
                raise JitError(*_SLICE_IS_A_COPY, f"{user_line()}:")
        if traced.var is None or traced.writes != memory.writes:
            contents = memory.current
            traced.var = contents
            traced.writes = memory.writes
            if traced.layout != Layout.dense(contents.shape):
                traced.var = self._emit(STRIDED, [contents], {"layout": traced.layout}, traced.shape, contents.dtype)
        return traced.var

    # Ops

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        """Add the op to the graph, and return its result as a traced tensor, or as a tuple of them."""
        if primitive.family.shape is None and not primitive.family.is_view:
            # To find the shape, a definition or the user's code may have to run, so the line tracer must stay on.
            return self._apply(primitive, inputs, attrs)
        return _without_line_tracer(self._apply, primitive, inputs, attrs)

    def _apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        traced = [self._traced(x) for x in inputs]
        values = [self._value(x) for x in traced]
        family = primitive.family
        calls_before = len(self.graph.calls)
        data: TracedArray | tuple[TracedArray, ...]
        if primitive is STRIDED:
            # This op comes from a finished graph that is being traced again, where nothing is written in place.
            data = self._in_new_memory(self._emit(primitive, values, attrs, attrs["layout"].shape, traced[0].dtype))
        elif family.is_view:
            # A view shares its input's memory. There is no layout if the op is a reshape that has to copy.
            layout = view_layout(primitive, traced[0].layout, attrs)
            var = self._emit(primitive, values, attrs, layout.shape if layout else attrs["shape"], traced[0].dtype)
            data = TracedArray(traced[0].memory, layout, var) if layout else self._in_new_memory(var)
        elif family is families.CHECK and traced[0].memory.current in self.graph.constants:
            # A check of a constant passes in every call or in none, so it runs once, and stays out of the graph.
            self._run_on_samples(Call(primitive, values, attrs))
            data = self._in_new_memory(values[0])
        elif family.shape is not None:
            device = attrs["device"] if primitive is TRANSFER else inputs[0].device
            require(device)
            shape, dtype = _type_of_result(primitive, inputs, attrs)
            data = self._in_new_memory(self._emit(primitive, values, attrs, shape, dtype, device))
        else:
            data = self._apply_without_shape_rule(Call(primitive, values, attrs), inputs)
        if mode.grad and len(self.graph.calls) > calls_before:
            self.graph.calls[-1].is_taped = any(map(needs_grad, inputs))
        out = put_all_on_tape(primitive, inputs, attrs, data)
        self.tensors += map(weakref.ref, out if type(out) is tuple else (out,))
        return out

    def _apply_without_shape_rule(
        self, call: Call, inputs: tuple[Tensor, ...]
    ) -> TracedArray | tuple[TracedArray, ...]:
        """Add a call whose family has no formula for the shapes of its results, and return those results.

        A loop knows its own shapes. A composite has its definition traced. Any other op is run on real values.
        """
        primitive = call.primitive
        if primitive.family is families.LOOP:
            is_tuple, results = True, call.attrs["loop"].results
            self.has_loops = True
        elif primitive.definition is None:
            if is_custom_op(primitive):
                self.note_custom_op()
            is_tuple, results = self._run_for_shapes(call, inputs)
        else:
            key = primitive, frozen(call.attrs), get_default_dtype(), *map(type_key, inputs)
            body = _composite_bodies.get(key)
            if body is None:
                if len(_composite_bodies) > _MOST_COMPOSITE_BODIES:
                    _composite_bodies.clear()
                body = _composite_bodies[key] = graph_of(partial(primitive.definition, **call.attrs), inputs)
            call.body = body
            call.scalars = list(map(is_weak_scalar, inputs))
            is_tuple, results = body.returns_tuple, body.outputs
        device, spans_devices = inputs[0].device, primitive.spans_devices
        call.outputs = [Var(var.shape, var.dtype, var.device if spans_devices else device) for var in results]
        self._add(call)
        return tuple(map(self._in_new_memory, call.outputs)) if is_tuple else self._in_new_memory(call.outputs[0])

    def _run_for_shapes(self, call: Call, inputs: tuple[Tensor, ...]) -> tuple[bool, list[Var]]:
        """Really run the op. Return whether it gave a tuple, and a `Var` with the shape and dtype of each result."""
        out = self._run_on_samples(call)
        is_tuple = type(out) is tuple
        arrays = out if is_tuple else (out,)
        self._results_of_calls_run[call] = arrays
        return is_tuple, [Var(array.shape, array.dtype, inputs[0].device) for array in arrays]

    def _emit(
        self,
        primitive: Primitive,
        inputs: list[Var],
        attrs: Attrs,
        shape: tuple[int, ...],
        dtype: DType,
        device: Device | None = None,
    ) -> Var:
        """Add a call that has one result, and return that. By default it is on the device of the first input."""
        out = Var(shape, dtype, device or inputs[0].device)
        self._add(Call(primitive, inputs, attrs, [out]))
        return out

    def _add(self, call: Call) -> None:
        self.graph.calls.append(call)
        call.origin = self.locate()
        for var in call.outputs:
            self._producers[var] = call

    # Samples: the real values in the call that is being traced, which are computed only on demand

    def _run_on_samples(self, call: Call) -> Array | tuple[Array, ...]:
        """Run an op on this call's real values. Made-up values will not do, since the op might reject them."""
        return compute(call.primitive, call.inputs[0].device, list(map(self._sample, call.inputs)), call.attrs)

    def sample(self, tensor: Tensor) -> Array:
        """Return the values that the tensor really has in the call that is being traced."""
        return self._sample(self.value_of(tensor))

    def _sample(self, wanted: Var) -> Array:
        """Return the real value of `wanted`, after running those calls that it depends on and that have not run yet."""
        samples = self._samples
        pending = [wanted]
        with outside_trace():
            while pending:
                var = pending.pop()
                if var in samples:
                    continue
                if var in self.graph.constants:
                    samples[var] = run_on(var.device, receive, self.graph.constants[var])
                    continue
                producer = self._producers.get(var)
                if producer is None:
                    samples[var] = self._input_sample(var)
                    continue
                missing = [x for x in producer.inputs if x not in samples]
                if missing:
                    pending += [var, *missing]  # come back to `var` once its inputs are known
                else:
                    arrays = self._results_of_calls_run.get(producer) or producer.run(
                        [samples[x] for x in producer.inputs]
                    )
                    samples.update(zip(producer.outputs, arrays))
        return samples[wanted]

    def _input_sample(self, var: Var) -> Array:
        """Return the real value of an input that was added without one. Here, that is always a number from Python."""
        return np.asarray(self.sources.host[var]())

    # Writes, and the end of the trace

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Trace `target[*indices] = values`, by giving the target's whole memory a new value."""
        traced = self._traced(target)
        inputs = list(map(self.value_of, (values, *indices)))
        layout, memory = traced.layout, traced.memory
        if traced.size and any(size > 1 and not stride for size, stride in zip(layout.shape, layout.strides)):
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        if memory.eager_view_of:
            raise JitError(*_SLICE_IS_A_COPY, f"{user_line()}:")
        if memory.is_cond_copy:
            raise JitError(
                "Compiled, cond returns a copy of the tensor that a branch passes on, so a write would not reach that.",
                "Write inside the branches, or into a .copy() of the result.",
            )
        old = memory.current
        if indices or not layout.is_all_of(math.prod(old.shape)):
            memory.current = self._emit(OVERWRITE, [old, *inputs], {"into": layout}, old.shape, old.dtype)
        # In the other two cases every element is replaced, so the old contents are not needed.
        elif values.shape != traced.shape:
            memory.current = self._emit(BROADCAST, inputs, {"shape": traced.shape}, traced.shape, old.dtype)
        else:
            memory.current = inputs[0]
        memory.writes += 1
        if memory.input_var is not None:
            self.written.setdefault(owner_of(target), written_at(target))

    def is_written(self, argument: Tensor) -> bool:
        """Return whether the function has written into this argument, directly or through a view."""
        return self._arguments[argument].memory.writes > 0

    def finish(self, results: Sequence[Tensor]) -> Graph:
        """Return the finished graph, with `results` as its outputs and an update for each input that was written."""
        self.graph.outputs = list(map(self.value_of, results))
        for tensor, traced in self.state.items():
            if traced.memory.input_var is not None:
                traced.memory.input_var.name = name_of(owner_of(tensor)) or traced.memory.input_var.name
        for memory in self._persistent_memories.values():
            if memory.input_var is not None and memory.writes:
                if memory.input_var in self.fixed:
                    raise JitError(*self.fixed[memory.input_var])
                self.graph.updates[memory.input_var] = self.whole(memory)
        return self.graph

    def run_now(self) -> list[Array]:
        """Carry out the traced call without compiling it: run the graph, store its updates, and return its outputs."""
        graph = self.graph
        arrays = graph.run(list(map(self._sample, graph.inputs)), self._results_of_calls_run)
        # A result may be a view of an input that is about to be overwritten, so all the results are copied first.
        variables = [*graph.outputs, *graph.updates.values()]
        arrays = [run_on(var.device, lambda xp, x: xp.array(x, order="C"), x) for var, x in zip(variables, arrays)]
        for written_input, array in zip(graph.updates, arrays[len(graph.outputs) :]):
            run_on(written_input.device, set_at, self._samples[written_input], (), array)
        return arrays[: len(graph.outputs)]

    def whole(self, memory: Memory) -> Var:
        """Return the current contents of a whole memory. If it is an input's, they have the shape of that input."""
        shape = (memory.input_var or memory.current).shape
        return self._value(TracedArray(memory, Layout.dense(shape), None))


def _type_of_result(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> tuple[tuple[int, ...], DType]:
    """Return the shape and dtype of an op's result, by the shape rule of its family."""
    shape_rule: Any = primitive.family.shape
    if primitive.family is not families.ELEMENTWISE:
        return shape_rule(primitive, *inputs, **attrs)
    # The element-wise shape rule finds the dtype by running the op on one element, so its answers are worth caching.
    key = primitive, frozen(attrs) if attrs else None, *map(type_key, inputs)
    result_type = _elementwise_types.get(key)
    if result_type is None:
        if len(_elementwise_types) > _MOST_ELEMENTWISE_TYPES:
            _elementwise_types.clear()
        result_type = _elementwise_types[key] = shape_rule(primitive, *inputs, **attrs)
    return result_type


def graph_of(function: Callable[..., Tree], examples: Sequence[Tensor]) -> Graph:
    """Return the graph of `function`, for arguments with the shapes, dtypes and devices of `examples`.

    The function may read no tensors but its arguments, and may not write into those.
    """
    tracer = Tracer()
    inputs = [set_weak_scalar(wrap(array_of(x), x.device), is_weak_scalar(x)) for x in examples]
    for x in inputs:
        tracer.add_argument(array_of(x), x.device, x)
    with outside_trace(), no_grad(), tracer:
        # An enclosing `mg.jit` fails if any `JitError` is created while it traces, even one that is caught. It collects
        # those in a context variable, `JitError.noted`, so an empty context hides this function's errors from it.
        result = contextvars.Context().run(function, *inputs)
    graph = tracer.finish(trees.leaves(result))
    graph.returns_tuple = type(result) is tuple
    if tracer.has_refused or graph.updates or len(graph.inputs) > len(inputs):
        raise JitError("This function reads or changes more than its inputs, so it has no graph of its own.")
    return graph

"""The tracer for a function whose Python has to run on every call. It remembers its answers from call to call.

The function's Python makes *requests* of a tracer: apply this op, make this constant, write into this tensor. An
ordinary `Tracer` answers each by adding to a graph, which is slow. This tracer also keeps each request and its answer
as an *event* in a tree (see `event_tree.py`). So nearly every method here has the same form:

    key = ...                          # all that the answer depends on
    answer = self.look_up(key)         # has an earlier call made the same request at this point?
    if answer is NO_ANSWER:
        answer = super().method(...)   # if not, trace it in the ordinary way
        self.remember(key, answer)     # and add an event to the tree

While a call repeats an earlier one, the tracer is *on the tree*, and builds no graph. At the first request that
differs, it *catches up*: it restores the graph that the events so far would have built, and goes on as an ordinary
tracer. The function's Python cannot tell the difference. `reruns.py` drives the tracer, and runs the compiled code.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.capture.event_tree import AttributeChange, Event, GrowingContainer, TracerSnapshot
from minigrad.core import (
    CPU,
    AbstractArray,
    Array,
    Attrs,
    Device,
    DType,
    Interpreter,
    Node,
    Primitive,
    Tensor,
    outside_trace,
    put_on_tape,
    tick,
    wrap,
)
from minigrad.core.arrays import root_array, to_host
from minigrad.core.slots import (
    array_of,
    is_mapped,
    is_weak_scalar,
    mark_written,
    needs_grad,
    node_of,
    owner_of,
    set_weak_scalar,
    unmapped,
    written_at,
)
from minigrad.graph.cache_key import Identity, frozen
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.layouts import Layout
from minigrad.graph.tracing import Memory, Sources, TracedArray, Tracer

# What `look_up` returns for a request that is not in the tree. None cannot serve, since it is a possible answer.
NO_ANSWER = object()

Site: TypeAlias = tuple[int, tuple[int, ...], DType]  # identifies a constant from call to call; see `RerunTracer`
R = TypeVar("R")


class RerunTracer(Tracer):
    """A tracer that serves many calls, each between `start` and `end`, and keeps their events in a tree.

    A real tensor that the function uses enters the graph in one of two ways. It may be *state*, whose memory the
    compiled code is bound to. Or it may be an argument of the graph, so that the next call can bring another tensor in
    its place. Parameters are state, as is all memory that is written, and so are the tensors in `likely_state`.

    Args:
        likely_state: The tensors that the function will probably use in every call, such as a model's buffers.
        written: The tensors that the function is known to write.
        varying_constants: The sites of the constants whose values have changed between calls, as `state.n / 100` does.
            A *site* is (how many constants the call has made so far, shape, dtype). Such a constant becomes an argument
            of the graph, so that its value does not take a call off the tree. The tracer adds to this set.
    """

    def __init__(self, likely_state: Iterable[Tensor], written: Iterable[Tensor], varying_constants: set[Site]) -> None:
        super().__init__()
        self.calls_schedules_while_tracing = True
        self._likely_state = {id(array_of(x)): array_of(x) for x in likely_state}
        self._written_memory = weakref.WeakValueDictionary[int, Array]()
        self.note_written(written)
        self._varying_constants = varying_constants
        self._latest_constants: dict[Site, bytes] = {}  # for each site that has not varied, its value
        self._attribute_changes: list[AttributeChange] = []
        self._root = self.last_event = Event((), None, self._snapshot())
        self.is_on_tree = True

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        """From here on, treat any tensor that shares memory with one of these as state."""
        roots = [root_array(array_of(x)) for x in tensors]
        self._written_memory.update({id(root): root for root in roots})

    # The start and the end of a call

    def start(self) -> None:
        """Begin a call, at the root of the tree."""
        self.started_at = tick()
        self.last_event = self._root
        self.is_on_tree = True
        # Whether a request that is made now becomes an event.
        self.is_remembering = True
        # Whether the tree holds all of this call so far, so that a later call could repeat it.
        self.is_fully_remembered = True
        # Whether a backward sweep follows from this call's events alone. It does not if the tape has a node from before
        # the call, or a derivative rule of the user's, which may read Python state.
        self.can_skip_sweeps = True
        self.tensors = []
        self.written = {}
        # This call's inputs for the compiled code: the graph's arguments, and the numbers from `from_host`.
        self.arguments: list[Array] = []
        self.host_values: list[float] = []
        # Nodes and ids are new in every call, so events refer to the tape's nodes and leaves by order of appearance.
        self.tape_positions: dict[Node | Tensor, int] = {}
        # By the id of each real array that this call has used, the traced array that stands for it.
        self.traced_by_id: dict[int, TracedArray] = {}
        self._constant_count = 0

    def __exit__(self, *exception: object) -> None:
        # `Tracer.__exit__` is skipped, since it would unmark the written tensors. Here only a failure does that.
        Interpreter.__exit__(self)

    def end(self, has_failed: bool) -> None:
        """Let go of this call's tensors, and put the objects that the tree's branches share back as they were made."""
        if has_failed:  # the compiled code has written nothing, so give the tensors their old write stamps again
            for owner, old_stamp in self.written.items():
                mark_written(owner, date=old_stamp)
        self.arguments, self.written, self.tape_positions, self.traced_by_id = [], {}, {}, {}
        if not self.is_on_tree:
            for holder, name, old, _ in reversed(self._attribute_changes):
                setattr(holder, name, old)
            self._reset_graph()

    def _reset_graph(self) -> None:
        """Start a new, empty graph. The old containers are replaced and not cleared, since snapshots refer to them."""
        self.graph = Graph()
        self.sources = Sources()
        self._attribute_changes = []
        self.state = {}
        self._persistent_memories = {}
        self._producers = {}
        self._samples = {}
        self._results_of_calls_run = {}
        self.known_shapes = {}
        self.dependencies = set()
        self.has_loops = self.has_run_custom_ops = self.makes_assumptions = False

    def _containers(self) -> list[GrowingContainer]:
        """Return the lists and dicts that a snapshot covers. `catch_up` derives the rest of the tracer from them."""
        graph, sources = self.graph, self.sources
        of_graph: list[GrowingContainer] = [graph.inputs, graph.constants, graph.calls]
        of_sources: list[GrowingContainer] = [sources.arguments, sources.state, sources.host]
        return [*of_graph, *of_sources, self.state, self._persistent_memories, self._attribute_changes]

    def _snapshot(self) -> TracerSnapshot:
        containers = self._containers()
        return TracerSnapshot(containers, list(map(len, containers)))

    def catch_up(self) -> None:
        """Leave the tree, and take on the graph that tracing all of this call's events so far would have built."""
        if not self.is_on_tree:
            return
        self.is_on_tree = False
        self._reset_graph()
        self.last_event.snapshot.restore_into(self._containers())
        for holder, name, _, new in self._attribute_changes:
            setattr(holder, name, new)
        self._producers = {var: call for call in self.graph.calls for var in call.outputs}
        self._samples = {var: Layout.dense(var.shape).view(flat) for var, flat in self.sources.state.items()}
        self._samples.update(zip(self.sources.arguments, self.arguments))
        self._samples.update(zip(self.sources.host, map(np.asarray, self.host_values)))

    def stop_remembering(self) -> None:
        """Trace the rest of this call without the tree, since a later call might get other answers from here on."""
        self.catch_up()
        self.is_remembering = False
        self.is_fully_remembered = False

    # Events

    def look_up(self, key: tuple[object, ...]) -> Any:
        """Move to the next event that has this key, and return its answer.

        If there is no such event, catch up and return `NO_ANSWER`. The caller must then work the answer out.
        """
        if self.is_on_tree:
            for event in self.last_event.children:
                if event.key == key:
                    self.last_event = event
                    return event.answer
            self.catch_up()
        return NO_ANSWER

    def remember(self, key: tuple[object, ...], answer: object) -> None:
        """Add an event to the tree, after this call's latest event."""
        if self.is_remembering:
            event = Event(key, answer, self._snapshot())
            self.last_event.children.append(event)
            self.last_event = event

    @contextmanager
    def inside_one_event(self) -> Iterator[None]:
        """Within this block, requests are traced but get no events, since they are parts of one larger event."""
        self.is_remembering = False
        try:
            yield
        except BaseException:
            self.stop_remembering()
            raise
        self.is_remembering = self.is_fully_remembered

    def key_of(self, x: Tensor) -> tuple[object, ...]:
        """Return all of a tensor that an answer can depend on.

        That is its traced array, its tape position, and whether it is a weak scalar, which takes on the dtype of the
        tensor that it meets (see `ops/operands.py`).
        """
        data = array_of(x)
        if type(data) is not TracedArray:
            data = self.traced_by_id.get(id(data)) or self._add_real_tensor(x)
        if not needs_grad(x):
            return data, None, is_weak_scalar(x)
        node = node_of(x)
        position = self.tape_positions.get(node or x)
        if position is None:
            position = self.tape_positions[node or x] = len(self.tape_positions)
            self.can_skip_sweeps &= node is None
        return data, position, is_weak_scalar(x)

    def _add_real_tensor(self, x: Tensor, is_passed: bool = False) -> TracedArray:
        """Handle the event of using a real tensor for the first time in this call, and return its traced array.

        `is_passed` says that the tensor is among the call's arguments. It is then state only if its memory is written.
        """
        data = array_of(x)
        if type(data) is not np.ndarray and isinstance(data, AbstractArray):
            data.refuse()
        is_state = not is_passed and (id(data) in self._likely_state or isinstance(x, Parameter))
        is_state = is_state or id(root_array(data)) in self._written_memory
        key = ("state", id(data)) if is_state else ("argument", data.shape, data.dtype, id(x.device))
        answer = self.look_up(key)
        if answer is NO_ANSWER:
            # The key for state is an id, so the answer keeps the array alive, and no other array can get that id.
            answer = (self._as_state(x), data) if is_state else (self._as_argument(data, x.device), None)
            self.remember(key, answer)
        traced = answer[0]
        if not is_state:
            self.arguments.append(data)
        self.traced_by_id[id(data)] = traced
        return traced

    def pass_in(self, x: Tensor) -> None:
        """Announce a tensor among the call's arguments, before the function runs."""
        if id(array_of(x)) not in self.traced_by_id:
            self._add_real_tensor(x, is_passed=True)

    def _as_state(self, x: Tensor) -> TracedArray:
        traced = self.state[x] = self._add_state(array_of(x), x.device)
        return traced

    def _as_argument(self, data: Array, device: Device) -> TracedArray:
        traced = self.add_argument(data, device)
        # The argument's memory outlives the call, so a write to it must become an update of the graph.
        input_var = traced.memory.input_var = traced.memory.current
        self._persistent_memories[input_var] = traced.memory
        return traced

    def _traced(self, tensor: Tensor) -> TracedArray:
        # `Tracer` calls this whenever it is about to work on the graph, so the graph has to exist.
        self.catch_up()
        data = array_of(tensor)
        if isinstance(data, AbstractArray):
            return super()._traced(tensor)
        if id(data) not in self.traced_by_id:
            self.traced_by_id[id(data)] = self._as_state(tensor)
        return self.traced_by_id[id(data)]

    # Requests that can be remembered. `EagerMode`, in `core/interpreters.py`, says what each of them asks for.

    def __call__(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        """Apply an op. The remembered answer is its traced array or arrays, from which new tensors are made."""
        if not self.is_remembering:
            return super().__call__(primitive, inputs, attrs)
        attrs_key = _key_of_attrs(attrs) if attrs else None
        key = primitive, attrs_key, *map(self.key_of, inputs)
        data = self.look_up(key)
        if data is NO_ANSWER:
            if _is_keyed_by_identity(attrs_key):  # such as a loop's body, which is a new object in every call
                self.stop_remembering()
            out = super().__call__(primitive, inputs, attrs)
            self.remember(key, tuple(map(array_of, out)) if type(out) is tuple else array_of(out))
        elif type(data) is tuple:
            out = tuple(map(self.note_tensor, put_all_on_tape(primitive, inputs, attrs, data)))
        else:
            out = put_on_tape(primitive, inputs, attrs, data)
            self.tensors.append(weakref.ref(out))
        if type(out) is tuple:
            self._number_nodes_of_several(out)
        elif (node := node_of(out)) is not None:
            self.tape_positions[node] = len(self.tape_positions)
        return out

    def _number_nodes_of_several(self, results: tuple[Tensor, ...]) -> None:
        """Give tape positions to the nodes of an op with several results.

        The op's own node belongs to one tensor that bundles the results. Each result has a further node, which picks
        it out of that bundle.
        """
        for picking_node in filter(None, map(node_of, results)):
            for node in (*map(node_of, picking_node.inputs or ()), picking_node):
                if node is not None:
                    self.tape_positions.setdefault(node, len(self.tape_positions))

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        if not self.is_remembering:
            return super().constant(array, dtype, device)
        array = np.array(array, dtype, order="C")
        self._constant_count += 1
        site = self._constant_count, array.shape, dtype
        if site not in self._varying_constants:
            values = array.tobytes()
            if self._latest_constants.get(site, values) != values and device is CPU:
                self._varying_constants.add(site)
            self._latest_constants[site] = values
        varies = site in self._varying_constants and device is CPU
        key = "constant", array.shape, dtype, id(device), None if varies else array.tobytes()
        traced = self.look_up(key)
        if traced is NO_ANSWER:
            traced = self.add_argument(array, device) if varies else array_of(super().constant(array, dtype, device))
            self.remember(key, traced)
        if varies:
            self.arguments.append(array)
        return self.note_tensor(wrap(traced, device))

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        """Get a number from Python, such as a schedule's rate. Even on the tree, each call asks `compute` anew."""
        if not self.is_remembering:
            self.stop_remembering()  # this may be inside a larger event, and a call that skips that would never ask
            return super().from_host(compute, counter, source)
        if source is None:
            counter = None  # with no schedule to consult, the number does not depend on the counter
        key = "host", counter is not None and self.key_of(counter)
        answer = self.look_up(key)
        if answer is NO_ANSWER:
            # The optimizer's steps earlier in this same call have not reached the counter's real memory yet.
            earlier_steps = 0 if counter is None else self._traced(counter).memory.writes
            with self.inside_one_event():
                out = super().from_host(compute, counter, source)
            self.remember(key, (array_of(out), earlier_steps))
            return out
        traced, earlier_steps = answer
        if source is None:
            self.host_values.append(compute(0))
        else:
            callback = self.for_compiled_code(compute, source)
            with outside_trace():
                self.host_values.append(callback(0 if counter is None else int(array_of(counter)) + earlier_steps))
        return self.note_tensor(set_weak_scalar(wrap(traced, CPU), True))

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Write in place. The remembered answer is whether the target's memory outlives the call."""
        key = ("write", *map(self.key_of, (target, values, *indices))) if self.is_remembering else ()
        outlives_the_call = self.look_up(key)
        if outlives_the_call is NO_ANSWER:
            memory = self._traced(target).memory
            with self._noting_changes(memory, "current", "writes"):
                super().write(target, values, indices)
            self.remember(key, memory.input_var is not None)
        elif outlives_the_call:
            self.written.setdefault(owner_of(target), written_at(target))

    def _call_remembered(self, method: Callable[..., R], *tensors: Tensor) -> R:
        """Return `method(self, *tensors)` as an event. The answer must depend on nothing but the events so far."""
        key = (method, *map(self.key_of, tensors)) if self.is_remembering else ()
        answer = self.look_up(key)
        if answer is NO_ANSWER:
            answer = method(self, *tensors)
            self.remember(key, answer)
        return answer

    def lower_bound(self, tensor: Tensor) -> float:
        is_traced = type(array_of(tensor)) is TracedArray
        return self._call_remembered(Tracer.lower_bound, tensor) if is_traced else -np.inf

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        return None if is_mapped(a) or is_mapped(b) else self._call_remembered(Tracer.difference, a, b)

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        """Note that `copy` is a copy of a part of `base`, where eager mode would have given a view of `base`."""
        self._call_remembered(RerunTracer._trace_eager_view, unmapped(copy), unmapped(base))

    def _trace_eager_view(self, copy: Tensor, base: Tensor) -> None:
        with self._noting_changes(self._traced(copy).memory, "eager_view_of"):
            super().note_eager_view(copy, base)

    def _value(self, traced: TracedArray) -> Var:
        with self._noting_changes(traced, "var", "writes"):
            return super()._value(traced)

    @contextmanager
    def _noting_changes(self, holder: Memory | TracedArray, *names: str) -> Iterator[None]:
        """Note how this block changes the attributes `names` of `holder`, for `end` to undo and `catch_up` to redo."""
        before = [getattr(holder, name) for name in names]
        yield
        for name, old in zip(names, before):
            new = getattr(holder, name)
            if new is not old:
                self._attribute_changes.append(AttributeChange(holder, name, old, new))

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        """Do nothing. The function's Python runs on every call, so it calls `read` again by itself."""

    # Requests that cannot be remembered, because what follows them depends on more than the events so far

    def fixed_values(self, tensor: Tensor, action: str, cure: str) -> np.ndarray:
        return to_host(self.sample(tensor))  # the graph will serve only this call, so it may depend on any values

    def sample(self, tensor: Tensor) -> Array:
        self.stop_remembering()
        return super().sample(tensor)

    def note_assumption(self) -> None:
        self.stop_remembering()
        super().note_assumption()

    def note_custom_rule(self) -> None:
        self.can_skip_sweeps = False

    def note_custom_op(self) -> None:
        self.stop_remembering()
        super().note_custom_op()


def _key_of_attrs(attrs: dict[str, object]) -> object:
    """Return an op's attributes, such as its axis, in a form that can be compared between calls."""
    error = attrs.get("error")
    if error is None:
        return frozen(attrs)
    # A check has a function that words its error. That function is a new object in each call, but its code is not.
    function = getattr(error, "func", error)
    return frozen(attrs | {"error": id(getattr(function, "__code__", function))})


def _is_keyed_by_identity(attrs_key: object) -> bool:
    """Return whether any part of the key compares an object by its identity."""
    return type(attrs_key) is Identity or (type(attrs_key) is tuple and any(map(_is_keyed_by_identity, attrs_key)))

"""The tracer for a function whose Python has to run on every call. It remembers its answers: see `event_tree.py`.

While a call repeats an earlier one, this tracer is *following*: it compares each request with the tree of events, and
builds no graph. At the first request that differs it restores a checkpoint, and goes on as an ordinary tracer.
Either way the function's Python sees the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.capture.event_tree import Change, Checkpoint, Container, Event
from minigrad.core import (
    CPU,
    AbstractArray,
    Array,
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
    is_scalar,
    mark_written,
    needs_grad,
    node_of,
    owner_of,
    set_scalar,
    unmapped,
    written_at,
)
from minigrad.graph.cache_key import Identity, frozen
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.layouts import Layout
from minigrad.graph.tracing import Memory, Sources, TracedArray, Tracer

NO_ANSWER: Any = object()


class RerunTracer(Tracer):
    """`steady` are the tensors that the function is likely to find in every call, such as a model's buffers.

    Those are state, which compiled code uses where it lies, and so are parameters and all memory that is written.
    Any other real tensor is an argument of the graph, so the next call may bring another in its place.
    """

    def __init__(self, steady: Iterable[Tensor], written: Iterable[Tensor], varying: set[tuple[Any, ...]]) -> None:
        super().__init__()
        self.asks_at_once = True
        self._steady = {id(array_of(x)): array_of(x) for x in steady}
        self._written_memory = weakref.WeakValueDictionary[int, Array]()
        self.note_written(written)
        self._varying = varying  # the places of the constants that have changed from one call to another
        self._constants: dict[tuple[Any, ...], bytes] = {}  # the latest value at each of the other places
        self._changes: list[Change] = []
        self._root = self.last = Event((), None, self._checkpoint())
        self.is_following = True

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        roots = [root_array(array_of(x)) for x in tensors]
        self._written_memory.update({id(root): root for root in roots})

    # One call

    def start(self) -> None:
        self.started_at, self.last = tick(), self._root
        self.is_following = True
        self.is_remembering = True  # whether a request becomes an event now
        self.is_repeatable = True  # whether all of the call so far is in the tree
        self.has_only_own_nodes = True  # whether every node on the tape comes from one of this call's events
        self.tensors, self.written = [], {}
        self.arguments: list[Array] = []  # this call's values for the graph's arguments
        self.host_values: list[float] = []
        self.tape: dict[Node | Tensor, int] = {}  # the nodes and the leaves, numbered in the order in which they came
        self.real: dict[int, TracedArray] = {}  # by the id of a real array, what stands for it
        self._constant_count = 0

    def __exit__(self, *exception: object) -> None:
        Interpreter.__exit__(self)  # the dates of the writes stay, unless `end` hears of a failure

    def end(self, has_failed: bool) -> None:
        """Let go of this call's tensors, and put the objects that the branches share back as they were made."""
        if has_failed:  # no write has really happened
            for owner, date in self.written.items():
                mark_written(owner, date=date)
        self.arguments, self.written, self.tape, self.real = [], {}, {}, {}
        if not self.is_following:
            for holder, name, old, _ in reversed(self._changes):
                setattr(holder, name, old)
            self._empty()

    def _empty(self) -> None:
        self.graph, self.sources, self._changes = Graph(), Sources(), []
        self.state, self._lasting, self._producers, self._samples, self._outcomes = {}, {}, {}, {}, {}
        self.known_shapes, self.dependencies = {}, set()
        self.has_loops = self.has_run_users_ops = self.makes_assumptions = False

    def _containers(self) -> list[Container]:
        graph, sources = self.graph, self.sources
        of_the_graph: list[Container] = [graph.inputs, graph.constants, graph.calls]
        return [*of_the_graph, sources.arguments, sources.state, sources.host, self.state, self._lasting, self._changes]

    def _checkpoint(self) -> Checkpoint:
        containers = self._containers()
        return Checkpoint(containers, list(map(len, containers)))

    def catch_up(self) -> None:
        """Become the tracer that would have traced all of this call's events so far."""
        if not self.is_following:
            return
        self.is_following = False
        self._empty()
        self.last.checkpoint.restore_into(self._containers())
        for holder, name, _, new in self._changes:
            setattr(holder, name, new)
        self._producers = {var: call for call in self.graph.calls for var in call.outputs}
        self._samples = {var: Layout.dense(var.shape).view(flat) for var, flat in self.sources.state.items()}
        self._samples.update(zip(self.sources.arguments, self.arguments))
        self._samples.update(zip(self.sources.host, map(np.asarray, self.host_values)))

    def stop_remembering(self) -> None:
        """For a request whose answer might differ in a later call, even after the same events."""
        self.catch_up()
        self.is_remembering = False
        self.is_repeatable = False

    # Events

    def follow(self, key: tuple[Any, ...]) -> Any:
        """The remembered answer, or `NO_ANSWER`. Then the tracer has caught up, and must work it out."""
        if self.is_following:
            for event in self.last.next:
                if event.key == key:
                    self.last = event
                    return event.answer
            self.catch_up()
        return NO_ANSWER

    def remember(self, key: tuple[Any, ...], answer: Any) -> None:
        if self.is_remembering:
            event = Event(key, answer, self._checkpoint())
            self.last.next.append(event)
            self.last = event

    @contextmanager
    def inside_one_event(self) -> Iterator[None]:
        """A block whose requests are traced, but get no events of their own."""
        self.is_remembering = False
        try:
            yield
        except BaseException:
            self.stop_remembering()
            raise
        self.is_remembering = self.is_repeatable

    def describe(self, x: Tensor) -> tuple[Any, ...]:
        """All that a request can depend on of a tensor: its value, its place on the tape, and its kind."""
        data = array_of(x)
        if type(data) is not TracedArray:
            data = self.real.get(id(data)) or self._meet(x)
        if not needs_grad(x):
            return data, None, is_scalar(x)
        node = node_of(x)
        place = self.tape.get(node or x)
        if place is None:
            place = self.tape[node or x] = len(self.tape)
            self.has_only_own_nodes &= node is None
        return data, place, is_scalar(x)

    def _meet(self, x: Tensor, is_passed: bool = False) -> TracedArray:
        """The event of finding a real tensor for the first time in this call."""
        data = array_of(x)
        if type(data) is not np.ndarray and isinstance(data, AbstractArray):
            data.refuse()
        is_state = not is_passed and (id(data) in self._steady or isinstance(x, Parameter))
        is_state = is_state or id(root_array(data)) in self._written_memory
        key = ("state", id(data)) if is_state else ("argument", data.shape, data.dtype, id(x.device))
        answer = self.follow(key)
        if answer is NO_ANSWER:
            # An event of the state keeps its array alive, so that no other can get that id.
            answer = (self._as_state(x), data) if is_state else (self._as_argument(data, x.device), None)
            self.remember(key, answer)
        traced = answer[0]
        if not is_state:
            self.arguments.append(data)
        self.real[id(data)] = traced
        return traced

    def pass_in(self, x: Tensor) -> None:
        """Announce a tensor among the call's arguments."""
        if id(array_of(x)) not in self.real:
            self._meet(x, is_passed=True)

    def _as_state(self, x: Tensor) -> TracedArray:
        traced = self.state[x] = self._add_state(array_of(x), x.device)
        return traced

    def _as_argument(self, data: Array, device: Device) -> TracedArray:
        traced = self.add_argument(data, device)
        traced.memory.home = home = traced.memory.current
        self._lasting[home] = traced.memory
        return traced

    def _traced(self, tensor: Tensor) -> TracedArray:
        self.catch_up()
        data = array_of(tensor)
        if isinstance(data, AbstractArray):
            return super()._traced(tensor)
        if id(data) not in self.real:
            self.real[id(data)] = self._as_state(tensor)
        return self.real[id(data)]

    # Requests that can be remembered

    def __call__(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        if not self.is_remembering:
            return super().__call__(primitive, inputs, attrs)
        settings = _settings_of(attrs) if attrs else None
        key = primitive, settings, *map(self.describe, inputs)
        data = self.follow(key)
        if data is NO_ANSWER:
            if _holds_an_object(settings):  # such as a loop's body, which is new in every call
                self.stop_remembering()
            out = super().__call__(primitive, inputs, attrs)
            self.remember(key, tuple(map(array_of, out)) if type(out) is tuple else array_of(out))
        elif type(data) is tuple:
            out = tuple(map(self.made, put_all_on_tape(primitive, inputs, attrs, data)))
        else:
            out = put_on_tape(primitive, inputs, attrs, data)
            self.tensors.append(weakref.ref(out))
        if type(out) is tuple:
            self._number_several(out)
        elif (node := node_of(out)) is not None:
            self.tape[node] = len(self.tape)
        return out

    def _number_several(self, results: tuple[Tensor, ...]) -> None:
        """Each result has a node that picks it from a bundle, and the bundle has the op's node."""
        for node in filter(None, map(node_of, results)):
            for each in (*map(node_of, node.inputs or ()), node):
                if each is not None:
                    self.tape.setdefault(each, len(self.tape))

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        if not self.is_remembering:
            return super().constant(array, dtype, device)
        array = np.array(array, dtype, order="C")
        self._constant_count += 1
        place = self._constant_count, array.shape, dtype
        if place not in self._varying:
            values = array.tobytes()
            if self._constants.get(place, values) != values and device is CPU:
                self._varying.add(place)
            self._constants[place] = values
        varies = place in self._varying and device is CPU
        key = "constant", array.shape, dtype, id(device), None if varies else array.tobytes()
        traced = self.follow(key)
        if traced is NO_ANSWER:
            traced = self.add_argument(array, device) if varies else array_of(super().constant(array, dtype, device))
            self.remember(key, traced)
        if varies:
            self.arguments.append(array)
        return self.made(wrap(traced, device))

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Tensor:
        if not self.is_remembering:
            self.stop_remembering()  # it may be inside a larger event, which could not ask again
            return super().from_host(compute, counter, source)
        if source is None:
            counter = None  # the answer does not depend on it
        key = "host", counter is not None and self.describe(counter)
        answer = self.follow(key)
        if answer is NO_ANSWER:
            earlier = 0 if counter is None else self._traced(counter).memory.writes  # steps in this same call
            with self.inside_one_event():
                out = super().from_host(compute, counter, source)
            self.remember(key, (array_of(out), earlier))
            return out
        traced, earlier = answer
        if source is None:
            self.host_values.append(compute(0))
        else:
            ask = self.for_compiled_code(compute, source)
            with outside_trace():
                self.host_values.append(ask(0 if counter is None else int(array_of(counter)) + earlier))
        return self.made(set_scalar(wrap(traced, CPU), True))

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        key = ("write", *map(self.describe, (target, values, *indices))) if self.is_remembering else ()
        outlives_the_call = self.follow(key)
        if outlives_the_call is NO_ANSWER:
            memory = self._traced(target).memory
            with self._noting_changes(memory, "current", "writes"):
                super().write(target, values, indices)
            self.remember(key, memory.home is not None)
        elif outlives_the_call:
            self.written.setdefault(owner_of(target), written_at(target))

    def _question(self, ask: Callable[..., Any], *tensors: Tensor) -> Any:
        """For a method of `Tracer` whose answer follows from the events so far."""
        key = (ask, *map(self.describe, tensors)) if self.is_remembering else ()
        answer = self.follow(key)
        if answer is NO_ANSWER:
            answer = ask(self, *tensors)
            self.remember(key, answer)
        return answer

    def least(self, tensor: Tensor) -> float:
        is_own = type(array_of(tensor)) is TracedArray
        return self._question(Tracer.least, tensor) if is_own else -np.inf

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        return None if is_mapped(a) or is_mapped(b) else self._question(Tracer.difference, a, b)

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        self._question(RerunTracer._pretend_view, unmapped(copy), unmapped(base))

    def _pretend_view(self, copy: Tensor, base: Tensor) -> None:
        with self._noting_changes(self._traced(copy).memory, "pretends"):
            super().note_eager_view(copy, base)

    def _value(self, traced: TracedArray) -> Var:
        with self._noting_changes(traced, "var", "writes"):
            return super()._value(traced)

    @contextmanager
    def _noting_changes(self, holder: Memory | TracedArray, *names: str) -> Iterator[None]:
        before = [getattr(holder, name) for name in names]
        yield
        for name, old in zip(names, before):
            if (new := getattr(holder, name)) is not old:
                self._changes.append(Change(holder, name, old, new))

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        """Python reads that again in every call."""

    # Requests that cannot

    def fixed_values(self, tensor: Tensor, action: str, cure: str) -> np.ndarray:
        return to_host(self.sample(tensor))  # the graph will serve only this call

    def sample(self, tensor: Tensor) -> Array:
        self.stop_remembering()
        return super().sample(tensor)

    def note_assumption(self) -> None:
        self.stop_remembering()
        super().note_assumption()

    def note_custom_op(self) -> None:
        self.stop_remembering()
        super().note_custom_op()


def _settings_of(attrs: dict[str, Any]) -> Any:
    """An op's attributes as a key. The function that words a check's error is new each time, but its code is not."""
    error = attrs.get("error")
    if error is None:
        return frozen(attrs)
    function = getattr(error, "func", error)
    return frozen(attrs | {"error": id(getattr(function, "__code__", function))})


def _holds_an_object(settings: Any) -> bool:
    return type(settings) is Identity or (type(settings) is tuple and any(map(_holds_an_object, settings)))

"""What a run hands back: its result, which each replay makes anew, and the tensors that outlive it in other ways."""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.pruning import is_dead_end
from minigrad.capture.arguments import NUMBER_TYPES, describe, is_gradients, objects_in, parts, rebuild
from minigrad.capture.proxies import ArgumentProxy
from minigrad.core import Array, Device, Node, Primitive, Tensor, trees, wrap
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of, base_of, is_result, node_of, owner_of, set_values, written_at
from minigrad.graph.graphs import Var
from minigrad.graph.tracing import Memory, Sources, TracedArray, Tracer
from minigrad.guards import trust
from minigrad.ops import families

Logs = list[tuple[list[Any], list[Any]]]  # lists, each with what a call appends to it
NUMBERS = (int, float, np.ndarray, np.generic, ArgumentProxy)  # the results that `for_each` has to turn into tensors


def _no_tape(*args: object) -> Any:
    raise TapeError(
        "A result of mg.jit has no tape behind it.",
        "Call backward() inside the jitted function and return the gradients, or .detach() the result if no gradient "
        "should flow through it.",
    )


# Stands behind a result that needed a gradient, so that backward raises instead of leaving it out.
_COMPILED = Primitive("mg.jit", families.OPAQUE, _no_tape, _no_tape)


def _wrap_with_node(array: Array, device: Device) -> Tensor:
    tensor = wrap(array, device, node := Node(0, _COMPILED, (), [], {}, array))
    node.id = tensor.id
    return tensor


class Result:
    """It holds no traced tensor, so those that are still alive afterwards are held by something else."""

    def __init__(
        self, returned: Any, logs: Logs, tracer: Tracer, arguments: Sequence[Any], outside_trace: Container[int]
    ) -> None:
        self.logs, leaves = [log for log, _ in logs], list[Any]()
        returned = (returned, *(entries for _, entries in logs)) if logs else returned
        self._spec = describe(returned, leaves)
        tensors = [x._tensor if isinstance(x, ArgumentProxy) and x._place is None else x for x in leaves]
        position = {x: i for i, x in enumerate(dict.fromkeys(x for x in tensors if isinstance(x, Tensor)))}
        self.vars = list(map(tracer.value_of, position))
        self.tensors = list(map(weakref.ref, position))
        self.places = [x._place for x in leaves if isinstance(x, ArgumentProxy) and x._place is not None]
        self.has_numbers = any(isinstance(leaf, NUMBERS) for leaf in trees.leaves(returned))

        others = [x for x in leaves if not isinstance(x, (Tensor, ArgumentProxy, np.ndarray, *NUMBER_TYPES))]
        whole = [*objects_in(self._spec), *others]
        self.ints = {x for x in (*whole, *leaves) if type(x) is int}
        self.new_object = next((type(x).__name__ for x in whole if not _lasts(x, outside_trace)), None)

        self._makers = [_maker(leaf, x, position, outside_trace) for leaf, x in zip(leaves, tensors)]
        self._outputs = [(i, _wrap_with_node if x.requires_grad else wrap, x.device) for x, i in position.items()]
        self._is_flat = not logs and type(returned) is tuple and list(map(id, returned)) == list(map(id, position))
        self._is_nothing = returned is None
        self.is_one_tensor = isinstance(returned, Tensor)
        self._argument_ids, self._output_ids = dict[int, int](), dict[int, int]()
        if any(map(is_gradients, parts(self._spec))):
            self._argument_ids = {x.id: i for i, x in enumerate(arguments) if isinstance(x, Tensor)}
            self._output_ids = {x.id: i for x, i in position.items() if x.id > tracer.started_at}

    def wrap(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [wrapper(arrays[i], device) for i, wrapper, device in self._outputs]

    def build(self, outputs: list[Tensor], values: list[Any]) -> Any:
        if self.is_one_tensor:
            return outputs[0]
        if self._is_flat or self._is_nothing:
            return tuple(outputs) if self._is_flat else None
        made = iter([make(outputs, values) for make in self._makers])
        ids = {old: values[i].id for old, i in self._argument_ids.items()}
        ids.update({old: outputs[i].id for old, i in self._output_ids.items()})
        result = rebuild(self._spec, made, lambda old: ids.get(old, old))
        for log, entries in zip(self.logs, result[1:] if self.logs else ()):
            log.extend(entries)
        return result[0] if self.logs else result


def _lasts(value: Any, outside_trace: Container[int]) -> bool:
    """Whether every call could return this very object."""
    is_shared = isinstance(value, type) or type(value).__module__ == "enum" or trust.is_constant(value)
    is_ours = trust.package_of(getattr(value, "__module__", None)) == "minigrad" and hasattr(value, "__code__")
    return is_shared or id(value) in outside_trace or (is_ours and not value.__closure__)


def _maker(leaf: Any, tensor: Any, position: dict[Tensor, int], outside_trace: Container[int]) -> Callable[..., Any]:
    if isinstance(tensor, Tensor):
        i = position[tensor]
        return (lambda outputs, _: outputs[i]) if leaf is tensor else (lambda outputs, _: outputs[i].numpy()[()])
    if isinstance(leaf, ArgumentProxy):
        place = leaf._place
        return lambda _, values: values[place]
    constant, is_new_array = leaf, isinstance(leaf, np.ndarray) and id(leaf) not in outside_trace
    return lambda *_: constant.copy() if is_new_array else constant


class EscapedTensors:
    """The tensors of a run that something still holds. The graph gets an output for the memory of each."""

    def __init__(self, tracer: Tracer) -> None:
        for reference in reversed(tracer.tensors):  # a tape would keep all its inputs alive
            if (x := reference()) is not None and (node := node_of(x)):
                primitive = node.primitive if is_dead_end(node) else _COMPILED
                set_values(x, array_of(x), Node(node.id, primitive, (), [], {}, None), base_of(x))
        x = node = None
        self._tracer = tracer
        self._look()

    def _look(self) -> None:
        self.tensors: dict[Tensor, None] = {}
        for x in map(operator.call, self._tracer.tensors):
            if x is not None and type(data := array_of(x)) is TracedArray and data.memory.tracer is self._tracer:
                self.tensors[x] = None
        self.memories = tuple({array_of(x).memory: None for x in self.tensors})

    def collect_garbage(self, generation: int) -> None:
        """Some may be held only by cycles that nothing else reaches."""
        if self.tensors:
            self.tensors = {}
            gc.collect(generation)
            self._look()

    def outputs(self) -> list[Var]:
        """The values that the graph has to give for them. Views of the state need none."""
        return [self._tracer.whole(memory) for memory in self._computed(self._tracer.sources)]

    def _computed(self, sources: Sources) -> list[Memory]:
        return [memory for memory in self.memories if memory.home not in sources.state]

    def fill(self, arrays: Sequence[Array], sources: Sources, arguments: Sequence[Array]) -> None:
        """Views share memory as in eager mode: with each other, with the state, and with the arguments."""
        whole = dict(zip(self._computed(sources), arrays))
        for x in self.tensors:
            traced, base = array_of(x), base_of(x)
            home, memory = traced.memory.home, None
            if home is not None:
                memory = sources.state[home] if home in sources.state else arguments[sources.arguments.index(home)]
            is_shared = memory is not None and memory.flags.c_contiguous
            data = traced.layout.view(memory if is_shared else whole[traced.memory])
            if node := node_of(x):
                node.output = data
            set_values(x, data, node, base if is_shared or home is None else None)

    def itself(self, returned: Tensor | None, output: Tensor) -> Tensor:
        """A result that is also kept elsewhere is that very tensor, unless it is a view."""
        return (
            returned if returned is not None and returned in self.tensors and owner_of(returned) is returned else output
        )


def with_own_memory(result: Any) -> Any:
    """A plain function's result, with copies of the tensors that a later step could change."""
    if type(result) is Tensor:  # the usual case, which needs no taking apart
        return result.copy() if _may_change(result) else result
    leaves: list[Any] = []
    spec = describe(result, leaves)
    copies = {x: x.copy() for x in leaves if isinstance(x, Tensor) and _may_change(x)}
    return rebuild(spec, (copies.get(x, x) if isinstance(x, Tensor) else x for x in leaves)) if copies else result


def _may_change(x: Tensor) -> bool:
    return owner_of(x) is not x or written_at(x) > 0 or not is_result(x)

"""What a traced call leaves behind: the value that it returns, and the tensors that outlive it in other ways.

A tensor that is made while tracing has no values: it only names a variable of the graph. The values exist once the
compiled code has run, and reach the user in one of two ways. Take this function:

    def step(x):
        hidden = model(x)
        stats.hidden = hidden
        return {"loss": hidden.mean()}

- The loss is returned. A `ResultTemplate` remembers the form of the returned value, here a dict with one tensor, and
  builds a new value of that form from the outputs of each replay.
- `hidden` has *escaped*: `stats` still holds it after the call. `EscapedTensors` finds such tensors by seeing which of
  the tracer's weak references are still alive. It adds an output to the graph for each, and afterwards puts the real
  array into that very tensor object.

A *replay* is a later call that runs only the compiled code, and a *rerun* is one that runs the Python too (see
`__init__.py`). A *proxy* stands for a number or an array among the arguments, or for what Python computes from those.
Its *slot* is its place in the list of such values (see `proxies.py`).
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad.autodiff.pruning import is_dead_end
from minigrad.capture.argument_expressions import SlotValues
from minigrad.capture.arguments import NUMBER_TYPES, Leaf, describe, is_gradients, objects_in, parts, rebuild
from minigrad.capture.proxies import ArgumentProxy
from minigrad.core import Array, Device, Node, Primitive, Tensor, trees, wrap
from minigrad.core.errors import TapeError
from minigrad.core.recipes import set_recipe
from minigrad.core.slots import array_of, base_of, is_result, node_of, owner_of, set_values, written_at
from minigrad.graph.graphs import Var
from minigrad.graph.tracing import Memory, Sources, TracedArray, Tracer
from minigrad.guards import trust
from minigrad.ops import families

# A *log* is a list that the function only appends to. Each log here is paired with the entries that one call appends.
Logs = list[tuple[list[object], list[object]]]
# The results that are not tensors, but that `for_each`, in `batch_loop.py`, turns into tensors in order to stack them.
NUMERIC_RESULTS = (int, float, np.ndarray, np.generic, ArgumentProxy)


def _no_tape(*args: object) -> NoReturn:
    raise TapeError(
        "A result of mg.jit has no tape behind it.",
        "Call backward() inside the jitted function and return the gradients, or .detach() the result if no gradient "
        "should flow through it.",
    )


# A result that needs a gradient gets a node of this op, so that `backward` raises rather than silently stopping there.
_COMPILED = Primitive("mg.jit", families.OPAQUE, _no_tape, _no_tape)


def _wrap_with_node(array: Array, device: Device) -> Tensor:
    node = Node(0, _COMPILED, (), [], {}, array)
    tensor = wrap(array, device, node)
    node.id = tensor.id
    return tensor


class ResultTemplate:
    """The form of what a traced function has returned, from which each replay builds its own result.

    The template holds no traced tensor, so any that is still alive after the call has escaped.

    Args:
        returned: What the function returned while it was traced.
        logs: The lists that it appended to, with the new entries. Each replay appends entries of the same form.
        arguments: The leaves of its arguments.
        preexisting_ids: The ids of the objects that it found rather than made, which a replay may return as they are.

    Attributes:
        vars: The graph's variable for each distinct tensor in the result. These are the first outputs of the graph.
        tensors: A weak reference to each of those tensors.
        slots: Where the values of the proxies in the result are, among the values that `build` gets.
        ints: The ints in the result, any of which may be the id of a tensor.
        has_numbers: Whether the result holds any number or array.
        new_object: The name of the type of an object that the function made and a replay could not, or else None.
    """

    def __init__(
        self, returned: object, logs: Logs, tracer: Tracer, arguments: Sequence[Leaf], preexisting_ids: Container[int]
    ) -> None:
        self.logs = [log for log, _ in logs]
        if logs:  # the new entries are treated as further results
            returned = (returned, *(entries for _, entries in logs))
        leaves: list[Leaf] = []
        self._spec = describe(returned, leaves)

        # A proxy whose value exists only in the graph is computed as a tensor, and turned into an array afterwards.
        as_tensors = [x._tensor if isinstance(x, ArgumentProxy) and x._slot is None else x for x in leaves]
        distinct_tensors = dict.fromkeys(x for x in as_tensors if isinstance(x, Tensor))
        output_index = {x: i for i, x in enumerate(distinct_tensors)}
        self.vars = list(map(tracer.value_of, output_index))
        self.tensors = list(map(weakref.ref, output_index))
        self.slots = [x._slot for x in leaves if isinstance(x, ArgumentProxy) and x._slot is not None]
        self.has_numbers = any(isinstance(leaf, NUMERIC_RESULTS) for leaf in trees.leaves(returned))

        foreign_arrays = [x for x in leaves if not isinstance(x, (Tensor, ArgumentProxy, np.ndarray, *NUMBER_TYPES))]
        objects = [*objects_in(self._spec), *foreign_arrays]
        self.ints = {x for x in (*objects, *leaves) if type(x) is int}
        self.new_object = next((type(x).__name__ for x in objects if not _can_return_again(x, preexisting_ids)), None)

        self._leaf_makers = [_leaf_maker(leaf, x, output_index, preexisting_ids) for leaf, x in zip(leaves, as_tensors)]
        self._outputs = [(i, _wrap_with_node if x.requires_grad else wrap, x.device) for x, i in output_index.items()]

        self.is_one_tensor = isinstance(returned, Tensor)
        # Most results are just tensors in tuples, lists and dicts, and `build` has a quicker way to make those.
        self._arrange = None if logs else _arranger(returned, output_index)

        # A map of gradients is keyed by the ids of tensors, and arguments and outputs have new ids in each call.
        self._argument_at_id: dict[int, int] = {}
        self._output_at_id: dict[int, int] = {}
        if any(map(is_gradients, parts(self._spec))):
            self._argument_at_id = {x.id: i for i, x in enumerate(arguments) if isinstance(x, Tensor)}
            self._output_at_id = {x.id: i for x, i in output_index.items() if x.id > tracer.started_at}

    def wrap(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Return a new tensor for each of `vars`, given the arrays that the compiled code has returned."""
        return [wrapper(arrays[i], device) for i, wrapper, device in self._outputs]

    def build(self, outputs: list[Tensor], values: SlotValues) -> Any:
        """Return the function's result, and append to its logs.

        `outputs` come from `wrap`. `values` are the leaves of the arguments, and then what Python computes from them.
        """
        if self._arrange:
            return self._arrange(outputs)
        leaves = iter([make_leaf(outputs, values) for make_leaf in self._leaf_makers])
        new_ids = {old: values[i].id for old, i in self._argument_at_id.items()}
        new_ids.update({old: outputs[i].id for old, i in self._output_at_id.items()})
        result = rebuild(self._spec, leaves, lambda old: new_ids.get(old, old))
        if not self.logs:
            return result
        for log, entries in zip(self.logs, result[1:]):
            log.extend(entries)
        return result[0]


def _arranger(returned: Any, output_index: dict[Tensor, int]) -> Callable[[list[Tensor]], Any] | None:
    """Return a function that nests a replay's outputs as the tensors in `returned` are nested.

    Return None if `returned` holds anything but tensors, None, tuples, lists and dicts whose keys are strings.
    """
    if isinstance(returned, Tensor):
        return operator.itemgetter(output_index[returned])
    if returned is None:
        return lambda outputs: None
    kind = type(returned)
    if kind not in (tuple, list, dict) or (kind is dict and not all(type(key) is str for key in returned)):
        return None
    items = list(returned.values() if kind is dict else returned)
    arrangers: list[Any] = [_arranger(item, output_index) for item in items]
    if None in arrangers:
        return None
    if len(items) > 1 and all(isinstance(item, Tensor) for item in items):
        pick: Any = operator.itemgetter(*(output_index[item] for item in items))  # it gives a tuple, with no loop
    else:

        def pick(outputs: list[Tensor]) -> tuple[object, ...]:
            return tuple([arrange(outputs) for arrange in arrangers])

    if kind is dict:
        keys = list(returned)
        return lambda outputs: dict(zip(keys, pick(outputs)))
    return pick if kind is tuple else lambda outputs: list(pick(outputs))


def _can_return_again(value: Any, preexisting_ids: Container[int]) -> bool:
    """Return whether every replay may return this very object, because the function has not made it anew."""
    is_shared = isinstance(value, type) or type(value).__module__ == "enum" or trust.is_constant(value)
    is_from_minigrad = trust.package_of(getattr(value, "__module__", None)) == "minigrad"
    is_minigrad_function = is_from_minigrad and hasattr(value, "__code__")
    return is_shared or id(value) in preexisting_ids or (is_minigrad_function and not value.__closure__)


def _leaf_maker(
    leaf: Leaf, as_tensor: object, output_index: dict[Tensor, int], preexisting_ids: Container[int]
) -> Callable[[list[Tensor], SlotValues], object]:
    """Return a function that makes one leaf of the result from the `outputs` and `values` of a replay.

    `as_tensor` is the leaf itself, or the tensor of a proxy whose value exists only in the graph.
    """
    if isinstance(as_tensor, Tensor):
        i = output_index[as_tensor]
        if leaf is as_tensor:
            return lambda outputs, values: outputs[i]
        return lambda outputs, values: outputs[i].numpy()[()]  # `[()]` turns an array with no axes into a number
    if isinstance(leaf, ArgumentProxy):
        slot: Any = leaf._slot
        return lambda outputs, values: values[slot]
    constant = leaf
    is_new_array = isinstance(leaf, np.ndarray) and id(leaf) not in preexisting_ids
    return lambda outputs, values: constant.copy() if is_new_array else constant


class EscapedTensors:
    """The tensors that a tracer has made, and that something still holds after the function has returned.

    Attributes:
        tensors: Those tensors, as the keys of a dict, which keeps their order.
        memories: The distinct `Memory` objects behind them. A tensor and its views share one, and need one output.
    """

    def __init__(self, tracer: Tracer) -> None:
        # A live tensor's node or recipe keeps the tensors that it was computed from alive too. So first cut each live
        # tensor off from those, starting with the newest, which frees the others.
        for reference in reversed(tracer.tensors):
            x = reference()
            if x is None:
                continue
            set_recipe(x, None)
            node = node_of(x)
            if node:
                primitive = node.primitive if is_dead_end(node) else _COMPILED
                set_values(x, array_of(x), Node(node.id, primitive, (), [], {}, None), base_of(x))
        x = node = None  # these two variables must not keep anything alive either
        self._tracer = tracer
        self._find_live_tensors()

    def _find_live_tensors(self) -> None:
        self.tensors: dict[Tensor, None] = {}
        for x in map(operator.call, self._tracer.tensors):
            if x is not None:
                data = array_of(x)
                if type(data) is TracedArray and data.memory.tracer is self._tracer:
                    self.tensors[x] = None
        self.memories = tuple({array_of(x).memory: None for x in self.tensors})

    def collect_garbage(self, generation: int) -> None:
        """Run the garbage collector and look again, since only an unreachable cycle may be holding some tensors."""
        if self.tensors:
            self.tensors = {}
            gc.collect(generation)
            self._find_live_tensors()

    def outputs(self) -> list[Var]:
        """Return the variables that the graph must output for `fill`."""
        return [self._tracer.whole(memory) for memory in self._memories_to_output(self._tracer.sources)]

    def _memories_to_output(self, sources: Sources) -> list[Memory]:
        # A view of the state, such as a row of a parameter, needs no output: it can view the real memory.
        return [memory for memory in self.memories if memory.input_var not in sources.state]

    def fill(self, arrays: Sequence[Array], sources: Sources, arguments: Sequence[Array]) -> None:
        """Give the escaped tensors their values, once the compiled code has run.

        `arrays` are the values of `outputs()`, and `arguments` are the inputs that the code was given. Views end up
        sharing memory as in eager mode: with each other, with the state, and with the arguments.
        """
        computed = dict(zip(self._memories_to_output(sources), arrays))
        for x in self.tensors:
            traced = array_of(x)
            home = traced.memory.input_var  # the graph's input that `x` is a view of, if there is one
            real_memory = None
            if home is not None:
                real_memory = sources.state[home] if home in sources.state else arguments[sources.arguments.index(home)]
            # A traced layout assumes dense memory, so a view of a strided argument has to use the graph's copy.
            views_real_memory = real_memory is not None and real_memory.flags.c_contiguous
            data = traced.layout.view(real_memory if views_real_memory else computed[traced.memory])
            node = node_of(x)
            if node:
                node.output = data
            set_values(x, data, node, base_of(x) if views_real_memory or home is None else None)

    def original_or(self, returned: Tensor | None, output: Tensor) -> Tensor:
        """Return the tensor that the function itself `returned`, if that has escaped and is not a view; else `output`.

        This makes `step(x) is losses[-1]` true for a step that both appends its loss and returns it, as in eager mode.
        """
        if returned is not None and returned in self.tensors and owner_of(returned) is returned:
            return returned
        return output


def with_own_memory(result: Any) -> Any:
    """Return a function's result, with a copy in place of each tensor that a later step could change.

    The results of compiled code always have memory of their own. This gives the same guarantee for a call that has run
    in eager mode or as a rerun, and that returns a parameter, say.
    """
    if type(result) is Tensor:  # the usual case, which needs no taking apart
        return result.copy() if _may_change(result) else result
    leaves: list[Leaf] = []
    spec = describe(result, leaves)
    copies = {x: x.copy() for x in leaves if isinstance(x, Tensor) and _may_change(x)}
    if not copies:
        return result
    return rebuild(spec, (copies.get(x, x) if isinstance(x, Tensor) else x for x in leaves))


def _may_change(x: Tensor) -> bool:
    """Return whether `x` is a view, has been written before, or is not an op's result (a parameter, say)."""
    return owner_of(x) is not x or written_at(x) > 0 or not is_result(x)

"""One recording of a function: how it is made, which calls it fits, and how it is replayed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.capture.arguments import Spec, describe, is_gradients, keys_of, parts, rebuild
from minigrad.capture.foreign_draws import ForeignDraws
from minigrad.capture.guards import Guards
from minigrad.capture.progress import CountingTracer, Progress
from minigrad.capture.proxies import ArgumentProxy
from minigrad.capture.reach import Reach
from minigrad.compiler.backends import make_program
from minigrad.core import CPU, AbstractArray, Node, Primitive, Tensor, trees, wrap
from minigrad.core.arrays import root_array
from minigrad.core.errors import JitError, TapeError
from minigrad.core.slots import array_of, is_result, is_scalar, mark_written, node_of, owner_of, set_result, set_scalar
from minigrad.graph.tracing import Tracer
from minigrad.ops import families

NUMBERS = (int, float, np.ndarray, np.generic, ArgumentProxy)  # the results that `for_each` has to turn into tensors


def _no_tape(*args: object) -> Any:
    raise TapeError(
        "A result of mg.jit has no tape behind it.",
        "Call backward() inside the jitted function and return the gradients, or .detach() the result if no gradient "
        "should flow through it.",
    )


# Stands behind a result that needed a gradient, so that backward raises instead of leaving it out.
_COMPILED = Primitive("mg.jit", families.OPAQUE, _no_tape, _no_tape)


class Recording:
    """`function`, recorded on arguments that `spec` describes.

    A tensor argument is a run-time input unless its position is in `fixed`. Then the recording
    treats it as state and holds for that tensor alone, which is how shared memory stays exact.
    """

    def __init__(
        self, function: Callable[..., Any], spec: Spec, leaves: list[Any], fixed: frozenset[int], progress: Progress
    ) -> None:
        self.progress = progress
        objects = [
            part[-1].value if part[0] == "object" else part[-1]
            for part in parts(spec)
            if part[0] in ("object", "value")
        ]
        reach = Reach(
            [
                (getattr(function, "__name__", type(function).__name__), function),
                *((type(item).__name__, item) for item in objects),
            ]
        )
        tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.fixed = fixed | {i for i, t in tensors.items() if t.requires_grad and t in reach.tensors}
        self.guards = Guards(reach)

        draws = ForeignDraws(reach.generators)
        tracer, seen, returned = self._trace(function, spec, leaves, reach)
        draws.refuse(lambda: self._trace(function, spec, leaves, reach))

        self._results: list[Any] = []
        self._result_spec = describe(returned, self._results)
        outputs = {
            x.tensor if isinstance(x, ArgumentProxy) else x: None
            for x in self._results
            if isinstance(x, (Tensor, ArgumentProxy))
        }
        self.program: Any = make_program(tracer.finish(list(outputs)), tracer.sources)
        self.is_native: bool | None = None  # not known until the first call
        self.guards.settle(tracer.state, tracer.host_sources)

        position = {tensor: i for i, tensor in enumerate(outputs)}
        self._outputs = [(tensor.device, tensor.requires_grad) for tensor in outputs]
        self._results = [_result_maker(leaf, position) for leaf in self._results]
        self._returns_one_tensor = isinstance(returned, Tensor)
        self._returns_tensors = not any(isinstance(leaf, NUMBERS) for leaf in trees.leaves(returned))
        self._has_schedule = bool(tracer.host_sources)
        self._has_gradients = any(map(is_gradients, parts(self._result_spec)))
        self._argument_ids = {tensor.id: i for i, tensor in tensors.items()}
        self._output_ids = {tensor.id: i for tensor, i in position.items() if tensor.id > tracer.started_at}

        self._free = [i for i in tensors if i not in self.fixed]
        self._pins = {(i, array_of): array_of(tensors[i]) for i in self.fixed}
        # Looking an argument up in a map that came from outside depends on which tensor it is.
        self._map_keys = reach.integer_keys.union(*map(keys_of, filter(is_gradients, parts(spec))))
        self._looked_up = self._ids_in_maps(leaves)
        places = {seen[i]: i for i in self._free}
        self._pins.update(
            {(places[x], read): read(tensors[places[x]]) for x, read in tracer.dependencies if x in places}
        )
        self.state = set(tracer.state)
        self._state_owners = {owner_of(tensor) for tensor in self.state}
        self.written_state = {owner for owner in tracer.written if owner in self._state_owners}
        self.written_arguments = [i for i in self._free if tracer.is_written(seen[i])]

    def _trace(
        self, function: Callable[..., Any], spec: Spec, leaves: list[Any], reach: Reach
    ) -> tuple[Tracer, list[Any], Any]:
        tracer = CountingTracer(self.progress, lambda array: id(root_array(array)) in reach.large_arrays)
        seen = [_argument(tracer, leaf, i in self.fixed) for i, leaf in enumerate(leaves)]
        arguments = rebuild(spec, iter(seen))
        layout = describe(arguments, before := [])  # type: ignore[var-annotated]
        try:
            with tracer:
                returned = function(*arguments[0], **arguments[1])
        finally:
            leak = self.guards.undo(tracer.state)
        if leak:
            raise leak
        layout_after = describe(arguments, after := [])  # type: ignore[var-annotated]
        if _skeleton(layout) != _skeleton(layout_after) or not all(map(operator.is_, before, after)):
            raise JitError(
                "The function changes a list or dict among its arguments, which mg.jit cannot repeat on each call.",
                "Return the new values, or update the tensors in it with .assign(value).",
            )
        return tracer, seen, returned

    def misfit(self, leaves: list[Any]) -> str | None:
        """Why this recording cannot serve a call with the same description, if it cannot."""
        for (i, read), value in self._pins.items():
            if read(leaves[i]) is not value:
                return "it depends on which tensor is passed, and gets another"
        if self._map_keys and self._ids_in_maps(leaves) != self._looked_up:
            return "it looks a tensor up by id, and gets another"
        if self.entangled(leaves):
            return "an argument shares memory with a tensor that the function changes"
        changed = self.guards.change()
        return changed and f"{changed} changes"

    def _ids_in_maps(self, leaves: list[Any]) -> dict[int, int]:
        return {i: leaves[i].id for i in self._free if leaves[i].id in self._map_keys}

    def entangled(self, leaves: list[Any]) -> list[int]:
        """The arguments that cannot be treated as memory apart from all the rest."""
        found = []
        for i in self._free:
            tensor = leaves[i]
            if owner_of(tensor) in self.written_state or (tensor in self.state and tensor.requires_grad):
                found.append(i)
        for i in self.written_arguments:
            owner, flags = owner_of(leaves[i]), array_of(leaves[i]).flags
            sharers = [j for j in self._free if owner_of(leaves[j]) is owner]
            is_simple = flags.c_contiguous and getattr(flags, "writeable", True) and node_of(owner) is None
            if len(sharers) > 1 or owner in self._state_owners or not is_simple:
                found += sharers
        return found

    def replay(self, leaves: list[Any]) -> Any:
        arrays = self.program([array_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        self.guards.switch_flags()
        self._date_writes(leaves)
        return self._result_of(arrays, leaves)

    @property
    def can_repeat(self) -> bool:
        """Whether a call leaves nothing for Python to do, or to look at again, before the next."""
        return self._returns_tensors and self.guards.is_steady and hasattr(self.program, "repeat")

    def replay_many(self, leaves: list[Any], stacks: list[np.ndarray], done: np.ndarray) -> Any:
        """`replay` with each row of `stacks` as the first leaves. `done[0]` counts the calls that end."""
        others = [array_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves[len(stacks) :]]
        try:
            return self._result_of(self.program.repeat(stacks, others, done, self._has_schedule), leaves)
        finally:
            if done[0]:
                self._date_writes(leaves)

    def _date_writes(self, leaves: list[Any]) -> None:
        mark_written(*self.written_state)
        for i in self.written_arguments:
            mark_written(leaves[i])

    def _result_of(self, arrays: list[Any], leaves: list[Any]) -> Any:
        outputs = []
        for array, (device, needs_grad) in zip(arrays, self._outputs):
            outputs.append(tensor := wrap(array, device, Node(0, _COMPILED, (), [], {}, array) if needs_grad else None))
            if node := node_of(tensor):
                node.id = tensor.id
        if self._returns_one_tensor:
            return outputs[0]
        made: Iterator[Any] = iter([make(outputs) for make in self._results])
        if not self._has_gradients:
            return rebuild(self._result_spec, made)
        ids = {old: leaves[i].id for old, i in self._argument_ids.items()}
        ids.update({old: outputs[i].id for old, i in self._output_ids.items()})
        return rebuild(self._result_spec, made, lambda old: ids.get(old, old))


def _argument(tracer: Tracer, leaf: Any, is_fixed: bool) -> Any:
    """What the function gets in place of `leaf`."""
    if isinstance(leaf, Tensor) and isinstance(array_of(leaf), AbstractArray):
        array_of(leaf).refuse()
    if isinstance(leaf, float):
        return ArgumentProxy(wrap(tracer.add_argument(leaf, CPU), CPU), is_number=True)
    if not isinstance(leaf, Tensor):
        return ArgumentProxy(wrap(tracer.add_argument(leaf, CPU), CPU), is_number=False)
    if not leaf.requires_grad and not is_fixed:
        # A twin, so that the argument can be told from a global that happens to be the same tensor.
        twin = set_result(set_scalar(wrap(array_of(leaf), leaf.device), is_scalar(leaf)), is_result(leaf))
        twin.id = leaf.id
        leaf = twin
    tracer.add_argument(array_of(leaf), leaf.device, None if is_fixed else leaf)
    return leaf


def _skeleton(spec: Spec) -> list[Any]:
    return [part if part[0] in ("value", "object") else (part[0], len(part)) for part in parts(spec)]


def _result_maker(leaf: Any, position: dict[Tensor, int]) -> Callable[[list[Tensor]], Any]:
    if isinstance(leaf, Tensor):
        return operator.itemgetter(position[leaf])
    if isinstance(leaf, ArgumentProxy):
        i, is_number = position[leaf.tensor], leaf.is_number
        return lambda outputs: outputs[i].item() if is_number else outputs[i].numpy()[()]
    return lambda outputs: leaf.copy()[()] if isinstance(leaf, np.ndarray) else leaf

"""A backward sweep and an optimizer's update, each as one event of a rerun.

Those two make nine in ten of a training step's ops, and none of their Python is the user's own. So a rerun that has
had the same events so far can skip that Python, and take its outcome from the tree.
Each function here returns `NotImplemented` for a call that has to go op by op.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from minigrad.autodiff.backward import gradient_map, gradients_for
from minigrad.autodiff.gradient_maps import Gradients, entries_of
from minigrad.capture.rerun_tracer import NO_ANSWER, RerunTracer
from minigrad.core import Device, Node, Tensor, mode, tick, wrap
from minigrad.core.slots import (
    array_of,
    base_of,
    is_scalar,
    mark_owners_written,
    needs_grad,
    owner_of,
    written_at,
)
from minigrad.graph.purity import Proof
from minigrad.graph.tracing import TracedArray
from minigrad.optim.adaptor import update_and_commit
from minigrad.optim.rule_calls import WHAT_A_STEP_CALLS, Update


class _Result(NamedTuple):
    """How to make one of an event's tensors again."""

    data: TracedArray
    device: Device


class TracerOfSteps(RerunTracer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._proofs: dict[int, tuple[object, Proof]] = {}  # by the id of a config, that its update rule is pure
        self._handlers: dict[object, Callable[..., Any]] = {
            gradient_map: TracerOfSteps._gradient_map,
            gradients_for: TracerOfSteps._gradients_for,
            update_and_commit: TracerOfSteps._update_and_commit,
        }

    def as_one_event(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self._handlers[function](self, *args) if self.is_remembering else NotImplemented
        return function(*args) if result is NotImplemented else result

    def _trace_whole(self, function: Callable[..., Any], *args: Any) -> tuple[Any, dict[int, TracedArray]]:
        """The function's result, and the real arrays that it was the first to meet."""
        known = set(self.real)
        with self.inside_one_event():
            result = function(*args)
        return result, {key: traced for key, traced in self.real.items() if key not in known}

    # Sweeps

    def _gradient_map(self, root: Tensor, seed: Any, keep: Any, retain_graph: bool, create_graph: bool) -> Any:
        if seed is not None or type(keep) is not tuple or keep or create_graph:
            return NotImplemented
        key = "backward", self.describe(root), bool(retain_graph)
        sources = list(self.tape)
        has_forks = len({source.id for source in sources}) < len(sources)
        if has_forks or not self.has_only_own_nodes:
            return NotImplemented

        answer = self.follow(key)
        if answer is NO_ANSWER:
            started_at = tick()
            grads, met = self._trace_whole(gradient_map, root, seed, keep, retain_graph, create_graph)
            entries, place_of = entries_of(grads), {source.id: i for i, source in enumerate(sources)}
            results = self._results(list(entries.values()), started_at, met)
            freed = [i for i, source in enumerate(sources) if isinstance(source, Node) and source.inputs is None]
            self.remember(key, ([place_of.get(leaf_id) for leaf_id in entries], results, freed))
            return grads

        places, results, freed = answer
        for i in freed:
            node: Any = sources[i]
            node.inputs, node.output, node.attrs = None, None, {}
        return Gradients(dict(zip([sources[i].id for i in places], self._make_again(results))))

    def _gradients_for(
        self, inputs: Sequence[Tensor], seeds: Sequence[tuple[Tensor, Tensor]], within: Container[Node | Tensor]
    ) -> Any:
        if mode.grad:  # the derivative goes on the tape
            return NotImplemented
        key = "vjp", len(inputs), *map(self.describe, inputs), *(self.describe(x) for pair in seeds for x in pair)
        if not self.has_only_own_nodes:
            return NotImplemented
        results = self.follow(key)
        if results is not NO_ANSWER:
            return self._make_again(results)
        started_at = tick()
        grads, met = self._trace_whole(gradients_for, inputs, seeds, within)
        self.remember(key, self._results(grads, started_at, met))
        return grads

    def _results(self, tensors: Sequence[Any], started_at: int, met: dict[int, TracedArray]) -> list[_Result]:
        """Only new tensors that stand alone can be made again. And a sweep must have read nothing but its tape."""
        are_new = all(isinstance(x, Tensor) and x.id > started_at and type(array_of(x)) is TracedArray for x in tensors)
        if met or not are_new or any(base_of(x) is not None or needs_grad(x) or is_scalar(x) for x in tensors):
            self.stop_remembering()
            return []
        return [_Result(array_of(x), x.device) for x in tensors]

    def _make_again(self, results: Sequence[_Result]) -> list[Tensor]:
        tensors = [wrap(data, device) for data, device in results]
        self.tensors += map(weakref.ref, tensors)
        return tensors

    # Updates

    def _update_and_commit(self, updates: list[Update], rate: float | Tensor, count: Tensor) -> Any:
        parts: list[Any] = ["update", id(array_of(count)), self.describe(rate) if isinstance(rate, Tensor) else rate]
        config = proof = None
        for update in updates:
            if update.config is not config:
                config, proof = update.config, self._proof_of_purity(update)
            if proof is None or update.present is not None:
                return NotImplemented
            param = update.param
            parts += proof, update.scale, id(update.state), id(param), id(array_of(param)), self.describe(update.grad)
        key = tuple(parts)

        answer = self.follow(key)
        if answer is NO_ANSWER:
            self._trace_update(key, updates, rate, count)
            return None
        owners, met, _ = answer
        self.real.update(met)
        self.written = dict(zip(owners, map(written_at, owners))) | self.written
        mark_owners_written(owners)
        return None

    def _trace_update(self, key: tuple[Any, ...], updates: list[Update], rate: float | Tensor, count: Tensor) -> None:
        targets = [count, *(x for update in updates for x in (update.param, *update.state.values()))]
        arrays = {id(array_of(x)): array_of(x) for x in targets}
        _, met = self._trace_whole(update_and_commit, updates, rate, count)
        if not met.keys() <= arrays.keys():  # the rule has read some other tensor, such as the random generator's state
            self.stop_remembering()
        in_the_key = targets, arrays, [update.state for update in updates]  # they stay alive, so their ids stay theirs
        self.remember(key, (list(map(owner_of, targets)), met, in_the_key))

    def _proof_of_purity(self, update: Update) -> Proof | None:
        """A rule that reads nothing but its arguments and constants has the same ops at every step."""
        config = update.config
        if not update.is_settled:
            return None
        _, proof = self._proofs.get(id(config), (None, None))
        if proof is None or not proof.holds():
            proof = Proof(config, WHAT_A_STEP_CALLS)
            self._proofs[id(config)] = config, proof
        return proof if proof.is_found else None

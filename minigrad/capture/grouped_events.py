"""Lets a rerun treat a whole backward sweep, or an optimizer's whole update, as a single event.

In a *rerun*, a jitted function's Python runs again, and each op is compared with a tree of the events of earlier calls
(see `event_tree.py`). But nine in ten of a training step's ops come from `loss.backward()` and `opt.step(...)`, and
none of the Python in those is the user's own. If all the events so far have been the same, then these two will apply
the same ops again. So the rerun skips their Python altogether, and takes their outcome from the tree:

    input x -> linear -> relu -> ... -> cross_entropy -> "backward" -> "update" -> end

The sweep and the optimizer offer themselves for this by calling `as_one_event` on the current interpreter, which
is the object that handles each op (see `core/interpreters.py`). During a rerun, that is a `GroupingTracer`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from minigrad.autodiff.backward import gradient_map, gradients_for
from minigrad.autodiff.gradient_maps import Gradients, entries_of
from minigrad.capture.rerun_tracer import NO_ANSWER, RerunTracer
from minigrad.core import Device, Node, Tensor, mode, tick, wrap
from minigrad.core.slots import (
    array_of,
    base_of,
    is_weak_scalar,
    mark_owners_written,
    needs_grad,
    owner_of,
    written_at,
)
from minigrad.graph.purity import Proof
from minigrad.graph.tracing import TracedArray
from minigrad.ops.operands import TensorLike
from minigrad.optim.adaptor import update_and_commit
from minigrad.optim.rule_calls import CONFIG_ATTRIBUTES_USED_BY_A_STEP, Update

R = TypeVar("R")


class _SavedGradient(NamedTuple):
    """What a later call needs to make one of a sweep's gradients again."""

    data: TracedArray
    device: Device


class GroupingTracer(RerunTracer):
    """The tracer that reruns use: a `RerunTracer` that also groups sweeps and updates into single events.

    Each handler below takes the arguments of the function that it replaces. It returns `NotImplemented` if that call
    cannot be one event, and the function then runs op by op.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # By the id of an optimizer's config: that config, and the attempt to prove that its update rule is pure.
        self._proofs: dict[int, tuple[object, Proof]] = {}
        self._handlers: dict[object, Callable[..., Any]] = {
            gradient_map: GroupingTracer._gradient_map,
            gradients_for: GroupingTracer._gradients_for,
            update_and_commit: GroupingTracer._update_and_commit,
        }

    def as_one_event(self, function: Callable[..., object], *args: object) -> Any:
        result = self._handlers[function](self, *args) if self.is_remembering else NotImplemented
        return function(*args) if result is NotImplemented else result

    def _trace_as_group(self, function: Callable[..., R], *args: object) -> tuple[R, dict[int, TracedArray]]:
        """Trace `function(*args)` with no events for its ops.

        Return its result, and the entries of `traced_by_id` for the real arrays that it was the first to use.
        """
        known = set(self.traced_by_id)
        with self.inside_one_event():
            result = function(*args)
        return result, {key: traced for key, traced in self.traced_by_id.items() if key not in known}

    # Backward sweeps

    def _gradient_map(
        self, root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
    ) -> Any:
        """Handle `root.backward()`, if it has no option but `retain_graph`."""
        if seed is not None or type(keep) is not tuple or keep or create_graph:
            return NotImplemented
        key = "backward", self.key_of(root), bool(retain_graph)
        # Ids differ from call to call, so the answer refers to nodes and leaves by their positions in this list.
        tape = list(self.tape_positions)
        # A tensor that stands in for another may have its id, and then an id does not identify one position.
        has_shared_ids = len({entry.id for entry in tape}) < len(tape)
        if has_shared_ids or not self.can_skip_sweeps:
            return NotImplemented

        answer = self.look_up(key)
        if answer is NO_ANSWER:
            started_at = tick()
            grads, new_arrays = self._trace_as_group(gradient_map, root, seed, keep, retain_graph, create_graph)
            entries = entries_of(grads)
            position_of_id = {entry.id: i for i, entry in enumerate(tape)}
            leaf_positions: list[Any] = [position_of_id.get(leaf_id) for leaf_id in entries]
            saved = self._save_gradients(list(entries.values()), started_at, new_arrays)
            freed = [i for i, entry in enumerate(tape) if isinstance(entry, Node) and entry.inputs is None]
            self.remember(key, (leaf_positions, saved, freed))
            return grads

        leaf_positions, saved, freed = answer
        for i in freed:  # free the same nodes as the real sweep did
            node: Any = tape[i]
            node.inputs, node.output, node.attrs = None, None, {}
        return Gradients(dict(zip([tape[i].id for i in leaf_positions], self._restore_gradients(saved))))

    def _gradients_for(
        self, inputs: Sequence[Tensor], seeds: Sequence[tuple[Tensor, Tensor]], within: Container[Node | Tensor]
    ) -> Any:
        """Handle the sweep behind `mg.grad` and its kin, which computes a vector-Jacobian product (vjp)."""
        if mode.grad:  # the sweep's own ops go on the tape, and their nodes cannot be made again from the tree
            return NotImplemented
        key = "vjp", len(inputs), *map(self.key_of, inputs), *(self.key_of(x) for pair in seeds for x in pair)
        if not self.can_skip_sweeps:
            return NotImplemented
        saved = self.look_up(key)
        if saved is not NO_ANSWER:
            return self._restore_gradients(saved)
        started_at = tick()
        grads, new_arrays = self._trace_as_group(gradients_for, inputs, seeds, within)
        self.remember(key, self._save_gradients(grads, started_at, new_arrays))
        return grads

    def _save_gradients(
        self, grads: Sequence[Any], started_at: int, new_arrays: dict[int, TracedArray]
    ) -> list[_SavedGradient]:
        """Return what `_restore_gradients` needs, or stop remembering this call if the sweep cannot be skipped later.

        Each gradient must be an ordinary tensor that the sweep has made: not a view, and not on the tape. And the
        sweep must have read nothing but its tape, so `new_arrays` must be empty.
        """
        are_new = all(isinstance(x, Tensor) and x.id > started_at and type(array_of(x)) is TracedArray for x in grads)
        if (
            new_arrays
            or not are_new
            or any(base_of(x) is not None or needs_grad(x) or is_weak_scalar(x) for x in grads)
        ):
            self.stop_remembering()
            return []
        return [_SavedGradient(array_of(x), x.device) for x in grads]

    def _restore_gradients(self, saved: Sequence[_SavedGradient]) -> list[Tensor]:
        tensors = [wrap(data, device) for data, device in saved]
        self.tensors += map(weakref.ref, tensors)
        return tensors

    # Optimizers' updates

    def _update_and_commit(self, updates: list[Update], rate: float | Tensor, count: Tensor) -> Any:
        """Handle the part of an optimizer's step that computes and writes the new parameters and optimizer state."""
        key_parts: list[Any] = ["update", id(array_of(count)), self.key_of(rate) if isinstance(rate, Tensor) else rate]
        config = proof = None
        for update in updates:
            if update.config is not config:
                config = update.config
                proof = self._proof_of_purity(update)
            if proof is None or update.present is not None:  # with `present`, a branch decides if there is a gradient
                return NotImplemented
            param = update.param
            key_parts += proof, update.scale, id(update.state), id(param), id(array_of(param)), self.key_of(update.grad)
        key = tuple(key_parts)

        answer = self.look_up(key)
        if answer is NO_ANSWER:
            self._trace_update(key, updates, rate, count)
            return None
        # Do the bookkeeping that the skipped writes would have done. For each tensor, `written` keeps the date that
        # `written_at` gave before this call first wrote into it, so its existing entries win.
        owners, new_arrays, _ = answer
        self.traced_by_id.update(new_arrays)
        self.written = dict(zip(owners, map(written_at, owners))) | self.written
        mark_owners_written(owners)
        return None

    def _trace_update(
        self, key: tuple[object, ...], updates: list[Update], rate: float | Tensor, count: Tensor
    ) -> None:
        targets = [count, *(x for update in updates for x in (update.param, *update.state.values()))]
        arrays = {id(array_of(x)): array_of(x) for x in targets}
        _, new_arrays = self._trace_as_group(update_and_commit, updates, rate, count)
        if not new_arrays.keys() <= arrays.keys():
            # The update rule has read a tensor that the key does not cover, such as the random generator's state.
            self.stop_remembering()
        # The key holds the ids of these objects. The event keeps them alive, so that no others can get the same ids.
        kept_alive = targets, arrays, [update.state for update in updates]
        self.remember(key, (list(map(owner_of, targets)), new_arrays, kept_alive))

    def _proof_of_purity(self, update: Update) -> Proof | None:
        """Return a proof that the update rule reads only its arguments and constants, or None if there is no proof.

        Such an update rule applies the same ops at every step, which is what allows its Python to be skipped.
        """
        config = update.config
        if not update.is_same_config:  # the config may be replaced before the next step, so a proof would not pay
            return None
        _, proof = self._proofs.get(id(config), (None, None))
        if proof is None or not proof.holds():
            proof = Proof(config, CONFIG_ATTRIBUTES_USED_BY_A_STEP)
            self._proofs[id(config)] = config, proof
        return proof if proof.is_proved else None

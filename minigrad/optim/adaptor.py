"""An optimizer's step: everything about it except the update rule, which is the maths for one tensor."""

from __future__ import annotations

from typing import Any, Self, TypeVar

from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.gradient_maps import id_of
from minigrad.autodiff.models import Model, StackedParameter, named_parameters
from minigrad.core import Tensor, current, host_only, no_grad
from minigrad.core.kernel_registry import kernel_for
from minigrad.core.slots import array_of
from minigrad.ops.writes import write_all
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.ensemble_updates import StackedUpdate
from minigrad.optim.groups import Group, Selector, assign_groups
from minigrad.optim.matching import Matched, match_gradients
from minigrad.optim.rates import Rate, refuse_to_lose_gradient
from minigrad.optim.rates_and_limits import rate_and_clipped
from minigrad.optim.rule_calls import Update, assignments_of
from minigrad.optim.state import OptimizerState

M = TypeVar("M", bound=Model)
_FLUSH_EVERY = 64  # steps


class OptimizerAdaptor(OptimizerState):
    """Applies a rule to every parameter of a model, and keeps the rule's state by parameter id.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> optim.SGDConfig().init().step(0.1, [w], (2 * w).backward())
    [tensor(0.8, requires_grad=True)]
    """

    def add_group(self, selector: Selector, config: BaseRule | None = None, lr_scale: float = 1.0) -> Self:
        """Give some parameters their own rule or rate, and return the optimizer.

        `selector` is a glob on the path, such as `"*.bias"`, or a function of `(path, parameter)`.
        The last group that matches wins, and a step raises if one matches nothing.
        """
        host_only("adding a group", "Add it outside the function.")
        self._groups = (*self._groups, Group(selector, config, lr_scale))
        return self

    def step(self, lr: Rate, model: M, grads: AnyGradients | M) -> M:
        """Update `model` (a module, or a list or dict of leaves) in place, and return it.

        `lr` is a number, a scalar tensor, or a function of the step number; for an `nn.Ensemble`, it may hold
        one rate for each member. A parameter that is frozen or has no gradient is left alone, state and all.
        If this raises, nothing has changed.
        """
        self._step(lr, model, grads)
        return model

    @no_grad()
    def _step(self, lr: Rate, model: Model, grads: Any, ascend: bool = False) -> list[Tensor]:
        # 1. Find the parameters, and the groups that have a rule or a rate of their own.
        parameters, groups = named_parameters(model), assign_groups(self._groups, model)

        # 2. Take each parameter's gradient by its id, through a `GradAdaptor`.
        matched = match_gradients(model, grads, parameters)
        refuse_to_lose_gradient("An optimizer's step", *matched.grads.values())
        found = {path: -grad for path, grad in matched.grads.items()} if ascend else matched.grads

        # 3. Ask for this step's rate, and clip the gradients.
        rate, clipped = rate_and_clipped(self, lr, matched.params, found, groups)

        # 4. Let the update rule work out the new values. 5. Commit all of them, or after an error none.
        updates = self._updates(matched, clipped, groups)
        both_at_once = kernel_for(assignments_of, "numpy")
        if not (both_at_once and both_at_once(updates, rate, self._count, self._notes)):
            current().as_one_event(update_and_commit, updates, rate, self._count)
        self._latest_rate.set(rate)
        return list(matched.params.values())

    def _updates(self, matched: Matched, grads: dict[str, Tensor], groups: dict[int, Group]) -> list[Update]:
        """For each parameter, all that its update rule needs. Its state is made at its first step."""
        stack, updates = current(), []
        stack.changing(self)
        # Now and then, tiny numbers in the state become zero. Compiled code cannot read the count, and does it always.
        flush = not stack.values_known or int(array_of(self._count)) % _FLUSH_EVERY == _FLUSH_EVERY - 1
        for path, param in matched.params.items():
            stack.depends_on(param, id_of)
            group = groups.get(param.id)
            config = (group and group.config) or self.config
            scale = group.lr_scale if group else 1.0
            memory = self._memories.claim(param.id)
            is_settled = memory is None or memory.config is config
            state = self._state_of(path, param, config)
            kind = StackedUpdate if type(param) is StackedParameter else Update  # an ensemble's members lie stacked
            present = matched.flags.get(path)
            updates.append(kind(config, scale, path, param, grads[path], state, flush, is_settled, present))
        return updates


def update_and_commit(updates: list[Update], rate: float | Tensor, count: Tensor) -> None:
    """Stages 4 and 5. Every new value is worked out before the first is written."""
    assignments = assignments_of(updates, rate)
    write_all([*assignments, (count, count + 1)])

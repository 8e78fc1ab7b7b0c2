"""An optimizer's step. The maths for one tensor is the update rule of a config; this file does all the rest.

`current()` is whatever runs the ops: eager mode, or `mg.jit` while it traces a function in order to compile it. Its
`note_changing`, `depends_on` and `as_one_event` only inform such tools: skip them on a first reading.
"""

from __future__ import annotations

from typing import Any, TypeVar

from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.gradient_maps import id_of
from minigrad.autodiff.models import Model, StackedParameter, named_parameters
from minigrad.core import Tensor, current, no_grad
from minigrad.core.kernel_registry import kernel_for
from minigrad.ops.writes import write_all
from minigrad.optim.ensemble_updates import StackedUpdate
from minigrad.optim.groups import Group, assign_groups
from minigrad.optim.matching import Matched, match_gradients
from minigrad.optim.rates import Rate, refuse_to_lose_gradient
from minigrad.optim.rates_and_limits import rate_and_clipped
from minigrad.optim.rule_calls import Update, assignments_of
from minigrad.optim.state import OptimizerState
from minigrad.porting.hooks import advised

M = TypeVar("M", bound=Model)


class OptimizerAdaptor(OptimizerState):
    """The optimizer that `config.init()` returns. It applies the config's update rule to each parameter of a model.

    Args:
        config: The hyperparameters and the update rule, such as an `optim.SGDConfig`.

    Examples:
        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> optim.SGDConfig().init().step(0.1, [w], (2 * w).backward())
        [tensor(0.8, requires_grad=True)]
    """

    @advised  # PyTorch's `step()` has no arguments, so the error for that call says what to write
    def step(self, lr: Rate, model: M, grads: AnyGradients | M) -> M:
        """Update `model` (a module, or a list or dict of leaf tensors) in place from `grads`, and return the model.

        The learning rate `lr` is a number, a scalar tensor, or a function of the step number. For an `nn.Ensemble`,
        it may hold one rate for each member. A parameter that is frozen or has no gradient is left alone, and so is
        its state, such as its momentum. `grads` may also be nested like the model. On an error, nothing has changed.
        """
        self._step(lr, model, grads)
        return model

    @no_grad()
    def _step(self, lr: Rate, model: Model, grads: Any, ascend: bool = False) -> list[Tensor]:
        """Take one step, uphill if `ascend` is set, and return the parameters that it updated."""
        # 1. Find the parameters, and the groups that have a config or a learning rate of their own.
        parameters = named_parameters(model)
        groups = assign_groups(self._groups, model)

        # 2. Look up each parameter's gradient by the parameter's id.
        matched = match_gradients(model, grads, parameters)
        # No derivative can pass through a step's writes, so this raises if `mg.grad` is trying to take one.
        refuse_to_lose_gradient("An optimizer's step", *matched.grads.values())
        signed_grads = {path: -grad for path, grad in matched.grads.items()} if ascend else matched.grads

        # 3. Work out this step's learning rate, and clip the gradients.
        rate, clipped = rate_and_clipped(self, lr, matched.params, signed_grads, groups)

        # 4. Let the update rule work out the new values. 5. Write all of them, or none if there was an error.
        # A NumPy kernel does both stages faster, but it may be missing or decline. `update_and_commit` always works.
        updates = self._updates(matched, clipped, groups)
        kernel = kernel_for(assignments_of, "numpy")
        if not (kernel and kernel(updates, rate, self._count, self._kernel_cache)):
            current().as_one_event(update_and_commit, updates, rate, self._count)
        self._latest_rate.set(rate)
        return list(matched.params.values())

    def _updates(self, matched: Matched, grads: dict[str, Tensor], groups: dict[int, Group]) -> list[Update]:
        """Gather what the update rule needs for each parameter. A parameter's state is created at its first step."""
        interpreter = current()
        interpreter.note_changing(self)
        flush = self._is_time_to_flush()  # now and then, tiny values in the state are set to zero, for speed
        updates = []
        for path, param in matched.params.items():
            interpreter.depends_on(param, id_of)
            group = groups.get(param.id)
            config = (group and group.config) or self.config
            scale = group.lr_scale if group else 1.0
            # This finds the state even if the model has been copied. Before the parameter's first step, it is None.
            entry = self._state_table.claim(param.id)
            is_same_config = entry is None or entry.config is config  # if so, tracing its update rule for reuse pays
            state = self._state_of(path, param, config)
            # A parameter of an `nn.Ensemble` stacks the values of all its members, which are updated separately.
            kind = StackedUpdate if type(param) is StackedParameter else Update
            # If only one branch of a compiled `cond` gives a gradient, this bool tensor says whether it did.
            present = matched.present_flags.get(path)
            updates.append(kind(config, scale, path, param, grads[path], state, flush, is_same_config, present))
        return updates


def update_and_commit(updates: list[Update], rate: float | Tensor, count: Tensor) -> None:
    """Do stages 4 and 5 of a step, and count the step. Every new value is worked out before the first is written."""
    assignments = assignments_of(updates, rate)
    write_all([*assignments, (count, count + 1)])

"""Stage 3 of an optimizer's step: working out the learning rate, and clipping the gradients.

A "limit" is a `GradientClippingConfig`. The two jobs are done together because both depend on whether the model is an
`nn.Ensemble`, in which each member may have a rate and a limit of its own.
"""

from __future__ import annotations

from minigrad.autodiff.models import StackedParameter
from minigrad.core import Tensor
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.clipping import clip_all
from minigrad.optim.ensemble_updates import clip_members, require_members
from minigrad.optim.groups import Group
from minigrad.optim.rates import Rate, rate_at, rates_at
from minigrad.optim.state import OptimizerState


def rate_and_clipped(
    optimizer: OptimizerState, lr: Rate, params: dict[str, Tensor], grads: dict[str, Tensor], groups: dict[int, Group]
) -> tuple[float | Tensor, dict[str, Tensor]]:
    """Return this step's learning rate, and the clipped gradients by path.

    `params` and `grads` are by path, and `groups` is by parameter id. The rate is a vector if each member of an
    ensemble has its own.
    """
    root = optimizer.config  # the config of every parameter whose group does not have one
    count = optimizer._count
    attach = optimizer._schedule_state.attach  # gives a schedule any state that was loaded from a checkpoint
    group_configs: dict[str, BaseRule] = {}  # by path
    if groups:
        for path, param in params.items():
            group = groups.get(param.id)
            if group and group.config:
                group_configs[path] = group.config

    # The usual case has nothing to do with ensembles: no config comes from `per_member`, which gives each member a
    # config of its own, and no parameter is a `StackedParameter`, which holds one row for each member.
    has_member_configs = root._member_configs or (
        group_configs and any(group.config and group.config._member_configs for group in optimizer._groups)
    )
    if params and not has_member_configs and StackedParameter not in map(type, params.values()):
        rate = rate_at(lr, count, attach)
        limits = {path: config.grad_clipping for path, config in group_configs.items() if config.grad_clipping}
        if root.grad_clipping or limits:
            return rate, clip_all(root.grad_clipping, limits, grads)
        return rate, grads

    # Whatever is given for each member must have as many entries as the parameter's ensemble has members.
    rates = rates_at(lr, count, attach)
    for path, param in params.items():
        if member_configs := group_configs.get(path, root)._member_configs:
            require_members(len(member_configs), "per_member", path, param)
        if isinstance(rates, Tensor) and rates.ndim:
            require_members(len(rates), "lr", path, param)
    return rates, clip_members(root, group_configs, params, grads)

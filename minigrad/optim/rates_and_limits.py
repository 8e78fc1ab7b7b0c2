"""A step's rate and its clipped gradients. In an ensemble, each member may have a rate and a limit of its own."""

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
    root, count, meet = optimizer.config, optimizer._count, optimizer._schedule_state.meet
    own: dict[str, BaseRule] = {}  # the configs of the parameters whose group has one
    if groups:
        own = {path: group.config for path, p in params.items() if (group := groups.get(p.id)) and group.config}

    is_per_member = root._members or (
        own and any(group.config and group.config._members for group in optimizer._groups)
    )
    if params and not is_per_member and StackedParameter not in map(type, params.values()):
        rate = rate_at(lr, count, meet)
        limits = {path: config.grad_clipping for path, config in own.items() if config.grad_clipping}
        return rate, clip_all(root.grad_clipping, limits, grads) if root.grad_clipping or limits else grads

    rates = rates_at(lr, count, meet)
    for path, param in params.items():
        if configs := own.get(path, root)._members:
            require_members(len(configs), "per_member", path, param)
        if isinstance(rates, Tensor) and rates.ndim:
            require_members(len(rates), "lr", path, param)
    return rates, clip_members(root, own, params, grads)

"""Stepping an ensemble: what is done for one model, mapped over the members."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.models import count_members
from minigrad.core import Tensor, float64, no_grad, trees
from minigrad.core.errors import JitError, ShapeError, TapeError
from minigrad.core.slots import is_scalar, set_name, set_scalar
from minigrad.ops.creation import zeros_like
from minigrad.ops.joining import concatenate, stack
from minigrad.ops.operands import as_tensor
from minigrad.ops.views import alias, broadcast_to
from minigrad.optim.base_rule import BaseRule, State
from minigrad.optim.clipping import clip_all
from minigrad.optim.rule_calls import Update, fresh_state
from minigrad.optim.validation import ConfigError
from minigrad.transforms.batching import vmap


def require_members(count: int, what: str, path: str, param: Tensor) -> None:
    """`what` has `count` entries, and must have one for each member that `param` holds."""
    if not (size := count_members(param)):
        raise ConfigError(
            f"{what} is for the {count} members of an ensemble, but '{path}' is not in an nn.Ensemble.",
            "Step what is outside an ensemble with an optimizer of its own, with one config and one rate.",
        )
    if size != count:
        raise ConfigError(
            f"{what} is for {count} members, but the ensemble of '{path}' has {size}.", "Give one for each member."
        )


class _NotZero(Tensor):
    """A number that differs from member to member and is 0 for none, so that `if self.momentum:` has an answer."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return True


def over_members(function: Callable[..., Any], settings: Sequence[Any], stacks: list[Tensor]) -> list[Tensor]:
    """`function(a member's settings, its rows of the stacks)` for all members, stacked. Settings are trees.

    Floats that differ are mapped over. Code may branch on anything else, and on a float being 0, so members that
    differ in those are mapped apart.
    """
    if all(each is settings[0] for each in settings):
        return vmap(lambda rows: function(settings[0], rows))(stacks)
    flat = [trees.flatten(each) for each in settings]
    branches = [(structure, list(map(_branch_on, leaves))) for leaves, structure in flat]
    teams: dict[int, list[int]] = {}
    for member, branch in enumerate(branches):
        teams.setdefault(branches.index(branch), []).append(member)

    def run(team: list[int], stacks: list[Tensor]) -> list[Tensor]:
        (leaves, structure), columns = flat[team[0]], enumerate(zip(*(flat[member][0] for member in team)))
        differing = {i: column for i, column in columns if isinstance(column[0], float) and len(set(column)) > 1}

        def run_one(numbers: dict[int, Tensor], rows: list[Tensor]) -> Any:
            for number in numbers.values():
                set_scalar(number, True).__class__ = _NotZero
            return function(trees.unflatten(structure, (numbers.get(i, x) for i, x in enumerate(leaves))), rows)

        return vmap(run_one)({i: as_tensor(x, float64, stacks[0].device) for i, x in differing.items()}, stacks)

    if len(teams) == 1:
        return run(teams[0], stacks)
    results = [run(team, [x[np.array(team)] for x in stacks]) for team in teams.values()]
    order = np.argsort(np.concatenate(list(teams.values())))
    return [concatenate(parts)[order] for parts in zip(*results)]


def _branch_on(leaf: Any) -> Any:
    if isinstance(leaf, float):
        return float, leaf == 0
    return (type(leaf), leaf) if isinstance(leaf, (int, str, frozenset)) else id(leaf)


def clip_members(
    root: BaseRule, configs: Mapping[str, BaseRule], params: Mapping[str, Tensor], grads: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`clip_all` for each member, and once more for what is in no ensemble. `configs` are the groups', by path."""

    def limits(config: BaseRule, path: str) -> list[Any]:
        found = [each.grad_clipping for each in config._members or [config]]
        if len(set(found)) == 1:
            return found[:1] * (count_members(params[path]) or 1)
        require_members(len(found), "per_member's grad_clipping", path, params[path])
        return found

    def clip_one(settings: Any, rows: list[Tensor]) -> list[Tensor]:
        return list(clip_all(settings[0], dict(zip(paths, settings[1:])), dict(zip(paths, rows))).values())

    clipped = dict(grads)
    for size in dict.fromkeys(map(count_members, params.values())):
        paths = [path for path, param in params.items() if count_members(param) == size]
        own = [limits(configs[path], path) if path in configs else [None] * (size or 1) for path in paths]
        settings, stacks = list(zip(limits(root, paths[0]), *own)), [grads[path] for path in paths]
        if any(map(any, settings)):
            settings = settings[:1] if len(set(settings)) == 1 else settings
            clipped.update(
                zip(paths, over_members(clip_one, settings, stacks) if size else clip_one(settings[0], stacks))
            )
    return clipped


class StackedState(dict[str, Tensor]):
    """The members' states, stacked. An entry is marked as a scalar if it is one in each member."""

    names: list[frozenset[str]]  # the entries that each member uses: SGD without momentum has no velocity

    def restart_unused(self, name: str, fresh: Tensor) -> None:
        """At a change of config, a member that had no use for an entry starts it afresh."""
        if unused := [member for member, names in enumerate(self.names) if name not in names]:
            alias(self[name])[unused] = alias(fresh)[unused]


@no_grad()
def first_state(config: BaseRule, path: str, param: Tensor) -> State:
    """`fresh_state`, of each member if `param` is in an ensemble."""
    if config._members:
        require_members(len(config._members), "per_member", path, param)
    if not (size := count_members(param)):
        return fresh_state(config, path, param)
    states = [fresh_state(each, path, param[i]) for i, each in enumerate(config._members or [config] * size)]
    stacked = StackedState()
    stacked.names = [frozenset(state) for state in states]
    for name, like in {name: tensor for state in states for name, tensor in state.items()}.items():
        rows = [state[name] if name in state else zeros_like(like) for state in states]
        if not all(row.shape == like.shape and row.dtype == like.dtype for row in rows):
            problem = f"The state '{name}' of '{path}' differs in shape or dtype from member to member."
            raise ShapeError(problem, "Give all the same value of the field that it depends on.")
        tensor = Tensor(stack([alias(row) for row in rows]))
        stacked[name] = set_scalar(set_name(tensor, f"{path}.{name}"), is_scalar(like))
    return stacked


class StackedUpdate(Update):
    """The update of a parameter of an ensemble. Its `lr` has a rate for each member."""

    def assignments(self, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
        targets, rates = [self.param, *self.state.values()], broadcast_to(as_tensor(rate, float64), len(self.param))
        return list(zip(targets, self.new_values(rates.to(self.param.device) * self.scale, self.grad, *targets)))

    def new_values(self, lr: Tensor, grad: Tensor, *targets: Tensor) -> list[Tensor]:
        def update_one(settings: tuple[BaseRule, frozenset[str]], rows: list[Tensor]) -> list[Tensor]:
            (config, names), (lr, grad, param, *rest) = settings, rows
            state = {name: set_scalar(x, is_scalar(like)) for name, x, like in zip(self.state, rest, targets[1:])}
            used = {name: x for name, x in state.items() if name in names}
            lone = Update(*self)._replace(config=config, state=used)
            param, *rest = lone.new_values(set_scalar(lr, True), grad, param, *used.values())
            return [param, *(state | dict(zip(used, rest))).values()]

        assert isinstance(self.state, StackedState)
        settings = list(zip(self.config._members or [self.config], self.state.names))
        try:
            return over_members(update_one, settings, [alias(x) for x in (lr, grad, *targets)])
        except (TapeError, JitError) as error:
            error.add_note(
                f"{type(settings[0][0]).__name__}.update runs for all the members of the ensemble at once, so lr and "
                "the fields that differ among them are tensors. Use mg.where for `if`, and mg.sqrt for math.sqrt."
            )
            raise

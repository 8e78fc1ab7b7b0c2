"""An optimizer's step for an `nn.Ensemble`: what is done for one model, done for all the members at once by `vmap`.

An ensemble's members are models of one architecture. Each of its parameters is "stacked": three `nn.Linear(4, 2)` have
one weight of shape (3, 2, 4), whose "row" i belongs to member i. Gradients and state are stacked in the same way.
Clipping and the update rule must see one member at a time, or else a norm, for example, would mix the members.

`optim.per_member` may also give each member its own hyperparameters. `over_members` handles that, and the rest of the
file applies it to clipping (`clip_members`) and to the update rule (`StackedUpdate`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from minigrad.autodiff.models import count_members
from minigrad.core import Tensor, float64, no_grad, trees
from minigrad.core.errors import JitError, ShapeError, TapeError
from minigrad.core.slots import is_weak_scalar, set_name, set_weak_scalar
from minigrad.ops.creation import zeros_like
from minigrad.ops.joining import concatenate, stack
from minigrad.ops.operands import as_tensor
from minigrad.ops.views import alias, broadcast_to
from minigrad.optim.base_rule import BaseRule, State
from minigrad.optim.clipping import GradientClippingConfig, clip_all
from minigrad.optim.rule_calls import Update, call_init_state
from minigrad.optim.validation import ConfigError
from minigrad.transforms.batching import vmap


def require_members(count: int, what: str, path: str, param: Tensor) -> None:
    """Raise unless `param` is in an ensemble of `count` members. `what` names what has `count` entries."""
    size = count_members(param)
    if not size:
        raise ConfigError(
            f"{what} is for the {count} members of an ensemble, but '{path}' is not in an nn.Ensemble.",
            "Step what is outside an ensemble with an optimizer of its own, with one config and one rate.",
        )
    if size != count:
        raise ConfigError(
            f"{what} is for {count} members, but the ensemble of '{path}' has {size}.", "Give one for each member."
        )


class _NotZero(Tensor):
    """A hyperparameter that differs from member to member, and is 0 for none of them.

    Inside `vmap`, an ordinary tensor cannot be tested with `if`. This class is always true, so that an update rule can
    still ask `if self.momentum:`.
    """

    __slots__ = ()

    def __bool__(self) -> bool:
        return True


def over_members(
    function: Callable[..., list[Tensor]], settings: Sequence[object], stacks: list[Tensor]
) -> list[Tensor]:
    """Call `function(a member's settings, its rows of the stacks)` for every member, and stack the results.

    `settings` has an entry for each member, or a single entry for all. An entry is a tree (nested containers), such as
    a config. Floats that differ among the members become tensors that `vmap` maps over. But `function` may branch on
    any other setting, and on whether a float is 0, so members that differ in those ways cannot share one `vmap`. They
    are split into groups that can. For example, the momenta (0, 0.8, 0.9) make one group of member 0, and another of
    members 1 and 2.
    """
    if all(each is settings[0] for each in settings):
        return vmap(lambda rows: function(settings[0], rows))(stacks)
    flat = [trees.flatten(each) for each in settings]
    branch_keys = [(structure, list(map(_branch_key, leaves))) for leaves, structure in flat]
    groups: dict[int, list[int]] = {}  # the members of each group, by its first member
    for member, key in enumerate(branch_keys):
        groups.setdefault(branch_keys.index(key), []).append(member)

    def run_group(members: list[int], stacks: list[Tensor]) -> list[Tensor]:
        leaves, structure = flat[members[0]]
        # A column holds every member's value of one leaf of the settings.
        columns = zip(*(flat[member][0] for member in members))
        differing = {
            i: as_tensor(column, float64, stacks[0].device)
            for i, column in enumerate(columns)
            if isinstance(column[0], float) and len(set(column)) > 1
        }

        def run_member(numbers: dict[int, Tensor], rows: list[Tensor]) -> list[Tensor]:
            for number in numbers.values():
                set_weak_scalar(number, True)  # it acts like the Python float that it replaces
                number.__class__ = _NotZero
            own_leaves = (numbers.get(i, leaf) for i, leaf in enumerate(leaves))
            return function(trees.unflatten(structure, own_leaves), rows)

        return vmap(run_member)(differing, stacks)

    if len(groups) == 1:
        return run_group(groups[0], stacks)
    results = [run_group(members, [x[np.array(members)] for x in stacks]) for members in groups.values()]
    # The results come group by group, so put their rows back in the members' order.
    order = np.argsort(np.concatenate(list(groups.values())))
    return [concatenate(parts)[order] for parts in zip(*results)]


def _branch_key(leaf: object) -> object:
    """Return all that code may branch on in one setting. Members with equal keys take the same branches."""
    if isinstance(leaf, float):
        return float, leaf == 0
    return (type(leaf), leaf) if isinstance(leaf, (int, str, frozenset)) else id(leaf)


def clip_members(
    root: BaseRule, configs: Mapping[str, BaseRule], params: Mapping[str, Tensor], grads: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the gradients by path, clipped by `clip_all` for each member separately.

    The parameters that are in no ensemble are clipped together, as one more model. `root` is the optimizer's own
    config, and `configs` has the configs of parameter groups, by path.
    """

    def limits_of(config: BaseRule, path: str) -> list[GradientClippingConfig | None]:
        """Return the clipping that `config` sets for each member of the parameter at `path`."""
        found = [each.grad_clipping for each in config._member_configs or [config]]
        if len(set(found)) == 1:
            return found[:1] * (count_members(params[path]) or 1)
        require_members(len(found), "per_member's grad_clipping", path, params[path])
        return found

    def clip_one(limits: Sequence[GradientClippingConfig | None], rows: list[Tensor]) -> list[Tensor]:
        """Clip one member's gradients. `limits` has the root's limit, and then one for each of the loop's `paths`."""
        root_limit, *own_limits = limits
        return list(clip_all(root_limit, dict(zip(paths, own_limits)), dict(zip(paths, rows))).values())

    clipped = dict(grads)
    # Only parameters with the same number of members can share a `vmap`. The size 0 means that they are in no ensemble.
    for size in dict.fromkeys(map(count_members, params.values())):
        paths = [path for path, param in params.items() if count_members(param) == size]
        own = [limits_of(configs[path], path) if path in configs else [None] * (size or 1) for path in paths]
        limits_by_member = list(zip(limits_of(root, paths[0]), *own))
        stacks = [grads[path] for path in paths]
        if not any(any(limits) for limits in limits_by_member):
            continue
        if len(set(limits_by_member)) == 1:
            limits_by_member = limits_by_member[:1]
        results = over_members(clip_one, limits_by_member, stacks) if size else clip_one(limits_by_member[0], stacks)
        clipped.update(zip(paths, results))
    return clipped


class StackedState(dict[str, Tensor]):
    """The state of an ensemble's parameter: each entry stacks the members' tensors of that name.

    A tensor such as a step count has the flag `is_weak_scalar`, which makes it take on the other operand's dtype, as a
    Python number does. A stack of such tensors keeps the flag, and `StackedUpdate` passes it on to the rows.
    """

    # The names of the entries that each member uses. They may differ: SGD without momentum has no velocity.
    names: list[frozenset[str]]

    def restart_unused(self, name: str, fresh: Tensor) -> None:
        """At a change of config, reset an entry to `fresh` for the members that have not been using it."""
        unused = [member for member, names in enumerate(self.names) if name not in names]
        if unused:
            # An alias shares the stack's memory, but does not have its `is_weak_scalar` flag.
            alias(self[name])[unused] = alias(fresh)[unused]


@no_grad()
def initial_state(config: BaseRule, path: str, param: Tensor) -> State:
    """Return the parameter's state before its first step. For an ensemble's parameter, it is a `StackedState`."""
    if config._member_configs:
        require_members(len(config._member_configs), "per_member", path, param)
    size = count_members(param)
    if not size:
        return call_init_state(config, path, param)
    member_configs = config._member_configs or [config] * size
    states = [call_init_state(each, path, param[i]) for i, each in enumerate(member_configs)]
    stacked = StackedState()
    stacked.names = [frozenset(state) for state in states]
    # Take an example of each entry that any member uses. A member that does not use the entry gets zeros like it.
    examples = {name: tensor for state in states for name, tensor in state.items()}
    for name, like in examples.items():
        rows = [state[name] if name in state else zeros_like(like) for state in states]
        if not all(row.shape == like.shape and row.dtype == like.dtype for row in rows):
            problem = f"The state '{name}' of '{path}' differs in shape or dtype from member to member."
            raise ShapeError(problem, "Give all the same value of the field that it depends on.")
        tensor = Tensor(stack([alias(row) for row in rows]))
        stacked[name] = set_weak_scalar(set_name(tensor, f"{path}.{name}"), is_weak_scalar(like))
    return stacked


class StackedUpdate(Update):
    """The `Update` of an ensemble's parameter. The `lr` of its `new_values` is a vector with a rate for each member."""

    def assignments(self, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
        targets = [self.param, *self.state.values()]
        rates = broadcast_to(as_tensor(rate, float64), len(self.param))
        lr = rates.to(self.param.device) * self.scale
        return list(zip(targets, self.new_values(lr, self.grad, *targets)))

    def new_values(self, lr: Tensor, grad: Tensor, *targets: Tensor) -> list[Tensor]:
        def update_one(settings: tuple[BaseRule, frozenset[str]], rows: list[Tensor]) -> list[Tensor]:
            """Return one member's new parameter and state. The entries that it does not use stay as they are."""
            config, used_names = settings
            lr, grad, param, *state_rows = rows
            state = {
                name: set_weak_scalar(row, is_weak_scalar(stacked))
                for name, row, stacked in zip(self.state, state_rows, targets[1:])
            }
            used = {name: row for name, row in state.items() if name in used_names}
            member_update = Update(*self)._replace(config=config, state=used)
            new_param, *new_used = member_update.new_values(set_weak_scalar(lr, True), grad, param, *used.values())
            new_state = state | dict(zip(used, new_used))
            return [new_param, *new_state.values()]

        assert isinstance(self.state, StackedState)
        settings = list(zip(self.config._member_configs or [self.config], self.state.names))
        try:
            return over_members(update_one, settings, [alias(x) for x in (lr, grad, *targets)])
        except (TapeError, JitError) as error:
            error.add_note(
                f"{type(settings[0][0]).__name__}.update runs for all the members of the ensemble at once, so lr and "
                "the fields that differ among them are tensors. Use mg.where for `if`, and mg.sqrt for math.sqrt."
            )
            raise

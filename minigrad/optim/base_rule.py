"""What the adaptor needs of a rule. `OptimizerConfig` adds validation and files."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from minigrad.core import Tensor, int64
from minigrad.ops.operands import scalar
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.config_files import JsonConfig
from minigrad.optim.validation import suggest
from minigrad.porting.hooks import missing_attribute

State: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class BaseRule(JsonConfig):
    weight_decay: float | None = field(default=None, kw_only=True)
    grad_clipping: GradientClippingConfig | None = field(default=None, kw_only=True)

    # False: the adaptor adds `weight_decay * param` to the gradient. True: `update` applies the decay.
    decoupled_weight_decay = False

    @property
    def _members(self) -> tuple[BaseRule, ...]:
        """The configs that `per_member` was given. Any other config serves every member."""
        return ()

    @property
    def _rule(self) -> type[BaseRule]:
        return type(self._members[0] if self._members else self)

    def init_state(self, param: Tensor) -> State:
        """What the rule remembers about `param` before its first step."""
        return {}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """The parameter and its state after one step, written in tensor ops and changing nothing.

        `lr`, and 0-d integers in `state`, act like Python numbers: they compute in 64 bits until
        they meet a tensor, and then take its dtype.
        """
        raise NotImplementedError(f"{type(self).__name__} needs update(self, lr, param, grad, state).")

    def decayed(self, lr: Tensor, param: Tensor) -> Tensor:
        """`param` shrunk by `lr * weight_decay` if the decay is decoupled, for `update` to start from."""
        return param * (1 - lr * self.weight_decay) if self.decoupled_weight_decay and self.weight_decay else param

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        fields = [spec.name for spec in dataclasses.fields(self)]
        if name.startswith("with_") and name[5:] in fields:
            return lambda value: dataclasses.replace(self, **{name[5:]: value})
        hint = "" if name.startswith("_") else suggest(name, fields + [f"with_{field}" for field in fields])
        raise missing_attribute(type(self), "config", name, hint)


def step_count() -> Tensor:
    """A counter for a rule's state. An integer, since float32 stops counting at 2**24."""
    return scalar(0, int64)

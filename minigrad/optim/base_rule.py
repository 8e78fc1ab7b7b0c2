"""`BaseRule`: what `OptimizerAdaptor` needs of a config in order to take a step.

A config holds an optimizer's hyperparameters and its update rule, which is the maths for one tensor. The *adaptor* is
the optimizer that `config.init()` returns, which applies that rule to each parameter of a model.

Users and the built-in optimizers subclass `OptimizerConfig` (in `config.py`), which adds validation, loading and
`init()` to `BaseRule`. The two classes are separate because `init()` imports the adaptor, which imports this file.
"""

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

# What an optimizer keeps for one parameter between steps, by name, as in {"step": ..., "velocity": ...}.
State: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class BaseRule(JsonConfig):
    """The update rule's two methods, `init_state` and `update`, and the two hyperparameters that every config has."""

    weight_decay: float | None = field(default=None, kw_only=True)
    grad_clipping: GradientClippingConfig | None = field(default=None, kw_only=True)

    # If this is False, the adaptor adds `weight_decay * param` to the gradient. If it is True, the gradient is left
    # alone, and `update` must apply the decay itself, usually by calling `decayed`.
    decoupled_weight_decay = False

    @property
    def _member_configs(self) -> tuple[BaseRule, ...]:
        """The config of each member of an ensemble, if this config came from `per_member`. Otherwise it is empty."""
        return ()

    @property
    def _rule_class(self) -> type[BaseRule]:
        """The class whose `update` will run. For a `per_member` config, that is the class of the members' configs."""
        return type(self._member_configs[0] if self._member_configs else self)

    def init_state(self, param: Tensor) -> State:
        """Return the state of `param` before its first step: a dict of the tensors that `update` keeps for it."""
        return {}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the parameter and its state after one step. It uses only tensor ops, and changes nothing in place.

        `lr`, and any 0-d integer in `state`, act like Python numbers: arithmetic among them is done in 64 bits, and
        the result takes the dtype of the first ordinary tensor that it is combined with.

        Args:
            lr: The learning rate, as a 0-d tensor.
            param: The parameter's present value.
            grad: Its gradient. The optimizer has already clipped it, and added any weight decay that is not decoupled.
            state: What `init_state` or the previous `update` returned. The new state must have the same keys.
        """
        raise NotImplementedError(f"{type(self).__name__} needs update(self, lr, param, grad, state).")

    def decayed(self, lr: Tensor, param: Tensor) -> Tensor:
        """Return `param * (1 - lr * weight_decay)` if the weight decay is decoupled, and otherwise `param` itself."""
        if self.decoupled_weight_decay and self.weight_decay:
            return param * (1 - lr * self.weight_decay)
        return param

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        """Make the `with_<field>` methods on demand. Each returns a copy of the config with that field replaced."""
        fields = [spec.name for spec in dataclasses.fields(self)]
        field_name = name.removeprefix("with_")
        if name.startswith("with_") and field_name in fields:
            return lambda value: dataclasses.replace(self, **{field_name: value})
        hint = "" if name.startswith("_") else suggest(name, fields + [f"with_{field}" for field in fields])
        raise missing_attribute(type(self), "config", name, hint)


def step_count() -> Tensor:
    """Return a step counter for a parameter's state. It is an integer, since float32 stops counting at 2**24."""
    return scalar(0, int64)

"""Gradient clipping."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from minigrad.autodiff.conditional_gradients import parts_of
from minigrad.autodiff.grad_adaptor import AnyGradients, GradAdaptor, take_all
from minigrad.autodiff.models import Model, count_members, named_parameters
from minigrad.core import Tensor, float32, float64, no_grad
from minigrad.core.errors import MinigradError
from minigrad.ops.checks import check_range
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import scalar
from minigrad.ops.piecewise import maximum
from minigrad.optim.config_files import JsonConfig, unquoted
from minigrad.optim.validation import POSITIVE, ConfigError, brief, suggest
from minigrad.transforms.batching import vmap

_TAGS = {"value": "Value", "norm": "Norm", "global_norm": "GlobalNorm"}  # in files, as Burn spells them


@dataclass(frozen=True)
class GradientClippingConfig(JsonConfig):
    """A limit on gradients. Make one with `value`, `norm` or `global_norm`.

    Clipping an infinite or NaN gradient raises, since no finite step would be right.
    """

    kind: str
    threshold: float

    def __post_init__(self) -> None:
        if self.kind not in ("value", "norm", "global_norm"):
            raise ConfigError(f"Clipping is by 'value', 'norm' or 'global_norm', not {self.kind!r}.")
        object.__setattr__(self, "threshold", POSITIVE.check(f"The {self.kind} to clip to", self.threshold))

    @classmethod
    def value(cls, threshold: float) -> GradientClippingConfig:
        """Limit each element to ±`threshold`."""
        return cls("value", threshold)

    @classmethod
    def norm(cls, threshold: float) -> GradientClippingConfig:
        """Scale each gradient by itself, so that its L2 norm is at most `threshold`."""
        return cls("norm", threshold)

    @classmethod
    def global_norm(cls, threshold: float) -> GradientClippingConfig:
        """Scale all gradients by one factor, so that their joint L2 norm is at most `threshold`."""
        return cls("global_norm", threshold)

    def _to_json(self) -> dict[str, Any]:
        return {_TAGS[self.kind]: self.threshold}

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        if not isinstance(data, dict) or len(data) != 1:
            raise ConfigError(f'grad_clipping must be null or have one entry, like {{"Norm": 1.0}}, not {brief(data)}.')
        ((tag, threshold),) = data.items()
        kind = {known.lower(): kind for kind, known in _TAGS.items()}.get(tag.lower().replace("_", ""))
        if kind is None:
            raise ConfigError(f"grad_clipping has no kind {brief(tag)}.", suggest(tag, _TAGS.values()))
        return cls(kind, POSITIVE.check(f"grad_clipping.{tag}", unquoted(threshold)))

    def _clip(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradients, by path, within the limit."""
        peaks = {path: _finite_peak(path, grad) for path, grad in grads.items()}
        if self.kind == "value":
            return {path: grad.clip(-self.threshold, self.threshold) for path, grad in grads.items()}
        clipped = {}
        for paths in [list(grads)] if self.kind == "global_norm" else [[path] for path in grads]:
            unit, length = _norm_in_units([grads[path] for path in paths], [peaks[path] for path in paths])
            factor = where(unit * length > self.threshold, self.threshold / unit / length, 1.0)
            clipped.update({path: grads[path] * factor for path in paths})
        return clipped


def clip_all(
    root: GradientClippingConfig | None, own: Mapping[str, GradientClippingConfig | None], grads: dict[str, Tensor]
) -> dict[str, Tensor]:
    """One model's gradients within their limits: the root's global norm, then each path's own or else the root's."""
    if root is not None and root.kind == "global_norm":
        grads, root = root._clip(grads), None
    limits = {path: own.get(path) or root for path in grads}
    return grads | {path: limit._clip({path: grads[path]})[path] for path, limit in limits.items() if limit}


@no_grad()
def global_norm(grads: AnyGradients, model: Model | None = None) -> Tensor:
    """The L2 norm of all the gradients together, or of those of `model`, for logging. It may be inf or NaN.

    If `model` is an `nn.Ensemble`, the result has one norm for each member.

    >>> w = mg.ones(2, requires_grad=True)
    >>> optim.global_norm((w * [3, 4]).sum().backward())
    tensor(5.)
    """
    entries = take_all(GradAdaptor(grads))
    if model is None:
        sizes = dict.fromkeys(entries, 0)
    else:
        sizes = {param.id: count_members(param) for _, param in named_parameters(model)}
    found = {key: parts_of(entries[key])[0] for key in sizes if key in entries}  # an absent one is zeros
    if not found:
        return Tensor(0.0)
    size, *others = {sizes[key] for key in found}
    return (vmap(_joint_norm) if size and not others else _joint_norm)(list(found.values()))


def _joint_norm(found: list[Tensor]) -> Tensor:
    unit, length = _norm_in_units(found, list(map(_peak, found)))
    dtype = float64 if any(grad.dtype == float64 for grad in found) else float32
    return where(isfinite(unit), unit * length, unit).astype(dtype)


def _peak(grad: Tensor) -> Tensor:
    return scalar(grad.abs().max() if grad.size else 0.0)


def _finite_peak(path: str, grad: Tensor) -> Tensor:
    def error(value: float) -> Exception:
        return NonFiniteGradientError(
            f"The gradient of '{path}' holds {value}, so it cannot be clipped; no parameter was changed.",
            "Look for a division by zero or a log of zero, or lower the learning rate.",
        )

    return check_range(_peak(grad), 0, sys.float_info.max, error)


def _norm_in_units(grads: list[Tensor], peaks: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The joint norm as `unit * length`. Measuring in units of the largest element keeps squares finite."""
    unit = maximum(reduce(maximum, peaks), 1e-30)
    squares = [scalar((grad / unit).square().sum()) for grad in grads]
    return unit, sum(squares[1:], squares[0]).sqrt()


class NonFiniteGradientError(MinigradError, FloatingPointError, ValueError, RuntimeError):
    """An infinite or NaN gradient where only a finite one makes sense."""

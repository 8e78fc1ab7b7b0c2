"""Gradient clipping."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from minigrad.core.operands import scalar
from minigrad.core.ops.checks import check_range
from minigrad.core.ops.functions import maximum
from minigrad.core.ops.logic import where
from minigrad.core.tensors import Tensor
from minigrad.optim.validation import POSITIVE, ConfigError


@dataclass(frozen=True)
class GradientClippingConfig:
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


def _finite_peak(path: str, grad: Tensor) -> Tensor:
    def error(value: float) -> Exception:
        return NonFiniteGradientError(
            f"The gradient of '{path}' holds {value}, so it cannot be clipped; no parameter was changed. "
            "Look for a division by zero or a log of zero, or lower the learning rate."
        )

    return check_range(scalar(grad.abs().max() if grad.size else 0.0), 0, sys.float_info.max, error)


def _norm_in_units(grads: list[Tensor], peaks: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The joint norm as `unit * length`. Measuring in units of the largest element keeps squares finite."""
    unit = maximum(reduce(maximum, peaks), 1e-30)
    squares = [scalar((grad / unit).square().sum()) for grad in grads]
    return unit, sum(squares[1:], squares[0]).sqrt()


class NonFiniteGradientError(FloatingPointError, ValueError, RuntimeError):
    """An infinite or NaN gradient where only a finite one makes sense."""

"""Gradient clipping, which limits the size of gradients before an optimizer's step uses them.

A step calls `clip_all`. The code has no `if` on a tensor's value, so that `mg.jit` can compile it: it chooses with
`where`, and raises through the op `check_range`. A `scalar` is a 0-d tensor that acts like a Python number. A
parameter's *path* is its name within the model, such as `layers.0.weight`.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

from minigrad.autodiff.conditional_gradients import values_and_flag
from minigrad.autodiff.grad_adaptor import AnyGradients, GradAdaptor, take_all
from minigrad.autodiff.models import Model, count_members, named_parameters
from minigrad.core import Tensor, float32, float64, no_grad
from minigrad.core.errors import MinigradError
from minigrad.ops.checks import check_range
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import scalar
from minigrad.ops.piecewise import maximum
from minigrad.optim.config_files import JsonConfig, JsonObject, unquoted
from minigrad.optim.validation import POSITIVE, ConfigError, brief, suggest
from minigrad.transforms.batching import vmap

# The name of each kind of clipping in a config file, in the spelling of Burn, the Rust framework.
_TAGS = {"value": "Value", "norm": "Norm", "global_norm": "GlobalNorm"}
_SMALLEST_UNIT = 1e-30  # keeps `_norm_in_units` from dividing by zero when every gradient is zero


@dataclass(frozen=True)
class GradientClippingConfig(JsonConfig):
    r"""A limit on the size of gradients, to pass as the `grad_clipping` of an optimizer's config.

    Make one with `value`, `norm` or `global_norm`. With the threshold $c$, they change a parameter's gradient $g$ so:

    $$
    \begin{aligned}
    \text{value:} \quad g &\leftarrow \min(\max(g, -c), c) \\
    \text{norm:} \quad g &\leftarrow g \min(1, c / \|g\|) \\
    \text{global norm:} \quad g &\leftarrow g \min(1, c / G), \quad G = \sqrt{\sum_i \|g_i\|^2}
    \end{aligned}
    $$

    Here $\|g\|$ is the L2 norm of all the elements of $g$, and $i$ runs over all the parameters in the step. Clipping
    an infinite or NaN gradient raises, since no finite step would be right.

    Args:
        kind: `"value"`, `"norm"` or `"global_norm"`.
        threshold: $c$, which must be above 0.

    Examples:
        The gradient $(6, 8)$ has the norm 10, so a limit of 5 halves it.

        >>> w = mg.zeros(2, requires_grad=True)
        >>> opt = optim.SGDConfig(grad_clipping=optim.GradientClippingConfig.norm(5)).init()
        >>> _ = opt.step(1.0, [w], (w * [6, 8]).sum().backward())
        >>> w.tolist()
        [-3.0, -4.0]

    References:
        Pascanu, Mikolov and Bengio (2013), "On the difficulty of training recurrent neural networks".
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

    def _to_json(self) -> JsonObject:
        return {_TAGS[self.kind]: self.threshold}

    @classmethod
    def _from_json(cls, data: object) -> Self:
        if not isinstance(data, dict) or len(data) != 1:
            raise ConfigError(f'grad_clipping must be null or have one entry, like {{"Norm": 1.0}}, not {brief(data)}.')
        ((tag, threshold),) = data.items()
        kind_by_tag = {known.lower(): kind for kind, known in _TAGS.items()}
        kind = kind_by_tag.get(tag.lower().replace("_", ""))
        if kind is None:
            raise ConfigError(f"grad_clipping has no kind {brief(tag)}.", suggest(tag, _TAGS.values()))
        return cls(kind, POSITIVE.check(f"grad_clipping.{tag}", unquoted(threshold)))

    def _clip(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradients, by path, clipped to this limit. Raise if any of them is not finite."""
        peaks = {path: _finite_peak(path, grad) for path, grad in grads.items()}
        if self.kind == "value":
            return {path: grad.clip(-self.threshold, self.threshold) for path, grad in grads.items()}
        # The gradients in each list share one norm and one factor.
        scaled_together = [list(grads)] if self.kind == "global_norm" else [[path] for path in grads]
        clipped = {}
        for paths in scaled_together:
            unit, length = _norm_in_units([grads[path] for path in paths], [peaks[path] for path in paths])
            factor = where(unit * length > self.threshold, self.threshold / unit / length, 1.0)
            clipped.update({path: grads[path] * factor for path in paths})
        return clipped


def clip_all(
    root: GradientClippingConfig | None, own: Mapping[str, GradientClippingConfig | None], grads: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return one model's gradients, by path, each clipped to the limits that apply to it.

    `root` is the limit in the optimizer's own config, and `own` has the limits of parameter groups, by path. If `root`
    is a global norm, it is applied first, to all the gradients. Any other `root` serves the paths that have no limit in
    `own`.
    """
    if root is not None and root.kind == "global_norm":
        grads = root._clip(grads)
        root = None
    limits = {path: own.get(path) or root for path in grads}
    return grads | {path: limit._clip({path: grads[path]})[path] for path, limit in limits.items() if limit}


@no_grad()
def global_norm(grads: AnyGradients, model: Model | None = None) -> Tensor:
    r"""Return the L2 norm of all the gradients $g_i$ together, for logging. It may be infinite or NaN.

    $$
    G = \sqrt{\sum_i \|g_i\|^2}
    $$

    Args:
        grads: The gradients, as `loss.backward()` returns them.
        model: If given, only the gradients of its parameters count. For an `nn.Ensemble`, the result then has one norm
            for each member.

    Examples:
        >>> w = mg.ones(2, requires_grad=True)
        >>> optim.global_norm((w * [3, 4]).sum().backward())
        tensor(5.)
    """
    entries = take_all(GradAdaptor(grads))
    # For each parameter that counts, find the size of its ensemble, which is 0 if it is in none.
    if model is None:
        ensemble_sizes = dict.fromkeys(entries, 0)
    else:
        ensemble_sizes = {param.id: count_members(param) for _, param in named_parameters(model)}
    # Under `mg.jit`, a gradient may come with a flag that says whether it exists. If it does not, its values are zeros.
    found = {key: values_and_flag(entries[key])[0] for key in ensemble_sizes if key in entries}
    if not found:
        return Tensor(0.0)
    sizes = {ensemble_sizes[key] for key in found}
    if len(sizes) == 1 and 0 not in sizes:  # all are in ensembles of one size, so each member gets its own norm
        return vmap(_joint_norm)(list(found.values()))
    return _joint_norm(list(found.values()))


def _joint_norm(found: list[Tensor]) -> Tensor:
    unit, length = _norm_in_units(found, list(map(_peak, found)))
    dtype = float64 if any(grad.dtype == float64 for grad in found) else float32
    # If the largest element is infinite or NaN, so is the norm. `unit * length` would turn an infinity into NaN.
    return where(isfinite(unit), unit * length, unit).astype(dtype)


def _peak(grad: Tensor) -> Tensor:
    """Return the largest absolute value in `grad`, or 0 if it is empty."""
    return scalar(grad.abs().max() if grad.size else 0.0)


def _finite_peak(path: str, grad: Tensor) -> Tensor:
    """Return `_peak(grad)`, or raise an error that names the parameter if that is infinite or NaN."""

    def error(value: float) -> Exception:
        return NonFiniteGradientError(
            f"The gradient of '{path}' holds {value}, so it cannot be clipped; no parameter was changed.",
            "Look for a division by zero or a log of zero, or lower the learning rate.",
        )

    return check_range(_peak(grad), 0, sys.float_info.max, error)


def _norm_in_units(grads: list[Tensor], peaks: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `(unit, length)`, whose product is the joint L2 norm of `grads`. `peaks` has the `_peak` of each.

    The unit is the largest absolute value of all. Dividing by it before squaring keeps the squares from overflowing.
    """
    unit = maximum(reduce(maximum, peaks), _SMALLEST_UNIT)
    squares = [scalar((grad / unit).square().sum()) for grad in grads]
    return unit, sum(squares[1:], squares[0]).sqrt()


class NonFiniteGradientError(MinigradError, FloatingPointError, ValueError, RuntimeError):
    """Raised for an infinite or NaN gradient where only a finite one makes sense, as in clipping and L-BFGS."""

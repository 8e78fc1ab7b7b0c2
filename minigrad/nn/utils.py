"""Weight and spectral normalisation: a layer's weight becomes a function of other parameters.

The layer gets a subclass of its class, in which the weight is a property. So no result is kept between calls, and
the weight is never stale, whether in a copy of the layer, an ensemble or a compiled step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from minigrad import random
from minigrad.autodiff.derived_classes import derived_class
from minigrad.autodiff.models import Parameter, count_members
from minigrad.core import Tensor, host_only, no_grad
from minigrad.core.slots import set_name
from minigrad.nn.convolution import ConvTranspose1d, ConvTranspose2d
from minigrad.nn.functional import normalize
from minigrad.nn.module import Module
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.logic import where
from minigrad.ops.views import moveaxis
from minigrad.ops.writes import ComputedName

__all__ = ["spectral_norm", "weight_norm"]
__path__: list[str] = []  # so that importing PyTorch's `utils.rnn` reaches the table of habits

M = TypeVar("M", bound=Module)
_FIRST_ITERATIONS = 15  # so that a new layer is about right in eval mode too


@dataclass(frozen=True)
class _Norm:
    """Axes count from the end, which leaves room in front for an ensemble's."""

    name: str
    rank: int
    axis: int | None

    def parts(self, module: Module, *suffixes: str) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in suffixes]

    def before_forward(self, module: Module) -> None:
        pass


@dataclass(frozen=True)
class _WeightNorm(_Norm):
    def length(self, v: Tensor) -> Tensor:
        return v.square().sum([axis for axis in range(-self.rank, 0) if axis != self.axis], keepdims=True).sqrt()

    def weight(self, module: Module) -> Tensor:
        g, v = self.parts(module, "g", "v")
        length = self.length(v)
        return v * (g.reshape(length.shape) / where(length == 0, 1, length))


@dataclass(frozen=True)
class _SpectralNorm(_Norm):
    axis: int
    iterations: int
    eps: float

    def matrix(self, weight: Tensor) -> Tensor:
        moved = moveaxis(weight, self.axis, -self.rank)
        rows, *others = moved.shape[-self.rank :]
        return moved.reshape(*moved.shape[: -self.rank], rows, math.prod(others))

    def iterate(self, module: Module, times: int) -> None:
        """Power iteration: `u` and `v` turn towards the first singular vectors."""
        weight, u, v = self.parts(module, "orig", "u", "v")
        with no_grad():
            matrix = self.matrix(weight)
            for _ in range(times):
                self._turn(v, u @ matrix)
                self._turn(u, matrix @ v)

    def _turn(self, vector: Tensor, towards: Tensor) -> None:
        """A weight of zeros shows no direction. The vector then stays, since from zero it would never come back."""
        vector.assign(where(abs(towards).max() > self.eps, normalize(towards, axis=0, eps=self.eps), vector))

    def before_forward(self, module: Module) -> None:
        if module.training:
            self.iterate(module, self.iterations)

    def weight(self, module: Module) -> Tensor:
        weight, u, v = self.parts(module, "orig", "u", "v")
        # Copies, since another forward pass may come before this one's backward pass.
        largest = u.detach()[..., None, :] @ (self.matrix(weight) @ v.detach()[..., None])
        largest = where(largest == 0, 1, largest)  # a weight of zeros stays one
        return weight / largest.reshape(*largest.shape[:-2], *[1] * self.rank)


class _Computed:
    """A weight, as a property of its layer's class."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Module | None, kind: type) -> Any:
        if module is None:
            return self
        weight = _norms(module)[self.name].weight(module)
        return set_name(weight, ComputedName(f"{kind.__name__}.{self.name}"))

    def __set__(self, module: Module, value: object) -> NoReturn:
        raise AttributeError(f"'{self.name}' is computed from other parameters now. Set it before it is normalised.")


def _norms(module: Module) -> dict[str, Any]:
    return vars(module).get("_norms", {})


def _members_for(kind: Any, name: str) -> dict[str, Any]:
    """Those of the subclass of `kind` in which the weight `name` is computed."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        _norms(self)[name].before_forward(self)
        return kind.forward(self, *args, **kwargs)

    return {name: _Computed(name), "forward": forward}


def _parameter(caller: str, module: Module, name: str, suffixes: list[str]) -> Parameter:
    host_only(caller, "Build the layers outside the function.")
    if not isinstance(module, Module):
        raise TypeError(f"{caller} takes a layer, as in {caller}(nn.Linear(4, 2)), not a {type(module).__name__}.")
    kind, weight = type(module).__name__, vars(module).get(name)
    if name in _norms(module):
        raise ValueError(f"This {kind}'s '{name}' is normalised already.")
    if not isinstance(weight, Parameter) or not weight.ndim:
        raise ValueError(f"{kind} has no parameter '{name}' with axes. Wrap each layer, and choose with name=.")
    if count_members(weight):
        raise TypeError(f"{caller} cannot change an ensemble. Apply it to the members, and then make the ensemble.")
    if taken := [f"{name}_{suffix}" for suffix in suffixes if hasattr(module, f"{name}_{suffix}")]:
        raise ValueError(f"{caller} needs the name '{taken[0]}', but this {kind} has an attribute of that name.")
    return weight


def _install(module: Module, norm: _Norm, **parameters: Parameter) -> None:
    delattr(module, norm.name)
    for suffix, parameter in parameters.items():
        setattr(module, f"{norm.name}_{suffix}", parameter)
    vars(module)["_norms"] = {**_norms(module), norm.name: norm}
    kind: Any = type(module)
    module.__class__ = derived_class(_members_for, kind, norm.name)


@takes_axis
def weight_norm(module: M, name: str = "weight", axis: int | None = 0) -> M:
    """Learn the weight as a length `weight_g` times the direction of `weight_v` (Salimans and Kingma, 2016).

    There is one length for each index of `axis`, or with `None` one in all. It changes `module` and returns it.

    >>> list(nn.utils.weight_norm(nn.Linear(4, 2)).state_dict())
    ['bias', 'weight_g', 'weight_v']
    """
    v = _parameter("weight_norm", module, name, ["g", "v"])
    norm = _WeightNorm(name, v.ndim, None if axis is None else one_axis("weight_norm", axis, v.shape) - v.ndim)
    length = norm.length(v.detach())
    if (length == 0).any():  # zeros have no direction, and with none neither `g` nor `v` would get a gradient
        v.assign(where(length == 0, random.normal(v.shape, dtype=v.dtype, device=v.device), v.detach()))
    _install(module, norm, g=Parameter(length.reshape(()) if axis is None else length, v.requires_grad), v=v)
    return module


@takes_axis
def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, axis: int | None = None
) -> M:
    """Learn the weight as `weight_orig` divided by its largest singular value (Miyato et al., 2018).

    That is estimated from the buffers `weight_u` and `weight_v`, which each call in training mode improves. `axis`
    holds the rows of the matrix: by default the outputs. It changes `module` and returns it.

    >>> list(nn.utils.spectral_norm(nn.Linear(4, 2)).state_dict())
    ['bias', 'weight_orig', 'weight_u', 'weight_v']
    """
    weight = _parameter("spectral_norm", module, name, ["orig", "u", "v"])
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm needs an n_power_iterations of at least 1, not {n_power_iterations}.")
    if axis is None:
        axis = int(isinstance(module, (ConvTranspose1d, ConvTranspose2d)))
    axis = one_axis("spectral_norm", axis, weight.shape) - weight.ndim
    norm = _SpectralNorm(name, weight.ndim, axis, n_power_iterations, eps)
    _install(module, norm, orig=weight)
    for suffix, size in zip("uv", norm.matrix(weight).shape):
        module.register_buffer(f"{name}_{suffix}", random.normal(size, dtype=weight.dtype, device=weight.device))
    norm.iterate(module, _FIRST_ITERATIONS)
    return module

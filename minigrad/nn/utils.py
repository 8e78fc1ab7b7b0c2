"""Weight normalisation and spectral normalisation, which turn a layer's weight into a function of other parameters.

Both work the same way. The parameter `weight` is removed, new parameters such as `weight_g` and `weight_v` are added,
and the layer's class is replaced by a subclass in which `weight` is a property that computes the weight from them. The
layer's own `forward` reads `self.weight` as before. Since no result is kept between calls, the weight is never stale,
whether in a copy of the layer, in an ensemble or in a compiled step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeVar

from minigrad import random
from minigrad.autodiff.derived_classes import derived_class
from minigrad.autodiff.models import Parameter, count_members
from minigrad.core import Tensor, no_grad, refuse_while_tracing
from minigrad.core.slots import set_name
from minigrad.nn.convolution import ConvTranspose1d, ConvTranspose2d
from minigrad.nn.functional import normalize
from minigrad.nn.module import Module
from minigrad.ops.axes import advises_on_dim, one_axis
from minigrad.ops.logic import where
from minigrad.ops.views import moveaxis
from minigrad.ops.writes import ComputedName

__all__ = ["spectral_norm", "weight_norm"]
# A `__path__` makes Python treat this file as a package. An import of a submodule that only PyTorch has, such as
# `nn.utils.rnn`, then reaches minigrad's porting hints, which say what to write instead.
__path__: list[str] = []

M = TypeVar("M", bound=Module)
# The number of power iterations that `spectral_norm` runs at once, so that a new layer's estimate is about right even
# in evaluation mode, which runs none.
_FIRST_ITERATIONS = 15


@dataclass(frozen=True)
class _Norm:
    """The settings with which one weight of a layer is computed. The tensors themselves stay in the layer.

    Axes are counted from the end, as negative numbers. They are then still right in an ensemble, whose tensors have
    one more axis in front.
    """

    name: str  # the weight's attribute, usually "weight"
    rank: int  # the weight's number of axes
    axis: int | None

    def parts(self, module: Module, *suffixes: str) -> list[Tensor]:
        """Return the tensors that the weight is computed from. The suffix "g" gives `module.weight_g`."""
        return [getattr(module, f"{self.name}_{suffix}") for suffix in suffixes]

    def before_forward(self, module: Module) -> None:
        """Update any state before a call of the layer. By default there is none."""


@dataclass(frozen=True)
class _WeightNorm(_Norm):
    """Computes a weight as a length `g` times the direction of `v`, with one length for each index of `axis`."""

    def length(self, v: Tensor) -> Tensor:
        """Return the Euclidean norm of `v` over all the weight's axes but `axis`. Those axes stay, with size 1."""
        return v.square().sum([axis for axis in range(-self.rank, 0) if axis != self.axis], keepdims=True).sqrt()

    def weight(self, module: Module) -> Tensor:
        g, v = self.parts(module, "g", "v")
        length = self.length(v)
        return v * (g.reshape(length.shape) / where(length == 0, 1, length))


@dataclass(frozen=True)
class _SpectralNorm(_Norm):
    """Computes a weight as the parameter `orig`, divided by an estimate of its largest singular value."""

    axis: int  # the axis that holds the rows, when the weight is seen as a matrix
    iterations: int  # the number of power iterations before each call in training mode
    eps: float

    def matrix(self, weight: Tensor) -> Tensor:
        """Return `weight` as a matrix, with `axis` as the rows and all its other axes merged into the columns."""
        moved = moveaxis(weight, self.axis, -self.rank)
        rows, *other_sizes = moved.shape[-self.rank :]
        return moved.reshape(*moved.shape[: -self.rank], rows, math.prod(other_sizes))

    def iterate(self, module: Module, times: int) -> None:
        """Run power iteration, which moves the buffers `u` and `v` towards the first singular vectors."""
        weight, u, v = self.parts(module, "orig", "u", "v")
        with no_grad():
            matrix = self.matrix(weight)
            for _ in range(times):
                self._assign_direction(v, u @ matrix)
                self._assign_direction(u, matrix @ v)

    def _assign_direction(self, vector: Tensor, direction: Tensor) -> None:
        """Set `vector` to `direction`, scaled to a length of 1.

        A weight of zeros gives a `direction` of zeros. `vector` is then left as it is, since power iteration could
        never move it away from zero again.
        """
        vector.assign(where(abs(direction).max() > self.eps, normalize(direction, axis=0, eps=self.eps), vector))

    def before_forward(self, module: Module) -> None:
        if module.training:
            self.iterate(module, self.iterations)

    def weight(self, module: Module) -> Tensor:
        weight, u, v = self.parts(module, "orig", "u", "v")
        # `detach` copies `u` and `v`. Another forward pass may overwrite them before this pass's backward pass runs.
        singular_value = u.detach()[..., None, :] @ (self.matrix(weight) @ v.detach()[..., None])
        singular_value = where(singular_value == 0, 1, singular_value)  # so that a weight of zeros stays zero
        return weight / singular_value.reshape(*singular_value.shape[:-2], *[1] * self.rank)


class _ComputedWeight:
    """The property that takes the place of a normalised weight. It computes the weight whenever it is read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Module | None, layer_class: type) -> Tensor | Self:
        if module is None:
            return self
        weight = _norms(module)[self.name].weight(module)
        # A `ComputedName` makes a write to this tensor raise an error, instead of being lost silently.
        return set_name(weight, ComputedName(f"{layer_class.__name__}.{self.name}"))

    def __set__(self, module: Module, value: object) -> NoReturn:
        raise AttributeError(f"'{self.name}' is computed from other parameters now. Set it before it is normalised.")


def _norms(module: Module) -> dict[str, _WeightNorm | _SpectralNorm]:
    """Return the settings of each normalised weight of `module`, by the weight's name."""
    return vars(module).get("_norms", {})


def hold_singular_vectors(module: Module) -> None:
    """Stop the power iteration of the module's spectral norms, which their gradients treat as constant anyway.

    `gradcheck` does this to its copy of a layer, since finite differences would otherwise see the vectors move.
    """
    for name, norm in _norms(module).items():
        if isinstance(norm, _SpectralNorm):
            vars(module)["_norms"] = {**_norms(module), name: replace(norm, iterations=0)}


def _members_for(base: type[Module], name: str) -> dict[str, object]:
    """Return the class members (a property and `forward`) of the subclass of `base` that computes the weight `name`."""

    def forward(self: Module, *args: object, **kwargs: object) -> Any:
        _norms(self)[name].before_forward(self)
        return base.forward(self, *args, **kwargs)

    return {name: _ComputedWeight(name), "forward": forward}


def _checked_weight(caller: str, module: Module, name: str, suffixes: list[str]) -> Parameter:
    """Return the parameter `name` of `module`, or raise if the function called `caller` cannot normalise it.

    `suffixes` are the endings of the attributes that the caller will add, whose names must be free.
    """
    refuse_while_tracing(caller, "Build the layers outside the function.")
    if not isinstance(module, Module):
        raise TypeError(f"{caller} takes a layer, as in {caller}(nn.Linear(4, 2)), not a {type(module).__name__}.")
    layer_name = type(module).__name__
    weight = vars(module).get(name)
    if name in _norms(module):
        raise ValueError(f"This {layer_name}'s '{name}' is normalised already.")
    if not isinstance(weight, Parameter) or not weight.ndim:
        raise ValueError(
            f"{layer_name} has no parameter '{name}' with at least one axis. "
            f"Apply {caller} to each layer by itself, and choose the parameter with name=."
        )
    if count_members(weight):
        raise TypeError(f"{caller} cannot change an ensemble. Apply it to the members, and then make the ensemble.")
    taken = [f"{name}_{suffix}" for suffix in suffixes if hasattr(module, f"{name}_{suffix}")]
    if taken:
        raise ValueError(f"{caller} needs the name '{taken[0]}', but this {layer_name} has an attribute of that name.")
    return weight


def _install(module: Module, norm: _Norm, **parameters: Parameter) -> None:
    """Replace a weight of `module` with `parameters`, given by suffix, and with a property that `norm` computes."""
    delattr(module, norm.name)
    for suffix, parameter in parameters.items():
        setattr(module, f"{norm.name}_{suffix}", parameter)
    vars(module)["_norms"] = {**_norms(module), norm.name: norm}
    base: Any = type(module)
    module.__class__ = derived_class(_members_for, base, norm.name)


@advises_on_dim
def weight_norm(module: M, name: str = "weight", axis: int | None = 0) -> M:
    r"""Make `module` learn the length and the direction of its weight separately, and return `module`.

    The parameter `weight` is replaced by `weight_g` and `weight_v`, from which it is computed whenever it is read:

    $$
    w = g \, \frac{v}{\| v \|}
    $$

    They start as $g = \| w \|$ and $v = w$, so the layer's output is unchanged. Where $w$ is all zeros, $v$ gets a
    random direction.

    Args:
        module: The layer to change. Initialise it first, since afterwards its weight cannot be written to.
        name: The name of the parameter to replace. The names of the new tensors start with it.
        axis: The axis that has one length $g$ for each of its indices, while the norm runs over all the other axes. The
            default gives each output of an `nn.Linear` its own length. With `None`, the whole weight has one length.

    Shapes:
        - `weight_v`: the shape of the weight.
        - `weight_g`: the same, but with size 1 along every axis except `axis`. With `axis=None`, a scalar.

    Examples:
        >>> layer = nn.utils.weight_norm(nn.Linear(4, 2))
        >>> list(layer.state_dict()), layer.weight_g.shape
        (['bias', 'weight_g', 'weight_v'], (2, 1))

    References:
        Salimans and Kingma (2016), "Weight Normalization: A Simple Reparameterization to Accelerate Training of Deep
        Neural Networks".
    """
    v = _checked_weight("weight_norm", module, name, ["g", "v"])
    axis_from_end = None if axis is None else one_axis("weight_norm", axis, v.shape) - v.ndim
    norm = _WeightNorm(name, v.ndim, axis_from_end)
    length = norm.length(v.detach())
    if (length == 0).any():
        # Zeros have no direction, and without a direction neither `g` nor `v` would get a gradient. So `v` gets a
        # random direction there. The weight is still zero, because `g` is.
        v.assign(where(length == 0, random.normal(v.shape, dtype=v.dtype, device=v.device), v.detach()))
    g = Parameter(length.reshape(()) if axis is None else length, v.requires_grad)
    _install(module, norm, g=g, v=v)
    return module


@advises_on_dim
def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, axis: int | None = None
) -> M:
    r"""Make `module` divide its weight by the weight's largest singular value, and return `module`.

    That value is the most by which a matrix can stretch a vector, so the normalised matrix stretches none. This is
    often used to steady the training of a GAN's discriminator.

    The parameter `weight` is replaced by `weight_orig`, written as the matrix $W$ here. The weight is computed whenever
    it is read, with $u^T W v$ as the estimate of the singular value:

    $$
    \hat{W} = \frac{W}{u^T W v}
    $$

    The buffers `weight_u` and `weight_v` estimate the first singular vectors. This function starts them with 15 rounds
    of power iteration, and each call of the layer in training mode improves them further:

    $$
    v \leftarrow \frac{W^T u}{\| W^T u \|}, \qquad u \leftarrow \frac{W v}{\| W v \|}
    $$

    Args:
        module: The layer to change. Initialise it first, since afterwards its weight cannot be written to.
        name: The name of the parameter to replace. The names of the new tensors start with it.
        n_power_iterations: The number of rounds of power iteration in each call in training mode.
        eps: The smallest norm that power iteration divides by.
        axis: The axis of the weight that holds the rows of $W$, while all the other axes together hold its columns. By
            default it is the axis of the outputs: 1 in a transposed convolution, and otherwise 0.

    Shapes:
        - `weight_orig`: the shape of the weight.
        - `weight_u`: `(rows,)`.
        - `weight_v`: `(columns,)`.

    Examples:
        >>> layer = nn.Linear(2, 2, bias=False)
        >>> _ = layer.weight.assign([[4, 0], [0, 1]])
        >>> nn.utils.spectral_norm(layer).weight.round(3).tolist()
        [[1.0, 0.0], [0.0, 0.25]]
        >>> list(layer.state_dict())
        ['weight_orig', 'weight_u', 'weight_v']

    References:
        Miyato, Kataoka, Koyama and Yoshida (2018), "Spectral Normalization for Generative Adversarial Networks".
    """
    weight = _checked_weight("spectral_norm", module, name, ["orig", "u", "v"])
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm needs an n_power_iterations of at least 1, not {n_power_iterations}.")
    if axis is None:
        # The rows are the outputs, which a transposed convolution keeps in axis 1 of its weight.
        axis = 1 if isinstance(module, (ConvTranspose1d, ConvTranspose2d)) else 0
    axis_from_end = one_axis("spectral_norm", axis, weight.shape) - weight.ndim
    norm = _SpectralNorm(name, weight.ndim, axis_from_end, n_power_iterations, eps)
    _install(module, norm, orig=weight)
    for suffix, size in zip("uv", norm.matrix(weight).shape):
        module.register_buffer(f"{name}_{suffix}", random.normal(size, dtype=weight.dtype, device=weight.device))
    norm.iterate(module, _FIRST_ITERATIONS)
    return module

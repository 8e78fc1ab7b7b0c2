"""`adamw_update` and `sgd_update`, which update one tensor in place, with no optimizer around them.

They are for users who keep the state themselves. Each checks its arguments and hands a formula to `update_elements`,
which can run that formula as a kernel: compiled code that makes one pass over the elements.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from typing import Any, Self

from minigrad.core import Tensor, no_grad
from minigrad.core.errors import DeviceError, DTypeError, ShapeError, TapeError
from minigrad.core.kernel_registry import kernel_for
from minigrad.core.slots import node_of, owner_of
from minigrad.ops.operands import TensorLike, as_tensor, scalar
from minigrad.ops.writes import write_all
from minigrad.optim.rates import rate_at, refuse_to_lose_gradient
from minigrad.optim.rules.adam import AdamWConfig
from minigrad.optim.validation import DECAY_RATE, NOT_NEGATIVE, ConfigError, Range

# The fields of `AdamParams` in the struct's order, each with its allowed range.
_RANGES = {
    "lr": NOT_NEGATIVE,
    "beta1": DECAY_RATE,
    "beta2": DECAY_RATE,
    "eps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "t": Range(1),
}


class AdamParams(ctypes.Structure):
    r"""The hyperparameters of one `optim.adamw_update`, as a 32-byte C struct: six float32, then two of zero padding.

    `optim.adamw_update` checks the values when it uses them. Its equations show what each one does.

    Args:
        lr: The learning rate $\eta$.
        beta1: $\beta_1$, the share of the gradient's moving average that the step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of the squared gradient's moving average that the step keeps, in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, the strength of the decoupled weight decay.
        t: The number of this step, counted from 1.

    Examples:
        >>> len(optim.AdamParams(1e-3, 0.9, 0.999, 1e-8, 0.01, 1).to_bytes())
        32
    """

    _fields_ = (*((name, ctypes.c_float) for name in _RANGES), ("_padding", ctypes.c_float * 2))

    def __init__(self, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, t: float) -> None:
        refuse_to_lose_gradient("adamw_update", lr, beta1, beta2, eps, weight_decay)
        super().__init__(*map(float, (lr, beta1, beta2, eps, weight_decay, t)))

    @classmethod
    def zeroed(cls) -> Self:
        """Return a struct whose fields are all 0, to be filled in."""
        return cls(0, 0, 0, 0, 0, 0)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the struct whose 32 bytes are `data`, as `to_bytes` gave them."""
        if len(data) != ctypes.sizeof(cls):
            raise ConfigError(f"AdamParams is {ctypes.sizeof(cls)} bytes, but got {len(data)}.")
        if any(data[cls._padding.offset :]):
            raise ConfigError("The last 8 bytes of AdamParams are padding, and must be zero.")
        return cls.from_buffer_copy(data)

    def to_bytes(self) -> bytes:
        """Return the struct's 32 bytes, in this machine's byte order."""
        return bytes(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdamParams) and bytes(self) == bytes(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"AdamParams({', '.join(f'{name}={getattr(self, name):g}' for name in _RANGES)})"


@no_grad()
def adamw_update(weight: Tensor, grad: TensorLike, m: Tensor, v: Tensor, params: AdamParams) -> None:
    r"""Take one AdamW step on one tensor, changing `weight`, `m` and `v` in place.

    $$
    \begin{aligned}
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \theta &\leftarrow (1 - \eta \lambda) \theta
    - \eta \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}
    \end{aligned}
    $$

    Args:
        weight: $\theta$, a leaf tensor of floats.
        grad: Its gradient $g$.
        m: The moving average of the gradient. Start it at zero.
        v: The moving average of the squared gradient. Start it at zero.
        params: An `optim.AdamParams` with the learning rate $\eta$, $\beta_1$, $\beta_2$, $\epsilon$, the weight decay
            $\lambda$ and the step number $t$. The caller advances $t$.

    Shapes:
        - `weight`, `grad`, `m` and `v` all have the same shape, dtype and device.

    Examples:
        >>> w, m, v = mg.ones(1), mg.zeros(1), mg.zeros(1)
        >>> optim.adamw_update(w, [2.0], m, v, optim.AdamParams(0.25, 0.5, 0.75, eps=0, weight_decay=0, t=1))
        >>> w.item(), m.item(), v.item()
        (0.75, 1.0, 1.0)

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """
    for name, allowed in _RANGES.items():
        allowed.check(f"AdamParams.{name}", getattr(params, name))
    grad = _checked_gradient(grad, weight=weight, m=m, v=v)
    update_elements(_adamw, [getattr(params, name) for name in _RANGES], grad, weight, m, v)


@no_grad()
def sgd_update(weight: Tensor, grad: TensorLike, lr: float) -> None:
    r"""Take one step of gradient descent on one tensor, changing `weight` in place.

    $$
    \theta \leftarrow \theta - \eta g
    $$

    Args:
        weight: $\theta$, a leaf tensor of floats.
        grad: Its gradient $g$, of the same shape.
        lr: The learning rate $\eta$. It cannot be a schedule, since nothing counts the steps.

    Examples:
        >>> w = mg.tensor([1.0, 2.0])
        >>> optim.sgd_update(w, [2.0, 4.0], lr=0.25)
        >>> w.tolist()
        [0.5, 1.0]
    """
    if callable(lr):
        raise TypeError("sgd_update keeps no step count, so lr must be a number. Use optim.SGD for a schedule.")
    rate = rate_at(lr, None)
    grad = _checked_gradient(grad, weight=weight)
    update_elements(_sgd, [rate], grad, weight)


def _checked_gradient(grad: TensorLike, **targets: Tensor) -> Tensor:
    """Return `grad` as a tensor. Raise unless the `targets` are distinct float leaves that match it and each other."""
    weight = targets["weight"]
    refuse_to_lose_gradient("An update", grad)
    for name, tensor in targets.items():
        if not isinstance(tensor, Tensor) or tensor.dtype.kind != "f":
            raise DTypeError(f"{name} is updated in place, so it must be a float tensor.", "Use mg.tensor.")
        if node_of(owner_of(tensor)) is not None or node_of(tensor) is not None:
            raise TapeError(f"{name} is a result on the tape, but only a leaf can be updated in place.")
    grad = as_tensor(grad, weight.dtype, weight.device)
    for name, tensor in {**targets, "grad": grad}.items():
        if tensor.shape != weight.shape:
            raise ShapeError(f"{name} has shape {tensor.shape}, but weight has shape {weight.shape}.")
        if tensor.dtype != weight.dtype:
            raise DTypeError(f"{name} is {tensor.dtype}, but weight is {weight.dtype}.")
        if tensor.device is not weight.device:
            raise DeviceError(f"{name} is on '{tensor.device}', but weight is on '{weight.device}'.")
    if len({id(tensor) for tensor in targets.values()}) < len(targets):
        raise ValueError("weight, m and v must be three different tensors.")
    return grad


def _adamw(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the new `(weight, m, v)`, worked out by `AdamWConfig.update` so that the maths is written only once."""
    lr, beta1, beta2, eps, decay, t, grad, weight, m, v = inputs
    # A real config takes only Python numbers, which would become constants of the kernel, so each new setting would
    # cost a compile. This namespace acts as the config, with tensors for its hyperparameters.
    config: Any = types.SimpleNamespace(beta1=beta1, beta2=beta2, epsilon=eps, amsgrad=False)
    config.decayed = lambda lr, weight: weight * (1 - lr * decay)
    weight, state = AdamWConfig.update(config, lr, weight, grad, {"step": t - 1, "m": m, "v": v})
    return weight, state["m"], state["v"]


def _sgd(lr: Tensor, grad: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (weight - lr * grad,)


def update_elements(
    formula: Callable[..., tuple[Tensor, ...]], numbers: list[float | Tensor], grad: Tensor, *targets: Tensor
) -> None:
    """Write the results of `formula(*numbers, grad, *targets)` into the `targets`.

    `eager/single_updates.py` registers kernels for this function. A kernel takes the same arguments, and returns True
    if it did the update. If there is none, or it declines, the formula runs as ordinary tensor ops.
    """
    kernel = kernel_for(update_elements, "c" if grad.device.kind == "cpu" else "cuda")
    if not (kernel and kernel(formula, numbers, grad, *targets)):
        write_all(zip(targets, formula(*map(scalar, numbers), grad, *targets)))

"""The kernel form: one update of one tensor, in place and in one pass, with no optimizer around it."""

from __future__ import annotations

import ctypes
import types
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

_RANGES = {
    "lr": NOT_NEGATIVE,
    "beta1": DECAY_RATE,
    "beta2": DECAY_RATE,
    "eps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "t": Range(1),
}


class AdamParams(ctypes.Structure):
    """The settings of one AdamW step as a 32-byte C struct: six float32, then two of zero padding.

    `t` counts steps from 1. The values are checked when `adamw_update` uses them.

    >>> len(optim.AdamParams(1e-3, 0.9, 0.999, 1e-8, 0.01, 1).to_bytes())
    32
    """

    _fields_ = (*((name, ctypes.c_float) for name in _RANGES), ("_padding", ctypes.c_float * 2))

    def __init__(self, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, t: float) -> None:
        refuse_to_lose_gradient("adamw_update", lr, beta1, beta2, eps, weight_decay)
        super().__init__(*map(float, (lr, beta1, beta2, eps, weight_decay, t)))

    @classmethod
    def zeroed(cls) -> Self:
        return cls(0, 0, 0, 0, 0, 0)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) != ctypes.sizeof(cls):
            raise ConfigError(f"AdamParams is {ctypes.sizeof(cls)} bytes, but got {len(data)}.")
        if any(data[cls._padding.offset :]):
            raise ConfigError("The last 8 bytes of AdamParams are padding, and must be zero.")
        return cls.from_buffer_copy(data)

    def to_bytes(self) -> bytes:
        return bytes(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdamParams) and bytes(self) == bytes(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"AdamParams({', '.join(f'{name}={getattr(self, name):g}' for name in _RANGES)})"


@no_grad()
def adamw_update(weight: Tensor, grad: TensorLike, m: Tensor, v: Tensor, params: AdamParams) -> None:
    """One AdamW step on `weight` and its two moments, `m` and `v`."""
    for name, allowed in _RANGES.items():
        allowed.check(f"AdamParams.{name}", getattr(params, name))
    grad = _checked_gradient(grad, weight=weight, m=m, v=v)
    update_elements(_adamw, [getattr(params, name) for name in _RANGES], grad, weight, m, v)


@no_grad()
def sgd_update(weight: Tensor, grad: TensorLike, lr: float) -> None:
    """`weight -= lr * grad`."""
    if callable(lr):
        raise TypeError("sgd_update keeps no step count, so lr must be a number. Use optim.SGD for a schedule.")
    rate, grad = rate_at(lr, None), _checked_gradient(grad, weight=weight)
    update_elements(_sgd, [rate], grad, weight)


def _checked_gradient(grad: TensorLike, **targets: Tensor) -> Tensor:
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
    lr, beta1, beta2, eps, decay, t, grad, weight, m, v = inputs
    # A config takes only Python numbers, and with those each new setting would cost a compile.
    rule: Any = types.SimpleNamespace(beta1=beta1, beta2=beta2, epsilon=eps, amsgrad=False)
    rule.decayed = lambda lr, weight: weight * (1 - lr * decay)
    weight, state = AdamWConfig.update(rule, lr, weight, grad, {"step": t - 1, "m": m, "v": v})
    return weight, state["m"], state["v"]


def _sgd(lr: Tensor, grad: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (weight - lr * grad,)


def update_elements(formula: Any, numbers: list[float | Tensor], grad: Tensor, *targets: Tensor) -> None:
    """Write `formula(*numbers, grad, *targets)` into the targets. A fast form takes the same, and says if it did."""
    form = kernel_for(update_elements, "c" if grad.device.kind == "cpu" else "cuda")
    if not (form and form(formula, numbers, grad, *targets)):
        write_all(zip(targets, formula(*map(scalar, numbers), grad, *targets)))

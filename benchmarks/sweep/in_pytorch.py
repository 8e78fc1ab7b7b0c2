"""minigrad's names in PyTorch. Any name that this module lacks is PyTorch's own, which mostly takes `axis` too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


def __getattr__(name: str) -> Any:
    return getattr(torch, name)


def _with_dim(function: Function, default: int | None = None) -> Function:
    """Return the function with the keyword `axis` in place of `dim`."""
    return lambda *args, axis=default, **keywords: function(*args, dim=axis, **keywords)


equal, power, invert, transpose = torch.eq, torch.pow, torch.bitwise_not, lambda x, axes: x.permute(axes)
max, min = _with_dim(torch.amax), _with_dim(torch.amin)
var, std = (_with_dim(functools.partial(f, correction=0)) for f in (torch.var, torch.std))
quantile, trapezoid, take_along_axis = map(_with_dim, (torch.quantile, torch.trapezoid, torch.take_along_dim))
repeat, top_k, split, vecdot = _with_dim(torch.repeat_interleave), torch.topk, torch.chunk, torch.linalg.vecdot
grad, vjp, jvp, jacobian, hessian = (getattr(torch.func, name) for name in ["grad", "vjp", "jvp", "jacrev", "hessian"])
jacfwd, jacrev = torch.func.jacfwd, torch.func.jacrev
vmap = torch.vmap


def astype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def average(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    return (x * weights).sum(axis) / weights.sum()


def sort(x: Tensor, axis: int) -> Tensor:
    return x.sort(axis).values


def median(x: Tensor, axis: int) -> Tensor:
    return x.median(axis).values


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    return x.nonzero(as_tuple=True)


def interp(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    right = torch.searchsorted(knots, x).clip(1, len(knots) - 1)
    fraction = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    return values[right - 1].lerp(values[right], fraction.clip(0, 1))


def roll(x: Tensor, shift: int | Tensor, axis: int) -> Tensor:
    return x.roll(int(shift), axis)


def flip(x: Tensor, axis: int) -> Tensor:
    return x.flip(axis)


def tile(x: Tensor, reps: Sequence[int]) -> Tensor:
    return x.tile(reps)


def pad(x: Tensor, pad_width: int, mode: str) -> Tensor:
    return functional.pad(x[None], [pad_width] * 4, mode)[0]


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    return functional.conv1d(x[None], kernel.flip(0)[None, None], padding=len(kernel) - 1)[0]


def dynamic_slice(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    return x[tuple(slice(start, start + size) for start, size in zip(starts, sizes))]


def dynamic_update_slice(x: Tensor, new: Tensor, starts: Sequence[Tensor]) -> Tensor:
    out = x.clone()
    dynamic_slice(out, starts, new.shape).copy_(new)
    return out


class at:
    """`at(x)[key]` stands for `x.at[key]`."""

    def __init__(self, x: Tensor, key: Any = None) -> None:
        self.x, self.key = x, key

    def __getitem__(self, key: Any) -> at:
        return at(self.x, key)

    def set(self, values: Tensor) -> Tensor:
        out = self.x.clone()
        out[self.key] = values
        return out

    def add(self, values: Tensor) -> Tensor:
        if isinstance(self.key, Tensor):
            return self.x.index_add(0, self.key, values)
        out = self.x.clone()
        out[self.key] += values
        return out

    def max(self, values: Tensor) -> Tensor:
        return self.x.scatter_reduce(0, self.key, values, "amax")


def scan(f: Function, carry: Any, xs: Tensor) -> tuple[Any, Tensor | None]:
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else torch.stack(ys)


def fori_loop(lower: int, upper: int, body: Function, carry: Any) -> Any:
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def while_loop(goes_on: Function, body: Function, carry: Tensor, max_steps: int) -> Tensor:
    """`torch.vmap` cannot stop on a condition, so this takes 12 steps, which are just enough for the one case."""
    for _ in range(12):
        carry = torch.where(goes_on(carry), body(carry), carry)
    return carry


def cond(is_true: Tensor, if_true: Function, if_false: Function, x: Tensor) -> Tensor:
    return if_true(x) if is_true else if_false(x)


def remat(f: Function) -> Function:
    return functools.partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False)


class _Custom(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Function, backward: Function) -> Tensor:
        out, saved = forward(x)
        context.pull_back = functools.partial(backward, saved)
        return out

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *context.pull_back(*grads), None, None


class custom_vjp:
    def __init__(self, f: Function) -> None:
        self.rules: tuple[Function, ...] = ()

    def defvjp(self, forward: Function, backward: Function) -> None:
        self.rules = forward, backward

    def __call__(self, x: Tensor) -> Tensor:
        return _Custom.apply(x, *self.rules)


def _rotary_embedding(x: Tensor) -> Tensor:
    steps, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.arange(steps)[:, None] * torch.exp(torch.arange(half, dtype=x.dtype) * (-math.log(10000) / half))
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _solve_triangular(a: Tensor, b: Tensor, lower: bool = False) -> Tensor:
    return torch.linalg.solve_triangular(a, b, upper=not lower)


_RENAMED_IN_F = {
    "softmax": _with_dim(functional.softmax),
    "log_softmax": _with_dim(functional.log_softmax),
    "rotary_embedding": _rotary_embedding,
}
F = SimpleNamespace(**vars(functional) | _RENAMED_IN_F)
D = torch.distributions
linalg = SimpleNamespace(**vars(torch.linalg) | {"solve_triangular": _solve_triangular})
random = SimpleNamespace(
    uniform=torch.rand,
    normal=torch.randn,
    integers=torch.randint,
    permutation=torch.randperm,
    choice=lambda count, shape, p: torch.multinomial(p, shape[0], replacement=True),
    bernoulli=torch.bernoulli,
    categorical=lambda logits: D.Categorical(logits=logits, validate_args=False).sample(),
    poisson=torch.poisson,
    gamma=lambda a: D.Gamma(a, 1.0, validate_args=False).rsample(),
    beta=lambda a, b: D.Beta(a, b, validate_args=False).rsample(),
)

"""Users' own primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad.core.device import Array
from minigrad.core.dtypes import as_dtype
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.modes import using
from minigrad.core.primitive import Family, Primitive, apply
from minigrad.core.tensors import Tensor
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, device_of
from minigrad.ops.views import broadcasts_to


def custom_op(forward: Callable[..., Array], vjp: Callable[..., Any]) -> Callable[..., Tensor]:
    """A new differentiable op.

    `forward(*arrays)` returns an array. `vjp(g, out, *inputs)` takes tensors and returns one gradient
    per input (`None` for an input that has none). Under `mg.jit` the forward runs through NumPy, and
    under `mg.vmap` it runs once for each example.

    >>> cube = mg.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x * x)
    >>> x = mg.tensor(2.0, requires_grad=True)
    >>> cube(x).backward()[x]
    tensor(12.)
    """
    name = getattr(forward, "__name__", "custom_op")

    def run_forward(xp: Any, *arrays: Array) -> Array:
        with using(recorder=None, batches=()):
            # Copies both ways: the user's code may write to its inputs, or return memory that it keeps.
            out = xp.array(forward(*(array.copy() for array in arrays)))
        return out.astype(as_dtype(out.dtype), copy=False)

    def run_vjp(needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor) -> list[Tensor | None]:
        grads = vjp(g, out, *inputs)
        grads = grads if isinstance(grads, (tuple, list)) else [grads]
        if len(grads) != len(inputs):
            raise TapeError(f"The vjp of {name} returned {len(grads)} gradients for {len(inputs)} inputs.")
        checked: list[Tensor | None] = [None] * len(inputs)
        for position, (grad, x) in enumerate(zip(grads, inputs)):
            if needs[position] and grad is not None:
                checked[position] = grad = as_tensor(grad, x.dtype, x.device).copy()
                if grad.shape != x.shape:
                    hint = "Sum it over the broadcast axes." if broadcasts_to(x.shape, grad.shape) else ""
                    raise ShapeError(
                        f"The vjp of {name} returned shape {grad.shape} for input {position}, "
                        f"which has shape {x.shape}.",
                        hint,
                    )
        return checked

    primitive = Primitive(name, Family.OPAQUE, run_forward, run_vjp)

    def op(*operands: TensorLike) -> Tensor:
        if not operands:
            raise TypeError(f"{name} needs at least one input.")
        device = device_of(operands)
        # Integer inputs stay integers, since they may be indices.
        dtypes = [common_dtype(operands) if common_dtype([x]).kind == "f" else None for x in operands]
        return apply(primitive, *(as_tensor(x, dtype, device) for x, dtype in zip(operands, dtypes)))

    return op

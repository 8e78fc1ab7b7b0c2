"""What element-wise ops share: how they are defined, promoted and broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.errors import ShapeError
from minigrad.core.primitive import Family, Primitive, apply, define, each
from minigrad.ops.operands import TensorLike, all_scalars, promote

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


def elementwise(
    name: str, kernel: str, *rules: Callable[..., Any], forward: Callable[..., Any] | None = None, **fields: Any
) -> Primitive:
    """Define an element-wise primitive from its C expression and one derivative rule per input.

    The forward is the array module's function of the same name, unless one is given.
    """
    forward = forward or (lambda xp, *arrays, **attrs: getattr(xp, name)(*arrays))
    return define(name, Family.ELEMENTWISE, forward, vjp=each(*rules) if rules else None, kernel=kernel, **fields)


def broadcast_shapes(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}.",
            "Counting from the last axis, sizes must be equal or 1; add an axis with x[:, None] if one is missing.",
        ) from None


def run(primitive: Primitive, *operands: TensorLike, floating: bool = False, **attrs: Any) -> Tensor:
    """Apply an element-wise primitive to operands of any kind. With `floating`, integers become floats."""
    return run_promoted(primitive, operands, promote(*operands, floating=floating), attrs)


def run_promoted(
    primitive: Primitive, operands: Sequence[TensorLike], inputs: Sequence[Tensor], attrs: dict[str, Any]
) -> Tensor:
    try:
        out = apply(primitive, *inputs, **attrs)
    except ValueError:
        broadcast_shapes(primitive.name, *(x.shape for x in inputs))  # says it better, if that was the cause
        raise
    if not out._data.ndim:
        out._is_scalar = all_scalars(operands)
    return out

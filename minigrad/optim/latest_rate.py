"""Remembering the rate of an optimizer's latest step."""

from __future__ import annotations

from typing import TypeAlias

from minigrad.core import CPU, Tensor, float64, outside_trace
from minigrad.core.slots import is_mapped, set_name
from minigrad.ops.creation import zeros
from minigrad.ops.operands import as_tensor
from minigrad.ops.writes import write

LastRate: TypeAlias = float | tuple[float, ...] | None
_NONE_YET = -0.5


class LatestRate:
    """It is kept in tensors that the step writes, so it is right after compiled steps, loops and branches too."""

    def __init__(self) -> None:
        # A rate is never negative, so -n can mean: see the vector with a rate for each of n members.
        self._rate = set_name(Tensor(_NONE_YET, float64), "last_lr")
        self._vectors: dict[int, Tensor] = {}

    def set(self, rate: LastRate | Tensor) -> None:
        value = as_tensor(_NONE_YET if rate is None else rate, float64, CPU)
        if is_mapped(value):  # each example of a vmap has its own, and none outlives it
            return
        if value.ndim:
            with outside_trace():
                vector = self._vectors.setdefault(len(value), zeros(len(value), float64))
            write(vector, value.to(CPU))
            value = as_tensor(-len(value), float64, CPU)
        write(self._rate, value if value.device is CPU else value.to(CPU))

    def get(self) -> LastRate:
        rate = self._rate.item()
        return rate if rate >= 0 else None if rate == _NONE_YET else tuple(self._vectors[int(-rate)].tolist())

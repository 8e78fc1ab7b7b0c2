"""Remembering the learning rate of an optimizer's latest step, which users read as `opt.last_lr`."""

from __future__ import annotations

from typing import TypeAlias

from minigrad.core import CPU, Tensor, float64, outside_trace
from minigrad.core.slots import is_mapped, set_name
from minigrad.ops.creation import zeros
from minigrad.ops.operands import as_tensor
from minigrad.ops.writes import write

# One rate, or one for each member of an ensemble, or None before the first step.
LastRate: TypeAlias = float | tuple[float, ...] | None
_NONE_YET = -0.5  # the code for None: it is neither a rate nor minus a number of members


class LatestRate:
    """The latest rate, kept in tensors that each step writes.

    Compiled code runs no Python, so it could not set an attribute. It does write tensors, so they are right after
    compiled steps, loops and branches too. One number, `_rate`, encodes all three cases, since no rate is negative:

    - 0 or more is the rate itself.
    - `_NONE_YET` means that there has been no step.
    - -n means that each of the n members of an ensemble had its own rate, and that `_vectors[n]` holds those rates.
    """

    def __init__(self) -> None:
        self._rate = set_name(Tensor(_NONE_YET, float64), "last_lr")
        self._vectors: dict[int, Tensor] = {}

    def set(self, rate: LastRate | Tensor) -> None:
        value = as_tensor(_NONE_YET if rate is None else rate, float64, CPU)
        if is_mapped(value):
            # Inside `mg.vmap` each example has its own rate, and none of those can be kept after the vmap ends.
            return
        if value.ndim:
            with outside_trace():  # the vector outlives this call, so it must be a real tensor even under `mg.jit`
                vector = self._vectors.setdefault(len(value), zeros(len(value), float64))
            write(vector, value.to(CPU))
            value = as_tensor(-len(value), float64, CPU)
        write(self._rate, value if value.device is CPU else value.to(CPU))

    def get(self) -> LastRate:
        rate = self._rate.item()
        if rate >= 0:
            return rate
        if rate == _NONE_YET:
            return None
        return tuple(self._vectors[int(-rate)].tolist())

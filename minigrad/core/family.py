"""A family holds what all the ops of one kind, such as the reductions, have in common.

`mg.jit` and `mg.vmap` need to know more about an op than its forward function and its derivative. Those facts are the
same for `sum`, `max` and `prod`, say, so they are written once, for the family. The families are in `ops/families.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minigrad.core.dtypes import DType


@dataclass(frozen=True, eq=False)
class Family:
    """One kind of op."""

    name: str
    # For `mg.jit`: a function that finds the result's shape and dtype without running the op.
    shape: Callable[..., tuple[tuple[int, ...], DType]] | None
    # For `mg.vmap`: the batching rule, which applies the op to a whole stack of examples.
    batch: Callable[..., Any]
    # Whether the result shares the first input's memory.
    is_view: bool = False
    # For the compiler: the functions that write code for such an op, under the keys "c" and "cuda". Under "eager"
    # there may also be a function that runs a large op of this family on compiled code.
    kernels: dict[str, Callable[..., Any]] = field(default_factory=dict)

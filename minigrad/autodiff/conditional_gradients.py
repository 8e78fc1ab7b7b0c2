"""Gradients that exist in some calls and not in others, because a compiled branch or loop decides.

In eager mode, a parameter that only the branch not taken uses gets no gradient, and optimizers leave it alone.
Compiled code has one shape for all calls. So there, such a gradient is a pair: its values, and a flag that says
whether it exists. The pair travels through the sweep, the loops and the gradient maps, up to the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from minigrad.core import AbstractArray, Tensor
from minigrad.core.slots import array_of
from minigrad.ops.checks import assume
from minigrad.ops.logic import where

# A bool on the CPU that says whether a gradient exists. `None` means that it does in every call.
Flag: TypeAlias = Tensor | None


class Conditional(NamedTuple):
    """A gradient that exists only if `present` holds. Otherwise its `values` are zeros."""

    values: Tensor
    present: Tensor


Entry: TypeAlias = Tensor | Conditional


def both(a: Flag, b: Flag) -> Flag:
    if a is None or a is b:
        return b
    return a if b is None else a & b


def either(a: Flag, b: Flag) -> Flag:
    if a is None or b is None:
        return None
    return a if a is b else a | b


def zero_unless(present: Flag, values: Tensor) -> Tensor:
    if present is None:
        return values
    return where(present.to(values.device), values, values.dtype.type(0))


def entry_of(values: Tensor, present: Flag) -> Entry:
    return values if present is None else Conditional(values, present)


def parts_of(entry: Entry) -> tuple[Tensor, Flag]:
    return entry if isinstance(entry, Conditional) else (entry, None)


def changed(entry: Entry, change: Callable[[Tensor], Tensor]) -> Entry:
    """The entry with `change` applied to its values. It exists in the same calls."""
    values, present = parts_of(entry)
    return entry_of(zero_unless(present, change(values)), present)


def resolved(entry: Entry | None) -> Entry | None:
    """Once the flag has a value, as it does after the call, the gradient is simply there or not."""
    if not isinstance(entry, Conditional) or isinstance(array_of(entry.present), AbstractArray):
        return entry
    return entry.values if array_of(entry.present) else None


def assume_present(entry: Entry) -> Tensor:
    """The values, for Python code that would do something else if there were none."""
    values, present = parts_of(entry)
    if present is not None:
        assume(
            present,
            "it reads a gradient that does not exist in this call, since a branch or a loop has not used the tensor",
            "Leave the map to the optimizer, its arithmetic, mg.tree.map and optim.global_norm, or read it with "
            "grads.get(w, mg.zeros_like(w)).",
        )
    return values

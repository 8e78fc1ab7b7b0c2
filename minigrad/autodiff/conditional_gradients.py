"""Gradients that exist in some calls and not in others, because a compiled branch or loop decides.

Take `loss = mg.cond(test, lambda: 2 * a, lambda: 3 * b)`. In eager mode, if `test` is true, `b` is never used. It is
then absent from the gradient map, and the optimizer leaves it alone. That differs from a gradient of zero, with which
momentum and weight decay would still move `b`.

Under `mg.jit`, the same compiled code serves both values of `test`, so the map must have entries for both `a` and
`b`. To keep the meaning of eager mode, each such entry is a `Conditional`: the gradient's values, and a *flag* that
says at run time whether the gradient exists. In a call that takes the first branch, `a` gets `Conditional(2, True)` and
`b` gets `Conditional(0, False)`. The pair travels through the sweep, through loops and through the gradient maps to the
optimizer, which updates the parameter only if the flag is true.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from minigrad.core import AbstractArray, Tensor
from minigrad.core.slots import array_of
from minigrad.ops.checks import assume
from minigrad.ops.logic import where

# A 0-d bool tensor on the CPU that says whether a gradient exists. `None` means that it exists in every call.
Flag: TypeAlias = Tensor | None


class Conditional(NamedTuple):
    """A gradient that exists only if `present` is true. If `present` is false, `values` is all zeros."""

    values: Tensor
    present: Tensor


# What a gradient map holds under one id.
Entry: TypeAlias = Tensor | Conditional


def both(a: Flag, b: Flag) -> Flag:
    """Return the flag that is true if both flags are."""
    if a is None or a is b:
        return b
    return a if b is None else a & b


def either(a: Flag, b: Flag) -> Flag:
    """Return the flag that is true if at least one of the flags is."""
    if a is None or b is None:
        return None
    return a if a is b else a | b


def zero_unless(present: Flag, values: Tensor) -> Tensor:
    """Return `values` if the flag is true, and otherwise zeros, even where `values` is NaN or infinite."""
    if present is None:
        return values
    return where(present.to(values.device), values, values.dtype.type(0))


def entry_of(values: Tensor, present: Flag) -> Entry:
    """Pack a gradient and its flag into an `Entry`."""
    return values if present is None else Conditional(values, present)


def values_and_flag(entry: Entry) -> tuple[Tensor, Flag]:
    """Unpack an `Entry` into the gradient and its flag."""
    return entry if isinstance(entry, Conditional) else (entry, None)


def map_entry(entry: Entry, change: Callable[[Tensor], Tensor]) -> Entry:
    """Return a new entry whose values are `change(values)`, and which exists in the same calls as the old entry."""
    values, present = values_and_flag(entry)
    return entry_of(zero_unless(present, change(values)), present)


def resolved(entry: Entry | None) -> Entry | None:
    """Replace a `Conditional` whose flag can be read by its values, or by `None` if the flag is false.

    The flag can be read once the compiled call has returned. During the trace, the entry is returned unchanged.
    """
    if not isinstance(entry, Conditional) or isinstance(array_of(entry.present), AbstractArray):
        return entry
    return entry.values if array_of(entry.present) else None


def assume_present(entry: Entry) -> Tensor:
    """Return the entry's values, for Python code that cannot handle a flag, such as `grads[w]`.

    The trace goes on as if the gradient existed. A call in which it does not exist runs in eager mode instead.
    """
    values, present = values_and_flag(entry)
    if present is not None:
        assume(
            present,
            "it reads a gradient that does not exist in this call, since a branch or a loop has not used the tensor",
            "Leave the map to the optimizer, its arithmetic, mg.tree.map and optim.global_norm, or read it with "
            "grads.get(w, mg.zeros_like(w)).",
        )
    return values

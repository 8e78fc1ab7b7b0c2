"""The table of primitives, and `apply`: the one place where an op runs and goes on the tape."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minigrad.core import tensors
from minigrad.core.arrays import clone
from minigrad.core.device import QUIET, Array, Device
from minigrad.core.errors import DeviceError
from minigrad.core.modes import NoValues, is_plain, mode

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor

# vjp(needs, g, out, *inputs, **attrs) gives a gradient for each input whose entry in `needs` is true.
Vjp: TypeAlias = Callable[..., Sequence[Any]]


class Family(enum.Enum):
    """How an op's output relates to its inputs. Shape rules and kernels are written per family."""

    ELEMENTWISE = enum.auto()  # inputs broadcast, and each output element stands alone
    REDUCTION = enum.auto()  # the axes in `axis` are folded away
    SCAN = enum.auto()  # a running total along `axis`
    VIEW = enum.auto()  # the same memory, read another way
    GATHER = enum.auto()  # reads at places that integer tensors give
    SCATTER = enum.auto()  # writes at such places
    JOIN = enum.auto()  # each input fills one slice of the output
    CONTRACTION = enum.auto()  # a matrix product
    MATRIX = enum.auto()  # a factorisation of the last two axes
    CHECK = enum.auto()  # passes its input on, or raises
    FUSED = enum.auto()  # short for other primitives, which `expand` spells out
    SHORTCUT = enum.auto()  # the same, but met only in plain mode: see `shortcuts.py`
    OPAQUE = enum.auto()  # nothing is known but its forward


@dataclass(frozen=True, slots=True, eq=False)
class Primitive:
    """One op, as plain mode, the backward sweep and the compiler all see it."""

    name: str
    family: Family
    forward: Callable[..., Array]  # forward(xp, *arrays, **attrs)
    vjp: Vjp | None = None  # written in tensor ops, so it can be differentiated and compiled too
    reads_inputs: bool = True  # whether `vjp` needs the inputs' values, or just their shapes
    kernel: str | None = None  # a C expression: one element, or one step of a reduction
    integer_kernel: str | None = None  # the same for integers, where it differs
    expand: Callable[..., Tensor] | None = None
    # array_vjp(needs, g, out, saved, *arrays, **attrs) is `vjp` on NumPy arrays, for speed. It may decline with None.
    array_vjp: Callable[..., Sequence[Array | None] | None] | None = None


PRIMITIVES: dict[str, Primitive] = {}
_VIEW = Family.VIEW  # looking it up on the enum is slow


def define(name: str, family: Family, forward: Callable[..., Array], **fields: Any) -> Primitive:
    """Add a primitive to the table."""
    assert name not in PRIMITIVES, name
    PRIMITIVES[name] = Primitive(name, family, forward, **fields)
    return PRIMITIVES[name]


def each(*rules: Callable[..., Any]) -> Vjp:
    """Make a vjp from one `rule(g, out, *inputs, **attrs)` per input. Only the needed ones run."""

    def vjp(needs: Sequence[bool], *args: Tensor, **attrs: Any) -> list[Any]:
        return [rule(*args, **attrs) if needed else None for rule, needed in zip(rules, needs)]

    return vjp


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One op on the tape. It holds its output's array, not the tensor, so there are no cycles."""

    id: int  # the output's id; ids grow with time, so they also order the tape
    primitive: Primitive
    inputs: tuple[Tensor, ...] | None  # None once a backward pass has freed the node
    needs: list[bool]  # which inputs needed a gradient when the op ran
    attrs: dict[str, Any]
    output: Array
    saved: Any = None  # what a shortcut keeps for its derivative


def dense(device: Device, data: Array) -> Array:
    if isinstance(data, np.generic):
        return np.asarray(data)
    return data if data.flags.c_contiguous else device._run(clone, data)


def apply(primitive: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Check devices, run the forward (or record it for `mg.jit`), and put the op on the tape."""
    first = inputs[0]
    device = first.device
    arrays, needs = [], []
    for x in inputs:
        if x.device is not device:
            raise DeviceError(
                f"{primitive.name} got tensors on '{device}' and '{x.device}'.", f"Move one with .to('{device}')."
            )
        arrays.append(x._data)
        needs.append(x._requires_grad)

    is_view = primitive.family is _VIEW
    if is_usual := is_plain(device):
        data = QUIET.copy().run(primitive.forward, np, *arrays, **attrs)
    else:
        data = _run_otherwise(primitive, inputs, arrays, attrs)
    if not (is_view or (is_usual and data.ndim and data.flags.c_contiguous) or isinstance(data, NoValues)):
        data = dense(device, data)  # one layout, so views alias the same way in every mode

    out = tensors.wrap(data, device)
    if is_view:
        out._base = first._owner
    if True in needs and mode.grad and data.dtype.kind == "f":
        out._node = Node(out.id, primitive, inputs, needs, attrs, data)
        out._requires_grad = True
    if not is_usual and mode.observer is not None:
        mode.observer.after_op(primitive, inputs, out)
    return out


def _run_otherwise(primitive: Primitive, inputs: Sequence[Tensor], arrays: list[Array], attrs: dict[str, Any]) -> Array:
    for batch in mode.batches[::-1]:  # the innermost vmap that maps over an input runs the op
        if (data := batch.apply(primitive, inputs, attrs)) is not None:
            return data
    if mode.recorder is not None:
        return mode.recorder.apply(primitive, inputs, attrs)
    return inputs[0].device._run(primitive.forward, *arrays, **attrs)

"""An op is one entry in a table: its forward, its derivative, and what else other parts need to know of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Family:
    """The rules that ops of one kind share, such as all the reductions. They are in `ops/families.py`."""

    name: str
    shape: Callable[..., Any] | None  # for `mg.jit`: the result's shape and dtype, from those of the inputs
    batch: Callable[..., Any]  # for `mg.vmap`: the op on a whole stack of examples
    is_view: bool = False  # whether the result shares the first input's memory
    kernels: dict[str, Callable[..., Any]] = field(default_factory=dict)  # the compiler adds "c" and "cuda"


@dataclass(frozen=True, slots=True, eq=False)
class Primitive:
    """One op. To understand training, only the first four fields matter."""

    name: str
    family: Family
    # forward(xp, *arrays, **attrs) computes the result. `xp` is NumPy, or CuPy on a GPU.
    forward: Any
    # vjp(needs, g, out, *inputs, **attrs) turns `g`, the gradient of the result, into one for each input that needs
    # one. It is written in tensor ops, so it can be differentiated and compiled in turn.
    vjp: Any = None

    reads_inputs: bool = True  # whether `vjp` needs the inputs' values, or just their shapes
    axes: tuple[str, ...] = ()  # the names of the attributes that hold an axis or a tuple of them
    batch: Callable[..., Any] | None = None  # in place of the family's rule
    kernel: str | None = None  # a C expression for one element, or for one step of a reduction
    integer_kernel: str | None = None  # the same for integers, where it differs
    identity: float = 0  # what a reduction starts from
    run: Callable[..., Any] | None = None  # for an op that is more than a forward: a composite, or a user's own
    definition: Any = None  # a composite's, in tensor ops
    spans_devices: bool = False  # whether its inputs may be on several
    is_inlined: bool = False  # whether the definition may stand in for the op, derivative and all


PRIMITIVES: dict[str, Primitive] = {}


def define(name: str, family: Family, forward: Any, **fields: Any) -> Primitive:
    """Add an op to the table."""
    assert name not in PRIMITIVES, name
    PRIMITIVES[name] = Primitive(name, family, forward, **fields)
    return PRIMITIVES[name]


def each(*rules: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Make a vjp from one `rule(g, out, *inputs, **attrs)` for each input. Only the needed ones run."""

    def vjp(needs: Sequence[bool], *args: Any, **attrs: Any) -> list[Any]:
        return [rule(*args, **attrs) if needed else None for rule, needed in zip(rules, needs)]

    return vjp

"""The table of ops. Each op, such as `add` or `matmul`, is one `Primitive`: a forward function and a derivative rule.

The derivative rule is a *vjp* (vector-Jacobian product): it turns the gradient of the op's result into the gradients
of the op's inputs. For `out = a * b`, it turns the gradient `g` of `out` into `g * b` for `a` and `g * a` for `b`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from minigrad.core.family import Family

Attrs: TypeAlias = dict[str, Any]  # an op's arguments that are not tensors, such as an axis, by name


@dataclass(frozen=True, slots=True, eq=False)
class Primitive:
    """One op. To understand training, only the first four fields matter."""

    name: str
    family: Family  # the kind of op, such as element-wise or reduction
    # forward(xp, *arrays, **attrs) computes the result. `xp` is the array module: NumPy, or CuPy on a GPU.
    forward: Any
    # vjp(needs, g, out, *inputs, **attrs) returns a gradient for each input, given the gradient `g` of the result
    # `out`. It may skip input i if `needs[i]` is false. It uses tensor ops, so it can be differentiated and compiled.
    vjp: Any = None

    reads_inputs: bool = True  # whether `vjp` needs the inputs' values, and not just their shapes
    is_linear: bool = (
        False  # whether forward mode may apply the op itself to a tangent, though its family is not linear
    )
    jvp: Any = None  # how forward mode goes through a loop
    axes: tuple[str, ...] = ()  # the names of the `attrs` that hold an axis or a tuple of axes
    batch: Callable[..., Any] | None = None  # how `mg.vmap` runs the op on a batch, if not as its family does
    kernel: str | None = None  # a C expression that computes one element, or takes one more term into a reduction
    integer_kernel: str | None = None  # the C expression for integers, if it differs
    identity: float = 0  # the value that a reduction starts from, such as 0 for a sum
    # A *composite*, such as a convolution, is an op whose `definition` is a function written in other tensor ops.
    definition: Any = None
    is_inlined: bool = False  # whether the ops of `definition` may go on the tape one by one, in place of this op
    run: Callable[..., Any] | None = None  # if set, `apply` just calls run(primitive, inputs, attrs), as for composites
    spans_devices: bool = False  # whether the inputs may be on different devices, as those of `mg.scan` may


PRIMITIVES: dict[str, Primitive] = {}


def define(name: str, family: Family, forward: Any, **fields: Any) -> Primitive:
    """Add an op to the table, and return it. `fields` are the other fields of `Primitive`."""
    assert name not in PRIMITIVES, name
    PRIMITIVES[name] = Primitive(name, family, forward, **fields)
    return PRIMITIVES[name]


def per_input(*rules: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Build a vjp from one function per input: `rules[i](g, out, *inputs, **attrs)` returns the gradient of input i."""

    def vjp(needs: Sequence[bool], *args: object, **attrs: object) -> list[Any]:
        return [rule(*args, **attrs) if needed else None for rule, needed in zip(rules, needs)]

    return vjp

"""Which ops have an infinite slope somewhere, and which tensors may have come through such a point.

`zero_times_infinity.py` explains the problem, so read its opening first. Its remedy costs extra work in the backward
pass. But the inputs of most ops were computed with no infinite slope on the way, and this file lets it skip those ops.

Each tensor on the tape gets `TensorFacts`, which `facts_after` works out from the facts of the op's inputs. They depend
only on the ops and on constants, not on the data, so they hold in compiled code too. The main fact is a set of
*hazards*: the kinds of singular point that the tensor may have come through. For an `x` that requires a gradient:

    x                  no hazard
    sqrt(x)            ROOT, since the slope is infinite at x = 0
    2 * sqrt(x) + 1    ROOT, inherited from the input
    sqrt(x * x)        only KINK, since x * x is never negative
    sqrt(x * x + 1)    no hazard, since x * x + 1 is at least 1

An op is *piecewise linear* if its slope is constant piece by piece, as for `add`, `relu` or indexing. Where such a
slope is zero, it is zero nearby too. Any other op is *curved*. The slope of a curved op may be zero at a single point,
and that zero then *hides* an infinite slope further back: the product of the two could be anything.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.core import Array, Primitive, Tensor
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE


class Hazard(enum.Flag):
    """A kind of singular point, at which the chain rule can end in 0 * infinity. `|` combines hazards into a set."""

    NONE = 0
    ROOT = enum.auto()  # the value is finite and the slope is not: sqrt(x) at 0
    KINK = enum.auto()  # the slope jumps, which matters only to a second derivative: abs(x) or a norm at 0
    UNKNOWN = enum.auto()  # the tensor is a gradient whose own derivative cannot be known: see `UNKNOWN_SLOPE`
    LOG = enum.auto()  # the value grows without bound, but slowly: log(x) at 0
    POLE = enum.auto()  # the value grows without bound, as a power does: 1 / x at 0
    OVERFLOW = enum.auto()  # the value is too large for its dtype: exp(100) in float32


# The hazards at which the op's value stays finite. At the other three, the value is infinite.
FINITE_VALUE_HAZARDS = Hazard.ROOT | Hazard.KINK | Hazard.UNKNOWN


class TensorFacts(NamedTuple):
    """What is known about a tensor without looking at the data."""

    varies: bool = False  # whether a gradient flows through the tensor
    lower_bound: float = -math.inf  # a lower bound on its elements
    hazards: Hazard = Hazard.NONE  # the hazards of the ops that it was computed by, as far as they still matter


_LOGS = {"log", "log2", "log10", "log1p"}
# The hazards of each op that has any. `singular_input` says which input they concern.
_HAZARDS = {
    "sqrt": Hazard.ROOT,
    "power": Hazard.ROOT | Hazard.POLE,
    "divide": Hazard.POLE,
    "polygamma": Hazard.POLE,
    **dict.fromkeys(["arcsin", "arccos", "arccosh"], Hazard.ROOT),
    **dict.fromkeys(["abs", "hypot"], Hazard.KINK),
    **dict.fromkeys([*_LOGS, "arctanh", "erfinv", "lgamma"], Hazard.LOG),
    **dict.fromkeys(["exp", "exp2", "expm1", "sinh", "cosh"], Hazard.OVERFLOW),
}
MAY_BE_SINGULAR = frozenset(_HAZARDS)
# These ops are singular only where their result is infinite.
SINGULAR_IF_INFINITE = frozenset(name for name, hazard in _HAZARDS.items() if not hazard & FINITE_VALUE_HAZARDS)

_PIECEWISE_LINEAR = {"add", "subtract", "negative", "copy", "transfer", "check_range", "where", "slice"}
_PIECEWISE_LINEAR |= {"sum", "cumsum", "sum_pool", "maximum", "minimum", "max", "min", "max_pool", "relu", "abs"}
_PIECEWISE_LINEAR |= {"sign", "floor", "ceil", "rint", "floor_divide", "remainder", "scatter_extreme", "nextafter"}
# The ops of these families only move elements around, so they are linear too.
DATA_MOVEMENT = (families.VIEW, families.GATHER, families.SCATTER, families.JOIN)
# A product is linear in each input while the other inputs are held fixed. (`chain` is the `g * slope` of a vjp.)
PRODUCTS = {"multiply", "chain", "matmul", "linear", "convolution", "transposed_convolution"}
# Where these ops flatten out towards infinity, their slopes fall faster than any power. So their zero slope rightly
# cancels a pole: exp(-1 / x) is flat as x falls to 0.
_EXPONENTIAL = {"exp", "exp2", "expm1", "sigmoid", "tanh", "erf", "erfc", "logaddexp"}
_NEVER_NEGATIVE = {"sqrt", "abs", "hypot", "relu", "exp", "exp2", "cosh", "sigmoid", "erfc", "softmax", "gaussian"}


def is_custom_op(primitive: Primitive) -> bool:
    """Return whether the op comes from `mg.custom_op`. The user chose its name, so the tables above do not apply."""
    # A custom op is in the family `OPAQUE`, and brings its own `run` function. So does `mg.remat`, but that op may also
    # have inputs on several devices.
    return primitive.family is families.OPAQUE and primitive.run is not None and not primitive.spans_devices


def is_piecewise_linear(primitive: Primitive) -> bool:
    return (primitive.name in _PIECEWISE_LINEAR and not is_custom_op(primitive)) or primitive.family in DATA_MOVEMENT


def own_hazard(primitive: Primitive, inputs: Sequence[TensorFacts]) -> Hazard:
    """Return the hazard that the op itself adds, given the facts of its inputs."""
    if primitive is UNKNOWN_SLOPE:
        return Hazard.UNKNOWN
    name = primitive.name
    if name not in _HAZARDS or primitive.family is not families.ELEMENTWISE:
        return Hazard.NONE
    x = inputs[singular_input(primitive)]
    if not x.varies and name != "hypot":  # hypot has its kink in both inputs, so the other one may vary
        return Hazard.NONE
    if name == "power" and inputs[1].lower_bound >= 1:  # x ** p has a finite slope at 0 if p >= 1
        return Hazard.NONE
    # An input that cannot be negative is at its minimum when it is zero. So its own slope is zero there, and the slope
    # of the whole function is zero too, if it has one. This is what makes the distance between equal points safe.
    if name in ("sqrt", "power") and x.lower_bound >= 0:
        return Hazard.KINK if x.lower_bound == 0 else Hazard.NONE
    # The same reasoning applies to the input of a logarithm, and to a divisor.
    if (name in _LOGS or name == "divide") and x.lower_bound >= 0:
        return Hazard.NONE
    return _HAZARDS[name]


def singular_input(primitive: Primitive) -> int:
    """Return the position of the input in which the op can be singular: the divisor, or else the first input."""
    return 1 if primitive.name == "divide" else 0


def singular_places(primitive: Primitive, out: Tensor | Array, inputs: Sequence[Tensor | Array]) -> Tensor | Array:
    """Return a mask of the elements at which an op with a hazard is at its singular point. Takes tensors or arrays."""
    name = primitive.name
    if primitive is UNKNOWN_SLOPE or name in ("sqrt", "abs", "hypot"):
        return out == 0
    if name == "power":
        return (inputs[0] == 0) & (inputs[1] < 1) & (inputs[1] != 0)
    if name in ("arcsin", "arccos", "arccosh"):
        return abs(inputs[0]) == 1
    return abs(out) == math.inf


def hidden_by(primitive: Primitive) -> Hazard:
    """Return the hazards that a zero slope of this curved op could hide. With any other hazard, zero is right."""
    if is_custom_op(primitive):
        return ~Hazard.OVERFLOW
    if primitive.name in _EXPONENTIAL or primitive.family is families.COMPOSITE:
        return FINITE_VALUE_HAZARDS | Hazard.LOG
    if primitive.name in _LOGS or primitive.name in ("sqrt", "arcsinh"):
        # Only these ops keep rising however flat they get, so only they can undo an overflow. log(exp(x)) has the
        # slope 1, although the slope of log is zero at infinity.
        return ~Hazard.NONE
    return ~Hazard.OVERFLOW


def facts_after(
    primitive: Primitive, inputs: Sequence[TensorFacts], is_square: bool, may_be_singular: bool = True
) -> TensorFacts:
    """Return the facts of an op's result.

    Args:
        primitive: The op.
        inputs: The facts of its inputs.
        is_square: Whether both inputs are the same tensor, as in `x * x`.
        may_be_singular: False if the op's values are known, and show that it is not at a singular point.
    """
    if not any(x.varies for x in inputs):
        return TensorFacts(varies=False, lower_bound=_lower_bound(primitive, inputs, is_square))
    inherited = Hazard.NONE
    for x in inputs:
        inherited |= x.hazards
    if inherited and not (is_piecewise_linear(primitive) or primitive.name in ("multiply", "chain")):
        # A curved op hands on only the hazards that it could hide, and never an overflow. But a layer such as `linear`
        # or `gelu` may grow as fast as its input does, and so hand a pole on to the next op.
        handed_on = hidden_by(primitive)
        if primitive.family is families.COMPOSITE or primitive.name == "logaddexp":
            handed_on |= Hazard.POLE
        inherited &= handed_on & ~Hazard.OVERFLOW
    own = own_hazard(primitive, inputs) if may_be_singular else Hazard.NONE
    return TensorFacts(varies=True, lower_bound=_lower_bound(primitive, inputs, is_square), hazards=inherited | own)


def _lower_bound(primitive: Primitive, inputs: Sequence[TensorFacts], is_square: bool) -> float:
    """Return a lower bound on the elements of an op's result, or minus infinity if none is known."""
    name = primitive.name
    bounds = [x.lower_bound for x in inputs]
    if is_custom_op(primitive):
        return -math.inf
    if name in _NEVER_NEGATIVE or (name == "multiply" and is_square):
        return 0
    if name == "add":
        return -math.inf if -math.inf in bounds else sum(bounds)
    if name == "maximum":
        return max(bounds)
    if name in ("where", "minimum"):
        return min(bounds[-2:])  # this leaves out the condition of `where`
    if name in ("copy", "transfer", "check_range", "slice", "gather", "max", "min") or primitive.family.is_view:
        return bounds[0]
    if name in ("multiply", "divide", "join", "sum", "cumsum") and min(bounds) >= 0:
        return 0
    return 0 if name == "power" and bounds[0] >= 0 else -math.inf

"""Which ops have an infinite slope somewhere, and which tensors have come through such a point.

This is worked out from the ops alone, so it holds for compiled code too. `zero_times_infinity.py` uses it to leave the
great majority of ops, which have no such point behind them, alone.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.core import Primitive
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE


class Hazard(enum.Flag):
    """A kind of point at which the chain rule can end in 0 * infinity."""

    NONE = 0
    ROOT = enum.auto()  # the value is finite and the slope is not: sqrt(x) at 0
    KINK = enum.auto()  # the slope jumps, which matters only to a second derivative: abs(x) or a norm at 0
    UNKNOWN = enum.auto()  # a gradient whose own derivative cannot be known
    LOG = enum.auto()  # the value grows without bound, slowly: log(x) at 0
    POLE = enum.auto()  # the value grows without bound, as a power does: 1 / x at 0
    OVERFLOW = enum.auto()  # the value is too large for its dtype: exp(100) in float32


FINITE = Hazard.ROOT | Hazard.KINK | Hazard.UNKNOWN  # those at which the value is finite


class Facts(NamedTuple):
    """What is known of a tensor before its values are."""

    varies: bool = False  # whether a gradient flows through it
    least: float = -math.inf  # no element is smaller
    hazards: Hazard = Hazard.NONE  # of the ops that it has come through


_LOGS = {"log", "log2", "log10", "log1p"}
# The hazard of each op that has one. It lies at the op's first input, but for `divide`.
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
SINGULAR_AT_INFINITY = frozenset(name for name, hazard in _HAZARDS.items() if not hazard & FINITE)

# The slopes of these ops are constant, at least piece by piece. So where one is zero, it is zero nearby too.
_STRAIGHT = {"add", "subtract", "negative", "copy", "transfer", "check_range", "where", "sum", "cumsum", "sum_pool"}
_STRAIGHT |= {"maximum", "minimum", "max", "min", "max_pool", "relu", "abs", "sign", "floor", "ceil", "rint"}
_STRAIGHT |= {"floor_divide", "remainder", "slice"}
_MOVES = (families.VIEW, families.GATHER, families.SCATTER, families.JOIN)
# These are straight in each input, while the others stay as they are.
PRODUCTS = {"multiply", "chain", "matmul", "linear", "convolution", "transposed_convolution"}
# Towards infinity, the slopes of these fall faster than any power. So they beat a pole: exp(-1 / x) is flat at 0.
_EXPONENTIAL = {"exp", "exp2", "expm1", "sigmoid", "tanh", "erf", "erfc", "logaddexp"}
_NEVER_NEGATIVE = {"sqrt", "abs", "hypot", "relu", "exp", "exp2", "cosh", "sigmoid", "erfc", "softmax", "gaussian"}


def is_custom_op(primitive: Primitive) -> bool:
    """Whether it is a `custom_op`, whose name says nothing of what it does."""
    return primitive.family is families.OPAQUE and primitive.run is not None and not primitive.spans_devices


def is_straight(primitive: Primitive) -> bool:
    return (primitive.name in _STRAIGHT and not is_custom_op(primitive)) or primitive.family in _MOVES


def own_hazard(primitive: Primitive, inputs: Sequence[Facts]) -> Hazard:
    """The hazard that the op itself adds."""
    if primitive is UNKNOWN_SLOPE:
        return Hazard.UNKNOWN
    name = primitive.name
    if name not in _HAZARDS or primitive.family is not families.ELEMENTWISE:
        return Hazard.NONE
    x = inputs[singular_input(primitive)]
    if not (x.varies or name == "hypot") or (name == "power" and inputs[1].least >= 1):
        return Hazard.NONE
    # An input that cannot be negative is at its minimum when it is zero. Its own slope is zero there, and that of
    # the whole function is too, if it has one. This is what makes a distance between equal points safe.
    if name in ("sqrt", "power") and x.least >= 0:
        return Hazard.KINK if x.least == 0 else Hazard.NONE
    if (name in _LOGS or name == "divide") and x.least >= 0:
        return Hazard.NONE
    return _HAZARDS[name]


def singular_input(primitive: Primitive) -> int:
    return 1 if primitive.name == "divide" else 0


def singular_places(primitive: Primitive, out: Any, inputs: Sequence[Any]) -> Any:
    """Where an op that has a hazard is at that point. It takes tensors or arrays."""
    name = primitive.name
    if primitive is UNKNOWN_SLOPE or name in ("sqrt", "abs", "hypot"):
        return out == 0
    if name == "power":
        return (inputs[0] == 0) & (inputs[1] < 1) & (inputs[1] != 0)
    if name in ("arcsin", "arccos", "arccosh"):
        return abs(inputs[0]) == 1
    return abs(out) == math.inf


def hidden_by(primitive: Primitive) -> Hazard:
    """The hazards that a zero in the slope of this curved op could hide."""
    if is_custom_op(primitive):
        return ~Hazard.OVERFLOW
    if primitive.name in _EXPONENTIAL or primitive.family is families.COMPOSITE:
        return FINITE | Hazard.LOG
    if primitive.name in _LOGS or primitive.name in ("sqrt", "arcsinh"):
        return ~Hazard.NONE  # only these rise for ever, however flat they get: log(exp(x)) has the slope 1
    return ~Hazard.OVERFLOW


def facts_after(primitive: Primitive, inputs: Sequence[Facts], is_square: bool, may_be_singular: bool = True) -> Facts:
    """The facts of an op's result. `is_square` says that it has one tensor as both of its inputs."""
    if not any(x.varies for x in inputs):
        return Facts(False, _least(primitive, inputs, is_square))
    inherited = Hazard.NONE
    for x in inputs:
        inherited |= x.hazards
    if inherited and not (is_straight(primitive) or primitive.name in ("multiply", "chain")):
        # A layer, such as `linear` or `gelu`, may grow as its input does, and so hand a pole on to the next op.
        may_grow = primitive.family is families.COMPOSITE or primitive.name == "logaddexp"
        inherited &= (hidden_by(primitive) | (Hazard.POLE if may_grow else Hazard.NONE)) & ~Hazard.OVERFLOW
    own = own_hazard(primitive, inputs) if may_be_singular else Hazard.NONE
    return Facts(True, _least(primitive, inputs, is_square), inherited | own)


def _least(primitive: Primitive, inputs: Sequence[Facts], is_square: bool) -> float:
    name, bounds = primitive.name, [x.least for x in inputs]
    if is_custom_op(primitive):
        return -math.inf
    if name in _NEVER_NEGATIVE or (name == "multiply" and is_square):
        return 0
    if name == "add":
        return -math.inf if -math.inf in bounds else sum(bounds)
    if name == "maximum":
        return max(bounds)
    if name in ("where", "minimum"):
        return min(bounds[-2:])
    if name in ("copy", "transfer", "check_range", "slice", "gather", "max", "min") or primitive.family.is_view:
        return bounds[0]
    if name in ("multiply", "divide", "join", "sum", "cumsum") and min(bounds) >= 0:
        return 0
    return 0 if name == "power" and bounds[0] >= 0 else -math.inf

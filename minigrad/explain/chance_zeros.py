"""Finding where "zero beats infinity" has hidden a derivative.

A gradient is zero *by choice* behind `where`, `clip` or `relu`, and then zero is right whatever the slope before
it. But it may be zero *by chance*, as that of `y * y` is at y = 0. If `y` is `sqrt(x)`, the product of the two
slopes is 0 * inf, whose true value no op can know. If `y` is `abs(x)` or a norm, the same goes for a second derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.sweep import pull_back
from minigrad.core import Node, Tensor, int64, wrap
from minigrad.core.slots import node_of
from minigrad.explain.probing import values_of
from minigrad.ops import families
from minigrad.ops.basics import sum_to
from minigrad.ops.logic import where
from minigrad.ops.views import RESHAPE, TRANSPOSE

_CHOOSERS = ("where", "maximum", "minimum", "relu", "sign", "floor", "ceil", "rint", "floor_divide", "remainder")
_POINTED = ("abs", "hypot")


class ChanceZeros:
    """Follows, through one backward sweep after another, which elements of each gradient are zero by chance."""

    def __init__(self) -> None:
        self._masks: dict[int, Tensor] = {}  # by the id of the node that the gradient is on its way to

    def hidden_order(self, node: Node, grad: Tensor, parts: Sequence[Any]) -> int:
        """Given a node's gradient and its inputs', the order of the derivative that is lost here, or 0."""
        primitive, inputs, mask = node.primitive, node.inputs or (), self._masks.pop(node.id, None)
        is_smooth = primitive.family is families.ELEMENTWISE and primitive.name not in _CHOOSERS
        if not is_smooth and (mask is None or primitive not in (RESHAPE, TRANSPOSE)):
            return 0
        mask = None if mask is None else mask & (grad == 0)
        out = wrap(node.output, grad.device)
        if mask is not None and primitive.name in _POINTED:
            return 2 * bool(values_of(mask & (out == 0)).any())
        if mask is not None:
            slopes = pull_back(node, inputs, node.needs, mask.astype(grad.dtype))
            if any(slope is not None and np.isinf(values_of(slope)).any() for slope in slopes):
                return int(np.isfinite(values_of(where(mask, out, 0))).all())
        # A constant zero, such as a mask that multiplies, is a choice too.
        makes_zeros = is_smooth and primitive.name not in _POINTED and (all(node.needs) or primitive.name == "power")
        for i, (x, part) in enumerate(zip(inputs, parts)):
            if part is None or (source := node_of(x)) is None:
                continue
            new = (part == 0) & (grad != 0) & (x == 0) if makes_zeros else None
            for found in (new, None if mask is None else slopes[i] != 0 if not makes_zeros else mask):
                if found is not None and values_of(found).any():
                    found = sum_to(found.astype(int64), x.shape) > 0
                    self._masks[source.id] = found | self._masks.get(source.id, False)
        return 0

"""Adding up the gradients of micro-batches."""

from __future__ import annotations

import sys

from minigrad.autodiff.gradient_maps import AnyGradients, GradientsParams, id_of
from minigrad.autodiff.models import Model
from minigrad.core.interpreters import current, host_only, lasting
from minigrad.core.modes import no_grad
from minigrad.core.tensors import Tensor
from minigrad.core.tracking import Tracked
from minigrad.ops import writes
from minigrad.ops.basics import chain
from minigrad.ops.checks import check_range
from minigrad.ops.creation import zeros
from minigrad.ops.operands import scalar
from minigrad.optim.adaptor import match_gradients


class GradientsAccumulator(Tracked):
    """Sums gradients over several backward passes. With weights, it forms their weighted mean instead.

    >>> w, accumulator = mg.tensor(1.0, requires_grad=True), optim.GradientsAccumulator()
    >>> for x in (mg.tensor([1, 2, 3]), mg.tensor([10])):
    ...     accumulator.accumulate([w], (w * x).mean().backward(), weight=len(x))
    >>> accumulator.grads()[w]
    tensor(4.)
    """

    __unwatched__ = ("_sums",)

    def __init__(self) -> None:
        host_only("making an accumulator", "Make it once, outside the function.")
        self._sums: dict[int, Tensor] = {}  # kept between rounds, so that compiled steps can use them in place
        self._total_weight = scalar(0.0)
        # These two are flags, which a compiled step sets as the plain one does.
        self._present: frozenset[int] = frozenset()
        self._is_weighted: bool | None = None

    @no_grad()
    def accumulate(self, module: Model, grads: AnyGradients, weight: float | Tensor | None = None) -> None:
        """Add the gradients of the parameters of `module`. `weight` is usually the micro-batch's size."""
        if self._is_weighted not in (None, weight is not None):
            raise ValueError("Give a weight with every micro-batch of a round, or with none of them.")
        params, found = match_gradients(module, grads)
        if weight is not None:
            weight = check_range(scalar(scalar(weight).reshape(())), 0, sys.float_info.max, _bad_weight)
            writes.write(self._total_weight, self._total_weight + weight)
        for path, param in params.items():
            total = self._sum_for(param)
            # With `chain`, an empty micro-batch's NaN does not count.
            writes.write(total, total + (found[path] if weight is None else chain(weight, found[path])))
        self._present |= {param.id for param in params.values()}
        self._is_weighted = weight is not None

    def _sum_for(self, param: Tensor) -> Tensor:
        current().depends_on(param, id_of)
        with lasting():
            if param.id not in self._sums:
                self._sums[param.id] = zeros(param.shape, param.dtype, param.device)
            writes.move(self._sums[param.id], param.dtype, param.device)
        return self._sums[param.id]

    def grads(self) -> GradientsParams:
        """The sum, or the weighted mean in which a missing gradient counts as zero. Then start afresh."""
        sums = {key: total for key, total in self._sums.items() if key in self._present}
        weight = (
            check_range(self._total_weight, sys.float_info.min, float("inf"), _no_weight) if self._is_weighted else 1
        )
        result = GradientsParams({key: total / weight for key, total in sums.items()})
        for total in (*sums.values(), self._total_weight):
            total.assign(0)
        self._present, self._is_weighted = frozenset(), None
        return result


def _bad_weight(weight: float) -> Exception:
    return ValueError(f"A micro-batch's weight is its size: finite and not negative. Got {weight}.")


def _no_weight(total: float) -> Exception:
    return ValueError("Every micro-batch had the weight 0, so they have no mean. Accumulate one that is not empty.")

"""Adding up the gradients of micro-batches."""

from __future__ import annotations

import math
import sys
from functools import partial

from minigrad.autodiff.gradient_maps import AnyGradients, GradientsParams, id_of
from minigrad.autodiff.models import Model
from minigrad.core import DType, Tensor, Tracked, current, float64, host_only, lasting, no_grad
from minigrad.core.by_id import ById
from minigrad.ops import writes
from minigrad.ops.checks import check_range
from minigrad.ops.copies import cast
from minigrad.ops.creation import zeros
from minigrad.ops.elementwise import chain
from minigrad.ops.operands import as_tensor, scalar
from minigrad.ops.writes import to_the_end, write
from minigrad.optim.adaptor import match_gradients
from minigrad.optim.rates import refuse_to_lose_gradient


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
        # In doubles, as a round may be long, with the dtype to give back. Kept, for compiled steps to use in place.
        self._sums = ById[tuple[Tensor, DType]]()
        self._total_weight = scalar(0.0)
        # These two are flags, which a compiled step sets as the plain one does.
        self._present: frozenset[Tensor] = frozenset()
        self._is_weighted: bool | None = None

    @no_grad()
    def accumulate(self, module: Model, grads: AnyGradients, weight: float | Tensor | None = None) -> None:
        """Add the gradients of the parameters of `module`. `weight` is usually the micro-batch's size."""
        if self._is_weighted not in (None, weight is not None):
            raise ValueError("Give a weight with every micro-batch of a round, or with none of them.")
        params, found = match_gradients(module, grads)
        refuse_to_lose_gradient("accumulate", weight, *found.values())
        if weight is not None:
            weight = check_range(scalar(scalar(weight).reshape(())), 0, sys.float_info.max, _bad_weight)
        current().changing(self)
        pairs = [] if weight is None else [(self._total_weight, self._total_weight + weight)]
        for path, total in (totals := {path: self._sum_for(param) for path, param in params.items()}).items():
            # With `chain`, an empty micro-batch's NaN does not count.
            pairs.append((total, total + (found[path] if weight is None else chain(weight, found[path]))))
        self._commit(pairs, self._present.union(totals.values()), weight is not None)

    def _commit(self, pairs: list[tuple[Tensor, Tensor]], present: frozenset[Tensor], is_weighted: bool | None) -> None:
        def set_flags() -> None:
            self._present, self._is_weighted = present, is_weighted

        to_the_end([*(partial(write, *pair) for pair in pairs), set_flags])

    def _sum_for(self, param: Tensor) -> Tensor:
        current().depends_on(param, id_of)
        with lasting():
            total, _ = self._sums.claim(param.id) or (zeros(param.shape, float64, param.device), None)
            writes.move(total, float64, param.device)
        self._sums[param.id] = total, param.dtype
        return total

    def grads(self) -> GradientsParams:
        """The sum, or the weighted mean in which a missing gradient counts as zero. Then start afresh."""
        sums = {key: entry for key, entry in self._sums.items() if entry[0] in self._present}
        weight = check_range(self._total_weight, sys.float_info.min, math.inf, _no_weight) if self._is_weighted else 1
        result = GradientsParams({key: cast(total / weight, dtype) for key, (total, dtype) in sums.items()})
        current().changing(self)
        totals = [*(total for total, _ in sums.values()), self._total_weight]
        self._commit([(total, as_tensor(0, float64, total.device)) for total in totals], frozenset(), None)
        return result


def _bad_weight(weight: float) -> Exception:
    return ValueError(f"A micro-batch's weight is its size: finite and not negative. Got {weight}.")


def _no_weight(total: float) -> Exception:
    return ValueError("Every micro-batch had the weight 0, so they have no mean. Accumulate one that is not empty.")

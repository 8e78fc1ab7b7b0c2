"""Adding up the gradients of micro-batches."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minigrad.autodiff.conditional_gradients import Conditional, resolved
from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.gradient_maps import GradientsParams, id_of
from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import DType, Tensor, Tracked, bool_, current, float64, host_only, int64, no_grad, outside_trace
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import StateMismatchError
from minigrad.core.id_maps import ById
from minigrad.core.slots import array_of
from minigrad.files.loading import require_version
from minigrad.ops import writes
from minigrad.ops.checks import check_range
from minigrad.ops.copies import cast
from minigrad.ops.creation import zeros
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import as_tensor, scalar
from minigrad.ops.writes import write_all
from minigrad.optim.matching import match_gradients
from minigrad.optim.rates import refuse_to_lose_gradient

# What a round of micro-batches has had so far.
_EMPTY, _UNWEIGHTED, _WEIGHTED = range(3)
_in_use: weakref.WeakSet[GradientsAccumulator] = weakref.WeakSet()


class _Sum(NamedTuple):
    """One parameter's part. Its tensors stay from round to round, for compiled steps to use in place."""

    total: Tensor  # in doubles, as a round may be long
    present: Tensor  # whether this round has had a gradient for the parameter
    dtype: DType  # to give the total back in


class GradientsAccumulator(Tracked):
    """Sums gradients over several backward passes. With weights, it forms their weighted mean instead.

    >>> w, accumulator = mg.tensor(1.0, requires_grad=True), optim.GradientsAccumulator()
    >>> for x in (mg.tensor([1, 2, 3]), mg.tensor([10])):
    ...     accumulator.accumulate([w], (w * x).mean().backward(), weight=len(x))
    >>> accumulator.grads()[w]
    tensor(4.)
    """

    __unguarded__ = ("_sums",)

    def __init__(self) -> None:
        host_only("making an accumulator", "Make it once, outside the function.")
        # All that a round changes is in tensors, so it is right in compiled branches and loops too.
        self._sums = ById[_Sum]()
        self._total_weight = scalar(0.0)
        self._round = Tensor(_EMPTY, int64)
        self._revision = Revision()  # of `_sums`

    @no_grad()
    def accumulate(self, module: Model, grads: AnyGradients, weight: float | Tensor | None = None) -> None:
        """Add the gradients of the parameters of `module`. `weight` is usually the micro-batch's size."""
        kind, other_kind = (_UNWEIGHTED, _WEIGHTED) if weight is None else (_WEIGHTED, _UNWEIGHTED)
        check_range((self._round == other_kind).astype(int64), 0, 0, _mixed_weights)
        params, found, flags = match_gradients(module, grads)
        refuse_to_lose_gradient("accumulate", weight, *found.values())
        if weight is not None:
            weight = check_range(scalar(scalar(weight).reshape(())), 0, sys.float_info.max, _bad_weight)
        current().changing(self)
        pairs = [(self._round, as_tensor(kind, int64))]
        if weight is not None:
            pairs.append((self._total_weight, self._total_weight + weight))
        true = as_tensor(True, bool_)
        for path, param in params.items():
            total, present, _ = self._sum_for(param)
            # With `chain`, an empty micro-batch's NaN does not count.
            pairs.append((total, total + (found[path] if weight is None else chain(weight, found[path]))))
            pairs.append((present, present | flags[path] if path in flags else true))
        write_all(pairs)

    def _sum_for(self, param: Tensor) -> _Sum:
        current().depends_on(param, id_of)
        known = self._sums.claim(param.id)
        with outside_trace():
            _in_use.add(self)
            if known and known.dtype == param.dtype and known.total.device is param.device:
                return known
            total, present, _ = known or (zeros(param.shape, float64, param.device), zeros((), bool_), None)
            writes.move(total, float64, param.device)
        self._sums[param.id] = _Sum(total, present, param.dtype)
        self._revision = Revision()
        return self._sums[param.id]

    def grads(self) -> GradientsParams:
        """The sum, or the weighted mean in which a missing gradient counts as zero. Then start afresh."""
        current().changing(self)
        _ = self._revision  # a compiled step must be traced again once there are more sums
        weight = where(scalar(self._round == _WEIGHTED), self._total_weight, 1.0)
        weight = check_range(weight, sys.float_info.min, math.inf, _no_weight)
        entries, pairs = {}, [(self._round, as_tensor(_EMPTY, int64)), (self._total_weight, as_tensor(0, float64))]
        for key, (total, present, dtype) in self._sums.items():
            if current().values_known and not array_of(present):
                continue
            entries[key] = resolved(Conditional(cast(total / weight, dtype), present.copy()))
            pairs += [(total, as_tensor(0, float64, total.device)), (present, as_tensor(False, bool_))]
        write_all(pairs)
        return GradientsParams({key: entry for key, entry in entries.items() if entry is not None})

    # Saving and restoring

    def _pending(self, model: Model) -> dict[str, Tensor]:
        """The totals of this round, by the paths in `model`."""
        sums = {path: self._sums.get(param.id) for path, param in named_parameters(model)}
        return {path: each.total for path, each in sums.items() if each and array_of(each.present)}

    def __saved_state__(self, model: Model) -> dict[str, Any]:
        host_only("saving an accumulator", "Save it outside the function.")
        for _, param in named_parameters(model):
            self._sums.claim(param.id)
        totals = self._pending(model)
        if len(totals) < sum(bool(array_of(each.present)) for each in self._sums.values()):
            raise ValueError("This accumulator holds gradients of parameters that are not in model=. Pass them all.")
        weight = self._total_weight.item() if self._round.item() == _WEIGHTED else None
        return {"version": 1, "weight": weight, "sums": totals}

    def __prepare_load__(self, model: Model, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Check `saved`, and return the function that loads it and cannot fail."""
        host_only("loading an accumulator", "Load it outside the function.")
        require_version(saved, "an accumulator", ["weight", "sums"])
        weight, totals = saved["weight"], saved["sums"]
        is_weight = weight is None or (isinstance(weight, float) and 0 <= weight < math.inf)
        if not (is_weight and isinstance(totals, Mapping) and all(isinstance(x, Tensor) for x in totals.values())):
            raise StateMismatchError(["the accumulator's weight or table of sums is not valid"])
        paths = paths_by_id(model)
        params = {path: param for _, param in named_parameters(model) for path in paths[param.id]}
        problems = [
            f"the accumulator has a sum of shape {total.shape} for '{path}', which is not so in the model"
            for path, total in totals.items()
            if path not in params or params[path].shape != total.shape
        ]
        if problems:
            raise StateMismatchError(problems)

        def commit() -> None:
            for each in self._sums.values():
                each.total.assign(0)
                each.present.assign(False)
            for path, total in totals.items():
                each = self._sum_for(params[path])
                each.total.assign(total.to(each.total.device))
                each.present.assign(True)
            self._total_weight.assign(weight or 0.0)
            self._round.assign(_WEIGHTED if weight is not None else _UNWEIGHTED if totals else _EMPTY)

        return commit


def half_filled_accumulators(model: Model) -> list[GradientsAccumulator]:
    """Those that are in the middle of a round for `model`."""
    return [each for each in list(_in_use) if each._pending(model)]


def _mixed_weights(value: int) -> Exception:
    return ValueError("Give a weight with every micro-batch of a round, or with none of them.")


def _bad_weight(weight: float) -> Exception:
    return ValueError(f"A micro-batch's weight is its size: finite and not negative. Got {weight}.")


def _no_weight(total: float) -> Exception:
    return ValueError("Every micro-batch had the weight 0, so they have no mean. Accumulate one that is not empty.")

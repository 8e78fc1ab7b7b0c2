"""`GradientsAccumulator`, which adds up the gradients of several micro-batches for one optimizer step.

A batch that is too large for memory can be split into micro-batches. A "round" is the micro-batches of one step: some
calls of `accumulate`, ended by a call of `grads`.

The accumulator also works inside `mg.jit`, whose compiled code can write tensors but runs no Python. So all that
changes during a round is kept in tensors, and errors that depend on their values are raised by the op `check_range`.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

from minigrad.autodiff.conditional_gradients import Conditional, resolved
from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.gradient_maps import GradientsParams, id_of
from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import (
    DType,
    Tensor,
    Tracked,
    bool_,
    current,
    float64,
    int64,
    no_grad,
    outside_trace,
    refuse_while_tracing,
)
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import StateMismatchError
from minigrad.core.id_maps import ById
from minigrad.core.slots import array_of
from minigrad.files.loading import SavedState, StateDict, require_version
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

# The kinds of round: it has had no micro-batch yet, or only unweighted ones, or only weighted ones.
_EMPTY, _UNWEIGHTED, _WEIGHTED = range(3)
# Every accumulator that has had a gradient, so that `save_checkpoint` can warn about one that it was not given.
_live_accumulators: weakref.WeakSet[GradientsAccumulator] = weakref.WeakSet()


class _Sum(NamedTuple):
    """The running sum of one parameter's gradients. The same tensors serve every round, as compiled code needs."""

    total: Tensor  # in float64, so that rounding errors do not build up in a long round
    present: Tensor  # whether this round has had a gradient for the parameter
    dtype: DType  # the parameter's dtype, in which the result is returned


class GradientsAccumulator(Tracked):
    r"""Adds up gradients over several backward passes, so that a large batch can be run as several micro-batches.

    Call `accumulate` with the gradients $g_i$ of each micro-batch, and then pass `grads()` to an optimizer's step. The
    result is their sum, or their weighted mean if each was given a weight $w_i$:

    $$
    g = \sum_i g_i \quad \text{or} \quad g = \frac{\sum_i w_i g_i}{\sum_i w_i}
    $$

    If each loss is a mean over its micro-batch, and each weight is the micro-batch's size, the result is the gradient
    of the mean over the whole batch.

    Examples:
        The micro-batches have the means 2 and 10, and the whole batch has the mean $(3 \cdot 2 + 1 \cdot 10) / 4$.

        >>> w, accumulator = mg.tensor(1.0, requires_grad=True), optim.GradientsAccumulator()
        >>> for x in (mg.tensor([1, 2, 3]), mg.tensor([10])):
        ...     accumulator.accumulate([w], (w * x).mean().backward(), weight=len(x))
        >>> accumulator.grads()[w]
        tensor(4.)
    """

    # `mg.jit` does not check `_sums` for changes. It checks `_revision`, which is replaced whenever an entry is.
    __unguarded__ = ("_sums",)

    def __init__(self) -> None:
        refuse_while_tracing("making an accumulator", "Make it once, outside the function.")
        self._sums = ById[_Sum]()
        self._total_weight = scalar(0.0)
        self._round_kind = Tensor(_EMPTY, int64)
        self._revision = Revision()

    @no_grad()
    def accumulate(self, module: Model, grads: AnyGradients, weight: float | Tensor | None = None) -> None:
        """Add the gradients of one micro-batch.

        Args:
            module: The model. Only the gradients of its parameters are added.
            grads: The gradients, as `loss.backward()` returns them.
            weight: The micro-batch's weight, usually its size. Between two calls of `grads`, either every micro-batch
                has a weight or none has.
        """
        kind, other_kind = (_UNWEIGHTED, _WEIGHTED) if weight is None else (_WEIGHTED, _UNWEIGHTED)
        check_range((self._round_kind == other_kind).astype(int64), 0, 0, _mixed_weights)
        params, found, present_flags = match_gradients(module, grads)
        refuse_to_lose_gradient("accumulate", weight, *found.values())
        if weight is not None:
            weight = scalar(weight).reshape(())  # a float64 tensor with no axes, even if it came with the shape (1,)
            # `scalar` also marks its result to promote dtypes as a Python number does, so it is applied again last.
            weight = check_range(scalar(weight), 0, sys.float_info.max, _bad_weight)
        current().note_changing(self)  # lets `mg.jit` save this object's attributes, in case it has to undo the call
        # Each pair is a tensor and its new value. They are written together, so an error leaves the round as it was.
        pairs = [(self._round_kind, as_tensor(kind, int64))]
        if weight is not None:
            pairs.append((self._total_weight, self._total_weight + weight))
        true = as_tensor(True, bool_)
        for path, param in params.items():
            total, present, _ = self._sum_for(param)
            # `chain` is a product in which 0 * NaN is 0. An empty micro-batch has the weight 0, and may have NaNs.
            term = found[path] if weight is None else chain(weight, found[path])
            pairs.append((total, total + term))
            pairs.append((present, (present | present_flags[path]) if path in present_flags else true))
        write_all(pairs)

    def _sum_for(self, param: Tensor) -> _Sum:
        """Return the parameter's running sum. It is created on first use, and follows a change of dtype or device."""
        current().depends_on(param, id_of)  # the id picks the sum, so a trace holds only for a parameter with this id
        known = self._sums.claim(param.id)  # like `get`, but takes back an entry that has moved to a copy of `param`
        with outside_trace():  # the sum outlives this call, so it must be a real tensor even under `mg.jit`
            _live_accumulators.add(self)
            if known and known.dtype == param.dtype and known.total.device is param.device:
                return known
            if known:
                total, present, _ = known
            else:
                total = zeros(param.shape, float64, param.device)
                present = zeros((), bool_)
            writes.move(total, float64, param.device)
        self._sums[param.id] = _Sum(total, present, param.dtype)
        self._revision = Revision()
        return self._sums[param.id]

    def grads(self) -> GradientsParams:
        """Return the sum or the weighted mean of the gradients so far, and empty the accumulator.

        In the mean, a micro-batch that gave a parameter no gradient counts as zero. A parameter that has had no
        gradient at all is left out.
        """
        current().note_changing(self)
        # Reading the revision makes `mg.jit` trace the step again once `_sums` has gained an entry.
        _ = self._revision
        weight = where(scalar(self._round_kind == _WEIGHTED), self._total_weight, 1.0)
        weight = check_range(weight, sys.float_info.min, math.inf, _no_weight)
        entries = {}
        resets = [(self._round_kind, as_tensor(_EMPTY, int64)), (self._total_weight, as_tensor(0, float64))]
        for key, (total, present, dtype) in self._sums.items():
            if current().values_known and not array_of(present):
                continue
            # While `mg.jit` traces, `present` has no value yet, so the gradient stays a `Conditional` that carries it.
            entries[key] = resolved(Conditional(cast(total / weight, dtype), present.copy()))
            resets += [(total, as_tensor(0, float64, total.device)), (present, as_tensor(False, bool_))]
        write_all(resets)
        return GradientsParams({key: entry for key, entry in entries.items() if entry is not None})

    # Saving and restoring

    def _totals_by_path(self, model: Model) -> dict[str, Tensor]:
        """Return the totals of the parameters of `model` that have had a gradient in this round, by path."""
        sums = {path: self._sums.get(param.id) for path, param in named_parameters(model)}
        return {path: each.total for path, each in sums.items() if each and array_of(each.present)}

    def __saved_state__(self, model: Model) -> StateDict:
        """Return what a checkpoint saves: the totals by their paths in `model`, and the total weight if any."""
        refuse_while_tracing("saving an accumulator", "Save it outside the function.")
        for _, param in named_parameters(model):
            self._sums.claim(param.id)  # take back any entry that has moved to a deep copy of the parameter
        totals = self._totals_by_path(model)
        if len(totals) < sum(bool(array_of(each.present)) for each in self._sums.values()):
            raise ValueError("This accumulator holds gradients of parameters that are not in model=. Pass them all.")
        weight = self._total_weight.item() if self._round_kind.item() == _WEIGHTED else None
        return {"version": 1, "weight": weight, "sums": totals}

    def __prepare_load__(self, model: Model, saved: SavedState) -> Callable[[], None]:
        """Check `saved` without loading it, and return a function that loads it and cannot fail."""
        refuse_while_tracing("loading an accumulator", "Load it outside the function.")
        require_version(saved, "an accumulator", ["weight", "sums"])
        weight, totals = saved["weight"], saved["sums"]
        is_weight = weight is None or (isinstance(weight, float) and 0 <= weight < math.inf)
        if not (is_weight and isinstance(totals, Mapping) and all(isinstance(x, Tensor) for x in totals.values())):
            raise StateMismatchError(["the accumulator's weight or table of sums is not valid"])
        paths = paths_by_id(model)
        params = {path: param for _, param in named_parameters(model) for path in paths[param.id]}
        problems = [
            f"the accumulator has a sum of shape {total.shape} for '{path}', but the model has no such parameter"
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
            if weight is not None:
                self._round_kind.assign(_WEIGHTED)
            else:
                self._round_kind.assign(_UNWEIGHTED if totals else _EMPTY)

        return commit


def half_filled_accumulators(model: Model) -> list[GradientsAccumulator]:
    """Return the accumulators that hold gradients of `model` which no step has used yet."""
    return [each for each in list(_live_accumulators) if each._totals_by_path(model)]


def _mixed_weights(value: int) -> Exception:
    return ValueError("Give a weight with every micro-batch of a round, or with none of them.")


def _bad_weight(weight: float) -> Exception:
    return ValueError(f"A micro-batch's weight is its size: finite and not negative. Got {weight}.")


def _no_weight(total: float) -> Exception:
    return ValueError("Every micro-batch had the weight 0, so they have no mean. Accumulate one that is not empty.")

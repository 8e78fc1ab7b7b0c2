"""Cross-entropy. A bad label, a bad smoothing or an infinite weight is the definition's business."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.classification import CROSS_ENTROPY, weight_and_smoothing
from minigrad.numpy_kernels.scratch import dot, filled, row_dots


@functools.lru_cache(8)
def _row_starts(rows: int, classes: int) -> Array:
    return np.arange(0, rows * classes, classes)


def cross_entropy(xp: Any, logits: Array, target: Array, *options: Array, ignore_index: int, reduction: str) -> Any:
    """A row's target is `own` at its label, if it has one, on top of `shares` for the classes; and `mass` in all."""
    (rows, classes), places, counted, shares = logits.shape, None, None, None
    weight, smoothing = weight_and_smoothing(options) if options else (None, None)
    starts, ones = _row_starts(rows, classes), filled(classes, 1.0, logits.dtype)
    spread, count = 0.0 if smoothing is None else float(smoothing), float(rows)
    if not 0 <= spread <= 1 or (weight is not None and not math.isfinite(weight.dot(weight))):
        return None
    shifted = np.subtract(logits, logits.take(starts + logits.argmax(1))[:, None], order="C")
    own = mass = 1.0
    if target.ndim == 2:
        shares = target * (1 - spread) + spread / classes if spread else target
        shares = shares if weight is None else shares * weight
        mass, picked = dot(shares, ones), row_dots(shares, shifted)[:, 0]
    else:
        if (unsigned := target.view("uint64"))[unsigned.argmax()] >= classes or 0 <= ignore_index < classes:
            target, count = target * (counted := target != ignore_index), int(np.count_nonzero(counted))
            if target.view("uint64").max() >= classes:
                return None
        target = target.astype(np.intp, copy=False)  # `take` refuses int64 in a browser
        picked = shifted.take(places := starts + target)
        if weight is not None:
            own = mass = weight.take(target)
            count, picked = float(np.add.reduce(own if counted is None else own * counted)), picked * own
        if spread:
            own, shares = own * (1 - spread), (ones if weight is None else weight) * (spread / classes)
            mass, picked = own + shares.sum(), picked * (1 - spread) + dot(shifted, shares)
    chances = np.exp(shifted, shifted)
    totals = dot(chances, ones)
    losses = (np.log(totals) if type(mass) is float else np.log(totals) * mass) - picked
    losses = losses if counted is None else losses * counted
    count = (count or 1) if reduction == "mean" else 1
    if not math.isfinite(loss := np.add.reduce(losses) / count):
        return None
    saved = chances, totals, places, counted, count, own, shares, mass
    return losses if reduction == "none" else np.asarray(loss), saved


def cross_entropy_vjp(needs: Sequence[bool], g: Array, out: Array, saved: Any, *inputs: Array, **attrs: Any) -> Any:
    chances, totals, places, counted, count, own, shares, mass = saved
    each = g if g.ndim else float(g) / count
    if True in needs[1:] or not math.isfinite(each.sum() if g.ndim else each):
        return None
    grad = chances * (each * mass / totals)[:, None]
    if places is not None:
        grad.reshape(-1)[places] -= each * own
    if shares is not None:
        grad -= (each[:, None] if g.ndim else each) * shares
    if counted is not None:
        grad[~counted] = 0
    return [grad, *[None] * (len(inputs) - 1)]


register(CROSS_ENTROPY, "numpy", cross_entropy, cross_entropy_vjp)

"""The gradient of an eigendecomposition or an SVD, where values may repeat.

In the basis of the vectors, the gradient of the matrix has the values' gradients on its diagonal. Off the diagonal
it is a quotient: how much the result changes as vector i turns towards vector j, over the gap between their values.
For a tie that is 0 / 0, and its limit is not always 0. Two cases cover the usual programs:

- The result treats the tied values alike, as a trace or a projection does. The limit is 0.
- It is `V @ diag(h(w)) @ V.T`, such as a matrix's square root. The limit is a multiple of how much the result
  changes as the vectors shear, and the diagonal shows which multiple.

The diagonal also tells which case holds, or that neither does, provided that the tied vectors are not lined up with
the rest of the program. So `mixed` turns them to an arbitrary angle first. It also moves the tied value off a round
number: where `h` is exactly 0, as the logarithm of the identity is, no trace of the shear would come back.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.core import Array, Tensor, float32, float64, no_grad
from minigrad.core.arrays import to_host
from minigrad.linalg.shared import identity, no_slope, refuse_gradient
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where


def rounding(x: Tensor | Array) -> float:
    """How far apart equal values may come out, as a share of the largest."""
    return float(np.finfo(x.dtype).eps) * (16 if x.dtype == float32 else 256)


def _leaders(values: np.ndarray) -> np.ndarray:
    """For each of the sorted values, the first of its tie. No tie is wider than rounding, however many it holds."""
    leaders, share = values.copy(), rounding(values)
    for i in range(1, values.shape[-1]):
        is_tied = abs(values[..., i] - leaders[..., i - 1]) <= share * abs(values[..., i])
        leaders[..., i] = np.where(is_tied, leaders[..., i - 1], values[..., i])
    return leaders


def _unround(values: np.ndarray) -> np.ndarray:
    """Nearby numbers that are two units in the last place away from any round one. Zero stays zero."""
    step = 4 * np.spacing(abs(values))
    return np.sign(values) * (np.ceil(abs(values) / step) - 0.5) * step


def mixed(xp: Any, values: Array, *bases: Array, frees_zeros: bool = False) -> list[Array]:
    """The values, with each tie made exact, and the bases, with the columns of each tie turned alike.

    With `frees_zeros`, the columns of zeros are all new.
    """
    n, host = values.shape[-1], to_host(values)
    if not (abs(np.diff(host)) <= rounding(host) * abs(host[..., 1:])).any() and not (frees_zeros and 0 in host):
        return [values, *bases]
    leaders, fixed = _leaders(host), np.random.default_rng(0)
    is_tied, is_free = leaders[..., None, :] == leaders[..., None], (host[..., None, :] == 0) & frees_zeros
    has_twin, angles = is_tied.sum(-1) > 1, np.triu(fixed.uniform(0.2, 0.6, (n, n)), 1)
    turn = xp.asarray(np.where(is_tied, np.eye(n) + angles - angles.T, 0))
    is_moved, is_free = xp.asarray(is_free | has_twin[..., None, :]), xp.asarray(is_free)
    results = [xp.asarray(np.where(has_twin, _unround(leaders), host))]
    for basis in bases:
        columns = xp.where(is_free, xp.asarray(fixed.normal(size=basis.shape[-2:])), basis.astype(float64) @ turn)
        q, r = xp.linalg.qr(columns)
        signs = xp.where((r * xp.eye(n)).sum(axis=-2, keepdims=True) < 0, -1, 1)
        results.append(xp.where(is_moved, (q * signs).astype(basis.dtype), basis))
    return results


class Scales:
    """The sizes by which to tell a gradient from rounding. Each has one row for a matrix, so it runs along columns."""

    def __init__(self, name: str, values: Tensor, g_values: Tensor, *g_vectors: Tensor) -> None:
        self.name, self.doubt = name, float(np.finfo(values.dtype).eps) ** 0.5
        with no_grad():
            self.values, self.g_values = values[..., None, :], g_values[..., None, :]
            self.pulls = abs(concatenate(g_vectors, -2)).sum(-2, keepdims=True)
            peak, slope, pull = (abs(x).max(-1, keepdims=True) for x in (self.values, self.g_values, self.pulls))
            self.least_gap, self.least_slope, self.least_pull = (rounding(values) * x for x in (peak, 4 * slope, pull))
            self.steepest = (slope + pull / where(peak > 0, peak, 1)) / self.doubt  # beyond it, rounding decides

    def refuse(self, is_lost: Tensor, cause: str, cure: str) -> None:
        refuse_gradient(
            is_lost & isfinite(self.steepest),
            f"{self.name} cannot give a gradient here: {cause} to within rounding, and the result depends on their "
            "vectors in a way that has no derivative, or none that the tape can find.",
            cure,
        )


def _limits(is_tied: Tensor, twist: Tensor, shear: Tensor, scales: Scales) -> tuple[Tensor, Tensor, Tensor]:
    """For each column: whether turning it within its tie changes nothing, whether a case holds, and its multiple."""
    ties, is_diagonal, slopes = is_tied.astype(twist.dtype), identity(twist) == 1, scales.g_values

    def total(x: Tensor) -> Tensor:
        """For each column, the sum over those that it ties with."""
        return x @ ties

    twists, shears = (total(where(is_tied & ~is_diagonal, abs(x), 0).sum(-2, keepdims=True)) for x in (twist, shear))
    count, size, pull = ties.sum(-2, keepdims=True), total(abs(slopes)), total(scales.pulls)
    is_still, noise = twists <= scales.doubt * pull, scales.doubt * size + count * scales.least_slope
    spread = total(abs(slopes - total(slopes) / count))
    is_alike = (spread <= noise) & (is_still | ((twists <= count * scales.least_pull) & (size <= noise)))

    stretch = where(is_diagonal, shear, 0).sum(-2, keepdims=True)
    unit = abs(stretch).max(-1, keepdims=True)  # so that no square overflows
    shares, is_stretched = where(unit > 0, stretch / unit, 0), total(abs(stretch)) > scales.doubt * pull
    squares = total(shares * shares)
    ratio = where(is_stretched & (squares > 0), total(slopes * shares) / squares / unit, 0)
    misfit = total(abs(slopes - ratio * stretch))
    is_alike = is_alike & ~(is_still & (8 * misfit + scales.least_slope < spread))  # the other case fits far better

    # Both cases may fit and disagree, where tiny values that `mixed` left alone are lined up with the program.
    is_blind = ~is_stretched & (shears > 10 * scales.doubt * pull + count * scales.least_pull)
    is_unclear = (misfit <= noise) & (is_blind | (abs(ratio) * shears > 10 * count * noise))
    is_known = where(is_alike, ~is_unclear, is_still & (misfit <= 10 * noise))
    return is_still, is_known, where(is_alike, 0, ratio)


def symmetric_part(values: Tensor, g_values: Tensor, turn: Tensor, scales: Scales) -> Tensor:
    """Of the matrix's gradient in the basis of its vectors. `turn` is `vectors.mT @ their gradient`."""
    gaps, is_diagonal = values[..., None, :] - values[..., None], identity(turn) == 1
    twist = (turn - turn.mT) / 2
    with no_grad():
        is_tied, shear = abs(gaps) <= scales.least_gap, turn - twist
        is_still, is_known, ratio = _limits(is_tied, twist, shear, scales)
        is_pair, limit = is_tied & ~is_diagonal, ratio * shear
        # If the result tells nearly equal values apart, as it may tiny ones, the quotient is still sound.
        is_sound = ~is_still & (abs(twist) < abs(gaps) * scales.steepest)
        cure = "Set them apart, by adding a little noise to the matrix or by using float64."
        scales.refuse(is_pair & ~is_known & ~is_sound, "some of its values are equal", cure)
    is_limit = is_pair & is_known
    off_diagonal = where(is_limit, limit, twist / where(is_limit | is_diagonal, 1, gaps)) + no_slope(twist, is_pair)
    return where(is_diagonal, g_values[..., None, :], off_diagonal)


def over_singular_values(s: Tensor, spin: Tensor, outside: Tensor | None, scales: Scales) -> tuple[Tensor, Any]:
    """The two quotients of an SVD's gradient that are 0 / 0 at a deficient rank.

    `spin` is for U and V turning against each other, and `outside` for the longer vectors leaving their span.
    """
    row, is_diagonal = s[..., None, :], identity(spin) == 1
    with no_grad():
        is_zero = scales.values <= scales.least_gap
        is_pair = is_zero & is_zero.mT & ~is_diagonal

        def total(x: Tensor) -> Tensor:
            return where(is_zero, x, 0).sum(-1, keepdims=True)

        moves = where(is_pair, abs(spin), 0).sum(-2, keepdims=True)
        moves = moves if outside is None else moves + abs(outside).sum(-2, keepdims=True)
        is_idle = total(moves - scales.doubt * scales.pulls - scales.least_pull) <= 0
        is_idle = is_idle & (total(abs(scales.g_values) - scales.least_slope) <= 0)

        def check(is_used: Tensor, pulls: Tensor, divisors: Tensor) -> None:
            is_sound = (pulls > 0) & (pulls < divisors * scales.steepest)
            cure = "Use only the vectors of the other values, or svdvals, pinv or lstsq."
            scales.refuse(is_used & ~is_idle & ~is_sound, "some of its singular values are zero", cure)

        check(is_pair, scales.pulls + scales.pulls.mT, scales.values + scales.values.mT)
        if outside is not None:
            check(is_zero, scales.pulls, scales.values)

    def quotient(x: Tensor, divisors: Tensor, is_doubtful: Tensor, is_unused: Tensor | bool = False) -> Tensor:
        is_nothing = (is_doubtful & is_idle) | is_unused
        return where(is_nothing, 0, x / where(is_nothing, 1, divisors)) + no_slope(x, is_doubtful)

    spin = quotient(spin, row + row.mT, is_pair, is_diagonal)
    return spin, None if outside is None else quotient(outside, row, is_zero)

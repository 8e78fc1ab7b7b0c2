"""The gradients of `eigh` and `svd` where values repeat, which would be 0 / 0 by the usual formulas.

Let `A = V diag(w) V'`, where `'` is the transpose, and let `g_w` and `g_V` be the gradients of the values and the
vectors. Split `V' g_V` into its antisymmetric part, the **twist**, and its symmetric part, the **shear**. `twist[i, j]`
says how the result changes if vectors `i` and `j` rotate in their plane. `shear[i, j]` says how it changes if they lean
towards each other, and `shear[i, i]` if vector `i` grows longer. The gradient of `A` is `V G V'`, where:

    G[i, i] = g_w[i]
    G[i, j] = twist[i, j] / (w[j] - w[i])

A **tie** is a group of equal values. Any rotation of its vectors is an equally good answer, so a result that has a
derivative must have no twist there. The quotient is then 0 / 0, and its limit is not always 0. Two cases cover the
usual programs:

1. The result treats the tied values alike, as a trace or a projection does. Their `g_w` are equal, and the limit is 0.
2. The result depends on `V diag(h(w)) V'` for some function `h`, as a matrix's square root does. If `S` is the
   symmetric gradient of that matrix, in the basis `V`, and `slope` is the derivative of `h` at the tie, then:

       twist[i, j] = S[i, j] * (h(w[j]) - h(w[i]))      so the limit is S[i, j] * slope
       shear[i, j] = S[i, j] * 2 * h(w[i])
       g_w[i]      = S[i, i] * slope

   The derivative rule does not know `h`. But the limit is `ratio * shear[i, j]`, and the diagonal reveals that
   `ratio = g_w[i] / shear[i, i]`.

For example, near the identity a matrix's square root changes half as fast as the matrix. So its element `[0, 1]` has
the slope 1/2, which is shared between the two equal elements of a symmetric matrix:

>>> def root(a):
...     w, v = mg.linalg.eigh(a)
...     return v * w.sqrt() @ v.mT
>>> abs(mg.grad(lambda a: root(a)[0, 1])(np.eye(2))).round(6).tolist()
[[0.0, 0.25], [0.25, 0.0]]

The diagonal also tells which case holds, and if neither does, the gradient raises. But that fails if the tied vectors
happen to be *lined up* with the program, which means that `S` has a diagonal of zeros in their basis. Above, `V = I`
would do that, since the result reads only the element `[0, 1]`. So in the forward pass, `rotate_ties` gives the vectors
an arbitrary angle. It also nudges the tied value off any round number, since where `h` is exactly 0, as the logarithm
of 1 is, the shear would be zero and tell nothing.

All the tests for "equal" and "zero" have to allow for rounding, and `Tolerances` holds the thresholds.
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, float32, float64, no_grad
from minigrad.core.arrays import to_host
from minigrad.linalg.shared import identity, known_values, refuse_gradient, zeros_with_nan_slope
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where

# The arbitrary angles by which tied vectors are rotated are roughly in this range, in radians.
_ROTATION_RANGE = (0.2, 0.6)
_MARGIN = 10  # a quantity is clearly more than rounding once it is this many times the estimate of that rounding
_FAR_BETTER = 8  # if both cases fit a tie, case 2 is chosen when its error is this many times smaller


def relative_rounding(x: Tensor | Array) -> float:
    """Return how far apart equal values may come out in the dtype of `x`, as a fraction of the largest."""
    return float(np.finfo(x.dtype).eps) * (16 if x.dtype == float32 else 256)


# The forward pass


def _first_of_tie(values: np.ndarray) -> np.ndarray:
    """Return the sorted `values`, with each replaced by the first value of its tie.

    Each is compared with that first value and not with its neighbour, so a long run of close values is not one tie.
    """
    firsts = values.copy()
    rounding = relative_rounding(values)
    for i in range(1, values.shape[-1]):
        is_tied = abs(values[..., i] - firsts[..., i - 1]) <= rounding * abs(values[..., i])
        firsts[..., i] = np.where(is_tied, firsts[..., i - 1], values[..., i])
    return firsts


def _nudged(values: np.ndarray) -> np.ndarray:
    """Return nearby numbers that are two units in the last place away from any round number. Zero stays zero."""
    spacing = 4 * np.spacing(abs(values))
    return np.sign(values) * (np.ceil(abs(values) / spacing) - 0.5) * spacing


def rotate_ties(xp: ArrayModule, values: Array, *bases: Array, replaces_null_vectors: bool = False) -> list[Array]:
    """Return an equally valid decomposition, `[values, *bases]`, in which no tie is lined up with anything.

    The values of each tie become one and the same nudged number, and its vectors are rotated among themselves.

    Args:
        xp: The array module, NumPy or CuPy.
        values: The sorted eigenvalues or singular values.
        *bases: The matrices that have the vectors as their columns. All get the same rotation.
        replaces_null_vectors: Whether the vectors of values that are exactly zero are replaced by arbitrary new ones
            that are orthogonal to the others. That is valid for an SVD.
    """
    n = values.shape[-1]
    on_cpu = to_host(values)
    has_tie = (abs(on_cpu[..., 1:] - on_cpu[..., :-1]) <= relative_rounding(on_cpu) * abs(on_cpu[..., 1:])).any()
    if not has_tie and not (replaces_null_vectors and 0 in on_cpu):
        return [values, *bases]

    firsts = _first_of_tie(on_cpu)
    are_tied = firsts[..., None, :] == firsts[..., None]  # for each pair of values
    is_in_a_tie = are_tied.sum(-1) > 1
    is_null = (on_cpu[..., None, :] == 0) & replaces_null_vectors
    # The seed is fixed, so that the results repeat and the user's random numbers are not affected.
    generator = np.random.default_rng(0)
    angles = np.triu(generator.uniform(*_ROTATION_RANGE, (n, n)), 1)
    # This matrix mixes the columns within each tie. A QR factorisation then makes them orthonormal again.
    mixing = xp.asarray(np.where(are_tied, np.eye(n) + angles - angles.T, 0))
    is_changed = xp.asarray(is_null | is_in_a_tie[..., None, :])
    is_null = xp.asarray(is_null)

    results = [xp.asarray(np.where(is_in_a_tie, _nudged(firsts), on_cpu))]
    for basis in bases:
        columns = xp.where(is_null, xp.asarray(generator.normal(size=basis.shape[-2:])), basis.astype(float64) @ mixing)
        q, r = xp.linalg.qr(columns)
        # QR may flip any column. That is undone, so that the two bases of an SVD stay matched.
        signs = xp.where((r * xp.eye(n)).sum(axis=-2, keepdims=True) < 0, -1, 1)
        results.append(xp.where(is_changed, (q * signs).astype(basis.dtype), basis))
    return results


# The backward pass


def are_known_to_differ(values: Tensor, from_zero: bool = False) -> bool:
    """Return whether eager mode can see that the sorted `values` have no tie, and with `from_zero`, no zero either.

    The usual formulas then hold, and the functions below take None in place of the `Tolerances`.
    """
    known = known_values(values)
    if known is None or not np.isfinite(known).all():
        return False
    with np.errstate(all="ignore"):
        noise = relative_rounding(values) * abs(known).max(-1, keepdims=True)
        has_tie = (abs(known[..., 1:] - known[..., :-1]) <= noise).any()
    return not has_tie and not (from_zero and (known <= noise).any())


class Tolerances:
    """The sizes and thresholds by which a real gradient is told from a rounding error.

    Each tensor has shape `(..., 1, n)`, with an element for each column of the basis, or `(..., 1, 1)`.

    Args:
        name: The function's name, for errors.
        values: The eigenvalues or singular values.
        g_values: Their gradient.
        *g_vectors: The gradient of each basis.

    Attributes:
        relative: The fraction below which a part of a gradient is negligible. It is the root of the dtype's epsilon.
        g_vector_sizes: For each column, the sum of the absolute values of its vectors' gradients.
        value_noise: Values that differ by no more than this are tied, and a singular value no larger is zero.
        g_value_noise: The rounding error to expect in one element of `g_values`.
        g_vector_noise: The rounding error to expect in one element of `g_vector_sizes`.
        largest_quotient: A quotient beyond this is taken to come from dividing by a rounding error.
    """

    def __init__(self, name: str, values: Tensor, g_values: Tensor, *g_vectors: Tensor) -> None:
        self.name = name
        self.relative = float(np.finfo(values.dtype).eps) ** 0.5
        rounding = relative_rounding(values)
        with no_grad():
            self.values = values[..., None, :]
            self.g_values = g_values[..., None, :]
            self.g_vector_sizes = abs(concatenate(g_vectors, -2)).sum(-2, keepdims=True)
            largest_value = abs(self.values).max(-1, keepdims=True)
            largest_g_value = abs(self.g_values).max(-1, keepdims=True)
            largest_g_vector = abs(self.g_vector_sizes).max(-1, keepdims=True)
            self.value_noise, self.g_value_noise, self.g_vector_noise = (
                rounding * size for size in (largest_value, 4 * largest_g_value, largest_g_vector)
            )
            usual_quotient = largest_g_value + largest_g_vector / where(largest_value > 0, largest_value, 1)
            self.largest_quotient = usual_quotient / self.relative

    def refuse(self, grad: Tensor, is_undefined: Tensor, cause: str, fix: str) -> Tensor:
        """Return `grad`, or fail if any of `is_undefined` is true. A matrix that is not finite just gets NaN."""
        return refuse_gradient(
            grad,
            is_undefined & isfinite(self.largest_quotient),
            f"{self.name} cannot give a gradient here: {cause} to within rounding, and the result depends on their "
            "vectors in a way that has no derivative, or none that the tape can find.",
            fix,
        )


def _classify_ties(
    are_tied: Tensor, twist: Tensor, shear: Tensor, tolerances: Tolerances
) -> tuple[Tensor, Tensor, Tensor]:
    """Decide, for the tie of each column, which of the two cases at the top of this file holds.

    Returns:
        Three rows, with an element for each column. `is_invariant` says that rotating the tie's vectors does not change
        the result. `has_limit` says that one of the cases holds. `ratio` is the multiple of the shear that the limit
        is.
    """
    ties = are_tied.astype(twist.dtype)
    is_diagonal = identity(twist) == 1
    g_values = tolerances.g_values

    def sum_over_tie(row: Tensor) -> Tensor:
        """Return, for each column, the sum of `row` over all the columns of its tie."""
        return row @ ties

    def size_within_tie(matrix: Tensor) -> Tensor:
        """Return, for each column, the sum of `abs(matrix[i, j])` over all pairs of different columns in its tie."""
        return sum_over_tie(where(are_tied & ~is_diagonal, abs(matrix), 0).sum(-2, keepdims=True))

    twist_size = size_within_tie(twist)
    shear_size = size_within_tie(shear)
    count = ties.sum(-2, keepdims=True)
    g_value_size = sum_over_tie(abs(g_values))
    g_vector_size = sum_over_tie(tolerances.g_vector_sizes)
    is_invariant = twist_size <= tolerances.relative * g_vector_size
    noise = tolerances.relative * g_value_size + count * tolerances.g_value_noise  # in a sum of `g_values` over the tie

    # Case 1: the tied values all have the same gradient. Also, either the tie has no twist, or the result uses it so
    # little that its twist and its values' gradients are no larger than rounding errors.
    spread = sum_over_tie(abs(g_values - sum_over_tie(g_values) / count))
    is_case_1 = (spread <= noise) & (
        is_invariant | ((twist_size <= count * tolerances.g_vector_noise) & (g_value_size <= noise))
    )

    # Case 2: `g_values` is one multiple of the shear's diagonal throughout the tie. Least squares finds that multiple.
    diagonal = where(is_diagonal, shear, 0).sum(-2, keepdims=True)
    scale = abs(diagonal).max(-1, keepdims=True)  # dividing by it keeps the squares from overflowing
    scaled = where(scale > 0, diagonal / scale, 0)
    has_diagonal = sum_over_tie(abs(diagonal)) > tolerances.relative * g_vector_size
    squares = sum_over_tie(scaled * scaled)
    ratio = where(has_diagonal & (squares > 0), sum_over_tie(g_values * scaled) / squares / scale, 0)
    residual = sum_over_tie(abs(g_values - ratio * diagonal))
    is_case_1 = is_case_1 & ~(is_invariant & (_FAR_BETTER * residual + tolerances.g_value_noise < spread))

    # Both cases may fit and yet give different limits. That happens with tiny values, which count as tied here but
    # which `rotate_ties` left alone, if their vectors are lined up with the program. The ratio may even be impossible
    # to read.
    hides_ratio = ~has_diagonal & (
        shear_size > _MARGIN * tolerances.relative * g_vector_size + count * tolerances.g_vector_noise
    )
    is_ambiguous = (residual <= noise) & (hides_ratio | (abs(ratio) * shear_size > _MARGIN * count * noise))
    has_limit = where(is_case_1, ~is_ambiguous, is_invariant & (residual <= _MARGIN * noise))
    return is_invariant, has_limit, where(is_case_1, 0, ratio)


def symmetric_gradient(values: Tensor, g_values: Tensor, g_in_basis: Tensor, tolerances: Tolerances | None) -> Tensor:
    """Return `G`, the symmetric gradient of the matrix in the basis of its vectors, or raise if it cannot be found.

    `g_in_basis` is `V' g_V`. For an SVD, it is the sum of that and `U' g_U`.
    """
    gaps = values[..., None, :] - values[..., None]
    is_diagonal = identity(g_in_basis) == 1
    twist = (g_in_basis - g_in_basis.mT) / 2
    if tolerances is None:
        return where(is_diagonal, g_values[..., None, :], twist / where(is_diagonal, 1, gaps))
    with no_grad():
        are_tied = abs(gaps) <= tolerances.value_noise
        shear = g_in_basis - twist
        is_invariant, has_limit, ratio = _classify_ties(are_tied, twist, shear, tolerances)
        is_tied_pair = are_tied & ~is_diagonal
        limit = ratio * shear
        # If the result does tell nearly equal values apart, as it may with tiny ones, the ordinary quotient still
        # holds.
        quotient_holds = ~is_invariant & (abs(twist) < abs(gaps) * tolerances.largest_quotient)
    takes_limit = is_tied_pair & has_limit
    off_diagonal = where(takes_limit, limit, twist / where(takes_limit | is_diagonal, 1, gaps))
    off_diagonal = off_diagonal + zeros_with_nan_slope(twist, is_tied_pair)
    grad = where(is_diagonal, g_values[..., None, :], off_diagonal)
    fix = "Set them apart, by adding a little noise to the matrix or by using float64."
    return tolerances.refuse(grad, is_tied_pair & ~has_limit & ~quotient_holds, "some of its values are equal", fix)


def divide_by_singular_values(
    s: Tensor, against: Tensor, outside: Tensor | None, tolerances: Tolerances | None
) -> tuple[Tensor, Tensor | None]:
    """Return `against[i, j] / (s[i] + s[j])` and `outside[i, j] / s[j]`, which are two terms of an SVD's gradient.

    Both divide by zero where singular values are zero. The quotient is then 0 if the result depends neither on those
    values nor on the choice of their vectors. Otherwise this raises, unless a value is only tiny and the quotient is
    moderate.

    Args:
        s: The singular values.
        against: How the result changes as `U` and `V` rotate against each other.
        outside: How it changes as the longer vectors leave the space that they span. It is `None` for a square matrix.
        tolerances: The thresholds for this gradient, or None if no singular value is zero.
    """
    s_row = s[..., None, :]
    if tolerances is None:
        return against / (s_row + s_row.mT), None if outside is None else outside / s_row
    is_diagonal = identity(against) == 1
    with no_grad():
        is_zero = tolerances.values <= tolerances.value_noise
        is_zero_pair = is_zero & is_zero.mT & ~is_diagonal

        def sum_over_zeros(row: Tensor) -> Tensor:
            return where(is_zero, row, 0).sum(-1, keepdims=True)

        numerators = where(is_zero_pair, abs(against), 0).sum(-2, keepdims=True)
        if outside is not None:
            numerators = numerators + abs(outside).sum(-2, keepdims=True)
        beyond_noise = numerators - tolerances.relative * tolerances.g_vector_sizes - tolerances.g_vector_noise
        ignores_vectors = sum_over_zeros(beyond_noise) <= 0
        ignores_values = sum_over_zeros(abs(tolerances.g_values) - tolerances.g_value_noise) <= 0
        ignores_zeros = ignores_vectors & ignores_values

        def has_no_quotient(divides_by_zero: Tensor, sizes: Tensor, divisors: Tensor) -> Tensor:
            quotient_holds = (sizes > 0) & (sizes < divisors * tolerances.largest_quotient)
            return divides_by_zero & ~ignores_zeros & ~quotient_holds

        sizes, values = tolerances.g_vector_sizes, tolerances.values
        is_undefined = has_no_quotient(is_zero_pair, sizes + sizes.mT, values + values.mT)
        if outside is not None:
            is_undefined = is_undefined | has_no_quotient(is_zero, sizes, values)

    def quotient(x: Tensor, divisors: Tensor, divides_by_zero: Tensor, is_left_out: Tensor | bool = False) -> Tensor:
        gives_zero = (divides_by_zero & ignores_zeros) | is_left_out
        return where(gives_zero, 0, x / where(gives_zero, 1, divisors)) + zeros_with_nan_slope(x, divides_by_zero)

    against = quotient(against, s_row + s_row.mT, is_zero_pair, is_diagonal)
    fix = "Use only the vectors of the other values, or svdvals, pinv or lstsq."
    against = tolerances.refuse(against, is_undefined, "some of its singular values are zero", fix)
    return against, None if outside is None else quotient(outside, s_row, is_zero)

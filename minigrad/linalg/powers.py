"""Integer powers of a matrix, and the matrix exponential."""

from __future__ import annotations

import math
import operator

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, float64, per_input
from minigrad.linalg.shared import as_square_matrices, define_matrix_op, identity
from minigrad.linalg.systems import inv
from minigrad.ops.creation import zeros_like
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to

# The exponential's Taylor series is summed in groups of terms. For a matrix whose norm is at most 1, the terms after
# these 20 are below the rounding of float64.
_GROUPS = 4
_TERMS_IN_A_GROUP = 5
# The powers in a group cannot overflow if the norm of the matrix is below 2 to this power.
_LARGEST_EXPONENT = 170


def matrix_power(a: TensorLike, n: int) -> Tensor:
    """Return the product of `n` copies of a matrix, `a @ a @ ... @ a`.

    Args:
        a: A square matrix, or a batch of them. Integers stay integers unless `n` is negative.
        n: The power. 0 gives the identity, and a negative `n` a power of the inverse.

    Shapes:
        - Input and output: `(..., m, m)`.

    Examples:
        >>> mg.linalg.matrix_power([[1, 1], [1, 0]], 5).tolist()  # Fibonacci numbers
        [[8, 5], [5, 3]]
    """
    a = as_tensor(a)
    as_square_matrices("matrix_power", a)  # only for the check, since its result would be a float
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"matrix_power needs a whole number, not {n!r}. For a root, use eigh.") from None
    if n == 0:
        # The `where` keeps `a` on the tape, so that it gets a gradient of zeros.
        return where(False, a, broadcast_to(identity(a), a.shape))
    if n == 1:
        return a.copy()
    base = inv(a) if n < 0 else a
    # Repeated squaring: each binary digit of `n` after the first doubles the power, and a 1 then adds one to it.
    out = base
    for digit in f"{abs(n):b}"[1:]:
        out = out @ out
        if digit == "1":
            out = out @ base
    return out


def _product(x: list[Array], y: list[Array]) -> list[Array]:
    """Multiply two matrices, each given as `[matrix]` or as `[matrix, its derivative]`, by the product rule."""
    return [x[0] @ y[0]] if len(x) == 1 else [x[0] @ y[0], x[1] @ y[0] + x[0] @ y[1]]


def _exponential(xp: ArrayModule, a: Array, *direction: Array) -> Array:
    """Return the exponential of `a`, or if a direction is given, its derivative in that direction.

    Since `exp(A) = exp(A / 2) @ exp(A / 2)`, the matrix is halved until Taylor's series is exact to rounding, and the
    sum is then squared as many times. Each needless squaring would cost accuracy. So the number of halvings is read
    from the norms of the 4th and 5th powers, which can be far smaller than the matrix's own norm suggests (Al-Mohy and
    Higham, 2009). For the derivative, every step is differentiated, so each matrix is a list as in `_product`.

    `compiler/cpu/blocked_exponential.h` does the same in C.
    """
    if not a.size:
        return sum(direction, a.copy())  # it is empty, but has the shape that the inputs broadcast to

    def log_of_norm(x: Array) -> Array:
        """Return the binary logarithm of the largest sum of a column's absolute values, or 0 if that is larger."""
        norm = xp.abs(x).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True)
        return xp.log2(xp.where(xp.isfinite(norm), xp.maximum(norm, 1), 1))

    def halved(x: list[Array], times: Array) -> list[Array]:
        return [part / xp.exp2(times) for part in x] if times.max() > 0 else x

    # A matrix that holds a NaN or an infinity is replaced by zeros, and its result is set to NaN at the end.
    is_finite = xp.isfinite(a).all((-2, -1))[..., None, None]
    finite = xp.where(is_finite, a, 0).astype(float64)
    first_halvings = xp.maximum(xp.ceil(log_of_norm(finite)) - _LARGEST_EXPONENT, 0)
    powers = {1: halved([finite, *(x.astype(float64) for x in direction)], first_halvings)}
    for k in range(2, _TERMS_IN_A_GROUP + 1):
        powers[k] = _product(powers[k - 1], powers[1])
    halvings = xp.ceil(xp.maximum(log_of_norm(powers[4][0]) / 4, log_of_norm(powers[5][0]) / 5))
    powers = {k: halved(power, k * halvings) for k, power in powers.items()}

    def group(first: int) -> list[Array]:
        """Return the sum of the group of terms that starts at the power `first`, divided by that power."""
        parts = [xp.eye(a.shape[-1]) / math.factorial(first), 0]
        for k in range(1, _TERMS_IN_A_GROUP):
            parts = [part + power / float(math.factorial(first + k)) for part, power in zip(parts, powers[k])]
        return parts

    # Horner's method in the highest power, so that each matrix product adds a whole group.
    total = group((_GROUPS - 1) * _TERMS_IN_A_GROUP)
    for i in reversed(range(_GROUPS - 1)):
        product = _product(total, powers[_TERMS_IN_A_GROUP])
        total = [x + y for x, y in zip(product, group(i * _TERMS_IN_A_GROUP))]

    # Each matrix of a batch has its own number of halvings to undo.
    halvings = halvings + first_halvings
    for squarings in range(int(halvings.max())):
        total = [xp.where(halvings > squarings, new, old) for new, old in zip(_product(total, total), total)]
    return xp.where(is_finite, total[-1], xp.nan).astype(a.dtype)


def _largest_element(x: Tensor) -> Tensor:
    """Return the size of each matrix's largest element, with no gradient, or 1 if that cannot be divided by."""
    largest = abs(x.detach()).max((-2, -1), keepdims=True)
    return where(isfinite(largest) & (largest > 0), largest, 1)


def _matrix_exp_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """The gradient of `a` is the derivative of the exponential at the transpose of `a`, in the direction `g`."""
    return apply(MATRIX_EXP_DERIVATIVE, a.mT, g)


def _derivative_vjp_for_matrix(g: Tensor, out: Tensor, a: Tensor, direction: Tensor) -> Tensor:
    """Return the gradient of `A`, given the gradient `g` of the derivative of `exp(A)` in the direction `E`.

    That derivative is the upper right block of the exponential of the block matrix `[[A, E], [0, A]]` (Mathias, 1996).
    So the gradient is the sum of the two diagonal blocks of the gradient of that larger matrix.
    """
    n = a.shape[-1]
    if not g.size:
        return g
    # The result is linear in `E`, so `E` can be scaled down. A large one would cause more halvings.
    scale = _largest_element(direction)
    a, direction = broadcast_to(a, g.shape), broadcast_to(direction / scale, g.shape)
    zeros = zeros_like(g)
    larger = concatenate([concatenate([a, direction], -1), concatenate([zeros, a], -1)], -2)
    g_larger = concatenate([concatenate([zeros, g], -1), concatenate([zeros, zeros], -1)], -2)
    grad = apply(MATRIX_EXP_DERIVATIVE, larger.mT, g_larger)
    return (grad[..., :n, :n] + grad[..., n:, n:]) * scale


MATRIX_EXP = define_matrix_op("matrix_exp", _exponential, per_input(_matrix_exp_vjp))
# The derivative is linear in its direction, whose gradient is therefore found as that of the exponential's input is.
MATRIX_EXP_DERIVATIVE: Primitive = define_matrix_op(
    "matrix_exp_derivative",
    _exponential,
    per_input(_derivative_vjp_for_matrix, lambda g, out, a, direction: _matrix_exp_vjp(g, out, a)),
)


def matrix_exp(a: TensorLike) -> Tensor:
    r"""Return the matrix exponential, which SciPy calls `expm`. For the exponential of each element, use `mg.exp`.

    $$
    e^A = I + A + \frac{A^2}{2!} + \frac{A^3}{3!} + \cdots
    $$

    Args:
        a: A square matrix, or a batch of them.

    Shapes:
        - Input and output: `(..., n, n)`.

    Examples:
        >>> mg.linalg.matrix_exp(mg.tensor([[0.0, 3.0], [0.0, 0.0]])).tolist()
        [[1.0, 3.0], [0.0, 1.0]]

    References:
        Al-Mohy and Higham (2009), "A New Scaling and Squaring Algorithm for the Matrix Exponential".
    """
    return apply(MATRIX_EXP, as_square_matrices("matrix_exp", a))

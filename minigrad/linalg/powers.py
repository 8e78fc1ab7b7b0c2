"""Integer powers of a matrix, and the matrix exponential."""

from __future__ import annotations

import math
import operator

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, float64
from minigrad.linalg.shared import as_square_matrices, define_matrix_op, identity, zero_non_finite
from minigrad.linalg.systems import inv
from minigrad.ops.creation import zeros_like
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to

# The last power in the exponential's Taylor series, which is a multiple of 3. For a matrix whose norm is at most 1, the
# terms after it are below the rounding of float64.
_TAYLOR_DEGREE = 18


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
    base = inv(a) if n < 0 else a.copy()
    # Repeated squaring: each binary digit of `n` after the first doubles the power, and a 1 then adds one to it.
    out = base
    for digit in f"{abs(n):b}"[1:]:
        out = out @ out
        if digit == "1":
            out = out @ base
    return out


def _matrix_exp(xp: ArrayModule, a: Array) -> Array:
    """Compute the exponential by scaling and squaring, on arrays of the module `xp`.

    Since `exp(A) = exp(A / 2) @ exp(A / 2)`, the matrix is halved until Taylor's series is exact to rounding, and the
    sum is then squared as many times. Each needless squaring would cost accuracy. So the number of halvings is read
    from the norms of the 4th and 5th powers, which can be far smaller than the matrix's own norm suggests (Al-Mohy and
    Higham, 2009).
    """
    if not a.size:
        return a.copy()

    def one_norm(x: Array) -> Array:
        return xp.abs(x).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True)

    # A matrix that holds a NaN or an infinity is replaced by zeros, and its result is multiplied by NaN at the end.
    x, one_or_nan = zero_non_finite(xp, a.astype(float64))
    scale = xp.maximum(one_norm(x), 1)  # powers of `x / scale` cannot overflow
    second = (x / scale) @ (x / scale)
    fourth = second @ second
    effective_norm = scale * xp.maximum(one_norm(fourth) ** (1 / 4), one_norm(fourth @ (x / scale)) ** (1 / 5))
    halvings = xp.ceil(xp.log2(xp.where(xp.isfinite(effective_norm), xp.maximum(effective_norm, 1), 1)))
    x = x / xp.exp2(halvings)

    # Horner's method in `x**3`, so that each matrix product adds three terms: those of the powers k, k + 1 and k + 2.
    eye = xp.eye(a.shape[-1])
    second = x @ x
    third = second @ x
    total = eye / math.factorial(_TAYLOR_DEGREE)
    for k in range(_TAYLOR_DEGREE - 3, -1, -3):
        total = total @ third + (eye + (x + second / (k + 2)) / (k + 1)) / math.factorial(k)

    # Each matrix of a batch has its own number of halvings to undo.
    for squarings in range(int(halvings.max())):
        total = xp.where(halvings > squarings, total @ total, total)
    return (total * one_or_nan).astype(a.dtype)


def _matrix_exp_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Return the gradient of `a`, given the gradient `g` of its exponential.

    The exponential of the block matrix `[[A, E], [0, A]]` has, as its upper right block, the derivative of `exp(A)` in
    the direction `E` (Mathias, 1996). The gradient is that derivative at the transpose of `A`, in the direction `g`.
    """
    n = a.shape[-1]
    if not n:
        return g
    # The result is linear in `g`, so `g` can be scaled down. A large one would cause more halvings.
    largest = abs(g.detach()).max((-2, -1), keepdims=True)
    scale = where(isfinite(largest) & (largest > 0), largest, 1)
    top = concatenate([a.mT, g / scale], -1)
    bottom = concatenate([zeros_like(a), a.mT], -1)
    return apply(MATRIX_EXP, concatenate([top, bottom], -2))[..., :n, n:] * scale


MATRIX_EXP: Primitive = define_matrix_op("matrix_exp", _matrix_exp, _matrix_exp_vjp)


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

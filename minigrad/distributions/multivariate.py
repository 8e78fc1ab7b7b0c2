"""The normal distribution over vectors.

The formulas use two lower triangular matrices. The *factor* L is the Cholesky factor of the covariance, so the
covariance is `L @ L.mT`, and L turns standard normal noise into a draw. The *whitener* W is the inverse of L, so it
turns a draw back into standard noise, and the *precision* (the inverse covariance) is `W.mT @ W`.
"""

from __future__ import annotations

import numpy as np

from minigrad import linalg, random
from minigrad.core import Tensor, mode, no_grad
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, broadcast_if_needed, require, the_only_given
from minigrad.linalg.shared import identity
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.failures import nan_where
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.ordering import flip
from minigrad.random.stirling import LOG_ROOT_TAU


def _inverse(lower: Tensor) -> Tensor:
    """Return the inverse of each lower triangular matrix."""
    return linalg.solve_triangular(lower, identity(lower), lower=True)


def matrix_times_vector(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Return the product of each matrix with its vector. The batch axes broadcast."""
    if not mode.nan_on_failure:
        return _product(matrices, vectors)
    # The gradient of a product multiplies by its operands, and zero times NaN is NaN. So that a failure which the loss
    # leaves out spoils no gradient, the NaNs are taken out of the product and added afterwards.
    is_nan_in_matrix, is_nan_in_vector = isnan(matrices), isnan(vectors)
    nans = where(is_nan_in_matrix, matrices, 0).sum(-1) + where(is_nan_in_vector, vectors, 0).sum(-1, keepdims=True)
    return _product(where(is_nan_in_matrix, 0, matrices), where(is_nan_in_vector, 0, vectors)) + nans


def _product(matrices: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrices.mT if matrices.ndim == 2 else (matrices @ vectors[..., None])[..., 0]


def log_determinant(lower: Tensor) -> Tensor:
    """Return the log-determinant of each triangular matrix, whose determinant is the product of its diagonal."""
    return linalg.diagonal(lower).log().sum(-1)


class MultivariateNormal(Distribution):
    r"""The normal distribution over vectors of $k$ elements, which may be correlated.

    $$
    p(x) = \frac{1}{\sqrt{(2 \pi)^k \det \Sigma}} \exp\left(-\frac{1}{2} (x - \mu)^T \Sigma^{-1} (x - \mu)\right)
    $$

    Give exactly one of the three matrices. A draw is $\mu + L z$, for a vector $z$ of standard normal draws.

    Args:
        loc: The mean $\mu$.
        covariance_matrix: The covariance $\Sigma$, which must be symmetric and positive definite.
        precision_matrix: The inverse covariance $\Sigma^{-1}$, which must be symmetric and positive definite.
        scale_tril: The Cholesky factor $L$, with $\Sigma = L L^T$. It must be lower triangular, with a positive
            diagonal.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Loc: `(..., k)`.
        - Matrix: `(..., k, k)`.
        - Batch: the shape that the two `(...)` broadcast to.
        - Event: `(k,)`.

    Examples:
        >>> d = mg.distributions.MultivariateNormal([0, 0], scale_tril=[[2, 0], [1, 1]])
        >>> d.covariance_matrix.tolist()
        [[4.0, 2.0], [2.0, 2.0]]
    """

    has_rsample = True
    _event_ndim = 1
    _support = "a vector of numbers"
    # The given matrix before it was broadcast to the batch. It is a shortcut because a matrix that the batch shares is
    # then factorised only once. It is None in a distribution that was rebuilt from its leaves, as by `mg.tree.map`.
    _shortcut: Tensor | None = None

    def __init__(
        self,
        loc: TensorLike,
        covariance_matrix: TensorLike | None = None,
        precision_matrix: TensorLike | None = None,
        scale_tril: TensorLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_only_given(
            self._name, covariance_matrix=covariance_matrix, precision_matrix=precision_matrix, scale_tril=scale_tril
        )
        loc, matrix = promote(loc, given, floating=True)
        if (
            not loc.ndim
            or matrix.ndim < 2
            or matrix.shape[-1] != matrix.shape[-2]
            or loc.shape[-1] not in (1, matrix.shape[-1])
        ):
            remedy = ""
            if matrix.shape == loc.shape:
                remedy = "For a diagonal covariance, write Independent(Normal(loc, scale), 1)."
            raise ShapeError(
                f"{self._name} needs a loc of shape (..., k) and a {self._kind} of shape (..., k, k), "
                f"but got {loc.shape} and {matrix.shape}.",
                remedy,
            )
        shape = broadcast_shapes(f"{self._name}, for loc and a row of {self._kind},", loc.shape, matrix.shape[:-1])
        if self._validates:
            loc, matrix = FINITE.checked(f"{self._name}'s loc", loc), self._checked_matrix(matrix)
        self.loc = broadcast_if_needed(loc, shape)
        # `_given` is whichever matrix was passed, and `_kind` is the name of its argument.
        self._given = broadcast_if_needed(matrix, shape + shape[-1:])
        self._shortcut = matrix
        if self._validates and mode.nan_on_failure:
            self.loc = nan_where(isnan(self.loc).any(-1) | isnan(self._given).any((-2, -1)), self.loc)

    def _checked_matrix(self, matrix: Tensor) -> Tensor:
        """Return the matrices, which fail unless they are finite and are valid ones of their kind."""
        name = f"{self._name}'s {self._kind}"
        matrix = FINITE.checked(name, matrix)
        values = matrix.detach()
        if self._kind == "scale_tril":
            is_triangle = (triu(values, 1) == 0).all((-2, -1)) & ~isnan(values).any((-2, -1))
            is_factor = is_triangle & (linalg.diagonal(values) > 0).all(-1)
            requirement = f"{name} must be lower triangular with a positive diagonal"
            return require(matrix, is_factor, requirement, "See mg.tril.")
        # Rounding may leave a matrix slightly asymmetric. The tolerance is relative to its diagonal.
        scales = abs(linalg.diagonal(values)).sqrt()
        is_symmetric = abs(values - values.mT) <= 1e-3 * scales[..., None] * scales[..., None, :]
        matrix = require(matrix, is_symmetric.all((-2, -1)), f"{name} must be symmetric", "Pass (a + a.mT) / 2.")
        requirement = f"{name} must be positive definite"
        remedy = "If it nearly is, add 1e-6 * mg.eye(k), or use float64."
        try:
            with no_grad():
                is_definite = (linalg.diagonal(linalg.cholesky(matrix)) > 0).all(-1)
        except np.linalg.LinAlgError:
            raise np.linalg.LinAlgError(f"{requirement}. {remedy}") from None
        return require(matrix, is_definite, requirement, remedy)

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular Cholesky factor $L$ of the covariance."""
        return self._given if self._kind == "scale_tril" else broadcast_if_needed(self._factor(), self._given.shape)

    @property
    def covariance_matrix(self) -> Tensor:
        r"""The covariance $\Sigma = L L^T$."""
        if self._kind == "covariance_matrix":
            return self._given
        factor = self._factor()
        return broadcast_if_needed(factor @ factor.mT, self._given.shape)

    @property
    def precision_matrix(self) -> Tensor:
        r"""The inverse $\Sigma^{-1}$ of the covariance."""
        if self._kind == "precision_matrix":
            return self._given
        whitener = self._whitener()
        return broadcast_if_needed(whitener.mT @ whitener, self._given.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return broadcast_if_needed(self._factor().square().sum(-1), self.loc.shape)

    def _arguments(self) -> dict[str, Tensor]:
        return {"loc": self.loc, self._kind: self._given}

    def _matrix(self) -> Tensor:
        """Return the given matrix, without its broadcast copies if possible."""
        return self._given if self._shortcut is None else self._shortcut

    def _factor(self) -> Tensor:
        """Return the Cholesky factor L of the covariance, in a shape that broadcasts to the batch."""
        if self._kind == "precision_matrix":
            return _inverse(self._whitener())
        return tril(self._matrix()) if self._kind == "scale_tril" else linalg.cholesky(self._matrix())

    def _whitener(self) -> Tensor:
        """Return W, the inverse of the Cholesky factor, in a shape that broadcasts to the batch."""
        if self._kind != "precision_matrix":
            return _inverse(self._factor())
        # Cholesky gives lower @ upper, but the precision is needed as W.mT @ W, which is upper @ lower. Reversing the
        # order of the rows and the columns, before and after factorising, swaps the two.
        return flip(linalg.cholesky(flip(self._matrix(), (-2, -1))), (-2, -1)).mT

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self.loc + matrix_times_vector(
            self._factor(), random.normal(shape, dtype=self._dtype, device=self._device)
        )

    def _log_prob(self, x: Tensor) -> Tensor:
        offsets = x - self.loc
        # Inverting the factor costs as much as solving for k vectors, so it pays only if there are many more than that.
        if self._kind == "precision_matrix" or offsets.size > 4 * self._matrix().size:
            whitener = self._whitener()
            noise = matrix_times_vector(whitener, offsets)
            log_volume = -log_determinant(whitener)
        else:
            factor = self._factor()
            noise = linalg.solve_triangular(factor, offsets[..., None], lower=True)[..., 0]
            log_volume = log_determinant(factor)
        return -log_volume - noise.square().sum(-1) / 2 - x.shape[-1] * LOG_ROOT_TAU

    def _entropy(self) -> Tensor:
        log_volume = broadcast_if_needed(log_determinant(self._factor()), self.batch_shape)
        return log_volume + self.loc.shape[-1] * (LOG_ROOT_TAU + 0.5)

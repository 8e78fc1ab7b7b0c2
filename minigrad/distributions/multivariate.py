"""The normal distribution over vectors."""

from __future__ import annotations

import numpy as np

from minigrad import linalg, random
from minigrad.core import Tensor, no_grad
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, require, spread, the_one_given
from minigrad.linalg.shared import identity
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.ordering import flip
from minigrad.random.stirling import LOG_ROOT_TAU


def _inverse(lower: Tensor) -> Tensor:
    return linalg.solve_triangular(lower, identity(lower), lower=True)


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrices.mT if matrices.ndim == 2 else (matrices @ vectors[..., None])[..., 0]


def log_determinant(lower: Tensor) -> Tensor:
    return linalg.diagonal(lower).log().sum(-1)


class MultivariateNormal(Distribution):
    """Vectors around `loc`, given their covariance, its inverse, or its Cholesky factor `scale_tril`."""

    has_rsample = True
    _event_ndim = 1
    _support = "a vector of numbers"
    _shortcut: Tensor | None = None  # the matrix before it was broadcast, so that a shared one is factorised once

    def __init__(
        self,
        loc: TensorLike,
        covariance_matrix: TensorLike | None = None,
        precision_matrix: TensorLike | None = None,
        scale_tril: TensorLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_one_given(
            self._name, covariance_matrix=covariance_matrix, precision_matrix=precision_matrix, scale_tril=scale_tril
        )
        loc, matrix = promote(loc, given, floating=True)
        if (
            not loc.ndim
            or matrix.ndim < 2
            or matrix.shape[-1] != matrix.shape[-2]
            or loc.shape[-1] not in (1, matrix.shape[-1])
        ):
            raise ShapeError(
                f"{self._name} needs a loc of shape (..., k) and a {self._kind} of shape (..., k, k), "
                f"but got {loc.shape} and {matrix.shape}.",
                "For a diagonal covariance, write Independent(Normal(loc, scale), 1)." * (matrix.shape == loc.shape),
            )
        shape = broadcast_shapes(f"{self._name}, for loc and a row of {self._kind},", loc.shape, matrix.shape[:-1])
        self.loc, self._given, self._shortcut = spread(loc, shape), spread(matrix, shape + shape[-1:]), matrix
        if self._validates:
            self._check(loc, matrix)

    @no_grad()
    def _check(self, loc: Tensor, matrix: Tensor) -> None:
        name = f"{self._name}'s {self._kind}"
        FINITE.check(f"{self._name}'s loc", loc)
        FINITE.check(name, matrix)
        if self._kind == "scale_tril":
            is_factor = (triu(matrix, 1) == 0).all((-2, -1)) & (linalg.diagonal(matrix) > 0).all(-1)
            require(is_factor, f"{name} must be lower triangular with a positive diagonal", "See mg.tril.")
            return
        sizes = abs(linalg.diagonal(matrix)).sqrt()
        is_symmetric = abs(matrix - matrix.mT) <= 1e-3 * sizes[..., None] * sizes[..., None, :]
        require(is_symmetric.all((-2, -1)), f"{name} must be symmetric", "Pass (a + a.mT) / 2.")
        rule, cure = f"{name} must be positive definite", "If it nearly is, add 1e-6 * mg.eye(k), or use float64."
        try:
            require((linalg.diagonal(linalg.cholesky(matrix)) > 0).all(-1), rule, cure)
        except np.linalg.LinAlgError:
            raise np.linalg.LinAlgError(f"{rule}. {cure}") from None

    @property
    def scale_tril(self) -> Tensor:
        return self._given if self._kind == "scale_tril" else spread(self._factor(), self._given.shape)

    @property
    def covariance_matrix(self) -> Tensor:
        if self._kind == "covariance_matrix":
            return self._given
        factor = self._factor()
        return spread(factor @ factor.mT, self._given.shape)

    @property
    def precision_matrix(self) -> Tensor:
        if self._kind == "precision_matrix":
            return self._given
        whitener = self._whitener()
        return spread(whitener.mT @ whitener, self._given.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return spread(self._factor().square().sum(-1), self.loc.shape)

    def _arguments(self) -> dict[str, Tensor]:
        return {"loc": self.loc, self._kind: self._given}

    def _matrix(self) -> Tensor:
        return self._given if self._shortcut is None else self._shortcut

    def _factor(self) -> Tensor:
        """`scale_tril`, in a shape that broadcasts to the batch."""
        if self._kind == "precision_matrix":
            return _inverse(self._whitener())
        return tril(self._matrix()) if self._kind == "scale_tril" else linalg.cholesky(self._matrix())

    def _whitener(self) -> Tensor:
        """The inverse of `_factor`."""
        if self._kind != "precision_matrix":
            return _inverse(self._factor())
        # Factorised from its far corner, the precision is W.mT @ W with a lower triangular W.
        return flip(linalg.cholesky(flip(self._matrix(), (-2, -1))), (-2, -1)).mT

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self.loc + times(self._factor(), random.normal(shape, dtype=self._dtype, device=self._device))

    def _log_prob(self, x: Tensor) -> Tensor:
        whitener = self._whitener()
        distance = times(whitener, x - self.loc).square().sum(-1)
        return log_determinant(whitener) - distance / 2 - x.shape[-1] * LOG_ROOT_TAU

    def _entropy(self) -> Tensor:
        return spread(log_determinant(self._factor()), self.batch_shape) + self.loc.shape[-1] * (LOG_ROOT_TAU + 0.5)

"""Norms and matrix factorisations, as in `np.linalg`. Leading axes are batches."""

from minigrad.linalg.eigh_and_svd import eigh, eigvalsh, svd, svdvals
from minigrad.linalg.least_squares import lstsq, matrix_rank, pinv
from minigrad.linalg.norms import matrix_norm, norm, vector_norm
from minigrad.linalg.powers import matrix_exp, matrix_power
from minigrad.linalg.products import cross, diagonal, outer, trace
from minigrad.linalg.qr_factorisation import qr
from minigrad.linalg.systems import cholesky, det, inv, slogdet, solve, solve_triangular
from minigrad.ops.products import matmul, tensordot, vecdot
from minigrad.ops.views import matrix_transpose

__all__ = ["cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul", "matrix_exp"]
__all__ += ["matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet"]
__all__ += ["solve", "solve_triangular", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm"]

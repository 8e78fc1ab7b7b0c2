"""Linear algebra: systems of equations, factorisations, norms and powers of matrices, as in `np.linalg`.

A matrix is the last two axes of a tensor, and any axes before those are a batch. The factorisations, solvers and norms
convert integers to floats. All the results that are floats can be differentiated.
"""

# The files, in reading order:
#
# 1. `shared.py` has the checks and small tools that the others use, and `lapack.py` calls `eigh` and `svd` on arrays.
#    `tolerant.py` has the versions of the ops that give NaN inside `mg.nan_on_failure()`.
# 2. `systems.py` has `solve`, `inv`, `det` and `cholesky`, and the simplest derivative rules.
# 3. `products.py`, `norms.py` and `powers.py` have products and diagonals, norms, and `matrix_power` and `matrix_exp`.
# 4. `qr_factorisation.py` has `qr`.
# 5. `eigh_and_svd.py` has eigenvalues and singular values.
# 6. `repeated_eigenvalues.py` finds their gradients where there is a tie: two or more values that are equal.
# 7. `least_squares.py` has `pinv`, `lstsq` and `matrix_rank`.
# 8. `as_numpy.py` has the variants that `np.linalg` calls when it is given a tensor.
#
# The forward of each op is mostly NumPy's or CuPy's, through the array module `xp`. Most also have C kernels,
# which `compiler/cpu/factorisations.py` introduces. An op's derivative rule, named `..._vjp` for vector-Jacobian
# product, turns `g`, the gradient of the result, into the gradients of the inputs. The docstrings derive each from the
# differential: `dX` is the change in `X` that a small change in the input makes, and `X'` is the transpose of `X`.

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

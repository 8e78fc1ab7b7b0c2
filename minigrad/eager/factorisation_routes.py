"""Decides which factorisations in eager mode run on a compiled kernel, as `routes.py` does for the other ops.

`factorisations.py`, `lapack_batches.py` and the compiler load at the first call that needs them. There are no backward
kernels, since the derivative rules are written in these same ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from minigrad.core import Array, Primitive, Tensor
from minigrad.core.kernel_registry import COMPILED_KERNELS, CompiledKernel, ResultAndSaved, register
from minigrad.linalg.lapack import Decomposition, call_lapack
from minigrad.linalg.least_squares import PINV, RANK
from minigrad.linalg.powers import MATRIX_EXP, MATRIX_EXP_DERIVATIVE
from minigrad.linalg.qr_factorisation import QR
from minigrad.linalg.systems import CHOLESKY, COFACTORS, DET, DET_SIGN, INV, LOG_DET, SOLVE, SOLVE_LOWER, SOLVE_UPPER
from minigrad.linalg.tolerant import gives_nan, tolerant_twin

# With fewer elements than this in each input, NumPy is nearly as quick as a kernel, and compiling would never pay.
LEAST_ELEMENTS = 4096


def _is_large(*inputs: Tensor) -> bool:
    return max(inputs[0].size, inputs[-1].size) >= LEAST_ELEMENTS


def _forward(op: Primitive, needs: Sequence[bool], *inputs: Array) -> ResultAndSaved | None:
    from minigrad.eager import factorisations

    result = factorisations.run(op.name, list(inputs), gives_nan(op))
    return None if result is None else (result, None)


def _call_lapack(function: Decomposition, a: Array) -> Sequence[Array]:
    from minigrad.eager import lapack_batches

    return lapack_batches.call_on_threads(function, a)


register(call_lapack, "numpy", _call_lapack)
_SYSTEMS = SOLVE, SOLVE_LOWER, SOLVE_UPPER, INV, COFACTORS, DET, DET_SIGN, LOG_DET, CHOLESKY
for _op in (*_SYSTEMS, QR, PINV, RANK, MATRIX_EXP, MATRIX_EXP_DERIVATIVE):
    for _version in (_op, tolerant_twin(_op)):
        COMPILED_KERNELS[_version] = CompiledKernel(partial(_forward, _version), None, 0, _is_large)

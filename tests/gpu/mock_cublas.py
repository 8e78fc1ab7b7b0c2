"""A mock of the four functions of cuBLAS that minigrad calls. They have the real C signatures, and run on NumPy."""

import ctypes
import types
from ctypes import POINTER, c_int, c_longlong, c_void_p

import numpy as np

INVALID_VALUE = 7
_TYPES = {(0, 68): np.dtype("float32"), (1, 70): np.dtype("float64")}
_MATRICES = c_void_p, c_int, c_int, c_longlong
_GEMM = c_void_p, *[c_int] * 5, c_void_p, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES, *[c_int] * 3


def _view(address, dtype, shape, steps):
    length = (1 + sum((size - 1) * step for size, step in zip(shape, steps))) * dtype.itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * length).from_address(address), 0, np.array(steps) * dtype.itemsize)


def library(current_device, enqueue):
    """`enqueue(stream, work)` does the work, or adds it to the graph that is being captured."""
    streams, workspaces = {}, {}

    def create(handle):
        handle[0] = 1 + current_device()
        return 0

    def set_stream(handle, stream):
        streams[handle], workspaces[handle] = stream or 0, None
        return 0

    def set_workspace(handle, address, size):
        workspaces[handle] = _view(address, np.dtype("uint8"), (size,), (1,))
        return 0

    def gemm(handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute_type, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        dtype, stacks = _TYPES.get((c[1], compute_type)), []
        for (address, kind, leading, stride), is_transposed, shape in zip(
            (a, b, c), (transposes_a, transposes_b, 0), ((m, k), (k, n), (m, n))
        ):
            if dtype is None or kind != c[1] or leading < shape[is_transposed] or handle != 1 + current_device():
                return INVALID_VALUE
            stacks.append(
                _view(address, dtype, (count, *shape), (stride, *((leading, 1) if is_transposed else (1, leading))))
            )
        if (workspace := workspaces[handle]) is None:  # the real cuBLAS would put an allocation into the graph
            return INVALID_VALUE
        scale, keep = (_view(number, dtype, (1,), (1,)).item() for number in (alpha, beta))

        def work():
            workspace[:256] = workspace[-256:] = 0xF7
            with np.errstate(all="ignore"):
                stacks[2][...] = scale * (stacks[0] @ stacks[1]) + (keep * stacks[2] if keep else 0)

        enqueue(streams[handle], work)
        return 0

    return types.SimpleNamespace(
        cublasCreate_v2=ctypes.CFUNCTYPE(c_int, POINTER(c_void_p))(create),
        cublasSetStream_v2=ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(set_stream),
        cublasSetWorkspace_v2=ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, ctypes.c_size_t)(set_workspace),
        cublasGemmStridedBatchedEx=ctypes.CFUNCTYPE(c_int, *_GEMM)(gemm),
    )

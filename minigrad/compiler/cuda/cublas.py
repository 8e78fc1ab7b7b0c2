"""Calls the batched matrix product of cuBLAS, NVIDIA's library for linear algebra, directly through ctypes.

CuPy has wrappers for cuBLAS, but they refuse to run while a CUDA graph is being captured.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from types import ModuleType
from typing import TYPE_CHECKING

from minigrad.compiler.cuda.products import Gemm
from minigrad.core import Array, Device
from minigrad.core.locks import new_lock

if TYPE_CHECKING:
    import cupy

# For each size of float in bytes: its ctypes type, its `cudaDataType`, and the `cublasComputeType` that computes at
# full precision, without first rounding the inputs.
_TYPES: dict[int, tuple[type[ctypes.c_float | ctypes.c_double], int, int]] = {
    4: (ctypes.c_float, 0, 68),
    8: (ctypes.c_double, 1, 70),
}
_ANY_ALGORITHM = -1  # this lets cuBLAS choose
_HOPPER = 90  # the compute capability of NVIDIA's Hopper generation of GPUs
_lock = new_lock()  # a handle has one stream at a time, so threads must not use it at once


@functools.cache
def _library() -> ctypes.CDLL:
    """Load the same copy of cuBLAS that CuPy uses, through the package with which CuPy finds it."""
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with cuBLAS's status {status}.")


@functools.cache
def handle_of(device: Device) -> c_void_p:
    """Return cuBLAS's context for a GPU. That GPU must be current, and no CUDA graph may be under capture."""
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle


def new_workspace(xp: ModuleType, device: Device) -> Array:
    """Return scratch memory of the size that NVIDIA advises. With less, cuBLAS cannot use its fastest kernels."""
    mebibytes = 32 if int(xp.cuda.Device(device.index).compute_capability) >= _HOPPER else 4
    return xp.empty(mebibytes << 20, "uint8")


def multiply(
    handle: c_void_p, workspace: Array, gemm: Gemm, addresses: Sequence[int], stream: cupy.cuda.Stream
) -> None:
    """Put one call of cuBLAS on a stream. `addresses` are those of the buffers of the two inputs and of the output.

    cuBLAS expects matrices to be stored by columns, so it sees each of ours transposed. To get `a @ b`, it is therefore
    asked for `b.T @ a.T`. It computes `alpha * product + beta * output`, so it is given 1 and 0 for those factors.
    """
    rows, columns = gemm.op.output.shape[-2:]
    depth = gemm.op.inputs[0].shape[-1]
    itemsize = gemm.op.output.dtype.itemsize
    number, data_type, compute_type = _TYPES[itemsize]
    # cuBLAS takes four arguments for each stack of matrices: its address, its type, the distance between the rows or
    # columns of a matrix, and the distance between matrices.
    a, b, out = (
        (c_void_p(address + itemsize * x.offset), data_type, x.leading, c_longlong(x.stride))
        for x, address in zip(gemm.operands, addresses)
    )
    transposes = c_int(gemm.operands[1].is_transposed), c_int(gemm.operands[0].is_transposed)
    alpha, beta = ctypes.byref(number(1)), ctypes.byref(number(0))
    arguments = *transposes, columns, rows, depth, alpha, *b, *a, beta, *out, gemm.batch, compute_type, _ANY_ALGORITHM
    with _lock:
        _call("cublasSetStream_v2", handle, c_void_p(stream.ptr))
        # Setting the stream makes cuBLAS forget its workspace. Without one, it may allocate memory each time that the
        # CUDA graph is replayed.
        if hasattr(_library(), "cublasSetWorkspace_v2"):
            _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.data.ptr), c_size_t(workspace.size))
        _call("cublasGemmStridedBatchedEx", handle, *arguments)

"""cuBLAS's strided product, called directly: CuPy's wrappers refuse to run while a graph is being captured."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from minigrad.compiler.cuda.products import Gemm
from minigrad.core import Array, Device
from minigrad.core.locks import new_lock

# By the size of an element: its C type, its cudaDataType, and the cublasComputeType that rounds no input.
_TYPES: dict[int, tuple[Any, int, int]] = {4: (ctypes.c_float, 0, 68), 8: (ctypes.c_double, 1, 70)}
_ANY_ALGORITHM = -1
_HOPPER = 90  # its compute capability
_lock = new_lock()  # a handle has one stream at a time


@functools.cache
def _library() -> Any:
    """The one that CuPy uses, found by the package that CuPy finds it with."""
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with cuBLAS's status {status}.")


@functools.cache
def handle_of(device: Device) -> c_void_p:
    """Call it with that GPU current, and outside a capture."""
    _call("cublasCreate_v2", ctypes.byref(handle := c_void_p()))
    return handle


def new_workspace(xp: Any, device: Device) -> Array:
    """Scratch memory of the size that NVIDIA advises. With less, cuBLAS passes over its fastest kernels."""
    mebibytes = 32 if int(xp.cuda.Device(device.index).compute_capability) >= _HOPPER else 4
    return xp.empty(mebibytes << 20, "uint8")


def multiply(handle: c_void_p, workspace: Array, gemm: Gemm, addresses: Sequence[int], stream: Any) -> None:
    """cuBLAS stores by columns, so it sees each matrix transposed, and is asked for `b.T @ a.T`."""
    (*_, rows, columns), width = gemm.op.output.shape, gemm.op.output.dtype.itemsize
    number, data_type, compute_type = _TYPES[width]
    a, b, out = (
        (c_void_p(address + width * x.offset), data_type, x.leading, c_longlong(x.stride))
        for x, address in zip(gemm.operands, addresses)
    )
    forms = c_int(gemm.operands[1].is_transposed), c_int(gemm.operands[0].is_transposed)
    sizes, one, zero = (columns, rows, gemm.op.inputs[0].shape[-1]), ctypes.byref(number(1)), ctypes.byref(number(0))
    arguments = *forms, *sizes, one, *b, *a, zero, *out, gemm.batch, compute_type, _ANY_ALGORITHM
    with _lock:
        _call("cublasSetStream_v2", handle, c_void_p(stream.ptr))  # which forgets the workspace
        if hasattr(_library(), "cublasSetWorkspace_v2"):  # with none, cuBLAS may allocate in each replay
            _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.data.ptr), c_size_t(workspace.size))
        _call("cublasGemmStridedBatchedEx", handle, *arguments)

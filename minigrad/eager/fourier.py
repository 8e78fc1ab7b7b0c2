"""Large Fourier transforms, on the compiler's handwritten kernel. One library for each dtype serves every shape."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.compiler.c_text import c_type, handwritten
from minigrad.compiler.cpu import fourier
from minigrad.compiler.cpu.emit import ALWAYS_INCLUDED, for_element_type, typed_header
from minigrad.compiler.cpu.fourier_plans import Plan, tables_for
from minigrad.compiler.cpu.packing import MAX_VECTOR_BYTES
from minigrad.compiler.cpu.program import address_of
from minigrad.core import Attrs, DType, Primitive
from minigrad.eager.cache import cached
from minigrad.eager.libraries import Library, c_source
from minigrad.eager.strided import dense, packed

# The primitives, in the order in which fourier.c lists their functions.
_FUNCTIONS = ("fft", "rfft", "irfft")
_MOST_RADICES = 24  # the length of the array in `mg_fourier_plan`


class _Kernel(Library):
    """The three transforms for one dtype. The plan and the strides are run-time arguments."""

    def __init__(self, dtype: DType) -> None:
        element = c_type(dtype)
        headers = [*map(handwritten, ALWAYS_INCLUDED), *typed_header("matmul", element)]
        headers += typed_header("fourier", element)
        super().__init__("\n".join([*headers, *for_element_type(element), c_source("fourier.c")]))

    def bind(self, library: ctypes.CDLL) -> None:
        self.run = library.mg_transform_all


def _as_struct(plan: Plan) -> bytes:
    return packed(plan.n, plan.length, plan.padded, *plan.radices, *[0] * (_MOST_RADICES - len(plan.radices)))


def _strides(x: np.ndarray) -> list[int]:
    return [stride // x.itemsize for stride in x.strides]


def transform(op: Primitive, arrays: Sequence[np.ndarray], attrs: Attrs) -> np.ndarray | None:
    (x,) = arrays
    axis, inverse = attrs["axis"], attrs["inverse"]
    shape, _ = op.family.shape(op, x, **attrs)  # type: ignore[misc]
    method = fourier.method_of(op.name, shape, attrs)
    if method is None:
        return None
    kernel = cached(("fourier", x.dtype), "fft", partial(_Kernel, x.dtype))
    if kernel is None:
        return None

    out = np.empty(shape, x.dtype)
    loops, rows, *walks = fourier.arrange(op.name, shape, _strides(x), _strides(out), axis, inverse)
    if len(loops) > 1 or not x.flags.aligned:  # fourier.c has one loop, which is enough for a dense array
        x = dense(x)
        loops, rows, *walks = fourier.arrange(op.name, shape, _strides(x), _strides(out), axis, inverse)
    tables = tables_for(method.plans, x.dtype)
    room_bytes = method.scratch_size(x.dtype) * x.itemsize
    rooms = np.empty(kernel.most_threads * room_bytes + MAX_VECTOR_BYTES, np.uint8)
    first_room = address_of(rooms) + -address_of(rooms) % MAX_VECTOR_BYTES

    job = [kernel.pool, kernel.most_threads, method.is_split, _FUNCTIONS.index(op.name), *(loops or [1]), rows]
    job += [address_of(tables), first_room, room_bytes]
    for array, walk in zip((x, out), walks):
        job += [address_of(array) + walk.offset * x.itemsize, *(walk.outer or [0]), *walk.strides]
    kernel.run(packed(*job), b"".join(map(_as_struct, method.plans)), ctypes.c_double(attrs["scale"]))
    return out

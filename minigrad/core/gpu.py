"""The GPU back end: finding out whether CuPy works here, and making it behave like NumPy.

CuPy is optional, so it is imported only on first use. `require` returns the array module of a GPU, or raises an error
that says what to install. That module is an instance of the class `CuPy`, which corrects the functions whose results
differ from NumPy's. So an op has one forward function for all devices. `device.py` is the main caller.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from minigrad.core.dtypes import DType
from minigrad.core.errors import DeviceError

GpuArray: TypeAlias = Any  # a `cupy.ndarray`. CuPy is optional, so its class cannot be named here.
R = TypeVar("R")

_SPECIAL = ("erf", "erfc", "erfinv", "gammaln")  # these functions are in `cupyx.scipy.special`, not in `cupy`
_OLDEST_FOR_CUDA_13 = 75  # CUDA 13 needs at least the compute capability 7.5, which is the Turing architecture


@functools.cache
def _survey() -> tuple[int, str, str]:
    """Return the number of GPUs that CuPy sees, followed by the problem and the fix to report if that number is 0."""
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"is installed, but does not import ({error})"
        cure = (
            "Run `pip install 'cupy-cuda13x[ctk]'`. Take cupy-cuda12x instead if nvidia-smi shows CUDA 12, "
            "or if the card is from before 2018, such as a GTX 1080, a P100 or a V100."
        )
        return 0, f"CuPy {cause}.", cure
    runtime = cupy.cuda.runtime
    general_cure = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    try:
        driver = runtime.driverGetVersion() // 1000  # CUDA reports version 12.4 as 12040
        if not driver:  # CuPy's own message would say that the driver is too old
            return 0, "this machine has no NVIDIA driver.", "Install one; in a container, pass --gpus all."
        needed = runtime.runtimeGetVersion() // 1000
        if driver < needed:
            cure = f"Update the driver, or replace CuPy with cupy-cuda{driver}x[ctk]."
            return 0, f"the driver is for CUDA {driver}, but this CuPy for CUDA {needed}.", cure
        return runtime.getDeviceCount(), "the driver sees no GPU.", general_cure
    except runtime.CUDARuntimeError as error:
        return 0, f"the driver offers no GPU ({error}).", general_cure


@functools.cache
def _fault(index: int) -> tuple[str, str] | None:
    """Return the problem and the fix if this GPU cannot run a kernel, or `None` if it can.

    CuPy looks for its compiler only when it first needs it, so the way to find out is to run a small kernel.
    """
    xp = _module()
    try:
        xp.run(index, lambda xp: xp.arange(2))
    except Exception as error:  # the loader, the compiler and the driver each have their own types of exception
        version = xp.cuda.runtime.runtimeGetVersion() // 1000
        cause = " ".join(str(error).split())[:500]
        capability = _compute_capability(xp, index) if version >= 13 else math.inf
        if capability < _OLDEST_FOR_CUDA_13:
            return (
                f"its compute capability is {capability / 10}, and CUDA {version} needs {_OLDEST_FOR_CUDA_13 / 10}.",
                f"Run `pip uninstall cupy-cuda{version}x`, then `pip install 'cupy-cuda12x[ctk]'`. "
                "The driver can stay, whichever version nvidia-smi shows.",
            )
        return (
            f"CuPy cannot compile and run a kernel on it ({type(error).__name__}: {cause}).",
            f"If a CUDA library or header is missing, run `pip install 'cupy-cuda{version}x[ctk]'`. "
            f"Otherwise check in nvidia-smi that the GPU is free, and that CUDA {version} supports it.",
        )
    return None


def _compute_capability(xp: CuPy, index: int) -> float:
    """Return ten times the version of the GPU's architecture (75 for 7.5), or infinity if the driver will not say."""
    try:
        return int(xp.cuda.Device(index).compute_capability)
    except xp.cuda.runtime.CUDARuntimeError:
        return math.inf


def on_current_streams(indices: Sequence[int], job: Callable[[], R]) -> Callable[[], R]:
    """Return a function that runs `job` on this thread's CUDA streams, even if another thread calls that function.

    A stream is a queue of work for a GPU, and each thread has its own current stream. `indices` are the GPUs' numbers.
    """
    streams = {index: require(index).run(index, lambda xp: xp.cuda.get_current_stream()) for index in indices}

    def run() -> R:
        for index, stream in streams.items():
            require(index).run(index, lambda xp, stream: stream.use(), stream)
        return job()

    return run


def usable() -> list[int]:
    """Return the numbers of the GPUs that can run a kernel."""
    return [index for index in range(_survey()[0]) if not _fault(index)]


def require(index: int) -> CuPy:
    """Return the array module for a GPU. Raise a `DeviceError` if that GPU does not exist or does not work."""
    count, problem, cure = _survey()
    if index >= count:
        if count:
            names = ", ".join(f"'cuda:{i}'" for i in range(count))
            problem = "there is no such GPU."
            cure = f"This machine has {names}."
        raise DeviceError(problem, cure, f"Cannot use 'cuda:{index}':")
    if fault := _fault(index):
        raise DeviceError(*fault, f"Cannot use 'cuda:{index}':")
    return _module()


def adopt(foreign: Any) -> GpuArray:
    """Return another library's GPU array as a CuPy array, on the GPU that already holds it.

    `cupy.asarray` alone would copy the array to the current GPU.
    """
    xp = _module() if _survey()[0] else require(0)  # with no GPU, `require` raises an error that says why
    if isinstance(foreign, xp.ndarray):
        return foreign
    pointer = foreign.__cuda_array_interface__["data"][0]  # 0 if the array is empty
    # CUDA gives a negative device number for memory that belongs to no GPU.
    index = max(xp.cuda.runtime.pointerGetAttributes(pointer).device, 0) if pointer else 0
    return require(index).run(index, lambda xp: xp.asarray(foreign))


@functools.cache
def _module() -> CuPy:
    import cupy

    return CuPy(cupy)


class CuPy:
    """The array module (`xp`) of a GPU. It passes every name on to `cupy`, except for the methods that it defines."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy
        self.linalg = _Linalg(cupy)

    def __getattr__(self, name: str) -> Any:
        module = importlib.import_module("cupyx.scipy.special") if name in _SPECIAL else self._cupy
        value = getattr(module, name)
        setattr(self, name, value)  # the next lookup then finds the name without this method
        return value

    def run(self, index: int, function: Callable[..., R], *args: object, **kwargs: object) -> R:
        """Return `function(xp, *args, **kwargs)`, with the GPU of that number as the current GPU."""
        with self.cuda.Device(index):  # CuPy computes on the current GPU, wherever the operands are
            return function(self, *args, **kwargs)

    def receive(self, array: np.ndarray | GpuArray) -> GpuArray:
        """Return a dense copy on the current GPU, of an array from the CPU or from any GPU."""
        if isinstance(array, np.ndarray):
            return self.asarray(np.array(array, order="C"))  # a private copy, as the transfer may finish later
        out = self.empty(array.shape, array.dtype)
        with self.cuda.Device(array.device.id):
            array = self.asarray(array, order="C")
            self.wait()  # GPUs do not wait for each other
        self.copyto(out, array)
        self.wait()
        return out

    def wait(self) -> None:
        """Wait until the work on the current stream is done.

        Waiting for the whole GPU instead would be an error while any thread is capturing a CUDA graph on that GPU.
        """
        self.cuda.get_current_stream().synchronize()

    def remainder(self, a: GpuArray, b: GpuArray) -> GpuArray:
        """Return NumPy's `a % b`. CuPy computes `a - floor(a / b) * b`, which loses digits and infinities."""
        if a.dtype.kind != "f":
            return self._cupy.remainder(a, b)
        # `fmod` is exact, but its result has the sign of `a`. NumPy's remainder has the sign of `b`.
        rest = self.fmod(a, b)
        return self.where(rest == 0, self.copysign(rest, b), self.where((rest < 0) != (b < 0), rest + b, rest))

    def floor_divide(self, a: GpuArray, b: GpuArray) -> GpuArray:
        """Return NumPy's `a // b`. It is computed from the exact remainder, so it agrees with `remainder`."""
        if a.dtype.kind != "f":
            return self._cupy.floor_divide(a, b)
        rest = self.fmod(a, b)
        # `(a - rest) / b` is the quotient rounded towards zero. If it is negative and inexact, the floor is 1 less.
        quotient = self.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
        return self.where(b == 0, a / b, self.copysign(quotient, a / b))

    def exp2(self, x: GpuArray) -> GpuArray:
        """Return 2 to the power `x`, exactly if `x` is a whole number. Random draws rely on those exact powers.

        CuPy computes `pow(2, x)`, which may be wrong in the last digit.
        """
        # `ldexp` multiplies by a whole power of 2 exactly. Beyond 4096, every result is 0 or infinite anyway.
        whole = self.rint(self.minimum(self.maximum(x, -4096), 4096))
        return self.ldexp(self._cupy.exp2(x - whole), whole.astype("int32"))

    def left_shift(self, x: GpuArray, places: GpuArray) -> GpuArray:
        return self._shifted(self._cupy.left_shift, x, places)

    def right_shift(self, x: GpuArray, places: GpuArray) -> GpuArray:
        return self._shifted(self._cupy.right_shift, x, places)

    def _shifted(self, shift: Callable[..., GpuArray], x: GpuArray, places: GpuArray) -> GpuArray:
        """Shift in two steps, since CUDA, unlike NumPy, leaves a shift by all of a number's bits undefined."""
        most = x.dtype.type(8 * x.itemsize - 1)
        return shift(shift(x, self.minimum(places, most)), self.less(most, places).astype(x.dtype))

    def argsort(self, x: GpuArray, axis: int, kind: str) -> GpuArray:
        """Sort as NumPy does, with every NaN last and with -0.0 equal to 0.0.

        CuPy sorts floats by their bits, which puts a NaN with its sign bit set first, and may separate the two zeros.
        """
        keys = self.where(x != x, self.nan, x + 0) if x.dtype.kind == "f" else x  # -0.0 + 0 is 0.0
        return self._cupy.argsort(keys, axis=axis, kind=kind)

    def convert(self, x: GpuArray, dtype: DType) -> GpuArray:
        """Cast as the CPU does: a negative float wraps around in an unsigned dtype, where a GPU would give 0."""
        if x.dtype.kind == "f" and dtype.kind == "u":
            x = self.where(x < 0, x.astype("int64").astype(dtype), x.astype(dtype))
        return x.astype(dtype, order="C")

    def add_at(self, out: GpuArray, indices: Sequence[GpuArray], values: GpuArray) -> None:
        """Do `out[indices] += values` in place. An index that occurs several times adds each of its values."""
        if out.dtype.kind == "f":
            self.add.at(out, tuple(indices), values)
            return
        # CuPy's `add.at` lacks most integer types. They all wrap around alike, so adding in uint64 gives the same.
        total = out.astype("uint64")
        self.add.at(total, tuple(indices), values.astype("uint64"))
        out[...] = total.astype(out.dtype)

    def set_at(self, out: GpuArray, indices: Sequence[GpuArray], values: GpuArray) -> None:
        """Do `out[indices] = values` in place. An index that occurs several times gets its last value, as in NumPy."""
        # A broadcast axis has several elements and the stride 0.
        if 0 in out.strides and any(size > 1 and not step for size, step in zip(out.shape, out.strides)) and out.size:
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        if not indices:
            # CUDA forbids a copy between overlapping ranges of memory.
            may_overlap = isinstance(values, self.ndarray) and self.may_share_memory(out, values)
            out[...] = values.copy() if may_overlap else values
            return
        # Where an index repeats, CuPy keeps an arbitrary one of its values. So find the last occurrence of each index,
        # and let every occurrence write the value of that last one.
        key = tuple(indices)
        index_shape = indices[0].shape
        row_shape = out.shape[len(indices) :]
        count = math.prod(index_shape)
        last = self.zeros(out.shape[: len(key)], "uint64")
        self.maximum.at(last, key, self.arange(count, dtype="uint64").reshape(index_shape))
        rows = self.broadcast_to(values, index_shape + row_shape).reshape((count, *row_shape))
        out[key] = rows[last[key].astype("int64")]


class _Linalg:
    """`cupy.linalg`, corrected to broadcast its arguments and to raise an error for a bad matrix, as NumPy does."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy.linalg, name)

    def _call_or_raise(self, name: str, *arrays: GpuArray) -> GpuArray:
        from cupyx import errstate

        with errstate(linalg="raise"):
            return getattr(self._cupy.linalg, name)(*arrays)

    def solve(self, a: GpuArray, b: GpuArray) -> GpuArray:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (self._cupy.broadcast_to(x, batch + x.shape[-2:]).copy() for x in (a, b))
        return self._call_or_raise("solve", a, b) if b.size else b

    def cholesky(self, a: GpuArray) -> GpuArray:
        return self._call_or_raise("cholesky", a)

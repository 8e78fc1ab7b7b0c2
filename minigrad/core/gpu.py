"""CuPy, imported on first use, and made to behave as NumPy where minigrad relies on that."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.errors import DeviceError

_SPECIAL = ("erf", "erfc", "erfinv", "gammaln")  # CuPy keeps these where SciPy does
_OLDEST_FOR_CUDA_13 = 75  # the compute capability of Turing


@functools.cache
def _survey() -> tuple[int, str, str]:
    """How many GPUs the driver offers to CuPy; and if none, why, with the cure."""
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"is installed, but does not import ({error})"
        cure = (
            "Run `pip install 'cupy-cuda13x[ctk]'`. Take cupy-cuda12x instead if nvidia-smi shows CUDA 12, "
            "or if the card is from before 2018, such as a GTX 1080, a P100 or a V100."
        )
        return 0, f"CuPy {cause}.", cure
    runtime, look = cupy.cuda.runtime, "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    try:
        if not (driver := runtime.driverGetVersion() // 1000):  # CuPy itself would call the driver too old
            return 0, "this machine has no NVIDIA driver.", "Install one; in a container, pass --gpus all."
        if driver < (needed := runtime.runtimeGetVersion() // 1000):
            cure = f"Update the driver, or replace CuPy with cupy-cuda{driver}x[ctk]."
            return 0, f"the driver is for CUDA {driver}, but this CuPy for CUDA {needed}.", cure
        return runtime.getDeviceCount(), "the driver sees no GPU.", look
    except runtime.CUDARuntimeError as error:
        return 0, f"the driver offers no GPU ({error}).", look


@functools.cache
def _fault(index: int) -> tuple[str, str] | None:
    """Why this GPU cannot run a kernel, with the cure. CuPy looks for its compiler only when it first needs it."""
    xp = _module()
    try:
        xp.run(index, lambda xp: xp.arange(2))
    except Exception as error:  # from the loader, the compiler or the driver, each with its own types
        version, cause = xp.cuda.runtime.runtimeGetVersion() // 1000, " ".join(str(error).split())[:500]
        if version >= 13 and (capability := _compute_capability(xp, index)) < _OLDEST_FOR_CUDA_13:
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
    """Ten times the version of the card's architecture, or infinity if the driver will not say."""
    try:
        return int(xp.cuda.Device(index).compute_capability)
    except xp.cuda.runtime.CUDARuntimeError:
        return math.inf


def on_current_streams(indices: Sequence[int], job: Callable[[], Any]) -> Callable[[], Any]:
    """Make `job` use this thread's streams on those GPUs, in whichever thread it runs. Each thread has its own."""
    streams = {index: require(index).run(index, lambda xp: xp.cuda.get_current_stream()) for index in indices}

    def run() -> Any:
        for index, stream in streams.items():
            require(index).run(index, lambda xp, stream: stream.use(), stream)
        return job()

    return run


def usable() -> list[int]:
    return [index for index in range(_survey()[0]) if not _fault(index)]


def require(index: int) -> CuPy:
    """The array module, provided that this GPU is there and works."""
    found, problem, cure = _survey()
    if index >= found:
        names = ", ".join(f"'cuda:{i}'" for i in range(found))
        problem, cure = ("there is no such GPU.", f"This machine has {names}.") if found else (problem, cure)
        raise DeviceError(problem, cure, f"Cannot use 'cuda:{index}':")
    if fault := _fault(index):
        raise DeviceError(*fault, f"Cannot use 'cuda:{index}':")
    return _module()


def adopt(foreign: Any) -> Any:
    """Any library's GPU array as CuPy's, on the GPU that holds it. CuPy by itself would copy it to the current one."""
    xp = _module() if _survey()[0] else require(0)
    if isinstance(foreign, xp.ndarray):
        return foreign
    pointer = foreign.__cuda_array_interface__["data"][0]  # 0 if it is empty
    index = max(xp.cuda.runtime.pointerGetAttributes(pointer).device, 0) if pointer else 0
    return require(index).run(index, lambda xp: xp.asarray(foreign))


@functools.cache
def _module() -> CuPy:
    import cupy

    return CuPy(cupy)


class CuPy:
    """The `xp` of a GPU: the `cupy` module, except for what is defined here."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.linalg = cupy, _Linalg(cupy)

    def __getattr__(self, name: str) -> Any:
        module = importlib.import_module("cupyx.scipy.special") if name in _SPECIAL else self._cupy
        setattr(self, name, value := getattr(module, name))
        return value

    def run(self, index: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.cuda.Device(index):  # CuPy computes on the current GPU, wherever the operands are
            return function(self, *args, **kwargs)

    def receive(self, array: Any) -> Any:
        """A dense copy on the current GPU, from the host or from any GPU."""
        if isinstance(array, np.ndarray):
            return self.asarray(np.array(array, order="C"))  # from a copy, as CuPy may read it later
        out = self.empty(array.shape, array.dtype)
        with self.cuda.Device(array.device.id):
            array = self.asarray(array, order="C")
            self.wait()  # GPUs do not wait for each other
        self.copyto(out, array)
        self.wait()
        return out

    def wait(self) -> None:
        """Wait for the current stream. To wait for the whole GPU is illegal while any thread captures a graph on it."""
        self.cuda.get_current_stream().synchronize()

    def remainder(self, a: Any, b: Any) -> Any:
        """CuPy's is `a - floor(a / b) * b`, which loses digits and infinities."""
        if a.dtype.kind != "f":
            return self._cupy.remainder(a, b)
        rest = self.fmod(a, b)
        return self.where(rest == 0, self.copysign(rest, b), self.where((rest < 0) != (b < 0), rest + b, rest))

    def floor_divide(self, a: Any, b: Any) -> Any:
        if a.dtype.kind != "f":
            return self._cupy.floor_divide(a, b)
        rest = self.fmod(a, b)
        whole = self.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
        return self.where(b == 0, a / b, self.copysign(whole, a / b))

    def exp2(self, x: Any) -> Any:
        """CuPy's is `pow(2, x)`, which may miss a whole power of 2 by a digit. Random draws rely on those."""
        whole = self.rint(self.minimum(self.maximum(x, -4096), 4096))
        return self.ldexp(self._cupy.exp2(x - whole), whole.astype("int32"))

    def argsort(self, x: Any, axis: int, kind: str) -> Any:
        """CuPy sorts a line by its bits, which puts a NaN with its sign set first, and may part the two zeros."""
        keys = self.where(x != x, self.nan, x + 0) if x.dtype.kind == "f" else x
        return self._cupy.argsort(keys, axis=axis, kind=kind)

    def convert(self, x: Any, dtype: np.dtype[Any]) -> Any:
        """A GPU turns a negative float into an unsigned 0, where the CPU wraps it around."""
        if x.dtype.kind == "f" and dtype.kind == "u":
            x = self.where(x < 0, x.astype("int64").astype(dtype), x.astype(dtype))
        return x.astype(dtype, order="C")

    def add_at(self, out: Any, indices: Sequence[Any], values: Any) -> None:
        if out.dtype.kind == "f":
            self.add.at(out, tuple(indices), values)
            return
        total = out.astype("uint64")  # CuPy lacks most integer types here, and they all wrap around alike
        self.add.at(total, tuple(indices), values.astype("uint64"))
        out[...] = total.astype(out.dtype)

    def set_at(self, out: Any, indices: Sequence[Any], values: Any) -> None:
        """`out[indices] = values`. Where an index repeats CuPy keeps any one value, so all carry the last."""
        if 0 in out.strides and any(size > 1 and not step for size, step in zip(out.shape, out.strides)) and out.size:
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        if not indices:  # CUDA forbids a copy between stretches that overlap
            is_own = isinstance(values, self.ndarray) and self.may_share_memory(out, values)
            out[...] = values.copy() if is_own else values
            return
        key, places, rest = tuple(indices), indices[0].shape, out.shape[len(indices) :]
        last = self.zeros(out.shape[: len(key)], "uint64")
        self.maximum.at(last, key, self.arange(math.prod(places), dtype="uint64").reshape(places))
        rows = self.broadcast_to(values, places + rest).reshape((math.prod(places), *rest))
        out[key] = rows[last[key].astype("int64")]


class _Linalg:
    """`cupy.linalg`, which by itself neither broadcasts nor raises on a bad matrix."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy.linalg, name)

    def _raising(self, name: str, *arrays: Any) -> Any:
        from cupyx import errstate

        with errstate(linalg="raise"):
            return getattr(self._cupy.linalg, name)(*arrays)

    def solve(self, a: Any, b: Any) -> Any:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (self._cupy.broadcast_to(x, batch + x.shape[-2:]).copy() for x in (a, b))
        return self._raising("solve", a, b) if b.size else b

    def cholesky(self, a: Any) -> Any:
        return self._raising("cholesky", a)

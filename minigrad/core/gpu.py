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


@functools.cache
def _survey() -> tuple[int, str, str]:
    """How many GPUs are usable; and if none is, why, with the cure."""
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"is installed, but does not import ({error})"
        return 0, f"CuPy {cause}.", "Run `pip install cupy-cuda13x`, or cupy-cuda12x if nvidia-smi shows CUDA 12."
    runtime, look = cupy.cuda.runtime, "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    try:
        if not (driver := runtime.driverGetVersion() // 1000):  # CuPy itself would call the driver too old
            return 0, "this machine has no NVIDIA driver.", "Install one; in a container, pass --gpus all."
        if driver < (needed := runtime.runtimeGetVersion() // 1000):
            cure = f"Update the driver, or replace CuPy with cupy-cuda{driver}x."
            return 0, f"the driver is for CUDA {driver}, but this CuPy for CUDA {needed}.", cure
        return runtime.getDeviceCount(), "the driver sees no GPU.", look
    except runtime.CUDARuntimeError as error:
        return 0, f"the driver offers no GPU ({error}).", look


def count() -> int:
    return _survey()[0]


def require(index: int) -> CuPy:
    """The array module, provided that this GPU is there."""
    found, problem, cure = _survey()
    if index >= found:
        names = ", ".join(f"'cuda:{i}'" for i in range(found))
        problem, cure = ("there is no such GPU.", f"This machine has {names}.") if found else (problem, cure)
        raise DeviceError(problem, cure, f"Cannot use 'cuda:{index}':")
    return _module()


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
        with self.cuda.Device(array.device.id) as source:
            array = self.asarray(array, order="C")
            source.synchronize()  # GPUs do not wait for each other
        self.copyto(out, array)
        out.device.synchronize()
        return out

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
        if not indices:
            out[...] = values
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

"""The three primitives behind `mg.fft`: the discrete Fourier transform of complex data, of real data, and back to real.

A primitive takes and returns real tensors. So complex data is *stacked*: it has an extra axis of size 2, for the real
and the imaginary part, just before the axis that is transformed. With `axis=-1`, the shapes are:

    FFT      (..., 2, n)          -> (..., 2, n)
    RFFT     (..., n)             -> (..., 2, n // 2 + 1)
    IRFFT    (..., 2, n // 2 + 1) -> (..., n)

All three have the same attributes. `axis` is negative, so that it stays the same when the axis of parts, or the batch
axis of `mg.vmap`, is put in front of it. `n` is the length of the signal, and `inverse` chooses the sign of the
exponent. The result is multiplied by `scale`, which is the only normalisation:

    out[k] = scale * sum(x[j] * exp(-2j * pi * j * k / n) for j in range(n))    # or +2j, with `inverse`

The transform is a linear map, so its derivative rule applies the transposed map to the gradient. That is a transform
too, with the other sign. Derivatives of any order therefore need no further primitives.
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, define, per_input
from minigrad.ops import families
from minigrad.ops.axes import SliceKey

# For float32 data of at least this many elements, it pays to keep NumPy from computing in float64.
_WORTH_SINGLE_PRECISION = 1024


def part_key(part: int, axis: int) -> SliceKey:
    """Return the key that takes the real part (0) or the imaginary part (1) out of stacked data."""
    return (..., part, *[slice(None)] * -axis)


def _as_complex(xp: ArrayModule, stacked: Array, axis: int) -> Array:
    real = stacked[part_key(0, axis)]
    out = xp.empty(real.shape, dtype=np.result_type(real.dtype, np.complex64))
    out.real[...] = real
    out.imag[...] = stacked[part_key(1, axis)]
    return out


def _as_stacked(xp: ArrayModule, z: Array, axis: int) -> Array:
    out = xp.empty((*z.shape[:axis], 2, *z.shape[axis:]), dtype=z.real.dtype)
    out[part_key(0, axis)] = z.real
    out[part_key(1, axis)] = z.imag
    return out


def _by_library(xp: ArrayModule, name: str, x: Array, axis: int, n: int, inverse: bool, scale: float) -> Array:
    """Return the result of NumPy's or CuPy's function `name`, normalised by nothing but `scale`."""
    # NumPy computes a transform that has no factor in float64, which takes float32 data eight times as long. So it is
    # asked to divide by n, and that is undone afterwards.
    divides = x.real.itemsize == 4 and x.size >= _WORTH_SINGLE_PRECISION
    norm = "backward" if divides == inverse else "forward"
    out = getattr(xp.fft, name)(x, n=n, axis=axis, norm=norm)
    factor = scale * n if divides else scale
    if factor != 1:
        numbers = (out.real, out.imag) if out.dtype.kind == "c" else (out,)
        for part in numbers:  # a complex product would turn an infinite part into NaN
            part *= factor
    return out


def _real_bins(n: int) -> list[int]:
    """Return the frequencies at which the spectrum of a real signal is real: 0, and for an even `n` the highest."""
    return [0] if n % 2 else [0, n // 2]


def _fft(xp: ArrayModule, x: Array, axis: int, n: int, inverse: bool, scale: float) -> Array:
    z = _by_library(xp, "ifft" if inverse else "fft", _as_complex(xp, x, axis), axis, n, inverse, scale)
    return _as_stacked(xp, z, axis)


def _rfft(xp: ArrayModule, x: Array, axis: int, n: int, inverse: bool, scale: float) -> Array:
    return _as_stacked(xp, _by_library(xp, "rfft", x, axis, n, inverse, scale), axis)


def _irfft(xp: ArrayModule, x: Array, axis: int, n: int, inverse: bool, scale: float) -> Array:
    z = _as_complex(xp, x, axis)
    for k in _real_bins(n):  # NumPy ignores these imaginary parts, but cuFFT leaves the result undefined
        z.imag.swapaxes(axis, 0)[k] = 0
    return _by_library(xp, "irfft", z, axis, n, inverse, scale)


def _multiplicities(n: int, axis: int) -> np.ndarray:
    """Return how often each frequency of a half spectrum occurs in the whole one, shaped to broadcast along `axis`.

    The negative frequencies of a real signal mirror the positive ones. RFFT leaves them out, and IRFFT puts them back.
    """
    counts = np.full(n // 2 + 1, 2.0)
    counts[_real_bins(n)] = 1
    return counts.reshape(-1, *[1] * (-axis - 1))


def _fft_rule(g: Tensor, out: Tensor, x: Tensor, axis: int, n: int, inverse: bool, scale: float) -> Tensor:
    return apply(FFT, g, axis=axis, n=n, inverse=not inverse, scale=scale)


def _rfft_rule(g: Tensor, out: Tensor, x: Tensor, axis: int, n: int, inverse: bool, scale: float) -> Tensor:
    # IRFFT counts most frequencies twice, but each of them was an output of RFFT only once.
    return apply(IRFFT, g * (1 / _multiplicities(n, axis)), axis=axis, n=n, inverse=True, scale=scale)


def _irfft_rule(g: Tensor, out: Tensor, x: Tensor, axis: int, n: int, inverse: bool, scale: float) -> Tensor:
    return apply(RFFT, g, axis=axis, n=n, inverse=False, scale=scale) * _multiplicities(n, axis)


_SHARED_FIELDS = {"reads_inputs": False, "is_linear": True, "axes": ("axis",)}
FFT: Primitive = define("fft", families.FOURIER, _fft, vjp=per_input(_fft_rule), **_SHARED_FIELDS)
RFFT: Primitive = define("rfft", families.FOURIER, _rfft, vjp=per_input(_rfft_rule), **_SHARED_FIELDS)
IRFFT: Primitive = define("irfft", families.FOURIER, _irfft, vjp=per_input(_irfft_rule), **_SHARED_FIELDS)

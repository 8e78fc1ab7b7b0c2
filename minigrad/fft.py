r"""Fast Fourier transforms, with the names and arguments of `numpy.fft`.

The discrete Fourier transform of $n$ values, and its inverse, are:

$$
X_k = \sum_{j=0}^{n-1} x_j e^{-2 \pi i j k / n} \qquad x_j = \frac{1}{n} \sum_{k=0}^{n-1} X_k e^{2 \pi i j k / n}
$$

Any length works. A spectrum is a complex value, which is a pair of real tensors: see `mg.complex`. The transforms can
be differentiated to any order, compiled and mapped. They keep the precision of their input.

The argument `norm` says where the factor $1/n$ goes. With "backward", the default, it is in the inverse transform, as
above. With "forward" it is in the forward transform, and with "ortho" each of them has $1/\sqrt{n}$.

Examples:
    >>> spectrum = mg.fft.rfft([0.0, 1.0, 0.0, -1.0])
    >>> abs(spectrum)
    tensor([0., 2., 0.])
    >>> mg.fft.irfft(spectrum)
    tensor([ 0.,  1.,  0., -1.])
"""

# This file checks the arguments, and applies the primitives of `ops/fourier.py` along one axis after another. Between
# two axes the data stays stacked in one real tensor, as that file describes.

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad.complex_values.pairs import Complex, as_complex, is_complex
from minigrad.core import DeviceLike, DTypeLike, Primitive, Tensor, apply, as_dtype, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops import interop
from minigrad.ops.axes import Axes, advises_on_dim, along, integers, one_axis, some_axes
from minigrad.ops.creation import asarray
from minigrad.ops.fourier import FFT, IRFFT, RFFT, part_key
from minigrad.ops.joining import stack
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype
from minigrad.ops.ordering import roll
from minigrad.ops.repeats import pad
from minigrad.ops.views import moveaxis

__all__ = ["fft", "fft2", "fftn", "ifft", "ifft2", "ifftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftn"]
__all__ += ["fftfreq", "fftshift", "ifftshift", "rfftfreq"]

Lengths: TypeAlias = Sequence[int | None] | None
# The axis of one transform, as a negative number, and the length of the signal along it.
AxisAndLength: TypeAlias = tuple[int, int]


def _axes_and_lengths(
    name: str, shape: tuple[int, ...], s: Lengths, axes: Axes, ends_in_half: bool = False
) -> list[AxisAndLength]:
    """Check the arguments `s` and `axes` of the function `name`, fill in their defaults, and pair them up.

    With `ends_in_half`, the input holds only half of the spectrum along the last of the axes.
    """
    if s is not None and not np.iterable(s):
        raise TypeError(f"{name} takes s as a sequence with one length for each axis, not {s!r}.")
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    chosen = [one_axis(name, axis, shape) - len(shape) for axis in integers(axes, "An axis")]
    lengths = [None] * len(chosen) if s is None else list(s)
    if len(lengths) != len(chosen):
        raise ShapeError(f"{name} got {len(lengths)} lengths in s for {len(chosen)} axes.", "Give one for each.")
    if not chosen:
        raise ShapeError(f"{name} needs at least one axis to transform, but got none for shape {shape}.")

    pairs = []
    for position, (axis, length) in enumerate(zip(chosen, lengths)):
        is_half = ends_in_half and position == len(chosen) - 1
        if is_half and length is None:
            n = 2 * (shape[axis] - 1)
        elif length is None or (length == -1 and name.endswith(("2", "n"))):  # `s` may hold -1, but `n` may not be -1
            n = shape[axis]
        else:
            (n,) = integers([length], f"The length of {name}")
        if n < 1:
            raise ShapeError(
                f"{name} of shape {shape} would have the length {n} along axis {axis}.", "Give a length of at least 1."
            )
        pairs.append((axis, n))
    return pairs


def _scale(norm: str | None, n: int, inverse: bool) -> float:
    """Return the factor by which `norm` multiplies a transform of length `n`."""
    if norm == "ortho":
        return 1 / math.sqrt(n)
    if norm not in (None, "backward", "forward"):
        raise ValueError(f"An FFT's norm is 'backward', 'ortho' or 'forward', not {norm!r}.")
    return 1 / n if inverse != (norm == "forward") else 1.0


def _with_length(x: Tensor, axis: int, length: int) -> Tensor:
    """Return `x` cut short, or padded with zeros, to `length` along a negative `axis`."""
    if x.shape[axis] == length:
        return x
    if x.shape[axis] > length:
        return x[along(x.ndim + axis, slice(length))]
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return pad(x, widths)


def _transform(primitive: Primitive, x: Tensor, axis: int, n: int, norm: str | None, inverse: bool) -> Tensor:
    """Apply one of the three primitives, after giving `x` the length that it needs."""
    x = _with_length(x, axis, n // 2 + 1 if primitive is IRFFT else n)
    return apply(primitive, x, axis=axis, n=n, inverse=inverse, scale=_scale(norm, n, inverse))


def _complex_transforms(
    stacked: Tensor, last_axis: int, pairs: Sequence[AxisAndLength], norm: str | None, inverse: bool
) -> tuple[Tensor, int]:
    """Transform data that is stacked for `last_axis` along more axes. Return it, and its new `last_axis`."""
    for axis, n in pairs:
        stacked = _transform(FFT, _restacked(stacked, last_axis, axis), axis, n, norm, inverse)
        last_axis = axis
    return stacked, last_axis


def _stacked(z: Complex, axis: int) -> Tensor:
    return stack([z.real, z.imag], axis - 1)


def _restacked(stacked: Tensor, old_axis: int, new_axis: int) -> Tensor:
    """Move the axis of the two parts from just before `old_axis` to just before `new_axis`."""
    return stacked if old_axis == new_axis else moveaxis(stacked, old_axis - 1, new_axis - 1)


def _unstacked(stacked: Tensor, axis: int) -> Complex:
    return Complex(stacked[part_key(0, axis)], stacked[part_key(1, axis)])


def _complex_to_complex(name: str, a: TensorLike, s: Lengths, axes: Axes, norm: str | None, inverse: bool) -> Complex:
    z = as_complex(a)
    pairs = _axes_and_lengths(name, z.shape, s, axes)[::-1]
    first_axis, _ = pairs[0]
    return _unstacked(*_complex_transforms(_stacked(z, first_axis), first_axis, pairs, norm, inverse))


def _real_to_complex(name: str, a: TensorLike, s: Lengths, axes: Axes, norm: str | None) -> Complex:
    if is_complex(a):
        raise DTypeError(f"{name} takes real values, but got complex ones.", f"Use mg.fft.{name[1:]}, or pass z.real.")
    x = as_tensor(a, common_dtype([a], floating=True))
    (axis, n), *others = _axes_and_lengths(name, x.shape, s, axes)[::-1]
    half = _transform(RFFT, x, axis, n, norm, inverse=False)
    return _unstacked(*_complex_transforms(half, axis, others, norm, inverse=False))


def _complex_to_real(name: str, a: TensorLike, s: Lengths, axes: Axes, norm: str | None) -> Tensor:
    z = as_complex(a)
    pairs = _axes_and_lengths(name, z.shape, s, axes, ends_in_half=True)
    (first_axis, _), (axis, n) = pairs[0], pairs[-1]
    half, last_axis = _complex_transforms(_stacked(z, first_axis), first_axis, pairs[:-1], norm, inverse=True)
    return _transform(IRFFT, _restacked(half, last_axis, axis), axis, n, norm, inverse=True)


@advises_on_dim
def fft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """Return the discrete Fourier transform along one axis. `mg.fft.fftfreq` gives the frequency of each element.

    Args:
        a: The real or complex values.
        n: The length of the transform. The input is cut short, or padded with zeros, to this length.
        axis: The axis to transform.
        norm: "backward" (the default), "ortho" or "forward".

    Examples:
        >>> mg.fft.fft([0.0, 1.0, 0.0, 0.0]).tolist()
        [(1+0j), -1j, (-1+0j), 1j]
    """
    return _complex_to_complex("fft", a, [n], [axis], norm, inverse=False)


@advises_on_dim
def ifft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """Return the inverse of `mg.fft.fft`, which has the same arguments.

    Examples:
        >>> mg.fft.ifft([4, 0, 0, 0]).real
        tensor([1., 1., 1., 1.])
    """
    return _complex_to_complex("ifft", a, [n], [axis], norm, inverse=True)


@advises_on_dim
def rfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """Return the Fourier transform of real values, without the negative frequencies, which mirror the positive ones.

    The arguments are as for `mg.fft.fft`. `mg.fft.rfftfreq` gives the frequency of each element.

    Shapes:
        - Input: `(..., n)`.
        - Output: `(..., n // 2 + 1)`.

    Examples:
        >>> mg.fft.rfft([1.0, 2.0, 3.0, 4.0]).tolist()
        [(10+0j), (-2+2j), (-2+0j)]
    """
    return _real_to_complex("rfft", a, [n], [axis], norm)


@advises_on_dim
def irfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the real signal whose `mg.fft.rfft` is `a`.

    The spectrum of a real signal is real at the frequency 0, and for an even length also at the highest frequency. So
    the imaginary parts of those two elements are ignored, and their gradient is 0.

    Args:
        a: Half of a spectrum. It is cut short, or padded with zeros, to `n // 2 + 1` elements.
        n: The length of the result. For `m` elements the default is `2 * (m - 1)`, so an odd length must be given.
        axis: The axis to transform.
        norm: "backward" (the default), "ortho" or "forward".

    Examples:
        >>> mg.fft.irfft([10, -2 + 2j, -2])
        tensor([1., 2., 3., 4.])
    """
    return _complex_to_real("irfft", a, [n], [axis], norm)


@advises_on_dim
def fftn(a: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """Return the discrete Fourier transform along several axes, which is `mg.fft.fft` along each of them in turn.

    Args:
        a: The real or complex values.
        s: The length of the transform along each of the axes. A length of -1 stands for that of the input.
        axes: The axes to transform. By default they are the last `len(s)` axes, or all the axes if there is no `s`.
        norm: "backward" (the default), "ortho" or "forward".

    Examples:
        >>> mg.fft.fftn(mg.ones((2, 3, 4)), s=(8, 8), axes=(0, 1)).shape
        (8, 8, 4)
    """
    return _complex_to_complex("fftn", a, s, axes, norm, inverse=False)


@advises_on_dim
def ifftn(a: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """Return the inverse of `mg.fft.fftn`, which has the same arguments.

    Examples:
        >>> mg.fft.ifftn([[4, 0], [0, 0]]).real.tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    return _complex_to_complex("ifftn", a, s, axes, norm, inverse=True)


@advises_on_dim
def rfftn(a: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """Return `mg.fft.fftn` of real values, without the negative frequencies along the last of the `axes`.

    Examples:
        >>> mg.fft.rfftn(mg.ones((4, 4, 4))).shape
        (4, 4, 3)
    """
    return _real_to_complex("rfftn", a, s, axes, norm)


@advises_on_dim
def irfftn(a: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Tensor:
    """Return the inverse of `mg.fft.rfftn`. `s` is the result's shape along `axes`, and is needed if it ends odd.

    Examples:
        >>> mg.fft.irfftn(mg.fft.rfftn(mg.ones((4, 5))), s=(4, 5), axes=(0, 1)).shape
        (4, 5)
    """
    return _complex_to_real("irfftn", a, s, axes, norm)


@advises_on_dim
def fft2(a: TensorLike, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = None) -> Complex:
    """Return the Fourier transform of images: `mg.fft.fftn`, by default along the last two axes.

    Examples:
        >>> abs(mg.fft.fft2(mg.ones((2, 2)))).tolist()
        [[4.0, 0.0], [0.0, 0.0]]
    """
    return _complex_to_complex("fft2", a, s, axes, norm, inverse=False)


@advises_on_dim
def ifft2(a: TensorLike, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = None) -> Complex:
    """Return the inverse of `mg.fft.fft2`: `mg.fft.ifftn`, by default along the last two axes.

    Examples:
        >>> mg.fft.ifft2(mg.fft.fft2([[1, 2], [3, 4]])).real.tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    return _complex_to_complex("ifft2", a, s, axes, norm, inverse=True)


@advises_on_dim
def rfft2(a: TensorLike, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = None) -> Complex:
    """Return the Fourier transform of real images: `mg.fft.rfftn`, by default along the last two axes.

    Examples:
        >>> mg.fft.rfft2(mg.ones((10, 8, 8))).shape
        (10, 8, 5)
    """
    return _real_to_complex("rfft2", a, s, axes, norm)


@advises_on_dim
def irfft2(a: TensorLike, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = None) -> Tensor:
    """Return the inverse of `mg.fft.rfft2`: `mg.fft.irfftn`, by default along the last two axes.

    Examples:
        >>> mg.fft.irfft2(mg.fft.rfft2([[1, 2], [3, 4]])).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    return _complex_to_real("irfft2", a, s, axes, norm)


def _frequencies(
    name: str, n: int, d: Any, device: DeviceLike | None, dtype: DTypeLike | None, is_half: bool
) -> Tensor:
    """Implement `fftfreq`, or with `is_half` implement `rfftfreq`."""
    (n,) = integers([n], f"The length of {name}")
    if n < 1:
        raise ShapeError(f"{name} got the length {n}.", "Give a length of at least 1.")
    if type(d) in (int, float) and d == 0:
        raise ValueError(f"{name} needs a spacing d that is not 0.")
    if dtype is not None and as_dtype(dtype).kind != "f":
        raise DTypeError(f"Frequencies are floats, not {as_dtype(dtype)}.", "Use float32 or float64.")
    if device is None and isinstance(d, Tensor):
        device = d.device
    cycles = np.arange(n // 2 + 1) if is_half else (np.arange(n) + n // 2) % n - n // 2
    frequencies = asarray(cycles, int64 if dtype is None else dtype, device=device) / (n * d)
    return frequencies if dtype is None else frequencies.astype(dtype, copy=False)


def fftfreq(n: int, d: TensorLike = 1.0, device: DeviceLike | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return the frequency of each element of `mg.fft.fft`, for `n` samples that lie `d` apart.

    The frequencies are in cycles per unit of `d`. Zero comes first, then the positive ones, and then the negative ones.

    Examples:
        >>> mg.fft.fftfreq(4, 0.25)
        tensor([ 0.,  1., -2., -1.])
    """
    return _frequencies("fftfreq", n, d, device, dtype, is_half=False)


def rfftfreq(
    n: int, d: TensorLike = 1.0, device: DeviceLike | None = None, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Return the frequency of each element of `mg.fft.rfft`, for `n` samples that lie `d` apart.

    Examples:
        >>> mg.fft.rfftfreq(4, 0.25)
        tensor([0., 1., 2.])
    """
    return _frequencies("rfftfreq", n, d, device, dtype, is_half=True)


def _shifted(name: str, x: TensorLike, axes: Axes, direction: int) -> Any:
    if is_complex(x):
        z = as_complex(x)
        return Complex(_shifted(name, z.real, axes, direction), _shifted(name, z.imag, axes, direction))
    x = as_tensor(x)
    chosen = some_axes(name, axes, x.shape)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


@advises_on_dim
def fftshift(x: TensorLike, axes: Axes = None) -> Any:
    """Return a real or complex spectrum with the frequency 0 in the middle of `axes`, or by default of every axis.

    Examples:
        >>> mg.fft.fftshift(mg.fft.fftfreq(4, 0.25))
        tensor([-2., -1.,  0.,  1.])
    """
    return _shifted("fftshift", x, axes, 1)


@advises_on_dim
def ifftshift(x: TensorLike, axes: Axes = None) -> Any:
    """Return the inverse of `mg.fft.fftshift`. The two differ for an odd length.

    Examples:
        >>> mg.fft.ifftshift([-1, 0, 1])
        tensor([ 0,  1, -1])
    """
    return _shifted("ifftshift", x, axes, -1)


# Make NumPy's own functions, such as `np.fft.rfft(tensor)`, call these.
interop.override_numpy_functions({name: globals()[name] for name in __all__}, np.fft)

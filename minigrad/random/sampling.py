"""Running a *sampler*: an element-wise function that turns noise and parameters into draws.

For example, this sampler gives 1 with the probability `p`:

    def coin(noise, p):
        return [noise.uniform() < p]

Each request for noise takes the generator's next *block*, which has one output for each element of the draw. A sampler
takes dozens of passes over memory in NumPy. So in eager mode, a large draw runs as one compiled kernel instead (see
`eager/draws.py`), which gives the same values.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from minigrad.core import Device, Tensor, apply, mode
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.core.kernel_registry import ON_DEMAND, kernel_for, may_use_kernels
from minigrad.core.modes import definitions_only
from minigrad.random.portable_maths import GAUSSIAN
from minigrad.random.stream import FRACTION, next_bits, reserve_tries

# A single draw of fewer elements than this takes less time in NumPy than its kernel takes to compile.
_ELEMENTS_WORTH_A_COMPILE = 1 << 20
_is_drawing_once = contextvars.ContextVar("is_drawing_once", default=False)


class Noise:
    """The source of a sampler's randomness, for a draw of this shape.

    With the argument `tries`, a method takes that many blocks, and stacks them along a new first axis.
    """

    def __init__(self, shape: tuple[int, ...], device: Device) -> None:
        self.shape = shape
        self.device = device

    def bits(self, tries: int | None = None) -> Tensor:
        """Draw 53-bit integers."""
        return next_bits(self.shape if tries is None else (tries, *self.shape), self.device)

    def reserve(self, tries: int) -> Tensor:
        """Take blocks without computing them, as `reserve_tries` describes."""
        return reserve_tries(tries, self.shape, self.device)

    def block_size(self) -> Tensor:
        """Return the number of outputs in a block."""
        return Tensor(math.prod(self.shape), "uint64").to(self.device)

    def uniform(self, tries: int | None = None) -> Tensor:
        """Draw doubles that are uniform in [0, 1)."""
        return apply(FRACTION, self.bits(tries))

    def normal(self, tries: int | None = None) -> Tensor:
        """Draw doubles from the standard normal distribution."""
        return apply(GAUSSIAN, self.uniform(tries), self.uniform(tries))


Sampler: TypeAlias = Callable[..., list[Tensor]]


def sample(
    sampler: Sampler, shape: tuple[int, ...], device: Device, *parameters: Tensor, tries: int = 1, **options: object
) -> list[Tensor]:
    """Return `sampler(noise, *parameters, **options)`, for a draw of this shape.

    Args:
        sampler: A function that is defined at the top level of a module, since its kernel is cached under it.
        shape: The shape of the draw.
        device: The device of the draw.
        parameters: Tensors that broadcast to `shape`.
        tries: How many tries a rejection sampler may make. With more tries, a smaller draw is worth a kernel.
        options: Further arguments, such as a dtype. Each new value needs a new kernel.
    """
    size = math.prod(shape)
    if size * tries >= MANY_ELEMENTS and may_use_kernels(device):
        if _is_drawing_once.get() and size < _ELEMENTS_WORTH_A_COMPILE:
            return definitions_only()(sampler)(Noise(shape, device), *parameters, **options)
        if not (mode.grad and any(x.requires_grad for x in parameters)):
            draws = kernel_for(sample, "numpy")(sampler, shape, parameters, options)
            if draws is not None:  # a kernel may decline the call
                return draws
    return sampler(Noise(shape, device), *parameters, **options)


@contextmanager
def drawing_once() -> Iterator[None]:
    """A block for draws that will not be repeated, such as initial weights. Only a huge draw compiles a kernel."""
    token = _is_drawing_once.set(True)
    try:
        yield
    finally:
        _is_drawing_once.reset(token)


ON_DEMAND["sample"] = "minigrad.eager.draws"

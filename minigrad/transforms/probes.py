"""Fixed numbers that follow no pattern, for probing a linear map in a direction that it cannot treat specially.

Random numbers would serve too, but drawing them would disturb the user's random state.
"""

from __future__ import annotations

from minigrad.core import Tensor, float64
from minigrad.ops.creation import arange

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def irregular_fractions(like: Tensor, start: int) -> Tensor:
    """Return float64 numbers from 0 to 1 that all differ, with the shape and device of `like`.

    They are the fractional parts of the multiples of the golden ratio, beginning with the multiple `start`.
    """
    multiples = _GOLDEN_RATIO * arange(start, start + like.size, dtype=float64, device=like.device)
    return (multiples % 1).reshape(like.shape)

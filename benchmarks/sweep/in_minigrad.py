"""minigrad itself, with the three names that the cases use beyond its own."""

from __future__ import annotations

from typing import Any

from minigrad import *  # noqa: F403
from minigrad import Tensor, distributions, nn

F = nn.functional
D = distributions


def at(x: Tensor) -> Any:
    return x.at

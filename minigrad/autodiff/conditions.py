"""Whether a gradient exists at all, where a compiled branch decides that.

In Python, a parameter that only the other branch uses gets no gradient, and optimizers leave it alone. Compiled, it
gets zeros, so those carry a flag.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from minigrad.core import AbstractArray, Node, Tensor
from minigrad.core.slots import array_of, node_or_leaf


def only_if(grad: Any) -> Tensor | None:
    """The flag, on the CPU, if the gradient has one."""
    return getattr(array_of(grad), "only_if", None) if isinstance(grad, Tensor) else None


def set_only_if(grad: Tensor, flag: Tensor | None) -> Tensor:
    if isinstance(data := array_of(grad), AbstractArray):
        data.only_if = flag
    return grad


class Conditions(dict[Node | Tensor, Tensor | None]):
    """Follows a sweep. A gradient exists if it does along any of its ways."""

    def follow(self, node: Node | None, pairs: Iterable[tuple[Tensor, Any]]) -> Iterator[tuple[Tensor, Any]]:
        for x, grad in pairs:
            if grad is not None:
                own, above = only_if(grad), None if node is None else self[node]
                flag = above if own is None or own is above else own if above is None else own & above
                other = self.setdefault(key := node_or_leaf(x), flag)
                if other is not flag:
                    self[key] = None if other is None or flag is None else other | flag
            yield x, grad

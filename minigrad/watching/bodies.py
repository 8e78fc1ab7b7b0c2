"""The body of a compiled loop or branch is recorded once, so its Python must be the same in every turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Tensor, current, trees
from minigrad.core.errors import JitError, user_line
from minigrad.ops.operands import Proxy
from minigrad.watching.following import following
from minigrad.watching.reach import Reach
from minigrad.watching.watches import MISSING, Role, Source, Watch


def call_body(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`. If that is traced, it may not change what a later turn would read."""
    if current().values_known:
        return f(*args)
    reach = Reach(Source("the body", user_line()))
    reach.visit(reach.root, (f, [leaf for leaf in trees.leaves(args) if not isinstance(leaf, (Tensor, np.ndarray))]))
    with following(reach):
        result = f(*args)
    watches, doubts = reach.watches, reach.doubts
    vars(reach).clear()  # it is full of cycles, and must not keep the body's tensors alive
    once = "but its Python runs only once, to be recorded."
    for watch in watches:
        if not (watch.holds() or _is_harmless(watch)):
            verb = "appends to" if watch.role is Role.LOG else "sets"
            raise JitError(
                f"The body of a compiled loop or branch {verb} '{watch.source.label}', {once}",
                "Put the value into the carry, or return it.",
                f"{watch.source.line}:",
            )
    for source, _, is_volatile in doubts:
        if is_volatile:
            raise JitError(
                f"The body of a compiled loop or branch takes a value from {source.label}, {once}",
                "Use mg.random, or make the values beforehand and pass them as xs.",
                f"{source.line}:",
            )
    return result


def _is_harmless(watch: Watch) -> bool:
    """A flag of minigrad's own, or a cache that has been filled."""
    if watch.source.is_ours or watch.source.label.startswith("the attributes of"):
        return True
    is_new = watch.value is None or watch.value is MISSING
    return is_new and not trees.holds(watch.read(), lambda leaf: isinstance(leaf, (Tensor, Proxy, int, float)))

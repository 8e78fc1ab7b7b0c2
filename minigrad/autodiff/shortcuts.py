"""Shortcuts: a composition of ops as one node, with a forward and a first derivative in plain NumPy.

They are only for speed. Whatever needs to see the single ops (`mg.jit`, `vmap`, a GPU, a higher derivative,
anomaly detection) gets the definition, and so does any case that a shortcut declines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad.autodiff import tape
from minigrad.core.device import QUIET
from minigrad.core.modes import grad_mode, is_plain, mode
from minigrad.core.primitive import Family, Node, define
from minigrad.core.tensors import Tensor, tick, wrap


def shortcut(
    name: str, definition: Callable[..., Tensor], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Tensor]:
    """A function of tensors that equals `definition`.

    `forward(*arrays, **attrs)` returns the output and what to save for `backward`, which is as
    `Primitive.array_vjp`. Either may return None, to leave the case to the definition.
    """

    def vjp(needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor, **attrs: Any) -> list[Tensor | None]:
        since = tick()
        with grad_mode(True):
            fresh = [x.reshape(x.shape) if needed else x for x, needed in zip(inputs, needs)]
            wanted = [x for x, needed in zip(fresh, needs) if needed]
            for x in wanted:
                x._requires_grad = True  # it may have been frozen since
            again = definition(*fresh, **attrs)
        within, _ = tape.between(wanted, [again], since)
        found = tape.sweep([(again, g)], {x._node for x in wanted}, within)
        return [found.get(x._node or x) if needed else None for x, needed in zip(fresh, needs)]

    primitive = define(name, Family.SHORTCUT, forward, vjp=vjp, array_vjp=backward, expand=definition)

    def run(*inputs: Tensor, **attrs: Any) -> Tensor:
        device, arrays, needs = inputs[0].device, [], []
        for x in inputs:
            if x.device is not device or not x._data.size:
                return definition(*inputs, **attrs)
            arrays.append(x._data)
            needs.append(x._requires_grad)
        if not is_plain(device) or (result := QUIET.copy().run(primitive.forward, *arrays, **attrs)) is None:
            return definition(*inputs, **attrs)
        out = wrap(result[0], device)
        if True in needs and mode.grad:
            out._node, out._requires_grad = Node(out.id, primitive, inputs, needs, attrs, *result), True
        return out

    return run

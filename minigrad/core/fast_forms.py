"""Fast forms: quicker ways to get what a definition gives. They register from outside, and may always decline.

The back ends are "numpy" and "cupy" in plain mode, and "c" and "cuda" for generated code.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.device import QUIET, Device, run_on
from minigrad.core.modes import mode
from minigrad.core.tensors import Node, Tensor, wrap


class FastForm(NamedTuple):
    """For an op in plain mode, each is as the op's own, but on arrays, and returns `None` to decline.

    `forward(xp, *arrays, **attrs)` returns the result and what to save, which must not be `None`.
    `backward(needs, g, out, saved, *arrays, **attrs)` returns the gradients.
    """

    forward: Any = None
    backward: Any = None


FORMS: dict[str, dict[object, FastForm]] = {"numpy": {}, "cupy": {}, "c": {}, "cuda": {}}
ON_DEMAND: dict[str, str] = {}  # by a definition's name: the module that registers its forms


def register(definition: object, backend: str, forward: Any = None, backward: Any = None) -> None:
    """`definition` is an op, or a function whose docstring says what its forms take and return."""
    FORMS[backend][definition] = FastForm(forward, backward)


def attempt(forward: Any, device: Device, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Any:
    """Run the forward of an op's form. None takes an empty input."""
    arrays = []
    for x in inputs:
        if not x._data.size:
            return None
        arrays.append(x._data)
    if device.kind == "cpu":
        return QUIET.copy().run(forward, np, *arrays, **attrs)
    return run_on(device, forward, *arrays, **attrs)


def attempt_backward(form: FastForm, node: Node, needs: list[bool], grad: Tensor) -> list[Tensor | None] | None:
    """The gradients of a node's inputs, unless the form needs what only its own forward would have saved."""
    device, arrays = grad.device, []
    for x in node.inputs or ():
        arrays.append(x._data)
    if form.backward is None or device.kind != "cpu" or not arrays[0].ndim or (form.forward and node.saved is None):
        return None
    parts = QUIET.copy().run(form.backward, needs, grad._data, node.output, node.saved, *arrays, **node.attrs)
    return parts and [None if part is None else wrap(np.ascontiguousarray(part), device) for part in parts]


def fast_form(definition: Callable[..., Any], backend: str) -> Any:
    """The form of a function, if there is one, and no interpreter needs to see its ops and writes."""
    if mode.interpreter is not None or not mode.fast:
        return None
    if definition not in FORMS[backend] and definition.__name__ in ON_DEMAND:
        importlib.import_module(ON_DEMAND[definition.__name__])
    return FORMS[backend].get(definition, FastForm()).forward

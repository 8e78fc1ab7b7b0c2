"""`apply`, the one place where an op runs and is recorded on the tape. `a * b` ends in `apply(MULTIPLY, a, b)`."""

from __future__ import annotations

from minigrad.core.arrays import compute
from minigrad.core.device import Array
from minigrad.core.errors import DeviceError
from minigrad.core.modes import mode
from minigrad.core.primitive import Attrs, Primitive
from minigrad.core.recipes import pass_on_recipes
from minigrad.core.tensors import Node, Tensor, wrap


def apply(primitive: Primitive, /, *inputs: Tensor, **attrs: object) -> Tensor:
    """Run an op on tensors and return its result. `attrs` are the op's other arguments, such as an axis."""
    device = inputs[0].device
    arrays = []
    for x in inputs:
        if x.device is not device and not primitive.spans_devices:
            problem = f"{primitive.name} got tensors on '{device}' and '{x.device}'."
            raise DeviceError(problem, f"Move one with .to('{device}').")
        arrays.append(x._data)
    # Inside `mg.jit` or `mg.vmap`, an interpreter handles every op (see `interpreters.py`). And an op that is defined
    # in terms of other ops, such as a convolution, brings its own `run`. An ordinary op in eager mode has neither.
    handler = mode.interpreter or primitive.run
    if handler is not None:
        out = handler(primitive, inputs, attrs)
    else:
        data = compute(primitive, device, arrays, attrs)  # calls `primitive.forward`
        out = put_on_tape(primitive, inputs, attrs, data)
    if inputs[0]._recipe is not None:  # this keeps `mg.sqrt(2.0)` accurate enough for float64: see `recipes.py`
        pass_on_recipes(apply, primitive, inputs, attrs, out)
    return out


def put_on_tape(
    primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs, data: Array, saved: object = None
) -> Tensor:
    """Wrap the op's result `data` in a tensor, and give that tensor a node if a gradient may have to pass through."""
    needs = []
    for x in inputs:
        needs.append(x._requires_grad)
    first = inputs[0]
    out = wrap(data, first.device)
    if primitive.family.is_view:  # remember who owns the memory, so that a write through any view is noticed
        out._base = first if first._base is None else first._base
    # Only floats have gradients, and `mode.grad` is false inside `mg.no_grad()`.
    if True in needs and mode.grad and data.dtype.kind == "f":
        out._node = Node(out.id, primitive, inputs, needs, attrs, data, saved)
        out._requires_grad = True
    return out

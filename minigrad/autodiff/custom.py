"""Users' own primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import Array, Primitive, Tensor, apply, as_dtype
from minigrad.core.arrays import compute
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, device_of
from minigrad.ops.views import broadcasts_to

__all__ = ["custom_op"]


class _Results(tuple[Tensor, ...]):
    """An op's results. Used as one tensor they are their stack, so that `+` and `*` never join or repeat them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(as_tensor(self), name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, (int, slice)) else as_tensor(self)[key]


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg"):
    setattr(_Results, f"__{_name}__", lambda self, *other, name=f"__{_name}__": getattr(as_tensor(self), name)(*other))


def custom_op(forward: Callable[..., Any], vjp: Callable[..., Any]) -> Callable[..., Any]:
    """A new differentiable op.

    `forward(*arrays)` returns an array, or a tuple of them. `vjp(g, out, *inputs)` takes tensors and returns one
    gradient per input (`None` for an input that has none). With several results, `g` and `out` are tuples, and
    the `g` of an unused result is zeros. Under `mg.jit` the forward runs through NumPy, and under `mg.vmap` it
    runs once for each example.

    >>> cube = mg.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x * x)
    >>> x = mg.tensor(2.0, requires_grad=True)
    >>> cube(x).backward()[x]
    tensor(12.)
    """
    name = getattr(forward, "__name__", "custom_op")

    def run_forward(xp: Any, *arrays: Array) -> Any:
        def own(result: Any) -> Array:
            out = xp.array(result, order="C")
            return out.astype(as_dtype(out.dtype), copy=False)

        # Copies both ways: the user's code may write to its inputs, or return memory that it keeps.
        results = forward(*(array.copy() for array in arrays))
        return tuple(map(own, results)) if isinstance(results, tuple) and results else own(results)

    def run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        data = compute(primitive, inputs[0].device, list(map(array_of, inputs)), attrs)
        return put_all_on_tape(primitive, inputs, attrs, data)

    def run_vjp(needs: Sequence[bool], g: Any, out: Any, *inputs: Tensor) -> list[Tensor | None]:
        grads = vjp(*((_Results(g), _Results(out)) if type(g) is tuple else (g, out)), *inputs)
        grads = grads if isinstance(grads, (tuple, list)) else [grads]
        if len(grads) != len(inputs):
            raise TapeError(f"The vjp of {name} returned {len(grads)} gradients for {len(inputs)} inputs.")
        checked: list[Tensor | None] = [None] * len(inputs)
        for position, (grad, x) in enumerate(zip(grads, inputs)):
            if needs[position] and grad is not None:
                checked[position] = grad = as_tensor(grad, x.dtype, x.device).copy()
                if grad.shape != x.shape:
                    raise ShapeError(
                        f"The vjp of {name} returned shape {grad.shape} for input {position}, "
                        f"which has shape {x.shape}.",
                        "Sum it over the broadcast axes." * broadcasts_to(x.shape, grad.shape),
                    )
        return checked

    primitive = Primitive(name, families.OPAQUE, run_forward, run_vjp, run=run)

    def op(*operands: TensorLike) -> Any:
        if not operands:
            raise TypeError(f"{name} needs at least one input.")
        device = device_of(operands)
        # Integer inputs stay integers, since they may be indices.
        dtypes = [common_dtype(operands) if common_dtype([x]).kind == "f" else None for x in operands]
        out: Any = apply(primitive, *(as_tensor(x, dtype, device) for x, dtype in zip(operands, dtypes)))
        return _Results(out) if type(out) is tuple else out

    return op

"""`mg.custom_op`, which turns a user's forward function and derivative rule into an op that works in every mode."""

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
    """The tuple of a custom op's results. If it is used like a single tensor, it acts as the stack of the results.

    With a plain tuple, `out * 2` would silently repeat the results, and `out + out` would concatenate them.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(as_tensor(self), name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, (int, slice)) else as_tensor(self)[key]


# Python looks operators up on the class, and never through `__getattr__`, so each needs a method of its own.
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg"):
    setattr(_Results, f"__{_name}__", lambda self, *other, name=f"__{_name}__": getattr(as_tensor(self), name)(*other))


def custom_op(forward: Callable[..., Any], vjp: Callable[..., Any]) -> Callable[..., Any]:
    """Make a new differentiable op from a forward function and its derivative.

    The op works with `mg.jit` and `mg.vmap`, but is not fast there. Compiled code calls back into Python to run
    `forward`, and `mg.vmap` calls `forward` once for each example.

    Args:
        forward: `forward(*arrays)` takes a NumPy array for each input (a CuPy array on a GPU), and returns an array
            or a tuple of arrays.
        vjp: The derivative rule, as a vector-Jacobian product. `vjp(g, out, *inputs)` takes tensors: the gradient `g`
            of the result, the result `out`, and the inputs. It returns the gradient of each input, with that input's
            shape, or `None` for an input that has no gradient. If `forward` has several results, `g` and `out` are
            tuples, and the `g` of an unused result is zeros.

    Returns:
        A function that applies the op to tensors, arrays or numbers.

    Examples:
        >>> cube = mg.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x * x)
        >>> x = mg.tensor(2.0, requires_grad=True)
        >>> cube(x).backward()[x]
        tensor(12.)
    """
    name = getattr(forward, "__name__", "custom_op")

    def run_forward(xp: Any, *arrays: Array) -> Any:
        def copied(result: Any) -> Array:
            out = xp.array(result, order="C")
            return out.astype(as_dtype(out.dtype), copy=False)

        # Copy both the inputs and the results: the user's code may write to its inputs, or return memory that it keeps.
        results = forward(*(array.copy() for array in arrays))
        return tuple(map(copied, results)) if isinstance(results, tuple) and results else copied(results)

    def run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        data = compute(primitive, inputs[0].device, list(map(array_of, inputs)), attrs)
        return put_all_on_tape(primitive, inputs, attrs, data)

    def run_vjp(needs: Sequence[bool], g: Any, out: Any, *inputs: Tensor) -> list[Tensor | None]:
        """Call the user's vjp, and check the number and the shapes of the gradients that it returns."""
        if type(g) is tuple:
            g, out = _Results(g), _Results(out)
        grads = vjp(g, out, *inputs)
        grads = grads if isinstance(grads, (tuple, list)) else [grads]
        if len(grads) != len(inputs):
            raise TapeError(f"The vjp of {name} returned {len(grads)} gradients for {len(inputs)} inputs.")
        checked: list[Tensor | None] = [None] * len(inputs)
        for position, (grad, x) in enumerate(zip(grads, inputs)):
            if needs[position] and grad is not None:
                grad = as_tensor(grad, x.dtype, x.device).copy()
                if grad.shape != x.shape:
                    raise ShapeError(
                        f"The vjp of {name} returned shape {grad.shape} for input {position}, "
                        f"which has shape {x.shape}.",
                        "Sum it over the broadcast axes." if broadcasts_to(x.shape, grad.shape) else "",
                    )
                checked[position] = grad
        return checked

    primitive = Primitive(name, families.OPAQUE, run_forward, run_vjp, run=run)

    def op(*operands: TensorLike) -> Any:
        if not operands:
            raise TypeError(f"{name} needs at least one input.")
        device = device_of(operands)
        # The float inputs are promoted to one dtype. Integer inputs stay as they are, since they may be indices.
        dtypes = [common_dtype(operands) if common_dtype([x]).kind == "f" else None for x in operands]
        out: Any = apply(primitive, *(as_tensor(x, dtype, device) for x, dtype in zip(operands, dtypes)))
        return _Results(out) if type(out) is tuple else out

    return op

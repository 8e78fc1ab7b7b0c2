"""`mg.custom_op`, which turns a user's forward function and derivative rule into an op that works in every mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.autodiff.custom_rules import checked_gradient, private_copy
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import Array, ArrayModule, Attrs, Primitive, Tensor, apply, as_dtype, trees
from minigrad.core.arrays import compute
from minigrad.core.errors import JitError, TapeError
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.axes import Index
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, common_dtype, concrete, device_of

__all__ = ["custom_op"]

Options = dict[str, Any]  # The keyword arguments of one call of a custom op.


class _Results(tuple[Tensor, ...]):
    """The tuple of a custom op's results. If it is used like a single tensor, it acts as the stack of the results.

    With a plain tuple, `out * 2` would silently repeat the results, and `out + out` would concatenate them.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(as_tensor(self), name)

    def __getitem__(self, key: Index) -> Any:
        return super().__getitem__(key) if isinstance(key, (int, slice)) else as_tensor(self)[key]


# Python looks operators up on the class, and never through `__getattr__`, so each needs a method of its own.
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg"):
    setattr(_Results, f"__{_name}__", lambda self, *other, name=f"__{_name}__": getattr(as_tensor(self), name)(*other))


def custom_op(forward: Callable[..., Any], vjp: Callable[..., Any]) -> Callable[..., Any]:
    """Make a new differentiable op from a forward function and its derivative.

    The op works with `mg.jit` and `mg.vmap`, but is not fast there. Compiled code calls back into Python to run
    `forward`, and `mg.vmap` calls `forward` once for each example. If the forward pass can be written in tensor ops,
    `mg.custom_vjp` is much faster.

    Args:
        forward: `forward(*arrays)` takes a NumPy array for each input (a CuPy array on a GPU), and returns an array
            or a tuple of arrays.
        vjp: The derivative rule, as a vector-Jacobian product. `vjp(g, out, *inputs)` takes tensors: the gradient `g`
            of the result, the result `out`, and the inputs. It returns the gradient of each input, with that input's
            shape, or `None` for an input that has no gradient. If `forward` has several results, `g` and `out` are
            tuples, and the `g` of an unused result is zeros. The rule gets copies, so it may write into them.

    Returns:
        A function that applies the op to tensors, arrays or numbers. It passes any keyword arguments, such as `axis=1`,
        on to both `forward` and `vjp`. Those are options, which get no gradient and must not be tensors.

    Examples:
        >>> cube = mg.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x * x)
        >>> x = mg.tensor(2.0, requires_grad=True)
        >>> cube(x).backward()[x]
        tensor(12.)
    """
    name = getattr(forward, "__name__", "custom_op")

    # This and `run_vjp` get the op's attributes as keywords. Neither needs `spelling`, which is explained in `op`.
    def run_forward(xp: ArrayModule, *arrays: Array, options: Options, spelling: str) -> Array | tuple[Array, ...]:
        def copied(result: object) -> Array:
            out = xp.array(result, order="C")
            return out.astype(as_dtype(out.dtype), copy=False)

        # Copy both the inputs and the results: the user's code may write to its inputs, or return memory that it keeps.
        results = forward(*(array.copy() for array in arrays), **_snapshot(options))
        return tuple(map(copied, results)) if isinstance(results, tuple) and results else copied(results)

    def run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        data = compute(primitive, inputs[0].device, list(map(array_of, inputs)), attrs)
        return put_all_on_tape(primitive, inputs, attrs, data)

    def run_vjp(
        needs: Sequence[bool],
        g: Tensor | tuple[Tensor, ...],
        out: Tensor | tuple[Tensor, ...],
        *inputs: Tensor,
        options: Options,
        spelling: str,
    ) -> list[Tensor | None]:
        """Call the user's vjp on copies, and check the number and the shapes of the gradients that it returns."""
        g, out = trees.map(private_copy, (g, out))
        if type(g) is tuple:
            g, out = _Results(g), _Results(out)
        grads = vjp(g, out, *map(private_copy, inputs), **_snapshot(options))
        grads = grads if isinstance(grads, (tuple, list)) else [grads]
        if len(grads) != len(inputs):
            raise TapeError(
                f"The vjp of {name} returned {len(grads)} gradients for {len(inputs)} inputs.",
                "Return one for each positional input, and None for an input that has no gradient.",
            )
        checked: list[Tensor | None] = [None] * len(inputs)
        for position, (grad, x) in enumerate(zip(grads, inputs)):
            if needs[position] and grad is not None:
                checked[position] = checked_gradient(grad, x, f"The vjp of {name}", f"input {position}")
        return checked

    primitive = Primitive(name, families.OPAQUE, run_forward, run_vjp, run=run)

    def op(*operands: TensorLike, **options: object) -> Any:
        if not operands:
            raise TypeError(f"{name} needs at least one input.")
        device = device_of(operands)
        # The float inputs are promoted to one dtype. Integer inputs stay as they are, since they may be indices.
        dtypes = [common_dtype(operands) if common_dtype([x]).kind == "f" else None for x in operands]
        inputs = [as_tensor(x, dtype, device) for x, dtype in zip(operands, dtypes)]
        if options:
            options = _snapshot(
                trees.map_with_paths(partial(_checked_option, name), options, is_leaf=trees.is_settings)
            )
        # The cache of compiled graphs treats [0, 1] and (0, 1) as equal, and also True and 1. The user's code may not,
        # so the attribute `spelling` tells such options apart.
        out: Any = apply(primitive, *inputs, options=options, spelling=repr(options))
        return _Results(out) if type(out) is tuple else out

    return op


def _checked_option(op_name: str, path: str, value: object) -> object:
    """Return one leaf of a keyword option. A tensor is refused, since its gradient would silently be lost."""
    value = concrete(value)
    if isinstance(value, Tensor):
        raise TypeError(f"{op_name} got a tensor for its option '{path}'. Pass tensors by position, as inputs.")
    if isinstance(value, Proxy):
        raise JitError(
            f"The option '{path}' of {op_name} is fixed when the step is compiled, but it comes from an argument.",
            "Pass it to the op by position, or name that argument in mg.jit's static_argnames.",
        )
    return value


def _snapshot(options: Options) -> Options:
    """Return the options with new lists, dicts and arrays, so that a later change to one cannot reach this call.

    A user's own object that holds no array, such as a config, counts as *settings* and is passed on as it is.
    """
    if not options:
        return options
    return trees.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, options, is_leaf=trees.is_settings)

"""Derivatives of functions. All are built on `vjp`: `jvp` is the `vjp` of a `vjp`, and a Jacobian maps one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from minigrad.autodiff.backward import gradients_for
from minigrad.autodiff.gradient_maps import GradientsParams
from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.pruning import between, fresh_input, without_history
from minigrad.core import Tensor, current, float32, mode, tick, trees, using
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import node_or_leaf
from minigrad.core.wrappers import transformed
from minigrad.ops.creation import eye, ones_like, zeros_like
from minigrad.ops.operands import as_tensor
from minigrad.transforms.batching import vmap
from minigrad.transforms.substitution import ShallowCopy

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Gradient, GradientAndAux, Hessian, ValueAndGradient

__all__ = ["grad", "hessian", "jacobian", "jvp", "value_and_grad", "vjp"]

Argnums: TypeAlias = int | Sequence[int]
R = TypeVar("R")
Aux = TypeVar("Aux")
Pullback: TypeAlias = Callable[[Any], tuple[Any, ...]]


def _fresh(value: Any) -> Tensor:
    tensor = as_tensor(value, float32 if type(value) is int else None)
    if tensor.dtype.kind != "f":
        raise DTypeError(f"Only floats have gradients, not {tensor.dtype}.", "Cast it, or leave it out of argnums.")
    return fresh_input(tensor)


class _Linearized:
    """`f` run once on the tape, ready to pull gradients back any number of times."""

    def __init__(self, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        since = tick()
        # `inputs` is nested as the gradients will be; there, a module is a map of its trainable parameters.
        self.inputs = trees.map(self._track, tuple(primals))
        self._copies: list[ShallowCopy[Any]] = []
        arguments = trees.map(self._argument, tuple(primals), self.inputs)
        with using(grad=True, differentiating=mode.differentiating or since):
            result = f(*arguments)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return a pair: (output, anything else).")
            self.outputs = trees.map(as_tensor, result[0] if has_aux else result)
        aux = result[1] if has_aux else None
        self._within, reads_outside = between(
            trees.leaves(self.inputs), trees.leaves((self.outputs, aux), is_leaf=trees.is_settings), since
        )
        for copy in self._copies:
            copy.hand_back(without_history)
        # Only if something outside may differentiate our results do they need a tape.
        self.is_taped = reads_outside and mode.grad
        self.value, self.aux = trees.map(self._released, (self.outputs, aux), is_leaf=trees.is_settings)

    @staticmethod
    def _track(leaf: Any) -> Any:
        if not isinstance(leaf, ModuleBase):
            return _fresh(leaf)
        return GradientsParams({param.id: _fresh(param) for _, param in leaf.named_parameters() if param.requires_grad})

    def _argument(self, leaf: Any, tracked: Any) -> Any:
        if not isinstance(leaf, ModuleBase):
            return tracked
        substitutes: dict[Tensor, Tensor] = {p: tracked[p] for _, p in leaf.named_parameters() if p in tracked}
        self._copies.append(ShallowCopy(leaf, substitutes))
        return self._copies[-1].module

    def _released(self, leaf: Any) -> Any:
        return leaf.detach() if isinstance(leaf, Tensor) and not self.is_taped else leaf

    def pull_back(self, cotangents: Any) -> Any:
        seeds: list[tuple[Tensor, Tensor]] = []

        def add_seed(out: Tensor, cotangent: Any) -> None:
            seed = as_tensor(cotangent, out.dtype, out.device)
            if seed.shape != out.shape:
                raise ShapeError(f"A tangent or cotangent has shape {seed.shape}, but must have shape {out.shape}.")
            if node_or_leaf(out) in self._within:
                seeds.append((out, seed))

        trees.map(add_seed, self.outputs, cotangents)
        with using(grad=mode.grad and (self.is_taped or any(seed.requires_grad for _, seed in seeds))):
            grads = iter(current().as_one_event(gradients_for, trees.leaves(self.inputs), seeds, self._within))
        return trees.map(lambda x: next(grads), self.inputs)


@overload
def vjp(f: Callable[..., R], *primals: Any, has_aux: Literal[False] = False) -> tuple[R, Pullback]: ...
@overload
def vjp(f: Callable[..., tuple[R, Aux]], *primals: Any, has_aux: Literal[True]) -> tuple[R, Pullback, Aux]: ...
@overload
def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool) -> tuple[Any, ...]: ...
def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function that takes a gradient for that and returns one for each primal.

    >>> out, pullback = mg.vjp(mg.sin, 0.0)
    >>> pullback(2.0)
    (tensor(2.),)
    """
    linear = _Linearized(f, primals, has_aux)
    return (linear.value, linear.pull_back, linear.aux) if has_aux else (linear.value, linear.pull_back)


def jvp(f: Callable[..., R], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[R, R]:
    """`f(*primals)`, and its derivative in the direction `tangents`. A module's tangent is a gradient map."""
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes one primal and one tangent for each argument, in tuples: jvp(f, (x,), (v,)).")
    linear = _Linearized(f, primals, has_aux=False)
    # The pullback is linear, so its own pullback, taken anywhere, is the derivative that we want.
    zeros = trees.map(lambda out: zeros_like(out, None if out.dtype.kind == "f" else float32), linear.outputs)
    transposed = _Linearized(linear.pull_back, [zeros], has_aux=False)
    is_taped = linear.is_taped or any(getattr(leaf, "requires_grad", False) for leaf in trees.leaves(tangents))
    with using(grad=mode.grad and is_taped):
        return linear.value, transposed.pull_back(tuple(tangents))[0]


def _linearize(
    f: Callable[..., Any], argnums: Argnums, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Linearized:
    """`f` as a function of the arguments in `argnums` alone."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(places)) != len(numbers):
        raise TypeError(f"argnums={argnums} must name different ones of the {len(args)} positional arguments.")

    def partial(*chosen: Any) -> Any:
        replaced = dict(zip(places, chosen))
        return f(*(replaced.get(place, arg) for place, arg in enumerate(args)), **kwargs)

    return _Linearized(partial, [args[place] for place in places], has_aux)


@overload
def value_and_grad(f: Callable[..., R], *, has_aux: bool = False) -> ValueAndGradient[R]: ...
@overload
def value_and_grad(f: Callable[..., R], argnums: Argnums, has_aux: bool = False) -> Callable[..., tuple[R, Any]]: ...
def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        linear = _linearize(f, argnums, has_aux, args, kwargs)
        out = linear.outputs
        if not isinstance(out, Tensor):
            raise TypeError(f"grad needs one number, but got a {type(out).__name__}. To return more, use has_aux=True.")
        if out.size != 1:
            raise ShapeError(
                f"grad needs one number, but got shape {out.shape}.", "Sum it, or use mg.jacobian or mg.vmap."
            )
        grads = linear.pull_back(ones_like(out))
        return (linear.value, linear.aux) if has_aux else linear.value, grads[0] if isinstance(argnums, int) else grads

    return transformed(both, value_and_grad, f, argnums, has_aux)


@overload
def grad(f: Callable[..., Any], *, has_aux: Literal[False] = False) -> Gradient: ...
@overload
def grad(f: Callable[..., tuple[Any, Aux]], *, has_aux: Literal[True]) -> GradientAndAux[Aux]: ...
@overload
def grad(f: Callable[..., Any], argnums: Argnums, has_aux: bool = False) -> Callable[..., Any]: ...
def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns one number, for the arguments in `argnums`.

    A gradient is nested as its argument is; a module's is a `GradientsParams`. With `has_aux`, `f`
    returns `(number, anything)` and the result is `(gradient, anything)`.

    >>> mg.grad(mg.grad(lambda x: x**3))(2.0)
    tensor(12.)
    """
    both = value_and_grad(f, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return transformed(gradient, grad, f, argnums, has_aux)


@overload
def jacobian(f: Callable[..., Tensor]) -> Gradient: ...
@overload
def jacobian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]: ...
def jacobian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives all of the first derivatives of `f`, in the shape `output.shape + input.shape`."""

    def derivatives(*args: Any, **kwargs: Any) -> Any:
        linear = _linearize(f, argnums, has_aux, args, kwargs)
        outputs, structure = trees.flatten(linear.outputs)

        def block(position: int, out: Tensor) -> Any:
            def row(seed: Tensor) -> Any:
                seeds = (seed if i == position else zeros_like(other) for i, other in enumerate(outputs))
                return linear.pull_back(trees.unflatten(structure, seeds))

            rows = vmap(row)(eye(out.size, dtype=out.dtype, device=out.device).reshape(out.size, *out.shape))
            rows = trees.map(lambda stacked: stacked.reshape(out.shape + stacked.shape[1:]), rows)
            return rows[0] if isinstance(argnums, int) else rows

        blocks = trees.unflatten(structure, [block(position, out) for position, out in enumerate(outputs)])
        return (blocks, linear.aux) if has_aux else blocks

    return transformed(derivatives, jacobian, f, argnums, has_aux)


@overload
def hessian(f: Callable[..., Tensor]) -> Hessian: ...
@overload
def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]: ...
def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives all of the second derivatives of `f`.

    >>> mg.hessian(lambda v: v[0] ** 2 * v[1])(mg.tensor([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)

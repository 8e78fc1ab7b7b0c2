"""Reverse mode as transforms of a function: `grad`, `value_and_grad` and `vjp`.

Let `J` be the Jacobian of `f`, the matrix of all its first derivatives. Running `f` on the tape and sweeping back from
a vector `u` gives `J.T @ u`, the **vector-Jacobian product** (vjp). The vector `u` is called a **cotangent**, and the
function `u -> J.T @ u` the **pullback**. `grad` pulls back the number 1.

Arguments and results may be **trees**: nested lists, tuples, dicts or dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from minigrad.autodiff.backward import gradients_for
from minigrad.autodiff.pruning import tape_between
from minigrad.core import Tensor, current, mode, tick, trees, using
from minigrad.core.errors import ShapeError
from minigrad.core.slots import node_or_leaf
from minigrad.core.trees import Tree
from minigrad.core.wrappers import transformed
from minigrad.ops.copies import cast
from minigrad.ops.creation import ones_like
from minigrad.ops.operands import TensorLike
from minigrad.transforms.variables import Argnums, Variables, as_direction, off_the_tape, with_chosen_arguments

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Gradient, GradientAndAux, ValueAndGradient

__all__ = ["grad", "value_and_grad", "vjp"]

R = TypeVar("R")
Aux = TypeVar("Aux")
Pullback: TypeAlias = Callable[[Tree], tuple[Tree, ...]]


class Linearized:
    """The tape of one run of `f(*primals)`, through which any number of cotangents can be pulled back.

    Attributes:
        inputs: The tensors that gradients are taken for, nested as the gradients will be. See `Variables`.
        outputs: The results of `f`, on the tape.
        tape: The nodes and leaves that lie between the inputs and the results. A sweep visits nothing else.
        is_taped: Whether an outer derivative might need a tape for what is returned to the user. It does if the results
            depend on a tensor from outside that needs a gradient.
        value: The results as the user gets them, which is off the tape unless `is_taped`.
        aux: Likewise, the second result of `f` if `has_aux`, and else `None`.
    """

    def __init__(self, f: Callable[..., Tree], primals: Sequence[Tree], has_aux: bool) -> None:
        started_at = tick()  # every tensor that is made from here on has a larger id than this
        self.variables = variables = Variables(primals)
        self.inputs = variables.tree
        # `mode.differentiating` tells other code that a derivative is being taken, and when the outermost one began.
        with using(grad=True, differentiating=mode.differentiating or started_at):
            results = variables.call(f, has_aux)
        self.outputs = results[0]
        self.tape, reads_outside = tape_between(
            trees.leaves(self.inputs), trees.leaves(results, is_leaf=trees.is_settings), started_at
        )
        self.is_taped = reads_outside and mode.grad
        self.value, self.aux = results if self.is_taped else off_the_tape(results)

    def pull_back(self, cotangents: Tree) -> Tree:
        """Given a cotangent that is nested as `outputs` is, return the gradients, nested as `inputs` is."""
        seeds: list[tuple[Tensor, Tensor]] = []

        def add_seed(out: Tensor, cotangent: TensorLike) -> None:
            seed = as_direction(cotangent, out)
            if node_or_leaf(out) in self.tape:
                seeds.append((out, seed))

        trees.map(add_seed, self.outputs, cotangents)
        may_be_differentiated = self.is_taped or any(seed.requires_grad for _, seed in seeds)
        with using(grad=mode.grad and may_be_differentiated):
            # `as_one_event` calls `gradients_for`, unless `mg.jit` already knows which ops that sweep would apply.
            grads = iter(current().as_one_event(gradients_for, trees.leaves(self.inputs), seeds, self.tape))
        return trees.map(lambda x: cast(next(grads), self.variables.dtype_for(x)), self.inputs)


@overload
def vjp(f: Callable[..., R], *primals: Tree, has_aux: Literal[False] = False) -> tuple[R, Pullback]: ...
@overload
def vjp(f: Callable[..., tuple[R, Aux]], *primals: Tree, has_aux: Literal[True]) -> tuple[R, Pullback, Aux]: ...
@overload
def vjp(f: Callable[..., Tree], *primals: Tree, has_aux: bool) -> tuple[Any, ...]: ...
def vjp(f: Callable[..., Tree], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    r"""Run `f(*primals)`, and return its output with a function that computes vector-Jacobian products.

    That function, the pullback, takes a gradient $u$ for the output $y$, and returns one for each input $x$:

    $$
    \mathrm{pullback}(u)_j = \sum_i u_i \frac{\partial y_i}{\partial x_j}
    $$

    Args:
        f: The function to differentiate. It may return a tensor or a tree of tensors.
        *primals: The arguments of `f`: numbers, arrays, tensors, modules, or trees of them.
        has_aux: Whether `f` returns a pair `(output, aux)`, of which only the first is to be differentiated.

    Returns:
        `(output, pullback)`, or with `has_aux`, `(output, pullback, aux)`. The pullback can be called many times.

    Shapes:
        - The pullback's argument: nested and shaped as the output is.
        - The pullback's result: a tuple with one gradient for each primal, nested and shaped as that primal is.

    Examples:
        >>> product, pullback = mg.vjp(lambda x, y: x * y, 2.0, 5.0)
        >>> product
        tensor(10.)
        >>> pullback(1.0)
        (tensor(5.), tensor(2.))
    """
    linearized = Linearized(f, primals, has_aux)
    if has_aux:
        return linearized.value, linearized.pull_back, linearized.aux
    return linearized.value, linearized.pull_back


@overload
def value_and_grad(f: Callable[..., R], *, has_aux: bool = False) -> ValueAndGradient[R]: ...
@overload
def value_and_grad(f: Callable[..., R], argnums: Argnums, has_aux: bool = False) -> Callable[..., tuple[R, Tree]]: ...
def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Return a function that computes both `f` and its gradient, in one run of `f`.

    Args:
        f: A function that returns one number. See `mg.grad` for the arguments that it may take.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(number, aux)`, of which only the first is to be differentiated.

    Returns:
        A function with the arguments of `f`. It returns `(value, gradient)`, or with `has_aux`,
        `((value, aux), gradient)`.

    Shapes:
        - The value: any shape with one element.
        - The gradient: nested and shaped as its argument is. For a sequence of positions, it is a tuple of gradients.

    Examples:
        >>> mg.value_and_grad(lambda x: x**2)(3.0)
        (tensor(9.), tensor(6.))
    """

    def value_and_gradient(*args: object, **kwargs: object) -> tuple[Tree, Tree]:
        linearized = Linearized(*with_chosen_arguments(f, argnums, args, kwargs), has_aux)
        out = linearized.outputs
        if not isinstance(out, Tensor):
            raise TypeError(f"grad needs one number, but got a {type(out).__name__}. To return more, use has_aux=True.")
        if out.size != 1:
            raise ShapeError(
                f"grad needs one number, but got shape {out.shape}.", "Sum it, or use mg.jacobian or mg.vmap."
            )
        grads = linearized.pull_back(ones_like(out))
        value = (linearized.value, linearized.aux) if has_aux else linearized.value
        return value, (grads[0] if isinstance(argnums, int) else grads)

    return transformed(value_and_gradient, value_and_grad, f, argnums, has_aux)


@overload
def grad(f: Callable[..., Any], *, has_aux: Literal[False] = False) -> Gradient: ...
@overload
def grad(f: Callable[..., tuple[Any, Aux]], *, has_aux: Literal[True]) -> GradientAndAux[Aux]: ...
@overload
def grad(f: Callable[..., Any], argnums: Argnums, has_aux: bool = False) -> Callable[..., Any]: ...
def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Return a function that computes the gradient of `f`.

    The argument to differentiate for may be a number, an array or a tensor of floats, a module, or a tree of those. It
    need not have `requires_grad`. A module's gradient is a `GradientsParams` of its trainable parameters. A part of the
    argument that `f` does not use gets zeros.

    Args:
        f: A function that returns one number.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(number, aux)`, of which only the first is to be differentiated.

    Returns:
        A function with the arguments of `f`. It returns the gradient, or with `has_aux`, `(gradient, aux)`.

    Shapes:
        - The output of `f`: any shape with one element.
        - The gradient: nested and shaped as its argument is. For a sequence of positions, it is a tuple of gradients.

    Examples:
        >>> mg.grad(lambda x: x**3)(2.0)
        tensor(12.)
        >>> mg.grad(mg.grad(lambda x: x**3))(5.0)
        tensor(30.)
        >>> mg.grad(lambda x, y: x * y, argnums=(0, 1))(2.0, 5.0)
        (tensor(5.), tensor(2.))
    """
    value_and_gradient = value_and_grad(f, argnums, has_aux)

    def gradient(*args: object, **kwargs: object) -> Tree:
        value, grads = value_and_gradient(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return transformed(gradient, grad, f, argnums, has_aux)

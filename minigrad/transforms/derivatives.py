"""The transforms that differentiate a function: `grad`, `value_and_grad`, `vjp`, `jvp`, `jacobian` and `hessian`.

Let `J` be the Jacobian of `f`, the matrix of all its first derivatives. Running `f` on the tape and sweeping back from
a vector `u` gives `J.T @ u`, the **vector-Jacobian product** (vjp). The vector `u` is called a **cotangent**, and the
function `u -> J.T @ u` the **pullback**. Everything here is built on it, so no op needs a second derivative rule:

- `grad` pulls back the number 1.
- `jacobian` pulls back every unit vector at once, with `vmap`. Each gives one row of `J`.
- `hessian` is the Jacobian of the Jacobian.
- `jvp` needs the **Jacobian-vector product** `J @ v`, for a direction `v` that is called a **tangent**. The pullback is
  a linear function of `u` whose own Jacobian is `J.T`. So the vjp of the pullback is `J.T.T @ v`, which is `J @ v`:

>>> J = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
>>> _, pullback = mg.vjp(lambda x: J @ x, mg.ones(2))
>>> pullback(mg.tensor([1.0, 0.0]))[0]  # the first row of J
tensor([1., 2.])
>>> _, pushforward = mg.vjp(lambda u: pullback(u)[0], mg.zeros(2))
>>> pushforward(mg.tensor([1.0, 0.0]))[0]  # the first column
tensor([1., 3.])

Arguments and results may be **trees**: nested lists, tuples, dicts or dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from minigrad.autodiff.backward import gradients_for
from minigrad.autodiff.gradient_maps import GradientsParams
from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.pruning import fresh_input, tape_between, without_history
from minigrad.core import Tensor, current, float32, mode, tick, trees, using
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import node_or_leaf
from minigrad.core.trees import Tree
from minigrad.core.wrappers import transformed
from minigrad.ops.creation import eye, ones_like, zeros_like
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.transforms.batching import vmap
from minigrad.transforms.substitution import ShallowCopy

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Gradient, GradientAndAux, Hessian, ValueAndGradient

__all__ = ["grad", "hessian", "jacobian", "jvp", "value_and_grad", "vjp"]

Argnums: TypeAlias = int | Sequence[int]
R = TypeVar("R")
Aux = TypeVar("Aux")
Pullback: TypeAlias = Callable[[Tree], tuple[Tree, ...]]


def _as_variable(value: TensorLike) -> Tensor:
    """Return a new tensor with these values that needs a gradient. A Python int is taken as a float32."""
    tensor = as_tensor(value, float32 if type(value) is int else None)
    if tensor.dtype.kind != "f":
        raise DTypeError(f"Only floats have gradients, not {tensor.dtype}.", "Cast it, or leave it out of argnums.")
    return fresh_input(tensor)


class _Linearized:
    """The tape of one run of `f(*primals)`, through which any number of cotangents can be pulled back.

    Attributes:
        inputs: The tensors that gradients are taken for, nested as the gradients will be. In the place of a module
            there is a `GradientsParams` of its trainable parameters.
        outputs: The results of `f`, on the tape.
        is_taped: Whether an outer derivative might need a tape for what is returned to the user. It does if the results
            depend on a tensor from outside that needs a gradient.
        value: The results as the user gets them, which is off the tape unless `is_taped`.
        aux: Likewise, the second result of `f` if `has_aux`, and else `None`.
    """

    def __init__(self, f: Callable[..., Tree], primals: Sequence[Tree], has_aux: bool) -> None:
        started_at = tick()  # every tensor that is made from here on has a larger id than this
        self.inputs = trees.map(self._variables_for, tuple(primals))
        self._module_copies: list[ShallowCopy[ModuleBase]] = []
        arguments = trees.map(self._argument_for, tuple(primals), self.inputs)
        # `mode.differentiating` tells other code that a derivative is being taken, and when the outermost one began.
        with using(grad=True, differentiating=mode.differentiating or started_at):
            result = f(*arguments)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return a pair: (output, anything else).")
            self.outputs = trees.map(as_tensor, result[0] if has_aux else result)
        aux = result[1] if has_aux else None
        # A sweep visits only the part of the tape that lies between the inputs and the results.
        self._tape, reads_outside = tape_between(
            trees.leaves(self.inputs), trees.leaves((self.outputs, aux), is_leaf=trees.is_settings), started_at
        )
        # `f` may have set attributes on its copy of a module, such as a hidden state. The original gets them too.
        for copy in self._module_copies:
            copy.update_original(without_history)
        self.is_taped = reads_outside and mode.grad
        self.value, self.aux = trees.map(self._for_the_user, (self.outputs, aux), is_leaf=trees.is_settings)

    @staticmethod
    def _variables_for(leaf: TensorLike | ModuleBase) -> Tensor | GradientsParams:
        """Return what takes the place of one leaf of the primals in `inputs`."""
        if not isinstance(leaf, ModuleBase):
            return _as_variable(leaf)
        return GradientsParams({p.id: _as_variable(p) for _, p in leaf.named_parameters() if p.requires_grad})

    def _argument_for(self, leaf: TensorLike | ModuleBase, variables: Any) -> Tensor | ModuleBase:
        """Return what `f` gets for one leaf: its variable, or a copy of the module that holds its variables."""
        if not isinstance(leaf, ModuleBase):
            return variables
        substitutes: dict[Tensor, Tensor] = {p: variables[p] for _, p in leaf.named_parameters() if p in variables}
        self._module_copies.append(ShallowCopy(leaf, substitutes))
        return self._module_copies[-1].module

    def _for_the_user(self, leaf: object) -> object:
        return leaf.detach() if isinstance(leaf, Tensor) and not self.is_taped else leaf

    def pull_back(self, cotangents: Tree) -> Tree:
        """Given a cotangent that is nested as `outputs` is, return the gradients, nested as `inputs` is."""
        seeds: list[tuple[Tensor, Tensor]] = []

        def add_seed(out: Tensor, cotangent: TensorLike) -> None:
            seed = as_tensor(cotangent, out.dtype, out.device)
            if seed.shape != out.shape:
                raise ShapeError(f"A tangent or cotangent has shape {seed.shape}, but must have shape {out.shape}.")
            if node_or_leaf(out) in self._tape:
                seeds.append((out, seed))

        trees.map(add_seed, self.outputs, cotangents)
        may_be_differentiated = self.is_taped or any(seed.requires_grad for _, seed in seeds)
        with using(grad=mode.grad and may_be_differentiated):
            # `as_one_event` calls `gradients_for`, unless `mg.jit` already knows which ops that sweep would apply.
            grads = iter(current().as_one_event(gradients_for, trees.leaves(self.inputs), seeds, self._tape))
        return trees.map(lambda x: next(grads), self.inputs)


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
    linearized = _Linearized(f, primals, has_aux)
    if has_aux:
        return linearized.value, linearized.pull_back, linearized.aux
    return linearized.value, linearized.pull_back


def jvp(f: Callable[..., R], primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[R, R]:
    r"""Return `f(*primals)` and its derivative in the direction `tangents`, which is a Jacobian-vector product.

    For an input $x$ with the tangent $v$, the derivative of the output $y$ is:

    $$
    \dot{y}_i = \sum_j \frac{\partial y_i}{\partial x_j} v_j
    $$

    Args:
        f: The function to differentiate. It may return a tensor or a tree of tensors.
        primals: A tuple or list of the arguments of `f`: numbers, arrays, tensors, modules, or trees of them.
        tangents: A tuple or list with a direction for each primal. That of a module is a gradient map, such as
            `mg.grad` returns for it.

    Shapes:
        - Each tangent: nested and shaped as its primal is.
        - The derivative: nested and shaped as the output of `f` is.

    Examples:
        >>> mg.jvp(lambda x: x * x, (mg.tensor([1.0, 3.0]),), (mg.tensor([1.0, 10.0]),))
        (tensor([1., 9.]), tensor([ 2., 60.]))
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes one primal and one tangent for each argument, in tuples: jvp(f, (x,), (v,)).")
    linearized = _Linearized(f, primals, has_aux=False)
    # The pullback is linear, so its derivative is the same at every cotangent, and zeros will do.
    zeros = trees.map(lambda out: zeros_like(out, None if out.dtype.kind == "f" else float32), linearized.outputs)
    transposed = _Linearized(linearized.pull_back, [zeros], has_aux=False)
    is_taped = linearized.is_taped or any(getattr(leaf, "requires_grad", False) for leaf in trees.leaves(tangents))
    with using(grad=mode.grad and is_taped):
        return linearized.value, transposed.pull_back(tuple(tangents))[0]


def _linearize(
    f: Callable[..., Tree], argnums: Argnums, has_aux: bool, args: tuple[object, ...], kwargs: dict[str, object]
) -> _Linearized:
    """Run `f(*args, **kwargs)` on the tape, as a function of the arguments in `argnums` alone."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(positions)) != len(numbers):
        raise TypeError(f"argnums={argnums} must name different ones of the {len(args)} positional arguments.")

    def f_of_chosen(*chosen: Tree) -> Tree:
        replaced = dict(zip(positions, chosen))
        return f(*(replaced.get(position, arg) for position, arg in enumerate(args)), **kwargs)

    return _Linearized(f_of_chosen, [args[position] for position in positions], has_aux)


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
        linearized = _linearize(f, argnums, has_aux, args, kwargs)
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


@overload
def jacobian(f: Callable[..., Tensor]) -> Gradient: ...
@overload
def jacobian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def jacobian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    r"""Return a function that computes the derivative of each element of `f` by each element of its argument.

    $$
    J_{ij} = \frac{\partial f_i}{\partial x_j}
    $$

    Args:
        f: A function that returns a tensor or a tree of tensors. See `mg.grad` for the arguments that it may take.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(output, aux)`. The new function then returns `(jacobian, aux)`.

    Shapes:
        - The Jacobian: `output.shape + input.shape`. For trees, it is nested as the output is, and each of its leaves
          is in turn nested as the argument is.

    Examples:
        >>> mg.jacobian(lambda v: mg.stack([v[0] * v[1], v[1]]))(mg.tensor([2.0, 5.0])).tolist()
        [[5.0, 2.0], [0.0, 1.0]]
    """

    def derivatives(*args: object, **kwargs: object) -> Tree:
        linearized = _linearize(f, argnums, has_aux, args, kwargs)
        outputs, structure = trees.flatten(linearized.outputs)

        def jacobian_of(position: int, out: Tensor) -> Tree:
            """Return the Jacobian of one of the outputs."""

            def row(unit_vector: Tensor) -> Tree:
                seeds = (unit_vector if i == position else zeros_like(other) for i, other in enumerate(outputs))
                return linearized.pull_back(trees.unflatten(structure, seeds))

            unit_vectors = eye(out.size, dtype=out.dtype, device=out.device).reshape(out.size, *out.shape)
            rows = vmap(row)(unit_vectors)
            rows = trees.map(lambda stacked: stacked.reshape(out.shape + stacked.shape[1:]), rows)
            return rows[0] if isinstance(argnums, int) else rows

        jacobians = trees.unflatten(structure, [jacobian_of(position, out) for position, out in enumerate(outputs)])
        return (jacobians, linearized.aux) if has_aux else jacobians

    return transformed(derivatives, jacobian, f, argnums, has_aux)


@overload
def hessian(f: Callable[..., Tensor]) -> Hessian: ...
@overload
def hessian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def hessian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    r"""Return a function that computes all the second derivatives of `f`. It is `mg.jacobian` applied twice.

    $$
    H_{ij} = \frac{\partial^2 f}{\partial x_i \partial x_j}
    $$

    Args:
        f: A function that returns a tensor or a tree of tensors. See `mg.grad` for the arguments that it may take.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(output, aux)`. The new function then returns `(hessian, aux)`.

    Shapes:
        - The Hessian: `output.shape + input.shape + input.shape`.

    Examples:
        >>> mg.hessian(lambda v: v[0] ** 2 * v[1])(mg.tensor([1.0, 3.0])).tolist()
        [[6.0, 2.0], [2.0, 0.0]]
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)

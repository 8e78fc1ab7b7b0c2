"""Whole matrices of derivatives: `jacrev`, `jacfwd`, `jacobian` and `hessian`.

A pass of reverse mode from a unit vector gives one row of the Jacobian, and a pass of forward mode gives one column.
`vmap` takes all the rows, or all the columns, at once. So reverse mode costs in proportion to the number of outputs,
and forward mode in proportion to the number of inputs.

`jacobian` cannot know the number of outputs before it has run the function, and must not run it twice, since the
function may draw random numbers. So it records a tape, and then sweeps over that tape in the cheaper direction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, overload

from minigrad.autodiff.multiple_outputs import PICK
from minigrad.core import Attrs, Node, Primitive, Tensor, mode, trees, using
from minigrad.core.slots import node_or_leaf
from minigrad.core.trees import Tree
from minigrad.core.wrappers import transformed
from minigrad.ops import families
from minigrad.ops.creation import eye, zeros_like
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.transforms.batching import vmap
from minigrad.transforms.columns import ColumnSweep, size_of
from minigrad.transforms.derivatives import Linearized
from minigrad.transforms.forward_mode import ForwardMode
from minigrad.transforms.tangent_rules import has_users_rule
from minigrad.transforms.variables import Argnums, Variables, off_the_tape, with_chosen_arguments

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Gradient, Hessian

__all__ = ["hessian", "jacfwd", "jacobian", "jacrev"]

# The slope of each of these ops can jump, as that of a norm does at zero.
_MAY_HAVE_A_KINK = {"abs", "hypot", "power", "sqrt", "two_norm"}


def _by_rows(linearized: Linearized, argnums: Argnums) -> Tree:
    """Return the Jacobian, from one backward sweep for each of the outputs."""
    outputs, structure = trees.flatten(linearized.outputs)

    def jacobian_of(position: int, out: Tensor) -> Tree:
        def row(unit_vector: Tensor) -> Tree:
            seeds = (unit_vector if i == position else zeros_like(other) for i, other in enumerate(outputs))
            return linearized.pull_back(trees.unflatten(structure, seeds))

        unit_vectors = eye(out.size, dtype=out.dtype, device=out.device).reshape(out.size, *out.shape)
        rows = vmap(row)(unit_vectors)
        rows = trees.map(lambda stacked: stacked.reshape(out.shape + stacked.shape[1:]), rows)
        return rows[0] if isinstance(argnums, int) else rows

    return trees.unflatten(structure, [jacobian_of(position, out) for position, out in enumerate(outputs)])


def _by_columns(linearized: Linearized, argnums: Argnums) -> Tree:
    """Return the Jacobian, from one forward sweep over the tape."""
    sweep = ColumnSweep({}, linearized.variables)
    sweep.tangents.update({node_or_leaf(x): tangent for x, tangent in sweep.unit_tangents()})
    variables = set(map(node_or_leaf, trees.leaves(linearized.inputs)))
    nodes = sorted(_nodes_of(linearized.tape - variables), key=lambda node: node.id)
    # A tangent is as large as its tensor times the number of columns, so it is dropped once no later op needs it.
    last_reader = {node_or_leaf(x): node for node in nodes for x in node.inputs or ()}
    for out in trees.leaves(linearized.outputs):
        last_reader.pop(node_or_leaf(out), None)
    with using(grad=mode.grad and linearized.is_taped):
        for node in nodes:
            sweep.visit(node)
            for source in map(node_or_leaf, node.inputs or ()):
                if last_reader.get(source) is node:
                    sweep.tangents.pop(source, None)
        return _collected(sweep, linearized.outputs, argnums)


def _collected(sweep: ColumnSweep, outputs: Tree, argnums: Argnums) -> Tree:
    """Return the Jacobian of `outputs`, once the sweep has found their tangents."""
    return trees.map(lambda out: sweep.jacobian_of(out)[0 if isinstance(argnums, int) else slice(None)], outputs)


def _nodes_of(tape: Iterable[Node | Tensor]) -> list[Node]:
    return [source for source in tape if isinstance(source, Node)]


def _suits_forward_mode(linearized: Linearized) -> bool:
    """Return whether forward mode is sure to give what reverse mode would."""
    return not any(_needs_reverse_mode(node.primitive, node.attrs) for node in _nodes_of(linearized.tape))


def _needs_reverse_mode(primitive: Primitive, attrs: Attrs) -> bool:
    """Return whether reverse mode can tell more about this op than forward mode can.

    A user's rule may clip the gradient that it gets. The rules of `eigh`, `svd` and `qr` see from that gradient whether
    a derivative exists although two eigenvalues are equal, or a column depends on the others. And where a second
    derivative cannot be known, reverse mode puts NaN into fewer entries. If the Jacobian is itself being
    differentiated, only reverse mode notices that the second derivative at a kink cannot be known.
    """
    if primitive.family is families.LOOP:
        return any(
            _needs_reverse_mode(call.primitive, call.attrs) for call in attrs["loop"].body.calls if call.is_taped
        )
    if primitive is PICK or primitive.is_linear:
        return False
    if mode.differentiating and primitive.name in _MAY_HAVE_A_KINK:
        return True
    is_opaque = primitive.family is families.OPAQUE
    return is_opaque or primitive.name == "qr" or primitive is UNKNOWN_SLOPE or has_users_rule(primitive, attrs)


def _from_a_tape(
    f: Callable[..., Tree], argnums: Argnums, has_aux: bool, prefers_columns: Callable[[int, int], bool]
) -> Callable[..., Tree]:
    """Return a function that computes the Jacobian of `f`. `prefers_columns` gets the numbers of rows and columns."""

    def derivatives(*args: object, **kwargs: object) -> Tree:
        linearized = Linearized(*with_chosen_arguments(f, argnums, args, kwargs), has_aux)
        rows, columns = size_of(linearized.outputs), size_of(linearized.inputs)
        goes_forward = prefers_columns(rows, columns) and _suits_forward_mode(linearized)
        jacobians = (_by_columns if goes_forward else _by_rows)(linearized, argnums)
        return (jacobians, linearized.aux) if has_aux else jacobians

    return derivatives


@overload
def jacobian(f: Callable[..., Tensor]) -> Gradient: ...
@overload
def jacobian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def jacobian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    r"""Return a function that computes the derivative of each element of `f` by each element of its argument.

    $$
    J_{ij} = \frac{\partial f_i}{\partial x_j}
    $$

    It uses forward mode, as `mg.jacfwd` does, if the output has more elements than the argument. Otherwise it uses
    reverse mode, as `mg.jacrev` does. So it does too if `f` holds a derivative rule of your own, `mg.remat`, `eigh`,
    `svd` or `qr`, or inside another derivative, a root or an `abs`. Either way, `f` runs once.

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

    derivatives = _from_a_tape(f, argnums, has_aux, lambda rows, columns: columns < rows)
    return transformed(derivatives, jacobian, f, argnums, has_aux)


@overload
def jacrev(f: Callable[..., Tensor]) -> Gradient: ...
@overload
def jacrev(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def jacrev(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that computes the Jacobian of `f` row by row, in reverse mode. That suits few outputs.

    Args:
        f: A function that returns a tensor or a tree of tensors. See `mg.grad` for the arguments that it may take.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(output, aux)`. The new function then returns `(jacobian, aux)`.

    Shapes:
        - The Jacobian: `output.shape + input.shape`, nested as for `mg.jacobian`.

    Examples:
        >>> mg.jacrev(lambda v: v[:1] * v.sum())(mg.tensor([1.0, 2.0, 3.0])).tolist()
        [[7.0, 1.0, 1.0]]
    """
    derivatives = _from_a_tape(f, argnums, has_aux, lambda rows, columns: False)
    return transformed(derivatives, jacrev, f, argnums, has_aux)


@overload
def jacfwd(f: Callable[..., Tensor]) -> Gradient: ...
@overload
def jacfwd(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def jacfwd(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that computes the Jacobian of `f` column by column, in forward mode. That suits few inputs.

    Like `mg.jvp`, it keeps no tape. `f` runs once, so all the columns see the same random numbers.

    Args:
        f: A function that returns a tensor or a tree of tensors. See `mg.grad` for the arguments that it may take.
        argnums: The position of the argument to differentiate for, or a sequence of positions.
        has_aux: Whether `f` returns a pair `(output, aux)`. The new function then returns `(jacobian, aux)`.

    Shapes:
        - The Jacobian: `output.shape + input.shape`, nested as for `mg.jacobian`.

    Examples:
        The slopes of three points on a line, with respect to the line's two parameters:

        >>> mg.jacfwd(lambda p: p[0] * mg.arange(3) + p[1])(mg.tensor([2.0, 5.0])).tolist()
        [[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]]
    """

    def derivatives(*args: object, **kwargs: object) -> Tree:
        f_of_chosen, primals = with_chosen_arguments(f, argnums, args, kwargs)
        forward = ForwardMode()
        variables = Variables(primals)
        sweep = forward.sweep = ColumnSweep(forward.sweep.tangents, variables)
        for x, tangent in sweep.unit_tangents():
            forward.give_tangent(x, tangent)
        outputs, aux = forward.run(lambda: variables.call(f_of_chosen, has_aux))
        with using(grad=forward.is_taped):
            jacobians = _collected(sweep, outputs, argnums)
        if not has_aux:
            return jacobians
        return jacobians, (aux if forward.is_taped else off_the_tape(aux))

    return transformed(derivatives, jacfwd, f, argnums, has_aux)


@overload
def hessian(f: Callable[..., Tensor]) -> Hessian: ...
@overload
def hessian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]: ...
def hessian(f: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    r"""Return a function that computes all the second derivatives of `f`. It is forward mode over reverse mode.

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
    derivatives = _from_a_tape(jacrev(f, argnums, has_aux), argnums, has_aux, lambda rows, columns: True)
    return transformed(derivatives, hessian, f, argnums, has_aux)

"""Forward mode, which carries a derivative along with each value, from a function's inputs to its outputs.

Suppose that the input `x` moves at the rate `v`. Then every tensor that is computed from `x` moves at some rate too,
which is its **tangent**. For `y = sin(x) * x`:

    value               tangent
    x                   v
    s = sin(x)          v_s = v * cos(x)
    y = s * x           v_y = v_s * x + s * v

Each line needs only the lines that it names, so nothing has to be kept for later. Reverse mode, in contrast, keeps
every line until the backward sweep comes back to it.

A tensor that has a tangent is put on the tape just as in reverse mode. So `detach`, `mg.no_grad`, custom rules and the
checks on writes mean the same in both modes. `ForwardSweep` finds the tangent of each node, with the rules in
`tangent_rules.py`. The interpreter `ForwardMode` does that as soon as the op has run, and then cuts the node off from
its inputs, so that no tape builds up. The tape stays only where reverse mode may want it too, as in `jvp(grad(f))`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

from minigrad.autodiff.multiple_outputs import PICK, Bundle
from minigrad.autodiff.pruning import fresh_input, give_forward_only_node, is_inner_variable, make_forward_only
from minigrad.autodiff.saved_inputs import checked_inputs
from minigrad.autodiff.singularities import TensorFacts, facts_after, is_custom_op
from minigrad.core import Attrs, Interpreter, Node, Primitive, Tensor, apply, current, mode, tick, trees, using
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.slots import is_forward_only, node_of, node_or_leaf
from minigrad.core.trees import Tree
from minigrad.ops import families
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import TensorLike
from minigrad.ops.squared_roots import EXACT_SQUARE, may_be_looked_into
from minigrad.transforms.tangent_rules import is_product, push_forward
from minigrad.transforms.variables import Variables, as_direction, off_the_tape

__all__ = ["jvp"]

R = TypeVar("R")


class Tangent(NamedTuple):
    """The tangent of one tensor, with the facts that say whether it may be infinite. See `singularities.py`."""

    values: Tensor
    facts: TensorFacts = TensorFacts(varies=True)


class ForwardSweep:
    """Finds the tangents of the nodes on a tape, from the oldest to the newest.

    Attributes:
        tangents: The tangents, by node or leaf. The entry for an op with several results is a list.
        batch: The block that the tangent rules run in. It is a `vmap` if many directions are followed at once.
    """

    def __init__(self, tangents: MutableMapping[Any, Any]) -> None:
        self.tangents = tangents
        self.batch: AbstractContextManager[object] = nullcontext()

    def tangent_of(self, x: Tensor) -> Tangent | None:
        """Return the tangent of a tensor whose node has been visited, or `None` if the tangent is zero."""
        return self.tangents.get(node_or_leaf(x)) if x.requires_grad else None

    def visit(self, node: Node) -> None:
        """Find the node's tangent from those of its inputs."""
        given = [self.tangent_of(x) if needed else None for x, needed in zip(node.inputs or (), node.needs)]
        if not any(given):
            self.tangents[node] = None
        elif node.primitive is PICK:
            self.tangents[node] = given[0][node.attrs["position"]]  # type: ignore[index]
        else:
            with self.batch:
                found = tangents_of_results(node, given)
            self.tangents[node] = found if isinstance(node.output, Bundle) else found[0]


def tangents_of_results(node: Node, given: Sequence[Tangent | None]) -> list[Tangent | None]:
    """Return the tangent of each of the op's results, given that of each input. `None` stands for zero."""
    inputs = checked_inputs(node, current().started_at)
    primitive = node.primitive
    if primitive.family is families.LOOP:
        return primitive.jvp(inputs, given, **node.attrs)[1]
    facts = list(map(facts_of, inputs, given))
    # The rule of softmax takes a probability of zero for a mask, and so would hide an infinite tangent.
    is_softmax = primitive.name == "softmax" and not is_custom_op(primitive)
    may_hide_infinity = is_softmax and facts[0].hazards
    if (primitive.is_inlined and not is_product(node)) or may_hide_infinity:
        return push_through(partial(primitive.definition, **node.attrs), inputs, given)[1]
    found = push_forward(node, inputs, [tangent.values if tangent else None for tangent in given], facts)
    is_square = len(inputs) == 2 and inputs[0] is inputs[1]
    # Wherever its root is zero, an exact square is its second input, which has no root.
    result_facts = facts[1] if primitive is EXACT_SQUARE else facts_after(primitive, facts, is_square)
    return [None if values is None else Tangent(values, result_facts) for values in found]


def facts_of(x: Tensor, tangent: Tangent | None) -> TensorFacts:
    """Return what is known of an op's input without looking at its data."""
    if tangent:
        return tangent.facts
    return TensorFacts() if x.requires_grad else TensorFacts(lower_bound=current().lower_bound(x))


class ForwardMode(Interpreter):
    """One running `jvp`. Make it before its variables.

    Attributes:
        sweep: Finds and keeps the tangents. `jacfwd` puts its own kind of sweep here.
    """

    observes_derivatives = True

    def __init__(self) -> None:
        self._started_at = tick()  # every tensor that is made from here on has a larger id than this
        self._caller_records = mode.grad
        self._reads_outside = False  # whether an op has read a tensor from outside that needs a gradient
        # A tangent is freed together with its node, and so together with its tensor.
        self.sweep = ForwardSweep(weakref.WeakKeyDictionary())
        self._cut_off: weakref.WeakSet[Node] = weakref.WeakSet()  # the nodes that this `jvp` has made forward-only

    @property
    def is_taped(self) -> bool:
        """Whether an outer derivative might need a tape for the results, and for their tangents."""
        return self._caller_records and self._reads_outside

    def give_tangent(self, variable: Tensor, tangent: Tangent) -> None:
        """Set the tangent of a tensor from `fresh_input`."""
        is_on_outer_tape = node_of(variable) is not None
        self._reads_outside |= is_on_outer_tape or tangent.values.requires_grad
        if not is_on_outer_tape:
            self._cut_off.add(give_forward_only_node(variable, self._started_at))
        self.sweep.tangents[node_of(variable)] = tangent

    def run(self, function: Callable[[], R]) -> R:
        """Return `function()`, and follow the tangents through its ops."""
        # `mode.differentiating` tells other code that a derivative is being taken, and when the outermost one began.
        with using(grad=True, differentiating=mode.differentiating or self._started_at), self:
            result = function()
        self._visit_behind(trees.leaves(result, is_leaf=trees.is_settings))
        return result

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        if primitive.family is families.LOOP and mode.grad and not any(map(self._needs_tape, inputs)):
            self._visit_behind(inputs)
            with using(grad=self.is_taped):
                given = list(map(self.sweep.tangent_of, inputs))
            if any(given):
                return self._loop_with_tangents(primitive, inputs, given, attrs)
        out: Any = apply(primitive, *inputs, **attrs)
        results = out if type(out) is tuple else (out,)
        # A view may become the variable of an inner derivative, and costs no memory of its own.
        keeps_inputs = primitive.family.is_view or may_be_looked_into(results[0])
        for node in self._visit_behind(results):
            if not any(map(self._needs_tape, node.inputs or ())):
                make_forward_only(node, keeps_inputs, self._started_at)
                self._cut_off.add(node)
        return out

    def _loop_with_tangents(
        self, primitive: Primitive, inputs: tuple[Tensor, ...], given: list[Tangent | None], attrs: Attrs
    ) -> tuple[Tensor, ...]:
        """Get a loop's results and their tangents from one loop. To visit the loop's node would take a second loop."""
        with using(grad=self.is_taped), self.sweep.batch:
            results, tangents = primitive.jvp(inputs, given, **attrs)
        for i, tangent in enumerate(tangents):
            if tangent:
                results[i] = fresh_input(results[i])
                self.give_tangent(results[i], tangent)
        return tuple(results)

    def _visit_behind(self, results: Sequence[object]) -> list[Node]:
        """Visit the new nodes that these results come from, and return those nodes. Most ops make just one."""
        found: set[Node] = set()
        pending = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
        while pending:
            tensor = pending.pop()
            node = node_of(tensor)
            if node is not None and (node in found or node in self.sweep.tangents):
                continue
            # A new node with no inputs belongs to another derivative, or to a loop's body.
            if node is None or node.id < self._started_at or not node.inputs:
                self._reads_outside |= not is_inner_variable(tensor, self._started_at)
            else:
                found.add(node)
                pending += [x for x in node.inputs if x.requires_grad]
        nodes = sorted(found, key=lambda node: node.id)
        with using(grad=self.is_taped):
            for node in nodes:
                self.sweep.visit(node)
        return nodes

    def _needs_tape(self, x: Tensor) -> bool:
        """Return whether some other derivative than this one may want to know what is computed from `x`."""
        if not x.requires_grad:
            return False
        source = node_or_leaf(x)
        if source.id < self._started_at:
            return self._caller_records
        return not (isinstance(source, Node) and source in self._cut_off and is_forward_only(source))


def push_through(
    function: Callable[..., Any], inputs: Sequence[Tensor], tangents: Sequence[Tangent | None]
) -> tuple[list[Tensor], list[Tangent | None]]:
    """Return the results of `function(*inputs)` as a flat list, and their tangents, given those of the inputs."""
    forward = ForwardMode()
    variables = list(inputs)
    for i, tangent in enumerate(tangents):
        if tangent:
            variables[i] = fresh_input(inputs[i])
            forward.give_tangent(variables[i], tangent)
    results = trees.leaves(forward.run(lambda: function(*variables)))
    found = list(map(forward.sweep.tangent_of, results))
    return [x.detach() if x.requires_grad and not forward.is_taped else x for x in results], found


def jvp(f: Callable[..., R], primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[R, R]:
    r"""Return `f(*primals)` and its derivative in the direction `tangents`, which is a Jacobian-vector product.

    For an input $x$ with the tangent $v$, the derivative of the output $y$ is:

    $$
    \dot{y}_i = \sum_j \frac{\partial y_i}{\partial x_j} v_j
    $$

    This is forward mode: the derivative is computed along with the values. So the memory does not grow with the number
    of ops, and a compiled `mg.while_loop` needs no `max_steps`. If `f` reads other tensors that need a gradient, such
    as a model's parameters, a tape is kept for those unless you call `jvp` under `mg.no_grad()`.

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
    forward = ForwardMode()
    variables = Variables(primals)

    def start(variable: Tensor, direction: TensorLike) -> None:
        forward.give_tangent(variable, Tangent(as_direction(direction, variable)))

    def derivative_of(out: Tensor) -> Tensor:
        tangent = forward.sweep.tangent_of(out)
        if tangent is None:
            return zeros_like(out, None if out.dtype.kind == "f" else get_default_dtype())
        return tangent.values.copy()  # the tangent itself may be a view, or the caller's own tensor

    trees.map(start, variables.tree, tuple(tangents))
    output, _ = forward.run(lambda: variables.call(f, has_aux=False))
    with using(grad=forward.is_taped):
        derivative = trees.map(derivative_of, output)
    return (output if forward.is_taped else off_the_tape(output)), derivative

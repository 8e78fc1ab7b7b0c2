"""`remat`, short for rematerialisation, which saves memory by computing a block again in the backward pass.

The tape normally keeps every intermediate result until the backward pass. `remat` puts a single node on the tape for
the whole block, which holds only the block's inputs and outputs and a graph of its ops. For `y = exp(sin(x * w))`:

    without remat:   x, w -> multiply -> a -> sin -> b -> exp -> y      a and b are kept
    with remat:      x, w -> remat -> y                                 a and b are freed

When the backward sweep reaches that node, it runs the graph again on a tape of its own, sweeps through that tape, and
drops it. So of many blocks in a row, only one has its intermediate results in memory at a time. It is the graph that
runs again and not the Python, so the random numbers are the same, and buffers are not updated twice.

The graph is made in one of two ways. In eager mode the block really runs, while an `OpLogger` notes its ops on the
side. Under `mg.jit` or `mg.vmap`, the block is traced as a loop of one iteration that saves nothing for its derivative.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.derived_classes import derived_class
from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import TensorFacts
from minigrad.core import (
    Array,
    Attrs,
    Interpreter,
    Primitive,
    Tensor,
    apply,
    current,
    mode,
    no_grad,
    tick,
    trees,
    using,
)
from minigrad.core.slots import array_of, is_weak_scalar, needs_grad, node_of, owner_of, set_weak_scalar
from minigrad.core.trees import Tree
from minigrad.core.wrappers import transformed
from minigrad.graph.evaluation import evaluate
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.transforms.graph_derivatives import pull_back_through
from minigrad.transforms.loop_op import Tensors, copy_before_write, traced_loop

__all__ = ["remat"]

F = TypeVar("F", bound=Callable[..., Any])


def remat(f: F) -> F:
    """Return a version of `f` whose intermediate results are computed again in the backward pass, and not stored.

    This trades time for memory, and is also known as gradient checkpointing. The results and the gradients are those of
    `f`. The second run gets the same random numbers as the first, and buffers change only once. Under `mg.no_grad`,
    `mg.definitions_only` and the debugging tools, `f` simply runs.

    Args:
        f: A function or a module. For a module, the result is a module with the same parameters under the same paths.

    Examples:
        >>> x = mg.tensor(2.0, requires_grad=True)
        >>> mg.remat(lambda x: (x * x).square())(x).backward()[x]
        tensor(32.)
        >>> list(mg.remat(nn.Linear(2, 2)).state_dict())
        ['weight', 'bias']

    References:
        Chen, Xu, Zhang and Guestrin (2016), "Training Deep Nets with Sublinear Memory Cost".
    """
    if not callable(f):
        raise TypeError(f"remat takes a function or a module, not {type(f).__name__}. Write mg.remat(f)(x).")
    if isinstance(f, ModuleBase):
        # The new module is of a subclass whose `__call__` is wrapped, and shares all its attributes with `f`.
        module = object.__new__(derived_class(_members_for, type(f)))
        object.__setattr__(module, "__dict__", f.__dict__)
        return module

    def recomputing(*args: object, **kwargs: object) -> Tree:
        is_traced = not current().values_known or current().is_mapping
        # Any other interpreter than that of an outer `remat` is a debugging tool, which needs to see the whole tape.
        is_debugged = not (is_traced or isinstance(mode.interpreter, OpLogger | None))
        if not (mode.grad and mode.use_kernels) or is_debugged:
            return f(*args, **kwargs)
        leaves: list[object] = []
        structure: Any = None

        def block() -> Tensors:
            nonlocal leaves, structure
            leaves, structure = trees.flatten(f(*args, **kwargs))
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        results = iter(_run_traced(block) if is_traced else _run_eagerly(block))
        new_leaves = [set_weak_scalar(next(results), is_weak_scalar(x)) if isinstance(x, Tensor) else x for x in leaves]
        return trees.unflatten(structure, new_leaves)

    return transformed(recomputing, remat, f)


def _members_for(kind: type) -> dict[str, object]:
    """Return the members of the subclass of the module class `kind` whose calls go through `remat`.

    A pickled module refers to this function by its name.
    """
    return {"__name__": f"Remat{kind.__name__}", "__call__": remat(kind.__call__)}


def _run_traced(block: Callable[[], Tensors]) -> Tensors:
    """Run the block as a loop of one iteration. A loop's derivative computes again whatever the loop has not saved."""
    _, stacks = traced_loop(lambda carried, rows: ([], block()), [], [], 1, saves=False)
    return [stack[0] for stack in stacks]


class OpLogger(Interpreter):
    """An interpreter that lets each op run, and notes it as a `Call` of a graph.

    The graph has no writes. So a tensor is an input of the graph if no noted op has made it, and also if it has been
    written into since it was made.

    Attributes:
        outer: The logger of the `remat` block around this one, if there is one.
        calls: The ops so far.
        inputs: The tensor for each input of the graph.
    """

    observes_derivatives = True

    def __init__(self, outer: OpLogger | None) -> None:
        self.outer = outer
        self.calls: list[Call] = []
        self.inputs: dict[Var, Tensor] = {}
        # For each result, by the `id()` of its array: that array, the tick at which it was made, and its `Var`. The
        # reference is weak so that the array can be freed, and shows whether another array has since taken its id.
        self._results: dict[int, tuple[weakref.ref[Array], int, Var]] = {}
        self._input_vars: dict[Tensor, Var] = {}
        self._written_at: dict[int, int] = {}  # the tick of the latest write, by the id of the memory's owner

    def var_of(self, x: Tensor) -> Var:
        """Return the graph's value for `x`: the result of a noted op, or else an input, which is added if it is new."""
        data = array_of(x)
        result = self._results.get(id(data))
        if result is not None:
            array, made_at, var = result
            is_unchanged = array() is data and self._written_at.get(owner_of(x).id, 0) < made_at
            is_new_leaf = x.requires_grad and node_of(x) is None  # it must be an input to get a gradient of its own
            if is_unchanged and not is_new_leaf:
                return var
        if x not in self._input_vars:
            var = Var(x.shape, x.dtype, x.device)
            self._input_vars[x] = var
            self.inputs[var] = x
        return self._input_vars[x]

    def note(
        self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor | Sequence[Tensor]
    ) -> None:
        """Add an op that has run, and has given `out`, to the graph."""
        results = [out] if isinstance(out, Tensor) else out
        outputs = [Var(x.shape, x.dtype, attrs["device"] if primitive is TRANSFER else x.device) for x in results]
        call = Call(primitive, list(map(self.var_of, inputs)), attrs, outputs)
        call.is_taped = any(map(needs_grad, results))
        call.scalars = list(map(is_weak_scalar, inputs))
        self.calls.append(call)
        for x, var in zip(results, call.outputs):
            self._results[id(array_of(x))] = weakref.ref(array_of(x)), tick(), var

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        out = apply(primitive, *inputs, **attrs)
        # If the block copies an input off the tape, that input may well be about to change. Such a copy is not noted,
        # so it becomes an input itself, and is kept until the backward pass.
        is_snapshot = primitive is COPY and not out.requires_grad and self.var_of(inputs[0]) in self.inputs
        if not is_snapshot:
            self.note(primitive, inputs, attrs, out)
        return out

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        self._written_at[owner_of(target).id] = tick()
        self.copy_written_inputs()
        # Pass the write on to the logger of the block around this one, or else to the rest of the interpreter stack.
        (self.outer or self.rest).write(target, values, indices)

    def copy_written_inputs(self) -> None:
        """Replace each input that the block writes into by a copy, to keep the values that the ops so far have seen."""
        written = [x for x in self._input_vars if owner_of(x).id in self._written_at]
        for x in written:
            with using(interpreter=None, grad=True):
                self.inputs[self._input_vars.pop(x)] = copy_before_write(x)


def _run_eagerly(block: Callable[[], Tensors]) -> Tensors:
    """Run the block, and return its results with a single `REMAT` node in place of the tape that they had."""
    logger = OpLogger(mode.interpreter)
    with using(interpreter=None), logger:
        results = block()
    logger.copy_written_inputs()

    # Only a result that is on the tape, and that the block itself has computed, needs the new node.
    outputs: dict[Tensor, Var] = {}
    for x in results:
        if node_of(owner_of(x)):
            var = logger.var_of(x)
            if var not in logger.inputs:
                outputs[x] = var
    if not outputs:
        return results

    # The graph keeps only the ops and inputs that those results depend on.
    needed = set(outputs.values())
    calls: list[Call] = []
    for call in reversed(logger.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    needed_inputs = {var: x for var, x in logger.inputs.items() if var in needed}
    graph = Graph(list(needed_inputs), {}, calls[::-1], list(outputs.values()))

    # The backward sweep treats the op as a loop, and so hands it each gradient as a `Cotangent`. That also says whether
    # the gradient exists, and which of its zeros hold only at this point (see `autodiff/annotations.py`).
    attrs = {"loop": Loop(graph, carries=0, rows=0, length=1)}
    inputs = tuple(needed_inputs.values())
    new_outputs = _put_on_tape(REMAT, inputs, attrs, list(outputs))
    if logger.outer:
        logger.outer.note(REMAT, inputs, attrs, new_outputs)
    replacements = dict(zip(outputs, new_outputs))
    return [replacements.get(x, x) for x in results]


def _put_on_tape(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs, values: Tensors) -> tuple[Tensor, ...]:
    """Return tensors with the arrays and devices of `values`, recorded on the tape as the results of this op."""
    results = put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, values)))
    for x, value in zip(results, values):
        x.device = value.device
    return results


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> tuple[Tensor, ...]:
    """Run the op from its graph. That happens when the graph of an outer `remat` block is run again."""
    with no_grad():
        values = evaluate(attrs["loop"].body, inputs)
    return _put_on_tape(primitive, inputs, attrs, values)


def _vjp(
    needs: Sequence[bool],
    grads: Sequence[Cotangent | None],
    results: Sequence[Tensor],
    *inputs: Tensor,
    loop: Loop,
    facts: Sequence[TensorFacts],
) -> list[Cotangent | None]:
    """The op's derivative rule (its vector-Jacobian product): run the graph again on the tape, and sweep back."""
    reached = loop.may_get_gradient([g is not None for g in grads])
    wanted = {i: facts[i] for i, var in enumerate(loop.body.inputs) if needs[i] and var in reached}
    seeds = {i: g for i, g in enumerate(grads) if g is not None}
    input_grads = pull_back_through(loop.body, inputs, wanted, seeds)
    return [input_grads.get(i) for i in range(len(inputs))]


REMAT = Primitive("remat", families.OPAQUE, None, _vjp, run=_run, spans_devices=True)

"""`remat`: dropping a block's tape, and making it again for the backward pass.

In eager mode the block really runs, and its ops are noted on the side. Where it is traced anyway, it is a loop of one
turn that saves nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.derived_classes import derived_class
from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import Facts
from minigrad.core import Interpreter, Primitive, Tensor, apply, current, mode, no_grad, tick, trees, using
from minigrad.core.slots import array_of, is_scalar, needs_grad, node_of, owner_of, set_scalar
from minigrad.core.wrappers import transformed
from minigrad.graph.evaluation import evaluate
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.transforms.graph_derivatives import pull_back_through
from minigrad.transforms.loop_op import Tensors, before_writes, traced_loop

__all__ = ["remat"]

F = TypeVar("F", bound=Callable[..., Any])


def remat(f: F) -> F:
    """`f`, but the tape keeps only what goes into it, and the backward pass computes the rest again.

    It gets the same random draws then, and buffers change only once. For a module, the result is a module with
    the same parameters under the same paths.

    >>> x = mg.tensor(2.0, requires_grad=True)
    >>> mg.remat(lambda x: (x * x).square())(x).backward()[x]
    tensor(32.)
    """
    if not callable(f):
        raise TypeError(f"remat takes a function or a module, not {type(f).__name__}. Write mg.remat(f)(x).")
    if isinstance(f, ModuleBase):
        twin = object.__new__(derived_class(_members_for, type(f)))
        object.__setattr__(twin, "__dict__", f.__dict__)
        return twin

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        is_traced = not current().values_known or current().is_mapping
        is_observed = not (is_traced or isinstance(mode.interpreter, _Notes | None))  # debugging tools need the tape
        if not (mode.grad and mode.use_kernels) or is_observed:
            return f(*args, **kwargs)
        returned: list[Any] = []

        def block() -> Tensors:
            returned[:] = trees.flatten(f(*args, **kwargs))
            return [leaf for leaf in returned[0] if isinstance(leaf, Tensor)]

        results = iter(_traced(block) if is_traced else _noted(block))
        leaves = [set_scalar(next(results), is_scalar(x)) if isinstance(x, Tensor) else x for x in returned[0]]
        return trees.unflatten(returned[1], leaves)

    return transformed(recomputing, remat, f)


def _members_for(kind: Any) -> dict[str, Any]:
    """Those of the subclass of `kind` whose calls are recomputed."""
    return {"__name__": f"Remat{kind.__name__}", "__call__": remat(kind.__call__)}


def _traced(block: Callable[[], Tensors]) -> Tensors:
    return [y[0] for y in traced_loop(lambda held, rows: ([], block()), [], [], 1, saves=False)[1]]


class _Notes(Interpreter):
    """Notes the ops as they run. What it did not see being made, or what is written, is an input of its graph."""

    observes_derivatives = True

    def __init__(self, outer: _Notes | None) -> None:
        self.outer, self.calls, self.inputs = outer, list[Call](), dict[Var, Tensor]()
        self._made: dict[int, tuple[weakref.ref[Any], int, Var]] = {}  # by the array's id, with the tick
        self._found: dict[Tensor, Var] = {}
        self._written: dict[int, int] = {}  # the latest tick, by the id of the memory's owner

    def var_of(self, x: Tensor) -> Var:
        array, made_at, var = self._made.get(id(array_of(x)), (None, 0, None))
        is_new_leaf = x.requires_grad and node_of(x) is None
        is_as_made = array and array() is array_of(x) and self._written.get(owner_of(x).id, 0) < made_at
        if var and is_as_made and not is_new_leaf:
            return var
        if x not in self._found:
            self._found[x] = var = Var(x.shape, x.dtype, x.device)
            self.inputs[var] = x
        return self._found[x]

    def note(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any], out: Any) -> None:
        results = [out] if isinstance(out, Tensor) else out
        outputs = [Var(x.shape, x.dtype, attrs["device"] if primitive is TRANSFER else x.device) for x in results]
        call = Call(primitive, list(map(self.var_of, inputs)), attrs, outputs)
        call.is_taped, call.scalars = any(map(needs_grad, results)), list(map(is_scalar, inputs))
        self.calls.append(call)
        for x, var in zip(results, call.outputs):
            self._made[id(array_of(x))] = weakref.ref(array_of(x)), tick(), var

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        out = apply(primitive, *inputs, **attrs)
        # A copy off the tape of something from outside is kept, since the original may well be about to change.
        if primitive is not COPY or out.requires_grad or self.var_of(inputs[0]) not in self.inputs:
            self.note(primitive, inputs, attrs, out)
        return out

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        self._written[owner_of(target).id] = tick()
        self.copy_written()
        (self.outer or self.rest).write(target, values, indices)

    def copy_written(self) -> None:
        """Keep the values that the ops so far have seen."""
        for x in [x for x in self._found if owner_of(x).id in self._written]:
            with using(interpreter=None, grad=True):
                self.inputs[self._found.pop(x)] = before_writes(x)


def _noted(block: Callable[[], Tensors]) -> Tensors:
    notes = _Notes(mode.interpreter)
    with using(interpreter=None), notes:
        results = block()
    notes.copy_written()
    own = {x: var for x in results if node_of(owner_of(x)) and (var := notes.var_of(x)) not in notes.inputs}
    if not own:
        return results
    needed, calls = set(own.values()), list[Call]()
    for call in reversed(notes.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    given = {var: x for var, x in notes.inputs.items() if var in needed}
    graph = Graph(list(given), {}, calls[::-1], list(own.values()))
    attrs, inputs = {"loop": Loop(graph, carries=0, rows=0, length=1)}, tuple(given.values())
    new = _on_tape(REMAT, inputs, attrs, list(own))
    if notes.outer:
        notes.outer.note(REMAT, inputs, attrs, new)
    return [dict(zip(own, new)).get(x, x) for x in results]


def _on_tape(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any], values: Tensors) -> Any:
    results = put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, values)))
    for x, value in zip(results, values):
        x.device = value.device
    return results


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
    with no_grad():
        values = evaluate(attrs["loop"].body, inputs)
    return _on_tape(primitive, inputs, attrs, values)


def _vjp(
    needs: Sequence[bool],
    grads: Sequence[Cotangent | None],
    out: Any,
    *inputs: Tensor,
    loop: Loop,
    facts: Sequence[Facts],
) -> list[Cotangent | None]:
    reached = loop.reaching([g is not None for g in grads])
    wanted = {i: facts[i] for i, var in enumerate(loop.body.inputs) if needs[i] and var in reached}
    found = pull_back_through(loop.body, inputs, wanted, {i: g for i, g in enumerate(grads) if g is not None})
    return [found.get(i) for i in range(len(inputs))]


REMAT = Primitive("remat", families.OPAQUE, None, _vjp, run=_run, spans_devices=True)

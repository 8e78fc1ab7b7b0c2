"""Loops and branches that `mg.jit` compiles as such. In eager mode they are Python's own."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from minigrad.core import Tensor, bool_, current, int64, tick, trees
from minigrad.core.errors import DTypeError, MinigradError, ShapeError
from minigrad.core.slots import is_mapped, is_scalar, owner_of, set_scalar, unmapped
from minigrad.graph.tracing import forbid_writes
from minigrad.guards.loop_bodies import call_body
from minigrad.ops.checks import check_range
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, scalar, settled
from minigrad.transforms.carries import Carry, Flat, snapshot
from minigrad.transforms.loop_op import Tensors, python_loop, traced_loop

__all__ = ["cond", "fori_loop", "scan", "while_loop"]

_MOST_STEPS = 2**63 - 1  # what the counter of a compiled loop can hold


class StepLimitError(MinigradError, RuntimeError):
    """A loop that has taken `max_steps` turns, and would go on."""


def scan(
    f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Returns the last carry, and the stacked `y`.

    Each of the three may be a tree, or `None`. Without `xs`, give a `length`. With `reverse`, the last row comes
    first, and each `y` still stands at its own row.

    >>> mg.scan(lambda total, x: (total + x, total), 0.0, mg.tensor([1.0, 2.0, 3.0]))
    (tensor(6.), tensor([0., 1., 3.]))
    """
    carry, stacks, outputs = Carry("scan", init), Flat(xs), list[Flat]()
    length = _length(xs, stacks, length)
    is_plain = current().values_known and length > 0

    def iteration(held: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        result = call_body(f, carry.around(held), stacks.around(rows))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("The body of scan must return a pair: (carry, y). With nothing to stack, y is None.")
        if not (outputs and is_plain):
            outputs[:] = [Flat(result[1])]
        ys = outputs[0].matching(result[1], "The body of scan must return a y that is nested alike in every turn.")
        return carry.next(held, result[0]), list(map(snapshot, ys))

    held, ys = (python_loop if is_plain else traced_loop)(
        iteration, carry.tensors, stacks.tensors, length, bool(reverse)
    )
    return carry.last(held), outputs[0].around(ys)


def _length(xs: Any, stacks: Flat, length: int | None) -> int:
    if len(trees.leaves(xs)) > len(stacks.tensors) or not all(x.ndim for x in stacks.tensors):
        raise ShapeError(
            "scan takes one row of each leaf of xs in each turn, but a leaf has no rows.",
            "A list is a tree here: make it one tensor with mg.tensor or mg.stack. For a range, use mg.arange.",
        )
    lengths = [len(x) for x in stacks.tensors] + ([] if length is None else [_whole("scan's length", length)])
    if not lengths:
        raise TypeError("scan needs xs or a length.")
    if len(set(lengths)) > 1:
        raise ShapeError(f"scan needs one length for all of xs, and for length=, but got {lengths}.")
    return lengths[0]


def _whole(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if (number := operator.index(value)) < 0:
        raise ValueError(f"{name} cannot be negative, but is {number}.")
    return number


def fori_loop(lower: TensorLike, upper: TensorLike, body: Callable[[Tensor, Any], Any], init: Any) -> Any:
    """Run `value = body(i, value)` for each `i` in `range(lower, upper)`. `i` is a tensor that acts as an int.

    If a bound is a tensor, this is a `while_loop` with no `max_steps`.

    >>> mg.fori_loop(1, 5, lambda i, product: product * i, 1)
    tensor(24)
    """
    lower, upper = settled(lower), settled(upper)
    for bound in (lower, upper):
        x: Any = bound if isinstance(bound, (Tensor, Proxy)) else as_tensor(bound)
        if x.shape or x.dtype.kind not in "iu":
            raise DTypeError(f"The bounds of fori_loop must be integers, but one is {bound!r}.")
    carry = Carry("fori_loop", init)
    held = [scalar(lower, int64), *carry.tensors]

    def advance(held: Tensors) -> Tensors:
        i, *value = held
        return [i + 1, *carry.next(value, call_body(body, i, carry.around(value)))]

    if isinstance(lower, (Tensor, Proxy)) or isinstance(upper, (Tensor, Proxy)):
        end = scalar(upper, int64)
        held = _repeat(lambda held: held[0] < end, advance, held, None)
    elif (length := int(upper) - int(lower)) > 0:
        loop = python_loop if current().values_known else traced_loop
        held, _ = loop(lambda held, _: (advance(held), []), held, [], length, False)
    return carry.last(held[1:])


def _truth(name: str, value: Any) -> Tensor:
    x = as_tensor(value)
    if x.size != 1:
        raise ShapeError(
            f"The condition of {name} must be one value, but has shape {x.shape}.",
            "Reduce it with .any() or .all(), or choose for each element with mg.where.",
        )
    return x.reshape(()).astype(bool_)


def _is_known(truth: Tensor) -> bool:
    return current().values_known and not is_mapped(truth)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int | None = None) -> Any:
    """Run `value = body(value)` for as long as `cond(value)` holds. To need more than `max_steps` turns raises.

    It is differentiable; under `mg.jit`, that takes a `max_steps`, and memory for so many turns.

    >>> mg.while_loop(lambda x: x < 100, lambda x: x * 2, mg.tensor(3.0))
    tensor(192.)
    """
    carry, limit = Carry("while_loop", init), None
    if max_steps is not None:
        limit = min(_whole("max_steps", max_steps), _MOST_STEPS)

    def advance(held: Tensors) -> Tensors:
        return carry.next(held, call_body(body, carry.around(held)))

    def test(held: Tensors) -> Tensor:
        return _truth("while_loop", call_body(cond, carry.around(held)))

    return carry.last(_repeat(test, advance, carry.tensors, limit))


def _repeat(
    test: Callable[[Tensors], Tensor], advance: Callable[[Tensors], Tensors], first: Tensors, limit: int | None
) -> Tensors:
    def iteration(held: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        return [set_scalar(test(new := advance(held[1:])), False), *new], []

    def too_long(value: object) -> Exception:
        return StepLimitError(
            f"while_loop has taken max_steps={limit} iterations, and its condition still holds.",
            "Raise max_steps, or count the turns in the carry and end the loop by the condition.",
        )

    held, iterations = [set_scalar(test(first), False), *first], 0
    if not current().values_known:
        held, _ = traced_loop(iteration, held, [], limit, stops=True)
    while current().values_known and iterations != limit and _holds_for_any(held[0]):
        # Under `vmap`, a turn is one op, which leaves out the examples that have stopped.
        held, _ = iteration(held, []) if _is_known(held[0]) else traced_loop(iteration, held, [], 1, stops=True)
        iterations += 1
    if limit is not None:
        check_range(held[0].astype(int64), 0, 0, too_long)
    return held[1:]


def _holds_for_any(truth: Tensor) -> bool:
    return bool(unmapped(truth).numpy().any())


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. Only that one runs, effects and all.

    Under `mg.jit` both are recorded, and must return tensors of the same shapes and dtypes, nested alike.

    >>> mg.cond(mg.tensor(-4.0) > 0, mg.sqrt, mg.abs, mg.tensor(-4.0))
    tensor(4.)
    """
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond takes two functions. To choose between two values, write mg.where(pred, a, b).")
    truth, started_at = _truth("cond", pred := settled(pred)), tick()

    def call(f: Callable[..., Any]) -> Any:
        """With containers of its own, which it may change."""
        return call_body(f, *trees.map(lambda leaf: leaf, operands, is_leaf=trees.is_settings))

    if (is_static := not isinstance(pred, (Tensor, Proxy))) or _is_known(truth):
        result = Flat((true_fn if (pred if is_static else truth) else false_fn)(*operands))
        return result.around(result.tensors)

    returned: list[Any] = [None, None]

    def branch(side: int, f: Callable[..., Any], is_taken: Tensor) -> Tensors:
        """A loop of one turn, or of none."""

        def iteration(held: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            result = call(f)
            context = "The branches of cond must return trees that are nested alike; if only effects matter, None."
            returned[side] = returned[0].matching(result, context) if side else Flat(result)
            return [~held[0]], returned[1] if side else returned[0].tensors

        return [y[0] for y in traced_loop(iteration, [is_taken], [], 1, stops=True)[1]]

    pairs, chosen = zip(branch(0, true_fn, truth), branch(1, false_fn, ~truth)), []
    for i, (a, b, (if_true, if_false)) in enumerate(zip(returned[0].tensors, returned[1], pairs)):
        problem = "In cond, the result{} has {} in the true branch and {} in the false one."
        returned[0].refuse_misfit(i, a, b, problem, "Compiled code needs the same from both.")
        device = (b if is_scalar(a) else a).device
        sides = [set_scalar(x.to(device), is_scalar(like)) for x, like in ((if_true, a), (if_false, b))]
        chosen.append(a if a is b else where(set_scalar(truth.to(device).copy(), True), *sides))
        if a is not b and min(owner_of(a).id, owner_of(b).id) < started_at:
            forbid_writes(chosen[-1])
    return returned[0].around(chosen)

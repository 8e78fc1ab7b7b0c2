"""`scan`, `fori_loop`, `while_loop` and `cond`: loops and branches that stay loops and branches when they are compiled.

`mg.jit` unrolls a Python loop, and cannot trace an `if` on a tensor. Each function here therefore has two ways to run.
In eager mode, where the values of tensors are known, it is an ordinary Python loop or branch. While it is being traced,
it calls `traced_loop` in `loop_op.py`, which turns one iteration into a graph inside a single op.

The **carry** is what each iteration hands to the next. The user's functions see it as a tree (a nested value), and
`carries.py` converts that to and from the flat lists of tensors that are used here. A `while_loop` keeps its condition
as one more carry, in first place, and `stops=True` tells `traced_loop` to end as soon as that first carry is false. A
`cond` is two loops that each take one iteration or none.

A `Proxy` is what a jitted function gets in place of a number or an array argument. `concrete` replaces the proxy of an
int by the int itself. `is_weak_scalar` and `set_weak_scalar` read and set a flag that makes a tensor act as a Python
number, so that it takes the dtype of the tensors that it meets.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from minigrad.core import Tensor, bool_, current, float64, int64, tick, trees
from minigrad.core.errors import DTypeError, MinigradError, ShapeError
from minigrad.core.slots import is_mapped, is_weak_scalar, owner_of, set_weak_scalar, unmapped
from minigrad.core.trees import Tree
from minigrad.graph.tracing import forbid_writes
from minigrad.guards.loop_bodies import call_body
from minigrad.ops.checks import check_range
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, concrete, scalar
from minigrad.ops.unrounding import rounded
from minigrad.transforms.carries import Carry, FlatTree, snapshot
from minigrad.transforms.loop_op import Tensors, python_loop, traced_loop

__all__ = ["cond", "fori_loop", "scan", "while_loop"]

_MOST_ITERATIONS = 2**63 - 1  # the largest number that the int64 counter of a compiled loop can hold


class StepLimitError(MinigradError, RuntimeError):
    """Raised when a `while_loop` has taken `max_steps` iterations, and its condition still holds."""


def scan(
    f: Callable[[Tree, Tree], Tree], init: Tree, xs: Tree = None, length: int | None = None, reverse: bool = False
) -> tuple[Tree, Tree]:
    """Loop over the rows of `xs`, handing a carry from each iteration to the next, and stack the outputs.

    It computes the same as this Python, but `mg.jit` compiles the body once instead of unrolling the loop:

        carry, ys = init, []
        for x in xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, mg.stack(ys)

    The carry, `xs` and `y` may each be a tensor, a tree of tensors, or `None`.

    Args:
        f: The body, which takes `(carry, x)` and returns `(next carry, y)`.
        init: The first carry. A Python number in it takes the dtype of the tensors that it meets.
        xs: The values to loop over, along their first axis.
        length: The number of iterations. It is needed only if there is no `xs`.
        reverse: Whether to go from the last row to the first. Each `y` is still stored in the row of its own `x`.

    Returns:
        `(last carry, ys)`.

    Shapes:
        - The carry: any, but each leaf must keep its shape, dtype and device.
        - `xs`: `(length, ...)` for each leaf, where `f` gets `(...)`.
        - `ys`: `(length, ...)` for each leaf, where `f` returns `(...)`.

    Examples:
        A sum, with the total so far before each element:

        >>> mg.scan(lambda total, x: (total + x, total), 0.0, mg.tensor([1.0, 2.0, 3.0]))
        (tensor(6.), tensor([0., 1., 3.]))
    """
    carry = Carry("scan", init)
    stacks = FlatTree(xs)
    length = _scan_length(xs, stacks, length)
    # With no iterations, the body is traced even in eager mode, to find the shapes of the empty outputs.
    is_eager = current().values_known and length > 0
    y_tree: FlatTree | None = None  # the nesting of `y`: that of the first iteration, or of the latest trace
    y_is_scalar: list[bool] = []

    def iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal y_tree, y_is_scalar
        result = call_body(f, carry.unflatten(carried), stacks.unflatten(rows))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("The body of scan must return a pair: (carry, y). With nothing to stack, y is None.")
        next_carry, y = result
        if y_tree is None or not is_eager:
            y_tree = FlatTree(y)
        ys = y_tree.flatten_alike(y, "The body of scan must return a y that is nested alike in every iteration.")
        y_is_scalar = [is_weak_scalar(y) and y.dtype is float64 for y in ys]
        # A later iteration may write into a tensor that is in `y`, so `snapshot` keeps the values that it has now.
        return carry.next(carried, next_carry), list(map(snapshot, ys))

    run_loop = python_loop if is_eager else traced_loop
    last, ys = run_loop(iteration, carry.tensors, stacks.tensors, length, bool(reverse))
    assert y_tree is not None  # the body has run or been traced
    if carry.has_unrounded:  # that must not turn a float32 program's outputs into float64
        ys = [rounded(y) if is_scalar and y.dtype is float64 else y for y, is_scalar in zip(ys, y_is_scalar)]
    return carry.result(last), y_tree.unflatten(ys)


def _scan_length(xs: Tree, stacks: FlatTree, length: int | None) -> int:
    """Return the number of iterations, on which all the leaves of `xs` and any `length` must agree."""
    if len(trees.leaves(xs)) > len(stacks.tensors) or not all(x.ndim for x in stacks.tensors):
        raise ShapeError(
            "scan takes one row of each leaf of xs in each iteration, but a leaf has no rows.",
            "A list is a tree here: make it one tensor with mg.tensor or mg.stack. For a range, use mg.arange.",
        )
    lengths = [len(x) for x in stacks.tensors]
    if length is not None:
        lengths.append(_as_count("scan's length", length))
    if not lengths:
        raise TypeError("scan needs xs or a length.")
    if len(set(lengths)) > 1:
        raise ShapeError(f"scan needs one length for all of xs, and for length=, but got {lengths}.")
    return lengths[0]


def _as_count(name: str, value: int) -> int:
    """Return `value` as an int that is not negative. `name` is the argument's, for errors."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    count = operator.index(value)
    if count < 0:
        raise ValueError(f"{name} cannot be negative, but is {count}.")
    return count


def fori_loop(lower: TensorLike, upper: TensorLike, body: Callable[[Tensor, Tree], Tree], init: Tree) -> Tree:
    """Run `value = body(i, value)` for each `i` in `range(lower, upper)`, and return the last value.

    `mg.jit` compiles the body once instead of unrolling the loop. If a bound is a tensor, this is a `mg.while_loop`
    with no `max_steps`, so it can be differentiated only in eager mode.

    Args:
        lower: The first `i`: an integer, or a 0-d integer tensor.
        upper: The integer at which the loop ends. The body does not run for it.
        body: Takes `(i, value)` and returns the next value. `i` is a tensor that acts as an int: it can index a tensor,
            but not a list.
        init: The first value: a number, a tensor or a tree.

    Shapes:
        - The value: any, but each leaf must keep its shape, dtype and device.

    Examples:
        >>> mg.fori_loop(1, 5, lambda i, product: product * i, 1)
        tensor(24)
    """
    lower, upper = concrete(lower), concrete(upper)
    for bound in (lower, upper):
        x: Any = bound if isinstance(bound, (Tensor, Proxy)) else as_tensor(bound)
        if x.shape or x.dtype.kind not in "iu":
            raise DTypeError(f"The bounds of fori_loop must be integers, but one is {bound!r}.")
    carry = Carry("fori_loop", init)
    carried = [scalar(lower, int64), *carry.tensors]  # `i` is carried in front of the user's value

    def advance(carried: Tensors) -> Tensors:
        i, *value = carried
        return [i + 1, *carry.next(value, call_body(body, i, carry.unflatten(value)))]

    if isinstance(lower, (Tensor, Proxy)) or isinstance(upper, (Tensor, Proxy)):
        end = scalar(upper, int64)
        carried = _repeat_while(lambda carried: carried[0] < end, advance, carried, None)
    else:
        length = int(upper) - int(lower)
        if length > 0:
            run_loop = python_loop if current().values_known else traced_loop
            carried, _ = run_loop(lambda carried, rows: (advance(carried), []), carried, [], length, False)
    return carry.result(carried[1:])


def _as_condition(name: str, value: TensorLike) -> Tensor:
    """Return `value` as a 0-d bool tensor. `name` is that of the calling function, for errors."""
    x = as_tensor(value)
    if x.size != 1:
        raise ShapeError(
            f"The condition of {name} must be one value, but has shape {x.shape}.",
            "Reduce it with .any() or .all(), or choose for each element with mg.where.",
        )
    return x.reshape(()).astype(bool_)


def _can_branch_on(condition: Tensor) -> bool:
    """Return whether the condition has one value that Python can read: it is neither traced nor mapped by `vmap`."""
    return current().values_known and not is_mapped(condition)


def while_loop(
    cond: Callable[[Tree], TensorLike], body: Callable[[Tree], Tree], init: Tree, max_steps: int | None = None
) -> Tree:
    """Run `value = body(value)` for as long as `cond(value)` holds, and return the last value.

    Unlike Python's `while`, it works under `mg.jit` and `mg.vmap`. It is differentiable. Under `mg.jit` the derivative
    needs a `max_steps`, and sets memory aside for that many iterations.

    Args:
        cond: Takes the value, and returns whether to go on.
        body: Takes the value, and returns the next one.
        init: The first value: a number, a tensor or a tree.
        max_steps: The largest number of iterations. If `cond` still holds after so many, the loop raises a
            `RuntimeError`.

    Shapes:
        - The value: any, but each leaf must keep its shape, dtype and device.
        - The result of `cond`: one element.

    Examples:
        >>> mg.while_loop(lambda x: x < 100, lambda x: x * 2, mg.tensor(3.0))
        tensor(192.)
    """
    carry = Carry("while_loop", init)
    limit = None if max_steps is None else min(_as_count("max_steps", max_steps), _MOST_ITERATIONS)

    def advance(carried: Tensors) -> Tensors:
        return carry.next(carried, call_body(body, carry.unflatten(carried)))

    def test(carried: Tensors) -> Tensor:
        return _as_condition("while_loop", call_body(cond, carry.unflatten(carried)))

    return carry.result(_repeat_while(test, advance, carry.tensors, limit))


def _repeat_while(
    test: Callable[[Tensors], Tensor], advance: Callable[[Tensors], Tensors], first: Tensors, limit: int | None
) -> Tensors:
    """Do what `while_loop` does, on flat lists of tensors. The result of `test` is carried in front of the others."""

    def iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        values = advance(carried[1:])
        return [set_weak_scalar(test(values), False), *values], []

    def limit_error(value: object) -> Exception:
        return StepLimitError(
            f"while_loop has taken max_steps={limit} iterations, and its condition still holds.",
            "Raise max_steps, or count the iterations in the carry and end the loop by the condition.",
        )

    carried = [set_weak_scalar(test(first), False), *first]
    if current().values_known:
        count = 0
        while count != limit and _holds_for_any_example(carried[0]):
            if _can_branch_on(carried[0]):
                carried, _ = iteration(carried, [])
            else:
                # Under `vmap`, each iteration is a loop op, whose batching rule leaves stopped examples as they are.
                carried, _ = traced_loop(iteration, carried, [], 1, stops=True)
            count += 1
    else:
        carried, _ = traced_loop(iteration, carried, [], limit, stops=True)
    if limit is not None:
        check_range(carried[0].astype(int64), 0, 0, limit_error)  # the condition must have become false
    return carried[1:]


def _holds_for_any_example(condition: Tensor) -> bool:
    return bool(unmapped(condition).numpy().any())


def cond(pred: TensorLike, true_fn: Callable[..., Tree], false_fn: Callable[..., Tree], *operands: Tree) -> Tree:
    """Return `true_fn(*operands)` if `pred` holds, and else `false_fn(*operands)`.

    Unlike Python's `if`, it works under `mg.jit` and `mg.vmap`. Unlike with `mg.where`, only the chosen branch is
    computed, and only its writes take effect. Under `mg.jit` both branches are traced, and the choice is made in each
    call.

    Args:
        pred: The condition: a bool, or a tensor with one element.
        true_fn: The function to call if it holds.
        false_fn: The function to call if it does not.
        *operands: The arguments for either function.

    Shapes:
        - The result: any tree. Under `mg.jit` or `mg.vmap`, the two branches must return trees that are nested alike,
          with the same shapes, dtypes and devices.

    Examples:
        >>> x = mg.tensor(-4.0)
        >>> mg.cond(x > 0, mg.sqrt, mg.abs, x)
        tensor(4.)
    """
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond takes two functions. To choose between two values, write mg.where(pred, a, b).")
    pred = concrete(pred)
    condition = _as_condition("cond", pred)
    started_at = tick()
    if not isinstance(pred, (Tensor, Proxy)):
        chosen_fn = true_fn if pred else false_fn
    elif _can_branch_on(condition):
        chosen_fn = true_fn if condition else false_fn
    else:
        return _traced_cond(condition, true_fn, false_fn, operands, started_at)
    result = FlatTree(chosen_fn(*operands))
    return result.unflatten(result.tensors)


def _traced_cond(
    condition: Tensor,
    true_fn: Callable[..., Tree],
    false_fn: Callable[..., Tree],
    operands: tuple[Tree, ...],
    started_at: int,
) -> Tree:
    """Trace each branch as a loop of one iteration or none, and choose between their results with `where`.

    A tensor whose id is below `started_at` existed before the `cond`.
    """
    # What the branches returned when they were traced. Those tensors have no values outside the loops.
    true_tree: FlatTree
    false_tensors: Tensors = []

    def call_branch(f: Callable[..., Tree]) -> Tree:
        """Call `f` on its own copies of the operands' lists and dicts, so that it may change them."""
        # An object of the user's own class that holds no arrays, such as a config, is passed on as it is.
        copies = trees.map(lambda leaf: leaf, operands, is_leaf=trees.is_settings)
        return call_body(f, *copies)

    def true_branch() -> Tensors:
        nonlocal true_tree
        true_tree = FlatTree(call_branch(true_fn))
        return true_tree.tensors

    def false_branch() -> Tensors:
        nonlocal false_tensors
        requirement = "The branches of cond must return trees that are nested alike; if only effects matter, None."
        false_tensors = true_tree.flatten_alike(call_branch(false_fn), requirement)
        return false_tensors

    true_results = _run_if(condition, true_branch)
    false_results = _run_if(~condition, false_branch)
    chosen = []
    for i, (a, b, if_true, if_false) in enumerate(zip(true_tree.tensors, false_tensors, true_results, false_results)):
        template = "In cond, the result{} has {} in the true branch and {} in the false one."
        true_tree.check_same_type(i, a, b, template, "Compiled code needs the same from both.")
        device = b.device if is_weak_scalar(a) else a.device
        if_true = set_weak_scalar(if_true.to(device), is_weak_scalar(a))
        if_false = set_weak_scalar(if_false.to(device), is_weak_scalar(b))
        if a is b:  # both branches pass on the same tensor from outside
            chosen.append(a)
            continue
        chosen.append(where(set_weak_scalar(condition.to(device).copy(), True), if_true, if_false))
        if min(owner_of(a).id, owner_of(b).id) < started_at:
            # Eager mode could return an existing tensor here. A write into our copy would not reach that tensor.
            forbid_writes(chosen[-1])
    return true_tree.unflatten(chosen)


def _run_if(condition: Tensor, branch: Callable[[], Tensors]) -> Tensors:
    """Trace `branch` as a loop that runs once if `condition` holds. If it does not, the results mean nothing."""

    def iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        results = branch()
        return [~carried[0]], results

    _, stacks = traced_loop(iteration, [condition], [], 1, stops=True)
    return [stack[0] for stack in stacks]

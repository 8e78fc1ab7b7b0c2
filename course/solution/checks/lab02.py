"""The checks of lab 2."""

from contextlib import suppress

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, is_close, require, trying
from checks.derivatives import constant, data_of, tensor
from engine.elementwise import SUBTRACT
from engine.tensors import Node, Tensor, apply, mode, no_grad, tape
from milestones import lab02


def check_2_1(rng: Generator) -> None:
    values = rng.normal(size=3)
    x, y = Tensor(values), Tensor([1, 2], requires_grad=True, device="cpu:1")
    for name in ("id", "data", "requires_grad", "device", "node"):
        require(hasattr(x, name), f"A new tensor has no attribute `{name}`.", f"`self.{name}` is never set.")

    ids = [x.id, y.id, *(Tensor(0.0).id for _ in range(20))]
    require(all(isinstance(id, int) for id in ids), f"A tensor's id is {x.id!r}.", "call the function: `tick()`.")
    hint = "take each id from `tick()`. Python's own `id()` is an address, which is used again after an object is gone."
    require(ids == sorted(set(ids)), "A new tensor's id is not larger than every older id.", hint)

    hint = "convert the data with `np.array(data, dtype=np.float64)`."
    require(isinstance(y.data, np.ndarray), f"`Tensor([1, 2]).data` is a {type(y.data).__name__}.", hint)
    require(y.data.dtype == np.float64, f"`Tensor([1, 2]).data` has the dtype {y.data.dtype}.", hint)
    expect("The tensor's data", x.data, values, hint)
    expect("The data of Tensor(2.5)", Tensor(2.5).data, 2.5, hint)
    hint = "`np.asarray` makes no copy, but `np.array` does."
    require(not np.shares_memory(x.data, values), "Changing the array afterwards would change the tensor.", hint)

    settings = (x.requires_grad, x.device, y.requires_grad, y.device)
    problem = "A tensor does not keep the `requires_grad` and the `device` that it was given."
    require(settings == (False, "cpu:0", True, "cpu:1"), problem, "store both arguments as they are.")
    require(y.node is None, "A new tensor has a node.", "no op has made it, so its node is None.")


def check_2_2(rng: Generator) -> None:
    a, b = rng.normal(size=(2, 3))
    hint = "`primitive.forward` takes the inputs' `.data`, one argument each, and then `**attrs`."
    for needs in [(True, True), (True, False), (False, True), (False, False)]:
        x, y = Tensor(a, needs[0], "cpu:1"), Tensor(b, needs[1], "cpu:1")
        with trying("Computing x - y", hint):
            out = apply(SUBTRACT, x, y)
        require(isinstance(out, Tensor), f"apply returns {type(out).__name__}.", "return the result as a Tensor.")
        expect("x - y", out.data, a - b, hint)
        problem = f"The inputs are on cpu:1, but the result is on {out.device}."
        require(out.device == "cpu:1", problem, "give the result the device of its inputs.")

        problem = f"For inputs with requires_grad={needs}, the result has requires_grad={out.requires_grad}."
        advice = "the result requires a gradient if *any* of its inputs does, and only then."
        require(out.requires_grad == any(needs), problem, advice)
        problem = f"For inputs with requires_grad={needs}, the result has {'a' if out.node else 'no'} node."
        require((out.node is not None) == any(needs), problem, "the result needs a node just if it needs a gradient.")

    x = tensor(a)
    with trying("Computing x ** 3, whose exponent is in `attrs`", hint):
        cube = x**3
    expect("x ** 3", data_of("x ** 3", cube), a**3, hint)
    require(cube.node and cube.node.attrs == {"exponent": 3}, "The node of x ** 3 has no exponent.", "store `attrs`.")

    with trying("Computing 2 - x", "use `inputs`, in which the numbers have become tensors, and not `operands`."):
        node = (2 - x).node
    hint = "make `Node(primitive, inputs, attrs)`, with all the tensors of `inputs` in their order."
    require(isinstance(node, Node) and node.primitive is SUBTRACT, "The node of 2 - x does not name its op.", hint)
    assert node is not None
    has_inputs = len(node.inputs) == 2 and isinstance(node.inputs[0], Tensor) and node.inputs[1] is x
    require(has_inputs, "The node of 2 - x does not hold the two input tensors.", hint)

    mode.grad = False
    out = x * x
    mode.grad = True
    problem = "An op is recorded although `mode.grad` is False."
    require(out.node is None and not out.requires_grad, problem, "apply does not test `mode.grad`.")


def check_2_3(rng: Generator) -> None:
    with trying("Entering `with no_grad():`", "the function needs one `yield`, at which the block runs."), no_grad():
        require(not mode.grad, "`mode.grad` is True inside no_grad().", "set it to False before the `yield`.")
    require(mode.grad, "`mode.grad` is still False after no_grad().", "put it back after the `yield`.")

    with no_grad():
        with no_grad():
            pass
        problem = "After an inner no_grad() has ended, the outer one records ops again."
        require(not mode.grad, problem, "it sets `mode.grad` to True at the end. Restore the earlier value instead.")

    with suppress(ZeroDivisionError):
        with no_grad():
            raise ZeroDivisionError
        require(False, "An error inside no_grad() is swallowed.", "use `finally`, and not `except`.")
    problem = "After an error inside no_grad(), `mode.grad` stays False."
    require(mode.grad, problem, "put the `yield` in a `try`, and restore the value under `finally`.")


def expect_tape(what: str, results: list[Tensor], right: list[Tensor]) -> None:
    with trying(f"Reading the tape of {what}", "a leaf's node is None, so it has no inputs to follow."):
        found = tape(*results)
    is_list = isinstance(found, list) and all(isinstance(x, Tensor) for x in found)
    require(is_list, f"The tape of {what} is not a list of tensors.", "return the tensors, and not their ids or nodes.")
    ids, right_ids = [x.id for x in found], [x.id for x in right]
    problem = f"The tape of {what} has the ids {ids}, but should have {right_ids}."
    require(
        len(ids) == len(set(ids)), problem, "a tensor that is used twice is listed twice. Keep the ids you've seen."
    )
    require(set(ids) == set(right_ids), problem, "list every result, and every input of a listed tensor, leaves too.")
    require(ids == right_ids, problem, "sort the tensors by id, with the smallest first.")


def check_2_4(rng: Generator) -> None:
    a, b, k = tensor(rng.normal()), tensor(rng.normal()), constant(rng.normal())
    c = b * a
    unused = a + b
    d = c - k
    e = c * d
    expect_tape("a leaf", [a], [a])
    expect_tape("e, where c = b * a, d = c - k and e = c * d,", [e], [a, b, k, c, d, e])
    expect_tape("two results", [unused, c], [a, b, c, unused])

    # There are 2**60 paths through this tape, so a walk must not follow each of them.
    doubled = a
    for _ in range(60):
        doubled = doubled + doubled
    problem = "The tape of 60 doublings does not have 61 tensors."
    require(len(tape(doubled)) == 61, problem, "list each tensor once, and follow all of its inputs.")
    chain = a
    for _ in range(3000):
        chain = chain + b
    hint = "recursion stops at a depth of about 1,000. Keep a list of tensors to visit, and use a `while` loop."
    with trying("Reading a tape of 3,000 ops", hint):
        require(len(tape(chain)) == 3002, "The tape of 3,000 additions does not have 3,002 tensors.", hint)


def check_2_5(rng: Generator) -> None:
    replayed, direct = lab02.run(rng)
    problem = f"Replaying the tape gives {replayed:.6g}, but the function gives {direct:.6g}."
    require(is_close(replayed, direct), problem, "a node or the tape's order is wrong.")

"""The checks of lab 10. The right answers come from calculus and from NumPy."""

import re
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, is_close, require, trying
from checks.derivatives import constant, data_of, data_on_device, replay, tensor
from engine import compiler
from engine.tensors import Tensor
from engine.transforms import grad, hessian_vector_product
from milestones import lab10


def fourth_power(x: Tensor) -> Tensor:
    return (x**4).sum()


def check_10_1(rng: Generator) -> None:
    x = rng.uniform(0.5, 2)
    hint = "f needs a new tensor with the values of x, which requires a gradient and is on the device of x."
    for argument in (constant(x), tensor(x)):
        needed = argument.requires_grad
        what = f"For an x with requires_grad={needed}, the gradient of x**4"
        with trying(what, hint):
            expect(what, data_on_device(what, grad(fourth_power)(argument)), 4 * x**3, hint)
        require(argument.requires_grad == needed, "grad has changed its argument's `requires_grad`.", hint)

    hint = (
        "the first gradient must be on x's tape. Call `sweep`, not `backward`, and do not rebuild x from its `.data`."
    )
    with trying("Taking the second derivative of x**4", hint):
        expect("The second derivative of x**4", grad(grad(fourth_power))(constant(x)).data, 12 * x**2, hint)
        expect("The third derivative of x**4", grad(grad(grad(fourth_power)))(constant(x)).data, 24 * x, hint)
        curvature = grad(grad(lambda x: x.relu() ** 3))(constant(x))
        expect("The second derivative of relu(x)**3", curvature.data, 6 * x, hint)

    hint = "a result that does not depend on x leaves no entry in the map. Return zeros in the shape of x."
    with trying("Taking the gradient of a constant function", hint):
        result = grad(lambda x: constant(3.0))(constant(np.ones(3)))
        expect("The gradient of a constant function", data_on_device("That gradient", result), np.zeros(3), hint)

    outer = tensor(x)
    hint = "f's use of x from outside is counted too. Give f the new tensor `x * 1`, and read that one's gradient."
    what = "At y = x, the gradient of `lambda y: x * y`"
    expect(what, grad(lambda y: outer * y)(outer).data, x, hint, {hint: 2 * x})


def check_10_2(rng: Generator) -> None:
    (x, v), matrix = rng.normal(size=(2, 3)), rng.normal(size=(3, 3))

    def f(x: Tensor) -> Tensor:
        return (x**3).sum() + (x.reshape((3, 1)) * matrix * x).sum()

    hessian = np.diag(6 * x) + matrix + matrix.T
    suspects = {
        "that is the first gradient times v. Differentiate their dot product again.": (
            (3 * x**2 + (matrix + matrix.T) @ x) * v
        ),
        "v must multiply the first gradient before that is summed.": hessian.sum(0) * v,
        "v is not used.": hessian.sum(0),
        "the inner gradient is taken at x, and not at the argument of the function that is differentiated.": 0 * x,
    }
    hint = "the result is the gradient of the function `lambda point: (grad(f)(point) * v).sum()`."
    with trying("Calling hessian_vector_product", hint):
        result = hessian_vector_product(f, constant(x), v)
    expect("The Hessian-vector product", data_of("The product", result), hessian @ v, hint, suspects)


def check_10_3(rng: Generator) -> None:
    calls = []

    def step(w: Tensor, x: Tensor, unused: Tensor) -> list[Tensor]:
        require(isinstance(w, Tensor), "The step is not given tensors.", "make a Tensor from each example.")
        calls.append((w, x, unused))
        return [(w * x).tanh(), x * 2]

    examples, others = rng.normal(size=(2, 3, 4))
    with trying("Tracing a step of three arguments", "pass the tensors as separate arguments: `step(*inputs)`."):
        traced = compiler.trace(step, list(examples))
    require(isinstance(traced, compiler.Trace), f"trace returns {type(traced).__name__}.", "return a `Trace`.")
    require(len(calls) == 1, f"The step was called {len(calls)} times.", "call it once, and keep its results.")
    require(list(traced.inputs) == list(calls[0]), "`inputs` is wrong.", "it holds the tensors that the step got.")
    require(len(traced.outputs) == 2, "`outputs` is wrong.", "it holds the tensors that the step returned.")

    new_values = {x.id: values for x, values in zip(traced.inputs, others)}
    hint = "an op is recorded only if an input requires a gradient, so give every input requires_grad=True."
    for out, right in zip(traced.outputs, [np.tanh(others[0] * others[1]), others[1] * 2]):
        require(is_close(replay(out, new_values), right), "The trace does not record all the step's ops.", hint)
    ids = [x.id for x in traced.tensors]
    hint = "pass the inputs to `tape` as well as the outputs, since the compiled step needs an array for each of them."
    require(calls[0][2].id in ids, "An input that the step does not use is missing from `tensors`.", hint)
    problem = f"`tensors` has the ids {ids}, but it should have seven ids in rising order."
    require(len(ids) == 7 and ids == sorted(set(ids)), problem, "one call of `tape` can take all the tensors at once.")


def check_10_4(rng: Generator) -> None:
    a, b, c = rng.permutation([3, 4, 5]).tolist()
    strides = "the last axis has a stride of 1, and each other axis has the product of the lengths after it."
    cases = [
        ((a,), (a,), strides),
        ((a, b), (a, b), strides),
        ((2, b, c), (2, b, c), strides),
        ((a, b, c), (a, b, c), strides),
        ((c,), (a, b, c), "a shorter shape lines up with the *last* counters."),
        ((a, 1, c), (a, b, c), "an axis of length 1 is broadcast, so its counter must not appear."),
        ((1, 1), (a, b), 'with no terms at all, the place is "0".'),
        ((), (), 'with no terms at all, the place is "0".'),
        ((), (a, b), "a shape with no axes uses no counters. Beware that `counters[-0:]` is the whole list."),
    ]
    for shape, loop_shape, hint in cases:
        counters = ["i", "j", "k"][: len(loop_shape)]
        call = f"offset({shape}, {counters})"
        with trying(f"Calling {call}", hint):
            code = compiler.offset(shape, counters)
        is_arithmetic = isinstance(code, str) and re.fullmatch(r"[ijk\d+*() ]+", code) and "**" not in code
        advice = hint if code == "" else "return a string made of the given counters, whole numbers, + and *."
        require(is_arithmetic, f"{call} is {code!r}.", advice)
        # Such an expression means the same in Python as in C. Each counter is an array of all its values.
        with trying(f"Evaluating {code!r}", hint):
            places = eval(code, dict(zip(counters, np.indices(loop_shape))))
        right = np.broadcast_to(np.arange(int(np.prod(shape))).reshape(shape), loop_shape)
        require((places == right).all(), f"{call} is {code!r}, which gives the wrong places.", hint)


def check_compiled(
    rng: Generator, what: str, f: Callable[..., Tensor], shapes: list[tuple[int, ...]], hint: str
) -> None:
    """Compile a function, and compare it with the same function in Python, on inputs that it was not traced with."""
    what = f"{what} for the shapes {' and '.join(map(str, shapes))}"
    advice = "write one C statement, such as `t9[i0] = t7[i0] + t8[i0];`, with its semicolon, and pass it to `loops`."
    with trying(f"Compiling {what}", advice):
        compiled = compiler.jit(lambda *inputs: [f(*inputs)], [rng.normal(size=shape) for shape in shapes])
    arrays = [rng.normal(size=shape) for shape in shapes]
    right = f(*map(Tensor, arrays)).data
    (first,), (second,) = compiled(*arrays), compiled(*arrays)
    advice = "it adds to what the array held before. Use `=`, or for a sum start with `zeroing_code(out)`."
    require(not is_close(second - first, right), f"The compiled {what} grows with each call.", advice)
    expect(f"The compiled {what}", first, right, hint)


def check_10_5(rng: Generator) -> None:
    hint = "loop over the shape of `out`, and read each input with `element` and those same counters."
    check_compiled(rng, "a - b", lambda a, b: a - b, [(2, 3), (2, 3)], hint)
    check_compiled(rng, "a * b", lambda a, b: a * b, [(3,), (2, 4, 1)], hint)
    with trying("Generating C for x ** 3", "the kernel has a field `{exponent}`, so pass `**node.attrs` to `format`."):
        cube = tensor(np.ones(2)) ** 3
        assert cube.node is not None
        compiler.elementwise_code(cube, cube.node)
    check_compiled(rng, "x ** 3", lambda x: x**3, [(4,)], hint)

    hint = "out[row, column] is the sum over k of a[row, k] * b[k, column], and k runs up to `a.shape[-1]`."
    check_compiled(rng, "a @ b", lambda a, b: a @ b, [(3, 3), (3, 3)], hint)
    check_compiled(rng, "a @ b", lambda a, b: a @ b, [(2, 5), (5, 3)], hint)
    hint = "the counters of any further axes go in front of the two matrix counters, for a, b and out alike."
    check_compiled(rng, "a @ b", lambda a, b: a @ b, [(4, 1, 2, 5), (3, 5, 2)], hint)

    def mixed(x: Tensor) -> Tensor:
        return (x.transpose((2, 0, 1)).relu().sum(1).reshape((3, 4)) > x.sum(keepdims=True)) + x.sum(0).exp()

    check_compiled(rng, "mix of other ops", mixed, [(2, 3, 4)], "the given parts of engine/compiler.py were changed.")


def check_10_6(rng: Generator) -> None:
    error = lab10.run(rng)
    require(error < 0.1, f"The solution is off by {error:.3g}.", "a derivative or the generated C is wrong somewhere.")

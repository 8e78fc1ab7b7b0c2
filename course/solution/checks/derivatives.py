"""Comparing the engine's derivative rules and functions with minigrad's."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from checks.comparing import Suspects, expect, is_close, require, trying
from engine.tensors import Primitive, Tensor, apply

Reference = Callable[..., mg.Tensor]  # the same function in minigrad
# Code that works only on the default device should fail at its own task, and not first in lab 7.
DEVICE = "cpu:9"
OFF_THE_TAPE = "it is computed from `.data`, or wrapped in a new `Tensor(...)`, which cuts the tape. Use tensor ops."


def tensor(values: ArrayLike) -> Tensor:
    return Tensor(values, requires_grad=True, device=DEVICE)


def constant(values: ArrayLike) -> Tensor:
    return Tensor(values, device=DEVICE)


def data_of(what: str, value: object) -> np.ndarray:
    """Return the values of something that should be a tensor."""
    require(value is not None, f"{what} is None.", "a `return` is missing.")
    problem = f"{what} has the type {type(value).__name__}, but should be a Tensor."
    require(
        not isinstance(value, (np.ndarray, np.number)), problem, "compute on the tensors, and not on their `.data`."
    )
    require(not callable(value), problem, "the function is returned, but it still has to be called.")
    require(isinstance(value, Tensor), problem, "return the result of tensor ops. In a rule, that is g times a slope.")
    assert isinstance(value, Tensor)
    return value.data


def data_on_device(what: str, value: object) -> np.ndarray:
    """Return the values of something that should be a tensor on `DEVICE`, where a check puts its inputs."""
    data = data_of(what, value)
    assert isinstance(value, Tensor)
    hint = "a `Tensor(...)` that you made is on the default device, and not on the device of the inputs."
    require(value.device == DEVICE, f"{what} is on {value.device}, but the inputs are on {DEVICE}.", hint)
    return data


def in_minigrad(reference: Reference, *arrays: ArrayLike) -> np.ndarray:
    return reference(*(mg.tensor(np.asarray(array), "float64") for array in arrays)).numpy()


def true_gradients(reference: Reference, arrays: Sequence[np.ndarray], g: np.ndarray) -> list[np.ndarray]:
    """Return minigrad's gradient of each input, given the gradient `g` of the result."""
    inputs = [mg.tensor(array, "float64", requires_grad=True) for array in arrays]
    grads = (reference(*inputs) * mg.tensor(g, "float64")).sum().backward()
    return [grads[x].numpy() for x in inputs]


def replay(result: Tensor, new_values: dict[int, np.ndarray]) -> np.ndarray:
    """Compute a tensor again from its tape, with new values for some ids. Whatever is off the tape stays as it was.

    The values that are computed on the way are added to `new_values`, so that no op runs twice.
    """
    if result.id not in new_values and result.node is not None:
        primitive, inputs, attrs = result.node
        values = primitive.forward(*(replay(x, new_values) for x in inputs), **attrs)
        new_values[result.id] = np.asarray(values, dtype=float)
    return new_values.get(result.id, result.data)


def check_rule(
    rng: np.random.Generator,
    primitive: Primitive,
    reference: Reference,
    arrays: Sequence[np.ndarray],
    hint: str,
    suspects: Callable[..., Suspects] = lambda g, *arrays: {},
    **attrs: object,
) -> None:
    """Check one derivative rule by itself. `suspects(g, *arrays)` gives the gradients that known mistakes lead to."""
    rule = f"{primitive.name}_vjp"
    names = ["x"] if len(arrays) == 1 else ["a", "b"]
    settings = [f"{name}.shape={array.shape}" for name, array in zip(names, arrays)]
    settings += [f"{name}={value}" for name, value in attrs.items() if not isinstance(value, np.ndarray)]
    case = f"{rule} with {', '.join(settings)}"

    inputs = [tensor(array) for array in arrays]
    out = apply(primitive, *inputs, **attrs)
    incoming = rng.uniform(1.5, 3, out.shape) * rng.choice([-1, 1], out.shape)
    g = tensor(incoming)
    with trying(f"Calling {case}", hint):
        parts = primitive.vjp(g, out, *inputs, **attrs)

    is_one_each = isinstance(parts, (tuple, list)) and len(parts) == len(inputs)
    advice = "return a tuple. With one input, that needs a comma: `return (gradient,)`."
    require(is_one_each, f"{rule} does not return one gradient for each input.", advice)
    for x, original in zip([g, *inputs], [incoming, *arrays]):
        advice = "it writes into `.data`. Other rules read the same tensors, so make a new tensor instead."
        require(is_close(x.data, original), f"{rule} has changed one of its arguments.", advice)

    right = true_gradients(reference, arrays, incoming)
    without_g = true_gradients(reference, arrays, np.ones(out.shape))
    for i, name in enumerate(names):
        what = f"In {case}, the gradient of {name}"
        known = {"the rule returns the slope alone. By the chain rule, multiply it by g.": without_g[i]}
        if len(inputs) == 2 and not is_close(right[1 - i], -right[i]):  # for a - b, that is only a wrong sign
            known["the two gradients are in the wrong order, or each uses the wrong input."] = right[1 - i]
        expect(what, data_on_device(what, parts[i]), right[i], hint, {**suspects(incoming, *arrays), **known})

    # A rule that is made of tensor ops still gives the right gradients when its tape is replayed on other values.
    others = [rng.permuted(array) * rng.uniform(0.5, 0.9, array.shape) for array in arrays]
    new_values = {x.id: values for x, values in zip([g, *inputs], [-2 * incoming, *others])}
    for name, part, its_right in zip(names, parts, true_gradients(reference, others, -2 * incoming)):
        problem = f"In {rule}, the gradient of {name} is right, but is not all on the tape, as lab 10 will need."
        require(is_close(replay(part, new_values), its_right), problem, OFF_THE_TAPE)


def check_function(
    rng: np.random.Generator,
    what: str,
    function: Callable[..., Tensor],
    reference: Reference,
    arrays: dict[str, np.ndarray],
    hint: str,
    suspects: Suspects | None = None,
    gradient_hint: str = "part of the result is computed from `.data`, which cuts the tape. Use tensor ops.",
) -> None:
    """Check a function of tensors: first its result, and then the gradient of each of its named arguments."""
    inputs = [tensor(array) for array in arrays.values()]
    case = f"{what} with " + ", ".join(f"{name}.shape={array.shape}" for name, array in arrays.items())
    with trying(f"Calling {case}", hint):
        out = function(*inputs)
    expect(f"The result of {case}", data_of(what, out), in_minigrad(reference, *arrays.values()), hint, suspects)

    g = rng.normal(size=out.shape)
    require(out.node is not None, f"The result of {what} is right, but has no gradient.", OFF_THE_TAPE)
    grads = (out * g).sum().backward()
    for name, x, right in zip(arrays, inputs, true_gradients(reference, list(arrays.values()), g)):
        require(x.id in grads.by_id, f"The result of {what} is right, but {name} gets no gradient.", gradient_hint)
        if not is_close(grads[x].data, right):
            # A true gradient of 0 may hold only rounding errors, which no relative tolerance would accept.
            problem = f"The result of {what} is right, but the gradient of {name} is wrong."
            require(np.abs(grads[x].data - right).max() < 1e-12, problem, gradient_hint)

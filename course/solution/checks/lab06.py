"""The checks of lab 6. The right answers come from minigrad, and the suspects from each rule's formula."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

import minigrad as mg
from checks.comparing import Suspects, expect, is_close, require, trying
from checks.lab05 import module_with
from engine import optim
from engine.backward import Gradients
from engine.nn import Parameter
from engine.tensors import Tensor
from milestones import lab06

LR = 0.3


def check_update_rule(
    rng: Generator,
    config: optim.OptimizerConfig,
    reference: mg.optim.OptimizerConfig,
    hint: str,
    suspects: Callable[[np.ndarray, np.ndarray], Suspects],
    later_hint: str,
) -> None:
    """Take four steps beside minigrad. `suspects(param, grad)` gives the first steps that known mistakes lead to."""
    param = rng.normal(size=(2, 3))
    state = config.init_state(param)
    theirs, their_optimizer = mg.tensor(param, "float64", requires_grad=True), reference.init()
    for step in range(1, 5):
        grad = rng.normal(size=param.shape)
        their_optimizer.step(LR, [theirs], (theirs * mg.tensor(grad, "float64")).sum().backward())
        old_param, old_grad, old_state = copy.deepcopy((param, grad, state))
        with trying(f"Step {step} of {config}", "`state` has the keys that `init_state` gives it."):
            result = config.update(LR, param, grad, state)

        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        require(is_pair, "update does not return a pair of values and a dict.", "return `new_param, new_state`.")
        is_state_kept = all(is_close(state[key], value) for key, value in old_state.items())
        advice = "`-=`, `*=` and `state[key] = ...` write in place. Build new arrays and a new dict."
        is_pure = is_close(param, old_param) and is_close(grad, old_grad) and is_state_kept
        require(is_pure, "update has changed one of its arguments.", advice)
        problem = f"The new state has the keys {list(result[1])}, and not {list(state)}."
        require(result[1].keys() == state.keys(), problem, "return every entry of the state, with its new value.")

        what = f"After step {step}, the parameter"
        if step == 1:
            uphill = {"the step goes uphill. Subtract it from the parameter.": 2 * param - theirs.numpy()}
            expect(what, result[0], theirs.numpy(), hint, {**uphill, **suspects(param, grad)})
        else:
            is_stale = all(is_close(state[key], value) for key, value in config.init_state(param).items())
            advice = "update returns the old state. Return the new values in it." if is_stale else later_hint
            expect(what, result[0], theirs.numpy(), advice)
        param, state = result


def sgd_suspects(momentum: float, param: np.ndarray, grad: np.ndarray) -> Suspects:
    return {
        "the step uses the old velocity. Update the velocity first.": param,
        "in this rule the gradient is not multiplied by 1 - momentum.": param - LR * (1 - momentum) * grad,
        "the step is not multiplied by lr.": param - grad,
    }


def check_6_1(rng: Generator) -> None:
    hint = "the new velocity is momentum * velocity + grad, and the parameter moves by -lr times that."
    later_hint = f"the first step is right, so the old velocity is misused. Remember that {hint}"
    for momentum in (rng.uniform(0.6, 0.9), 0.0):
        config, reference = optim.SGDConfig(momentum), mg.optim.SGDConfig(momentum)
        check_update_rule(rng, config, reference, hint, partial(sgd_suspects, momentum), later_hint)


def rmsprop_suspects(alpha: float, epsilon: float, param: np.ndarray, grad: np.ndarray) -> Suspects:
    square = (1 - alpha) * grad**2
    return {
        "epsilon belongs outside the square root.": param - LR * grad / np.sqrt(square + epsilon),
        "`self.epsilon` is not used.": param - LR * grad / np.sqrt(square),
        "epsilon is fixed at 1e-5. Use `self.epsilon`.": param - LR * grad / (np.sqrt(square) + 1e-5),
        "the square root is missing.": param - LR * grad / (square + epsilon),
        "alpha and 1 - alpha are swapped.": param - LR * grad / (np.sqrt(alpha * grad**2) + epsilon),
        "the squared gradient lacks its factor 1 - alpha.": param - LR * grad / (np.abs(grad) + epsilon),
        "the step uses the old average. Update the average first.": param - LR * grad / epsilon,
    }


def check_6_2(rng: Generator) -> None:
    # A large epsilon makes its place in the formula matter.
    alpha, epsilon = rng.uniform(0.6, 0.9), rng.uniform(0.05, 0.2)
    config, reference = optim.RMSPropConfig(alpha, epsilon), mg.optim.RMSPropConfig(alpha, momentum=0, epsilon=epsilon)
    hint = "the step is lr * grad / (sqrt(square) + epsilon), where square is the moving average of grad**2."
    later_hint = "the first step is right, so the old average is misused. It is multiplied by alpha, and added."
    check_update_rule(rng, config, reference, hint, partial(rmsprop_suspects, alpha, epsilon), later_hint)


def adamw_suspects(config: optim.AdamWConfig, param: np.ndarray, grad: np.ndarray) -> Suspects:
    epsilon, decay = config.epsilon, config.weight_decay
    decayed = (1 - LR * decay) * param
    # At the first step, the corrected averages are just the gradient and its square.
    move = LR * grad / (np.abs(grad) + epsilon)
    m, v = (1 - config.beta1) * grad, (1 - config.beta2) * grad**2
    coupled = grad + decay * param
    return {
        "the bias correction is missing.": decayed - LR * m / (np.sqrt(v) + epsilon),
        "the bias correction of v is missing.": decayed - LR * grad / (np.sqrt(v) + epsilon),
        "the bias correction of m is missing.": decayed - LR * m / (np.abs(grad) + epsilon),
        "epsilon belongs outside the square root.": decayed - LR * grad / np.sqrt(grad**2 + epsilon),
        "`self.epsilon` is not used.": decayed - LR * np.sign(grad),
        "the weight decay is missing.": param - move,
        "the weight decay is not multiplied by lr.": (1 - decay) * param - move,
        "the decay should shrink the old parameter, and not the step too.": (1 - LR * decay) * (param - move),
        "the decay is added to the gradient, as in Adam. AdamW shrinks the parameter itself.": (
            param - LR * coupled / (np.abs(coupled) + epsilon)
        ),
    }


def check_6_3(rng: Generator) -> None:
    beta1, beta2, epsilon, decay = rng.uniform([0.6, 0.85, 0.05, 0.1], [0.8, 0.95, 0.2, 0.3])
    config = optim.AdamWConfig(beta1, beta2, epsilon, decay)
    first = np.ones(1)
    with trying("The first step of AdamW", "`state` has the keys that `init_state` gives it."):
        result = config.update(LR, first.copy(), first.copy(), config.init_state(first))
    is_nan = isinstance(result, tuple) and isinstance(result[0], np.ndarray) and not np.isfinite(result[0]).all()
    advice = "the steps are counted from 0, so the correction divides by 1 - beta**0, which is 0. Count from 1."
    require(not is_nan, "The first step gives NaN or infinity.", advice)

    reference = mg.optim.AdamWConfig(beta1, beta2, epsilon, weight_decay=decay)
    hint = "the step is lr * m_hat / (sqrt(v_hat) + epsilon), and the parameter first shrinks by 1 - lr * weight_decay."
    later_hint = (
        "the first step is right, so the state is not. Keep m and v *without* their corrections, and the count."
    )
    check_update_rule(rng, config, reference, hint, partial(adamw_suspects, config), later_hint)


class Counting(optim.OptimizerConfig):
    """An update rule whose nth step for a parameter is n times as long as plain SGD's."""

    def init_state(self, param: np.ndarray) -> optim.State:
        require(isinstance(param, np.ndarray), "init_state got no array.", "an update rule takes the `.data`.")
        return {"count": 0}

    def update(
        self, lr: float, param: np.ndarray, grad: np.ndarray, state: optim.State
    ) -> tuple[np.ndarray, optim.State]:
        require(grad is not None, "update got None for a gradient.", "skip a parameter that has no gradient.")
        is_arrays = isinstance(param, np.ndarray) and isinstance(grad, np.ndarray)
        require(
            is_arrays, "update got a tensor.", "an update rule takes the `.data` of the parameter and the gradient."
        )
        require(isinstance(state, dict) and "count" in state, "update got no state.", "start with `init_state`.")
        return param - lr * (state["count"] + 1) * grad, {"count": state["count"] + 1}


def gradients_of(parameters: list[Parameter], values: np.ndarray) -> Gradients:
    grads = Gradients()
    grads.by_id = {param.id: Tensor(values) for param in parameters}
    return grads


def check_6_4(rng: Generator) -> None:
    start, grad = rng.normal(size=(2, 3))
    move = LR * grad
    a, b, late = (Parameter(start) for _ in range(3))
    model, optimizer = module_with(a=a, b=b), Counting().init()
    hint = "for each parameter, call `self.config.update`, and store both of its results."

    optimizer.step(LR, model, gradients_of([a, b], grad))
    suspects = {
        "no gradient is found under `param.id`, or the new values are not assigned to `param.data`.": start,
        "two parameters share one state. Keep each state under its parameter's id.": start - 2 * move,
    }
    for param in (a, b):
        expect("After one step, a parameter", param.data, start - move, hint, suspects)
    optimizer.step(LR, model, gradients_of([a, b], grad))
    suspects = {"the state starts afresh at each step. Create it once, and store each new state.": start - 2 * move}
    expect("After two steps, a parameter", a.data, start - 3 * move, hint, suspects)

    model = module_with(late=late, a=a)
    advice = "`gradients.remove` returns None for such a parameter. Skip it with `continue`, and go on to the others."
    with trying("A step in which one parameter has no gradient", advice):
        optimizer.step(LR, model, gradients_of([a], grad))
    expect("A parameter that has no gradient", late.data, start, advice)
    expect("The parameter after one that has no gradient", a.data, start - 6 * move, advice)
    optimizer.step(LR, model, gradients_of([late], grad))
    advice = "a parameter's state must start at its own first gradient."
    expect("After its first gradient, a parameter", late.data, start - move, advice)

    tied = Parameter(start)
    grads = gradients_of([tied], grad)
    optimizer.step(LR, module_with(first=tied, second=tied), grads)
    advice = "it is updated twice. Read the gradients with `gradients.remove`, which hands each out only once."
    expect("A parameter that a model holds twice", tied.data, start - move, advice, {advice: start - 3 * move})
    require(tied.id in grads.by_id, "The step has emptied the gradient map.", "read it only through `gradients`.")


def check_6_5(rng: Generator) -> None:
    accuracy = lab06.run(rng)
    require(accuracy >= 0.97, f"The accuracy is {accuracy:.1%}, and not 97%.", "AdamW or the step is wrong somewhere.")

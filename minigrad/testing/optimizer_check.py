"""`check_optimizer`: the properties that every update rule should have, tested on a small quadratic problem."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.capture.jitted import jit as compile_function
from minigrad.checkpoint import load_checkpoint, save_checkpoint
from minigrad.core import DType, Tensor, enable_grad, float32, float64, no_grad, refuse_while_tracing
from minigrad.core.errors import JitError, ShapeError
from minigrad.core.slots import is_weak_scalar, set_weak_scalar
from minigrad.ops.operands import as_tensor, scalar
from minigrad.ops.views import alias, alias_keeping_weak_scalar
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig
from minigrad.optim.rule_calls import call_init_state
from minigrad.random.stream import keeping_the_random_state, seed
from minigrad.testing.closeness import require_same
from minigrad.testing.results import CheckFailure, CheckReport, Mistake

# Optimizers need very different learning rates, so these are tried in turn.
_RATES = (0.1, 0.01, 1.0, 0.001, 10.0)
_STEPS = 60
_SHAPES = {"matrix": (4, 3), "vector": (3,)}


def check_optimizer(
    config: OptimizerConfig,
    *,
    lr: float | None = None,
    purity: bool = True,
    state: bool = True,
    downhill: bool = True,
    resuming: bool = True,
    jit: bool = True,
) -> CheckReport:
    """Check an optimizer's update rule end to end, on a small problem with one matrix and one vector.

    It cannot know which formula you meant. To check that, compare a step with a hand calculation by `assert_close`.

    Args:
        config: The optimizer's config, such as `optim.AdamWConfig()` or an instance of your own subclass.
        lr: The learning rate to use. By default, several from 0.001 to 10 are tried.
        purity: Whether to check that `update` changes none of its arguments, and remembers nothing outside its state.
        state: Whether to check that `update` keeps the names, shapes and dtypes of its state, and really updates it.
        downhill: Whether to check that the loss falls, that the learning rate and any weight decay take effect, and
            that a gradient of zero gives no NaN.
        resuming: Whether to check that a run which is resumed from a checkpoint goes on exactly as it would have.
        jit: Whether to check that `mg.jit` takes the same steps.

    Raises:
        CheckFailure: At the first check that fails, with the probable mistake.

    Examples:
        >>> report = mg.testing.check_optimizer(optim.SGDConfig(momentum=0.9), jit=False)
        >>> report.passed[-1]
        'A run resumes from a checkpoint exactly.'
    """
    __tracebackhide__ = True
    refuse_while_tracing("check_optimizer", "Call it outside the function.")
    if not isinstance(config, OptimizerConfig):
        raise TypeError(f"check_optimizer needs a config, such as optim.AdamWConfig(), but got {config!r:.60}.")
    if lr is not None and not lr > 0:
        raise ValueError(f"lr must be above 0, but got {lr}.")
    title = f"check_optimizer({type(config).__name__})"
    config = copy.deepcopy(config)  # A faulty rule may change its own config.
    rate = lr or _RATES[1]
    passed = []
    try:
        with keeping_the_random_state():
            if purity:
                _check_purity(config, rate)
                passed.append("update changes none of its arguments, and depends on nothing else.")
            if state:
                _check_state(config, rate)
                passed.append("update keeps the names, shapes and dtypes of its state, and updates it.")
            if downhill:
                _check_one_step(config, rate)
                rate, share = _check_downhill(config, (lr,) if lr else _RATES)
                passed.append(f"At lr={rate:g}, the loss falls to {share:.2g} of its start within {_STEPS} steps.")
            if resuming:
                _check_resuming(config, rate)
                passed.append("A run resumes from a checkpoint exactly.")
            if jit:
                _check_compiled(config, rate)
                passed.append("mg.jit takes the same steps.")
    except CheckFailure as failure:
        raise failure.with_traceback(None) from failure.__cause__
    return CheckReport(title, tuple(passed))


# Checks that call the update rule directly


def _random_tensor(shape: tuple[int, ...], dtype: DType, draw: int) -> Tensor:
    return Tensor(np.random.default_rng(draw).normal(size=shape), dtype)


def _shapes_for(config: OptimizerConfig) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the problem's parameters. It has no vector if the rule takes only matrices, as Muon does."""
    try:
        call_init_state(config, "vector", _random_tensor(_SHAPES["vector"], float64, 0))
    except ShapeError:
        return {"matrix": _SHAPES["matrix"]}
    return _SHAPES


def _copies(tensors: State) -> State:
    return {name: set_weak_scalar(x.detach(), is_weak_scalar(x)) for name, x in tensors.items()}


def _update(config: OptimizerConfig, lr: float, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
    """Call the update rule as an optimizer does, with the same random draws each time."""
    seed(0)
    with no_grad():
        # An optimizer passes aliases, which share a tensor's memory but count as the results of an op. On a result,
        # `param -= step` means `param = param - step`, so it does not write.
        aliases = {name: alias_keeping_weak_scalar(x) for name, x in state.items()}
        result: Any = config.update(scalar(lr), alias(param), alias(grad), aliases)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        mistake = Mistake("state", "it must end in `return new_param, new_state`, where new_state is a dict.")
        raise mistake.failure(f"update returns a {type(result).__name__} that is not a pair of a tensor and a dict.")
    return as_tensor(result[0]), {name: as_tensor(value) for name, value in result[1].items()}


def _check_purity(config: OptimizerConfig, lr: float) -> None:
    writes = Mistake("impure", "it writes in place, with .assign() or x[i] = v. Return new tensors instead.")
    remembers = Mistake(
        "impure",
        "it keeps something in a global or on the config, which all the parameters would share, or it draws from "
        "np.random. Keep step counts and averages in the state, and draw from mg.random.",
    )
    param, grad, other_grad = (_random_tensor(_SHAPES["matrix"], float64, draw) for draw in range(3))
    given = {"param": param, "grad": grad}
    state = call_init_state(config, "matrix", param)
    for _ in range(3):
        before = _copies(given), _copies(state)
        first = _update(config, lr, param, grad, state)
        require_same((given, state), before, "update changes one of its arguments.", writes)
        # A call for another parameter in between must make no difference.
        _update(config, lr, other_grad, other_grad, call_init_state(config, "other", other_grad))
        second = _update(config, lr, param, grad, state)
        require_same(second, first, "Two calls of update with the same arguments give two results.", remembers)
        state = _copies(first[1])


def _check_state(config: OptimizerConfig, lr: float) -> None:
    never_set: dict[str, bool] = {}  # For each name in the state, whether it has stayed zero for every parameter.
    for dtype in (float32, float64):
        for name, shape in _shapes_for(config).items():
            param = _random_tensor(shape, dtype, 0)
            state = call_init_state(config, name, param)
            for step in range(1, 4):
                new_param, new_state = _update(config, lr, param, _random_tensor(shape, dtype, step), state)
                if new_state.keys() != state.keys():
                    mistake = Mistake("state", "update must return every entry of the state, under the same names.")
                    raise mistake.failure(f"init_state makes {list(state)}, but update returns {list(new_state)}.")
                _require_same_type("the parameter", new_param, param)
                for key, value in new_state.items():
                    _require_same_type(f"the state '{key}'", value, state[key])
                    never_set[key] = never_set.get(key, True) and not value.numpy().any()
                param, state = new_param, new_state
    for key in (key for key, is_zero in never_set.items() if is_zero):
        mistake = Mistake("state", "update returns the old state, or computes the new value and does not put it in.")
        raise mistake.failure(f"The state '{key}' is still zero after three steps.")


def _require_same_type(what: str, new: Tensor, old: Tensor) -> None:
    if new.shape != old.shape:
        explanation = "init_state must make it in its final shape, as mg.zeros_like(param) does, or update broadcasts."
        raise Mistake("state", explanation).failure(f"update turns {what} from shape {old.shape} into {new.shape}.")
    # A 0-d entry may be computed in either float dtype, since the optimizer stores it in the one that it started in.
    if new.dtype.kind != old.dtype.kind or (old.ndim and new.dtype != old.dtype):
        explanation = (
            "the state does not start in the dtype that it needs. Make an average with mg.zeros_like(param), and start "
            "a float at 0.0. Or update mixes in an array of another dtype."
        )
        raise Mistake("state", explanation).failure(f"update turns {what} from {old.dtype} into {new.dtype}.")


def _check_one_step(config: OptimizerConfig, lr: float) -> None:
    """Check the first step from a fixed start, for the mistakes that a falling loss would not show."""
    param, grad = (_random_tensor(_SHAPES["matrix"], float64, draw) for draw in range(2))
    start = param.numpy()

    def after(config: OptimizerConfig, lr: float, grad: Tensor) -> np.ndarray:
        return _update(config, lr, param, grad, call_init_state(config, "matrix", param))[0].numpy()

    if not np.isfinite(after(config, lr, grad)).all():
        explanation = (
            "it divides by zero or takes the root of a negative number. A bias correction 1 - beta**t needs t to start "
            "at 1, and an average under a root must be of grad * grad."
        )
        raise Mistake("not finite", explanation).failure("The first step gives NaN or infinity.")
    if not np.isfinite(after(config, lr, 0 * grad)).all():
        mistake = Mistake("not finite", "it divides 0 by 0. Add a small epsilon to the denominator.")
        raise mistake.failure("A gradient of zero, as a dead unit has, turns the parameter into NaN.")
    if np.abs(after(config, 1e-9, grad)).max() < 1e-6 * np.abs(start).max():
        mistake = Mistake("step", "update returns the step. It must return the new parameter, `param - step`.")
        raise mistake.failure("With a tiny learning rate, the new parameter is nearly zero.")
    has_moved = not np.array_equal(after(config, lr, grad), start)
    if has_moved and np.array_equal(after(config, lr, grad), after(config, lr / 2, grad)):
        mistake = Mistake("rate", "update does not use its argument lr, so no schedule would have any effect.")
        raise mistake.failure("Two learning rates give the same step.")
    if config.weight_decay and config.decoupled_weight_decay:
        decay = after(config, lr, grad) - after(config.with_weight_decay(None), lr, grad)
        if not (decay * start).sum() < 0:
            explanation = "the decay is left out or has the wrong sign. Start the step from self.decayed(lr, param)."
            raise Mistake("decay", explanation).failure("The weight decay does not shrink the parameter.")


# Checks that train with the optimizer


class _Run:
    """A training run on a quadratic bowl, in which every element has a curvature of its own."""

    def __init__(self, config: OptimizerConfig, lr: float) -> None:
        self.lr = lr
        self.optimizer = config.init()
        shapes = _shapes_for(config)
        self.params = {name: _random_tensor(shape, float64, 0) for name, shape in shapes.items()}
        for param in self.params.values():
            param.requires_grad = True
        self._curvatures = {name: 0.5 + abs(_random_tensor(shape, float64, 1)) for name, shape in shapes.items()}

    def step(self) -> Tensor:
        """Take one step, and return the loss before it. The minimum is near zero, so weight decay does no harm."""
        with enable_grad():
            terms = [(self._curvatures[name] * (x - 0.1) ** 2).sum() for name, x in self.params.items()]
            loss = sum(terms[1:], terms[0]) / 2
            self.optimizer.step(self.lr, self.params, loss.backward())
        return loss

    def losses(self, steps: int, step: Callable[[], Tensor] | None = None) -> list[float]:
        return [(step or self.step)().item() for _ in range(steps)]


def _check_downhill(config: OptimizerConfig, rates: tuple[float, ...]) -> tuple[float, float]:
    """Return a rate at which the loss falls, and the share of the loss that is left."""
    curves = {}
    for rate in rates:
        seed(0)
        losses = curves[rate] = _Run(config, rate).losses(_STEPS)
        # A rate that the user has chosen may be small, so at that rate any clear fall counts.
        goal = 0.25 if len(rates) > 1 else 0.999
        if losses[-1] < goal * losses[0]:
            return rate, losses[-1] / losses[0]

    gentlest = curves[min(rates)]
    finding = (
        f"The loss does not fall far in {_STEPS} steps, at any learning rate of {sorted(rates)}. "
        f"At {min(rates):g} it goes from {gentlest[0]:.6g} to {gentlest[-1]:.6g}."
    )
    if not math.isfinite(gentlest[-1]):
        mistake = Mistake("not finite", "an average grows without bound, or a root is taken of a negative number.")
    elif gentlest[-1] == gentlest[0]:
        mistake = Mistake("step", "update returns the parameter unchanged. It may compute the new value and drop it.")
    elif gentlest[-1] > gentlest[0]:
        mistake = Mistake("sign", "the sign is wrong. A step must go against the gradient: param - lr * direction.")
    else:
        mistake = Mistake("step", "the steps are too small, or do not follow the gradient. If it needs to, pass lr.")
    raise mistake.failure(finding)


def _check_resuming(config: OptimizerConfig, lr: float) -> None:
    seed(0)
    original = _Run(config, lr)
    original.losses(3)
    file = io.BytesIO()
    save_checkpoint(file, model=original.params, optimizer=original.optimizer)
    original.losses(3)

    resumed = _Run(config, lr)
    load_checkpoint(io.BytesIO(file.getvalue()), model=resumed.params, optimizer=resumed.optimizer)
    resumed.losses(3)
    mistake = Mistake("resuming", "the rule remembers something outside its state, which no checkpoint holds.")
    require_same(resumed.params, original.params, "A resumed run takes other steps.", mistake)


def _check_compiled(config: OptimizerConfig, lr: float) -> None:
    eager, compiled = _Run(config, lr), _Run(config, lr)
    seed(0)
    eager.losses(5)
    seed(0)
    try:
        compiled.losses(5, compile_function(compiled.step))
    except JitError as error:
        explanation = (
            "update reads a tensor's value in Python, as `if state['step'] == 0` or `.item()` does. Choose with "
            "mg.where instead. If it need not compile, pass jit=False."
        )
        raise Mistake("jit", explanation).failure(f"mg.jit cannot compile the step. {error}") from error
    mistake = Mistake("jit", "update depends on state that mg.jit cannot see.")
    require_same(
        compiled.params, eager.params, "The compiled step gives other parameters.", mistake, rtol=1e-8, atol=1e-8
    )

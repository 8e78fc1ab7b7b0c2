"""`check_module`: the properties that every layer or model should have, each tested on a float64 copy of it."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.backward import gradients as sweep_gradients
from minigrad.autodiff.models import Parameter, saved_tensors, tensors_of
from minigrad.capture.jitted import jit as compile_function
from minigrad.core import Tensor, enable_grad, float64, no_grad, refuse_while_tracing, trees
from minigrad.core.errors import JitError
from minigrad.nn.module import Module
from minigrad.ops.operands import as_tensor
from minigrad.random.stream import keeping_the_random_state, seed
from minigrad.testing.batch_rows import BatchAxis, batch_axes, check_rows_are_independent
from minigrad.testing.closeness import require_same
from minigrad.testing.gradient_check import gradcheck
from minigrad.testing.results import CheckFailure, CheckReport, Mistake
from minigrad.testing.subject import jittered, random_weights
from minigrad.text import counted, listed


def check_module(
    module: Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    gradients: bool = True,
    parameters: bool = True,
    repeatable: bool = True,
    batch_axis: BatchAxis = "auto",
    saving: bool = True,
    jit: bool = True,
) -> CheckReport:
    """Check a layer or a model end to end, on the given inputs.

    The report also points out any float tensor in the module that looks like a weight, but is not an `nn.Parameter`.

    Args:
        module: The module. It is copied, and stays as it is.
        *inputs: The arguments of its `forward`. A small batch of two or more different examples works best.
        kwargs: Any keyword arguments of its `forward`.
        gradients: Whether to run `gradcheck`. It runs with slightly random parameters too, in both training and
            evaluation mode, since a gain of 1 or a weight of 0 can hide a mistake.
        parameters: Whether to check that every trainable parameter gets a gradient, and that `forward` creates no
            parameters.
        repeatable: Whether to check that in `eval()` mode it repeats its results, and changes none of its tensors.
        batch_axis: The axis along which one example must not affect another in `eval()` mode, or a tuple with an entry
            for each input. `None` skips this check. By default it is 0, or 1 if the module has `batch_first=False`.
        saving: Whether to check that saving and loading its weights, after some training passes, keeps its results.
        jit: Whether to check that `mg.jit` gives the same results and gradients.

    Raises:
        CheckFailure: At the first check that fails, with the probable mistake.

    Examples:
        >>> report = mg.testing.check_module(nn.Linear(3, 2), mg.random.normal((4, 3)), jit=False)
        >>> report.passed[0]
        'Every trainable parameter gets a gradient.'
    """
    __tracebackhide__ = True
    refuse_while_tracing("check_module", "Call it outside the function.")
    if not isinstance(module, Module):
        raise TypeError(f"check_module needs an nn.Module, but got {module!r:.60}. For a function, use gradcheck.")
    trial = _Trial(module, inputs, kwargs or {})
    axes = batch_axes(module, trial.inputs, batch_axis)
    notes = list(_unregistered_tensors(module))
    passed = []
    try:
        with keeping_the_random_state():
            if parameters:
                _check_no_parameter_is_made(trial)
            # gradcheck comes before the search for unused parameters, since it can say where a gradient is cut off.
            gradient_sentence = _check_gradients(trial) if gradients else None
            if parameters:
                _check_every_parameter_is_used(trial)
                passed.append("Every trainable parameter gets a gradient.")
            if gradient_sentence:
                passed.append(gradient_sentence)
            if repeatable:
                _check_it_repeats(trial)
                passed.append("In eval() mode it repeats its results, and changes nothing.")
            if check_rows_are_independent(trial.with_keywords(trial.copy(training=False)), trial.inputs, axes):
                passed.append("In eval() mode, one row of the batch does not affect another.")
            elif batch_axis is not None:
                notes.append("The inputs hold no batch of two or more rows, so the rows' independence is not checked.")
            if saving:
                _check_saving(trial)
                passed.append("Saving and loading its weights keeps its results.")
            if jit:
                _check_compiled(trial)
                passed.append("mg.jit gives the same results and gradients.")
    except CheckFailure as failure:
        for note in notes:
            failure.add_note(f"Also: {note}")
        raise failure.with_traceback(None) from failure.__cause__
    return CheckReport(f"check_module({type(module).__name__})", tuple(passed), tuple(notes))


def _in_float64(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        return leaf
    tensor = as_tensor(leaf)
    return Tensor(tensor, float64 if tensor.dtype.kind == "f" else None)


class _Trial:
    """The module under test and its inputs. Each check asks for copies of its own."""

    def __init__(self, module: Module, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.module = module
        # `is_settings` keeps an object with no tensors in it, such as a config, in one piece.
        self.inputs, self.kwargs = trees.map(_in_float64, (list(inputs), dict(kwargs)), is_leaf=trees.is_settings)

    def copy(self, training: bool) -> Module:
        return copy.deepcopy(self.module).astype(float64).train(training)

    def jittered_copy(self, training: bool) -> Module:
        """Return a copy whose parameters have moved a little, as in training, and have kept their signs."""
        module = self.copy(training)
        rng = np.random.default_rng(0)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.assign(jittered(parameter.numpy(), rng))
        return module

    def with_keywords(self, module: Module) -> Any:
        """Return the module as a function of its positional inputs alone."""
        return (lambda *inputs: module(*inputs, **self.kwargs)) if self.kwargs else module

    def run(self, module: Module, inputs: Sequence[Any] | None = None) -> list[Tensor]:
        """Return the tensors in the module's result. It gets copies of the inputs, in case it writes into them."""
        copies = trees.map(_in_float64, self.inputs, is_leaf=trees.is_settings) if inputs is None else inputs
        return [leaf for leaf in trees.leaves(module(*copies, **self.kwargs)) if isinstance(leaf, Tensor)]

    def leaves_with_gradients(self, module: Module) -> set[Any]:
        """Return the leaves of the tape that a backward pass from the module's results reaches."""
        with enable_grad():
            outputs = [out for out in self.run(module) if out.requires_grad]
        with no_grad():
            return set(sweep_gradients([(out, _seed_for(out)) for out in outputs]))


def _seed_for(out: Tensor) -> Tensor:
    return as_tensor(random_weights(out.size).reshape(out.shape), out.dtype, out.device)


def _unregistered_tensors(module: Module) -> Iterator[str]:
    """Yield a note for each float tensor in an attribute that is neither a parameter nor a buffer."""
    registered = set(tensors_of(module, saved_only=False).values())
    for layer_path, layer in module.named_modules():
        for name, value in vars(layer).items():
            is_sequence = isinstance(value, (list, tuple, dict)) and len(value) < 1000
            items = (value.values() if isinstance(value, dict) else value) if is_sequence else [value]
            if any(isinstance(x, Tensor) and x.dtype.kind == "f" and x not in registered for x in items):
                yield (
                    f"'{trees.join_path(layer_path, name)}' holds a float tensor that is no nn.Parameter, so it is "
                    "neither trained nor saved. Wrap a weight in nn.Parameter, and pass a constant to register_buffer."
                )


def _check_no_parameter_is_made(trial: _Trial) -> None:
    module = trial.copy(training=True)
    known = set(module.parameters())
    try:
        reached = trial.leaves_with_gradients(module)
    except (RuntimeError, ValueError, IndexError):
        trial.run(trial.copy(training=True))  # An error in the forward pass is the user's to see as it is.
        return  # An error in the backward pass is left to gradcheck, which diagnoses it.
    if any(isinstance(leaf, Parameter) and leaf not in known for leaf in reached):
        explanation = (
            "a layer or a parameter is made in forward, or is kept outside the module. Make it in __init__, and store "
            "it in an attribute, or in a list or a dict there."
        )
        finding = "The module uses a parameter that its parameters() does not list, so no optimizer would train it."
        raise Mistake("unregistered", explanation).failure(finding)


def _check_every_parameter_is_used(trial: _Trial) -> None:
    module = trial.copy(training=True)
    reached = trial.leaves_with_gradients(module)
    unused = [path for path, x in module.named_parameters() if x.requires_grad and x not in reached]
    if unused:
        explanation = (
            "forward does not use it, or drops the result, as `self.norm(x)` does without `x = `. If these inputs are "
            "not meant to reach it, freeze it or pass parameters=False."
        )
        raise Mistake("unused", explanation).failure(f"No gradient reaches {listed(unused)}.")


def _check_gradients(trial: _Trial) -> str | None:
    has_float_input = any(isinstance(x, Tensor) and x.dtype.kind == "f" for x in trees.leaves(trial.inputs))
    if not has_float_input and not any(x.requires_grad for x in trial.module.parameters()):
        return None

    def check(module: Module) -> None:
        if trial.kwargs:
            # The module has to be an input, or gradcheck would not know its parameters.
            gradcheck(lambda *inputs: inputs[-1](*inputs[:-1], **trial.kwargs), *trial.inputs, module)
        else:
            gradcheck(module, *trial.inputs)

    check(trial.copy(trial.module.training))
    # Evaluation mode needs a check of its own only if the module behaves differently there.
    results_so_far: list[np.ndarray] = []
    for training in (True, False):
        with no_grad():
            results = np.concatenate([out.numpy().ravel() for out in trial.run(trial.jittered_copy(training))])
        if np.isfinite(results).all() and not any(np.array_equal(results, other) for other in results_so_far):
            try:
                check(trial.jittered_copy(training))
            except CheckFailure as failure:
                failure.add_note(f"This was in {'train' if training else 'eval'}() mode, with the parameters moved.")
                raise
        results_so_far.append(results)
    count = sum(x.size for x in trial.module.parameters() if x.requires_grad)
    return f"The gradients of its inputs and of {counted(count, 'weight')} agree with finite differences."


def _check_it_repeats(trial: _Trial) -> None:
    module = trial.copy(training=False)
    with no_grad():
        # The first call may fill a cache, which is harmless.
        first = trial.run(module)
        tensors = {path: x.detach() for path, x in tensors_of(module, saved_only=False).items()}
        second = trial.run(module)
    changes_state = Mistake("eval", "it updates its statistics in eval() mode. Do that only if self.training is true.")
    require_same(module, tensors, "In eval() mode, a call changes the module's tensors.", changes_state)
    explanation = (
        "it draws random numbers or changes its state in eval() mode. Pass training=self.training to F.dropout, and "
        "keep any other noise under `if self.training`."
    )
    finding = "In eval() mode, two calls with the same inputs give two results."
    require_same(second, first, finding, Mistake("eval", explanation), rtol=1e-12, atol=1e-12)


def _check_saving(trial: _Trial) -> None:
    trained = trial.jittered_copy(training=True)
    with no_grad():
        for _ in range(2):
            trial.run(trained)  # This moves any running statistics.
    file = io.BytesIO()
    trained.save_weights(file)

    # A new instance would start with other weights. So this one's are overwritten, and only loading can bring them
    # back.
    loaded = trial.copy(training=False)
    for tensor in saved_tensors(loaded).values():
        if tensor.dtype.kind == "f":
            tensor.assign(0.5)
    loaded.load_weights(io.BytesIO(file.getvalue()))
    results = []
    for module in (loaded, trained.eval()):
        seed(0)
        with no_grad():
            results.append(trial.run(module))
    explanation = (
        "the module learns something that is not saved, such as a running mean in a plain attribute. Make it a buffer "
        "with register_buffer, and update it with .assign()."
    )
    finding = "A copy that has loaded its weights gives other results."
    require_same(results[0], results[1], finding, Mistake("saving", explanation), rtol=1e-9, atol=1e-12)


def _check_compiled(trial: _Trial) -> None:
    def results_of_three_calls(is_compiled: bool) -> dict[str, Any]:
        module = trial.copy(trial.module.training)

        def step(inputs: Sequence[Any]) -> dict[str, Any]:
            with enable_grad():
                outputs = trial.run(module, inputs)
                terms = [(out * _seed_for(out)).sum() for out in outputs if out.requires_grad]
                grads = sum(terms[1:], terms[0]).backward() if terms else {}
            by_path = {path: grads[x] for path, x in module.named_parameters() if x in grads}
            return {"outputs": [out.detach() for out in outputs], "gradients": by_path}

        seed(0)
        run = compile_function(step) if is_compiled else step
        # Later calls replay the trace of the first. They get other values, so that a stale value shows.
        return {f"call {call}": run(_scaled(trial.inputs, 1 - call / 8)) for call in range(3)}

    expected = results_of_three_calls(is_compiled=False)
    try:
        actual = results_of_three_calls(is_compiled=True)
    except JitError as error:
        explanation = "forward reads a tensor's values in Python. If it need not compile, pass jit=False."
        raise Mistake("jit", explanation).failure(f"mg.jit cannot compile the module. {error}") from error
    largest = max((np.nanmax(np.abs(x.numpy().astype(float)), initial=0) for x in trees.leaves(expected)), default=0)
    mistake = Mistake("jit", "forward depends on state that mg.jit cannot see, such as np.random's.")
    finding = "The module gives other results under mg.jit."
    require_same(actual, expected, finding, mistake, rtol=1e-6, atol=1e-9 * min(largest, 1e12))


def _scaled(inputs: Sequence[Any], factor: float) -> Any:
    def scaled(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor) and leaf.dtype.kind == "f"
        return leaf * factor if is_float else _in_float64(leaf)

    return trees.map(scaled, inputs, is_leaf=trees.is_settings)

"""`mg.custom_vjp`: a function of tensors whose vector-Jacobian product (vjp) is written by hand.

When a gradient may be needed, a call runs the user's `fwd` off the tape. That gives the results, and the *residuals*,
which are whatever the backward pass will need. `attached_rules.py` then puts one node on the tape, whose derivative
rule calls the user's `bwd` on the residuals.

A second derivative is the derivative of that backward pass. The residuals are off the tape, so it cannot flow back
through them. Instead the results of `bwd` get an attached rule of their own, which differentiates

    (arguments, g) -> bwd(the residuals of fwd(arguments), g)

by running it again, this time on the tape. That costs nothing unless the second derivative is really taken.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

from minigrad.autodiff.by_definition import results_and_gradients
from minigrad.autodiff.custom_rules import CustomRule, Tensors, checked_gradient, private_copy
from minigrad.autodiff.models import ModuleBase
from minigrad.core import Interpreter, Tensor, float64, mode, no_grad, tick, trees
from minigrad.core.errors import TapeError
from minigrad.core.slots import is_forward_only, is_weak_scalar, node_of, owner_of, set_needs_grad
from minigrad.core.trees import Tree
from minigrad.core.wrappers import Transformed
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import TensorLike
from minigrad.ops.unrounding import number_in_float64
from minigrad.ops.views import alias_keeping_weak_scalar
from minigrad.transforms.attached_rules import attach_rule
from minigrad.transforms.tensor_templates import TensorTemplate

Function = Callable[..., Any]


def custom_vjp(f: Function, nondiff_argnums: Sequence[int] = ()) -> CustomVjp:
    """Give a function of tensors a derivative that you write yourself, as a vector-Jacobian product (vjp).

    Call `.defvjp(fwd, bwd)` on the result, with two functions:

    - `fwd` takes the arguments of `f`, and returns `(output, residuals)`. The residuals are whatever `bwd` will need.
    - `bwd(residuals, g)` takes the gradient `g` of the output, nested as the output is. It returns a tuple with the
      gradient of each argument, nested as that argument is, or `None` for an argument that gets none.

    All three functions are tensor code, so they compile under `mg.jit`, batch under `mg.vmap`, and may hold loops.
    `f` itself runs only when no gradient can be needed. For a forward pass in NumPy, use `mg.custom_op` instead.

    Args:
        f: The function. Its arguments and its output may be nested, and an argument may be a module, whose gradient
            is a `GradientsParams`. A tensor that needs a gradient must reach `f` as an argument.
        nondiff_argnums: The positions of arguments that get no gradient, such as an axis or a function. `bwd` gets
            them before the residuals, and leaves them out of its tuple.

    Examples:
        The slope of `log(1 + exp(x))` is the sigmoid, but at `x = 100` the chain rule alone would meet an overflow.

        >>> @mg.custom_vjp
        ... def softplus(x):
        ...     return mg.log1p(mg.exp(x))
        >>> softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (g * mg.sigmoid(x),))
        >>> mg.grad(softplus)(100.0), mg.grad(mg.grad(softplus))(0.0)
        (tensor(1.), tensor(0.25))
    """
    if not callable(f):
        raise TypeError(
            f"custom_vjp needs a function first, but got {f!r}. "
            "As a decorator with options, write @functools.partial(mg.custom_vjp, nondiff_argnums=(0,))."
        )
    if not isinstance(nondiff_argnums, (tuple, list)) or not all(type(i) is int and i >= 0 for i in nondiff_argnums):
        raise TypeError(f"nondiff_argnums is a tuple of positions from 0, such as (1,), but got {nondiff_argnums!r}.")
    return CustomVjp(f, tuple(sorted(set(nondiff_argnums))), None, None)


class CustomVjp(Transformed):
    """What `mg.custom_vjp` returns: a function with one more method, `defvjp`."""

    __slots__ = ()

    def __init__(self, f: Function, nondiff: tuple[int, ...], fwd: Function | None, bwd: Function | None) -> None:
        # The base class calls the `partial`. It keeps the rest, in order to rebuild this object, as for pickling.
        super().__init__(partial(_call, f, nondiff, fwd, bwd), CustomVjp, f, nondiff, fwd, bwd)

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the forward pass that saves residuals, and the backward pass. `mg.custom_vjp` describes both."""
        if not (callable(fwd) and callable(bwd)):
            raise TypeError("defvjp needs two functions: fwd(*arguments) and bwd(residuals, g).")
        nondiff, _, _ = self._options
        self.become(CustomVjp(self.__wrapped__, nondiff, fwd, bwd))  # this changes `self` in place


def _call(
    f: Function,
    nondiff: tuple[int, ...],
    fwd: Function | None,
    bwd: Function | None,
    /,
    *args: object,
    **kwargs: object,
) -> Tree:
    name = getattr(f, "__name__", type(f).__name__)
    if fwd is None or bwd is None:
        raise TypeError(f"{name} has no derivative yet. Call {name}.defvjp(fwd, bwd) before you use it.")
    if kwargs or getattr(f, "__defaults__", None):
        args = _by_position(f, name, args, kwargs)
    if nondiff and nondiff[-1] >= len(args):
        raise TypeError(f"{name} has {nondiff[-1]} in its nondiff_argnums, but got only {len(args)} arguments.")
    if not mode.grad:
        return f(*args)
    call = _Call(name, nondiff, fwd, bwd, args)
    if not any(x.requires_grad for x in call.arguments.tensors):
        return f(*args)
    inputs = call.arguments.tensors
    if any(x.dtype is float64 and not is_weak_scalar(x) for x in inputs):
        inputs = list(map(number_in_float64, inputs))  # `fwd` and `bwd` get copies, which would have no recipes
    return call.run_with_rule(inputs)


def _by_position(f: Function, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    """Return all the arguments in the order of the signature, which is also the order of the gradients from `bwd`."""
    bound = inspect.signature(f).bind(*args, **kwargs)
    for keyword in kwargs:
        parameter = bound.signature.parameters.get(keyword)
        if parameter is None or parameter.kind is parameter.KEYWORD_ONLY:
            raise TypeError(
                f"{name} cannot take the keyword-only argument '{keyword}', since bwd would not get it. "
                "Make it an ordinary argument, and list its position in nondiff_argnums."
            )
    bound.apply_defaults()
    return bound.args


def _detached(x: Tensor) -> Tensor:
    """Return a tensor that shares the memory of `x`, but is off the tape."""
    with no_grad():
        return alias_keeping_weak_scalar(x)


def _is_float(x: Tensor) -> bool:
    return x.dtype.kind == "f"


class _Call:
    """One call of a `custom_vjp` function. Its methods take and return flat lists of tensors, as an op does."""

    def __init__(self, name: str, nondiff: tuple[int, ...], fwd: Function, bwd: Function, args: Sequence[Tree]) -> None:
        self.name = name
        self.nondiff = nondiff
        self.fwd = fwd
        self.bwd = bwd
        self.arguments = TensorTemplate(list(args))
        self.trainable_ids = {x.id for x in self.arguments.tensors if x.requires_grad}
        # For each argument that gets a gradient, the position in `arguments.tensors` at which its tensors start.
        self.differentiable: dict[int, tuple[Tree, int]] = {}
        self.gets_gradient: list[bool] = []  # For each of those tensors.
        for position, argument in enumerate(args):
            if position not in nondiff:
                self.differentiable[position] = argument, len(self.gets_gradient)
            self.gets_gradient += [position not in nondiff] * len(TensorTemplate(argument).tensors)

    def run_fwd(self, inputs: Tensors) -> tuple[TensorTemplate, TensorTemplate]:
        """Call `fwd` with these tensors in its arguments, and return its output and its residuals."""
        result = self.fwd(*self.arguments.filled(inputs))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"The fwd of {self.name} must return a pair (output, residuals), but returned a "
                f"{type(result).__name__}. If bwd needs nothing, return (output, None)."
            )
        return TensorTemplate(result[0]), TensorTemplate(result[1])

    def run_with_rule(self, inputs: Tensors) -> Tree:
        """Return the function's output for these tensors, on the tape with `bwd` as its derivative rule."""
        inputs = [x if gets else _detached(x) for x, gets in zip(inputs, self.gets_gradient)]
        output, residuals = self.run_fwd([_detached(x) for x in inputs])
        values = list(filter(_is_float, output.tensors))
        backward = _Backward(self, output, residuals)
        rule = CustomRule(self.name, len(values), self.float_results, backward.pull_back)
        results = iter(attach_rule(values, [*inputs, *map(_detached, residuals.tensors)], rule))
        return output.filled(next(results) if _is_float(x) else x for x in output.tensors)

    def float_results(self, inputs: Tensors) -> Tensors:
        output = self.run_with_rule(inputs[: len(self.gets_gradient)])
        return list(filter(_is_float, TensorTemplate(output).tensors))

    def gradients_by_position(self, returned: object, inputs: Tensors) -> dict[int, Tensor]:
        """Check what `bwd` has returned, and return the gradients by the position of their tensor in `inputs`."""
        rule_name = f"The bwd of {self.name}"
        count = len(self.differentiable)
        if not isinstance(returned, (tuple, list)) or len(returned) != count:
            found = f"{len(returned)}" if isinstance(returned, (tuple, list)) else f"a {type(returned).__name__}"
            raise TapeError(
                f"{rule_name} must return a tuple with one gradient for each of {count} arguments, but gave {found}.",
                "Write `return (grad,)` for one argument, and None for an argument that gets no gradient.",
            )
        grads = {}
        for grad, (position, (argument, start)) in zip(returned, self.differentiable.items()):
            named_grads = _flat_gradients(argument, grad, rule_name, f"argument {position}")
            for i, (input_name, part) in enumerate(named_grads, start):
                if part is not None and _is_float(inputs[i]):
                    grads[i] = checked_gradient(part, inputs[i], rule_name, input_name)
        return grads


def _flat_gradients(argument: Tree, grad: Tree, rule_name: str, path: str) -> list[tuple[str, TensorLike | None]]:
    """Return a name and a gradient for each tensor of `argument`. A `grad` of None stands for a whole subtree."""
    tensors = TensorTemplate(argument).tensors
    if grad is None or not tensors:
        return [(path, None)] * len(tensors)
    if isinstance(argument, Tensor):
        return [(path, grad)]
    if isinstance(argument, ModuleBase):
        if not isinstance(grad, Mapping) or (not grad and any(x.requires_grad for x in tensors)):
            raise TapeError(
                f"{rule_name} must return the gradients of the module in {path}, as a GradientsParams.",
                "Put the module among the residuals, and call mg.vjp or mg.grad on it in bwd. Inside fwd, its "
                "parameters need no gradient, so mg.vjp gives an empty map there.",
            )
        return [(f"'{name}' of {path}", grad.get(parameter.id)) for name, parameter in argument.named_parameters()]
    container = trees.split(argument)
    assert container is not None
    spec, children = container
    try:
        child_grads = trees.children_like(spec, grad)
    except ValueError as error:
        raise TapeError(f"{rule_name} must nest each gradient as its argument is, but for {path}: {error}") from None
    named_grads = []
    for key, child, child_grad in zip(spec.keys, children, child_grads):
        named_grads += _flat_gradients(child, child_grad, rule_name, f"{path}.{key}")
    return named_grads


class _Backward:
    """The backward pass of one call. Its `inputs` are the arguments' tensors, followed by the residuals' tensors."""

    def __init__(self, call: _Call, output: TensorTemplate, residuals: TensorTemplate) -> None:
        self.call = call
        self.output = output
        self.residuals = residuals
        self.argument_count = len(call.arguments.tensors)

    def run_bwd(self, residuals: TensorTemplate, inputs: Tensors, result_grads: Tensors) -> dict[int, Tensor]:
        """Call `bwd`, and return its gradients by the position of the input."""
        call = self.call
        arguments, saved = inputs[: self.argument_count], inputs[self.argument_count :]
        nondiff_args = []
        if call.nondiff:
            copies = [x if gets else private_copy(x) for x, gets in zip(arguments, call.gets_gradient)]
            all_args = call.arguments.filled(copies)
            nondiff_args = [all_args[position] for position in call.nondiff]

        saved = [private_copy(x) for x in saved]
        # `bwd` may take `mg.vjp` of a module among the residuals, and that skips the parameters which are frozen.
        for position, parameter_id in residuals.parameter_ids.items():
            if parameter_id in call.trainable_ids:
                set_needs_grad(saved[position], True)

        remaining = iter(result_grads)
        g = self.output.filled(
            private_copy(next(remaining)) if _is_float(x) else zeros_like(x) for x in self.output.tensors
        )
        return call.gradients_by_position(call.bwd(*nondiff_args, residuals.filled(saved), g), arguments)

    def pull_back(self, needs: Sequence[bool], result_grads: Tensors, inputs: Tensors) -> dict[int, Tensor]:
        """The derivative rule of the call: see `CustomRule`."""
        if not mode.grad:
            grads = self.run_bwd(self.residuals, inputs, result_grads)
            return {i: grad for i, grad in grads.items() if needs[i]}

        # These gradients may be differentiated again, so they get a rule of their own, as the top of this file
        # explains.
        started_at = tick()
        grads = self.run_bwd(self.residuals, [_detached(x) for x in inputs], [_detached(g) for g in result_grads])
        positions = [i for i in grads if needs[i]]
        values = [grads[i] for i in positions]
        # If bwd has used a tensor from outside, the values stay on the tape, so that asking for its gradient raises.
        if not _uses_older_variable(values, started_at):
            values = [_detached(x) for x in values]
        second = _SecondBackward(self, positions, len(inputs))
        rule = CustomRule(self.call.name, len(values), second.gradients_on_tape, second.pull_back)
        return dict(zip(positions, attach_rule(values, [*inputs, *result_grads], rule)))


def _uses_older_variable(values: Tensors, started_at: int) -> bool:
    """Return whether the tape behind `values` reaches a tensor from before `started_at` that needs a gradient.

    Unlike `tape_between`, this ignores a newer leaf, such as the copy of a parameter that `bwd` differentiates.
    """
    pending = [x for x in values if x.requires_grad]
    seen = set()
    while pending:
        x = pending.pop()
        node = node_of(x)
        if (node or x).id < started_at:
            return True
        if node is None or node in seen:
            continue
        if is_forward_only(node) and not node.inputs and node.attrs["since"] < started_at:
            return True  # an outer `jvp` has dropped the tape that led to its variables
        seen.add(node)
        pending += [x for x in node.inputs or () if x.requires_grad]
    return False


class _SecondBackward:
    """The derivative of a backward pass. Its `operands` are that pass's inputs, followed by its incoming gradients."""

    def __init__(self, backward: _Backward, positions: list[int], input_count: int) -> None:
        self.backward = backward
        self.positions = positions  # The inputs for which the backward pass has returned a gradient.
        self.input_count = input_count

    def gradients_on_tape(self, operands: Tensors, runs_fwd: bool = True) -> Tensors:
        """Compute the results of the backward pass again. With `runs_fwd`, the residuals are computed again too."""
        backward = self.backward
        inputs, result_grads = operands[: self.input_count], operands[self.input_count :]
        residuals = backward.residuals
        if runs_fwd:
            arguments = inputs[: backward.argument_count]
            with _NoSideEffects(backward.call.name):
                _, residuals = backward.call.run_fwd(arguments)
            inputs = [*arguments, *residuals.tensors]
        with _NoSideEffects(backward.call.name):
            grads = backward.run_bwd(residuals, inputs, result_grads)
        return [grads[i] for i in self.positions]

    def pull_back(self, needs: Sequence[bool], seeds: Tensors, operands: Tensors) -> dict[int, Tensor]:
        # `mg.jvp` differentiates this backward pass with respect to its incoming gradients alone. The saved
        # residuals will do for that.
        runs_fwd = mode.grad or any(needs[: self.input_count])
        _, grads = results_and_gradients(
            lambda *tensors: self.gradients_on_tape(tensors, runs_fwd), operands, needs, seeds
        )
        return dict(zip(compress(range(len(needs)), needs), grads))


class _NoSideEffects(Interpreter):
    """Refuses a write to existing state, such as the random generator's, in a function that is run a second time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._started_at = tick()

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        if owner_of(target).id < self._started_at:
            raise TapeError(
                f"A second derivative of {self._name} runs its fwd and bwd again, so they must not draw random "
                "numbers or change a tensor from outside.",
                "Draw the numbers before the call, and pass them as an argument.",
            )
        self.rest.write(target, values, indices)  # `rest` is the interpreter that was in charge before this one

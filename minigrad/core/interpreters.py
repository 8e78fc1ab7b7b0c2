"""Interpreters: objects that take over `apply`, and so change what an op does for the length of a `with` block.

`mg.jit` uses an interpreter that adds each op to a graph instead of running it. `mg.vmap` uses one that applies each
op to a whole stack of examples, and `mg.detect_anomaly` one that inspects each result. This one prints the ops:

    >>> class Printer(Interpreter):
    ...     def apply(self, primitive, inputs, attrs):
    ...         print(primitive.name)
    ...         return apply(primitive, *inputs, **attrs)
    >>> x = mg.ones(2)
    >>> with Printer():
    ...     y = x * x + x
    multiply
    add

Interpreters nest, so each thread has a stack of them, whose top is `mode.interpreter`. The top interpreter gets every
op. While it handles that op, it is taken off the stack, so any op that it applies goes to the interpreter below. That
is why `Printer` does not call itself for ever. With an empty stack, the op simply runs: this is *eager mode*.

Some things are not ops, but an interpreter must still know of them: writing into a tensor, reading a value into
Python, asking a schedule for the learning rate. For these there are *hooks*, the attributes and methods of
`EagerMode`. Code such as an optimizer never asks which interpreters are active. It calls a hook on `current()`, and
the topmost interpreter that defines the hook answers. If no interpreter defines it, `EagerMode` answers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from minigrad.core.arrays import receive, set_at
from minigrad.core.device import Array, Device, run_on
from minigrad.core.dispatch import apply
from minigrad.core.dtypes import DType
from minigrad.core.modes import mode, using
from minigrad.core.primitive import Attrs, Primitive
from minigrad.core.tensors import Node, Tensor, wrap

R = TypeVar("R")


class EagerMode:
    """All the hooks that an interpreter may override, each with its behaviour in eager mode.

    Most hooks exist for the *tracer*, the interpreter of `mg.jit`, so in eager mode many of them do nothing. The
    arguments `action` and `cure` are the two halves of a possible error message: what the code is doing, and what the
    user could write instead. The *host* is the Python program, as opposed to the compiled code that it calls.
    """

    # Whether the values of tensors can be read. They cannot while a function is being traced.
    values_known = True
    # Whether the interpreter must see each op inside a derivative rule. If so, the backward sweep may not use a
    # backward kernel, which is a shortcut that computes an op's gradients directly on arrays.
    observes_derivatives = False
    # Whether the code is running inside `mg.vmap`.
    is_mapping = False
    # Whether the guards of `mg.jit` should cover the Python that is running. Guards are the checks that decide if
    # compiled code can be reused. A schedule needs no guards, since it is called again on every call.
    is_guarded = True
    # Whether the body of a loop such as `mg.scan` may read Python state that the guards cannot check.
    trusts_python_state = True
    # When the trace began, as a reading of `tick`, the counter that gives tensors their ids. A backward sweep cannot go
    # through a node that is older than that.
    started_at = 0

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Tensor:
        """Return a new tensor that holds a copy of data from Python."""
        # `np.array(array, dtype)` could keep an equal but distinct dtype object, such as an unpickled one. The package
        # compares dtypes with `is`, so use `astype`.
        array = np.asarray(array).astype(dtype, order="C")
        return wrap(array if device.kind == "cpu" else run_on(device, receive, array), device)

    def note_tensor(self, tensor: Tensor) -> Tensor:
        """Report a tensor that was wrapped around an op's result outside `apply`, and return that tensor.

        The tracer keeps a list of all the tensors that hold traced values, since some may outlive the trace.
        """
        return tensor

    def fixed_values(self, tensor: Tensor, action: str, cure: str) -> np.ndarray:
        """Return the tensor's values, for an `action` that can be compiled only if they are the same in every call.

        An example is indexing with a boolean mask, where the values decide the shape of the result.
        """
        return tensor.numpy()

    def difference(self, a: Tensor, b: Tensor) -> int | None:
        """Return `a - b` for two traced integers if that is the same in every call, and otherwise `None`.

        For example, the slice `x[i : i + 3]` has the length 3, whatever the value of `i`.
        """
        return None

    def lower_bound(self, tensor: Tensor) -> float:
        """Return a lower bound on the tensor's elements, or minus infinity if finding a bound would take any work."""
        data = tensor._data
        return float(data.item()) if type(data) is np.ndarray and data.size == 1 else -math.inf

    def note_eager_view(self, copy: Tensor, base: Tensor) -> None:
        """Report that `copy` is a copy of a part of `base`, where eager mode would have given a view of `base`."""

    def sample(self, tensor: Tensor) -> Array:
        """Return the tensor's values in the current call, so that an op can be run to find the shape of its result."""
        return tensor._data

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Write in place: `target[*indices] = values`. With no indices, overwrite all of `target`."""
        run_on(target.device, set_at, target._data, [index._data for index in indices], values._data)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Return `derivative()`, the gradients of the node's inputs. The backward sweep calls this for each node.

        A debugging tool overrides this hook to look at `grad`, the gradient of the node's result, or at the answer.
        """
        return derivative()

    def as_one_event(self, function: Callable[..., R], *args: object) -> R:
        """Return `function(*args)`, where `function` is a whole backward sweep or a whole optimizer update.

        When `mg.jit` runs a step's Python again, it may already know which ops the function would apply. It then
        skips the call. See `capture/grouped_events.py`.
        """
        return function(*args)

    def note_nan(self, node: Node, places: Tensor) -> None:
        """Report that a gradient becomes NaN where `places` is true, since a zero met the infinite slope of `node`."""

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """Return random numbers that differ between the examples of each enclosing `mg.vmap`.

        `draw(batch_shape)` must return one draw for each example. Outside `mg.vmap`, the batch shape is `()`.
        """
        return draw(())

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> float | Tensor:
        """Return a number that Python must compute afresh on every call, such as a scheduled learning rate.

        The number is `compute(value of counter)`, or `compute(0)` without a counter. The tracer returns a tensor that
        stands for the number. `source` is the user's object that `compute` consults, such as the schedule, or `None`.
        """
        return compute(0 if counter is None else int(counter._data))

    def refuse_while_tracing(self, action: str, cure: str) -> None:
        """Report an `action` that compiled code could not repeat, such as `.item()`. The tracer raises an error."""

    def note_custom_rule(self) -> None:
        """Report an op whose derivative rule is the user's Python, so `as_one_event` must not skip a backward sweep."""

    def note_custom_op(self) -> None:
        """Report an op whose forward function is the user's own Python, from `mg.custom_op`."""

    def for_compiled_code(self, compute: Callable[[int], float], source: object) -> Callable[[int], float]:
        """Return the function that compiled code should call in place of the `compute` that `from_host` was given.

        `mg.jit` wraps `compute`, in order to notice a schedule that changes the state which the step reads.
        """
        return compute

    def note_assumption(self) -> None:
        """Report a run-time check that the trace relies on. A call that fails the check runs in eager mode instead."""

    def can_start_again(self) -> bool:
        """Return whether all that the traced function has done so far could be undone, to run it again eagerly."""
        return False

    def depends_on(self, tensor: Tensor, read: Callable[[Tensor], object]) -> None:
        """Report that the ops to come depend on `read(tensor)`, so the trace holds only while that value is the same.

        For example, an optimizer finds a parameter's state by the parameter's id.
        """

    def note_changing(self, holder: object) -> None:
        """Report that the attributes of `holder` are about to change, so that an interpreter can restore them later."""


_EAGER_MODE = EagerMode()


class Interpreter:
    """The base class of interpreters. A `with` block pushes the interpreter onto this thread's stack.

    A subclass overrides `apply`, and any hooks of `EagerMode` that it cares about. The other hooks are looked up on
    the interpreter below.
    """

    below: Interpreter | None = None  # the next interpreter down the stack

    def __enter__(self) -> Self:
        self.below = mode.interpreter
        mode.interpreter = self
        return self

    def __exit__(self, *exception: object) -> None:
        mode.interpreter = self.below

    def __getattr__(self, name: str) -> Any:
        return getattr(self.below or _EAGER_MODE, name)

    def __call__(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        """Take one op from `dispatch.apply`, and step off the stack while `self.apply` handles it."""
        if primitive.is_inlined and self.looks_inside(inputs):
            return primitive.definition(*inputs, **attrs)
        try:
            mode.interpreter = self.below
            return self.apply(primitive, inputs, attrs)
        finally:
            mode.interpreter = self

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        """Handle one op, and return its result. By default, the op goes unchanged to the interpreter below."""
        return apply(primitive, *inputs, **attrs)

    def as_one_event(self, function: Callable[..., R], *args: object) -> R:
        """Call the function. An interpreter below must not skip the call, since this interpreter has to see the ops."""
        return function(*args)

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        """Return whether an inlined composite with these inputs should reach `apply` as the ops of its definition.

        A *composite* is an op that is defined in terms of simpler ops. It is *inlined* if those ops may go on the tape
        one by one, in its place.
        """
        return False

    @property
    def rest(self) -> EagerMode:
        """The rest of the stack, below this interpreter. An overriding hook passes a call on with `self.rest.hook`."""
        return self.below or _EAGER_MODE  # type: ignore[return-value]


def current() -> EagerMode:
    """Return the object to call hooks on: the top interpreter, or an `EagerMode` if the stack is empty."""
    return mode.interpreter or _EAGER_MODE


def refuse_while_tracing(action: str, cure: str) -> None:
    """Raise a `JitError` if a function is being traced, since compiled code could not repeat `action`."""
    current().refuse_while_tracing(action, cure)


def outside_trace() -> using:
    """Return a `with` block that hides its ops from all interpreters.

    Use it to create state that must outlive the traced call, such as an optimizer's momentum.
    """
    return using(interpreter=None)


class AbstractArray:
    """The base class of the placeholders that a tensor may hold in place of a real array, as it does in a trace.

    A placeholder has a shape and a dtype, but no values. Any attempt to use the values calls `refuse`.
    """

    __slots__ = ()
    is_mapped = False  # whether this placeholder stands for all the examples of a `mg.vmap`

    def refuse(self) -> NoReturn:
        """Raise an error that tells the user why the values cannot be read."""
        raise NotImplementedError

    def _refuse_any_arguments(self, *args: object, **kwargs: object) -> NoReturn:
        self.refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __matmul__ = _refuse_any_arguments

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

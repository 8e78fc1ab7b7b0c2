"""`Monitor`: a record of the loss, and of each layer's activations, gradients and updates, over training.

During a measured training step, a forward hook on each layer measures the layer's output, which is its *activation*.
An observer of the backward pass measures the gradient that comes back to that output. The weights are copied before the
step, and compared with their new values after it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad import nn
from minigrad.autodiff.models import Parameter, count_members, members
from minigrad.core import Node, Tensor, current, mode, refuse_while_tracing
from minigrad.core.errors import ShapeError
from minigrad.core.slots import unmapped
from minigrad.explain import plots
from minigrad.explain.probing import Observer, require_module, rms_of, tensors_in, values_of
from minigrad.explain.tapes import inputs_of, op_of
from minigrad.files.atomic import FilePath
from minigrad.nn.module import Module
from minigrad.text import counted, html_table, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each curve has a name, and maps the number of a training step to a value.
Curves = dict[str, dict[int, float]]


class _Sampler(Observer):
    """Measures the layers' outputs, and the gradients that come back to them, during one training step.

    `activations` and `gradients` map a layer's path to a root mean square for each call of the layer.
    """

    def __init__(self) -> None:
        self.activations: dict[str, list[float]] = {}
        self.gradients: dict[str, list[float]] = {}
        # The paths of the layers that returned a tensor, by the tensor's id, which is also the id of its node.
        self._paths_by_output: dict[int, list[str]] = {}

    def after_layer(self, path: str, layer: Module, args: object, output: object) -> None:
        """Measure the first float tensor in a layer's output, and note where its gradient will arrive."""
        tensor = next((x for x in tensors_in(output) if x.dtype.kind == "f"), None)
        if tensor is not None and mode.interpreter is not None and current().values_known:
            self.activations.setdefault(path, []).append(rms_of(values_of(tensor)))
            # An `nn.Ensemble` runs under `mg.vmap`, where the gradient arrives at the stack of all the members'
            # outputs. `unmapped` gives that stack.
            for receiver in {tensor, unmapped(tensor)}:
                # The backward pass may skip the nodes of these views, so the gradient is measured at their input.
                while op_of(receiver) in ("reshape", "transpose"):
                    receiver = inputs_of(receiver)[0]
                self._paths_by_output.setdefault(receiver.id, []).append(path)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        for path in self._paths_by_output.get(node.id, ()):
            self.gradients.setdefault(path, []).append(rms_of(values_of(grad)))
        return self.rest.pull_back(node, grad, derivative)


class Monitor:
    """A record of how training goes, layer by layer.

    Put `with monitor.step():` around each training step, give the losses to `log`, and call `plot` to see the curves.
    Each of the attributes has the form `{name: {step: value}}`. RMS stands for the root mean square of a tensor's
    elements.

    Args:
        model: The model whose layers are measured.
        every: One step in this many is measured. A measured step runs in eager mode, op by op, even if it is wrapped in
            `mg.jit`. The other steps run at full speed.

    Attributes:
        losses: The values that were given to `log`.
        activations: The RMS of each layer's output.
        gradients: The RMS of the gradient at each layer's output.
        updates: The RMS of each weight's change in one step, divided by the RMS of the weight.

    Examples:
        >>> model, opt = nn.Linear(2, 1), optim.SGDConfig().init()
        >>> monitor = mg.explain.Monitor(model, every=2)
        >>> for _ in range(3):
        ...     with monitor.step():
        ...         loss = model(mg.ones((4, 2))).square().mean()
        ...         _ = opt.step(0.1, model, loss.backward())
        ...     monitor.log(loss=loss)
        >>> list(monitor.losses["loss"]), list(monitor.updates["weight"])
        ([0, 1, 2], [0, 2])
    """

    def __init__(self, model: Module, every: int = 10) -> None:
        require_module("Monitor", model)
        if operator.index(every) < 1:
            raise ValueError(f"every is the number of steps between measurements, at least 1, but got {every}.")
        self._model = model
        self._every = every
        self._steps = 0
        self.losses: Curves = {}
        self.activations: Curves = {}
        self.gradients: Curves = {}
        self.updates: Curves = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Return a context manager to put around one whole training step: forward pass, backward pass and update."""
        refuse_while_tracing("a Monitor's step", "Put the `with` around the call of the jitted function.")
        number = self._steps
        self._steps += 1
        if number % self._every:
            yield
            return
        params = _weights_to_measure(self._model)
        before = {path: param.numpy() for path, param in params.items()}
        sampler = _Sampler()
        with ExitStack() as hooks, sampler:
            for path, layer in self._model.named_modules():
                if _is_worth_measuring(layer):
                    hook = functools.partial(sampler.after_layer, path or type(layer).__name__)
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield
        for curves, samples in ((self.activations, sampler.activations), (self.gradients, sampler.gradients)):
            # Both kinds of curve are kept in the order in which the layers ran in the forward pass.
            for path in filter(samples.__contains__, sampler.activations):
                curves.setdefault(path, {})[number] = rms_of(np.array(samples[path]))
        for path, old in before.items():
            with np.errstate(all="ignore"):
                change, size = rms_of(params[path].numpy() - old), rms_of(old)
            self.updates.setdefault(path, {})[number] = change / size if size else math.nan

    def log(self, **losses: float | Tensor) -> None:
        """Add a point to each named curve, as in `monitor.log(train=loss, test=test_loss)`.

        The point is placed at the latest step. If the curve already has a point there, the new point goes one step
        after the curve's last, so `log` also works without `step`.

        Args:
            **losses: For each curve's name, a number or a tensor with one element.
        """
        refuse_while_tracing("a Monitor's log", "Return the loss, and log it outside.")
        for name, value in losses.items():
            if isinstance(value, Tensor) and value.size != 1:
                raise ShapeError(
                    f"Monitor.log needs one number for '{name}', but got shape {value.shape}.", "Use .mean()."
                )
            loss = float(value)
            curve = self.losses.setdefault(name, {})
            last_logged = next(reversed(curve), -1)
            curve[max(self._steps - 1, last_logged + 1)] = loss

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib figure of all the curves.

        Args:
            path: If given, the figure is also saved to this file.
        """
        if not (self.losses or self.activations or self.updates):
            raise ValueError("There is nothing to plot yet. Train inside `with monitor.step():`, or call monitor.log.")
        figure = plots.training_figure(self.losses, self.activations, self.gradients, self.updates)
        if path is not None:
            figure.savefig(path)
        return figure

    def _table(self) -> list[list[str]]:
        groups = {
            "loss": self.losses,
            "activation": self.activations,
            "gradient": self.gradients,
            "update": self.updates,
        }
        table = [["Curve", "Name", "First", "Last"]]
        for kind, curves in groups.items():
            for name, curve in curves.items():
                first, last = next(iter(curve.values())), next(reversed(curve.values()))
                table.append([kind, name, f"{first:.3g}", f"{last:.3g}"])
        return table

    def __repr__(self) -> str:
        return f"Monitor of {counted(self._steps, 'step')}\n{text_table(self._table(), numeric=[2, 3])}"

    def _repr_html_(self) -> str:
        try:
            return plots.as_html(self.plot())
        except (ImportError, ValueError):  # Either matplotlib is missing, or there is nothing to plot.
            return html_table(self._table(), numeric=[2, 3])


def _weights_to_measure(model: Module) -> dict[str, Parameter]:
    """Return the trainable parameters with two or more axes, by path, or all the trainable ones if there are none."""
    trainable = {path: param for path, param in model.named_parameters() if param.requires_grad}
    weights = {}
    for path, param in trainable.items():
        # A parameter of an `nn.Ensemble` has an extra first axis for the members, which does not count.
        own_axes = param.ndim - 1 if count_members(param) else param.ndim
        if own_axes > 1:
            weights[path] = param
    return weights or trainable


def _is_worth_measuring(layer: Module) -> bool:
    """Return whether a module computes something itself, rather than holding layers or passing values along."""
    held = members(layer)  # the submodules and parameters in the layer's own attributes
    computes = not held or any(isinstance(item, Parameter) for _, item in held)
    return computes and not isinstance(layer, (nn.Dropout, nn.Flatten, nn.Identity))

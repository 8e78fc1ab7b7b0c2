"""`Monitor`: a record of the loss, and of each layer's activations, gradients and updates, over training."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.autodiff.models import Parameter, count_members, members
from minigrad.core import Node, Tensor, current, host_only, mode
from minigrad.core.errors import ShapeError
from minigrad.core.slots import unmapped
from minigrad.explain import plots
from minigrad.explain.probing import Observer, require_module, rms_of, tensors_in, values_of
from minigrad.explain.tapes import inputs_of, op_of
from minigrad.files.atomic import FilePath
from minigrad.nn.module import Module
from minigrad.text import counted, html_table, text_table

Curves = dict[str, dict[int, float]]


class _Sampler(Observer):
    """Measures the layers' outputs, and the gradients that come back to them, during one step."""

    def __init__(self) -> None:
        self.activations: dict[str, list[float]] = {}
        self.gradients: dict[str, list[float]] = {}
        self._awaited: dict[int, list[str]] = {}

    def after_layer(self, path: str, layer: Module, args: object, output: object) -> None:
        tensor = next((x for x in tensors_in(output) if x.dtype.kind == "f"), None)
        if tensor is not None and mode.interpreter is not None and current().values_known:
            self.activations.setdefault(path, []).append(rms_of(values_of(tensor)))
            for each in {tensor, unmapped(tensor)}:  # in an ensemble, the gradient comes to the members' stack
                while op_of(each) in ("reshape", "transpose"):  # the sweep may skip these
                    each = inputs_of(each)[0]
                self._awaited.setdefault(each.id, []).append(path)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        for path in self._awaited.get(node.id, ()):
            self.gradients.setdefault(path, []).append(rms_of(values_of(grad)))
        return self.rest.pull_back(node, grad, derivative)


class Monitor:
    """Records training. Put `with monitor.step():` around each step, and give numbers to `log`.

    One step in `every` is measured, and runs plain even if it is jitted; the others run at full speed.
    `activations` and `gradients` hold the root mean square of each layer's output and of the gradient
    there, `updates` that of each weight's change over that of the weight, and `losses` what was logged.
    Each is `{name: {step: value}}`.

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
        self._model, self._every, self._steps = model, every, 0
        self.losses: Curves = {}
        self.activations: Curves = {}
        self.gradients: Curves = {}
        self.updates: Curves = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """A block that holds one training step: forward, backward and update."""
        host_only("a Monitor's step", "Put the `with` around the call of the jitted function.")
        number = self._steps
        self._steps += 1
        if number % self._every:
            yield
            return
        params = {path: param for path, param in self._model.named_parameters() if param.requires_grad}
        params = {
            path: param for path, param in params.items() if param.ndim > 1 + bool(count_members(param))
        } or params
        before = {path: param.numpy() for path, param in params.items()}
        sampler = _Sampler()
        with ExitStack() as hooks, sampler:
            for path, layer in self._model.named_modules():
                if _is_worth_watching(layer):
                    hook = functools.partial(sampler.after_layer, path or type(layer).__name__)
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield
        for curves, samples in ((self.activations, sampler.activations), (self.gradients, sampler.gradients)):
            for path in filter(samples.__contains__, sampler.activations):  # in the order in which they run
                curves.setdefault(path, {})[number] = rms_of(np.array(samples[path]))
        for path, old in before.items():
            with np.errstate(all="ignore"):
                change, size = rms_of(params[path].numpy() - old), rms_of(old)
            self.updates.setdefault(path, {})[number] = change / size if size else math.nan

    def log(self, **losses: float | Tensor) -> None:
        """Add a point to each named curve, at the latest step: `monitor.log(train=loss, test=test_loss)`.

        With no step since a curve's last point, the new one follows it, so `log` also works by itself.
        """
        host_only("a Monitor's log", "Return the loss, and log it outside.")
        for name, value in losses.items():
            if isinstance(value, Tensor) and value.size != 1:
                raise ShapeError(
                    f"Monitor.log needs one number for '{name}', but got shape {value.shape}.", "Use .mean()."
                )
            number, curve = float(value), self.losses.setdefault(name, {})
            curve[max(self._steps - 1, next(reversed(curve), -1) + 1)] = number

    def plot(self, path: FilePath | None = None) -> Any:
        """A matplotlib figure of all the curves, which is also saved if `path` is given."""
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
        return [["Curve", "Name", "First", "Last"]] + [
            [kind, name, f"{next(iter(curve.values())):.3g}", f"{next(reversed(curve.values())):.3g}"]
            for kind, curves in groups.items()
            for name, curve in curves.items()
        ]

    def __repr__(self) -> str:
        return f"Monitor of {counted(self._steps, 'step')}\n{text_table(self._table(), numeric=[2, 3])}"

    def _repr_html_(self) -> str:
        try:
            return plots.as_html(self.plot())
        except (ImportError, ValueError):  # no matplotlib, or nothing to plot
            return html_table(self._table(), numeric=[2, 3])


def _is_worth_watching(layer: Module) -> bool:
    computes = not members(layer) or any(isinstance(member, Parameter) for _, member in members(layer))
    return computes and not isinstance(layer, (nn.Dropout, nn.Flatten, nn.Identity))

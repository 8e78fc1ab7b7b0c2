"""`mg.summary`: a model's layers as a table."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from minigrad import nn
from minigrad.autodiff.models import Parameter, members, walk
from minigrad.core import Tensor, host_only, no_grad, outside_trace, trees
from minigrad.core.trees import join_path
from minigrad.explain.probing import require_module, unchanged
from minigrad.nn.module import Module
from minigrad.nn.module_paths import title_of
from minigrad.text import counted, escaped, html_table, listed, text_table


class Row(NamedTuple):
    path: str
    layer: str
    output: Any  # a shape, or shapes nested as the output is; None if the layer did not run
    parameters: int  # its own, without those of the layers inside it or those that an earlier row counted
    notes: str


class Summary:
    """What `mg.summary` returns.

    `rows` has one `(path, layer, output, parameters, notes)` for each module. `total`, `trainable`
    and `frozen` count the numbers in the parameters, tied ones once.
    """

    def __init__(self, rows: list[Row], params: list[Parameter]) -> None:
        self.rows = rows
        self.total = sum(param.size for param in params)
        self.trainable = sum(param.size for param in params if param.requires_grad)
        self.frozen = self.total - self.trainable
        self._bytes = sum(param.size * param.dtype.itemsize for param in params)

    def _table(self) -> list[list[str]]:
        table = [["Path", "Layer", "Output", "Parameters", "Notes"]]
        above: list[str] = []
        for path, layer, output, parameters, notes in self.rows:
            above = [parent for parent in above if path.startswith(f"{parent}.")]
            name = "  " * (len(above) + 1) + path if path else "(model)"
            table.append(
                [name, layer, "" if output is None else str(output), f"{parameters:,}" if parameters else "", notes]
            )
            above.append(path)
        return table

    def _totals(self) -> str:
        size = f"{self._bytes / 1e6:,.1f} MB" if self._bytes >= 1e6 else f"{self._bytes / 1e3:.1f} kB"
        return f"{counted(self.total, 'parameter')} ({size}): {self.trainable:,} trainable, {self.frozen:,} frozen"

    def __repr__(self) -> str:
        return f"{text_table(self._table(), numeric=[3])}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        return f"{html_table(self._table(), numeric=[3])}<p>{escaped(self._totals())}</p>"


def summary(model: Module, /, *inputs: Any, **keywords: Any) -> Summary:
    """The layers of `model`, with their parameter counts, and their output shapes for `model(*inputs, **keywords)`.

    With no inputs, the model is not run. Weights, running statistics and the random state stay as they were.

    >>> mg.summary(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2).freeze()), mg.ones((5, 4)))
    Path     Layer         Output  Parameters  Notes
    -------  ------------  ------  ----------  ------
    (model)  Sequential    (5, 2)
      0      Linear(4, 8)  (5, 8)          40
      1      ReLU          (5, 8)
      2      Linear(8, 2)  (5, 2)          18  frozen
    <BLANKLINE>
    58 parameters (0.2 kB): 40 trainable, 18 frozen
    """
    require_module("mg.summary", model)
    host_only("mg.summary", "Call it outside the function.")
    outputs = _run(model, inputs, keywords) if inputs or keywords else None
    return Summary(list(_rows(model, outputs)), list(model.parameters()))


def _run(model: Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[int, list[Any]]:
    """The output shapes of every call of every module, by the module's `id`."""
    outputs: dict[int, list[Any]] = defaultdict(list)
    with outside_trace(), unchanged(model), no_grad():
        for module in model.modules():
            module.register_forward_hook(partial(_note_shapes, outputs[id(module)]))  # an ensemble runs a copy of it
            if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
                module.training = False  # the shapes are the same, and one example is enough
        model(*inputs, **keywords)
    return outputs


def _note_shapes(calls: list[Any], layer: Module, args: object, output: object) -> None:
    calls.append(_shapes(output))


def _shapes(output: object) -> Any:
    """Nested in lists and dicts, so that a tuple is always a shape."""
    if output is None or (level := trees.split(output, trees.is_settings)) is None:
        return output.shape if isinstance(output, Tensor) else None
    shapes = [_shapes(child) for child in level[1]]
    return shapes if isinstance(output, (list, tuple)) else dict(zip(level[0].keys, shapes))


def _rows(model: Module, outputs: dict[int, list[Any]] | None) -> Iterator[Row]:
    first_paths = {id(param): path for path, param in model.named_parameters()}
    places = Counter(id(item) for _, item, _ in walk(model))
    for path, module in model.named_modules():
        own = {join_path(path, name): item for name, item in members(module) if isinstance(item, Parameter)}
        notes = []
        frozen = [name.rpartition(".")[2] for name, param in own.items() if not param.requires_grad]
        if frozen:
            notes.append("frozen" if len(frozen) == len(own) else f"{listed(frozen)} frozen")
        if ties := [first_paths[id(param)] for name, param in own.items() if first_paths[id(param)] != name]:
            notes.append(f"tied to {listed(ties)}")
        if places[id(module)] > 1:
            notes.append(f"shared by {places[id(module)]} paths")
        calls = (outputs or {}).get(id(module), [])
        if len(calls) > 1:
            notes.append(f"called {len(calls)} times")
        elif outputs is not None and not calls and type(module).forward is not Module.forward:
            notes.append("not called")
        count = sum(param.size for name, param in own.items() if first_paths[id(param)] == name)
        yield Row(path, title_of(module), calls[0] if calls else None, count, ", ".join(notes))

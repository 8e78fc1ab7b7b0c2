"""`mg.summary`: a table of a model's layers, with their output shapes and parameter counts.

The shapes come from running the model once, with a hook on each module. Whatever that run changes is then undone.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from minigrad import nn
from minigrad.autodiff.models import Parameter, members, walk
from minigrad.core import Tensor, no_grad, outside_trace, refuse_while_tracing, trees
from minigrad.core.trees import join_path
from minigrad.explain.probing import require_module, unchanged
from minigrad.nn.module import Module
from minigrad.nn.module_paths import title_of
from minigrad.text import counted, escaped, html_table, listed, text_table

# A tensor's shape, or shapes nested as a layer's output is. `None` stands for anything that is not a tensor.
_Shapes: TypeAlias = "tuple[int, ...] | list[_Shapes] | dict[object, _Shapes] | None"


class Row(NamedTuple):
    """One module's row of a `Summary`.

    Attributes:
        path: Where the module is kept in the model, such as `blocks.0`. It is empty for the model itself.
        layer: The module's class and main settings, such as `Linear(4, 8)`.
        output: The shape of the output of its first call, or shapes nested as the output is. None if it did not run.
        parameters: The number of elements in the module's own parameters. This leaves out the parameters of the
            layers inside it, and those that an earlier row counted.
        notes: Remarks such as "frozen" or "not called".
    """

    path: str
    layer: str
    output: Any
    parameters: int
    notes: str


class Summary:
    """The table that `mg.summary` returns. It prints as text, and a notebook shows it as HTML.

    Args:
        rows: The rows of the table.
        params: The model's parameters, each listed once.

    Attributes:
        rows: A named tuple `(path, layer, output, parameters, notes)` for each module.
        total: The number of elements in all the parameters. A parameter that several layers share counts once.
        trainable: How many of those elements need a gradient.
        frozen: How many of those elements do not.

    Examples:
        >>> report = mg.summary(nn.Linear(4, 2))
        >>> report.total, report.trainable, report.frozen
        (10, 10, 0)
    """

    def __init__(self, rows: list[Row], params: list[Parameter]) -> None:
        self.rows = rows
        self.total = sum(param.size for param in params)
        self.trainable = sum(param.size for param in params if param.requires_grad)
        self.frozen = self.total - self.trainable
        self._bytes = sum(param.size * param.dtype.itemsize for param in params)

    def _table(self) -> list[list[str]]:
        table = [["Path", "Layer", "Output", "Parameters", "Notes"]]
        # A row is indented by the number of earlier rows whose modules enclose it.
        ancestors: list[str] = []
        for path, layer, output, parameters, notes in self.rows:
            ancestors = [parent for parent in ancestors if path.startswith(f"{parent}.")]
            name = "  " * (len(ancestors) + 1) + path if path else "(model)"
            shape = "" if output is None else str(output)
            count = f"{parameters:,}" if parameters else ""
            table.append([name, layer, shape, count, notes])
            ancestors.append(path)
        return table

    def _totals(self) -> str:
        size = f"{self._bytes / 1e6:,.1f} MB" if self._bytes >= 1e6 else f"{self._bytes / 1e3:.1f} kB"
        return f"{counted(self.total, 'parameter')} ({size}): {self.trainable:,} trainable, {self.frozen:,} frozen"

    def __repr__(self) -> str:
        return f"{text_table(self._table(), numeric=[3])}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        return f"{html_table(self._table(), numeric=[3])}<p>{escaped(self._totals())}</p>"


def summary(model: Module, /, *inputs: object, **keywords: object) -> Summary:
    """Return a table of a model's layers, with their parameter counts and output shapes.

    The shapes come from one call of `model(*inputs, **keywords)`. The weights, running statistics and random state are
    the same afterwards as before.

    Args:
        model: The module to describe.
        *inputs: The model's arguments. With no arguments at all, the model is not run, and the table has no shapes.
        **keywords: The model's keyword arguments.

    Examples:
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
    refuse_while_tracing("mg.summary", "Call it outside the function.")
    outputs = _run(model, inputs, keywords) if inputs or keywords else None
    return Summary(list(_rows(model, outputs)), list(model.parameters()))


def _run(model: Module, inputs: tuple[object, ...], keywords: dict[str, object]) -> dict[int, list[_Shapes]]:
    """Run the model, and return the output shapes of every call of every module, by `id(module)`."""
    outputs: dict[int, list[_Shapes]] = defaultdict(list)
    with outside_trace(), unchanged(model), no_grad():
        for module in model.modules():
            # The hook is given its list now. It could not look the list up from the layer that calls it, since an
            # `nn.Ensemble` runs a copy of the module.
            module.register_forward_hook(partial(_note_shapes, outputs[id(module)]))
            if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
                # Evaluation mode gives the same shapes, and unlike training mode it accepts a batch of one example.
                module.training = False
        model(*inputs, **keywords)
    return outputs


def _note_shapes(calls: list[_Shapes], layer: Module, args: object, output: object) -> None:
    calls.append(_shapes(output))


def _shapes(output: object) -> _Shapes:
    """Return the shapes of the tensors in `output`, nested in lists and dicts, so that a tuple is always a shape."""
    # An object of settings, such as a config with no tensor in it, is not opened.
    level = None if output is None else trees.split(output, trees.is_settings)
    if level is None:
        return output.shape if isinstance(output, Tensor) else None
    shell, children = level
    shapes = [_shapes(child) for child in children]
    return shapes if isinstance(output, (list, tuple)) else dict(zip(shell.keys, shapes))


def _rows(model: Module, outputs: dict[int, list[_Shapes]] | None) -> Iterator[Row]:
    """Yield a row for each module. `outputs` is the result of `_run`, or None if the model was not run."""
    first_paths = {id(param): path for path, param in model.named_parameters()}
    path_counts = Counter(id(item) for _, item, _ in walk(model))
    for path, module in model.named_modules():
        own = {join_path(path, name): item for name, item in members(module) if isinstance(item, Parameter)}
        notes = []
        frozen = [name.rpartition(".")[2] for name, param in own.items() if not param.requires_grad]
        if frozen:
            notes.append("frozen" if len(frozen) == len(own) else f"{listed(frozen)} frozen")
        ties = [first_paths[id(param)] for name, param in own.items() if first_paths[id(param)] != name]
        if ties:
            notes.append(f"tied to {listed(ties)}")
        if path_counts[id(module)] > 1:
            notes.append(f"shared by {path_counts[id(module)]} paths")
        calls = (outputs or {}).get(id(module), [])
        if len(calls) > 1:
            notes.append(f"called {len(calls)} times")
        elif outputs is not None and not calls and type(module).forward is not Module.forward:
            notes.append("not called")
        count = sum(param.size for name, param in own.items() if first_paths[id(param)] == name)
        yield Row(path, title_of(module), calls[0] if calls else None, count, ", ".join(notes))

"""Rewriting the imports, and spelling minigrad's names in the way that the program's imports allow.

`import torch.nn as nn` becomes `from minigrad import nn`, so the rest of the program can go on saying `nn`. An import
with no counterpart is dropped, and the rules rewrite its uses. The result never imports PyTorch. That is why porting
it again changes nothing.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import libcst as cst

from minigrad.porting.rewriter import names
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.syntax import Expression, dotted

# The modules that are imported when new code needs them, with their usual names.
_USUAL_NAMES = {"minigrad": "mg", "minigrad.nn.functional": "F", "itertools": "itertools"}
_NEEDS_PYTORCH = {
    "torchvision": "Take the data from mg.data, such as mg.data.mnist(folder), or from arrays, and augment it with "
    "mg.data.augment. Write a model out with nn's layers, and load its weights from a safetensors file.",
    "lightning": "Write the training loop out: call the model, and then opt.step(loss.backward()).",
    "torchsummary": "Use mg.summary(model, x).",
    "torchviz": "Use mg.draw(loss).",
    "torchmetrics": "Compute the metric with tensor ops, or with scikit-learn on x.numpy().",
}
_NEEDS_PYTORCH |= {"pytorch_lightning": _NEEDS_PYTORCH["lightning"], "torchinfo": _NEEDS_PYTORCH["torchsummary"]}
_OTHERS_THAT_NEED_PYTORCH = ("d2l", "timm", "transformers", "accelerate", "fastai", "ignite", "kornia", "dgl", "pyro")


def modules_named_by(statement: cst.Import | cst.ImportFrom) -> list[str]:
    if isinstance(statement, cst.ImportFrom):
        return [] if statement.relative else [dotted(statement.module)]
    return [dotted(alias.name) for alias in statement.names]


def warning_for(module: str) -> str:
    """Return a warning if this module is a library that is built on PyTorch, and otherwise an empty string."""
    library = module.partition(".")[0]
    if library == "torch" or not ("torch" in module or library in (*_NEEDS_PYTORCH, *_OTHERS_THAT_NEED_PYTORCH)):
        return ""
    cure = _NEEDS_PYTORCH.get(library, "Replace what it does, or convert each result with mg.tensor(x.numpy()).")
    return f"{library} works with PyTorch's tensors, and has no counterpart. {cure}"


def _import_line(path: str, variable: str) -> str:
    home, _, name = path.rpartition(".")
    renaming = "" if variable == name else f" as {variable}"
    return f"from {home} import {name}{renaming}" if home else f"import {name}{renaming}"


@functools.cache
def _expression(code: str) -> Expression:
    return cst.parse_expression(code)


def _statement(code: str) -> Any:
    return cst.ensure_type(cst.parse_statement(code), cst.SimpleStatementLine).body[0]


class Imports:
    """The imports of one program.

    Attributes:
        statements: The statements that import from PyTorch.
        pytorch_paths: The path in PyTorch of each variable that they bind.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        everything: list[cst.Import | cst.ImportFrom] = [*facts.nodes(cst.Import), *facts.nodes(cst.ImportFrom)]
        everything.sort(key=facts.order.__getitem__)
        self.statements = [node for node in everything if any(map(names.is_pytorch, modules_named_by(node)))]
        self.pytorch_paths: dict[str, str] = {}
        self._variables: dict[str, str] = {}  # the variable that holds each module throughout the result
        self._missing: list[str] = []  # the modules that new code has used, and whose import has to be added
        for statement in everything:
            for variable, path in names.imported_by(statement):
                if names.is_pytorch(path):
                    self.pytorch_paths[variable] = path
                    path = names.counterpart(path) if path != "torch" else ""
                if path and self._is_visible_everywhere(statement, variable):
                    self._variables.setdefault(path, variable)

    def _is_visible_everywhere(self, statement: cst.CSTNode, variable: str) -> bool:
        """Return whether the import stands with the first ones of PyTorch, and nothing else binds its variable."""
        facts = self._facts
        if not self.statements or facts.block_of(statement) is not facts.block_of(self.statements[0]):
            return False
        line = facts.parents[statement]
        earlier = [node for node in facts.nodes(cst.Call) if facts.order[node] < facts.order[line]]
        if facts.block_of(line) not in facts.modules or any(names.is_pytorch(facts.path(n.func)) for n in earlier):
            return False
        bindings = [use for use in facts.uses[variable] if facts.is_binding(use)]
        return all(facts.enclosing(use, cst.Import, cst.ImportFrom) for use in bindings)

    def spell(self, path: str) -> Expression:
        """Return the code for a path such as `minigrad.nn.Linear`, and note any import that it needs."""
        if path not in self._variables and path in _USUAL_NAMES:
            variable = _USUAL_NAMES[path]
            if self._facts.uses.get(variable):  # The program uses the usual name for something else.
                variable = "" if "." in path else path
            if variable:
                self._variables[path] = variable
                self._missing.append(path)
        if path in self._variables:
            return _expression(self._variables[path])
        home, _, name = path.rpartition(".")
        return cst.Attribute(self.spell(home), cst.Name(name))

    def is_spelled_out(self, node: Expression) -> bool:
        """Return whether an expression names something of PyTorch's through an import, and not through a variable."""
        root: Any = node
        while isinstance(root, cst.Attribute):
            root = root.value
        path = self._facts.path(root)
        if not (isinstance(root, cst.Name) and names.is_pytorch(path)):
            return False
        return self.pytorch_paths.get(root.value) == path or not any(
            map(self._facts.is_binding, self._facts.uses[root.value])
        )

    def respell(self, node: Expression, path: str) -> Expression:
        """Return the code for `path`, in place of one of PyTorch's names. It starts as that did, if it can."""
        variable = dotted(node).partition(".")[0]
        held = self.pytorch_paths.get(variable, "torch")
        start = names.counterpart(held) if held != "torch" else ""
        if start and f"{path}.".startswith(f"{start}."):
            return _expression(variable + path.removeprefix(start))
        return self.spell(path)

    def rewrite(self, statement: cst.Import | cst.ImportFrom) -> list[Any]:
        """Return the statements that replace an import from PyTorch. `import torch` is left to `missing`."""
        if isinstance(statement.names, cst.ImportStar):
            return []  # Every use of one of its names is spelled in full.
        lines: list[str] = []
        for alias, (variable, path) in zip(statement.names, names.imported_by(statement)):
            ours = names.counterpart(path) if names.is_pytorch(path) and path != "torch" else ""
            if not names.is_pytorch(path):
                lines.append(f"import {dotted(alias.name)}" + (f" as {variable}" if alias.asname else ""))
            elif ours and isinstance(names.look_up(ours.rpartition(".")[0]), types.ModuleType):
                line = _import_line(ours, variable)
                start, _, name = line.partition(" import ")
                if lines and lines[-1].startswith(f"{start} import "):
                    lines[-1] += f", {name}"
                else:
                    lines.append(line)
        return list(map(_statement, lines))

    def missing(self) -> list[Any]:
        """Return the imports that the new code needs."""
        return [_statement(_import_line(path, self._variables[path])) for path in sorted(self._missing)]

"""`mg.draw`: the tape as a Graphviz picture."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from minigrad.autodiff.models import Parameter
from minigrad.core import Tensor, host_only, outside_trace
from minigrad.core.errors import TapeError
from minigrad.core.slots import name_of, node_of
from minigrad.core.system import IN_A_BROWSER
from minigrad.explain.folding import Box, fold
from minigrad.explain.tapes import Names, inputs_of, key_of, op_of, owners_of, read_tape
from minigrad.files.atomic import FilePath
from minigrad.nn.module import Module
from minigrad.nn.module_paths import title_of
from minigrad.text import counted, printable

_LEAF, _CONSTANT, _OP, _MODULE = "#cfe3f7", "#eeeeee", "#ffffff", "#fde9c4"
_LONGEST_LINE = 200


class Drawing(str):
    """What `mg.draw` returns: a string of DOT text, which a notebook shows as a picture."""

    def save(self, path: FilePath) -> None:
        """Write a `.dot` file, or with Graphviz installed an `.svg`, `.png` or `.pdf`."""
        kind = os.path.splitext(path)[1][1:].lower()
        if kind not in ("dot", "gv", "svg", "png", "pdf"):
            raise ValueError(f"Cannot tell the format of '{os.fspath(path)}'. End it in .dot, .svg, .png or .pdf.")
        content = self.encode() if kind in ("dot", "gv") else self._render(kind)
        with open(os.path.expanduser(path), "wb") as file:
            file.write(content)

    def _render(self, kind: str) -> bytes:
        import subprocess

        if IN_A_BROWSER:
            raise RuntimeError(f"Making a .{kind} needs Graphviz, which a browser cannot run. Save a .dot file.")
        try:
            done = subprocess.run(["dot", f"-T{kind}"], input=self.encode(), capture_output=True)
        except FileNotFoundError:
            raise RuntimeError(
                f"Making a .{kind} needs Graphviz's `dot` program, which is not on the PATH. Install it "
                "(`apt install graphviz` or `brew install graphviz`), or save a .dot file."
            ) from None
        if done.returncode:
            raise RuntimeError(f"Graphviz could not make a .{kind}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def _repr_svg_(self) -> str | None:
        try:
            return self._render("svg").decode()
        except RuntimeError:
            return None  # the notebook falls back on the text

    def __repr__(self) -> str:
        return str(self)


def draw(tensor: Tensor, names: Module | Mapping[str, Tensor] | None = None, *, max_nodes: int = 100) -> Drawing:
    """The tape behind `tensor`, with shapes, and for scalars their values and gradients. The tape stays usable.

    Parameters carry their paths in the model that holds them. `names` says which model, or is a dict that
    names any tensors. A graph of more than `max_nodes` boxes is folded by module.

    >>> a = mg.tensor(3.0, requires_grad=True)
    >>> picture = mg.draw(a * a, {"a": a})
    >>> r"a\\nvalue 3\\ngrad 6" in picture
    True
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"mg.draw needs a tensor, such as model(x) or a loss, but got a {type(tensor).__name__}.")
    given = names if isinstance(names, Mapping) else {}
    if not (names is None or isinstance(names, (Module, Mapping))) or not all(
        isinstance(x, Tensor) for x in given.values()
    ):
        raise TypeError("mg.draw's names is a model, or a dict from names to tensors such as {'w': w}.")
    if max_nodes < 1:
        raise ValueError(f"max_nodes must be at least 1, but got {max_nodes}.")
    host_only("mg.draw", "Draw a result that was computed without mg.jit.")
    leaves, results = read_tape("mg.draw", tensor)
    known = Names([names] if isinstance(names, Module) else owners_of(leaves))
    labels = {key: " = ".join(paths) for key, paths in known.paths.items()}
    labels.update({key_of(x): str(name) for name, x in given.items()})
    boxes = fold(leaves, results, known, max_nodes)
    return Drawing("\n".join(_dot(boxes, known, labels, _scalar_gradients(tensor, boxes))) + "\n")


def _shown(box: Box) -> Tensor:
    """The tensor that a box gives: its newest result, or its leaf."""
    return max(box.tensors, key=lambda x: (node_of(x) is not None, x.id))


def _scalar_gradients(root: Tensor, boxes: list[Box]) -> Mapping[int, Tensor]:
    scalars = [x for x in map(_shown, boxes) if x.size == 1 and x.requires_grad]
    if root.size == 1 and scalars:
        with outside_trace(), suppress(TapeError):  # after an optimizer step, the graph is still worth seeing
            grads = root.backward(keep=scalars, retain_graph=True)
            return {x.id: grads[x] for x in scalars if x in grads}
    return {}


def _dot(boxes: list[Box], names: Names, labels: dict[int, str], grads: Mapping[int, Tensor]) -> Iterator[str]:
    yield "digraph tape {"
    is_formula = len(boxes) <= 12 and all(_shown(box).size == 1 for box in boxes)
    yield f"  rankdir={'LR' if is_formula else 'TB'}; ranksep=0.3;"
    yield '  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11, color="#666666"];'
    yield '  edge [color="#666666", arrowsize=0.7];'
    for number, box in enumerate(boxes):
        tensor = _shown(box)
        lines, colour = _heading(box, names, labels)
        if tensor.size == 1:
            value = tensor.item()
            lines.append(f"value {value:.4g}" if isinstance(value, float) else f"value {value}")
            lines += [f"grad {grads[tensor.id].item():.4g}"] if tensor.id in grads else []
        details = [str(tensor.shape)] * bool(tensor.ndim) + [str(tensor.dtype)] * (tensor.dtype != "float32")
        details += [f"on {tensor.device}"] * (tensor.device != "cpu")
        label = "\\n".join(_quoted(line) for line in [*lines, " ".join(details)] if line)
        yield f'  n{number} [label="{label}", fillcolor="{colour}"];'
    places = {key_of(x): number for number, box in enumerate(boxes) for x in box.tensors}
    for number, box in enumerate(boxes):
        sources = [places[key_of(x)] for result in box.tensors for x in inputs_of(result)]
        for source in sources if len(box.tensors) == 1 else dict.fromkeys(sources):  # x * x has two arrows
            if source != number:
                yield f"  n{source} -> n{number};"
    yield "}"


def _heading(box: Box, names: Names, labels: dict[int, str]) -> tuple[list[str], str]:
    """What a box is called, and its colour."""
    tensor = _shown(box)
    ops = Counter(op_of(x) for x in box.tensors if op_of(x))
    if box.module:
        module = names.modules[box.module]
        size = sum(param.size for param in module.parameters())
        return [box.module, title_of(module), f"{counted(size, 'parameter')}, {counted(ops.total(), 'op')}"], _MODULE
    name = labels.get(key_of(tensor), "")
    if ops.total() > 1:
        common = [op for op, _ in ops.most_common(3)] + ["..."] * (len(ops) > 3)
        return [name, counted(ops.total(), "op"), ", ".join(common)], _OP
    if ops:
        return [name, op_of(tensor)], _OP
    if tensor.requires_grad:
        return [name or name_of(tensor) or "leaf"], _LEAF
    if isinstance(tensor, Parameter):
        return [name or name_of(tensor) or "parameter", "frozen"], _CONSTANT
    return [name or ("constant" if tensor.size == 1 else "data")], _CONSTANT


def _quoted(line: str) -> str:
    """Inside quotes, Graphviz gives a meaning to backslashes and to HTML entities."""
    line = printable(line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "...")
    return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

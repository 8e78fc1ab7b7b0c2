"""`mg.draw`: a picture of the tape behind a tensor.

`folding.py` groups the tape's tensors into boxes, and this file decides what each box says.
The resulting diagram is rendered by Graphviz where that is installed, and otherwise by `svg_writer.py`.
"""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from minigrad.autodiff.models import Parameter
from minigrad.core import Tensor, outside_trace, refuse_while_tracing
from minigrad.core.errors import TapeError
from minigrad.core.slots import name_of, node_of
from minigrad.core.system import IN_A_BROWSER
from minigrad.explain.diagrams import Diagram, LabelledBox, as_dot, as_listing
from minigrad.explain.folding import Box, fold
from minigrad.explain.svg_writer import as_svg
from minigrad.explain.tapes import Names, inputs_of, key_of, op_of, owners_of, read_tape
from minigrad.files.atomic import FilePath
from minigrad.nn.module import Module
from minigrad.nn.module_paths import title_of
from minigrad.text import counted, printable

_LEAF_COLOUR = "#cfe3f7"
_CONSTANT_COLOUR = "#eeeeee"
_OP_COLOUR = "#ffffff"
_MODULE_COLOUR = "#fde9c4"
_LONGEST_LINE = 200  # A longer line of a box, such as a user's name for a tensor, is cut short.
_MOST_BOXES_IN_A_FORMULA = 12  # Up to this many scalars are drawn from left to right, as a formula reads.


class Drawing(str):
    """What `mg.draw` returns. A notebook shows it as a picture, and Python's prompt as a table of its boxes.

    It is a string of Graphviz's DOT language, so `print(drawing)` gives that text.
    To see the table in a script, use `print(repr(drawing))`.
    """

    # This is None only in a Drawing that a user has made from DOT text.
    _diagram: Diagram | None = None

    def save(self, path: FilePath) -> None:
        """Write the drawing to a `.svg` or `.dot` file, or with Graphviz installed to a `.png` or `.pdf` file."""
        kind = os.path.splitext(path)[1][1:].lower()
        if kind not in ("dot", "gv", "svg", "png", "pdf"):
            raise ValueError(f"Cannot tell the format of '{os.fspath(path)}'. End it in .dot, .svg, .png or .pdf.")
        content = self.encode() if kind in ("dot", "gv") else self._render(kind)
        with open(os.path.expanduser(path), "wb") as file:
            file.write(content)

    def _render(self, kind: str) -> bytes:
        """Return the bytes of a picture file. Graphviz is preferred, since it untangles large graphs better."""
        if not IN_A_BROWSER and shutil.which("dot"):
            return _run_graphviz(self, kind)
        if kind == "svg" and self._diagram:
            return as_svg(self._diagram).encode()
        if IN_A_BROWSER:
            raise RuntimeError(f"Making a .{kind} needs Graphviz, which a browser cannot run. Save a .svg file.")
        raise RuntimeError(
            f"Making a .{kind} needs Graphviz's `dot` program, which is not on the PATH. Install it "
            "(`apt install graphviz` or `brew install graphviz`), or save a .svg file."
        )

    def _repr_svg_(self) -> str | None:
        try:
            return self._render("svg").decode()
        except RuntimeError:
            return None  # Graphviz has failed, so the notebook shows the table instead.

    def __repr__(self) -> str:
        return as_listing(self._diagram) if self._diagram else str(self)


def _run_graphviz(dot_text: str, kind: str) -> bytes:
    import subprocess

    done = subprocess.run(["dot", f"-T{kind}"], input=dot_text.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"Graphviz could not make a .{kind}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def draw(tensor: Tensor, names: Module | Mapping[str, Tensor] | None = None, *, max_nodes: int = 100) -> Drawing:
    """Draw the ops that computed `tensor`, with their shapes, and for scalars their values and gradients.

    Drawing does not use up the tape, so `tensor.backward()` still works afterwards.

    Args:
        tensor: A result that is still on the tape, such as a loss before its `backward()`.
        names: A dict that gives names to any tensors, or the model whose parameters to name by their paths.
            By default, each parameter is named by its path in the model that holds it.
        max_nodes: The largest number of boxes. In a larger graph, all the ops of a module share one box.

    Examples:
        >>> a = mg.tensor(3.0, requires_grad=True)
        >>> mg.draw(a * a, {"a": a})
        Box  Inputs  Contents
        ---  ------  -------------------------
        #0           a, value 3, grad 6
        #1   #0 #0   multiply, value 9, grad 1
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"mg.draw needs a tensor, such as model(x) or a loss, but got a {type(tensor).__name__}.")
    named_tensors = names if isinstance(names, Mapping) else {}
    is_known_kind = names is None or isinstance(names, (Module, Mapping))
    if not is_known_kind or not all(isinstance(x, Tensor) for x in named_tensors.values()):
        raise TypeError("mg.draw's names is a model, or a dict from names to tensors such as {'w': w}.")
    if max_nodes < 1:
        raise ValueError(f"max_nodes must be at least 1, but got {max_nodes}.")
    refuse_while_tracing("mg.draw", "Draw a result that was computed without mg.jit.")

    leaves, results = read_tape("mg.draw", tensor)
    model_names = Names([names] if isinstance(names, Module) else owners_of(leaves))
    # A tied parameter has several paths, and its label shows them all.
    labels = {key: " = ".join(paths) for key, paths in model_names.paths.items()}
    labels.update({key_of(x): str(name) for name, x in named_tensors.items()})

    boxes = fold(leaves, results, model_names, max_nodes)
    grads = _scalar_gradients(tensor, boxes)
    is_formula = len(boxes) <= _MOST_BOXES_IN_A_FORMULA and all(_output_of(box).size == 1 for box in boxes)
    labelled_boxes = [_label(box, model_names, labels, grads) for box in boxes]
    diagram = Diagram(labelled_boxes, _arrows_between(boxes), is_horizontal=is_formula)
    drawing = Drawing(as_dot(diagram))
    drawing._diagram = diagram
    return drawing


def _output_of(box: Box) -> Tensor:
    """Return the tensor whose shape and value a box shows: its newest result, or its leaf if it has no ops."""
    return max(box.tensors, key=lambda x: (node_of(x) is not None, x.id))


def _scalar_gradients(root: Tensor, boxes: list[Box]) -> Mapping[int, Tensor]:
    """Return the gradient of a scalar `root` with respect to each box's scalar output, by tensor id."""
    scalars = [x for x in map(_output_of, boxes) if x.size == 1 and x.requires_grad]
    if root.size == 1 and scalars:
        # After an optimizer's step the tape is stale and gives no gradients, but its graph is still worth seeing.
        with outside_trace(), suppress(TapeError):
            grads = root.backward(keep=scalars, retain_graph=True)
            return {x.id: grads[x] for x in scalars if x in grads}
    return {}


def _arrows_between(boxes: list[Box]) -> list[tuple[int, int]]:
    """Return a (source, target) pair of positions in `boxes` for each tensor that one box hands to another."""
    positions = {key_of(x): position for position, box in enumerate(boxes) for x in box.tensors}
    arrows = []
    for target, box in enumerate(boxes):
        sources = [positions[key_of(x)] for result in box.tensors for x in inputs_of(result)]
        # A single op such as x * x shows both of its arrows. A box of many ops gets one from each source.
        if len(box.tensors) > 1:
            sources = list(dict.fromkeys(sources))
        arrows += [(source, target) for source in sources if source != target]
    return arrows


def _label(box: Box, names: Names, labels: dict[int, str], grads: Mapping[int, Tensor]) -> LabelledBox:
    """Give a box its text: a heading, a scalar's value and gradient, and then its shape, dtype and device."""
    tensor = _output_of(box)
    lines, colour = _heading(box, names, labels)
    if tensor.size == 1:
        value = tensor.item()
        lines.append(f"value {value:.4g}" if isinstance(value, float) else f"value {value}")
        if tensor.id in grads:
            lines.append(f"grad {grads[tensor.id].item():.4g}")

    details = []
    if tensor.ndim:
        details.append(str(tensor.shape))
    if tensor.dtype != "float32":
        details.append(str(tensor.dtype))
    if tensor.device != "cpu":
        details.append(f"on {tensor.device}")
    lines.append(" ".join(details))
    return LabelledBox([_shortened(line) for line in lines if line], colour)


def _heading(box: Box, names: Names, labels: dict[int, str]) -> tuple[list[str], str]:
    """Return the lines that say what a box is, and its colour."""
    tensor = _output_of(box)
    op_counts = Counter(op_of(x) for x in box.tensors if op_of(x))
    if box.module:
        module = names.modules[box.module]
        size = sum(param.size for param in module.parameters())
        contents = f"{counted(size, 'parameter')}, {counted(op_counts.total(), 'op')}"
        return [box.module, title_of(module), contents], _MODULE_COLOUR
    name = labels.get(key_of(tensor), "")
    if op_counts.total() > 1:
        commonest = [op for op, _ in op_counts.most_common(3)]
        if len(op_counts) > 3:
            commonest.append("...")
        return [name, counted(op_counts.total(), "op"), ", ".join(commonest)], _OP_COLOUR
    if op_counts:
        return [name, op_of(tensor)], _OP_COLOUR
    if tensor.requires_grad:
        return [name or name_of(tensor) or "leaf"], _LEAF_COLOUR
    if isinstance(tensor, Parameter):
        return [name or name_of(tensor) or "parameter", "frozen"], _CONSTANT_COLOUR
    return [name or ("constant" if tensor.size == 1 else "data")], _CONSTANT_COLOUR


def _shortened(line: str) -> str:
    if len(line) > _LONGEST_LINE:
        line = line[:_LONGEST_LINE] + "..."
    return printable(line)

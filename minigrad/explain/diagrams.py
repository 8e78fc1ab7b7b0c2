"""A diagram of labelled boxes joined by arrows, written as Graphviz's DOT language or as a text listing.

`mg.draw` describes a tape as a `Diagram`. `svg_writer.py` turns the same diagram into a picture without Graphviz.
"""

from __future__ import annotations

from typing import NamedTuple

from minigrad.text import text_table


class LabelledBox(NamedTuple):
    """One box of a diagram."""

    lines: list[str]  # The text inside the box. Every character is printable.
    colour: str  # The fill, such as "#cfe3f7".


class Diagram(NamedTuple):
    """Boxes and the arrows between them."""

    boxes: list[LabelledBox]
    # Each arrow is (source, target), as positions in `boxes`. `x * x` has the same arrow twice.
    arrows: list[tuple[int, int]]
    # The arrows run from left to right if this is true, and otherwise from top to bottom.
    is_horizontal: bool


def as_dot(diagram: Diagram) -> str:
    """Return the diagram in the DOT language, which Graphviz's `dot` program reads."""
    direction = "LR" if diagram.is_horizontal else "TB"
    lines = [
        "digraph tape {",
        f"  rankdir={direction}; ranksep=0.3;",
        '  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11, color="#666666"];',
        '  edge [color="#666666", arrowsize=0.7];',
    ]
    for number, box in enumerate(diagram.boxes):
        label = "\\n".join(map(_escape_for_dot, box.lines))
        lines.append(f'  n{number} [label="{label}", fillcolor="{box.colour}"];')
    for source, target in diagram.arrows:
        lines.append(f"  n{source} -> n{target};")
    lines.append("}")
    return "\n".join(lines) + "\n"


def _escape_for_dot(line: str) -> str:
    """Keep a user's name as text. Inside quotes, Graphviz gives a meaning to backslashes and to HTML entities."""
    return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def as_listing(diagram: Diagram) -> str:
    """Return the diagram as a table for a terminal: one numbered row for each box, with the boxes that feed it."""
    inputs: list[list[str]] = [[] for _ in diagram.boxes]
    for source, target in diagram.arrows:
        inputs[target].append(f"#{source}")
    rows = [["Box", "Inputs", "Contents"]]
    for number, box in enumerate(diagram.boxes):
        rows.append([f"#{number}", " ".join(inputs[number]), ", ".join(box.lines)])
    return text_table(rows, numeric=())

"""Writing a `Diagram` as an SVG picture, for a machine that has no Graphviz. All lengths are in pixels.

`layered_layout.py` arranges the boxes in rows or columns, called *layers*. It measures positions *along* the direction
of the arrows, and *across* that direction.
"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from minigrad.explain.diagrams import Diagram, LabelledBox
from minigrad.explain.layered_layout import Place, place_boxes
from minigrad.text import escaped

_FONT_SIZE = 13
_CHARACTER_WIDTH = 0.61 * _FONT_SIZE  # The font is monospaced, so that text can be measured by counting.
_LINE_HEIGHT = 16
_PADDING = 8  # The space between a box's text and its border, and around the whole picture.
_REPEATED_ARROW_OFFSET = 10  # The second arrow of `x * x` runs this far beside the first.
_ARROWHEAD = (
    '<marker id="minigrad-arrowhead" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" '
    'orient="auto"><path d="M0,0 L8,4 L0,8 z" fill="#666666"/></marker>'
)


def as_svg(diagram: Diagram) -> str:
    """Lay the diagram out, and return the text of an SVG file that shows it."""

    def oriented(first: float, second: float) -> tuple[float, float]:
        """Convert between the layout's (along, across) and the picture's (x, y), in either direction."""
        return (first, second) if diagram.is_horizontal else (second, first)

    placement = place_boxes([oriented(*_size_of(box)) for box in diagram.boxes], diagram.arrows)
    width, height = oriented(placement.extent_along + 2 * _PADDING, placement.extent_across + 2 * _PADDING)
    elements = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-_PADDING} {-_PADDING} {width:.0f} {height:.0f}" '
        f'font-family="monospace" font-size="{_FONT_SIZE}" text-anchor="middle">',
        f"<defs>{_ARROWHEAD}</defs>",
    ]

    times_drawn = Counter[tuple[int, int]]()
    for arrow, route in zip(diagram.arrows, placement.routes):
        offset = _REPEATED_ARROW_OFFSET * (times_drawn[arrow] % 2)
        times_drawn[arrow] += 1
        points = [oriented(along, across + offset) for along, across in _curve_points(route)]
        elements.append(_arrow_element(points))

    for box, place in zip(diagram.boxes, placement.boxes):
        centre = oriented(place.along, place.across)
        size = oriented(place.size_along, place.size_across)
        elements.extend(_box_elements(box, centre, size))
    return "\n".join([*elements, "</svg>\n"])


def _size_of(box: LabelledBox) -> tuple[float, float]:
    """Return the width and the height that a box needs for its text."""
    width = max(map(len, box.lines)) * _CHARACTER_WIDTH
    height = len(box.lines) * _LINE_HEIGHT
    return width + 2 * _PADDING, height + 2 * _PADDING


def _curve_points(route: list[Place]) -> list[tuple[float, float]]:
    """Return four (along, across) points for each gap between layers: those of one cubic Bézier curve."""
    points = []
    for source, target in pairwise(route):
        direction = 1 if target.along > source.along else -1
        start = source.along + direction * source.size_along / 2
        end = target.along - direction * target.size_along / 2
        middle = (start + end) / 2
        points += [(start, source.across), (middle, source.across), (middle, target.across), (end, target.across)]
    return points


def _arrow_element(points: list[tuple[float, float]]) -> str:
    """Return a path that curves through each gap between layers, and runs straight through the layers."""
    coordinates = [f"{x:.1f},{y:.1f}" for x, y in points]
    commands = [f"M{coordinates[0]}"]
    for first in range(0, len(coordinates), 4):
        start, *curve = coordinates[first : first + 4]
        commands.append(f"L{start} C{' '.join(curve)}")
    return f'<path d="{" ".join(commands)}" fill="none" stroke="#666666" marker-end="url(#minigrad-arrowhead)"/>'


def _box_elements(box: LabelledBox, centre: tuple[float, float], size: tuple[float, float]) -> list[str]:
    """Return a rounded rectangle, and a text element for each of the box's lines."""
    x, y = centre
    width, height = size
    elements = [
        f'<rect x="{x - width / 2:.1f}" y="{y - height / 2:.1f}" width="{width:.1f}" height="{height:.1f}" '
        f'rx="6" fill="{box.colour}" stroke="#666666"/>'
    ]
    top = y - len(box.lines) * _LINE_HEIGHT / 2
    for number, line in enumerate(box.lines):
        baseline = top + (number + 0.75) * _LINE_HEIGHT
        elements.append(f'<text x="{x:.1f}" y="{baseline:.1f}">{escaped(line)}</text>')
    return elements

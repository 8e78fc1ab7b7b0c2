"""Drawing the curves of a `Monitor` as a matplotlib figure.

matplotlib is an optional dependency, so it is imported only when a figure is made.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from minigrad.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each curve has a name, and maps the number of a training step to a value.
Curves = Mapping[str, Mapping[int, float]]
_LEGEND_ROWS = 12  # A legend names at most this many curves, evenly spread over them all.
_FEW_POINTS = 25  # A curve with fewer points than this gets a marker at each point.


def training_figure(losses: Curves, activations: Curves, gradients: Curves, updates: Curves) -> Figure:
    """Return a matplotlib `Figure` with one panel for each of the four kinds of curve that is not empty.

    The figure is made without pyplot, so it needs no display and leaves pyplot's state alone.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plots need matplotlib. Install it with `pip install matplotlib`.") from None

    panels = [
        ("Loss", losses),
        ("Activations (RMS)", activations),
        ("Gradients at the layers' outputs (RMS)", gradients),
        ("Update / weight (about 1e-3 is usual)", updates),
    ]
    panels = [panel for panel in panels if panel[1]]
    columns, rows = min(len(panels), 2), math.ceil(len(panels) / 2)
    figure = Figure(figsize=(6 * columns, 3.4 * rows), layout="constrained")
    for number, (title, curves) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
        if curves is losses:
            by_depth = None
        elif curves is updates:
            by_depth = list(updates)
        else:  # A layer has the same colour in the panel of activations and in that of gradients.
            by_depth = list(activations)
        _draw_curves(axes, curves, by_depth)
        if curves is updates:
            axes.axhline(1e-3, color="grey", linestyle="--", linewidth=1)
    return figure


def _draw_curves(axes: Axes, curves: Curves, by_depth: list[str] | None) -> None:
    """Draw the curves of one panel.

    `by_depth` lists the curves' names from the first layer to the last, which sets their colours along a colour map.
    With None, the curves get matplotlib's usual colours.
    """
    from matplotlib import colormaps

    lines = []
    for name, curve in curves.items():
        colour = by_depth and colormaps["viridis"](0.9 * by_depth.index(name) / max(len(by_depth) - 1, 1))
        # matplotlib would hide a label that starts with an underscore, and typeset text between dollar signs.
        label = " " + printable(name).replace("$", r"\$")
        marker = "." if len(curve) < _FEW_POINTS else ""
        lines += axes.plot(list(curve), list(curve.values()), label=label, color=colour, marker=marker, linewidth=1.2)
    values = np.array([value for curve in curves.values() for value in curve.values() if math.isfinite(value)])
    if (values > 0).any() and (by_depth is not None or values.min() > 0):
        axes.set_yscale("log", nonpositive="mask")
    axes.grid(alpha=0.3)
    shown = np.unique(np.linspace(0, len(lines) - 1, _LEGEND_ROWS).round().astype(int))
    axes.legend(handles=[lines[i] for i in shown], loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def as_html(figure: Figure) -> str:
    """Return an HTML `img` tag that holds the figure as a PNG image, for a notebook."""
    import base64

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return f'<img alt="Training curves" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'

"""A `Monitor`'s curves as a matplotlib figure."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad.text import printable

Curves = Mapping[str, Mapping[int, float]]
_LEGEND_ROWS = 12


def training_figure(losses: Curves, activations: Curves, gradients: Curves, updates: Curves) -> Any:
    """One panel for each kind of curve that has any. It needs no display, and leaves pyplot's state alone."""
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
        # A layer has one colour in both of its panels.
        _draw_curves(axes, curves, None if curves is losses else list(updates if curves is updates else activations))
        if curves is updates:
            axes.axhline(1e-3, color="grey", linestyle="--", linewidth=1)
    return figure


def _draw_curves(axes: Any, curves: Curves, by_depth: list[str] | None) -> None:
    from matplotlib import colormaps

    lines = []
    for name, curve in curves.items():
        colour = by_depth and colormaps["viridis"](0.9 * by_depth.index(name) / max(len(by_depth) - 1, 1))
        label = " " + printable(name).replace("$", r"\$")  # matplotlib hides "_x", and typesets "$x$"
        marker = "." if len(curve) < 25 else ""
        lines += axes.plot(list(curve), list(curve.values()), label=label, color=colour, marker=marker, linewidth=1.2)
    values = np.array([value for curve in curves.values() for value in curve.values() if math.isfinite(value)])
    if (values > 0).any() and (by_depth is not None or values.min() > 0):
        axes.set_yscale("log", nonpositive="mask")
    axes.grid(alpha=0.3)
    shown = np.unique(np.linspace(0, len(lines) - 1, _LEGEND_ROWS).round().astype(int))
    axes.legend(handles=[lines[i] for i in shown], loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def as_html(figure: Any) -> str:
    import base64

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return f'<img alt="Training curves" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'

"""Choosing where the boxes of a diagram go, so that `mg.draw` can make a picture without Graphviz.

This is a small version of the layered method of Sugiyama, Tagawa and Toda (1981):

1. Each box goes into a *layer* that comes after the layers of its inputs.
2. An arrow that skips layers gets a *waypoint* in each, which keeps a lane free for it between the boxes.
3. Each box and waypoint moves towards the mean position of its neighbours, which untangles the arrows.

For `y = tanh(x) + x`, the layers are `[x]`, `[tanh, waypoint]` and `[add]`.

The code speaks of two directions, so that it serves both horizontal and vertical diagrams.
*Along* is the way in which the arrows point, and *across* is the way in which one layer spreads out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

_GAP_BETWEEN_LAYERS = 32
_GAP_WITHIN_A_LAYER = 16
_SWEEPS = 4  # The number of times that step 3 goes forwards and backwards through the layers.


@dataclass(eq=False)
class Place:
    """The room that one box or waypoint takes, and the position of its centre. A waypoint has no size."""

    layer: int
    size_along: float = 0
    size_across: float = 0
    along: float = 0
    across: float = 0
    previous: list[Place] = field(default_factory=list)  # Its neighbours in the layer before.
    following: list[Place] = field(default_factory=list)  # Its neighbours in the layer after.


class Placement(NamedTuple):
    """The result of `place_boxes`. Everything lies between 0 and the two extents."""

    boxes: list[Place]
    routes: list[list[Place]]  # For each arrow: its source, its waypoints and its target.
    extent_along: float
    extent_across: float


def place_boxes(sizes: Sequence[tuple[float, float]], arrows: Sequence[tuple[int, int]]) -> Placement:
    """Lay out boxes of the given `(along, across)` sizes. Each arrow is a pair of positions in `sizes`."""
    boxes = [Place(layer, *size) for layer, size in zip(_assign_layers(len(sizes), arrows), sizes)]
    layers: list[list[Place]] = [[] for _ in range(1 + max(box.layer for box in boxes))]
    for box in boxes:
        layers[box.layer].append(box)
    routes = [_add_route(boxes[source], boxes[target], layers) for source, target in arrows]
    return Placement(boxes, routes, _place_along(layers), _place_across(layers))


def _assign_layers(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """Return each box's layer, such that no arrow joins two boxes of the same layer."""
    # If one box stands for a module that was called in a loop, an arrow may lead back to an earlier box. Counting such
    # arrows as reversed removes every cycle.
    forward_arrows = sorted((min(arrow), max(arrow)) for arrow in arrows)
    layers = [0] * count
    for source, target in forward_arrows:
        layers[target] = max(layers[target], layers[source] + 1)

    # A box with no inputs, such as a weight, moves up to just before its first use, to keep its arrows short.
    has_inputs = {target for _, target in forward_arrows}
    first_use: dict[int, int] = {}
    for source, target in forward_arrows:
        if source not in has_inputs:
            first_use[source] = min(layers[target], first_use.get(source, layers[target]))
    for source, layer in first_use.items():
        layers[source] = layer - 1
    return layers


def _add_route(source: Place, target: Place, layers: list[list[Place]]) -> list[Place]:
    """Put a waypoint into each layer between two boxes, and return the places that their arrow passes."""
    if source.layer > target.layer:
        return _add_route(target, source, layers)[::-1]
    waypoints = [Place(layer) for layer in range(source.layer + 1, target.layer)]
    for waypoint in waypoints:
        layers[waypoint.layer].append(waypoint)
    route = [source, *waypoints, target]
    for earlier, later in pairwise(route):
        earlier.following.append(later)
        later.previous.append(earlier)
    return route


def _place_along(layers: list[list[Place]]) -> float:
    """Put the layers one after another, and return their total depth."""
    start = 0.0
    for layer in layers:
        depth = max(place.size_along for place in layer)
        for place in layer:
            # All of a layer's boxes get the same depth, so that arrows bend only in the gaps between layers.
            place.size_along = depth
            place.along = start + depth / 2
        start += depth + _GAP_BETWEEN_LAYERS
    return start - _GAP_BETWEEN_LAYERS


def _place_across(layers: list[list[Place]]) -> float:
    """Line each layer up with its neighbours, and return the width of the whole diagram."""
    for _ in range(_SWEEPS):
        for layer in layers:
            _move_towards(layer, [place.previous or place.following for place in layer])
        for layer in reversed(layers):
            _move_towards(layer, [place.following or place.previous for place in layer])

    places = [place for layer in layers for place in layer]
    edge = min(place.across - place.size_across / 2 for place in places)
    for place in places:
        place.across -= edge
    return max(place.across + place.size_across / 2 for place in places)


def _move_towards(layer: list[Place], neighbours: list[list[Place]]) -> None:
    """Put each place of a layer as near to the mean of its neighbours as it can be without an overlap."""
    wanted: dict[Place, float] = {}
    for place, others in zip(layer, neighbours):
        wanted[place] = fmean(other.across for other in others or [place])
    layer.sort(key=wanted.__getitem__)

    # Pushing the places apart shifts them all one way, so the whole layer then moves back by the mean shift.
    free_from = -float("inf")
    for place in layer:
        place.across = max(wanted[place], free_from + place.size_across / 2)
        free_from = place.across + place.size_across / 2 + _GAP_WITHIN_A_LAYER
    shift = fmean(place.across - wanted[place] for place in layer)
    for place in layer:
        place.across -= shift

"""Grouping the tensors of a big tape into few enough boxes to read, for `mg.draw`.

A small tape gets one box for each tensor. Otherwise the *results*, which are the tensors that ops made, are grouped by
the module that made them: first by the innermost layers, and then by ever larger modules until the boxes are few
enough. Last, each *leaf*, such as a parameter or an input, either joins a box that uses it or gets its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from minigrad.autodiff.models import members
from minigrad.core import Tensor
from minigrad.explain.tapes import Names, Scope, inputs_of, key_of


class Box(NamedTuple):
    """One box of a drawing.

    Attributes:
        module: The path of the module that the box stands for, or an empty string if it stands for no module.
        tensors: The tensors in the box.
    """

    module: str
    tensors: list[Tensor]


def fold(leaves: Sequence[Tensor], results: Sequence[Tensor], names: Names, max_boxes: int) -> list[Box]:
    """Return the finest grouping of the tape's tensors that has at most `max_boxes` boxes."""
    if len(leaves) + len(results) <= max_boxes:
        return [Box("", [tensor]) for tensor in (*leaves, *results)]
    boxes = next(boxes for boxes in _groupings(results, names, max_boxes) if len(boxes) <= max_boxes)
    return _with_leaves(boxes, leaves, names, max_boxes)


def _groupings(results: Sequence[Tensor], names: Names, max_boxes: int) -> Iterator[list[Box]]:
    """Yield ways to group the results into boxes, in order of preference. `fold` takes the first that fits."""
    scopes = names.scopes(results)
    depths = range(max(map(len, scopes), default=0), 0, -1)
    # A box for each call of a module is preferred, since it shows the order of events. A loop makes too many calls,
    # so the second choice is one box for all the calls of a module.
    for by_call, depth in itertools.product((True, False), depths):
        paths = {scope: _module_of_box(scope, depth, names) for scope in set(scopes)}
        boxes: dict[Hashable, Box] = {}
        previous_path = ""
        for call, (path, run) in enumerate(itertools.groupby(zip(scopes, results), key=lambda pair: paths[pair[0]])):
            # Without `by_call`, the ops that belong to no module are grouped by the module that they follow.
            key = call if by_call else (path, "" if path else previous_path)
            boxes.setdefault(key, Box(path, [])).tensors.extend(result for _, result in run)
            previous_path = path
        yield list(boxes.values())
    # If no grouping by modules fits, the newest ops get a box each, and all the older ops share one box.
    cut = max(1, len(results) - max_boxes // 3)
    yield [Box("", list(results[:cut])), *(Box("", [result]) for result in results[cut:])]


def _module_of_box(scope: Scope, depth: int, names: Names) -> str:
    """Return the path of the module whose box takes an op, when boxes stand for modules `depth` levels deep.

    `scope` holds the paths of the modules around the op, outermost first. It may have fewer than `depth`, as for the
    addition between the layers of a residual block. The op then goes to its innermost module if that has weights of its
    own, and otherwise gets an empty path.
    """
    if len(scope) >= depth or (scope and _has_weights(names, scope[-1])):
        return scope[:depth][-1]
    return ""


def _has_weights(names: Names, path: str) -> bool:
    return any(isinstance(member, Tensor) for _, member in members(names.modules[path]))


def _with_leaves(boxes: list[Box], leaves: Sequence[Tensor], names: Names, max_boxes: int) -> list[Box]:
    """Return the boxes with the leaves added, each either in a new box or in the first box that uses it.

    A module's box takes in its parameters, and any box takes in its constants. Inputs get their own boxes if there is
    room.
    """
    first_user: dict[int, Box] = {}
    for box in boxes:
        for result in box.tensors:
            for x in inputs_of(result):
                first_user.setdefault(key_of(x), box)
    first_op = min((x.id for box in boxes for x in box.tensors), default=0)
    alone: list[Tensor] = []  # the leaves that get a box of their own
    joining: list[Tensor] = []  # the leaves that join the first box that uses them
    for leaf in leaves:
        box = first_user[key_of(leaf)]
        if id(leaf) in names.paths:
            gets_own_box = not box.module
        else:
            # A leaf counts as an input if it needs a gradient, or if it has several elements and either is older than
            # every op or feeds the first box.
            gets_own_box = leaf.requires_grad or (leaf.size > 1 and (leaf.id < first_op or box is boxes[0]))
        (alone if gets_own_box else joining).append(leaf)
    if len(boxes) + len(alone) > max_boxes:
        alone, joining = [], [*alone, *joining]
    for leaf in joining:
        first_user[key_of(leaf)].tensors.append(leaf)
    return [*(Box("", [leaf]) for leaf in alone), *boxes]

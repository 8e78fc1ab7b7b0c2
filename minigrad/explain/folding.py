"""Grouping the tensors of a big tape into few enough boxes to read."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from minigrad.autodiff.models import members
from minigrad.core import Tensor
from minigrad.explain.tapes import Names, inputs_of, key_of


class Box(NamedTuple):
    module: str  # the path of the module that it stands for, or ''
    tensors: list[Tensor]


def fold(leaves: Sequence[Tensor], results: Sequence[Tensor], names: Names, most: int) -> list[Box]:
    """The finest grouping into at most `most` boxes."""
    if len(leaves) + len(results) <= most:
        return [Box("", [tensor]) for tensor in (*leaves, *results)]
    boxes = next(boxes for boxes in _groupings(results, names, most) if len(boxes) <= most)
    return _with_leaves(boxes, leaves, names, most)


def _groupings(results: Sequence[Tensor], names: Names, most: int) -> Iterator[list[Box]]:
    scopes = names.scopes(results)
    depths = range(max(map(len, scopes), default=0), 0, -1)
    # A box for each call shows the order of events. A loop has too many, and gets one box for each module.
    for by_call, depth in itertools.product((True, False), depths):
        # The ops between a module's layers belong to none of them.
        paths = {
            scope: scope[:depth][-1] if len(scope) >= depth or (scope and _has_weights(names, scope[-1])) else ""
            for scope in set(scopes)
        }
        boxes: dict[Hashable, Box] = {}
        before = ""
        for call, (path, run) in enumerate(itertools.groupby(zip(scopes, results), key=lambda pair: paths[pair[0]])):
            key = call if by_call else (path, "" if path else before)
            boxes.setdefault(key, Box(path, [])).tensors.extend(result for _, result in run)
            before = path
        yield list(boxes.values())
    # With no modules to go by, the newest ops stay apart.
    cut = max(1, len(results) - most // 3)
    yield [Box("", list(results[:cut])), *(Box("", [result]) for result in results[cut:])]


def _has_weights(names: Names, path: str) -> bool:
    return any(isinstance(member, Tensor) for _, member in members(names.modules[path]))


def _with_leaves(boxes: list[Box], leaves: Sequence[Tensor], names: Names, most: int) -> list[Box]:
    """A module's box takes in its parameters, and any box its constants. Inputs stay outside, if there is room."""
    first_user: dict[int, Box] = {}
    for box in boxes:
        for result in box.tensors:
            for x in inputs_of(result):
                first_user.setdefault(key_of(x), box)
    first_op = min((x.id for box in boxes for x in box.tensors), default=0)
    outside, inside = list[Tensor](), list[Tensor]()
    for leaf in leaves:
        box = first_user[key_of(leaf)]
        if id(leaf) in names.paths:
            stays_out = not box.module
        else:
            stays_out = leaf.requires_grad or (leaf.size > 1 and (leaf.id < first_op or box is boxes[0]))
        (outside if stays_out else inside).append(leaf)
    if len(boxes) + len(outside) > most:
        outside, inside = [], [*outside, *inside]
    for leaf in inside:
        first_user[key_of(leaf)].tensors.append(leaf)
    return [*(Box("", [leaf]) for leaf in outside), *boxes]

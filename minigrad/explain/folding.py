"""Grouping the tensors of a big tape into few enough boxes to read."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from minigrad.core.tensors import Tensor
from minigrad.explain.tapes import Names, inputs_of, key_of


class Box(NamedTuple):
    module: str  # the path of the module that it stands for, or ''
    tensors: list[Tensor]


def fold(leaves: Sequence[Tensor], results: Sequence[Tensor], names: Names, most: int) -> list[Box]:
    """The finest grouping into at most `most` boxes: by tensor, then by ever larger modules, then all in one."""
    if len(leaves) + len(results) <= most:
        return [Box("", [tensor]) for tensor in (*leaves, *results)]
    scopes = names.scopes(results)
    depths = range(max(map(len, scopes), default=0), 0, -1)
    # A box for each call shows the order of events. A loop has too many, and gets one box for each module.
    for by_call, depth in [*itertools.product((True, False), depths), (True, 0)]:
        boxes: dict[Hashable, Box] = {}
        before = ""
        # The ops between a module's layers belong to none of them.
        modules = (
            path if len(scope) >= depth or _is_innermost(path, names) else ""
            for scope in scopes
            for path in [scope[:depth][-1] if scope and depth else ""]
        )
        for call, (module, run) in enumerate(itertools.groupby(zip(modules, results), key=lambda pair: pair[0])):
            key = call if by_call else (module, "" if module else before)
            boxes.setdefault(key, Box(module, [])).tensors.extend(result for _, result in run)
            before = module
        if len(found := _with_leaves(list(boxes.values()), leaves, names, most)) <= most:
            return found
    return [Box("", [*leaves, *results])]


def _is_innermost(path: str, names: Names) -> bool:
    """Whether the module computes with parameters of its own, or has no layers to show instead."""
    members = [member for _, member in names.modules[path]._members()] if path else []
    return any(isinstance(member, Tensor) for member in members) or not members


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
            stays_out = leaf.requires_grad or (leaf.size > 1 and leaf.id < first_op)
        (outside if stays_out else inside).append(leaf)
    if len(boxes) + len(outside) > most:
        outside, inside = [], [*outside, *inside]
    for leaf in inside:
        first_user[key_of(leaf)].tensors.append(leaf)
    return [*(Box("", [leaf]) for leaf in outside), *boxes]

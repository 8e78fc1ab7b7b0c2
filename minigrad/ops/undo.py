"""Taking back what a block has changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.core import Array, Interpreter, Tensor, note_change, run_on
from minigrad.core.arrays import clone, set_at
from minigrad.core.slots import array_of, mark_written, written_at


class Undo(Interpreter):
    """A block after which every tensor that was written is as it was, and so is each object that announced a change."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, tuple[Array, int]] = {}
        self._holders: dict[int, tuple[object, dict[str, Any], list[tuple[Any, Any]]]] = {}

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        before = self._tensors.get(target) or (run_on(target.device, clone, array_of(target)), written_at(target))
        self.rest.write(target, values, indices)
        self._tensors[target] = before

    def changing(self, holder: object) -> None:
        if id(holder) not in self._holders:
            containers = [(x, x.copy()) for x in vars(holder).values() if isinstance(x, (list, dict))]
            self._holders[id(holder)] = holder, dict(vars(holder)), containers

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        for tensor, (old, date) in reversed(self._tensors.items()):
            run_on(tensor.device, set_at, array_of(tensor), (), old)
            mark_written(tensor, date=date)  # or an earlier tape would take it for changed
        for holder, attributes, containers in self._holders.values():
            for container, contents in (*containers, (vars(holder), attributes)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            note_change()

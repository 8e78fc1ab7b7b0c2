"""`Undo`, a `with` block whose changes to tensors and to other state are taken back when the block ends.

Tools such as `mg.summary` and `gradcheck` have to run a model, but must not change it: batch norm, for one, would
update its running statistics. So they run it inside this block:

>>> x = mg.zeros(2)
>>> with Undo():
...     x[0] = 5
...     print(x)
tensor([5., 0.])
>>> x
tensor([0., 0.])

`Undo` is an *interpreter* (see `core/interpreters.py`), which means that every op and every in-place write in the block
passes through it. It lets them all happen, but saves a copy of each tensor before the first write to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.core import Array, Interpreter, Tensor, note_change, run_on
from minigrad.core.arrays import clone, set_at
from minigrad.core.slots import array_of, mark_written, written_at


class Undo(Interpreter):
    """A block that, when it ends, restores each tensor that was written and each object that announced a change."""

    def __init__(self) -> None:
        # For each tensor that was written: its old values, and the time of its last write before the block.
        self._tensors: dict[Tensor, tuple[Array, int]] = {}
        # By the id of each changed object: the object, its old attributes, and a pair (container, old contents) for
        # each attribute that is a list or a dict.
        self._holders: dict[int, tuple[object, dict[str, object], list[tuple[Any, Any]]]] = {}

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Pass the write on, having saved the old values if this is the first write to `target`."""
        before = self._tensors.get(target)
        if before is None:
            before = run_on(target.device, clone, array_of(target)), written_at(target)
        self.rest.write(target, values, indices)
        self._tensors[target] = before

    def note_changing(self, holder: object) -> None:
        """Save the attributes of `holder`. An object with state calls this just before it changes them."""
        if id(holder) not in self._holders:
            containers = [(x, x.copy()) for x in vars(holder).values() if isinstance(x, (list, dict))]
            self._holders[id(holder)] = holder, dict(vars(holder)), containers

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        # Tensors may share memory, so the oldest copy is restored last.
        for tensor, (old, date) in reversed(self._tensors.items()):
            run_on(tensor.device, set_at, array_of(tensor), (), old)
            # Restore the time of the last write too, or a tape from before the block would find the tensor stale.
            mark_written(tensor, date=date)
        for holder, attributes, containers in self._holders.values():
            # Refill each container in place, so that other references to it see the old contents too.
            for container, contents in (*containers, (vars(holder), attributes)):
                container.clear()
                if isinstance(container, list):
                    container.extend(contents)
                else:
                    container.update(contents)
            note_change()  # this makes `mg.jit` check its guards on the attributes of such objects again

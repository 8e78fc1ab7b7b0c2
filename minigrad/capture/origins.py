"""Which layer and which line each op of a trace comes from."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from minigrad.capture.progress import Progress, Unrolling
from minigrad.core import Node, Tensor, tick
from minigrad.core.errors import PACKAGE_FOLDER
from minigrad.graph.tracing import Tracer
from minigrad.nn.module import Module
from minigrad.nn.module_paths import path_of, title_of

_OPTIMIZERS = f"{PACKAGE_FOLDER}optim"


class Origin(NamedTuple):
    path: str
    layer: str
    line: str
    is_backward: bool = False


class LocatingTracer(Tracer):
    """An op of a derivative has the origin of the op that it is the derivative of."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(self._locate)
        self._caller, self._unrolling = sys._getframe(1), Unrolling(progress)
        self._ticks, self._origins, self._behind = list[int](), list[Origin](), list[Origin]()
        self._layers: dict[tuple[int, ...], tuple[str, str, list[Module]]] = {}
        self._update: tuple[Any, Origin] | None = None  # the outermost frame of an optimizer, if that may still run

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self.locate = type(None)
        del self._caller, self._unrolling, self._update

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        if not (position := bisect.bisect(self._ticks, node.id)):
            return derivative()
        self._behind.append(self._origins[position - 1]._replace(is_backward=True))
        try:
            return derivative()
        finally:
            self._behind.pop()

    def _locate(self) -> Origin:
        self._unrolling.count(self._caller)
        self._ticks.append(tick())
        self._origins.append(self._behind[-1] if self._behind else self._on_the_stack())
        return self._origins[-1]

    def _on_the_stack(self) -> Origin:
        frame: FrameType | None = sys._getframe()
        if self._update:  # most ops are an optimizer's, and this search is much quicker than the next
            update, origin = self._update
            while frame and frame is not update:
                frame = frame.f_back
            if frame:
                return origin
        frame, update, self._update = sys._getframe(), None, None
        line, modules = "", list[Module]()
        while frame and frame is not self._caller:
            code = frame.f_code
            if code.co_filename.startswith(_OPTIMIZERS):
                update, line = frame, ""
            elif not (line or code.co_filename.startswith(PACKAGE_FOLDER)):
                line = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_name == "forward" and isinstance(owner := frame.f_locals.get("self"), Module):
                modules[:0] = [owner] * (not modules or modules[0] is not owner)
            frame = frame.f_back
        if update:
            self._update = update, Origin("(optimizer)", "", line)
            return self._update[1]
        if not modules:
            return Origin("(no layer)", "", line)
        if (key := tuple(map(id, modules))) not in self._layers:
            self._layers[key] = path_of(modules) or "(model)", title_of(modules[-1]), modules
        return Origin(*self._layers[key][:2], line)

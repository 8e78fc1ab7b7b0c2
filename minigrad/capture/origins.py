"""Finds out which layer, and which line of the user's code, each op of a trace comes from.

`step.report()` uses these *origins* to break the time of a call down, and `mg.export` uses them in its errors. An op's
origin is found by walking up the Python stack at the moment when the op is traced.
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

from minigrad.capture.progress import Progress, UnrolledLoopFinder
from minigrad.core import Node, Tensor, tick
from minigrad.core.errors import PACKAGE_FOLDER
from minigrad.graph.tracing import Tracer
from minigrad.nn.module import Module
from minigrad.nn.module_paths import path_of, title_of

_OPTIMIZERS_FOLDER = f"{PACKAGE_FOLDER}optim"


class Origin(NamedTuple):
    """Where an op comes from."""

    path: str  # of the layer within the model, such as "blocks.0.attention", or a label such as "(optimizer)"
    layer: str  # the layer's title, such as "Linear(3, 2)"
    line: str  # the innermost line of the user's, as "file:number"
    is_backward: bool = False


class LocatingTracer(Tracer):
    """A tracer that gives each op its `Origin`. An op of the backward pass gets the origin of its forward op.

    The function that makes the tracer must also be the one that, directly or not, runs the traced function. The walks
    up the stack end at its frame.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(self._locate)
        self._caller = sys._getframe(1)
        self._loop_finder = UnrolledLoopFinder(progress)
        # For each op so far, when it was traced and where it came from. The time is a tick: the next number from the
        # global counter that also gives tensors and the nodes of the tape their ids.
        self._ticks: list[int] = []
        self._origins: list[Origin] = []
        # The origins of the ops that are being differentiated or applied again, with the innermost last.
        self._given_origins: list[Origin] = []
        # For each chain of nested layers, by their ids: the path, the title, and the layers, to keep the ids in use.
        self._layers: dict[tuple[int, ...], tuple[str, str, list[Module]]] = {}
        # The outermost frame of the optimizer that the latest op came from, if any, and the origin of its ops.
        self._optimizer_call: tuple[FrameType, Origin] | None = None

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        # Let go of the frames, which would keep the function's tensors alive. Calling `type(None)` returns None.
        self.locate = type(None)
        del self._caller, self._loop_finder, self._optimizer_call

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        with self.in_derivative_of(node):
            return derivative()

    def in_derivative_of(self, node: Node) -> AbstractContextManager[None]:
        """Return a block whose ops count as the backward pass of the node's op. A loop's body tracer uses it too."""
        # A node is made just after its op is traced, so its op is the last one with an earlier tick.
        earlier_ops = bisect.bisect(self._ticks, node.id)
        return self.coming_from(self._origins[earlier_ops - 1]._replace(is_backward=True) if earlier_ops else None)

    @contextmanager
    def coming_from(self, origin: Origin | None) -> Iterator[None]:
        """Give this origin, if it is known, to the ops of the block.

        The derivative of a loop applies the body's ops again, long after their layers have left the Python stack.
        That work belongs to the backward pass.
        """
        if origin is None:
            yield
            return
        if self._given_origins and self._given_origins[-1].is_backward:
            origin = origin._replace(is_backward=True)
        self._given_origins.append(origin)
        try:
            yield
        finally:
            self._given_origins.pop()

    def _locate(self) -> Origin:
        """Return the origin of the op that is being traced."""
        self._loop_finder.count_op(self._caller)
        self._ticks.append(tick())
        self._origins.append(self._given_origins[-1] if self._given_origins else self._origin_from_stack())
        return self._origins[-1]

    def _origin_from_stack(self) -> Origin:
        frame: FrameType | None = sys._getframe()
        if self._optimizer_call:
            # Most ops are an optimizer's, and looking for its frame is much quicker than the full search below.
            known_frame, origin = self._optimizer_call
            while frame and frame is not known_frame:
                frame = frame.f_back
            if frame:
                return origin
        self._optimizer_call = None

        frame = sys._getframe()
        optimizer_frame = None
        line = ""
        modules: list[Module] = []  # the layers whose `forward` is running, with the outermost first
        while frame and frame is not self._caller:
            code = frame.f_code
            if code.co_filename.startswith(_OPTIMIZERS_FOLDER):
                optimizer_frame = frame
                line = ""  # name the line that called the optimizer, and not a line of a user's update rule
            elif not line and not code.co_filename.startswith(PACKAGE_FOLDER):
                line = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_name == "forward":
                module = frame.f_locals.get("self")
                # A layer that calls `super().forward` has two frames, but counts once.
                if isinstance(module, Module) and (not modules or modules[0] is not module):
                    modules.insert(0, module)
            frame = frame.f_back

        if optimizer_frame:
            origin = Origin("(optimizer)", "", line)
            self._optimizer_call = optimizer_frame, origin
            return origin
        if not modules:
            return Origin("(no layer)", "", line)
        key = tuple(map(id, modules))
        if key not in self._layers:
            self._layers[key] = path_of(modules) or "(model)", title_of(modules[-1]), modules
        path, title, _ = self._layers[key]
        return Origin(path, title, line)

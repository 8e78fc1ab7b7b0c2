"""Which layer is running now. It is read off Python's stack, so modules need to keep no record."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from types import FrameType

from minigrad.core.trees import join_path
from minigrad.nn.module import Module


def running_modules() -> list[Module]:
    """The modules that are inside a method, the outermost first. Any method counts, such as a model's `generate`."""
    found: list[Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Module) and not (found and found[-1] is owner):
                found.append(owner)
        frame = frame.f_back
    return found[::-1]


def path_of(modules: Sequence[Module]) -> str:
    """The path of the last of some nested modules within the first."""
    path = ""
    for parent, child in itertools.pairwise(modules):
        if (step := _find(child, parent)) is not None:
            path = join_path(path, step)
        else:  # borrowed from another part of the model, or made on the spot
            path = _find(child, modules[0]) or join_path(path, f"<{type(child).__name__}>")
    return path


def _find(child: Module, parent: Module) -> str | None:
    members = itertools.chain(parent.named_children(), parent.named_modules())
    return next((path for path, member in members if member is child), None)


def title_of(module: Module) -> str:
    """`Linear(784, 128)`; just the class where there are no settings, or too many to read at a glance."""
    name, settings = type(module).__name__, module.extra_repr()
    if hasattr(module, "in_channels") and hasattr(module, "out_channels") and hasattr(module, "kernel_size"):
        settings = f"{module.in_channels}, {module.out_channels}, {module.kernel_size}"
    elif len(settings) > 45:  # the sizes come first, and matter most
        settings = ", ".join(part for part in settings.split(", ")[:2] if part.rpartition("=")[2].isdigit())
    return f"{name}({settings})" if settings else name

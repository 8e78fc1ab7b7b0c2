"""Which layer is running now. It is read off Python's stack, so modules need to keep no record."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from types import FrameType

from minigrad.core.trees import join_path
from minigrad.nn.ensemble import Ensemble
from minigrad.nn.module import Module

# In the order in which the layers take them.
_SIZES = (
    *("in_features", "out_features", "in_channels", "out_channels", "kernel_size", "input_size", "hidden_size"),
    *("num_embeddings", "embedding_dim", "embed_dim", "num_heads"),
    *("num_features", "num_groups", "num_channels", "normalized_shape"),
)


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
        if isinstance(parent, Ensemble) and _find(child, parent) is None:  # its member, which has its paths
            continue
        if (step := _find(child, parent)) is not None:
            path = join_path(path, step)
        else:  # borrowed from another part of the model, or made on the spot
            path = _find(child, modules[0]) or join_path(path, f"<{type(child).__name__}>")
    return path


def _find(child: Module, parent: Module) -> str | None:
    members = (member for walk in (parent.named_children, parent.named_modules) for member in walk())
    return next((path for path, member in members if member is child), None)


def title_of(module: Module) -> str:
    """The class and its sizes, as in `Linear(784, 128)`, or else its other settings if they are short."""
    sizes = [vars(module)[name] for name in _SIZES if name in vars(module) and not isinstance(module, Ensemble)]
    settings = ", ".join(map(str, sizes)) if sizes else module.extra_repr()
    is_shown = settings and (sizes or len(settings) <= 24)
    return f"{type(module).__name__}({settings})" if is_shown else type(module).__name__

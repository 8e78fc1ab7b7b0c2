"""Finding out which layer is running, and naming it, for error messages and for the tools in `explain/`.

A layer is named by its path within the model, such as `blocks.0.attention`, and by a title, such as `Linear(784, 128)`.
The running layers are read off Python's call stack, so a module needs to keep no record of its calls.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from types import FrameType

from minigrad.core.trees import join_path
from minigrad.nn.ensemble import Ensemble
from minigrad.nn.module import Module

# The attributes that a title shows, in the order in which the layers' constructors take them.
_SIZE_ATTRIBUTES = (
    *("in_features", "out_features", "in_channels", "out_channels", "kernel_size", "input_size", "hidden_size"),
    *("num_embeddings", "embedding_dim", "embed_dim", "num_heads"),
    *("num_features", "num_groups", "num_channels", "normalized_shape"),
)
# A module that has none of those attributes shows its other settings, if they take at most this many characters.
_MAX_SETTINGS_LENGTH = 24


def running_modules() -> list[Module]:
    """Return the modules that have a method on the call stack, the outermost first.

    Any method counts, such as a model's `generate`, and not only `forward`.
    """
    found: list[Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            # A module is listed once for a run of its own methods, such as `__call__` and then `forward`.
            if isinstance(owner, Module) and not (found and found[-1] is owner):
                found.append(owner)
        frame = frame.f_back
    return found[::-1]


def path_of(modules: Sequence[Module]) -> str:
    """Return the path from the first of `modules` to the last, where each module has called the next."""
    path = ""
    for parent, child in itertools.pairwise(modules):
        child_path = _path_within(child, parent)
        if child_path is not None:
            path = join_path(path, child_path)
        elif isinstance(parent, Ensemble):
            continue  # the child is the member that the ensemble runs, and a member has the ensemble's own path
        else:
            # The parent does not hold the child. So the child belongs to another part of the model, or else it was
            # made during the call and has no path.
            path = _path_within(child, modules[0]) or join_path(path, f"<{type(child).__name__}>")
    return path


def _path_within(child: Module, parent: Module) -> str | None:
    """Return the path of `child` inside `parent`, or `None` if it is not there. A direct child's path is preferred."""
    for named_modules in (parent.named_children, parent.named_modules):
        for path, module in named_modules():
            if module is child:
                return path
    return None


def title_of(module: Module) -> str:
    """Return a module's class with its sizes, as in `Linear(784, 128)`, or else with its settings if short."""
    class_name = type(module).__name__
    sizes = [vars(module)[name] for name in _SIZE_ATTRIBUTES if name in vars(module)]
    # An ensemble has its members' sizes as attributes, but its own settings, such as "3 x Linear", say more.
    if sizes and not isinstance(module, Ensemble):
        settings = ", ".join(map(str, sizes))
        return f"{class_name}({settings})" if settings else class_name
    settings = module.extra_repr()
    if settings and len(settings) <= _MAX_SETTINGS_LENGTH:
        return f"{class_name}({settings})"
    return class_name

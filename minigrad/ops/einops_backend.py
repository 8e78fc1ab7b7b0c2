"""Lets the functions of the einops package, such as `einops.rearrange`, take tensors.

einops finds its back ends by looking at the subclasses of its `AbstractBackend`, so minigrad's back end can be defined
only after einops has loaded. minigrad never imports einops itself. Instead `install`, which runs when minigrad is
imported, defines the back end at once if einops is already loaded, and otherwise leaves a hook that does so later.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minigrad.core import Tensor
from minigrad.ops import creation, einstein_summation, joining, repeats, views

# The module of einops that defines `AbstractBackend`.
_MODULE = "einops._backends"


# The cache also keeps the class alive, since a base class holds only weak references to its subclasses.
@functools.cache
def _backend(base: type) -> type:
    """Define minigrad's back end as a subclass of `base`. Its attributes are the operations that einops asks for."""

    class MinigradBackend(base):  # type: ignore[misc]
        framework_name = "minigrad"
        from_numpy = staticmethod(creation.tensor)
        to_numpy = staticmethod(Tensor.numpy)
        arange = staticmethod(creation.arange)
        tile = staticmethod(repeats.tile)
        einsum = staticmethod(einstein_summation.einsum)
        stack_on_zeroth_dimension = staticmethod(joining.stack)
        concat = staticmethod(joining.concatenate)
        add_axis = staticmethod(views.expand_dims)

        def is_appropriate_type(self, tensor: object) -> bool:
            return isinstance(tensor, Tensor)

        def is_float_type(self, x: Tensor) -> bool:
            return x.dtype.kind == "f"

    return MinigradBackend


def _register(module: ModuleType | None) -> None:
    # If a later version of einops has no such class, do nothing, rather than break its import.
    if module is not None and hasattr(module, "AbstractBackend"):
        _backend(module.AbstractBackend)


class _WhenEinopsLoads:
    """An import hook for `sys.meta_path`, which registers the back end just after einops's back end module has run.

    It loads nothing itself: it asks Python's other finders for the module, and wraps the loader that they return.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = [each for each in sys.meta_path if hasattr(each, "find_spec") and type(each).__module__ != __name__]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register(sys.modules.get(_MODULE))

            spec.loader.exec_module = load_and_register
        return spec


def install() -> None:
    """Make einops accept tensors, whether it has been imported already or is imported later."""
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _WhenEinopsLoads())

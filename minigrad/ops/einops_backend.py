"""Lets `einops.rearrange` and its kin take tensors, whichever package is imported first. It never imports einops.

einops finds its back ends among the subclasses of one class, so ours can be defined only once that has loaded.
"""

from __future__ import annotations

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minigrad.core import Tensor
from minigrad.ops import creation, einstein_summation, joining, repeats, views

_MODULE = "einops._backends"


@functools.cache  # which also keeps the class alive: its base refers to it only weakly
def _backend(base: Any) -> type:
    class MinigradBackend(base):  # type: ignore[misc]
        framework_name = "minigrad"
        from_numpy, to_numpy = staticmethod(creation.tensor), staticmethod(Tensor.numpy)
        arange, tile, einsum = (
            staticmethod(creation.arange),
            staticmethod(repeats.tile),
            staticmethod(einstein_summation.einsum),
        )
        stack_on_zeroth_dimension, concat = staticmethod(joining.stack), staticmethod(joining.concatenate)
        add_axis = staticmethod(views.expand_dims)

        def is_appropriate_type(self, tensor: object) -> bool:
            return isinstance(tensor, Tensor)

        def is_float_type(self, x: Tensor) -> bool:
            return x.dtype.kind == "f"

    return MinigradBackend


def _register(module: ModuleType | None) -> None:
    if module is not None and hasattr(module, "AbstractBackend"):  # einops must load, whatever it becomes
        _backend(module.AbstractBackend)


class _WhenEinopsLoads:
    """A finder that leaves every import to the others, and for one module adds a step after loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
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
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _WhenEinopsLoads())

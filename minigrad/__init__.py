"""minigrad: automatic differentiation, neural networks and optimizers, with a compiled training step.

Import it as `import minigrad as mg`. Tensors behave like NumPy's arrays, and most of NumPy's functions are here under
the same names. `Tensor.backward` and `mg.grad` compute gradients, `mg.nn` has the layers and losses, `mg.optim` has
the optimizers, and `mg.jit` compiles a whole training step.

Examples:
    >>> w = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> grads = (w * w).sum().backward()
    >>> grads[w]
    tensor([2., 4.])
"""

# To read the source, start with the packages `core`, `ops`, `autodiff`, `nn` and `optim`, in that order. The
# `__init__.py` of each has a map of its files, and docs/internals.md follows one training step through all of them.
# This file only gathers the public names. Whatever else it imports gets a leading underscore, to stay out of `mg`.

import importlib as _importlib
import sys as _sys
import typing as _typing

import numpy as _numpy

from minigrad import methods as _methods  # noqa: F401  this comes first, since it gives Tensor its methods

# isort: split
from minigrad import eager as _eager  # noqa: F401  importing it registers the compiled kernels
from minigrad import linalg as linalg
from minigrad import nn as nn
from minigrad import numpy_kernels as _numpy_kernels  # noqa: F401  importing it registers the NumPy kernels
from minigrad import random as random
from minigrad import tree as tree
from minigrad.autodiff.custom import *
from minigrad.autodiff.grad_adaptor import *
from minigrad.autodiff.gradient_maps import *
from minigrad.complex_values import versions as _complex_versions
from minigrad.complex_values.formulas import *
from minigrad.complex_values.pairs import *
from minigrad.core.device import *
from minigrad.core.dtypes import *
from minigrad.core.errors import *
from minigrad.core.modes import *
from minigrad.core.tensors import Tensor as Tensor
from minigrad.linalg import as_numpy as _as_numpy_linalg
from minigrad.ops import array_api as _array_api
from minigrad.ops import as_numpy as _as_numpy
from minigrad.ops import einops_backend as _einops_backend
from minigrad.ops import interop as _interop
from minigrad.ops.arithmetic import *
from minigrad.ops.array_api import *
from minigrad.ops.basics import *
from minigrad.ops.creation import *
from minigrad.ops.cumulative import *
from minigrad.ops.diagonals import *
from minigrad.ops.dynamic_slices import *
from minigrad.ops.einstein_summation import *
from minigrad.ops.exponentials import *
from minigrad.ops.floats import *
from minigrad.ops.grids import *
from minigrad.ops.joining import *
from minigrad.ops.logic import *
from minigrad.ops.ordering import *
from minigrad.ops.piecewise import *
from minigrad.ops.products import *
from minigrad.ops.reductions import *
from minigrad.ops.repeats import *
from minigrad.ops.searching import *
from minigrad.ops.shifts import *
from minigrad.ops.signals import *
from minigrad.ops.special import *
from minigrad.ops.statistics import *
from minigrad.ops.taking import *
from minigrad.ops.trigonometry import *
from minigrad.ops.unique_elements import *
from minigrad.ops.views import *
from minigrad.porting import hooks as _porting_hooks
from minigrad.random import seed as seed
from minigrad.transforms.batching import vmap as vmap
from minigrad.transforms.derivatives import *
from minigrad.transforms.substitution import functional_call as functional_call

if _typing.TYPE_CHECKING:
    from minigrad import data as data
    from minigrad import distributions as distributions
    from minigrad import explain as explain
    from minigrad import fft as fft
    from minigrad import optim as optim
    from minigrad import parallel as parallel
    from minigrad import testing as testing
    from minigrad.capture.jitted import jit as jit
    from minigrad.checkpoint import load_checkpoint as load_checkpoint
    from minigrad.checkpoint import save_checkpoint as save_checkpoint
    from minigrad.explain import detect_anomaly as detect_anomaly
    from minigrad.explain import diagnose as diagnose
    from minigrad.explain import draw as draw
    from minigrad.explain import summary as summary
    from minigrad.exporters.formats import export as export
    from minigrad.files.weights import read_weights as read_weights
    from minigrad.transforms.control import *
    from minigrad.transforms.custom_derivatives import custom_vjp as custom_vjp
    from minigrad.transforms.forward_mode import *
    from minigrad.transforms.jacobians import *
    from minigrad.transforms.rematerialisation import *

__version__ = "0.1.0"
__array_api_version__ = _array_api.VERSIONS[-1]
__array_namespace_info__ = _array_api.NamespaceInfo

# These names are imported on first use, which halves the time of `import minigrad`. Each maps to the module that
# defines it, or to None if the name is itself a module.
_ON_DEMAND = {
    **dict.fromkeys(["data", "distributions", "explain", "fft", "optim", "parallel", "testing"]),
    **dict.fromkeys(["detect_anomaly", "diagnose", "draw", "summary"], "explain"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "checkpoint"),
    **dict.fromkeys(["cond", "fori_loop", "scan", "while_loop"], "transforms.control"),
    **dict.fromkeys(["hessian", "jacfwd", "jacobian", "jacrev"], "transforms.jacobians"),
    "jvp": "transforms.forward_mode",
    "read_weights": "files.weights",
    "custom_vjp": "transforms.custom_derivatives",
    "remat": "transforms.rematerialisation",
    "jit": "capture.jitted",
    "export": "exporters.formats",
}
# Let the linear ops and the products take complex values.
globals().update(_complex_versions.extend(globals()))
# The public names that have been imported above, apart from modules.
_LOADED = {name: value for name, value in globals().items() if name[0] != "_" and not isinstance(value, type(nn))}

# Make NumPy's own functions, such as `np.sum(tensor)`, call minigrad's, so that gradients flow through them.
_interop.override_numpy_functions(
    _LOADED | {"amax": _LOADED["max"], "amin": _LOADED["min"], "around": _LOADED["round"]}
)
_interop.override_numpy_functions({name: getattr(linalg, name) for name in linalg.__all__}, _numpy.linalg)
_interop.override_numpy_functions(_as_numpy.FUNCTIONS)
_interop.override_numpy_functions(_as_numpy_linalg.FUNCTIONS, _numpy.linalg)
_interop.LOADERS["numpy.fft"] = lambda: _load("fft")
_einops_backend.install()


def _load(module: str) -> _typing.Any:
    return _importlib.import_module(f"minigrad.{module}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = sorted([*_LOADED, *_ON_DEMAND, "linalg", "nn", "random", "tree"])

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise _porting_hooks.missing_name(__name__, name)
        module = _ON_DEMAND[name]
        value = getattr(_load(module), name) if module else _load(name)
        globals()[name] = value  # the next lookup then finds the name without this function
        return value


# Improve error messages. An error inside a model names the layer that raised it. And code that was written for another
# framework, such as `model.cuda()`, gets a porting hint that says what to write in minigrad.
nn.module.FORWARD_ERROR_HANDLERS.append(lambda *failure: _load("explain.layer_errors").name_the_layer(*failure))
nn.module.FORWARD_ERROR_HANDLERS.append(_porting_hooks.advise_on_size)
_porting_hooks.advise_on_attributes(nn.Module, "model")
_porting_hooks.advise_on_attributes(_LOADED["Device"], "device")
_sys.meta_path.append(_porting_hooks.ImportAdviser())
_porting_hooks.advise_on_names(
    *(space.__name__ for space in (nn, nn.functional, nn.init, nn.utils, random, tree)), __name__
)

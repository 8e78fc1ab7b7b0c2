"""For type checkers only: the types of the functions that `mg.grad` and the other derivative transforms return.

The type of a gradient follows that of the first argument. It is a `Tensor` for a tensor, a `GradientsParams` for a
module, and unknown for a tree (a nested value).
"""

from typing import Any, Generic, TypeVar, overload

import numpy as np

from minigrad.autodiff.gradient_maps import GradientsParams
from minigrad.autodiff.models import ModuleBase
from minigrad.core import Tensor

R = TypeVar("R")
ForTensor = TypeVar("ForTensor")
ForModule = TypeVar("ForModule")
ForTree = TypeVar("ForTree")

class Derivative(Generic[ForTensor, ForModule, ForTree]):
    """A function that returns one of three types, according to its first argument."""

    __name__: str

    @overload
    def __call__(self, x: Tensor | float | np.ndarray, /, *args: Any, **kwargs: Any) -> ForTensor: ...
    @overload
    def __call__(self, model: ModuleBase, /, *args: Any, **kwargs: Any) -> ForModule: ...
    # This overload must accept anything. mypy hands only one overload to a wrapper such as `mg.jit`, and picks this
    # one.
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> ForTree: ...

class Gradient(Derivative[Tensor, GradientsParams, Any]): ...
class GradientAndAux(Derivative[tuple[Tensor, R], tuple[GradientsParams, R], tuple[Any, R]]): ...
class ValueAndGradient(Derivative[tuple[R, Tensor], tuple[R, GradientsParams], tuple[R, Any]]): ...
class Hessian(Derivative[Tensor, Any, Any]): ...

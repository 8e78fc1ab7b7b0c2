"""The versions of `argsort`, `sort` and `top_k` that run when NumPy's function of that name is called on a tensor.

Usually `np.f(tensor)` just calls `mg.f` (see `interop.py`), but these three differ. In descending order NumPy puts NaN
last, whereas minigrad's own functions count NaN as the largest value and put it first, as PyTorch's do.
"""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops import ordering
from minigrad.ops.axes import along, one_axis
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import ravel


def argsort(
    a: TensorLike, axis: int | None = -1, *, stable: bool | None = None, descending: bool | None = False
) -> Tensor:
    x = as_tensor(a)
    if descending and x.dtype.kind == "f":
        # Sort the negated values in ascending order. NaN stays NaN, and so comes last.
        return ordering.argsort(-x.detach(), axis)
    return ordering.argsort(x, axis, descending=bool(descending))


def sort(
    a: TensorLike, axis: int | None = -1, *, stable: bool | None = None, descending: bool | None = False
) -> Tensor:
    return take_along_axis(a, argsort(a, axis, descending=descending), axis)


def top_k(
    a: TensorLike, k: int, /, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True
) -> ordering.TopK:
    if mode not in ("largest", "smallest"):
        raise ValueError(f"np.top_k's mode is 'largest' or 'smallest', not {mode!r}.")
    x = ravel(a) if axis is None else as_tensor(a)
    axis = one_axis("top_k", axis or 0, x.shape)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"top_k cannot take {k} values from axis {axis} of shape {x.shape}.")
    order = argsort(x, axis, descending=mode == "largest")[along(axis, slice(k))]
    return ordering.TopK(take_along_axis(x, order, axis), order)


# `minigrad/__init__.py` registers these over minigrad's own functions of the same names.
FUNCTIONS = {function.__name__: function for function in (argsort, sort, top_k)}

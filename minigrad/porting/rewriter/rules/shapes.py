"""Rules for the calls that read or change a tensor's shape, or that pick from a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.syntax import Expression, elements, literal, method_name, receiver, text
from minigrad.porting.rewriter.values import Kind, Mark, element_of

Code = Any  # the code of one argument, or None if the call left it out
_INDEX_ARRAYS = (Kind.TENSOR, Kind.ARRAY, Kind.LIST)


def as_shape(site: Site, sizes: Sequence[Code]) -> Expression:
    """Return the sizes as one shape. PyTorch takes both `f(2, 3)` and `f((2, 3))`."""
    if len(sizes) == 1:
        return sizes[0].value if isinstance(sizes[0], cst.StarredElement) else sizes[0]
    return site.code("(sizes,)", sizes=list(sizes)) if sizes else site.code("()")


def _listed(sizes: Sequence[Code]) -> list[Code]:
    """Return the sizes one by one, if they are written out in either of PyTorch's ways."""
    return (elements(sizes[0]) if len(sizes) == 1 else None) or list(sizes)


@rule("torch.size", "In minigrad x.size is the number of elements, and the sizes are in x.shape.")
def size(site: Site, input: Code, dim: Code = None) -> Expression:
    return site.code("x.shape[dim]" if dim else "x.shape", x=input, dim=dim)


@rule("torch.view", "reshape gives a view where it can.")
def view(site: Site, input: Code, *shape: Code, size: Code = None) -> Expression:
    if any(site.facts.path(site.source_of(part)) or site.kind(part) is Kind.DTYPE for part in shape):
        raise CannotPort("A tensor cannot be viewed as another dtype. Use x.numpy().view(dtype).")
    return site.code("x.reshape(shape)", x=input, shape=[size] if size else list(shape))


@rule("torch.permute", "transpose takes the new order of all the axes, as in NumPy.")
def permute(site: Site, input: Code, *order: Code, dims: Code = None) -> Expression:
    return site.code("x.transpose(order)", x=input, order=[dims] if dims else list(order))


@rule("torch.transpose torch.swapdims", "swapaxes exchanges two axes. transpose would take an order of all of them.")
def transpose(site: Site, input: Code, dim0: Code, dim1: Code) -> Expression:
    return site.code("x.swapaxes(first, second)", x=input, first=dim0, second=dim1)


@rule("torch.flatten", "flatten takes no axes, as in NumPy.")
def flatten(site: Site, input: Code, start_dim: Code = None, end_dim: Code = None) -> Expression:
    start = literal(start_dim) if start_dim else 0
    end = literal(end_dim) if end_dim else -1
    if (start, end) == (0, -1):
        return site.node if site.is_method and not site.node.args else site.code("x.flatten()", x=input)
    if (start, end) == (1, -1):
        return site.code("x.reshape(len(x), -1)", x=input)
    if ... in (start, end):
        return site.code("nn.Flatten(start, end)(x)", x=input, start=start_dim or 0, end=end_dim)
    before = f"*x.shape[:{start}], " if start else ""
    after = f", *x.shape[{end + 1}:]" if end != -1 else ""
    return site.code(f"x.reshape({before}-1{after})", x=input)


@rule("torch.unflatten", "A reshape does this.")
def unflatten(site: Site, input: Code, dim: Code, sizes: Code) -> Expression:
    return site.code("nn.Unflatten(dim, sizes)(x)", x=input, dim=dim, sizes=sizes)


@rule("torch.expand", "broadcast_to takes every size, with no -1.")
def expand(site: Site, input: Code, *size: Code) -> Expression:
    sizes = _listed(size)
    kept = [position for position, part in enumerate(sizes) if literal(part) == -1]
    if not kept:
        return site.code("mg.broadcast_to(x, shape)", x=input, shape=as_shape(site, size))
    if any(isinstance(part, cst.StarredElement) for part in sizes[kept[0] :]):
        raise CannotPort("Write mg.broadcast_to(x, shape), with the real size in place of each -1.")
    # New axes are added at the front, so an axis that is kept is counted from the end.
    holes = {f"size{position}": part for position, part in enumerate(sizes) if position not in kept}
    parts = [f"x.shape[{i - len(sizes)}]" if i in kept else f"size{i}" for i in range(len(sizes))]
    holes = {name: [part] for name, part in holes.items()}
    shape = ", ".join(parts) if len(parts) > 1 else f"{parts[0]},"
    return site.code(f"mg.broadcast_to(x, ({shape}))", x=input, **holes)


@rule("torch.repeat torch.tile", "tile repeats the whole tensor. repeat would repeat each element, as in NumPy.")
def repeat(site: Site, input: Code, *counts: Code, repeats: Code = None, dims: Code = None) -> Expression:
    return site.code("mg.tile(x, counts)", x=input, counts=repeats or dims or as_shape(site, counts))


@rule("torch.flip", "flip is a function, and takes its axes as one argument.")
def flip(site: Site, input: Code, *axes: Code, dims: Code = None) -> Expression:
    return site.code("mg.flip(x, axes)", x=input, axes=dims or as_shape(site, axes))


def _index_along(dim: Code, index: str) -> str:
    """Return the text between the brackets that applies `index` to one axis."""
    axis = literal(dim)
    if not isinstance(axis, int):
        raise CannotPort("Write this as an index or a slice, or with mg.take(x, indices, axis).")
    return ", ".join([*[":"] * axis, index] if axis >= 0 else ["...", index, *[":"] * (-axis - 1)])


@rule("torch.narrow", "A slice does this.")
def narrow(site: Site, input: Code, dim: Code, start: Code, length: Code) -> Expression:
    is_from_the_end = isinstance(start, cst.UnaryOperation)
    index = _index_along(dim, "start : start + length or None" if is_from_the_end else "start : start + length")
    return site.code(f"x[{index}]", x=input, start=start, length=length)


@rule("torch.select", "An index does this.")
def select(site: Site, input: Code, dim: Code, index: Code) -> Expression:
    return site.code(f"x[{_index_along(dim, 'index')}]", x=input, index=index)


@rule("torch.split", "split takes the places to cut at, as in NumPy, and not the sizes of the pieces.")
def split(site: Site, tensor: Code, split_size: Code = None, dim: Code = None, **others: Code) -> Expression:
    sizes = split_size or others.get("split_size_or_sections")
    if isinstance(literal(sizes), (list, tuple)):
        places = str(list(itertools.accumulate(literal(sizes)))[:-1])
    elif site.kind(sizes) in (Kind.LIST, Kind.TUPLE, Kind.SHAPE):
        places = "list(itertools.accumulate(sizes))[:-1]"
    else:
        places = "range(sizes, x.shape[dim], sizes)" if dim else "range(sizes, len(x), sizes)"
        if site.kind(sizes) is not Kind.NUMBER:
            site.warn(f"{site.quoted(sizes)} was taken for one size. If it is a list, pass the places to cut at.")
    return site.code(f"mg.split(x, {places}, axis=dim)", x=tensor, sizes=sizes, dim=dim)


@rule("torch.cat torch.concat torch.concatenate", "concatenate joins tensors, as in NumPy.")
def concatenate(site: Site, tensors: Code, dim: Code = None) -> Expression | None:
    if Mark.EMPTY not in element_of(site.value(tensors)).marks:
        return None
    # PyTorch skips an empty tensor whatever its shape, so programs start from one and keep joining to it.
    part = site.program.free_name("part")
    template = f"mg.concatenate([{part} for {part} in tensors if {part}.size], axis=dim)"
    return site.code(template, tensors=tensors, dim=dim)


@rule("torch.einsum", "einsum takes its operands one by one.")
def einsum(site: Site, equation: Code, *operands: Code) -> Expression | None:
    if len(operands) != 1 or site.kind(operands[0]) not in (Kind.LIST, Kind.TUPLE):
        return None
    unpacked = elements(operands[0]) or [cst.StarredElement(operands[0])]
    return site.code("mg.einsum(equation, operands)", equation=equation, operands=unpacked)


@rule("torch.meshgrid", 'Without indexing="ij", the first two axes would be swapped, as in NumPy.')
def meshgrid(site: Site, *tensors: Code, indexing: Code = None) -> Expression:
    if len(tensors) == 1 and site.kind(tensors[0]) in (Kind.LIST, Kind.TUPLE):
        tensors = tuple(elements(tensors[0]) or [cst.StarredElement(tensors[0])])
    return site.code("mg.meshgrid(tensors, indexing=order)", tensors=tensors, order=indexing or '"ij"')


@rule("torch.nonzero torch.argwhere", "nonzero gives a vector for each axis, as in NumPy, and not a matrix.")
def nonzero(site: Site, input: Code, *, as_tuple: Code = None) -> Expression:
    if as_tuple and literal(as_tuple) is ...:
        raise CannotPort("mg.nonzero always gives a tuple. For a matrix, write mg.stack(mg.nonzero(x), axis=1).")
    is_tuple = as_tuple and literal(as_tuple)
    return site.code("mg.nonzero(x)" if is_tuple else "mg.stack(mg.nonzero(x), axis=1)", x=input)


def _added_axis(index: Any) -> Any:
    """Return the axis of size 1 that an expression such as `i.unsqueeze(0)` or `i[:, None]` ends by making."""
    while method_name(index) in ("long", "to", "cuda", "detach"):
        index = receiver(index)
    if isinstance(index, cst.Subscript):
        parts = [text(element.slice).strip() for element in index.slice]
        return parts.index("None") if parts in (["None"], ["None", ":"], [":", "None"]) else None
    args = [literal(arg.value) for arg in getattr(index, "args", ())]
    if method_name(index) == "unsqueeze":
        return args[0] if args else None
    return args.index(1) if method_name(index) in ("view", "reshape") and args in ([1, -1], [-1, 1]) else None


@rule("torch.gather", "take_along_axis does this, as in NumPy.")
def gather(site: Site, input: Code, dim: Code, index: Code) -> Expression | None:
    # Where the index has size 1 on another axis, take_along_axis repeats it, and PyTorch reads only position 0.
    made: Any = site.facts.definition_of(site.source_of(index))
    axes = literal(dim), _added_axis(made)
    sizes = [literal(arg.value) for arg in made.args] if method_name(made) in ("view", "reshape") else []
    first_only = {(1, 0): "x[:1]", (0, 1): "x[:, :1]", (0, -1): "x[..., :1]"}.get(axes)
    if first_only:
        return site.code(f"mg.take_along_axis({first_only}, index, axis=dim)", x=input, index=index, dim=dim)
    if axes in ((-1, 0), (0, None)) or sizes.count(1) > 1:
        site.warn(
            "If the index has size 1 on an axis that is not gathered along, take_along_axis repeats it over that axis. "
            "PyTorch reads only the first row or column there, so slice the tensor to match."
        )
    return None


@rule("torch.chunk", "split takes the places to cut at. As in PyTorch, only the last piece may be shorter.")
def chunk(site: Site, input: Code, chunks: Code, dim: Code = None) -> Expression | None:
    if elements(site.facts.assigned_to(site.original)):
        return None  # Pieces that get names of their own, as in `q, k, v = ...`, are equal. If not, mg.split raises.
    size = "(x.shape[dim] + count - 1) // count"
    template = f"mg.split(x, range({size}, x.shape[dim], {size}), axis=dim)"
    return site.code(template, x=input, count=chunks, dim=dim or 0)


@rule("torch.scatter torch.scatter_add", "x.at[index] gives a changed copy.")
def scatter(site: Site, input: Code, dim: Code, index: Code, src: Code = None, *, value: Code = None) -> Expression:
    # The element at each position of `index` goes to that same position, except along the one axis.
    first_use, index = (index, index) if isinstance(index, cst.Name) else site.variable_for(index, "index")
    grids = site.code('mg.meshgrid(*map(mg.arange, index.shape), indexing="ij")', index=first_use)
    first_grids, grids = site.variable_for(grids, "positions")
    after = "" if literal(dim) == -1 else ", *grids[dim:][1:]"
    update = "add" if site.name == "scatter_add" else "set"
    template = f"x.at[(*first[:dim], index{after})].{update}(src)"
    return site.code(template, x=input, first=first_grids, grids=grids, dim=dim, index=index, src=src or value)


@rule("torch.index_add torch.index_copy torch.index_fill", "x.at[index] gives a changed copy.")
def index_add(site: Site, input: Code, dim: Code, index: Code, source: Code = None, value: Code = None) -> Expression:
    update = "add" if site.name == "index_add" else "set"
    template = f"x.at[{_index_along(dim, 'index')}].{update}(source)"
    return site.code(template, x=input, index=index, source=source or value)


@rule("torch.unfold", "An index with one row for each window does this.")
def unfold(site: Site, input: Code, dimension: Code, size: Code, step: Code) -> Expression:
    starts = "mg.arange(0, x.shape[dim] - size + 1, step)[:, None]"
    windows = f"mg.take(x, {starts} + mg.arange(size), axis=dim)"
    axis = literal(dimension)
    if not isinstance(axis, int):
        raise CannotPort("Take the windows with mg.take(x, starts[:, None] + mg.arange(size), axis).")
    template = windows if axis == -1 else f"mg.moveaxis({windows}, {axis + 1 if axis >= 0 else axis}, -1)"
    return site.code(template, x=input, dim=dimension, size=size, step=step)


@rule("torch.resize torch.resize_as", "reshape does this, if the number of elements stays the same.")
def resize(site: Site, input: Code, *shape: Code) -> Expression:
    sizes = [site.code("other.shape", other=shape[0])] if site.name == "resize_as" else list(shape)
    return site.code("x.reshape(sizes)", x=input, sizes=sizes)


def subscript(site: Site) -> Expression:
    """Return the port of `x[i, :, indices]`, whose axes NumPy and PyTorch put in different orders.

    NumPy counts the number `i` as one more array of indices, and moves the axes of such arrays to the front if a slice
    parts them. PyTorch applies `i` first. So the port does that too: `x[i][:, indices]`.
    """
    parts = [element.slice for element in site.node.slice]
    if len(parts) < 3 or site.kind(site.node.value) is not Kind.TENSOR:
        return site.node
    kinds = [site.kind(part.value) if isinstance(part, cst.Index) else Kind.OTHER for part in parts]
    picking = [position for position, kind in enumerate(kinds) if kind in (Kind.NUMBER, *_INDEX_ARRAYS)]
    is_parted = bool(picking) and picking[-1] - picking[0] >= len(picking)
    if not (is_parted and Kind.NUMBER in kinds and set(kinds) & set(_INDEX_ARRAYS)):
        return site.node
    if site.facts.is_written(site.original) or any(text(part) in ("None", "...") for part in parts):
        raise CannotPort(
            "PyTorch orders the axes of this index differently. Apply the numbers first: x[i][:, indices]."
        )
    site.explain("NumPy would move the indexed axis to the front, unless the numbers are applied first.")
    last = max(position for position, kind in enumerate(kinds) if kind is Kind.NUMBER)
    numbers = [part if kind is Kind.NUMBER else cst.Slice(None, None) for part, kind in zip(parts[: last + 1], kinds)]
    others = [part for part, kind in zip(parts, kinds) if kind is not Kind.NUMBER]
    picked = cst.Subscript(site.node.value, list(map(cst.SubscriptElement, numbers)))
    return cst.Subscript(picked, list(map(cst.SubscriptElement, others)))

"""Writing the C for sorts. `kernels.py` registers the writer, and `portable/emit.py` uses it for rows of any length."""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Op

# Beyond this length of a row NumPy is faster, even counting the return to Python.
MAX_ELEMENTS = 4096


def has_kernel(op: Op) -> bool:
    """Return whether a sort should run in C rather than in NumPy."""
    return op.output.shape[op.axes[0]] <= MAX_ELEMENTS


def merge_sort(op: Op, storage: str = "") -> list[KernelSource]:
    """Write a kernel for a stable `argsort` that puts NaN last.

    It is a bottom-up merge sort of indices. Each sweep merges the sorted runs in pairs, from the array `from` into the
    array `to`, and then swaps the two arrays. `storage` is as for `factorisation`.
    """
    (x,) = op.inputs
    (axis,) = op.axes
    out = op.output
    if not out.buffer.size:
        return []
    source = KernelSource("sort", f"argsort along axis {axis} of {x.shape}", [out.buffer])
    n = x.shape[axis]

    def index(strides: tuple[int, ...]) -> str:
        """Return the offset of element `k` of the row that is being sorted."""
        return f"{subscript(strides[:axis] + strides[axis + 1 :])} + k * (int64_t){strides[axis]}"

    def for_each_element(statement: str) -> str:
        return f"for (int k = 0; k < {n}; k++) {statement};"

    # A tie goes to the left run, which keeps the sort stable. `a != a` is the test for NaN.
    take_smaller = [
        f"const {c_type(x.dtype)} a = keys[from[left < middle ? left : k]], b = keys[from[right < end ? right : k]];",
        "const int is_right = left == middle || (right < end && (b < a || (a != a && b == b)));",
        "to[k] = from[is_right ? right : left], right += is_right, left += !is_right;",
    ]
    merge_two_runs = [
        f"const int middle = mg_min(start + run, {n}), end = mg_min(start + 2 * run, {n});",
        *block("for (int k = start, left = start, right = middle; k < end; k++)", take_smaller),
    ]
    sweep = [
        *block(f"for (int start = 0; start < {n}; start += 2 * run)", merge_two_runs),
        "spare = from, from = to, to = spare;",
    ]
    sort_one_row = [
        f"{storage}{c_type(x.dtype)} keys[{n}];",
        f"{storage}int places[2][{n}];",
        "int *from = places[0], *to = places[1], *spare;",
        for_each_element(f"keys[k] = {source.read(x, index(x.layout.strides))}, from[k] = k"),
        *block(f"for (int run = 1; run < {n}; run *= 2)", sweep),
        for_each_element(f"{source.pointer(out.buffer)}[{index(out.layout.strides)}] = from[k]"),
    ]
    source.body = nest(x.shape[:axis] + x.shape[axis + 1 :], sort_one_row)
    return [source]

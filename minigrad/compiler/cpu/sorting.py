"""Writing the C for `argsort`, which also serves `sort`, `top_k` and `median`. `kernels.py` registers the writer.

The op gives the indices of some *ranks*, which are positions in the sorted order. The sort is stable, and NaN counts as
the largest value. Each of three methods writes the code for one row:

- `select_first` keeps the best few elements so far. It suits `top_k`, where most elements fail one comparison.
- `_count_ranks` counts how many elements go before each one. That never branches, so it suits short rows.
- `_merge_sort` suits any row. But for many elements NumPy's vectorised sort is faster, so `mg.jit` pauses for that.

Each reads the row from `keys`, an array of `length` elements, and leaves the indices in `order`.
"""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Op

MOST_SELECTED = 64  # the most ranks that `select_first` is used for
_LONGEST_COUNTED = 128  # the longest row whose ranks are counted
_MOST_MERGED = 1024  # with more elements than this, a merge sort is slower than a return to Python
_BLOCK = 16  # how many elements `select_first` tests at once


def is_a_selection(ranks: tuple[int, int], length: int) -> bool:
    """Return whether the ranks are the first few of a row of this length, so that `select_first` suits them."""
    return 0 < ranks[1] <= min(MOST_SELECTED, length // 16)


def _length(op: Op) -> int:
    return op.inputs[0].shape[op.axes[0]]


def has_kernel(op: Op) -> bool:
    """Return whether a sort should run in C rather than in NumPy."""
    is_small = _length(op) <= _LONGEST_COUNTED or op.inputs[0].layout.size <= _MOST_MERGED
    return is_small or is_a_selection(op.attrs["ranks"], _length(op))


def estimate_cycles(op: Op) -> int:
    return op.inputs[0].layout.size * (3 if is_a_selection(op.attrs["ranks"], _length(op)) else 20)


def _goes_before(a: str, b: str, descending: bool) -> str:
    """Return the C test of whether the key `a` belongs strictly before `b`. `x != x` is the test for NaN."""
    low, high = (b, a) if descending else (a, b)
    return f"(({low} < {high}) | (({low} == {low}) & ({high} != {high})))"


def select_first(element: str, length: int | str, count: int | str, descending: bool) -> list[str]:
    """Return code that finds the first `count` ranks, by an insertion sort that drops whatever falls beyond them.

    `best` holds the keys of those ranks so far. The sizes may be C expressions.
    """
    shift_worse_ones = f"for (; place && {_goes_before('key', 'best[place - 1]', descending)}; place--)"
    insert = [
        f"const {element} key = keys[k];",
        f"if (k >= {count} && !{_goes_before('key', f'best[{count} - 1]', descending)}) continue;",
        f"int64_t place = mg_min(k, {count} - 1);",
        *block(shift_worse_ones, ["best[place] = best[place - 1], order[place] = order[place - 1];"]),
        "best[place] = key, order[place] = k;",
    ]
    is_better = _goes_before("keys[start + k]", "worst", descending)
    skip_hopeless_block = [
        f"const {element} worst = best[{count} - 1];",
        "int has_better = 0;",
        f"MG_LANES for (int k = 0; k < {_BLOCK}; k++) has_better |= {is_better};",
        "if (!has_better) continue;",
    ]
    one_block = [
        *block(f"if (start >= {count} && start + {_BLOCK} <= {length})", skip_hopeless_block),
        *block(f"for (int64_t k = start; k < mg_min(start + {_BLOCK}, {length}); k++)", insert),
    ]
    return [
        f"{element} best[{MOST_SELECTED}];",
        *block(f"for (int64_t start = 0; start < {length}; start += {_BLOCK})", one_block),
    ]


def _count_ranks(element: str, length: int, descending: bool) -> list[str]:
    """Return code that takes an element's rank to be the number that go before it, or equal it and are earlier."""
    is_better, is_worse = _goes_before("key", "keys[k]", descending), _goes_before("keys[k]", "key", descending)
    is_ahead = f"{is_better} | ((other < k) & !{is_worse})"
    count_one = [
        f"const {element} key = keys[other];",
        f"MG_LANES for (int k = 0; k < {length}; k++) ranks[k] += {is_ahead};",
    ]
    return [
        f"int ranks[{length}] = {{0}};",
        *block(f"for (int other = 0; other < {length}; other++)", count_one),
        f"for (int k = 0; k < {length}; k++) order[ranks[k]] = k;",
    ]


def _merge_sort(element: str, length: int, descending: bool, storage: str) -> list[str]:
    """Return a bottom-up merge sort of the indices. Each sweep merges the sorted runs of `order` in pairs."""
    # A tie goes to the left run, which keeps the sort stable.
    take_next = [
        f"const {element} a = keys[order[left < middle ? left : k]], b = keys[order[right < end ? right : k]];",
        f"const int is_right = left == middle || (right < end && {_goes_before('b', 'a', descending)});",
        "merged[k] = order[is_right ? right : left], right += is_right, left += !is_right;",
    ]
    merge_two_runs = [
        f"const int middle = mg_min(start + run, {length}), end = mg_min(start + 2 * run, {length});",
        *block("for (int k = start, left = start, right = middle; k < end; k++)", take_next),
    ]
    sweep = [
        *block(f"for (int start = 0; start < {length}; start += 2 * run)", merge_two_runs),
        f"for (int k = 0; k < {length}; k++) order[k] = merged[k];",
    ]
    return [
        f"{storage}int merged[{length}];",
        f"for (int k = 0; k < {length}; k++) order[k] = k;",
        *block(f"for (int run = 1; run < {length}; run *= 2)", sweep),
    ]


def argsort(op: Op, storage: str = "") -> list[KernelSource]:
    """Write the kernel for `argsort`.

    An exported file has no NumPy to take long rows. So it passes "static " as `storage`, to keep arrays off the stack.
    """
    (x,) = op.inputs
    (axis,) = op.axes
    out = op.output
    if not out.buffer.size:
        return []
    source = KernelSource("sort", f"argsort along axis {axis} of {x.shape}", [out.buffer])
    element, length = c_type(x.dtype), x.shape[axis]
    descending, (start, stop) = op.attrs["descending"], op.attrs["ranks"]

    def row(pointer: str, strides: tuple[int, ...]) -> str:
        return f"({pointer} + {subscript(strides[:axis] + strides[axis + 1 :])})"

    given, stride = row(source.pointer(x.buffer, x.layout.offset), x.layout.strides), x.layout.strides[axis]
    if stride == 1:
        body = [f"const {element} *keys = {given};"]
    else:
        if storage or length <= _MOST_MERGED:
            body = [f"{storage}{element} keys[{length}];"]
        else:
            body = [f"{element} *keys = {source.request_scratch(length, x.dtype)};"]
        body.append(f"for (int64_t k = 0; k < {length}; k++) keys[k] = {given}[k * {stride}];")

    if is_a_selection((start, stop), length):
        body += [f"int64_t order[{stop}];", *select_first(element, length, stop, descending)]
    elif length <= _LONGEST_COUNTED:
        body += [f"int order[{length}];", *_count_ranks(element, length, descending)]
    else:
        body += [f"{storage}int order[{length}];", *_merge_sort(element, length, descending, storage)]
    result = f"{row(source.pointer(out.buffer), out.layout.strides)}[k * {out.layout.strides[axis]}]"
    body.append(f"for (int64_t k = 0; k < {stop - start}; k++) {result} = order[{start} + k];")
    source.body = nest(x.shape[:axis] + x.shape[axis + 1 :], body)
    return [source]

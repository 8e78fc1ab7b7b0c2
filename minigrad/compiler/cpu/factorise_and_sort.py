"""C for the ops that take a whole matrix or a whole line at a time: factorisations and sorting."""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Op
from minigrad.ops import families

# Beyond these, LAPACK and NumPy are faster, the way to them included.
LARGEST_MATRIX, MOST_ELEMENTS = 24, 4096
FACTORISATIONS = ("solve", "cholesky", "det", "det_sign", "log_det", "cofactors")  # those of matrices.h


def is_small_enough(op: Op) -> bool:
    if op.family is families.SORT:
        return op.output.shape[op.axes[0]] <= MOST_ELEMENTS
    rows, columns = op.inputs[-1].shape[-2:]
    return op.primitive.name in FACTORISATIONS and 0 < rows <= LARGEST_MATRIX and 0 < rows * columns <= MOST_ELEMENTS


def factorisation(op: Op, storage: str = "") -> list[KernelSource]:
    (a, *others), out, name = op.inputs, op.output, op.primitive.name
    kernel = KernelSource(name, f"{name} of {a.shape}", [out.buffer], declaration="MG_KERNEL int")
    is_number = len(out.shape) < len(a.shape)
    batch, (n, m) = out.shape[: None if is_number else -2], op.inputs[-1].shape[-2:]
    i, j = f"i{len(batch)}", f"i{len(batch) + 1}"
    body = [f"{storage}double a[{n * n}], b[{1 if is_number else n * m}];"]
    for value, place in zip((a, *others), (f"a[{i} * {n} + {j}]", f"b[{i} * {m} + {j}]")):
        element = kernel.read(value, subscript(value.layout.strides_over((*batch, 0, 0))))
        body += nest(value.shape[-2:], [f"{place} = {element};"], len(batch))
    body.append(f"if (mg_{name}({n}, a, {m}, b)) return 1;")
    target = f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}]"
    body += [f"{target} = b[0];"] if is_number else nest((n, m), [f"{target} = b[{i} * {m} + {j}];"], len(batch))
    kernel.body = [*nest(batch, body), "return 0;"] if out.buffer.size else []
    return [kernel]


def merge_sort(op: Op, storage: str = "") -> list[KernelSource]:
    """Stable, with NaN last. Runs of places are merged in pairs, back and forth between two arrays."""
    (x,), out, (axis,) = op.inputs, op.output, op.axes
    kernel, n = KernelSource("sort", f"argsort along axis {axis} of {x.shape}", [out.buffer]), x.shape[axis]
    if not out.buffer.size:
        return []

    def index(strides: tuple[int, ...]) -> str:
        return f"{subscript(strides[:axis] + strides[axis + 1 :])} + k * (int64_t){strides[axis]}"

    def along(statement: str) -> str:
        return f"for (int k = 0; k < {n}; k++) {statement};"

    take = [
        f"const {c_type(x.dtype)} a = keys[from[left < middle ? left : k]], b = keys[from[right < end ? right : k]];",
        "const int is_right = left == middle || (right < end && (b < a || (a != a && b == b)));",
        "to[k] = from[is_right ? right : left], right += is_right, left += !is_right;",
    ]
    pair = [
        f"const int middle = mg_min(start + run, {n}), end = mg_min(start + 2 * run, {n});",
        *block("for (int k = start, left = start, right = middle; k < end; k++)", take),
    ]
    sweep = [
        *block(f"for (int start = 0; start < {n}; start += 2 * run)", pair),
        "spare = from, from = to, to = spare;",
    ]
    line = [
        f"{storage}{c_type(x.dtype)} keys[{n}];",
        f"{storage}int places[2][{n}];",
        "int *from = places[0], *to = places[1], *spare;",
        along(f"keys[k] = {kernel.read(x, index(x.layout.strides))}, from[k] = k"),
        *block(f"for (int run = 1; run < {n}; run *= 2)", sweep),
        along(f"{kernel.pointer(out.buffer)}[{index(out.layout.strides)}] = from[k]"),
    ]
    kernel.body = nest(x.shape[:axis] + x.shape[axis + 1 :], line)
    return [kernel]

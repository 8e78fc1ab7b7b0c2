"""The cases for the functions of `minigrad` itself, and for those of `minigrad.linalg` and `minigrad.fft`."""

from __future__ import annotations

from typing import Any

from benchmarks.sweep.cases import (
    Case,
    below,
    between,
    calling,
    definite,
    fixed,
    mask,
    named,
    positive,
    rising,
    shuffled,
)

GRID = "rows columns"
CUBE = "steps channels rows"

_OF_ANY_NUMBER = """abs arcsinh arctan ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isinf isnan nan_to_num
    negative relu round sigmoid sign signbit sin sinh square tanh trunc"""
_OF_A_PAIR = """add arctan2 copysign equal greater greater_equal hypot less less_equal logaddexp maximum minimum
    multiply not_equal subtract"""
ELEMENTWISE = [
    *(calling(name, GRID) for name in _OF_ANY_NUMBER.split()),
    *(calling(name, GRID, GRID) for name in _OF_A_PAIR.split()),
    *(
        calling(name, positive(GRID))
        for name in ["digamma", "lgamma", "log", "log10", "log1p", "log2", "reciprocal", "sqrt"]
    ),
    *(calling(name, between(-0.99, 0.99, GRID)) for name in ["arccos", "arcsin", "arctanh", "erfinv", "tan"]),
    *(calling(name, GRID, positive(GRID)) for name in ("divide", "remainder")),
    *(calling(name, fixed(positive(GRID)), fixed(positive(GRID))) for name in ("floor_divide", "nextafter")),
    *(calling(f"logical_{name}", mask(GRID), mask(GRID)) for name in ("and", "or", "xor")),
    *(calling(f"bitwise_{name}", below("long", GRID), below("long", GRID)) for name in ("and", "or", "xor")),
    *(calling(f"bitwise_{way}_shift", below("long", GRID), below("order", GRID)) for way in ("left", "right")),
    calling("logical_not", mask(GRID)),
    calling("invert", below("long", GRID)),
    calling("arccosh", between(1.1, 9, GRID)),
    calling("power", positive(GRID), GRID),
    calling("clip", GRID, min=-0.5, max=1.0),
    calling("where", mask(GRID), GRID, GRID),
    Case("x ** 4", lambda lib, x: x**4, GRID),
    Case("x ** 1.5", lambda lib, x: x**1.5, positive(GRID)),
    Case("x * 2 + 1", lambda lib, x: x * 2 + 1, GRID),
    Case("x * row + column", lambda lib, x, row, column: x * row + column, GRID, "columns", "rows 1"),
    Case("x / column", lambda lib, x, column: x / column, GRID, positive("rows 1")),
    Case("x + x.T", lambda lib, x: x + x.T, "rows rows"),
    Case("astype", lambda lib, x: lib.astype(x, lib.int32), GRID),
]

_NEAR_ONE = between(0.95, 1.05, GRID)
REDUCTIONS = [
    *(calling(name, GRID, axis=axis) for name in ["sum", "max", "var", "logsumexp", "argmax"] for axis in (0, 1)),
    *(
        calling(name, GRID, axis=1)
        for name in ["mean", "min", "std", "argmin", "nanmean", "trapezoid", "count_nonzero"]
    ),
    *(calling(name, GRID) for name in ("sum", "max")),
    *(calling(name, mask(GRID), axis=1) for name in ("any", "all")),
    named("sum of triples", calling("sum", "steps keys 3", axis=-1)),
    calling("mean", CUBE, axis=(0, 2)),
    calling("prod", _NEAR_ONE, axis=1),
    *(calling("cumsum", GRID, axis=axis) for axis in (0, 1)),
    named("cumsum of a vector", calling("cumsum", "long", axis=0)),
    calling("cumprod", _NEAR_ONE, axis=1),
    calling("cov", "steps keys"),
    Case("average", lambda lib, x, w: lib.average(x, axis=1, weights=w), GRID, positive("columns")),
    Case("bincount", lambda lib, i: lib.bincount(i), below("keys", "long"), compiles=False),
]

ORDERING = [
    *(calling("sort", GRID, axis=axis) for axis in (0, 1)),
    named("sort of a vector", calling("sort", "long", axis=0)),
    calling("argsort", GRID, axis=1),
    Case("top_k", lambda lib, x: lib.top_k(x, 5)[0], GRID),
    Case("top_k of a vector", lambda lib, x: lib.top_k(x, 50)[0], "long"),
    calling("median", "columns rows", axis=1),
    named("median of a vector", calling("median", "long", axis=0)),
    calling("quantile", GRID, q=0.9, axis=0),
    calling("searchsorted", rising("keys"), "long"),
    calling("interp", "long", rising("keys"), "keys"),
    calling("isin", below("long", "long"), below("long", "keys")),
    Case("unique", lambda lib, i: lib.unique(i), below("keys", "long"), compiles=False),
    Case("nonzero", lambda lib, chosen: lib.nonzero(chosen)[1], mask(GRID), compiles=False),
]

MOVEMENT = [
    Case("x[rows]", lambda lib, x, i: x[i], GRID, below("rows", "rows")),
    Case("x[:, columns]", lambda lib, x, j: x[:, j], GRID, below("columns", "columns")),
    Case("x[i, j]", lambda lib, x, i, j: x[i, j], GRID, below("rows", "long"), below("columns", "long")),
    Case("x[mask]", lambda lib, x, chosen: x[chosen], GRID, mask(GRID), compiles=False),
    Case("x[1:, ::2]", lambda lib, x: x[1:, ::2], GRID),
    Case("stencil", lambda lib, x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1], GRID),
    calling("take", "keys", below("keys", "long")),
    calling("take_along_axis", GRID, below("columns", GRID), axis=1),
    Case("at[slice].set", lambda lib, x, v: lib.at(x)[1:-1, 0].set(v[2:]), GRID, "rows"),
    Case("at[slice].add", lambda lib, x: lib.at(x)[1:].add(x[:-1]), GRID),
    Case("at[rows].set", lambda lib, x, i, v: lib.at(x)[i].set(v), GRID, shuffled("rows"), GRID),
    Case("at[rows].add", lambda lib, x, i, v: lib.at(x)[i].add(v), GRID, below("rows", "rows"), GRID),
    Case("at[i].add", lambda lib, x, i, v: lib.at(x)[i].add(v), "keys", below("keys", "long"), "long"),
    Case("at[i].max", lambda lib, x, i, v: lib.at(x)[i].max(v), "keys", below("keys", "long"), "long"),
    Case("dynamic_slice", lambda lib, x, i: lib.dynamic_slice(x, (i, i), (5, 8)), GRID, below("order", "")),
    Case(
        "dynamic_update_slice",
        lambda lib, x, new, i: lib.dynamic_update_slice(x, new, (i, i)),
        *(GRID, "5 8", below("order", "")),
    ),
    *(calling("roll", GRID, shift=3, axis=axis) for axis in (0, 1)),
    Case("roll by a tensor", lambda lib, x, shift: lib.roll(x, shift, 1), GRID, below("order", "")),
    calling("flip", GRID, axis=1),
    calling("transpose", CUBE, axes=(2, 0, 1)),
    Case("reshape of a transpose", lambda lib, x: lib.reshape(x.T, (-1, 2)), GRID),
    Case("broadcast_to", lambda lib, row, x: lib.broadcast_to(row, x.shape), "columns", fixed(positive(GRID))),
    *(Case(f"concatenate axis={i}", lambda lib, x, y, i=i: lib.concatenate([x, y], i), GRID, GRID) for i in (0, 1)),
    *(Case(f"stack axis={i}", lambda lib, x, y, i=i: lib.stack([x, y], i), GRID, GRID) for i in (0, 2)),
    Case("split", lambda lib, x: lib.multiply(*lib.split(x, 2, 1)), GRID),
    *(calling("pad", GRID, pad_width=2, mode=mode) for mode in ("constant", "reflect")),
    calling("repeat", GRID, repeats=2, axis=1),
    calling("tile", GRID, reps=(1, 2)),
    *(calling(name, GRID) for name in ("tril", "triu", "diff", "diagonal", "trace")),
    calling("diag", "rows"),
    Case("meshgrid", lambda lib, x, y: lib.multiply(*lib.meshgrid(x, y, indexing="ij")), "rows", "columns"),
    Case("new tensors", lambda lib, x: x + lib.zeros_like(x) + lib.arange(len(x))[:, None], GRID),
]

PRODUCTS = [
    calling("matmul", "rows features", "features columns"),
    named("matmul of a vector", calling("matmul", GRID, "columns")),
    named("matmul of small matrices", calling("matmul", "matrices order order", "matrices order order")),
    named("matmul of a tall matrix", calling("matmul", "long 3", "3 3")),
    calling("dot", "long", "long"),
    calling("outer", "rows", "columns"),
    calling("vecdot", GRID, GRID),
    calling("kron", "channels side", "side order"),
    calling("tensordot", CUBE, "channels rows side"),
    Case("cross", lambda lib, x, y: lib.cross(x, y, axis=-1), "steps keys 3", "steps keys 3"),
    Case("einsum", lambda lib, x, w: lib.einsum("bim,iom->bom", x, w), "side features order", "features wide order"),
    Case("einsum of three", lambda lib, x, w: lib.einsum("bi,ij,bj->b", x, w, x), "keys features", "features features"),
    calling("convolve", "long", "steps"),
]


def _reassembled(left: Any, values: Any, right: Any) -> Any:
    """Combine a decomposition's parts into a result that does not depend on the signs of its vectors."""
    return left * values[..., None, :] ** 2 @ right


def _from_eigh(lib: Any, a: Any) -> Any:
    values, vectors = lib.linalg.eigh(a + a.mT)
    return _reassembled(vectors, values, vectors.mT)


def _linear_algebra(label: str, batch: str, side: str) -> list[Case]:
    """Return the cases for matrices of one size."""
    square = definite(f"{batch} {side} {side}")
    right = f"{batch} {side} 3"
    cases = [
        *(calling(f"linalg.{name}", square) for name in ["det", "inv", "matrix_exp", "pinv", "svdvals"]),
        calling("linalg.solve", square, right),
        calling("linalg.solve_triangular", square, right),
        calling("linalg.matrix_power", square, n=5),
        calling("linalg.matrix_rank", fixed(square)),
        Case("linalg.cholesky", lambda lib, a: lib.linalg.cholesky(a + a.mT), square),
        Case("linalg.eigvalsh", lambda lib, a: lib.linalg.eigvalsh(a + a.mT), square),
        Case("linalg.eigh", _from_eigh, square),
        Case("linalg.slogdet", lambda lib, a: lib.linalg.slogdet(a)[1], square),
        Case("linalg.qr", lambda lib, a: sum(part**2 for part in lib.linalg.qr(a)), square),
        Case("linalg.svd", lambda lib, a: _reassembled(*lib.linalg.svd(a, full_matrices=False)), square),
    ]
    return [named(f"{case.name}, {label}", case) for case in cases]


LINEAR_ALGEBRA = [
    *_linear_algebra("a batch", "matrices", "order"),
    *_linear_algebra("one matrix", "", "big"),
    Case("linalg.lstsq", lambda lib, a, b: lib.linalg.lstsq(a, b)[0], "length side", "length 3"),
    Case("linalg.qr, complete", lambda lib, a: lib.linalg.qr(a, "complete")[0][:, :3] ** 2, fixed(positive("big 3"))),
    calling("linalg.norm", GRID, axis=1),
    calling("linalg.vector_norm", GRID, ord=1),
    calling("linalg.matrix_norm", CUBE),
]


def _power(z: Any) -> Any:
    return z.real**2 + z.imag**2


IMAGES, VOLUME = "batch channels side wide", "steps features wide"
FOURIER = [
    Case("fft.fft", lambda lib, x, y: _power(lib.fft.fft(lib.complex(x, y))), GRID, GRID),
    Case("fft.ifft", lambda lib, x, y: _power(lib.fft.ifft(lib.complex(x, y))), GRID, GRID),
    Case("fft.rfft", lambda lib, x: _power(lib.fft.rfft(x)), GRID),
    Case("fft.irfft", lambda lib, x, y: lib.fft.irfft(lib.complex(x, y)), GRID, GRID),
    Case("fft.fft2", lambda lib, x, y: _power(lib.fft.fft2(lib.complex(x, y))), IMAGES, IMAGES),
    Case("fft.ifft2", lambda lib, x, y: _power(lib.fft.ifft2(lib.complex(x, y))), IMAGES, IMAGES),
    Case("fft.rfft2", lambda lib, x: _power(lib.fft.rfft2(x)), IMAGES),
    Case("fft.irfft2", lambda lib, x, y: lib.fft.irfft2(lib.complex(x, y)), IMAGES, IMAGES),
    Case("fft.fftn", lambda lib, x, y: _power(lib.fft.fftn(lib.complex(x, y))), VOLUME, VOLUME),
    Case("fft.ifftn", lambda lib, x, y: _power(lib.fft.ifftn(lib.complex(x, y))), VOLUME, VOLUME),
    Case("fft.rfftn", lambda lib, x: _power(lib.fft.rfftn(x)), VOLUME),
    Case("fft.irfftn", lambda lib, x, y: lib.fft.irfftn(lib.complex(x, y)), VOLUME, VOLUME),
    Case("fft.rfft of one signal", lambda lib, x: _power(lib.fft.rfft(x)), "long"),
    *(calling(f"fft.{name}", GRID) for name in ["fftshift", "ifftshift"]),
    Case("complex product", lambda lib, x, y: _power(lib.complex(x, y) * lib.complex(y, x + 1)), GRID, GRID),
    Case("complex quotient", lambda lib, x, y: (lib.complex(x, y) / lib.complex(y, x * x + 1)).real, GRID, GRID),
    Case("complex abs", lambda lib, x, y: abs(lib.complex(x, y)), GRID, GRID),
    Case("angle", lambda lib, x, y: lib.angle(lib.complex(x, y)), GRID, GRID),
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *ORDERING, *MOVEMENT, *PRODUCTS, *LINEAR_ALGEBRA, *FOURIER]

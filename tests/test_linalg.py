"""mg.linalg against NumPy and SciPy, and its gradients where the rank is deficient or there is a tie (equal values)."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg
from tests.helpers import assert_close, assert_same, leaf, peer

# Given a tensor, each function of `np.linalg` calls minigrad's. So the same test code gives both answers.
la = np.linalg
# The shapes to test, for functions of square matrices and of any matrices.
SQUARE = [(2, 3, 3), (1, 1), (0, 0), (0, 2, 2)]
ANY_SHAPE = [(2, 4, 2), (2, 5), (3, 3), (1, 3), (3, 0), (0, 2), (0, 2, 3)]


def signless(*vectors):
    """Square the vectors, since the sign of an eigenvector or a singular vector is arbitrary."""
    return [x * x for x in vectors]


def eigh(a, *triangle):
    w, v = la.eigh(a if triangle else a + a.mT, *triangle)
    return [w, *signless(v)]


def full_svd(a):
    """The extra columns are any that complete the basis, so only their span can be compared."""
    (u, s, vt), k = la.svd(a), min(a.shape[-2:])
    return [s, *signless(u[..., :k], vt[..., :k, :]), u[..., k:] @ u[..., k:].mT, vt[..., k:, :].mT @ vt[..., k:, :]]


def triangular(a, lower, unit):
    a, b = a + 3 * np.eye(a.shape[-1], dtype="float32"), (a * a).sum(-1)[..., None] * np.float32([1, 2])
    if isinstance(a, mg.Tensor):
        return linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit)
    a = np.where(np.eye(a.shape[-1]), 1, a) if unit else a
    return la.solve(np.tril(a) if lower else np.triu(a), b)


# For each case, a function of one matrix and the shapes to try it on.
CASES = {
    "eigh": (eigh, SQUARE),
    "eigh of a triangle": (lambda a: eigh(a, "L") + eigh(a, "U"), SQUARE[:1]),
    "eigvalsh": (lambda a: la.eigvalsh(a + a.mT), SQUARE),
    "thin svd": (lambda a: signless(*la.svd(a, full_matrices=False)), ANY_SHAPE),
    "full svd": (full_svd, ANY_SHAPE),
    "svdvals": (lambda a: [la.svdvals(a), la.svd(a, compute_uv=False)], ANY_SHAPE),
    "qr": (lambda a: [*la.qr(a), la.qr(a, mode="r")], ANY_SHAPE),
    "complete qr": (lambda a: la.qr(a, "complete"), ANY_SHAPE),
    "pinv": (la.pinv, ANY_SHAPE),
    "truncated pinv": (lambda a: [la.pinv(a, 0.7), la.pinv(a, rtol=0.5)], ANY_SHAPE[:3]),
    "lstsq": (lambda a: [*la.lstsq(a, np.sin(a).sum(1)), *la.lstsq(a, a * a)], [(5, 2), (2, 4), (3, 3)]),
    "matrix_rank": (lambda a: [la.matrix_rank(a), la.matrix_rank(a, 1.0), la.matrix_rank(a, rtol=0.5)], ANY_SHAPE[:4]),
    "matrix_power": (lambda a: [la.matrix_power(np.cos(a), n) for n in (0, 1, 2, 5, -2)], SQUARE),
    "solve_triangular": (lambda a: [triangular(a, lower, unit) for lower in (0, 1) for unit in (0, 1)], SQUARE),
    "matrix_norm": (
        lambda a: [la.matrix_norm(a, ord=p, keepdims=p == 2) for p in ("fro", "nuc", 2, -1)],
        ANY_SHAPE[:4],
    ),
    "vector_norm": (
        lambda a: [la.vector_norm(a, ord=3), la.vector_norm(a, axis=(-1, 0), keepdims=True)],
        ANY_SHAPE[:5],
    ),
    "diagonal and trace": (lambda a: [la.diagonal(a, offset=1), la.trace(a), la.trace(a, offset=-1)], ANY_SHAPE),
    "matmul and its kin": (lambda a: [la.matmul(a, la.matrix_transpose(a)), la.vecdot(a, a, axis=-2)], ANY_SHAPE),
    "outer and its kin": (
        lambda a: [la.outer(a[0], a[:, 1]), la.cross(a, a * a, axis=0), la.tensordot(a, a.T, axes=1)],
        [(3, 2)],
    ),
}


def listed(out):
    return list(out) if isinstance(out, (list, tuple)) else [out]


def score(out):
    """Return one number that depends on every float in `out`, each with its own weight."""
    floats = [x for x in listed(out) if x.dtype.kind == "f"]
    return sum((x * np.cos(np.arange(x.size) ** 2 + 1.0).reshape(x.shape)).sum() for x in floats)


def outputs_and_gradient(function, a):
    out = function(a)
    total = score(out)
    return listed(out), total.backward()[a] if getattr(total, "requires_grad", False) else mg.zeros_like(a)


def finite_differences(function, a, step=1e-5):
    units = np.eye(a.size).reshape(a.size, *a.shape) * step
    return np.reshape([(function(a + unit) - function(a - unit)) / (2 * step) for unit in units], a.shape)


def sample(shape):
    """Return fixed random numbers that float32 can hold exactly."""
    return np.random.default_rng(7).normal(size=shape).astype("float32").astype("float64")


def test_every_name_of_the_array_api_standard_is_there():
    names = """cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank
    matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm"""
    assert set(names.split()) <= set(linalg.__all__)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=5)
def test_values_and_gradients_match_numpy(name, device):
    function, shapes = CASES[name]
    for a in map(sample, shapes):
        expected, slopes = listed(function(a)), finite_differences(lambda x: score(function(x)), a, 1e-6)
        for dtype, tolerance in (("float64", 1e-10), ("float32", 1e-3)):
            outputs, grad = outputs_and_gradient(function, leaf(a, dtype, device))
            for got, wanted in zip(outputs, expected, strict=True):
                assert isinstance(got, mg.Tensor) and got.dtype in (dtype, "int64")
                assert_close(got, wanted, tolerance)
            assert_close(grad, slopes, max(tolerance, 1e-6))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=5)
def test_mapped_equals_a_loop(name):
    function, shapes = CASES[name]
    stack = mg.tensor(sample((2, *shapes[0])))
    mapped = mg.vmap(lambda a: listed(function(a)))(stack)
    for i in range(2):
        for got, wanted in zip(mapped, listed(function(stack[i])), strict=True):
            assert_close(got[i], wanted)


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "full svd", "svdvals", "complete qr", "truncated pinv", "lstsq"])
@pytest.mark.sampled(every=4)
def test_second_derivatives(name):
    function, shapes = CASES[name]
    slope = mg.grad(lambda a: score(function(a)))
    for a in map(sample, shapes[:2]):
        step = np.sin(np.arange(a.size) + 1.0).reshape(a.shape)
        assert_close(mg.jvp(slope, [a], [step])[1], (slope(a + 1e-6 * step) - slope(a - 1e-6 * step)) / 2e-6, 1e-5)


def test_matrix_exp_matches_scipy(device):
    expm = peer("scipy.linalg").expm
    cases = [sample((3, 4, 4)) * [[[1e-9]], [[1]], [[30]]], np.array([[1, 1e9], [0, -1]]), -50 * np.eye(2)]
    for a in [*cases, np.zeros((2, 2))]:
        np.testing.assert_allclose(linalg.matrix_exp(mg.tensor(a, device=device)).numpy(), expm(a), 1e-11)
    a = sample((3, 3))
    for factor in (1, 1e200):
        grad = mg.grad(lambda a, factor=factor: factor * score(linalg.matrix_exp(a)))(mg.tensor(a, device=device))
        assert_close(grad / factor, finite_differences(lambda a: score(expm(a)), a), 1e-7)
    assert linalg.matrix_exp(mg.zeros((2, 0, 0), device=device)).shape == (2, 0, 0)


def with_values(*values, rows=None):
    """Return a symmetric matrix with these eigenvalues, or with `rows`, a tall one with these singular values."""
    n = len(values)
    v = la.qr(sample((n, n))).Q
    return (v if rows is None else la.qr(np.cos(sample((rows, n)))).Q) * values @ v.T


def of_eigh(function):
    return lambda a: function(*la.eigh((a + a.mT) / 2))


def of_svd(function):
    return lambda a: function(*la.svd(a, full_matrices=False))


ROOT, LOG = of_eigh(lambda w, v: v * np.sqrt(w) @ v.mT), of_eigh(lambda w, v: v * np.log(w) @ v.mT)
TOP = of_eigh(lambda w, v: v[:, -1] ** 2 * w[-1])
TIED, RANK_TWO = with_values(2, 2, 2, 5), with_values(3, 1, 0, 0, rows=5)
EMPTY_COLUMN = np.array([[1.0, 0], [2, 0], [0, 0]])
# Each function is smooth around its matrix, despite any tie or deficient rank, so finite differences give its gradient.
DEGENERATE = {
    "squared eigenvalues": (of_eigh(lambda w, v: (w * w).sum()), TIED),
    "a projection on tied vectors": (of_eigh(lambda w, v: v[:, :3] @ v[:, :3].mT), TIED),
    "a projection and a trace": (of_eigh(lambda w, v: v[:, :2] @ v[:, :2].mT * w.sum()), np.diag([1.0, 1, 4])),
    "the top eigenvector": (TOP, np.ones((4, 4))),
    "a root": (ROOT, TIED),
    "a root of the identity": (ROOT, np.eye(3)),
    "the sum of such a root": (lambda a: ROOT(a).sum(), np.eye(2)),
    "one element of such a root": (lambda a: ROOT(a)[0, 1], np.eye(2)),
    "the sum of a root at a near tie": (lambda a: ROOT(a).sum(), np.diag([1, 1 + 1e-14, 3])),
    "tiny values put together again": (of_eigh(lambda w, v: (v * w @ v.mT).sum()), np.diag([1e-20, 2e-20, 1])),
    "a logarithm of the identity": (LOG, np.eye(3)),
    "the sum of such a logarithm": (lambda a: LOG(a).sum(), np.eye(3)),
    "one element of such a logarithm": (lambda a: LOG(a)[0, 1], np.eye(2)),
    "a function that is zero at a rounded tie": (
        of_eigh(lambda w, v: v * (np.sqrt(w) - 1) @ v.mT),
        with_values(1, 1, 1, 1, 3),
    ),
    "two ties": (ROOT, np.diag([1.0, 1, 4, 4])),
    "an exponential of zeros": (of_eigh(lambda w, v: v * np.exp(w) @ v.mT), np.zeros((3, 3))),
    "whitening at a deficient rank": (of_eigh(lambda w, v: v * (w + 0.5) ** -0.5 @ v.mT), with_values(0, 0, 1, 3)),
    "a polar factor": (of_svd(lambda u, s, vt: u @ vt), with_values(2, 2, 1, rows=4)),
    "a polar factor of the identity": (of_svd(lambda u, s, vt: u @ vt), np.eye(3)),
    "an svd put together again": (of_svd(lambda u, s, vt: u * s @ vt), np.eye(2, 3)),
    "the same at a deficient rank": (of_svd(lambda u, s, vt: u * s @ vt), RANK_TWO),
    "the best matrix of rank 2": (of_svd(lambda u, s, vt: u[:, :2] * s[:2] @ vt[:2]), RANK_TWO),
    "the best of rank 1, with exact zeros": (of_svd(lambda u, s, vt: u[:, :1] * s[:1] @ vt[:1]), EMPTY_COLUMN),
    "a null space": (of_svd(lambda u, s, vt: vt[2:].mT @ vt[2:]), RANK_TWO),
    "squared singular values": (lambda a: (la.svdvals(a) ** 2).sum(), RANK_TWO),
    "pinv of the identity": (la.pinv, np.eye(3, 2)),
    "pinv with a cutoff": (lambda a: la.pinv(a, 0.01), RANK_TWO),
    "pinv along one rank": (lambda a: la.pinv(a @ a.mT), with_values(2, 2, rows=4)),
    "lstsq along one rank": (lambda a: la.lstsq(a @ a.mT, np.arange(4, dtype="float32"))[0], sample((4, 2))),
    "the columns of qr before a dependent one": (lambda a: la.qr(a).Q[:, 0], EMPTY_COLUMN),
    "qr of a singular square": (lambda a: la.qr(a), np.array([[1.0, 2], [2, 4]])),
    "a complete qr of a triangle": (lambda a: (q := la.qr(a, "complete").Q[:, 2:]) @ q.mT, np.eye(4, 2)),
}


@pytest.mark.parametrize("name", DEGENERATE)
@pytest.mark.sampled(every=3)
def test_ties_and_deficient_ranks_give_the_true_gradient(name, device):
    function, a = DEGENERATE[name]
    expected = finite_differences(lambda x: score(function(x)), a)
    for dtype, tolerance in (("float64", 1e-7), ("float32", 1e-4)):
        assert_close(outputs_and_gradient(function, leaf(a, dtype, device))[1], expected, tolerance)


@pytest.mark.slow
def test_compiled_equals_eager(device):
    cases = [(function, sample(shapes[0])) for function, shapes in CASES.values()]
    cases += [DEGENERATE[name] for name in ("two ties", "a null space", "qr of a singular square")]
    cases = cases if device == "cpu" else cases[-3:]

    def everything(inputs):
        return [outputs_and_gradient(function, a) for (function, _), a in zip(cases, inputs)]

    inputs = [leaf(a, device=device) for _, a in cases]
    mg.tree.map(lambda *pair: assert_close(*pair, 1e-10), mg.jit(everything)(inputs), everything(inputs))


@pytest.mark.parametrize(
    ("function", "a", "message"),
    [
        (of_eigh(lambda w, v: v[:, 0] ** 2), TIED, "eigh cannot.*equal"),
        (of_eigh(lambda w, v: v[:, 0] ** 2), np.eye(2), "eigh cannot.*equal"),
        # These have a gradient, but what reaches the derivative rule is not enough to find it.
        (of_eigh(lambda w, v: v * w @ v.mT), np.zeros((2, 2)), "eigh cannot.*equal"),
        (of_eigh(lambda w, v: (v * np.exp(w) @ v.mT).sum()), np.diag([1e-20, 2e-20, 1]), "eigh cannot.*equal"),
        (of_eigh(lambda w, v: (v * np.exp(w) @ v.mT)[0, 1]), np.diag([1e-20, 2e-20, 1]), "eigh cannot.*equal"),
        (of_svd(lambda u, s, vt: (u * s @ vt)[2, 1]), EMPTY_COLUMN, "svd cannot.*zero"),
        (of_svd(lambda u, s, vt: u @ vt), RANK_TWO, "svd cannot.*zero"),
        (lambda a: la.qr(a).Q, EMPTY_COLUMN, "qr has no gradient"),
    ],
)
def test_a_gradient_that_cannot_be_found_raises(function, a, message):
    with pytest.raises(mg.TapeError, match=message):
        mg.grad(lambda a: score(function(a)))(a)


@pytest.mark.slow
def test_a_compiled_loop_looks_for_ties_on_every_call():
    step = mg.jit(mg.grad(lambda a: score(mg.fori_loop(0, 2, lambda i, x: LOG(x) + 3 * np.eye(2), a))))
    a = with_values(1, 3)
    assert_close(step(a), finite_differences(lambda a: score(LOG(LOG(a) + 3 * np.eye(2))), a), 1e-7)
    assert_close(step(np.eye(2)), finite_differences(lambda a: score(LOG(LOG(a) + 3 * np.eye(2))), np.eye(2)), 1e-7)


@pytest.mark.slow
def test_a_compiled_gradient_that_cannot_be_found_raises():
    with pytest.raises(mg.TapeError, match="eigh cannot"):
        mg.jit(mg.grad(lambda a: score(linalg.eigh(a).eigenvectors[:, 0] ** 2)))(np.eye(2))


def test_other_derivatives_at_a_tie_are_right_or_nan():
    step = sample((4, 4))
    assert np.isnan(mg.jvp(ROOT, [TIED], [step])[1].numpy()).all()
    for function in (lambda a: la.svd(a).U, lambda a: la.qr(a).Q):
        tangent = mg.jvp(function, [EMPTY_COLUMN], [step[:3, :2]])[1].numpy()
        assert np.isfinite(tangent[:, 0]).all() and np.isnan(tangent[:, 1]).all()
    assert_close(mg.jvp(TOP, [TIED], [step])[1], (TOP(TIED + 1e-6 * step) - TOP(TIED - 1e-6 * step)) / 2e-6, 1e-7)
    squares = mg.grad(lambda a: (linalg.eigvalsh(a) ** 2).sum())
    assert_close(mg.grad(lambda a: (squares(a) * step).sum())(TIED), step + step.T, 1e-10)


def test_tied_vectors_on_the_tape_are_still_a_decomposition():
    assert_same(linalg.eigh(mg.eye(3)).eigenvectors, np.eye(3, dtype="float32"))
    assert linalg.eigvalsh(leaf(np.eye(2))).tolist() == linalg.svdvals(leaf(np.eye(2))).tolist() == [1, 1]
    w, v = linalg.eigh(a := leaf(np.diag([1, 1, 1, 2])))
    assert_close(v * w @ v.mT, a)
    u, s, vt = linalg.svd(a := leaf(np.eye(5, 4) * [2, 2, 0, 0]))
    assert_close(u[:, :4] * s @ vt, a)
    for basis in (v, u, vt):
        assert_close(basis.mT @ basis, np.eye(len(basis)))


def test_a_long_run_of_close_values_is_not_one_tie():
    w, v = linalg.eigh(a := leaf(np.diag(1 + 1e-6 * np.arange(200)), "float32"))
    assert_close(v * w @ v.mT, a, 2e-6)


def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(device):
    a = leaf([[[2, 1], [1, 3]], [[np.nan, 0], [0, np.inf]]], device=device)
    for function in (linalg.eigh, linalg.svd, linalg.pinv, linalg.matrix_exp):
        outputs, grad = outputs_and_gradient(function, a)
        for x in (*outputs, grad):
            assert np.isfinite(x[0].numpy()).all() and np.isnan(x[1].numpy()).all()


def test_integers():
    assert_same(linalg.matrix_power([[1, 1], [1, 0]], 80)[0, 1], np.int64(23416728348467685))
    assert linalg.pinv([[2]]).dtype == "float32" and linalg.matrix_rank([0, 3]) == 1


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: linalg.eigh(X), r"eigh needs square.*\(2, 3\)"),
        (lambda: linalg.eigvalsh(X.T @ X, "both"), "UPLO"),
        (lambda: linalg.svd(X[0]), r"svd needs a matrix.*\(3,\)"),
        (lambda: linalg.qr(X, "raw"), "qr's mode"),
        (lambda: linalg.pinv(X, 0.1, rtol=0.1), "not both"),
        (lambda: linalg.pinv(X, -1), "tolerance"),
        (lambda: linalg.lstsq(X, X[0]), r"lstsq.*\(2, 3\) and \(3,\)"),
        (lambda: linalg.solve_triangular(np.eye(2), X.T), r"solve_triangular.*\(3, 2\)"),
        (lambda: linalg.solve_triangular([[1, 1], [1, 0]], [1, 1]), "Singular"),
        (lambda: linalg.matrix_rank(X * np.nan), "not finite"),
        (lambda: linalg.matrix_exp(X), "matrix_exp needs square"),
        (lambda: linalg.matrix_power(np.eye(2), 0.5), "whole number"),
        (lambda: linalg.vector_norm(X, ord="fro"), "matrix_norm"),
        (lambda: linalg.outer(X, X), "mg.outer"),
    ],
)
def test_bad_arguments(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


@pytest.mark.parametrize("rows", [3000, 100_000])
def test_a_long_line_in_float32_is_fitted(rows):
    x = np.arange(rows, dtype="float32") * (3000 / rows)
    design, y = mg.tensor(np.stack([np.ones_like(x), x], 1)), mg.tensor(500 + 2 * x)
    for fitted in (mg.linalg.lstsq(design, y)[0], mg.linalg.pinv(design) @ y):
        np.testing.assert_allclose(fitted, [500, 2], 1e-3)


ONE_TRIANGLE = {
    "cholesky": np.linalg.cholesky,
    "cholesky, upper": lambda a: np.linalg.cholesky(a, upper=True),
    "eigvalsh": np.linalg.eigvalsh,
    "eigh, upper": lambda a: np.linalg.eigh(a, "U")[0],
    "svd": lambda a: np.linalg.svd(a, compute_uv=False, hermitian=True),
    "pinv": lambda a: np.linalg.pinv(a, hermitian=True),
    "matrix_rank": lambda a: np.linalg.matrix_rank(a - np.diag([3, 1]), hermitian=True),
}


@pytest.mark.parametrize("name", ONE_TRIANGLE)
def test_numpys_function_reads_the_triangle_of_a_tensor_that_it_reads_of_an_array(name):
    matrix = np.array([[4.0, -1.0], [2.0, 5.0]])
    assert_close(ONE_TRIANGLE[name](mg.tensor(matrix)), ONE_TRIANGLE[name](matrix))

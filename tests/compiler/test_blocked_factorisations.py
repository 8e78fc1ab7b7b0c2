"""The kernels for factorisations, compiled and in eager mode, against NumPy on random shapes."""

import math
import os
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg
from minigrad.compiler import toolchain
from minigrad.eager import factorisations
from tests.helpers import assert_close, assert_same, program_path, python, sanitizer_environment


def triangle(lower):
    return lambda a, b: np.linalg.solve(np.tril(a) if lower else np.triu(a), b)


def exponential_derivative(a, direction):
    """The derivative is a block of the exponential of a larger matrix. Taylor's series gives that, for a small norm."""
    a, direction = np.broadcast_arrays(a, direction)
    n = a.shape[-1]
    return exponential(np.block([[a, direction], [0 * a, a]]))[..., :n, n:]


def exponential(a):
    term = total = np.eye(a.shape[-1])
    for k in range(1, 60):
        term = term @ a / k
        total = total + term
    return total


# For each op, NumPy's answer.
DEFINITIONS = {
    "solve": np.linalg.solve,
    "solve_lower": triangle(lower=True),
    "solve_upper": triangle(lower=False),
    "inv": np.linalg.inv,
    "cofactors": lambda a: np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT,
    "det": np.linalg.det,
    "det_sign": lambda a: np.linalg.slogdet(a)[0],
    "log_det": lambda a: np.linalg.slogdet(a)[1],
    "cholesky": np.linalg.cholesky,
    "qr": lambda a: np.concatenate(np.linalg.qr(a), -2),
    "pinv": lambda a, limits: np.linalg.pinv(a),
    "rank": lambda a, limits: np.linalg.matrix_rank(a),
    "matrix_exp": exponential,
    "matrix_exp_derivative": exponential_derivative,
}


def random_inputs(name, rng, n, dtype):
    """Return well-conditioned inputs for an op, with a random batch, and with the matrix in a random layout."""
    batch, other_batch = [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2,), ())][rng.integers(4)]
    rows = n + rng.choice([0, 1, 150]) if name in ("qr", "pinv", "rank") else n
    a = rng.normal(size=(*batch, rows, n)) / (3 * n**0.5) + np.eye(rows, n) * rng.choice([-1, 1], n)
    if name == "cholesky":
        a = a @ a.mT
    elif name not in ("solve_lower", "solve_upper"):
        a = a[..., rng.permutation(rows), :]  # so that rows must be swapped
    a = a.astype(dtype)
    inputs = [[a, a.mT.copy().mT, a[..., ::-1, ::-1].copy()[..., ::-1, ::-1]][rng.integers(3)]]
    if name.startswith("solve") or name == "matrix_exp_derivative":
        columns = rng.choice([1, 3, 24, 61]) if name.startswith("solve") else n
        b = rng.normal(size=(*other_batch, n, columns)).astype(dtype) / n
        inputs.append(b if rng.integers(2) else b.mT.copy().mT)
    elif name in ("pinv", "rank"):
        inputs.append(np.array([[1e-6, 1e-6, 1e-7]]))
    return inputs


def assert_like_numpy(name, got, inputs):
    expected = np.asarray(DEFINITIONS[name](*(x.astype("float64") for x in inputs)))
    assert (got.shape, got.dtype) == (expected.shape, inputs[0].dtype), name
    # The kernels work in doubles, so a float32 result has no error but its last rounding.
    rounding = 1e-7 if got.dtype == "float32" else 0
    np.testing.assert_allclose(got, expected, rounding, 1e-12 * abs(expected).max(), err_msg=name)


def compare_eager_kernels(sizes):
    rng = np.random.default_rng(0)
    for name in DEFINITIONS:
        for n in sizes:
            inputs = random_inputs(name, rng, n, rng.choice(["float32", "float64"]))
            assert_like_numpy(name, factorisations.run(name, inputs), inputs)
        for bad in (np.nan, np.inf):
            inputs = random_inputs(name, rng, 11, "float64")
            inputs[0][..., 9, 9] = bad
            assert factorisations.run(name, inputs) is None, name


def compare_compiled_kernels(seed, sizes):
    rng = np.random.default_rng(seed)
    cases = [(name, random_inputs(name, rng, n, rng.choice(["f", "d"]))) for name in DEFINITIONS for n in sizes]

    def everything(transposes):
        # An argument is always dense, so half of the ops read theirs through a transpose.
        inputs = [[x.mT if i % 2 else x for x in each] for i, each in enumerate(transposes)]
        return [mg.core.apply(mg.core.PRIMITIVES[name], *each) for (name, _), each in zip(cases, inputs)]

    arguments = [[mg.tensor((x.mT if i % 2 else x).copy()) for x in inputs] for i, (_, inputs) in enumerate(cases)]
    step = mg.jit(everything)
    for (name, inputs), got in zip(cases, step(arguments)):
        assert_like_numpy(name, got.numpy(), inputs)
    assert "through NumPy" not in step.source()


def test_eager_kernels_equal_numpy():
    compare_eager_kernels([1, 5, 7, 8, 9, 23, 24, 25, 32, 49, 77, 211])


def test_compiled_kernels_equal_numpy():
    compare_compiled_kernels(1, [3, 7, 53])


def sample(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape) / shape[-1] ** 0.5


def sum_of_cubes(function):
    return lambda a, b: sum((x * x * x).sum() for x in mg.tree.leaves(function(a, b)))


# Functions of a matrix that is close to three times the identity, and of a batch of right-hand sides.
FUNCTIONS = {
    "solve": lambda a, b: [linalg.solve(a, b), linalg.solve(a.T, b[0, :, 0])],
    "mapped solve": lambda a, b: mg.vmap(lambda y: linalg.solve(a, y))(b[..., 0]),
    "triangles": lambda a, b: [linalg.solve_triangular(a, b, lower=lower) for lower in (True, False)],
    "inv": lambda a, b: linalg.inv(a) @ b,
    "determinants": lambda a, b: [linalg.det(a / 3), *linalg.slogdet(a / 3)],
    "cholesky": lambda a, b: linalg.cholesky(a @ a.T),
    "qr": lambda a, b: linalg.qr(a),
    "least squares": lambda a, b: [linalg.pinv(a[:-1]), *linalg.lstsq(a[:, 1:], b)],
    "matrix_exp": lambda a, b: linalg.matrix_exp(a - 3 * mg.eye(len(a)))[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_of_large_calls_match_finite_differences(name):
    loss = sum_of_cubes(FUNCTIONS[name])
    a, b, step_a, step_b = sample(67, 67) + 3 * np.eye(67), sample(2, 67, 3), sample(1, 67, 67)[0], sample(67, 3)

    def along_a_line(t):
        return loss(a + t * step_a, b + t * step_b)

    slope, zero, small = mg.grad(along_a_line), mg.tensor(0.0, "float64"), 1e-5
    with mg.definitions_only():  # so that NumPy does all the work
        expected = (along_a_line(zero + small) - along_a_line(zero - small)) / (2 * small)
    assert_close(slope(zero), expected, 1e-6)
    assert_close(mg.grad(slope)(zero), (slope(zero + small) - slope(zero - small)) / (2 * small), 1e-6)


def test_the_ops_on_one_matrix_share_one_factorisation():
    def loss(a, b):
        x = linalg.solve(a, linalg.solve(a.T, b))
        return x.sum() + linalg.det(a) + math.prod(linalg.slogdet(a))

    a, b = mg.tensor(sample(30, 30) + np.eye(30)), mg.tensor(sample(30))
    step = mg.jit(mg.grad(loss))
    assert_close(step(a, b), mg.grad(loss)(a, b), 1e-9)
    assert len(re.findall(r"^ +lu_\d+\(", step.source(), re.MULTILINE)) == 1


def test_eager_mode_factorises_again_after_a_write_and_frees_the_factors():
    a, b = mg.tensor(sample(70, 70) + 3 * np.eye(70)), sample(70)
    for _ in range(2):
        assert_close(a @ linalg.solve(a, b), b)
        a[3, 4] += 1
    count = len(factorisations.kept_factors)
    del a
    assert len(factorisations.kept_factors) == count - 1


@pytest.mark.parametrize("transform", [mg.jit, lambda function: function], ids=["compiled", "eager"])
def test_numpy_takes_over_for_a_singular_matrix(transform):
    a = np.random.default_rng(0).integers(-3, 4, (30, 12, 12)).astype(float)
    a[7, :, 5] = 0
    a[9, 2] = a[9, 3] - a[9, 4]
    rank, pinv, (sign, log), (_, r) = transform(
        lambda a: (linalg.matrix_rank(a), linalg.pinv(a), linalg.slogdet(a), linalg.qr(a))
    )(a)
    assert_same(rank, np.linalg.matrix_rank(a))
    assert_same(mg.stack([sign, log]), np.array(np.linalg.slogdet(a)))
    assert_close(pinv, np.linalg.pinv(a, 1e-14), 1e-9)
    assert_close(r, np.linalg.qr(a).R)
    for function in (linalg.inv, linalg.cholesky, lambda a: linalg.solve_triangular(a, a)):
        with pytest.raises(np.linalg.LinAlgError):
            transform(function)(a)


def test_a_cutoff_near_a_singular_value_is_respected():
    u, v = (np.linalg.qr(sample(rows, 66)).Q for rows in (90, 66))
    a = u * np.r_[np.ones(65), 0.01] @ v.T
    for cutoff, rank in [(0.00999, 66), (0.01001, 65), (1e-5, 66)]:
        assert linalg.matrix_rank(a, cutoff) == linalg.matrix_rank(7 * a, rtol=cutoff) == rank
        assert_close(linalg.pinv(a, cutoff), np.linalg.pinv(a, cutoff), 1e-10)


def test_extreme_sizes_neither_overflow_nor_underflow():
    a = np.diag(np.tile([1e200, 1e200, -1e-250, 1e-150], 16))
    assert_close(linalg.det(a), 1.0)
    assert_close(linalg.slogdet(a * 1e10).logabsdet, 640 * np.log(10))
    for scale in (1e-170, 1e170):
        assert_close(linalg.qr(sample(70, 70) * scale).Q, np.linalg.qr(sample(70, 70)).Q, 1e-10)
    turns = np.kron(np.eye(32), [[0, -40], [40, 0]])
    assert_close(linalg.matrix_exp(turns), np.eye(64) * np.cos(40) + turns * np.sin(40) / 40)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    def run(count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        step = mg.jit(lambda a: [linalg.inv(a), linalg.qr(a), linalg.matrix_exp(a), linalg.svd(a.reshape(-1, 10, 10))])
        return step(sample(210, 210))

    mg.tree.map(assert_same, run(1), run(3))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
def test_other_compilers_and_targets(monkeypatch, compiler, flags):
    program_path(compiler)
    if flags and (os.uname().machine != "x86_64" or "avx2" not in toolchain._processor()):
        pytest.skip(f"{flags} cannot run here")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    compare_compiled_kernels(2, [2, 13, 85])


@pytest.mark.slow
def test_the_kernels_are_clean_under_the_sanitizers():
    code = f"from {__name__} import compare_eager_kernels as compare; compare([5, 8, 27, 81])"
    done = python("-W", "error", "-c", code, **sanitizer_environment())
    assert (done.returncode, done.stderr) == (0, "")

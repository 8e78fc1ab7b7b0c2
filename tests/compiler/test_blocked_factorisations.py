"""The kernels for factorisations, compiled and in eager mode, against NumPy and SciPy on random shapes."""

import os
import subprocess

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg
from minigrad.compiler import toolchain
from minigrad.eager import factorisations
from tests.helpers import assert_close, assert_same, peer, program_path, python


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
    "matrix_exp": exponential,
    "matrix_exp_derivative": exponential_derivative,
}


def random_inputs(name, rng, n, dtype):
    """Return well-conditioned inputs for an op, with a random batch, and with the matrix in a random layout."""
    batch, other_batch = [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2,), ())][rng.integers(4)]
    rows = n + rng.choice([0, 1, 150]) if name == "qr" else n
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
    compare_eager_kernels([1, 2, 3, 7, 8, 9, 23, 24, 25, 32, 49, 77])


def test_compiled_kernels_equal_numpy():
    compare_compiled_kernels(1, [3, 7, 53])


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
def test_other_compilers_and_targets(monkeypatch, compiler, flags):
    program_path(compiler)
    if flags and (os.uname().machine != "x86_64" or "avx2" not in toolchain._processor()):
        pytest.skip(f"{flags} cannot run here")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    compare_compiled_kernels(2, [13, 51])


@pytest.mark.slow
def test_the_kernels_are_clean_under_the_sanitizers():
    program_path("gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no sanitizer runtime here")
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = {"CC": "env -u LD_PRELOAD gcc", "MINIGRAD_CFLAGS": flags, "ASAN_OPTIONS": "detect_leaks=0"}
    code = f"from {__name__} import compare_eager_kernels as compare; compare([1, 5, 8, 27, 50])"
    done = python("-W", "error", "-c", code, LD_PRELOAD=runtime, **settings)
    assert (done.returncode, done.stderr) == (0, "")

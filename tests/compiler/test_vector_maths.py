"""The functions of `cpu/maths/`, against NumPy's in a more precise dtype and against mpmath, on every target."""

import functools
import itertools
import math
import os
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler import toolchain
from minigrad.nn import functional as F
from tests.compiler.test_targets import avx2_assembly, use_for_x86
from tests.helpers import assert_close, assert_same, peer, python, sanitizer_environment

DTYPES = ["float32", "float64"]
EDGES = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e-42, -1e-42, 5e-324, 2**24 - 1, -(2**25)]
# Near these, some result overflows or underflows in float32 or in float64.
EDGES += [89.4, 89.42, 127.9, -149, 3e38, 710.47, 710.48, 1023.9, 1024, -1074, 1e308, -1e308]
# The greatest error of each function, in units in the last place. A bound of 0 asks for exactly NumPy's result.
UNARY = {"sin": 2, "cos": 2, "tan": 3.5, "arcsin": 2.5, "arccos": 1.5, "arctan": 2.5, "sinh": 2, "cosh": 1.5}
UNARY |= {"arcsinh": 2.5, "arccosh": 2.5, "arctanh": 2.5, "exp2": 1, "log2": 1, "log10": 2, "log1p": 2, "expm1": 2.5}
BINARY = {"arctan2": 2.5, "hypot": 1.5, "power": 1, "remainder": 0, "floor_divide": 0}


def trigamma(x):
    return mg.vmap(mg.grad(mg.digamma))(x)


SPECIAL = {"erf": mg.erf, "erfc": mg.erfc, "erfinv": mg.erfinv, "lgamma": mg.lgamma, "digamma": mg.digamma}
SPECIAL |= {"trigamma": trigamma}


@pytest.fixture(autouse=True)
def ignore_float_warnings():
    with np.errstate(all="ignore"):
        yield


def points(dtype, count):
    """Return the edge cases, and `count` numbers of each of several kinds."""
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    tiny = 10 ** rng.uniform(-17, 0, count) * rng.choice([-1, 1], count)
    near_zeros_of_sin_and_cos = np.rint(2 ** rng.uniform(0, 44, count)) * np.pi / 2
    ordinary = rng.normal(0, [[0.6], [3], [15], [300]], (4, count))
    kinds = [EDGES, any_bits, *ordinary, tiny, 1 / tiny, 1 + tiny, 2 + tiny, near_zeros_of_sin_and_cos]
    return np.concatenate(kinds, dtype=dtype)


def pairs(dtype, count):
    """Return two rows of arguments. They include the powers that come close to overflowing, which are the hardest."""
    rng, x = np.random.default_rng(1), points(dtype, count)
    bases = rng.uniform(0.5, 2, count)
    exponents = rng.uniform(-1, 1, count) * np.log(np.finfo(dtype).max) / np.log(bases)
    divisors = rng.uniform(-2, 2, count).astype(dtype)
    multiples = divisors * np.rint(rng.normal(0, 1e4, count))  # their quotients round to whole numbers
    kinds = [[x, rng.permutation(x)], np.transpose([*itertools.product(EDGES, EDGES)]), [bases, exponents]]
    return np.concatenate([*kinds, [multiples, divisors], rng.integers(-20, 20, (2, count))], 1, dtype=dtype)


def assert_within(units, got, exact, name):
    """Assert an error of at most this many units in the last place, and the right signs, zeros, infinities and NaNs."""
    got, rounded = got.numpy(), exact.astype(got.dtype)
    is_ordinary, is_number = np.isfinite(rounded) & (exact != 0), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~is_ordinary], rounded[~is_ordinary], name)
    np.testing.assert_array_equal(np.signbit(got[is_number]), np.signbit(rounded[is_number]), name)
    assert (np.abs(got - exact) / np.abs(np.spacing(rounded)))[is_ordinary].max() <= units, name


def check_elementary_functions(dtype, count):
    """Each function gets its own copy of the arguments, and so its own loop."""
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("NumPy has no type here that is more precise than float64")
    x, (a, b) = points(dtype, count), pairs(dtype, count)
    arguments = {name: [mg.tensor(x)] for name in UNARY} | {name: [mg.tensor(a), mg.tensor(b)] for name in BINARY}
    results = mg.jit(lambda given: {name: getattr(mg, name)(*xs) for name, xs in given.items()})(arguments)
    for name, units in (UNARY | BINARY).items():
        wide = [each.numpy().astype(np.longdouble if units else dtype) for each in arguments[name]]
        assert_within(units, results[name], getattr(np, name)(*wide), name)


@functools.cache
def special_cases(dtype):
    """Return the arguments and the exact results of each special function, apart from its poles and its ends."""
    mpmath = peer("mpmath")
    x = points(dtype, 25)
    x = x[np.isfinite(x) & (x != 0)]
    is_pole = (x < 0) & (x == np.rint(x))
    near_its_zero = (1.4616321449683623 + 10.0 ** -np.arange(17)).astype(dtype)
    cases = {
        "erf": (mpmath.erf, x[abs(x) < 1e9]),
        "erfc": (mpmath.erfc, np.append(x[abs(x) < 100], np.linspace(0, 27.3, 99, dtype=dtype))),
        "erfinv": (mpmath.erfinv, x[abs(x) < 1]),
        "lgamma": (lambda x: mpmath.loggamma(x).real, np.append(x[~is_pole], np.array([-2.4570247382208], dtype))),
        # Below 0, digamma has many zeros, and only its absolute error is small.
        "digamma": (mpmath.digamma, np.append(x[x > 0], near_its_zero)),
        "trigamma": (functools.partial(mpmath.polygamma, 1), x[~is_pole & (x > -50)]),
    }
    with mpmath.workdps(40):
        return {
            name: (xs, np.array([mpmath.nstr(function(mpmath.mpf(float(x))), 25) for x in xs], np.longdouble))
            for name, (function, xs) in cases.items()
        }


def check_special_functions(dtype):
    cases = special_cases(dtype)
    arguments = {name: mg.tensor(x) for name, (x, _) in cases.items()}
    results = mg.jit(lambda given: {name: SPECIAL[name](x) for name, x in given.items()})(arguments)
    for name, (_, exact) in cases.items():
        assert_within(5, results[name], exact, name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementary_functions(dtype):
    check_elementary_functions(dtype, 2000)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_functions(dtype):
    skip_without_fused_multiply_add()
    check_special_functions(dtype)


def skip_without_fused_multiply_add():
    """Without that instruction, digamma is a plain series, whose relative error is large near its zero."""
    if os.uname().machine == "x86_64" and "avx2" not in toolchain._processor():
        pytest.skip("this processor has no fused multiply-add")


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
def test_other_compilers_and_targets(monkeypatch, compiler, flags):
    use_for_x86(monkeypatch, compiler)
    skip_without_fused_multiply_add()
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    for dtype in DTYPES:
        check_elementary_functions(dtype, 200)
        if flags != "-march=x86-64":
            check_special_functions(dtype)


SANITIZED = """
import numpy as np, minigrad as mg
from tests.compiler.test_vector_maths import BINARY, DTYPES, SPECIAL, UNARY, pairs
def everything(x, y):
    unary = [getattr(mg, name) for name in UNARY] + list(SPECIAL.values())
    return [f(x) for f in unary], [getattr(mg, name)(x, y) for name in BINARY], mg.random.poisson([0.5, 31, 32, 1e15])
with np.errstate(all="ignore"):
    both_types = [list(map(mg.tensor, pairs(dtype, 20))) for dtype in DTYPES]
    mg.jit(lambda both: [everything(*pair) for pair in both])(both_types)
"""


@pytest.mark.slow
def test_the_functions_are_clean_under_the_sanitizers():
    done = python("-W", "error", "-c", SANITIZED, **sanitizer_environment())
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_every_function_is_vectorised_even_if_one_argument_is_a_single_number(monkeypatch, compiler, dtype):
    use_for_x86(monkeypatch, compiler)
    functions = [*(getattr(mg, name) for name in UNARY), *SPECIAL.values(), lambda x: x**-7]
    for name in BINARY:
        function = getattr(mg, name)
        functions += [lambda x, f=function: f(x, x[0]), lambda x, f=function: f(x[0], x)]
    inputs = [mg.ones(64, dtype) for _ in functions]
    source = mg.jit(lambda xs: [f(x) for f, x in zip(functions, xs)]).source(inputs)
    assembly = avx2_assembly(source)
    loops = re.findall(r"/\* (.*) over \(64,\) \*/\nMG_KERNEL void (loop_\d+)", source)
    assert len(loops) == len(functions)
    for ops, name in loops:
        code = re.search(rf"(?ms)^{name}\b[\w.]*:.*?cfi_endproc", assembly)[0]
        assert re.search(r"vfn?madd\d+p[sd]\s.*ymm", code), ops


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_the_dtype_can_hold_are_exact(dtype):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp).astype(dtype)
    twos = np.ldexp(np.ones((), dtype), exponents.astype(int))
    digits = np.arange(11).astype(dtype)
    bases, small = np.meshgrid(np.arange(-15, 16), np.arange(7))

    def outputs(exponents, twos, digits, bases, small):
        return mg.exp2(exponents), mg.log2(twos), 10**digits, mg.log10(10**digits), bases**small

    results = mg.jit(outputs)(*(mg.tensor(x, dtype) for x in (exponents, twos, digits, bases, small)))
    for got, expected in zip(results, [twos, exponents, 10 ** np.arange(11), digits, bases**small]):
        np.testing.assert_array_equal(got.numpy(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hard_argument_changes_no_other_result(dtype):
    easy = np.random.default_rng(0).uniform(0.1, 9, (7, 37)).astype(dtype)
    hard = easy.copy()
    hard[0, :2] = 1e30, -2.4570247
    compiled = mg.jit(lambda x: [mg.sin(2 * x), mg.tan(x), x % 0.3, x // 0.3, mg.lgamma(x), mg.cos(x).sum(1)])
    results = compiled(mg.tensor(hard))
    for with_hard, without in zip(results, compiled(mg.tensor(easy))):
        assert_same(with_hard[1:], without[1:].numpy())
    assert_close(results[0][0, 0], math.sin(2 * float(hard[0, 0])), 1e-6)


def test_a_hard_argument_is_found_in_a_concatenation_and_in_a_write_to_state():
    x = np.array([1e22, *range(40)], "float64")
    state = mg.tensor(x)

    def step(x):
        state.assign(state.sin())
        return mg.concatenate([(2 * x).cos(), x]).sin()

    assert_close(mg.jit(step)(mg.tensor(x)), np.sin(np.concatenate([np.cos(2 * x), x])), 1e-14)
    assert_close(state, np.sin(x), 1e-14)


def test_a_program_includes_only_the_headers_that_it_uses():
    x = mg.ones(64)
    assert "mg_polynomial" not in mg.jit(lambda x: F.gelu(x).exp().log().tanh()).source(x)
    source = mg.jit(mg.cosh).source(x)
    assert "mg_half_exp" in source
    assert "mg_reduce_angle" not in source


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_whole_powers(run, dtype):
    x = points(dtype, 200)
    bounds = {-32: 1.5, -7: 1.5, -3: 1.5, -2: 3, -1: 0.5, 4: 3, 5: 1.5, 6.0: 1.5, 31: 1.5, 32: 1.5}
    for got, (exponent, units) in zip(run(lambda x: [x**n for n in bounds])(mg.tensor(x)), bounds.items()):
        assert_within(units, got, x.astype(np.longdouble) ** exponent, f"x ** {exponent}")


def test_two_derivatives_of_whole_powers(run):
    x = np.array([-1.5, 0.3, 2])
    for n in (-32, -3, 5, 12):
        second = run(mg.vmap(mg.grad(mg.grad(lambda x, n=n: x**n))))(mg.tensor(x))
        np.testing.assert_allclose(second.numpy(), n * (n - 1) * x ** (n - 2), 1e-14)

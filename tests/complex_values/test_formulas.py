"""The element-wise functions of complex values: their values against NumPy's, their edges, and their derivatives."""

import itertools

import numpy as np
import pytest

import minigrad as mg

# Each function takes the library, NumPy or minigrad, and two complex operands.
FORMULAS = {
    "sums": lambda lib, z, w: -z + w.conj() - (2 - 3j) + w.real,
    "products": lambda lib, z, w: z * w * 1j + 2 * lib.square(z) + w.imag * z,
    "quotients": lambda lib, z, w: z / w + 1 / z + z / 2 + w.real / (1 + 2j) + lib.reciprocal(w),
    "abs": lambda lib, z, w: abs(z) + lib.abs(w),
    "angle": lambda lib, z, w: lib.angle(z) + lib.angle(w, deg=True),
    "exp": lambda lib, z, w: lib.exp(z) + lib.exp(1j * w.real),
    "log": lambda lib, z, w: lib.log(z),
    "sqrt": lambda lib, z, w: lib.sqrt(z) + w**0.5,
    "whole powers": lambda lib, z, w: z**0 + z**1 + z**2 + z**3 + w**-2 + w**6.0,
    "other powers": lambda lib, z, w: z**w + 2**z + z**1.5 + 1j**w.real + (w.real**2) ** 0.5j,
}
# Both axes are among these points, since a formula may switch between two expressions there.
Z = np.array([1 + 2j, -0.5 + 0.3j, -1.5 - 0.7j, 0.8 - 1.1j, 1.3j, -0.6j, 0.9])
W = np.array([0.4 - 1j, 1.2 + 1.2j, -0.7 + 0.2j, 0.9, 0.3 + 0.5j, -1.1 - 0.4j, 0.2 + 1.5j])


def test_the_formulas_agree_with_numpy(run, device):
    results = run(lambda z, w: [formula(mg, z, w) for formula in FORMULAS.values()])(
        mg.asarray(Z, device=device), mg.asarray(W, device=device)
    )
    for (name, formula), got in zip(FORMULAS.items(), results):
        np.testing.assert_allclose(got.numpy(), formula(np, Z, W), 1e-13, strict=True, err_msg=name)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.sampled(every=2)
def test_two_derivatives_agree_with_finite_differences(name):
    mg.testing.gradcheck(lambda z, w: FORMULAS[name](mg, z, w), mg.asarray(Z), mg.asarray(W), order=2)


def grid(values, dtype):
    return np.array([complex(a, b) for a, b in itertools.product(values, values)], dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_extreme_sizes_and_signed_zeros_give_what_numpy_gives(dtype, run):
    limits = np.finfo(dtype)
    sizes = [0.0, float(limits.tiny), 4.0, float(limits.max) ** 0.75, float(limits.max) * 0.9, np.inf]
    array = grid([*sizes, *(-size for size in sizes)], dtype)
    names = ["abs", "angle", "log", "sqrt"]
    results = run(lambda z: [getattr(mg, name)(z) for name in names])(mg.asarray(array))
    for name, got in zip(names, results):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(array)
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(got.numpy()), part(expected), 4 * limits.eps, limits.tiny, err_msg=name)
            np.testing.assert_array_equal(np.signbit(part(got.numpy())), np.signbit(part(expected)), name)


def test_a_real_operand_lands_on_the_same_side_of_the_cut_as_in_numpy():
    for function in (lambda x: x + 0j, lambda x: x - 0j, lambda x: (1 + 0j) * x, lambda x: (-x + 0j) * -1.0):
        assert mg.sqrt(function(mg.tensor(-4.0))).item() == np.sqrt(function(np.array(-4.0))) == 2j


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_quotient_and_its_gradient_survive_where_the_squares_would_not(size, run):
    z, w = mg.asarray([3 + 4j]) * size, mg.asarray([1 - 2j]) * size
    quotient, gradient = run(lambda z, w: (z / w, mg.grad(lambda w: (z / w).real.sum())(w)))(z, w)
    np.testing.assert_allclose(quotient.numpy(), [-1 + 2j], 1e-6)
    np.testing.assert_allclose(gradient.numpy(), [np.conj(-(3 + 4j) / (1 - 2j) ** 2) / size], 1e-5)


def test_zeros_and_infinities_in_quotients_powers_and_exponentials():
    assert mg.divide([1 + 1j, 1], [0j, complex(np.inf, 1)]).tolist() == [complex(np.inf, np.inf), 0]
    assert mg.power(0j, [0j, 2 + 1j]).tolist() == [1, 0]
    assert mg.isnan(mg.power(0j, -1.5)).item()
    assert mg.exp(mg.asarray([1000 + 0j, -1000 + 1j])).tolist() == [np.inf, 0]
    z = mg.complex([1, np.inf, np.nan], [0, np.nan, 0])
    assert [f(z).tolist() for f in (mg.isfinite, mg.isinf, mg.isnan)] == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]


def test_abs_and_angle_have_no_gradient_at_zero(run):
    gradient = run(mg.grad(lambda z: (abs(z) + abs(z) ** 2 + mg.angle(z)).sum()))(mg.asarray([0j]))
    assert gradient.tolist() == [0]


def test_the_root_has_its_slope_on_the_negative_axis():
    _, slope = mg.jvp(mg.sqrt, (mg.asarray(-4 + 0j),), (mg.asarray(1j),))
    assert slope.item() == 1j / (2 * 2j)


def test_equality_compares_both_parts():
    z = mg.asarray([1, 1j, 1 + 1j])
    assert [(z == 1j).tolist(), (z != 1).tolist(), (z.real == 1 + 0j).tolist()] == [[0, 1, 0], [0, 1, 1], [1, 0, 1]]


def test_dtypes_follow_the_rules_for_real_tensors():
    single, double = mg.ones(2), mg.ones(2, "float64")
    assert (single * 1j).dtype == (single * np.ones(2, "complex128")).dtype == (mg.arange(2) + 1j).dtype == "complex64"
    assert (double * 1j).dtype == (single * 1j + double).dtype == mg.result_type(double, 1j) == "complex128"
    assert (double * 0.1j).tolist() == [0.1j, 0.1j]

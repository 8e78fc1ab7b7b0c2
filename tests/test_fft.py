"""`mg.fft` against NumPy's, on NumPy's library and on the compiled kernel, and under every transform."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.cpu.fourier_plans import method_for
from tests.helpers import need_a_compiler, peer, python, python_runs, sanitizer_environment

NORMS = [None, "backward", "ortho", "forward"]
TOLERANCES = {"float32": 2e-6, "float64": 1e-14}


def draw(name, shape, dtype="float64"):
    """Return an array that suits the function of this name: real for `rfft` and its relatives, and else complex."""
    real, imag = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    return real if name.startswith("r") else real + 1j * imag


def assert_like_numpy(got, expected, dtype="float64", label=""):
    """An FFT spreads its rounding errors evenly, so they are measured against the largest element."""
    assert got.dtype == (np.result_type(dtype, "complex64") if expected.dtype.kind == "c" else dtype), label
    assert got.shape == expected.shape, label
    assert np.abs(got.numpy() - expected).max() <= TOLERANCES[dtype] * np.abs(expected).max(), label


def exact(name, array, *args, **keywords):
    return getattr(np.fft, name)(array.astype(np.result_type(array, "float64")), *args, **keywords)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_length_and_norm_agrees_with_numpy(name, dtype, device):
    for length in (2, 8, 9, 13, 400):  # with 400, float32 data is large enough for NumPy's single precision
        array = draw(name, (3, length), dtype)
        x = mg.asarray(array, device=device)
        for norm in NORMS:
            for n, axis in [(None, -1), (length + 3, 1), (length - 1, -1), (5, 0)]:
                got = getattr(mg.fft, name)(x, n, axis, norm)
                assert got.device == x.device
                assert_like_numpy(got, exact(name, array, n, axis, norm), dtype, (length, norm, n))


@pytest.mark.parametrize("name", [f"{kind}{rank}" for kind in ("fft", "ifft", "rfft", "irfft") for rank in "2n"])
def test_transforms_along_several_axes_agree_with_numpy(name, device):
    array = draw(name, (3, 4, 5))
    x = mg.asarray(array, device=device)
    cases = [{}, {"axes": (2, 0)}, {"axes": (1,)}, {"s": (6, 3), "axes": (0, -1)}, {"s": (-1, 7), "axes": (2, 1)}]
    for keywords, norm in zip([*cases, {"s": (2, -1), "axes": (0, 1)}], NORMS * 2):
        got = getattr(mg.fft, name)(x, norm=norm, **keywords)
        assert_like_numpy(got, exact(name, array, norm=norm, **keywords), label=keywords)
    assert_like_numpy(getattr(mg.fft, name)(x, (2, 7)), exact(name, array, (2, 7), (1, 2)))


def test_integers_lists_real_inputs_and_empty_batches_are_accepted(run):
    transform = run(mg.fft.fft)
    assert_like_numpy(transform(mg.arange(5)), np.fft.fft(np.arange(5)), "float32")
    assert_like_numpy(mg.fft.ifft([1, 2j, 3]), np.fft.ifft([1, 2j, 3]), "float32")
    assert_like_numpy(mg.fft.irfft(np.arange(4.0)), np.fft.irfft(np.arange(4.0)))
    assert transform(mg.zeros((0, 4))).shape == (0, 4)
    assert mg.fft.rfft(mg.zeros((2, 0)), 3).tolist() == [[0, 0], [0, 0]]


# The lengths reach every radix, Bluestein's method, split rows with each of those, and the fallback to NumPy.
LENGTHS = {1: [1, 7, 96, 101, 808, 1001, 4099], 3: [2, 30, 256], 21: [1, 2, 15, 16, 60, 98, 194, 202, 211]}


def kernel_cases(dtype):
    """Return a name, an array, a length and an axis for each case."""
    return [
        (name, draw(name, (rows, n) if axis else (n, rows), dtype), n, axis)
        for rows, lengths in LENGTHS.items()
        for number, n in enumerate(lengths)
        for name, axis in zip(["fft", "ifft", "rfft", "irfft"], [1, 0, 1, 0] if number % 2 else [0, 1, 0, 1])
    ]


def check_the_compiled_kernel(dtype):
    cases = kernel_cases(dtype)

    @mg.jit
    def transform_all(inputs):
        return [getattr(mg.fft, name)(x, n, axis, "ortho") for (name, _, n, axis), x in zip(cases, inputs)]

    for (name, array, n, axis), got in zip(cases, transform_all([mg.asarray(array) for _, array, _, _ in cases])):
        assert_like_numpy(got, exact(name, array, n, axis, "ortho"), dtype, (name, array.shape, axis))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_the_compiled_kernel_agrees_with_numpy(dtype):
    assert method_for("fft", 808, 1).is_split and method_for("fft", 4099, 1) is None
    check_the_compiled_kernel(dtype)


@pytest.mark.slow
def test_the_kernel_stays_within_its_memory():
    program = "from tests.test_fft import *; check_large_inputs(lambda f: f)"
    python("-c", program, **sanitizer_environment())


def check_large_inputs(run):
    shapes = [(301, 250), (3, 20_000 + 2**12), (5, 70, 3, 67), (40, 2 * 1021)]
    arrays = [draw("rfft", shape, "float32") for shape in shapes]

    def transforms(lib, x):
        view = x[::-1, 1:].swapaxes(0, 1)
        half = lib.fft.rfft2(view * 1)
        return [lib.fft.rfft(x), lib.fft.rfft(view, axis=0), half, lib.fft.irfft2(half), lib.fft.ifft(x, axis=1)]

    results = run(lambda xs: [transforms(mg, x) for x in xs])([mg.tensor(array) for array in arrays])
    for array, result in zip(arrays, results):
        for number, (got, expected) in enumerate(zip(result, transforms(np, array.astype("float64")))):
            assert_like_numpy(got, expected, "float32", (array.shape, number))


@pytest.mark.slow
def test_large_strided_inputs_are_shared_among_threads(run):
    check_large_inputs(run)


def test_a_small_transform_in_a_compiled_loop_stays_in_c():
    need_a_compiler()
    shift = mg.asarray(np.exp(-2j * np.pi * np.fft.rfftfreq(12)))

    @mg.jit
    def shifted(x):
        return mg.scan(lambda x, _: (mg.fft.irfft(mg.fft.rfft(x) * shift), None), x, None, length=5)[0]

    np.testing.assert_allclose(shifted(mg.arange(12.0, dtype="float64")).numpy(), np.roll(np.arange(12), 5), 0, 1e-12)
    assert "mg_rfft_double(plan" in shifted.source()


@pytest.mark.slow
def test_threads_share_the_examples_of_a_loop_that_transforms():
    def grown(z):
        return mg.while_loop(lambda z: abs(z).sum() < 1e6, lambda z: mg.fft.fft(z * z.real[0] / abs(z.real[0])), z)

    def repeated(z):
        return mg.scan(lambda z, _: (mg.fft.ifft(z.conj() + 1, norm="ortho"), z.imag.sum()), z, None, length=9)

    zs = mg.asarray(draw("fft", (700, 24)) * np.logspace(-9, 3, 700)[:, None])
    both = mg.vmap(lambda z: (grown(z), repeated(z)))
    mg.testing.assert_close(mg.jit(both)(zs), both(zs))


@pytest.mark.parametrize("n", [6, 7, 64])
def test_irfft_ignores_the_imaginary_parts_that_a_real_signal_lacks(n, run, device):
    clean = np.fft.rfft(draw("rfft", (n,)))
    dirty = clean.copy()
    dirty.imag[[0] if n % 2 else [0, -1]] = np.nan
    loss = mg.value_and_grad(lambda z: (mg.fft.irfft(z, n) ** 3).sum())
    value, gradient = run(loss)(mg.asarray(dirty, device=device))
    assert value.item() == pytest.approx((np.fft.irfft(clean, n) ** 3).sum())
    assert (gradient.imag.numpy() == 0).tolist() == np.isnan(dirty.imag).tolist()


def test_a_nan_stays_in_its_own_row(run):
    array = draw("rfft", (20, 9))
    array[3, 4] = np.nan
    spectrum = run(mg.fft.rfft)(mg.tensor(array))
    assert np.flatnonzero(mg.isnan(spectrum).any(1).numpy()).tolist() == [3]


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize("n", [4, 5])
@pytest.mark.sampled(every=3)
def test_derivatives_agree_with_finite_differences(name, n):
    keywords = {"s": (n, 3), "axes": (1, 0)} if name.endswith("n") else {"n": n, "axis": 0}

    def curved(x):
        return getattr(mg.fft, name)(x * x, norm="ortho", **keywords) ** 2

    x = mg.asarray(draw(name, (4, 2)))
    mg.testing.gradcheck(curved, x, order=2)
    step = 1e-6
    ahead, behind = (curved(x + sign * step * x[::-1]).numpy() for sign in (1, -1))
    np.testing.assert_allclose(mg.jvp(curved, (x,), (x[::-1],))[1].numpy(), (ahead - behind) / (2 * step), 1e-6, 1e-6)


def test_the_third_derivative_of_parsevals_sum_is_exact():
    def energy(t):
        return (abs(mg.fft.fft(t**2 * np.array([1.0, 2.0, 3.0]), norm="ortho")) ** 2).sum()  # this is 14 * t**4

    assert mg.grad(mg.grad(mg.grad(energy)))(mg.tensor(0.5, "float64")).item() == pytest.approx(14 * 24 * 0.5)


def test_an_infinite_slope_before_a_transform_is_not_hidden():
    # The true derivative is finite and not 0, and the chain rule has zero times infinity.
    gradient = mg.grad(lambda x: mg.cos(mg.fft.rfft(mg.sqrt(x)).real).sum())(mg.zeros(4))
    assert np.isnan(gradient.numpy()).all()


def test_a_mapped_gradient_equals_that_of_each_example(run, device):
    def loss(x, weights):
        return (mg.fft.irfft2(mg.fft.rfft2(x) * weights, (3, 5)) ** 3).sum()

    xs, weights = mg.tensor(draw("rfft", (3, 4, 5)), device=device), mg.asarray(draw("fft", (3, 3)), device=device)
    gradient = mg.grad(loss, argnums=(0, 1))
    mapped = run(mg.vmap(gradient, in_axes=(1, None)))(xs, weights)
    for i in range(4):
        mg.testing.assert_close(mg.tree.map(lambda stack, i=i: stack[i], mapped), gradient(xs[:, i], weights))


def test_loops_carry_a_spectrum_and_are_differentiable(run, device):
    # Four transforms in a row give back the input.
    def fourth_power(z):
        return mg.scan(lambda z, _: (mg.fft.fft(z, norm="ortho"), None), z, None, length=4)[0]

    def grown(z):
        return mg.while_loop(lambda z: abs(z).sum() < 1e3, mg.fft.fft, z)

    array = draw("fft", (6,))
    z = mg.asarray(array, device=device)
    gradient, last = run(lambda z: (mg.grad(lambda z: (abs(fourth_power(z)) ** 2).sum())(z), grown(z)))(z)
    assert_like_numpy(gradient, 2 * array)
    while np.abs(array).sum() < 1e3:
        array = np.fft.fft(array)
    assert_like_numpy(last, array)


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_and_shifts_agree_with_numpy(n, device):
    for name in ("fftfreq", "rfftfreq"):
        assert getattr(mg.fft, name)(n).dtype == "float32"
        got = getattr(mg.fft, name)(n, 0.3, device, dtype="float64")
        assert got.device == mg.Device(device)
        np.testing.assert_allclose(got.numpy(), getattr(np.fft, name)(n, 0.3), 1e-15)
    for array in (draw("fft", (n, 5)), np.arange(n * 5).reshape(n, 5)):
        for name in ("fftshift", "ifftshift"):
            for axes in (None, 0, (-1,)):
                got = getattr(mg.fft, name)(mg.asarray(array, device=device), axes)
                np.testing.assert_array_equal(got.numpy(), getattr(np.fft, name)(array, axes))


def test_the_spacing_may_change_without_a_new_trace():
    frequencies = mg.jit(lambda d: mg.fft.rfftfreq(4, d))
    assert [frequencies(d).tolist() for d in (0.25, 0.5)] == [[0, 1, 2], [0, 0.5, 1]]
    need_a_compiler()
    assert python_runs(frequencies) == 1


def test_numpys_functions_keep_the_gradient_even_before_mg_fft_is_imported():
    program = "import numpy as np, minigrad as mg; print(mg.grad(lambda x: np.fft.fft(x).real.sum())(mg.ones(2)))"
    assert python("-c", program).stdout.strip() == "tensor([2., 0.])"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mg.fft.rfft(x * 1j), TypeError, r"rfft takes real values.*mg\.fft\.fft"),
        (lambda x: mg.fft.fft(x, 0), ValueError, "length 0 along axis -1"),
        (lambda x: mg.fft.fft(x, -1), ValueError, "at least 1"),
        (lambda x: mg.fft.irfft(x[:, :1]), ValueError, "length 0"),
        (lambda x: mg.fft.fft(x, 2.0), TypeError, "must be an integer"),
        (lambda x: mg.fft.fft(x, axis=2), IndexError, "fft got axis 2"),
        (lambda x: mg.fft.fft2(x[0]), IndexError, "fft2 got axis -2"),
        (lambda x: mg.fft.fft(x, norm="unit"), ValueError, "'ortho'"),
        (lambda x: mg.fft.fftn(x, (2,), (0, 1)), ValueError, "1 lengths in s for 2 axes"),
        (lambda x: mg.fft.fftn(x, 2), TypeError, "s as a sequence"),
        (lambda x: mg.fft.fft(x, dim=0), TypeError, "axis="),
        (lambda x: mg.fft.fftfreq(0), ValueError, "at least 1"),
        (lambda x: mg.fft.fftfreq(4, 0), ValueError, "not 0"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones((2, 3)))


@pytest.mark.parametrize("suffix", [".c", ".onnx"])
@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
def test_an_exporter_refuses_a_transform_by_name(name, suffix, tmp_path):
    if suffix == ".onnx":
        peer("onnx")
    with pytest.raises(mg.JitError, match=rf"cannot write '?{name}\b"):
        mg.export(lambda x: abs(getattr(mg.fft, name)(x)), (mg.ones(4),), tmp_path / f"net{suffix}")
    assert list(tmp_path.iterdir()) == []

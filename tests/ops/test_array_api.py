"""The array API standard's namespace, and the libraries that reach tensors through it or through NumPy."""

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, assert_same, leaf, peer, python, value_and_gradients

# The main namespace of the standard's 2025.12 edition, less the two complex dtypes.
STANDARD = """e inf nan newaxis pi bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 arange
asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril triu zeros zeros_like
astype can_cast finfo iinfo isdtype result_type abs acos acosh add asin asinh atan atan2 atanh bitwise_and
bitwise_left_shift bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide
equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log log1p
log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative nextafter
not_equal positive pow real reciprocal remainder round sign signbit sin sinh square sqrt subtract tan tanh trunc
take take_along_axis matmul matrix_transpose tensordot vecdot broadcast_arrays broadcast_to concat expand_dims flip
moveaxis permute_dims repeat reshape roll squeeze stack tile unstack argmax argmin count_nonzero nonzero
searchsorted where unique_all unique_counts unique_inverse unique_values argsort sort cumulative_prod cumulative_sum
max mean min prod std sum var all any diff isin broadcast_shapes"""


def test_the_namespace_is_minigrad_and_has_every_name():
    assert (
        mg.ones(1).__array_namespace__() is mg.ones(1).__array_namespace__(api_version=mg.__array_api_version__) is mg
    )
    assert set(STANDARD.split()) <= set(mg.__all__) & set(dir(np))
    for name in STANDARD.split()[:16]:
        np.testing.assert_equal(
            getattr(mg, name), np.dtype(name) if name[-1].isdigit() or name == "bool" else getattr(np, name)
        )
    with pytest.raises(ValueError, match="up to 2025.12"):
        mg.ones(1).__array_namespace__(api_version="2099.12")


def test_a_name_that_numpy_spells_two_ways_is_one_function_here_too():
    names = [name for name in mg.__all__ if callable(vars(np).get(name)) and callable(getattr(mg, name))]
    twins = [(a, b) for a in names for b in names if a < b and getattr(np, a) is getattr(np, b)]
    assert len(twins) == 11
    assert all(getattr(mg, a) is getattr(mg, b) for a, b in twins)


def test_the_namespace_describes_itself():
    info = mg.__array_namespace_info__()
    assert info.default_dtypes()["real floating"] == mg.asarray(1.0).dtype
    assert info.default_dtypes()["integral"] == info.default_dtypes()["indexing"] == mg.asarray(1).dtype
    assert info.default_device() == mg.asarray(1).device == info.devices()[0]
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert all(mg.zeros(1, dtype).dtype == name for name, dtype in info.dtypes().items())
    assert mg.ones((1,) * info.capabilities()["max dimensions"]).sum() == 1


def test_questions_about_dtypes_and_shapes():
    x = leaf([1.0], "float32")
    assert (mg.finfo(x).eps, mg.finfo(mg.float64).bits, mg.iinfo(mg.int8).min) == (2**-23, 64, -128)
    assert mg.isdtype(x.dtype, "real floating") and not mg.isdtype(mg.uint8, ("signed integer", mg.bool))
    assert mg.can_cast(x, mg.float64) and not mg.can_cast(mg.int64, mg.int32)
    assert mg.broadcast_shapes((2, 1), 3) == (2, 3)
    assert np.result_type(x, np.float64) == "float64" and np.isrealobj(x)
    for ask, dtype in ((mg.finfo, mg.int8), (mg.iinfo, mg.float32), (mg.finfo, "float16")):
        with pytest.raises(TypeError, match=str(dtype)):
            ask(dtype)
    tensors = [mg.ones(1, dtype) for dtype in ("bool", "uint8", "int8", "int64", "float32", "float64")]
    for a in tensors:
        for b in (*tensors, 1, 1.5, True):
            assert mg.result_type(a, b) == mg.result_type(a.dtype, getattr(b, "dtype", b)) == (a + b).dtype


def test_asarray_copies_only_if_it_must_and_array_always_does(device):
    x = mg.tensor([1.0, 2.0], device=device)
    assert mg.asarray(x) is mg.asarray(x, x.dtype, device=device, copy=False) is mg.astype(x, x.dtype, copy=False) is x
    assert x.astype(x.dtype, copy=False) is x.to_device(device) is x
    for twin in (mg.array(x), mg.asarray(x, copy=True), mg.astype(x, x.dtype), mg.reshape(x, -1, copy=True)):
        twin[0] = 9
        assert (x.tolist(), twin.device) == ([1, 2], device)
    for made in (mg.asarray([1], device=device), mg.from_dlpack(np.ones(1), device=device), mg.empty_like(x)):
        same = made
        made += 1
        assert made is same and made.device == device
    assert mg.array([1.0], requires_grad=True).requires_grad
    assert (mg.empty((2, 0)).shape, mg.empty(1).dtype) == ((2, 0), "float32")
    assert x.astype("int8", device="cpu:1").device == "cpu:1"
    for refused in (lambda: mg.asarray([1], copy=False), lambda: mg.asarray(x, "float64", copy=False)):
        with pytest.raises(ValueError, match="copy=False"):
            refused()


def test_reshape_can_insist_on_a_view(device):
    x = mg.zeros((2, 3), device=device)
    mg.reshape(x, 6, copy=False)[0] = 1
    assert x[0, 0] == 1
    with pytest.raises(ValueError, match="takes a copy"):
        mg.reshape(x.T, 6, copy=False)


def test_a_matrix_written_out_from_tensors_keeps_their_gradients(run):
    def corner(t):
        return (mg.array([[mg.cos(t), -mg.sin(t)], [0, 1]]) * mg.asarray(t, "float32"))[0, 1]

    assert_close(run(mg.vmap(mg.grad(corner)))(mg.tensor([0.5], "float64")), [-np.sin(0.5) - np.cos(0.5) / 2], 1e-6)


def test_the_operators_that_the_standard_adds():
    x = same = mg.tensor([1, -8])
    assert ((x << 2).tolist(), (x >> 1).tolist(), (1 << abs(x)).tolist(), (9 >> abs(x)).tolist()) == (
        [4, -32],
        [0, -4],
        [2, 256],
        [4, 0],
    )
    x <<= 3
    x >>= 1
    assert (same.tolist(), complex(x[0])) == ([4, -32], 4 + 0j)


def rearranged(ops, x):
    packed, shapes = ops.pack([x, x[:, 0]], "b *")
    return [
        ops.rearrange(x, "b (h g) w -> w (b g) h", g=2),
        ops.rearrange([x, x * x], "n b h w -> b (n h w)"),
        ops.repeat(x, "b h w -> b r (h s) w", r=2, s=3),
        *(ops.reduce(x, "b (h 2) w -> h b", how) for how in ("sum", "mean", "max", "min", "prod")),
        packed,
        *ops.unpack(packed * packed, shapes, "b *"),
        *([ops.einsum(x, x, "b i w, b j w -> b i j")] if hasattr(ops, "einsum") else []),
    ]


@pytest.mark.parametrize("module", ["einops", "einops.array_api"])
def test_einops_works_on_tensors(module, run):
    ops, x = peer(module), np.random.default_rng(0).normal(size=(2, 4, 3))

    def score(x):
        return sum(np.sin(out).sum() for out in rearranged(ops, x))

    outputs, (_, grad) = run(lambda x: (rearranged(ops, x), value_and_gradients(score)(x)))(leaf(x))
    for got, expected in zip(outputs, rearranged(ops, x), strict=True):
        assert_close(got, expected)
    direction = np.cos(x)
    assert_close((grad * direction).sum(), (score(x + 1e-6 * direction) - score(x - 1e-6 * direction)) / 2e-6, 1e-6)
    assert_close(mg.vmap(score)(mg.tensor(np.stack([x, -x]))), [score(x), score(-x)])
    assert_same(ops.asnumpy(mg.tensor(x)), x)


@pytest.mark.parametrize("imports", ["import einops, minigrad", "import minigrad; assert 'einops' not in sys.modules"])
def test_einops_finds_tensors_whichever_is_imported_first(imports):
    peer("einops")
    use = "assert einops.rearrange(minigrad.ones((2, 3)), 'a b -> b a').shape == (3, 2)"
    python("-W", "error", "-c", f"import gc, sys; {imports}; import einops; gc.collect(); {use}")


def named(call, name):
    """Assert that the errors from `call` mention `name`: with a gradient, under `mg.jit` and under `mg.vmap`."""
    with pytest.raises(RuntimeError, match=f"cannot differentiate this call of {name}"):
        call(leaf([[0.5, 0.2], [0.1, 0.9]]))
    with pytest.raises(RuntimeError, match=f"cannot trace this call of {name}"):
        mg.jit(lambda x: call(x))(mg.ones((2, 2)))
    with pytest.raises(RuntimeError, match=f"vmap cannot map this call of {name}"):
        mg.vmap(lambda x: call(x))(mg.ones((3, 2, 2)))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.cbrt, r"np\.cbrt\b"),
        (np.add.reduce, r"np\.add\.reduce\b"),
        (np.fft.hfft, r"np\.fft\.hfft\b"),
        (np.linalg.eig, r"np\.linalg\.eig\b"),
        (np.corrcoef, r"np\.corrcoef\b"),
        (np.emath.sqrt, r"np\.lib\.(scimath|_scimath_impl)\.sqrt\b"),  # NumPy 2.1 gives it the second name
        (np.frompyfunc(abs, 1, 1), "the ufunc 'abs"),
        (lambda x: np.sum(x, initial=1), r"np\.sum\b.*'initial'"),
        (lambda x: np.exp(x, dtype=float), r"np\.exp\b.*'dtype'"),
    ],
)
def test_an_error_names_numpys_function(call, name):
    named(call, name)


def test_an_error_names_scipys_function():
    special, linalg, stats = (peer(f"scipy.{name}") for name in ("special", "linalg", "stats"))
    named(special.j0, r"scipy\.special\.j0\b")
    named(special.expit, r"scipy\.special\.expit\b.*mg\.sigmoid")
    named(special.logsumexp, r"scipy\.special\.logsumexp\b.*mg\.logsumexp")
    named(linalg.expm, r"scipy\.linalg\.expm\b")
    named(stats.norm.logpdf, r"scipy\.stats\.norm\.logpdf\b")
    assert_close(special.expit(mg.zeros(1)), [0.5])
    assert_close(linalg.toeplitz(mg.tensor([1.0, 2.0])), [[1, 2], [2, 1]])


def test_numpy_still_answers_what_only_it_can():
    x = leaf([1.0, 2.0])
    assert np.allclose(x, x.to("cpu:1")) is True
    assert mg.vmap(lambda row: np.allclose(row, 1))(x).tolist() == [True, False]
    assert np.broadcast_arrays(x.detach(), None)[1].tolist() == [None, None]
    assert np.vecdot(x[:, None], x[:, None], axis=0).backward()[x].tolist() == [2, 4]

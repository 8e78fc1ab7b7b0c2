"""Exported files, run by ONNX Runtime."""

import functools
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.exporters import onnx_files
from minigrad.nn import functional as F
from tests.exporters import models
from tests.helpers import assert_same, peer, values
from tests.op_table import ROWS
from tests.random_graphs import random_program

onnx, runtime = peer("onnx"), peer("onnxruntime")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def kinds_in(graph):
    inner = [kind for node in graph.node for x in node.attribute for kind in kinds_in(x.g)]
    return [node.op_type for node in graph.node] + inner


def assert_near(got, expected, tolerance, floor=None):
    assert got.shape == expected.shape
    if got.dtype.kind != "f":
        return np.testing.assert_array_equal(got, expected)
    np.testing.assert_allclose(got, expected, tolerance, tolerance if floor is None else floor)


class File:
    def __init__(self, f, args, path, **options):
        mg.export(f, tuple(map(as_argument, args)), path, **options)
        self.f, self.model = f, onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session, self.kinds = runtime.InferenceSession(path, settings), kinds_in(self.model.graph)

    def __call__(self, *args):
        given = zip(self.session.get_inputs(), mg.tree.leaves(args), strict=True)
        return self.session.run(None, {place.name: values(x) for place, x in given})

    def agrees(self, *args, tolerance=1e-5, floor=None):
        expected = mg.tree.leaves(self.f(*map(as_argument, args)))
        for got, wanted in zip(self(*args), map(values, expected), strict=True):
            assert got.dtype == wanted.dtype
            assert_near(got, wanted, tolerance, floor)
        return self


def as_argument(x):
    return mg.tensor(x, x.dtype) if isinstance(x, np.ndarray) else x


@pytest.fixture
def export(tmp_path):
    return lambda f, *args, **options: File(f, args, tmp_path / "model.onnx", **options)


@pytest.fixture
def refusal(tmp_path):
    def refuse(f, *args, **options):
        with pytest.raises(mg.JitError) as caught:
            mg.export(f, tuple(map(as_argument, args)), tmp_path / "model.onnx", **options)
        assert not list(tmp_path.iterdir())
        return str(caught.value)

    return refuse


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(onnx_files, "_LARGE_BATCH", 0)


# Models


@pytest.mark.parametrize("name", models.MODELS)
def test_every_layer_and_example_at_other_batch_sizes(name, export, quick_probes):
    f, inputs = models.build(name)
    file = export(f, *inputs, dynamic_batch=True)
    for rows in (1, 5):
        file.agrees(*models.build(name, rows)[1], tolerance=1e-4)
    assert "If" not in file.kinds  # one graph serves a single row too
    assert {x.shape[0] for x in file.session.get_inputs()} == {"batch"}
    assert {x.shape[0] for x in file.session.get_outputs() if x.shape} <= {"batch"}
    own = {"Conv1d": "Conv", "ConvTranspose2d": "ConvTranspose", "Transformer": "Attention", "Linear": "Gemm"}
    own |= {"cnn": "MaxPool", "char_gpt": "Attention", "gpt2": "LayerNormalization", "ode": "Loop", "LSTM": "Loop"}
    assert own.get(name, "Identity") in file.kinds


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d", "MaxPool2d", "TransformerDecoderLayer", "GELU"])
def test_layers_in_float64(name, export):
    model, inputs = models.build(name)
    inputs = [x.astype("float64") for x in inputs]
    export(model.astype("float64"), *inputs).agrees(*inputs, tolerance=1e-12)


@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        (lambda: nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2), bias=False), (2, 5, 6), "Conv"),
        (lambda: nn.ConvTranspose2d(4, 2, (2, 3), (3, 2), (0, 2), (2, 1), 2, dilation=2), (4, 3, 3), "ConvTranspose"),
        (lambda: nn.ConvTranspose1d(2, 3, 2, output_padding=1, dilation=2), (2, 2, 4), "MatMul"),
        (lambda: nn.MaxPool2d(3, 2, 1, (1, 2), ceil_mode=True, return_indices=True), (2, 6, 7), "MaxPool"),
        (lambda: nn.MaxPool1d(2), (2, 7), "MaxPool"),
        (lambda: nn.Sequential(nn.MaxPool2d((2, 3), (1, 3)), nn.MaxPool2d((1, 2), 1)), (1, 2, 5, 9), "MaxPool"),
        (lambda: nn.LayerNorm((3, 4)), (2, 3, 4), "LayerNormalization"),
    ],
)
def test_the_options_of_layers(make, shape, kind, export):
    assert kind in export(make(), x := normal(*shape)).agrees(x).kinds


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_attention_with_any_masks(leading, export):
    q, k, v = normal(*leading, 3, 4), normal(*leading, 5, 4), normal(*leading, 5, 2)
    allowed = (normal(*leading, 3, 5) > 0) & (np.arange(3)[:, None] != 1)  # one query sees nothing

    def f(q, k, v, allowed):
        attend = functools.partial(F.scaled_dot_product_attention, q, k, v)
        causal = attend(is_causal=True), F.scaled_dot_product_attention(k, q, q, is_causal=True)
        return (
            attend(scale=0.3),
            causal,
            attend(allowed),
            attend(allowed[..., :1, :], is_causal=True),
            attend(k[..., :1].mT),
            attend(mg.where(allowed, 0.0, np.finfo("float32").min)),  # here that query sees all keys equally
        )

    file = export(f, q, k, v, allowed).agrees(q, k, v, allowed)
    assert file.kinds.count("Attention") == 7 and "Softmax" not in file.kinds


@pytest.mark.parametrize(
    "options", [{}, {"ignore_index": 1, "reduction": "sum"}, {"label_smoothing": 0.2, "ignore_index": 0}]
)
def test_the_options_of_cross_entropy(options, export, quick_probes):
    def inputs(n):
        return normal(n, 2, 3), np.arange(2 * n).reshape(n, 2) % 3

    export(functools.partial(F.cross_entropy, axis=-1, **options), *inputs(2), dynamic_batch=True).agrees(*inputs(5))


def test_names_ties_and_an_old_opset(export):
    class Net(nn.Module):
        def __init__(self):
            self.first, self.second, self.unused = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
            self.second.weight = self.first.weight

        def forward(self, output, pair, gain):
            y = self.second(self.first(pair["a"])) * gain
            return {"y": y, "again": y, "given": output, "weight": self.first.weight, "count": mg.tensor(3)}

    args = mg.ones(1), {"a": mg.ones((1, 2)), "b": mg.zeros(3)}, 2.0
    file = export(Net(), *args).agrees(*args[:2], -0.5)
    assert [x.name for x in file.session.get_inputs()] == ["output", "pair.a", "pair.b", "gain"]
    assert sorted(x.name for x in file.model.graph.initializer if x.dims) == [
        "first.bias",
        "first.weight",
        "second.bias",
    ]
    assert [x.version for x in file.model.opset_import] == [18]


# Ops

REFUSED = {"cholesky", "cofactors", "det_sign", "eigh", "log_det", "matrix_exp", "pinv", "qr", "reflections", "solve"}
REFUSED |= {"inv", "matrix_exp_derivative", "rank", "solve_lower", "solve_upper", "fft", "rfft", "irfft"}
REFUSED |= {"svd", "erfinv", "lgamma", "polygamma", "positions", "random_bits", "fraction", "poisson"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.primitive)
def test_every_primitive_runs_or_is_refused_by_name(row, dtype, export, refusal):
    inputs = [x.astype(dtype) for x in row.inputs()]
    if row.primitive in REFUSED or (row.primitive, dtype) == ("det", "float64"):
        names = {"random_bits": "a random draw", "reflections": "'qr'"}
        assert names.get(row.primitive, f"'{row.primitive}'") in (message := refusal(row.function, *inputs))
        assert "op_table.py:" in message or "test_onnx.py:" in message
    else:
        (got,) = export(row.function, *inputs)(*inputs)
        assert_near(got, np.asarray(row.reference(*row.inputs())), 2e-5 if dtype == "float32" else 1e-9)


EDGES = [0.0, -0.0, 1e-30, 1e-9, -1e-5, 0.3, 0.5, -0.5, 0.999, 1, -1, 1.5, 2.5, -3, 7, 20, -50, 88, 1e10, -1e30]
EDGES += [math.inf, -math.inf, math.nan]
UNARY = "abs negative sign floor ceil round relu isfinite sqrt exp exp2 expm1 log log1p log2 log10 tanh sinh cosh "
UNARY += "arctan arcsin arccos arcsinh arccosh arctanh erf erfc sigmoid"
BINARY = "add subtract multiply maximum minimum floor_divide remainder equal not_equal less less_equal"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split(), "divide", "power", "hypot", "arctan2", "logaddexp"])
def test_floats_at_their_edges(name, dtype, export):
    x = np.array(EDGES, dtype)
    args = [x] if name in UNARY.split() else [x[:, None], x]
    floor = 1e-7 if dtype == "float32" and name in ("erf", "tanh") else 1e-37
    export(getattr(mg, name), *args).agrees(*args, tolerance=1e-5 if dtype == "float32" else 1e-12, floor=floor)


@pytest.mark.parametrize("dtype", ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))])
def test_integers_at_their_edges(dtype, export):
    top = 1 if dtype == "bool" else np.iinfo(dtype).max
    edges = 0, 1, 2, 7, -1, -7, top // 2, top // 2 + 3, top, top + 1
    x = np.array([n % 2**64 for n in edges], "uint64").astype(dtype)
    names = sorted(set(BINARY.split()) - ({"subtract", "floor_divide", "remainder"} if dtype == "bool" else set()))

    def f(a, b):
        out = {name: getattr(mg, name)(a, b) for name in names} | {"bits": (a & b, a | b, a ^ b, ~a)}
        out |= {"moves": (mg.where(a < b, a, b), mg.pad(b, 1), b.at[b.astype(bool).astype("int64")].set(b))}
        out |= {"totals": (b.cumsum(), (a * b).sum(0), (a + b).prod(1), b.cumprod(), a @ b[None], b.astype("float32"))}
        out |= {"order": (b.max(), b.min(), b.argmax(), b.argsort())} if dtype != "uint64" else {}
        if dtype != "bool":
            out["signs"] = -b, abs(b), b.sign(), b.relu(), b**3, a ** (b & 63), b >> 2
        return out

    export(f, x[:, None], x).agrees(x[:, None], x)


def test_nan_ties_and_masked_rows_in_reductions(export):
    x = np.array(
        [[1, np.nan, np.inf, 1, np.nan], [-np.inf] * 5, [2, 0, 2, -np.inf, 0], [np.nan, 3, 1, 3, 0]], "float32"
    )

    def f(x):
        orders = x.argsort(), mg.argsort(x, 0, descending=True), x.argmax(), x.argmax(1), x.argmin(0), mg.top_k(x, 2)
        return orders, x.max(1), x.min(0), F.softmax(x[1:]), F.log_softmax(x[1:]), x[:0].sum(0), x[:, :0] @ x[:0]

    export(f, x).agrees(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pools_keep_nan_and_infinities(dtype, export):
    x = normal(2, 2, 6, 6, dtype=dtype)
    x[0, 0, :2, :2], x[0, 1, 0, 0], x[0, 1, 3, 3], x[1, 0, 2, 2] = -np.inf, np.nan, np.nan, np.inf
    pools = [nn.MaxPool2d(2), nn.MaxPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(3), nn.AvgPool2d(2)]
    export(lambda x: [*(pool(x) for pool in pools), nn.MaxPool1d(2)(x[0])], x).agrees(x)


def test_a_long_sum_does_not_drift(export):
    x = np.full((1_000_000, 2), 0.3, "float32")
    for got in export(lambda x: (x.mean(0), x.cumsum(0)[-1] / len(x)), x[:2], dynamic_batch=True)(x):
        assert_near(got, x[0], 1e-6)


def test_slices_and_their_gradients(export):
    rng, x = np.random.default_rng(0), normal(4, 5, 3)
    ends, keys = [None, *range(-6, 7)], []
    for _ in range(60):
        items = [slice(*rng.choice(ends, 2), rng.choice([None, 2, 3, -1, -2])) for _ in range(2)]
        keys.append(tuple(rng.permutation(np.array([*items, rng.choice([None, ..., -1, 1])], object))))
    keys += [(0, 1, 2), ([3, -1, 0], slice(None), [1, 1, -3]), (slice(None), [[0, 0], [4, -5]])]
    export(lambda x: [(x[key], mg.grad(lambda x, key=key: x[key].square().sum())(x)) for key in keys], x).agrees(x)


def test_writes_and_views_of_weights(export):
    table = mg.tensor(normal(3, 4))
    column = table.T[::-2, 1]

    def f(x, rows):
        y = x * 2
        view = y.T[1:]
        y[:, ::2] = column
        y[rows, 1] = x[:, 3]
        y[0] += table[2]
        return view, y.at[rows].add(x)

    file = export(f, normal(3, 4), np.array([0, 2, 1]), dynamic_batch=True)
    file.agrees(normal(5, 4), np.array([4, -1, 2, 2, 0])).agrees(normal(1, 4), np.array([-1]))


@pytest.mark.parametrize("name", ["cnn", "LSTM", "TransformerEncoderLayer", "ConvTranspose2d"])
def test_gradients(name, export, quick_probes):
    f, inputs = models.build(name)
    slope = mg.grad(lambda x: mg.tree.leaves(f(x))[0].tanh().mean())
    export(slope, *inputs, dynamic_batch=True).agrees(*models.build(name, 3 if name == "cnn" else 5)[1])


def test_a_failed_check_is_an_error_even_if_nothing_reads_its_result(export):
    embedding = nn.Embedding(3, 2)
    for f in (
        embedding,
        lambda ids: (embedding(ids), ids > 0)[1],
        lambda ids: mg.scan(lambda c, i: (c, embedding(i)), 0, ids)[0],
    ):
        file = export(f, np.array([0, 1])).agrees(np.array([2, 0]))
        for bad in (-1, 3):
            with pytest.raises(Exception, match="a value is out of range|out of data bounds"):
                file(np.array([0, bad]))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed, export):
    program, make_inputs = random_program(seed, length=30)
    inputs = make_inputs()
    export(lambda *xs: (program(*xs[:-1], state := xs[-1] + 0), state), *inputs).agrees(*inputs, tolerance=1e-9)


# Loops


def test_scans(export):
    cell = nn.GRUCell(3, 2)

    def f(x):
        def iteration(h, row):
            inner = mg.fori_loop(0, 3, lambda i, total: total * 0.5 + row[:, i, None], h)
            return cell(row, inner), {"h": h, "top": row.argmax(1)}

        over_time = [
            mg.scan(iteration, mg.zeros((len(x), 2)), x.swapaxes(0, 1), reverse=back) for back in (False, True)
        ]
        over_rows = mg.scan(lambda total, row: (total + row, total), mg.zeros((4, 3)), x)
        return over_time, over_rows, mg.scan(iteration, x[:, 0, :2], x.swapaxes(0, 1)[:0]), mg.remat(cell)(x[:, 0])

    file = export(f, normal(2, 4, 3), dynamic_batch=True).agrees(normal(6, 4, 3)).agrees(normal(1, 4, 3))
    assert "Loop" in file.kinds


def test_while_loops_branches_and_their_gradients(export):
    def grow(x):
        return mg.while_loop(lambda x: x.sum() < 10, lambda x: x * 1.5 + x.sin().square(), x, max_steps=8)

    def f(x, n):
        chosen = mg.cond(n > 1, lambda: x[n] * x, lambda: -x)
        return grow(x), mg.grad(lambda x: grow(x).square().sum())(x), chosen, mg.fori_loop(0, n, lambda i, y: y + i, x)

    file = export(f, np.ones(3, "float32"), np.array(2))
    assert {"Loop", "If"} <= set(file.kinds)
    for value, n in ((1, 2), (20, 0), (0.5, -9)):  # includes no iterations, and an untaken branch that would fail
        file.agrees(np.full(3, value, "float32"), np.array(n))
    with pytest.raises(Exception, match="out of range at test_onnx.py"):
        file(np.zeros(3, "float32"), np.array(0))


# A free batch

FOLLOWED = {
    "mean": lambda x: x.mean(0) + x.var() + x.sum() / len(x) ** 2,
    "factors": lambda x: (x * (1 / len(x)), x / math.sqrt(len(x)), x + 0.1 * len(x), x * len(x) ** -0.5),
    "ranges": lambda x: (x[mg.arange(len(x)), mg.arange(len(x)) % 3], x[:, 0] * np.arange(1, 2 * len(x), 2)),
    "fills": lambda x: (mg.zeros((len(x), len(x))) + x @ x.T, mg.full((2 * len(x), 2), 3), np.ones(len(x)) @ x),
    "pairs": lambda x: (x[:, None] - x).reshape(-1, 3).square().mean(0),
    "slices": lambda x: (x[-1], x[::-1], x[:10], x[::2], x[len(x) - 1], mg.concatenate([x, x]), mg.sort(x, 0)),
    "a single row apart": lambda x: x * 2 if len(x) == 1 else x - x.mean(0),
    "a factor for a single row": lambda x: x / max(len(x) - 1, 1),
    "checks of shapes": lambda x: x.reshape(x.size // len(x), -1) if len(x) > 0 and x.shape[1] % 3 == 0 else x,
    "vmap": mg.vmap(lambda row: mg.grad(lambda r: (r * r.sum()).tanh().sum())(row)),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_follows_the_batch_size(name, export, quick_probes):
    file = export(FOLLOWED[name], normal(1, 3), dynamic_batch=True)
    for rows in (1, 2, 6, 300):
        file.agrees(normal(rows, 3), tolerance=1e-4)


def test_an_input_with_another_first_axis_keeps_it(export):
    file = export(lambda gain, x, w: gain * x @ w, 2.0, normal(2, 3), normal(3, 4), dynamic_batch=True)
    file.agrees(3.0, normal(5, 3), normal(3, 4))
    assert [x.shape for x in file.session.get_inputs()] == [[], ["batch", 3], [3, 4]]
    assert [x.shape for x in export(mg.sin, normal(2, 3)).session.get_inputs()] == [[2, 3]]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: mg.stack([row * 2 for row in x]), "ops change with the batch size"),
        (lambda x: x.sin() if len(x) > 1000 else x.cos(), "ops change with the batch size"),
        (lambda x: x * math.log(len(x)), "by no simple rule"),
        (lambda x: x / min(len(x), 512), r"it is 2.0 at 2, 3.0 at 3, 512.0 at 5120"),
        (lambda x: x[: len(x) // 2], "by no simple rule"),
        (lambda x: x * (len(x) % 2), "by no simple rule"),
        (lambda x: x[:8].mean(0), "by no simple rule"),
        (lambda x: x[:, 0] * np.cos(np.arange(len(x))), "by no simple rule"),
        (lambda x: x / min(len(x), 8192), "limits the batch size"),
        (lambda x: x * 2 if x.shape[0] == 7 else x * 3, "limits the batch size"),
        (lambda x: x * (len(x) % 7 == 0), "limits the batch size"),
        (lambda x: x * (1 + x.size // 100_000), "limits the batch size"),
        (lambda x: x * max(1 / len(x), 1e-5), "limits the batch size"),
        (lambda x: x / np.minimum(len(x), 9000), "limits the batch size"),
        (lambda x: x / np.clip(len(x), 1, 9000), "limits the batch size"),
        (lambda x: x * (1 + int(len(x) * 1e-5)), "limits the batch size"),
        (lambda x: x * math.ceil(len(x) / 8192), "limits the batch size"),
        (lambda x: x * (1 + round(len(x) / 20_000)), "limits the batch size"),
        (lambda x: x * np.ceil(len(x) / 8192), "limits the batch size"),
        (lambda x: x[:9000].mean(0), "limits the batch size"),
        (lambda x: x.T[..., -9000:].mean(1), "limits the batch size"),
    ],
)
def test_a_dependence_on_the_batch_size_is_never_baked_in(f, words, refusal):
    message = refusal(f, normal(4, 3), dynamic_batch=True)
    assert words in message and message.startswith(f"{__file__}:{f.__code__.co_firstlineno}:")


def test_a_function_that_needs_one_batch_size(refusal):
    assert "fails at 2 rows" in refusal(lambda x: x.reshape(4, 3), normal(4, 3), dynamic_batch=True)
    assert "squeeze()" in refusal(lambda x: x.squeeze(), normal(4, 3), dynamic_batch=True)
    assert "ops change" in refusal(list, normal(4, 3), dynamic_batch=True)


# Refusals


def test_refusals_name_the_cause_and_the_line(refusal):
    x, layer, opt = normal(2, 2), nn.Linear(2, 2), optim.SGDConfig().init()
    norm, dropout, exp = nn.BatchNorm1d(2), nn.Sequential(layer, nn.Dropout()), mg.custom_op(np.exp, None)
    before = layer.weight.copy()
    for f, words in {
        lambda x: mg.linalg.cholesky(x) + 1: "'cholesky'",
        lambda x: mg.scan(lambda c, row: (c + mg.lgamma(row), None), x[0], x): "'lgamma'",
        lambda x: exp(x): "the custom op 'exp'",
        lambda x: dropout(x): "a random draw",
        lambda x: norm(x): "a change to",
        lambda x: opt.step(0.1, layer, layer(x).sum().backward()) and x: "A training step exports to C",
        lambda x: x.astype("uint64").max(): "uint64",
        lambda x: x if x.sum() > 0 else -x: "reading a tensor's value",
    }.items():
        assert words in (message := refusal(f, x))
        assert message.startswith(f"{__file__}:{f.__code__.co_firstlineno}:"), message
    assert_same(layer.weight, before)
    assert "returns no tensor" in refusal(lambda x: None, x)
    net, inputs = models.with_a_numpy_op()
    assert "the custom op" in refusal(net, *inputs)


def test_what_no_result_needs_is_not_refused(export):
    export(lambda x: (mg.lgamma(x), x + 1)[1], x := normal(2)).agrees(x)


def test_a_refusal_leaves_an_earlier_file_and_the_package_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_text("earlier")
    monkeypatch.setattr(onnx_files, "_MOST_BYTES", 8)
    with pytest.raises(mg.JitError, match="GiB of weights"):
        mg.export(nn.Linear(2, 2), (mg.ones(2),), path)
    monkeypatch.setattr(onnx_files, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        mg.export(mg.sin, (mg.ones(2),), path)
    assert path.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 1


def test_a_model_on_a_gpu_gives_the_file_that_it_gives_on_the_cpu(gpu, tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 8)).eval()
    files = []
    for device in ("cpu", gpu):
        mg.export(model.to(device), (mg.ones((3, 2, 6), device=device),), tmp_path / "a.onnx", dynamic_batch=True)
        files.append((tmp_path / "a.onnx").read_bytes())
    assert files[0] == files[1]

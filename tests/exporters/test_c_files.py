"""Exported C, built into a program of its own, gives what Python gives."""

import copy
import re
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.portable.names import function_name
from minigrad.nn import functional as F
from tests.exporters.models import EXAMPLES, HOLDERS, LAYERS, build, with_a_numpy_op
from tests.exporters.programs import LANGUAGES, SANITIZED, Program, compile_with, exported
from tests.helpers import ROOT, assert_close, leaf
from tests.op_table import ROWS
from tests.transforms import random_loops

THROUGH_NUMPY = {"svd", "eigh", "qr", "reflections", "pinv", "rank", "matrix_exp", "matrix_exp_derivative"}
THROUGH_NUMPY |= {"fft", "rfft", "irfft"}


def assert_like_python(cases, folder, tolerance=1e-4, **options):
    """Check the C of `cases`, which maps names to functions and inputs. They share a file, since compiling is slow."""
    functions, args = [f for f, _ in cases.values()], tuple(inputs for _, inputs in cases.values())
    program = exported(lambda *args: [f(*inputs) for f, inputs in zip(functions, args)], args, folder, **options)
    outputs = iter(program(*args))
    for name, (f, inputs) in cases.items():
        for expected in mg.tree.leaves(f(*inputs)):
            got, expected = next(outputs), expected.numpy()
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got, expected, err_msg=name)
    assert next(outputs, None) is None


def assert_no_warning(source):
    for compiler in LANGUAGES:
        compile_with(compiler, "-fsyntax-only", source)
    compile_with("gcc", "-fsyntax-only", "-march=native", source)  # vectors and FMA take other branches of the macros


def test_the_table_has_every_layer():
    assert {name for name in nn.__all__ if isinstance(getattr(nn, name), type)} == {*LAYERS, *HOLDERS}


def test_the_table_has_every_example():
    like_the_digits = {"distributed", "multi_device", "optimizers", "ship", "test_student_code"}
    no_module, refused = {"linear_regression", "nuts", "scalar_graph"}, {"custom", "neural_operator"}
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*EXAMPLES, *like_the_digits, *no_module, *refused}


@pytest.mark.slow
def test_every_layer(tmp_path):
    cases = {name: build(name) for name in LAYERS}
    # mg.jit has special kernels for this convolution, which an exported file must not use.
    wide = nn.Conv2d(8, 16, 3, padding=1)
    cases["wide"] = mg.value_and_grad(lambda x: F.gelu(wide(x)).sum()), [mg.random.normal((2, 8, 5, 5))]
    assert_like_python(cases, tmp_path)
    assert_no_warning(tmp_path / "model.c")


@pytest.mark.slow
def test_every_examples_model(tmp_path):
    assert_like_python({name: build(name) for name in EXAMPLES}, tmp_path, compiler="clang")


@pytest.mark.slow
def test_every_op_that_has_c(tmp_path):
    cases = {
        f"{row.primitive} {i}": (row.function, [mg.tensor(x, "float32" if i % 2 else "float64") for x in row.inputs()])
        for i, row in enumerate(ROWS)
        if row.primitive not in THROUGH_NUMPY and row.primitive != "gamma_quantile"  # its row calls NumPy
    }
    assert_like_python(cases, tmp_path, compiler="clang++")
    assert_no_warning(tmp_path / "model.c")


def test_integers_wrap_and_every_type_comes_and_goes(tmp_path):
    def arithmetic(x):
        return x + x, x * x, -x, abs(x), x[::-1] - x, x // x[::-1], x % 7, x.cumsum(), x.prod(), x[None] @ x, x >= 0

    def ends(name):
        return mg.tensor(np.array([np.iinfo(name).min, np.iinfo(name).max, 3, np.iinfo(name).max - 1], name))

    fixed = [ends("int64"), ends("uint64"), mg.tensor([np.nan, -np.inf, 1e-45, -0.0, 3.4028235e38]), mg.zeros((0, 2))]
    cases = {name: (arithmetic, [ends(name)]) for name in ("int8", "int32", "int64", "uint16", "uint64")}
    cases["bool"] = lambda a, unused: (~a, a.sum(), a[None] @ a, a), [mg.tensor([True, False]), mg.ones(2)]
    cases["constants"] = lambda: fixed, []
    cases["long sort"] = mg.argsort, [mg.random.normal(5000)]
    cases["large solve"] = lambda a: mg.linalg.solve(a + 9 * mg.eye(30), a[0]), [mg.random.normal((30, 30))]
    assert_like_python(cases, tmp_path, 1e-5)
    assert_no_warning(tmp_path / "model.c")
    assert "1e-45f, -0.0f, 3.4028235e+38f" in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ["-O2", "-march=native"]),
        pytest.param("clang++", ["-O2"], marks=pytest.mark.slow),
        pytest.param("gcc", ["-O0", "-U__SSE2__", *SANITIZED], marks=pytest.mark.slow, id="no vectors"),
    ],
)
def test_products_of_awkward_sizes_and_layouts(compiler, flags, tmp_path):
    def products(a, b):
        return a @ b, a.T.copy().T[::-1] @ b.T.copy().T

    sizes = [(1, 40, 150), (6, 257, 33), (2, 4200, 9), (5, 3, 15), (3, 0, 2)]
    cases = {str(size): (products, [mg.random.normal(size[:2]), mg.random.normal(size[1:]) / 9]) for size in sizes}
    cases["stacks of doubles"] = mg.matmul, [mg.random.normal(s, dtype="float64") for s in ((2, 1, 3, 17), (3, 17, 19))]
    assert_like_python(cases, tmp_path, compiler=compiler, flags=flags)


def test_loops_and_branches_stay_loops(tmp_path):
    cell = nn.GRUCell(3, 5)

    def f(xs, limit):
        h, hs = mg.scan(lambda h, x: (cell(x, h),) * 2, mg.zeros((2, 5)), xs, reverse=True)
        count, size = mg.while_loop(lambda c: c[1] < limit, lambda c: (c[0] + 1, c[1] * 2), (0, h.abs().sum()))
        table = mg.fori_loop(0, 9, lambda i, t: t.at[i].set(t[i - 1] + hs[i, 0].sum()), mg.zeros((9, 8)))
        return hs, count, mg.cond(count > 5, lambda: size, lambda: -size), table, hs.sum().backward()[cell.weight_hh]

    xs = mg.random.normal((300, 2, 3))
    program = exported(f, (xs, 9.0), tmp_path)
    for limit in (9.0, 5000.0):
        for got, expected in zip(program(xs * 0.5, limit), f(xs * 0.5, limit), strict=True):
            np.testing.assert_allclose(got, np.asarray(mg.tensor(expected).detach()), 1e-4, 1e-4)
    assert len((tmp_path / "model.c").read_text().splitlines()) < 2000
    assert_no_warning(tmp_path / "model.c")


@pytest.mark.slow
def test_nested_loops_with_effects(tmp_path):
    program = random_loops.Program(5, mg)
    program.schedule, args = 0.05, tuple(map(leaf, program.inputs))
    f = random_loops.derivatives(program)
    for _, outputs in exported(mg.jit(f, frozen=True), args, tmp_path, flags=["-O0"]).run([args, args]):
        for got, expected in zip(outputs, f(*args), strict=True):
            assert_close(got, expected, 1e-8)


def trainer():
    model = nn.Sequential(
        nn.Linear(9, 20, bias=False), nn.BatchNorm1d(20), nn.Tanh(), nn.Dropout(0.2), nn.Linear(20, 4)
    )
    opt = optim.AdamWConfig(grad_clipping=optim.GradientClippingConfig.global_norm(0.5)).init()

    def step(x, y, lr):
        loss = F.cross_entropy(model(x), y)
        opt.step(lr, model, loss.backward())
        return loss, model[4].weight, model[1].running_var

    return step, model, opt


def batches(count):
    xs = np.random.default_rng(0).normal(size=(count, 16, 9)).astype("float32")
    return [(x, x[:, :4].argmax(1), 0.02 / (1 + i / 30)) for i, x in enumerate(xs)]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_training_step_follows_python_for_100_steps(earlier, tmp_path):
    (step, model, opt), calls = trainer(), batches(100)
    for call in calls[:earlier]:
        step(*call)
    before = copy.deepcopy(model.state_dict())
    program = exported(mg.jit(step) if earlier else step, calls[0], tmp_path)
    assert opt.step_count == earlier
    assert all((before[name] == x).all() for name, x in model.state_dict().items())
    assert "const float *in_x, const int64_t *in_y, const double *in_lr" in (tmp_path / "model.h").read_text()

    x, y, lr = calls[0]
    bad = [(x, y + 3, lr), (x, y, -lr), (x * np.nan, y, lr)]  # none of these calls may change the state
    results = program.run([*calls[:50], *bad, *calls[50:]])
    statuses = [status for status, _ in results[50:53]]
    for (status, outputs), call in zip(results[:50] + results[53:], calls, strict=True):
        assert status == 0
        for got, expected in zip(outputs, step(*call), strict=True):
            np.testing.assert_allclose(got, expected.numpy(), 1e-4, 1e-4)
    assert results[-1][1][0] < results[0][1][0] / 2

    notes = " ".join((tmp_path / "model.h").read_text().replace("*", "").split())
    for status, words in zip(statuses, ["label", "lr must be", "clip"]):
        assert words in re.search(rf" {status} [^\"]*test_c_files.py:\d+[^\"]*\"([^\"]*)", notes)[1].lower()
    assert_no_warning(tmp_path / "model.c")


class Pair(NamedTuple):
    first: mg.Tensor
    second: mg.Tensor


def test_any_name_becomes_a_safe_identifier(tmp_path):
    odd = ["*/ #error", "/*", "??/", "a b", "a-b", "é\n", "再び", "int", "\\", ""]
    layers = nn.ModuleDict({f"{name}x": nn.Linear(2, 2) for name in odd})

    def f(char, new):
        outputs = {name: layer(char[name[:-1]]) for name, layer in layers.items()}
        return outputs, Pair(new, new), 7

    args = {name: mg.random.normal(2) for name in odd}, mg.ones(1)
    mg.export(f, args, source := tmp_path / "2nd try (é).c")
    assert re.search(r"int model_2nd_try_e\(.*in_char_a_b, .*in_char_a_b_2, .*out_1_second", source.read_text())
    for got, expected in zip(Program(source, "g++", ["-O0"])(*args), mg.tree.leaves(f(*args)), strict=True):
        np.testing.assert_allclose(got, np.asarray(mg.tensor(expected).detach()), 1e-5)
    assert str(tmp_path.parent) not in source.read_text()
    assert "tests/exporters" not in source.read_text() + source.with_suffix(".h").read_text()


def test_the_function_has_the_files_name_unless_c_has_taken_it():
    free = ["step", "train", "predict", "MLP", "x", "digits_v2", "total"]
    assert list(map(function_name, free)) == free
    taken = ["main", "exp", "tanhf", "int", "class", "time", "NAN", "y1", "memcpy", "int8_t", "random", "INT_MAX"]
    assert list(map(function_name, taken)) == [f"{name}_model" for name in taken]
    assert list(map(function_name, ["再び", "mg_loop_0", "_Exit"])) == ["model", "model_mg_loop_0", "Exit"]


def test_two_files_link_into_a_cpp_program_and_need_only_libm(tmp_path):
    mg.export(nn.Softmax(0), (mg.ones(2),), tmp_path / "first.c")
    mg.export(mg.sin, (mg.ones(2),), tmp_path / "second.c")
    (main := tmp_path / "main.cpp").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main() { float x[2] = {1, 1}, y[2]; return first(x, y) || second(y, x) || int(1000 * x[1]) != 479; }\n"
    )
    compile_with("gcc", "-c", tmp_path / "first.c", "-o", tmp_path / "first.o")
    compile_with("g++", main, tmp_path / "second.c", "-xnone", tmp_path / "first.o", "-o", tmp_path / "main")
    subprocess.run([tmp_path / "main"], check=True)
    assert set(re.findall(r"#include <(.*)>", (tmp_path / "first.c").read_text())) <= {
        f"{name}.h" for name in ("math", "stdbool", "stdint", "string")
    }
    with pytest.raises(AssertionError, match="without fast math"):
        compile_with("gcc", "-fsyntax-only", "-ffast-math", tmp_path / "first.c")


def test_an_op_of_numpys_is_refused_with_its_line_and_old_files_stay(tmp_path):
    for name in ("model.c", "model.h"):
        (tmp_path / name).write_text("old")
    with pytest.raises(mg.JitError, match=r"custom.py:\d+: mg.export cannot write bump_forward as C"):
        mg.export(*with_a_numpy_op(), tmp_path / "model.c")
    with pytest.raises(mg.JitError, match=r"test_c_files.py:\d+: mg.export cannot write svd as C"):
        mg.export(
            lambda x: mg.scan(lambda c, _: (mg.linalg.svd(c).U, None), x, length=2), (mg.eye(2),), tmp_path / "a.c"
        )
    with pytest.raises(ValueError, match="only for .onnx"):
        mg.export(mg.sin, (mg.ones(2),), tmp_path / "model.c", dynamic_batch=True)
    (tmp_path / "folder.h").mkdir()
    with pytest.raises(IsADirectoryError):
        mg.export(mg.sin, (mg.ones(2),), tmp_path / "folder.c")
    assert {path.name: path.is_dir() or path.read_text() for path in tmp_path.iterdir()} == {
        "model.c": "old",
        "model.h": "old",
        "folder.h": True,
    }


def test_a_module_in_training_mode_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="training mode"):
        mg.export(nn.Dropout(), (mg.ones(2),), tmp_path / "model.c")


def test_a_header_is_replaced_only_if_an_export_wrote_it(tmp_path):
    for _ in range(2):
        mg.export(nn.Linear(2, 2), (mg.ones(2),), tmp_path / "model.c")
    (tmp_path / "net.h").write_text("int net_open(void);\n")
    with pytest.raises(FileExistsError, match="net.h.*did not write"):
        mg.export(nn.Linear(2, 2), (mg.ones(2),), tmp_path / "net.c")
    assert (tmp_path / "net.h").read_text() == "int net_open(void);\n"
    assert not (tmp_path / "net.c").exists()

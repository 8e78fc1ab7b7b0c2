"""The generated C with other compilers, for other processors, and under the sanitizers."""

import os
import re
import subprocess

import pytest

import minigrad as mg
from minigrad import optim
from minigrad.compiler import compilers, toolchain
from minigrad.compiler.c_text import handwritten
from minigrad.nn import functional as F
from tests.compiler.test_bodies import kalman_like_cost
from tests.compiler.test_direct_kernels import compare_one_of_each
from tests.compiler.training import NETWORKS, cut_finely, train
from tests.helpers import assert_close, program_path, python, sanitizer_environment
from tests.random_graphs import random_program
from tests.transforms.test_loops import assert_like_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
def test_other_compilers_and_targets_give_the_same_numbers(monkeypatch, compiler, flags):
    program_path(compiler)
    if flags and (os.uname().machine != "x86_64" or "avx2" not in toolchain._processor()):
        pytest.skip(f"{flags} cannot run here")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    for seed in (3, 4):
        program, make_inputs = random_program(seed)
        for got, expected in zip(mg.jit(program)(*make_inputs()), program(*make_inputs())):
            assert_close(got, expected, 1e-9)
    assert_like_python(2, mg.jit)
    compare_one_of_each()
    for name in ("images", "attention"):
        for got, expected in zip(train(name, mg.jit, "float32"), train(name, lambda f: f, "float32")):
            assert_close(got, expected, 1e-4)


@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
def test_the_kernels_for_any_shape_are_right_with_other_compilers_and_targets(compiler, flags):
    program_path(compiler)
    if flags and (os.uname().machine != "x86_64" or "avx2" not in toolchain._processor()):
        pytest.skip(f"{flags} cannot run here")
    # Eager mode keeps its kernels for as long as the process lasts, so this needs a process of its own.
    script = "from tests.eager.large_ops import check_one_of_each; check_one_of_each(); print('done')"
    done = python("-W", "error", "-c", script, CC=compiler, MINIGRAD_CFLAGS=flags)
    assert (done.stdout, done.stderr) == ("done\n", "")


@pytest.mark.parametrize(
    ("compiler", "target"), [("aarch64-linux-gnu-gcc", "-march=armv8-a"), ("gcc", "-march=icelake-server")]
)
def test_the_c_cross_compiles(monkeypatch, tmp_path, compiler, target):
    program_path(compiler)
    if compiler == "gcc" and os.uname().machine != "x86_64":
        pytest.skip("this gcc is not for x86-64")
    cut_finely(monkeypatch, threads=2)
    sources = [handwritten("cpu/pool.c")]
    train("attention", lambda f: lambda *args: sources.append(mg.jit(f).source(*args)), "float32")
    loops = mg.jit(mg.grad(kalman_like_cost)).source(*[mg.ones((2, 2), "float64")] * 2)
    for source in (*sources[:2], loops):
        command = [
            compiler,
            *compilers.FLAGS.split(),
            target,
            "-Wall",
            "-Werror",
            "-Wno-unused",
            "-shared",
            "-x",
            "c",
            "-",
        ]
        done = subprocess.run([*command, "-o", tmp_path / "step.so"], input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:2000]


def use_for_x86(monkeypatch, compiler):
    """Select this compiler, or skip the test if the compiler is missing or the machine is not x86-64."""
    program_path(compiler)
    if os.uname().machine != "x86_64":
        pytest.skip(f"this {compiler} is not for x86-64")
    monkeypatch.setenv("CC", compiler)


def avx2_assembly(source):
    """Return the assembly that the source compiles to, for a processor with AVX2."""
    command = [*compilers.find().command, "-march=haswell", "-S", "-o", "-", "-x", "c", "-"]
    return subprocess.check_output(command, input=source, text=True)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("layer", ["product", "convolution"])
def test_the_micro_kernel_keeps_its_sums_in_registers(monkeypatch, compiler, layer):
    use_for_x86(monkeypatch, compiler)
    if layer == "product":
        source = mg.jit(lambda a, b: a @ b @ b.T).source(mg.ones((28, 512)), mg.ones((512, 400)))
    else:
        source = mg.jit(F.conv2d).source(mg.ones((1, 16, 16, 16)), mg.ones((32, 16, 5, 5)))
    assembly = avx2_assembly(source)
    basic_blocks = [text for text in re.split(r"\n(?:\.L\w+:|\tj\w+)", assembly) if "vfmadd" in text]
    # For each basic block that stores no vector, find the registers that it adds products to.
    sums = [
        set(re.findall(r"vfmadd\w+\s.*(%ymm\d+)", text))
        for text in basic_blocks
        if not re.search(r"ymm\d+, \S*\(", text)
    ]
    assert max(map(len, sums), default=0) >= 11, "no loop adds to a tile's vectors without storing them"


def test_gcc_vectorises_the_usual_layers_losses_and_update_rules(monkeypatch):
    use_for_x86(monkeypatch, "gcc")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    target = mg.full((32, 64), 0.5)
    layers = [F.elu, F.gelu, F.glu, F.hardswish, F.logsigmoid, F.silu, F.softplus, lambda x: abs(x) ** 1.5]
    layers += [lambda x: F.dropout(x, 0.1), lambda x: x * mg.random.normal(x.shape), F.normalize]
    layers += [lambda x: F.kl_div(x, target, reduction="sum"), lambda x: F.binary_cross_entropy_with_logits(x, target)]
    optimizers = [
        optim.AdamWConfig(),
        optim.RAdamConfig(),
        optim.RMSPropConfig(),
        optim.LionConfig(),
        optim.NAdamConfig(),
    ]
    parts = [(f, mg.ones((32, 64), requires_grad=True), optimizers[i % 5].init()) for i, f in enumerate(layers)]

    def step(lr):
        for f, x, opt in parts:
            opt.step(lr, [x], (f(x) ** 2).sum().backward())

    source = mg.jit(step).source(0.1)
    assembly = avx2_assembly(source)
    loops = re.findall(r"/\* (.*) over \(32, \d+\) \*/\nMG_KERNEL void (loop_\d+)", source)
    assert len(loops) >= len(layers)
    for ops, name in loops:
        code = re.search(rf"(?ms)^{name}\b[\w.]*:.*?cfi_endproc", assembly)[0]
        assert "multiply" not in ops or re.search(r"vmulp[sd]\s.*ymm", code), ops


SANITIZED = """
import pytest, minigrad as mg
from tests.compiler.training import NETWORKS, cut_finely, train
from tests.random_graphs import random_program
from tests.capture.test_for_each import Training
from tests.compiler.test_direct_kernels import compare_one_of_each
from tests.compiler.test_inner_indices import compare_some
from tests.eager.large_ops import check_one_of_each
from tests.helpers import leaf
from tests.transforms.random_loops import Program, derivatives
cut_finely(pytest.MonkeyPatch(), threads=2)
for name in NETWORKS:
    train(name, mg.jit, "float32")
for seed in (0, 1):
    program, make_inputs = random_program(seed)
    mg.jit(program)(*make_inputs())
for seed in (1, 2, 16):
    loops = Program(seed, mg)
    mg.jit(derivatives(loops))(*map(leaf, loops.inputs))
compare_one_of_each()
compare_some(0)
check_one_of_each()
run = Training()
run.step.for_each(run.loader)
print(len(NETWORKS))
"""


def test_the_c_is_clean_under_the_address_and_undefined_behaviour_sanitizers():
    done = python("-W", "error", "-c", SANITIZED, **sanitizer_environment())
    assert (done.stdout, done.stderr) == (f"{len(NETWORKS)}\n", "")

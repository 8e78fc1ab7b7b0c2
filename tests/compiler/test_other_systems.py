"""The generated C compiles for Windows, macOS and Arm. `make extras` runs this, and Zig is the cross-compiler."""

import subprocess
import sys

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import compilers
from minigrad.compiler.c_text import handwritten
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import make_program
from minigrad.eager.tiles import DRIVER_SOURCE
from minigrad.nn import functional as F
from tests.compiler.test_bodies import kalman_like_cost
from tests.compiler.training import cut_finely, train
from tests.exporters.models import build
from tests.exporters.programs import STRICT
from tests.exporters.test_c_files import batches, trainer
from tests.helpers import ROOT, traced
from tests.transforms.test_uneven_loops import power, powers

pytest.importorskip("ziglang")
pytestmark = pytest.mark.slow

TARGETS = ["x86_64-windows -march=haswell", "aarch64-windows", "aarch64-macos", "x86_64-macos", "aarch64-linux-musl"]


@pytest.fixture(scope="module")
def sources():
    """Return some C sources, by name, which between them include every handwritten header."""
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        cut_finely(patch, threads=2)
        train("dense", lambda f: lambda *args: steps or steps.append(mg.jit(f).source(*args)), "float32")
    loops = traced(lambda: [mg.grad(kalman_like_cost)(*[mg.ones((2, 2), "float64")] * 2)])
    timed = make_program(*lower(*loops), is_timed=True).source
    wide, depthwise = nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16)
    layers = mg.grad(lambda x: F.scaled_dot_product_attention(*[depthwise(wide(x))] * 3, is_causal=True).sum())
    direct = mg.jit(layers).source(mg.ones((2, 16, 20, 20)))
    found = {"pool": handwritten("cpu/pool.c"), "step": steps[0], "timed": timed, "direct": direct}
    found["bridge"] = handwritten("cpu/bridge.c")
    found["tiles"] = DRIVER_SOURCE
    found["factorisations"] = mg.jit(factorise).source(mg.eye(30))
    found["fourier"] = mg.jit(lambda *xs: list(map(mg.fft.rfft, xs))).source(mg.ones(6), mg.ones(256, "float64"))
    found["maths"] = mg.jit(lambda *xs: list(map(apply_maths, xs))).source(mg.ones(99), mg.ones(99, "float64"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        found["workers"] = mg.jit(mg.vmap(power)).source(*powers(5000))
    for header in [*ROOT.glob("minigrad/compiler/cpu/*.h"), *ROOT.glob("minigrad/compiler/functions/*.h")]:
        assert any(header.read_text(encoding="utf-8").strip() in source for source in found.values()), header.name
    return found


def factorise(a):
    return mg.linalg.inv(a), mg.linalg.qr(a), mg.linalg.matrix_exp(a)


def apply_maths(x):
    """Use a function from each header in `cpu/maths/`."""
    return mg.log10(x), mg.tan(x), mg.sinh(x), mg.erfc(x), mg.lgamma(x), x % 3


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    (step, _, _), (layer, words) = trainer(), build("TransformerEncoderLayer")
    path = tmp_path_factory.mktemp("exported") / "model.c"
    mg.export(lambda batch, words: (step(*batch), layer(*words)), (batches(1)[0], words), path)
    return path


def cross_compile(source, target, flags):
    result = source.with_suffix(".o")
    command = [sys.executable, "-m", "ziglang", "cc", *flags, "-g0", "-target", *target.split(), "-c", source]
    done = subprocess.run([*command, "-o", result], capture_output=True, text=True)
    assert done.returncode == 0 and result.stat().st_size, done.stderr[:2000]


@pytest.mark.parametrize("target", TARGETS)
def test_the_c_compiles_with_no_warning(sources, tmp_path, target):
    for name, source in sources.items():
        (path := tmp_path / f"{name}.c").write_text(source, encoding="utf-8")
        cross_compile(path, target, [*compilers.FLAGS.split(), "-Wall", "-Werror", "-Wno-unused"])


@pytest.mark.parametrize("target", [*TARGETS, "thumb-linux-musleabi -mcpu=cortex_m4", "wasm32-wasi"])
def test_exported_c_compiles_with_no_warning(exported, target):
    cross_compile(exported, target, ["-std=c99", "-O1", *STRICT])

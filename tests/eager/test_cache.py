"""When eager mode compiles, what it says meanwhile, and that none of this changes a number."""

import gc
import sys
import tracemalloc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.eager import cache, notices
from minigrad.eager.layers import VECTORS_IN_A_TILE
from minigrad.eager.recurrence import SEQUENCES_IN_A_TILE
from tests.helpers import assert_close, assert_same, python


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", OrderedDict())


TRAINING = """
import hashlib, minigrad as mg
from minigrad import nn, optim
mg.seed(0)
body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2))
model, opt = [body, nn.GRU(64, 80, batch_first=True)], optim.AdamConfig().init()
for _ in range(3):
    loss = model[1](body(mg.random.normal((37, 3, 18, 18))))[0].square().mean()
    opt.step(0.01, model, loss.backward())
print(hashlib.sha256(b"".join(p.numpy().tobytes() for part in model for p in part.parameters())).hexdigest())
"""


@pytest.mark.slow
def test_a_run_repeats_bit_for_bit_whatever_the_cache_holds_and_with_any_number_of_threads(tmp_path):
    runs = [python("-W", "error", "-c", TRAINING, MINIGRAD_CACHE_DIR=tmp_path, OMP_NUM_THREADS=n) for n in (2, 2, 1, 5)]
    assert len({(done.stdout, done.stderr) for done in runs}) == 1 and not runs[0].stderr
    assert len(list(tmp_path.glob("*.mglib"))) > 10


@pytest.mark.slow
def test_changing_sizes_compile_a_bounded_number_of_times_and_keep_no_memory():
    linear, lstm, rng = nn.Linear(128, 130), nn.LSTM(3, 64), np.random.default_rng(0)

    def steps(count):
        for rows, length, batch in rng.integers([64, 5, 1], [900, 60, 40], (count, 3)):
            linear(mg.ones((rows, 128))).tanh().sum().backward()
            lstm(mg.ones((length, batch, 3)))[0].sum().backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    steps(200)
    tracemalloc.start()
    try:
        growth = -steps(50) + steps(200)
    finally:
        tracemalloc.stop()
    for_any_shape = 4  # tanh, its derivative, the sum and a copy
    assert len(cache._kernels) <= 2 * len(VECTORS_IN_A_TILE) + len(SEQUENCES_IN_A_TILE) + for_any_shape
    assert growth < 300_000


def test_making_tensors_and_layers_compiles_nothing():
    made = cache.count_made()
    mg.ones((700, 700)), mg.tensor(np.ones((700, 700)), "float32"), nn.Linear(700, 700), nn.Embedding(700, 700)
    assert cache.count_made() == made


def test_the_cache_is_bounded_and_a_tape_outlives_its_kernels(monkeypatch):
    monkeypatch.setattr(cache, "MOST_KERNELS", 1)
    x = mg.zeros(40_000, requires_grad=True)
    assert_close(nn.GELU()(x).sum().backward()[x], np.full(40_000, 0.5), 1e-6)
    assert len(cache._kernels) == 1


def test_threads_share_a_kernel():
    def slope(value):
        x = mg.full(100_000, value, requires_grad=True)
        return x.exp().sum().backward()[x]

    with ThreadPoolExecutor(4) as pool:
        for value, grad in enumerate(pool.map(slope, map(float, range(8)))):
            assert_close(grad, np.full(100_000, np.exp(value)), 1e-6)


def test_a_terminal_is_told_of_a_long_wait(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(notices, "_seconds_compiling", 2 * notices.QUIET_SECONDS)
    for _ in range(2):
        nn.GELU()(mg.zeros(40_000))
    said = capsys.readouterr().err
    assert said.count("minigrad: compiling gelu") == 1 and said.endswith(" \r")


@pytest.mark.needs_no_compiler
@pytest.mark.parametrize("compiler", ["no-such-compiler", "true"])
def test_with_no_compiler_numpy_does_the_work_and_a_compiler_is_suggested_once(compiler, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(notices, "_has_suggested_a_compiler", False)
    layer, x = nn.LayerNorm(100), mg.random.normal((400, 100))
    expected = (x - x.mean(1, keepdims=True)) / (x.var(1, keepdims=True) + 1e-5).sqrt()
    assert_close(layer(x), expected, 1e-5)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(notices, "SECONDS_WORTH_A_COMPILER", 1e-9)
    monkeypatch.setattr(notices, "LONGEST_GAP", 1e9)
    for _ in range(3):
        assert_same(layer(x), layer(x))
    assert capsys.readouterr().err.count("Set CC to") == 1

"""What must hold in a browser, where there is no compiler, there are no threads, and NumPy's indices have 32 bits.

`make test-browser` runs this file in Pyodide. Elsewhere it runs with the browser's limits imitated.
"""

import platform
import subprocess
import sys
import threading
from collections import OrderedDict

import numpy as np
import pytest

import minigrad as mg
from minigrad import __main__ as self_check
from minigrad import nn, optim, parallel
from minigrad.compiler import compilers
from minigrad.eager import cache
from minigrad.nn import functional as F
from tests.helpers import assert_close

pytestmark = pytest.mark.needs_no_compiler


@pytest.fixture(autouse=True)
def _as_in_a_browser(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A browser has no threads and no processes.")

    platform.platform(terse=True)  # outside a browser this starts a process, and keeps the answer for the self-check
    for name, module in list(sys.modules.items()):
        if name.startswith("minigrad") and "IN_A_BROWSER" in vars(module):
            monkeypatch.setattr(module, "IN_A_BROWSER", True)
    monkeypatch.setattr(compilers, "_find", compilers._find.__wrapped__)
    monkeypatch.setattr(cache, "_kernels", OrderedDict())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"check": True}, {"frozen": True}], ids=str)
def test_jit_falls_back_quietly(options, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    w, opt = mg.tensor(1.0, requires_grad=True), optim.SGDConfig().init()

    @mg.jit(**options)
    def step(x):
        loss = (w * x).sum()
        opt.step(0.5, [w], loss.backward())
        return loss

    assert [step(mg.ones(1)).item() for _ in range(4)] == [1, 0.5, 0, -0.5]
    assert step.for_each(mg.data.DataLoader(np.ones(2, "float32"), batch_size=1)).tolist() == [-1, -1.5]
    assert "browser" in str(step.report()) and "segment_0" in step.source()
    assert capsys.readouterr() == ("", "")


def test_the_updates_in_place_fall_back_quietly():
    w = mg.ones(3)
    optim.sgd_update(w, mg.ones(3), 0.25)
    assert w.tolist() == [0.75] * 3


def test_replicas_take_turns():
    model = nn.Linear(1, 1, bias=False)
    replicas = parallel.Replicas(model, ["cpu:0", "cpu:1"])
    grads = replicas.run(lambda replica, x: replica(x).mean().backward(), mg.tensor([[1.0], [2.0], [9.0]]))
    assert_close(mg.GradAdaptor(grads).remove(model.weight)[0], [[4.0]])


def test_a_drawing_needs_no_graphviz():
    drawing = mg.draw(mg.tensor(1.0, requires_grad=True) * 2)
    assert ">multiply</text>" in drawing._repr_svg_() and "digraph" in drawing


def test_the_self_check_passes(capsys):
    assert self_check.main() == 0
    assert "a browser has none" in capsys.readouterr().out


def test_indices_and_pythons_ints_have_64_bits():
    x = mg.tensor([[[3.0, 1.0, 1.0, 2.0]]])
    made = [mg.tensor(1), mg.tensor([[1]]), mg.arange(2), mg.full(2, 1), mg.jit(lambda n: mg.asarray(n))(3)]
    indices = [x.argmax(), x.argmin(-1), x.argsort(), mg.top_k(x, 1).indices, mg.nonzero(x)[0], *mg.unique_all(x)[1:]]
    indices += [mg.searchsorted(x[0, 0, 1:], 2), F.max_pool1d(x, 2, return_indices=True)[1]]
    indices += [F.adaptive_max_pool2d(x[None], (1, 3), return_indices=True)[1], mg.random.permutation(3)]
    counts = [(x > 1).sum(), mg.count_nonzero(x), mg.bincount([1]), mg.cumsum(x > 1)]
    batches = [*next(iter(mg.data.DataLoader([1, 2], batch_size=2))), mg.data.pad_sequence([[1], [2, 3]])]
    for number, each in enumerate(made + indices + counts + batches):
        assert each.dtype == mg.int64, number
    assert (mg.tensor(2**20) * 2**20).item() == 2**40


def test_large_arrays_are_indexed():
    rows = np.arange(20_000)
    scores = mg.tensor(np.eye(10, dtype="float32")[rows % 10] * 100)
    labels = scores.argmax(1)
    assert labels.tolist() == (rows % 10).tolist() == mg.random.categorical(logits=scores).tolist()
    assert F.cross_entropy(scores, labels, mg.ones(10)).item() == 0
    assert mg.grad(lambda table: table[labels].sum())(mg.zeros(10)).tolist() == [2000] * 10

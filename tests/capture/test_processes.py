"""Threads, forks, `wait=False`, and what a long run leaves behind."""

import gc
import os
import sys
import threading
import time

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import code_cache, toolchain
from minigrad.compiler.in_place_writes import merge_overwrites
from minigrad.compiler.simplify import drop_unused
from tests.helpers import assert_close, ops_of, python, python_runs

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_no_call_waits_for_the_compiler(monkeypatch):
    may_compile, compile_ = threading.Event(), toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda *args, **kwargs: may_compile.wait(60) and compile_(*args, **kwargs))
    w, opt = mg.zeros(1, requires_grad=True), optim.SGDConfig().init()
    step = mg.jit(lambda x: opt.step(1.0, [w], (-w * x).sum().backward()) and x * 2, wait=False)
    try:
        for size in [*range(1, 10), 1, 1, 9, 9]:
            assert step(mg.ones(size)).tolist() == [2] * size
        assert w.item() == 65
    finally:
        may_compile.set()
    while python_runs(step) < (step(mg.ones(9)), python_runs(step))[1]:
        time.sleep(0.02)
    assert w.item() == 65 + 9 * (opt.step_count - 13)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_a_process_that_ends_while_compiling_leaves_nothing(tmp_path, ending):
    (scratch := tmp_path / "tmp").mkdir()
    (compiler := tmp_path / "cc").write_text(
        f'case "$*" in *-shared*) echo $$ > {tmp_path}/pid; sleep 60;; esac\ncc "$@"'
    )
    program = (
        "import minigrad as mg, os, time; mg.jit(mg.exp, wait=False)(mg.ones(2))\n"
        f"while not os.path.exists('{tmp_path}/pid'): time.sleep(0.01)\ntime.sleep(0.05); {ending}"
    )
    assert (
        python("-c", program, TMPDIR=scratch, CC=f"sh {compiler}", MINIGRAD_CACHE_DIR=tmp_path / "cache").stderr == ""
    )
    status = f"/proc/{int((tmp_path / 'pid').read_text())}/cmdline"
    for _ in range(500):
        if not (is_left := list(scratch.iterdir()) or (os.path.exists(status) and read(status))):
            break
        time.sleep(0.02)
    assert not is_left and not list(tmp_path.glob("cache/*"))


def read(path):
    with open(path, encoding="utf-8") as file:
        return file.read()


def test_tracing_leaves_another_threads_draws_alone():
    np.random.seed(0)
    drawn, asked, done = [], threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (asked.wait(), drawn.append(np.random.rand()), done.set()))
    thread.start()
    assert mg.jit(lambda x: (asked.set(), done.wait(), x * 2)[2])(mg.ones(())).item() == 2
    assert [*drawn, np.random.rand()] == np.random.RandomState(0).rand(2).tolist()


FORK = """
import os, signal, threading, minigrad as mg
inside, leave = threading.Event(), threading.Event()
def forward(x):
    if threading.current_thread().name == "other":
        inside.set(); leave.wait()
    return x
op, x = mg.custom_op(forward, lambda g, out, x: g), mg.ones((200, 200))
step = mg.jit(lambda: op(x @ x).mean() + 0 * mg.random.normal(()))
step()
threading.Thread(target=step, name="other").start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(step().item()))
leave.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@on_linux
@pytest.mark.slow
def test_a_fork_while_another_thread_is_in_the_step():
    assert python("-c", FORK).stdout == "200\n"


def libraries():
    """Return how many compiled steps this process has loaded."""
    gc.collect()
    return len({line.split()[-2] for line in read("/proc/self/maps").splitlines() if "/step.so" in line})


@on_linux
def test_a_library_is_unloaded_with_its_last_trace():
    before = libraries()
    first, second = (mg.jit(lambda x, gain=gain: x * gain) for gain in (2.0, 3.0))
    assert (first(mg.ones(())).item(), second(mg.ones(())).item(), libraries()) == (2, 3, before + 1)
    del first
    assert (second(mg.ones(())).item(), libraries()) == (3, before + 1)
    del second
    assert libraries() == before


@pytest.mark.filterwarnings("ignore:mg.jit has had to")
@pytest.mark.parametrize("function", [lambda x, i: x[i % 3] * i, lambda x, i: x * float(i)])
def test_an_int_that_always_changes_leaves_nothing_behind(function, compiles):
    step, x, counts = mg.jit(function), mg.ones(3), []
    for i in range(9000):
        step(x, i)
        if i in (4000, 8999):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert (counts[1] - counts[0] < 100, len(compiles) <= 2, len(code_cache._latest) <= 2) == (True, True, True)


def test_a_full_temporary_folder_falls_back_on_the_cache_and_is_named_if_that_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(cache := tmp_path / "cache"))
    (compiler := tmp_path / "cc").write_text(
        'case "$*" in *-shared*) case "$TMPDIR" in "$ROOM"*) ;;\n'
        '*) echo No space left on device >&2; exit 1;; esac;; esac; cc "$@"'
    )
    monkeypatch.setenv("CC", f"sh {compiler}")
    monkeypatch.setenv("ROOM", str(cache))
    assert mg.jit(mg.exp)(mg.zeros(())).item() == len(list(cache.glob("*.mglib"))) == 1
    monkeypatch.setenv("ROOM", "nowhere")
    with pytest.warns(RuntimeWarning, match="has room to compile in"):
        assert mg.jit(mg.cos)(mg.zeros(())).item() == 1


def test_writing_row_after_row_copies_the_buffer_once():
    def fill(x):
        out = mg.zeros((100, 50))
        for t in range(100):
            out[t] = x = x + 1
        return out

    step = mg.jit(fill)
    assert_close(step(mg.zeros(50)), np.arange(1, 101)[:, None].repeat(50, 1))
    ops = drop_unused(merge_overwrites(ops_of(lambda: [fill(mg.zeros(50))]), in_place=True))
    assert sum(op.output.buffer.size == 100 * 50 for op in ops) <= 3


@pytest.mark.slow
def test_the_report_gives_the_causes_and_the_time_and_takes_no_step(device):
    model = nn.Sequential({"<b>wide": nn.Linear(300, 300), "act": nn.ReLU(), "narrow": nn.Linear(300, 1)})
    model, opt = model.to(device), optim.SGDConfig().init()

    @mg.jit
    def step(x):
        loss = model(x).mean()
        opt.step(0.1, model, loss.backward())

    assert str(step.report()) == "mg.jit(step): 0 calls, 0 traces, 0 compiles."
    step(mg.ones((2, 300), device=device))
    model.eval()
    for _ in range(3):
        step(mg.ones((64, 300), device=device))
    before, report = model.state_dict(), step.report()
    assert repr(step) == "<mg.jit(step): 4 calls, 2 traces, 2 compiles>"
    for words in ("the first call", "'x' was (2, 300) and now is (64, 300)", "Linear(300, 300)", "(optimizer)"):
        assert words in str(report)
    assert "loss = model(x).mean()" in str(report) and "&lt;b&gt;wide" in report._repr_html_()
    assert sum(int(row[-1][:-1]) for row in report.parts[-2][0][1:]) in range(97, 104)
    assert opt.step_count == 4 and all(map(np.array_equal, before.values(), model.state_dict().values()))

"""What differs between systems. `make test-windows` and `make test-arm` run this file there too."""

import _thread
import ctypes
import gc
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import compilers, disk_cache, toolchain
from minigrad.compiler.cpu import threads
from tests.compiler.training import NETWORKS, cut_finely, train
from tests.exporters.test_c_files import batches, trainer
from tests.helpers import assert_close, assert_same, python

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is for Windows")
away_from_linux = pytest.mark.skipif(
    sys.platform == "linux" and os.uname().machine == "x86_64", reason="on this system, other files test the same"
)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Put temporary files and the cache in folders with awkward names, and return the folder for temporary files."""
    (folder := tmp_path / "Zoë's temporary files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path / "Zoë's cache"))
    return folder


@away_from_linux
@pytest.mark.parametrize("name", NETWORKS)
def test_training_on_several_threads_gives_eager_modes_numbers(name, monkeypatch):
    cut_finely(monkeypatch, threads=3)
    for got, expected in zip(train(name, mg.jit, "float32"), train(name, lambda f: f, "float32")):
        assert_close(got, expected, 1e-4)
    assert threads.pool()


@away_from_linux
def test_an_exported_training_step_follows_python(tmp_path):
    (step, _, _), calls = trainer(), batches(20)
    mg.export(lambda x, y, lr: step(x, y, lr)[0], calls[0], path := tmp_path / "learn.c")
    learn, loss = toolchain.load(path.read_text(encoding="ascii")).learn, np.zeros((), "float32")
    for x, y, lr in calls:
        assert learn(x.ctypes, y.ctypes, np.array(lr).ctypes, loss.ctypes) == 0
        assert_close(loss, step(x, y, lr)[0], 1e-4)


def test_the_pool_runs_parts_at_the_same_time_and_wakes_after_a_sleep():
    """Each of two parts waits for the other, so one thread could not do both."""
    source = """
    #include <time.h>
    static _Atomic int arrived, met;
    static void meet(void *const *memory, int part, int thread) {
        arrived++;
        for (const time_t start = time(0); arrived < 2 && time(0) < start + 30;) {}
        met += arrived == 2;
    }
    int run(void (*pool)(void (*)(void *const *, int, int), void *, int, int)) {
        return arrived = met = 0, pool(meet, 0, 2, 2), met;
    }"""
    run, pool = toolchain.load(source).run, ctypes.c_void_p(threads.pool())
    assert (run(pool), time.sleep(0.1), run(pool)) == (2, None, 2)


def test_odd_paths_work_and_an_unloaded_library_leaves_no_file(scratch):
    step = mg.jit(lambda x: (x * 2).sum())
    assert step.for_each(mg.data.DataLoader(np.arange(4.0), batch_size=2)).tolist() == [2, 10]
    assert "a call" in str(step.report())
    assert len(disk_cache.entries(disk_cache.folder())) == 2
    del step
    gc.collect()
    assert not list(scratch.iterdir())


def test_a_large_product_runs_in_a_thread_with_a_small_stack():
    program = """
import threading, minigrad as mg
step, a = mg.jit(lambda a, b: a.T @ b), mg.ones((256, 192), "float64")
step(a, a)
threading.stack_size(128 << 10)
threading.Thread(target=lambda: print(step(a, a).min().item())).start()"""
    assert python("-c", program, OMP_NUM_THREADS=1).stdout == "256.0\n"


def test_the_maths_functions_use_fused_multiply_add_wherever_there_is_one():
    compiler = compilers.find()
    source = mg.jit(mg.exp).source(mg.ones(2)) + "float residue(float x) { return MG_MAD(x, x, -(x * x)); }"
    (residue := toolchain.load(source).residue).restype = ctypes.c_float
    has_it = compiler.macro("__FMA__") or compiler.macro("__ARM_FEATURE_FMA")
    assert residue(ctypes.c_float(1 + 2**-13)) == (2**-26 if has_it else 0)


@away_from_linux
def test_ctrl_c_stops_an_endless_compiled_loop():
    step = mg.jit(lambda x, end: mg.while_loop(lambda x: x != end, lambda x: x + 1, x))
    assert step(mg.zeros(()), mg.tensor(3.0)).item() == 3
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        step(mg.zeros(()), mg.tensor(0.5))


@on_windows
def test_ctrl_c_ends_a_compiler_and_its_children(tmp_path):
    beat = tmp_path / "beat"
    child = f"import time\nwhile True: open({str(beat)!r}, 'a').write('.'); time.sleep(0.02)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"

    def interrupt():
        while not beat.exists():
            time.sleep(0.02)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        toolchain._run([[sys.executable, "-c", parent]], str(tmp_path))
    sizes = [time.sleep(0.5) or beat.stat().st_size for _ in range(2)]
    assert sizes[0] == sizes[1]


@on_windows
def test_a_later_process_removes_the_libraries_that_an_earlier_one_left_loaded(scratch):
    program = "import minigrad as mg; step = mg.jit(mg.exp); step(mg.ones(2))"
    python("-c", program, TMPDIR=scratch)
    (left,) = scratch.iterdir()
    os.utime(left, (0, 0))
    python("-c", program, TMPDIR=scratch)
    assert not left.exists()


@away_from_linux
def test_a_compile_in_the_background_is_used_once_it_is_ready(scratch):
    step, end = mg.jit(mg.exp, wait=False), time.monotonic() + 120
    while step(mg.zeros(3)).tolist() == [1] * 3 and not step._trace_cache.last.call and time.monotonic() < end:
        time.sleep(0.05)
    assert step._trace_cache.last.call and step(mg.zeros(3)).tolist() == [1] * 3


def test_a_save_replaces_a_file_that_is_open_for_a_moment(tmp_path):
    path, old, new = tmp_path / "Zoë's net.safetensors", nn.Linear(2, 2), nn.Linear(2, 2)
    old.save_weights(path)
    with open(path, "rb") as file:
        (timer := threading.Timer(0.2, file.close)).start()
        new.save_weights(path)
        timer.cancel()
    old.load_weights(path)
    assert_same(old.weight, new.weight)
    assert list(tmp_path.iterdir()) == [path]


@on_windows
def test_a_save_over_a_file_that_stays_open_says_so_and_changes_nothing(tmp_path):
    (path := tmp_path / "net.safetensors").write_bytes(b"old")
    with open(path, "rb"), pytest.raises(PermissionError, match="open in some program"):
        nn.Linear(2, 2).save_weights(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("system", "text", "words"),
    [
        ("win32", r"C:\tools\gcc.exe -IC:\include", [r"C:\tools\gcc.exe", r"-IC:\include"]),
        ("win32", r'"C:\Program Files\zig" cc', [r"C:\Program Files\zig", "cc"]),
        ("win32", r"C:\Users\O'Neil\gcc", [r"C:\Users\O'Neil\gcc"]),
        ("linux", r"my\ cc '-DA=#1 2'", ["my cc", "-DA=#1 2"]),
        ("linux", "my tools/cc", ["my tools/cc"]),
    ],
)
def test_cc_is_split_as_the_systems_shell_would(monkeypatch, tmp_path, system, text, words):
    monkeypatch.chdir(tmp_path)
    Path("my tools").mkdir()
    Path("my tools/cc").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        assert compilers.words_of(text) == words


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, threads.MAX_THREADS),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "500000 100000", "c/cpu.max": "1 100000"}, 2),
        (
            "3:cpu,cpuacct:/a\n0::/",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "50", "cpu,cpuacct/a/cpu.cfs_period_us": "99"},
            1,
        ),
        ("3:cpu:/docker/abc", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, threads.MAX_THREADS),
        ("", {}, threads.MAX_THREADS),
    ],
)
def test_a_containers_quota_is_found_in_either_version_and_at_any_depth(tmp_path, groups, files, limit):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text and f"{text}\n")
    assert threads._container_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("levels", "count"),
    [({"Performance": 6, "Efficiency": 4}, 6), ({"Super": 4, "Performance": 6}, 10), ({}, 10)],
)
def test_a_macs_efficiency_cores_get_no_thread(monkeypatch, levels, count):
    settings = {"hw.nperflevels": len(levels).to_bytes(4, "little")} if levels else {}
    for level, (name, cores) in enumerate(levels.items()):
        settings[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        settings[f"hw.perflevel{level}.logicalcpu"] = cores.to_bytes(4, "little")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(10), raising=False)
    monkeypatch.setattr(threads, "_container_limit", lambda: threads.MAX_THREADS)
    monkeypatch.setattr(threads, "_sysctl", lambda name: settings.get(name, b""))
    monkeypatch.setattr(threads, "_efficiency_cores", threads._efficiency_cores.__wrapped__)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        assert threads.count() == count


@pytest.mark.skipif(sys.platform == "win32", reason="it is for macOS, but it runs on Linux too")
def test_a_mac_loads_a_library_from_the_same_file_each_time_unless_that_is_damaged(scratch, monkeypatch):
    monkeypatch.setattr(toolchain, "REUSES_FILES", True)
    binary, _ = toolchain.build("int seven(void) { return 7; }")

    def load():
        library = toolchain.open_library(binary)
        assert library.seven() == 7
        toolchain.close_library(library)
        status = os.stat(library._name)
        return Path(library._name), status.st_ino, status.st_mtime_ns

    path, *_ = first = load()
    assert load() == first
    path.write_bytes(binary[:100])
    assert load()[0].read_bytes() == binary

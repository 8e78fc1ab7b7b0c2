"""Set-up shared by the tests and by the examples in docstrings."""

import gc
import itertools
import os
import signal
from collections import defaultdict

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler import code_cache, pipeline, toolchain, verifier
from minigrad.compiler.cpu import bridge
from tests import helpers
from tests.gpu import mock_cupy
from tests.lacking import skip_for_what_is_lacking  # noqa: F401

# This is a script rather than a test, and it needs mpmath, which the tests do not.
collect_ignore = ["tests/compiler/fit_coefficients.py"]


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests that take a device, on this real GPU: cuda or cuda:N")
    parser.addoption("--quick", action="store_true", help="leave out the peers, the slow tests and most of each grid")


def pytest_configure(config):
    # Some tests send SIGINT, which Python would ignore if a shell had started it as a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    helpers.wants_peers = not config.getoption("quick")
    if not config.getoption("quick"):
        pipeline.observers.append(verifier.verify)
    if config.getoption("device") is None:
        mock_cupy.install()
        return
    try:
        mg.zeros(1, device=config.getoption("device"))
    except mg.DeviceError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc):
    """Run a test that takes `device` on the CPU and on a GPU, and a test that takes `gpu` on the GPU only.

    Without --device, the GPU is the mock's "cuda:1", which is deliberately not the current device.
    """
    real = metafunc.config.getoption("device")
    for name, devices in {"device": ["cpu", "cuda:1"], "gpu": ["cuda:1"]}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, [real] if real else devices)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if {"device", "gpu"} & set(getattr(item, "fixturenames", ()))]
    if config.getoption("quick"):
        items[:] = _quick(items)


def pytest_collection_finish():
    """Freeze the collected tests, or the many tests that run the garbage collector would scan them all each time."""
    gc.collect()
    gc.freeze()


def _quick(items):
    """Yield the tests that --quick runs: none that are slow, and only a sample of those marked `sampled`.

    Compiling takes most of the time, so of the tests that run both eagerly and compiled, each file compiles one in
    eight.
    """
    cases, compiles = defaultdict(itertools.count), defaultdict(itertools.count)
    for item in items:
        sampled, case = item.get_closest_marker("sampled"), next(cases[item.nodeid.partition("[")[0]])
        if item.get_closest_marker("slow") or (sampled and case % sampled.kwargs["every"]):
            continue
        if (
            "run" not in item.fixturenames
            or item.callspec.params["run"] == "eager"
            or next(compiles[item.path]) % 8 == 0
        ):
            yield item


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_names(tmp_path_factory, doctest_namespace):
    os.environ["MINIGRAD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    bridge.AFTER_CALLS = 3  # so that a test's second call replays in Python, and its fourth in C
    # Build the bridge now, or its files would turn up in the cache of whichever test compiles first.
    bridge.load()
    doctest_namespace.update(mg=mg, nn=mg.nn, optim=mg.optim, F=mg.nn.functional, np=np)


@pytest.fixture(autouse=True)
def _seeded():
    mg.seed(0)


@pytest.fixture(autouse=True)
def _no_code_from_other_tests():
    """Forget the code in memory, so that a test that changes the compiler's settings does not get older code."""
    code_cache._latest.clear()


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Run the test twice: with a decorator that leaves a function in eager mode, and with `mg.jit`."""
    return mg.jit if request.param == "compiled" else lambda function: function


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Return a list that gains an item for each run of the C compiler. The test starts with an empty cache."""
    calls, compile_ = [], toolchain._compile
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_compile", lambda *args: calls.append(None) or compile_(*args))
    return calls

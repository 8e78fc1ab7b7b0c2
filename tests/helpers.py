"""Helpers that several test files share: skipping tests, comparing results, and running Python in a new process."""

import importlib.util
import inspect
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler import compilers
from minigrad.compiler.cpu import bridge
from minigrad.compiler.lowering import lower
from minigrad.compiler.simplify import drop_unused, share_repeats
from minigrad.graph.tracing import Tracer

ROOT = Path(__file__).parent.parent
# The config class of every built-in update rule.
RULES = [getattr(mg.optim, name) for name in mg.optim.__all__ if name.endswith("Config")]
RULES = [rule for rule in RULES if mg.optim.OptimizerConfig in rule.__mro__[1:]]
wants_peers = True  # whether the tests against peers run; --quick turns them off


def peer(name):
    """Import a peer: a library, such as PyTorch, that only the tests use, to compare with.

    If the peer is not installed, the test is skipped, except in `make test-all`.
    """
    if not wants_peers:
        pytest.skip(f"`make test-all` runs the tests that need {name}", allow_module_level=True)
    if importlib.util.find_spec(name.partition(".")[0]) is None and not os.environ.get("MINIGRAD_REQUIRE_PEERS"):
        pytest.skip(f"{name} is not installed; `make test-all` installs it", allow_module_level=True)
    return importlib.import_module(name)


def lacking(what):
    """Skip this test, because the machine lacks something that it needs."""
    pytest.skip(f"this machine lacks {what}", allow_module_level=True)


def program_path(name):
    """Return the path of a program, or skip the test if the program is not installed."""
    return shutil.which(name) or lacking(name)


def need_a_compiler():
    if isinstance(compilers.find(), str):
        lacking("a C compiler")


def the_bridge():
    """Return the bridge, the C extension that checks a step's guards and starts it, or skip the test without it."""
    need_a_compiler()
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        lacking("the global interpreter lock, on which the bridge relies")
    assert bridge.load() is not None
    return bridge.load()


def leaf(values, dtype="float64", device=None):
    return mg.tensor(values, dtype, device, requires_grad=True)


def values(x):
    return x.numpy() if isinstance(x, mg.Tensor) else np.asarray(x)


def assert_close(got, expected, tolerance=1e-12):
    got, expected = values(got), values(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def as_on_64_bits(expected, dtype):
    """Return `expected` as int64 if it has NumPy's default integer type and `dtype` is int64.

    In a browser, NumPy's default integer is int32, while minigrad's is int64 everywhere.
    """
    return expected.astype(dtype) if (expected.dtype, dtype) == (np.int_, np.int64) else expected


def assert_same(got, expected):
    got = values(got)
    np.testing.assert_array_equal(got, as_on_64_bits(values(expected), got.dtype), strict=True)


def value_and_gradients(function):
    """Turn `function` into one that gives its result, then the gradient of its sum for each input."""

    def both(*inputs):
        out = function(*inputs)
        grads = out.sum().backward()
        return out, *(grads[x] for x in inputs)

    return both


def python(*arguments, **environment):
    """Run Python in a new process, assert that it succeeds, and return the completed process."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    if "CannotBuild" in done.stderr + done.stdout or "no working C compiler" in done.stderr:
        need_a_compiler()
    assert done.returncode == 0, done.stderr
    return done


def traced(function):
    with Tracer() as tracer:
        results = function() or []
    return tracer.finish(results), tracer.sources


def ops_of(function):
    return drop_unused(share_repeats(lower(*traced(function))[0]))


def names(ops):
    return [op.primitive.name for op in ops]


def namespaces(space):
    """Return a module, and all the modules that can be reached from it through `__all__`."""
    members = [getattr(space, name) for name in space.__all__]
    return [space, *(inner for member in members if inspect.ismodule(member) for inner in namespaces(member))]


def python_runs(jitted):
    """Return how many calls of a jitted function have run its Python, rather than only replaying compiled code."""
    history = jitted._trace_cache.history
    return history.cached_traces + history.reruns + history.eager_calls


def sanitizer_environment():
    """Return the environment variables with which a new Python runs its C under gcc's sanitizers, or skip."""
    program_path("gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no sanitizer runtime here")
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = {"CC": "env -u LD_PRELOAD gcc", "MINIGRAD_CFLAGS": flags, "ASAN_OPTIONS": "detect_leaks=0"}
    return {**settings, "LD_PRELOAD": runtime}

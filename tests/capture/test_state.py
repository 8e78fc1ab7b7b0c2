"""However Python state reaches a step, the compiled step gives the same numbers as eager mode."""

import math
import sys
import warnings

import einops
import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.cpu import bridge
from tests.capture.state_table import GUARDED, LIBRARIES, NOT_REPLAYABLE, PRELUDE
from tests.helpers import assert_close, peer, python_runs

_PRELUDE = compile(PRELUDE, "prelude.py", "exec")


def outcomes(row, wrap, folder):
    """Call a row's step seven times, with the row's change before the fourth call and the sixth.

    Return the results, the step as `wrap` has wrapped it, and the warnings of `mg.jit`.
    """
    setup, expression, change = row
    results = []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        namespace = {"__name__": "script", "folder": folder, "patch": patch, "peer": peer}
        exec(_PRELUDE, namespace)
        exec(compile(f"{setup}\ndef step(x): return x * ({expression})", "script.py", "exec"), namespace)
        step = wrap(namespace["step"])
        for n in (None, None, None, 4.0, None, 6.0, None):
            if n and change and not (n == 6 and change.startswith("del")):
                namespace["n"] = n
                exec(change, namespace)
            results.append(step(mg.ones(1)).item())
    return results, step, [str(warning.message) for warning in caught if "mg.jit" in str(warning.message)]


def compare(row, folder):
    """Check a row against eager mode. Return how often the jitted step's Python ran, and the warnings."""
    expected = outcomes(row, lambda f: f, folder)[0]
    got, step, messages = outcomes(row, mg.jit, folder)
    assert len(set(expected)) > 1
    assert_close(got, expected, 1e-6)
    return python_runs(step), messages


@pytest.mark.parametrize("row", GUARDED, ids=lambda row: f"{row[1]}; {row[2]}")
def test_a_change_is_seen_and_no_change_costs_nothing(row, tmp_path):
    runs, messages = compare(row, tmp_path)
    assert (runs <= 4, messages) == (True, [])


@pytest.mark.parametrize("row", GUARDED[1::2], ids=lambda row: f"{row[1]}; {row[2]}")
@pytest.mark.sampled(every=4)
def test_guards_that_run_in_python_see_the_change_too(row, tmp_path, monkeypatch):
    monkeypatch.setattr(bridge, "load", lambda wait: None)
    assert compare(row, tmp_path)[0] <= 4


@pytest.mark.parametrize("row", NOT_REPLAYABLE, ids=lambda row: row[1])
def test_a_step_that_cannot_be_replayed_runs_again_with_one_warning(row, tmp_path):
    runs, (message,) = compare(row, tmp_path)
    assert runs == 7 and "script.py:" in message


@pytest.mark.parametrize("row", LIBRARIES, ids=lambda row: row[1])
def test_state_in_other_libraries(row, tmp_path):
    assert len(compare(row, tmp_path)[1]) <= 1


def test_a_generator_made_inside_is_fresh_unless_it_is_seeded():
    fresh = mg.jit(lambda x: x * np.random.default_rng().normal())
    with pytest.warns(RuntimeWarning, match=r"test_state.py:\d+: .*mg.random"):
        assert len({fresh(mg.ones(())).item() for _ in range(4)}) == 4
    seeded = mg.jit(lambda x: x * np.random.default_rng(1).normal())
    assert_close([seeded(mg.ones(())).item() for _ in range(3)], [np.random.default_rng(1).normal()] * 3, 1e-6)
    assert python_runs(seeded) == 1


def test_pure_library_code_stays_on_the_fast_path():
    @mg.jit
    def f(x):
        angles = np.linspace(0, math.pi, 6).reshape(2, 3) @ np.linalg.inv(np.eye(3) * math.sqrt(4))
        return einops.reduce(einops.rearrange(x, "(a b) -> a b", a=2) * np.cos(angles), "a b -> a", "sum")

    for _ in range(3):
        assert_close(f(mg.ones(6)), np.cos(np.linspace(0, math.pi / 2, 6)).reshape(2, 3).sum(1), 1e-6)
    assert python_runs(f) == 1


def test_the_length_of_a_large_dict_is_guarded_without_its_contents():
    vocab = dict.fromkeys(range(50_000))
    f = mg.jit(lambda x: x * len(vocab))
    f(mg.ones(()))
    vocab[0] = "changed"
    assert (f(mg.ones(())).item(), python_runs(f)) == (50_000, 1)
    vocab["new"] = None
    assert f(mg.ones(())).item() == 50_001


def test_a_debugger_sees_all_of_a_trace_and_state_is_guarded_beside_it():
    seen, before, gains = set(), sys.gettrace(), [2.0]
    f = mg.jit(lambda x: (x + 1) * gains[0])
    sys.settrace(debugger := lambda frame, *_: seen.add(frame.f_code.co_name))
    try:
        f(mg.ones(()))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    gains[0] = 3.0
    assert {"<lambda>", "_emit"} <= seen and f(mg.ones(())).item() == 6

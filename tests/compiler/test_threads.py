"""The thread pool: how many threads it starts, and that forking or sharing it changes no result."""

import concurrent.futures
import os

import pytest

import minigrad as mg
from minigrad.compiler.cpu import threads
from tests.helpers import assert_same, python

linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads in /proc")
STEP = """
import os, minigrad as mg
count = lambda: len(os.listdir("/proc/self/task"))
step, x = mg.jit(lambda x: x.tanh().sum()), mg.full((1000, 1000), 100.0)
step.source(x)
"""


@pytest.mark.parametrize(
    ("text", "count"), [("3", 3), (" 5,2", 5), ("1000", 64), ("0", None), ("many", None), ("", None)]
)
def test_omp_num_threads_is_read_as_openmp_would(monkeypatch, text, count):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    default = threads.count()
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert threads.count() == (count or default)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(("asked", "pinned", "started"), [(1, False, 0), (3, False, 2), ("", True, 0)])
def test_a_step_starts_only_the_threads_that_it_may(asked, pinned, started):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])" if pinned else ""
    code = f"{pin}{STEP}before = count(); assert step(x) == 1e6; print(count() - before)"
    assert python("-c", code, OMP_NUM_THREADS=asked).stdout == f"{started}\n"


@linux
def test_a_forked_child_starts_its_own_threads():
    code = f"""{STEP}
import signal
step(x)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(not (step(x) == 1e6 and count() == 2))
assert os.waitpid(child, 0)[1] == 0 and step(x) == 1e6"""
    python("-c", code, OMP_NUM_THREADS=2)


def test_python_threads_and_a_missing_pool_give_the_same_bits(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    x = mg.random.normal((700, 300))

    def sums(_):
        step = mg.jit(lambda x: x.tanh().sum(0))
        return [step(x) for _ in range(100)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, *rest = (result for results in pool.map(sums, range(3)) for result in results)
    monkeypatch.setattr(threads, "pool", lambda: None)
    for result in [*rest, *sums(0)]:
        assert_same(result, first)

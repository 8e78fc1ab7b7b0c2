"""The options that the checks add to pytest, and the summary that takes the place of its usual report."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import pytest

from checks.runner import TIME_LIMIT, Runner, problem_with_options
from checks.summary import summary

RUNNER = pytest.StashKey[Runner]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seed", type=int, default=0, help="the seed of the checks' random inputs")
    parser.addoption("--time-limit", type=float, default=TIME_LIMIT, help="seconds for a task; raise it if slow")


def pytest_configure(config: pytest.Config) -> None:
    if importlib.util.find_spec("minigrad") is None:
        raise pytest.UsageError("The checks compare your engine with minigrad, which is not installed. See README.md.")
    seed, time_limit = config.getoption("seed"), config.getoption("time_limit")
    problem = problem_with_options(seed, time_limit)
    if problem:
        raise pytest.UsageError(problem)
    config.stash[RUNNER] = Runner(Path(__file__).resolve().parent, seed, time_limit)


@pytest.fixture(scope="session")
def runner(pytestconfig: pytest.Config) -> Iterator[Runner]:
    yield pytestconfig.stash[RUNNER]
    pytestconfig.stash[RUNNER].close()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    results = config.stash[RUNNER].results
    if results:
        terminalreporter.write_line(f"\n{summary(results)}\n")

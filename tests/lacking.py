"""Skipping the tests that need what this machine cannot give: a C compiler, or in a browser threads and processes.

Hundreds of tests need a compiler, which is too many to mark. Instead, a test is skipped when it first asks for one.
"""

import subprocess
import threading

import pytest

from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.compile_budget import CompileBudget
from minigrad.compiler import compilers, toolchain
from minigrad.core.system import IN_A_BROWSER
from tests.helpers import lacking

HAS_A_COMPILER = not isinstance(compilers.find(), str)


def _skipping(what):
    return lambda *args, **kwargs: lacking(what)


@pytest.fixture(autouse=True)
def skip_for_what_is_lacking(request, monkeypatch):
    if HAS_A_COMPILER or request.node.get_closest_marker("needs_no_compiler"):
        return
    monkeypatch.setattr(CachedTrace, "load", _skipping("a C compiler"))
    monkeypatch.setattr(CompileBudget, "load", _skipping("a C compiler"))
    monkeypatch.setattr(toolchain, "find_compiler", _skipping("a C compiler"))
    if IN_A_BROWSER:
        monkeypatch.setattr(threading.Thread, "start", _skipping("threads"))
        monkeypatch.setattr(subprocess.Popen, "__init__", _skipping("processes"))

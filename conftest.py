"""Set-up shared by the tests and by the examples in docstrings."""

import os

import numpy as np
import pytest

import minigrad as mg


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_names(tmp_path_factory, doctest_namespace):
    os.environ["MINIGRAD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    doctest_namespace.update(mg=mg, nn=mg.nn, optim=mg.optim, F=mg.nn.functional, np=np)


@pytest.fixture(autouse=True)
def _seeded():
    mg.seed(0)


@pytest.fixture(params=["plain", "compiled"])
def run(request):
    """A decorator that leaves a function as it is in one test, and compiles it in the other."""
    return mg.jit if request.param == "compiled" else lambda function: function

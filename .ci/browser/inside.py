"""What runs inside Pyodide: the installation, `python -m minigrad`, the tutorial and the tests.

JupyterLite gets NumPy, tqdm and safetensors from Pyodide's own distribution, which is on neither npm nor PyPI. So here
NumPy and tqdm are PyPI's wheels, and `mock_safetensors.py` takes the place of safetensors. minigrad's requirements are
checked against the versions that the distribution lists.
"""

import contextlib
import importlib
import importlib.metadata
import io
import json
import os
import re
import shutil
import site
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

DOWNLOADS, CHECKOUT = Path("/downloads"), Path("/checkout")
SHIPPED = json.loads((DOWNLOADS / "node_modules/pyodide/pyodide-lock.json").read_bytes())["packages"]
TESTS = ["tests/test_without_a_compiler.py", "tests/test_random.py", "tests/test_distributions.py"]
TESTS += ["tests/test_linalg.py", "tests/core", "tests/ops", "tests/autodiff", "tests/nn", "tests/optim"]


async def install() -> None:
    for wheel in DOWNLOADS.glob("wheels/*.whl"):
        zipfile.ZipFile(wheel).extractall(site.getsitepackages()[0])
    importlib.invalidate_caches()
    micropip = importlib.import_module("micropip")
    version = SHIPPED["safetensors"]["version"]
    modules = {
        "safetensors": f"__version__, __path__ = {version!r}, []\nclass SafetensorError(Exception): ...",
        "safetensors.numpy": (CHECKOUT / ".ci/browser/mock_safetensors.py").read_text(encoding="utf-8"),
    }
    micropip.add_mock_package("safetensors", version, modules=modules)
    (ours,) = DOWNLOADS.glob("ours/*.whl")
    await micropip.install(f"emfs:{ours}")


def check_requirements() -> None:
    from packaging.requirements import Requirement

    for requirement in map(Requirement, importlib.metadata.requires("minigrad") or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "plot"}):
            version = SHIPPED[requirement.name]["version"]
            assert version in requirement.specifier, f"Pyodide has {requirement.name} {version}, not {requirement}."
            print(f"Pyodide's {requirement.name} {version} meets {requirement.specifier}.")


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def run_tutorial() -> None:
    page = (CHECKOUT / "docs/tutorial.md").read_text(encoding="utf-8")
    variables: dict[str, object] = {"__name__": "__main__"}
    with warnings.catch_warnings(action="error"), contextlib.redirect_stderr(Terminal()) as complaints:
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            value = importlib.import_module("pyodide.code").eval_code(block, variables)
            for way_to_show in ("__repr__", "_repr_html_", "_repr_svg_"):  # a notebook tries each of these
                getattr(value, way_to_show, str)()
    assert complaints.getvalue() == "", complaints.getvalue()
    print("The tutorial has run from top to bottom.")


def run_tests(arguments: list[str]) -> None:
    import pytest

    # Run the tests in a copy, so that they import the installed package rather than the checkout.
    shutil.copytree(CHECKOUT / "tests", "tests", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, name)
    options = ["-q", "--quick", "--capture=sys", "-p", "no:faulthandler", "-k", "not cuda"]
    assert pytest.main([*options, *(arguments or TESTS)]) == 0, "Some tests failed."


async def main(arguments: list[str]) -> None:
    sys.dont_write_bytecode = True
    os.chdir(tempfile.mkdtemp())
    await install()
    check_requirements()
    assert importlib.import_module("minigrad.__main__").main() == 0
    run_tutorial()
    run_tests(arguments)

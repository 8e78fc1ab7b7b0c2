"""Install minigrad in three ways, each in an empty environment outside the checkout, and use it there.

The wheel's environment has the oldest dependencies that we declare, and runs the tests that depend most on them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# The tests that depend most on the behaviour of NumPy and safetensors.
TESTS = ["tests/ops", "tests/core", "tests/numpy_kernels", "tests/autodiff", "tests/files", "tests/nn/test_module.py"]
TESTS += ["tests/test_random.py", "tests/test_linalg.py", "tests/capture/test_contract.py"]
# Leave out the variables that could put the checkout on Python's path, or force one of minigrad's settings.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MINIGRAD_"))}


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Failed in {cwd.name}: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def files_of(package: Path) -> set[Path]:
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in files if not path.name.startswith(".")}


def check(folder: Path, requirements: list[str], tests: list[str]) -> str:
    folder.mkdir()
    python = folder / "venv/bin/python"
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(*install, *requirements, cwd=folder)

    (installed,) = folder.glob("venv/lib/*/site-packages/minigrad")
    if missing := files_of(ROOT / "minigrad") - files_of(installed):
        raise SystemExit(f"The {folder.name} lacks {', '.join(sorted(map(str, missing)))}.")
    program = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    said = run(python, "-W", "error", "-c", program, cwd=folder, MINIGRAD_CACHE_DIR=str(folder / "cache"))
    if float(re.findall(r"([\d.]+)%", said)[-1]) < 95 or not list(folder.glob("cache/*")):
        raise SystemExit(f"From the {folder.name}, the README's program did not learn or did not compile: {said}")

    versions = "import numpy, sys; print('Python', sys.version.split()[0], 'and NumPy', numpy.__version__)"
    report = f"{folder.name}, with {run(python, '-c', versions, cwd=folder)}. {said}"
    if tests:
        # pytest is installed only now, so that its own dependencies cannot hide a dependency that we forgot to declare.
        run(*install, "pytest", cwd=folder)
        shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, folder)
        report += f"; {run(python, '-m', 'pytest', '-q', '--quick', *tests, cwd=folder).splitlines()[-1]}"
    return report


def main(scratch: Path) -> None:
    # Commit the working tree to a new repository, so that uncommitted changes are checked too.
    git = ("git", "--git-dir", scratch / "repo.git", "--work-tree", ROOT)
    run("git", "init", "--bare", "repo.git", cwd=scratch)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=CI", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=ROOT)
    run(sys.executable, "-m", "hatchling", "build", "--directory", scratch, cwd=ROOT)
    (wheel,), (sdist,) = scratch.glob("*-py3-none-any.whl"), scratch.glob("*.tar.gz")

    oldest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(check, scratch / "wheel", [str(wheel), *oldest], TESTS),
            pool.submit(check, scratch / "sdist", [str(sdist)], []),
            pool.submit(check, scratch / "git", [f"git+{(scratch / 'repo.git').as_uri()}"], []),
        ]
        for job in jobs:
            print(job.result())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""Run the README's two commands as a newcomer would: in a fresh copy, on the newest Python that can be had."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONDA_FORGE = ["--override-channels", "--channel", "conda-forge"]


def version_of(text: str) -> tuple[int, ...] | None:
    """Return the version number in the text, or None for a pre-release."""
    match = re.fullmatch(r"3\.(\d+)\.(\d+)", text.strip().removeprefix("Python "))
    return (3, int(match[1]), int(match[2])) if match else None


def installed() -> dict[tuple[int, ...], str]:
    """Return the Pythons that are on the PATH or under pyenv, by version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [sys.executable, *(shutil.which(f"python3.{minor}") for minor in range(sys.version_info.minor, 30))]
    candidates += map(str, pyenv.glob("versions/3.[1-9][0-9].*/bin/python"))
    found = {}
    for python in filter(None, candidates):
        # A pyenv shim is on the PATH even when it cannot run.
        if version := version_of(subprocess.run([python, "--version"], capture_output=True, text=True).stdout):
            found[version] = python
    return found


def newest_python(scratch: Path) -> str:
    """Return the newest Python: conda-forge's if micromamba can fetch a newer one, or else the newest installed."""
    pythons = installed()
    if shutil.which("micromamba"):
        solve = ["micromamba", "create", "--yes", "--prefix", str(scratch / "python"), *CONDA_FORGE, "python-gil"]
        made = json.loads(subprocess.run([*solve, "--json"], stdout=subprocess.PIPE, check=True).stdout)
        (text,) = (package["version"] for package in made["actions"]["LINK"] if package["name"] == "python")
        if version := version_of(text):
            pythons[version] = str(scratch / "python/bin/python")
    if max(pythons)[:2] <= (3, 11):
        raise SystemExit("This check needs micromamba, or a Python newer than 3.11 on the PATH or under pyenv.")
    return pythons[max(pythons)]


def copy_checkout(copy: Path) -> None:
    """Copy the files that a clone would hold, including changes that are not committed yet."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)


def main(scratch: Path) -> None:
    python, copy = newest_python(scratch), scratch / "minigrad"
    copy_checkout(copy)
    subprocess.run(["make", "demo", "test", f"PYTHON={python}"], cwd=copy, check=True)
    versions = "import numpy, sys; print('Both pass on Python', sys.version.split()[0], 'and NumPy', numpy.__version__)"
    subprocess.run([copy / ".venv/bin/python", "-c", versions], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

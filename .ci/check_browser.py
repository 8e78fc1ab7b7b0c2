"""Install minigrad in Pyodide under Node, and run the tutorial and the tests there. Further arguments go to pytest.

Everything comes from npm and PyPI. `browser/inside.py` says what differs from a real JupyterLite.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYODIDE = "pyodide@314.0.8"
WHEELS_FOR = ["--platform", "pyemscripten_2026_0_wasm32", "--python-version", "3.14", "--only-binary=:all:"]


def run(*command: str | Path) -> None:
    if shutil.which(command[0]) is None:
        raise SystemExit(f"{command[0]} is not installed. It comes with Node.js.")
    if status := subprocess.run(command, cwd=ROOT).returncode:
        raise SystemExit(status)


if __name__ == "__main__":
    folder = Path(sys.prefix) / "browser"
    for made_before in ("wheels", "ours"):
        shutil.rmtree(folder / made_before, ignore_errors=True)
    run("npm", "install", "--silent", "--prefix", folder, PYODIDE)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder / "wheels"), *WHEELS_FOR]
    run(*download, "numpy", "tqdm", "micropip", "pytest")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder / "ours")
    run("node", ".ci/browser/start.mjs", folder, ROOT, ".ci/browser/inside.py", *sys.argv[1:])

"""Install each extra alone, at its newest versions, in an empty environment, and run what needs it.

With names as arguments, only those extras. uv does the installing, since it unpacks each wheel only once.
"""

import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from check_package import PROJECT, ROOT, run

# These extras are not checked here, since the other make targets install and use them.
FOR_DEVELOPERS = {"dev", "docs", "peers", "cuda-check"}
# These packages are gigabytes that only a real GPU would load. They must resolve, but they are not downloaded.
NEEDS_A_GPU = re.compile(r"nvidia-(cublas|cufft|curand|cusolver|cusparse|nvjitlink)")

ONNX = """
import minigrad as mg, onnx
mg.export(mg.nn.Sequential(mg.nn.Linear(3, 2), mg.nn.ReLU()), (mg.ones((4, 3)),), "net.onnx", dynamic_batch=True)
onnx.checker.check_model("net.onnx", full_check=True)
print("exported")
"""
PYTORCH_PROGRAM = """
import torch
w = torch.tensor([3.0, 2.0], requires_grad=True)
w.view(1, 2).max(1)[0].sum().backward()
print("gradient", w.grad.tolist())
"""


class Environment:
    def __init__(self, extra: str, folder: Path) -> None:
        self.folder, self.interpreter = folder, folder / "venv/bin/python"
        folder.mkdir()
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        pins = self.pip("compile", "--upgrade", "--no-annotate", "--extra", extra, ROOT / "pyproject.toml")
        wanted = [pin for pin in re.findall(r"(?m)^\w\S*==\S+", pins) if not NEEDS_A_GPU.match(pin)]
        self.install("--no-deps", *wanted, "--editable", ROOT)

    def pip(self, *arguments: str | Path) -> str:
        return run(sys.executable, "-m", "uv", "pip", *arguments, "--python", self.interpreter, cwd=self.folder)

    def install(self, *arguments: str | Path) -> None:
        self.pip("install", *arguments)

    def python(self, *arguments: str | Path, **variables: str) -> str:
        cache = str(self.folder / "cache")
        return run(self.interpreter, *arguments, cwd=self.folder, MINIGRAD_CACHE_DIR=cache, **variables)

    def test(self, *tests: str) -> str:
        self.install("pytest")
        said = self.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *(ROOT / test for test in tests))
        return expect(r"^\d+ passed in", said.splitlines()[-1])


def expect(pattern: str, said: str) -> str:
    if not (match := re.search(f"(?m){pattern}.*", said)):
        raise SystemExit(f"Expected {pattern!r} in:\n{said}")
    return match[0]


def compiler(env: Environment) -> str:
    """Check that the demo compiles with no system compiler on the path. It would warn if it could not."""
    nothing = {"PATH": str(env.interpreter.parent), "CC": ""}
    said = env.python("-W", "error", ROOT / "examples/digits.py", "--epochs=20", **nothing)
    expect("Zig", env.python("-m", "minigrad", **nothing))
    return f"{expect('Test accuracy: 9[4-9]', said)}; {env.test('tests/compiler/test_other_systems.py')}"


def cuda(env: Environment) -> str:
    return env.test("tests/gpu/test_without_a_gpu.py::test_the_real_cupy_finds_a_gpu_or_says_why_not")


def gpt2(env: Environment) -> str:
    said = env.python(ROOT / "examples/gpt2.py", "--prompt=One, two, three,", "--tokens=3", "--top-k=1")
    return expect("One, two, three, four", said)


def mpi(env: Environment) -> str:
    env.install("mpich")  # the extra installs no MPI, since users bring their own
    launch: list[str | Path] = [
        env.interpreter.with_name("mpiexec.gforker"),
        "-n",
        "2",
        env.interpreter,
        "-m",
        "mpi4py",
    ]
    example: list[str | Path] = [ROOT / "examples/distributed.py", "--epochs=2", "--no-jit"]
    return expect("accuracy", run(*launch, *example, cwd=env.folder, UCX_TLS="self,sm"))


def onnx(env: Environment) -> str:
    return expect("exported", env.python("-c", ONNX))


def plot(env: Environment) -> str:
    env.python(ROOT / "examples/moons.py", "--steps=5", "--out=moons.png")
    return expect("PNG", (env.folder / "moons.png").read_bytes()[1:4].decode())


def port(env: Environment) -> str:
    (env.folder / "theirs.py").write_text(PYTORCH_PROGRAM, encoding="utf-8")
    env.python("-m", "minigrad", "port", "theirs.py", "-o", "ours.py")
    return expect(r"gradient \[1.0, 0.0\]", env.python("ours.py"))


USES = {use.__name__: use for use in (compiler, cuda, gpt2, mpi, onnx, plot, port)}


def check(extra: str, scratch: Path) -> str:
    if (use := USES.get(extra) or USES.get(extra.rstrip("0123456789"))) is None:
        raise SystemExit(f"Add a function that uses the extra '{extra}' to {__file__}.")
    started, said = time.monotonic(), use(Environment(extra, scratch / extra))
    shutil.rmtree(scratch / extra)
    return f"{extra} ({time.monotonic() - started:.0f} s): {said}"


if __name__ == "__main__":
    extras = sys.argv[1:] or sorted(PROJECT["optional-dependencies"].keys() - FOR_DEVELOPERS)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:
        for report in pool.map(check, extras, [Path(temporary)] * len(extras)):
            print(report, flush=True)

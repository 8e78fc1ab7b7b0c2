"""Run `python -m minigrad` and the platform tests on Windows's Python under wine, or on Arm's under qemu.

Both Pythons come from conda-forge, through micromamba. From Debian, Windows needs wine and wine64, and Arm needs
qemu-user and gcc-aarch64-linux-gnu. Further arguments go to pytest, in place of the usual tests.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from subprocess import PIPE, STDOUT

ROOT = Path(__file__).resolve().parent.parent
NEEDED = [*tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"], "pytest"]
TESTS = ["tests/compiler/test_platforms.py", "tests/compiler/test_toolchain.py", "tests/capture/test_fast_dispatch.py"]
# In later versions of Python, the platform module makes a request to Windows that wine 8 cannot answer.
PYTHON = "3.11"

# Wine 8 cannot run zig.exe. So Windows's Python calls Linux's zig through this script, and zig compiles for Windows.
BRIDGE = r"""
import ctypes, os, sys
unix = lambda word: word[2:].replace("\\", "/") if word[:2].upper() == "Z:" else word
files = [f"{__file__}.{os.getpid()}.{stream}" for stream in range(3)]  # wine's pipes do not reach Linux
with open(files[0], "wb") as file:
    file.write(sys.stdin.buffer.read())
words = ["/bin/sh", "-c", '"$@" <"$0.0" >"$0.1" 2>"$0.2"', *map(unix, [files[0][:-2], *sys.argv[1:]])]
spawn = getattr(ctypes.CDLL("ntdll"), "__wine_unix_spawnvp")
status = spawn((ctypes.c_char_p * (len(words) + 1))(*(word.encode() for word in words)), True)
for name, stream in zip(files[1:], (sys.stdout, sys.stderr)):
    stream.buffer.write(open(name, "rb").read())
for name in files:
    os.unlink(name)
sys.exit(status)
"""
# Wine 8 also lacks the library from which safetensors gets random bytes, so this C takes its place.
RANDOM_BYTES = """
unsigned char SystemFunction036(void *, unsigned long);
int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""


def run(*command: str | Path, text: str = "") -> None:
    if shutil.which(command[0]) is None:
        raise SystemExit(f"{command[0]} is not installed.\n\n{__doc__}")
    # The output goes through pipes, since Python does not start under wine if its output goes straight to a file.
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd=ROOT, bufsize=0) as process:
        assert process.stdin and process.stdout
        process.stdin.write(text.encode())
        process.stdin.close()
        while said := process.stdout.read(4096):
            sys.stdout.buffer.write(said)
            sys.stdout.flush()
    if process.returncode:
        raise SystemExit(process.returncode)


def install(home: Path, conda_platform: str, wheel_platform: str, site: str, *more: str) -> None:
    if not (home / "installed").exists():
        conda = ["--platform", conda_platform, "--override-channels", "--channel", "conda-forge", f"python={PYTHON}"]
        shutil.rmtree(home, ignore_errors=True)
        run("micromamba", "create", "--yes", "--quiet", "--prefix", home, *conda)
        wheels = ["--platform", wheel_platform, "--python-version", PYTHON, "--only-binary=:all:", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", home / site, *wheels, *NEEDED, *more)
        (home / "installed").touch()


def windows(folder: Path) -> list[str | Path]:
    def in_wine(path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    install(home := folder / "Python for Windows", "win-64", "win_amd64", "Lib/site-packages", "colorama")
    package = importlib.util.find_spec("ziglang")
    assert package and package.origin, "The `compiler` extra is not installed."
    zig = [str(Path(package.origin).with_name("zig")), "cc", "-target", "x86_64-windows-gnu"]
    print("The first time, Zig takes some minutes to build its libraries.", flush=True)
    run(*zig, "-O2", "-shared", "-x", "c", "-", "-ladvapi32", "-o", home / "bcryptprimitives.dll", text=RANDOM_BYTES)
    (home / "bridge.py").write_text(BRIDGE, encoding="utf-8")
    (temporary := folder / "temporary files").mkdir(exist_ok=True)
    words = [in_wine(home / "python.exe"), "-S", in_wine(home / "bridge.py"), *zig]
    os.environ.setdefault("CC", subprocess.list2cmdline(words))
    # Microsoft's own C library comes with that Python, and NumPy needs more of it than wine's has.
    os.environ.update(WINEPREFIX=str(folder / "wine"), WINEDEBUG="-all", WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=")
    run("wine", "winecfg", "-v", "win10")
    for name in ("TMP", "TEMP"):
        run("wine", "reg", "add", r"HKCU\Environment", "/f", "/v", name, "/d", in_wine(temporary))
    run("wineserver", "--wait")
    return ["wine", home / "python.exe"]


def arm(folder: Path) -> list[str | Path]:
    install(
        home := folder / "arm", "linux-aarch64", "manylinux_2_28_aarch64", "site", "--platform=manylinux2014_aarch64"
    )
    # This script poses as the interpreter, so that the processes that the tests start are emulated too.
    script = f'#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "{home}/bin/python{PYTHON}" "$@"\n'
    (python := home / "bin/emulated").write_text(script, encoding="utf-8")
    python.chmod(0o755)
    os.environ.update(CC="aarch64-linux-gnu-gcc", PYTHONPATH=str(home / "site"))
    return [python]


if __name__ == "__main__":
    (folder := Path(sys.prefix) / "emulated").mkdir(exist_ok=True)
    python = {"windows": windows, "arm": arm}[sys.argv[1]](folder)
    run(*python, "-m", "minigrad")
    run(*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(sys.argv[2:] or TESTS))

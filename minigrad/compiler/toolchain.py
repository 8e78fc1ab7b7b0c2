"""From C source to a loaded library, with the system's compiler: `CC`, or else `cc`."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from minigrad.compiler import background, cache
from minigrad.core.errors import warn

R = TypeVar("R")

# No -ffast-math and no contraction: NaN, infinity and rounding must be as in plain mode.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math"
# The first that the compiler accepts says "for this processor".
TARGETS = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "")


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # its version and its target's features, as its predefined macros give them


class CannotBuild(Exception):
    def warn(self) -> None:
        """Once for each compiler, or for each other cause."""
        name = os.environ.get("CC") or "cc"
        cause, cure = f"minigrad has no working C compiler ('{name}')", "Install gcc or clang, or set CC."
        if re.search("No space left|quota exceeded|File too large|file size limit", str(self), re.IGNORECASE):
            cause, cure = (
                "Neither the temporary folder nor the cache's has room to compile in",
                "Free some, or set TMPDIR.",
            )
        elif isinstance(self.__cause__, OSError):
            cause, cure = (
                "minigrad cannot write and load code in a temporary folder",
                "Set TMPDIR to one that allows it.",
            )
        if cause not in _warned:
            _warned.add(cause)
            warn(f"{cause}, so it runs on NumPy: the same numbers, more slowly. {cure} {self}", RuntimeWarning)


_warned: set[str] = set()


def settings() -> tuple[str, str, str]:
    """What the environment says of the compiler."""
    return os.environ.get("CC") or "cc", os.environ.get("MINIGRAD_CFLAGS", ""), os.environ.get("PATH", "")


def build(source: str, flags: Sequence[str] = (), units: Sequence[str] = ()) -> tuple[bytes, bool]:
    """The compiled source, and whether the cache lacked it. `units` are its pieces, to compile side by side."""
    if isinstance(compiler := _find_compiler(*settings()), str):
        raise CannotBuild(compiler)
    compiler = compiler._replace(command=(*compiler.command, *flags))
    if (library := cache.fetch(key := cache_key(source, compiler))) is not None:
        return library, False
    units = [source] if background.is_current() else units or [source]
    library = _in_scratch_folder(functools.partial(_compile, units, compiler))
    with background.before_exit:
        cache.store(key, library)
    return library, True


def open_library(library: bytes) -> ctypes.CDLL:
    return _in_scratch_folder(functools.partial(_open, library))


def close_library(library: ctypes.CDLL) -> None:
    _ctypes.dlclose(library._handle)


def load(source: str, flags: Sequence[str] = (), quietly: bool = False) -> ctypes.CDLL | None:
    """A library that stays loaded. If that cannot be had, warn, unless `quietly`, and return `None`."""
    try:
        return open_library(build(source, flags)[0])
    except CannotBuild as problem:
        if not quietly:
            problem.warn()
        return None


def cache_key(source: str, compiler: Compiler) -> str:
    return hashlib.sha256(repr((source, compiler, _processor())).encode()).hexdigest()


@functools.cache
def _processor() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            lines = {line for line in file if line.startswith(("model name", "flags", "Features", "CPU part"))}
    except OSError:
        lines = {platform.processor()}
    return platform.machine() + "".join(sorted(lines))


def _run(command: list[str], source: str, scratch: str | None = None) -> str:
    environment = {**os.environ, "TMPDIR": scratch} if scratch else None
    options: Any = {"env": environment, "process_group": background.process_group()}
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise CannotBuild(done.stderr.strip()[:1000] or f"it ended with status {done.returncode}")
    return done.stdout


@functools.cache
def _find_compiler(name: str, extra_flags: str, path: str) -> Compiler | str:
    """The command to compile with, or why there is none. `path` only keys the memo."""
    problem = ""
    for target in TARGETS:
        try:
            command = [*shlex.split(name), *FLAGS.split(), *target.split(), *shlex.split(extra_flags)]
            macros = _run([*command, "-dM", "-E", "-x", "c", "-"], "")
        except (CannotBuild, OSError, ValueError) as error:
            problem = str(error)
            continue
        if "__clang__" not in macros:  # at -O2, gcc would skip loops whose length is no multiple of a vector
            command.append("-fvect-cost-model=dynamic")
        return Compiler(tuple(command), "".join(sorted(macros.splitlines())))
    return problem


def _in_scratch_folder(work: Callable[[str], R]) -> R:
    """Try the system's temporary folder, then the cache's: either may be full, or not allow execution."""
    problem: Exception | None = None
    for folder in (tempfile.gettempdir, cache.folder):
        try:
            if place := folder():
                with background.scratch_folder(place) as scratch:
                    return work(scratch)
        except (CannotBuild, OSError) as error:
            problem = error
    raise CannotBuild(problem) from problem


def _compile(units: Sequence[str], compiler: Compiler, scratch: str) -> bytes:
    output = os.path.join(scratch, "step.so")
    if len(units) == 1:
        _run([*compiler.command, "-shared", "-x", "c", "-", "-o", output, "-lm"], units[0], scratch)
    else:
        from concurrent.futures import ThreadPoolExecutor

        objects = [os.path.join(scratch, f"unit{i}.o") for i in range(len(units))]
        commands = [[*compiler.command, "-c", "-x", "c", "-", "-o", name] for name in objects]
        with ThreadPoolExecutor(len(units)) as pool:
            list(pool.map(_run, commands, units, [scratch] * len(units)))
        _run([*compiler.command, "-shared", *objects, "-o", output, "-lm"], "", scratch)
    if not os.path.exists(output):
        raise CannotBuild("It wrote no library.")
    with open(output, "rb") as file:
        return file.read()


def _open(library: bytes, scratch: str) -> ctypes.CDLL:
    """Load from a private copy, so that damage to the cache cannot reach code that is running."""
    path = os.path.join(scratch, "step.so")
    with open(path, "wb") as file:
        file.write(library)
    return ctypes.CDLL(path)

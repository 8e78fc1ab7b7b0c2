"""From C source to a loaded library, with the system's compiler: `CC`, or else `cc`."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from minigrad.compiler import cache
from minigrad.core.errors import warn

R = TypeVar("R")

# No -ffast-math and no contraction: NaN, infinity and rounding must be as in plain mode.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math"
# The first that the compiler accepts says "for this processor".
TARGETS = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "")


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # its version and its target's features, as its predefined macros give them


class _NoCompiler(Exception):
    pass


_warned: set[str] = set()


def load(
    source: str, flags: Sequence[str] = (), quietly: bool = False, units: Sequence[str] = ()
) -> ctypes.CDLL | None:
    """The compiled source. If that cannot be had, warn once, unless `quietly`, and return `None`.

    `units`, if given, are the same source in pieces, which are compiled side by side.
    """
    name = os.environ.get("CC") or "cc"
    try:
        compiler = _find_compiler(name, os.environ.get("MINIGRAD_CFLAGS", ""), os.environ.get("PATH", ""))
        if isinstance(compiler, str):
            raise _NoCompiler(compiler)
        compiler = compiler._replace(command=(*compiler.command, *flags))
        key = cache_key(source, compiler)
        library = cache.fetch(key)
        if library is None:
            library = _in_scratch_folder(functools.partial(_compile, units or [source], compiler))
            cache.store(key, library)
        return _in_scratch_folder(functools.partial(_open, library))
    except (_NoCompiler, OSError) as problem:
        if name not in _warned and not quietly:
            _warned.add(name)
            warn(
                f"minigrad has no working C compiler, so it runs on NumPy: the same numbers, more slowly. "
                f"Install gcc or clang, or set CC. '{name}': {problem}",
                RuntimeWarning,
            )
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
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        raise _NoCompiler(done.stderr.strip()[:1000] or f"it ended with status {done.returncode}")
    return done.stdout


@functools.cache
def _find_compiler(name: str, extra_flags: str, path: str) -> Compiler | str:
    """The command to compile with, or why there is none. `path` only keys the memo."""
    problem = ""
    for target in TARGETS:
        try:
            command = [*shlex.split(name), *FLAGS.split(), *target.split(), *shlex.split(extra_flags)]
            macros = _run([*command, "-dM", "-E", "-x", "c", "-"], "")
        except (_NoCompiler, OSError, ValueError) as error:
            problem = str(error)
            continue
        if "__clang__" not in macros:  # at -O2, gcc would skip loops whose length is no multiple of a vector
            command.append("-fvect-cost-model=dynamic")
        return Compiler(tuple(command), "".join(sorted(macros.splitlines())))
    return problem


def _in_scratch_folder(work: Callable[[str], R]) -> R:
    """Try the system's temporary folder, then the cache's: either may be full, or not allow execution."""
    try:
        with tempfile.TemporaryDirectory(prefix="minigrad-") as scratch:
            return work(scratch)
    except OSError:
        if (folder := cache.folder()) is None:
            raise
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            return work(scratch)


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
    with open(output, "rb") as file:
        return file.read()


def _open(library: bytes, scratch: str) -> ctypes.CDLL:
    """Load from a private copy, so that damage to the cache cannot reach code that is running."""
    path = os.path.join(scratch, "step.so")
    with open(path, "wb") as file:
        file.write(library)
    return ctypes.CDLL(path)

"""From C source to a loaded library."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from minigrad.compiler import background, compilers, disk_cache, windows
from minigrad.compiler.compilers import Compiler
from minigrad.core.errors import warn
from minigrad.core.system import IN_A_BROWSER

R = TypeVar("R")

INSTALL = 'Run `pip install ".[compiler]"` in minigrad\'s folder or `pip install ziglang` anywhere, and restart Python.'
PATIENCE = 3.0  # seconds
_LIBRARY = "step.dll" if sys.platform == "win32" else "step.so"
# macOS scans each file for malware when it is first loaded, so there a library is loaded from the same file each time.
REUSES_FILES = sys.platform == "darwin"


class CannotBuild(Exception):
    def cause_and_cure(self) -> tuple[str, str]:
        if re.search(
            "No space left|NoSpaceLeft|quota exceeded|File too large|file size limit", str(self), re.IGNORECASE
        ):
            return "Neither the temporary folder nor the cache's has room to compile in", "Free some, or set TMPDIR."
        if isinstance(self.__cause__, OSError):
            return "minigrad cannot write and load code in a temporary folder", "Set TMPDIR to one that allows it."
        chosen, flags, _ = compilers.settings()
        if "this Python is built for" in str(self):
            cure = "Set CC to a compiler for that processor, or unset it." if chosen else INSTALL
            return "minigrad's C compiler is for another processor than Python is", cure
        if chosen:
            return f"minigrad has no working C compiler (CC is '{chosen}')", "Set CC to gcc or clang, or unset it."
        if flags:
            return f"minigrad has no C compiler that works with '{flags}'", "Correct MINIGRAD_CFLAGS, or unset it."
        if not isinstance(found := compilers.find(), str):
            return f"minigrad's C compiler ('{found.command[0]}') does not work", "Repair it, or set CC to another."
        return "minigrad has no working C compiler", INSTALL

    def warn(self) -> None:
        """Once for each compiler, or for each other cause."""
        if IN_A_BROWSER:  # where nothing can be done about it
            return
        cause, cure = self.cause_and_cure()
        if cause not in _warned:
            _warned.add(cause)
            warn(f"{cause}, so it runs on NumPy: the same numbers, more slowly. {cure} {self}", RuntimeWarning)


_warned: set[str] = set()
_asked_to_load: set[str] = set()  # sources


def find_compiler(flags: Sequence[str] = ()) -> Compiler:
    if isinstance(compiler := compilers.find(), str):
        raise CannotBuild(compiler)
    return compiler._replace(command=(*compiler.command, *flags))


def build(source: str, flags: Sequence[str] = (), units: Sequence[str] = ()) -> tuple[bytes, bool]:
    """The compiled source, and whether the cache lacked it. `units` are its pieces, to compile side by side."""
    compiler = find_compiler(flags)
    if (library := disk_cache.fetch(key := cache_key(source, compiler))) is not None:
        return library, False
    if compilers.is_zig(compiler.command):
        _prepare_zig(find_compiler())
    units = [source] if background.is_current() else units or [source]
    library = _in_scratch_folder(functools.partial(_compile, units, compiler))
    with background.before_exit:
        disk_cache.store(key, library)
    return library, True


@contextmanager
def meanwhile(source: str, flags: Sequence[str]) -> Iterator[None]:
    """Compile into the cache while the block runs. If that fails, `load` will try for itself."""
    with ExitStack() as stack:
        process, compiler = None, find_compiler(flags)
        is_wanted = source not in _asked_to_load and not background.is_current() and disk_cache.folder()
        if is_wanted and disk_cache.fetch(key := cache_key(source, compiler)) is None:
            with suppress(OSError, CannotBuild):
                if compilers.is_zig(compiler.command):
                    _prepare_zig(find_compiler())
                scratch = stack.enter_context(background.scratch_folder(tempfile.gettempdir()))
                process = stack.enter_context(_started(_linking(_write([source], scratch), compiler, scratch), scratch))
        yield
        if process:
            with suppress(OSError, CannotBuild):
                _wait_for(process)
                disk_cache.store(key, _read(scratch))


def open_library(library: bytes) -> ctypes.CDLL:
    if REUSES_FILES and (path := disk_cache.loadable_copy(library)):
        with suppress(OSError):
            return ctypes.CDLL(path)
    return _in_scratch_folder(functools.partial(_open, library))


def close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
        shutil.rmtree(os.path.dirname(library._name), ignore_errors=True)  # it could not go while it was loaded
    else:
        _ctypes.dlclose(library._handle)


def load(source: str, flags: Sequence[str] = (), quietly: bool = False) -> ctypes.CDLL | None:
    """A library that stays loaded. If that cannot be had, warn, unless `quietly`, and return `None`."""
    _asked_to_load.add(source)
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
        lines = {os.environ.get("PROCESSOR_IDENTIFIER", "")}  # on a Mac, the compiler's macros tell enough
    return sysconfig.get_platform() + "".join(sorted(lines))


@functools.cache
def _prepare_zig(compiler: Compiler) -> None:
    """Its first link ever builds its own libraries. An empty one tells that from a long compile."""
    how_long = "a minute or two" if sys.platform == "win32" else "some seconds"
    notice = f"\nminigrad: Zig is building its C library. That takes {how_long}, and only this once."
    timer = threading.Timer(PATIENCE, print, [notice], {"file": sys.stderr, "flush": True})
    timer.daemon = True
    timer.start()
    try:
        _in_scratch_folder(functools.partial(_compile, ["int nothing;"], compiler))
    finally:
        timer.cancel()


def _run(commands: list[list[str]], scratch: str) -> None:
    """Side by side."""
    with ExitStack() as stack:
        for process in [stack.enter_context(_started(command, scratch)) for command in commands]:
            _wait_for(process)


@contextmanager
def _started(command: list[str], scratch: str) -> Iterator[subprocess.Popen[bytes]]:
    """The process ends with the block."""
    folders = dict.fromkeys(["TMPDIR", "TMP", "TEMP", "ZIG_LOCAL_CACHE_DIR"], scratch)
    options: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    options |= {"env": os.environ | folders, "process_group": background.process_group()}
    if compilers.is_zig(command) and os.path.isabs(command[0]):
        options["cwd"] = scratch  # from each folder above its own, it would build its libraries anew
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, creationflags=windows.NO_CONSOLE, **options))
        stack.callback(process.wait)  # which Popen leaves out after Ctrl-C, and the files stay in use until then
        stack.callback(process.kill)
        stack.enter_context(windows.tied_to_this_block(process))
        yield process


def _wait_for(process: subprocess.Popen[bytes]) -> None:
    complaint = None
    while complaint is None:
        with suppress(subprocess.TimeoutExpired):
            complaint = process.communicate(timeout=windows.LONGEST_WAIT)[1].decode(errors="replace")
    if process.returncode:
        raise CannotBuild(complaint.strip()[:1000] or f"it ended with status {process.returncode}")


def _in_scratch_folder(work: Callable[[str], R]) -> R:
    """Try the system's temporary folder, then the cache's: either may be full, or not allow execution."""
    problem: Exception | None = None
    for folder in (tempfile.gettempdir, disk_cache.folder):
        try:
            if place := folder():
                with background.scratch_folder(place) as scratch:
                    return work(scratch)
        except (CannotBuild, OSError) as error:
            problem = error
    raise CannotBuild(problem) from problem


def _compile(units: Sequence[str], compiler: Compiler, scratch: str) -> bytes:
    inputs = _write(units, scratch)
    if len(units) > 1:
        _run([[*compiler.command, "-c", path, "-o", f"{path}.o"] for path in inputs], scratch)
        inputs = [f"{path}.o" for path in inputs]
    _run([_linking(inputs, compiler, scratch)], scratch)
    return _read(scratch)


def _write(units: Sequence[str], scratch: str) -> list[str]:
    paths = [os.path.join(scratch, f"unit{i}.c") for i in range(len(units))]
    for path, unit in zip(paths, units):
        with open(path, "wb") as file:
            file.write(unit.encode())
    return paths


def _linking(inputs: list[str], compiler: Compiler, scratch: str) -> list[str]:
    return [*compiler.command, "-shared", *inputs, "-o", os.path.join(scratch, _LIBRARY), "-lm"]


def _read(scratch: str) -> bytes:
    if not os.path.exists(path := os.path.join(scratch, _LIBRARY)):
        raise CannotBuild("It wrote no library.")
    with open(path, "rb") as file:
        return file.read()


def _open(library: bytes, scratch: str) -> ctypes.CDLL:
    """Load from a private copy, so that damage to the cache cannot reach code that is running."""
    path = os.path.join(scratch, _LIBRARY)
    with open(path, "wb") as file:
        file.write(library)
    return ctypes.CDLL(path)

"""Turns C source into a loaded library, by running the compiler that `compilers.py` finds.

`build` returns the bytes of a library, from `disk_cache.py` if they are there, and `open_library` loads such bytes with
ctypes. `load` does both. Every failure becomes a `CannotBuild`, after which the caller can fall back to NumPy.

The compiler may be *Zig*, whose toolchain also compiles C, and which pip installs as the package `ziglang`.
"""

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
PATIENCE = 3.0  # the seconds after which the user is told that Zig is busy with its one-off set-up
_LIBRARY = "step.dll" if sys.platform == "win32" else "step.so"
# macOS scans each file for malware when it is first loaded, so there a library is loaded from the same file each time.
REUSES_FILES = sys.platform == "darwin"


class CannotBuild(Exception):
    """Raised when C code cannot be compiled or loaded. Its text is the compiler's or the system's own message."""

    def cause_and_remedy(self) -> tuple[str, str]:
        """Return the likely cause in the user's terms, and a sentence that says how to fix it."""
        disk_is_full = "No space left|NoSpaceLeft|quota exceeded|File too large|file size limit"
        if re.search(disk_is_full, str(self), re.IGNORECASE):
            return "Neither the temporary folder nor the cache's has room to compile in", "Free some, or set TMPDIR."
        if isinstance(self.__cause__, OSError):
            return "minigrad cannot write and load code in a temporary folder", "Set TMPDIR to one that allows it."
        cc_variable, flags, _ = compilers.settings()
        if "this Python is built for" in str(self):
            remedy = "Set CC to a compiler for that processor, or unset it." if cc_variable else INSTALL
            return "minigrad's C compiler is for another processor than Python is", remedy
        if cc_variable:
            return f"minigrad has no working C compiler (CC is '{cc_variable}')", "Set CC to gcc or clang, or unset it."
        if flags:
            return f"minigrad has no C compiler that works with '{flags}'", "Correct MINIGRAD_CFLAGS, or unset it."
        found = compilers.find()
        if not isinstance(found, str):
            return f"minigrad's C compiler ('{found.command[0]}') does not work", "Repair it, or set CC to another."
        return "minigrad has no working C compiler", INSTALL

    def warn(self) -> None:
        """Warn that the code will run on NumPy instead. Each distinct cause is reported only once."""
        if IN_A_BROWSER:  # a browser never has a compiler, and the user can do nothing about that
            return
        cause, remedy = self.cause_and_remedy()
        if cause not in _warned:
            _warned.add(cause)
            warn(f"{cause}, so it runs on NumPy: the same numbers, more slowly. {remedy} {self}", RuntimeWarning)


_warned: set[str] = set()  # the causes that have been reported
_asked_to_load: set[str] = set()  # the sources that `load` has been called with


def find_compiler(flags: Sequence[str] = ()) -> Compiler:
    """Return the C compiler with these extra flags, or raise `CannotBuild` if there is none."""
    compiler = compilers.find()
    if isinstance(compiler, str):
        raise CannotBuild(compiler)
    return compiler._replace(command=(*compiler.command, *flags))


def build(source: str, flags: Sequence[str] = (), units: Sequence[str] = ()) -> tuple[bytes, bool]:
    """Return the bytes of the compiled library, and whether it had to be compiled because the disk cache lacked it.

    `units` may hold the same program in several pieces, which are then compiled in parallel. The background thread
    ignores the pieces, and runs only one compiler.
    """
    compiler = find_compiler(flags)
    key = cache_key(source, compiler)
    library = disk_cache.fetch(key)
    if library is not None:
        return library, False
    if compilers.is_zig(compiler.command):
        _prepare_zig(find_compiler())
    if background.is_current() or not units:
        units = [source]
    library = _in_scratch_folder(functools.partial(_compile, units, compiler))
    with background.before_exit:  # Python's exit waits for this lock, so it cannot cut the write short
        disk_cache.store(key, library)
    return library, True


@contextmanager
def compiling_ahead(source: str, flags: Sequence[str]) -> Iterator[None]:
    """Compile `source` into the disk cache while the block does other work, so that a later `load` finds it there.

    A failure of this compile is ignored, since `load` will then try for itself.
    """
    with ExitStack() as stack:
        compiler = find_compiler(flags)
        process = None
        is_wanted = source not in _asked_to_load and not background.is_current() and disk_cache.folder()
        if is_wanted and disk_cache.fetch(cache_key(source, compiler)) is None:
            with suppress(OSError, CannotBuild):
                if compilers.is_zig(compiler.command):
                    _prepare_zig(find_compiler())
                scratch = stack.enter_context(background.scratch_folder(tempfile.gettempdir()))
                command = _link_command(_write_units([source], scratch), compiler, scratch)
                process = stack.enter_context(_started(command, scratch))
        yield
        if process:
            with suppress(OSError, CannotBuild):
                _wait_for(process)
                disk_cache.store(cache_key(source, compiler), _read_library(scratch))


def open_library(library: bytes) -> ctypes.CDLL:
    """Load a library from its bytes."""
    if REUSES_FILES and (path := disk_cache.loadable_copy(library)):
        with suppress(OSError):
            return ctypes.CDLL(path)
    return _in_scratch_folder(functools.partial(_open, library))


def close_library(library: ctypes.CDLL) -> None:
    """Unload a library. None of its functions may be called afterwards."""
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
        # Windows did not let the library's scratch folder be deleted while the library was loaded.
        shutil.rmtree(os.path.dirname(library._name), ignore_errors=True)
    else:
        _ctypes.dlclose(library._handle)


def load(source: str, flags: Sequence[str] = (), quietly: bool = False) -> ctypes.CDLL | None:
    """Build and load a library that stays loaded. On failure, return None, with a warning unless `quietly` is set."""
    _asked_to_load.add(source)
    try:
        return open_library(build(source, flags)[0])
    except CannotBuild as problem:
        if not quietly:
            problem.warn()
        return None


def cache_key(source: str, compiler: Compiler) -> str:
    """Return a library's key in the disk cache. It covers the processor too, since the code is tuned for that."""
    return hashlib.sha256(repr((source, compiler, _processor())).encode()).hexdigest()


@functools.cache
def _processor() -> str:
    """Return a description of this machine's platform and processor, with the processor's features."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            lines = {line for line in file if line.startswith(("model name", "flags", "Features", "CPU part"))}
    except OSError:
        # A Mac lacks this variable too. But the key also has `Compiler.identity`, which names the processor's features.
        lines = {os.environ.get("PROCESSOR_IDENTIFIER", "")}
    return sysconfig.get_platform() + "".join(sorted(lines))


@functools.cache
def _prepare_zig(compiler: Compiler) -> None:
    """Have Zig do its one-off set-up, and tell the user if that takes long.

    The first time that Zig ever links anything, it builds its own C library. An almost empty source is compiled here,
    so that a long wait can only be due to that set-up, and not to a large program.
    """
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
    """Run the commands in parallel, and raise `CannotBuild` if any of them fails."""
    with ExitStack() as stack:
        for process in [stack.enter_context(_started(command, scratch)) for command in commands]:
            _wait_for(process)


@contextmanager
def _started(command: list[str], scratch: str) -> Iterator[subprocess.Popen[bytes]]:
    """Start a compiler that keeps its temporary files in `scratch`. It is killed if it outlasts the block."""
    folders = dict.fromkeys(["TMPDIR", "TMP", "TEMP", "ZIG_LOCAL_CACHE_DIR"], scratch)
    options: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    options |= {"env": os.environ | folders, "process_group": background.process_group()}
    if compilers.is_zig(command) and os.path.isabs(command[0]):
        # Zig would build its libraries anew for each working directory that lies above its own folder.
        options["cwd"] = scratch
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, creationflags=windows.NO_CONSOLE, **options))
        # After Ctrl-C, `Popen` does not wait for the process, but the files stay in use until it has ended.
        stack.callback(process.wait)
        stack.callback(process.kill)
        stack.enter_context(windows.tied_to_this_block(process))
        yield process


def _wait_for(process: subprocess.Popen[bytes]) -> None:
    """Wait for a compiler to end, and raise `CannotBuild` with its error output if it has failed."""
    error_output = None
    while error_output is None:
        with suppress(subprocess.TimeoutExpired):
            error_output = process.communicate(timeout=windows.LONGEST_WAIT)[1].decode(errors="replace")
    if process.returncode:
        raise CannotBuild(error_output.strip()[:1000] or f"it ended with status {process.returncode}")


def _in_scratch_folder(work: Callable[[str], R]) -> R:
    """Call `work` with the path of a new folder, and return its result.

    The system's temporary folder is tried first, and then the cache's, since either may be full or forbid execution.
    """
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
    """Compile the units and link them into one library, and return its bytes."""
    inputs = _write_units(units, scratch)
    if len(units) > 1:
        _run([[*compiler.command, "-c", path, "-o", f"{path}.o"] for path in inputs], scratch)
        inputs = [f"{path}.o" for path in inputs]
    _run([_link_command(inputs, compiler, scratch)], scratch)
    return _read_library(scratch)


def _write_units(units: Sequence[str], scratch: str) -> list[str]:
    """Write each unit to a C file, and return their paths."""
    paths = [os.path.join(scratch, f"unit{i}.c") for i in range(len(units))]
    for path, unit in zip(paths, units):
        with open(path, "wb") as file:
            file.write(unit.encode())
    return paths


def _link_command(inputs: list[str], compiler: Compiler, scratch: str) -> list[str]:
    return [*compiler.command, "-shared", *inputs, "-o", os.path.join(scratch, _LIBRARY), "-lm"]


def _read_library(scratch: str) -> bytes:
    path = os.path.join(scratch, _LIBRARY)
    if not os.path.exists(path):
        raise CannotBuild("It wrote no library.")
    with open(path, "rb") as file:
        return file.read()


def _open(library: bytes, scratch: str) -> ctypes.CDLL:
    """Load from a private copy, so that damage to the cache cannot reach code that is running."""
    path = os.path.join(scratch, _LIBRARY)
    with open(path, "wb") as file:
        file.write(library)
    return ctypes.CDLL(path)

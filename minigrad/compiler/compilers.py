"""Finds a C compiler that suits this Python, and chooses its flags. `toolchain.py` then runs that compiler.

The compiler is the one that `CC` names, or else the first that works among cc, gcc, clang and the `ziglang` package.
Each candidate is *probed*: it is asked to list its predefined macros, which show whether it works, what kind of
compiler it is, and which processor and system it makes code for.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from minigrad.compiler import windows
from minigrad.core.system import IN_A_BROWSER

# There is no -ffast-math and no fused multiply-add, since NaN, infinity and rounding must be as in eager mode.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math"
# Ways to say "optimise for this very processor". The first that the compiler accepts is used.
TARGETS = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "")
# This has the assembler use vector moves that do not need aligned memory.
_UNALIGNED = "-Wa,-muse-unaligned-vector-move"
# The arguments of the probe. It includes math.h so that it fails for a compiler that was installed without headers.
_LIST_MACROS = ("-dM", "-E", "-include", "math.h", "-x", "c", "-")
# For each processor, the macro by which a compiler says that it makes code for it, and the names that systems give it.
_PROCESSORS = {"x86_64": ("__x86_64__", {"x86_64", "amd64"}), "arm64": ("__aarch64__", {"arm64", "aarch64"})}

_settings_seen: set[tuple[str, str, str]] = set()  # the results of `settings` for which a search has been started
# The probes that `asking_early` has started, by the id of the process that started them and by their command.
_asked_early: dict[tuple[object, ...], subprocess.Popen[str]] = {}


class Compiler(NamedTuple):
    """A working C compiler."""

    command: tuple[str, ...]  # the program, with all its flags
    identity: str  # its predefined macros, which give its version, its C library's version and its target's features

    def macro(self, name: str) -> str | None:
        """Return the value of a predefined macro, or None if this compiler does not define it."""
        _, found, rest = self.identity.partition(f"#define {name} ")
        return rest.partition("\n")[0].strip('"') if found else None


def is_zig(command: Sequence[str]) -> bool:
    return any(os.path.basename(word).removesuffix(".exe") in ("zig", "ziglang") for word in command)


class _Unusable(Exception):
    """Raised with the reason why one candidate compiler cannot be used."""


def settings() -> tuple[str, str, str]:
    """Return the environment variables that decide which compiler is used: `CC`, `MINIGRAD_CFLAGS` and `PATH`."""
    return os.environ.get("CC", "").strip(), os.environ.get("MINIGRAD_CFLAGS", ""), os.environ.get("PATH", "")


def find() -> Compiler | str:
    """Return the compiler to use, or else a message that says why there is none."""
    current = settings()
    _settings_seen.add(current)
    return _find(*current)


@contextmanager
def asking_early() -> Iterator[None]:
    """Probe the most likely compiler while the block does other work, so that `find` need not wait for the answer."""
    with ExitStack() as stack:
        current = settings()
        if current not in _settings_seen:
            _settings_seen.add(current)
            chosen, extra_flags, _ = current
            with suppress(ValueError, IndexError, OSError):  # `find` will say what is wrong
                command = [*_command(_programs(chosen)[0], TARGETS[0], words_of(extra_flags)), *_LIST_MACROS]
                process = stack.enter_context(_start(command))
                key = (os.getpid(), *command)
                _asked_early[key] = process
                stack.callback(process.kill)
                stack.callback(_asked_early.pop, key, None)
        yield


@functools.cache
def _find(chosen: str, extra_flags: str, path: str) -> Compiler | str:
    """Do the work of `find`. `path` is a parameter only so that a change of `PATH` causes a new search."""
    if IN_A_BROWSER:
        return "A browser cannot run one."
    try:
        flags, programs = words_of(extra_flags), _programs(chosen)
    except ValueError as error:
        return f"CC or MINIGRAD_CFLAGS cannot be read: {error}."
    problems = []
    for program in programs:
        try:
            return _set_up(program, flags)
        except (_Unusable, OSError) as error:
            problems.append(f"{program[0]}: {error}")
    return "\n".join(problems) or "None of cc, gcc, clang and ziglang is installed."


def words_of(text: str) -> list[str]:
    """Split a command as a shell does, except that a lone path needs no quotes, and Windows has no escapes."""
    if os.path.isfile(text) or (text and os.path.isfile(f"{text}.exe")):
        return [text]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def _programs(chosen: str) -> list[list[str]]:
    """Return the commands to try: the one that the user has chosen with `CC`, or else all that are installed."""
    return [words_of(chosen)] if chosen else _installed()


def _installed() -> list[list[str]]:
    programs = []
    for name in ("cc", "gcc", "clang"):
        path = shutil.which(name)
        if path and not _is_stub(path):
            programs.append([name])
    package = importlib.util.find_spec("ziglang")
    if package and package.origin:
        # This is what `python -m ziglang cc` would run, but it saves starting a second Python.
        programs.append([os.path.join(os.path.dirname(package.origin), "zig"), "cc"])
    return programs


def _is_stub(path: str) -> bool:
    """Return whether this is a placeholder. With no developer tools, a Mac's cc, gcc and clang only open a dialog."""
    if sys.platform == "darwin" and os.path.dirname(path) == "/usr/bin":
        return not _succeeds(["/usr/bin/xcode-select", "--print-path"])
    return False


def _command(program: list[str], target: str, extra_flags: list[str]) -> list[str]:
    return [*program, *FLAGS.split(), *target.split(), *extra_flags]


def _set_up(program: list[str], extra_flags: list[str]) -> Compiler:
    """Probe one candidate, and return it with its flags. Raise `_Unusable` if this Python could not load its code."""
    compiler = _probe(program, extra_flags)
    bits = 8 * ctypes.sizeof(ctypes.c_void_p)
    if compiler.macro("__SIZEOF_POINTER__") != str(bits // 8):
        raise _Unusable(f"it is not a gcc or clang for {bits} bits, which this Python needs")
    if bool(compiler.macro("_WIN32")) != (sys.platform == "win32"):
        raise _Unusable("it makes code for another system")
    needed, made = python_processor(), _processor_of(compiler)
    if needed and made != needed:
        if sys.platform == "darwin" and compiler.macro("__apple_build_version__") and "-arch" not in program:
            # Apple's clang can make code for either processor, so it can serve a Python that runs under Rosetta.
            return _set_up([*program, "-arch", needed], extra_flags)
        raise _Unusable(f"it makes code for {made or 'another processor'}, but this Python is built for {needed}")
    return _with_own_flags(compiler)


def _probe(program: list[str], extra_flags: list[str]) -> Compiler:
    """Return the compiler with the first of `TARGETS` that it accepts, and with its predefined macros."""
    for target in TARGETS:
        command = _command(program, target, extra_flags)
        done = _ask([*command, *_LIST_MACROS])
        if not done.returncode:
            return Compiler((*command,), "\n".join(sorted(done.stdout.splitlines())))
    raise _Unusable(done.stderr.strip()[:1000] or f"it ended with status {done.returncode}")


def _with_own_flags(compiler: Compiler) -> Compiler:
    """Add the flags that only Zig or only gcc needs."""
    command = list(compiler.command)
    if is_zig(command):
        command.append("-g0")  # no debugging information
    elif not compiler.macro("__clang__"):
        # At -O2, gcc would not vectorise a loop whose length is not a multiple of a vector.
        command.append("-fvect-cost-model=dynamic")
        # Partial redundancy elimination is switched off. It carries comparisons across branches, which keeps a chain of
        # maxima from being vectorised.
        command.append("-fno-tree-pre")
        # Jump threading is switched off. It joins the branches of two choices, which then cannot become vector masks.
        command.append("-fno-thread-jumps")
        if compiler.macro("_WIN32"):
            # On Windows, gcc does not align the stack for AVX, but writes code as if it did. Either the assembler
            # makes up for that, or AVX has to be switched off.
            can_cope = _succeeds([*command, _UNALIGNED, "-c", "-x", "c", "-", "-o", os.devnull])
            command.append("-static")  # since Python would not look for gcc's own DLLs
            command.append(_UNALIGNED if can_cope else "-mno-avx")
    return compiler._replace(command=(*command,))


def python_processor() -> str | None:
    """Return the processor that this Python is built for: "x86_64", "arm64", or None for any other.

    Under emulation, that is not the machine's real processor.
    """
    name = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else os.uname().machine
    if sys.maxsize < 2**32:
        return None
    return next((processor for processor, (_, names) in _PROCESSORS.items() if name in names), None)


def _processor_of(compiler: Compiler) -> str | None:
    return next((processor for processor, (macro, _) in _PROCESSORS.items() if compiler.macro(macro)), None)


def _start(command: list[str]) -> subprocess.Popen[str]:
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, encoding="utf-8", errors="replace", creationflags=windows.NO_CONSOLE, **pipes)


def _ask(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run a command to its end and return its output. If `asking_early` has started it already, use that process."""
    with _asked_early.pop((os.getpid(), *command), None) or _start(command) as process:
        try:
            output = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _succeeds(command: list[str]) -> bool:
    return not _ask(command).returncode

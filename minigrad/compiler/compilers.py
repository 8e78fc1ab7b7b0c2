"""Finding a C compiler: `CC`, or else the first that works of cc, gcc, clang and the ziglang package's."""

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

# No -ffast-math and no contraction: NaN, infinity and rounding must be as in eager mode.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math"
# The first that the compiler accepts says "for this processor".
TARGETS = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "")
_UNALIGNED = "-Wa,-muse-unaligned-vector-move"
_LIST_MACROS = ("-dM", "-E", "-include", "math.h", "-x", "c", "-")  # some compilers come without headers
# For each processor, the macro by which a compiler says that it makes code for it, and the names that systems give it.
_PROCESSORS = {"x86_64": ("__x86_64__", {"x86_64", "amd64"}), "arm64": ("__aarch64__", {"arm64", "aarch64"})}

_settings_met: set[tuple[str, str, str]] = set()
_asked_early: dict[tuple[object, ...], subprocess.Popen[str]] = {}  # by the asking process's id and the command


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # its version, its C library's and its target's features, as its predefined macros give them

    def macro(self, name: str) -> str | None:
        _, found, rest = self.identity.partition(f"#define {name} ")
        return rest.partition("\n")[0].strip('"') if found else None


def is_zig(command: Sequence[str]) -> bool:
    return any(os.path.basename(word).removesuffix(".exe") in ("zig", "ziglang") for word in command)


class _Unusable(Exception):
    pass


def settings() -> tuple[str, str, str]:
    """What the environment says of the compiler."""
    return os.environ.get("CC", "").strip(), os.environ.get("MINIGRAD_CFLAGS", ""), os.environ.get("PATH", "")


def find() -> Compiler | str:
    """The compiler, or why there is none."""
    _settings_met.add(now := settings())
    return _find(*now)


@contextmanager
def asking_early() -> Iterator[None]:
    """The likely compiler answers `find`'s question while the block is busy with something else."""
    with ExitStack() as stack:
        if (now := settings()) not in _settings_met:
            _settings_met.add(now)
            with suppress(ValueError, IndexError, OSError):  # `find` will say what is wrong
                command = [*_command(_programs(now[0])[0], TARGETS[0], words_of(now[1])), *_LIST_MACROS]
                _asked_early[key := (os.getpid(), *command)] = process = stack.enter_context(_start(command))
                stack.callback(process.kill)
                stack.callback(_asked_early.pop, key, None)
        yield


@functools.cache
def _find(chosen: str, extra_flags: str, path: str) -> Compiler | str:
    """`path` only keys the memo."""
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
    """As a shell splits it, except that a program's path needs no quotes, and that Windows has no escapes."""
    if os.path.isfile(text) or (text and os.path.isfile(f"{text}.exe")):
        return [text]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def _programs(chosen: str) -> list[list[str]]:
    return [words_of(chosen)] if chosen else _installed()


def _installed() -> list[list[str]]:
    programs = [[name] for name in ("cc", "gcc", "clang") if (path := shutil.which(name)) and not _is_stub(path)]
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        # What `python -m ziglang cc` runs, without a second Python's start-up.
        programs.append([os.path.join(os.path.dirname(package.origin), "zig"), "cc"])
    return programs


def _is_stub(path: str) -> bool:
    """A Mac with no developer tools has all three names, and each only opens a dialog."""
    if sys.platform == "darwin" and os.path.dirname(path) == "/usr/bin":
        return not _succeeds(["/usr/bin/xcode-select", "--print-path"])
    return False


def _command(program: list[str], target: str, extra_flags: list[str]) -> list[str]:
    return [*program, *FLAGS.split(), *target.split(), *extra_flags]


def _set_up(program: list[str], extra_flags: list[str]) -> Compiler:
    for target in TARGETS:
        command = _command(program, target, extra_flags)
        done = _ask([*command, *_LIST_MACROS])
        if not done.returncode:
            break
    else:
        raise _Unusable(done.stderr.strip()[:1000] or f"it ended with status {done.returncode}")
    compiler = Compiler((*command,), "\n".join(sorted(done.stdout.splitlines())))
    bits = 8 * ctypes.sizeof(ctypes.c_void_p)
    if compiler.macro("__SIZEOF_POINTER__") != str(bits // 8):
        raise _Unusable(f"it is not a gcc or clang for {bits} bits, which this Python needs")
    if bool(compiler.macro("_WIN32")) != (sys.platform == "win32"):
        raise _Unusable("it makes code for another system")
    needed, made = python_processor(), _processor_of(compiler)
    if needed and made != needed:
        if sys.platform == "darwin" and compiler.macro("__apple_build_version__") and "-arch" not in program:
            return _set_up([*program, "-arch", needed], extra_flags)  # Apple's clang can serve a Python under Rosetta
        raise _Unusable(f"it makes code for {made or 'another processor'}, but this Python is built for {needed}")
    if is_zig(command):
        command.append("-g0")
    elif not compiler.macro("__clang__"):
        command.append("-fvect-cost-model=dynamic")  # at -O2, it would skip loops that are no multiple of a vector
        command.append("-fno-tree-pre")  # it carries comparisons across branches, so a chain of maxima stays scalar
        command.append("-fno-thread-jumps")  # it joins the branches of two choices, which then cannot become masks
        if compiler.macro("_WIN32"):  # there gcc does not align the stack for AVX, but writes code as if it did
            can_cope = _succeeds([*command, _UNALIGNED, "-c", "-x", "c", "-", "-o", os.devnull])
            command += ["-static", _UNALIGNED if can_cope else "-mno-avx"]  # Python won't look for gcc's own DLLs
    return compiler._replace(command=(*command,))


def python_processor() -> str | None:
    """What this Python is built for, if it is x86_64 or arm64. Under emulation that is not the machine's processor."""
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
    with _asked_early.pop((os.getpid(), *command), None) or _start(command) as process:
        try:
            output = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _succeeds(command: list[str]) -> bool:
    return not _ask(command).returncode

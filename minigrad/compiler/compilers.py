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
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.compiler import windows

# No -ffast-math and no contraction: NaN, infinity and rounding must be as in plain mode.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math"
# The first that the compiler accepts says "for this processor".
TARGETS = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "")
_UNALIGNED = "-Wa,-muse-unaligned-vector-move"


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
    return _find(*settings())


@functools.cache
def _find(chosen: str, extra_flags: str, path: str) -> Compiler | str:
    """`path` only keys the memo."""
    try:
        flags, programs = words_of(extra_flags), [words_of(chosen)] if chosen else _installed()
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


def _set_up(program: list[str], extra_flags: list[str]) -> Compiler:
    for target in TARGETS:
        command = [*program, *FLAGS.split(), *target.split(), *extra_flags]
        done = _ask([*command, "-dM", "-E", "-x", "c", "-"], "#include <math.h>\n")  # some come without headers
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
    if is_zig(command):
        command.append("-g0")
    elif not compiler.macro("__clang__"):
        command.append("-fvect-cost-model=dynamic")  # at -O2, it would skip loops that are no multiple of a vector
        command.append("-fno-tree-pre")  # it carries comparisons across branches, so a chain of maxima stays scalar
        if compiler.macro("_WIN32"):  # there gcc does not align the stack for AVX, but writes code as if it did
            can_cope = _succeeds([*command, _UNALIGNED, "-c", "-x", "c", "-", "-o", os.devnull])
            command += ["-static", _UNALIGNED if can_cope else "-mno-avx"]  # Python won't look for gcc's own DLLs
    return compiler._replace(command=(*command,))


def _ask(command: list[str], source: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=source, capture_output=True, encoding="utf-8", errors="replace", creationflags=windows.NO_CONSOLE
    )


def _succeeds(command: list[str]) -> bool:
    return not _ask(command).returncode

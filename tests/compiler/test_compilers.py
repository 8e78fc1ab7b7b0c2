"""Which C compiler is chosen, and what the self-check `python -m minigrad` prints."""

import gc
import os
import shutil
import subprocess
import sys

import pytest

import minigrad as mg
from minigrad import __main__ as self_check
from minigrad.compiler import compilers, toolchain
from minigrad.guards import opcodes
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="its compilers wrap cc in sh")
# The shell scripts of two mock compilers: one passes its arguments on to the real cc, and the other fails.
WORKS = f'PATH="{os.environ["PATH"]}" exec cc "$@"'
FAILS = "echo math.h is missing >&2; exit 1"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hide every compiler, and return a function that installs a shell script under a compiler's name."""
    (package := tmp_path / "ziglang").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(toolchain, "_warned", set())

    def install(name, script):
        if name == "zig":
            monkeypatch.delitem(sys.modules, "ziglang")
            monkeypatch.syspath_prepend(tmp_path)
        (path := (package if name == "zig" else tmp_path) / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        compilers._find.cache_clear()

    return install


def test_the_first_compiler_that_works_is_chosen(install, monkeypatch):
    for name in ("zig", "clang", "gcc", "cc"):
        install(name, f"shift; {WORKS}" if name == "zig" else WORKS)  # Zig is called as `zig cc`
        assert os.path.basename(compilers.find().command[0]) == name
    install("cc", FAILS)
    install("gcc", "echo '#define __SIZEOF_POINTER__ 4'")
    assert compilers.find().command[0] == "clang"
    monkeypatch.setenv("CC", "gcc")
    assert "for 64 bits" in compilers.find()


def test_with_no_compiler_one_warning_gives_the_command_to_install_one(install):
    install("gcc", FAILS)
    with pytest.warns(RuntimeWarning, match=r'pip install "\.\[compiler\]".*gcc: math.h is missing') as caught:
        assert [mg.jit(f)(mg.zeros(())).item() for f in (mg.exp, mg.cos)] == [1, 1]
    assert len(caught) == 1


@pytest.mark.parametrize("has_tools", [False, True])
def test_a_macs_stubs_are_never_run(install, monkeypatch, has_tools):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(compilers, "_succeeds", lambda command: "xcode-select" in command[0] and has_tools)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        assert compilers._installed() == ([["cc"], ["gcc"], ["clang"]] if has_tools else [])


def for_the_other_processor(*more_macros):
    """Return the script of a compiler that claims to make code for Arm on x86, and for x86 on Arm."""
    ours, other = "__x86_64__", "__aarch64__"
    if compilers.python_processor() != "x86_64":
        ours, other = other, ours
    macros = [f"-U{ours}", *(f"-D{macro}" for macro in (other, *more_macros))]
    return WORKS.replace('"$@"', " ".join(["-dM -E -x c /dev/null", *macros]))


def test_a_compiler_for_another_processor_is_passed_over_or_named(install, capsys):
    install("cc", for_the_other_processor())
    with pytest.warns(RuntimeWarning, match=f"another processor.*ziglang.*built for {compilers.python_processor()}"):
        assert mg.jit(mg.exp)(mg.zeros(())).item() == 1
    assert self_check.main() == 1
    assert "another processor" in rows(capsys.readouterr().out)["Compiler"]
    install("zig", f"shift; {WORKS}")
    assert compilers.is_zig(compilers.find().command)


def test_apples_clang_is_told_which_processor_python_is_built_for(install, monkeypatch):
    foreign = for_the_other_processor("__apple_build_version__")
    install("cc", f'[ "$1" = -arch ] && shift 2 && {WORKS}\n{foreign}')
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        assert compilers.find().command[:3] == ("cc", "-arch", compilers.python_processor())


def test_a_slow_first_link_by_zig_is_explained_once(install, monkeypatch, capsys):
    install("zig", f"shift; {WORKS}")
    monkeypatch.setattr(toolchain, "PATIENCE", 0)
    assert [mg.jit(f)(mg.zeros(())).item() for f in (mg.exp, mg.cos)] == [1, 1]
    assert capsys.readouterr().err.count("Zig is building") == 1


def rows(text):
    """Return the lines of the self-check's output as a dict, by their labels."""
    return {line[:10].strip(): line[10:] for line in text.splitlines()}


@pytest.mark.slow
def test_the_self_check_passes_here():
    done = subprocess.run([sys.executable, "-m", "minigrad"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    said = rows(done.stdout)
    assert mg.__version__ in said["minigrad"] and "numpy 2" in said["Packages"] and "bits" in said["Vectors"]
    assert os.environ["MINIGRAD_CACHE_DIR"] in said["Cache"] and "compiled" in said["Step"] and said["Threads"]
    assert "skip its Python" in said["Replay"]


def test_the_self_check_names_a_python_that_is_too_new(monkeypatch, capsys):
    monkeypatch.setattr(opcodes, "NEWEST_PYTHON", (3, 10))
    assert self_check.main() == 1
    said = capsys.readouterr().out
    assert "instructions of Python 3." in rows(said)["Tracing"] and "Upgrade minigrad" in said
    assert said.count("FAILED") == 1 and "eager mode" in rows(said)["Step"]


def test_the_self_check_says_why_a_step_is_not_replayed(monkeypatch):
    assert self_check._replay()
    monkeypatch.setattr(self_check.math, "sqrt", lambda x: os.getpid())
    with pytest.raises(self_check._Problem, match="on every call.*getpid"):
        self_check._replay()


def test_the_self_check_gives_a_fix_for_each_failure(install, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file is in the way")
    assert self_check.main() == 1
    said = capsys.readouterr().out
    assert "Set MINIGRAD_CACHE_DIR" in said and ".[compiler]" in said and said.count("FAILED") == 2
    assert "cuda:1" in rows(said)["GPUs"] and "eager mode" in rows(said)["Step"]


@pytest.mark.slow
def test_the_self_check_outlives_code_that_crashes(tmp_path, monkeypatch):
    (tmp_path / "crash.h").write_text("__attribute__((constructor)) static void crash(void) { __builtin_trap(); }\n")
    monkeypatch.setenv("MINIGRAD_CFLAGS", f"-O0 -include '{tmp_path / 'crash.h'}'")
    with pytest.raises(self_check._Problem, match="ended with status -.*CC to another"):
        self_check._step()


def test_a_first_call_asks_the_compiler_once_and_before_tracing_ends(install, tmp_path):
    install("cc", f'case "$*" in *-dM*) echo >> {tmp_path}/asked;; esac; {WORKS}')

    def f(x):
        assert compilers._asked_early
        return x + 1

    assert mg.jit(f)(mg.zeros(())).item() == 1
    assert (tmp_path / "asked").read_text() == "\n" and not compilers._asked_early


def test_a_first_call_that_fails_kills_the_compiler_query_and_restarts_the_garbage_collector(install):
    install("cc", "while :; do :; done")
    asked = []
    with pytest.raises(ZeroDivisionError):
        mg.jit(lambda: asked.extend(compilers._asked_early.values()) or 1 / 0, frozen=True)()
    assert gc.isenabled() and not compilers._asked_early and [process.returncode for process in asked] == [-9]

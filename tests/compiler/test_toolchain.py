"""Running the C compiler, the cache of compiled code on disk, and what happens when either of them fails."""

import concurrent.futures
import shutil
import stat
import sys
from pathlib import Path

import pytest

import minigrad as mg
from minigrad import optim
from minigrad.compiler import code_cache, disk_cache, toolchain
from tests.helpers import assert_close, leaf, python

PROGRAM = "import minigrad as mg; print(mg.jit(lambda x: (x @ x).sum())(mg.ones((3, 3))).item())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def works(size=2):
    """Return whether a small function compiles and runs correctly with nothing in memory, as in a new process."""
    code_cache._latest.clear()
    return mg.jit(lambda x: x * 2)(mg.ones(size)).tolist() == [2] * size


def test_the_cache_is_private_and_saves_the_second_compile(folder, compiles):
    assert works() and works() and works(3)
    assert len(compiles) == len(disk_cache.entries(folder)) == 2
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 or sys.platform == "win32"


def test_the_key_covers_source_flags_compiler_and_processor(monkeypatch):
    compiler = toolchain.Compiler(("cc", "-O2"), "version 1")
    others = [compiler._replace(command=("cc", "-O1")), compiler._replace(identity="version 2")]
    keys = {toolchain.cache_key("b", compiler), *(toolchain.cache_key("a", c) for c in (compiler, *others))}
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    assert len({*keys, toolchain.cache_key("a", compiler)}) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:5000] + b"\xcc" + b[5001:]])
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    running = mg.jit(lambda x: x * 2)
    running(mg.ones(2))
    (entry,) = map(Path, disk_cache.entries(folder))
    entry.write_bytes(damage(entry.read_bytes()))
    assert works() and works() and running(mg.ones(2)).tolist() == [2, 2]
    assert len(compiles) == 2


def test_an_entry_under_another_key_is_not_run(folder):
    assert works(2) and works(3)
    first, second = map(Path, disk_cache.entries(folder))
    shutil.copy(first, second)
    assert works(2) and works(3)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such permissions")
def test_a_folder_that_others_can_write_to_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert works()
    assert not disk_cache.entries(folder)


def test_the_cache_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_ENTRIES", 2)
    assert all(map(works, range(2, 6)))
    assert len(disk_cache.entries(folder)) == 2


@pytest.mark.slow
def test_a_home_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "home").write_text("a file, so that not even root can make a folder in it")
    done = python(
        "-c", PROGRAM, HOME=tmp_path / "home", LOCALAPPDATA=tmp_path / "home", MINIGRAD_CACHE_DIR="", XDG_CACHE_HOME=""
    )
    assert (done.stdout, done.stderr) == ("27.0\n", "")


@pytest.mark.slow
def test_several_processes_fill_one_cache_at_once(folder):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: python("-c", PROGRAM), range(4)))
    assert {(done.stdout, done.stderr) for done in runs} == {("27.0\n", "")}
    assert len(disk_cache.entries(folder)) == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "cc -include no-such-header.h"])
def test_with_no_working_compiler_there_is_one_warning_and_the_right_numbers(folder, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    w, opt = leaf(1), optim.SGDConfig().init()
    step = mg.jit(lambda lr: opt.step(lr, [w], (2 * w).backward())[0])
    with pytest.warns(RuntimeWarning, match="C compiler") as caught:
        results = [step(0.1), step(0.2)]
        assert works()
    assert len(caught) == 1
    assert_close([result.item() for result in results], [0.8, 0.4])
    assert "segment_0" in step.source()


def test_what_is_compiled_meanwhile_is_in_the_cache_and_a_failure_there_does_no_harm(compiles):
    good, bad = "int seven(void) { return SEVEN; }", "This is no C."
    with toolchain.compiling_ahead(bad, []), toolchain.compiling_ahead(good, ["-DSEVEN=7"]):
        assert works()
    assert (toolchain.load(good, ["-DSEVEN=7"]).seven(), len(compiles)) == (7, 1)
    assert toolchain.load(bad, quietly=True) is None

"""Runs CUDA source on the CPU, by compiling it with g++. Where that fails, the tests that need it are skipped."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from tests.helpers import lacking, program_path

HEADER = Path(__file__).with_name("emulation.h").read_text()
FIBERS = Path(__file__).with_name("fibers.c").read_text()
# A trial in which two threads pass a barrier. It runs as a separate program, since it crashes on a system that cannot
# switch stacks.
PROBE = """
static unsigned passed;
static void count(void **unused) { fiber_wait(AT_BARRIER), passed++; }
int main(void) { unsigned thread; return run_block(count, 0, 2, &thread) || passed != 2; }
"""


def _gxx(flags, text, language="c++"):
    return subprocess.run(
        [program_path("g++"), "-x", language, "-", *flags], input=text, capture_output=True, text=True
    )


def _load(flags, text, language="c++"):
    with tempfile.TemporaryDirectory() as folder:
        done = _gxx(["-shared", "-fPIC", "-w", *flags, "-o", f"{folder}/library.so"], text, language)
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(f"{folder}/library.so")


@functools.cache
def _load_fibers():
    """Return the library built from `fibers.c`, or None if fibers do not work on this system."""
    with tempfile.TemporaryDirectory() as folder:
        probe = f"{folder}/probe"
        if _gxx(["-O1", "-o", probe], FIBERS + PROBE, "c").returncode or subprocess.run([probe]).returncode:
            return None
    return _load(["-O1"], FIBERS, "c")


@functools.lru_cache(8)
def build(source):
    """Compile CUDA source for the CPU. Return the library, and the number of parameters of each kernel by name."""
    fibers = _load_fibers() or lacking("ucontext, with which the tests run CUDA's threads on the CPU")
    expanded = source.replace("MG_KERNEL void", "__global__ void")
    kernels = {
        name: len(parameters.split(",")) for name, parameters in re.findall(r"__global__ void (\w+)\((.*?)\)", expanded)
    }
    launchers = [
        f"LAUNCHER({name}, {', '.join(f'ARGUMENT({i})' for i in range(count))})" for name, count in kernels.items()
    ]
    library = _load(["-std=gnu++17", "-fno-builtin", "-ffp-contract=off"], "\n".join([HEADER, source, *launchers]))
    library.use_fibers(fibers.fiber_wait, fibers.run_block)
    return library, kernels


def launch(library, kernels, name, blocks, threads, arguments):
    """Run the kernel called `name`. `arguments` holds the bytes of each of its arguments."""
    assert len(arguments) == kernels[name]
    assert 0 < blocks < 2**31 and 0 < threads <= 1024
    buffers = [ctypes.create_string_buffer(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    assert not library[f"launch_{name}"](blocks, threads, pointers), "some threads skipped a barrier"

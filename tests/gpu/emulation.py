"""Runs CUDA text on the CPU, under g++."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

HEADER = Path(__file__).with_name("emulation.h").read_text()


def _gxx(flags, text, language="c++"):
    done = subprocess.run(["g++", "-x", language, "-", *flags], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


@functools.cache
def _load_fibers():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-O1", "-fcf-protection=none", "-o", f"{folder}/fibers.so"]
        _gxx(flags, Path(__file__).with_name("fibers.c").read_text(), "c")
        return ctypes.CDLL(f"{folder}/fibers.so", ctypes.RTLD_GLOBAL)


@functools.lru_cache(8)
def build(source):
    """The library, and how many parameters each kernel has."""
    _load_fibers()
    expanded = source.replace("MG_KERNEL void", "__global__ void")
    kernels = {
        name: len(parameters.split(",")) for name, parameters in re.findall(r"__global__ void (\w+)\((.*?)\)", expanded)
    }
    launchers = [
        f"LAUNCHER({name}, {', '.join(f'ARGUMENT({i})' for i in range(count))})" for name, count in kernels.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-w", "-fno-builtin", "-ffp-contract=off", "-o", f"{folder}/kernels.so"]
        _gxx(flags, "\n".join([HEADER, source, *launchers]))
        return ctypes.CDLL(f"{folder}/kernels.so"), kernels


def launch(library, kernels, name, blocks, threads, arguments):
    """`arguments` holds the bytes of each one."""
    assert len(arguments) == kernels[name]
    assert 0 < blocks < 2**31 and 0 < threads <= 1024
    buffers = [ctypes.create_string_buffer(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    assert not library[f"launch_{name}"](blocks, threads, pointers), "some threads skipped a barrier"

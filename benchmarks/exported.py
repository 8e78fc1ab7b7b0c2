"""Time one input through the digits net and the small CNN, as exported C and in ONNX Runtime, each on one thread.

Both are called from Python, with their arrays bound beforehand. The environment variable `CC` picks the C compiler.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import minigrad as mg
from minigrad import nn

FLAGS = ("-O2 -march=native", "-O2")
ROUNDS, CALLS = 200, 50


def block(channels_in: int, channels_out: int) -> nn.Module:
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels_out), nn.ReLU())


def models() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """Return the models of examples/digits.py and examples/cnn.py, each with the shape of one input."""
    digits = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))
    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU())
    cnn = nn.Sequential(block(1, 16), block(16, 32), head, nn.Linear(128, 10))
    return {"digits": (digits.eval(), (1, 64)), "cnn": (cnn.eval(), (1, 1, 28, 28))}


def in_c(source: Path, flags: str, x: np.ndarray, y: np.ndarray) -> Callable[[], object]:
    library = source.with_name(f"{source.stem}{FLAGS.index(flags)}.so")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, *flags.split(), "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    function = ctypes.CDLL(str(library))[source.stem]
    return functools.partial(function, ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data))


def in_onnx_runtime(path: Path, x: np.ndarray, y: np.ndarray) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, x)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return functools.partial(session.run_with_iobinding, binding)


def seconds(call: Callable[[], object]) -> float:
    # One untimed call refills the processor's cache, which the previous contender has just used.
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def measure(name: str, model: nn.Module, shape: tuple[int, ...], folder: Path) -> list[float]:
    """Check each way of running the model, and return its best time over many alternating rounds."""
    x = np.random.default_rng(0).random(shape, np.float32)
    expected = model(x).numpy()
    y, source, onnx_file = np.empty_like(expected), folder / f"{name}.c", folder / f"{name}.onnx"
    for path in (source, onnx_file):
        mg.export(model, (x,), path)
    calls = [*(in_c(source, flags, x, y) for flags in FLAGS), in_onnx_runtime(onnx_file, x, y)]
    for call in calls:
        y[:] = np.nan
        call()
        np.testing.assert_allclose(y, expected, atol=1e-4)
    return np.min([[seconds(call) for call in calls] for _ in range(ROUNDS)], axis=0).tolist()


if __name__ == "__main__":
    mg.seed(0)
    print(f"| µs for one input | {' | '.join(f'C, `{flags}`' for flags in FLAGS)} | ONNX Runtime |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, (model, shape) in models().items():
            times = measure(name, model, shape, Path(scratch))
            print(f"| {name} | {' | '.join(f'{each * 1e6:.1f}' for each in times)} |")

"""What can be proved with no GPU: the errors, the traffic, real NVRTC, and the mock's likeness to CuPy."""

import importlib.machinery
import json
import os
import re
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cuda import cublas, updates
from minigrad.compiler.cuda.thread_mapping import OPTIONS
from minigrad.core import gpu
from minigrad.nn import functional as F
from minigrad.optim import kernels
from tests.gpu import mock_cupy
from tests.helpers import leaf, python
from tests.op_table import ROWS

GPU = "cuda:1"
needs_cupy = pytest.mark.skipif(
    not importlib.machinery.PathFinder.find_spec("cupy") and not os.environ.get("MINIGRAD_REQUIRE_PEERS"),
    reason="CuPy is not installed",
)


def refuse():
    raise mock_cupy.CUDARuntimeError("cudaErrorNoDevice")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "CuPy is not installed.*pip install 'cupy-cuda13x.ctk.'"),
        ({"driverGetVersion": lambda: 0}, "no NVIDIA driver"),
        ({"driverGetVersion": lambda: 12040}, "driver is for CUDA 12.*cupy-cuda12x"),
        ({"getDeviceCount": refuse}, "offers no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_missing_gpu_is_explained_by_its_true_cause(run, monkeypatch, change, message):
    monkeypatch.setattr(gpu, "_survey", gpu._survey.__wrapped__)
    if change is None:
        monkeypatch.setitem(sys.modules, "cupy", None)
    for name, function in (change or {}).items():
        monkeypatch.setattr(mock_cupy.cupy.cuda.runtime, name, function)
    model = nn.Linear(1, 1)
    assert mg.devices() == ["cpu"]
    for action in (
        lambda: model.to("cuda"),
        run(lambda: mg.ones(1, device="cuda")),
        run(lambda: model.bias.to("cuda")),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    assert model.weight.device == "cpu"


@pytest.mark.parametrize("broken", [{0}, {0, 1}])
def test_a_gpu_that_cannot_compile_is_not_listed_and_says_why(monkeypatch, broken):
    def arange(count):
        if mock_cupy.cupy.zeros(1).device.id in broken:
            raise RuntimeError('Failure finding "libnvrtc.so.13"')

    monkeypatch.setattr(gpu, "_fault", gpu._fault.__wrapped__)
    monkeypatch.setattr(gpu._module(), "arange", arange)
    assert mg.devices() == ["cpu", *(f"cuda:{i}" for i in {0, 1} - broken)]
    with pytest.raises(mg.DeviceError, match=r"(?s)'cuda:0'.*libnvrtc.*pip install 'cupy-cuda13x\[ctk\]'"):
        mg.ones(1, device="cuda")


@pytest.mark.parametrize(
    ("capability", "remedy"), [("61", r"is 6.1, and CUDA 13 needs 7.5.*install 'cupy-cuda12x"), ("75", "GPU is free")]
)
def test_a_card_that_is_too_old_for_cuda_13_is_sent_to_cuda_12(monkeypatch, capability, remedy):
    def arange(count):
        raise RuntimeError("NVRTC_ERROR_INVALID_OPTION")

    monkeypatch.setattr(gpu, "_fault", gpu._fault.__wrapped__)
    monkeypatch.setattr(gpu._module(), "arange", arange)
    monkeypatch.setattr(mock_cupy.Device, "compute_capability", capability)
    with pytest.raises(mg.DeviceError, match=f"(?s){remedy}"):
        mg.ones(1, device="cuda")


@pytest.mark.parametrize(("capability", "mebibytes"), [("80", 4), ("90", 32), ("100", 32)])
def test_cublas_gets_the_workspace_that_is_advised_for_the_card(monkeypatch, capability, mebibytes):
    monkeypatch.setattr(mock_cupy.Device, "compute_capability", capability)
    assert cublas.new_workspace(mock_cupy.cupy, mg.Device("cuda")).size == mebibytes << 20


def test_an_eager_update_sends_its_rate_once_and_never_waits():
    model, opt = nn.Linear(3, 3).to(GPU), optim.AdamWConfig().init()
    for _ in range(2):
        grads = model(mg.ones(3, device=GPU)).sum().backward()
        mock_cupy.traffic.clear()
        opt.step(0.1, model, grads)
    assert mock_cupy.traffic == {"to GPU": 1}


@needs_cupy
@pytest.mark.slow
def test_the_real_cupy_finds_a_gpu_or_says_why_not():
    code = (
        "import minigrad as mg\ntry: print(mg.ones(1, device='cuda').device)\nexcept ValueError as error: print(error)"
    )
    assert re.search("^cuda:0|no NVIDIA driver|no GPU|driver is for CUDA", python("-c", code).stdout)


def test_a_compiled_step_copies_only_its_flag_to_the_host():
    model = nn.Sequential(nn.Embedding(9, 300), nn.Dropout(), nn.LayerNorm(300), nn.Linear(300, 9)).to(GPU)
    opt = optim.AdamWConfig(grad_clipping=optim.GradientClippingConfig.global_norm(1.0)).init()
    step = mg.jit(lambda x, lr: opt.step(lr, model, F.cross_entropy(model(x), x).backward()) and None)
    x = mg.arange(9, device=GPU)
    step(x, 0.1)
    mock_cupy.traffic.clear()
    step(x, 0.2)
    assert mock_cupy.traffic["to host"] == 1
    assert mock_cupy.traffic["to GPU"] == 1
    assert "through cuBLAS" in step.source() and 'extern "C" __global__' in step.source()


def test_the_updates_are_one_launch_each():
    w, m, v, grad = (mg.ones(1000, device=GPU) for _ in range(4))
    mock_cupy.traffic.clear()
    optim.adamw_update(w, grad, m, v, optim.AdamParams(0.1, 0.9, 0.999, 1e-8, 0, 1))
    optim.sgd_update(w, grad, 0.1)
    assert mock_cupy.traffic == {"launches": 2, "one by one": 2}


def every_kind_of_kernel(inputs, whole):
    results = []
    for row, leaves in zip(ROWS * 2, inputs):
        out = row.function(*leaves)
        results += [out, *(out.sum().backward().values() if out.requires_grad else ())]
    for x in whole:
        y = x.detach()
        y[[1, 1]] = x[:2]
        results += [y, x.at[[0, 0]].add(x[0]), x @ x.T, x.max(0), x.min(), x.cumsum(1), x.relu(), abs(x) * x]
        results += [x // 3, x % 3, x**x, x.sign(), -x] if x.dtype != bool else []
    a = inputs[0][0].detach()[:, :2]
    results += [mg.linalg.inv(a), mg.linalg.cholesky(a), mg.linalg.det(a), *mg.linalg.slogdet(a)]
    results += [mg.while_loop(lambda x: x.sum() < 9, lambda x: x + x[x.argmax(0)], a, max_steps=5)]
    long = mg.broadcast_to(a[:, :1], (2, 600)).copy()
    results += [long.cumsum(1), long[:, :40] @ long[:, :40].T]
    results += [long.at[:, long[0].astype("int64")].set(1)]
    return results, mg.broadcast_to(inputs[0][0], (99_999, 2, 3)).sum(0)


NVRTC = """
import json, sys
from cupy.cuda import nvrtc
for source in json.load(open(sys.argv[1])):
    program = nvrtc.createProgram(source, "step.cu", [], [])
    try:
        nvrtc.compileProgram(program, sys.argv[2:])
    except nvrtc.NVRTCError:
        sys.exit(nvrtc.getProgramLog(program))
    print(len(nvrtc.getCUBIN(program)))
"""


@needs_cupy
@pytest.mark.slow
def test_every_kind_of_kernel_compiles_with_nvrtc(tmp_path):
    inputs = [[leaf(x, dtype, GPU) for x in row.inputs()] for dtype in ("float32", "float64") for row in ROWS]
    whole = [mg.ones((2, 2), dtype, GPU) for dtype in ("bool", "int8", "int32", "int64", "uint8", "uint64")]
    source = mg.jit(every_kind_of_kernel).source(inputs, whole)
    kinds = set(re.findall(r"PART void ([a-z]+)_", source))
    assert kinds == {"loop", "matmul", "gather", "scatter", "move", "zero", "scan", "check", "matrix", "iterations"}
    (tmp_path / "sources.json").write_text(json.dumps([source, updates.source(kernels._adamw, 6, 4, mg.float32)]))
    sizes = python("-c", NVRTC, tmp_path / "sources.json", "--gpu-architecture=sm_80", *OPTIONS).stdout.split()
    assert len(sizes) == 2 and all(map(int, sizes))


SIGNATURES = """
import functools, inspect, json, sys
import cupy, cupyx.scipy.special
for name, keywords in json.loads(sys.argv[1]).items():
    path = name.split(".")
    member = functools.reduce(getattr, path[1:], cupyx) if path[0] == "cupyx" else functools.reduce(getattr, path, cupy)
    try:
        known = str(inspect.signature(member))
    except (TypeError, ValueError):  # compiled code states its signature in its docstring
        known = member.__doc__.strip().partition("\\n")[0] if keywords else ""
    known += " out" * isinstance(member, cupy.ufunc)
    for keyword in keywords:
        if keyword not in known:
            print(name, keyword, known)
"""


@needs_cupy
@pytest.mark.slow
def test_cupy_has_every_name_and_keyword_that_the_mock_offers():
    others = [
        "copyto",
        "may_share_memory",
        "nan",
        "add.at",
        "maximum.at",
        "cuda.Device.synchronize",
        "RawModule.compile",
        "RawModule.get_function",
        "cuda.get_current_stream",
        "cuda.Stream.begin_capture",
        "cuda.Stream.end_capture",
        "cuda.Graph.launch",
        "cuda.Device.compute_capability",
        "cuda.alloc_pinned_memory",
        "cuda.Event.done",
        "cuda.Event.synchronize",
        *(f"cuda.Stream.{name}" for name in ("use", "record", "wait_event", "synchronize")),
        "cuda.MemoryPointer.copy_from_host_async",
    ]
    others += [f"cuda.runtime.{name}" for name in vars(mock_cupy.cupy.cuda.runtime) if not name.startswith("_")]
    others += [f"ndarray.{name}" for name in vars(mock_cupy.ndarray) if not name.startswith("_")]
    offered = dict.fromkeys(others, ()) | mock_cupy.KEYWORDS | {"cupyx.errstate": ["linalg"]}
    assert python("-c", SIGNATURES, json.dumps(offered)).stdout == ""


def test_the_mock_refuses_what_a_gpu_would_get_wrong():
    cupy = mock_cupy.cupy
    with cupy.cuda.Device(1):
        x = cupy.arange(3)
        assert x[cupy.asarray(np.array([5]))].item() == 2
        for mistake in (lambda: x + np.ones(3), lambda: np.asarray(x), lambda: x.sum(initial=0)):
            with pytest.raises(TypeError):
                mistake()
        x[1:] += 1
        with pytest.raises(RuntimeError, match="overlap"):
            x[1:] = x[:-1]
        assert x.get().tolist() == [0, 2, 3]
    with pytest.raises(ValueError, match="current"):
        x + 1

"""What mg.jit offers on the CPU holds on a GPU, where arguments reach a captured graph through fixed buffers."""

import pickle
import threading
import time

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, need_a_compiler, python_runs, the_bridge


@mg.jit
def windowed(x, i, places, scale, shift):
    return x[i : i + 3] * scale + i + x[mg.tensor(places, device=x.device)].sum() + shift


def test_arguments_vary_from_replay_to_replay(gpu):
    step, data = mg.jit(windowed.__wrapped__), np.arange(40.0)
    for i in range(8):
        x, on_gpu = (mg.tensor(data + i, device=device)[:: 1 + i % 2][:20] for device in ("cpu", gpu))
        rest = i, [i, 19 - i, 0], 0.5 + i, np.full(3, -1.0 * i)
        assert_close(step(on_gpu, *rest), windowed.__wrapped__(x, *rest))
    assert python_runs(step) <= 2


def test_an_argument_that_is_changed_in_place_may_be_another_tensor_in_each_call(gpu):
    step, w = mg.jit(lambda x, w: x.assign(x @ w + 1)), mg.eye(300, device=gpu)
    tensors = [mg.full((2, 300), float(i), device=gpu) for i in range(4)]
    for x in tensors:
        step(x, w)
    assert [x.mean().item() for x in tensors] == [1, 2, 3, 4]


def test_a_pickled_model_goes_on_as_the_original_does_after_its_graph_is_captured(gpu):
    def train(model, opt, x):
        opt.step(0.1, model, F.mse_loss(model(x), x).backward())

    model, opt, x = nn.Linear(3, 3).to(gpu), optim.AdamConfig().init(), mg.random.normal((4, 3), device=gpu)
    step = mg.jit(train)
    for _ in range(3):
        step(model, opt, x)
    twin, twins_opt, function = pickle.loads(pickle.dumps((model, opt, windowed)))
    for _ in range(3):
        step(model, opt, x), step(twin, twins_opt, x)
    assert twin.weight.device == gpu and function(x[0], 0, [1], 1.0, 0.0).device == gpu
    assert_same(twin.weight, model.weight.numpy())


def test_a_call_need_not_wait_for_the_compiler(gpu):
    step, x = mg.jit(lambda x: (x * x).sum(), wait=False), mg.arange(4.0, device=gpu)
    while python_runs(step) < (step(x), python_runs(step))[1]:
        assert step(x).item() == 14
        time.sleep(0.02)
    assert [step(x + i).item() for i in range(3)] == [14, 30, 54] and "1 compile" in repr(step)


def test_threads_may_share_a_step(gpu):
    need_a_compiler()  # now, since another thread could not skip the test
    step, found = mg.jit(lambda x, n: (x * n).sum(0).sum()), {}

    def work(n):
        found[n] = [step(mg.ones((40, 300), device=gpu), n).item() for _ in range(4)]

    threads = [threading.Thread(target=work, args=(float(n),)) for n in (2, 3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == {2: [24_000] * 4, 3: [36_000] * 4}


@pytest.mark.parametrize("is_split", [False, True], ids=["all there", "beside the GPU"])
def test_what_has_a_direct_kernel_on_the_cpu_falls_back_to_its_definition(gpu, is_split):
    def everything(x, full, depthwise, q):
        images = F.conv2d(F.conv2d(x, full, padding=1), depthwise, padding=1, groups=16)
        loss = (images**2).mean() + (F.scaled_dot_product_attention(q, q, q, is_causal=True) ** 2).mean()
        return loss.to(gpu if is_split else loss.device) * 2, *loss.backward().values()

    shapes, rng = [(2, 16, 6, 6), (16, 16, 3, 3), (16, 1, 3, 3), (2, 32, 16)], np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes]
    on_cpu, placed = ([mg.tensor(x, device=d, requires_grad=True) for x in arrays] for d in ("cpu", gpu))
    for got, expected in zip(mg.jit(everything)(*on_cpu if is_split else placed), everything(*on_cpu), strict=True):
        assert_close(got, expected, 1e-9)
    if not is_split:
        source = mg.jit(everything).source(*on_cpu)
        assert "convolution.h" in source and "attention.h" in source


def test_a_step_on_any_device_takes_the_shortcut(device, monkeypatch):
    the_bridge()
    step = mg.jit(lambda x: x.sum())
    assert [step(mg.ones(2, device=device)).item() for _ in range(3)] == [2] * 3
    with monkeypatch.context() as patch:
        patch.setattr(type(step), "_find", None)
        result = step(mg.full(2, 4.0, device=device))
    assert (result.item(), result.device) == (8, mg.Device(device))
    assert step(mg.ones(3, device=device)).item() == step(mg.ones(3, device="cpu:1")).item() == 3

"""What a compiled step costs the host, counted on the mock: graphs, kernels, copies and waits."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg, nn, optim
from minigrad.compiler.cuda import cuda_graphs
from minigrad.nn import functional as F
from tests.gpu import mock_cupy
from tests.helpers import assert_close

GPU = "cuda:1"


def traffic_of(step, *args):
    """Return the mock's counts for the third call of a step, which is the first call that only replays."""
    for _ in range(3):
        mock_cupy.traffic.clear()
        step(*args)
    return mock_cupy.traffic.copy()


def training(model, loss_of):
    opt = optim.AdamWConfig().init()

    @mg.jit
    def step(x, y, lr):
        loss = loss_of(model(x), y)
        opt.step(lr, model, loss.backward())
        return loss

    return step


def test_a_small_network_is_a_few_kernels_and_waits_only_for_its_check():
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)).to(GPU)
    x, y = mg.ones((32, 2), device=GPU), mg.zeros(32, "int64", GPU)
    traffic = traffic_of(training(model, F.cross_entropy), x, y, 0.1)
    assert traffic["launches"] <= 25 and 1 <= traffic["graphs"] <= 2
    assert traffic["to GPU"] == traffic["to host"] == 1


def test_with_no_check_a_step_is_one_copy_and_one_graph_with_its_products():
    model = nn.Sequential(nn.Linear(300, 300), nn.Dropout(), nn.Linear(300, 40)).to(GPU)
    traffic = traffic_of(training(model, F.mse_loss), np.ones((9, 300), "float32"), np.ones((9, 40), "float32"), 0.1)
    assert (traffic["to GPU"], traffic["graphs"], traffic["to host"], traffic["one by one"]) == (1, 1, 0, 0)
    assert traffic["products"] >= 2


def test_a_cell_in_a_python_loop_takes_a_few_kernels_for_each_time_step():
    class Recurrent(nn.Module):
        def __init__(self):
            self.read, self.carry = nn.Linear(8, 32), nn.Linear(32, 32)

        def forward(self, x):
            h = mg.zeros((16, 32), device=GPU)
            for t in range(x.shape[1]):
                h = mg.tanh(self.read(x[:, t]) + self.carry(h))
            return h

    x, y = mg.ones((16, 8, 8), device=GPU), mg.zeros(16, "int64", GPU)
    traffic = traffic_of(training(Recurrent().to(GPU), F.cross_entropy), x, y, 0.1)
    assert traffic["launches"] <= 5 * 8 and traffic["graphs"] <= 2


def test_one_launch_updates_many_parameters():
    params, opt = [mg.ones(300, device=GPU, requires_grad=True) for _ in range(12)], optim.AdamWConfig().init()
    step = mg.jit(lambda: opt.step(0.1, params, sum((p * p).sum() for p in params).backward()) and None)
    assert traffic_of(step)["launches"] <= 3


def test_a_batched_product_is_one_call_of_cublas_with_no_copy():
    a, b = mg.ones((6, 300, 5), device=GPU), mg.ones((6, 4, 300), device=GPU)
    traffic = traffic_of(mg.jit(lambda: (a.mT @ b.mT).sum()))
    assert (traffic["products"], traffic["launches"]) == (1, 1)


def test_a_small_loop_is_one_kernel_and_a_large_one_a_graph_for_each_iteration():
    def iterations(body):
        return mg.jit(lambda x: mg.scan(lambda h, _: (body(h), None), x, length=20)[0])

    w = mg.eye(300, device=GPU)
    small = traffic_of(iterations(lambda h: linalg.solve(h, h @ h)), mg.eye(3, device=GPU))
    assert small["launches"] <= 3 and small["to host"] <= 1
    large = traffic_of(iterations(lambda h: mg.tanh(h @ w)), w[:2])
    assert (large["graphs"], large["products"], large["to host"]) == (20, 20, 0)


def test_a_loop_of_training_steps_never_waits_for_its_step_count_or_its_random_state():
    def iteration(_, x):
        opt.step(0.1, model, model(x).sum().backward())
        return None, None

    model, opt = nn.Sequential(nn.Dropout(), nn.Linear(3, 3), nn.Dropout()).to(GPU), optim.AdamConfig().init()
    traffic = traffic_of(mg.jit(lambda xs: mg.scan(iteration, None, xs)), mg.ones((7, 2, 3), device=GPU))
    assert (traffic["to GPU"], traffic["graphs"], traffic["one by one"], traffic["to host"]) == (1, 1, 0, 0)
    assert opt.step_count == 3 * 7


def test_a_capture_that_fails_warns_once_and_gives_the_same_numbers(monkeypatch):
    end_capture = mock_cupy.Stream.end_capture

    def refuse(stream):
        end_capture(stream)
        raise mock_cupy.CUDARuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr(mock_cupy.Stream, "end_capture", refuse)
    cuda_graphs._warn_once.cache_clear()
    x, total = mg.ones((2, 300), device=GPU), mg.zeros((2, 2), device=GPU)
    steps = [mg.jit(lambda x: total.assign(total + x @ x.T)) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="could not be captured.*Invalidated") as caught:
        assert [traffic_of(step, x)["graphs"] for step in steps] == [0, 0]
    assert len(caught) == 1
    assert_close(total, np.full((2, 2), 6 * 300))


def test_ctrl_c_between_two_iterations_changes_nothing(monkeypatch):
    def interrupt(graph, stream):
        raise KeyboardInterrupt

    def iteration(_, x):
        opt.step(1, [w], ((x @ w) ** 2).sum().backward())
        return None, None

    w, opt = mg.ones((300, 2), device=GPU, requires_grad=True), optim.SGDConfig().init()
    step = mg.jit(lambda xs: mg.scan(iteration, None, xs))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mock_cupy.Graph, "launch", interrupt)
        step(mg.ones((4, 2, 300), device=GPU))
    assert opt.step_count == 0 and (w == 1).all()


def test_the_mock_refuses_all_but_launches_during_a_capture():
    cupy = mock_cupy.cupy
    x, stream = cupy.arange(3), cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        for mistake in (x.get, x.copy, lambda: cupy.empty(1), lambda: cupy.asarray(np.ones(1))):
            with pytest.raises(mock_cupy.CUDARuntimeError):
                mistake()
    finally:
        stream.end_capture()

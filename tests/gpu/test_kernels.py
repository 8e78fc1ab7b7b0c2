"""Each variant of a GPU's kernels, against NumPy. A step is launched kernel by kernel, then captured, then replayed."""

import _thread
import threading
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg, nn, optim, random
from minigrad.compiler.cuda.tasks import ITERATIONS_PER_LAUNCH
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same


def agree(function, gpu, *shapes, reference=None):
    """Check three calls against NumPy. Each has fresh arguments, and must leave the earlier results intact."""
    rng, step = np.random.default_rng(0), mg.jit(function)
    calls = [[rng.normal(size=shape) for shape in shapes] for _ in range(3)]
    results = [step(*(mg.tensor(x, device=gpu) for x in arrays)) for arrays in calls]
    for got, arrays in zip(results, calls):
        for a, b in zip(got, (reference or function)(*arrays), strict=True):
            assert_close(a, b, 1e-9)
    return step


def test_small_products_of_every_layout(gpu):
    def products(a, b, c):
        return a @ b, b.T @ a.T, a[::-1, ::2] @ b[::2], c @ b, c.mT @ c, a[:, :3] @ b[:3], c[:, :2] @ c[0, :3].T

    step = agree(products, gpu, (19, 37), (37, 21), (2, 17, 37))
    assert "cuBLAS" not in step.source()


def test_large_products_of_every_layout(gpu):
    def products(a, b, c):
        heads = c.swapaxes(1, 2)  # no one stride covers its batch
        return a @ b, b.T @ a.T, a[::-1] @ b[:, ::2], heads @ heads.mT, c @ b, a[:1] @ b, a @ b[:, :1]

    step = agree(products, gpu, (9, 300), (300, 7), (2, 5, 3, 300))
    assert "cuBLAS" in step.source()


def test_long_running_sums(gpu):
    agree(lambda x, y: (x.cumsum(), y.cumsum(0), y.cumsum(1), (y > 0).cumsum(1)), gpu, 1301, (3, 700))


def test_small_factorisations(gpu):
    def factorise(a, b, c, la=linalg):
        solutions = la.solve(a, b), la.solve(a[0].T, b[0, 0, :, 0]), la.inv(c)
        return *solutions, la.det(a), *la.slogdet(a), *la.slogdet(c), la.cholesky(a @ a.mT)

    step = agree(factorise, gpu, (2, 5, 5), (3, 1, 5, 4), (1, 1), reference=partial(factorise, la=np.linalg))
    assert "through CuPy" not in step.source()


def test_a_singular_matrix_has_a_determinant_but_stops_a_step_that_solves(gpu):
    total, good, bad = mg.zeros(2, device=gpu), 2 * mg.eye(2, device=gpu), mg.tensor([[1.0, 2], [2, 4]], device=gpu)
    found = mg.jit(lambda a: (linalg.det(a), *linalg.slogdet(a)))(bad)
    assert [x.item() for x in found] == [0, 0, -np.inf]
    step = mg.jit(lambda a, b: total.assign(total + linalg.inv(a)[0] + linalg.cholesky(b * 2)[1]))
    for arguments, message in [((bad, good), "Singular"), ((good, -good), "positive definite")]:
        with pytest.raises(np.linalg.LinAlgError, match=message):
            step(*arguments)
        step(good, good)
    assert total.tolist() == [1, 4]


@pytest.mark.parametrize("width", [4, 300], ids=["in one kernel", "driven by the host"])
def test_a_loop_of_training_steps_equals_the_python_loop_and_fails_whole(gpu, width):
    x, y = np.random.default_rng(0).normal(size=(3, 5, width)), np.arange(15).reshape(3, 5) % 2

    def train(run, device):
        mg.seed(0)
        model = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 2)).astype("float64").to(device)
        opt = optim.AdamConfig().init()

        def iteration(_, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            opt.step(0.01, model, loss.backward())
            return None, loss

        epoch = run(lambda x, y: mg.scan(iteration, None, (x, y))[1])
        losses = [epoch(mg.tensor(x, device=device), mg.tensor(y, device=device)) for _ in range(2)]
        return model, opt, epoch, losses

    expected = train(lambda f: f, "cpu")[3]
    model, opt, epoch, losses = train(mg.jit, gpu)
    for got, same in zip(losses, expected):
        assert_close(got, same, 1e-9)
    assert ("iterations {" in epoch.source()) == (width == 300)

    before, draw, y[1, 2] = model[1].weight.numpy(), random.generator.item(), 9
    with pytest.raises(IndexError, match="label 9"):
        epoch(mg.tensor(x, device=gpu), mg.tensor(y, device=gpu))
    assert (opt.step_count, random.generator.item()) == (6, draw)
    assert_same(model[1].weight, before)


def test_a_loop_with_no_bound_ends_or_fails_or_is_stopped_by_ctrl_c(gpu):
    table = mg.ones(ITERATIONS_PER_LAUNCH + 9, "int64", gpu)
    count = mg.jit(lambda end, by: mg.while_loop(lambda i: i < end, lambda i: i + by * table[i], 0 * end))
    end = mg.tensor(ITERATIONS_PER_LAUNCH + 5, device=gpu)
    assert count(end, mg.tensor(1, device=gpu)).item() == ITERATIONS_PER_LAUNCH + 5
    with pytest.raises(IndexError):
        count(2 * end, mg.tensor(999, device=gpu))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        count(end, mg.tensor(0, device=gpu))


def test_many_repeated_indices_are_written_side_by_side_and_the_last_wins(gpu):
    def write(x, rows, values):
        y = x.copy()
        y[::-1, 1:][rows] = values
        y[rows[::2], 0] = values[::2, 1]
        return y

    rng, step = np.random.default_rng(0), mg.jit(write)
    for _ in range(3):
        arrays = rng.normal(size=(90, 4)), rng.integers(-90, 90, 300), rng.normal(size=(300, 3))
        assert_same(step(*(mg.tensor(x, device=gpu) for x in arrays)), write(*arrays))
    for dtype in ("int8", "int32", "int64"):
        add = mg.jit(lambda x, rows: x.at[rows].add(-1))
        totals = add(mg.zeros(90, dtype, gpu), mg.tensor(arrays[1], device=gpu))
        assert totals.tolist() == (-np.bincount(arrays[1] % 90, minlength=90)).tolist()

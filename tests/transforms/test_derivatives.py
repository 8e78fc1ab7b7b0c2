"""`grad`, `vjp`, `jvp`, `jacobian` and `hessian`: on trees and modules, nested in each other, and in training."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.core.primitive import PRIMITIVES
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf
from tests.op_table import ROWS


def test_gradients_are_nested_as_the_arguments_and_zero_if_unused(run):
    def f(params, scale, unused):
        return (params["w"][0] * params["w"][1] ** 2).sum() * scale, {"note": scale * 2}

    (value, aux), (params, scale, unused) = run(mg.value_and_grad(f, (0, 1, -1), has_aux=True))(
        {"w": [np.array([1.0, 2.0]), 3]}, 2.0, (mg.ones(2),)
    )
    assert (value.item(), aux["note"].item(), scale.item()) == (54, 4, 27)
    assert (params["w"][0].tolist(), params["w"][1].item(), unused[0].tolist()) == ([18, 18], 36, [0, 0])
    assert not any(t.requires_grad for t in (value, aux["note"], scale))


def test_nested_derivatives_are_not_confused(run):
    assert run(mg.grad(lambda x: x * mg.grad(lambda y: x + y)(x)))(1.0).item() == 1
    assert run(mg.grad(lambda x: mg.grad(lambda y: x * y * y)(x)))(3.0).item() == 12
    w = leaf(3)
    assert run(lambda: mg.grad(lambda x: x * w)(w))().item() == 3


def test_results_are_differentiable_in_what_f_reads_and_work_under_no_grad(run):
    w = leaf(3)
    hidden = w * w
    assert run(lambda: mg.grad(lambda x: (w * x) ** 2)(1.0).backward()[w])().item() == 6 * 2
    assert mg.grad(lambda x: hidden * x)(1.0).item() == mg.grad(lambda x: hidden * x)(2.0).item() == 9
    assert hidden.backward()[w].item() == 6
    with mg.no_grad():
        second = run(mg.grad(mg.grad(lambda x: w * x**3)))(2.0)
    assert (second.item(), second.requires_grad) == (36, False)


def test_a_pullback_can_be_reused():
    out, pullback, aux = mg.vjp(lambda x, y: ((x * y, x + y), "note"), 2.0, 5.0, has_aux=True)
    assert ([t.item() for t in out], aux) == ([10, 7], "note")
    assert [[t.item() for t in pullback(seed)] for seed in ((1, 0), (0, 1))] == [[5, 2], [1, 1]]


@pytest.mark.parametrize("row", [row for row in ROWS if PRIMITIVES[row.primitive].vjp], ids=lambda row: row.primitive)
def test_jvp_matches_finite_differences(row, device):
    inputs = row.inputs()
    tangents = [np.cos(np.arange(x.size)).reshape(x.shape) for x in inputs]
    above, below = (row.reference(*(x + step * t for x, t in zip(inputs, tangents))) for step in (1e-6, -1e-6))
    _, tangent = mg.jvp(row.function, [mg.tensor(x, device=device) for x in inputs], tangents)
    assert not tangent.requires_grad
    assert_close(tangent, (above - below) / 2e-6, 1e-6)


def test_jacobians_and_hessians_nest_with_the_others(run):
    a, x, v = np.arange(6.0).reshape(2, 3), np.array([0.1, -0.2, 0.3]), np.array([1.0, 2.0, 3.0])

    def f(x):
        return mg.sin(a @ x).sum()

    def everything(x):
        return (
            mg.jacobian(lambda x, s: {"y": mg.sin(a @ x) * s}, (0, 1))(x, 2.0)["y"],
            mg.hessian(f)(x),
            mg.jvp(mg.grad(f), (x,), (v,))[1],
            mg.grad(lambda x: mg.jvp(f, (x,), (v,))[1])(x),
            mg.vmap(mg.hessian(f))(mg.stack([x, x]))[1],
            mg.jacobian(mg.vmap(mg.grad(mg.sin)))(x),
        )

    (by_x, by_s), hessian, forward, reverse, mapped, diagonal = run(everything)(x)
    expected = -a.T @ np.diag(np.sin(a @ x)) @ a
    assert_close(by_x, 2 * np.cos(a @ x)[:, None] * a)
    assert_close(by_s, np.sin(a @ x), 1e-6)
    assert_close(mg.stack([hessian, mapped]), [expected] * 2)
    assert_close(mg.stack([forward, reverse]), [expected @ v] * 2)
    assert_close(diagonal, np.diag(-np.sin(x)))


def test_transforms_see_through_a_jitted_function():
    cube = mg.jit(lambda x: x**3)
    assert mg.vmap(mg.grad(cube))(mg.tensor([1.0, 2.0])).tolist() == [3, 12]


def test_a_module_is_an_argument_like_any_other(run):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)).astype("float64"), mg.ones(2)
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False

    def loss(model):
        return model(x).sum() + sum((p * p).sum() for p in model.parameters())

    grads, expected = run(mg.grad(loss))(model), loss(model).backward()
    assert isinstance(grads, mg.GradientsParams)
    assert set(grads) == set(expected)
    for key in grads:
        assert_close(grads[key], expected[key])
    assert_close(mg.jvp(loss, (model,), (expected,))[1], optim.global_norm(expected) ** 2)


def test_a_modules_hessian_is_keyed_by_its_own_parameters():
    model = nn.Linear(2, 1)
    blocks = mg.hessian(lambda m: (m([2, 3]) ** 2).sum())(model)
    assert blocks[model.weight][model.weight].reshape(2, 2).tolist() == [[8, 12], [12, 18]]
    assert blocks[model.bias][model.weight].ravel().tolist() == [4, 6]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_optimizer_takes_what_grad_returns(run, requires_grad):
    params, opt = {"w": [mg.tensor(1.0, requires_grad=requires_grad)]}, optim.SGDConfig().init()
    run(lambda: opt.step(0.25, params, mg.grad(lambda p: p["w"][0] ** 2)(params)))()
    assert params["w"][0].item() == 0.5


def test_functional_call_gives_meta_learning_its_second_order_term(run):
    model = nn.Linear(1, 1, bias=False).astype("float64")
    model.weight.assign(2)

    def loss(weights, x):
        return (mg.functional_call(model, weights, [x]) ** 2).sum()

    def outer():
        weights = dict(model.named_parameters())
        grads = mg.grad(loss)(weights, 1.0)
        return loss({path: w - 0.1 * grads[path] for path, w in weights.items()}, 3.0).backward()[model.weight]

    assert_close(run(outer)(), [[2 * 9 * 0.8**2 * 2]])  # the outer loss is (3 * 0.8 * w)^2
    assert model.weight.item() == 2


def train(run, model, loss, steps, lr):
    opt = optim.AdamConfig().init()

    @run
    def step():
        value = loss()
        opt.step(lr, model, value.backward())
        return value

    return [step().item() for _ in range(steps)]


def test_a_gradient_penalty_through_convolutions_trains(run):
    critic = nn.Sequential(nn.Conv2d(1, 3, 3, 2), nn.LeakyReLU(0.2), nn.Conv2d(3, 1, 3), nn.Flatten())
    images = mg.random.normal((8, 1, 7, 7))

    def penalty():
        slopes = mg.grad(lambda x: critic(x).sum())(images)
        return ((mg.linalg.norm(slopes.reshape(8, -1), axis=1) - 1) ** 2).mean()

    losses = train(run, critic, penalty, 60, 0.01)
    assert losses[-1] < losses[0] / 20


@pytest.mark.slow
def test_a_physics_informed_loss_with_second_derivatives_trains(run):
    net, t = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), mg.linspace(0, 2, 24)

    def u(t):
        return t + t * t * net(t[None])[0]  # so that u(0) = 0 and u'(0) = 1

    train(run, net, lambda: mg.vmap(lambda t: (mg.grad(mg.grad(u))(t) + u(t)) ** 2)(t).mean(), 400, 0.01)
    assert_close(mg.vmap(u)(t), np.sin(t.numpy()), 0.02)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: mg.grad(mg.sin)(mg.ones(2)), r"shape \(2,\).*jacobian"),
        (lambda: mg.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: mg.grad(mg.sin, has_aux=True)(1.0), "pair"),
        (lambda: mg.grad(mg.sin, 1)(1.0), "argnums"),
        (lambda: mg.grad(mg.sum)(mg.arange(2)), "Only floats"),
        (lambda: mg.jvp(mg.sin, 1.0, 1.0), "tuples"),
        (lambda: mg.jvp(mg.sin, (1.0,), ([1.0, 2.0],)), "nested|shape"),
        (
            lambda: mg.functional_call(nn.Linear(1, 1), {"weights": 1, "bias": [1, 2]}, [1]),
            "(?s)'weights'.*'bias' has shape",
        ),
    ],
)
def test_errors(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


def test_the_loss_functions_differentiate_twice():
    labels = np.array([0, 2])
    mg.testing.gradcheck(
        lambda x: F.cross_entropy(x, labels) + F.layer_norm(x, 3)[0, 0], mg.random.normal((2, 3)), order=3
    )

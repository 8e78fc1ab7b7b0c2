"""`mg.custom_vjp`: a handwritten derivative of tensor code, under every transform."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.testing import gradcheck
from tests.helpers import assert_close, leaf, peer, python_runs


@mg.custom_vjp
def scaled_sine(x, w):
    return mg.sin(x) * w


scaled_sine.defvjp(
    lambda x, w: (scaled_sine(x, w), (x, w)),
    lambda saved, g: (g * mg.cos(saved[0]) * saved[1], g * mg.sin(saved[0])),
)


def doubled_slope_sine():
    """A sine whose rule is twice the true slope, so that a test can tell whether the rule was used."""
    sine = mg.custom_vjp(mg.sin)
    sine.defvjp(lambda x: (sine(x), mg.cos(x)), lambda cosine, g: (2 * g * cosine,))
    return sine


def np_of(library):
    return mg if library is mg else library.numpy


def in_a_scan(f):
    return lambda x: mg.scan(lambda carry, _: (f(carry), None), x, None, length=1)[0]


def in_a_branch(f):
    return lambda x: mg.cond(x.sum() > -100, f, lambda x: x, x)


WRAPPERS = {
    "alone": lambda f: f,
    "vmap": mg.vmap,
    "scan": in_a_scan,
    "cond": in_a_branch,
    "remat": mg.remat,
    "vmap of scan": lambda f: mg.vmap(in_a_scan(f)),
    "scan of vmap": lambda f: in_a_scan(mg.vmap(f)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rule_gives_the_first_and_second_derivatives_inside_any_transform(wrapper, run, device):
    f, x = WRAPPERS[wrapper](doubled_slope_sine()), np.array([0.3, -1.2, 2.0])
    slope = mg.grad(lambda x: f(x).sum())
    curvature = mg.grad(lambda x: slope(x).sum())
    value, first, second = run(lambda x: (f(x), slope(x), curvature(x)))(mg.tensor(x, device=device))
    assert_close(value, np.sin(x))
    assert_close(first, 2 * np.cos(x))
    assert_close(second, -2 * np.sin(x))


def test_gradients_of_each_example_jacobians_and_tangents_use_the_rule(run):
    sine, x = doubled_slope_sine(), np.array([0.3, -1.2])
    assert_close(run(mg.vmap(mg.grad(sine)))(x), 2 * np.cos(x))
    assert_close(run(mg.jacobian(sine))(x), np.diag(2 * np.cos(x)))
    assert_close(run(mg.hessian(lambda x: sine(x).sum()))(x), np.diag(-2 * np.sin(x)))
    assert_close(run(lambda x: mg.jvp(sine, (x,), (3 * x,))[1])(x), 6 * x * np.cos(x))
    assert_close(run(mg.grad(lambda x: mg.jvp(sine, (x,), (np.ones(2),))[1].sum()))(x), -2 * np.sin(x))


def test_higher_derivatives_through_an_output_that_is_a_residual_follow_jax():
    jax = peer("jax")

    def third_derivative(library):
        exp = library.custom_vjp(lambda x: np_of(library).exp(x))
        exp.defvjp(lambda x: (exp(x), exp(x) * x), lambda saved, g: (g * saved,))
        return float(library.grad(library.grad(library.grad(lambda x: exp(x) * exp(x))))(0.7))

    assert third_derivative(mg) == pytest.approx(third_derivative(jax), rel=1e-5)


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
def test_an_argument_that_the_examples_share_gets_the_sum_of_their_gradients(in_axes):
    x, w = (mg.random.normal((3,) if axis is None else (4, 3)) for axis in in_axes)
    gradcheck(mg.vmap(scaled_sine, in_axes), x, w, order=3)
    gradcheck(mg.vmap(lambda row: mg.vmap(scaled_sine, in_axes)(x * row, w)), mg.random.normal(2), order=2)


def test_trees_options_integers_and_unused_results(run):
    @partial(mg.custom_vjp, nondiff_argnums=(0, 2))
    def f(activation, data, index, scale=3.0):
        return {"a": activation(data["x"])[index] * scale, "b": data["rest"][0] * 2, "count": index + 1}

    def bwd(activation, index, saved, g):
        x, scale = saved
        assert g["count"].dtype.kind == "i"
        x_grad = mg.zeros_like(x).at[index].add(g["a"] * scale) * activation(x)
        return {"x": x_grad, "rest": [2 * g["b"], None]}, None

    f.defvjp(lambda activation, data, index, scale: (f(activation, data, index, scale), (data["x"], scale)), bwd)
    data = {"x": mg.zeros(3), "rest": [mg.ones(2), mg.ones(1)]}
    grads = run(mg.grad(lambda data, index: f(mg.exp, data, index=index)["a"].sum()))(data, mg.tensor([0, 0, 2]))
    assert mg.tree.map(mg.Tensor.tolist, grads) == {"x": [6, 0, 3], "rest": [[0, 0], [0]]}


def test_a_fixed_point_is_differentiated_without_its_iterations(run):
    """The iterations of a compiled `while_loop` with no `max_steps` cannot be differentiated at all."""

    @mg.custom_vjp
    def root(a):
        return mg.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)

    root.defvjp(lambda a: (root(a),) * 2, lambda x, g: (g / (2 * x),))
    a = mg.tensor([4.0, 9.0], "float64")
    assert_close(run(mg.grad(lambda a: mg.vmap(root)(a).sum()))(a), [1 / 4, 1 / 6])
    assert_close(run(mg.vmap(mg.grad(mg.grad(root))))(a), [-1 / 32, -1 / 108])


class Recomputed(nn.Linear):
    @mg.custom_vjp
    def forward(self, x):
        return super().forward(x).tanh()

    forward.defvjp(
        lambda self, x: (self.forward(x), (self, x)),
        lambda saved, g: mg.vjp(lambda layer, x: nn.Linear.forward(layer, x).tanh(), *saved)[1](g),
    )


@pytest.mark.parametrize("wrapper", ["alone", "vmap", "scan"])
def test_a_module_may_be_an_argument(wrapper, run):
    layer, x = Recomputed(3, 3, dtype="float64"), mg.random.normal((2, 3), dtype="float64")
    gradcheck(lambda layer, x: WRAPPERS[wrapper](layer)(x), layer, x, order=2)
    grads = run(lambda x: WRAPPERS[wrapper](layer)(x).sum().backward())(x)
    expected = nn.Linear.forward(layer, x).tanh().sum().backward()
    for parameter in layer.parameters():
        assert_close(grads[parameter], expected[parameter])


def test_a_pullback_may_be_the_residual():
    f = mg.custom_vjp(mg.tanh)
    f.defvjp(lambda x: mg.vjp(mg.tanh, x), lambda pullback, g: pullback(g))
    gradcheck(f, mg.random.normal(3), order=3)


def test_a_rule_that_writes_into_its_arguments_spoils_nothing(run):
    def bwd(x, g):
        g[x < 0] = 0
        x[...] = 7
        return (g,)

    relu = mg.custom_vjp(mg.relu)
    relu.defvjp(lambda x: (relu(x), x), bwd)
    x = leaf([-1.0, 2.0])
    assert run(lambda: (3 * (x * x + relu(x))).sum().backward()[x])().tolist() == [-6, 15]
    assert x.tolist() == [-1, 2]


def test_a_compiled_step_is_all_c_and_runs_no_python_again():
    w, opt = leaf([1.0, 2.0]), optim.SGDConfig().init()

    @mg.jit
    def step(x):
        opt.step(0.1, [w], mg.vmap(scaled_sine, (0, None))(x, w).sum().backward())

    for _ in range(20):
        step(mg.ones((5, 2), "float64"))
    assert python_runs(step) <= 2
    assert_close(w, np.array([1, 2]) - 20 * 0.1 * 5 * np.sin(1))
    assert "NumPy" not in str(step.report())


@pytest.mark.filterwarnings("ignore:mg.jit runs the Python")
@pytest.mark.parametrize("changes_itself", [False, True])
def test_a_compiled_step_follows_the_python_state_that_bwd_reads(changes_itself, compiles):
    state = {"strength": 2.0, "calls": 0}
    reverse = mg.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-state["strength"] * g,))
    x = leaf(1.0)

    @mg.jit
    def slope():
        if changes_itself:
            state["calls"] += 1
        return reverse(x).backward()[x]

    for strength in np.repeat(np.arange(2.0, 14.0), 3).tolist():
        state["strength"] = strength
        assert slope().item() == -strength
    assert len(compiles) <= 3
    reverse.defvjp(lambda x: (x, None), lambda _, g: (5 * g,))
    assert slope().item() == 5


def test_a_tensor_from_outside_raises_only_if_its_gradient_is_wanted(run):
    w, x = leaf(3.0), leaf(2.0)
    f = mg.custom_vjp(lambda x: w * x * x)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (2 * w * x * g,))
    assert run(mg.grad(f))(x).item() == 12
    assert run(mg.grad(mg.grad(f)))(x).item() == 6
    for function in (f, mg.grad(f), lambda x: mg.vmap(f)(x[None])):
        with pytest.raises(mg.TapeError, match="not one of its arguments"):
            run(lambda x, function=function: function(x).sum().backward())(x)


def test_random_draws_in_fwd_serve_a_first_derivative_and_refuse_a_second():
    def fwd(x):
        noise = mg.random.uniform(x.shape)
        return x * x * noise, x * noise

    f = mg.custom_vjp(lambda x: fwd(x)[0])
    f.defvjp(fwd, lambda saved, g: (2 * g * saved,))
    value, tangent = mg.jvp(f, (mg.ones(4),), (mg.ones(4),))
    assert_close(tangent, 2 * value)
    with pytest.raises(mg.TapeError, match="must not draw random"):
        mg.grad(mg.grad(f))(1.0)


def test_it_can_be_copied_and_pickled():
    for twin in copy.deepcopy(scaled_sine), pickle.loads(pickle.dumps(mg.custom_vjp(mg.sin))):
        assert hasattr(twin, "defvjp")
    assert mg.grad(copy.deepcopy(scaled_sine))(0.0, 3.0).item() == 3


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (lambda x: x, lambda _, g: (g,), TypeError, r"pair \(output, residuals\)"),
        (lambda x: (x, None), lambda _, g: g, mg.TapeError, r"return \(grad,\)"),
        (lambda x: (x, None), lambda _, g: (g, g), mg.TapeError, "each of 1 arguments, but gave 2"),
        (lambda x: (x, None), lambda _, g: (g[None] + g[:, None],), mg.ShapeError, "argument 0.*broadcast axes"),
    ],
)
def test_mistakes_in_fwd_and_bwd_are_named(fwd, bwd, error, message):
    f = mg.custom_vjp(lambda x: x)
    with pytest.raises(TypeError, match="defvjp"):
        f(1.0)
    f.defvjp(fwd, bwd)
    with pytest.raises(error, match=message):
        f(leaf([1.0, 2.0])).sum().backward()


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="tuple of positions"):
        mg.custom_vjp(mg.sin, 0)
    f = mg.custom_vjp(lambda x, *, axis=0: x, (3,))
    f.defvjp(print, print)
    with pytest.raises(TypeError, match="keyword-only argument 'axis'"):
        f(1.0, axis=1)
    with pytest.raises(TypeError, match="only 1 arguments"):
        f(1.0)

"""`jvp`, `jacfwd` and the choice of direction in `jacobian`, checked against reverse mode and against calculus."""

import itertools
import math
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.core.primitive import PRIMITIVES
from minigrad.nn import functional as F
from tests.autodiff.test_zero_times_infinity import EXACT, SECOND, UNKNOWN, WAYS, at
from tests.helpers import assert_close, leaf
from tests.op_table import ROWS
from tests.transforms.random_loops import PYTHON, Program

DIFFERENTIABLE = [row for row in ROWS if PRIMITIVES[row.primitive].vjp]


def wavy(shape, phase=0.0):
    return np.cos(np.arange(math.prod(shape)) + phase).reshape(shape)


def both_products(f, inputs):
    """Return `u . (J v)` from forward mode and `(J.T u) . v` from reverse mode, for a tangent of each input alone."""
    out, pullback = mg.vjp(f, *inputs)
    u = wavy(out.shape, 1)
    forward, backward = [], []
    for i, (x, grad) in enumerate(zip(inputs, pullback(u))):
        value, tangent = mg.jvp(lambda x, i=i: f(*inputs[:i], x, *inputs[i + 1 :]), (x,), (wavy(x.shape),))
        assert (tangent.shape, tangent.dtype, tangent.device) == (value.shape, value.dtype, value.device)
        forward.append((tangent * u).sum().to("cpu"))
        backward.append((grad * wavy(x.shape)).sum().to("cpu"))
    return mg.stack(forward), mg.stack(backward)


@pytest.mark.parametrize("definitions", [nullcontext, mg.definitions_only])
@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.primitive)
@pytest.mark.sampled(every=3)
def test_every_ops_jvp_is_the_transpose_of_its_vjp(row, definitions):
    with definitions():
        assert_close(*both_products(row.function, list(map(mg.tensor, row.inputs()))), 1e-10)


@pytest.mark.slow
def test_every_ops_jvp_is_the_transpose_of_its_vjp_when_compiled():
    def everything(all_inputs):
        return [both_products(row.function, inputs) for row, inputs in zip(DIFFERENTIABLE, all_inputs)]

    found = mg.jit(everything)([list(map(mg.tensor, row.inputs())) for row in DIFFERENTIABLE])
    for row, (forward, backward) in zip(DIFFERENTIABLE, found):
        np.testing.assert_allclose(forward.numpy(), backward.numpy(), 1e-9, 1e-9, err_msg=row.primitive)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.primitive)
@pytest.mark.sampled(every=7)
def test_every_op_has_the_same_jacobian_and_curvature_in_both_modes(row):
    inputs, argnums = row.inputs(), tuple(range(len(row.shapes)))
    for got, expected in zip(mg.jacfwd(row.function, argnums)(*inputs), mg.jacrev(row.function, argnums)(*inputs)):
        assert_close(got, expected, 1e-10)

    def score(x):
        out = row.function(x, *map(mg.tensor, inputs[1:]))
        return (mg.sin(out / 3) * wavy(out.shape)).sum()

    expected = mg.jacrev(mg.jacrev(score))(inputs[0])
    assert_close(mg.hessian(score)(inputs[0]), expected, 1e-8)
    for outer, inner in [(mg.jacfwd, mg.jacrev), (mg.jacrev, mg.jacfwd), (mg.jacfwd, mg.jacfwd)]:
        assert_close(outer(inner(score))(inputs[0]), expected, 1e-8)


def peak_megabytes(action):
    action()  # the first run imports and compiles
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


LINKS = {
    "sines": mg.sin,
    "roots and products": lambda x: mg.sqrt(x * x + 1) * 0.5,
    "slices and joins": lambda x: mg.concatenate([x[1:], x[:1]]).reshape(-1),
    "layers": lambda x: F.softmax(F.rms_norm(x.reshape(100, 100), 100)).ravel(),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.sampled(every=4)
def test_the_memory_does_not_grow_with_the_number_of_ops(link):
    def chain(x):
        for _ in range(100):
            x = LINKS[link](x)
        return x

    x = mg.tensor(wavy((10_000,)))  # 0.08 MB, so a tape would take at least 8
    assert peak_megabytes(lambda: mg.jvp(chain, (x,), (x,))) < 3
    assert peak_megabytes(lambda: mg.jacfwd(lambda p: chain(p * x))(mg.tensor(1.0, "float64"))) < 3


def test_a_models_parameters_cost_no_tape_under_no_grad():
    layer, x = nn.Linear(100, 100), mg.ones((200, 100))

    @mg.no_grad()
    def slopes():
        return mg.jvp(lambda x: mg.fori_loop(0, 100, lambda i, h: layer(h).tanh(), x), (x,), (x,))

    assert peak_megabytes(slopes) < 3


def test_a_tall_jacobian_takes_memory_in_proportion_to_its_rows():
    t = mg.linspace(0, 1, 20_000, dtype="float64")  # the identity of this size would take 3200 MB
    slopes = mg.jacobian(lambda p: p[0] * mg.exp(-p[1] * t))
    assert peak_megabytes(lambda: slopes(at(2, 3))) < 10
    assert_close(slopes(at(2, 3)), np.stack([np.exp(-3 * t), -2 * t * np.exp(-3 * t)], 1))


def test_a_wide_jacobian_takes_memory_in_proportion_to_its_columns():
    x = mg.ones(20_000)
    assert peak_megabytes(lambda: mg.jacobian(lambda x: mg.stack([x.sum(), x @ x]))(x)) < 10


@pytest.mark.parametrize("transform", [mg.jacfwd, mg.jacobian])
@pytest.mark.parametrize("peaks", [1, 3, 11])
@pytest.mark.sampled(every=5)
def test_a_formula_in_single_parameters(peaks, transform, run):
    t, mixing = np.linspace(0, 1, 41), wavy((41, 41))

    def curves(table, offset):
        total = offset - sum(a * mg.exp(-(((t - b) / c) ** 2)) for a, b, c in table)
        return total, total * total, mixing @ (table[-1, 0] * t) + table[0].sum(), (offset * t)[::2].astype("float32")

    arguments = mg.tensor(2 + wavy((peaks, 3))), mg.tensor(0.5, "float64")
    found, expected = run(transform(curves, (0, 1)))(*arguments), mg.jacrev(curves, (0, 1))(*arguments)
    for a, b in zip(mg.tree.leaves(found), mg.tree.leaves(expected), strict=True):
        assert_close(a, b, 1e-7)


def newtons_root(a):
    return mg.while_loop(lambda x: abs(x * x - a) > 1e-14, lambda x: (x + a / x) / 2, a)


def test_a_while_loop_needs_no_limit(run):
    def slopes(a):
        return (
            mg.jvp(newtons_root, (a[0],), (1.0,))[1],
            mg.vmap(mg.jacfwd(newtons_root))(a),
            mg.jacfwd(mg.vmap(newtons_root))(a),
            mg.jacfwd(mg.jacfwd(newtons_root))(a[0]),
            mg.jacobian(lambda a: newtons_root(a) * mg.arange(3))(a[0]),
        )

    expected = 1 / 4, [1 / 4, 1 / 6], np.diag([1 / 4, 1 / 6]), -1 / 32, [0, 1 / 4, 1 / 2]
    for got, true in zip(run(slopes)(at(4, 9)), expected):
        assert_close(got, true, 1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(every=8)
def test_random_loops_and_branches_agree_with_reverse_mode_on_python_loops(seed, run):
    loops, python = Program(seed, mg, effects=False), Program(seed, PYTHON, effects=False)
    x, w = map(mg.tensor, loops.inputs)
    xs, v = mg.stack([x, -0.7 * x]), wavy(x.shape)

    def everything(xs, w):
        return (
            mg.jacfwd(loops, 1)(xs[0], w),
            mg.vmap(lambda x: mg.jvp(lambda x: loops(x, w), (x,), (v,))[1])(xs),
            mg.jvp(lambda x: mg.grad(loops)(x, w), (xs[0],), (v,))[1],
        )

    of_w, of_each, curvature = run(everything)(xs, w)
    assert_close(of_w, mg.grad(python, 1)(xs[0], w), 1e-8)
    assert_close(of_each, mg.stack([(mg.grad(python)(x, w) * v).sum() for x in xs]), 1e-8)
    assert_close(curvature, mg.grad(lambda x: (mg.grad(python)(x, w) * v).sum())(xs[0]), 1e-8)


def slope_by(transform, f):
    return lambda x: mg.jvp(f, (x,), (1.0,))[1] if transform == "jvp" else getattr(mg, transform)(f)(x)


@pytest.mark.parametrize("order", list(itertools.product(["jvp", "grad", "jacfwd"], repeat=3)), ids=" of ".join)
@pytest.mark.sampled(every=4)
def test_three_derivatives_in_any_modes(order, run):
    def f(x):
        return mg.scan(lambda c, _: (c * x, None), mg.exp(x), length=2)[0]

    for transform in order:
        f = slope_by(transform, f)
    third = run(f)(mg.tensor(0.5, "float64"))
    assert not third.requires_grad
    assert_close(third, (0.5**2 + 6 * 0.5 + 6) * math.exp(0.5))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["jvp", "grad"], repeat=2)))
def test_nested_derivatives_keep_their_variables_apart(outer, inner):
    """The inner derivative of x + y is 1, though y starts out as x. So the function is x, and its slope is 1."""
    assert slope_by(outer, lambda x: x * slope_by(inner, lambda y: x + y)(x))(mg.tensor(3.0)).item() == 1
    assert slope_by(outer, lambda x: slope_by(inner, lambda y: mg.sin(x) * y * y)(mg.tensor(1.0)))(0.0).item() == 2


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["jvp", "grad"], repeat=2)))
def test_an_inner_derivative_at_a_constant_leaves_the_result_off_the_tape(outer, inner, run):
    slope = run(slope_by(outer, lambda x: slope_by(inner, lambda y: x * mg.sin(y))(mg.zeros(()))))(mg.ones(()))
    assert (slope.item(), slope.requires_grad) == (1, False)


@pytest.mark.slow
def test_a_tall_jacobian_of_roots_takes_memory_in_proportion_to_its_rows():
    t = mg.linspace(1, 2, 3000, dtype="float64")  # the identity of this size would take 72 MB
    slopes = mg.jacobian(lambda a: mg.vmap(lambda t: mg.find_root(lambda x: x * x - a * t, t))(t))
    assert peak_megabytes(lambda: slopes(at(4)[0])) < 10
    assert_close(slopes(at(4)[0]), np.sqrt(t) / 4, 1e-8)


def test_the_results_are_differentiable_in_what_the_function_reads(run):
    w, v = leaf(3.0), leaf(5.0)

    def gradients(x):
        value, tangent = mg.jvp(lambda x: w * mg.scan(lambda c, _: (c * x, None), x, length=1)[0], (x,), (v,))
        return value.backward(retain_graph=True)[w], *(tangent.backward(retain_graph=True)[each] for each in (w, v))

    assert [x.item() for x in run(gradients)(mg.tensor(2.0, "float64"))] == [4, 20, 12]
    with mg.no_grad():
        assert not any(x.requires_grad for x in mg.jvp(lambda x: w * x, (w,), (v,)))


def test_detach_and_no_grad_stop_a_tangent(run):
    def f(x):
        with mg.no_grad():
            frozen = x * x
        return x * x.detach() + frozen

    assert run(slope_by("jvp", f))(mg.tensor(3.0)).item() == 3


@pytest.mark.parametrize("f", [np.asarray, lambda x: np.fix(2 * x), lambda x: mg.zeros(2).__setitem__(0, x[0])])
def test_a_tangent_is_never_lost_in_silence(f):
    with pytest.raises(mg.TapeError):
        mg.jacfwd(f)(at(1, 2))


def test_a_custom_rule_may_not_take_a_tangent_from_outside():
    def slope(a):
        scaled = mg.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * mg.sin(a),))
        return mg.grad(scaled)(a)

    with pytest.raises(mg.TapeError, match="not one of its arguments"):
        mg.jvp(slope, (1.0,), (1.0,))


def test_the_function_may_read_values_and_branch_on_them():
    assert mg.jacfwd(lambda x: x * x.sum().item() if x[0] > 0 else x)(at(1, 2)).tolist() == [[3, 0], [0, 3]]


@pytest.mark.parametrize("transform", [mg.jacfwd, mg.jacobian, mg.jacrev])
def test_the_function_runs_once_and_all_columns_share_its_random_numbers(transform, run):
    calls = mg.zeros(())

    def f(x):
        calls.assign(calls + 1)
        noise = mg.random.normal(3, dtype="float64")
        return x.sum() * noise, noise

    jacobian, noise = run(transform(f, has_aux=True))(at(1, 2))
    assert_close(jacobian, mg.stack([noise, noise], 1))
    assert calls.item() == 1


@pytest.mark.parametrize("transform", [mg.jacfwd, mg.jacobian])
def test_trees_modules_dtypes_and_empty_arguments(transform, device):
    model, x = nn.Linear(1, 2).to(device), mg.ones((9, 1), device=device)

    def f(model, extra):
        return {"out": model(x).astype("float64") * extra["gain"].to(device), "count": mg.tensor([1, 2])}

    extra = {"gain": mg.tensor(2.0), "none": mg.zeros(0)}
    found, expected = (each(f, (0, 1))(model, extra) for each in (transform, mg.jacrev))
    assert mg.tree.flatten(found)[1] == mg.tree.flatten(expected)[1]
    for a, b in zip(mg.tree.leaves(found), mg.tree.leaves(expected)):
        assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        assert_close(a, b, 1e-6)


def test_the_tangent_is_not_the_callers_own_tensor():
    v = mg.ones(2)
    mg.jvp(lambda x: x, (mg.zeros(2),), (v,))[1].assign(5)
    assert v.tolist() == [1, 1]


def test_backward_inside_reaches_parameters_but_refuses_the_inputs():
    w = leaf(3.0)
    assert slope_by("jvp", lambda x: (w * w * mg.sin(x)).backward(create_graph=True)[w])(0.0).item() == 6
    with pytest.raises(mg.TapeError, match="mg.grad or mg.vjp"):
        mg.jvp(lambda x: (w * x * mg.sin(x)).backward(keep=[x])[x], (1.0,), (1.0,))


@mg.custom_vjp
def geometric_series(x):
    return 2 * x


def sum_until_settled(_, g):
    return (mg.while_loop(lambda s: abs(g + s / 2 - s) > 1e-12, lambda s: g + s / 2, 0 * g, max_steps=99),)


geometric_series.defvjp(lambda x: (2 * x, None), sum_until_settled)


def test_a_users_rule_may_iterate_until_it_converges(run):
    assert_close(run(slope_by("jvp", geometric_series))(mg.tensor(1.0, "float64")), 2, 1e-9)


@pytest.mark.parametrize("rule", [lambda g, out, x: g.clip(-0.1, 0.1), lambda g, out, x: 0.1 * g.numpy()])
def test_a_rule_with_no_forward_form_is_refused(rule):
    with pytest.raises(mg.TapeError, match="not linear in the gradient.*mg.jacrev"):
        mg.jvp(mg.custom_op(lambda x: x, rule), (1.0,), (1.0,))


def test_a_tall_jacobian_keeps_to_reverse_mode_for_a_users_rule(run):
    op = mg.custom_op(lambda x: x, lambda g, out, x: g.clip(-0.1, 0.1))
    in_a_loop = WAYS["in a scan"](op)
    assert_close(run(mg.jacobian(lambda x: in_a_loop(x) * mg.ones(3)))(mg.tensor(1.0)), [0.1] * 3, 1e-6)


def forward_gradients(functions):
    return lambda x: {name: mg.jacfwd(lambda x, f=f: f(x).sum())(x) for name, f in functions.items()}


# Forward mode gives NaN for this one, though reverse mode finds its gradient.
ONLY_IN_REVERSE = {"a mask as a matrix"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(every=5)
def test_at_infinite_slopes_the_answer_is_exact_or_nan(way, run):
    functions = {name: WAYS[way](f) for name, (f, _) in (EXACT | UNKNOWN).items()}
    found = run(forward_gradients(functions))(at(0, 1))
    inexact = {name: found[name].tolist() for name, (_, true) in EXACT.items() if not mg.allclose(found[name], true)}
    assert {name: x for name, x in inexact.items() if name not in ONLY_IN_REVERSE or not math.isnan(x[0])} == {}
    slopes = {name: found[name][0].item() for name in UNKNOWN}
    assert {name: x for name, x in slopes.items() if not (math.isnan(x) or math.isclose(x, UNKNOWN[name][1]))} == {}


def test_forward_over_reverse_at_a_kink_is_exact_or_nan():
    cases = SECOND | {"the cosine of a norm": (lambda x: mg.linalg.norm(x).cos(), -np.eye(2))}
    cases |= {"the cosine of abs": (lambda x: abs(x).cos(), -np.eye(2))}
    found = {name: mg.jacfwd(mg.grad(lambda x, f=f: f(x).sum()))(at(0, 0)).numpy() for name, (f, _) in cases.items()}
    wrong = {name: x for name, x in found.items() if not (np.isnan(x) | np.isclose(x, cases[name][1])).all()}
    assert wrong == {}


@pytest.mark.parametrize("kink", [abs, mg.linalg.norm])
def test_a_derivative_of_a_tall_jacobian_at_a_kink_is_not_a_wrong_number(kink, run):
    """The true second derivative is -1, and the slope of 0 at the kink would make it 0."""
    curvatures = run(mg.jacobian(mg.jacobian(lambda x: mg.cos(kink(x)) * mg.ones(3))))(at(0))
    assert (mg.isnan(curvatures) | (curvatures == -1)).all()

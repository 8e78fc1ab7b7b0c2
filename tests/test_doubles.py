"""The default dtype, and the promise that no Python number is rounded to float32 on its way to a float64 tensor."""

import contextlib
import gc
import math
import threading
import weakref

import numpy as np
import pytest

import minigrad as mg
from benchmarks.sweep import in_minigrad
from benchmarks.sweep.cases import SIZES
from benchmarks.sweep.measure import CASES
from minigrad import distributions as D
from minigrad import nn, optim
from minigrad.core import Interpreter
from minigrad.core.recipes import recipe_of
from minigrad.nn import functional as F
from tests.exporters.models import LAYERS, build
from tests.helpers import RULES, assert_close, leaf, python_runs

X = np.array([0.3, 0.7])
ROOT_2 = math.sqrt(2)


@contextlib.contextmanager
def in_doubles():
    mg.set_default_dtype("float64")
    try:
        yield
    finally:
        mg.set_default_dtype("float32")


def assert_exact(got, expected):
    assert got.dtype == mg.float64
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-14)


# The default dtype


def new_floats():
    made = [mg.tensor(0.1), mg.asarray([0.1]), mg.full(2, 0.1), mg.sqrt(2.0), mg.where(True, 0.1, 0.2)]
    made += [mg.zeros(2), mg.ones(2), mg.empty(2), mg.eye(2), mg.arange(0.5), mg.linspace(0, 1, 3)]
    made += [mg.arange(3) / 3, mg.arange(3).mean(), mg.exp(mg.arange(3)), mg.arange(3) * 0.1]
    made += [mg.random.normal(2), mg.random.uniform(2), mg.random.bernoulli(0.5)]
    made += [D.Normal(0, 1).sample(), D.Gamma(1, 2).entropy()]
    return [*made, mg.grad(mg.sin)(1), mg.jacfwd(mg.sin)(0.1), *mg.jvp(mg.sin, (0.1,), (1.0,))]


def test_new_floats_have_the_default_dtype(run):
    make = run(new_floats)
    for _ in range(2):
        for _ in range(4):  # enough calls for C to take them over
            assert {x.dtype for x in make()} == {mg.float32}
        with in_doubles():
            assert {x.dtype for x in make()} == {mg.get_default_dtype()} == {mg.float64}


def test_new_layers_and_loaders_have_the_default_dtype():
    with in_doubles():
        for name in LAYERS:
            model = build(name)[0]
            state = (model if isinstance(model, nn.Module) else model.args[0]).state_dict()
            assert mg.float32 not in [x.dtype for x in state.values()], name
        (batch,) = next(iter(mg.data.DataLoader(X, batch_size=2)))
        assert_exact(batch, X)
        assert repr(mg.ones(1)) == "tensor([1.])" and "float32" in repr(mg.ones(1, "float32"))
        assert mg.__array_namespace_info__().default_dtypes()["real floating"] == mg.float64


def test_the_default_leaves_other_dtypes_alone():
    single = np.ones(2, "float32")
    with in_doubles():
        results = mg.tensor(single), mg.exp(single), mg.multiply(single, 0.1), mg.tensor(single) * 0.1
        assert {x.dtype for x in results} == {mg.float32} and mg.tensor(1).dtype == mg.int64


def test_the_default_holds_in_every_thread():
    found = []
    with in_doubles():
        thread = threading.Thread(target=lambda: found.append(mg.zeros(1).dtype))
        thread.start()
        thread.join()
    assert found == [mg.float64]


@pytest.mark.filterwarnings("ignore:mg.jit runs the Python")
def test_a_frozen_function_and_a_rerun_follow_the_default():
    calls = {"count": 0}

    def counting(x):
        calls["count"] += 1
        return sum(x * mg.tensor(0.1) for _ in range(20))

    for step in (mg.jit(counting), mg.jit(counting, frozen=True)):
        for _ in range(6):
            step(mg.tensor(X))
        with in_doubles():
            assert_exact(step(mg.tensor(X)), 2 * X)


@pytest.mark.parametrize("dtype", ["int64", "float16", None, "text"])
def test_a_bad_default_is_refused(dtype):
    with pytest.raises(mg.DTypeError):
        mg.set_default_dtype(dtype)
    assert mg.get_default_dtype() == mg.float32


def test_a_jitted_function_cannot_set_the_default():
    with pytest.raises(mg.JitError, match="set_default_dtype"):
        mg.jit(lambda: mg.set_default_dtype("float64"))()
    assert mg.get_default_dtype() == mg.float32


# Python numbers


def written_into(x):
    y = x.copy()
    y[0] = mg.sqrt(2.0)
    return y.at[1].set(mg.log(3.0))


def bisection(x):
    def halve(i, ends):
        middle = (ends[0] + ends[1]) / 2
        is_below = middle * middle < x[0]
        return mg.where(is_below, middle, ends[0]), mg.where(is_below, ends[1], middle)

    return mg.fori_loop(0, 55, halve, (0.0, 1.0))[0] * x


def normal_log_density(x):
    return -(((x - 0.1) / 0.3) ** 2) / 2 - math.log(0.3 * math.sqrt(2 * math.pi))


def wave(a, x):
    return (mg.sin(a) * x).sum()


scaled = mg.custom_vjp(lambda a, x: a * x)
scaled.defvjp(lambda a, x: (a * x, (a, x)), lambda saved, g: (g @ saved[1], g * saved[0]))


@mg.nan_on_failure()
def tolerant_log_density(x):
    return D.Normal(0.1, 0.3).log_prob(x)


# Each has a function of `x`, and what it should give for `X`.
PROGRAMS = {
    "sqrt": (lambda x: mg.sqrt(2.0) * x, ROOT_2 * X),
    "chain": (lambda x: (mg.exp(mg.log(0.1)) / 3 - 1) * x, (0.1 / 3 - 1) * X),
    "where": (lambda x: mg.where(x > 0.5, 0.1, 0.2) * x, [0.2, 0.1] * X),
    "view": (lambda x: mg.where(x > 0.5, 0.1, 0.2)[::-1] * x, [0.1, 0.2] * X),
    "element": (lambda x: mg.where(x > 0.5, 0.1, 0.2)[0] * x, 0.2 * X),
    "integers": (lambda x: mg.arange(1, 3) / 7 * 0.1 * x, np.arange(1, 3) / 70 * X),
    "list": (lambda x: mg.sqrt([2.0, 3.0]) * x, np.sqrt([2, 3]) * X),
    "NumPy's number": (lambda x: mg.sqrt(2.0) * np.float64(0.1) * x, ROOT_2 * 0.1 * X),
    "matrix": (
        lambda x: mg.array([[mg.cos(0.3), 0.1], [0, mg.sqrt(2.0)]]) @ x,
        [[math.cos(0.3), 0.1], [0, ROOT_2]] @ X,
    ),
    "astype": (lambda x: mg.sqrt(2.0).astype(x.dtype), ROOT_2),
    "write": (written_into, [ROOT_2, math.log(3)]),
    "Normal": (lambda x: D.Normal(0.1, 0.3).log_prob(x), normal_log_density(X)),
    "Normal of a number": (lambda x: D.Normal(0.1, 0.3).log_prob(0.2) * x, normal_log_density(0.2) * X),
    "nan_on_failure": (tolerant_log_density, normal_log_density(X)),
    "Gamma": (lambda x: D.Gamma(2, 0.3).log_prob(0.7) * x, math.log(0.09 * 0.7 * math.exp(-0.21)) * X),
    "KL": (lambda x: D.kl_divergence(D.Normal(x, 0.3), D.Normal(0.1, 0.3)), (X - 0.1) ** 2 / 0.18),
    "class weights": (lambda x: nn.NLLLoss([0.1, 0.2], reduction="sum")(x[None], [1]), -0.2 * 0.7),
    "jit": (lambda x: mg.jit(lambda a, x: mg.sqrt(a) * x)(2.0, x), ROOT_2 * X),
    "grad": (lambda x: mg.grad(wave)(0.1, x), math.cos(0.1)),
    "grad of grad": (lambda x: mg.grad(mg.grad(wave))(0.1, x), -math.sin(0.1)),
    "hessian": (lambda x: mg.hessian(wave)(0.1, x), -math.sin(0.1)),
    "jacfwd": (lambda x: mg.jacfwd(lambda a: mg.sin(a) * x)(0.1), math.cos(0.1) * X),
    "jacobian": (lambda x: mg.jacobian(lambda a: mg.sin(a) * x)(0.1), math.cos(0.1) * X),
    "jvp": (lambda x: mg.jvp(lambda a: wave(a, x), (0.1,), (0.3,))[1], 0.3 * math.cos(0.1)),
    "grad of a distribution": (lambda x: mg.grad(lambda m: D.Normal(m, 0.3).log_prob(x).sum())(0.1), 0.8 / 0.09),
    "vmap": (lambda x: mg.vmap(wave, (None, 0))(0.1, x), math.sin(0.1) * X),
    "vmap over numbers": (lambda x: mg.vmap(wave)(mg.where(x > 0.5, 0.1, 0.2), x), np.sin([0.2, 0.1]) * X),
    "carry": (lambda x: mg.fori_loop(0, 3, lambda i, c: c * mg.sqrt(2.0), 0.1) * x, 0.1 * ROOT_2**3 * X),
    "first carry": (lambda x: mg.fori_loop(0, 2, lambda i, c: c * x[0], mg.sqrt(2.0)), ROOT_2 * 0.09),
    "grad of a loop": (lambda x: mg.grad(lambda a: mg.fori_loop(0, 2, lambda i, c: c * c * x[0], a))(0.1), 1.08e-4),
    "scan": (lambda x: mg.scan(lambda c, k: (c + k * 0.1, c), 0.1, mg.arange(1, 3))[1] * x, [0.1, 0.2] * X),
    "bisection": (bisection, math.sqrt(0.3) * X),
    "cond": (lambda x: mg.cond(x[0] > 0, lambda a: a * x, lambda a: x, mg.sqrt(2.0)), ROOT_2 * X),
    "custom_vjp": (lambda x: mg.grad(lambda a: scaled(mg.sin(a), x).sum())(0.1), math.cos(0.1)),
    "squared root": (lambda x: mg.grad(lambda a: (mg.sqrt(mg.sin(a)) ** 2 * x).sum())(0.1), math.cos(0.1)),
    "no_grad": (lambda x: mg.grad(lambda a: (a * mg.no_grad()(mg.sin)(a) * x).sum())(0.1), math.sin(0.1)),
    "remat": (lambda x: mg.remat(wave)(0.1, x), math.sin(0.1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_python_number_is_not_rounded(name):
    program, expected = PROGRAMS[name]
    assert_exact(program(mg.tensor(X)), expected)
    assert program(mg.tensor(X, "float32")).dtype == mg.float32


@pytest.mark.slow
def test_a_python_number_is_not_rounded_in_compiled_code():
    step = mg.jit(lambda x: {name: program(x) for name, (program, _) in PROGRAMS.items()})
    for name, got in step(mg.tensor(X)).items():
        assert_exact(got, PROGRAMS[name][1])
    assert {x.dtype for x in step(mg.tensor(X, "float32")).values()} == {mg.float32}


def test_a_python_number_is_not_rounded_on_any_device(run, device):
    for name in ("where", "Normal"):
        program, expected = PROGRAMS[name]
        assert_exact(run(program)(mg.tensor(X, device=device)), expected)


def test_a_jitted_function_gets_each_calls_number_unrounded():
    step = mg.jit(lambda a, b, x: mg.sqrt(a) * b * x)
    for n in range(2, 8):
        assert_exact(step(n / 10, mg.log(n), mg.tensor(X)), math.sqrt(n / 10) * math.log(n) * X)
    assert_exact(step(1.0, mg.tensor(0.5), mg.tensor(X)), 0.5 * X)
    assert python_runs(step) == 1


def test_a_step_that_logs_a_function_of_its_float_is_still_replayed():
    log = []
    step = mg.jit(lambda rate: log.append(mg.sqrt(rate)))
    for rate in (1.0, 4.0, 9.0, 16.0):
        step(rate)
    assert [x.item() for x in log] == [1, 2, 3, 4] and python_runs(step) == 1


def test_a_tensor_that_was_asked_for_in_float32_is_rounded():
    for single in (mg.tensor(0.1), mg.asarray(0.1), mg.full((), 0.1), mg.positive(0.1).astype("float32")):
        assert_exact(single * mg.tensor(X), float(np.float32(0.1)) * X)


def test_a_write_is_never_lost(run):
    x, mask = mg.tensor(X), mg.tensor([True, False])
    factors = mg.where(mask, 0.1, 0.2)
    part, doubled = factors[:1], factors * 2
    step = run(lambda x: (factors * x, part * x, doubled * x))
    for _ in range(4):
        assert_exact(step(x)[0], [0.1, 0.2] * X)
    mask[0] = False
    factors[0] = 5
    for got, expected in zip(step(x), ([5, 0.2] * X, 5 * X, [0.2, 0.4] * X)):
        assert_close(got, expected, 1e-7)


def test_a_write_into_an_operand_changes_no_result(run):
    def program(x, counts):
        before = counts * 0.1
        counts += 1
        return before * x

    assert_close(run(program)(mg.tensor(X), mg.tensor([1, 2])), [0.1, 0.2] * X, 1e-7)
    numbers = [2.0, 3.0]
    roots = mg.sqrt(numbers)
    numbers[0] = 9.0
    assert_exact(roots * mg.tensor(X), np.sqrt([2, 3]) * X)


def test_a_write_in_a_loops_body_is_seen_by_the_next_iteration(run):
    def program(x):
        factor, count = mg.sqrt(2.0), mg.tensor(3)
        tenth = count * 0.1

        def body(i, y):
            y = y * factor * tenth
            factor.assign(factor + 1)
            count.assign(count + 1)
            return y

        return mg.fori_loop(0, 2, body, x)

    assert_close(run(program)(mg.tensor(X)), ROOT_2 * (ROOT_2 + 1) * 0.09 * X, 1e-6)


def test_a_write_into_a_carry_reaches_the_callers_tensor(run):
    def program():
        number = mg.sqrt(4.0)
        mg.fori_loop(0, 2, lambda i, carry: carry.assign(carry + 1), number)
        return number

    assert run(program)().item() == 4


def test_no_gradient_goes_around_a_stop_or_a_rule():
    x = mg.tensor(X)
    w = mg.log(0.1)
    w.requires_grad = True
    assert (w * x).sum().backward()[w].item() == 1

    halved = mg.custom_vjp(lambda a: a * 1)
    halved.defvjp(lambda a: (a * 1, None), lambda _, g: (g / 2,))
    stopped, copied = mg.no_grad()(mg.sin), mg.no_grad()(mg.Tensor.copy)
    slope = mg.grad(lambda a: ((a.detach() + stopped(a) + copied(a) + halved(a)) * x).sum())(0.1)
    assert slope.item() == pytest.approx(0.5)

    def through_a_carry(a):
        number = mg.fori_loop(0, 1, lambda i, carry: carry + a, 0.0)
        with mg.no_grad():
            factors = number * mg.arange(2)
        return ((factors + a) * x).sum()

    assert mg.grad(through_a_carry)(0.1).item() == pytest.approx(1)


def test_a_long_chain_of_numbers_stays_exact_and_a_longer_one_frees_its_memory():
    total = mg.sqrt(0.0)
    for _ in range(2000):
        total = total + 0.1
    assert (total * mg.ones((), "float64")).item() == pytest.approx(200, 1e-13)

    mask = mg.ones(20_000, "bool")
    watcher, accuracy, field = weakref.ref(mask), mask.mean(), mask * 0.1
    for _ in range(40):
        field = field * 1.01
    del mask
    gc.collect()
    assert watcher() is None and accuracy.item() == 1


# Sweeps


class Float32Finder(Interpreter):
    """Notes each op that turns float32 into float64, which is how a rounded number would get into a result."""

    def __init__(self):
        self.leaks = []

    def apply(self, primitive, inputs, attrs):
        if inputs[0].dtype == mg.float32 and attrs.get("dtype") is mg.float64:
            self.leaks.append(inputs[0])
        return super().apply(primitive, inputs, attrs)


def assert_the_default_does_not_matter(program):
    """Check that a float64 program widens no float32 tensor, and gives the same with either default dtype."""
    with Float32Finder() as finder:
        program()
    assert not finder.leaks
    mg.seed(0)
    results = program()
    with in_doubles():
        mg.seed(0)
        expected = program()
    for got, wanted in zip(results, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, 1e-14)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("random.")])
def test_no_function_layer_loss_or_distribution_leaks_float32(name):
    case = CASES[name]
    inputs = [mg.tensor(array) for array in case.arrays(SIZES["small"], "float64")]
    for x, each in zip(inputs, case.inputs):
        x.requires_grad = each.has_gradient
    layer = [case.layer(nn, SIZES["small"]).astype("float64")] if case.layer else []

    def program():
        out = case.bound_to(in_minigrad)(*layer, *inputs)
        return [out, *(mg.sin(out).sum().backward().values() if out.requires_grad else ())]

    assert_the_default_does_not_matter(program)


@pytest.mark.parametrize("name", [name for name in CASES if ".log_prob" in name])
def test_a_distribution_of_python_numbers_is_not_rounded(name):
    case = CASES[name]
    arrays = case.arrays(SIZES["small"], "float64")
    function = case.bound_to(in_minigrad)
    from_numbers = function(*(mg.positive(array.tolist()) for array in arrays))
    assert from_numbers.dtype == mg.float32 and recipe_of(from_numbers)
    assert_close(from_numbers.astype("float64"), function(*map(mg.tensor, arrays)))


S = optim.schedules
SCHEDULES = [S.constant(0.1), S.linear(0.1, 0.01, 7), S.cosine(0.1, 7), S.cosine_restarts(0.1, 3), S.noam(7, 3)]
SCHEDULES += [S.exponential(0.1, 0.9), S.step(0.1, 2), S.multi_step(0.1, [2]), S.one_cycle(0.1, 7), S.warmup(0.1, 3)]
SCHEDULES += [S.sequence([0.1, 0.3], [2]), S.product(0.1, S.cosine(0.3, 7))]


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_no_schedule_leaks_float32(run, schedule):
    w, opt = leaf(X), optim.SGDConfig().init()
    step = run(lambda: opt.step(schedule, [w], w.sum().backward()))
    for _ in range(4):
        step()
    assert_close(w, X - sum(map(schedule, range(4))), 1e-15)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("rule", RULES)
def test_no_optimizer_leaks_float32(rule):
    def program():
        model = nn.Linear(2, 2, bias=False, dtype="float64")
        average = optim.ExponentialMovingAverage(model, 0.9)
        opt = rule(grad_clipping=optim.GradientClippingConfig.norm(0.3)).init()
        for _ in range(3):
            grads = F.mse_loss(model([[0.1, 0.3]]), [[0.7, 0.9]]).backward()
            opt.step(mg.exp(-3.0), model, grads)
            average.update(model)
        return [model.weight, optim.global_norm(grads)]

    assert_the_default_does_not_matter(program)

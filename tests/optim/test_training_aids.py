"""Groups, accumulation, the global norm, moving averages and L-BFGS."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim.line_search import Trial, strong_wolfe
from tests.helpers import assert_close, assert_same, leaf, python_runs

Clip = optim.GradientClippingConfig


def step_from_zero(run, opt, **grads):
    params = {name: leaf(0) for name in grads}
    run(lambda: opt.step(1.0, params, sum(params[name] * grad for name, grad in grads.items()).backward()))()
    return [-param.item() for param in params.values()]


def test_the_last_matching_group_wins(run):
    opt = optim.SGDConfig().init()
    assert (
        opt.add_group("b*", lr_scale=0.5).add_group(lambda path, p: path in ("b2", "c"), optim.LionConfig(), 3) is opt
    )
    assert step_from_zero(run, opt, a=8, b1=8, b2=8, c=-8) == [8, 4, 3, -3]


def test_groups_inherit_clipping_and_the_global_norm_covers_them_all(run):
    plain, tight = optim.SGDConfig(), optim.SGDConfig(grad_clipping=Clip.value(0.5))
    opt = plain.with_grad_clipping(Clip.value(2)).init().add_group("b", plain).add_group("c", tight)
    assert step_from_zero(run, opt, a=9, b=9, c=9) == [2, 2, 0.5]
    opt = plain.with_grad_clipping(Clip.global_norm(3)).init().add_group("b", plain).add_group("c", tight)
    assert_close(step_from_zero(run, opt, a=20, b=20, c=10), [2, 2, 0.5])


def test_a_group_added_later_takes_effect_and_matches_any_path_of_a_tied_weight(run):
    w, opt = leaf(0), optim.SGDConfig().init()
    step = run(lambda: opt.step(1.0, {"tokens": w, "head": w}, (-w).backward()))
    step()
    opt.add_group("head", lr_scale=10)
    step()
    assert w.item() == 11


def test_bad_groups():
    model, opt = nn.Linear(2, 2), optim.SGDConfig().init()
    with pytest.raises(optim.ConfigError, match="global_norm"):
        opt.add_group("*", optim.SGDConfig(grad_clipping=Clip.global_norm(1)))
    with pytest.raises(TypeError, match="glob"):
        opt.add_group(model)
    with pytest.raises(optim.ConfigError, match="'biass' matches no.*'weight', 'bias'"):
        opt.add_group("biass").step(0.1, model, model([1, 2]).sum().backward())
    before = model.weight.numpy()
    with pytest.raises(ValueError, match="'bias'.*add_group"):
        optim.MuonConfig().init().step(0.1, model, model([1, 2]).sum().backward())
    assert_same(model.weight, before)


@pytest.mark.parametrize("as_weight", [len, lambda x: float(len(x)), lambda x: mg.tensor(len(x))])
@pytest.mark.sampled(every=5)
def test_uneven_micro_batches_equal_the_full_batch(run, as_weight):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).astype("float64")
    twin, opt, twin_opt = copy.deepcopy(model), optim.AdamConfig().init(), optim.AdamConfig().init()
    accumulator = optim.GradientsAccumulator()

    @run
    def gather(x, weight):
        accumulator.accumulate(model, (model(x) ** 2).mean().backward(), weight)

    apply = run(lambda: opt.step(0.01, model, accumulator.grads()))
    for batch in np.random.default_rng(0).normal(size=(20, 9, 3)):
        for part in np.split(batch, [4, 4, 8]):  # one of them is empty
            gather(part, as_weight(part))
        apply()
        twin_opt.step(0.01, twin, (twin(batch) ** 2).mean().backward())
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert_close(ours, theirs)
    assert run is not mg.jit or python_runs(gather) == 4


def test_the_accumulator_sums_resets_and_leaves_out_what_it_did_not_get(run):
    a, b, accumulator = leaf(0), leaf(0), optim.GradientsAccumulator()
    add, take = run(lambda w: accumulator.accumulate([a, b], (3 * w).backward())), run(accumulator.grads)
    rounds = []
    for used in ([a, b, a], [b], [], [a, b, a]):
        for w in used:
            add(w)
        rounds.append(take())
    sums = [[grads[w].item() if w in grads else None for w in (a, b)] for grads in rounds]
    assert sums == [[6, 3], [None, 3], [None, None], [6, 3]]


def test_bad_weights_change_nothing(run):
    w, accumulator = leaf(0), optim.GradientsAccumulator()
    add = run(lambda weight: accumulator.accumulate([w], (3 * w).backward(), weight))
    with pytest.raises(ValueError, match="negative"):
        add(-1.0)
    assert len(accumulator.grads()) == 0
    add(0.0)
    with pytest.raises(ValueError, match="weight 0"):
        run(accumulator.grads)()
    with pytest.raises(ValueError, match="every micro-batch"):
        add(None)
    add(2.0)
    assert accumulator.grads()[w].item() == 3


@pytest.mark.parametrize(("scale", "expected"), [(1.0, 5), (1e20, 5e20), (0.0, 0), (np.inf, np.inf), (np.nan, np.nan)])
def test_global_norm(run, scale, expected):
    a, b = leaf([0], "float32"), leaf(0, "float32")
    grads = ((3 * a + 4 * b) * scale).backward()
    norm, part = run(lambda grads: (optim.global_norm(grads), optim.global_norm(grads, [b])))(grads)
    assert norm.dtype == "float32"
    assert_close([norm.item(), part.item()], [expected, 0.8 * expected], 1e-6)
    assert_close(optim.global_norm(mg.MultiGradientsParams([(grads, "cpu")] * 2)), 2 * expected, 1e-6)


def test_the_moving_average_follows_weights_once_each_and_copies_buffers(run):
    model = nn.Linear(1, 1).astype("float64")
    model.tied = model.weight.assign(0)
    model.register_buffer("seen", 0.0)
    ema = optim.ExponentialMovingAverage(model, decay=0.9)
    update = run(lambda: ema.update(model))
    model.weight.assign(1)
    for _ in range(10):
        model.seen += 1
        update()
    assert_close(ema.model.weight, [[1 - 0.9**10]])
    assert (ema.model.seen.item(), ema.model.weight.requires_grad) == (10, False)
    with pytest.raises(ValueError, match="'weight'"):
        ema.update(nn.Linear(2, 1))


def rosenbrock(x):
    return ((1 - x[:-1]) ** 2 + 100 * (x[1:] - x[:-1] ** 2) ** 2).sum()


def test_lbfgs_solves_rosenbrock_and_leaves_other_parameters_alone(run):
    x, unused, frozen = leaf(np.zeros(10)), leaf(3), mg.tensor(1.0, "float64")
    closure = run(lambda: (loss := rosenbrock(x * frozen), loss.backward()))
    assert optim.LBFGS([x, unused, frozen], max_iter=200).step(closure).item() == 9
    assert_close(x, np.ones(10), 1e-6)
    assert (unused.item(), frozen.item()) == (3, 1)


@pytest.mark.slow
def test_lbfgs_trains_a_physics_informed_net():
    net, t = (
        nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)),
        leaf(np.linspace(0, 2, 32)[:, None], "float32"),
    )

    def loss():  # u' = -u, u(0) = 1
        u = net(t)
        return ((u.sum().backward(create_graph=True)[t] + u) ** 2).mean() + (u[0, 0] - 1) ** 2

    optim.LBFGS(net, max_iter=300).step(loss)
    assert_close(net(t), np.exp(-t.numpy()), 1e-3)


def test_lbfgs_backs_away_from_nan_and_restores_after_an_error():
    x, calls = leaf(5), []
    optim.LBFGS([x], lr=100).step(lambda: x - mg.log(x))
    assert_close(x, 1, 1e-4)

    def failing():
        calls.append(None)
        return (x - 9) ** 4 if len(calls) < 3 else 1 / 0

    before = x.item()
    with pytest.raises(ZeroDivisionError):
        optim.LBFGS([x]).step(failing)
    assert x.item() == before
    with pytest.raises(ValueError, match="not finite"):
        optim.LBFGS([x]).step(lambda: mg.log(-x))


@pytest.mark.parametrize("first", [1e-6, 0.1, 1, 30, 1e4])
def test_the_line_search_meets_both_wolfe_conditions(first):
    for a, b in np.random.default_rng(0).uniform(0.2, 3, (30, 2)):

        def probe(t, a=a, b=b):
            return Trial(t, a * t**4 - b * t - np.sin(3 * t), 4 * a * t**3 - b - 3 * np.cos(3 * t), None)

        origin = probe(0)
        found = strong_wolfe(probe, origin, first, 1e-12, 25)
        assert found.loss <= origin.loss + 1e-4 * found.distance * origin.slope
        assert abs(found.slope) <= 0.9 * abs(origin.slope)

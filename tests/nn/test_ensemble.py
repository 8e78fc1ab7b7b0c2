"""Each member of an `nn.Ensemble` ends its training with the weights that it would have reached alone."""

import copy
import dataclasses
import functools
import json
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from minigrad.optim import schedules
from tests.helpers import RULES, assert_close, assert_same, ops_of

Clip = optim.GradientClippingConfig
RATES = [0.03, 0.01, 0.002]
X = np.random.default_rng(0).normal(size=(6, 3))


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def normed():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4, momentum=None))


def matrix():
    return nn.Linear(3, 2, bias=False)


def members(make=net, device="cpu", count=3):
    return [make().astype("float64").to(device) for _ in range(count)]


def loss_of(model):
    return (model(X) - 0.5).sin().sum()  # a sum over the members too


def train(model, opt, lr, run=lambda f: f, steps=4):
    step = run(lambda: opt.step(lr, model, loss_of(model).backward()) and None)
    for _ in range(steps):
        step()
    return model


def assert_members_are(ensemble, models):
    assert len(ensemble) == len(models)
    for member, model in zip(ensemble, models):
        assert list(member.state_dict()) == list(model.state_dict())
        for path, expected in model.state_dict().items():
            assert_close(member.state_dict()[path], expected, 1e-9)


def check(configs, run=lambda f: f, make=net, lr=RATES, rates=RATES, device="cpu", init=lambda c: c.init(), steps=4):
    """Train an ensemble, train each of its models alone, and assert that they end with the same weights.

    `configs` is a list with an optimizer config for each member, or one config for all. The ensemble is trained with
    `lr`, and the separate models with `rates`.
    """
    models, is_list = members(make, device), isinstance(configs, list)
    ensemble = train(nn.Ensemble(models), init(optim.per_member(configs) if is_list else configs), lr, run, steps)
    for model, config, rate in zip(models, configs if is_list else [configs] * 3, rates):
        train(model, init(config), rate, steps=steps)
    assert_members_are(ensemble, models)


@dataclasses.dataclass(frozen=True)
class TrustConfig(optim.OptimizerConfig):
    """An update rule that uses a norm, scalar state, an integer setting, and state that only some settings have."""

    beta: float = 0.5
    period: int = 2

    def init_state(self, param):
        return {"step": 0, "size": 1.0 + self.beta} | ({"m": mg.ones_like(param)} if self.beta else {})

    def update(self, lr, param, grad, state):
        size = (1 - self.beta) * grad.square().sum().sqrt() + self.beta * state["size"]
        new = {"step": state["step"] + 1, "size": size}
        if "m" in state:
            grad = new["m"] = self.beta * state["m"] + grad
        return param - lr * mg.where(state["step"] % self.period == 0, grad / size, grad.mean()), new


# Training


@pytest.mark.parametrize("rule", [*RULES, TrustConfig], ids=lambda rule: rule.__name__)
def test_every_update_rule_with_all_its_numbers_differing(rule, run):
    base = rule(momentum=0.9, dampening=0.2) if rule is optim.SGDConfig else rule()
    numbers = {name: x or 0.1 for name, x in vars(base).items() if type(x) is float}
    configs = [
        dataclasses.replace(base, weight_decay=decay, **{name: x * share for name, x in numbers.items()})
        for share, decay in [(1, 0.1), (0.8, None), (0.9, 0.3)]
    ]
    check(configs, run, matrix, steps=7)


@pytest.mark.parametrize("rule", [*RULES, TrustConfig], ids=lambda rule: rule.__name__)
def test_one_config_serves_all_and_float32_stays_float32(rule, device):
    check(rule(weight_decay=0.1), make=matrix, lr=0.01, rates=[0.01] * 3, device=device)
    models = [matrix().to(device) for _ in range(3)]
    ensemble = train(nn.Ensemble(models), rule().init(), RATES)
    assert ensemble.weight.dtype == "float32"
    assert_close(ensemble[1].weight, train(models[1], rule().init(), RATES[1]).weight, 1e-5)


@pytest.mark.parametrize(
    "configs",
    [
        [optim.SGDConfig(m, 0.5, weight_decay=decay) for m, decay in [(0.9, 0), (0, 0.1), (0.5, None)]],
        [optim.RMSPropConfig(momentum=m, centered=True) for m in (0.9, 0, 0.5)],
        [optim.MuonConfig(ns_steps=n, ns_coefficients=(a, -4.7, 2)) for n, a in [(3, 3.4), (2, 3.4), (3, 3.3)]],
        [TrustConfig(0, 2), TrustConfig(0.5, 3), TrustConfig(0.7, 3)],
    ],
)
@pytest.mark.sampled(every=3)
def test_a_zero_or_a_whole_number_may_choose_another_path_through_the_update_rule(configs, run, device):
    check(configs, run, matrix, device=device)


@pytest.mark.parametrize("kind", [Clip.value, Clip.norm, Clip.global_norm])
def test_clipping_is_for_each_member(kind, run):
    check([optim.SGDConfig(grad_clipping=clip) for clip in (kind(0.3), None, kind(2))], run)
    check(optim.SGDConfig(grad_clipping=kind(1)))


def test_groups_see_a_member(run, device):
    def init(config):
        opt = config.init().add_group(lambda path, p: p.ndim != 2, optim.AdamWConfig(grad_clipping=Clip.value(0.1)))
        return opt.add_group("2.w*", lr_scale=0.5).add_group(lambda path, p: p.shape == (4, 3), lr_scale=2)

    configs = [optim.MuonConfig(momentum=m, grad_clipping=Clip.global_norm(m)) for m in (0.9, 0.5, 0.7)]
    check(configs, run, init=init, device=device)


def test_a_group_may_be_per_member_and_select_by_identity():
    models, configs = members(), [optim.SGDConfig(0.5, grad_clipping=c) for c in (None, Clip.value(0.1), None)]
    ensemble = nn.Ensemble(models)
    for model, config in zip([ensemble, *models], [optim.per_member(configs), *configs]):
        opt, first = optim.AdamConfig(grad_clipping=Clip.norm(0.5)).init(), next(model.parameters())
        train(model, opt.add_group(lambda path, p, first=first: p is not first, config), 0.1)
    assert_members_are(ensemble, models)


def test_configs_can_change_along_the_way():
    models = members()
    everyone = [(model, optim.SGDConfig().init()) for model in [nn.Ensemble(models), *models]]
    for momenta in [(0.9, 0.5, 0), (0, 0.6, 0.3), (0.8, 0.6, 0.3)]:
        configs = [optim.SGDConfig(momentum, 0.5) for momentum in momenta]
        for (model, opt), config in zip(everyone, [optim.per_member(configs), *configs]):
            opt.config = config
            train(model, opt, 0.05, steps=2)
    assert_members_are(everyone[0][0], models)


def test_a_members_update_rule_sees_a_change_in_what_it_reads(run):
    gain = 1.0

    class GainConfig(optim.OptimizerConfig):
        share: float = 1.0

        def update(self, lr, param, grad, state):
            return param + gain * self.share, {}

    ensemble, opt = nn.Ensemble([matrix()] * 2), optim.per_member([GainConfig(1), GainConfig(2)]).init()
    ensemble.weight.assign(0)
    step = run(lambda: opt.step(0.1, ensemble, loss_of(ensemble).backward()))
    step(), step()
    gain = 10.0
    step()
    assert ensemble.weight[:, 0, 0].tolist() == [12, 24]


FALLING = [schedules.cosine(0.1, 5), 0.02, schedules.exponential(0.05, 0.5)]


@pytest.mark.parametrize(
    ("lr", "rates"),
    [
        (np.array(RATES), RATES),
        (mg.tensor(RATES, "float64"), RATES),
        (FALLING, FALLING),
        (FALLING[0], FALLING[:1] * 3),
        (lambda step: np.array(RATES) / (1 + step), [lambda step, r=r: r / (1 + step) for r in RATES]),
    ],
)
def test_forms_of_the_rate(lr, rates, run):
    check(optim.SGDConfig(), run, matrix, lr, rates)


@pytest.mark.parametrize("form", [list, np.array, lambda rates: mg.tensor(rates, "float64")])
def test_rates_as_an_argument_of_a_compiled_step(form):
    models, opt = members(matrix), optim.SGDConfig().init()
    ensemble = nn.Ensemble(models)
    step = mg.jit(lambda lr: opt.step(lr, ensemble, loss_of(ensemble).backward()))
    for rates in (RATES, RATES[::-1]):
        step(form(rates))
        for model, rate in zip(models, rates):
            train(model, optim.SGDConfig().init(), rate, steps=1)
    with pytest.raises(optim.ConfigError, match="at least 0"):
        step(form([0.1, -0.1, 0.1]))
    assert_members_are(ensemble, models)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD, optim.AdamW, optim.RMSprop])
@pytest.mark.sampled(every=5)
def test_a_bound_optimizer_follows_its_rates(kind, run):
    models = members(matrix)
    ensemble = nn.Ensemble(models)
    opt, separate_opts = kind(ensemble.parameters(), lr=RATES), [kind(model.parameters()) for model in models]
    assert opt.lr == tuple(RATES)
    step = run(lambda: opt.step(loss_of(ensemble).backward()) and None)
    for lr in (RATES, RATES[::-1], 0.05, FALLING, np.array(RATES)):
        opt.lr = lr
        step()
        for i, (model, own_opt) in enumerate(zip(models, separate_opts)):
            own_opt.with_lr(lr if isinstance(lr, float) else lr[i]).step(loss_of(model).backward())
    assert_members_are(ensemble, models)


def test_the_compiled_step_does_not_grow_with_the_members():
    def size(count):
        ensemble, shares = nn.Ensemble(members(normed, count=count)), np.linspace(0.1, 0.9, count)
        configs = [optim.AdamWConfig(x, weight_decay=x, grad_clipping=Clip.global_norm(x)) for x in shares]
        opt = optim.per_member(configs).init()
        return len(ops_of(lambda: opt.step(list(shares), ensemble, loss_of(ensemble).backward()) and None))

    assert size(2) == size(9)


def test_global_norm_is_each_members_own(run):
    models = members()
    ensemble = nn.Ensemble(models)
    norms = run(lambda: optim.global_norm(loss_of(ensemble).backward(), ensemble))()
    assert_close(norms, [optim.global_norm(loss_of(model).backward()).item() for model in models])


def test_a_member_that_diverges_leaves_the_others_alone():
    models = members()
    ensemble = nn.Ensemble(models)
    getattr(ensemble, "0").weight.assign(getattr(ensemble, "0").weight * [[[1]], [[math.nan]], [[1]]])
    train(ensemble, optim.AdamConfig().init(), 0.01)
    assert_close(ensemble[2](X), train(models[2], optim.AdamConfig().init(), 0.01)(X))


# The module


def test_batch_norm_keeps_each_members_statistics(run, device):
    check(optim.SGDConfig(), run, normed, device=device)


def test_eval_and_inputs_for_each_member(run, device):
    models, x = members(normed, device), np.random.default_rng(1).normal(size=(5, 3, 3))
    ensemble = nn.Ensemble(models)
    forward = run(lambda x: ensemble(x, in_axes=1))
    for mode in (True, False):
        ensemble.train(mode)
        assert_close(forward(x), mg.stack([model.train(mode)(x[:, i]) for i, model in enumerate(models)]))
    assert_members_are(ensemble, models)


def test_inputs_and_outputs_are_trees():
    class Pair(nn.Module):
        def forward(self, a, b, scale=1):
            return {"sum": (a + b["b"]) * scale, "nothing": None}

    out = nn.Ensemble([Pair(), Pair()])(mg.tensor([1, 2]), {"b": 10}, in_axes=(0, None), scale=2)
    assert (out["sum"].tolist(), out["nothing"]) == ([22, 24], None)


def test_each_member_draws_its_own_dropout(run):
    ensemble = nn.Ensemble([nn.Dropout(0.5)] * 4)
    forward = run(lambda: ensemble(mg.ones(60)))
    assert len({tuple(row) for _ in range(2) for row in forward().tolist()}) == 8
    ensemble.eval()
    assert_same(forward(), mg.ones((4, 60)))


class Tied(nn.Module):
    def __init__(self):
        self.first, self.again, self.fixed = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2).freeze()
        self.again.weight, self.gain = self.first.weight, nn.Parameter(mg.random.normal(()))
        self.squash, self.last = lambda x: x.tanh(), self.finish
        self.register_buffer("calls", mg.random.uniform(()))
        self.register_buffer("seen", mg.zeros(2))

    def finish(self, x):
        return self.fixed(x) * self.gain

    def forward(self, x):
        self.calls += 1
        self.seen[1] = self.gain.detach()
        return self.last(self.again(self.squash(self.first(x)))) + self.calls


def test_tied_frozen_and_scalar_parameters_and_counters(run):
    check(optim.AdamWConfig(), run, Tied)
    member = nn.Ensemble(members(Tied))[-1]
    assert type(member) is Tied and member.again.weight is member.first.weight and member.last.__self__ is member
    assert type(member.gain) is nn.Parameter and not member.fixed.bias.requires_grad


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.MaxPool2d(2)),
            np.sin(np.ones((2, 1, 4, 4)).cumsum(3)),
        ),
        (
            lambda: nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0)),
            np.array([[0, 4], [1, 2]]),
        ),
        (lambda: nn.LSTM(3, 2), X[:, None]),
    ],
)
def test_larger_layers_and_mg_grad(make, x):
    def loss(model):
        return mg.tree.leaves(model(x))[0].sin().sum()

    models = members(make)
    ensemble = nn.Ensemble(models)
    grads = mg.grad(loss)(ensemble)
    for i, model in enumerate(models):
        expected = loss(model).backward()
        for stacked, param in zip(ensemble.parameters(), model.parameters(), strict=True):
            assert_close(grads[stacked][i], expected[param], 1e-10)
    assert_members_are(ensemble, models)


def test_members_are_copies_both_ways():
    models = members()
    ensemble, before = nn.Ensemble(models), models[0](X)
    train(models[0], optim.SGDConfig().init(), 0.1)
    train(ensemble[0], optim.SGDConfig().init(), 0.1)
    assert_close(ensemble(X)[0], before)
    assert repr(ensemble[0]) == repr(models[0]) and repr(ensemble).startswith("Ensemble(3 x Sequential")


def test_hooks_stay_where_they_were_put():
    models = members()
    for model in models:
        model.register_forward_hook(lambda layer, args, out: out[0])
    ensemble = nn.Ensemble(models)
    ensemble.register_forward_hook(lambda layer, args, out: out[1])
    assert_close(ensemble(X), models[1](X))
    assert_close(ensemble[2](X), models[2](X))


def test_a_copied_forked_or_cast_ensemble_is_still_one(gpu):
    models, config = members(normed), optim.SGDConfig(0.5, grad_clipping=Clip.norm(0.5))
    ensemble, opt = nn.Ensemble(models), config.init()
    fork = ensemble.fork(gpu)
    assert_close(fork.eval()(X), ensemble.eval()(X))
    opt.step(RATES, ensemble.train(), loss_of(ensemble).backward())
    ensemble, opt = copy.deepcopy((ensemble, opt))
    train(ensemble.to(gpu), opt, RATES)
    assert_members_are(ensemble, [train(model, config.init(), lr, steps=5) for model, lr in zip(models, RATES)])
    assert train(ensemble.astype("float32"), opt, RATES)[0](X).dtype == "float32"


def test_an_ensemble_inside_a_larger_module(run):
    models, (trunk,) = members(), members(lambda: nn.Linear(3, 3), count=1)
    whole, config = nn.Sequential(trunk, nn.Ensemble(models)), optim.SGDConfig(grad_clipping=Clip.global_norm(0.5))
    assert list(whole.state_dict())[2] == "1.0.weight"
    trunk = copy.deepcopy(trunk)
    grads = sum(loss_of(nn.Sequential(trunk, model)) for model in models).backward()
    for model in (trunk, *models):
        config.init().step(0.1, model, grads)
    train(whole, config.init(), 0.1, run, steps=1)
    assert_members_are(whole[1], models)
    assert_close(whole[0].weight, trunk.weight)
    with pytest.raises(optim.ConfigError, match="'0.weight' is not in an nn.Ensemble"):
        train(whole, config.init(), RATES)


def test_the_debugging_tools_find_a_members_layers():
    ensemble = nn.Ensemble(members())
    assert [row.output for row in mg.summary(ensemble, X).rows] == [(3, 6, 2), (6, 4), (6, 4), (6, 2)]
    with (monitor := mg.explain.Monitor(ensemble)).step():
        train(ensemble, SGD.init(), RATES, steps=1)
    assert (list(monitor.gradients), list(monitor.updates)) == (["0", "1", "2"], ["0.weight", "2.weight"])
    with pytest.raises(mg.ShapeError, match=r"layer '0' is Linear\(3, 4\)"):
        ensemble(mg.ones((2, 5)))


def test_vmap_writes_each_examples_row(run):
    def mark(row, place):
        row[place] = row.sum()
        row[:1].assign(-1)
        return row

    table = mg.tensor([[1.0, 2, 3], [4, 5, 6]])
    run(mg.vmap(mark))(table, mg.tensor([2, 1]))
    assert table.tolist() == [[-1, 2, 6], [-1, 15, 6]]


# Files


@pytest.mark.parametrize("is_bound", [False, True])
def test_resuming_is_exact(is_bound, run, tmp_path):
    def start(rates):
        model = nn.Ensemble(members(lambda: nn.Sequential(normed(), nn.Dropout(0.2))))
        if is_bound:
            opt = optim.Adam(model.parameters(), rates)
            return model, opt, run(lambda: opt.step(loss_of(model).backward()) and None)
        opt = optim.per_member(optim.SGDConfig(momentum) for momentum in (0, 0.5, 0.9)).init()
        return model, opt, run(lambda: opt.step(FALLING, model, loss_of(model).backward()) and None)

    model, opt, step = start(RATES)
    step(), step()
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    step(), step()
    resumed, opt, step = start(0.5)
    mg.load_checkpoint(tmp_path / "run", model=resumed, optimizer=opt)
    step(), step()
    for path, expected in model.state_dict().items():
        assert_same(resumed.state_dict()[path], expected)


def test_each_members_plateau_is_saved():
    model, plateaus = nn.Ensemble(members()), lambda: [schedules.reduce_on_plateau(1.0, patience=0) for _ in RATES]
    opt, new = optim.SGD(model, old := plateaus()), optim.SGD(model, plateaus())
    old[1].step(1), old[1].step(2)
    new.load_state_dict(opt.state_dict())
    assert [schedule.lr for schedule in new.lr] == [1, 0.1, 1]


def test_weights_have_a_members_paths(tmp_path):
    models, other = members(normed), nn.Ensemble(members(normed))
    nn.Ensemble(models).save_weights(tmp_path / "all")
    other.load_weights(tmp_path / "all")
    assert list(other.state_dict()) == list(models[0].state_dict())
    assert_members_are(other, models)


def test_per_member_in_a_file(tmp_path):
    config = optim.per_member([TrustConfig(0.1, weight_decay=0.5), TrustConfig(grad_clipping=Clip.norm(2))])
    config.save(tmp_path / "sweep.json")
    assert optim.OptimizerConfig.load(tmp_path / "sweep.json") == config == copy.deepcopy(config)
    data = json.loads(str(config))
    data["configs"][1]["betta"] = 1
    with pytest.raises(optim.ConfigError, match=r"configs\[1\].*Did you mean 'beta'"):
        optim.OptimizerConfig.load_binary(json.dumps(data).encode())


# Errors


class Holder(nn.Module):
    """A module with a layer and one more attribute, which is `value` or else the result of `make(self)`."""

    def __init__(self, value=None, make=None):
        self.layer = nn.Linear(3, 2)
        self.value = make(self) if make else value


def scaling(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [nn.Dropout(0.1), nn.Dropout(0.2)], "'p': it is 0.1 in member 0, but 0.2 in member 1"),
        (lambda: [nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh())], "'0': it is ReLU in member 0, but Tanh"),
        (lambda: [nn.Linear(2, 3), nn.Linear(2, 4)], "out_features"),
        (lambda: [nn.Linear(3, 2), matrix()], "'bias'"),
        (lambda: [net(), net().astype("float64")], "float64"),
        (lambda: [net(), net().freeze()], "frozen"),
        (lambda: [net(), net().eval()], "training"),
        (lambda: [net(), net().append(nn.ReLU())], "member 1"),
        (lambda: [both := nn.Sequential(nn.ReLU(), nn.Tanh()), both[::-1]], "order"),
        (lambda: [Holder(F.relu), Holder(F.gelu)], "relu in member 0, but gelu"),
        (lambda: [Holder(mg.exp), Holder(mg.sin)], "'value"),
        (lambda: [Holder(scaling(1)), Holder(scaling(2))], "value.factor"),
        (lambda: [Holder(functools.partial(F.dropout, p=p)) for p in (0.1, 0.2)], "keywords.p"),
        (lambda: [Holder(mg.random.normal(2)) for _ in range(2)], "register_buffer"),
        (lambda: [Holder({"a": np.ones(2) * i}) for i in range(2)], "value.a"),
        (lambda: [Holder(make=lambda self: lambda x: self.layer(x))] * 2, "'value' holds on to a layer"),
        (lambda: [Holder(make=lambda self: mg.grad(lambda x: self.layer(x)))] * 2, "'value.function' holds on to a"),
        (lambda: [nn.Sequential(one := matrix(), one), nn.Sequential(matrix(), matrix())], "the same as '0'"),
        (lambda: [], "list of one or more modules"),
        (net, "list of one or more modules"),
        (lambda: [nn.Ensemble([net()])], "cannot be or hold an ensemble"),
    ],
)  # fmt: skip
def test_members_must_be_alike(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Ensemble(make())


@dataclasses.dataclass(frozen=True)
class RootConfig(optim.OptimizerConfig):
    """An update rule that calls `math.sqrt` on a setting, which fails when the setting differs among members."""

    beta: float = 0.5

    def update(self, lr, param, grad, state):
        return param - lr * math.sqrt(self.beta) * grad, {}


SGD, ADAM = optim.SGDConfig(), optim.AdamConfig()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda e: optim.per_member([ADAM, optim.AdamWConfig()]), "one class, but got AdamConfig and AdamWConfig"),
        (lambda e: optim.per_member([ADAM, ADAM.with_amsgrad(True)]), "amsgrad is False in config 0 and True in 1"),
        (lambda e: optim.per_member(SGD.with_grad_clipping(c(1)) for c in (Clip.norm, Clip.value)), "grad_clipping"),
        (lambda e: optim.per_member(optim.MuonConfig(adjust_lr_fn=x) for x in (None, "original")), "adjust_lr_fn"),
        (lambda e: optim.per_member(SGD), "takes a list"),
        (lambda e: train(e, optim.per_member([SGD] * 2).init(), 0.1), "for 2 members, but .* has 3"),
        (lambda e: train(e[0], optim.per_member([SGD] * 3).init(), 0.1), "not in an nn.Ensemble"),
        (lambda e: train(e, SGD.init(), [0.1]), "lr is for 1 members, but .* has 3"),
        (lambda e: train(e, SGD.init(), lambda step: [0.1, 0.2], mg.jit), "lr is for 2 members"),
        (lambda e: train(e, SGD.init(), np.ones((3, 1))), r"shape \(3, 1\)"),
        (lambda e: train(e, SGD.init(), [0.1, math.nan, 0.1]), "lr must be"),
        (lambda e: train(e[0], SGD.init(), RATES), "Several rates need an nn.Ensemble"),
        (lambda e: optim.Adam(e.parameters(), [0.1, 0.2]), "lr is for 2 members"),
        (lambda e: optim.LBFGS(e.parameters()), r"ensemble\[i\]"),
        (lambda e: train(e, optim.MuonConfig().init(), 0.1), r"only matrices, not shape \(4,\)"),
        (lambda e: train(e, SGD.init().add_group(lambda path, p: p.std() > 1), 0.1), "cannot read values"),
        (lambda e: train(e, optim.per_member(map(RootConfig, RATES)).init(), 0.1), "mg.sqrt for math.sqrt"),
        (lambda e: e(mg.ones((2, 6, 3)), in_axes=0), "counts the members, but there are 3"),
        (lambda e: e[3], "no member 3"),
    ],
)
def test_an_error_names_its_cause_and_changes_nothing(action, message):
    models = members()
    ensemble = nn.Ensemble(models)
    with pytest.raises((ValueError, RuntimeError, IndexError), match=message):
        action(ensemble)
    assert_members_are(ensemble, models)


def test_what_an_ensemble_cannot_keep_for_each_member_is_refused():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    with pytest.raises(mg.TapeError, match="register_buffer"):
        nn.Ensemble([Remembering(3, 2)] * 2)(X)
    ensemble = nn.Ensemble([nn.Linear(3, 2)] * 2)
    ensemble.bias = nn.Parameter(mg.zeros(2))
    with pytest.raises(mg.ShapeError, match="'bias' was put into this ensemble later"):
        ensemble(X)


@pytest.mark.parametrize("name", ["kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"])
def test_init_gives_each_member_the_scale_of_a_single_layer(name):
    ensemble = nn.Ensemble(nn.Conv1d(30, 50, 3) for _ in range(4))
    getattr(nn.init, name)(ensemble.weight)
    variance = 2 / 90 if name.startswith("kaiming") else 2 / (90 + 150)
    np.testing.assert_allclose(ensemble.weight.detach().var((1, 2, 3)), variance, 0.1)


def test_orthogonal_init_makes_each_member_orthogonal():
    weight = nn.Ensemble(nn.Linear(5, 3) for _ in range(4)).weight
    nn.init.orthogonal_(weight)
    assert_close(weight @ weight.mT, np.tile(np.eye(3), (4, 1, 1)), 1e-5)

"""Each update rule, in every combination of its options, follows PyTorch for 100 float64 steps."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from tests.helpers import assert_close, leaf, peer

torch = peer("torch")

RULES = {
    "SGD": (optim.SGDConfig, {"momentum": [0, 0.9], "dampening": [0, 0.3], "nesterov": [False, True]}),
    "Adam": (
        optim.AdamConfig,
        {"beta1": [0.9, 0.0], "beta2": [0.999, 0.8], "epsilon": [1e-8, 1e-3], "amsgrad": [False, True]},
    ),
    "RMSprop": (
        optim.RMSPropConfig,
        {"alpha": [0.99, 0.8], "momentum": [0, 0.9], "epsilon": [1e-5, 1e-2], "centered": [False, True]},
    ),
}
RULES["AdamW"] = (optim.AdamWConfig, RULES["Adam"][1])
BETAS = {"beta1": [0.9, 0.5], "beta2": [0.999, 0.8]}
RULES["Adagrad"] = (optim.AdagradConfig, {"lr_decay": [0, 0.1], "initial_accumulator_value": [0, 0.5]})
RULES["Adadelta"] = (optim.AdadeltaConfig, {"rho": [0.9, 0.5], "epsilon": [1e-6, 1e-2]})
RULES["Adamax"] = (optim.AdamaxConfig, BETAS)
RULES["NAdam"] = (optim.NAdamConfig, {**BETAS, "momentum_decay": [0.1], "decoupled_weight_decay": [False, True]})
RULES["RAdam"] = (optim.RAdamConfig, {**BETAS, "decoupled_weight_decay": [False, True]})
Clip = optim.GradientClippingConfig
CLIPPINGS = [None, Clip.value(0.8), Clip.norm(1.5), Clip.global_norm(2.0)]

rng = np.random.default_rng(0)
START = [rng.normal(size=shape) for shape in ((3, 2), (2,), ())]
# The loss is |w - target|^2 / 2, with a target that moves and now and then comes close.
TARGETS = [[w + rng.normal(size=w.shape) * rng.choice([0.1, 1.5]) for w in START] for _ in range(100)]


@pytest.fixture(autouse=True)
def _doubles():
    torch.set_default_dtype(torch.float64)  # or NAdam keeps its product of momenta in float32
    yield
    torch.set_default_dtype(torch.float32)


def rate(step):
    return 0.01 * (1.2 + np.cos(step / 7))


def clip(grads, clipping):
    """Clip by the exact formula, since PyTorch's own clipping adds an epsilon."""
    if clipping is None or clipping.kind == "value":
        return [g.clamp(-clipping.threshold, clipping.threshold) if clipping else g for g in grads]
    norms = [g.norm() if clipping.kind == "norm" else torch.cat([h.ravel() for h in grads]).norm() for g in grads]
    return [g * min(1, clipping.threshold / norm) for g, norm in zip(grads, norms)]


def with_pytorch(name, settings, weight_decay, clipping):
    params = [torch.tensor(w) for w in START]
    settings = dict(settings, weight_decay=weight_decay or 0)
    if "epsilon" in settings:
        settings["eps"] = settings.pop("epsilon")
    if "beta1" in settings:
        settings["betas"] = (settings.pop("beta1"), settings.pop("beta2"))
    nesterov = settings.pop("nesterov", False)
    opt = getattr(torch.optim, name)(params, **settings)
    opt.param_groups[0]["nesterov"] = nesterov  # the constructor would refuse it with dampening
    for step, targets in enumerate(TARGETS):
        opt.param_groups[0]["lr"] = rate(step)
        for param, grad in zip(params, clip([p - torch.tensor(t) for p, t in zip(params, targets)], clipping)):
            param.grad = grad
        opt.step()
    return params


@pytest.mark.parametrize("name", RULES)
def test_every_combination_of_options(run, name, device):
    rule, options = RULES[name]
    settings = [dict(zip(options, chosen)) for chosen in itertools.product(*options.values())]
    cases = list(itertools.product(settings, [None, 0.1], CLIPPINGS))[:: 1 if device == "cpu" else 11]
    runs = [
        (rule(**chosen, weight_decay=decay, grad_clipping=clipping).init(), [leaf(w, device=device) for w in START])
        for chosen, decay, clipping in cases
    ]

    @run
    def step(targets):
        for opt, params in runs:
            opt.step(rate, params, mg.GradientsParams({p.id: p.detach() - t for p, t in zip(params, targets)}))

    for targets in TARGETS:
        step([mg.tensor(np.asarray(t), device=device) for t in targets])
    for case, (_, params) in zip(cases, runs):
        for ours, theirs in zip(params, with_pytorch(name, *case)):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-10, err_msg=str(case))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop")),
        *((name, {}) for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 0.4}),
        ("Adadelta", {"rho": 0.5, "eps": 0.1, "weight_decay": 0.2, "maximize": True}),
        ("Adamax", {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.2}),
        ("NAdam", {"betas": (0.5, 0.7), "weight_decay": 0.2, "momentum_decay": 0.1, "decoupled_weight_decay": True}),
        ("RAdam", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.2, "decoupled_weight_decay": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
        ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "amsgrad": True, "weight_decay": 0.2}),
        ("RMSprop", {"alpha": 0.5, "momentum": 0.5, "centered": True, "eps": 0.1}),
    ],
)
def test_the_bound_form_takes_pytorchs_keywords_and_defaults(name, keywords):
    ours, theirs = leaf(START[0]), torch.tensor(START[0])
    our_opt, their_opt = getattr(optim, name)([ours], **keywords), getattr(torch.optim, name)([theirs], **keywords)
    for target, *_ in TARGETS:
        our_opt.step(((ours - target) ** 2 / 2).sum().backward())
        theirs.grad = theirs - torch.tensor(target)
        their_opt.step()
    assert_close(ours, theirs, 1e-10)


@pytest.mark.parametrize("name", ["Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "Muon"])
def test_fields_and_defaults_are_pytorchs(name):
    ours = vars(getattr(optim, f"{name}Config")())
    theirs = getattr(torch.optim, name)([torch.zeros(2, 2)]).defaults
    theirs = theirs | dict(zip(("beta1", "beta2"), theirs.get("betas", ()))) | {"epsilon": theirs["eps"]}
    mechanics = {"lr", "betas", "eps", "foreach", "maximize", "capturable", "differentiable", "fused"}
    assert {key: value for key, value in theirs.items() if key not in mechanics and value} == {
        key: value for key, value in ours.items() if value
    }


@pytest.mark.parametrize("shape", [(3, 5), (6, 2)])
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch_once_that_stays_in_float64(run, monkeypatch, shape, settings, device):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    start, *targets = np.random.default_rng(0).normal(size=(101, *shape))
    ours, theirs = leaf(start, device=device), torch.tensor(start)
    our_opt, their_opt = optim.MuonConfig(**settings).init(), torch.optim.Muon([theirs], **settings)
    step = run(lambda target: our_opt.step(rate, [ours], ((ours - target) ** 2 / 2).sum().backward()))
    for number, target in enumerate(targets):
        step(target)
        theirs.grad, their_opt.param_groups[0]["lr"] = theirs - torch.tensor(target), rate(number)
        their_opt.step()
    assert_close(ours, theirs, 1e-10)


def test_lbfgs_follows_pytorch(device):
    matrix, target = np.random.default_rng(0).normal(size=(40, 30)) / 6, np.ones(40)
    ours, theirs = leaf(np.zeros(30), device=device), torch.zeros(30, requires_grad=True)
    our_opt = optim.LBFGS([ours], max_iter=4, history_size=5)
    their_opt = torch.optim.LBFGS([theirs], max_iter=4, max_eval=99, history_size=5, line_search_fn="strong_wolfe")

    def closure():
        their_opt.zero_grad()
        loss = ((torch.tensor(matrix) @ theirs - 1) ** 2).sum() / 2
        loss.backward()
        return loss

    for _ in range(5):
        first_loss = our_opt.step(lambda: ((matrix @ ours - target) ** 2).sum() / 2)
        assert_close(first_loss, their_opt.step(closure).detach(), 1e-10)
        assert_close(ours, theirs.detach(), 1e-10)

"""Saving and loading configs as JSON, including files that Burn writes and files that people edit by hand."""

import json
from dataclasses import dataclass

import pytest

from minigrad import optim
from tests.helpers import ROOT, RULES

Clip, Base = optim.GradientClippingConfig, optim.OptimizerConfig
EXPECTED = optim.RMSPropConfig(alpha=0.95, centered=True, weight_decay=0.05, grad_clipping=Clip.norm(1))
BURN = """{
  "alpha": 0.95,
  "momentum": 0.9,
  "epsilon": 0.00001,
  "centered": true,
  "weight_decay": {"penalty": 0.05},
  "grad_clipping": {"Norm": 1.0}
}"""


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("clipping", [None, Clip.value(0.1), Clip.norm(2), Clip.global_norm(1 / 3)])
def test_every_rule_round_trips(tmp_path, rule, clipping):
    config, path = rule(weight_decay=clipping and 0.1, grad_clipping=clipping), tmp_path / "rule.json"
    config.save(path)
    assert rule.load(path) == Base.load(str(path)) == rule.load_binary(path.read_bytes()) == config
    assert json.loads(str(config)) == json.loads(path.read_text())


@pytest.mark.parametrize("config", [Clip.global_norm(2), optim.WeightDecayConfig(0.25)])
def test_the_nested_configs_round_trip_by_themselves(config):
    loaded = type(config).load_binary(str(config).encode())
    assert (loaded, type(loaded)) == (config, type(config))


def test_version_1_still_opens():
    assert Base.load(ROOT / "tests" / "formats" / "config-v1.json") == EXPECTED
    clipping = optim.GradientClippingConfig.norm(1.0)
    members = [optim.SGDConfig(0.9, weight_decay=1e-4), optim.SGDConfig(0.5, grad_clipping=clipping)]
    assert Base.load(ROOT / "tests" / "formats" / "config-per-member-v1.json") == optim.per_member(members)


@pytest.mark.parametrize(
    "content",
    [
        *(BURN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        BURN.replace("\n", "\r\n").encode("utf-16"),
        b'{"grad_clipping": {"Norm": 1}, "weight_decay": 5e-2, "centered": true, "alpha": 0.95, "version": 1.0}',
    ],
)
def test_burns_files_and_hand_edited_ones_load(content):
    assert optim.RMSPropConfig.load_binary(content) == Base.load_binary(content) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"beta_1": 0.8, "beta_2": 0.99, "epsilon": 1e-5, "weight_decay": null, "grad_clipping": null}',
            optim.AdamConfig(0.8, 0.99, 1e-5),
        ),
        (
            '{"momentum": {"momentum": 0.9, "dampening": 0.1, "nesterov": false}, "gradient_clipping": null, '
            '"weight_decay": null}',
            optim.SGDConfig(0.9, 0.1),
        ),
        (
            '{"momentum": null, "gradient_clipping": {"Value": 2}, "weight_decay": {"penalty": 0.1}}',
            optim.SGDConfig(weight_decay=0.1, grad_clipping=Clip.value(2)),
        ),
        (
            '{"beta_1": 0.8, "weight_decay": 1e-4, "cautious_weight_decay": false, "amsgrad": true}',
            optim.AdamWConfig(0.8, amsgrad=True, weight_decay=1e-4),
        ),
        ('{"beta_1": 0.1, "beta_2": 0.2, "beta_3": 0.3, "no_prox": false}', optim.AdanConfig(0.1, 0.2, 0.3)),
        ('{"lr_decay": 0.5, "epsilon": 1e-5, "weight_decay": null}', optim.AdagradConfig(0.5, epsilon=1e-5)),
        (
            '{"momentum": {"momentum": 0.5, "dampening": 0.0, "nesterov": false}, "adjust_lr_fn": "MatchRmsAdamW"}',
            optim.MuonConfig(0.5, False, adjust_lr_fn="match_rms_adamw"),
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_each_of_burns_rules_loads_alone_and_from_a_training_config(text, expected):
    training = f'{{"model": {{"hidden_size": 8}}, "optimizer": {text}, "learning_rate": 1e-4, "version": "2b"}}'
    for content in (text.encode(), training.encode()):
        assert type(expected).load_binary(content) == expected
        if type(expected) is not optim.AdamConfig:  # other configs have all of Adam's fields too
            assert Base.load_binary(content) == expected


def test_a_training_config_may_have_several_optimizers(tmp_path):
    parts = {"model": {"width": 8}, "optimizer_gen": {"beta_1": 0.5}, "optimizer_disc": {"beta_1": 0.25}, "seed": 1}
    (path := tmp_path / "gan.json").write_text(json.dumps(parts))
    assert optim.AdamConfig.load(path, key="optimizer_gen") == optim.AdamConfig(0.5)
    assert optim.AdamConfig.load_binary(path.read_bytes(), key="optimizer_disc") == optim.AdamConfig(0.25)
    for key, message in [
        (None, "Pass key='optimizer_gen' or key='optimizer_disc'"),
        ("optimiser_gen", "Did you mean 'optimizer_gen'"),
        ("seed", "no object under 'seed'"),
    ]:
        with pytest.raises(optim.ConfigError, match=message):
            optim.AdamConfig.load(path, key=key)


@pytest.mark.parametrize("kind", ["RmsPropConfig", " RMSPropConfig\t", "rmsprop", "RMS_PROP"])
def test_a_kind_may_be_spelt_loosely_and_values_may_stand_in_quotes(kind):
    fields = {"alpha": " .95", "epsilon": "1E-5", "centered": "true", "weight_decay": "5e-2", "version": "1"}
    for more in ({}, {"weight_decay": {"penalty": "0.05"}}):
        content = json.dumps({"kind": kind, **fields, "grad_clipping": {"Norm": "1"}, **more}).encode()
        assert optim.RMSPropConfig.load_binary(content) == Base.load_binary(content) == EXPECTED
    muon = optim.MuonConfig.load_binary(b'{"ns_coefficients": ["1", 2, "-3"], "ns_steps": "2", "weight_decay": "null"}')
    assert muon == optim.MuonConfig(ns_coefficients=(1, 2, -3), ns_steps=2, weight_decay=None)


def test_burns_other_spellings():
    config = optim.RMSPropConfig.load_binary(b'{"weight_decay": null, "grad_clipping": {"Value": 0.5}}')
    assert config == optim.RMSPropConfig(grad_clipping=Clip.value(0.5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"momentun": 0.5}', "'momentun'.*Did you mean 'momentum'"),
        ('{"eps": 0.5}', "Did you mean 'epsilon'"),
        ('{"verson": 1}', "Did you mean 'version'"),
        ('{"lr": 0.5}', "passed to each step"),
        ('{"weight_decay": {"penalti": 1}}', "weight_decay.*Did you mean 'penalty'"),
        ('{"weight_decay": {}}', "weight_decay.penalty must be a number"),
        ('{"grad_clipping": {"Nrom": 1}}', "grad_clipping.*Did you mean 'Norm'"),
        ('{"grad_clipping": {"Norm": -1}}', "grad_clipping.Norm must be above 0"),
        ('{"grad_clipping": 1}', "grad_clipping must be null or"),
        ('{"alpha": 0.5, "alpha": 0.6}', "'alpha' is given twice"),
        ('{"alpha": "0,5"}', "alpha must be a number"),
        ('{"alpha": "nan"}', "alpha must be a number"),
        ('{"alpha": "1.5"}', "alpha must be at least 0 and below 1"),
        ('{"momentum": null}', "momentum must be a number"),
        ('{"alpha": null}', "alpha must be a number"),
        ('{"alpha": true}', "alpha must be a number"),
        ('{"centered": 1}', "centered must be True or False"),
        ('{"alpha": 1.5}', "alpha must be at least 0 and below 1"),
        ('{"epsilon": NaN}', "epsilon must be"),
        ('{"epsilon": ' + "9" * 5000 + "}", "epsilon must be"),
        ('{"kind": "AdamConfig"}', "kind is 'AdamConfig'"),
        ('{"kind": 3}', "kind must be a string"),
        ('{"version": 2, "novelty": 1}', "version is 2.*Upgrade"),
        ('{"version": "one"}', "version must be a number"),
        ('{"alpha": 0.5,}', "line 1.*no comma"),
        ('{\n"alpha": 0,5}', "line 2.*point"),
        ('{"centered": True}', "true, false"),
        ("{'alpha': 0.5}", "double quotes"),
        ('{"alpha": 0.5 // fast\n}', "no comments"),
        ("```json\n{}\n```", "backticks"),
        ("[]", "one JSON object"),
        ("", "empty"),
        ("[" * 500_000, "nested"),
        ('"' + '\\"' * 400_000, "not valid JSON"),
        ("{}" + " " * 1_000_000, "1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_with_its_field(tmp_path, text, message):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(optim.ConfigError, match=f"mine.json.*{message}"):
        optim.RMSPropConfig.load(tmp_path / "mine.json")


@pytest.mark.parametrize(
    ("rule", "content", "message"),
    [
        (Base, b'{"beta1": 0.5}', "kind is missing.*AdamWConfig"),
        (Base, b'{"kind": "AdamWConfg"}', "Did you mean 'AdamWConfig'"),
        (Base, b'{"alpha": 0.5, "centred": true}', "Did you mean 'centered'"),
        (optim.AdamConfig, str(optim.AdamWConfig()).encode(), "kind is 'AdamWConfig'"),
        (optim.MuonConfig, b'{"ns_coefficients": [1, 2]}', "ns_coefficients must have 3"),
        (optim.MuonConfig, b'{"ns_steps": 2.5}', "ns_steps must be a whole number"),
        (Base, b'{"beta_1": 0.5, "amsgrad": false}', "kind is missing.*AdamConfig, AdamWConfig"),
        (Base, b'{"beta_1": 0.5, "cautious_weight_decay": true}', "cautious_weight_decay is True.*no such option"),
        (optim.AdamConfig, b'{"beta_1": 0.5, "cautious_weight_decay": false}', "no field 'cautious_weight_decay'"),
        (optim.AdamConfig, b'{"beta_1": 0.5, "beta1": 0.5}', "'beta1' is given twice"),
        (optim.AdanConfig, b'{"no_prox": true}', "no_prox is True"),
        (optim.MuonConfig, b'{"momentum": {"dampening": 0.1}}', "dampening is 0.1"),
        (optim.SGDConfig, b'{"momentum": {"nestrov": true}}', "Did you mean 'nesterov'"),
        (Base, b"\xff\x00\xfe\x81\x82", "not text"),
    ],
)
def test_other_refusals(rule, content, message):
    with pytest.raises(optim.ConfigError, match=message):
        rule.load_binary(content)


def test_a_users_rule_gets_validation_and_files_and_cannot_shadow_a_built_in_one():
    @dataclass(frozen=True)
    class AdagradConfig(Base):
        beta: float = optim.hyperparameter(0.5, above=0, at_most=1)
        sizes: tuple[int, ...] = (1, 2)
        label: str | None = None

    class Undecorated(Base):
        power: int = 2

    for config in (
        AdagradConfig().with_sizes([3]).with_label("é"),
        AdagradConfig(label="1e-5"),
        Undecorated(power=3),
        optim.AdagradConfig(),
    ):
        assert Base.load_binary(str(config).encode()) == config
    for field, bad in (("beta", 0), ("sizes", [0.5]), ("label", 1)):
        with pytest.raises(optim.ConfigError, match=field):
            AdagradConfig(**{field: bad})

"""What an editor knows of a user's program."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest

from minigrad import nn, optim
from minigrad.optim.bound import BoundOptimizer
from tests.helpers import ROOT, RULES


@pytest.mark.slow
def test_mypy_gives_the_types_and_finds_the_errors_that_the_program_expects():
    # With the project's strict settings, an ignore that is not needed is an error. `make lint` has filled the cache.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "tests/typed_program.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_declares_a_setter_for_each_field_and_no_other(rule):
    source = "".join(inspect.getsource(base) for base in rule.__mro__ if issubclass(base, optim.OptimizerConfig))
    declared = dict(re.findall(r"with_(\w+): ClassVar\[With\[(.*)\]\]", source))
    assert "__getattr__: ClassVar[None]" in source and declared.keys() == {
        field.name for field in dataclasses.fields(rule)
    }
    assert dict(re.findall(r"(?m)^    (\w+): (.*?) = ", source)).items() <= declared.items()


@pytest.mark.parametrize("bound", BoundOptimizer.__subclasses__())
def test_a_bound_optimizer_declares_and_offers_a_setter_for_each_field(bound):
    opt, source = bound(nn.Linear(1, 1)), inspect.getsource(bound) + inspect.getsource(bound.__base__)
    expected = {"with_lr", *(f"with_{field.name}" for field in dataclasses.fields(opt.config))}
    assert set(re.findall(r"(?m)^ +(?:def )?(with_\w+)", source)) == expected
    assert {name for name in dir(opt) if name.startswith("with_")} == expected


def test_tab_completion_offers_the_setters_of_any_rule():
    class CompletedConfig(optim.OptimizerConfig):
        gain: float = 1.0

    for config in (CompletedConfig(), optim.per_member([CompletedConfig()])):
        offered = [name for name in dir(config) if name.startswith("with_")]
        assert offered == ["with_gain", "with_grad_clipping", "with_weight_decay"]

"""The docstrings of optimizers and schedules become the API reference, so each must be complete and up to date.

The examples in them run as doctests. This file checks that they are there, with the maths and all the arguments.
"""

import doctest
import inspect
import re

import pytest

import minigrad as mg
from minigrad import optim
from minigrad.optim import schedules
from minigrad.optim.bound import BoundOptimizer

PUBLIC = [getattr(optim, name) for name in optim.__all__]
CLASSES = list(dict.fromkeys(value for value in PUBLIC if isinstance(value, type)))
CONFIGS = [cls for cls in CLASSES if issubclass(cls, optim.OptimizerConfig) and cls is not optim.OptimizerConfig]
BOUND_FORMS = [cls for cls in CLASSES if issubclass(cls, BoundOptimizer)]
OPTIMIZERS = [*CONFIGS, *BOUND_FORMS, optim.LBFGS, optim.LevenbergMarquardt]
SCHEDULES = [getattr(schedules, name) for name in schedules.__all__]
OTHERS_WITH_MATHS = [
    optim.OptimizerConfig,
    optim.adamw_update,
    optim.sgd_update,
    optim.GradientClippingConfig,
    optim.global_norm,
    optim.GradientsAccumulator,
    optim.ExponentialMovingAverage,
]
WITH_MATHS = [*OPTIMIZERS, *SCHEDULES, *OTHERS_WITH_MATHS]
WITHOUT_MATHS = [
    optim.OptimizerAdaptor,
    optim.AdamParams,
    optim.WeightDecayConfig,
    optim.hyperparameter,
    optim.per_member,
]


def for_each(values):
    return pytest.mark.parametrize("value", values, ids=lambda value: value.__name__)


def section(value, heading):
    """Return the lines under a heading such as "Args:" in the object's own docstring, or "" if it has none."""
    found = re.search(rf"^{heading}:\n((?:    .*\n?|\n)+)", inspect.cleandoc(value.__doc__), re.MULTILINE)
    return found[1] if found else ""


def arguments_of(value):
    """Return the names of a function's arguments, or of a class's constructor's without `self`."""
    if not isinstance(value, type):
        return list(inspect.signature(value).parameters)
    # A config's `__new__` takes `*args`, and `inspect.signature` of the class may report that and not `__init__`.
    constructor = value.__init__ if inspect.isfunction(value.__init__) else value.__new__
    return list(inspect.signature(constructor).parameters)[1:]


def test_the_lists_hold_every_public_class_that_takes_steps():
    steppers = {cls for cls in CLASSES if hasattr(cls, "step") or hasattr(cls, "init_state")}
    assert steppers - {optim.OptimizerAdaptor, optim.OptimizerConfig} == set(OPTIMIZERS)


@for_each(WITH_MATHS)
def test_it_has_its_own_equations(value):
    assert re.search(r"(?s)\n\$\$\n.+?\n\$\$\n", inspect.cleandoc(value.__doc__))
    assert value.__doc__.count("$") % 2 == 0, "Some maths is not closed."
    assert not re.search(r"[\a\b\f\r\t\v]", value.__doc__), "A docstring with LaTeX must be a raw string."


@for_each(WITH_MATHS + WITHOUT_MATHS)
def test_it_has_an_example_that_uses_it_and_shows_a_result(value):
    examples = doctest.DocTestParser().get_examples(section(value, "Examples"))
    assert any(example.want for example in examples)
    if value is not optim.OptimizerAdaptor:  # users get one from `config.init()`, and never write its name
        assert any(re.search(rf"\.{value.__name__}\b", example.source) for example in examples)


@for_each([*WITH_MATHS, *WITHOUT_MATHS, mg.save_checkpoint, mg.load_checkpoint])
def test_its_args_are_exactly_the_arguments_that_it_takes(value):
    documented = re.findall(r"^    \**(\w+): \S", section(value, "Args"), re.MULTILINE)
    assert documented == arguments_of(value)


@for_each(OPTIMIZERS)
def test_it_cites_a_paper(value):
    assert re.search(r'\(\d{4}\), "[^"]+"', section(value, "References"))


def state_names(optimizer_class):
    """Return the names of all the state that the optimizer keeps when every option that adds some is switched on."""
    weight = mg.ones((2, 2), requires_grad=True)
    if optimizer_class in (optim.LBFGS, optim.LevenbergMarquardt):
        return optimizer_class([weight]).state_dict().keys() - {"version"}
    arguments = arguments_of(optimizer_class)
    options = {name: on for name, on in [("momentum", 0.5), ("amsgrad", True), ("centered", True)] if name in arguments}
    if optimizer_class in BOUND_FORMS:
        return optimizer_class([weight], **options).config.init_state(weight).keys()
    return optimizer_class(**options).init_state(weight).keys()


@for_each(OPTIMIZERS)
def test_it_names_all_the_state_that_it_keeps(value):
    described = section(value, "State")
    assert state_names(value) <= set(re.findall(r"`(\w+)`", described))
    assert "shape" in described

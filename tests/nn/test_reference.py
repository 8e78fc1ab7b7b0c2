"""The docstrings of `nn` are its API reference, so each must be complete, and must agree with its signature.

Their examples run as doctests. Whether the equations are right is for a reader to check.
"""

import inspect
import re

import pytest

from minigrad import nn

MODULES = [getattr(nn, name) for name in nn.__all__]
MODULES = [member for member in MODULES if inspect.isclass(member) and issubclass(member, nn.Module)]
# `Module` itself and the lists and dicts have no `forward`, so they have no equations or shapes.
LAYERS = [cls for cls in MODULES if cls.forward is not nn.Module.forward]
FUNCTIONS = [getattr(space, name) for space in (nn.init, nn.utils) for name in space.__all__]


def for_each(members):
    return pytest.mark.parametrize("member", members, ids=lambda member: member.__name__)


def own_docstring(member):
    """Return the docstring of `member` itself. `inspect.getdoc` would fall back on that of a base class."""
    return inspect.cleandoc(member.__doc__ or "")


def section(member, title):
    """Return the indented lines under the heading `title`, or "" if the docstring has no such section."""
    found = re.search(rf"^{title}:\n((?:(?:    .*)?(?:\n|\Z))+)", own_docstring(member), re.MULTILINE)
    return found[1] if found else ""


def documented_arguments(member, title="Args"):
    """Return the names that a section explains, in order. The further lines of an entry are indented more deeply."""
    return re.findall(r"^    \*{0,2}(\w+)(?: \(.*?\))?: \S", section(member, title), re.MULTILINE)


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_the_checks_cover_the_layers_and_spare_only_the_containers():
    spared = {cls.__name__ for cls in MODULES if cls not in LAYERS}
    assert spared == {"Module", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    assert {nn.Linear, nn.Conv1d, nn.LSTMCell, nn.MSELoss} <= set(LAYERS)


@for_each(LAYERS + FUNCTIONS)
def test_the_docstring_has_an_equation(member):
    assert re.search(r"^\$\$\n(?:.+\n)+?\$\$$", own_docstring(member), re.MULTILINE)


@for_each(LAYERS)
def test_the_docstring_gives_the_shapes(member):
    assert section(member, "Shapes").startswith("    - ")


@for_each(MODULES + FUNCTIONS)
def test_the_docstring_has_an_example(member):
    assert ">>> " in section(member, "Examples")


@for_each(MODULES + FUNCTIONS)
def test_the_documented_arguments_are_those_of_the_signature(member):
    function = member.__init__ if inspect.isclass(member) else member
    assert documented_arguments(member) == arguments(function)


@for_each([cls for cls in LAYERS if len(arguments(cls.forward)) > 1])
def test_a_forward_with_several_inputs_documents_them(member):
    assert documented_arguments(member.forward) == arguments(member.forward)


def test_rnn_documents_the_settings_that_it_passes_on():
    """`RNN` takes the settings of `GRU` as `**kwargs`, except for `proj_size`, which only an LSTM can use."""
    passed_on = [name for name in arguments(nn.GRU.__init__) if name not in (*arguments(nn.RNN.__init__), "proj_size")]
    assert documented_arguments(nn.RNN, "Keyword Args") == passed_on


@for_each(MODULES + FUNCTIONS)
def test_no_backslash_of_the_maths_has_become_a_control_character(member):
    r"""In a docstring that is not raw, Python reads the start of `\frac`, `\beta` or `\text` as an escape."""
    assert not re.search(r"[\a\b\f\r\t\v]", member.__doc__)

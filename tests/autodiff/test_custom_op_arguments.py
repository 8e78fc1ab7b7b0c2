"""What a `custom_op`'s two functions are given: keyword options, and copies that they cannot spoil."""

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, leaf

roll = mg.custom_op(
    lambda x, shift=1, axis=0: np.roll(x, shift, axis),
    lambda g, out, x, shift=1, axis=0: mg.roll(g, -shift, axis),
)


def test_options_reach_the_forward_and_the_rule(run):
    x, weights = np.arange(6.0).reshape(2, 3), np.arange(6.0).reshape(2, 3) ** 2
    f = run(lambda x, shift: mg.value_and_grad(lambda x: (roll(x, shift=shift, axis=1) * weights).sum())(x))
    for shift in (1, 2, 1, 0):
        value, grad = f(x, shift)
        assert_close(value, (np.roll(x, shift, 1) * weights).sum())
        assert_close(grad, np.roll(weights, -shift, 1))
    assert_close(mg.vmap(lambda row: roll(row, shift=2))(x), np.roll(x, 2, 1))


def test_an_option_may_have_any_name_and_a_list_is_no_tuple(run):
    pick = mg.custom_op(lambda x, loop: x[loop].sum(), lambda g, out, x, loop: mg.zeros_like(x).at[loop].add(g))
    x = mg.arange(4.0).reshape(2, 2)
    assert [each.item() for each in run(lambda x: (pick(x, loop=[0, 1]), pick(x, loop=(0, 1))))(x)] == [6, 1]


def test_changing_an_option_after_the_call_does_not_change_its_gradient():
    scale = mg.custom_op(lambda x, by: x * by, lambda g, out, x, by: g * by)
    x, factors = leaf([1.0, 1.0]), np.array([2.0, 3.0])
    total = scale(x, by=factors).sum()
    factors[:] = 0
    assert total.backward()[x].tolist() == [2, 3]


def test_an_option_that_would_lose_a_gradient_or_go_stale_is_refused():
    with pytest.raises(TypeError, match="'shift'.*by position"):
        roll(mg.ones(2), shift=mg.tensor(1))
    scale = mg.custom_op(lambda x, by: x * by, lambda g, out, x, by: g * by)
    with pytest.raises(mg.JitError, match="static_argnames"):
        mg.jit(lambda x, by: scale(x, by=by))(mg.ones(2), 0.5)


@pytest.mark.parametrize("spoilt", ["g", "out", "x"])
def test_a_rule_that_writes_into_what_it_is_given_spoils_nothing(spoilt, run):
    def rule(g, out, x):
        result = g * out
        {"g": g, "out": out, "x": x}[spoilt][...] = 100
        return result

    exp, x = mg.custom_op(np.exp, rule), leaf([0.0, 1.0])

    def slope_and_value():
        square = x * x
        y = exp(x)
        return (3 * (square + y)).sum().backward()[x], y.detach()

    slope, value = run(slope_and_value)()
    assert_close(slope, [3, 6 + 3 * np.e])
    assert_close(value, [1, np.e])
    assert x.tolist() == [0, 1]


def test_a_rule_can_see_which_inputs_require_a_gradient():
    product = mg.custom_op(np.multiply, lambda g, out, a, b: (g * b if a.requires_grad else None, None))
    a = leaf(2.0)
    assert product(a, 3.0).backward()[a].item() == 3

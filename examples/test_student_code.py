"""A pytest file that checks a student's op, layer and optimizer, from their gradients to training together.

Run it with `pytest examples/test_student_code.py`. Then plant a mistake, such as deleting the `g *` in `mish_bwd`, or
changing an `axis=-1` to `axis=0`, and read what the failing test says.
"""

from dataclasses import dataclass

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from minigrad.testing import assert_close, check_module, check_optimizer, gradcheck

# The student's code


@mg.custom_vjp
def mish(x: mg.Tensor) -> mg.Tensor:
    """The Mish activation, x * tanh(softplus(x))."""
    return x * F.softplus(x).tanh()


def mish_fwd(x: mg.Tensor) -> tuple[mg.Tensor, tuple[mg.Tensor, mg.Tensor]]:
    """Return the output, and the values that the backward pass needs."""
    gate = F.softplus(x).tanh()
    return x * gate, (x, gate)


def mish_bwd(saved: tuple[mg.Tensor, mg.Tensor], g: mg.Tensor) -> tuple[mg.Tensor]:
    """Multiply the incoming gradient by the slope, which follows from the product rule and the chain rule."""
    x, gate = saved
    return (g * (gate + x * (1 - gate**2) * mg.sigmoid(x)),)


mish.defvjp(mish_fwd, mish_bwd)


class NormalisedMish(nn.Module):
    """A linear layer, whose outputs are scaled to a root mean square of 1, multiplied by a gain, and passed to Mish."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.gain = nn.Parameter(mg.ones(outputs))

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        y = self.linear(x)
        y = y / mg.sqrt((y * y).mean(axis=-1, keepdims=True) + 1e-6)
        out: mg.Tensor = mish(y * self.gain)
        return out


@dataclass(frozen=True)
class SignumConfig(optim.OptimizerConfig):
    """Signum, which steps by the sign of a running average of the gradient."""

    momentum: float = 0.9

    def init_state(self, param: mg.Tensor) -> optim.State:
        return {"average": mg.zeros_like(param)}

    def update(
        self, lr: mg.Tensor, param: mg.Tensor, grad: mg.Tensor, state: optim.State
    ) -> tuple[mg.Tensor, optim.State]:
        average = self.momentum * state["average"] + (1 - self.momentum) * grad
        return param - lr * average.sign(), {"average": average}


# The tests


def setup_function() -> None:
    """Give every test the same random numbers. pytest calls this before each."""
    mg.seed(0)


def test_the_op_has_the_right_values() -> None:
    """gradcheck shows only that a derivative fits its function, so the function needs known values too."""
    assert_close(mish(mg.tensor([0.0, 1.0, 30.0])), [0.0, 0.8650984, 30.0])


def test_the_op_has_the_right_first_and_second_derivatives() -> None:
    gradcheck(mish, 3 * mg.random.normal((2, 5)), order=2)


def test_the_layer() -> None:
    check_module(NormalisedMish(4, 3), mg.random.normal((5, 4)))


def test_the_optimizer() -> None:
    check_optimizer(SignumConfig())


def test_the_optimizers_first_step_by_hand() -> None:
    w = mg.tensor([1.0, -2.0], requires_grad=True)
    SignumConfig().init().step(0.25, [w], (w * w).sum().backward())
    assert_close(w, [0.75, -1.75])


def test_they_learn_the_digits_together() -> None:
    (x_train, y_train), (x_test, y_test) = mg.data.digits()
    model = nn.Sequential(NormalisedMish(64, 32), nn.Linear(32, 10))
    opt = SignumConfig().init()
    for _ in range(150):
        opt.step(0.005, model, F.cross_entropy(model(x_train), y_train).backward())
    assert (model(x_test).argmax(axis=1) == y_test).mean() > 0.93

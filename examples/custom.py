"""Write your own op and your own optimizer, check the op's gradient, and train with both. Needs matplotlib.

This example teaches the two main ways to extend minigrad. An op is a forward function on arrays, and a derivative rule:
its vector-Jacobian product (vjp), which turns the gradient of the output into the gradient of the input. Here the op is
the bump exp(-x * x), and `gradcheck` compares its derivative rule with finite differences. An optimizer is a config
class with an update rule for one tensor. Here it is Signum, which uses only the sign of the averaged gradient.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=1500, help="steps, each on all the points")
parser.add_argument("--lr", type=float, default=0.02, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the noise")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="custom.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.lr > 0):
    parser.error("--steps and --lr must be above 0")
if not Path(args.out).parent.is_dir() or Path(args.out).suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))
try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None


def bump_forward(x: np.ndarray) -> np.ndarray:
    """Compute the op. A forward function works on NumPy arrays, not on tensors."""
    return np.exp(-x * x)


def bump_vjp(g: mg.Tensor, out: mg.Tensor, x: mg.Tensor) -> mg.Tensor:
    """Return the gradient of the input `x`, given the gradient `g` of the output `out`.

    The derivative of exp(-x * x) is -2 * x * out. Writing that in tensor ops gives the op a second derivative too.
    """
    return g * -2 * x * out


bump = mg.custom_op(bump_forward, bump_vjp)


@dataclass(frozen=True)
class SignumConfig(optim.OptimizerConfig):
    """Signum moves each weight by `lr`, against the sign of its averaged gradient."""

    # The share of the running average that is kept at each step.
    beta: float = optim.hyperparameter(0.9, at_least=0, below=1)

    def init_state(self, param: mg.Tensor) -> optim.State:
        """Return what the optimizer remembers about one parameter, before the first step."""
        return {"average": mg.zeros_like(param)}

    def update(
        self, lr: mg.Tensor, param: mg.Tensor, grad: mg.Tensor, state: optim.State
    ) -> tuple[mg.Tensor, optim.State]:
        """Return the parameter's new value and its new state."""
        average = self.beta * state["average"] + (1 - self.beta) * grad
        return param - lr * average.sign(), {"average": average}


class BumpNet(nn.Module):
    """A weighted sum of 16 bumps. `inner` learns the position and width of each bump, and `outer` its height."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Linear(1, 16)
        self.outer = nn.Linear(16, 1)

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        return self.outer(bump(self.inner(x)))


mg.seed(args.seed)
points = mg.random.normal(5, device=args.device)
print("The op's first and second derivatives:", mg.testing.gradcheck(bump, points, order=2), sep="\n")
try:
    mg.testing.gradcheck(mg.custom_op(bump_forward, lambda g, out, x: g * -x * out), points)
except AssertionError as error:
    print(f"\nWith the factor 2 forgotten, the check fails:\n{error}\n")

x = mg.linspace(-3, 3, 200, device=args.device)[:, None]
y = mg.sin(3 * x) + mg.random.normal(x.shape, std=0.1, device=args.device)
model = BumpNet().to(args.device)
# The base class supplies the `with_*` methods, saving, gradient clipping and parameter groups. The update rule compiles
# under mg.jit just as the built-in ones do.
opt = SignumConfig().with_beta(0.95).init()
schedule = optim.schedules.cosine(args.lr, args.steps)


@mg.jit
def step() -> mg.Tensor:
    loss = F.mse_loss(model(x), y)
    opt.step(schedule, model, loss.backward())
    return loss


losses = [step().item() for _ in trange(args.steps, desc="training", unit="step")]

# Draw the results.
figure = Figure(figsize=(9, 3.6), layout="constrained")
fit, curve = figure.subplots(1, 2, width_ratios=[3, 2])
fit.plot(x.numpy(), y.numpy(), ".", label="data")
fit.plot(x.numpy(), model(x).numpy(), color="C3", label="the net")
fit.set(title="A sum of 16 bumps", xlabel="x", ylabel="y", ylim=(-1.7, 1.3))
fit.legend(loc="lower left", ncols=2)
curve.semilogy(losses)
curve.set(title="Loss under Signum", xlabel="step", ylabel="mean squared error")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nThe noise alone would give a loss of about 0.01. Final loss: {losses[-1]:.4f}")

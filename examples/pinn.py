"""Solve a damped spring's equation with a physics-informed net, which sees no data. Needs matplotlib.

This example teaches higher derivatives with `mg.grad`, and batching with `mg.vmap`. A network stands for the unknown
solution u(t). Differentiating it twice with respect to t gives its velocity and acceleration, and putting those into
the equation gives a residual, which is 0 for a true solution. Training minimises the squared residual at random times.
The exact solution is used only to judge the result.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=10_000, help="steps, each on fresh random times")
parser.add_argument("--lr", type=float, default=0.01, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the times")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="pinn.png", help="where the picture goes")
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

# The equation is u'' + 2 DAMPING u' + u = 0 for t from 0 to END, with u(0) = 1 and u'(0) = 0.
DAMPING, END = 0.15, 15.0


def exact(t: np.ndarray) -> np.ndarray:
    """Return the exact solution at the times `t`."""
    frequency = np.sqrt(1 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(frequency * t) + DAMPING / frequency * np.sin(frequency * t))


mg.seed(args.seed)
net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(args.device)
opt = optim.AdamConfig(beta2=0.99).init()
schedule = optim.schedules.cosine(args.lr, args.steps)


def u(t: mg.Tensor) -> mg.Tensor:
    """Return the position at one time `t`.

    tanh(t) ** 2 and its slope are both 0 at t = 0, so u(0) = 1 and u'(0) = 0 whatever the net gives.
    """
    # The net's input is the time, rescaled to run from -3 to 3.
    return 1 + t.tanh() ** 2 * net(6 * t[None] / END - 3)[0]


def residual(t: mg.Tensor) -> mg.Tensor:
    """Return the left side of the equation at one time, which is 0 if `u` obeys it."""
    # mg.grad turns a function into the function that computes its derivative.
    velocity = mg.grad(u)
    acceleration = mg.grad(velocity)
    return acceleration(t) + 2 * DAMPING * velocity(t) + u(t)


@mg.jit
def step() -> mg.Tensor:
    times = mg.random.uniform(64, high=END, device=args.device)
    # `residual` is written for one time. mg.vmap applies it to all 64 times at once.
    loss = (mg.vmap(residual)(times) ** 2).mean()
    # The loss already holds second derivatives in t, and backward() differentiates it again, by the weights.
    opt.step(schedule, net, loss.backward())
    return loss


losses = [step().item() for _ in trange(args.steps, desc="training", unit="step")]

times = mg.linspace(0, END, 300, device=args.device)
with mg.no_grad():
    t, learned = times.numpy(), mg.vmap(u)(times).numpy()

# Draw the results.
figure = Figure(figsize=(9, 3.6), layout="constrained")
motion, curve = figure.subplots(1, 2, width_ratios=[3, 2])
motion.plot(t, exact(t), color="0.75", linewidth=5, label="exact")
motion.plot(t, learned, "C3--", label="the net")
motion.set(title=f"u'' + {2 * DAMPING} u' + u = 0", xlabel="t", ylabel="u")
motion.legend()
curve.semilogy(losses, linewidth=0.5)
curve.set(title="Loss", xlabel="step", ylabel="mean squared residual")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nLargest error against the exact solution: {np.abs(learned - exact(t)).max():.5f}")

"""Fit a line by gradient descent, with no layers and no optimizer, and draw it. Needs matplotlib.

This example teaches the training loop in its barest form. The data are noisy points around the line y = 2x - 1. Each
step computes the mean squared error of the current line, calls `backward()` for the gradients of the slope and the
intercept, and moves both a little way against their gradients. At the end, the result is compared with the exact
least-squares line.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=100, help="steps of gradient descent")
parser.add_argument("--lr", type=float, default=0.05, help="the learning rate; try 0.8 to see it diverge")
parser.add_argument("--seed", type=int, default=0, help="random seed for the data")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="linear_regression.png", help="where the picture goes")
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

mg.seed(args.seed)
x = mg.random.uniform(100, low=-2, high=2, device=args.device)
y = 2 * x - 1 + mg.random.normal(100, std=0.5, device=args.device)

# These are the two parameters. `requires_grad=True` asks minigrad to record the ops that use them.
slope = mg.tensor(0.0, device=args.device, requires_grad=True)
intercept = mg.tensor(0.0, device=args.device, requires_grad=True)

losses, lines = [], []
for _ in trange(args.steps, desc="training", unit="step"):
    loss = ((slope * x + intercept - y) ** 2).mean()
    losses.append(loss.item())
    lines.append((slope.item(), intercept.item()))
    if not np.isfinite(losses[-1]):
        raise SystemExit(f"The loss overflowed: each step overshoots the minimum. Use an --lr below {args.lr}.")
    # backward() returns the gradients, which are looked up by tensor. There is nothing to reset between steps.
    grads = loss.backward()
    # The update is not part of the loss, so it must not be recorded for differentiation.
    with mg.no_grad():
        slope -= args.lr * grads[slope]
        intercept -= args.lr * grads[intercept]

# Draw the results.
figure = Figure(figsize=(9, 3.6), layout="constrained")
fit, curve = figure.subplots(1, 2)
ends = np.array([-2, 2])
fit.plot(x.numpy(), y.numpy(), ".", label="data")
for i, line in enumerate(lines[:20:4]):
    fit.plot(ends, np.polyval(line, ends), color="0.8", zorder=0, label=None if i else "on the way")
fit.plot(ends, slope.item() * ends + intercept.item(), color="C3", label="the fit")
fit.set(title="A line through noisy points", xlabel="x", ylabel="y")
fit.legend()
curve.plot(losses)
curve.set(title="Loss", xlabel="step", ylabel="mean squared error")
figure.savefig(args.out, dpi=90)

print(f"Saved {args.out}")
print(f"Gradient descent: slope {slope.item():.4f}, intercept {intercept.item():.4f}")
print("Least squares:    slope {:.4f}, intercept {:.4f}".format(*np.polyfit(x.numpy(), y.numpy(), 1)))

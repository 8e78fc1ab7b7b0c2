"""Separate two interlocking half moons, and draw the decision boundary. Needs matplotlib.

This example teaches the three parts of most programs: a model made of layers, an optimizer, and a training step. No
straight line separates the moons, so the model has two hidden layers, whose tanh units let it bend the boundary. It
gives each point a score for each moon, and the cross-entropy loss is low when the right moon scores higher.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=500, help="steps, each on all the points")
parser.add_argument("--hidden", type=int, default=16, help="units in each hidden layer; try 1")
parser.add_argument("--noise", type=float, default=0.15, help="how far the points scatter")
parser.add_argument("--lr", type=float, default=0.01, help="the learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the points and the weights")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="moons.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.hidden > 0 and args.lr > 0 and args.noise >= 0):
    parser.error("--steps, --hidden and --lr must be above 0, and --noise at least 0")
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


def moons(count: int) -> tuple[mg.Tensor, mg.Tensor]:
    """Return random points of shape `(count, 2)`, and a label for each: 0 or 1, for the moon that it belongs to."""
    labels = mg.arange(count) % 2
    angle = mg.random.uniform(count, high=np.pi)
    side = 1 - 2 * labels  # 1 for the upper moon, and -1 for the lower
    points = mg.stack([side * (mg.cos(angle) - 0.5), side * (mg.sin(angle) - 0.25)], axis=1)
    return (points + mg.random.normal((count, 2), std=args.noise)).to(args.device), labels.to(args.device)


mg.seed(args.seed)
x_train, y_train = moons(300)
x_test, y_test = moons(1000)
model = nn.Sequential(
    nn.Linear(2, args.hidden), nn.Tanh(), nn.Linear(args.hidden, args.hidden), nn.Tanh(), nn.Linear(args.hidden, 2)
).to(args.device)
opt = optim.AdamWConfig(weight_decay=0.1).init()


@mg.jit
def step(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    """Take one training step, and return the loss. `mg.jit` compiles the step; without it, the step runs op by op."""
    loss = F.cross_entropy(model(x), y)
    opt.step(args.lr, model, loss.backward())
    return loss


losses = [step(x_train, y_train).item() for _ in trange(args.steps, desc="training", unit="step")]

# To show the boundary, ask the model about every point of a grid.
xs, ys = np.meshgrid(np.linspace(-2.2, 2.2, 200), np.linspace(-1.5, 1.5, 200))
with mg.no_grad():
    accuracy = (model(x_test).argmax(axis=1) == y_test).mean()
    probability = F.softmax(model(np.stack([xs, ys], axis=-1)))[..., 1].numpy()

# Draw the results.
figure = Figure(figsize=(9, 3.6), layout="constrained")
plane, curve = figure.subplots(1, 2, width_ratios=[3, 2])
shades = plane.contourf(xs, ys, probability, np.linspace(0, 1, 11), cmap="RdBu", alpha=0.5)
plane.contour(xs, ys, probability, [0.5], colors="black")
plane.scatter(*x_train.numpy().T, c=y_train.numpy(), cmap="RdBu", edgecolors="white", linewidths=0.5, s=22)
plane.set(title="The decision boundary")
figure.colorbar(shades, label="probability of blue")
curve.plot(losses)
curve.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nTest accuracy: {accuracy:.2%}")

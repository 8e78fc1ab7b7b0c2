"""Try a grid of learning rates and momenta on the digits, all at once as one ensemble. Needs matplotlib.

This example teaches how to train many small models together. `nn.Ensemble` stacks the weights of 32 copies of a
network, called its members, along a new first axis, so that one batched op serves them all. `optim.per_member` gives
each member its own momentum, and a list of rates gives each its own learning rate. All members see the same batches,
and are then compared on held-out digits.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=300, help="steps, each on 64 pictures")
parser.add_argument("--hidden", type=int, default=32, help="units in the hidden layer")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the batches")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="sweep.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.hidden > 0):
    parser.error("--steps and --hidden must be above 0")
if not Path(args.out).parent.is_dir() or Path(args.out).suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))
try:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None

MOMENTA, RATES = [0.0, 0.5, 0.9, 0.99], [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
grid = list(itertools.product(MOMENTA, RATES))

mg.seed(args.seed)
(x_train, y_train), (x_held, y_held) = mg.tree.map(lambda x: mg.tensor(x, device=args.device), mg.data.digits())
model = nn.Sequential(nn.Linear(64, args.hidden), nn.ReLU(), nn.Linear(args.hidden, 10))
# All members start from the same weights, so that only their settings differ.
ensemble = nn.Ensemble([model] * len(grid)).to(args.device)
opt = optim.per_member(optim.SGDConfig(momentum) for momentum, _ in grid).init()
rates = [rate for _, rate in grid]


@mg.jit
def step(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    """Train every member on one batch, and return the loss of each."""
    # The scores have a first axis for the members, while the labels are shared. `in_axes` tells mg.vmap so.
    losses = mg.vmap(F.cross_entropy, in_axes=(0, None))(ensemble(x), y)
    # Summing the losses gives each member the gradient of its own loss. A mean would divide those gradients by 32.
    opt.step(rates, ensemble, losses.sum().backward())
    return losses


history = []
for _ in trange(args.steps, desc="training", unit="step"):
    rows = mg.random.integers(0, len(x_train), 64, device=args.device)
    history.append(step(x_train[rows], y_train[rows]).numpy())

with mg.no_grad():
    accuracies = (ensemble(x_held).argmax(axis=-1) == y_held).mean(axis=1).numpy()
best = int(accuracies.argmax())
momentum, rate = grid[best]

# Draw the results.
figure = Figure(figsize=(10, 3.6), layout="constrained")
table, curves = figure.subplots(1, 2, width_ratios=[3, 2])
percents = 100 * accuracies.reshape(len(MOMENTA), len(RATES))
table.imshow(percents, cmap="viridis", vmin=0, vmax=100, origin="lower", aspect="auto")
for (row, column), percent in np.ndenumerate(percents):
    table.text(column, row, f"{percent:.1f}", ha="center", va="center", color="black" if percent > 60 else "white")
table.set_xticks(range(len(RATES)), [f"{rate:g}" for rate in RATES])
table.set_yticks(range(len(MOMENTA)), [f"{momentum:g}" for momentum in MOMENTA])
table.set(title="Held-out accuracy (%)", xlabel="learning rate", ylabel="momentum")
for losses, accuracy in zip(np.transpose(history), accuracies):
    curves.plot(losses, color=colormaps["viridis"](accuracy), linewidth=0.5)
curves.plot(np.transpose(history)[best], color="crimson", linewidth=1, label="the best")
curves.set(title="Training loss", xlabel="step", ylabel="cross-entropy", yscale="log", ylim=(1e-3, 10))
curves.legend(loc="lower left")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nBest of {len(grid)}: rate {rate:g}, momentum {momentum:g}, accuracy {accuracies[best]:.2%}")

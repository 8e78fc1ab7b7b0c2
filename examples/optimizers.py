"""Draw each optimizer's path down a curved valley, and its loss curve on the digits. Needs matplotlib.

This example teaches how the optimizers differ, and that all are used in the same way: make a config, call `init()`, and
then call `step` with a learning rate, the parameters and their gradients. The valley has only two parameters, so a
whole path can be drawn. Its walls are steep and its floor is nearly flat, so a step that is safe across the valley
makes slow progress along it. The digits show the same optimizers on a small network.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=300, help="steps in the valley")
parser.add_argument("--epochs", type=int, default=20, help="passes over the digits")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the shuffling")
parser.add_argument("--out", default="optimizers.png", help="where the picture goes")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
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

# Each optimizer's config, its learning rate in the valley, and its learning rate on the digits. The rates are plausible
# but not tuned, so the picture is not a ranking.
OPTIMIZERS: dict[str, tuple[optim.OptimizerConfig, float, float]] = {
    "SGD": (optim.SGDConfig(), 0.008, 0.3),
    "SGD, Nesterov": (optim.SGDConfig(momentum=0.9, nesterov=True), 0.003, 0.1),
    "Adagrad": (optim.AdagradConfig(), 0.5, 0.05),
    "Adadelta": (optim.AdadeltaConfig(), 2.0, 2.0),
    "RMSProp": (optim.RMSPropConfig(), 0.004, 5e-4),
    "Adam": (optim.AdamConfig(), 0.1, 0.01),
    "AdamW": (optim.AdamWConfig(weight_decay=0.1), 0.1, 0.01),
    "Adamax": (optim.AdamaxConfig(), 0.2, 0.02),
    "NAdam": (optim.NAdamConfig(), 0.1, 0.01),
    "RAdam": (optim.RAdamConfig(beta2=0.99), 0.03, 0.03),
    "Lion": (optim.LionConfig(), 0.02, 0.002),
    "Adan": (optim.AdanConfig(), 0.1, 0.02),
    "Muon": (optim.MuonConfig(), 0.03, 0.03),
}
(x_train, y_train), _ = mg.data.digits()


def valley(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    """Return the height of the valley, a gentler version of Rosenbrock's function. Its minimum is at (1, 1)."""
    return (1 - x) ** 2 + 10 * (y - x * x) ** 2


def path_down_the_valley(config: optim.OptimizerConfig, lr: float) -> np.ndarray:
    """Return the points that the optimizer visits, as an array of shape `(steps + 1, 2)`."""
    # The point is a 1 by 2 matrix rather than a vector, because Muon is made for matrices.
    point = mg.tensor([[-1.2, 1.8]], device=args.device, requires_grad=True)
    opt = config.init()
    path = [point.numpy()[0]]
    for _ in range(args.steps):
        opt.step(lr, [point], valley(point[0, 0], point[0, 1]).backward())
        path.append(point.numpy()[0])
    return np.array(path)


def losses_on_the_digits(config: optim.OptimizerConfig, lr: float) -> list[float]:
    """Train a small network, and return its loss on the training set at the start and after each epoch."""
    mg.seed(args.seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(args.device)
    opt = config.init()
    if isinstance(config, optim.MuonConfig):
        # The biases are not matrices, so AdamW updates them instead.
        opt.add_group("*.bias", optim.AdamWConfig(), lr_scale=0.1)
    loader = mg.data.DataLoader(x_train, y_train, batch_size=64, shuffle=True, device=args.device)
    losses = [F.cross_entropy(model(x_train), y_train).item()]
    for _ in range(args.epochs):
        for x, y in loader:
            opt.step(lr, model, F.cross_entropy(model(x), y).backward())
        losses.append(F.cross_entropy(model(x_train), y_train).item())
    return losses


# Draw the results.
figure = Figure(figsize=(15, 7.5), layout="constrained")
grid = figure.add_gridspec(1, 2, width_ratios=[3, 2])
left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
left.suptitle(f"{args.steps} steps down a valley, from the circle towards the star")
maps, curves = left.subplots(3, 5, sharex=True, sharey=True).ravel(), right.subplots()
xs, ys = np.meshgrid(np.linspace(-1.7, 1.7, 150), np.linspace(-0.5, 2.1, 150))
heights = valley(mg.tensor(xs), mg.tensor(ys)).numpy()

report = []
for i, (name, (config, valley_lr, digits_lr)) in enumerate(tqdm(OPTIMIZERS.items(), unit="optimizer")):
    path, losses = path_down_the_valley(config, valley_lr), losses_on_the_digits(config, digits_lr)
    maps[i].contour(xs, ys, heights, np.geomspace(0.1, 100, 8), colors="0.85", linewidths=0.7)
    maps[i].plot(*path.T, color=f"C{i}", marker="o", markevery=[0], linewidth=1.3)
    maps[i].plot(1, 1, "k*")
    maps[i].set(title=name, xlim=(-1.7, 1.7), ylim=(-0.5, 2.1), xticks=[], yticks=[])
    curves.semilogy(losses, color=f"C{i}", linestyle="-" if i < 10 else "--", label=name)
    report.append(f"{name:14} ends {np.hypot(*(path[-1] - 1)):.3f} from the minimum; digits loss {losses[-1]:.4f}")
for unused in maps[len(OPTIMIZERS) :]:
    unused.set_axis_off()
curves.set(title="Training loss on the digits", xlabel="epoch", ylabel="cross-entropy")
curves.locator_params(axis="x", integer=True)
curves.legend(ncols=2, loc="lower left")
figure.savefig(args.out, dpi=90)
print(*report, f"Saved {args.out}", sep="\n")

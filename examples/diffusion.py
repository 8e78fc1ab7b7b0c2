"""Turn noise into points on a spiral with a denoising diffusion model (Ho et al., 2020). Needs matplotlib.

This example teaches how a diffusion model generates data, and how `mg.scan` compiles a long loop. In training, a point
of the spiral is mixed with noise at a random level, from almost none to almost pure noise, and a network learns to
guess the noise that was added. To generate, we start from pure noise and go down through the levels. At each level, we
remove part of the noise that the network sees, and add a smaller amount of fresh noise.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=4000, help="training steps, each on 256 new points")
parser.add_argument("--levels", type=int, default=100, help="levels of noise between the data and pure noise")
parser.add_argument("--lr", type=float, default=0.01, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the points and the noise")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="diffusion.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.levels >= 10 and args.lr > 0):
    parser.error("--steps and --lr must be above 0, and --levels at least 10")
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

# At level t, a point x has become sqrt(kept[t]) * x + sqrt(1 - kept[t]) * noise. So kept[t], the paper's alpha-bar, is
# the share of the signal that is left, and falls from nearly 1 to nearly 0. kept_before[t] is that share one level
# earlier.
curve = np.cos(np.linspace(0, 0.98 * np.pi / 2, args.levels + 1)) ** 2
kept, kept_before = (mg.tensor(part, "float32", args.device) for part in (curve[1:], curve[:-1]))


def spiral(along: mg.Tensor) -> mg.Tensor:
    """Return points of the spiral. `along` runs from 0 at the inner end to 1 at the outer end."""
    # The square root spreads the points evenly along the curve, whose outer turns are longer.
    radius = (0.2 + 3.8 * along).sqrt()
    return radius[:, None] * mg.stack([mg.cos(8 * radius), mg.sin(8 * radius)], axis=1)


class Denoiser(nn.Module):
    """A network that guesses the noise in points `x`, given their noise levels `t`."""

    def __init__(self) -> None:
        super().__init__()
        self.points = nn.Linear(2, 64)
        self.levels = nn.Embedding(args.levels, 64)
        nn.init.normal_(self.points.weight, std=2.0)
        nn.init.zeros_(self.levels.weight)
        self.body = nn.Sequential(nn.Linear(128, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 2))

    def forward(self, x: mg.Tensor, t: mg.Tensor) -> mg.Tensor:
        # Sine waves of the coordinates let a small network resolve fine detail, such as the gaps in the spiral.
        return self.body(mg.concatenate([self.points(x).sin(), self.levels(t)], axis=1))


mg.seed(args.seed)
model = Denoiser().to(args.device)
opt = optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.steps)


@mg.jit
def step() -> mg.Tensor:
    """Add noise to 256 new points of the spiral, and train the model to guess that noise."""
    x = spiral(mg.random.uniform(256, device=args.device))
    t = mg.random.integers(0, args.levels, 256, device=args.device)
    noise = mg.random.normal(x.shape, device=args.device)
    share = kept[t, None]
    noisy = share.sqrt() * x + (1 - share).sqrt() * noise
    loss = F.mse_loss(model(noisy, t), noise)
    opt.step(schedule, model, loss.backward())
    return loss


@mg.jit
@mg.no_grad()
def generate(x: mg.Tensor) -> mg.Tensor:
    """Take pure noise `x` down through all the levels. Row t of the result holds the points as they leave level t."""

    def denoise(x: mg.Tensor, t: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """Undo level t. mg.scan passes the first result to the next iteration, and stacks the second."""
        added = 1 - kept[t] / kept_before[t]  # the variance of the noise that this level adds
        mean = (x - added / (1 - kept[t]).sqrt() * model(x, mg.broadcast_to(t, len(x)))) / (1 - added).sqrt()
        spread = (added * (1 - kept_before[t]) / (1 - kept[t])).sqrt()  # 0 at level 0, which comes last
        x = mean + spread * mg.random.normal(x.shape, device=x.device)
        return x, x

    return mg.scan(denoise, x, mg.arange(args.levels, device=x.device), reverse=True)[1]


progress = trange(args.steps, desc="training", unit="step")
for _ in progress:
    progress.set_postfix(loss=f"{step():.3f}", refresh=False)

path = generate(mg.random.normal((1000, 2), device=args.device)).numpy()
true = spiral(mg.linspace(0, 1, 1000)).numpy()
# is_near[i, j] says whether new point i lies close to point j of the true spiral.
is_near = np.linalg.norm(path[0][:, None] - true, axis=-1) < 0.1

# Draw the results.
figure = Figure(figsize=(10, 2.9), layout="constrained")
for plane, fraction in zip(figure.subplots(1, 4), (0.99, 0.15, 0.07, 0)):
    level = int(fraction * args.levels)
    plane.scatter(*path[level].T, s=3)
    plane.set(title=f"Level {level}" if level else "New points", xlim=(-3, 3), ylim=(-3, 3), aspect=1)
figure.savefig(args.out, dpi=90)
on_it, covered = is_near.any(axis=1).mean(), is_near.any(axis=0).mean()
print(f"Saved {args.out}\n{on_it:.1%} of the new points lie within 0.1 of the spiral, and cover {covered:.1%} of it")

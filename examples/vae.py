"""Squeeze handwritten digits into two numbers with a variational autoencoder, and draw new ones. Needs matplotlib.

This example teaches how to differentiate through a random draw, with `minigrad.distributions`. The encoder turns a
picture into a normal distribution over codes of two numbers. A code is drawn from it, and the decoder tries to rebuild
the picture from the code. The loss is the error of that reconstruction, plus a Kullback-Leibler divergence that pulls
the codes towards a standard normal. So after training, any code near the origin decodes to a plausible digit.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.distributions import Bernoulli, Normal, kl_divergence

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--epochs", type=int, default=300, help="passes over the training set")
parser.add_argument("--beta", type=float, default=0.5, help="the weight of the pull towards a standard normal")
parser.add_argument("--lr", type=float, default=3e-3, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the noise and the shuffling")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="vae.png", help="where the picture goes")
args = parser.parse_args()
if not (args.epochs > 0 and args.lr > 0 and args.beta >= 0):
    parser.error("--epochs and --lr must be above 0, and --beta at least 0")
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


class VAE(nn.Module):
    """An encoder from 64 pixels to the means and log variances of a code, and a decoder from a code to pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 4))
        self.decoder = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64))

    def encode(self, x: mg.Tensor) -> Normal:
        """Return the distribution of each picture's code."""
        mean, log_variance = mg.split(self.encoder(x), 2, axis=1)
        return Normal(mean, (log_variance / 2).exp())

    def forward(self, x: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """Return the reconstruction loss and the divergence, each in nats (natural-log units) per picture."""
        codes = self.encode(x)
        # rsample draws standard noise, and then scales and shifts it, so the gradient can reach the encoder. This is
        # known as the reparameterisation trick.
        logits = self.decoder(codes.rsample())
        # Validation is off because it would accept only pixels of exactly 0 or 1, and these pictures have greys.
        pixels = Bernoulli(logits=logits, validate_args=False)
        reconstruction = -pixels.log_prob(x).sum(1).mean()
        divergence = kl_divergence(codes, Normal(0, 1)).sum(1).mean()
        return reconstruction, divergence


mg.seed(args.seed)
(x_train, y_train), (x_test, _) = mg.data.digits()
loader = mg.data.DataLoader(x_train, batch_size=64, shuffle=True, drop_last=True, device=args.device)
model = VAE().to(args.device)
opt = optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.epochs * len(loader))


@mg.jit
def step(x: mg.Tensor) -> mg.Tensor:
    reconstruction, divergence = model(x)
    loss = reconstruction + args.beta * divergence
    opt.step(schedule, model, loss.backward())
    return loss


progress = trange(args.epochs, desc="training", unit="epoch")
for _epoch in progress:
    losses = step.for_each(loader)  # calls `step` on each batch, and stacks the results
    progress.set_postfix(loss=f"{losses.mean():.2f}", refresh=False)

# Score the test set, encode the training set, and decode a 12 by 12 grid of codes into new pictures.
ticks = np.linspace(-2, 2, 12)
with mg.no_grad():
    reconstruction, divergence = model(mg.tensor(x_test, device=args.device))
    codes = model.encode(mg.tensor(x_train, device=args.device)).mean.numpy()
    drawn = mg.sigmoid(model.decoder(np.stack(np.meshgrid(ticks, ticks[::-1]), axis=-1))).numpy()

# Draw the results.
figure = Figure(figsize=(9.5, 4.5), layout="constrained")
plane, sheet = figure.subplots(1, 2)
dots = plane.scatter(*codes.T, c=y_train, cmap="tab10", vmin=-0.5, vmax=9.5, s=8)
figure.colorbar(dots, ticks=range(10), label="the digit, which the net is never told")
plane.set(title="Each picture's code")
tiles = np.pad(drawn.reshape(12, 12, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
# The codes at the centres of the outer tiles are -2 and 2, and the sheet reaches half a tile further.
sheet.imshow(tiles.swapaxes(1, 2).reshape(120, 120), cmap="gray_r", extent=(-2.18, 2.18, -2.18, 2.18))
sheet.set(title="New digits, decoded from a grid of codes")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nOn the test set: reconstruction {reconstruction:.2f} nats, divergence {divergence:.2f} nats")

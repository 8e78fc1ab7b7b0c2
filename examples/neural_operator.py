"""Learn to predict a fluid's flow with a Fourier neural operator. Needs matplotlib.

This example teaches `mg.fft` and complex values. Burgers' equation describes a wave that steepens into a shock. A
solver that works on the wave's spectrum makes the training data, in a thousand small steps. The net learns to jump
from the first state straight to the last. Its layers mix the lowest frequencies of their input with complex weights.
A frequency means the same on any grid, so the net is tested on a grid four times as fine as the one it was trained on.
"""

import argparse
from pathlib import Path
from typing import Any

from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=3000, help="steps, each on 20 waves")
parser.add_argument("--lr", type=float, default=0.005, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the waves")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="neural_operator.png", help="where the picture goes")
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

# The equation is du/dt = VISCOSITY u'' - (u^2 / 2)' on a ring of length 1, for t from 0 to END.
VISCOSITY, END = 0.01, 0.25
FINE_POINTS, COARSE_POINTS = 256, 64
TRAINING_WAVES, TEST_WAVES = 1000, 100


def random_waves(count: int) -> mg.Tensor:
    """Return smooth random waves. Each has a random spectrum, which fades as the frequency rises."""
    parts = mg.random.normal((2, count, 8), device=args.device)
    spectrum = mg.complex(parts[0], parts[1]) / (mg.arange(8, device=args.device) ** 2 + 4)
    return mg.fft.irfft(spectrum, FINE_POINTS, norm="forward")  # the higher frequencies are padded with zeros


@mg.jit
def solve(waves: mg.Tensor, steps: int = 1000) -> mg.Tensor:
    """Return the waves at the time END. In a spectrum, a derivative is just a product with 1j * k."""
    dt = END / steps
    k = 2 * mg.pi * mg.fft.rfftfreq(FINE_POINTS, 1 / FINE_POINTS, device=args.device)
    decay = mg.exp(-VISCOSITY * k**2 * dt)  # this is the exact effect of the viscosity in one step

    def advance(spectrum: Any, _: None) -> tuple[Any, None]:
        flux = mg.fft.rfft(mg.fft.irfft(spectrum) ** 2 / 2)
        return decay * (spectrum - 1j * k * dt * flux), None

    last_spectrum, _ = mg.scan(advance, mg.fft.rfft(waves), None, length=steps)
    return mg.fft.irfft(last_spectrum)


class FourierLayer(nn.Module):
    """Mix the channels at each point, and also at each of the lowest `modes` frequencies."""

    def __init__(self, channels: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.pointwise = nn.Linear(channels, channels)
        # A parameter is always real, so a complex weight is stored as its two parts.
        self.real = nn.Parameter(mg.random.normal((modes, channels, channels)) / channels)
        self.imag = nn.Parameter(mg.random.normal((modes, channels, channels)) / channels)

    def forward(self, x: mg.Tensor) -> mg.Tensor:
        """Take and return the shape (waves, points, channels)."""
        spectrum = mg.fft.rfft(x, axis=1)[:, : self.modes]
        mixed = mg.einsum("wki,kio->wko", spectrum, mg.complex(self.real, self.imag))
        return F.gelu(self.pointwise(x) + mg.fft.irfft(mixed, x.shape[1], axis=1))


mg.seed(args.seed)
first = random_waves(TRAINING_WAVES + TEST_WAVES)
last = solve(first)
# The net trains on every fourth point.
train_first, train_last = (waves[:TRAINING_WAVES, :: FINE_POINTS // COARSE_POINTS] for waves in (first, last))
test_first, test_last = first[TRAINING_WAVES:], last[TRAINING_WAVES:]

layers = [FourierLayer(channels=32, modes=16) for _ in range(4)]
net = nn.Sequential(nn.Linear(1, 32), *layers, nn.Linear(32, 1)).to(args.device)
opt = optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.steps)


def predict(waves: mg.Tensor) -> mg.Tensor:
    return net(waves[..., None])[..., 0]


def relative_error(guess: mg.Tensor, truth: mg.Tensor) -> mg.Tensor:
    return (mg.linalg.norm(guess - truth, axis=1) / mg.linalg.norm(truth, axis=1)).mean()


@mg.jit
def step() -> mg.Tensor:
    chosen = mg.random.integers(0, TRAINING_WAVES, 20, device=args.device)
    loss = relative_error(predict(train_first[chosen]), train_last[chosen])
    opt.step(schedule, net, loss.backward())
    return loss


losses = [step().item() for _ in trange(args.steps, desc="training", unit="step")]
with mg.no_grad():
    guess = predict(test_first)

# Draw the results.
figure = Figure(figsize=(11, 3.2), layout="constrained")
*panels, curve = figure.subplots(1, 4)
places = mg.linspace(0, 1, FINE_POINTS, endpoint=False).numpy()
for wave, panel in enumerate(panels):
    panel.plot(places, test_first[wave].numpy(), "C0:", label="at the start")
    panel.plot(places, test_last[wave].numpy(), color="0.75", linewidth=5, label="at the end")
    panel.plot(places, guess[wave].numpy(), "C3--", label="the net")
    panel.set(title=f"New wave {wave + 1}", xlabel="x", ylabel="u")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
curve.semilogy(losses, linewidth=0.5)
curve.set(title="Loss", xlabel="step", ylabel="relative error")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nRelative error on new waves, on the fine grid: {relative_error(guess, test_last):.2%}")

"""Find the rates of a predator-prey equation from noisy counts, by gradients through its solver. Needs matplotlib.

This example teaches that any program of tensor ops can be differentiated, even a solver of ordinary differential
equations. In the Lotka-Volterra equations, prey grow at the rate birth - predation * predators, and predators at the
rate feeding * prey - death. Each training step solves the equations with `mg.odeint`, and compares the
solution with the counts. The gradient flows back through the solver to the four rates and the two starting populations.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad import nn, optim

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=1000, help="steps, each of which solves the equation once")
parser.add_argument("--lr", type=float, default=0.05, help="the first step's learning rate")
parser.add_argument("--noise", type=float, default=0.1, help="the relative error of a count")
parser.add_argument("--seed", type=int, default=0, help="random seed for the noise")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="ode.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.lr > 0 and 0 <= args.noise <= 1):
    parser.error("--steps and --lr must be above 0, and --noise from 0 to 1")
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

# The values that generate the data, and that the fit should recover.
TRUE = {"birth": 1.1, "predation": 0.4, "death": 0.7, "feeding": 0.15, "first prey": 8.0, "first predators": 1.5}
POINTS = 120  # the number of times at which the animals are counted
DT = 0.2  # the time between counts


class LotkaVolterra(nn.Module):
    """A model whose parameters are the six values in `TRUE`, and whose forward pass solves the equations."""

    def __init__(self, values: list[float]) -> None:
        super().__init__()
        # Learning the logarithms keeps the values positive, and lets one learning rate suit large and small ones.
        self.logs = nn.Parameter(mg.tensor(values).log())

    def forward(self) -> mg.Tensor:
        """Return the logarithms of both populations at each time, with shape `(POINTS, 2)`."""
        birth, predation, death, feeding = self.logs[:4].exp()

        def slope(u: mg.Tensor, t: mg.Tensor) -> mg.Tensor:
            """Return du/dt for the log populations `u`. The slope of a logarithm is the growth rate per animal."""
            prey, predators = u.exp()
            return mg.stack([birth - predation * predators, feeding * prey - death])

        # The solver chooses its own steps. Gradients reach the first state, and the rates that `slope` closes over.
        return mg.odeint(slope, self.logs[4:], DT * mg.arange(POINTS))


mg.seed(args.seed)
times = DT * mg.arange(POINTS, device=args.device)
model = LotkaVolterra([1.0, 1.0, 1.0, 1.0, 2.0, 2.0]).to(args.device)
with mg.no_grad():
    truth = LotkaVolterra(list(TRUE.values())).to(args.device)()
observed = truth + args.noise * mg.random.normal(truth.shape, device=args.device)
opt = optim.AdamConfig(beta2=0.99).init()
schedule = optim.schedules.cosine(args.lr, args.steps)


@mg.jit
def step(horizon: float) -> mg.Tensor:
    """Take one step on the counts up to the time `horizon`, and return the current estimates."""
    errors = ((model() - observed) ** 2).mean(axis=1)
    # Use a mask rather than a slice, since each new length of a slice would be compiled again.
    is_used = times <= horizon
    loss = (errors * is_used).sum() / is_used.sum()
    opt.step(schedule, model, loss.backward())
    return model.logs.exp()


# A fit to all the cycles at once can get stuck at a wrong period, which is a local minimum. So the fit starts with the
# earliest counts, and takes in later ones gradually. The horizon passes the last count about halfway through, so the
# remaining steps use all the counts.
horizons = np.linspace(2, 2 * POINTS * DT, args.steps).tolist()
try:
    history = [step(horizon).numpy() for horizon in tqdm(horizons, desc="fitting", unit="step")]
    with mg.no_grad():
        fitted = model()
except RuntimeError as error:  # the solver gives up on rates that have run wild
    raise SystemExit(f"{error}\nThe fit diverged. Use an --lr below {args.lr:g}.") from None

# Draw the results.
figure = Figure(figsize=(10, 3.6), layout="constrained")
counts, paths = figure.subplots(1, 2, width_ratios=[3, 2])
t = times.numpy()
for i, animals in enumerate(["prey", "predators"]):
    counts.plot(t, observed[:, i].exp().numpy(), f"C{i}.", markersize=4)
    counts.plot(t, fitted[:, i].exp().numpy(), f"C{i}", label=animals)
counts.set(title="Noisy counts, and the fitted solution", xlabel="t", ylabel="population")
counts.legend(loc="upper center", ncols=2)
counts.set_ylim(0, 1.2 * observed.max().exp().item())
for i, (name, true) in enumerate(TRUE.items()):
    paths.axhline(true, color=f"C{i + 2}", linestyle=":")
    paths.semilogy(np.transpose(history)[i], f"C{i + 2}", label=name)
paths.set(title="The parameters; dotted is true", xlabel="step")
paths.set_yticks(list(TRUE.values()), [f"{true:g}" for true in TRUE.values()])
paths.minorticks_off()
figure.legend(*paths.get_legend_handles_labels(), loc="outside right center")
figure.savefig(args.out, dpi=90)

print(f"Saved {args.out}\n{'':16}{'true':>7}{'fitted':>8}")
for (name, true), found in zip(TRUE.items(), history[-1]):
    print(f"{name:16}{true:7.3f}{found:8.3f}")
print(f"Largest relative error: {np.abs(history[-1] / list(TRUE.values()) - 1).max():.1%}")

"""Draw from a Bayesian posterior with the No-U-Turn Sampler (NUTS), in several chains at once. Needs matplotlib.

This example teaches Hamiltonian Monte Carlo. The parameters are the position of a puck that slides over the landscape
`-log_density`. For each draw, the puck gets a random push, and its path is simulated with the gradient. NUTS (Hoffman
and Gelman, 2014) doubles the path until it starts to turn back, and then picks one of its points (Betancourt, 2017).

The model is a Gaussian process: a smooth random curve, seen through noise. Its three parameters are the curve's height,
the distance over which the curve changes, and the size of the noise. A path may stray to where the covariance matrix
has no Cholesky factor. `mg.nan_on_failure` turns that error into NaN, so the sampler drops that path and goes on.

The sampler is written for one chain, in `mg.while_loop` and `mg.scan`. `mg.vmap` runs all the chains, and `mg.jit`
compiles the whole run. To sample from your own model, pass its log-density to `sample`.
"""

import argparse
import pathlib
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

import minigrad as mg
from minigrad.distributions import MultivariateNormal, Normal

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--chains", type=int, default=4, help="independent chains")
parser.add_argument("--draws", type=int, default=1000, help="draws to keep from each chain, and in each warm-up round")
parser.add_argument("--points", type=int, default=20, help="noisy measurements of the curve")
parser.add_argument("--seed", type=int, default=0, help="random seed for the data and the chains")
parser.add_argument("--out", default="nuts.png", help="where the picture goes")
args = parser.parse_args()
if not (args.chains > 0 and args.draws >= 20 and args.points > 0):
    parser.error("--chains and --points must be above 0, and --draws must be at least 20")
out = pathlib.Path(args.out)
if not out.parent.is_dir() or out.suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None

MAX_DOUBLINGS = 10  # so a path has fewer than 1,024 steps
MAX_ENERGY_ERROR = 1000.0  # the true motion keeps its energy, so a path that gains this much has diverged
TARGET_ACCEPTANCE = 0.8  # the warm-up tunes the step size until a path's points are this likely to be accepted

LogDensity = Callable[[mg.Tensor], mg.Tensor]
T = TypeVar("T")


# The sampler


class Point(NamedTuple):
    """The state of the puck."""

    position: mg.Tensor
    momentum: mg.Tensor
    log_density: mg.Tensor
    gradient: mg.Tensor

    def energy(self) -> mg.Tensor:
        return self.momentum @ self.momentum / 2 - self.log_density


class Path(NamedTuple):
    """All that the sampler needs to know about a run of points. A point's weight is `exp(-energy)`."""

    first: Point
    last: Point
    pick: mg.Tensor  # the position of one of the points, picked at random by weight
    log_weight: mg.Tensor  # the logarithm of the sum of the weights
    momentum_sum: mg.Tensor
    steps: mg.Tensor  # how many steps have been simulated
    acceptance_sum: mg.Tensor  # the sum, over those steps, of the chance that plain Metropolis would accept the point
    has_turned: mg.Tensor
    has_diverged: mg.Tensor


def path_at(point: Point) -> Path:
    """Return the path that holds only this point."""
    no = mg.tensor(False)
    return Path(point, point, point.position, -point.energy(), point.momentum, mg.tensor(0), mg.zeros(()), no, no)


def choose(condition: mg.Tensor, a: T, b: T) -> T:
    """Do what `mg.where` does, for points and paths."""
    return mg.tree.map(lambda x, y: mg.where(condition, x, y), a, b)


def happens(log_chance: mg.Tensor) -> mg.Tensor:
    """Return True with the probability `exp(log_chance)`. If that is NaN, the answer is False."""
    return mg.random.uniform().log() < log_chance


def turns_back(momentum_sum: mg.Tensor, first_momentum: mg.Tensor, last_momentum: mg.Tensor) -> mg.Tensor:
    """Return whether either end of a path moves against the direction of the whole path."""
    return (mg.vecdot(momentum_sum, first_momentum) <= 0) | (mg.vecdot(momentum_sum, last_momentum) <= 0)


def leapfrog(log_density: LogDensity, point: Point, step_size: mg.Tensor) -> Point:
    """Move the puck by one step: half a push from the slope, a slide, and the other half. Time may run backwards."""
    momentum = point.momentum + step_size / 2 * point.gradient
    position = point.position + step_size * momentum
    value, gradient = mg.value_and_grad(log_density)(position)
    return Point(position, momentum + step_size / 2 * gradient, value, gradient)


def extension(log_density: LogDensity, start: Point, step_size: mg.Tensor, steps: mg.Tensor, energy: mg.Tensor) -> Path:
    """Return the path of the `steps` points after `start`. It ends early if it turns back, or strays from `energy`.

    For the draws to be fair, each half of this path must be tested for a turn, and each quarter, and so on. So for each
    size of block, the loop keeps the first momentum and the sum of the momenta of the block that it is in.
    """
    block_sizes = 2 ** mg.arange(1, MAX_DOUBLINGS + 1)

    def goes_on(carry: tuple[Path, mg.Tensor, mg.Tensor]) -> mg.Tensor:
        path = carry[0]
        return (path.steps < steps) & ~path.has_turned & ~path.has_diverged

    def add_a_point(carry: tuple[Path, mg.Tensor, mg.Tensor]) -> tuple[Path, mg.Tensor, mg.Tensor]:
        path, block_firsts, block_sums = carry
        point = leapfrog(log_density, path.last, step_size)
        # A point where the model has failed has an energy of NaN. Counting that as infinite gives it no weight.
        point_energy = mg.where(mg.isnan(point.energy()), mg.inf, point.energy())
        log_weight = mg.logaddexp(path.log_weight, -point_energy)

        starts_a_block = (path.steps % block_sizes == 0)[:, None]
        ends_a_block = (path.steps + 1) % block_sizes == 0
        block_firsts = mg.where(starts_a_block, point.momentum, block_firsts)
        block_sums = mg.where(starts_a_block, 0, block_sums) + point.momentum

        path = path._replace(
            last=point,
            pick=mg.where(happens(-point_energy - log_weight), point.position, path.pick),
            log_weight=log_weight,
            momentum_sum=path.momentum_sum + point.momentum,
            steps=path.steps + 1,
            acceptance_sum=path.acceptance_sum + mg.minimum(energy - point_energy, 0).exp(),
            has_turned=(ends_a_block & turns_back(block_sums, block_firsts, point.momentum)).any(),
            has_diverged=point_energy > energy + MAX_ENERGY_ERROR,
        )
        return path, block_firsts, block_sums

    empty = path_at(start)._replace(log_weight=mg.tensor(-mg.inf), momentum_sum=mg.zeros_like(start.momentum))
    blocks = mg.zeros((MAX_DOUBLINGS, len(start.momentum)))
    return mg.while_loop(goes_on, add_a_point, (empty, blocks, blocks))[0]


def nuts_path(log_density: LogDensity, position: mg.Tensor, step_size: mg.Tensor) -> Path:
    """Push the puck at random, and double its path until that turns back. The path's `pick` is the next draw."""
    start = Point(position, mg.random.normal(position.shape), *mg.value_and_grad(log_density)(position))

    def goes_on(path: Path) -> mg.Tensor:
        return (path.steps < 2**MAX_DOUBLINGS - 1) & ~path.has_turned & ~path.has_diverged

    def double(path: Path) -> Path:
        goes_forward = mg.random.uniform() < 0.5
        end = choose(goes_forward, path.last, path.first)
        new = extension(log_density, end, mg.where(goes_forward, step_size, -step_size), path.steps + 1, start.energy())
        first = choose(goes_forward, path.first, new.last)
        last = choose(goes_forward, new.last, path.last)
        momentum_sum = path.momentum_sum + new.momentum_sum
        # The new half is favoured over the old one, since it lies further from the start. But it must be complete.
        takes_new = ~new.has_turned & ~new.has_diverged & happens(new.log_weight - path.log_weight)
        return Path(
            first,
            last,
            pick=mg.where(takes_new, new.pick, path.pick),
            log_weight=mg.logaddexp(path.log_weight, new.log_weight),
            momentum_sum=momentum_sum,
            steps=path.steps + new.steps,
            acceptance_sum=path.acceptance_sum + new.acceptance_sum,
            has_turned=new.has_turned | turns_back(momentum_sum, first.momentum, last.momentum),
            has_diverged=new.has_diverged,
        )

    return mg.while_loop(goes_on, double, path_at(start))


class Draws(NamedTuple):
    """What a chain records. Each field has a row for each draw, and under `mg.vmap` first an axis for the chains."""

    positions: mg.Tensor
    log_step_sizes: mg.Tensor
    steps: mg.Tensor
    has_diverged: mg.Tensor


def run_chain(
    log_density: LogDensity, draws: int, start: mg.Tensor, log_step_size: mg.Tensor, scales: mg.Tensor, tuning: float
) -> Draws:
    """Draw from one chain. The step size is tuned at the rate `tuning`, which must be 0 for draws that are kept."""

    def scaled_log_density(position: mg.Tensor) -> mg.Tensor:
        # The puck moves in units of `scales`, so that one step size suits all the parameters.
        return log_density(position * scales)

    def draw(carry: tuple[mg.Tensor, mg.Tensor], count: mg.Tensor) -> tuple[tuple[mg.Tensor, mg.Tensor], Draws]:
        position, log_step_size = carry
        path = nuts_path(scaled_log_density, position, log_step_size.exp())
        # The steps grow if they are accepted more often than the target, and otherwise shrink, by less and less.
        surplus = path.acceptance_sum / path.steps - TARGET_ACCEPTANCE
        log_step_size = log_step_size + tuning * surplus / count**0.6
        return (path.pick, log_step_size), Draws(path.pick * scales, log_step_size, path.steps, path.has_diverged)

    return mg.scan(draw, (start / scales, log_step_size), mg.arange(1, draws + 1))[1]


@mg.nan_on_failure()
def sample(log_density: LogDensity, starts: mg.Tensor, draws: int) -> Draws:
    """Warm up a chain from each row of `starts`, and then return its draws."""
    run_chains = mg.jit(mg.vmap(run_chain, in_axes=(None, None, 0, 0, None, None)))

    def second_half(x: mg.Tensor) -> mg.Tensor:
        return x[:, draws // 2 :]

    # The first round finds the posterior, and measures how wide it is in each parameter.
    log_step_sizes = mg.zeros(len(starts))
    warm = run_chains(log_density, draws, starts, log_step_sizes, mg.ones_like(starts[0]), 2.0)
    scales = second_half(warm.positions).std((0, 1))
    # The second round tunes the step size for those scales.
    warm = run_chains(log_density, draws, warm.positions[:, -1], log_step_sizes, scales, 2.0)
    log_step_sizes = second_half(warm.log_step_sizes).mean(1)
    return run_chains(log_density, draws, warm.positions[:, -1], log_step_sizes, scales, 0.0)


def r_hat(positions: mg.Tensor) -> mg.Tensor:
    """Return R-hat for each parameter: the spread of all the draws, divided by the spread within half a chain.

    It is near 1 if the chains agree with each other and do not drift. Above about 1.01, do not trust the draws.
    """
    length = positions.shape[1] // 2
    halves = mg.concatenate([positions[:, :length], positions[:, -length:]])
    within = halves.var(1, ddof=1).mean(0)
    between = halves.mean(1).var(0, ddof=1)
    return mg.sqrt((length - 1) / length + between / within)


# The model

mg.set_default_dtype("float64")  # a covariance matrix that is nearly singular needs more digits than float32 has
mg.seed(args.seed)
NAMES = ["height", "length", "noise"]
times = mg.sort(mg.random.uniform(args.points, high=10))
measured = times.sin() + 0.1 * times + mg.random.normal(args.points, std=0.2)


def curve_covariance(height: mg.Tensor, length: mg.Tensor, a: mg.Tensor, b: mg.Tensor) -> mg.Tensor:
    """Return the covariance of the curve at each of the times `a` with the curve at each of the times `b`."""
    return height**2 * mg.exp(-(((a[:, None] - b) / length) ** 2) / 2)


def data_covariance(logs: mg.Tensor) -> mg.Tensor:
    """Return the covariance of the measurements. The sampler moves the parameters' logarithms, which have no limits."""
    height, length, noise = logs.exp()
    return curve_covariance(height, length, times, times) + noise**2 * mg.eye(len(times))


def log_posterior(logs: mg.Tensor) -> mg.Tensor:
    """Return the logarithm of the prior times the likelihood, which is the posterior's up to a constant."""
    log_prior = Normal(0, 1).log_prob(logs).sum()
    return log_prior + MultivariateNormal(mg.zeros_like(times), data_covariance(logs)).log_prob(measured)


def likeliest_curve(logs: mg.Tensor, new_times: mg.Tensor) -> mg.Tensor:
    """Return the mean of the curve at `new_times`, given the measurements and one draw of the parameters."""
    height, length, _ = logs.exp()
    return curve_covariance(height, length, new_times, times) @ mg.linalg.solve(data_covariance(logs), measured)


print(f"Compiling, and then running {args.chains} chains...")
started = time.perf_counter()
result = sample(log_posterior, mg.random.uniform((args.chains, len(NAMES)), low=-2, high=2), args.draws)
print(f"That took {time.perf_counter() - started:.1f} s")
print(f"A draw took {result.steps.mean():.1f} steps, and {result.has_diverged.sum().item()} draws diverged")
pooled = result.positions.reshape(-1, len(NAMES))

# Draw the curves of 40 draws, and each chain's history and histogram of the length.
figure = Figure(figsize=(10, 3.2), layout="constrained")
fit, history, histogram = figure.subplots(1, 3)
grid = mg.linspace(0, 10, 200)
curves = mg.vmap(likeliest_curve, in_axes=(0, None))(mg.random.choice(pooled, 40), grid)
fit.plot(grid, curves.T, color="tab:blue", linewidth=0.5, alpha=0.3)
fit.plot(times, measured, "k.")
fit.set(title="The likeliest curve, for 40 draws", xlabel="time", ylabel="value")
lengths = result.positions[:, :, 1].exp().numpy()
history.plot(lengths.T, linewidth=0.3)
history.set(title="The chains", xlabel="draw", ylabel="length")
histogram.hist(list(lengths), bins=30, histtype="step")
histogram.set(title="Each chain's posterior", xlabel="length", ylabel="draws")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\n{'':8}{'median':>8}{'5%':>8}{'95%':>8}{'R-hat':>8}")
quantiles = np.quantile(pooled.exp().numpy(), [0.5, 0.05, 0.95], axis=0)
for name, row, agreement in zip(NAMES, quantiles.T, r_hat(result.positions).tolist()):
    print(f"{name:8}" + "".join(f"{number:8.3f}" for number in (*row, agreement)))

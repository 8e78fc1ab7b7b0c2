"""Learn to balance a pole on a cart by trial and error, with the simulator compiled too. Needs matplotlib.

This example teaches reinforcement learning by the REINFORCE method, and loops with `mg.scan`. At each tick of the
simulator, a small network, the policy, gives the probability of pushing the cart right rather than left. No label says
which push is correct. Instead, the policy plays a batch of episodes, and earns a reward for each tick that it survives.
A push is then made likelier if more reward followed it than usual, and less likely if less did.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=50, help="updates of the policy")
parser.add_argument("--episodes", type=int, default=64, help="episodes played side by side for one update")
parser.add_argument("--lr", type=float, default=0.03, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the starts and the pushes")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="cartpole.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.lr > 0 and args.episodes > 1):
    parser.error("--steps and --lr must be above 0, and --episodes above 1, since episodes are compared")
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

# The usual CartPole problem, in SI units.
GRAVITY = 9.8
CART_MASS, POLE_MASS = 1.0, 0.1
HALF_POLE = 0.5  # half the length of the pole
FORCE = 10.0  # the strength of a push
DT = 0.02  # the duration of a tick
# An episode is lost once the cart's position or the pole's angle is past its limit.
MAX_X, MAX_ANGLE = 2.4, math.radians(12)
TICKS = 500  # the length of a whole episode
DISCOUNT = 0.99  # a reward is multiplied by this for each tick that it lies in the future
TRIALS = 1000  # the number of episodes in the final test


def simulate(state: mg.Tensor, pushes_right: mg.Tensor) -> mg.Tensor:
    """Return the states one tick later, by Euler's method. The cart is always pushed, either left or right.

    `state` has a row for each episode: the cart's position and velocity, and the pole's angle and angular velocity.
    """
    _position, velocity, angle, spin = state.T
    sin, cos = angle.sin(), angle.cos()
    mass = CART_MASS + POLE_MASS
    # `drive` is the acceleration that the push and the pole's centrifugal force give to the whole mass.
    drive = (mg.where(pushes_right, FORCE, -FORCE) + POLE_MASS * HALF_POLE * spin**2 * sin) / mass
    spin_rate = (GRAVITY * sin - cos * drive) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / mass))
    acceleration = drive - POLE_MASS * HALF_POLE * spin_rate * cos / mass
    return state + DT * mg.stack([velocity, acceleration, spin, spin_rate], axis=1)


mg.seed(args.seed)
net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).to(args.device)
opt = optim.AdamConfig().init()
schedule = optim.schedules.cosine(args.lr, args.steps)
# The typical size of each part of the state. Dividing by these gives the net inputs of about 1.
typical = mg.tensor([1.0, 1.0, 0.1, 0.5], device=args.device)


def policy(state: mg.Tensor) -> mg.Tensor:
    """Return the log odds of pushing to the right in each state."""
    return net(state / typical)[..., 0]


@mg.jit
def play(episodes: int) -> tuple[mg.Tensor, mg.Tensor, mg.Tensor]:
    """Play episodes side by side, from random starts.

    Return the states, the pushes, and whether each episode was still going. Their first two axes are (tick, episode).
    """

    def tick(state: mg.Tensor, _: None) -> tuple[mg.Tensor, tuple[mg.Tensor, ...]]:
        """Play one tick. mg.scan passes the first result to the next iteration, and stacks the second."""
        is_on = (state[:, 0].abs() <= MAX_X) & (state[:, 2].abs() <= MAX_ANGLE)
        pushes_right = mg.random.uniform(episodes, device=args.device) < mg.sigmoid(policy(state))
        # Compiled shapes are fixed, so a lost episode stays in the batch. Its state is frozen, so it stays lost.
        return mg.where(is_on[:, None], simulate(state, pushes_right), state), (state, pushes_right, is_on)

    starts = mg.random.uniform((episodes, 4), low=-0.05, high=0.05, device=args.device)
    # The policy learns from what happened, not from the simulator's derivatives, so none are needed.
    with mg.no_grad():
        return mg.scan(tick, starts, length=TICKS)[1]


def look_back(later: mg.Tensor, reward: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """Compute a tick's return: its own reward, plus the discounted return `later` of the next tick."""
    total = reward + DISCOUNT * later
    return total, total


@mg.jit
def step() -> mg.Tensor:
    """Play a batch of episodes, update the policy by REINFORCE, and return the mean length of the episodes."""
    states, pushes, is_on = play(args.episodes)
    on = is_on.astype("float32")
    # The reward is lower near the ends of the track, so that a slow drift is penalised long before it loses.
    rewards = on * (1 - (states[..., 0] / MAX_X) ** 2)
    _, returns = mg.scan(look_back, mg.zeros_like(rewards[0]), rewards, reverse=True)
    # A push's advantage is its return, less the mean return of the episodes that were still going at that tick.
    usual = returns.sum(axis=1, keepdims=True) / mg.maximum(on.sum(axis=1, keepdims=True), 1)
    advantages = on * (returns - usual)
    # The surprise is minus the log probability of the push that was made. Minimising advantage times surprise makes
    # good pushes likelier, and bad pushes less likely.
    surprise = F.binary_cross_entropy_with_logits(policy(states), pushes.astype("float32"), reduction="none")
    # Dividing by the norm of the advantages keeps the scale of the loss the same early and late in training.
    loss = (advantages * surprise).sum() / (advantages.square().sum().sqrt() + 1e-8)
    opt.step(schedule, net, loss.backward())
    return on.sum(axis=0).mean()


history = [step().item() for _ in trange(args.steps, desc="training", unit="step")]
states, _, is_on = (x.numpy() for x in play(TRIALS))
lengths = is_on.sum(axis=0)

# Draw the results.
figure = Figure(figsize=(10, 3.2), layout="constrained")
curve, carts, poles = figure.subplots(1, 3)
curve.plot(history)
curve.set(title="Mean length of an episode", xlabel="step", ylabel="ticks")
for axes, values, limit, name, unit in [
    (carts, states[..., 0], MAX_X, "cart", "metres"),
    (poles, np.degrees(states[..., 2]), math.degrees(MAX_ANGLE), "pole", "degrees"),
]:
    axes.plot(DT * np.arange(TICKS), values[:, :5], linewidth=0.8)
    axes.hlines([-limit, limit], 0, DT * TICKS, color="0.5", linestyle="--")
    axes.set(title=f"The {name}, from five fresh starts", xlabel="seconds", ylabel=unit)
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nFrom {TRIALS} fresh starts, an episode lasts {lengths.mean():.1f} of {TICKS} ticks")
print(f"Balanced to the end: {(lengths == TICKS).mean():.1%}")

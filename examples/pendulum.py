"""Learn to swing a pendulum upright, with the whole training run in one compiled call. Needs matplotlib.

This example teaches reinforcement learning by soft actor-critic (Haarnoja and others, 2018). The motor is too weak to
lift the pendulum, so the pendulum has to swing back and forth first. A net called the actor chooses the torque, with
some noise. Two more nets, the critics, learn to predict how much reward will follow a torque in a state. The actor
learns to choose what the critics rate highly, and earns a bonus for staying random, which keeps it exploring.

Every tick of the simulator is stored in a replay buffer, and is followed by one update of all the nets on a random
batch from that buffer. The simulator, the buffer and the optimizers are all inside `mg.scan`, so no Python runs
between the first tick and the last.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--episodes", type=int, default=50, help="episodes of 200 ticks, with one update at each tick")
parser.add_argument("--batch-size", type=int, default=100, help="stored ticks for one update")
parser.add_argument("--width", type=int, default=64, help="units in each hidden layer")
parser.add_argument("--lr", type=float, default=0.002, help="learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the starts and the noise")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--report", action="store_true", help="print where the time goes")
parser.add_argument("--out", default="pendulum.png", help="where the picture goes")
args = parser.parse_args()
if not (args.episodes > 0 and args.batch_size > 0 and args.width > 0 and args.lr > 0):
    parser.error("--episodes, --batch-size, --width and --lr must be above 0")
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

# The usual Pendulum problem, in SI units. The pendulum is a rod of 1 kg and 1 m, and its angle is 0 when it is upright.
GRAVITY = 10.0
MAX_TORQUE = 2.0
MAX_SPIN = 8.0  # the limit on the angular velocity
DT = 0.05  # the duration of a tick
TICKS = 200  # the length of an episode
DISCOUNT = 0.98  # a reward is multiplied by this for each tick that it lies in the future
TARGET_ENTROPY = -1.0  # how random the actor should stay
TRIALS = 1000  # the number of episodes in the final test


def random_starts(episodes: int) -> mg.Tensor:
    """Return a state for each episode: a row with any angle, and a small angular velocity."""
    return mg.random.uniform((episodes, 2), low=-1, high=1, device=args.device) * start_limits


def from_upright(angle: mg.Tensor) -> mg.Tensor:
    """Return the same angle between -pi and pi."""
    return (angle + math.pi) % (2 * math.pi) - math.pi


def simulate(state: mg.Tensor, action: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """Return the states one tick later, and the rewards. An action is a share of the motor's torque, from -1 to 1."""
    angle, spin = state[:, :1], state[:, 1:]
    torque = MAX_TORQUE * action
    reward = -(from_upright(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)
    spin = mg.clip(spin + DT * (1.5 * GRAVITY * angle.sin() + 3 * torque), -MAX_SPIN, MAX_SPIN)
    return mg.concatenate([angle + DT * spin, spin], axis=1), reward


def observe(state: mg.Tensor) -> mg.Tensor:
    """Return what the nets see of each state. Unlike the angle, its cosine and sine are the same after a full turn."""
    angle, spin = state[:, :1], state[:, 1:]
    return mg.concatenate([angle.cos(), angle.sin(), spin / 4], axis=1)


def small_net(inputs: int, outputs: int) -> nn.Module:
    width = args.width
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Actor(nn.Module):
    """Draws an action from a normal distribution that depends on the observation, and squashes it with tanh."""

    def __init__(self) -> None:
        super().__init__()
        self.net = small_net(3, 2)

    def forward(self, seen: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """Return an action for each observation, and the log of that action's probability density."""
        out = self.net(seen)
        mean, log_std = out[:, :1], mg.clip(out[:, 1:], -5, 2)
        # The noise is drawn apart from the mean and the spread, so that gradients can reach both through the action.
        noise = mg.random.normal(mean.shape, device=args.device)
        action = mg.tanh(mean + log_std.exp() * noise)
        log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        # Squashing divides the density by the slope of tanh.
        return action, log_normal - mg.log(1 - action**2 + 1e-6)

    def best_action(self, seen: mg.Tensor) -> mg.Tensor:
        """Return the actions with no noise."""
        return mg.tanh(self.net(seen)[:, :1])


class Critics(nn.Module):
    """Two estimates of the discounted reward that follows an action.

    The actor seeks out whatever a critic overrates. Trusting the lower of two estimates guards against that.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = small_net(4, 1), small_net(4, 1)

    def forward(self, seen: mg.Tensor, action: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        both = mg.concatenate([seen, action], axis=1)
        return self.first(both), self.second(both)


mg.seed(args.seed)
actor, critics = Actor().to(args.device), Critics().to(args.device)
# The critics learn from the predictions of a copy that follows them slowly. Their own would be a moving target.
slow_critics = optim.ExponentialMovingAverage(critics, decay=0.99)
# The temperature is the weight of the bonus for randomness. Learning its log keeps it positive.
log_temperature = mg.zeros((), device=args.device, requires_grad=True)
actor_opt, critics_opt, temperature_opt = (optim.AdamConfig().init() for _ in range(3))
start_limits = mg.tensor([math.pi, 1.0], device=args.device)
# The replay buffer has a row for each tick: the observation, the action, the reward and the next observation.
replay = mg.zeros((args.episodes * TICKS, 3 + 1 + 1 + 3), device=args.device)


def learn(batch: mg.Tensor) -> None:
    """Update the critics, the actor and the temperature once, from some rows of the replay buffer."""
    seen, action, reward, seen_next = batch[:, :3], batch[:, 3:4], batch[:, 4:5], batch[:, 5:]
    temperature = log_temperature.detach().exp()

    # An action is worth its reward, plus the discounted worth of the next action, which includes that action's bonus.
    with mg.no_grad():
        next_action, log_density = actor(seen_next)
        next_worth = mg.minimum(*slow_critics.model(seen_next, next_action)) - temperature * log_density
        target = reward + DISCOUNT * next_worth
    first, second = critics(seen, action)
    critics_loss = F.mse_loss(first, target) + F.mse_loss(second, target)
    critics_opt.step(args.lr, critics, critics_loss.backward())
    slow_critics.update(critics)

    # The actor follows the gradient of the critics' estimate with respect to the action.
    new_action, log_density = actor(seen)
    actor_loss = (temperature * log_density - mg.minimum(*critics(seen, new_action))).mean()
    actor_opt.step(args.lr, actor, actor_loss.backward())

    # The temperature falls while the actor is more random than the target, and rises while it is less so.
    entropy = -log_density.detach().mean()
    temperature_loss = log_temperature * (entropy - TARGET_ENTROPY)
    temperature_opt.step(args.lr, [log_temperature], temperature_loss.backward())


def tick(state: mg.Tensor, row: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """Act once, store the outcome in this row of the replay buffer, and learn. Return the next state and the reward."""
    with mg.no_grad():
        action, _ = actor(observe(state))
    next_state, reward = simulate(state, action)
    replay[row] = mg.concatenate([observe(state), action, reward, observe(next_state)], axis=1)[0]
    # Only the rows up to this one have been filled.
    chosen = mg.random.integers(0, 2**31, args.batch_size, device=args.device) % (row + 1)
    learn(replay[chosen])
    return next_state, reward


@mg.jit
def train() -> mg.Tensor:
    """Play all the episodes, learning all the while, and return the total reward of each."""

    def episode(_: None, rows: mg.Tensor) -> tuple[None, mg.Tensor]:
        _, rewards = mg.scan(tick, random_starts(1), rows)
        return None, rewards.sum()

    all_rows = mg.arange(len(replay), device=args.device).reshape(args.episodes, TICKS)
    return mg.scan(episode, None, all_rows)[1]


@mg.jit
@mg.no_grad()
def play(episodes: int) -> tuple[mg.Tensor, mg.Tensor, mg.Tensor]:
    """Play episodes side by side, with no noise. Return the angles, actions and rewards, by tick and by episode."""

    def best_tick(state: mg.Tensor, _: None) -> tuple[mg.Tensor, tuple[mg.Tensor, ...]]:
        action = actor.best_action(observe(state))
        next_state, reward = simulate(state, action)
        return next_state, (from_upright(state[:, 0]), action[:, 0], reward[:, 0])

    return mg.scan(best_tick, random_starts(episodes), length=TICKS)[1]


print(f"Compiling, and then training for {len(replay):,} ticks...")
started = time.perf_counter()
history = train().numpy()
print(f"That took {time.perf_counter() - started:.1f} s")
if args.report:
    print(train.report())
angles, actions, rewards = (x.numpy() for x in play(TRIALS))
degrees = np.degrees(angles)
stays_up = (abs(degrees[TICKS // 2 :]) < 20).all(axis=0)

# Draw the results, with the four trials that start nearest to the bottom.
figure = Figure(figsize=(10, 3.2), layout="constrained")
curve, swings, torques = figure.subplots(1, 3)
curve.plot(np.arange(1, args.episodes + 1), history)
curve.set(title="Reward during training", xlabel="episode", ylabel="total reward")
lowest = np.argsort(-abs(degrees[0]))[:4]
seconds = DT * np.arange(TICKS // 2)
swings.plot(seconds, np.cos(angles[: TICKS // 2, lowest]), linewidth=0.8)
swings.set(title="The tip's height, from four low starts", xlabel="seconds", ylabel="metres")
torques.plot(seconds, MAX_TORQUE * actions[: TICKS // 2, lowest], linewidth=0.8)
torques.set(title="Torque", xlabel="seconds", ylabel="newton metres")
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nFrom {TRIALS} fresh starts, an episode earns {rewards.sum(axis=0).mean():.1f}")
print(f"Upright all through the second half: {stays_up.mean():.1%}")

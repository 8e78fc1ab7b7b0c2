"""Train a 784-256-128-10 network on Fashion-MNIST: 60,000 pictures of ten kinds of clothes.

This example teaches how to train on a full-sized data set, with a learning-rate schedule of your own. A schedule is any
function from the number of the step to a rate, and `opt.step` accepts it in place of a number. The network flattens
each picture of 28 by 28 pixels, and passes it through three fully connected layers. Each epoch is timed, so --no-jit
shows how much compiling gains.

The pictures come from Debian's package dataset-fashion-mnist, or from the folder that --data names.
"""

import argparse
import math
import time

from tqdm import tqdm

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--data", help="a folder with the four IDX files, if Debian's package is not installed")
parser.add_argument("--epochs", type=int, default=10, help="passes over the training set")
parser.add_argument("--batch-size", type=int, default=128, help="pictures in one step")
parser.add_argument("--lr", type=float, default=2e-3, help="the first step's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the shuffling")
parser.add_argument("--no-jit", action="store_true", help="run eagerly, op by op, instead of compiling")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))

mg.seed(args.seed)
try:
    (x_train, y_train), (x_test, y_test) = mg.data.fashion_mnist(args.data)
    loader = mg.data.DataLoader(x_train, y_train, batch_size=args.batch_size, shuffle=True, device=args.device)
except (OSError, ValueError) as error:
    raise SystemExit(error) from None
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
model.to(args.device)
opt = optim.AdamWConfig().init()


def cosine_rate(step: int) -> float:
    """Return the learning rate for a step. It falls from --lr to 0 along half a cosine wave."""
    return args.lr * (1 + math.cos(math.pi * step / (args.epochs * len(loader)))) / 2


def eager_step(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    """Take one training step on a batch, and return its loss."""
    loss = F.cross_entropy(model(x), y)
    opt.step(cosine_rate, model, loss.backward())
    return loss


step = mg.jit(eager_step)

for epoch in range(1, args.epochs + 1):
    start = time.perf_counter()
    if args.no_jit:
        losses = [eager_step(x, y).item() for x, y in tqdm(loader, desc=f"epoch {epoch}", unit="step", leave=False)]
    else:
        # for_each runs the same loop as above, but in C, without returning to Python between batches.
        losses = step.for_each(loader).tolist()
    seconds = time.perf_counter() - start
    with mg.no_grad():
        accuracy = (model(mg.tensor(x_test, device=args.device)).argmax(axis=1) == y_test).mean()
    print(f"epoch {epoch:2}: loss {sum(losses) / len(losses):.4f}, test accuracy {accuracy:.2%}, {seconds:.2f} s")

print(f"Test accuracy: {accuracy:.2%}")

"""Train a 784-256-128-10 network on Fashion-MNIST: 60,000 pictures of ten kinds of clothes."""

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
parser.add_argument("--seed", type=int, default=0, help="for the weights and the shuffling")
parser.add_argument("--no-jit", action="store_true", help="run op by op, instead of as one compiled step")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")
try:
    mg.zeros((), device=args.device)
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
    return args.lr * (1 + math.cos(math.pi * step / (args.epochs * len(loader)))) / 2


def plain_step(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    loss = F.cross_entropy(model(x), y)
    opt.step(cosine_rate, model, loss.backward())
    return loss


step = mg.jit(plain_step)

for epoch in range(1, args.epochs + 1):
    start = time.perf_counter()
    if args.no_jit:
        losses = [plain_step(x, y).item() for x, y in tqdm(loader, desc=f"epoch {epoch}", unit="step", leave=False)]
    else:
        losses = step.for_each(loader).tolist()  # the same loop, but C goes from batch to batch by itself
    seconds = time.perf_counter() - start
    with mg.no_grad():
        accuracy = (model(mg.tensor(x_test, device=args.device)).argmax(axis=1) == y_test).mean()
    print(f"epoch {epoch:2}: loss {sum(losses) / len(losses):.4f}, test accuracy {accuracy:.2%}, {seconds:.2f} s")

print(f"Test accuracy: {accuracy:.2%}")

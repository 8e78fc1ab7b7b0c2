"""Learn the digits in several processes. Start it with: mpiexec -n 2 python examples/distributed.py

This example teaches data parallelism with MPI. Every process runs this same program, and is known by its number, or
rank. Each rank holds a copy of the model, and computes the gradients for its own share of each batch. `all_reduce` then
gives every rank the average of those gradients, so that all take the same step and their copies stay equal.
"""

import argparse
import os

from tqdm import trange

import minigrad as mg
from minigrad import nn, optim, parallel
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--device", default="cpu", help="'cuda' gives each process on a machine its own GPU")
parser.add_argument("--epochs", type=int, default=30, help="passes over the training set")
parser.add_argument("--batch-size", type=int, default=128, help="rows in a step, on all ranks together")
parser.add_argument("--lr", type=float, default=1e-2, help="the first epoch's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the dropout and the shuffling")
parser.add_argument("--checkpoint", help="a file to save after each epoch, and to resume from if it exists")
parser.add_argument("--no-jit", action="store_true", help="run eagerly, op by op, instead of compiling")
args = parser.parse_args()

# `world` stands for all the processes. `local_rank` numbers the processes on one machine.
world = parallel.World()
device = f"cuda:{world.local_rank}" if args.device == "cuda" else args.device

mg.seed(args.seed)
(x_train, y_train), (x_test, y_test) = mg.data.digits()
loader = world.shard(mg.data.DataLoader(x_train, y_train, batch_size=args.batch_size, shuffle=True, device=device))
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)).to(device)
opt = optim.AdamWConfig().init()
# Start every rank from the same weights.
world.broadcast(model)
if args.checkpoint and os.path.exists(args.checkpoint):
    world.load_checkpoint(args.checkpoint, model=model, optimizer=opt, loader=loader)


def eager_gradients(x: mg.Tensor, y: mg.Tensor) -> tuple[mg.Tensor, mg.Gradients]:
    """Return the loss and the gradients for this rank's rows of the batch."""
    loss = F.cross_entropy(model(x), y)
    return loss, loss.backward()


def eager_update(lr: float, grads: mg.Gradients) -> None:
    opt.step(lr, model, grads)


# The ranks exchange gradients between the two halves of a step, so each half is compiled separately.
gradients = eager_gradients if args.no_jit else mg.jit(eager_gradients)
update = eager_update if args.no_jit else mg.jit(eager_update)

# Only rank 0 shows a progress bar. It is drawn in ASCII, because some MPI launchers stop at any other character.
progress = trange(loader.epoch, args.epochs, desc="training", unit="epoch", ascii=True, disable=world.rank > 0)
for epoch in progress:
    for x, y in loader:
        loss, grads = gradients(x, y)
        # The ranks may have different numbers of rows, so the average is weighted by those numbers.
        averaged = world.all_reduce(model, grads, weight=len(x))
        update(args.lr * (1 - epoch / args.epochs), averaged)
    progress.set_postfix(loss=f"{world.mean(loss, weight=len(x)):.4f}", refresh=False)
    if args.checkpoint:
        world.save_checkpoint(args.checkpoint, model=model, optimizer=opt, loader=loader)

if world.rank == 0:
    with mg.no_grad():
        guesses = model.eval()(mg.tensor(x_test, device=device)).argmax(axis=1).numpy()
    print(f"Test accuracy: {(guesses == y_test).mean():.2%}")

"""Learn the digits on several devices at once. Numbered CPUs count as devices, so this runs on any laptop.

This example teaches data parallelism within one process. `parallel.Replicas` keeps a copy of the model, called a
replica, on each device. `replicas.run` splits a batch between the devices, and each computes the gradients for its own
rows. The optimizer then combines those gradients, and takes one step for the whole batch. See distributed.py for the
same idea with several processes.
"""

import argparse

from tqdm import trange

import minigrad as mg
from minigrad import nn, optim, parallel
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--devices", nargs="+", default=["cpu:0", "cpu:1"], help="such as cuda:0 cuda:1")
parser.add_argument("--epochs", type=int, default=30, help="passes over the training set")
parser.add_argument("--batch-size", type=int, default=128, help="rows in a step, on all devices together")
parser.add_argument("--lr", type=float, default=1e-2, help="the first epoch's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the dropout and the shuffling")
parser.add_argument("--no-jit", action="store_true", help="run eagerly, op by op, instead of compiling")
args = parser.parse_args()

mg.seed(args.seed)
(x_train, y_train), (x_test, y_test) = mg.data.digits()
loader = mg.data.DataLoader(x_train, y_train, batch_size=args.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)).to(args.devices[0])
opt = optim.AdamWConfig().init()
replicas = parallel.Replicas(model, args.devices)


def eager_gradients(replica: nn.Module, x: mg.Tensor, y: mg.Tensor) -> tuple[mg.Tensor, mg.Gradients]:
    """Return the loss and the gradients for one device's rows of the batch."""
    loss = F.cross_entropy(replica(x), y)
    return loss, loss.backward()


gradients = eager_gradients if args.no_jit else mg.jit(eager_gradients)

progress = trange(args.epochs, desc=f"training on {', '.join(args.devices)}", unit="epoch")
for epoch in progress:
    total = 0.0
    for x, y in loader:
        # `grads` is a MultiGradientsParams, which holds every device's gradients. opt.step accepts it like any other.
        loss, grads = replicas.run(gradients, x, y)
        opt.step(args.lr * (1 - epoch / args.epochs), model, grads)
        total += loss.item() * len(x)
    progress.set_postfix(loss=f"{total / len(x_train):.4f}", refresh=False)

model.eval()
with mg.no_grad():
    guesses = replicas.run(lambda replica, x: replica(x).argmax(axis=1), x_test).numpy()
print(f"Test accuracy: {(guesses == y_test).mean():.2%}")

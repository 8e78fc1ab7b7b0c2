"""Teach a small network to read handwritten digits. The data is bundled, so this runs offline.

This example teaches how to train a classifier on mini-batches, and how to compile the training step with `mg.jit`. Each
picture is 8 by 8 pixels. The network turns those 64 numbers into a score for each of the ten digits, and AdamW
minimises the cross-entropy between the scores and the labels. Use --no-jit to compare the speed of eager mode, in which
each op runs as soon as Python reaches it, and --source to read the C that the compiler writes.
"""

import argparse

from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--epochs", type=int, default=150, help="passes over the training set")
parser.add_argument("--lr", type=float, default=3e-3, help="the first epoch's learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights, the dropout and the shuffling")
parser.add_argument("--no-jit", action="store_true", help="run eagerly, op by op, instead of compiling")
parser.add_argument("--source", action="store_true", help="print the generated C instead of training")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))

mg.seed(args.seed)
(x_train, y_train), (x_test, y_test) = mg.data.digits()
loader = mg.data.DataLoader(x_train, y_train, batch_size=64, shuffle=True, device=args.device)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)).to(args.device)
opt = optim.AdamWConfig().init()


def eager_step(x: mg.Tensor, y: mg.Tensor, lr: float) -> mg.Tensor:
    """Take one training step on a batch, and return its loss."""
    loss = F.cross_entropy(model(x), y)
    opt.step(lr, model, loss.backward())
    return loss


# The same step, with its forward pass, backward pass and update compiled together.
step = mg.jit(eager_step)
if args.source:
    print(step.source(*next(iter(loader)), args.lr))
    raise SystemExit

progress = trange(args.epochs, desc="training", unit="epoch")
for epoch in progress:
    # The learning rate falls linearly towards 0.
    lr = args.lr * (1 - epoch / args.epochs)
    if args.no_jit:
        losses = [eager_step(x, y, lr).item() for x, y in loader]
    else:
        # for_each runs the same loop as above, but in C, without returning to Python between batches.
        losses = step.for_each(loader, lr).tolist()
    progress.set_postfix(loss=f"{sum(losses) / len(losses):.4f}", refresh=False)

with mg.no_grad():
    # eval() turns the dropout off. The guess is the digit with the highest score.
    guesses = model.eval()(x_test).argmax(axis=1).numpy()

# Print four test digits, which the network has never seen, with its guesses.
shown = x_test[:4].reshape(-1, 8, 8)
for row in range(8):
    print("   ".join("".join(" .+#"[round(3 * pixel)] * 2 for pixel in image[row]) for image in shown))
print("   ".join(f"reads {guess}, is {label}".center(16) for guess, label in zip(guesses, y_test[: len(shown)])))
print(f"Test accuracy: {(guesses == y_test).mean():.2%}")

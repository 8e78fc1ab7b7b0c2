"""Train a convolutional network on Fashion-MNIST, and draw its guesses and its first filters. Needs matplotlib.

This example teaches convolution, pooling and batch normalisation, and why a model has a training mode and an evaluation
mode. A convolution slides small learned filters over the picture, so a pattern is found wherever it lies. Two blocks
shrink each picture from 28 by 28 pixels to 32 channels of 7 by 7, and two linear layers turn those into ten scores.
Batch norm uses the statistics of the batch in training, and their running averages in evaluation.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--data", help="a folder with the four IDX files, if Debian's package is not installed")
parser.add_argument("--epochs", type=int, default=3, help="passes over the training set")
parser.add_argument("--batch-size", type=int, default=100, help="pictures in one step")
parser.add_argument("--lr", type=float, default=5e-3, help="the highest learning rate")
parser.add_argument("--limit", type=int, default=60_000, help="use at most this many pictures, to train and to test")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weights and the shuffling")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="cnn.png", help="where the picture goes")
args = parser.parse_args()
if not (args.epochs > 0 and args.lr > 0 and min(args.batch_size, args.limit) > 1):
    parser.error("--epochs and --lr must be above 0, and batch norm needs a --batch-size and --limit above 1")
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

CLASSES = ["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]

mg.seed(args.seed)
try:
    (x_train, y_train), (x_test, y_test) = mg.data.fashion_mnist(args.data)
except (OSError, ValueError) as error:
    raise SystemExit(error) from None
# A convolution takes (batch, channels, height, width), and these pictures have one channel.
x_train, y_train = x_train[: args.limit, None], y_train[: args.limit]
x_test, y_test = x_test[: args.limit, None], y_test[: args.limit]
loader = mg.data.DataLoader(x_train, y_train, batch_size=args.batch_size, shuffle=True, device=args.device)
test_loader = mg.data.DataLoader(x_test, batch_size=args.batch_size, device=args.device)


def block(channels_in: int, channels_out: int) -> nn.Module:
    """Return a convolution, pooling, batch norm and ReLU, which together halve the height and width.

    Pooling comes early, so that the layers after it work on a quarter of the numbers.
    """
    # The convolution needs no bias, since batch norm would subtract it again, and adds a bias of its own.
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels_out), nn.ReLU())


head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU())
model = nn.Sequential(block(1, 16), block(16, 32), head, nn.Linear(128, 10)).to(args.device)
opt = optim.AdamWConfig(weight_decay=0.05).init()
steps = args.epochs * len(loader)
# The learning rate warms up over the first tenth of the steps, and then falls along a cosine.
schedule = optim.schedules.warmup(optim.schedules.cosine(args.lr, steps - steps // 10), steps // 10)


@mg.jit
def step(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    loss = F.cross_entropy(model(x), y)
    opt.step(schedule, model, loss.backward())
    return loss


@mg.jit
def guess(x: mg.Tensor) -> mg.Tensor:
    return model(x).argmax(axis=1)


for epoch in range(1, args.epochs + 1):
    model.train()
    # Skip a last batch of only one picture, since batch norm cannot take statistics from it.
    losses = [step(x, y).item() for x, y in tqdm(loader, desc=f"epoch {epoch}", leave=False) if len(x) > 1]
    model.eval()  # batch norm now uses its running averages
    guesses = np.concatenate([guess(x).numpy() for (x,) in test_loader])
    accuracy = (guesses == y_test).mean()
    print(f"epoch {epoch}: loss {np.mean(losses):.4f}, test accuracy {accuracy:.2%}")

# Draw the results.
figure = Figure(figsize=(9, 4.6), layout="constrained")
top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[4, 1])[:, 0]
top.suptitle("Guesses on test pictures; a wrong one is red, with the truth below it")
for axes, image, guessed, label in zip(top.subplots(3, 10).ravel(), x_test, guesses, y_test):
    axes.imshow(image[0], cmap="gray_r")
    title = CLASSES[guessed] if guessed == label else f"{CLASSES[guessed]}\n({CLASSES[label]})"
    axes.set_title(title, fontsize=9, color="black" if guessed == label else "red")
bottom.suptitle("The first layer's filters")
for axes, weights in zip(bottom.subplots(1, 16), model.state_dict()["0.0.weight"].numpy()):
    axes.imshow(weights[0], cmap="RdBu", vmin=-abs(weights).max(), vmax=abs(weights).max())
for axes in figure.axes:
    axes.set_axis_off()
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}\nTest accuracy: {accuracy:.2%}")

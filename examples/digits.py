"""Teach a small network to read handwritten digits. The data is bundled, so this runs offline."""

import argparse

from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--epochs", type=int, default=150, help="passes over the training set")
parser.add_argument("--lr", type=float, default=3e-3, help="the first epoch's learning rate")
parser.add_argument("--seed", type=int, default=0, help="for the weights, the dropout and the shuffling")
parser.add_argument("--no-jit", action="store_true", help="run op by op, instead of as one compiled step")
parser.add_argument("--source", action="store_true", help="print the generated C instead of training")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
args = parser.parse_args()
try:
    mg.zeros((), device=args.device)
except mg.DeviceError as error:
    parser.error(str(error))

mg.seed(args.seed)
(x_train, y_train), (x_test, y_test) = mg.data.digits()
loader = mg.data.DataLoader(x_train, y_train, batch_size=64, shuffle=True, device=args.device)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)).to(args.device)
opt = optim.AdamWConfig().init()


def plain_step(x: mg.Tensor, y: mg.Tensor, lr: float) -> mg.Tensor:
    loss = F.cross_entropy(model(x), y)
    opt.step(lr, model, loss.backward())
    return loss


step = mg.jit(plain_step)
if args.source:
    print(step.source(*next(iter(loader)), args.lr))
    raise SystemExit

progress = trange(args.epochs, desc="training", unit="epoch")
for epoch in progress:
    lr = args.lr * (1 - epoch / args.epochs)
    # for_each is the same loop, but C goes from batch to batch by itself.
    losses = [plain_step(x, y, lr).item() for x, y in loader] if args.no_jit else step.for_each(loader, lr).tolist()
    progress.set_postfix(loss=f"{sum(losses) / len(losses):.4f}", refresh=False)

with mg.no_grad():
    guesses = model.eval()(x_test).argmax(axis=1).numpy()

# Some digits that the network has never seen, and what it makes of them.
shown = x_test[:4].reshape(-1, 8, 8)
for row in range(8):
    print("   ".join("".join(" .+#"[round(3 * pixel)] * 2 for pixel in image[row]) for image in shown))
print("   ".join(f"reads {guess}, is {label}".center(16) for guess, label in zip(guesses, y_test[: len(shown)])))
print(f"Test accuracy: {(guesses == y_test).mean():.2%}")

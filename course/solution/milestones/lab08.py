"""Read digits that lie anywhere on a larger canvas. Run as a program, this also tries a net with no convolutions."""

import numpy as np

from engine.convolution import Conv2d, max_pool2d
from engine.nn import Linear, Module, Sequential, cross_entropy
from engine.optim import AdamWConfig
from engine.tensors import Tensor, no_grad
from milestones.digits import accuracy, batches, x_test, x_train, y_train

EPOCHS = 20
SIDE = 12


def on_canvas(images: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Put each image of 8 by 8 pixels at a random place on an empty canvas."""
    canvas = np.zeros((len(images), 1, SIDE, SIDE))
    for i, (top, left) in enumerate(rng.integers(0, SIDE - 7, (len(images), 2))):
        canvas[i, 0, top : top + 8, left : left + 8] = images[i].reshape(8, 8)
    return Tensor(canvas)


def flatten(x: Tensor) -> Tensor:
    return x.reshape((x.shape[0], -1))


def train(name: str, model: Module, rng: np.random.Generator) -> float:
    optimizer = AdamWConfig().init()
    for epoch in range(EPOCHS):
        lr = 0.02 * (1 - epoch / EPOCHS)
        for x, y in batches(x_train, y_train, 32, rng):
            optimizer.step(lr, model, cross_entropy(model(on_canvas(x, rng)), y).backward())
    with no_grad():
        score = accuracy(model(on_canvas(x_test, rng)).data)
    weights = sum(param.data.size for param in model.parameters())
    print(f"Test accuracy {score:.1%} for {name}, with {weights:,} weights")
    return score


def run(rng: np.random.Generator) -> float:
    model = Sequential(
        Conv2d(1, 12, 3, rng),  # 12 channels of 10 by 10
        lambda x: max_pool2d(x, 2).relu(),  # 12 channels of 5 by 5
        Conv2d(12, 32, 3, rng),  # 32 channels of 3 by 3
        lambda x: max_pool2d(x, 3).relu(),  # 32 channels of 1 by 1
        flatten,
        Linear(32, 10, rng),
    )
    return train("the convolutional net", model, rng)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    train("a plain net", Sequential(flatten, Linear(SIDE * SIDE, 26, rng), Tensor.relu, Linear(26, 10, rng)), rng)
    run(rng)

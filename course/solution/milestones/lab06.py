"""Read the digits with AdamW. Run as a program, this also trains the same net with the other update rules."""

import numpy as np

from engine.nn import Linear, Sequential, cross_entropy
from engine.optim import AdamWConfig, OptimizerConfig, RMSPropConfig, SGDConfig
from engine.tensors import Tensor
from milestones.digits import accuracy, batches, x_test, x_train, y_train

EPOCHS = 50


def train(config: OptimizerConfig, first_lr: float, rng: np.random.Generator) -> float:
    model = Sequential(Linear(64, 256, rng), Tensor.relu, Linear(256, 10, rng))
    optimizer = config.init()
    for epoch in range(EPOCHS):
        lr = first_lr * (1 - epoch / EPOCHS)
        for x, y in batches(x_train, y_train, 64, rng):
            # Noise keeps the net from learning the training images by heart.
            noisy = Tensor(x + 0.15 * rng.normal(size=x.shape))
            optimizer.step(lr, model, cross_entropy(model(noisy), y).backward())
        if epoch == 1:
            early_loss = cross_entropy(model(Tensor(x_train)), y_train)
    score = accuracy(model(Tensor(x_test)).data)
    print(f"{config}\n  loss after two epochs {float(early_loss.data):.2f}, and test accuracy in the end {score:.1%}")
    return score


def run(rng: np.random.Generator) -> float:
    return train(AdamWConfig(), 0.01, rng)


if __name__ == "__main__":
    train(SGDConfig(), 0.1, np.random.default_rng(0))
    train(SGDConfig(momentum=0.9), 0.1, np.random.default_rng(0))
    train(RMSPropConfig(), 0.003, np.random.default_rng(0))
    run(np.random.default_rng(0))

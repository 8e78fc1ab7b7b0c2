"""Read the digits with a hidden layer, the cross-entropy, and gradient descent on small batches."""

import numpy as np

from engine.nn import Linear, Sequential, cross_entropy
from engine.tensors import Tensor
from milestones.digits import accuracy, batches, x_test, x_train, y_train

EPOCHS = 25


def run(rng: np.random.Generator) -> float:
    model = Sequential(Linear(64, 64, rng), Tensor.relu, Linear(64, 10, rng))
    for epoch in range(EPOCHS):
        lr = 0.4 * (1 - epoch / EPOCHS)
        for x, y in batches(x_train, y_train, 32, rng):
            grads = cross_entropy(model(Tensor(x)), y).backward()
            for param in model.parameters():
                param.data = param.data - lr * grads[param].data
        score = accuracy(model(Tensor(x_test)).data)
        if epoch % 5 == 4:
            print(f"epoch {epoch + 1}: test accuracy {score:.1%}")
    return score


if __name__ == "__main__":
    run(np.random.default_rng(0))

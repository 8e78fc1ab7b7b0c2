"""Read the digits with one matrix and one bias, fitted by least squares to targets of 0 and 1."""

import numpy as np

from engine.tensors import Tensor
from milestones.digits import accuracy, x_test, x_train, y_train


def run(rng: np.random.Generator) -> float:
    weight = Tensor(rng.normal(size=(64, 10)) * 0.01, requires_grad=True)
    bias = Tensor(np.zeros(10), requires_grad=True)
    # Gradient descent can take longer steps on pixels whose mean is 0.
    mean = x_train.mean(axis=0)
    x, targets = Tensor(x_train - mean), np.eye(10)[y_train]

    for step in range(1, 201):
        loss = ((x @ weight + bias - targets) ** 2).sum(axis=1).mean()
        grads = loss.backward()
        for param in (weight, bias):
            param.data = param.data - 0.5 * grads[param].data
        if step % 40 == 0:
            print(f"step {step}: loss {float(loss.data):.4f}")

    score = accuracy((Tensor(x_test - mean) @ weight + bias).data)
    print(f"Test accuracy: {score:.1%}")
    return score


if __name__ == "__main__":
    run(np.random.default_rng(0))

"""Train one copy of a model on whole batches, and another on three devices' shards, and compare their weights."""

import copy

import numpy as np

from engine.nn import Linear, Sequential, cross_entropy
from engine.optim import SGDConfig
from engine.parallel import sharded_gradients
from engine.tensors import Tensor
from milestones.digits import accuracy, batches, x_test, x_train, y_train

DEVICES = ["cpu:0", "cpu:1", "cpu:2"]


def run(rng: np.random.Generator) -> float:
    single = Sequential(Linear(64, 32, rng), Tensor.tanh, Linear(32, 10, rng))
    shared = copy.deepcopy(single)
    single_optimizer, shared_optimizer = SGDConfig(momentum=0.9).init(), SGDConfig(momentum=0.9).init()
    for _ in range(5):
        # A batch of 41 does not divide by 3. And each epoch's last batch has 2 images, so one device gets none.
        for x, y in batches(x_train, y_train, 41, rng):
            single_optimizer.step(0.03, single, cross_entropy(single(Tensor(x)), y).backward())
            shared_optimizer.step(0.03, shared, sharded_gradients(shared, cross_entropy, x, y, DEVICES))

    print(f"Test accuracy on one device:    {accuracy(single(Tensor(x_test)).data):.1%}")
    print(f"Test accuracy on three devices: {accuracy(shared(Tensor(x_test)).data):.1%}")
    gap = np.max([np.abs(a.data - b.data).max() for a, b in zip(single.parameters(), shared.parameters())])
    print(f"The largest difference between two weights is {gap:.1e}.")
    return float(gap)


if __name__ == "__main__":
    run(np.random.default_rng(0))

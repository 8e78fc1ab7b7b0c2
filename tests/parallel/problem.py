"""One small regression, which every way of dividing its batch must solve alike."""

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

STEPS, LR = 20, 0.02
CONFIGS = {
    "SGD": optim.SGDConfig(momentum=0.9, weight_decay=0.01),
    "AdamW": optim.AdamWConfig(),
    "RMSProp": optim.RMSPropConfig(),
}
# Eleven rows split evenly neither in two nor in three.
X, Y = np.split(np.random.default_rng(0).normal(size=(11, 6)), [4], axis=1)


def new_model(seed=0):
    mg.seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).astype("float64")


def gradients(model, x, y):
    loss = F.mse_loss(model(x), y)
    return loss, loss.backward()


def weights(model):
    return np.concatenate([param.numpy().ravel() for param in model.parameters()])


def on_one_device(rule, batches=((X, Y),) * STEPS):
    """Return the weights after ordinary training, which every parallel run must match."""
    model, opt = new_model(), CONFIGS[rule].init()
    for x, y in batches:
        opt.step(LR, model, gradients(model, x, y)[1])
    assert np.abs(weights(model) - weights(new_model())).max() > 0.05
    return weights(model)

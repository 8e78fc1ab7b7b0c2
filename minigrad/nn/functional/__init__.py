"""Layers and losses as functions: `from minigrad.nn import functional as F`."""

from minigrad.core.ops.functions import relu, sigmoid, tanh
from minigrad.nn.functional.activations import log_softmax, softmax
from minigrad.nn.functional.dense import dropout, linear
from minigrad.nn.functional.losses import cross_entropy, mse_loss

__all__ = ["cross_entropy", "dropout", "linear", "log_softmax", "mse_loss", "relu", "sigmoid", "softmax", "tanh"]

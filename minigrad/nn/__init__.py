"""Neural-network building blocks, with PyTorch's names, arguments and weight layouts."""

from minigrad.nn import functional
from minigrad.nn.containers import Sequential
from minigrad.nn.layers import Dropout, Flatten, Linear, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from minigrad.nn.module import Module, Parameter

__all__ = [
    "Dropout",
    "Flatten",
    "Linear",
    "LogSoftmax",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
]

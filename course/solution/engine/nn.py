"""Lab 5: modules, their initial weights, and the loss for classification."""

import math
from collections.abc import Callable

import numpy as np

from engine.tensors import Tensor


class Parameter(Tensor):
    """A leaf that a module owns and an optimizer trains."""

    def __init__(self, data: np.ndarray) -> None:
        super().__init__(data, requires_grad=True)


class Module:
    """A layer or a model. A subclass stores its parameters and its layers as attributes, and defines `forward`."""

    forward: Callable[..., Tensor]

    def __call__(self, x: Tensor | np.ndarray) -> Tensor:
        return self.forward(x)

    def parameters(self) -> list[Parameter]:
        return parameters_in(self)


def parameters_in(value: object) -> list[Parameter]:
    """Return the parameters in a value, looking inside modules, lists and tuples to any depth."""
    # BEGIN TASK 5.1
    if isinstance(value, Parameter):
        return [value]
    if isinstance(value, Module):
        return parameters_in(list(vars(value).values()))
    if isinstance(value, (list, tuple)):
        return [parameter for item in value for parameter in parameters_in(item)]
    return []
    # END TASK


def kaiming_normal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return random weights that keep the size of a ReLU net's activations. Axis 0 counts the layer's outputs."""
    # BEGIN TASK 5.2
    fan_in = math.prod(shape[1:])
    return rng.normal(size=shape) * math.sqrt(2 / fan_in)
    # END TASK


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, rng: np.random.Generator) -> None:
        self.weight = Parameter(kaiming_normal((out_features, in_features), rng))
        self.bias = Parameter(np.zeros(out_features))

    def forward(self, x: Tensor) -> Tensor:
        # BEGIN TASK 5.3
        return x @ self.weight.mT + self.bias
        # END TASK


class Sequential(Module):
    """Applies its layers in turn. A layer is a module, or a function of one tensor such as `Tensor.relu`."""

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def log_softmax(logits: Tensor) -> Tensor:
    """Return the logarithms of the probabilities that the logits stand for, along the last axis."""
    # BEGIN TASK 5.4
    shifted = logits - logits.data.max(axis=-1, keepdims=True)
    return shifted - shifted.exp().sum(-1, keepdims=True).log()
    # END TASK


def cross_entropy(logits: Tensor, labels: np.ndarray) -> Tensor:
    """Return the mean of -log(the probability of the label), for logits of shape (examples, classes)."""
    # BEGIN TASK 5.5
    one_hot = np.eye(logits.shape[-1])[labels]
    return -(log_softmax(logits) * one_hot).sum(-1).mean()
    # END TASK

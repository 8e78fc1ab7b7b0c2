"""Lab 7: sharing one batch among several devices."""

import copy
from collections.abc import Callable

import numpy as np

from engine.grad_adaptor import MultiGradientsParams
from engine.nn import Module
from engine.tensors import Tensor


def shard_sizes(examples: int, devices: int) -> list[int]:
    """Return how many examples each device gets. The sizes differ by at most 1, and the larger ones come first."""
    # BEGIN TASK 7.1
    size, left_over = divmod(examples, devices)
    return [size + 1] * left_over + [size] * (devices - left_over)
    # END TASK


def fork(model: Module, device: str) -> Module:
    """Return a copy of the model whose parameters are on `device`, and have the same ids as the original's."""
    # BEGIN TASK 7.2
    replica = copy.deepcopy(model)
    for param in replica.parameters():
        param.device = device
    return replica
    # END TASK


def sharded_gradients(
    model: Module, loss: Callable[[Tensor, np.ndarray], Tensor], x: np.ndarray, y: np.ndarray, devices: list[str]
) -> MultiGradientsParams:
    """Return the gradients of `loss(model(x), y)` from each device's shard. A device with no examples is left out."""
    # BEGIN TASK 7.4
    multi = MultiGradientsParams([], [])
    start = 0
    for device, size in zip(devices, shard_sizes(len(x), len(devices))):
        if size > 0:
            rows = slice(start, start + size)
            predictions = fork(model, device)(Tensor(x[rows], device=device))
            multi.shards.append((loss(predictions, y[rows]).backward(), device))
            multi.weights.append(size)
            start += size
    return multi
    # END TASK

"""`ExponentialMovingAverage`, a copy of a model whose weights are a moving average of the model's own."""

from __future__ import annotations

import copy
from typing import Generic, TypeVar

from minigrad.autodiff.models import Model, named_parameters, paths_by_id, saved_tensors
from minigrad.core import Tensor, Tracked, no_grad, refuse_while_tracing
from minigrad.core.errors import StateMismatchError
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import isfinite, where
from minigrad.ops.writes import write_all
from minigrad.optim.validation import FRACTION

M = TypeVar("M", bound=Model)


class ExponentialMovingAverage(Tracked, Generic[M]):
    r"""Keeps a frozen copy of a model, whose weights are a moving average of the model's weights during training.

    The average smooths out the noise of single steps. Each call of `update` moves the average $a$ of each parameter
    $\theta$ towards it:

    $$
    a \leftarrow d a + (1 - d) \theta
    $$

    The average starts at the present weights. Buffers, such as a batch norm's running mean, are copied and not
    averaged. To save the average, put its `model` in a checkpoint's dict of models.

    Args:
        model: The model to follow.
        decay: $d$, the share of the average that each update keeps, from 0 to 1.

    Attributes:
        model: The averaged copy, which can be called like the original.

    Examples:
        >>> net = nn.Linear(1, 1)
        >>> _ = net.bias.assign(0)
        >>> ema = optim.ExponentialMovingAverage(net, decay=0.75)
        >>> _ = net.bias.assign(1)
        >>> ema.update(net)
        >>> ema.model.bias  # 0.75 * 0 + 0.25 * 1
        tensor([0.25])
    """

    def __init__(self, model: M, decay: float = 0.999) -> None:
        refuse_while_tracing("making a moving average", "Make it once, outside the function.")
        self.decay = FRACTION.check("decay", decay)
        self.model = copy.deepcopy(model)
        for _, param in named_parameters(self.model):
            param.requires_grad = False

    @no_grad()
    def update(self, model: M) -> None:
        """Move the average towards the weights of `model`. Call it after each optimizer step."""
        averages = saved_tensors(self.model)  # the parameters and buffers that a weights file would hold, by path
        sources = saved_tensors(model)
        parameter_ids = paths_by_id(self.model)
        average_shapes = {(path, tensor.shape) for path, tensor in averages.items()}
        source_shapes = {(path, tensor.shape) for path, tensor in sources.items()}
        if changed := sorted({path for path, _ in average_shapes ^ source_shapes}):
            raise StateMismatchError([f"'{path}' is not as it was when the average was made" for path in changed])
        # A tied tensor has several paths, but must be updated only once.
        path_of = {tensor: path for path, tensor in averages.items()}
        pairs = []
        for average, path in path_of.items():
            source = cast(sources[path].to(average.device), average.dtype)
            is_averaged = average.id in parameter_ids and average.dtype.kind == "f"
            pairs.append((average, self._blend(average, source) if is_averaged else source))
        write_all(pairs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.model).__name__}, decay={self.decay})"

    def _blend(self, average: Tensor, source: Tensor) -> Tensor:
        """Return `decay * average + (1 - decay) * source`.

        The usual form, `average + share * gap`, leaves the average exactly as it is when the two are equal. But it can
        give NaN when a value is infinite, so there the direct form is used. `chain` is a product in which 0 * inf is 0.
        """
        gap = source - average
        share = 1 - self.decay
        return where(isfinite(gap), average + share * gap, chain(self.decay, average) + chain(share, source))

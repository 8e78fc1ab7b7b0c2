"""An exponential moving average of a model's weights."""

from __future__ import annotations

import copy
from typing import Generic, TypeVar

from minigrad.autodiff.models import Model, named_parameters, paths_by_id, saved_tensors
from minigrad.core import Tensor, Tracked, host_only, no_grad
from minigrad.core.errors import StateMismatchError
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import isfinite, where
from minigrad.ops.writes import write_all
from minigrad.optim.validation import FRACTION

M = TypeVar("M", bound=Model)


class ExponentialMovingAverage(Tracked, Generic[M]):
    """Keeps `model`, a frozen copy whose weights follow `average = decay * average + (1 - decay) * weight`.

    It starts at the present weights. Buffers are copied, not averaged. To save it, put `.model` in
    a checkpoint's dict of models.

    >>> net = nn.Linear(1, 1)
    >>> _ = net.bias.assign(0)
    >>> ema = optim.ExponentialMovingAverage(net, decay=0.75)
    >>> _ = net.bias.assign(1)
    >>> ema.update(net)
    >>> ema.model.bias
    tensor([0.25])
    """

    def __init__(self, model: M, decay: float = 0.999) -> None:
        host_only("making a moving average", "Make it once, outside the function.")
        self.decay = FRACTION.check("decay", decay)
        self.model = copy.deepcopy(model)
        for _, param in named_parameters(self.model):
            param.requires_grad = False

    @no_grad()
    def update(self, model: M) -> None:
        """Move the average towards the weights of `model`. Call it after each optimizer step."""
        averages, sources, parameters = saved_tensors(self.model), saved_tensors(model), paths_by_id(self.model)
        shapes = [{path: tensor.shape for path, tensor in side.items()} for side in (averages, sources)]
        if odd := sorted({path for path, _ in shapes[0].items() ^ shapes[1].items()}):
            raise StateMismatchError([f"'{path}' is not as it was when the average was made" for path in odd])
        pairs = []
        for average, path in {tensor: path for path, tensor in averages.items()}.items():  # a tied one counts once
            source = cast(sources[path].to(average.device), average.dtype)
            is_averaged = average.id in parameters and average.dtype.kind == "f"
            pairs.append((average, self._blend(average, source) if is_averaged else source))
        write_all(pairs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.model).__name__}, decay={self.decay})"

    def _blend(self, average: Tensor, source: Tensor) -> Tensor:
        """The first form leaves equal values exactly as they are, and the second is right for infinities."""
        gap, share = source - average, 1 - self.decay
        return where(isfinite(gap), average + share * gap, chain(self.decay, average) + chain(share, source))

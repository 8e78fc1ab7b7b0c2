"""Recurrent layers and their cells. The gates lie in the weights in PyTorch's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import DeviceLike, DTypeLike, Tensor, apply, bool_
from minigrad.core.errors import ShapeError
from minigrad.core.kernel_registry import may_use_kernels
from minigrad.core.slots import are_alike
from minigrad.nn import functional as F
from minigrad.nn.functional.lengths import steps_within
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.creation import ones, zeros
from minigrad.ops.joining import concatenate, split, stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

State = TypeVar("State")  # as the caller sees it
# One step of a cell: the new state, from the projections of the input and of `h`, and from the old state.
Advance = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
# In eager mode, a layer is worth compiling from so many steps on, and from so many outputs in all.
LEAST_STEPS, LEAST_OUTPUTS = 4, 8192


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).tanh()]


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).relu()]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    admit, forget, candidate, release = split(from_input + from_hidden, 4, -1)
    c = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [release.sigmoid() * c.tanh(), c]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = split(from_input, 3, -1), split(from_hidden, 3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (state[0] - new)]


class Weights(NamedTuple):
    """Those of one layer in one direction."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None  # an LSTM's projection of `h`


def over_steps(
    advance: Advance, x: Tensor, is_real: Tensor | None, first: list[Tensor], weights: Weights, reverse: bool = False
) -> tuple[list[Tensor], Tensor]:
    """The last state and each step's output, for `x` of shape `(steps, batch, inputs)`. Padding changes no state."""
    from minigrad.transforms.control import scan  # on first use, for the sake of `import minigrad`

    def step(old: list[Tensor], now: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        from_input, is_real = now
        state = advance(from_input, F.linear(old[0], weights.weight_hh, weights.bias_hh), old)
        if weights.weight_hr is not None:
            state[0] = as_tensor(F.linear(state[0], weights.weight_hr), state[0].dtype)
        if is_real is None:
            return state, state[0]
        return [where(is_real, *pair) for pair in zip(state, old)], where(is_real, state[0], 0)

    from_inputs = F.linear(x, weights.weight_ih, weights.bias_ih)  # all steps' inputs in one product
    dtype = common_dtype([from_inputs, weights.weight_hh])
    return scan(step, [as_tensor(part, dtype) for part in first], (from_inputs, is_real), reverse=reverse)


def _recurrence(x: Tensor, is_real: Tensor, *rest: Tensor, advance: Advance, states: int) -> Tensor:
    """`over_steps` with the batch first. The last state follows the outputs, as if it were further steps."""
    first, weights = list(rest[:states]), Weights(*rest[states:])
    state, outputs = over_steps(advance, x.swapaxes(0, 1), is_real.swapaxes(0, 1), first, weights)
    return concatenate([outputs, stack(state)]).swapaxes(0, 1)


# As one op, a whole layer can run on kernels in eager mode.
RECURRENCE = inlined_composite("recurrence", _recurrence)


def _as_one_op(
    advance: Advance, x: Tensor, is_real: Tensor | None, first: list[Tensor], weights: Weights, reverse: bool
) -> tuple[list[Tensor], Tensor]:
    """The same as `over_steps`."""
    steps, order = len(x), slice(None, None, -1 if reverse else 1)
    is_real = ones((*x.shape[:2], 1), bool_, x.device) if is_real is None else is_real
    inputs = [x[order].swapaxes(0, 1), is_real[order].swapaxes(0, 1), *first]
    inputs += [weight for weight in weights if weight is not None]
    packed = apply(RECURRENCE, *inputs, advance=advance, states=len(first)).swapaxes(0, 1)
    return [packed[steps + i] for i in range(len(first))], packed[:steps][order]


def _suits_one_op(x: Tensor, first: list[Tensor], weights: Weights) -> bool:
    if not may_use_kernels(x.device) or x.ndim != 3:
        return False
    if len(x) < LEAST_STEPS or len(x) * first[0].size < LEAST_OUTPUTS:
        return False
    is_usual = weights.weight_hr is None and (weights.bias_ih is None) == (weights.bias_hh is None)
    return is_usual and are_alike([x, *first, *(weight for weight in weights if weight is not None)])


class _Recurrent(Module):
    """What a cell and a layer share. A state is a list: `[h]`, or for an LSTM `[h, c]`."""

    _gates, _states = 1, 1
    input_size: int
    hidden_size: int
    proj_size = 0  # if set, an LSTM's h is projected down to this size

    def _cell_step(self) -> Advance:
        raise NotImplementedError

    def _make_weights(
        self, suffix: str, inputs: int, bias: bool, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        size = self.hidden_size
        for name, columns in {
            "weight_ih": [inputs],
            "weight_hh": [self.proj_size or size],
            "bias_ih": [],
            "bias_hh": [],
        }.items():
            wanted = bias or columns
            setattr(
                self,
                name + suffix,
                default_parameter((self._gates * size, *columns), size, device, dtype) if wanted else None,
            )
        if self.proj_size:
            setattr(self, "weight_hr" + suffix, default_parameter((self.proj_size, size), size, device, dtype))

    def _project(self, x: Tensor, which: str) -> Tensor:
        return F.linear(x, getattr(self, f"weight_{which}"), getattr(self, f"bias_{which}"))

    def _read_input(self, input: TensorLike, ranks: tuple[int, int], layout: str) -> Tensor:
        like = next(self.parameters())
        x = as_tensor(input, like.dtype, like.device)
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs ({layout}, {self.input_size}), with or without the batch, "
                f"but got shape {x.shape}."
            )
        return x

    def _read_state(self, hx: Any, leading: tuple[int, ...], like: Tensor) -> list[Tensor]:
        shapes = [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)][: self._states]
        if hx is None:
            return [zeros(shape, like.dtype, like.device) for shape in shapes]
        if self._states == 2 and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise TypeError(f"{type(self).__name__}'s state is a pair, (h, c).")
        state = [as_tensor(part, like.dtype, like.device) for part in (hx if self._states == 2 else [hx])]
        if [part.shape for part in state] != shapes:
            raise ShapeError(
                f"{type(self).__name__} needs a state of shape {shapes}, not {[p.shape for p in state]}.",
                "Leave the state out to start from zeros; batch_first does not apply to it.",
            )
        return state

    def _as_result(self, state: Sequence[Tensor]) -> Any:
        return tuple(state) if self._states == 2 else state[0]


class _Elman(_Recurrent):
    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity is 'tanh' or 'relu', not {nonlinearity!r}.")
        self.nonlinearity = nonlinearity

    def _cell_step(self) -> Advance:
        return _tanh_step if self.nonlinearity == "tanh" else _relu_step


class _LongShortTerm(_Recurrent):
    _gates, _states = 4, 2

    def _cell_step(self) -> Advance:
        return _lstm_step


class _Gated(_Recurrent):
    _gates = 3

    def _cell_step(self) -> Advance:
        return _gru_step


class _Cell(_Recurrent, Generic[State]):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self._make_weights("", input_size, bias, device, dtype)

    def forward(self, input: TensorLike, hx: Any = None) -> State:
        x = self._read_input(input, (1, 2), "batch")
        state = self._read_state(hx, x.shape[:-1], x)
        return self._as_result(self._cell_step()(self._project(x, "ih"), self._project(state[0], "hh"), state))


class RNNCell(_Elman, _Cell[Tensor]):
    """One step of `RNN`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_LongShortTerm, _Cell[tuple[Tensor, Tensor]]):
    """One step of `LSTM`: `h, c = cell(x, (h, c))`."""


class GRUCell(_Gated, _Cell[Tensor]):
    """One step of `GRU`: `h = cell(x, h)`."""


class _Layers(_Recurrent, Generic[State]):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(
                f"num_layers must be at least 1 and dropout a probability, not {num_layers} and {dropout}."
            )
        if proj_size and not (self._states == 2 and 0 < proj_size < hidden_size):
            raise ValueError(f"Only an LSTM takes a proj_size, and it must be below hidden_size, but got {proj_size}.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.proj_size, width = proj_size, (proj_size or hidden_size) * (1 + bidirectional)
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._make_weights(suffix, width if layer else input_size, bias, device, dtype)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _weights(self, suffix: str) -> Weights:
        names = Weights._fields if self.proj_size else Weights._fields[:-1]
        return Weights(*(getattr(self, name + suffix) for name in names))

    def forward(self, input: TensorLike, hx: Any = None, *, lengths: TensorLike | None = None) -> tuple[Tensor, State]:
        """The last layer's output at every step, and each layer's and direction's final state.

        `lengths` counts the real steps of each sequence. The padding after them is not read, and its outputs are 0.
        """
        x = self._read_input(input, (2, 3), "batch, steps" if self.batch_first else "steps, batch")
        is_swapped = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if is_swapped else x
        if not len(x):
            raise ShapeError(f"{type(self).__name__} needs at least one step, but its input has none.")
        initial = self._read_state(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]), x)
        is_real = None if lengths is None else steps_within(type(self).__name__, lengths, x)
        x = x if is_real is None else where(is_real, x, 0)  # a NaN in the padding must not reach a weight's gradient
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, directions = F.dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                first, weights = [part[len(finals)] for part in initial], self._weights(suffix)
                run = _as_one_op if _suits_one_op(x, first, weights) else over_steps
                state, outputs = run(self._cell_step(), x, is_real, first, weights, suffix.endswith("reverse"))
                directions.append(outputs)
                finals.append(state)
            x = concatenate(directions, -1) if self.bidirectional else directions[0]
        return x.swapaxes(0, 1) if is_swapped else x, self._as_result([stack(parts) for parts in zip(*finals)])


class RNN(_Elman, _Layers[Tensor]):
    """`h = tanh(W x + b + U h + c)` over `(steps, batch, input_size)` (Elman, 1990). Returns `(outputs, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class LSTM(_LongShortTerm, _Layers[tuple[Tensor, Tensor]]):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Returns `(outputs, (h, c))`.

    >>> outputs, (h, c) = nn.LSTM(3, 8, batch_first=True)(mg.ones((4, 10, 3)))
    >>> outputs.shape, h.shape
    ((4, 10, 8), (1, 4, 8))
    """


class GRU(_Gated, _Layers[Tensor]):
    """Gated recurrent units (Cho et al., 2014). Returns `(outputs, h)`."""

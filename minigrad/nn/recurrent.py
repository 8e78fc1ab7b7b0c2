"""Recurrent networks: the layers `RNN`, `LSTM` and `GRU`, and their cells.

A recurrent network reads a sequence one time step after another, and carries a state from each to the next. In this
file "step" always means a time step. A cell computes a single step. A layer runs over a whole sequence with `mg.scan`,
and may be stacked and may read in both directions.

Inside this file a state is a list: `[h]`, or for an LSTM `[h, c]`, where `h` is the hidden state and `c` is the cell
state. All three kinds of network begin a step with the same two linear maps:

    from_input = x @ weight_ih.T + bias_ih
    from_hidden = h @ weight_hh.T + bias_hh

They differ only in how they compute the new state from these, which is the job of `_tanh_step`, `_relu_step`,
`_lstm_step` and `_gru_step`. A network with several gates stacks their weights in one matrix, in PyTorch's order, so
each of the two maps serves all the gates at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor, apply, bool_
from minigrad.core.errors import ShapeError
from minigrad.core.kernel_registry import may_use_kernels
from minigrad.core.slots import share_float_dtype
from minigrad.nn import functional as F
from minigrad.nn.functional.lengths import real_steps_mask
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.creation import ones, zeros
from minigrad.ops.joining import concatenate, split, stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

State = TypeVar("State")  # a state as the caller sees it: the tensor `h`, or an LSTM's pair `(h, c)`
# A function that computes one step: `advance(from_input, from_hidden, old state)` returns the new state.
Advance = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
# In eager mode, a layer is worth running on compiled kernels only if its sequences have at least this many steps,
# and its output has at least this many elements (steps * batch * hidden size).
MIN_STEPS_FOR_KERNELS = 4
MIN_OUTPUTS_FOR_KERNELS = 8192


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).tanh()]


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).relu()]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    """Return an LSTM's new `[h, c]`. The equations are in the docstring of `LSTMCell`."""
    input_gate, forget_gate, candidate, output_gate = split(from_input + from_hidden, 4, -1)
    c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * c.tanh(), c]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    """Return a GRU's new `[h]`. The equations are in the docstring of `GRUCell`."""
    x_reset, x_update, x_candidate = split(from_input, 3, -1)
    h_reset, h_update, h_candidate = split(from_hidden, 3, -1)
    reset_gate = (x_reset + h_reset).sigmoid()
    candidate = (x_candidate + reset_gate * h_candidate).tanh()
    update_gate = (x_update + h_update).sigmoid()
    # This is `(1 - update_gate) * candidate + update_gate * h`, with one product fewer.
    return [candidate + update_gate * (state[0] - candidate)]


class Weights(NamedTuple):
    """The weights of one layer in one direction. "ih" stands for input to hidden, and "hh" for hidden to hidden."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None  # the matrix with which an LSTM that has a `proj_size` makes `h` smaller


def scan_over_steps(
    advance: Advance, x: Tensor, is_real: Tensor | None, initial: list[Tensor], weights: Weights, reverse: bool = False
) -> tuple[list[Tensor], Tensor]:
    """Run one layer in one direction over a sequence, and return `(the final state, the h of every step)`.

    Args:
        advance: The function that computes one step.
        x: The inputs, of shape `(steps, batch, features)`.
        is_real: Bools of shape `(steps, batch, 1)` that are False at the padding, or `None` if there is no padding.
            A step of padding leaves the state as it is, and its output is 0.
        initial: The state before the first step.
        weights: The layer's weights for this direction.
        reverse: Whether to read from the last step to the first. The outputs are in the order of `x` either way.
    """
    from minigrad.transforms.control import scan  # imported on first use, to keep `import minigrad` quick

    if advance is not _gru_step and weights.bias_ih is not None and weights.bias_hh is not None:
        # Only a GRU keeps its two linear maps apart. For the others, one bias is added, and one gradient is summed.
        weights = weights._replace(bias_ih=None, bias_hh=weights.bias_ih + weights.bias_hh)

    def step(old_state: list[Tensor], inputs: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        from_input, is_real = inputs
        state = advance(from_input, F.linear(old_state[0], weights.weight_hh, weights.bias_hh), old_state)
        if weights.weight_hr is not None:
            state[0] = as_tensor(F.linear(state[0], weights.weight_hr), state[0].dtype)
        if is_real is None:
            return state, state[0]
        return [where(is_real, new, old) for new, old in zip(state, old_state)], where(is_real, state[0], 0)

    # The inputs do not depend on the state, so one matrix product before the loop serves all the steps.
    from_inputs = F.linear(x, weights.weight_ih, weights.bias_ih)
    dtype = common_dtype([from_inputs, weights.weight_hh])
    return scan(step, [as_tensor(part, dtype) for part in initial], (from_inputs, is_real), reverse=reverse)


def _recurrence(x: Tensor, is_real: Tensor, *state_and_weights: Tensor, advance: Advance, states: int) -> Tensor:
    """The definition of the op `RECURRENCE`: `scan_over_steps` with the batch as the first axis, and with one result.

    The first `states` tensors of `state_and_weights` are the initial state. The result has the shape
    `(batch, steps + states, hidden size)`, since the final state follows the outputs as if it were further steps.
    """
    initial = list(state_and_weights[:states])
    weights = Weights(*state_and_weights[states:])
    state, outputs = scan_over_steps(advance, x.swapaxes(0, 1), is_real.swapaxes(0, 1), initial, weights)
    return concatenate([outputs, stack(state)]).swapaxes(0, 1)


# Making a whole layer a single op lets eager mode run it on the compiled kernels of `eager/recurrence.py`.
RECURRENCE = inlined_composite("recurrence", _recurrence)


def _as_one_op(
    advance: Advance, x: Tensor, is_real: Tensor | None, initial: list[Tensor], weights: Weights, reverse: bool
) -> tuple[list[Tensor], Tensor]:
    """Return the same as `scan_over_steps`, but compute it with the single op `RECURRENCE`."""
    steps = len(x)
    # The op only reads forwards, so for the reverse direction its inputs and outputs are flipped.
    order = slice(None, None, -1 if reverse else 1)
    if is_real is None:
        is_real = ones((*x.shape[:2], 1), bool_, x.device)
    inputs = [x[order].swapaxes(0, 1), is_real[order].swapaxes(0, 1), *initial]
    inputs += [weight for weight in weights if weight is not None]
    packed = apply(RECURRENCE, *inputs, advance=advance, states=len(initial)).swapaxes(0, 1)
    final = [packed[steps + i] for i in range(len(initial))]
    return final, packed[:steps][order]


def _suits_one_op(x: Tensor, initial: list[Tensor], weights: Weights) -> bool:
    """Return whether `_as_one_op` can run this layer on kernels, and the layer is large enough to be worth it."""
    if not may_use_kernels(x.device) or x.ndim != 3:
        return False
    if len(x) < MIN_STEPS_FOR_KERNELS or len(x) * initial[0].size < MIN_OUTPUTS_FOR_KERNELS:
        return False
    # The op's result needs `h` and `c` to have one size, which rules out a projection. And the op tells its weights
    # apart by their position, so it needs both biases or neither.
    if weights.weight_hr is not None or (weights.bias_ih is None) != (weights.bias_hh is None):
        return False
    # The kernels also need all the tensors to have one float dtype.
    return share_float_dtype([x, *initial, *(weight for weight in weights if weight is not None)])


class _Recurrent(Module):
    """The base of all the cells and layers, which makes their weights and checks their inputs.

    Each public class inherits from two subclasses of this class. `_Elman`, `_LongShortTerm` or `_Gated` gives the
    equations of a step, and `_Cell` or `_Layers` says whether a call computes one step or a whole sequence.
    """

    _gates = 1  # how many blocks of `hidden_size` rows are stacked in each weight and bias
    _states = 1  # how many tensors the state has
    input_size: int
    hidden_size: int
    proj_size = 0  # the size that an LSTM's `h` is projected down to, or 0 for no projection

    def _cell_step(self) -> Advance:
        """Return the function that computes one step of this kind of network."""
        raise NotImplementedError

    def _make_weights(
        self, suffix: str, input_size: int, bias: bool, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        """Make the weights of one layer in one direction, as attributes whose names end in `suffix`."""

        def parameter(*shape: int) -> Parameter:
            return default_parameter(shape, self.hidden_size, device, dtype)

        rows = self._gates * self.hidden_size
        setattr(self, "weight_ih" + suffix, parameter(rows, input_size))
        setattr(self, "weight_hh" + suffix, parameter(rows, self.proj_size or self.hidden_size))
        setattr(self, "bias_ih" + suffix, parameter(rows) if bias else None)
        setattr(self, "bias_hh" + suffix, parameter(rows) if bias else None)
        if self.proj_size:
            setattr(self, "weight_hr" + suffix, parameter(self.proj_size, self.hidden_size))

    def _linear_map(self, x: Tensor, which: str) -> Tensor:
        """Apply one of a cell's two linear maps to `x`. `which` is "ih" or "hh"."""
        return F.linear(x, getattr(self, f"weight_{which}"), getattr(self, f"bias_{which}"))

    def _read_input(self, input: TensorLike, ranks: tuple[int, int], layout: str) -> Tensor:
        """Return `input` as a tensor with the weights' dtype and device, after checking its shape.

        `ranks` are the numbers of axes that it may have, and `layout` names its leading axes for the error message.
        """
        like = next(self.parameters())
        x = as_tensor(input, like.dtype, like.device)
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs ({layout}, {self.input_size}), with or without the batch, "
                f"but got shape {x.shape}."
            )
        return x

    def _read_state(self, hx: Any, leading: tuple[int, ...], like: Tensor) -> list[Tensor]:
        """Return the caller's state `hx` as a list, or zeros if it is `None`.

        Each tensor must have the shape `leading` before its last axis, and gets the dtype and device of `like`.
        """
        is_pair = self._states == 2
        shapes = [(*leading, self.proj_size or self.hidden_size)]
        if is_pair:
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            return [zeros(shape, like.dtype, like.device) for shape in shapes]
        if is_pair and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise TypeError(f"{type(self).__name__}'s state is a pair, (h, c).")
        state = [as_tensor(part, like.dtype, like.device) for part in (hx if is_pair else [hx])]
        if [part.shape for part in state] != shapes:
            raise ShapeError(
                f"{type(self).__name__} needs a state of shape {shapes}, not {[p.shape for p in state]}.",
                "Leave the state out to start from zeros; batch_first does not apply to it.",
            )
        return state

    def _as_result(self, state: Sequence[Tensor]) -> Any:
        """Return a state as the caller sees it: the tensor `h`, or an LSTM's pair `(h, c)`."""
        return tuple(state) if self._states == 2 else state[0]


class _Elman(_Recurrent):
    """The equations of `RNN` and `RNNCell`: Elman's network, which has no gates."""

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity is 'tanh' or 'relu', not {nonlinearity!r}.")
        self.nonlinearity = nonlinearity

    def _cell_step(self) -> Advance:
        return _tanh_step if self.nonlinearity == "tanh" else _relu_step


class _LongShortTerm(_Recurrent):
    """The equations of `LSTM` and `LSTMCell`. The weights have four blocks: three gates and a candidate."""

    _gates = 4
    _states = 2

    def _cell_step(self) -> Advance:
        return _lstm_step


class _Gated(_Recurrent):
    """The equations of `GRU` and `GRUCell`. The weights have three blocks: two gates and a candidate."""

    _gates = 3

    def _cell_step(self) -> Advance:
        return _gru_step


class _Cell(_Recurrent, Generic[State]):
    """The base of the cells, whose `forward` computes a single step."""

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
        """Return the state after one step: `h`, or for an LSTM the pair `(h, c)`.

        Args:
            input: The input $x$ of this step.
            hx: The state before this step, in the same form as the result. By default it is zeros.
        """
        x = self._read_input(input, (1, 2), "batch")
        state = self._read_state(hx, x.shape[:-1], x)
        advance = self._cell_step()
        from_input = self._linear_map(x, "ih")
        from_hidden = self._linear_map(state[0], "hh")
        return self._as_result(advance(from_input, from_hidden, state))


class RNNCell(_Elman, _Cell[Tensor]):
    r"""One time step of a simple recurrent network, `h = cell(x, h)`. `nn.RNN` runs over a whole sequence.

    The new hidden state $h_t$ is a function of the input $x_t$ and of the previous state:

    $$
    h_t = \phi(W_{ih} x_t + b_{ih} + W_{hh} h_{t-1} + b_{hh})
    $$

    All the weights and biases start uniformly distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is
    `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        bias: Whether there are biases $b$.
        nonlinearity: The activation $\phi$: `"tanh"` or `"relu"`.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, input_size)`.
        - Old and new state `h`: `(batch, hidden_size)`.
        - For a single example, leave the batch axis out.

    Attributes:
        weight_ih: $W_{ih}$, of shape `(hidden_size, input_size)`.
        weight_hh: $W_{hh}$, of shape `(hidden_size, hidden_size)`.
        bias_ih: $b_{ih}$, of shape `(hidden_size,)`, or `None`.
        bias_hh: $b_{hh}$, of shape `(hidden_size,)`, or `None`.

    Examples:
        >>> cell = nn.RNNCell(1, 1, bias=False, nonlinearity="relu")
        >>> _ = cell.load_state_dict({"weight_ih": [[1]], "weight_hh": [[10]]})
        >>> h = cell(mg.tensor([2.0]))
        >>> cell(mg.tensor([3.0]), h).tolist()  # 1 * 3 + 10 * 2
        [23.0]

    References:
        Elman (1990), "Finding Structure in Time".
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_LongShortTerm, _Cell[tuple[Tensor, Tensor]]):
    r"""One time step of a long short-term memory, `h, c = cell(x, (h, c))`. `nn.LSTM` runs over a whole sequence.

    Beside its hidden state $h$, an LSTM keeps a cell state $c$, which lets it remember over many steps. At step $t$,
    the forget gate $f$ decides how much of $c$ to keep, the input gate $i$ how much of a candidate $g$ to add, and the
    output gate $o$ how much of $c$ to show in $h$:

    $$
    \begin{aligned}
    i_t &= \sigma(W_{ii} x_t + b_{ii} + W_{hi} h_{t-1} + b_{hi}) \\
    f_t &= \sigma(W_{if} x_t + b_{if} + W_{hf} h_{t-1} + b_{hf}) \\
    g_t &= \tanh(W_{ig} x_t + b_{ig} + W_{hg} h_{t-1} + b_{hg}) \\
    o_t &= \sigma(W_{io} x_t + b_{io} + W_{ho} h_{t-1} + b_{ho}) \\
    c_t &= f_t \odot c_{t-1} + i_t \odot g_t \\
    h_t &= o_t \odot \tanh(c_t)
    \end{aligned}
    $$

    Here $\sigma$ is the sigmoid, and $\odot$ multiplies element by element. All the weights and biases start uniformly
    distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        bias: Whether there are biases $b$.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, input_size)`.
        - Each of `h` and `c`, old and new: `(batch, hidden_size)`.
        - For a single example, leave the batch axis out.

    Attributes:
        weight_ih: $W_{ii}$, $W_{if}$, $W_{ig}$ and $W_{io}$, stacked in the shape `(4 * hidden_size, input_size)`.
        weight_hh: $W_{hi}$, $W_{hf}$, $W_{hg}$ and $W_{ho}$, stacked in the shape `(4 * hidden_size, hidden_size)`.
        bias_ih: $b_{ii}$, $b_{if}$, $b_{ig}$ and $b_{io}$, stacked in the shape `(4 * hidden_size,)`, or `None`.
        bias_hh: $b_{hi}$, $b_{hf}$, $b_{hg}$ and $b_{ho}$, stacked in the shape `(4 * hidden_size,)`, or `None`.

    Examples:
        >>> cell = nn.LSTMCell(3, 8)
        >>> h, c = cell(mg.ones((4, 3)))  # the state starts as zeros
        >>> h, c = cell(mg.ones((4, 3)), (h, c))
        >>> h.shape, c.shape
        ((4, 8), (4, 8))

    References:
        Hochreiter and Schmidhuber (1997), "Long Short-Term Memory".

        For the forget gate: Gers, Schmidhuber and Cummins (2000), "Learning to Forget: Continual Prediction with LSTM".
    """


class GRUCell(_Gated, _Cell[Tensor]):
    r"""One time step of a gated recurrent unit, `h = cell(x, h)`. `nn.GRU` runs over a whole sequence.

    At step $t$, the reset gate $r$ decides how much of the old state goes into a candidate $n$, and the update gate $z$
    decides how much of the old state to keep in place of that candidate:

    $$
    \begin{aligned}
    r_t &= \sigma(W_{ir} x_t + b_{ir} + W_{hr} h_{t-1} + b_{hr}) \\
    z_t &= \sigma(W_{iz} x_t + b_{iz} + W_{hz} h_{t-1} + b_{hz}) \\
    n_t &= \tanh(W_{in} x_t + b_{in} + r_t \odot (W_{hn} h_{t-1} + b_{hn})) \\
    h_t &= (1 - z_t) \odot n_t + z_t \odot h_{t-1}
    \end{aligned}
    $$

    Here $\sigma$ is the sigmoid, and $\odot$ multiplies element by element. As in PyTorch, the reset gate is applied
    after the product with $W_{hn}$, whereas the paper applies it before. All the weights and biases start uniformly
    distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        bias: Whether there are biases $b$.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, input_size)`.
        - Old and new state `h`: `(batch, hidden_size)`.
        - For a single example, leave the batch axis out.

    Attributes:
        weight_ih: $W_{ir}$, $W_{iz}$ and $W_{in}$, stacked in the shape `(3 * hidden_size, input_size)`.
        weight_hh: $W_{hr}$, $W_{hz}$ and $W_{hn}$, stacked in the shape `(3 * hidden_size, hidden_size)`.
        bias_ih: $b_{ir}$, $b_{iz}$ and $b_{in}$, stacked in the shape `(3 * hidden_size,)`, or `None`.
        bias_hh: $b_{hr}$, $b_{hz}$ and $b_{hn}$, stacked in the shape `(3 * hidden_size,)`, or `None`.

    Examples:
        >>> cell = nn.GRUCell(3, 8)
        >>> h = cell(mg.ones((4, 3)))  # the state starts as zeros
        >>> cell(mg.ones((4, 3)), h).shape
        (4, 8)

    References:
        Cho et al. (2014), "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine
        Translation".
    """


class _Layers(_Recurrent, Generic[State]):
    """The base of `RNN`, `LSTM` and `GRU`, which run a stack of layers over a whole sequence."""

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
        self.proj_size = proj_size
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        directions = 2 if bidirectional else 1
        output_size = (proj_size or hidden_size) * directions
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._make_weights(suffix, input_size if layer == 0 else output_size, bias, device, dtype)

    def _suffixes(self, layer: int) -> list[str]:
        """Return the ending of the names of a layer's weights, for each direction. They are PyTorch's."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _weights(self, suffix: str) -> Weights:
        """Return the weights whose names end in `suffix`. The last of them, `weight_hr`, needs a `proj_size`."""
        names = Weights._fields if self.proj_size else Weights._fields[:-1]
        return Weights(*(getattr(self, name + suffix) for name in names))

    def forward(self, input: TensorLike, hx: Any = None, *, lengths: TensorLike | None = None) -> tuple[Tensor, State]:
        """Return `(outputs, final state)`.

        The outputs are the last layer's `h` at every step. The final state is `h`, or for an LSTM the pair `(h, c)`.
        Its first axis runs over the layers, and within each layer over the directions.

        Args:
            input: The sequences.
            hx: The initial state, in the same form as the final state. By default it is zeros.
            lengths: The number of real steps in each sequence, as integers of shape `(batch,)`. The padding after those
                steps is not read, and its outputs are 0. By default every step is real.
        """
        x = self._read_input(input, (2, 3), "batch, steps" if self.batch_first else "steps, batch")
        is_swapped = self.batch_first and x.ndim == 3
        if is_swapped:
            x = x.swapaxes(0, 1)
        if not len(x):
            raise ShapeError(f"{type(self).__name__} needs at least one step, but its input has none.")
        directions = 2 if self.bidirectional else 1
        initial_states = self._read_state(hx, (self.num_layers * directions, *x.shape[1:-1]), x)
        is_real = None
        if lengths is not None:
            is_real = real_steps_mask(type(self).__name__, lengths, x)
            x = where(is_real, x, 0)  # a NaN in the padding must not reach a weight's gradient

        final_states: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training and layer > 0)
            outputs_by_direction = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                initial = [part[layer * directions + direction] for part in initial_states]
                weights = self._weights(suffix)
                run = _as_one_op if _suits_one_op(x, initial, weights) else scan_over_steps
                final, outputs = run(self._cell_step(), x, is_real, initial, weights, reverse=direction == 1)
                outputs_by_direction.append(outputs)
                final_states.append(final)
            x = concatenate(outputs_by_direction, -1) if self.bidirectional else outputs_by_direction[0]

        if is_swapped:
            x = x.swapaxes(0, 1)
        return x, self._as_result([stack(parts) for parts in zip(*final_states)])


class RNN(_Elman, _Layers[Tensor]):
    r"""A simple recurrent network over a whole sequence, `outputs, h = rnn(x)`.

    At each step $t$, the hidden state $h_t$, which is also the step's output, is a function of the input $x_t$ and of
    the previous state:

    $$
    h_t = \phi(W_{ih} x_t + b_{ih} + W_{hh} h_{t-1} + b_{hh})
    $$

    Each layer after the first takes the outputs of the layer below as its input $x$. The attributes listed here are the
    first layer's. The names of the next layer's end in `_l1`, and so on, and the reverse direction adds `_reverse`. All
    the weights and biases start uniformly distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is
    `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        num_layers: The number of layers that are stacked.
        nonlinearity: The activation $\phi$: `"tanh"` or `"relu"`.
        *args: Further settings by position, in the order in which `nn.GRU` takes them, starting at `bias`.
        **kwargs: Further settings by name, which are listed below.

    Keyword Args:
        bias (bool): Whether there are biases $b$.
        batch_first (bool): Whether the input and the outputs have the batch as their first axis, instead of their
            second. It does not apply to the state.
        dropout (float): The probability of dropout between two layers, in training. The last layer's outputs get none.
        bidirectional (bool): Whether each layer also reads the sequence backwards, with a second set of weights. The
            outputs of the two directions are concatenated.
        device (DeviceLike | None): The device that holds the weights. By default it is the CPU.
        dtype (DTypeLike | None): The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(steps, batch, input_size)`.
        - Outputs: `(steps, batch, directions * hidden_size)`, where `directions` is 2 if `bidirectional`, and otherwise
          1.
        - Initial and final `h`: `(num_layers * directions, batch, hidden_size)`.
        - With `batch_first`, the first two axes of the input and the outputs are swapped. For a single sequence, leave
          the batch axis out everywhere.

    Attributes:
        weight_ih_l0: $W_{ih}$, of shape `(hidden_size, input_size)`.
        weight_hh_l0: $W_{hh}$, of shape `(hidden_size, hidden_size)`.
        bias_ih_l0: $b_{ih}$, of shape `(hidden_size,)`, or `None`.
        bias_hh_l0: $b_{hh}$, of shape `(hidden_size,)`, or `None`.

    Examples:
        >>> running_sum = nn.RNN(1, 1, nonlinearity="relu", bias=False)
        >>> _ = running_sum.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[1]]})
        >>> outputs, h = running_sum(mg.tensor([[1.0], [2.0], [3.0]]))
        >>> outputs.tolist(), h.tolist()
        ([[1.0], [3.0], [6.0]], [[6.0]])

    References:
        Elman (1990), "Finding Structure in Time".
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class LSTM(_LongShortTerm, _Layers[tuple[Tensor, Tensor]]):
    r"""A long short-term memory network over a whole sequence, `outputs, (h, c) = lstm(x)`.

    Beside its hidden state $h$, an LSTM keeps a cell state $c$, which lets it remember over many steps. At step $t$,
    the forget gate $f$ decides how much of $c$ to keep, the input gate $i$ how much of a candidate $g$ to add, and the
    output gate $o$ how much of $c$ to show in $h$:

    $$
    \begin{aligned}
    i_t &= \sigma(W_{ii} x_t + b_{ii} + W_{hi} h_{t-1} + b_{hi}) \\
    f_t &= \sigma(W_{if} x_t + b_{if} + W_{hf} h_{t-1} + b_{hf}) \\
    g_t &= \tanh(W_{ig} x_t + b_{ig} + W_{hg} h_{t-1} + b_{hg}) \\
    o_t &= \sigma(W_{io} x_t + b_{io} + W_{ho} h_{t-1} + b_{ho}) \\
    c_t &= f_t \odot c_{t-1} + i_t \odot g_t \\
    h_t &= o_t \odot \tanh(c_t)
    \end{aligned}
    $$

    Here $\sigma$ is the sigmoid, and $\odot$ multiplies element by element. The output of a step is $h_t$. With a
    `proj_size`, the last equation becomes $h_t = W_{hr} (o_t \odot \tanh(c_t))$.

    Each layer after the first takes the outputs of the layer below as its input $x$. The attributes listed here are the
    first layer's. The names of the next layer's end in `_l1`, and so on, and the reverse direction adds `_reverse`. All
    the weights and biases start uniformly distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is
    `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        num_layers: The number of layers that are stacked.
        bias: Whether there are biases $b$.
        batch_first: Whether the input and the outputs have the batch as their first axis, instead of their second. It
            does not apply to the state.
        dropout: The probability of dropout between two layers, in training. The last layer's outputs get none.
        bidirectional: Whether each layer also reads the sequence backwards, with a second set of weights. The outputs
            of the two directions are concatenated.
        proj_size: The size that $h$ is projected down to, which must be below `hidden_size`. With 0 there is no
            projection, and the size of $h$ is `hidden_size`.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(steps, batch, input_size)`.
        - Outputs: `(steps, batch, directions * size of h)`, where `directions` is 2 if `bidirectional`, and otherwise
          1.
        - Initial and final `h`: `(num_layers * directions, batch, size of h)`.
        - Initial and final `c`: `(num_layers * directions, batch, hidden_size)`.
        - With `batch_first`, the first two axes of the input and the outputs are swapped. For a single sequence, leave
          the batch axis out everywhere.

    Attributes:
        weight_ih_l0: $W_{ii}$, $W_{if}$, $W_{ig}$ and $W_{io}$, stacked in the shape `(4 * hidden_size, input_size)`.
        weight_hh_l0: $W_{hi}$, $W_{hf}$, $W_{hg}$ and $W_{ho}$, stacked in the shape `(4 * hidden_size, size of h)`.
        bias_ih_l0: $b_{ii}$, $b_{if}$, $b_{ig}$ and $b_{io}$, stacked in the shape `(4 * hidden_size,)`, or `None`.
        bias_hh_l0: $b_{hi}$, $b_{hf}$, $b_{hg}$ and $b_{ho}$, stacked in the shape `(4 * hidden_size,)`, or `None`.
        weight_hr_l0: $W_{hr}$, of shape `(proj_size, hidden_size)`. It exists only with a `proj_size`.

    Examples:
        >>> outputs, (h, c) = nn.LSTM(3, 8, batch_first=True)(mg.ones((4, 10, 3)))
        >>> outputs.shape, h.shape
        ((4, 10, 8), (1, 4, 8))

    References:
        Hochreiter and Schmidhuber (1997), "Long Short-Term Memory".

        For the forget gate: Gers, Schmidhuber and Cummins (2000), "Learning to Forget: Continual Prediction with LSTM".

        For the projection: Sak, Senior and Beaufays (2014), "Long Short-Term Memory Based Recurrent Neural Network
        Architectures for Large Vocabulary Speech Recognition".
    """


class GRU(_Gated, _Layers[Tensor]):
    r"""A network of gated recurrent units over a whole sequence, `outputs, h = gru(x)`.

    At step $t$, the reset gate $r$ decides how much of the old state goes into a candidate $n$, and the update gate $z$
    decides how much of the old state to keep in place of that candidate:

    $$
    \begin{aligned}
    r_t &= \sigma(W_{ir} x_t + b_{ir} + W_{hr} h_{t-1} + b_{hr}) \\
    z_t &= \sigma(W_{iz} x_t + b_{iz} + W_{hz} h_{t-1} + b_{hz}) \\
    n_t &= \tanh(W_{in} x_t + b_{in} + r_t \odot (W_{hn} h_{t-1} + b_{hn})) \\
    h_t &= (1 - z_t) \odot n_t + z_t \odot h_{t-1}
    \end{aligned}
    $$

    Here $\sigma$ is the sigmoid, and $\odot$ multiplies element by element. As in PyTorch, the reset gate is applied
    after the product with $W_{hn}$, whereas the paper applies it before. The output of a step is $h_t$.

    Each layer after the first takes the outputs of the layer below as its input $x$. The attributes listed here are the
    first layer's. The names of the next layer's end in `_l1`, and so on, and the reverse direction adds `_reverse`. All
    the weights and biases start uniformly distributed between $-1 / \sqrt{H}$ and $1 / \sqrt{H}$, where $H$ is
    `hidden_size`.

    Args:
        input_size: The number of features in the input $x$ of one step.
        hidden_size: The number of features in the state.
        num_layers: The number of layers that are stacked.
        bias: Whether there are biases $b$.
        batch_first: Whether the input and the outputs have the batch as their first axis, instead of their second. It
            does not apply to the state.
        dropout: The probability of dropout between two layers, in training. The last layer's outputs get none.
        bidirectional: Whether each layer also reads the sequence backwards, with a second set of weights. The outputs
            of the two directions are concatenated.
        proj_size: It must be 0, since only an `nn.LSTM` has a projection.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(steps, batch, input_size)`.
        - Outputs: `(steps, batch, directions * hidden_size)`, where `directions` is 2 if `bidirectional`, and otherwise
          1.
        - Initial and final `h`: `(num_layers * directions, batch, hidden_size)`.
        - With `batch_first`, the first two axes of the input and the outputs are swapped. For a single sequence, leave
          the batch axis out everywhere.

    Attributes:
        weight_ih_l0: $W_{ir}$, $W_{iz}$ and $W_{in}$, stacked in the shape `(3 * hidden_size, input_size)`.
        weight_hh_l0: $W_{hr}$, $W_{hz}$ and $W_{hn}$, stacked in the shape `(3 * hidden_size, hidden_size)`.
        bias_ih_l0: $b_{ir}$, $b_{iz}$ and $b_{in}$, stacked in the shape `(3 * hidden_size,)`, or `None`.
        bias_hh_l0: $b_{hr}$, $b_{hz}$ and $b_{hn}$, stacked in the shape `(3 * hidden_size,)`, or `None`.

    Examples:
        >>> gru = nn.GRU(3, 8, num_layers=2, bidirectional=True, batch_first=True)
        >>> outputs, h = gru(mg.ones((5, 10, 3)))
        >>> outputs.shape, h.shape
        ((5, 10, 16), (4, 5, 8))

    References:
        Cho et al. (2014), "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine
        Translation".
    """

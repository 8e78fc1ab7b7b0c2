"""Adding to an error the layer it happened in, what that layer got, and the likely cure."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.autodiff.models import buffer_names
from minigrad.core import Tensor
from minigrad.core.errors import (
    CHECK_THE_LAYER_BEFORE,
    AxisError,
    DeviceError,
    DTypeError,
    LabelError,
    MinigradError,
    ShapeError,
)
from minigrad.explain.probing import tensors_in
from minigrad.nn.module import Module
from minigrad.nn.module_paths import path_of, running_modules, title_of
from minigrad.ops.operands import Proxy

_TUPLE = "Recurrent and attention layers return a tuple: unpack it, as in `x, _ = lstm(x)`, and pass on x."
_REWORDED = (ShapeError, AxisError, DTypeError, DeviceError, LabelError)
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)


def name_the_layer(error: Exception, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Reword one of our errors in place. Any other keeps its message, and gains a note."""
    # Every enclosing module gets here too, but the innermost knows best. A failure of ours must not hide the user's.
    with suppress(Exception):
        if vars(error).get("_names_a_layer"):
            return
        vars(error)["_names_a_layer"] = True
        modules, inputs = running_modules(), [*args, *kwargs.values()]
        path, title = path_of(modules), title_of(layer)
        got = _inputs_in_words(inputs, error)
        if isinstance(error, MinigradError) and type(error) in _REWORDED:
            _reword(error, modules, inputs, f"{f'layer {path!r}' if path else 'this module'} is {title}", got)
        elif path and isinstance(error, (ValueError, IndexError, TypeError, AttributeError)):
            advice = f" {_TUPLE}" if inputs and _is_pair(inputs[0]) else ""
            error.add_note(f"This happened in layer {path!r}, {title}, where {got}.{advice}")


def _reword(error: MinigradError, modules: list[Module], inputs: list[Any], subject: str, got: str) -> None:
    layer, first = modules[-1], inputs[0] if inputs else None
    problem, cure, is_ours = error.problem, error.cure, type(layer).__module__.startswith("minigrad.")
    if _is_pair(first) and is_ours:
        problem, cure = "", _TUPLE
    elif isinstance(error, DeviceError):
        cure = _device_cure(modules[0], layer, inputs) or cure
    elif isinstance(error, LabelError) and isinstance(layer, nn.Embedding):
        cure = "Count ids from 0, and make num_embeddings larger than the largest."
    elif isinstance(error, ShapeError) and (shape := _shape_of(first)) and cure in ("", CHECK_THE_LAYER_BEFORE):
        cure = _shape_cure(layer, shape) or cure
    context = f"{subject}, {'but' if is_ours else 'and'} {got}."
    # F.linear's own context says just the same, if the layer is a Linear.
    error.reword(problem, cure, context if isinstance(layer, nn.Linear) else f"{context} {error.context}".strip())


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Tensor)


def _shape_of(value: object) -> tuple[int, ...] | None:
    value = value.tensor if isinstance(value, Proxy) else value
    return value.shape if isinstance(value, (Tensor, np.ndarray)) else None


def _inputs_in_words(inputs: list[Any], error: Exception) -> str:
    def words(value: Any) -> str:
        value = value.tensor if isinstance(value, Proxy) else value
        if _shape_of(value) is None:
            return f"a {type(value).__name__}"
        if isinstance(error, DeviceError):
            return f"{value.shape} on '{value.device}'"
        return f"{value.shape} and dtype {value.dtype}" if isinstance(error, DTypeError) else str(value.shape)

    shown = [x for x in inputs if _shape_of(x) is not None or isinstance(x, (list, tuple, Mapping))] or inputs[:1]
    if len(shown) == 1:
        return f"its input {'is' if _shape_of(shown[0]) is None else 'has shape'} {words(shown[0])}"
    return f"its inputs are {', '.join(map(words, shown))}" if shown else "it got no input"


def _device_cure(root: Module, layer: Module, inputs: list[Any]) -> str | None:
    own = {str(tensor.device) for tensor in (*layer.parameters(), *layer.buffers())}
    given = {str(tensor.device) for tensor in tensors_in(inputs)}
    if len(own) == len(given) == 1 and own != given:
        (here,), (there,) = own, given
        if any(param.device == there for param in root.parameters()):
            return f"This layer is on '{here}', but others are on '{there}'. Move them all with model.to('{there}')."
        return f"Its weights are on '{here}'. Move the input with .to('{here}'), or the model with .to('{there}')."
    for name, value in vars(layer).items():
        is_plain = type(value) is Tensor and name not in buffer_names(layer)
        if is_plain and len(given) == 1 and str(value.device) not in given:
            return f"Its '{name}' is a plain tensor, which .to() leaves on '{value.device}'. Use register_buffer."
    if len(own | given) == 1:
        return f"A tensor made inside forward starts on 'cpu': make it with device='{(own | given).pop()}'."
    return None


def _shape_cure(layer: Module, shape: tuple[int, ...]) -> str | None:
    def resize(argument: str, size: object) -> str:
        return f"Build this layer with {argument}={size}, or change what comes before it."

    if isinstance(layer, nn.Linear):
        if layer.in_features in shape[1:-1]:
            axis = shape.index(layer.in_features, 1)
            return f"If the features are in axis {axis}, move them last with mg.moveaxis(x, {axis}, -1)."
        if len(shape) == 4:
            return f"For feature maps, add nn.Flatten() and build this layer with in_features={np.prod(shape[1:])}."
        if shape == (shape[0],) and layer.in_features == 1:
            return "For one feature in each example, add its axis with x[:, None]."
        return resize("in_features", shape[-1])
    if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)) and len(shape) > len(layer.kernel_size):
        channels = shape[-len(layer.kernel_size) - 1]
        return resize("in_channels", channels) if channels != layer.in_channels else None
    if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)) and len(shape) > 1:
        argument = "num_channels" if isinstance(layer, nn.GroupNorm) else "num_features"
        if not isinstance(layer, nn.GroupNorm) and len(shape) not in (
            (4,) if isinstance(layer, nn.BatchNorm2d) else (2, 3)
        ):
            return "BatchNorm2d is for batches of images, and BatchNorm1d for rows and sequences."
        if shape[1] != shape[-1] == getattr(layer, argument):
            return "Move the channels to axis 1 with mg.moveaxis(x, -1, 1)."
        return resize(argument, shape[1])
    if isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
        return resize("normalized_shape", shape[-len(layer.normalized_shape) :])
    if isinstance(layer, nn.MultiheadAttention) and shape[-1] != layer.embed_dim:
        return resize("embed_dim", shape[-1])
    if isinstance(layer, _RECURRENT) and shape[-1] != layer.input_size:
        if layer.input_size == 1:
            return "For one feature at each step, add its axis with x[..., None]."
        return resize("input_size", shape[-1])
    return None

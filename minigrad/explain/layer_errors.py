"""Adding to an error the layer that it happened in, the inputs that the layer got, and the likely fix.

`nn.Module` calls `name_the_layer` when an exception leaves a module's `forward`. A message of minigrad's has three
parts: `context` says where, `problem` says what is wrong, and `cure` says what to do. This file writes a context such
as "layer 'classifier.0' is Linear(784, 128), but its input has shape (32, 28, 28)", and suggests a more specific fix
where the layer's kind allows that.
"""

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

_UNPACK_THE_TUPLE = "Recurrent and attention layers return a tuple: unpack it, as in `x, _ = lstm(x)`, and pass on x."
# These errors have their messages rewritten. Other errors keep their messages.
_REWORDED_ERRORS = (ShapeError, AxisError, DTypeError, DeviceError, LabelError)
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)


def name_the_layer(error: Exception, layer: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Edit `error` in place so that it names `layer`, which was called with `args` and `kwargs`.

    An error in `_REWORDED_ERRORS` is reworded. Python's common errors keep their message, and gain a note.
    """
    # A failure in this function must not hide the user's error.
    with suppress(Exception):
        # Each enclosing module calls this too as the error passes through, but the innermost is the most useful.
        if vars(error).get("_names_a_layer"):
            return
        vars(error)["_names_a_layer"] = True
        modules = running_modules()
        inputs = [*args, *kwargs.values()]
        path = path_of(modules)
        title = title_of(layer)
        got = _inputs_in_words(inputs, error)
        if isinstance(error, MinigradError) and type(error) in _REWORDED_ERRORS:
            place = f"layer {path!r}" if path else "this module"
            _reword(error, modules, inputs, f"{place} is {title}", got)
        elif path and isinstance(error, (ValueError, IndexError, TypeError, AttributeError)):
            advice = f" {_UNPACK_THE_TUPLE}" if inputs and _is_tensor_tuple(inputs[0]) else ""
            error.add_note(f"This happened in layer {path!r}, {title}, where {got}.{advice}")


def _reword(error: MinigradError, modules: list[Module], inputs: list[Any], subject: str, got: str) -> None:
    """Give `error` a context that names the layer, and a more specific fix if one is known.

    `modules` are the running modules, the outermost first. `subject` describes the layer, and `got` its inputs.
    """
    layer = modules[-1]
    first = inputs[0] if inputs else None
    problem, cure = error.problem, error.cure
    is_built_in = type(layer).__module__.startswith("minigrad.")
    if _is_tensor_tuple(first) and is_built_in:
        problem, cure = "", _UNPACK_THE_TUPLE
    elif isinstance(error, DeviceError):
        cure = _device_fix(modules[0], layer, inputs) or cure
    elif isinstance(error, LabelError) and isinstance(layer, nn.Embedding):
        cure = "Count ids from 0, and make num_embeddings larger than the largest id."
    elif isinstance(error, ShapeError):
        shape = _shape_of(first)
        if shape and cure in ("", CHECK_THE_LAYER_BEFORE):  # A specific fix from the op itself is kept.
            cure = _shape_fix(layer, shape) or cure
    context = f"{subject}, {'but' if is_built_in else 'and'} {got}."
    # For an nn.Linear, the context that F.linear wrote would only repeat the new context, so it is dropped.
    error.reword(problem, cure, context if isinstance(layer, nn.Linear) else f"{context} {error.context}".strip())


def _is_tensor_tuple(value: object) -> bool:
    """Return whether `value` is a tuple that starts with a tensor, as the output of an LSTM is."""
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Tensor)


def _shape_of(value: object) -> tuple[int, ...] | None:
    """Return the shape of a tensor or an array, or None for any other value."""
    # While `mg.jit` traces a function, a `Proxy` takes the place of each number or array among its arguments.
    value = value.tensor if isinstance(value, Proxy) else value
    return value.shape if isinstance(value, (Tensor, np.ndarray)) else None


def _inputs_in_words(inputs: list[object], error: Exception) -> str:
    """Describe a layer's inputs, as in "its input has shape (4, 3)", with their devices or dtypes if those matter."""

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


def _device_fix(root: Module, layer: Module, inputs: list[object]) -> str | None:
    """Return advice on what to move to which device, or None. `root` is the outermost running module."""
    own = {str(tensor.device) for tensor in (*layer.parameters(), *layer.buffers())}
    given = {str(tensor.device) for tensor in tensors_in(inputs)}
    if len(own) == len(given) == 1 and own != given:
        (here,), (there,) = own, given
        if any(param.device == there for param in root.parameters()):
            return f"This layer is on '{here}', but others are on '{there}'. Move them all with model.to('{there}')."
        return f"Its weights are on '{here}'. Move the input with .to('{here}'), or the model with .to('{there}')."
    for name, value in vars(layer).items():
        is_unregistered = type(value) is Tensor and name not in buffer_names(layer)
        if is_unregistered and len(given) == 1 and str(value.device) not in given:
            return f"Its '{name}' is a plain tensor, which .to() leaves on '{value.device}'. Use register_buffer."
    if len(own | given) == 1:
        return f"A tensor made inside forward starts on 'cpu': make it with device='{(own | given).pop()}'."
    return None


def _shape_fix(layer: Module, shape: tuple[int, ...]) -> str | None:
    """Return advice for a built-in layer that refused an input of this shape, or None if there is none."""

    def resize(argument: str, size: object) -> str:
        return f"Build this layer with {argument}={size}, or change what comes before it."

    if isinstance(layer, nn.Linear):
        if layer.in_features in shape[1:-1]:
            axis = shape.index(layer.in_features, 1)
            return f"If the features are in axis {axis}, move them last with mg.moveaxis(x, {axis}, -1)."
        if len(shape) == 4:
            return f"For feature maps, add nn.Flatten() and build this layer with in_features={np.prod(shape[1:])}."
        if shape == (shape[0],) and layer.in_features == 1:
            return "If each example is a single number, add an axis for it with x[:, None]."
        return resize("in_features", shape[-1])
    if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)) and len(shape) > len(layer.kernel_size):
        channels = shape[-len(layer.kernel_size) - 1]
        return resize("in_channels", channels) if channels != layer.in_channels else None
    if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)) and len(shape) > 1:
        argument = "num_channels" if isinstance(layer, nn.GroupNorm) else "num_features"
        allowed_ndims = (4,) if isinstance(layer, nn.BatchNorm2d) else (2, 3)
        if not isinstance(layer, nn.GroupNorm) and len(shape) not in allowed_ndims:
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
            return "If each time step is a single number, add an axis for it with x[..., None]."
        return resize("input_size", shape[-1])
    return None

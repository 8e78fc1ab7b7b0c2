"""Saving and loading a model's weights, in a safetensors file whose tensors are named as in its `state_dict`.

`Module.save_weights` calls `save`, and `Module.load_weights` calls `load`.
"""

from __future__ import annotations

from minigrad.autodiff.models import Model, saved_tensors
from minigrad.core import Tensor, refuse_while_tracing
from minigrad.core.errors import CheckpointError, StateMismatchError
from minigrad.core.slots import set_result
from minigrad.files import sharded, tensor_files
from minigrad.files.loading import UnmatchedKeys, load_values
from minigrad.files.tensor_files import File

# A checkpoint holds other tensors too, so the names of its weights start with this.
MODEL_PREFIX = "model/"


def save(path: File, model: Model) -> None:
    """Write the model's parameters and buffers to a file."""
    tensor_files.write(path, "weights", saved_tensors(model), {})


def read_weights(path: File) -> dict[str, Tensor]:
    """Return the tensors that `model.load_weights` would load, by name and on the CPU, with no model needed.

    Args:
        path: A safetensors file of weights or a checkpoint, as a path or a binary file object. It may also be the
            folder of a downloaded model, or the JSON index of a model that is split over several files.

    Examples:
        >>> import io
        >>> file = io.BytesIO()
        >>> nn.Linear(3, 2, bias=False).save_weights(file)
        >>> {name: x.shape for name, x in mg.read_weights(io.BytesIO(file.getvalue())).items()}
        {'weight': (2, 3)}
    """
    refuse_while_tracing("loading a file", "Load it outside the function.")
    index = None
    if tensor_files.is_path(path):
        path = sharded.weights_file(path)
        index = sharded.find_index(path)
    if index is None:
        kind, tensors, _ = tensor_files.read(path)
    else:
        kind, tensors = None, sharded.read(index)
    prefix = MODEL_PREFIX if kind == "checkpoint" else ""
    # The tensors are marked as made from data, and not as the results of ops, so `+=` changes them in place.
    return {name.removeprefix(prefix): set_result(x, False) for name, x in tensors.items() if name.startswith(prefix)}


def load(path: File, model: Model, strict: bool) -> UnmatchedKeys:
    """Load a file's weights into the model, and return the names that only one of the two has."""
    try:
        return load_values(saved_tensors(model), read_weights(path), strict)
    except StateMismatchError as error:
        raise CheckpointError(error.problem, context=f"Cannot load {tensor_files.describe(path)}.") from None

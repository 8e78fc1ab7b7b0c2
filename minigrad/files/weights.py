"""A model's weights in a file of their own, keyed as in its `state_dict`."""

from __future__ import annotations

from minigrad.autodiff.models import Model, saved_tensors
from minigrad.core import Tensor, host_only
from minigrad.core.errors import CheckpointError, StateMismatchError
from minigrad.core.slots import set_result
from minigrad.files import sharded, tensor_files
from minigrad.files.loading import UnmatchedKeys, load_values
from minigrad.files.tensor_files import File

MODEL_PREFIX = "model/"  # of the weights inside a checkpoint


def save(path: File, model: Model) -> None:
    tensor_files.write(path, "weights", saved_tensors(model), {})


def read_weights(path: File) -> dict[str, Tensor]:
    """The tensors that `model.load_weights` would load, by name and on the CPU, with no model needed.

    >>> import io
    >>> nn.Linear(3, 2, bias=False).save_weights(file := io.BytesIO())
    >>> {name: x.shape for name, x in mg.read_weights(io.BytesIO(file.getvalue())).items()}
    {'weight': (2, 3)}
    """
    host_only("loading a file", "Load it outside the function.")
    index = None
    if tensor_files.is_path(path):
        path = sharded.weights_file(path)
        index = sharded.find_index(path)
    kind, tensors = tensor_files.read(path)[:2] if index is None else (None, sharded.read(index))
    prefix = MODEL_PREFIX if kind == "checkpoint" else ""
    return {name.removeprefix(prefix): set_result(x, False) for name, x in tensors.items() if name.startswith(prefix)}


def load(path: File, model: Model, strict: bool) -> UnmatchedKeys:
    try:
        return load_values(saved_tensors(model), read_weights(path), strict)
    except StateMismatchError as error:
        raise CheckpointError(error.problem, context=f"Cannot load {tensor_files.describe(path)}.") from None

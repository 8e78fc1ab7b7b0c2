"""A model's weights in a file of their own, keyed as in its `state_dict`."""

from __future__ import annotations

import os

from minigrad.autodiff.models import Model, saved_tensors
from minigrad.core.errors import CheckpointError, StateMismatchError
from minigrad.files import sharded, tensor_files
from minigrad.files.atomic import FilePath
from minigrad.files.loading import UnmatchedKeys, load_values

MODEL_PREFIX = "model/"  # of the weights inside a checkpoint


def save(path: FilePath, model: Model) -> None:
    tensor_files.write(path, "weights", saved_tensors(model), {})


def load(path: FilePath, model: Model, strict: bool) -> UnmatchedKeys:
    index = sharded.find_index(path)
    kind, tensors = tensor_files.read(path)[:2] if index is None else (None, sharded.read(index))
    prefix = MODEL_PREFIX if kind == "checkpoint" else ""
    values = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    try:
        return load_values(saved_tensors(model), values, strict)
    except StateMismatchError as error:
        raise CheckpointError(error.problem, context=f"Cannot load '{os.fspath(path)}'.") from None

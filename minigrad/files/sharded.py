"""Weights in several safetensors files, with a JSON index that says which holds each, as Hugging Face saves them."""

from __future__ import annotations

import json
import os
from pathlib import Path, PureWindowsPath

from minigrad.core import Tensor
from minigrad.core.errors import CheckpointError
from minigrad.files import tensor_files
from minigrad.files.atomic import FilePath

_NAMES_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


def weights_file(path: FilePath) -> FilePath:
    """`path` itself; or, if that is a model's folder, the file of weights or the index in it."""
    folder = Path(os.path.expanduser(path))
    if not folder.is_dir():
        return path
    for name in _NAMES_IN_A_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise IsADirectoryError(
        f"Cannot load '{os.fspath(path)}': it is a folder, with no {' or '.join(_NAMES_IN_A_FOLDER)} in it. "
        "Pass the path of the .safetensors file, or of the JSON index of a sharded model."
    )


def find_index(path: FilePath) -> Path | None:
    """`path`, if it is an index and not a file of tensors."""
    with open(index := Path(os.path.expanduser(path)), "rb") as file:
        return index if tensor_files.is_json(file.read(64)) else None


def read(index: Path) -> dict[str, Tensor]:
    """Every tensor that the index names, each from the shard that it names."""
    context, tensors = f"Cannot load '{index}':", {}
    for shard, names in _names_by_shard(index, context).items():
        # An index is downloaded with the model, and must not make us read elsewhere. This class knows both slashes.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise CheckpointError(f"its shard '{shard}' lies outside its folder.", context=context)
        if not os.path.isfile(path := index.parent / shard):
            raise CheckpointError(f"its shard '{shard}' is missing.", "Put every shard beside the index.", context)
        found = tensor_files.read(path).tensors
        if absent := [name for name in names if name not in found]:
            problem = f"it places '{absent[0]}' in '{shard}', which has no such tensor."
            raise CheckpointError(problem, "Are the index and the shards from the same save?", context)
        tensors.update({name: found[name] for name in names})
    return tensors


def _names_by_shard(index: Path, context: str) -> dict[str, list[str]]:
    try:
        with open(index, "rb") as file:
            places = json.loads(file.read(tensor_files.MAX_HEADER_BYTES)).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"it is not a safetensors file, nor valid JSON: {error}.", context=context) from None
    if not (isinstance(places, dict) and all(isinstance(shard, str) for shard in places.values())):
        problem = "it is JSON, but has no weight_map from names to files, as the index of a sharded model has."
        raise CheckpointError(problem, "Pass model.safetensors, or model.safetensors.index.json.", context)
    shards: dict[str, list[str]] = {}
    for name, shard in places.items():
        shards.setdefault(shard, []).append(name)
    return shards

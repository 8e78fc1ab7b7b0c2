"""Reading weights that are split over several safetensors files, as Hugging Face saves large models.

Each file is a "shard". A JSON file beside them, the "index", says which shard holds each tensor:

    {"weight_map": {"0.weight": "model-00001-of-00002.safetensors", ...}}

`mg.read_weights` uses this file when it is given a folder or an index.
"""

from __future__ import annotations

import json
import os
from pathlib import Path, PureWindowsPath

from minigrad.core import Tensor
from minigrad.core.errors import CheckpointError
from minigrad.files import tensor_files
from minigrad.files.atomic import FilePath

# The files to look for in a model's folder, in order of preference.
_NAMES_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


def weights_file(path: FilePath) -> FilePath:
    """If `path` is a model's folder, return the file of weights or the index in it. Otherwise return `path`."""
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
    """Return `path` if the file is a JSON index, and None if it is anything else, such as a file of tensors."""
    index = Path(os.path.expanduser(path))
    with open(index, "rb") as file:
        return index if tensor_files.is_json(file.read(tensor_files.BYTES_TO_IDENTIFY)) else None


def read(index: Path) -> dict[str, Tensor]:
    """Return every tensor that the index names, each read from the shard in which the index places it."""
    context = f"Cannot load '{index}':"
    tensors = {}
    for shard, names in _names_by_shard(index, context).items():
        # An index is downloaded with the model, so it is not trusted to name files outside the model's folder.
        # `PureWindowsPath` is used on every system because it splits at both kinds of slash.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise CheckpointError(f"its shard '{shard}' lies outside its folder.", context=context)
        path = index.parent / shard
        if not os.path.isfile(path):
            raise CheckpointError(f"its shard '{shard}' is missing.", "Put every shard beside the index.", context)
        found = tensor_files.read(path).tensors
        if absent := [name for name in names if name not in found]:
            problem = f"it places '{absent[0]}' in '{shard}', which has no such tensor."
            raise CheckpointError(problem, "Are the index and the shards from the same save?", context)
        tensors.update({name: found[name] for name in names})
    return tensors


def _names_by_shard(index: Path, context: str) -> dict[str, list[str]]:
    """Parse the index, and return the names of the tensors in each shard. `context` starts any error message."""
    try:
        with open(index, "rb") as file:
            weight_map = json.loads(file.read(tensor_files.MAX_HEADER_BYTES)).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"it is not a safetensors file, nor valid JSON: {error}.", context=context) from None
    if not (isinstance(weight_map, dict) and all(isinstance(shard, str) for shard in weight_map.values())):
        problem = "it is JSON, but has no weight_map from names to files, as the index of a sharded model has."
        raise CheckpointError(problem, "Pass model.safetensors, or model.safetensors.index.json.", context)
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(shard, []).append(name)
    return shards

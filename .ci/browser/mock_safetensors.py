"""The two functions of `safetensors.numpy` that minigrad calls, since PyPI has no wheel of it for a browser."""

import json
from pathlib import Path

import numpy as np


def save(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    data = b""
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


def save_file(arrays: dict[str, np.ndarray], path: str, metadata: dict[str, str]) -> None:
    Path(path).write_bytes(save(arrays, metadata))

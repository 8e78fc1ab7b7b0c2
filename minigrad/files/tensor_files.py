"""safetensors files with a kind, a version and a checksum. `docs/checkpoints.md` describes the format."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeGuard, cast

import numpy as np

from minigrad.core import CPU, Tensor, as_dtype, bool_, float32, host_only, wrap
from minigrad.core.errors import CheckpointError
from minigrad.core.slots import array_of
from minigrad.files.atomic import FilePath, replacing

File: TypeAlias = FilePath | BinaryIO

VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_BLANK = "0" * 64  # stands in the checksum's place while the file is hashed
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "u1"}  # any byte but 0 is true
_DTYPES |= {f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)}


class Contents(NamedTuple):
    kind: str | None  # "weights" or "checkpoint"; None if minigrad did not write the file
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def is_path(file: File) -> TypeGuard[FilePath]:
    """Whether it is a path, rather than a file object."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("Weights are bytes, and this file is open for text. Open it with 'rb' or 'wb'.")
    if not (isinstance(file, str | os.PathLike) or hasattr(file, "read") or hasattr(file, "write")):
        cure = " Wrap the contents of a file in io.BytesIO." * isinstance(file, bytes | bytearray | memoryview)
        raise TypeError(f"Expected a path or a binary file object, not {type(file).__name__}.{cure}")
    return isinstance(file, str | os.PathLike)


def describe(file: File) -> str:
    name = os.fspath(file) if is_path(file) else getattr(file, "name", None)
    return f"'{name}'" if isinstance(name, str) else f"this {type(file).__name__}"


def write(path: File, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save, save_file

    host_only("saving a file", "Save it outside the function.")
    # The library writes an array's memory as it lies, so it must lie in order.
    arrays = {
        name: np.asarray(array_of(tensor), order="C") if tensor.device.kind == "cpu" else tensor.numpy()
        for name, tensor in tensors.items()
    }
    ours = {"minigrad.kind": kind, "minigrad.version": str(VERSION), "minigrad.sha256": _BLANK}
    metadata = {"format": "pt", **ours, **metadata}
    if not is_path(path):
        _seal(contents := io.BytesIO(save(arrays, metadata)))
        cast(BinaryIO, path).write(contents.getvalue())
        return
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot save {describe(path)}: {error}. Any earlier file is unchanged.") from None
        with open(draft, "rb+") as file:
            _seal(file)


def _seal(file: Any) -> None:
    """Put the checksum in its place."""
    header = file.read(8 + int.from_bytes(file.read(8), "little"))
    file.seek(0)
    checksum = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(8 + header.index(_entry(_BLANK)))
    file.write(_entry(checksum))


def _entry(checksum: str) -> bytes:
    return f'"minigrad.sha256":"{checksum}"'.encode(errors="replace")


def read(path: File) -> Contents:
    """All of a file, checked. Half-precision floats are widened to float32.

    This reads the format by hand: the library cannot give NumPy bfloat16, and maps a second copy into memory.
    """
    host_only("loading a file", "Load it outside the function.")
    if is_path(path) and os.path.isdir(os.path.expanduser(path)):
        raise IsADirectoryError(f"Cannot load {describe(path)}: it is a folder. Add the name of the file in it.")
    try:
        if not is_path(path):  # it may be a stream that cannot seek
            return _read(io.BytesIO(data := cast(BinaryIO, path).read()), len(data))
        with open(os.path.expanduser(path), "rb") as file:
            return _read(file, os.fstat(file.fileno()).st_size)
    except CheckpointError as error:
        cure = error.cure
        if not is_path(path) and not data:
            cure = "If it has just been written, go back to its start with .seek(0)."
        raise CheckpointError(error.problem, cure, f"Cannot load {describe(path)}:") from None


def _read(file: io.BufferedIOBase, size: int) -> Contents:
    start = file.read(64)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
        raise CheckpointError(*_what_it_is(start))
    if 8 + length > size:
        raise CheckpointError(f"it is truncated, or damaged: its header alone needs {length:,} of {size:,} bytes.")
    file.seek(8)
    header = file.read(length)
    metadata, entries = _parse_header(header)
    if (claimed := 8 + length + sum(entry.length for entry in entries)) != size:
        problem = "is truncated" if claimed > size else "has extra bytes at its end"
        raise CheckpointError(f"it {problem}, or is damaged: its header describes {claimed:,} bytes, not {size:,}.")

    is_ours = any(key.startswith("minigrad.") for key in metadata)
    version, checksum = metadata.get("minigrad.version", ""), metadata.get("minigrad.sha256", "")
    if version.isascii() and version.isdigit() and int(version[:9]) > VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this minigrad reads up to {VERSION}.", "Upgrade it."
        )
    digest = hashlib.sha256(start[:8] + header.replace(_entry(checksum), _entry(_BLANK)))
    tensors = {}
    for entry in entries:
        stored = np.empty(entry.shape, _DTYPES[entry.dtype])
        its_bytes = stored.reshape(-1).view(np.uint8).data
        if file.readinto(its_bytes) != entry.length:
            raise CheckpointError("it was truncated while it was being read.")
        if is_ours:
            digest.update(its_bytes)
        tensors[entry.name] = wrap(_decoded(stored, entry.dtype), CPU)
    if is_ours and digest.hexdigest() != checksum:
        raise CheckpointError("it is damaged: its contents do not match its checksum.", "Use an earlier copy.")
    return Contents(metadata.get("minigrad.kind"), tensors, metadata)


def is_json(start: bytes) -> bool:
    """Whether a file that starts so is a JSON object. A safetensors header's length has four zero bytes in a row."""
    return b"\0" * 4 not in start[:8] and start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")


def _what_it_is(start: bytes) -> tuple[str, str]:
    if start.startswith(b"PK\x03\x04") and b".npy" in start:
        return "it is a NumPy archive.", "Use model.load_state_dict(np.load(path))."
    if start.startswith(b"PK\x03\x04") or (start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")):
        return "it is a pickle, as torch.save writes, and loading one can run any code.", (
            "If you trust it, convert it with PyTorch: "
            "safetensors.torch.save_file(torch.load(path, weights_only=True), 'weights.safetensors')."
        )
    if start.startswith(b"version https://git-lfs"):
        return "it is only a Git LFS pointer.", "Run `git lfs pull` to get the file."
    if is_json(start):
        return "it is JSON, not a safetensors file.", "For the index of a sharded model, use model.load_weights(path)."
    if len(start) < 10:
        return "it is empty or truncated.", ""
    return "it is not a safetensors file, or its start is damaged.", ""


class _Entry(NamedTuple):
    begin: int
    length: int
    name: str
    dtype: str
    shape: tuple[int, ...]


def _parse_header(header: bytes) -> tuple[dict[str, str], list[_Entry]]:
    """The metadata, and the tensors in the order in which they fill the rest of the file."""
    try:
        table: dict[str, Any] = json.loads(header.decode())
        metadata = table.pop("__metadata__", None) or {}
        entries = []
        for name, info in table.items():
            (begin, end), shape = info["data_offsets"], tuple(info["shape"])
            if not all(type(n) is int and 0 <= n < 2**62 for n in (begin, end, *shape)) or len(shape) > 32:
                raise ValueError(name)
            entries.append(_Entry(begin, end - begin, name, str(info["dtype"]), shape))
        if not all(type(value) is str for value in metadata.values()):
            raise ValueError("metadata")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CheckpointError("it is damaged: its header cannot be read.") from None
    position = 0
    for entry in sorted(entries):
        if entry.dtype not in _DTYPES:
            raise CheckpointError(f"'{entry.name}' has the dtype {entry.dtype}, which minigrad cannot read.")
        needed = math.prod(entry.shape) * np.dtype(_DTYPES[entry.dtype]).itemsize
        if (entry.begin, entry.length) != (position, needed) or math.prod(filter(None, entry.shape)) > 2**58:
            raise CheckpointError(f"it is damaged: the place of '{entry.name}' does not fit its shape.")
        position += entry.length
    return metadata, sorted(entries)


def _decoded(stored: np.ndarray, kind: str) -> np.ndarray:
    """The stored values in a dtype that tensors have, and in this machine's byte order."""
    if kind == "BF16":  # the upper half of a float32
        widened = np.empty(stored.shape, float32)
        np.left_shift(stored, 16, out=widened.view(np.uint32), dtype=np.uint32)
        return widened
    dtype = {"F16": float32, "BOOL": bool_}.get(kind) or as_dtype(stored.dtype)
    return stored.astype(dtype, copy=False)

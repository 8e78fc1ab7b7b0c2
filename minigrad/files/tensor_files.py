"""Writing and reading safetensors files, the format of minigrad's weights and checkpoints.

A safetensors file has three parts:

1. Eight bytes with the length of the header, as a little-endian integer.
2. The header, a JSON object that gives each tensor's dtype, shape and place, and holds "metadata", a map of strings.
3. The bytes of the tensors, one after another.

minigrad adds three entries to the metadata: the kind of file ("weights" or "checkpoint"), the format's version, and a
SHA-256 checksum of the whole file. A file cannot contain its own hash, so the hash is taken with 64 zeros in the
checksum's place. `docs/checkpoints.md` has the details.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeGuard, cast

import numpy as np

from minigrad.core import CPU, Tensor, as_dtype, bool_, float32, refuse_while_tracing, wrap
from minigrad.core.errors import CheckpointError
from minigrad.core.slots import array_of
from minigrad.files.atomic import FilePath, replacing

File: TypeAlias = FilePath | BinaryIO  # a path, or a file object that is open for bytes

VERSION = 1  # of minigrad's additions to the format
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
BYTES_TO_IDENTIFY = 64  # how much of a file's start is read to tell what sort of file it is
_LENGTH_BYTES = 8  # the size of the number at the start of a file, which is the header's length
_BLANK_CHECKSUM = "0" * 64  # takes the checksum's place while the file is hashed

# A header with more than these is taken to be damaged, before NumPy is asked to make such an array.
_MAX_AXES = 32
_MAX_NUMBER = 2**62  # an offset or the length of an axis must be below this
_MAX_ELEMENTS = 2**58  # counted without the axes of length 0, since NumPy limits the others even in an empty array

# The NumPy dtype to read each of the format's dtypes as. NumPy has no bfloat16, so that is read as raw 16-bit words.
# Booleans are read as bytes, of which any but 0 is true.
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "BOOL": "u1",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "<u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
}


class Contents(NamedTuple):
    """All that a safetensors file holds."""

    kind: str | None  # "weights" or "checkpoint"; None if minigrad did not write the file
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def is_path(file: File) -> TypeGuard[FilePath]:
    """Return True for a path and False for a binary file object. Raise for anything else."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("Weights are bytes, and this file is open for text. Open it with 'rb' or 'wb'.")
    if not (isinstance(file, str | os.PathLike) or hasattr(file, "read") or hasattr(file, "write")):
        message = f"Expected a path or a binary file object, not {type(file).__name__}."
        if isinstance(file, bytes | bytearray | memoryview):
            message += " Wrap the contents of a file in io.BytesIO."
        raise TypeError(message)
    return isinstance(file, str | os.PathLike)


def describe(file: File) -> str:
    """Return the file's name in quotes for an error message, or a phrase like "this BytesIO" if it has no name."""
    name = os.fspath(file) if is_path(file) else getattr(file, "name", None)
    return f"'{name}'" if isinstance(name, str) else f"this {type(file).__name__}"


def write(path: File, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write the tensors and the metadata, with the `kind` of file, the version and a checksum.

    A path is replaced atomically. A file object is written from its present position, and need not be able to seek.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save, save_file

    refuse_while_tracing("saving a file", "Save it outside the function.")
    # The safetensors library copies an array's memory and ignores its strides, so each array must be in C order.
    arrays = {
        name: np.asarray(array_of(tensor), order="C") if tensor.device.kind == "cpu" else tensor.numpy()
        for name, tensor in tensors.items()
    }
    ours = {"minigrad.kind": kind, "minigrad.version": str(VERSION), "minigrad.sha256": _BLANK_CHECKSUM}
    # The format "pt" tells other tools that the tensors are laid out as PyTorch's are.
    metadata = {"format": "pt", **ours, **metadata}
    if not is_path(path):
        contents = io.BytesIO(save(arrays, metadata))
        _fill_in_checksum(contents)
        cast(BinaryIO, path).write(contents.getvalue())
        return
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot save {describe(path)}: {error}. Any earlier file is unchanged.") from None
        with open(draft, "rb+") as file:
            _fill_in_checksum(file)


def _fill_in_checksum(file: io.BytesIO | io.BufferedRandom) -> None:
    """Hash a file that was written with a blank checksum, and overwrite the blank with the hash."""
    header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    header = file.read(header_length)
    file.seek(0)
    checksum = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(_LENGTH_BYTES + header.index(_checksum_entry(_BLANK_CHECKSUM)))
    file.write(_checksum_entry(checksum))


def _checksum_entry(checksum: str) -> bytes:
    """Return the bytes of the checksum's entry, as they appear in the header."""
    return f'"minigrad.sha256":"{checksum}"'.encode(errors="replace")


def read(path: File) -> Contents:
    """Return all that a file holds, or raise `CheckpointError` if it is damaged. 16-bit floats are widened to float32.

    This parses the format itself. The safetensors library cannot return bfloat16 through NumPy, and it maps the file
    into memory, which makes a second copy.
    """
    refuse_while_tracing("loading a file", "Load it outside the function.")
    if is_path(path) and os.path.isdir(os.path.expanduser(path)):
        raise IsADirectoryError(f"Cannot load {describe(path)}: it is a folder. Add the name of the file in it.")
    try:
        if not is_path(path):
            # A file object may be a stream that cannot seek, so all of it is read into memory first.
            data = cast(BinaryIO, path).read()
            return _read(io.BytesIO(data), len(data))
        with open(os.path.expanduser(path), "rb") as file:
            return _read(file, os.fstat(file.fileno()).st_size)
    except CheckpointError as error:
        remedy = error.cure
        if not is_path(path) and not data:
            remedy = "If it has just been written, go back to its start with .seek(0)."
        raise CheckpointError(error.problem, remedy, f"Cannot load {describe(path)}:") from None


def _read(file: io.BufferedIOBase, size: int) -> Contents:
    """Read and check an open file of `size` bytes. Each error's text goes on from "Cannot load <the file>:"."""
    start = file.read(BYTES_TO_IDENTIFY)
    length_bytes, header_start = start[:_LENGTH_BYTES], start[_LENGTH_BYTES:]
    length = int.from_bytes(length_bytes, "little")
    if not header_start.startswith(b"{") or length > MAX_HEADER_BYTES:
        raise CheckpointError(*_diagnose(start))
    if _LENGTH_BYTES + length > size:
        raise CheckpointError(f"it is truncated, or damaged: its header alone needs {length:,} of {size:,} bytes.")
    file.seek(_LENGTH_BYTES)
    header = file.read(length)
    metadata, entries = _parse_header(header)
    # Checking the size first means that a damaged header cannot cause a huge allocation.
    claimed = _LENGTH_BYTES + length + sum(entry.length for entry in entries)
    if claimed != size:
        problem = "is truncated" if claimed > size else "has extra bytes at its end"
        raise CheckpointError(f"it {problem}, or is damaged: its header describes {claimed:,} bytes, not {size:,}.")

    # Files that other tools have written have no version and no checksum.
    is_ours = any(key.startswith("minigrad.") for key in metadata)
    version = metadata.get("minigrad.version", "")
    checksum = metadata.get("minigrad.sha256", "")
    # Only the first digits are converted, since `int` refuses a very long string.
    if version.isascii() and version.isdigit() and int(version[:9]) > VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this minigrad reads up to {VERSION}.", "Upgrade it."
        )
    digest = hashlib.sha256(length_bytes + header.replace(_checksum_entry(checksum), _checksum_entry(_BLANK_CHECKSUM)))
    tensors = {}
    for entry in entries:
        stored = np.empty(entry.shape, _DTYPES[entry.dtype])
        buffer = stored.reshape(-1).view(np.uint8).data
        if file.readinto(buffer) != entry.length:
            raise CheckpointError("it was truncated while it was being read.")
        if is_ours:
            digest.update(buffer)
        tensors[entry.name] = wrap(_decoded(stored, entry.dtype), CPU)
    if is_ours and digest.hexdigest() != checksum:
        raise CheckpointError("it is damaged: its contents do not match its checksum.", "Use an earlier copy.")
    return Contents(metadata.get("minigrad.kind"), tensors, metadata)


def is_json(start: bytes) -> bool:
    """Return whether a file that begins with the bytes `start` is a JSON object."""
    # A safetensors file may also begin with the byte of "{". But its header's length has four zero bytes in a row.
    if b"\0" * 4 in start[:_LENGTH_BYTES]:
        return False
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")


def _diagnose(start: bytes) -> tuple[str, str]:
    """Guess from its first bytes what a file is that is not safetensors, and return `(the problem, the remedy)`."""
    is_zip = start.startswith(b"PK\x03\x04")  # `np.savez` and `torch.save` both write zip archives
    is_pickle = start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")  # the second byte is the protocol
    if is_zip and b".npy" in start:
        return "it is a NumPy archive.", "Use model.load_state_dict(np.load(path))."
    if is_zip or is_pickle:
        return "it is a pickle, as torch.save writes, and loading one can run any code.", (
            "If you trust it, convert it with PyTorch: "
            "safetensors.torch.save_file(torch.load(path, weights_only=True), 'weights.safetensors')."
        )
    if start.startswith(b"version https://git-lfs"):
        return "it is only a Git LFS pointer.", "Run `git lfs pull` to get the file."
    if is_json(start):
        return "it is JSON, not a safetensors file.", "For the index of a sharded model, use model.load_weights(path)."
    if len(start) < _LENGTH_BYTES + len("{}"):  # shorter than a file with no tensors
        return "it is empty or truncated.", ""
    return "it is not a safetensors file, or its start is damaged.", ""


class _TensorEntry(NamedTuple):
    """What the header says about one tensor. The order of the fields makes entries sort by their place in the file."""

    begin: int  # the offset in bytes from the end of the header
    length: int  # in bytes
    name: str
    dtype: str
    shape: tuple[int, ...]


def _parse_header(header: bytes) -> tuple[dict[str, str], list[_TensorEntry]]:
    """Return the metadata, and the tensors' entries in the order in which they fill the rest of the file."""
    try:
        table: dict[str, Any] = json.loads(header.decode())
        metadata = table.pop("__metadata__", None) or {}
        entries = []
        for name, info in table.items():
            begin, end = info["data_offsets"]
            shape = tuple(info["shape"])
            if not all(type(n) is int and 0 <= n < _MAX_NUMBER for n in (begin, end, *shape)) or len(shape) > _MAX_AXES:
                raise ValueError(name)
            entries.append(_TensorEntry(begin, end - begin, name, str(info["dtype"]), shape))
        if not all(type(value) is str for value in metadata.values()):
            raise ValueError("metadata")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CheckpointError("it is damaged: its header cannot be read.") from None

    # The tensors must follow one another with no gap and no overlap, each as long as its shape and dtype need.
    position = 0
    for entry in sorted(entries):
        if entry.dtype not in _DTYPES:
            raise CheckpointError(f"'{entry.name}' has the dtype {entry.dtype}, which minigrad cannot read.")
        needed = math.prod(entry.shape) * np.dtype(_DTYPES[entry.dtype]).itemsize
        is_too_large = math.prod(n for n in entry.shape if n) > _MAX_ELEMENTS
        if entry.begin != position or entry.length != needed or is_too_large:
            raise CheckpointError(f"it is damaged: the place of '{entry.name}' does not fit its shape.")
        position += entry.length
    return metadata, sorted(entries)


def _decoded(stored: np.ndarray, kind: str) -> np.ndarray:
    """Return the stored values in a dtype that tensors support, and in this machine's byte order."""
    if kind == "BF16":  # a bfloat16 is the upper 16 bits of a float32
        widened = np.empty(stored.shape, float32)
        np.left_shift(stored, 16, out=widened.view(np.uint32), dtype=np.uint32)
        return widened
    dtype = {"F16": float32, "BOOL": bool_}.get(kind) or as_dtype(stored.dtype)
    return stored.astype(dtype, copy=False)

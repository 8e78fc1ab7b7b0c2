"""The IDX format of MNIST: two zero bytes, a type code, the number of axes, their sizes, then the data."""

from __future__ import annotations

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 20
_BEST_GZIP_RATIO = 1032  # deflate cannot pack more bytes than this into one
# By a file's first two bytes: what it is, and what to do with it.
_OTHER_FORMATS = {
    b"PK": "a zip archive: unpack it",
    b"7z": "a 7-Zip archive: unpack it",
    b"\x1f\x8b": "gzipped twice: unpack it once",
    b"\xfd7": "compressed with xz: unpack it with `xz -d`",
    b"BZ": "compressed with bzip2: unpack it with `bzip2 -d`",
    b"\x28\xb5": "compressed with Zstandard: unpack it with `zstd -d`",
}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an IDX file, plain or gzipped whatever its name.

    A file that does not hold just what its header claims raises `ValueError` before the array is made.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot read '{os.fspath(path)}' as IDX: it is a folder. Add the name of a file.")
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            return _read(gzip.GzipFile(fileobj=file) if is_gzip else file, file_size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = f"its gzip data is truncated or damaged ({error}). Download it again"
        except ValueError as error:
            problem = str(error)
    raise ValueError(f"Cannot read '{os.fspath(path)}' as IDX: {problem}.")


def _read(stream: io.BufferedIOBase, file_size: int) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4:
        raise ValueError("it is empty, or truncated inside its header")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] > 32:
        kind = _OTHER_FORMATS.get(magic[:2])
        raise ValueError(f"it is {kind}" if kind else f"it starts with {magic!r}, which is no IDX header")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError("it is truncated inside its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])

    claimed, start = math.prod(shape) * dtype.itemsize, stream.tell()
    claim = f"its header claims shape {shape}, which is {claimed:,} bytes"
    if not isinstance(stream, gzip.GzipFile):
        held = file_size - start
    elif claimed > file_size * _BEST_GZIP_RATIO:
        raise ValueError(f"{claim}, more than a gzip file of {file_size:,} bytes can hold. It is truncated or damaged")
    else:  # only unpacking tells, so do that once without keeping anything
        held = 0
        while held <= claimed and (chunk := stream.read(_CHUNK)):
            held += len(chunk)
        stream.seek(start)
    if held < claimed:
        raise ValueError(f"{claim}, but it holds only {held:,}. It is truncated: download it again")
    if held > claimed:
        raise ValueError(f"{claim}, but it holds more. The header is wrong, or two files were joined")

    data = np.empty(claimed, np.uint8)
    for offset in range(0, claimed, _CHUNK):
        chunk = stream.read(_CHUNK)
        data[offset : offset + _CHUNK] = np.frombuffer(chunk, np.uint8)
    return data.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)

"""`mg.export`: checking its arguments, and picking the format."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrad.core import host_only, mode
from minigrad.core.errors import JitError
from minigrad.exporters.traces import Subject
from minigrad.files.atomic import FilePath

# Each has `write(subject, path, dynamic_batch)`, and is loaded when it is needed.
_WRITERS = {".c": "minigrad.exporters.c_files", ".onnx": "minigrad.exporters.onnx_files"}


def export(f: Callable[..., Any], args: tuple[Any, ...], path: FilePath, *, dynamic_batch: bool = False) -> None:
    """Write a module or a function to a file that runs without Python, with the weights inside.

    `args` are example inputs. Each tensor, array and number among them becomes an input of the file, with that shape
    and dtype. The suffix of `path` gives the format:

    - `name.onnx`. With `dynamic_batch`, the first axis is free.
    - `name.c`, with `name.h` beside it: `int name(const float *input, ..., float *output, ...)`. It returns 0, or the
      number of a failed check. It needs only libm. A training step keeps its state between calls.

    Exporting takes no step and changes nothing. What a file could not repeat raises a `JitError` with the line.
    """
    if not callable(f):
        raise TypeError(f"mg.export takes a module or a function first, not {type(f).__name__}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}. For one, write (x,).")
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file name, such as 'model.onnx' or 'model.c', not {type(path).__name__}.")
    if not isinstance(dynamic_batch, bool):
        raise TypeError(f"dynamic_batch must be True or False, not {dynamic_batch!r}.")
    if (file := Path(os.fsdecode(path))).suffix not in _WRITERS:
        raise ValueError(f"The suffix gives the format, so '{file}' must end in {' or '.join(_WRITERS)}.")
    host_only("mg.export", "Call it outside the function.")
    if mode.interpreter is not None or mode.differentiating:
        raise JitError("mg.export cannot run inside a transform or an observer.", "Call it outside.")
    importlib.import_module(_WRITERS[file.suffix]).write(Subject(f, args), file, dynamic_batch)

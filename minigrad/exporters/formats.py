"""`mg.export`, which checks its arguments and hands the function to the writer of the requested format."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from pathlib import Path

from minigrad.core import mode, refuse_while_tracing
from minigrad.core.errors import JitError
from minigrad.exporters.traces import FunctionToExport
from minigrad.files.atomic import FilePath

# The module that writes each format. Each has `write(target, path, dynamic_batch)`, and is imported on first use.
_WRITERS = {".c": "minigrad.exporters.c_files", ".onnx": "minigrad.exporters.onnx_files"}


def export(f: Callable[..., object], args: tuple[object, ...], path: FilePath, *, dynamic_batch: bool = False) -> None:
    """Write a module or a function to a file that runs without Python, with the weights inside.

    `f` is traced on the example inputs, as by `mg.jit`, and the file repeats the ops of that trace. Exporting changes
    nothing: if `f` is a training step, the step is not taken. The suffix of `path` chooses the format:

    - `name.onnx` is a model for an ONNX runtime. Writing it needs the `onnx` package.
    - `name.c` is C source that needs only the C maths library, and `name.h` is written beside it. They declare
      `int name(const float *input, ..., float *output, ...)`, which returns 0, or the number of a check that failed,
      such as an index out of range. An exported training step keeps its state between calls.

    Args:
        f: The module or function. Call `eval()` on a module first, if the file is to make predictions.
        args: A tuple of example inputs. Each tensor, array and number among them becomes an input of the file, with
            the example's shape and dtype.
        path: The file to write, which must end in `.c` or `.onnx`.
        dynamic_batch: Whether an ONNX file accepts any batch size. The batch is the first axis of the first input
            that has axes, and of every other input whose first axis is as long. A C file always has fixed shapes.

    Raises:
        JitError: If `f` does something that a file could not repeat, such as branching in Python on a tensor's
            value. The message gives the line and a remedy.
        FileExistsError: If the header would replace a file that `mg.export` did not write.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mg.export(lambda x: 2 * x, (mg.ones(3),), f"{folder}/twice.c")
        ...     header = pathlib.Path(folder, "twice.h").read_text()
        >>> "int twice(const float *in_x, float *out);" in header
        True
    """
    if not callable(f):
        raise TypeError(f"mg.export takes a module or a function first, not {type(f).__name__}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}. For one, write (x,).")
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file name, such as 'model.onnx' or 'model.c', not {type(path).__name__}.")
    if not isinstance(dynamic_batch, bool):
        raise TypeError(f"dynamic_batch must be True or False, not {dynamic_batch!r}.")
    file = Path(os.fsdecode(path))
    if file.suffix not in _WRITERS:
        raise ValueError(f"The suffix gives the format, so '{file}' must end in {' or '.join(_WRITERS)}.")
    refuse_while_tracing("mg.export", "Call it outside the function.")
    # An observer is a debugging tool that watches each op, such as `mg.detect_anomaly`.
    if mode.interpreter is not None or mode.differentiating:
        raise JitError("mg.export cannot run inside a transform or an observer.", "Call it outside.")
    writer = importlib.import_module(_WRITERS[file.suffix])
    writer.write(FunctionToExport(f, args), file, dynamic_batch)

"""minigrad's exceptions, and the helpers that point a message at the user's own line of code.

Each exception also inherits from the built-in exceptions that a user would expect, so `except ValueError` catches a
`ShapeError`.
"""

import os
import sys
import warnings
from contextvars import ContextVar
from types import FrameType
from typing import ClassVar

import numpy as np

__all__ = ["AnomalyError", "CheckpointError", "DTypeError", "DeviceError", "JitError", "ShapeError", "TapeError"]

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The starts of the file names of the standard library and of NumPy, whose frames are not the user's code either.
_LIBRARIES = ("<frozen", *(os.path.dirname(path) + os.sep for path in (os.__file__, os.path.dirname(np.__file__))))
# The advice for an input of the wrong size. A function such as `F.linear` sees no layers, so it cannot be more precise.
# `explain/layer_errors.py` recognises this text, and replaces it if it can tell more.
CHECK_THE_LAYER_BEFORE = "Check the layer before."


class MinigradError(Exception):
    """The base class of minigrad's exceptions. The message has up to three parts, which are also attributes.

    Attributes:
        context: Where the error happened, such as a layer or a line. It comes first in the message.
        problem: What went wrong.
        cure: What the user can do about it.
    """

    def __init__(self, problem: str = "", cure: str = "", context: str = "") -> None:
        self.reword(problem, cure, context)

    def reword(self, problem: str, cure: str, context: str) -> None:
        """Replace the parts of the message. A caller that knows more, such as the layer's name, can improve it."""
        self.problem, self.cure, self.context = problem, cure, context
        self.args = (" ".join(str(part) for part in (context, problem, cure) if part),)


class ShapeError(MinigradError, ValueError):
    """Raised when the shapes of tensors do not fit together, or do not fit the operation."""


class AxisError(ShapeError, IndexError):
    """Raised for an axis that the tensor does not have."""


class LabelError(MinigradError, IndexError, ValueError):
    """Raised for a class label that the logits have no column for."""


class DeviceError(MinigradError, ValueError):
    """Raised for a device that does not exist or does not work, and for an op on tensors on different devices."""


class DTypeError(MinigradError, TypeError, ValueError):
    """Raised for an element type that minigrad, or one of its ops, does not support."""


class ComplexOperandError(DTypeError):
    """Raised for a complex value where only a real tensor will do. See `ops/complex_operands.py`."""

    def __init__(self, problem: str = "", cure: str = "", context: str = "") -> None:
        usual_cure = "Work on z.real and z.imag, or on abs(z) and mg.angle(z), and join parts with mg.complex(re, im)."
        super().__init__(problem, cure or usual_cure, context)


class TapeError(MinigradError, RuntimeError):
    """Raised when a gradient would be wrong or missing, as after a tensor that `backward` needs was overwritten."""


class JitError(MinigradError, RuntimeError):
    """Raised when a function under `mg.jit` does something that compiled code cannot do the way eager mode does."""

    # While `mg.jit` traces a function, every JitError that this thread creates is added to this list. So the trace
    # fails even if the function catches the error and carries on.
    noted: ClassVar[ContextVar[list["JitError"]]] = ContextVar("refusals")

    def __init__(self, problem: str = "", cure: str = "", context: str = "") -> None:
        super().__init__(problem, cure, context)
        self.noted.get([]).append(self)


class NeedsEagerMode(JitError):
    """Raised when compiled code cannot handle one call. If nothing has changed yet, `mg.jit` runs the call eagerly.

    Args:
        cause: Why this call cannot run as compiled code, as a clause.
        cure: What the user could write instead.
        line: The user's line, as `file:line`.
        is_repeatable: Whether all that the call has done so far can be undone, so that it is safe to start again.
    """

    def __init__(self, cause: str = "", cure: str = "", line: str = "", is_repeatable: bool = False) -> None:
        super().__init__(f"This call cannot run as compiled code: {cause}.", cure, f"{line}:")
        self.cause = f"{line}: {cause}"
        self.is_repeatable = is_repeatable


class AnomalyError(MinigradError, FloatingPointError, RuntimeError):
    """Raised by `mg.detect_anomaly` for the op that made a NaN or an infinity. It is a RuntimeError, as in PyTorch."""


class StateMismatchError(ShapeError, RuntimeError):
    """Raised when saved values do not fit the object that loads them. It is a RuntimeError too, as in PyTorch."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("These values do not fit, so none was loaded:\n  " + "\n  ".join(problems))
        self.problems = problems

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.problems,), vars(self) | {"args": self.args}


class CheckpointError(MinigradError, ValueError):
    """Raised for a weights file or a checkpoint that is damaged, is in another format, or does not fit the model."""


def _user_frame(start: FrameType) -> tuple[FrameType, int]:
    """Return the innermost frame of the user's code, and its depth on the stack, where `start` has the depth 1.

    If all the frames belong to minigrad, NumPy or the standard library, return the innermost frame outside minigrad.
    """
    library_frames = []
    depth = 1
    frame: FrameType | None = start
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(PACKAGE_FOLDER):
            if not path.startswith(_LIBRARIES):
                return frame, depth
            library_frames.append((frame, depth))
        frame = frame.f_back
        depth += 1
    return library_frames[0] if library_frames else (start, 1)


def user_line(start: FrameType | None = None) -> str:
    """Return the line of the user's code that is running, as `file:line`. The search begins at the frame `start`."""
    frame, _ = _user_frame(start or sys._getframe())
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's own line, however deep inside minigrad this call is."""
    warnings.warn(message, category, stacklevel=_user_frame(sys._getframe())[1])

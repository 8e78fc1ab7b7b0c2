"""minigrad's exceptions, and the helpers that point a message at the user's own line."""

import os
import sys
import warnings
from contextvars import ContextVar
from types import FrameType
from typing import ClassVar

import numpy as np

__all__ = ["AnomalyError", "CheckpointError", "DTypeError", "DeviceError", "JitError", "ShapeError", "TapeError"]

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("<frozen", *(os.path.dirname(path) + os.sep for path in (os.__file__, os.path.dirname(np.__file__))))
CHECK_THE_LAYER_BEFORE = "Check the layer before."  # all the cure that a function can give, since it sees no layers


class MinigradError(Exception):
    """An error in up to three parts: the `context` that it happened in, the `problem`, and its `cure`."""

    def __init__(self, problem: str = "", cure: str = "", context: str = "") -> None:
        self.reword(problem, cure, context)

    def reword(self, problem: str, cure: str, context: str) -> None:
        self.problem, self.cure, self.context = problem, cure, context
        self.args = (" ".join(str(part) for part in (context, problem, cure) if part),)


class ShapeError(MinigradError, ValueError):
    """Shapes that do not fit together."""


class AxisError(ShapeError, IndexError):
    """An axis that the tensor does not have."""


class LabelError(MinigradError, IndexError, ValueError):
    """A class label that the logits have no column for."""


class DeviceError(MinigradError, ValueError):
    """A device that does not exist, or tensors on different devices."""


class DTypeError(MinigradError, TypeError, ValueError):
    """An element type that minigrad, or one of its ops, does not support."""


class TapeError(MinigradError, RuntimeError):
    """A use of the tape that would give a wrong gradient, or none."""


class JitError(MinigradError, RuntimeError):
    """Something that a compiled function cannot do the way the plain one does."""

    # Those made in this thread while a function is recorded. The function may catch one, but must not go on.
    noted: ClassVar[ContextVar[list["JitError"]]] = ContextVar("refusals")

    def __init__(self, problem: str = "", cure: str = "", context: str = "") -> None:
        super().__init__(problem, cure, context)
        self.noted.get([]).append(self)


class NeedsEagerMode(JitError):
    """A call that compiled code cannot take. If nothing has changed yet, `mg.jit` runs it in eager mode instead."""

    def __init__(self, cause: str = "", cure: str = "", line: str = "", is_repeatable: bool = False) -> None:
        super().__init__(f"This call cannot run as compiled code: {cause}.", cure, f"{line}:")
        self.cause = f"{line}: {cause}"
        self.is_repeatable = is_repeatable  # whether it came before anything that could not be taken back


class AnomalyError(MinigradError, FloatingPointError, RuntimeError):
    """A NaN or an infinity that `mg.detect_anomaly` traced to its op. It is a RuntimeError too, as in PyTorch."""


class StateMismatchError(ShapeError, RuntimeError):
    """Saved values that do not fit what they are loaded into. It is a RuntimeError too, as in PyTorch."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("These values do not fit, so none was loaded:\n  " + "\n  ".join(problems))
        self.problems = problems

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.problems,), vars(self) | {"args": self.args}


class CheckpointError(MinigradError, ValueError):
    """A weights or checkpoint file that is damaged, of another kind, or does not fit."""


def _user_frame(start: FrameType) -> tuple[FrameType, int]:
    """The innermost frame outside minigrad and, if there is one, outside the libraries. With how far up it is."""
    outside, depth = [], 1
    frame: FrameType | None = start
    while frame:
        if not (path := frame.f_code.co_filename).startswith(PACKAGE_FOLDER):
            if not path.startswith(_LIBRARIES):
                return frame, depth
            outside.append((frame, depth))
        frame, depth = frame.f_back, depth + 1
    return outside[0] if outside else (start, 1)


def user_line(start: FrameType | None = None) -> str:
    """`file:line` of the innermost caller that is the user's."""
    frame, _ = _user_frame(start or sys._getframe())
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost caller that is the user's."""
    warnings.warn(message, category, stacklevel=_user_frame(sys._getframe())[1])

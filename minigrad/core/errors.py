"""minigrad's exceptions, and the helpers that point a message at the user's own line."""

import os
import sys
import warnings
from types import FrameType

__all__ = ["AnomalyError", "CheckpointError", "DTypeError", "DeviceError", "JitError", "ShapeError", "TapeError"]

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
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


class AnomalyError(MinigradError, FloatingPointError, RuntimeError):
    """A NaN or an infinity that `mg.detect_anomaly` traced to its op. It is a RuntimeError too, as in PyTorch."""


class StateMismatchError(ShapeError, RuntimeError):
    """Saved values that do not fit what they are loaded into. It is a RuntimeError too, as in PyTorch."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("These values do not fit, so none was loaded:\n  " + "\n  ".join(problems))
        self.problems = problems


class CheckpointError(MinigradError, ValueError):
    """A weights or checkpoint file that is damaged, of another kind, or does not fit."""


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    """`file:line` of the innermost caller outside minigrad."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost caller outside minigrad."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])

"""Turning whatever stopped a check into a few lines that name the student's own line, and the likely mistake."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from checks.catalogue import Task
from checks.comparing import Mistake

ENGINE = Path(__file__).resolve().parents[1] / "engine"
# The likely cause of an error whose type and message match the pattern, whatever the task is.
USUAL_CAUSES = {
    "does not support ufuncs": "a Tensor was given to a NumPy function, which takes only arrays.",
    "not supported between instances of 'Tensor'": "the only comparison that your tensors have is `>`.",
    r"operand type.* for \^": "in Python, a power is written `**`.",
    "cannot mix tensors on cpu:0 and cpu:9": (
        "a `Tensor(...)` that you made is on the default device. Pass `device=`, or use the plain number or array."
    ),
    "^NameError|^UnboundLocalError": "a name is misspelt, is not imported, or is used before it has a value.",
    "'NoneType' object is not an iterator|generator didn't yield": "the `yield` is missing.",
    "'NoneType' object": "a value is None. A `return` may be missing, or a test for None.",
    "'Tensor' object has no attribute 'T'": "your tensors have `.mT`, which swaps the last two axes, and no `.T`.",
    "'Tensor' object has no attribute": "your tensors have only what engine/tensors.py gives them.",
    "'Tensor' object is not subscriptable": "your tensors cannot be indexed with square brackets.",
    r"Tensor\.(reshape|transpose|broadcast_to)\(\) takes": "the shape must be one tuple, as in `x.reshape((2, 3))`.",
    "'(list|tuple)' object has no attribute '(id|node|data)'": "a list is used as one tensor. A `*` may be missing.",
    "'numpy.ndarray' object has no attribute": "a NumPy array is used where a Tensor is needed.",
    "i[0-9]+. undeclared|undeclared identifier": "the statement has a counter that has no loop. Lengthen the shape.",
}
# An error inside one of these given functions comes from the line that called it.
GIVEN_FUNCTIONS = {"__bool__", "__getitem__", "as_tensors", "pull_back", "matmul_forward", "take", "scatter_add"}
GIVEN_FUNCTIONS |= {"compile_c", "jit"}


class Result(NamedTuple):
    """The outcome of one task's check."""

    status: Literal["passed", "wrong", "endless", "not started", "waiting", "skipped"]
    message: str = ""


def explain(task: Task, error: BaseException) -> Result:
    if isinstance(error, Mistake):
        return Result("wrong", f"{error.problem}\n{error.advice}")
    if isinstance(error, SyntaxError):
        place = f"engine/{Path(error.filename or '').name}:{error.lineno}"
        return Result("wrong", f"Python cannot read {place}: {error.msg}.\n    {(error.text or '').strip()}")

    frames = traceback.extract_tb(error.__traceback__)
    gap = re.fullmatch(r"Task (\d+\.\d+)", str(error)) if isinstance(error, NotImplementedError) else None
    if gap and gap[1] == task.number:
        place = f"engine/{Path(frames[-1].filename).name}:{frames[-1].lineno}"
        return Result("not started", f"Fill the gap in {frames[-1].name}, at {place}.")
    if gap:
        return Result("waiting", f"This task needs task {gap[1]}, which still has a gap.")

    description = f"{type(error).__name__}: {_shortened(str(error))}"
    attempt, hint = vars(error).get("attempt", ("Your code", ""))  # `comparing.trying` leaves this on the error
    causes = [cause for pattern, cause in USUAL_CAUSES.items() if re.search(pattern, description)]
    if causes:
        advice = f"Likely mistake: {causes[0]}"
    elif hint:
        advice = f"Hint: {hint}"
    else:
        advice = f"To see the whole traceback, run: python -m checks {task.number}"
    return Result("wrong", f"{attempt} raised {description}\n{students_line(task, frames)}{advice}")


def explain_endless_loop(task: Task, seconds: float, frames: Sequence[traceback.FrameSummary]) -> Result:
    hint = "an endless loop, or work that is repeated for every path through the tape and not once for each tensor."
    message = f"Your code was stopped after {seconds:g} seconds.\n{students_line(task, frames)}Likely mistake: {hint}"
    return Result("endless", message)


def students_line(task: Task, frames: Sequence[traceback.FrameSummary]) -> str:
    """Quote the innermost line of the student's in this lab's files, or else in the engine."""
    in_engine = [frame for frame in frames if Path(frame.filename).parent == ENGINE]
    # A line with `Primitive(` is a given lambda, such as the forward function of `take`.
    in_engine = [f for f in in_engine if f.name not in GIVEN_FUNCTIONS and "Primitive(" not in (f.line or "")]
    in_lab = [frame for frame in in_engine if Path(frame.filename).name in task.lab.files]
    if not in_engine:
        return ""
    frame = (in_lab or in_engine)[-1]
    return f"    engine/{Path(frame.filename).name}:{frame.lineno}: {frame.line}\n"


def _shortened(message: str) -> str:
    lines = message.strip().splitlines()[:4]
    return "\n".join(line[:300] for line in lines)

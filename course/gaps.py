"""The engine's files, with their tasks either solved or left as gaps.

The solution marks each task's lines like this, so that the workbook is made from it and cannot drift:

    # BEGIN TASK 3.1
    return g * b, g * a
    # END TASK
"""

import re
from pathlib import Path

SOLUTION = Path(__file__).resolve().parent / "solution"
ENGINE_FILES = sorted(path.name for path in (SOLUTION / "engine").glob("*.py"))
TASK = re.compile(
    r"^(?P<indent> *)# BEGIN TASK (?P<number>\d+\.\d+)\n(?P<code>.*?)^ *# END TASK\n", re.MULTILINE | re.DOTALL
)


def marked_source(name: str) -> str:
    """Return one of the engine's files with its markers."""
    return (SOLUTION / "engine" / name).read_text(encoding="utf-8")


def engine_source(name: str, is_solved: bool) -> str:
    """Return one of the engine's files as a workbook has it."""
    if is_solved:
        return TASK.sub(r"\g<code>", marked_source(name))
    gap = r'\g<indent>raise NotImplementedError("Task \g<number>")  # replace this line with your code\n'
    return TASK.sub(gap, marked_source(name))

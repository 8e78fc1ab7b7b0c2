"""The report at the end of a run: the progress in each lab, and what to do next."""

import textwrap

from checks.catalogue import LABS, TASKS, Task
from checks.explaining import Result

_MARKS = {"passed": "#", "wrong": "x", "endless": "x", "not started": ".", "waiting": ".", "skipped": "-"}
_WRAPPER = textwrap.TextWrapper(110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def describe(task: Task, result: Result) -> str:
    """Return the task's name, with the result's message below it."""
    lines = [f"Task {task.number}, {task.title}"]
    for line in result.message.splitlines():
        is_code = line.startswith(" ")
        lines += [f"  {line}"] if is_code else _WRAPPER.wrap(line)
    return "\n".join(lines)


def summary(results: dict[Task, Result]) -> str:
    lines = ["Progress (# passed, x wrong, . to do, - skipped)"]
    for lab in LABS:
        marks = "".join(_MARKS[results[task].status] for task in lab.tasks if task in results)
        if marks:
            lines.append(f"  {marks:6}  Lab {lab.number}: {lab.title}")
    passed = [task for task, result in results.items() if result.status == "passed"]
    lines += [f"{len(passed)} of {len(results)} tasks pass.", ""]

    skipped = [task for task, result in results.items() if result.status == "skipped"]
    if skipped:
        lines += [f"Skipped: {', '.join(task.number for task in skipped)}. {results[skipped[0]].message}", ""]
    unfinished = [task for task in results if task not in passed and task not in skipped]
    if not unfinished:
        is_whole_course = len(passed) == len(TASKS)
        lines.append("You have built minigrad." if is_whole_course else "Every task that was run passes.")
        return "\n".join(lines)

    # Only the first failure is shown in full, since a mistake there can make later tasks fail too.
    first, *later = unfinished
    lines += [f"Next: {describe(first, results[first])}", f"  Read labs/{first.lab.text}."]
    also_wrong = [task.number for task in later if _MARKS[results[task].status] == "x"]
    if also_wrong:
        lines.append(f"Also wrong, perhaps for the same reason: {', '.join(also_wrong)}.")
        lines.append(f"To see one of those, run: python -m pytest -k task{also_wrong[0]}")
    return "\n".join(lines)

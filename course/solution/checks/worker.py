"""The process in which the student's code runs, so that an endless loop or a crash cannot take the report with it.

It reads a request from each line of its input, and answers each with a line of JSON.
"""

import ast
import importlib
import json
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import TextIO

import numpy as np

from checks import c_compiler
from checks.catalogue import TASKS, Task
from checks.comparing import require
from checks.explaining import ENGINE, Result, explain, explain_endless_loop

ALLOWED_IMPORTS = {"numpy", "engine", *sys.stdlib_module_names}


def run_check(task: Task, seed: int) -> None:
    """Run the task's check, which raises if the task is not solved."""
    for name in task.lab.files:
        _refuse_other_libraries(name)
    lab = importlib.import_module(f"checks.lab{task.lab.number:02}")
    check: Callable[[np.random.Generator], None] = getattr(lab, f"check_{task.number.replace('.', '_')}")
    # Each task has a generator of its own, so that its inputs do not depend on which other tasks have run.
    check(np.random.default_rng([seed, *map(int, task.number.split("."))]))


def _refuse_other_libraries(name: str) -> None:
    path = ENGINE / name
    require(path.is_file(), f"engine/{name} is missing.", "it was moved or deleted. `start.py` writes missing files.")
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        for module in modules:
            hint = "the engine may use only NumPy, Python's standard library and its own files, such as engine.tensors."
            require(module.partition(".")[0] in ALLOWED_IMPORTS, f"engine/{name} imports {module}.", hint)


def _result_of(task: Task, seed: int) -> Result:
    if task.needs_compiler and not c_compiler.is_available():
        return Result("skipped", "There is no C compiler. The text of lab 10 says how to get one.")
    try:
        run_check(task, seed)
    except BaseException as error:  # this includes the SystemExit of a student's `exit()`
        return explain(task, error)
    return Result("passed")


def _give_up(task: Task, seconds: float, answers: TextIO) -> None:
    """Report where the main thread is stuck, and end the process. This runs in a timer's thread."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    print(json.dumps(explain_endless_loop(task, seconds, traceback.extract_stack(frame))), file=answers, flush=True)
    os._exit(1)


def main() -> None:
    # The requests and the answers move to private streams, where a student's `print` or `input` cannot reach them.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")  # a check reports a NaN itself, so NumPy's warnings would add nothing
    for module in ("minigrad.nn", "minigrad.optim", "minigrad.data"):
        importlib.import_module(module)  # now, so that it does not count towards a task's time

    for request in requests:
        number, seed, seconds = json.loads(request)
        timer = threading.Timer(seconds, _give_up, (TASKS[number], seconds, answers))
        timer.start()
        result = _result_of(TASKS[number], seed)
        timer.cancel()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()

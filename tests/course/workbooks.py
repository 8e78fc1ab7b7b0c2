"""Making workbooks for the tests of the course, and running their checks."""

import subprocess
import sys
from contextlib import closing

from tests.helpers import ROOT

COURSE = ROOT / "course"
sys.path[:0] = [str(COURSE), str(COURSE / "solution")]

from checks.catalogue import LABS, TASKS  # noqa: E402
from checks.runner import Runner  # noqa: E402
from gaps import ENGINE_FILES, TASK, engine_source, marked_source  # noqa: E402
from start import write_workbook  # noqa: E402

__all__ = ["COURSE", "ENGINE_FILES", "LABS", "TASK", "TASKS", "engine_source", "marked_source", "write_workbook"]


def run(*arguments, cwd=ROOT):
    """Run Python as a student or a teacher would, and return the exit status and all that it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    return done.returncode, done.stdout + done.stderr


def edit(folder, name, old, new):
    path = folder / "engine" / name
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1, (name, old)
    path.write_text(source.replace(old, new), encoding="utf-8")


def results(folder, tasks, seed=0, time_limit=5):
    with closing(Runner(folder, seed, time_limit)) as runner:
        return {task.number: runner.run(task) for task in tasks}


def first_failure(folder, lab):
    """Return the number and the result of the lab's first task that fails, apart from its milestone."""
    with closing(Runner(folder, seed=0)) as runner:
        for task in lab.tasks[:-1]:
            result = runner.run(task)
            if result.status not in ("passed", "skipped"):
                return task.number, result
    return None, None

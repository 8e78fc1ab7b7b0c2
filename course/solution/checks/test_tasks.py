"""One test for each task."""

import pytest

from checks.catalogue import TASKS, Task
from checks.runner import Runner
from checks.summary import describe


@pytest.mark.parametrize("task", TASKS.values(), ids=lambda task: f"lab{task.lab.number:02}-task{task.number}")
def test(task: Task, runner: Runner) -> None:
    result = runner.run(task)
    if result.status == "skipped":
        pytest.skip(result.message)
    if result.status != "passed":
        pytest.fail(describe(task, result), pytrace=False)

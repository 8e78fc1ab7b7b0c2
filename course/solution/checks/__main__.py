"""Run one task's check in this process, with no time limit, so that `print` and `breakpoint()` work."""

import argparse

from checks.catalogue import TASKS
from checks.comparing import Mistake
from checks.explaining import explain
from checks.summary import describe
from checks.worker import run_check

parser = argparse.ArgumentParser(prog="python -m checks", description=__doc__)
parser.add_argument("task", choices=TASKS, metavar="TASK", help="a task's number, such as 3.2")
parser.add_argument("--seed", type=int, default=0, help="the seed of the check's random inputs")
args = parser.parse_args()

task = TASKS[args.task]
try:
    run_check(task, args.seed)
except (Mistake, NotImplementedError) as error:
    raise SystemExit(describe(task, explain(task, error))) from None
print(f"Task {task.number} passes.")

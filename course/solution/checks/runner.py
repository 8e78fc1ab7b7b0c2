"""Running the checks of one workbook in a worker process, which is replaced whenever it may have been spoilt."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from checks.catalogue import Task
from checks.explaining import Result, explain_endless_loop

TIME_LIMIT = 5.0  # seconds for an ordinary task, which needs far less than one
_SLOW_TASK_FACTOR = 12  # a milestone, or a task that compiles C, gets this many times as long
_GRACE = 20.0  # further seconds for the worker to start, after which it is killed


def problem_with_options(seed: int, time_limit: float) -> str | None:
    """Return what is wrong with the two options that pytest and `grade.py` both take, if anything is."""
    if seed < 0 or not 0 < time_limit <= 3600:
        return "--seed must be at least 0, and --time-limit must be above 0 and at most 3600."
    return None


class Runner:
    """Runs checks in the workbook at `folder`, and keeps their results. Call `close` at the end."""

    def __init__(self, folder: Path, seed: int, time_limit: float = TIME_LIMIT) -> None:
        self.results: dict[Task, Result] = {}
        self._folder = folder
        self._seed = seed
        self._time_limit = time_limit
        self._worker: subprocess.Popen[str] | None = None

    def run(self, task: Task) -> Result:
        result = self._reason_to_wait(task) or self._ask_worker(task)
        # Wrong code may have left the engine in a bad state, such as with its recording turned off.
        if result.status in ("wrong", "endless"):
            self.close()
        self.results[task] = result
        return result

    def close(self) -> None:
        if self._worker is not None:
            with suppress(OSError), self._worker:  # leaving the block closes the pipes, and waits for the process
                self._worker.kill()
            self._worker = None

    def _reason_to_wait(self, task: Task) -> Result | None:
        """Return a result without running the check, if running it would only waste time."""
        for other, result in self.results.items():
            is_unfinished = result.status not in ("passed", "skipped")
            if task.is_milestone and other.lab == task.lab and is_unfinished:
                return Result("waiting", f"The milestone runs once task {other.number} passes.")
            if result.status == "endless" and not other.is_milestone and other.lab.number in task.lab.builds_on:
                return Result("waiting", f"This task was not run, because task {other.number} does not finish.")
        return None

    def _ask_worker(self, task: Task) -> Result:
        if self._worker is None:
            self._worker = self._start_worker()
        worker = self._worker
        assert worker.stdin is not None and worker.stdout is not None
        seconds = self._time_limit * (_SLOW_TASK_FACTOR if task.is_milestone or task.needs_compiler else 1)
        # The worker keeps the time limit itself. But one endless calculation, such as 9**9**9, can hold up its timer.
        killer = threading.Timer(seconds + _GRACE, worker.kill)
        killer.start()
        try:
            with suppress(OSError):
                print(json.dumps([task.number, self._seed, seconds]), file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
            if answer:
                return Result(*json.loads(answer))
            # The worker has ended. If the timer has killed it, the timer is marked as finished a moment later.
            was_killed = killer.finished.wait(0.1)
        finally:
            killer.cancel()
        if was_killed:
            return explain_endless_loop(task, seconds, frames=[])
        hint = "generated C reaches outside an array, or the memory has run out."
        return Result("wrong", f"Python crashed while it ran your code.\nLikely mistake: {hint}")

    def _start_worker(self) -> subprocess.Popen[str]:
        # The engine's matrices are small, so further threads would only wait for each other.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return subprocess.Popen(
            [sys.executable, "-B", "-m", "checks.worker"],
            cwd=self._folder,
            env=environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

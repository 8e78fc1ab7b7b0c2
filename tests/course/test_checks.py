"""The course's checks catch each mistake at the right task, and say what it is."""

import ast
import re

import pytest

from tests.course.classic_mistakes import MISTAKES
from tests.course.workbooks import (
    ENGINE_FILES,
    LABS,
    TASK,
    TASKS,
    edit,
    engine_source,
    first_failure,
    marked_source,
    results,
    write_workbook,
)
from tests.helpers import program_path

SLIPS = {" + ": " - ", " - ": " + ", " * ": " / ", " / ": " * ", " @ ": " * ", " > ": " < ", " < ": " > "}
SLIPS |= {" == ": " != ", " += ": " -= ", " and ": " or ", " not in ": " in ", " is not ": " is ", "**2": "*2"}
# This slip changes nothing, since `x / 1` equals `x * 1`.
HARMLESS = ["x / 1 if"]


@pytest.fixture
def solved(tmp_path):
    write_workbook(tmp_path, ENGINE_FILES)
    return tmp_path


@pytest.mark.parametrize(("number", "old", "new", "hint"), MISTAKES, ids=[f"{row[0]} {row[3]}" for row in MISTAKES])
@pytest.mark.sampled(every=40)
def test_a_classic_mistake_is_caught_by_its_task_with_its_hint(number, old, new, hint, solved):
    task = TASKS[number]
    if task.needs_compiler:
        program_path("cc")
    (name,) = [name for name in task.lab.files if old in engine_source(name, is_solved=True)]
    edit(solved, name, old, new)
    failed, result = first_failure(solved, task.lab)
    assert failed == number
    assert hint in re.split("\n(?:Likely mistake|Hint): ", result.message)[1]
    assert len(result.message.splitlines()) <= 7 and "Traceback" not in result.message


def operator_slips():
    """Yield each change of one operator in the solution's gaps, with the task and the file that it is in."""
    for name in ENGINE_FILES:
        source = marked_source(name)
        for gap in TASK.finditer(source):
            for found in re.finditer("|".join(map(re.escape, SLIPS)), gap["code"]):
                start, end = gap.start("code") + found.start(), gap.start("code") + found.end()
                slipped = source[:start] + SLIPS[found[0]] + source[end:]
                is_in_a_comment = ast.dump(ast.parse(slipped)) == ast.dump(ast.parse(source))
                if not is_in_a_comment and not any(text in slipped for text in HARMLESS):
                    yield pytest.param(gap["number"], name, slipped, id=f"{gap['number']}-{start}")


@pytest.mark.parametrize(("number", "name", "slipped"), list(operator_slips()))
@pytest.mark.slow
def test_a_slip_of_any_operator_is_caught_by_its_task(number, name, slipped, solved):
    if TASKS[number].needs_compiler:
        program_path("cc")
    (solved / "engine" / name).write_text(slipped, encoding="utf-8")
    assert results(solved, [TASKS[number]])[number].status == "wrong"


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("while True: pass", "endless", "engine/finite_differences.py:10: while True"),
        ("raise SystemExit(0)", "wrong", "SystemExit"),
        ("input()", "wrong", "EOFError"),
        ("import os; os._exit(0)", "wrong", "Python crashed"),
        ('print(\'["passed", ""]\'); return 0.0', "wrong", "central difference"),
        ("import minigrad", "wrong", "imports minigrad"),
        ("return (1", "wrong", "Python cannot read engine/finite_differences.py:"),
    ],
)
@pytest.mark.slow
def test_code_that_runs_wild_fails_its_task_and_the_next_lab_still_runs(code, status, words, solved):
    edit(solved, "finite_differences.py", "return (f(x + h) - f(x - h)) / (2 * h)", code)
    found = results(solved, [TASKS["1.1"], TASKS["2.1"]], time_limit=2)
    assert found["1.1"].status == status and words in found["1.1"].message
    assert found["2.1"].status == "passed"


@pytest.mark.slow
def test_an_endless_loop_is_not_waited_for_again_in_the_labs_that_build_on_it(solved):
    edit(solved, "tensors.py", "waiting.pop()", "waiting[-1]")
    found = results(solved, [task for lab in LABS[1:] for task in lab.tasks], time_limit=2)
    assert [number for number, result in found.items() if result.status == "endless"] == ["2.4"]
    assert "task 2.4 does not finish" in found["9.1"].message


@pytest.mark.slow
def test_the_tasks_that_compile_are_skipped_without_a_compiler(solved, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    statuses = [result.status for result in results(solved, LABS[-1].tasks).values()]
    assert statuses == ["passed"] * 4 + ["skipped"] * 2

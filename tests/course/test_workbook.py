"""The workbook that `start.py` writes: empty, solved, or solved up to a lab."""

import re

import pytest

from tests.course.workbooks import COURSE, ENGINE_FILES, LABS, TASK, TASKS, engine_source, marked_source, results, run
from tests.helpers import ROOT

START = COURSE / "start.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_task_of_the_empty_workbook_fails_cleanly(tmp_path):
    folder = tmp_path / "my workbook"
    assert run(START, folder)[0] == 0
    status, said = run("-m", "pytest", cwd=folder)
    assert status == 1 and f"{len(TASKS)} failed" in said and f"0 of {len(TASKS)} tasks pass" in said
    assert "Next: Task 1.1" in said and "Fill the gap in derivative" in said
    assert "wrong" not in said.partition("\n\n")[2].replace("x wrong", "") and len(said.splitlines()) < 25


@pytest.mark.slow
def test_the_solved_workbook_passes_with_another_seed(tmp_path):
    run(START, tmp_path, "--solved")
    status, said = run("-m", "pytest", "--seed", 12345, cwd=tmp_path)
    assert status == 0, said
    assert run("-m", "checks", "3.2", cwd=tmp_path) == (0, "Task 3.2 passes.\n")
    assert "Test accuracy" in run("-m", "milestones.lab04", cwd=tmp_path)[1]


@pytest.mark.parametrize("lab", LABS, ids=lambda lab: lab.title)
@pytest.mark.slow
def test_a_lab_needs_only_earlier_labs_and_each_of_its_tasks_needs_work(lab, tmp_path):
    assert all(earlier < lab.number for earlier in lab.builds_on)
    run(START, tmp_path, *(["--take", *lab.builds_on] if lab.builds_on else []))
    statuses = [result.status for result in results(tmp_path, lab.tasks).values()]
    assert {*statuses[:-1]} <= {"not started", "waiting", "skipped"} and statuses[0] == "not started"

    run(START, tmp_path, "--take", lab.number)
    assert {result.status for result in results(tmp_path, lab.tasks).values()} <= {"passed", "skipped"}
    assert not (tmp_path / "attempts").exists()


def test_starting_again_or_taking_a_solution_loses_no_work(tmp_path):
    run(START, tmp_path)
    mine = tmp_path / "engine/nn.py"
    mine.write_text("first attempt")
    (tmp_path / "README.md").write_text("my notes")
    before = contents(tmp_path)
    (tmp_path / "labs/02-tape.md").unlink()
    status, said = run(START, tmp_path, "--solved")
    assert status == 0 and "Wrote 1 file" in said and contents(tmp_path) == before

    run(START, tmp_path, "--take", 5)
    mine.write_text("second attempt")
    run(START, tmp_path, "--take", 5)
    assert mine.read_text() == engine_source("nn.py", is_solved=True)
    attempts = {path.name: path.read_text() for path in (tmp_path / "attempts").iterdir()}
    assert attempts == {"nn_1.py": "first attempt", "nn_2.py": "second attempt"}


@pytest.mark.slow
def test_a_place_that_cannot_hold_a_workbook_is_refused(tmp_path):
    thesis = tmp_path / "thesis.txt"
    thesis.write_text("chapter 1")
    for place, words in [
        (tmp_path, "holds other files"),
        (thesis, "cannot write"),
        (COURSE / "solution", "own folder"),
    ]:
        status, said = run(START, place, "--take", 1)
        assert status == 2 and words in said
    assert contents(tmp_path) == {thesis: b"chapter 1"}


def test_each_task_has_a_gap_in_its_labs_files_and_a_section_in_its_labs_text():
    for lab in LABS:
        numbers = [task.number for task in lab.tasks[:-1]]
        assert {gap["number"] for name in lab.files for gap in TASK.finditer(marked_source(name))} == set(numbers)
        text = (COURSE / "solution/labs" / lab.text).read_text(encoding="utf-8")
        assert re.findall(r"^## Task ([\d.]+):", text, re.MULTILINE) == numbers
        sources = re.findall(r"`((?:minigrad|examples|docs)/\S+)`", text.partition("## In minigrad")[2])
        pictures = re.findall(r"\]\((\S+\.svg)\)", text)
        assert sources and all((ROOT / source).is_file() for source in sources)
        assert all((COURSE / "solution/labs" / picture).is_file() for picture in pictures)


def test_the_engine_is_small():
    source = "".join(engine_source(name, is_solved=True) for name in ENGINE_FILES)
    assert "TASK" not in source
    assert 500 <= len([line for line in source.splitlines() if line]) <= 700

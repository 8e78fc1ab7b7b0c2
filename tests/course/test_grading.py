"""`grade.py` turns a folder of submissions into one CSV file."""

import csv
import shutil

import pytest

from tests.course.workbooks import COURSE, ENGINE_FILES, edit, run, write_workbook

pytestmark = pytest.mark.slow


def grades(folder, *options):
    out = folder.parent / f"grades{len(options)}.csv"
    status, said = run(COURSE / "grade.py", folder, "-o", out, *options)
    assert status == 0, said
    with out.open(encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


def test_a_class_is_graded_whatever_its_members_hand_in(tmp_path):
    folder = tmp_path / "class"
    for name in ("Zoë, the first", "=1+1", "007", "endless", "two/old", "two/new"):
        write_workbook(folder / name, ENGINE_FILES)
    edit(folder / "=1+1", "finite_differences.py", "float(gap / size)", "float(gap)")
    edit(folder / "endless", "finite_differences.py", "return (f(x + h)", "while True: (f(x + h)")

    # This student's editor saves with a byte order mark and Windows line ends, and she has a file of her own.
    saved = folder / "007/engine/finite_differences.py"
    saved.write_text(f"from engine import mine\n{saved.read_text()}", encoding="utf-8-sig", newline="\r\n")
    (folder / "007/engine/mine.py").touch()

    shutil.make_archive(folder / "zipped", "zip", folder, "007")
    shutil.copytree(folder / "007/engine", folder / "loose files")
    write_workbook(folder / "edited checks")
    (folder / "edited checks/checks/lab01.py").write_text("def __getattr__(name): return lambda rng: None")
    (folder / "damaged.zip").write_bytes(b"PK")
    (folder / "nothing").mkdir()
    (folder / ".DS_Store").touch()

    rows = grades(folder, "--labs", 1, 2, "--time-limit", 2)
    assert {name: int(row["total"]) for name, row in rows.items()} == {
        "Zoë, the first": 20,
        "'007": 20,
        "zipped": 20,
        "loose files": 20,
        "'=1+1": 14,
        "endless": 16,
        "edited checks": 0,
        "damaged": 0,
        "nothing": 0,
        "two": 0,
    }
    assert [rows["'=1+1"][f"task 1.{i}"] for i in range(1, 6)] == ["2", "2", "0", "0", "0"]
    assert "absolute error" in rows["'=1+1"]["note"] and "several engines" in rows["two"]["note"]
    assert rows["damaged"]["note"].startswith("Not graded") and rows["zipped"]["seed"] != "0"


def test_a_lab_can_be_graded_on_top_of_the_solution_of_the_others(tmp_path):
    write_workbook(tmp_path / "class/late starter", ["array_ops.py"])
    assert grades(tmp_path / "class", "--labs", 4)["late starter"]["total"] == "0"
    assert grades(tmp_path / "class", "--labs", 4, "--each-lab-alone")["late starter"]["total"] == "10"


def test_existing_grades_are_not_overwritten(tmp_path):
    (tmp_path / "class/student").mkdir(parents=True)
    (tmp_path / "grades.csv").write_text("marked by the teacher")
    status, said = run(COURSE / "grade.py", "class", cwd=tmp_path)
    assert status == 1 and "--out" in said and (tmp_path / "grades.csv").read_text() == "marked by the teacher"

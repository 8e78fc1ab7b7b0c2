"""Grade a folder of submissions into one CSV file. Each submission is a folder or a zip file, named for its student.

Only a submission's engine is used. It is checked in a fresh workbook, so a student's edits to the checks do not count.
This runs the students' code with your own rights, so use an account or a container that holds nothing private.
"""

import argparse
import csv
import importlib.util
import random
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from gaps import ENGINE_FILES, SOLUTION
from start import write_workbook
from submissions import Unreadable, engine_files

sys.path.insert(0, str(SOLUTION))
from checks.c_compiler import is_available as has_compiler
from checks.catalogue import LABS, Lab, Task
from checks.explaining import Result
from checks.runner import TIME_LIMIT, Runner, problem_with_options


def check(
    files: dict[str, bytes], solved: list[str], tasks: list[Task], args: argparse.Namespace
) -> dict[Task, Result]:
    """Run the tasks on an engine made of the student's files, apart from those that `solved` names."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary).resolve()
        write_workbook(folder, solved)
        for name, content in files.items():
            if name not in solved:
                (folder / "engine" / name).write_bytes(content)
        with closing(Runner(folder, args.seed, args.time_limit)) as runner:
            return {task: runner.run(task) for task in tasks}


def grade(submission: Path, labs: list[Lab], tasks: list[Task], args: argparse.Namespace) -> dict[Task, Result]:
    files = engine_files(submission)
    if not args.each_lab_alone:
        return check(files, [], tasks, args)
    results: dict[Task, Result] = {}
    for lab in labs:
        solved = [name for name in ENGINE_FILES if name not in lab.files]
        results |= check(files, solved, [task for task in tasks if task.lab == lab], args)
    return results


def first_problem(results: dict[Task, Result]) -> str:
    for task, result in results.items():
        if result.status != "passed":
            return f"Task {task.number}: {' '.join(result.message.split())}"
    return ""


def as_text(cell: str) -> str:
    """Return the cell so that a spreadsheet shows it as text, and not as a formula, a number or a date."""
    return cell if cell[:1].isalpha() or not cell else f"'{cell}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("submissions", type=Path, help="the folder that holds the submissions")
    parser.add_argument("-o", "--out", type=Path, default=Path("grades.csv"), help="a new file (default: grades.csv)")
    numbers = [lab.number for lab in LABS]
    parser.add_argument(
        "--labs", type=int, nargs="+", default=numbers, choices=numbers, metavar="LAB", help="only these"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(1, 10**6), help="default: a random one, never 0")
    parser.add_argument("--each-lab-alone", action="store_true", help="use the solution for all the other labs")
    parser.add_argument(
        "--time-limit", type=float, default=TIME_LIMIT, help="seconds for a task (default: %(default)g)"
    )
    args = parser.parse_args()

    if importlib.util.find_spec("minigrad") is None:
        parser.error("the checks compare with minigrad, which this Python does not have. Run `pip install .` first.")
    if not args.submissions.is_dir():
        parser.error(f"{args.submissions} is not a folder. Name the folder that has a folder or zip for each student.")
    if (args.submissions / "engine" / "tensors.py").is_file():
        parser.error(f"{args.submissions} is a single workbook. Name the folder that has one for each student.")
    problem = problem_with_options(args.seed, args.time_limit)
    if problem:
        parser.error(problem)
    return args


def main() -> None:
    args = parse_arguments()
    entries = sorted(path for path in args.submissions.iterdir() if path.resolve() != args.out.resolve())
    submissions = [path for path in entries if not path.name.startswith(".") and path.name != "__MACOSX"]
    if not submissions:
        sys.exit(f"{args.submissions} is empty. Put a folder or a zip file in it for each student.")
    labs = [lab for lab in LABS if lab.number in args.labs]
    tasks = [task for lab in labs for task in lab.tasks]
    if any(task.needs_compiler for task in tasks) and not has_compiler():
        print("There is no C compiler here, so the tasks that need one are left out.")
        tasks = [task for task in tasks if not task.needs_compiler]
    most = sum(task.points for task in tasks)

    try:
        # The byte order mark tells Excel that the file is UTF-8.
        file = args.out.open("x", newline="", encoding="utf-8-sig", errors="replace")
    except OSError as error:
        sys.exit(f"Cannot create {args.out}: {error.strerror}. Name another file with --out.")
    print(f"Grading with --seed {args.seed}.")
    with file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["student", "total", "out of", *(f"task {task.number}" for task in tasks), "seed", "note"])
        for submission in submissions:
            name = submission.stem if submission.suffix.lower() == ".zip" else submission.name
            try:
                results = grade(submission, labs, tasks, args)
                points = [task.points if results[task].status == "passed" else 0 for task in tasks]
                note = first_problem(results)
                outcome = f"{sum(points)} of {most}"
            except Unreadable as error:
                points = [0] * len(tasks)
                note = f"Not graded. {error}"
                outcome = note
            table.writerow([as_text(name), sum(points), most, *points, args.seed, as_text(note)])
            file.flush()  # so that an interrupted run keeps the rows that it has finished
            print(f"{name!r}: {outcome}")
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main()

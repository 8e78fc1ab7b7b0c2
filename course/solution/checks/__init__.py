"""The checks of the labs. You need not read them, and you should not edit them.

- `catalogue.py` lists the labs, their tasks and the points.
- `lab01.py` to `lab10.py` hold a check for each task, written with the helpers in `comparing.py` and `derivatives.py`.
- `worker.py` runs the checks in a process of its own, and `runner.py` starts that process and talks to it.
- `explaining.py` turns an exception into a few lines of advice.
- `test_tasks.py` and the workbook's `conftest.py` let pytest run all this, and `summary.py` writes the final report.
"""

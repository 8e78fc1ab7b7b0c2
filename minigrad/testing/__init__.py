"""Checking your own ops, layers and optimizers, with failures that say what the mistake probably is.

Each check returns a report, or raises a `CheckFailure`, which is an `AssertionError`. So a check is a complete pytest
test by itself. No check changes what it is given, or the random state.
"""

# The files, in reading order:
# - `gradient_check.py`: `gradcheck`, which compares derivatives with finite differences.
# - `subject.py`: the function under test, on float64 copies of its inputs.
# - `probes.py`: choosing the directions along which to compare.
# - `finite_differences.py`: deciding whether one slope is right, at any scale and at kinks.
# - `failure_messages.py`: narrowing a wrong slope down to two numbers.
# - `localising.py`: finding the op at which the gradient first goes wrong, or at which it is cut off.
# - `evidence.py`, `mistakes.py` and `rule_edits.py`: working out the probable mistake in that op's derivative rule.
# - `module_check.py` with `batch_rows.py`, `optimizer_check.py` and `closeness.py`: the other three checks.
# - `results.py`: what the checks return and raise.

from minigrad.testing.closeness import assert_close
from minigrad.testing.gradient_check import GradcheckReport, gradcheck
from minigrad.testing.module_check import check_module
from minigrad.testing.optimizer_check import check_optimizer
from minigrad.testing.results import CheckFailure, CheckReport

__all__ = [
    "CheckFailure",
    "CheckReport",
    "GradcheckReport",
    "assert_close",
    "check_module",
    "check_optimizer",
    "gradcheck",
]

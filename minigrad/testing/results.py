"""What the checks of `mg.testing` return and raise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from minigrad.text import printable


class CheckFailure(AssertionError):
    """A check has found a fault. The message describes it, and says what the mistake probably is.

    Attributes:
        mistake: A short name for the probable mistake, such as `"sign"` or `"broadcast"`, for a grading script to read.
    """

    def __init__(self, message: str, mistake: str = "") -> None:
        super().__init__(message)
        self.mistake = mistake


class Mistake(NamedTuple):
    """A probable mistake: its short name, and a sentence or two that explain it."""

    kind: str
    explanation: str

    def failure(self, *findings: str) -> CheckFailure:
        """Return the error to raise. `findings` are the lines that say what was observed."""
        return CheckFailure("\n".join([*findings, f"Probable mistake: {self.explanation}"]), self.kind)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What a check has confirmed. Print it, or let a notebook show it.

    Attributes:
        title: What was checked.
        passed: A sentence for each property that holds.
        notes: A sentence for each thing that deserves a look, but may be intended.
    """

    title: str
    passed: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [self.title]
        lines += [f"  ok    {sentence}" for sentence in self.passed]
        lines += [f"  note  {sentence}" for sentence in self.notes]
        return "\n".join(map(printable, lines))

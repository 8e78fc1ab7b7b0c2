"""`mg.diagnose`: finding out why a network is not learning.

`evidence.py` takes measurements from the tape of one batch, and each check in `symptoms.py` looks in them for one
classic mistake. This file runs the checks, and prints what they found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from minigrad.core import Tensor, enable_grad, outside_trace, refuse_while_tracing
from minigrad.core.errors import ShapeError
from minigrad.explain.evidence import Evidence
from minigrad.explain.probing import require_module, unchanged
from minigrad.explain.symptoms import CHECKS, Finding, non_finite
from minigrad.nn.module import Module
from minigrad.text import counted, escaped, printable


class Diagnosis:
    """The problems that `mg.diagnose` found. Print it to read them, each with a suggested fix.

    Iterating over a diagnosis gives its findings, and it is false if there are none. `"dead_units" in diagnosis` asks
    for a finding by name.

    Args:
        findings: The problems, each a `Finding`.

    Attributes:
        findings: The problems, with likely causes before their symptoms.
        names: The names of the findings, in the same order and without repeats.

    Examples:
        >>> model = nn.Linear(2, 1).freeze()
        >>> diagnosis = mg.diagnose(model, model(mg.ones((4, 2))).mean())
        >>> len(diagnosis), "no_gradient" in diagnosis
        (1, True)
    """

    def __init__(self, findings: list[Finding]) -> None:
        self.findings = findings
        self.names = list(dict.fromkeys(finding.name for finding in findings))

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.findings

    def _headline(self) -> str:
        if self.findings:
            return f"Found {counted(len(self), 'problem')}."
        return "Found no problem. If it still does not learn, try other learning rates, and try to overfit one batch."

    def __repr__(self) -> str:
        import textwrap

        lines = [self._headline()]
        for name, _, problem, cure in self.findings:
            lines += ["", name]
            lines += [textwrap.indent(textwrap.fill(printable(text), 98), "  ") for text in (problem, cure)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        items = "".join(
            f"<dt><code>{name}</code></dt><dd>{escaped(problem)}<br><em>{escaped(cure)}</em></dd>"
            for name, _, problem, cure in self.findings
        )
        return f"<p>{self._headline()}</p><dl>{items}</dl>"


def diagnose(model: Module, loss: Tensor | Callable[[], Tensor]) -> Diagnosis:
    """Look for the classic reasons why a model does not learn, such as dead units or inputs that are not scaled.

    It reads the tape, the record of the ops that computed one batch's loss. So call it before `backward()`, which frees
    the tape. `backward()` still works afterwards.

    Args:
        model: The model that is being trained.
        loss: The loss of one batch, or a function with no arguments that computes it. Whatever the function changes in
            the model, such as running statistics, is put back.

    Returns:
        A `Diagnosis`, which lists the problems and how to fix them.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
        >>> mg.diagnose(model, F.cross_entropy(model(mg.random.normal((6, 4))), [0, 1, 2, 0, 1, 2])).names
        ['missing_activation']
    """
    require_module("mg.diagnose", model)
    refuse_while_tracing("mg.diagnose", "Call it outside the function, on a loss that the eager model computes.")
    with outside_trace(), unchanged(model) if callable(loss) else nullcontext():
        if callable(loss):
            with enable_grad():
                loss = loss()
        if not isinstance(loss, Tensor):
            raise TypeError(f"mg.diagnose needs the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        if loss.size != 1:
            raise ShapeError(f"mg.diagnose needs one number as the loss, but got shape {loss.shape}.", "Use .mean().")
        with np.errstate(all="ignore"):
            evidence = Evidence(model, loss)
            findings = list(non_finite(evidence))
            # If there is a NaN or an infinity, the other measurements mean nothing.
            if not findings:
                findings = [finding for check in CHECKS for finding in check(evidence)]
            return Diagnosis(findings)

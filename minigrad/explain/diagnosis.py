"""`mg.diagnose`: why a net is not learning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from minigrad.core import Tensor, enable_grad, host_only, outside_trace
from minigrad.core.errors import ShapeError
from minigrad.explain.evidence import Evidence
from minigrad.explain.probing import require_module, unchanged
from minigrad.explain.symptoms import CHECKS, Finding, non_finite
from minigrad.nn.module import Module
from minigrad.text import counted, escaped, printable


class Diagnosis:
    """What `mg.diagnose` returns: its `findings`, likely causes first, and their `names`.

    It iterates over the findings, is false if there are none, and `"dead_units" in diagnosis` asks by name.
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

    def _verdict(self) -> str:
        if self.findings:
            return f"Found {counted(len(self), 'problem')}."
        return "Found no problem. If it still does not learn, try other learning rates, and try to overfit one batch."

    def __repr__(self) -> str:
        import textwrap

        lines = [self._verdict()]
        for name, _, problem, cure in self.findings:
            lines += ["", name]
            lines += [textwrap.indent(textwrap.fill(printable(text), 98), "  ") for text in (problem, cure)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        items = "".join(
            f"<dt><code>{name}</code></dt><dd>{escaped(problem)}<br><em>{escaped(cure)}</em></dd>"
            for name, _, problem, cure in self.findings
        )
        return f"<p>{self._verdict()}</p><dl>{items}</dl>"


def diagnose(model: Module, loss: Tensor | Callable[[], Tensor]) -> Diagnosis:
    """Look for the classic reasons why `model` does not learn, in the tape behind one batch's `loss`.

    Call it before `backward()`, which still works afterwards. `loss` may also be a function with no
    arguments that computes the loss; whatever that changes, such as running statistics, is put back.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    >>> mg.diagnose(model, F.cross_entropy(model(mg.random.normal((6, 4))), [0, 1, 2, 0, 1, 2])).names
    ['missing_activation']
    """
    require_module("mg.diagnose", model)
    host_only("mg.diagnose", "Call it outside the function, on a loss that the eager model computes.")
    with outside_trace(), unchanged(model) if callable(loss) else nullcontext():
        if callable(loss):
            with enable_grad():
                loss = loss()
        if not isinstance(loss, Tensor):
            raise TypeError(f"mg.diagnose needs the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        if loss.size != 1:
            raise ShapeError(f"mg.diagnose needs one number as the loss, but got shape {loss.shape}.", "Use .mean().")
        with np.errstate(all="ignore"):
            seen = Evidence(model, loss)
            # With a NaN about, the other measurements mean nothing.
            return Diagnosis(list(non_finite(seen)) or [finding for check in CHECKS for finding in check(seen)])

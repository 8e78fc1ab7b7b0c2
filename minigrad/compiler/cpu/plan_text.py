"""Printing a plan for `MINIGRAD_SHOW_IR=1`: which ops share a kernel, and which kernels share tiles or a loop.

`plans.py` says what a plan, a region and a loop's shares are, and shows an example.
"""

from __future__ import annotations

from minigrad.compiler.c_text import indent
from minigrad.compiler.cpu.plans import Plan, PlannedLoop
from minigrad.compiler.cpu.region_tiles import TiledRegion
from minigrad.compiler.ir_text import OpWriter


def plan_as_text(plan: Plan) -> str:
    """Return the plan with one op on each line, indented under its kernel, region and loop."""
    return "\n".join(_lines(plan, OpWriter()))


def _lines(plan: Plan, writer: OpWriter) -> list[str]:
    lines = []
    for item in plan:
        if isinstance(item, TiledRegion):
            on_threads = f", on {item.threads} threads" if item.threads > 1 else ""
            lines.append(f"for each of {item.count} tiles{on_threads}:")
            lines += indent(_lines([*item.tile], writer))
        elif isinstance(item, PlannedLoop):
            body, body_plan = item.shares[0]
            if len(item.shares) > 1:
                lines.append(f"# {len(item.shares)} threads each take some rows through this loop")
            if item.workers > 1:
                lines.append(f"# {item.workers} threads each take some iterations of this loop")
            lines += [writer.head_of(body), *indent(_lines(body_plan, writer))]
        else:
            lines += ["kernel:", *indent(writer.lines(item.ops))]
    return lines

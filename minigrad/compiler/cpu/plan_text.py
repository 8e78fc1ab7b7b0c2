"""A plan as text: which ops share a kernel, which kernels share tiles, and which run inside a loop."""

from __future__ import annotations

from minigrad.compiler.c_text import indent
from minigrad.compiler.cpu.plans import Plan, Repeat
from minigrad.compiler.cpu.region_tiles import Tiled
from minigrad.compiler.ir_text import OpWriter


def plan_as_text(plan: Plan) -> str:
    return "\n".join(_lines(plan, OpWriter()))


def _lines(plan: Plan, writer: OpWriter) -> list[str]:
    lines = []
    for item in plan:
        if isinstance(item, Tiled):
            lines.append(f"for each of {item.count} tiles{f', on {item.threads} threads' if item.threads > 1 else ''}:")
            lines += indent(_lines([*item.tile], writer))
        elif isinstance(item, Repeat):
            body, inside = item.shares[0]
            if len(item.shares) > 1:
                lines.append(f"# {len(item.shares)} threads each take some rows through this loop")
            lines += [writer.head_of(body), *indent(_lines(inside, writer))]
        else:
            lines += ["kernel:", *indent(writer.lines(item.ops))]
    return lines

"""Helpers that format words and tables for messages and reports: as text for a terminal, and as HTML for a notebook."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence


def printable(text: object) -> str:
    """Return the text as one line of visible characters. A newline or a control code becomes its escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def escaped(text: object) -> str:
    """Return the text in a form that is safe to put into HTML."""
    import html

    return html.escape(printable(text))


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "1 layer" or "2,048 weights"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Iterable[str], most: int = 4) -> str:
    """Return the names as a phrase with at most `most` items, such as `'a', 'b', 'c' and 3 more`."""
    quoted = [f"'{name}'" for name in names]
    if len(quoted) > most:
        quoted[most - 1 :] = [f"{len(quoted) - most + 1} more"]
    if len(quoted) <= 1:
        return "".join(quoted)
    return f"{', '.join(quoted[:-1])} and {quoted[-1]}"


def text_table(rows: Sequence[Sequence[str]], numeric: Collection[int]) -> str:
    """Return an aligned table, headed by the first row. The columns whose indices are in `numeric` align right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    lines = []
    for row in cells:
        padded = [cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def html_table(rows: Sequence[Sequence[str]], numeric: Collection[int]) -> str:
    """Return the same table as `text_table` does, in HTML."""

    def line(tag: str, row: Sequence[str]) -> str:
        cells = []
        for i, cell in enumerate(row):
            side = "right" if i in numeric else "left"
            cells.append(f'<{tag} style="text-align:{side};white-space:pre">{escaped(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"

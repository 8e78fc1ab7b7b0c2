"""Words and tables, as plain text for a terminal and as HTML for a notebook."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence


def printable(text: object) -> str:
    """One line of visible characters: a newline or a control code in a name is spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def escaped(text: object) -> str:
    import html

    return html.escape(printable(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str], most: int = 4) -> str:
    """`'a', 'b' and 3 more`."""
    quoted = [f"'{name}'" for name in names]
    if len(quoted) > most:
        quoted[most - 1 :] = [f"{len(quoted) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def text_table(rows: Sequence[Sequence[str]], numeric: Collection[int]) -> str:
    """The first row is the heading. The columns in `numeric` are set to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def html_table(rows: Sequence[Sequence[str]], numeric: Collection[int]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if i in numeric else "left"};white-space:pre">{escaped(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"

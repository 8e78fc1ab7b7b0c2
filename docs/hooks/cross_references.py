"""A MkDocs hook that links each public name in backticks, such as `nn.Linear`, to its entry in the API reference.

So docstrings and pages need no markup for their links, and read well in `help()` and in a clone.
"""

import builtins
import functools
import importlib
import inspect
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from mkdocs.structure.pages import Page

API_PAGES = Path(__file__).resolve().parents[1] / "api"
# Code is left alone inside a link, a heading or a block. Otherwise, group 2 is a name and group 3 its call.
CODE = re.compile(r"<(a|autoref|h\d|pre)\b.*?</\1>|<code>([\w.]+)(\([^<]*\))?</code>", re.DOTALL)


def on_page_content(content: str, page: Page, **_: object) -> str:
    # In the course's texts, a name such as `Tensor` means the student's own class.
    if page.file.src_uri.startswith("workbook/"):
        return content

    def linked(match: re.Match[str]) -> str:
        target = match[2] and full_name(match[2])
        # The autorefs plugin resolves this tag, and leaves a name that has no entry as it is.
        return f'<autoref identifier="{target}" optional>{match[0]}</autoref>' if target else match[0]

    # In a signature, Griffe takes Python's `bool` for the dtype `mg.bool`.
    content = re.sub(r'<autoref identifier="[\w.]*bool"[^>]*>(bool)</autoref>', r"\1", content)
    return CODE.sub(linked, content)


def full_name(written: str) -> str | None:
    """Return the reference's name for what a page has written, such as `minigrad.nn.Module.eval` for `Module.eval`."""
    if written in spellings():
        return spellings()[written]
    owner, _, member = written.rpartition(".")
    # An inherited member has an entry under several classes, and autorefs cannot choose among them.
    if owner in spellings() and member in getattr(public_names()[spellings()[owner]], "__dict__", ()):
        return f"{spellings()[owner]}.{member}"
    return None


@functools.cache
def public_names() -> dict[str, object]:
    """Return everything that the API reference describes, by its full name."""
    pages = "".join(page.read_text(encoding="utf-8") for page in sorted(API_PAGES.glob("*.md")))
    public = {}
    for path in re.findall(r"^::: (\S+)", pages, re.MULTILINE):
        module = importlib.import_module(path)
        public.update({f"{path}.{name}": getattr(module, name) for name in module.__all__})
    return public


@functools.cache
def spellings() -> dict[str, str]:
    """Map each way of writing a public name, such as `mg.nn.Linear`, `nn.Linear` and `Linear`, to its full name."""
    public = public_names()
    # A bare word is linked only if it cannot mean an argument, a builtin or another public name.
    ambiguous = set(dir(builtins))
    for value in public.values():
        with suppress(TypeError, ValueError):
            ambiguous.update(inspect.signature(value).parameters)
    counts = Counter(name.rpartition(".")[2] for name in public)
    ambiguous.update(name for name, count in counts.items() if count > 1)

    table = {}
    for name in public:
        parts = name.split(".")
        if parts[-1] not in ambiguous:
            table[parts[-1]] = name
        for start in range(1, len(parts) - 1):
            table[".".join(parts[start:])] = name
        table[".".join(["mg", *parts[1:]])] = name
        if parts[-2] == "functional":
            table[f"F.{parts[-1]}"] = name
    return table

"""Taking from the handwritten headers just the definitions that a file uses."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from minigrad.compiler.c_text import handwritten

_NAME = r"\b(?:mg|MG)_\w+"
_COMMENT = r"(?s)/\*.*?\*/"
_DEFINED = rf"(?m)^(?:#define|MG_INLINE \w+|MG_FUNCTION \w+|typedef \w+|enum {{) ({_NAME})"


def preamble(code: str) -> str:
    """All that has to come before `code`."""
    start = handwritten("../exporters/portable.h")
    wanted, given, count = set(re.findall(_NAME, code)), set(re.findall(_DEFINED, start)), -1
    while count < (count := len(wanted)):
        taken = [text for names, text in _definitions() if names & wanted - given]
        wanted.update(re.findall(_NAME, re.sub(_COMMENT, "", "\n".join(taken))))
    again = rf"(?m)^#define ({'|'.join(given)})\(.*\n"  # in a conditional that is taken for another name
    return "\n\n".join([start.strip(), *(re.sub(again, "", text) for text in taken)])


@functools.cache
def _definitions() -> list[tuple[set[str], str]]:
    """Each with the names that it defines."""
    products = handwritten("../exporters/products.h")
    headers = [handwritten(path) for path in ("cpu/prelude.h", "scalars.h", "cpu/matrices.h")]
    headers += [products.replace("ELEMENT", element) for element in ("float", "double")]
    found = list[tuple[set[str], str]]()
    for text in (text for header in headers for text in _split(header)):
        names = set(re.findall(_DEFINED, text))
        if use := re.fullmatch(rf"({_NAME})\((\w+)\)", text):  # of a macro that defines functions for a type
            macro = next(text for names, text in found if use[1] in names)
            names = {name + use[2] for name in re.findall(rf"({_NAME})##", macro)}
        # C++ has had hexadecimal floats only since 2017.
        found.append((names, re.sub(r"\b(0x[\da-f.]+p-?\d+)f", lambda x: f"{float.fromhex(x[1])!r}f", text)))
    return found


def _split(header: str) -> Iterator[str]:
    """A function, a macro or a conditional at a time, with the comment that stands right before it."""
    lines: list[str] = []
    for line in header.splitlines():
        lines.append(line)
        text = "\n".join(lines)
        if text.count("/*") > text.count("*/"):
            continue
        code = re.sub(_COMMENT, "", text).strip()
        depth = code.count("{") - code.count("}") + code.count("(") - code.count(")")
        depth += len(re.findall(r"(?m)^#if", code)) - code.count("#endif")
        if not depth and not line.endswith("\\") and (code or not line):
            yield text.strip()
            lines = []

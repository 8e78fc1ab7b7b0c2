"""A MkDocs hook that turns LaTeX into MathML, which browsers render with no script and no network.

The Markdown extension `pymdownx.arithmatex` finds each `$...$` and `$$...$$`, and marks it for this hook.
"""

import html
import logging
import re

from latex2mathml.converter import convert
from mkdocs.structure.pages import Page

FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
log = logging.getLogger("mkdocs.hooks.maths")


def on_page_content(content: str, page: Page, **_: object) -> str:
    def rendered(match: re.Match[str]) -> str:
        tag, latex = match[1], html.unescape(match[2])
        # The converter knows this environment only under the name that LaTeX uses outside of maths mode.
        latex = latex.replace("{aligned}", "{align*}")
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        # The converter copies a command that it does not know into its output. A warning fails a strict build.
        for command in re.findall(r"\\[a-zA-Z]+", mathml):
            log.warning("%s: cannot render %s in %s", page.file.src_uri, command, latex)
        return f'<{tag} class="maths">{spaced(mathml)}</{tag}>'

    if "$$" in re.sub(r"(?s)<code.*?</code>", "", content):
        log.warning("%s: a $$ formula is not rendered. It needs an empty line before and after it.", page.file.src_uri)
    return FORMULA.sub(rendered, content)


def spaced(mathml: str) -> str:
    """Give the converter's output LaTeX's spacing: a thin gap in `log x`, and none inside `|x|`."""
    mathml = re.sub(r"(<mi>[a-z]{2,}</mi>)(?=<mi>)", r'\1<mspace width="0.17em"/>', mathml)
    return mathml.replace('<mo stretchy="false">&#x0007C;', '<mo stretchy="false" lspace="0" rspace="0">&#x0007C;')

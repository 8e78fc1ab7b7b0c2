"""What MkDocs needs in order to build pages that are written to be read in a clone as well."""

import inspect
import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import minigrad as mg

ROOT = Path(__file__).resolve().parent.parent
# A link that leaves docs/, such as [moons.py](../examples/moons.py). The site gets a page for each such target.
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+?)/?(#[^)]*)?\)")


def fenced(paragraph: str) -> str:
    """Mark a docstring's example or equations as code. Markdown would see quotations and emphasis in them."""
    if paragraph.startswith(">>> "):
        return f"```pycon\n{paragraph.replace('<BLANKLINE>', '')}\n```"
    is_equations = re.search(r"(?m)^[\w(), ]{1,20} [-+*/]?= ", paragraph) and not paragraph.endswith(".")
    return f"```\n{paragraph}\n```" if is_equations else paragraph


class Reference(griffe.Extension):
    """Makes the API reference show what a user can call, and no more."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(fenced, obj.docstring.value.split("\n\n")))

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        # A base that has no entry of its own, such as the one with a config's `save`, lends its methods.
        for base in cls.resolved_bases:
            if not any(base.name in space.__all__ for space in (mg, mg.nn, mg.optim)):
                for name, member in base.members.items():
                    if member.is_function and name not in cls.members:
                        cls.set_member(name, griffe.Alias(name, member))
        # Tensor's table of methods is not visible in the syntax tree. Most repeat a function; add the others.
        if cls.name == "Tensor":
            for name, method in vars(mg.Tensor).items():
                if inspect.isfunction(method) and name not in (*cls.members, *mg.__all__) and name[0] != "_":
                    cls.set_member(name, griffe.Alias(name, f"{method.__module__}.{method.__name__}"))
        for name, member in list(cls.members.items()):
            only_advises = isinstance(member, griffe.Attribute) and str(member.value).startswith("absent(")
            if only_advises or (name.startswith("__") and name not in ("__init__", "__call__")):
                cls.del_member(name)


def page_for(target: str) -> str:
    path = ROOT / target
    if path.is_dir():
        names = sorted(name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
        return "\n".join([f"# {target}\n", *(f"- `{name}`" for name in names)])
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.sub(r"\[([^]]*)\]\((?!https:)[^)]*\)", r"\1", text)  # its own relative links lead nowhere here
    return f"# {target}\n\n````{path.suffix[1:]}\n{text}````"


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = [file.content_string for file in files.documentation_pages() if "/" not in file.src_uri]
    for target in sorted({target for page in pages for target, _ in OUTSIDE.findall(page)}):
        if (ROOT / target).exists():  # if not, MkDocs reports the broken link
            files.append(File.generated(config, f"source/{target}.md", content=page_for(target)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    return markdown if "/" in page.file.src_uri else OUTSIDE.sub(r"](source/\1.md)", markdown)

"""What MkDocs needs in order to build pages that are written to be read in a clone as well."""

import importlib
import inspect
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import minigrad as mg

ROOT = Path(__file__).resolve().parent.parent
# A link that leaves docs/, such as [moons.py](../examples/moons.py). The site gets a page for each such target.
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+?)/?(#[^)]*)?\)")
PUBLIC_NAMES = {*mg.__all__, *mg.nn.__all__, *mg.optim.__all__}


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

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        # Some lists of public names, and the element-wise ops' functions, are made as the package is imported.
        running = importlib.import_module(mod.path)
        if hasattr(running, "__all__"):
            mod.exports = list(running.__all__)
        for name, member in list(mod.members.items()):
            if isinstance(member, griffe.Attribute) and str(member.annotation) in ("Unary", "Binary"):
                mod.set_member(name, described(getattr(running, name)))

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        # A base that has no entry of its own, such as the one with a config's `save`, lends its members.
        bases = [cls.package["methods.Methods"]] if cls.name == "Tensor" else cls.mro()
        for base in itertools.takewhile(lambda base: base.name not in PUBLIC_NAMES, bases):
            for name, member in base.members.items():
                if name not in cls.members and is_lent(member):
                    cls.set_member(name, griffe.Alias(name, member))
        if cls.name == "Tensor":  # its table of methods: most repeat a function, so add only the others
            for name, method in inspect.getmembers(mg.Tensor, inspect.isfunction):
                if name not in (*cls.members, *mg.__all__) and name[0] != "_":
                    cls.set_member(name, griffe.Alias(name, f"{method.__module__}.{method.__name__}"))
        for name in list(cls.members):
            if name == "reword" or (name.startswith("__") and name not in ("__init__", "__call__")):
                cls.del_member(name)


def is_lent(member: griffe.Object | griffe.Alias) -> bool:
    is_property = member.parent.name in ("Methods", "OptimizerState") and "property" in member.labels
    return member.is_function or is_property or member.parent.name == "BaseRule"


def described(function: Callable[..., object]) -> griffe.Function:
    arguments = inspect.signature(function).parameters.values()
    kind = griffe.ParameterKind.positional_or_keyword
    parameters = griffe.Parameters(*(griffe.Parameter(x.name, annotation=x.annotation, kind=kind) for x in arguments))
    docstring = griffe.Docstring(function.__doc__)
    return griffe.Function(function.__name__, parameters=parameters, returns="Tensor", docstring=docstring)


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

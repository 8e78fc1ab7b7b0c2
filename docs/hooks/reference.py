"""An extension of Griffe, which reads the source for the API reference: it shows what a user can call, and no more."""

import importlib
import inspect
import itertools
from collections.abc import Callable

import griffe

import minigrad as mg

PUBLIC_NAMES = {*mg.__all__, *mg.nn.__all__, *mg.optim.__all__}


class Reference(griffe.Extension):
    """Griffe reads the source without running it, so this adds the names that are made as the package is imported."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(fenced, obj.docstring.value.split("\n\n")))

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        # A config's field is written `hyperparameter(0.9, below=1)`, and its default is the first of those arguments.
        if isinstance(attr.value, griffe.ExprCall) and str(attr.value.function) == "hyperparameter":
            attr.value = attr.value.arguments[0]

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        # The reference takes a class's arguments from `__init__`, which a subclass of `float`, say, does not have.
        new = cls.members.get("__new__")
        if new and "__init__" not in cls.members and "args" not in new.parameters:
            cls.set_member("__init__", griffe.Function("__init__", parameters=new.parameters))

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        running = importlib.import_module(mod.path)
        if hasattr(running, "__all__"):
            mod.exports = list(running.__all__)
        # An element-wise op such as `exp` is assigned rather than defined, so Griffe takes it for a variable.
        for name, member in list(mod.members.items()):
            if isinstance(member, griffe.Attribute) and str(member.annotation) in ("Unary", "Binary"):
                mod.set_member(name, described(getattr(running, name)))

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        # A base class that has no entry of its own, such as the one with a config's `save`, shows its members here.
        bases = [cls.package["methods.Methods"]] if cls.name == "Tensor" else cls.mro()
        for base in itertools.takewhile(lambda base: base.name not in PUBLIC_NAMES, bases):
            for name, member in base.members.items():
                if name not in cls.members and is_shown_in_subclasses(member):
                    cls.set_member(name, griffe.Alias(name, member))
        # Most of Tensor's methods repeat a function of the same name, so only the others get an entry.
        if cls.name == "Tensor":
            for name, method in inspect.getmembers(mg.Tensor, inspect.isfunction):
                if name not in (*cls.members, *mg.__all__) and not name.startswith("_"):
                    cls.set_member(name, griffe.Alias(name, f"{method.__module__}.{method.__name__}"))
        for name in list(cls.members):
            if name == "reword" or (name.startswith("__") and name not in ("__init__", "__call__")):
                cls.del_member(name)


def fenced(paragraph: str) -> str:
    """Mark a doctest that stands outside an `Examples:` section as code. Markdown would take `>>>` for a quotation."""
    if paragraph.startswith(">>> "):
        return f"```pycon\n{paragraph.replace('<BLANKLINE>', '')}\n```"
    return paragraph


def is_shown_in_subclasses(member: griffe.Object | griffe.Alias) -> bool:
    is_property = member.parent.name in ("Methods", "OptimizerState") and "property" in member.labels
    return member.is_function or is_property or member.parent.name == "BaseRule"


def described(function: Callable[..., object]) -> griffe.Function:
    """Describe a function for Griffe by inspecting the running object."""
    arguments = inspect.signature(function).parameters.values()
    kind = griffe.ParameterKind.positional_or_keyword
    parameters = griffe.Parameters(*(griffe.Parameter(x.name, annotation=x.annotation, kind=kind) for x in arguments))
    docstring = griffe.Docstring(function.__doc__, parser="google")
    return griffe.Function(function.__name__, parameters=parameters, returns="Tensor", docstring=docstring)

"""Attaching porting hints to the places where code from PyTorch, JAX or NumPy fails.

A porting hint says what to write in minigrad instead. The hints are listed in the table in `table.py`, and `advice.py`
finds the right one. Foreign code can fail in four places, and each has its own mechanism:

| The failure | Example | The mechanism |
|---|---|---|
| An object lacks an attribute | `x.clone()` | `advise_on_attributes` |
| A module lacks a name | `mg.cat` | `advise_on_names` |
| A submodule does not exist | `import minigrad.utils.data` | `ImportAdviser` |
| The arguments do not fit | `x.sum(dim=1)` | the decorator `advised` |

None of them makes the foreign name exist, so `dir`, `hasattr`, tab completion and type checkers do not see it.
"""

from __future__ import annotations

import functools
import opcode
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, NoReturn, TypeVar, cast

from minigrad.core.errors import ComplexOperandError, MinigradError
from minigrad.porting import advice

F = TypeVar("F", bound=Callable[..., object])


def _joined(problem: str, cure: str) -> str:
    """Return the problem followed by the advice. Advice that starts on a new line needs no space before it."""
    return f"{problem}. {cure}".replace(" \n", "\n")


def _missing(problem: str, cure: str) -> AttributeError:
    """Return an `AttributeError` that states the problem, followed by the advice `cure` if there is any."""
    if not cure:
        return AttributeError(problem)
    # If `name` is given, even as None, Python adds no guess of its own, such as "Did you mean 'floor'?" for "float".
    return AttributeError(_joined(problem, cure), name=None)


def missing_attribute(owner: type, kind: str, name: str, otherwise: str = "") -> AttributeError:
    """Return the error for an attribute that the class `owner` lacks.

    `kind` is the table's word for such objects, such as "tensor" or "opt". `otherwise` is the advice if no hint fits.
    """
    return _missing(
        f"{owner.__name__!r} object has no attribute {name!r}", advice.for_attribute(kind, name) or otherwise
    )


def missing_name(module: str, name: str) -> Exception:
    """Return the error that a module's `__getattr__` should raise for a name that the module lacks."""
    cure = "" if name.startswith("_") else advice.for_name(module.replace("minigrad", "mg", 1), name)
    error = _missing(f"module {module!r} has no attribute {name!r}", cure)
    # `from ... import` would drop the message of an AttributeError. So if the code that called `__getattr__` is running
    # that instruction, it gets an ImportError instead.
    caller = sys._getframe(1).f_back
    if cure and caller and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        return ImportError(*error.args)
    return error


class _AbsentAttribute:
    """A descriptor that makes reading a foreign attribute raise an `AttributeError` with a porting hint.

    It hides nothing: an attribute of the same name on the object itself, or in any other base class, is found as usual.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __set_name__(self, holder: type, name: str) -> None:
        self._holder, self._name = holder, name

    def __get__(self, instance: object, owner: type) -> object:
        try:
            return getattr(super(self._holder, owner if instance is None else instance), self._name)
        except AttributeError:
            raise missing_attribute(owner, self._kind, self._name) from None


class _UnsettableAttribute(_AbsentAttribute):
    """An absent attribute that also refuses assignment, so that `w.grad = None` does not silently succeed."""

    def __set__(self, instance: object, value: object) -> NoReturn:
        raise missing_attribute(type(instance), self._kind, self._name)


class _Unlisted(type):
    """A metaclass whose classes seem to have no attributes.

    `dir` and tab completion read a class's `__dict__`, which this makes empty. Looking up an attribute does not go
    through that property, so it still works.
    """

    __dict__ = property(lambda cls: {})  # type: ignore[misc]


class ImportAdviser:
    """A finder that gives a hint for an import such as `minigrad.utils.data`.

    It is added at the end of `sys.meta_path`, so Python asks it only after the usual finders have failed. It never
    finds a module.
    """

    def find_spec(self, module: str, *where: object) -> None:
        parent, _, name = module.rpartition(".")
        if not module.startswith("minigrad."):
            return
        # A tool such as pytest may look for a real module in the wrong folder first, and must get no error for that.
        if PathFinder.find_spec(module, getattr(sys.modules.get(parent), "__path__", [])):
            return
        cure = advice.for_name(parent.replace("minigrad", "mg", 1), name)
        if cure:
            raise ModuleNotFoundError(_joined(f"No module named {module!r}", cure), name=module)


def advise_on_attributes(cls: type, kind: str) -> None:
    """Make the foreign attributes of `cls` raise errors with hints. `kind` is the table's word for its objects.

    Defining `__getattr__` would slow down every attribute of a tensor or a module. So the class gains a base class
    instead, which holds a descriptor for each foreign name. The base is added after `cls` has been created, so that
    `cls` does not take on its metaclass, which would slow down `isinstance`.
    """
    # These are the attributes whose hint is for foreign code that assigns to them, such as `w.grad = None`.
    assigned = {hint.path for hint in advice.HINTS if " = " in hint.foreign_code}
    names = [name for name in advice.attributes_of(kind) if not hasattr(cls, name)]
    members = {
        name: (_UnsettableAttribute if f"{kind}.{name}" in assigned else _AbsentAttribute)(kind) for name in names
    }
    cls.__bases__ += (_Unlisted("PortingHints", (), {"__slots__": (), "__module__": __name__, **members}),)


def advise_on_names(*modules: str) -> None:
    """Add hints to the modules with these names.

    Each module gets a `__getattr__` for the names that it lacks, unless it has one already. Those of its functions and
    classes whose calls the table lists are wrapped with `advised`.
    """
    for module in modules:
        namespace = vars(sys.modules[module])
        namespace.setdefault("__getattr__", _module_getattr(module))
        prefix = module.replace("minigrad", "mg", 1)
        for home, _, name in {hint.path.rpartition(".") for hint in advice.CALL_HINTS}:
            if home != prefix:
                continue
            found = namespace[name]
            if isinstance(found, type):
                found.__init__ = advised(found.__init__)  # type: ignore[misc]
            else:
                # The function is replaced in the module that defines it too, since that is where pickle looks for it.
                namespace[name] = vars(sys.modules[found.__module__])[name] = advised(found)


def _module_getattr(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise missing_name(module, name)

    return refuse


def advised(function: F, complex_version: Callable[..., object] | None = None) -> F:
    """Wrap a function so that a `TypeError` from foreign arguments, such as `dim=`, gains the line to write.

    If there is a `complex_version`, it gets the calls that fail on a complex operand. So one wrapper does both jobs.
    """
    if function.__code__.co_filename == __file__:  # The function has been wrapped already.
        return function

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if complex_version and isinstance(error, ComplexOperandError):
                return complex_version(*args, **kwargs)
            _add_advice(error, function, args, kwargs)
            raise

    return cast(F, call)


def _add_advice(error: TypeError, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Edit the message of `error` in place, if a hint fits the call that raised it."""
    name = function.__name__
    if name == "__init__":
        # The table knows a constructor by the name of its class, and without `self`.
        instance = args[0]
        name = type(instance).__name__
        function = function.__get__(instance)
        args = args[1:]
    cure = advice.for_call(name, function, args, kwargs)
    if not cure or cure in str(error):
        return
    if isinstance(error, MinigradError):
        error.reword(error.problem, cure, error.context)
    else:
        # Show the name that the user typed, rather than the `__init__` of a private base class.
        problem = str(error).replace(f"{function.__qualname__}()", f"{name}()")
        # From version 3.13 on, Python adds a guess of its own, which may contradict the hint.
        problem = problem.partition(". Did you mean")[0]
        error.args = (_joined(problem.rstrip("."), cure),)


def advise_on_size(error: Exception, *call: object) -> None:
    """Add a hint to the error from `x.size(0)`. `nn.Module` calls this for each error that leaves a `forward`.

    In minigrad `x.size` is an int, so calling it fails inside Python, where no code of minigrad's runs. The first
    chance to add a hint comes when the error leaves a module. `call` holds the module and its arguments, which are not
    needed.
    """
    if type(error) is TypeError and str(error) == "'int' object is not callable":
        # The last frame of the traceback is the code that made the call.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if "size" in frame.f_code.co_names:
            error.args = (f"{error}.{advice.for_called_size()}",)

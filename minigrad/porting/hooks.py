"""Putting the table's advice where each habit fails, out of sight of `dir`, `hasattr` and type checkers."""

from __future__ import annotations

import functools
import opcode
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from minigrad.core.errors import MinigradError
from minigrad.porting import advice

F = TypeVar("F", bound=Callable[..., Any])


def _missing(problem: str, cure: str) -> AttributeError:
    """With a `name`, even None, Python adds no guess of its own, such as "floor" for "float"."""
    return AttributeError(f"{problem}. {cure}".replace(" \n", "\n"), name=None) if cure else AttributeError(problem)


def missing_attribute(owner: type, kind: str, name: str, otherwise: str = "") -> AttributeError:
    return _missing(
        f"{owner.__name__!r} object has no attribute {name!r}", advice.for_attribute(kind, name) or otherwise
    )


def missing_name(module: str, name: str) -> Exception:
    """The error for a module's `__getattr__` to raise."""
    cure = "" if name.startswith("_") else advice.for_name(module.replace("minigrad", "mg", 1), name)
    error, user = _missing(f"module {module!r} has no attribute {name!r}", cure), sys._getframe(1).f_back
    if cure and user and user.f_code.co_code[user.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        return ImportError(*error.args)  # `from ... import` would drop an AttributeError's message
    return error


class _Absent:
    """An attribute that is not there. One of the same name on the object, or in any other base, is found as usual."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __set_name__(self, holder: type, name: str) -> None:
        self._holder, self._name = holder, name

    def __get__(self, instance: object, owner: type) -> Any:
        try:
            return getattr(super(self._holder, owner if instance is None else instance), self._name)
        except AttributeError:
            raise missing_attribute(owner, self._kind, self._name) from None


class _Unsettable(_Absent):
    def __set__(self, instance: object, value: object) -> NoReturn:
        raise missing_attribute(type(instance), self._kind, self._name)


class _Unlisted(type):
    """`dir` and completers read a class's `__dict__`. Looking up an attribute does not."""

    __dict__ = property(lambda cls: {})  # type: ignore[misc]


class ImportAdviser:
    """The last of Python's finders. It finds nothing, and answers an import such as `minigrad.utils.data`."""

    def find_spec(self, module: str, *where: object) -> None:
        parent, _, name = module.rpartition(".")
        if module.startswith("minigrad.") and (cure := advice.for_name(parent.replace("minigrad", "mg", 1), name)):
            raise ModuleNotFoundError(f"No module named {module!r}. {cure}".replace(" \n", "\n"), name=module)


def advise_on_attributes(cls: type, kind: str) -> None:
    """Answer the habits of this kind of object.

    A `__getattr__` would slow every attribute of a tensor or a module, so they gain a base class with the missing
    names. It is added afterwards, so that they do not take on its metaclass, which would slow `isinstance`.
    """
    assigned = {habit.path for habit in advice.HINTS if " = " in habit.typed}
    names = [name for name in advice.attributes_of(kind) if not hasattr(cls, name)]
    members = {name: (_Unsettable if f"{kind}.{name}" in assigned else _Absent)(kind) for name in names}
    cls.__bases__ += (_Unlisted("Habits", (), {"__slots__": (), "__module__": __name__, **members}),)


def advise_on_names(*modules: str) -> None:
    """Answer the names that these modules lack, and the calls that the table lists for those that they have."""
    for module in modules:
        space = vars(sys.modules[module])
        space.setdefault("__getattr__", _refusal(module))
        prefix = module.replace("minigrad", "mg", 1)
        for home, _, name in {habit.path.rpartition(".") for habit in advice.CALLS}:
            if home == prefix and isinstance(found := space[name], type):
                found.__init__ = advised(found.__init__)  # type: ignore[misc]
            elif home == prefix:  # under its own module's name too, which is how pickle finds a function
                space[name] = vars(sys.modules[found.__module__])[name] = advised(found)


def _refusal(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise missing_name(module, name)

    return refuse


def advised(function: F) -> F:
    """If a call's arguments are a habit, such as `dim=`, add the line to write to its error."""
    if function.__code__.co_filename == __file__:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            _add_advice(error, function, args, kwargs)
            raise

    return cast(F, call)


def _add_advice(error: TypeError, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = function.__name__
    if name == "__init__":
        name, function, args = type(args[0]).__name__, function.__get__(args[0]), args[1:]
    if not (cure := advice.for_call(name, function, args, kwargs)) or cure in str(error):
        return
    if isinstance(error, MinigradError):
        error.reword(error.problem, cure, error.context)
    else:
        problem = str(error).replace(f"{function.__qualname__}()", f"{name}()")  # not a private base's __init__
        problem = problem.partition(". Did you mean")[0]  # Python's own guess, from 3.13 on, may contradict the cure
        error.args = (f"{problem.rstrip('.')}. {cure}".replace(" \n", "\n"),)


def advise_on_size(error: Exception, *call: object) -> None:
    """`x.size` is an int, so nothing of ours runs when `x.size(0)` fails, until the error leaves a module."""
    if type(error) is TypeError and str(error) == "'int' object is not callable":
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if "size" in frame.f_code.co_names:
            error.args = (f"{error}.{advice.for_called_size()}",)

"""Which values cannot change, and which libraries are taken to compute from their arguments alone.

These lists are all that is taken on trust. Other Python code is followed line by line, and other C code is doubted.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import sys
import sysconfig
import types
from typing import Any

import numpy as np

from minigrad.core import Device, Family

_PURE = (
    "minigrad numpy cupy cupyx einops scipy.special scipy.linalg scipy.fft scipy.ndimage scipy.signal builtins math "
    "cmath operator itertools functools collections collections_abc abc enum dataclasses typing types numbers "
    "contextlib bisect heapq re sre struct string textwrap statistics fractions unicodedata keyword weakref weakrefset "
    "warnings logging"  # these two are output
)
_PURE_PACKAGES = frozenset(_PURE.split())
_IMPURE_NAMES = {
    "builtins": {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "locals"},
    "numpy": {"datetime64", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "open_memmap"}
    | {"save", "savetxt", "savez", "savez_compressed"},
}
_VOLATILE = ("random", "numpy.random", "cupy.random", "time", "secrets", "uuid")
_CONSTANTS = {int, float, complex, bool, str, bytes, range, object, type(None), type(...), type(NotImplemented)}
_CONSTANTS |= {re.Pattern, types.CodeType, datetime.timedelta, types.GenericAlias, types.UnionType, Device, Family}
_CONSTANTS |= {types.MemberDescriptorType, types.GetSetDescriptorType, np.finfo, np.iinfo}
_IN_C = (types.WrapperDescriptorType, types.MethodDescriptorType)
_IS_HEAP_TYPE = 1 << 9
_OWN_PACKAGES = {"minigrad", "numpy"}  # they have been imported under these names, so nothing else can have them
_OUTPUT = ("logging", "warnings")


def package_of(module: object) -> str:
    """The library that has this module, or "" if it is a user's own that only has the name of one."""
    if not isinstance(module, str):
        return ""
    package = module.partition(".")[0]
    if package in _OWN_PACKAGES:
        return package
    if package in sys.stdlib_module_names:
        return package.lstrip("_") if is_standard(package) else ""
    is_trusted_name = any(name.partition(".")[0] == package for name in _PURE_PACKAGES)
    return "" if is_trusted_name and not _is_installed(_file_of(package)) else package


def _file_of(package: str) -> str | None:
    return getattr(sys.modules.get(package), "__file__", None)


@functools.lru_cache(1024)
def _is_installed(path: str | None) -> bool:
    return path is None or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@functools.lru_cache(1024)
def _is_in_the_standard_library(path: str | None) -> bool:
    """A module with no file is built in. Links are followed, since Homebrew and conda put some in the way."""
    if path is None:
        return True
    return os.path.realpath(path).startswith(_standard_folders()) and not _is_installed(path)


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    """Where the standard library's files really are."""
    folders = [
        os.path.dirname(os.__file__),
        os.path.dirname(os.path.realpath(os.__file__)),  # some package managers link each file by itself
        sysconfig.get_config_var("DESTSHARED"),  # the modules that are written in C
        os.path.join(sys.base_exec_prefix, "DLLs"),  # the same, on Windows
    ]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders if folder)


def is_standard(module: str) -> bool:
    """A user's own `statistics.py` is not."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and _is_in_the_standard_library(_file_of(package))


def module_of(variables: dict[str, Any]) -> str:
    """The module that these are the global variables of, or "" if they only carry its name."""
    name = variables.get("__name__")
    if not isinstance(name, str):
        return ""
    if name.startswith("namedtuple_") and "_tuple_new" in variables:  # the constructor that `namedtuple` writes
        return "collections"
    if name.partition(".")[0] not in sys.stdlib_module_names:
        return name
    path = variables.get("__file__")
    if isinstance(path, str):
        return name if _is_in_the_standard_library(path) else ""
    return name if getattr(sys.modules.get(name), "__dict__", None) is variables else ""


def _is_within(module: str, packages: Any) -> bool:
    package, inner = package_of(module), module.split(".")[1:2]
    return package in packages or ".".join([package, *inner]) in packages


def is_pure(module: object, name: object = None) -> bool:
    if not isinstance(module, str):
        return False
    return _is_pure(module, name, _file_of(module.partition(".")[0]))


@functools.lru_cache(4096)
def _is_pure(module: str, name: object, file: str | None) -> bool:
    """`file` is there for the cache, since another module may take the name later."""
    if name == "default_rng" and package_of(module) == "numpy":
        return True  # with no seed it asks `random` for one, which is seen
    if is_volatile(module) or name in _IMPURE_NAMES.get(package_of(module), ()):
        return False
    return _is_within(module, _PURE_PACKAGES)


def is_pure_class(kind: type) -> bool:
    """A class that `type` or `make_dataclass` has made for a user names a library as its module, but is not in it."""
    if not is_pure(kind.__module__):
        return False
    if package_of(kind.__module__) == "minigrad":
        return True
    outermost = kind.__qualname__.partition(".")[0]
    found = vars(sys.modules.get(kind.__module__, types)).get(outermost)
    return found is kind or (found is not None and outermost != kind.__qualname__)


def is_volatile(module: object, name: object = None) -> bool:
    """Whether it gives something else each time that it is asked."""
    return isinstance(module, str) and (_is_within(module, _VOLATILE) or name in ("urandom", "getrandom"))


def changing_value_in(code: types.CodeType, variables: dict[str, Any]) -> str:
    """The name by which a trusted library's function draws a number, reads the clock or opens a file; or else ""."""
    if package_of(variables.get("__name__")) in ("minigrad", *_OUTPUT):
        return ""
    for name in code.co_names:
        value = variables.get(name)
        module = value.__name__ if isinstance(value, types.ModuleType) else _module_of_function(value)
        if name in ("random", "open") or is_volatile(module, name):
            return name
    return ""


def _module_of_function(value: object) -> object:
    if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType, types.MethodType)):
        return None
    return value.__module__ or type(getattr(value, "__self__", None)).__module__


def is_constant(value: object) -> bool:
    kind = type(value)
    if kind in _CONSTANTS or value is sys.stdout or value is sys.stderr:
        return True
    if kind is np.ufunc:
        return "vectorized" not in value.__name__  # type: ignore[attr-defined]
    is_own_kind = package_of(kind.__module__) in ("typing", "logging")
    return is_own_kind or issubclass(kind, (np.number, np.bool_, np.character, np.dtype))


def is_written_in_c(kind: type) -> bool:
    """Whether its instances may hold state that no attribute shows."""
    members = [member for member in vars(kind).values() if isinstance(member, _IN_C)]
    return not kind.__flags__ & _IS_HEAP_TYPE or any(member.__objclass__ is kind for member in members)

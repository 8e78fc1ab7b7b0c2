"""Lists the values that cannot change, and the libraries that are trusted to compute from their arguments alone.

A *guard* is a test that some Python value which a traced function read is still the same (see `__init__.py`).

Guards cannot see into C, and following every line of NumPy or of minigrad would be slow. So the guards assume that
`math.cos(x)` or `np.linspace(0, 1, n)` gives the same result whenever it gets the same arguments. Such code is called
*pure* here. The lists in this file are all that is taken on trust. Any other Python code is followed line by line, and
any other C code counts as an unguardable read, which makes `mg.jit` run the Python on every call.

A library is recognised by where it is installed as well as by its name. So a user's own `statistics.py` is followed
like any other code of the user's.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Container

import numpy as np

from minigrad.core import Device, Family

# The trusted packages, by the names that `package_of` gives: `_collections_abc` is "collections_abc", for example.
_PURE_PACKAGE_NAMES = (
    "minigrad numpy cupy cupyx einops scipy.special scipy.linalg scipy.fft scipy.ndimage scipy.signal builtins math "
    "cmath operator itertools functools collections collections_abc abc enum dataclasses typing types numbers "
    "contextlib bisect heapq re sre struct string textwrap statistics fractions unicodedata keyword weakref weakrefset "
    "warnings logging"  # these two only produce output, which compiled code need not repeat
)
_PURE_PACKAGES = frozenset(_PURE_PACKAGE_NAMES.split())
# The functions of trusted packages that depend on more than their arguments, or that have an effect.
_IMPURE_NAMES = {
    "builtins": {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "locals"},
    "numpy": {"datetime64", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "open_memmap"}
    | {"save", "savetxt", "savez", "savez_compressed"},
}
# These modules are *volatile*: they give a new value each time that they are asked.
_VOLATILE_MODULES = ("random", "numpy.random", "cupy.random", "time", "secrets", "uuid")
# A value of exactly one of these types never changes, so nothing inside it needs a guard.
_IMMUTABLE_TYPES = {int, float, complex, bool, str, bytes, range, object, type(None), type(...), type(NotImplemented)}
_IMMUTABLE_TYPES |= {re.Pattern, types.CodeType, datetime.timedelta, types.GenericAlias, types.UnionType}
_IMMUTABLE_TYPES |= {types.MemberDescriptorType, types.GetSetDescriptorType, np.finfo, np.iinfo, Device, Family}
_C_METHOD_TYPES = (types.WrapperDescriptorType, types.MethodDescriptorType)
# The bit of `type.__flags__` that is set for a class made at run time, which every class written in Python is.
_IS_HEAP_TYPE = 1 << 9
# minigrad itself has imported these under their names, so no module of the user's can have the same name.
_ALREADY_IMPORTED = {"minigrad", "numpy"}
_OUTPUT_PACKAGES = ("logging", "warnings")


def package_of(module: object) -> str:
    """Return the top-level package of the module with this name, such as "numpy" for "numpy.linalg".

    Leading underscores are dropped in the standard library, so that `_operator` counts as `operator`. The result is ""
    for a module of the user's that merely has the name of a standard or a trusted library.
    """
    if not isinstance(module, str):
        return ""
    package = module.partition(".")[0]
    if package in _ALREADY_IMPORTED:
        return package
    if package in sys.stdlib_module_names:
        return package.lstrip("_") if is_standard(package) else ""
    is_trusted_name = any(name.partition(".")[0] == package for name in _PURE_PACKAGES)
    return "" if is_trusted_name and not _is_installed(_file_of(package)) else package


def _file_of(package: str) -> str | None:
    return getattr(sys.modules.get(package), "__file__", None)


@functools.lru_cache(1024)
def _is_installed(path: str | None) -> bool:
    """Return whether a module's file lies among the installed packages. A module with no file counts as installed."""
    return path is None or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@functools.lru_cache(1024)
def _is_in_the_standard_library(path: str | None) -> bool:
    """Return whether a module's file belongs to the standard library. A module with no file is built in."""
    if path is None:
        return True
    # Links are resolved, since Homebrew and conda put some in the path.
    return os.path.realpath(path).startswith(_standard_folders()) and not _is_installed(path)


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    """Return the folders that the standard library's files really lie in, with links resolved."""
    folders = [
        os.path.dirname(os.__file__),
        os.path.dirname(os.path.realpath(os.__file__)),  # some package managers link each file by itself
        sysconfig.get_config_var("DESTSHARED"),  # the modules that are written in C
        os.path.join(sys.base_exec_prefix, "DLLs"),  # the same, on Windows
    ]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders if folder)


def is_standard(module: str) -> bool:
    """Return whether the module is a part of the standard library. A user's own `statistics.py` is not."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and _is_in_the_standard_library(_file_of(package))


def module_of(global_variables: dict[str, object]) -> str:
    """Return the name of the module that has these globals, or "" if they only borrow a standard module's name."""
    name = global_variables.get("__name__")
    if not isinstance(name, str):
        return ""
    if name.startswith("namedtuple_") and "_tuple_new" in global_variables:  # a constructor made by `namedtuple`
        return "collections"
    if name.partition(".")[0] not in sys.stdlib_module_names:
        return name
    path = global_variables.get("__file__")
    if isinstance(path, str):
        return name if _is_in_the_standard_library(path) else ""
    return name if getattr(sys.modules.get(name), "__dict__", None) is global_variables else ""


def _is_within(module: str, packages: Container[str]) -> bool:
    """Return whether `packages` lists the module's package, or its subpackage, such as "scipy.special"."""
    package = package_of(module)
    subpackage = ".".join([package, *module.split(".")[1:2]])
    return package in packages or subpackage in packages


def is_pure(module: object, name: object = None) -> bool:
    """Return whether the module is trusted. Given a `name`, return whether that function of the module is."""
    if not isinstance(module, str):
        return False
    return _is_pure(module, name, _file_of(module.partition(".")[0]))


@functools.lru_cache(4096)
def _is_pure(module: str, name: object, file: str | None) -> bool:
    """Do the work of `is_pure`. `file` only keys the cache, since another module may take the same name later."""
    if name == "default_rng" and package_of(module) == "numpy":
        return True  # without a seed it gets one through the module `random`, and that call is noticed
    if is_volatile(module) or name in _IMPURE_NAMES.get(package_of(module), ()):
        return False
    return _is_within(module, _PURE_PACKAGES)


def is_pure_class(kind: type) -> bool:
    """Return whether the class is defined in a trusted library.

    Its `__module__` is not enough. A class that `type` or `make_dataclass` has made for a user may name a library as
    its module, but cannot be found in that module.
    """
    if not is_pure(kind.__module__):
        return False
    if package_of(kind.__module__) == "minigrad":
        return True
    outermost = kind.__qualname__.partition(".")[0]
    found = vars(sys.modules.get(kind.__module__, types)).get(outermost)
    is_nested = outermost != kind.__qualname__
    return found is kind or (found is not None and is_nested)


def is_volatile(module: object, name: object = None) -> bool:
    """Return whether the module, or its function `name`, gives a new value each time, as `random` and `time` do."""
    return isinstance(module, str) and (_is_within(module, _VOLATILE_MODULES) or name in ("urandom", "getrandom"))


def impure_name_in(code: types.CodeType, global_variables: dict[str, object]) -> str:
    """Return the name by which a trusted function draws random numbers, reads the clock or opens a file, or ""."""
    if package_of(global_variables.get("__name__")) in ("minigrad", *_OUTPUT_PACKAGES):
        return ""
    for name in code.co_names:
        value = global_variables.get(name)
        module = value.__name__ if isinstance(value, types.ModuleType) else _module_of_function(value)
        if name in ("random", "open") or is_volatile(module, name):
            return name
    return ""


def _module_of_function(value: object) -> object:
    if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType, types.MethodType)):
        return None
    return value.__module__ or type(getattr(value, "__self__", None)).__module__


def is_constant(value: object) -> bool:
    """Return whether the value needs no guards, because it cannot change in a way that matters to a trace."""
    kind = type(value)
    if kind in _IMMUTABLE_TYPES or value is sys.stdout or value is sys.stderr:
        return True
    if kind is np.ufunc:  # `np.frompyfunc` wraps a user's function in a ufunc that is named "... (vectorized)"
        return "vectorized" not in value.__name__  # type: ignore[attr-defined]
    is_type_hint_or_logger = package_of(kind.__module__) in ("typing", "logging")
    return is_type_hint_or_logger or issubclass(kind, (np.number, np.bool_, np.character, np.dtype))


def is_written_in_c(kind: type) -> bool:
    """Return whether the class is implemented in C, so that its instances may hold state that no attribute shows."""
    c_methods = [member for member in vars(kind).values() if isinstance(member, _C_METHOD_TYPES)]
    return not kind.__flags__ & _IS_HEAP_TYPE or any(method.__objclass__ is kind for method in c_methods)

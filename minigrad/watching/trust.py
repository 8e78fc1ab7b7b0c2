"""Which values cannot change, and which libraries are taken to compute from their arguments alone.

These lists are all that is taken on trust. Other Python code is followed line by line, and other C code is doubted.
"""

from __future__ import annotations

import datetime
import functools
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
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def package_of(module: object) -> str:
    return module.partition(".")[0].lstrip("_") if isinstance(module, str) else ""


def _is_within(module: str, packages: Any) -> bool:
    parts = module.lstrip("_").split(".")
    return parts[0] in packages or ".".join(parts[:2]) in packages


@functools.lru_cache(1024)
def is_standard(module: str) -> bool:
    """A user's own `statistics.py` is not."""
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY
    return package in sys.stdlib_module_names and path.startswith(_STANDARD_LIBRARY)


@functools.lru_cache(4096)
def is_pure(module: object, name: object = None) -> bool:
    if name == "default_rng" and package_of(module) == "numpy":
        return True  # with no seed it asks `random` for one, which is seen
    if not isinstance(module, str) or is_volatile(module) or name in _IMPURE_NAMES.get(package_of(module), ()):
        return False
    is_shadowed = module.partition(".")[0] in sys.stdlib_module_names and not is_standard(module)
    return module.startswith("namedtuple_") or (_is_within(module, _PURE_PACKAGES) and not is_shadowed)


def is_volatile(module: object, name: object = None) -> bool:
    """Whether it gives something else each time that it is asked."""
    return isinstance(module, str) and (_is_within(module, _VOLATILE) or name in ("urandom", "getrandom"))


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

"""Looking up the call stack to find out who has handed a tensor to NumPy.

`interop.py` needs to know the caller for two purposes. The first is to name the right function in an error. If the user
calls a SciPy function, and code deep inside it calls `np.asarray` on a tensor, the message should name the SciPy
function that the user wrote. The second is to recognise libraries, such as Matplotlib, that should simply be given
arrays.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable
from types import FrameType

import numpy as np

# The packages whose functions an error message can name.
_LIBRARIES = ("numpy", "scipy")
# Code in these packages calls NumPy's functions on whatever it is given, and relies on getting arrays back.
_WRITTEN_FOR_ARRAYS = ("scipy.", "matplotlib.", "mpl_toolkits.", "numpy.testing.")
# Code in these modules only draws or compares values, so nothing that it returns could carry a gradient.
_ONLY_LOOK = ("matplotlib.pyplot.", "matplotlib.axes.", "matplotlib.lines.", "mpl_toolkits.", "numpy.testing.")


def name_of_call(function: Callable[..., object]) -> str:
    """Return the name of the NumPy or SciPy function that the user called. Failing that, return `function`'s name."""
    return library_call() or public_name(function)


def public_name(function: Callable[..., object]) -> str:
    """Return the name by which users know `function`, such as `np.add.reduce`, `np.fft.fft` or `scipy.special.erf`."""
    name = function.__name__
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{public_name(owner)}.{name}"
    # A ufunc may not know which module it is from, so the likely modules are searched for it.
    homes = ["numpy", "scipy.special"] if isinstance(function, np.ufunc) else []
    for home in [*homes, _public_part(getattr(function, "__module__", None) or "")]:
        if getattr(sys.modules.get(home), "__dict__", {}).get(name) is function:
            return _as_written(f"{home}.{name}")
    return f"the ufunc {name!r}" if homes else _as_written(f"{function.__module__}.{name}")


def library_call() -> str | None:
    """If minigrad was called from NumPy's or SciPy's Python code, return the name of the function that the user called.

    That function's frame, the *entry*, is the outermost of the library's frames that lead here.
    """
    frame = _caller()
    entry = None
    while frame and _package(frame) in _LIBRARIES:
        entry, frame = frame, frame.f_back
    if entry is None:
        return None

    # The entry may be a decorator's wrapper, which holds the real function in its closure.
    code = entry.f_code
    closure = [entry.f_locals.get(name) for name in code.co_freevars]
    wrapped = [(value.__module__, value.__name__) for value in closure if inspect.isfunction(value)]
    owner = entry.f_locals.get("self")
    for module, name in [(entry.f_globals["__name__"], code.co_name), *wrapped]:
        exported = _exported_name(module or "", name, owner)
        if exported is not None:
            return _as_written(exported)
    return f"{code.co_name} in {_as_written(_public_part(entry.f_globals['__name__']))}"


def _exported_name(module: str, name: str, owner: object) -> str | None:
    """Return the shortest public path to the function `name` of a library's `module`, or None if there is none.

    `owner` is the function's `self`, or None. It identifies a method of a ready-made object, like `scipy.stats.norm`.
    """
    parts = _public_part(module).split(".")
    if parts[0] not in _LIBRARIES:
        return None
    for home in itertools.accumulate(parts, "{}.{}".format):  # such as "scipy", and then "scipy.stats"
        if name in getattr(sys.modules.get(home), "__all__", ()):
            return f"{home}.{name}"
        if owner is not None and home in sys.modules:
            for key, value in vars(sys.modules[home]).items():
                if value is owner:
                    return f"{home}.{key}.{name}"
    return None


def caller_needs_arrays() -> bool:
    """Return whether the code that called NumPy is part of a library that knows nothing of tensors."""
    frame = _caller()
    return frame is not None and _module(frame).startswith(_WRITTEN_FOR_ARRAYS)


def caller_only_looks(*also: str) -> bool:
    """Return whether the user has called a function that only plots or compares, or one from the packages in `also`."""
    frame = _caller()
    while frame and _module(frame).startswith((*_WRITTEN_FOR_ARRAYS, "numpy.", "minigrad.ops.interop.")):
        if _module(frame).startswith((*_ONLY_LOOK, *also)):
            return True
        frame = frame.f_back
    return False


def _caller() -> FrameType | None:
    """Return the innermost frame on the call stack that is not minigrad's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _package(frame) == "minigrad":
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    """Return the name of the frame's module and a dot, so that the prefix "scipy." matches SciPy and its submodules."""
    return f"{frame.f_globals.get('__name__')}."


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _public_part(module: str) -> str:
    """Return a module's path up to its first private part: "scipy.stats._morestats" gives "scipy.stats"."""
    return ".".join(itertools.takewhile(lambda part: not part.startswith("_"), module.split(".")))


def _as_written(path: str) -> str:
    """Return `path` as users write it, with "np" for "numpy"."""
    return "np" + path.removeprefix("numpy") if path.partition(".")[0] == "numpy" else path

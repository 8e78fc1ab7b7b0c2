"""Who has handed a tensor to NumPy, and what an error calls that function: the name that the user wrote."""

from __future__ import annotations

import inspect
import itertools
import sys
from types import FrameType
from typing import Any

import numpy as np

_LIBRARIES = ("numpy", "scipy")
# Their code calls NumPy's functions on whatever it is given, and counts on getting arrays back.
_WRITTEN_FOR_ARRAYS = ("scipy.", "matplotlib.", "mpl_toolkits.", "numpy.testing.")
# These draw or compare the values, so nothing that they return could carry a gradient.
_ONLY_LOOK = ("matplotlib.pyplot.", "matplotlib.axes.", "matplotlib.lines.", "mpl_toolkits.", "numpy.testing.")


def name_of_call(function: Any) -> str:
    """The library function that the user's code is in the middle of, and otherwise `function`."""
    return library_call() or public_name(function)


def public_name(function: Any) -> str:
    """Such as `np.add.reduce`, `np.fft.fft` or `scipy.special.erf`."""
    name = function.__name__
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{public_name(owner)}.{name}"
    # A ufunc may not know its module.
    homes = ["numpy", "scipy.special"] if isinstance(function, np.ufunc) else []
    for home in [*homes, _public_part(getattr(function, "__module__", None) or "")]:
        if getattr(sys.modules.get(home), "__dict__", {}).get(name) is function:
            return _as_written(f"{home}.{name}")
    return f"the ufunc {name!r}" if homes else _as_written(f"{function.__module__}.{name}")


def library_call() -> str | None:
    """If NumPy's or SciPy's own Python code led here, the function by which the user entered it."""
    frame, entry = _caller(), None
    while frame and _package(frame) in _LIBRARIES:
        entry, frame = frame, frame.f_back
    if entry is None:
        return None
    # The entry may be a decorator's wrapper, which holds the function in its closure.
    code = entry.f_code
    held = [entry.f_locals.get(name) for name in code.co_freevars]
    places = [(value.__module__, value.__name__) for value in held if inspect.isfunction(value)]
    owner = entry.f_locals.get("self")
    for module, name in [(entry.f_globals["__name__"], code.co_name), *places]:
        parts = _public_part(module or "").split(".")
        for home in itertools.accumulate(parts, "{}.{}".format) if parts[0] in _LIBRARIES else ():
            if name in getattr(sys.modules.get(home), "__all__", ()):
                return _as_written(f"{home}.{name}")
            for key, value in vars(sys.modules[home]).items() if owner is not None and home in sys.modules else ():
                if value is owner:  # a method of a ready-made object, such as `scipy.stats.norm`
                    return _as_written(f"{home}.{key}.{name}")
    return f"{code.co_name} in {_as_written(_public_part(entry.f_globals['__name__']))}"


def caller_needs_arrays() -> bool:
    """Whether the code that has called NumPy is part of a library that knows nothing of tensors."""
    frame = _caller()
    return frame is not None and _module(frame).startswith(_WRITTEN_FOR_ARRAYS)


def caller_only_looks(*also: str) -> bool:
    """Whether the user has called a function that plots or compares, or one from the packages in `also`."""
    frame = _caller()
    while frame and _module(frame).startswith((*_WRITTEN_FOR_ARRAYS, "numpy.", "minigrad.ops.interop.")):
        if _module(frame).startswith((*_ONLY_LOOK, *also)):
            return True
        frame = frame.f_back
    return False


def _caller() -> FrameType | None:
    """The innermost frame that is not minigrad's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _package(frame) == "minigrad":
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    """Its module's name, with a dot at the end, so that a package is a prefix of itself and of its modules."""
    return f"{frame.f_globals.get('__name__')}."


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _public_part(module: str) -> str:
    return ".".join(itertools.takewhile(lambda part: not part.startswith("_"), module.split(".")))


def _as_written(path: str) -> str:
    return "np" + path.removeprefix("numpy") if path.partition(".")[0] == "numpy" else path

"""Devices: where a tensor's values are stored, and which array module computes on them.

The CPU uses NumPy and a GPU uses CuPy. Code that works on either takes the module as an argument named `xp`, and is
called through `run_on`.
"""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from minigrad.core import gpu
from minigrad.core.errors import DeviceError
from minigrad.core.hint_base import HintBase

__all__ = ["Device", "devices"]

Array: TypeAlias = Any  # a NumPy array, a CuPy array, or a placeholder (see `AbstractArray`)
ArrayModule: TypeAlias = ModuleType | gpu.CuPy  # `xp`: the module `numpy`, or its counterpart for a GPU
DeviceLike: TypeAlias = "Device | str"
R = TypeVar("R")

# `QUIET.copy().run(f, *args)` calls `f` with NumPy's floating-point warnings turned off. Infinities and NaNs are
# ordinary values in minigrad, as they are in compiled code. NumPy keeps its warning settings in a context variable, and
# entering a ready-made context is far cheaper than `np.errstate`. The copy is needed because a context cannot be
# entered twice at the same time.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Device(HintBase):  # the base class only allows hints for other frameworks' names (see `hint_base.py`)
    """The place where a tensor's values are stored: the CPU or a GPU.

    Wherever minigrad takes a device, it also takes the name of one, and a device compares equal to its name. The CPU
    can have numbers too. "cpu:0" and "cpu:1" count as separate devices, so code for several devices runs without a GPU.

    Args:
        name: `"cpu"` or `"cuda"`, with an optional number as in `"cuda:1"`. The number is 0 by default.

    Attributes:
        kind: `"cpu"` or `"cuda"`.
        index: The device's number.

    Examples:
        >>> mg.Device("cpu") == "cpu:0", mg.Device("cpu:1") == "cpu"
        (True, False)
    """

    __slots__ = ("_text", "index", "kind")
    # There is only one object for each device, so that `apply` can compare devices with `is`.
    _known: ClassVar[dict[str, Device]] = {}
    kind: str
    index: int
    _text: str  # the full name, such as "cpu:0"

    def __new__(cls, name: DeviceLike = "cpu") -> Device:
        if isinstance(name, Device):
            return name
        match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
        if match is None:
            raise _not_a_device(name)
        device = super().__new__(cls)
        device.kind, device.index = match[1], int(match[2] or 0)
        device._text = f"{device.kind}:{device.index}"
        return cls._known.setdefault(device._text, device)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self) or (other == self.kind and self.index == 0)
        return self is other

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Device('{self}')"


def _not_a_device(name: object) -> DeviceError:
    """Return the error for a bad device name. PyTorch's `x.to(...)` also takes a dtype or a tensor, so expect those."""
    if isinstance(name, (np.dtype, type)) or str(name).startswith("float"):
        return DeviceError(f"{name!r} is not a device.", "To cast, use .astype.")
    if hasattr(name, "device"):
        return DeviceError("A tensor is not a device.", "To match y, write x.to(y.device).astype(y.dtype).")
    return DeviceError(f"{name!r} is not a device.", "Write 'cpu', 'cpu:1', 'cuda' or 'cuda:1'.")


CPU = Device("cpu")


def devices() -> list[Device]:
    """Return the CPU, followed by every usable GPU. So `mg.devices()[-1]` is a GPU if there is one.

    Examples:
        >>> mg.devices()[0]
        Device('cpu:0')
    """
    return [CPU, *(Device(f"cuda:{index}") for index in gpu.usable())]


def require(device: Device) -> None:
    """Raise a `DeviceError` that says what is wrong if the device does not exist or does not work."""
    if device.kind != "cpu":
        gpu.require(device.index)


def run_on(device: Device, function: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    """Return `function(xp, *args, **kwargs)`, run on the device. `xp` is NumPy for the CPU, and CuPy for a GPU."""
    if device.kind == "cpu":
        return QUIET.copy().run(function, np, *args, **kwargs)
    return gpu.require(device.index).run(device.index, function, *args, **kwargs)

"""Devices: where a tensor's numbers live, and which array module computes on them."""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from minigrad.core import gpu
from minigrad.core.errors import DeviceError
from minigrad.core.hint_base import Advisable

__all__ = ["Device", "devices"]

Array: TypeAlias = Any  # an array of some device's array module
DeviceLike: TypeAlias = "Device | str"

# Infinities and NaNs are ordinary values here, as in compiled code. NumPy keeps its warning
# settings in a context variable, and running in a ready-made context is far cheaper than errstate.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Device(Advisable):
    """A place for tensors: 'cpu' or 'cuda', with a number. Numbered CPUs are separate logical devices.

    >>> Device("cpu") == "cpu:0", Device("cpu:1") == "cpu"
    (True, False)
    """

    __slots__ = ("_text", "index", "kind")
    # One object per device, so that the dispatch point can compare with `is`.
    _known: ClassVar[dict[str, Device]] = {}
    kind: str
    index: int
    _text: str

    def __new__(cls, name: DeviceLike = "cpu") -> Device:
        if isinstance(name, Device):
            return name
        match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
        if match is None:
            is_dtype = isinstance(name, (np.dtype, type)) or str(name).startswith("float")
            cure = "To cast, use .astype." if is_dtype else "Write 'cpu', 'cpu:1', 'cuda' or 'cuda:1'."
            if hasattr(name, "device") and not is_dtype:
                raise DeviceError("A tensor is not a device.", "To match y, write x.to(y.device).astype(y.dtype).")
            raise DeviceError(f"{name!r} is not a device.", cure)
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


CPU = Device("cpu")


def devices() -> list[Device]:
    """The CPU, then every usable GPU. So `mg.devices()[-1]` is a GPU if there is one.

    >>> mg.devices()[0]
    Device('cpu:0')
    """
    return [CPU, *(Device(f"cuda:{index}") for index in gpu.usable())]


def require(device: Device) -> None:
    """If the device is not there, raise and say why."""
    if device.kind != "cpu":
        gpu.require(device.index)


def run_on(device: Device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(xp, ...)` on this device, where `xp` is NumPy or CuPy."""
    if device.kind == "cpu":
        return QUIET.copy().run(function, np, *args, **kwargs)
    return gpu.require(device.index).run(device.index, function, *args, **kwargs)

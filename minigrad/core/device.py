"""Devices: where a tensor's numbers live, and which array module computes on them."""

from __future__ import annotations

import re
from typing import Any, ClassVar, TypeAlias

import numpy as np

from minigrad.core.errors import DeviceError

Array: TypeAlias = Any  # an array of some device's array module
DeviceLike: TypeAlias = "Device | str"


class Device:
    """A place for tensors. Numbered CPUs are separate logical devices that never mix silently.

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
            cure = "To cast, use .astype." if is_dtype else "Write 'cpu', or 'cpu:1' for a second logical one."
            raise DeviceError(f"{name!r} is not a device. {cure}")
        device = super().__new__(cls)
        device.kind, device.index = match[1], int(match[2] or 0)
        device._text = f"{device.kind}:{device.index}"
        return cls._known.setdefault(device._text, device)

    @property
    def xp(self) -> Any:
        """The array module that all arithmetic on this device goes through."""
        if self.kind != "cpu":
            raise DeviceError(f"Cannot use '{self}': this version of minigrad has no GPU backend. Use 'cpu'.")
        return np

    def to_host(self, array: Array) -> np.ndarray:
        """Copy one of this device's arrays into a new NumPy array."""
        return np.array(array, order="C")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self) or (other == self.kind and self.index == 0)
        return self is other

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Device('{self}')"


CPU = Device("cpu")

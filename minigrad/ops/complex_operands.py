"""How an op hands a call with a complex operand over to the package `complex_values`, at no cost to real operands.

A tensor is always real, and a complex value is a pair of tensors. An op never asks whether its operands are complex.
It converts them to tensors as usual, and for a complex operand that conversion raises `ComplexOperandError`. An op that
has a complex version catches the error:

    try:
        a, b = promote(x1, x2)
    except ComplexOperandError:
        return on_complex("matmul", x1, x2)

Entering a `try` block takes no time in Python. In any other op the error reaches the user, and says what to write.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.core.errors import ComplexOperandError

# The complex version of each op that has one, by the op's name. `complex_values/versions.py` fills this in.
COMPLEX_VERSIONS: dict[str, Callable[..., Any]] = {}


class ComplexBase:
    """The base class of a complex value, by which the ops recognise one. See `complex_values/pairs.py`."""

    __slots__ = ()
    _node = None  # a complex value is never on the tape itself, though its two parts may be


def on_complex(name: str, /, *args: object, **kwargs: object) -> Any:
    """Call the complex version of the op called `name`, or raise an error if the op has none."""
    if name not in COMPLEX_VERSIONS:
        raise ComplexOperandError(f"{name} is not defined for complex values.") from None
    try:
        return COMPLEX_VERSIONS[name](*args, **kwargs)
    except Exception as error:
        raise error from None  # the traceback should not show the `ComplexOperandError` that led here

"""The base class through which `Tensor` gets its methods.

Methods such as `x.sum()` call ops, and the ops import `Tensor`. Defining the methods in `tensors.py` would therefore
be a circular import. Instead `Tensor` inherits from this empty class, and `minigrad/methods.py` adds the methods to
it once the ops exist. Type checkers read `attached.pyi` in place of this file, so they see the methods too.
"""


class Attached:
    """Empty until `minigrad/methods.py` attaches the methods of `Tensor`."""

    __slots__ = ()

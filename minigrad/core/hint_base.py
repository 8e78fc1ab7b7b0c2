"""Room for `habits` to answer the attributes that a class lacks."""


class Advisable:
    """A base for a class that has no other, since Python lets only a class with a base gain one more."""

    __slots__ = ()

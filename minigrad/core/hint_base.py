"""A base class for the classes that give porting hints.

A porting hint is the advice in an AttributeError for a name from another framework, such as `tensor.grad`.
`porting/hooks.py` adds the hints to a class by giving it one more base class at run time. Python allows that only if
the class already has a base other than `object`, so a class that has no such base inherits from `HintBase`.
"""


class HintBase:
    """An empty base class, which lets `porting.hooks.advise_on_attributes` add a second base later."""

    __slots__ = ()

"""Nested values, as every part of minigrad takes and returns them.

Lists, tuples, named tuples, dicts and their subclasses, dataclasses and gradient maps are trees, and `None` is an
empty one. Anything else is a leaf, a module too.
"""

from minigrad.core.trees import flatten, leaves, map, register, unflatten

__all__ = ["flatten", "leaves", "map", "register", "unflatten"]

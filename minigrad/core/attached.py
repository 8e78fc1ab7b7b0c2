"""Tensor's methods are ops, and ops make tensors. So the class starts bare, and `minigrad/methods.py` fills it in."""


class Attached:
    __slots__ = ()

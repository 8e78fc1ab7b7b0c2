"""A fixture that shows whether a test's ops really ran on compiled kernels."""

from collections import Counter

import pytest

from minigrad.core import PRIMITIVES
from minigrad.core.kernel_registry import COMPILED_KERNELS


@pytest.fixture
def answered(monkeypatch):
    """Count how often each op's forward and backward kernels have given a result, rather than declined."""
    counts = Counter()

    def counted(key, function):
        def part(*args, **attrs):
            result = function(*args, **attrs)
            counts[key] += result is not None
            return result

        return function and part

    for op, kernel in COMPILED_KERNELS.items():
        parts = {name: counted((op.name, name), getattr(kernel, name)) for name in ("forward", "backward")}
        monkeypatch.setitem(COMPILED_KERNELS, op, kernel._replace(**parts))

    def counted_by_op(kernel):
        return lambda op, *args: counted((op.name, "forward"), kernel)(op, *args)

    for family in {op.family for op in PRIMITIVES.values() if "eager" in op.family.kernels}:
        monkeypatch.setitem(family.kernels, "eager", counted_by_op(family.kernels["eager"]))
    return counts

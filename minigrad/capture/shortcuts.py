"""Most calls are like the one before. A test that is written out for them is quicker than describing the arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.capture.arguments import Spec, children
from minigrad.core import Tensor, mode
from minigrad.core.slots import is_scalar
from minigrad.watching.guards import function_of

Shortcut = Callable[[tuple[Any, ...]], list[Any] | None]

# What `type_of` compares. Reading the slots takes a third of the time of calling that.
_IS_ALIKE = (
    "x{i}._data.shape == shape{i} and x{i}._data.dtype is dtype{i} and x{i}.device is device{i} "
    "and x{i}._is_scalar is scalar{i} and not x{i}._requires_grad"
)


def no_shortcut(args: tuple[Any, ...]) -> None:
    return None


def shortcut_for(spec: Spec, args: tuple[Any, ...]) -> Shortcut:
    """From arguments to their leaves, if they have the description `spec` as `args` do, and the modes are as now."""
    names: dict[str, Any] = {"mode": mode, "modes": dict(mode.__dict__), "Tensor": Tensor}
    tests, leaves = [f"len(args) == {len(args)}", "mode.__dict__ == modes"], []
    for i, (part, value) in enumerate(zip(children(spec), args)):
        if part[0] == "tensor" and type(value) is Tensor and not value.requires_grad:
            test = "type(x{i} := args[{i}]) is Tensor and " + _IS_ALIKE
            expected = {"shape": value.shape, "dtype": value.dtype, "device": value.device, "scalar": is_scalar(value)}
            names |= {f"{name}{i}": each for name, each in expected.items()}
        elif part[0] == "number" and part[1] in (int, float):
            test, names[f"v{i}"] = "type(x{i} := args[{i}]) is v{i}", part[1]
        elif part[0] == "value" or (part[0] == "object" and not hasattr(type(value), "__array__")):
            test, names[f"v{i}"] = "args[{i}] is v{i}", value
        else:
            return no_shortcut
        tests.append(test.format(i=i))
        leaves += [f"x{i}"] if ":=" in test else []
    return function_of("args", f"[{', '.join(leaves)}] if {' and '.join(tests)} else None", names)

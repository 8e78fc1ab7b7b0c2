"""Most calls are like the one before. One function that is written out for them checks, runs and wraps such a call.

Its source holds only names of ours. Where it has no quick way, it calls the recording's own methods.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from minigrad.capture.arguments import NUMBER_TYPES, Spec, children
from minigrad.capture.history import History
from minigrad.capture.replay import Recording
from minigrad.core import Tensor, mode, tick
from minigrad.core.slots import is_scalar, mark_owners_written, node_of
from minigrad.watching.values import slots_of
from minigrad.watching.watches import MISSING

# From the recording and the arguments to the result, or to `MISSING` if nothing has been done.
Shortcut = Callable[[Recording, tuple[Any, ...]], Any]

MOST_WRITTEN_OUT = 64  # arguments, results, or tensors that the step writes to

# What `describe` compares. Reading a tensor's slots takes a third of the time of calling for them.
_IS_TENSOR = (
    "type({x}) is Tensor and ({x}_data := {x}._data).shape == {0} and {x}_data.dtype is {1} and {x}.device is {2} "
    "and {x}._is_scalar is {3} and not {x}._requires_grad"
)
_IS_ARRAY = "type({x}) is ndarray and {x}.shape == {0} and {x}.dtype is {1}"


def no_shortcut(recording: Recording, args: tuple[Any, ...]) -> Any:
    return MISSING


def shortcut_for(recording: Recording, history: History, spec: Spec, args: tuple[Any, ...]) -> Shortcut:
    """For arguments that have the description `spec`, as `args` do, while the modes are as now."""
    writer = _Writer()
    writer.require(f"{writer.name(mode)}.__dict__ == {writer.name(dict(mode.__dict__))}")
    if not writer.take_apart("args", spec, args):
        return no_shortcut
    writer.guard(recording)
    writer.lines.append(f"{writer.name(history)}.calls += 1")
    writer.replay(recording)
    source = "\n    ".join(["def shortcut(recording, args):", *writer.lines])
    return FunctionType(_compiled(source).replace(), writer.names)  # Python adapts code to the globals that it meets


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return next(part for part in compile(source, "<mg.jit>", "exec").co_consts if isinstance(part, CodeType))


class _Writer:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {"Tensor": Tensor, "ndarray": np.ndarray, "MISSING": MISSING}
        self.names |= {"tick": tick, "new": object.__new__}
        self.lines: list[str] = []
        self._leaves: list[str] = []

    def name(self, value: object) -> str:
        self.names[name := f"v{len(self.names)}"] = value
        return name

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return MISSING")

    @property
    def _all_leaves(self) -> str:
        return f"[{', '.join(self._leaves)}]"

    def take_apart(self, x: str, spec: Spec, value: Any) -> bool:
        """Whether it has a test for the variable `x`, which now holds `value`."""
        tag, kind = spec[0], type(value)
        if tag == "tree" and kind is tuple and len(self.lines) + len(value) <= MOST_WRITTEN_OUT:
            items = [f"{x}_{i}" for i in range(len(value))]
            self.require(f"type({x}) is tuple and len({x}) == {len(value)}")
            self.lines.append(f"[{', '.join(items)}] = {x}")
            return all(map(self.take_apart, items, children(spec), value))
        if tag == "value" or (tag == "object" and not hasattr(kind, "__array__")):
            self.require(f"{x} is {self.name(value)}")
            return True
        if tag == "tensor" and kind is Tensor and not value.requires_grad:
            expected = value.shape, value.dtype, value.device, is_scalar(value)
            self.require(_IS_TENSOR.format(*map(self.name, expected), x=x))
        elif tag == "array" and kind is np.ndarray:
            self.require(_IS_ARRAY.format(self.name(value.shape), self.name(value.dtype), x=x))
        elif tag == "number" and kind in NUMBER_TYPES:
            self.require(f"type({x}) is {self.name(kind)}")
        else:
            return False
        self._leaves.append(x)
        return True

    def guard(self, recording: Recording) -> None:
        """As `Recording.values_for`."""
        fits = f"recording.misfit({self._all_leaves}) is None"
        if recording.is_ordinary:
            reached, leaves = self.name(recording.reached), self._leaves
            tests = [f"id({leaves[i]}) not in {reached}" for i in recording.strangers]
            tests += [f"({leaves[i]}._base is None or id({leaves[i]}._base) not in {reached})" for i in recording.free]
            if alike := [f"id({leaves[i]})" for i in recording.alike]:
                tests.append(f"len({{{', '.join(alike)}}}) == {len(alike)}")
            fits = f"{' and '.join(tests) or True} or {fits}"
        self.require(fits)
        self.require(f"{self.name(recording.guards.changed)}() is None")
        if recording.formulas is not None:
            self.require(f"type(values := {self.name(recording.formulas)}({self._all_leaves})) is list")

    def replay(self, recording: Recording) -> None:
        """As `Recording.replay`."""
        values, result = "values" if recording.formulas else self._all_leaves, recording.result
        if recording.switches or recording.sharing.written_arguments:
            self.lines.append(f"return recording.replay({values})")
            return
        inputs = [
            f"{self._leaves[i]}_data" if is_tensor else f"values[{i}]" if recording.formulas else self._leaves[i]
            for i, is_tensor in recording.inputs
        ]
        inputs += [f"{self.name(ask)}()" for ask in recording.asks]
        self.lines.append(f"arrays = {self.name(recording.call.__call__)}([{', '.join(inputs)}])")
        if len(written := recording.sharing.written_state) > MOST_WRITTEN_OUT:
            self.lines.append(f"{self.name(mark_owners_written)}({self.name(tuple(written))})")
        elif written:
            self.lines.append("".join(f"{self.name(x)}._written_at = " for x in written) + "tick()")
        if result.is_plain and len(result.outputs) <= MOST_WRITTEN_OUT:
            outputs = [self._wrapped(f"arrays[{i}]", wrap(None, device)) for i, wrap, device in result.outputs]
            self.lines.append(f"return {self._plain_result(result.spec, iter(outputs))}")
        else:
            self.lines.append(f"return recording.result.build(recording.result.wrap(arrays), {values})")

    def _wrapped(self, array: str, sample: Tensor) -> str:
        """A new tensor like `sample`, around that array."""
        self.lines.append("now = tick()")
        node = node_of(sample) and self._copy_of(node_of(sample), id="now", output=array)
        return self._copy_of(sample, id="now", _data=array, _node=str(node))

    def _copy_of(self, sample: Any, **slots: str) -> str:
        made = f"made_{len(self.lines)}"
        self.lines.append(f"{made} = new({self.name(type(sample))})")
        for slot in slots_of(type(sample)):
            self.lines.append(f"{made}.{slot} = {slots.get(slot) or self.name(getattr(sample, slot))}")
        return made

    def _plain_result(self, spec: Spec, outputs: Any) -> str:
        if spec[0] == "tree":
            return f"({''.join(f'{self._plain_result(child, outputs)}, ' for child in children(spec))})"
        return next(outputs) if spec[0] == "tensor" else "None"

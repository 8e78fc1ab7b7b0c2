"""Most calls are like the one before. C takes those from the arguments to the result, by a table that is made here.

It hands what is not usual back to the trace's own methods.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.capture.arguments import LEAF_TAGS, NUMBER_TYPES, Spec, children, parts
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.history import History
from minigrad.compiler.cpu.bridge import Bridge, Object, Table, items_of, offset_of
from minigrad.core import Node, Tensor, mode, tick
from minigrad.core.slots import is_scalar
from minigrad.guards.guard_kinds import MISSING
from minigrad.guards.value_guards import slots_of

# From the trace and the arguments to the result, or to `MISSING` if nothing has been done.
Shortcut = Callable[[CachedTrace, tuple[Any, ...]], Any]

_SAME, _TUPLE, _NUMBER, _NUMPY_ARRAY, _TENSOR = range(5)


def no_shortcut(cached_trace: CachedTrace, args: tuple[Any, ...]) -> Any:
    return MISSING


def shortcut_for(
    bridge: Bridge, cached_trace: CachedTrace, history: History, spec: Spec, args: tuple[Any, ...]
) -> Shortcut:
    """For arguments that have the description `spec`, as `args` do, while the modes are as now."""
    if None in (arguments := list(_rows_for(spec, args))):
        return no_shortcut
    result, is_quick = cached_trace.result, cached_trace.is_ordinary and cached_trace.formulas is None
    table = Table(  # a `struct shortcut` of bridge.c
        *map(Object, (MISSING, False, list, 1, "__dict__", "shape", "dtype", "calls")),
        *map(Object, (history, tick, mode)),
        items_of(mode.__dict__),
        Object(cached_trace.reached) if is_quick else None,
        Object(cached_trace.guards.changed),
        Object(CachedTrace.values_for),
        Object(CachedTrace.replay) if cached_trace.switches or cached_trace.sharing.written_arguments else None,
        Object(cached_trace.run),
        None if result.is_one_tensor else Object(result.build),
        sum(part[0] in LEAF_TAGS for part in parts(spec)),
        len(cached_trace.alike),
        *_layouts(),
        arguments,
        [(*each, None) for each in cached_trace.inputs] + [(0, False, Object(ask)) for ask in cached_trace.asks],
        [[Object(x)] for x in cached_trace.sharing.written_state],
        [[Object(sample)] for sample in result.wrap([None] * len(result.vars))],
    )
    return bridge.function("shortcut", table)


def _rows_for(spec: Spec, value: Any) -> Iterator[tuple[Any, ...] | None]:
    """A `struct argument` for `value` and for each part of it, with what `describe` compares. Or else `None`."""
    tag, kind, unused = spec[0], type(value), [None] * 6
    if tag == "tree" and kind is tuple:
        yield _TUPLE, Object(kind), len(value), *unused[1:]
        for child, item in zip(children(spec), value):
            yield from _rows_for(child, item)
    elif tag == "value" or (tag == "object" and not hasattr(kind, "__array__")):
        yield _SAME, Object(value), *unused
    elif tag == "number" and kind in NUMBER_TYPES:
        yield _NUMBER, Object(kind), *unused
    elif (tag, kind) == ("array", np.ndarray):
        yield _NUMPY_ARRAY, Object(kind), *_type_of(value), None, None
    elif (tag, kind) == ("tensor", Tensor) and not value.requires_grad:
        yield _TENSOR, Object(kind), *_type_of(value), Object(value.device), Object(is_scalar(value))
    else:
        yield None


def _type_of(x: Any) -> tuple[Any, ...]:
    return [[size] for size in x.shape], Object(x.shape), Object(x.dtype)


@functools.cache
def _layouts() -> list[Any]:
    """Where the C finds the slots that it names, and then all the slots of both classes."""
    named = ("id", "_data", "device", "_requires_grad", "_is_scalar", "_node", "_base", "_written_at")
    items: list[Any] = [*(offset_of(Tensor, slot) for slot in named), offset_of(Node, "id"), offset_of(Node, "output")]
    for kind in (Tensor, Node):
        items += Object(kind), [[offset_of(kind, slot)] for slot in slots_of(kind)]
    return items

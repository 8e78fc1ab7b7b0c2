"""Fast dispatch: lets C handle a whole call of a jitted function, from the arguments to the result.

A small compiled step runs for a few microseconds. So it matters how long the Python around it takes to describe the
arguments, look up a trace, check its guards and wrap the results. But most calls are just like the call before. So
once a function has been called often enough, `jitted.py` first offers each call to a *shortcut* for the trace that it
replayed last:

    result = trace.shortcut(trace, args)
    if result is MISSING:    # the call does not fit the trace, and nothing has been done
        ...                  # take the ordinary way, in Python

The shortcut is the function `shortcut` in `compiler/cpu/bridge.c`, which is compiled once and serves all traces. This
file builds the table that tells it about one trace: what each argument must look like, where the inputs go, and what
the results look like. For anything unusual, the table points back at the trace's own Python methods.

The rows of the table must match the structs in `bridge.c` field for field. In a `Table`, `Object(x)` is a pointer to
`x`, None is a null pointer, and a list of rows takes two fields: their number, and a pointer to them.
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
from minigrad.core.slots import is_weak_scalar, node_of
from minigrad.guards.guard_kinds import MISSING
from minigrad.guards.value_guards import slots_of

# Takes the trace and the positional arguments. Returns the call's result, or `MISSING` if it has done nothing.
Shortcut = Callable[[CachedTrace, tuple[object, ...]], Any]

# The kinds of `struct argument`. `_SAME` means that the argument must be the very same object as before.
_SAME, _TUPLE, _LIST, _DICT, _NUMBER, _NUMPY_ARRAY, _TENSOR = range(7)


def no_shortcut(cached_trace: CachedTrace, args: tuple[object, ...]) -> object:
    """The shortcut for a trace whose arguments C cannot check. It declines every call."""
    return MISSING


def shortcut_for(
    bridge: Bridge, cached_trace: CachedTrace, history: History, spec: Spec, args: tuple[object, ...]
) -> Shortcut:
    """Return a shortcut for calls whose arguments are like `args`, which has the description `spec`.

    The shortcut declines a call unless the thread's settings, such as whether gradients are on, are as they are now.
    """
    argument_rows = list(_argument_rows(spec, args))
    if None in argument_rows:
        return no_shortcut
    result, sharing = cached_trace.result, cached_trace.sharing
    c_can_check_arguments = cached_trace.fits_any_distinct_leaves and cached_trace.compute_values is None
    c_can_replay = not (cached_trace.flag_setters or sharing.written_arguments)
    # Each input of the compiled code has a row. The row gives either a position in the list that `values_for` returns
    # and whether a tensor is there, or a function to call for a number, such as a schedule's rate.
    input_rows: list[tuple[object, ...]] = [(slot, is_tensor, None) for slot, is_tensor in cached_trace.inputs]
    input_rows += [(0, False, Object(callback)) for callback in cached_trace.host_callbacks]

    table = Table(  # a `struct shortcut`
        # Objects that the C needs, since it cannot make them by itself.
        *map(Object, (MISSING, False, list, 1, "__dict__", "shape", "dtype", "calls")),
        # The object whose `calls` it counts up, the source of new ids, and the thread's settings with their values.
        *map(Object, (history, tick, mode)),
        items_of(mode.__dict__),
        # Checking a call. `reached_ids` has the ids of the objects that the function finds by itself, and the trace
        # does not fit an argument that is one of them. Given those ids, C checks the arguments and then asks the
        # guards. Without them, or if its check fails, C leaves both to `values_for`.
        Object(cached_trace.reached_ids) if c_can_check_arguments else None,
        Object(cached_trace.guards.changed),
        Object(CachedTrace.values_for),
        # Replaying. Unless it is given `replay`, C calls `run` and wraps the arrays. `build` arranges several results.
        None if c_can_replay else Object(CachedTrace.replay),
        Object(cached_trace.run),
        None if result.is_one_tensor else Object(result.build),
        # The number of leaves in the arguments, and how many of them look like another and so could be the same object.
        sum(part[0] in LEAF_TAGS for part in parts(spec)),
        len(cached_trace.lookalike_positions),
        *_memory_layouts(),
        argument_rows,
        input_rows,
        # The tensors that C stamps as written after each call.
        [[Object(x)] for x in sharing.written_state],
        # For each output, a tensor with no data, which C copies to make the real result.
        [[Object(template)] for template in result.wrap([None] * len(result.vars))],
    )
    return bridge.function("shortcut", table)


def _argument_rows(spec: Spec, value: Any) -> Iterator[tuple[object, ...] | None]:
    """Yield a `struct argument` for `value`, and then for each item inside it. Yield None for what C cannot check.

    A row holds what `describe` in `arguments.py` records of an argument. Its nine fields are the kind, the expected
    type or object, a container's length or the number of axes, the sizes of the axes, the shape, the dtype, the device,
    `is_weak_scalar` and `requires_grad`.
    """
    tag, kind = spec[0], type(value)
    if tag == "tree" and kind in (tuple, list):
        yield _TUPLE if kind is tuple else _LIST, Object(kind), len(value), *[None] * 6
        for child, item in zip(children(spec), value):
            yield from _argument_rows(child, item)
    elif tag == "tree" and kind is dict and all(type(key) is str for key in value):
        yield _DICT, Object(kind), len(value), *[None] * 6
        for child, (key, item) in zip(children(spec), value.items()):
            yield _SAME, Object(key), *[None] * 7
            yield from _argument_rows(child, item)
    elif tag == "value" or (tag == "object" and not hasattr(kind, "__array__")):
        yield _SAME, Object(value), *[None] * 7
    elif tag == "number" and kind in NUMBER_TYPES:
        yield _NUMBER, Object(kind), *[None] * 7
    elif tag == "array" and kind is np.ndarray:
        yield _NUMPY_ARRAY, Object(kind), *_shape_and_dtype(value), None, None, None
    elif tag == "tensor" and kind is Tensor and not (value.requires_grad and node_of(value)):
        traits = value.device, is_weak_scalar(value), value.requires_grad
        yield _TENSOR, Object(kind), *_shape_and_dtype(value), *map(Object, traits)
    else:
        yield None


def _shape_and_dtype(x: Tensor | np.ndarray) -> tuple[object, ...]:
    """Return the four fields of a `struct argument` from the number of axes to the dtype. The list fills two."""
    return [[size] for size in x.shape], Object(x.shape), Object(x.dtype)


@functools.cache
def _memory_layouts() -> list[object]:
    """Return where a `Tensor` and a `Node` keep their `__slots__`, since C reads and copies those directly.

    First come the byte offsets of the attributes that C uses by name. Then come both classes, each with the offsets of
    all its attributes.
    """
    used_by_name = ("id", "_data", "device", "_requires_grad", "_is_weak_scalar", "_node", "_base", "_written_at")
    fields: list[object] = [offset_of(Tensor, name) for name in used_by_name]
    fields += offset_of(Node, "id"), offset_of(Node, "output")
    for kind in (Tensor, Node):
        fields += Object(kind), [[offset_of(kind, name)] for name in slots_of(kind)]
    return fields

"""The bottom layer of minigrad: tensors, the table of ops, and `apply`, which runs an op and records it on the tape.

Start with these three files, which hold the whole forward pass:

- `tensors.py`: `Tensor`, and `Node`, which remembers the op that made a tensor.
- `primitive.py`: `Primitive`, the description of one op. `family.py` has what the ops of one kind share.
- `dispatch.py`: `apply`.

Then the ideas that the rest of the package builds on:

- `modes.py`: each thread's settings, such as `mg.no_grad`.
- `interpreters.py`: how `mg.jit`, `mg.vmap` and the debugging tools take over `apply`.
- `kernel_registry.py`: how a faster implementation of an op is plugged in.
- `trees.py`: nested lists, dicts and dataclasses of tensors.

The other files are tools, to look up when needed:

- `dtypes.py`, `device.py`, `gpu.py`: element types, devices, and CuPy.
- `arrays.py`, `sums.py`: helpers on raw arrays, and accurate long sums.
- `recipes.py`: keeps a Python number from being rounded before it meets a tensor.
- `slots.py`: access to a tensor's private fields.
- `errors.py`: the exceptions.
- `id_maps.py`: dicts keyed by tensor id that survive copying and pickling.
- `change_tracking.py`: a counter that tells `mg.jit` whether any module has changed.
- `wrappers.py`: the objects that transforms such as `mg.remat` return.
- `autoreload.py`: keeps those objects up to date when IPython reloads a module.
- `attached.py`, `hint_base.py`: empty base classes that higher layers fill in.
- `locks.py`, `system.py`: locks that survive a fork, and facts about the platform.

Terms:

- An *op*, or *primitive*, is one operation on tensors, such as `add`. Its *attrs* are its other arguments.
- A *composite* is an op that has a *definition* in terms of other ops, such as a convolution.
- A *kernel* is an optional, faster implementation of an op or of its derivative, which gives the same results.
- The *tape* is the web of nodes that the forward pass leaves behind. A *leaf* is a tensor that has no node.
- A *vjp* (vector-Jacobian product) is an op's derivative rule.
- In *eager mode*, each op runs when Python reaches it. While `mg.jit` *traces* a function, the ops are collected in
  a graph instead, which is then compiled.
- `xp` is the array module of a device: NumPy, or CuPy on a GPU.

This module exports the names that nearly every other part of the package needs.
"""

from minigrad.core.change_tracking import Tracked, count_changes, note_change
from minigrad.core.device import CPU, QUIET, Array, ArrayModule, Device, DeviceLike, require, run_on
from minigrad.core.dispatch import apply, put_on_tape
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, bool_, float32, float64, int64
from minigrad.core.family import Family
from minigrad.core.interpreters import AbstractArray, Interpreter, current, outside_trace, refuse_while_tracing
from minigrad.core.modes import enable_grad, mode, no_grad, using
from minigrad.core.primitive import PRIMITIVES, Attrs, Primitive, define, per_input
from minigrad.core.tensors import Node, Tensor, tick, wrap

__all__ = ["CPU", "PRIMITIVES", "QUIET", "AbstractArray", "Array", "ArrayModule", "Attrs"]
__all__ += ["DType", "DTypeLike", "Device", "DeviceLike"]
__all__ += ["Family", "Interpreter", "Node", "Primitive", "Tensor", "Tracked", "apply", "as_dtype", "bool_"]
__all__ += [
    "count_changes",
    "current",
    "define",
    "enable_grad",
    "float32",
    "float64",
    "int64",
    "per_input",
    "refuse_while_tracing",
]
__all__ += ["mode", "no_grad", "note_change", "outside_trace", "put_on_tape", "require", "run_on", "tick", "using"]
__all__ += ["wrap"]

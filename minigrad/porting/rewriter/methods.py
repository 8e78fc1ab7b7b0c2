"""Deciding whose method a call such as `x.max(1)` is, and what to do if that cannot be known.

A tensor's method is rewritten, and an array's is left alone. If the kind of `x` is unknown, there are three cases:

- The call means the same for both, as `x.sum(0)` does. It stays.
- Only a tensor or a module has the method, or the port is right for an array too. It is rewritten.
- The two meanings differ, as for `x.std()`. It stays, and gets a `# PORT:` comment.
"""

from __future__ import annotations

import re

import libcst as cst

from minigrad.porting.rewriter import gradient_events, names
from minigrad.porting.rewriter.library_values import CASTS
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.signatures import keyword_of
from minigrad.porting.rewriter.syntax import literal, method_name, receiver, text
from minigrad.porting.rewriter.values import Kind

_OWNERS = {Kind.TENSOR: "torch", Kind.MODULE: "model", Kind.OPTIMIZER: "opt", Kind.SCHEDULER: "scheduler"}
# No array, data frame, list or string has these methods, or else their port is right for those too.
_SAFE_TO_PORT = {*CASTS - {"type"}, "clone", "eq", "ne", "gt", "ge", "lt", "le", "pow", "mul", "div", "norm"}
# What to write for a tensor, for the methods whose meaning depends on whose they are.
_IF_A_TENSOR = {
    "max": "write x.max(axis) for the values, with no [0], and x.argmax(axis) for the indices",
    "min": "write x.min(axis) for the values, with no [0], and x.argmin(axis) for the indices",
    "std": "add ddof=1, since minigrad divides by n",
    "var": "add ddof=1, since minigrad divides by n",
    "repeat": "write mg.tile(x, counts), since repeat here repeats each element",
    "transpose": "write x.swapaxes(a, b)",
    "nonzero": "write mg.stack(mg.nonzero(x), axis=1), since nonzero here gives a tuple",
    "median": 'write mg.quantile(x, 0.5, method="lower")',
    "split": "write mg.split(x, places), with the places to cut at",
    "view": "write x.reshape(shape)",
    "size": "write x.shape",
    "flatten": "write x.reshape(*x.shape[:axis], -1)",
    "add": "write x + y",
    "sub": "write x - y",
    "unique": "write mg.unique(x)",
    "backward": "write grads = loss.backward(), and pass grads to the optimizer's step",
}


def owner_of(site: Site) -> str:
    """Return the first word of the path for a method call: "torch" for a tensor's, and "" if it is not PyTorch's."""
    call, name = site.original, method_name(site.original)
    owner = site.facts.value(receiver(call))
    if call in site.facts.callees or site.kind(call.func) in (Kind.MODULE, Kind.FUNCTION, Kind.IMPORTED):
        return ""
    if owner.name == "GradScaler":
        return "scaler"
    if owner.kind is Kind.MODULE and name not in ("forward", "__init__") and not site.facts.defines(name):
        # A module may have attributes of any name, so only the methods that PyTorch gives every module count.
        return "model" if _is_a_modules_method(name) else ""
    if not owner.is_unknown:
        return _OWNERS.get(owner.kind, "") if owner.kind is not Kind.MODULE else ""
    return _owner_if_unknown(site, name)


def _is_a_modules_method(name: str) -> bool:
    is_ours = callable(names.look_up(f"minigrad.nn.Module.{name}"))
    return is_ours or name in CASTS or bool(re.match(r"zero_grad|register_|get_|\w+_parameters|share_memory", name))


def _owner_if_unknown(site: Site, name: str) -> str:
    facts, call = site.facts, site.original
    owner = receiver(call)
    if name == "step" and not call.args and gradient_events.is_optimizer(facts, owner):
        return "opt"
    if name == "step" and ("sched" in text(owner).lower() or not call.args) and not facts.defines(name):
        raise CannotPort(
            f"If {site.quoted(owner)} is an optimizer, pass it the gradients: opt.step(grads). If it is a scheduler, "
            "set the optimizer's rate from a schedule: opt.lr = scheduler(epoch + 1)."
        )
    if name == "zero_grad" and not facts.defines(name):
        return "opt"
    if name == "load_state_dict":
        return "opt" if "opt" in text(owner).lower() else "model"
    if name == "state_dict":
        return "model"
    if facts.defines(name) and name not in _IF_A_TENSOR:
        return ""
    if name in _SAFE_TO_PORT or _is_a_tensors_call(site, name):
        return "torch"
    if name in _IF_A_TENSOR and _depends_on_the_owner(site, name):
        raise CannotPort(f"If {site.quoted(owner)} is a tensor, {_IF_A_TENSOR[name]}. Otherwise this line is right.")
    return ""


def _is_a_tensors_call(site: Site, name: str) -> bool:
    """Return whether the arguments or the use of the result show the call to be a tensor's, or right for an array."""
    args = site.original.args
    if name == "transpose":
        # For an array, two axes can only be (1, 0), which swapaxes does too, or (0, 1), which does nothing.
        return len(args) == 2 and [literal(arg.value) for arg in args] != [0, 1]
    if name == "type":
        return len(args) == 1 and names.is_pytorch(site.facts.path(args[0].value))
    if name == "sort":
        return not site.is_statement  # A list or an array is sorted in place, and returns nothing.
    if name in ("max", "min") and args:
        return isinstance(site.parent, cst.Attribute) and site.parent.attr.value == "indices"
    return name == "size" and (bool(args) or isinstance(site.parent, cst.Subscript))


def _depends_on_the_owner(site: Site, name: str) -> bool:
    """Return whether this very call could be a tensor's, and would then mean something else in minigrad."""
    args = site.original.args
    if "ddof" in map(keyword_of, args) or (name == "repeat" and "axis" in map(keyword_of, args)):
        return False
    if name in ("max", "min", "flatten", "view"):
        return bool(args)
    if name == "split":
        return bool(args) and site.kind(args[0].value) is not Kind.TEXT
    if name == "transpose":
        return len(args) == 2
    return not site.is_statement if name in ("add", "sub") else True

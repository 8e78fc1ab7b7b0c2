"""PyTorch's dotted names, and the names in minigrad that correspond to them.

A *path* is a full name, such as `torch.nn.functional.relu`, however the program has imported it. Whether minigrad has
a name is always looked up in minigrad itself, so a new function is ported with no change here.
"""

from __future__ import annotations

import functools
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from minigrad.porting import advice
from minigrad.porting.rewriter.syntax import dotted

# PyTorch offers many things under several paths. Each pattern turns one of those into the usual path.
_USUAL_PATHS = {
    r"torch\.nn\.(?:modules\.(?:\w+\.)?|parameter\.)([A-Z]\w+)": r"torch.nn.\1",
    r"torch\.(utils\.data|distributions|autograd|optim)\.(?!lr_scheduler|swa_utils)[a-z_]+\.([A-Z]\w+)": r"torch.\1.\2",
    r"torch\.utils\.data\.dataset\.(\w+)": r"torch.utils.data.\1",
    r"torch\.distributions\.kl\.(\w+)": r"torch.distributions.\1",
    r"torch\.nn\.utils\.(?:clip_grad\.|parametrizations\.)(\w+)": r"torch.nn.utils.\1",
    r"torch\.nn\.utils\.clip_grad_norm": r"torch.nn.utils.clip_grad_norm_",
    r"torch\.nn\.init\.(\w*(?:uniform|normal|constant|orthogonal))": r"torch.nn.init.\1_",
    r"torch\.(?:cuda\.|cpu\.)?amp\.(GradScaler|autocast)": r"torch.amp.\1",
    r"torch\.autocast": r"torch.amp.autocast",
    r"torch\.cuda\.(\w+Tensor)": r"torch.\1",
    r"torch\.(?:random|autograd|func)\.(manual_seed|no_grad|enable_grad|set_grad_enabled|vmap)": r"torch.\1",
    r"torch\.func\.(grad|jacrev|jacfwd|hessian)": r"torch.\1",
    r"torch\.nn\.functional\.upsample": r"torch.nn.functional.interpolate",
}
# minigrad has these names too, but for something else.
_FALSE_FRIENDS = ("seed", "random", "jit", "export", "cond", "while_loop", "ops", "compiler", "data", "distributed")
# The first word of a row in the table of hints, and the path that it stands for.
TABLE_NAMESPACES = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "optim": "torch.optim"}
TABLE_NAMESPACES |= {"np": "torch", "data": "torch.utils.data", "D": "torch.distributions"}
# The first argument of each of these functions is a tensor, and nothing else.
_ON_A_TENSOR = "max min sum mean std var exp log sqrt abs sigmoid tanh relu softmax log_softmax argmax matmul mm bmm"
_ON_A_TENSOR += " flatten squeeze unsqueeze transpose gather clamp sort topk norm sin cos zeros_like ones_like"


def is_pytorch(path: str) -> bool:
    return path == "torch" or path.startswith("torch.")


@functools.cache
def canonical(path: str) -> str:
    """Return the usual path for one of PyTorch's things, such as `torch.nn.Parameter`."""
    for pattern, usual in _USUAL_PATHS.items():
        match = re.fullmatch(pattern, path)
        if match:
            return match.expand(usual)
    return path


def imported_by(statement: cst.Import | cst.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yield each variable that an import binds, with the path of what the variable then holds."""
    if isinstance(statement.names, cst.ImportStar):
        return
    for alias in statement.names:
        name = dotted(alias.name)
        variable = dotted(alias.asname.name) if alias.asname else name.partition(".")[0]
        if isinstance(statement, cst.ImportFrom):
            yield variable, canonical(f"{'.' * len(statement.relative)}{dotted(statement.module)}.{name}")
        else:
            yield variable, name if alias.asname else variable


def in_minigrad(path: str) -> str:
    """Return the path that one of PyTorch's names would have in minigrad, whether or not it exists there."""
    return "minigrad" + path.replace("torch.utils.data", "torch.data").removeprefix("torch")


@functools.cache
def look_up(path: str) -> Any:
    """Return the object at a path in minigrad, such as `minigrad.nn.Linear`, or `...` if there is none."""
    try:
        return pkgutil.resolve_name(f"minigrad:{path.partition('.')[2]}")
    except (AttributeError, ImportError, ValueError):
        return ...


def counterpart(path: str) -> str:
    """Return the path of the thing in minigrad that has the same name and purpose, or an empty string."""
    if f"{path}.".split(".")[1] in _FALSE_FRIENDS or look_up(in_minigrad(path)) is ...:
        return ""
    return in_minigrad(path)


def hint_for(path: str) -> str:
    """Return what the table of hints says about a name that minigrad lacks, or an empty string."""
    parts = in_minigrad(path).replace("minigrad", "mg", 1).split(".")
    # A hint for `torch.amp.GradScaler` also serves what is inside it, but one for all of `torch.nn` would say nothing.
    for length in range(len(parts), 1, -1):
        if length < len(parts) and look_up(".".join(parts[:length])) is not ...:
            break
        hint = advice.for_name(".".join(parts[: length - 1]), parts[length - 1])
        if hint and (length == len(parts) or "\n" not in hint):
            return hint
    return ""


def is_known(path: str) -> bool:
    return bool(counterpart(path) or advice.for_name(*in_minigrad(path).replace("minigrad", "mg", 1).rsplit(".", 1)))


def takes_a_tensor_first(path: str) -> bool:
    home, _, name = path.rpartition(".")
    return home in ("torch.nn.functional", "torch.nn.init") or (home == "torch" and name in _ON_A_TENSOR.split())

"""Parsing the table of porting hints, and finding the hints that fit a mistake.

A porting hint pairs some code from PyTorch, JAX or NumPy with the line to write in minigrad. There are two kinds of
mistake: a name that minigrad lacks, such as `x.clone`, and a call whose arguments do not fit, such as `x.sum(dim=1)`.
`hooks.py` catches them and calls the `for_...` functions here. Each of those returns text to add to the error message,
or an empty string if no hint fits.

`table.py` holds the table and explains its form. A row such as `x.{tril triu}() -> mg.{}(x)` makes one hint for
each name in the braces.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minigrad.porting.table import TABLE

# The first word of a row says what the user was working with. It stands for one of these namespaces of minigrad, or
# for one of the kinds of object in `_OBJECTS`. Any other word, such as `x`, stands for a tensor.
_NAMESPACES = {"torch": "mg", "jax": "mg", "np": "mg", "nn": "mg.nn", "F": "mg.nn.functional", "scipy": "scipy"}
_NAMESPACES |= {"optim": "mg.optim", "data": "mg.data", "D": "mg.distributions"}
_OBJECTS = ("model", "opt", "adaptor", "config", "scheduler", "device")
# In these sections of the table, minigrad has the function, but the arguments do not fit it.
_CALL_SECTIONS = ("Keywords", "Other arguments", "Arguments of draws")
# The mistakes in these sections are caught by `hooks.advise_on_size`, or by the function that was called.
_SPECIAL_SECTIONS = ("Inside a module's forward", "Same name, different meaning")
# The types of argument that can be recognised in a row's text, and so compared with those of a real call.
_LITERALS = (bool, int, float, str, tuple)


class PortingHint(NamedTuple):
    """One hint of the table. As a string, it is the advice that an error message gives.

    Attributes:
        section: The heading that the hint stands under.
        foreign_code: The code that a user of another framework would type.
        line: What to write in minigrad instead.
        note: A remark to add, which may be empty.
        path: The name that `foreign_code` starts with, as minigrad would spell it, such as `tensor.clone` or
            `mg.nn.utils.clip_grad_norm_`.
        is_exact: Whether the two pieces of code agree for any arguments, so that a program can be rewritten with it.
    """

    section: str
    foreign_code: str
    line: str
    note: str
    path: str
    is_exact: bool

    def __str__(self) -> str:
        return f"For `{self.foreign_code}`, write `{self.line}`. {self.note}".strip()


def rows() -> Iterator[tuple[str, list[str], str, str, str, bool]]:
    """Yield `(section, names, foreign_code, line, note, is_exact)` for each row of the table.

    `names` holds the names in the row's braces, and `{}` marks their place in `foreign_code` and `line`. A row
    without braces has the names `[""]`.
    """
    for block in TABLE.split("\n## ")[1:]:
        section, *lines = block.replace("\n  # ", "  # ").strip().splitlines()
        for row in lines:
            code, _, note = row.partition("  # ")
            foreign_code, arrow, line = re.split(" ([-=]>) ", code)
            is_exact = arrow == "=>"
            braces = re.search(r"\{([\w ]+)\}", foreign_code)
            if braces:
                yield section, braces[1].split(), foreign_code.replace(braces[0], "{}"), line, note, is_exact
            else:
                yield section, [""], foreign_code, line, note, is_exact


def _parse_hints() -> Iterator[PortingHint]:
    """Yield the hints of the table, one for each name in a row's braces."""
    for section, names, pattern, line, note, is_exact in rows():
        for name in names:
            foreign_code = pattern.replace("{}", name)
            dotted_name = re.split(r"[(\[ ]", foreign_code)[0]
            first, _, rest = dotted_name.partition(".")
            owner = _NAMESPACES.get(first) or (first if first in _OBJECTS else "tensor")
            yield PortingHint(section, foreign_code, line.replace("{}", name), note, f"{owner}.{rest}", is_exact)


HINTS = list(_parse_hints())
CALL_HINTS = [hint for hint in HINTS if hint.section in _CALL_SECTIONS]
_NAME_HINTS = [hint for hint in HINTS if hint.section not in _CALL_SECTIONS + _SPECIAL_SECTIONS]


def _in_words(hints: Iterable[PortingHint]) -> str:
    """Return the hints as text. If there are several, each goes on an indented line of its own."""
    sentences = list(map(str, hints))
    return "".join(f"\n  {sentence}" for sentence in sentences) if len(sentences) > 1 else "".join(sentences)


@functools.cache
def attributes_of(kind: str) -> dict[str, str]:
    """Return the advice for each foreign attribute of one kind of object, by the attribute's name.

    `kind` is "tensor", one of `_OBJECTS`, or "at" for the object that `x.at[index]` returns.
    """
    found: dict[str, list[PortingHint]] = {}
    for hint in _NAME_HINTS:
        is_about_at = hint.path == "tensor.at"
        if kind != ("at" if is_about_at else hint.path.partition(".")[0]):
            continue
        # Find each attribute that follows the first word or a closing bracket. `x.max(1).values` has two.
        names = re.findall(r"(?:^\w+|[)\]])\.(\w+)", hint.foreign_code)
        if is_about_at:
            names = names[1:]  # The first is `at` itself.
        for name in names:
            found.setdefault(name, []).append(hint)
    return {name: _in_words(hints) for name, hints in found.items()}


def _hints_under(path: str) -> list[PortingHint]:
    """Return the hints for the name `path` and for the names inside it, as `mg.cuda.is_available` is in `mg.cuda`."""
    return [hint for hint in _NAME_HINTS if f"{hint.path}.".startswith(f"{path}.")]


def for_attribute(kind: str, name: str) -> str:
    """Return the advice for a missing attribute of this kind of object. `attributes_of` lists the kinds."""
    return attributes_of(kind).get(name, "")


def for_name(namespace: str, name: str) -> str:
    """Return the advice for a name that is missing from a namespace such as "mg" or "mg.nn".

    PyTorch has most tensor methods as functions too, so the hint for `x.clamp` also serves `mg.clamp`. JAX's users
    import from `jax.lax`, so the hint for `jax.lax.stop_gradient` also serves `mg.stop_gradient`.
    """
    found = _hints_under(f"{namespace}.{name}")
    if not found and namespace == "mg":
        found = _hints_under(f"tensor.{name}") or _hints_under(f"mg.lax.{name}")
    return _in_words(found)


def for_foreign_function(name: str) -> str:
    """Return the advice for a function of NumPy or SciPy, such as `np.percentile`, that cannot take a tensor."""
    return _in_words(hint for hint in _NAME_HINTS if hint.foreign_code.startswith(f"{name}("))


def for_called_size() -> str:
    """Return the advice for `x.size(0)` and `x.size()`. In minigrad, `size` is an int rather than a method."""
    return _in_words(hint for hint in HINTS if hint.path == "tensor.size")


def for_call(name: str, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Return the advice for a call of `function`, known to the user as `name`, that raised a `TypeError`.

    For a method, `args` starts with the object. For a constructor, it does not include `self`.
    """
    known = inspect.signature(function).parameters
    candidates = [(hint, *_arguments(hint)) for hint in CALL_HINTS if hint.path.rpartition(".")[2] == name]

    # The first case is a keyword that the function does not have.
    unknown = kwargs.keys() - known.keys()
    if unknown:
        advice = [
            f"Write {ours}= instead of {theirs}=."
            for theirs, ours in renamed_keywords()
            if theirs in unknown and ours in known
        ]
        fitting = [hint for hint, _, keywords in candidates if hint.section != "Keywords" and unknown & keywords]
        return " ".join([*dict.fromkeys(advice), _in_words(fitting)]).strip()

    # The second case is arguments that do not fit the signature in some other way, such as too many of them.
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return _in_words(
            hint for hint, _, keywords in candidates if hint.section != "Keywords" and keywords <= known.keys()
        )

    # Otherwise the function's own body raised. A hint then applies only if its arguments have the same types.
    types = [type(value) if type(value) in _LITERALS else None for value in args]
    return _in_words(
        hint for hint, hint_types, keywords in candidates if hint_types == types and keywords == kwargs.keys()
    )


def _call_in(code: str) -> ast.Call:
    """Parse `code`, and return the call that runs first, such as `vmap(f)` in `vmap(f)(x)`."""
    call: Any = ast.parse(code, mode="eval").body
    return call.func if isinstance(call.func, ast.Call) else call


def _keywords(code: str) -> set[str]:
    return {str(keyword.arg) for keyword in _call_in(code).keywords}


def _arguments(hint: PortingHint) -> tuple[list[type | None], set[str]]:
    """Return the types of the positional arguments in a hint's foreign call, and the names of its keywords.

    The type is None for an argument that is not a literal, which includes the tensor that a method is called on.
    """
    types: list[type | None] = [None] if hint.path.startswith("tensor.") else []
    for node in _call_in(hint.foreign_code).args:
        if isinstance(node, ast.Tuple):
            types.append(tuple)
        elif isinstance(node, ast.Constant):
            types.append(type(node.value))
        else:
            types.append(None)
    return types, _keywords(hint.foreign_code)


def renamed_keywords() -> Iterator[tuple[str, str]]:
    """Yield pairs of a foreign keyword and minigrad's keyword for it, such as `("dim", "axis")`.

    Each row under the heading Keywords has one keyword on each side. The pair applies to every function that has
    minigrad's keyword, and not only to the function in the row.
    """
    for hint in CALL_HINTS:
        if hint.section == "Keywords":
            yield from zip(_keywords(hint.foreign_code), _keywords(hint.line))

"""Reading a finished tape, for `mg.draw` and `mg.diagnose`: its tensors in order, and the layer of each op.

The tape is the record of the ops that computed a tensor. A *result* is a tensor that an op made, and its *node* holds
the op and its inputs. A *leaf* is a tensor with no node, such as a parameter. A *path*, such as `blocks.0.weight`, says
where a module or a tensor is kept in its model.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from minigrad.autodiff.models import Parameter, walk
from minigrad.autodiff.multiple_outputs import PICK
from minigrad.core import Node, Tensor
from minigrad.core.errors import TapeError
from minigrad.core.slots import node_of, node_or_leaf
from minigrad.core.trees import join_path
from minigrad.nn.module import LIVE_MODULES, Module
from minigrad.ops import families

# The paths of the modules that enclose something, the outermost first and without the model itself. The scope of
# `blocks.0.linear.weight` might be `("blocks.0", "blocks.0.linear")`.
Scope = tuple[str, ...]


def op_node(tensor: Tensor) -> Node | None:
    """Return the node of the op that made `tensor`, or None for a leaf.

    If an op has several results, each result has a `PICK` node between itself and the op. This function skips that
    node.
    """
    node = node_of(tensor)
    return node_of(node.inputs[0]) if node and node.primitive is PICK and node.inputs else node


def inputs_of(tensor: Tensor) -> Sequence[Tensor]:
    """Return the inputs of the op that made `tensor`. There are none for a leaf, or once the tape is freed."""
    return () if (node := op_node(tensor)) is None else node.inputs or ()


def op_of(tensor: Tensor) -> str:
    """Return the name of the op that made `tensor`, or an empty string for a leaf."""
    return "" if (node := op_node(tensor)) is None else node.primitive.name


def only_moves(tensor: Tensor) -> bool:
    """Return whether the op that made `tensor` only rearranges, copies or casts its input."""
    node = node_of(tensor)
    return node is not None and (node.primitive.family is families.VIEW or node.primitive.name in ("copy", "transfer"))


def source_of(tensor: Tensor) -> Tensor:
    """Follow views, copies and casts backwards, and return the tensor that they started from."""
    while only_moves(tensor) and inputs_of(tensor):
        tensor = inputs_of(tensor)[0]
    return tensor


def key_of(tensor: Tensor) -> int:
    """Return a key that identifies the tensor's place on the tape.

    Neither `id(tensor)` nor `tensor.id` would do. Several `Tensor` objects may stand for one node, and the copies of a
    parameter on different devices share one `tensor.id`.
    """
    return id(node_or_leaf(tensor))


def read_tape(caller: str, root: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Return the leaves and the results that `root` was computed from, as two lists with the oldest tensor first.

    `root` itself is included. `caller` is the tool's name, for the error that is raised if there is no tape to read.
    """
    found = {key_of(root): root}
    pending = [root]
    while pending:
        tensor = pending.pop()
        node = op_node(tensor)
        if node is not None and node.inputs is None:
            raise TapeError(
                f"{caller} needs the tape behind this tensor, but backward() has freed it.",
                f"Call {caller} before backward(), or pass retain_graph=True to backward().",
            )
        if op_of(tensor) == "mg.jit":
            raise TapeError(
                f"{caller} needs the tape behind this tensor, but a result of mg.jit has none.",
                "Compute it without mg.jit.",
            )
        for x in inputs_of(tensor):
            if key_of(x) not in found:
                found[key_of(x)] = x
                pending.append(x)
    ordered = sorted(found.values(), key=lambda x: node_or_leaf(x).id)
    return [x for x in ordered if node_of(x) is None], [x for x in ordered if node_of(x) is not None]


def live_modules() -> list[Module]:
    """Return every module that is still in memory, the oldest first."""
    return [module for ref in LIVE_MODULES.valuerefs() if (module := ref()) is not None]


def owners_of(leaves: Iterable[Tensor]) -> list[Module]:
    """Return the models in memory that hold the parameters among `leaves`.

    The choice is greedy: it keeps taking the module that holds the most of the remaining parameters. A tie goes to a
    module that is not inside another, and then to the newest.
    """
    wanted = {id(leaf) for leaf in leaves if isinstance(leaf, Parameter)}
    if not wanted:
        return []
    modules = live_modules()[::-1]
    inner = {id(child) for module in modules for child in module.children()}
    # Inner modules are sorted last rather than dropped. If a layer keeps a reference to its parent, then every module
    # of that model is inside another.
    modules.sort(key=lambda module: id(module) in inner)
    held = [(module, wanted.intersection(id(item) for _, item, _ in walk(module))) for module in modules]
    owners: list[Module] = []
    while True:
        module, ids = max(held, key=lambda pair: len(pair[1] & wanted), default=(None, set()))
        if module is None or not ids & wanted:
            return owners
        owners.append(module)
        wanted = wanted - ids


class Names:
    """The paths of the tensors and modules in some models.

    If there are several models, each path starts with its model's class name, and a number if that name repeats.

    Attributes:
        paths: The paths of each tensor, by `id(tensor)`. A tied parameter, which several layers share, has several.
        modules: The module at each path.
    """

    def __init__(self, models: Sequence[Module]) -> None:
        self.paths: dict[int, list[str]] = {}
        self.modules: dict[str, Module] = {}
        seen: Counter[str] = Counter()
        for model in models:
            kind = type(model).__name__
            seen[kind] += 1
            if len(models) == 1:
                prefix = ""
            elif seen[kind] == 1:
                prefix = kind
            else:
                prefix = f"{kind} {seen[kind]}"
            for path, item, _ in walk(model):
                path = ".".join(filter(None, (prefix, path)))
                if isinstance(item, Module):
                    self.modules[path] = item
                else:
                    self.paths.setdefault(id(item), []).append(path)

    def scope(self, path: str) -> Scope:
        """Return the paths of the modules that enclose the tensor at `path`, the outermost first."""
        return tuple(p for p in itertools.accumulate(path.split(".")[:-1], join_path) if p in self.modules)

    def used_by(self, results: Iterable[Tensor]) -> list[str | None]:
        """Return, for each result, the path of the parameter or buffer that its op computes with, or None."""
        uses: Counter[int] = Counter()
        # A view of a parameter, such as `weight.T`, passes the parameter's path on to the ops that use the view.
        view_paths: dict[int, str] = {}
        found = []
        for result in results:
            path = None
            for x in inputs_of(result):
                # The tape cannot tell which layer used a tied parameter, so successive uses take successive paths.
                if paths := self.paths.get(id(x)):
                    path = path or paths[uses[id(x)] % len(paths)]
                    uses[id(x)] += 1
                path = path or view_paths.get(key_of(x))
            if path and only_moves(result):
                view_paths[key_of(result)] = path
            found.append(path)
        return found

    def scopes(self, results: Sequence[Tensor]) -> list[Scope]:
        """Return, for each result, the modules that were running when its op ran.

        The tape does not record modules, so they are inferred. An op that uses a parameter belongs to the parameter's
        layer. A module's ops run one after another, so any op between two of them belongs to that module too. For
        example, an activation between `block.linear1` and `block.linear2` gets the scope `("block",)`.
        """
        known = [None if path is None else self.scope(path) for path in self.used_by(results)]
        # A layer often starts by rearranging its input, so such an op takes the scope of the op after it.
        for i in range(len(results) - 2, -1, -1):
            if known[i] is None and only_moves(results[i]):
                known[i] = known[i + 1]

        # Each op gets the modules that its nearest known neighbours, before and after it, have in common.
        scopes_before = _filled_forwards(known)
        scopes_after = _filled_forwards(reversed(known))[::-1]
        return [tuple(a for a, b in zip(before, after) if a == b) for before, after in zip(scopes_before, scopes_after)]


def _filled_forwards(scopes: Iterable[Scope | None]) -> list[Scope]:
    """Replace each None with the latest scope before it, or with the empty scope if there is none."""
    filled = []
    latest: Scope = ()
    for scope in scopes:
        if scope is not None:
            latest = scope
        filled.append(latest)
    return filled

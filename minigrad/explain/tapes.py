"""Reading a finished tape: its tensors in order, and the layer that each op belongs to."""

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
from minigrad.nn.module import ALIVE, Module
from minigrad.ops import families

Scope = tuple[str, ...]  # the paths of nested modules, the outermost first and without the model itself


def op_node(tensor: Tensor) -> Node | None:
    """The node of the op that made it. One of several results is picked from that by a node in between."""
    node = node_of(tensor)
    return node_of(node.inputs[0]) if node and node.primitive is PICK and node.inputs else node


def inputs_of(tensor: Tensor) -> Sequence[Tensor]:
    return () if (node := op_node(tensor)) is None else node.inputs or ()


def op_of(tensor: Tensor) -> str:
    return "" if (node := op_node(tensor)) is None else node.primitive.name


def only_moves(tensor: Tensor) -> bool:
    """Whether this result just rearranges, copies or casts its input."""
    node = node_of(tensor)
    return node is not None and (node.primitive.family is families.VIEW or node.primitive.name in ("copy", "transfer"))


def source_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view or a copy of."""
    while only_moves(tensor) and inputs_of(tensor):
        tensor = inputs_of(tensor)[0]
    return tensor


def key_of(tensor: Tensor) -> int:
    """What tells tensors apart on a tape. Several may stand for one node, and forks share an id."""
    return id(node_or_leaf(tensor))


def read_tape(caller: str, root: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves and the results that `root` was computed from, each the oldest first."""
    found, pending = {key_of(root): root}, [root]
    while pending:
        tensor = pending.pop()
        if (node := op_node(tensor)) is not None and node.inputs is None:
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
    return [module for ref in ALIVE.valuerefs() if (module := ref()) is not None]


def owners_of(leaves: Iterable[Tensor]) -> list[Module]:
    """The models in memory that hold these tensors: as few as will do, and of equals the newest."""
    wanted = {id(leaf) for leaf in leaves if isinstance(leaf, Parameter)}
    if not wanted:
        return []
    modules = live_modules()[::-1]
    inner = {id(child) for module in modules for child in module.children()}
    # A layer that keeps a reference to its parent makes every module an inner one.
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
    """The paths of the tensors and modules in some models. Several models are told apart by their classes."""

    def __init__(self, models: Sequence[Module]) -> None:
        self.paths: dict[int, list[str]] = {}  # by `id`; a tied parameter has several
        self.modules: dict[str, Module] = {}
        seen: Counter[str] = Counter()
        for model in models:
            kind = type(model).__name__
            seen[kind] += 1
            prefix = "" if len(models) == 1 else kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
            for path, item, _ in walk(model):
                path = ".".join(filter(None, (prefix, path)))
                if isinstance(item, Module):
                    self.modules[path] = item
                else:
                    self.paths.setdefault(id(item), []).append(path)

    def scope(self, path: str) -> Scope:
        """The modules around the tensor at `path`."""
        return tuple(p for p in itertools.accumulate(path.split(".")[:-1], join_path) if p in self.modules)

    def used_by(self, results: Iterable[Tensor]) -> list[str | None]:
        """For each op, the path of the parameter or buffer that it computes with, if any."""
        uses: Counter[int] = Counter()
        reads: dict[int, str] = {}  # the views of parameters
        found = []
        for result in results:
            path = None
            for x in inputs_of(result):
                if paths := self.paths.get(id(x)):  # a tied parameter is taken to be used under each path in turn
                    path = path or paths[uses[id(x)] % len(paths)]
                    uses[id(x)] += 1
                path = path or reads.get(key_of(x))
            if path and only_moves(result):
                reads[key_of(result)] = path
            found.append(path)
        return found

    def scopes(self, results: Sequence[Tensor]) -> list[Scope]:
        """The modules around each op.

        The tape does not record them. But an op that uses a parameter belongs to its layer, and
        since a module's ops run in one stretch, the ops between two of them are its own too.
        """
        known = [None if path is None else self.scope(path) for path in self.used_by(results)]
        for i in range(len(results) - 2, -1, -1):  # a layer often starts by rearranging its input
            if known[i] is None and only_moves(results[i]):
                known[i] = known[i + 1]

        def carried(scopes: Iterable[Scope | None]) -> list[Scope]:
            last: Scope = ()
            return [last := last if scope is None else scope for scope in scopes]

        return [
            tuple(a for a, b in zip(before, after) if a == b)
            for before, after in zip(carried(known), carried(reversed(known))[::-1])
        ]

"""`Facts`: what is known about a program before any of it is rewritten, and the questions that can be asked of it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import libcst as cst

from minigrad.porting.rewriter import names
from minigrad.porting.rewriter.syntax import COMPREHENSIONS, Expression, Node, children, dotted, method_name
from minigrad.porting.rewriter.values import UNKNOWN, Kind, Value

N = TypeVar("N", bound=Node)
LOOPS = (cst.For, cst.While)


# libcst's classes are abstract base classes, for which `isinstance` is slow. So the answers are remembered.
_is_one_of = functools.cache(issubclass)


class Facts:
    """The shape of a program's tree, and the values that `inference.py` has found in it.

    Attributes:
        modules: The script, or the code cells of a notebook.
        parents: The node that directly holds each node.
        order: Each node's place in the source, counted in nodes.
        values: The value of each expression.
        callees: The program's own functions that each call may run.
        bases: The base classes of each class, as far as the program defines them.
        uses: The nodes of each variable's name, whether they read it or assign it.
        methods: The calls of the form `x.name(...)`, by that name.
    """

    def __init__(self, modules: Sequence[cst.Module]) -> None:
        self.modules = modules
        self.parents: dict[Node, Any] = {}
        self.order: dict[Node, int] = {}
        self.values: dict[Node, Value] = {}
        self.callees: dict[Node, frozenset[Node]] = {}
        self.bases: dict[Node, list[Node]] = {}
        self.uses: dict[str, list[cst.Name]] = defaultdict(list)
        self.methods: dict[str, list[cst.Call]] = defaultdict(list)
        self._by_type: dict[type, list[Any]] = defaultdict(list)
        self._scopes: dict[Node, Node | None] = {}
        self._pytorch_bases: dict[Node, str] = {}
        self._subclasses: dict[Node, list[Node]] = defaultdict(list)
        for module in modules:
            self._index(module, None)
        self._globals = {
            (self.scope_of(node), item.name.value) for node in self.nodes(cst.Global) for item in node.names
        }
        self._members = {function.name.value for function in self.nodes(cst.FunctionDef) if self._is_member(function)}
        for assignment in self.nodes(cst.AssignTarget):
            if dotted(assignment.target).startswith("self."):
                self._members.add(dotted(assignment.target).split(".")[1])

    def _index(self, node: Node, scope: Node | None) -> None:
        self._scopes[node] = scope
        self.order[node] = len(self.order)
        self._by_type[type(node)].append(node)
        if type(node) is cst.Name:
            self.uses[node.value].append(node)
        elif type(node) is cst.Call:
            self.methods[method_name(node)].append(node)
        for child in children(node):
            self.parents[child] = node
            self._index(child, node if type(node) in (cst.FunctionDef, cst.Lambda) else scope)

    def _is_member(self, function: cst.FunctionDef) -> bool:
        """Return whether this is a method that is called by name. PyTorch itself calls those that take a `ctx`."""
        parameters = function.params.params
        return bool(self.class_of(function) and parameters and parameters[0].name.value == "self")

    # Values.

    def value(self, node: Node | None) -> Value:
        return self.values.get(node, UNKNOWN) if node else UNKNOWN

    def kind(self, node: Node | None) -> Kind:
        return self.value(node).kind

    def path(self, node: Node | None) -> str:
        """Return the full name of an imported thing, such as "torch.nn.Linear", or else an empty string."""
        value = self.value(node)
        return value.name if value.kind is Kind.IMPORTED else ""

    def calls_of(self, path: str) -> list[cst.Call]:
        return [call for call in self.nodes(cst.Call) if self.path(call.func) == path]

    def unbound(self, name: str) -> Value | None:
        """Return what a name that the program never binds stands for, if that is something of PyTorch's.

        It may come from `from torch.nn import *`. And `torch`, `nn` or `F` may come from `from utils import *`.
        """
        starred = [dotted(self.parents[star].module) for star in self.nodes(cst.ImportStar)]
        for path in (names.canonical(f"{module}.{name}") for module in starred if names.is_pytorch(module)):
            if names.is_known(path):
                return Value(Kind.IMPORTED, path)
        if name in ("torch", "nn", "F", "optim") and starred and not self._imports_minigrad():
            is_bound = any(map(self.is_binding, self.uses[name]))
            return None if is_bound else Value(Kind.IMPORTED, names.TABLE_NAMESPACES[name])
        return None

    def _imports_minigrad(self) -> bool:
        return any(self.enclosing(use, cst.Import, cst.ImportFrom) for use in self.uses.get("minigrad", ()))

    # Places in the tree.

    def nodes(self, kind: type[N]) -> list[N]:
        """Return all the nodes of one type, in the order of the source."""
        return self._by_type[kind]

    def ancestors(self, node: Node) -> Iterator[Any]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: Node, *kinds: type) -> Any:
        """Return the innermost node of one of these types that holds `node`, or None."""
        outer = self.parents.get(node)
        while outer is not None and not _is_one_of(outer.__class__, kinds):
            outer = self.parents.get(outer)
        return outer

    def scope_of(self, node: Node) -> Any:
        """Return the function that holds a node, or None at the top level."""
        return self._scopes.get(node)

    def loop_of(self, node: Node) -> Any:
        """Return the innermost loop that holds a node within the node's own function, or None."""
        outer = self.enclosing(node, *LOOPS, cst.FunctionDef)
        return outer if isinstance(outer, LOOPS) else None

    def statement_of(self, node: Node) -> Any:
        """Return the innermost statement that holds a node, such as an assignment or an `if`."""
        return self.enclosing(node, cst.BaseSmallStatement, cst.BaseCompoundStatement)

    def block_of(self, node: Node) -> Any:
        """Return the block that holds a node. The block of a `with` always runs, so it counts as part of the outer."""
        for outer in self.ancestors(node):
            if isinstance(outer, (cst.BaseSuite, cst.Module)) and not isinstance(self.parents.get(outer), cst.With):
                return outer
        return None

    def branch_of(self, node: Node) -> Node | None:
        """Return the innermost part of the program that holds a node, and that runs only under some condition."""
        inner = node
        for outer in self.ancestors(node):
            if isinstance(outer, (cst.If, cst.IfExp, cst.Try, cst.BooleanOperation)):
                return inner
            inner = outer
        return None

    def is_statement(self, node: Node) -> bool:
        """Return whether an expression is a whole statement, so that nothing uses its value."""
        return isinstance(self.parents.get(node), cst.Expr)

    def assigned_to(self, node: Node) -> Expression | None:
        """Return the `target` if the node is the whole right side of `target = node`."""
        parent = self.parents.get(node)
        if isinstance(parent, cst.Assign) and len(parent.targets) == 1:
            return parent.targets[0].target
        return None

    def is_written(self, node: Node) -> bool:
        """Return whether the node is the left side of an assignment such as `=` or `+=`."""
        parent = self.parents.get(node)
        return isinstance(parent, (cst.AssignTarget, cst.AugAssign, cst.AnnAssign)) and parent.target is node

    def call_on(self, node: Node) -> cst.Call | None:
        """Return the call `node.f(...)` or `node.data.f(...)`, if the node stands in one."""
        parent = self.parents.get(node)
        if not isinstance(parent, cst.Attribute):
            return None
        outer = self.parents[parent]
        if isinstance(outer, cst.Call) and outer.func is parent:
            return outer
        return self.call_on(parent) if parent.attr.value == "data" else None

    def is_without_gradients(self, node: Node) -> bool:
        """Return whether the node is inside `with torch.no_grad()`, or a function that is decorated with that."""
        outer = self.enclosing(node, cst.With, cst.FunctionDef)
        while outer:
            switches = [item.item for item in outer.items] if isinstance(outer, cst.With) else []
            if isinstance(outer, cst.FunctionDef):
                switches = [decorator.decorator for decorator in outer.decorators]
            paths = {self.path(getattr(switch, "func", switch)) for switch in switches}
            if paths & {"torch.no_grad", "torch.inference_mode"}:
                return True
            if "torch.enable_grad" in paths or isinstance(outer, cst.FunctionDef):
                break
            outer = self.enclosing(outer, cst.With, cst.FunctionDef)
        return False

    # Variables.

    def is_global(self, scope: Node | None, name: str) -> bool:
        return (scope, name) in self._globals

    def is_binding(self, name: Node) -> bool:
        """Return whether this occurrence of a name gives the variable a value."""
        parent = self.parents[name]
        if isinstance(parent, (cst.Element, cst.StarredElement)):
            return self.is_binding(self.parents[parent])
        return name is getattr(parent, "target", None) or name is getattr(parent, "name", None)

    def uses_near(self, name: cst.Name) -> list[cst.Name]:
        """Return the occurrences of a variable in the same function as this one."""
        scope = self.scope_of(name)
        return [use for use in self.uses[name.value] if self.scope_of(use) is scope]

    def is_read_later(self, name: cst.Name) -> bool:
        """Return whether the variable's next occurrence after this statement reads it."""
        statement = self.statement_of(name)
        later = [use for use in self.uses_near(name) if self.order[use] > self.order[name]]
        later = [use for use in later if self.statement_of(use) is not statement or not self.is_binding(name)]
        if not later:
            return False
        next_statement = self.statement_of(later[0])
        return any(not self.is_binding(use) for use in later if self.statement_of(use) is next_statement)

    def definition_of(self, node: Expression) -> Expression:
        """Return the expression that a variable was last assigned in its function. Any other node returns itself."""
        if not isinstance(node, cst.Name) or node not in self.order:
            return node
        earlier = [use for use in self.uses_near(node) if self.order[use] < self.order[node] and self.is_binding(use)]
        if earlier and isinstance(self.parents[earlier[-1]], cst.AssignTarget):
            assignment = self.statement_of(earlier[-1])
            if self.block_of(assignment) in self.ancestors(node) or self.block_of(assignment) in self.modules:
                return assignment.value
        return node

    def is_overwritten(self, target: cst.Attribute) -> bool:
        """Return whether the same block assigns this attribute again, as in `self.x = torch.tensor(self.x)`."""
        line = self.parents[self.statement_of(target)]
        for later in getattr(self.parents.get(line), "body", ()) if isinstance(line, cst.SimpleStatementLine) else ():
            if isinstance(later, cst.SimpleStatementLine) and self.order[later] > self.order[line]:
                first = later.body[0]
                if isinstance(first, cst.Assign) and dotted(first.targets[0].target) == dotted(target):
                    return True
        return False

    def can_hoist(self, node: Node) -> bool:
        """Return whether an expression runs exactly once whenever its statement does, so that it can move before it."""
        path = {node, *self.ancestors(node)}
        for outer in self.ancestors(node):
            if isinstance(outer, (cst.Lambda, cst.While)):
                return False
            # Of each of these, only the part that runs first is certain to run once.
            if isinstance(outer, COMPREHENSIONS) and outer.for_in.iter not in path:
                return False
            if isinstance(outer, cst.IfExp) and outer.test not in path:
                return False
            if isinstance(outer, cst.BooleanOperation) and outer.left not in path:
                return False
            if isinstance(outer, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
                return not isinstance(self.parents[outer], cst.If)  # Nothing can stand before an `elif`.
        return False

    # Classes.

    def class_of(self, function: Node) -> cst.ClassDef | None:
        outer = self.enclosing(function, cst.FunctionDef, cst.ClassDef)
        return outer if isinstance(outer, cst.ClassDef) and isinstance(function, cst.FunctionDef) else None

    def is_decorated(self, function: Node, name: str) -> bool:
        return any(dotted(decorator.decorator) == name for decorator in getattr(function, "decorators", ()))

    def defines(self, name: str) -> bool:
        """Return whether some class of the program has a method or an attribute of this name."""
        return name in self._members

    def set_bases(self, definition: cst.ClassDef, bases: Sequence[Value]) -> None:
        own = [base for value in bases if value.kind is Kind.CLASS for base in value.definitions]
        self.bases[definition] = [base for base in own if self.order[base] < self.order[definition]]
        for base in self.bases[definition]:
            if definition not in self._subclasses[base]:
                self._subclasses[base].append(definition)
        paths = [value.name for value in bases if value.kind is Kind.IMPORTED and names.is_pytorch(value.name)]
        paths += [self.pytorch_base(base) for base in self.bases[definition]]
        self._pytorch_bases[definition] = next(filter(None, paths), "")

    def pytorch_base(self, definition: Node) -> str:
        """Return the full name of the PyTorch class that a class derives from, or an empty string."""
        return self._pytorch_bases.get(definition, "")

    def family(self, definition: Node) -> Iterator[Node]:
        """Yield the classes in which to look for a member: the class, its ancestors, and then its subclasses."""
        pending = [definition]
        while pending:
            yield pending[0]
            pending = self.bases.get(pending[0], []) + pending[1:]
        yield from self._subclasses[definition]

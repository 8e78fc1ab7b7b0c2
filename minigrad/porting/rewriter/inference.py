"""Working out what each expression of a program is: a tensor, an array, a module, or something unknown.

The program is never run. It is followed statement by statement with a `Value` in place of each real value, which is
called abstract interpretation. Within a function the order of statements counts, so after `x = x.numpy()` the variable
is an array. What passes between functions (arguments, results, attributes and globals) is kept in *summaries*. A
function may be read before its callers, so the whole program is read again until the summaries stop changing.

How a value is used is evidence too. If nothing is known of `x`, but the program calls `x.unsqueeze(0)`, then `x` is a
tensor, and the next pass knows that from the place where `x` is bound.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import libcst as cst

from minigrad.porting.rewriter import library_values as library
from minigrad.porting.rewriter import names
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.library_values import Arguments
from minigrad.porting.rewriter.syntax import (
    COMPREHENSIONS,
    Expression,
    Node,
    children,
    dotted,
    entries,
    literal,
    method_name,
    only_index,
    receiver,
)
from minigrad.porting.rewriter.values import (
    DATA,
    NONE,
    NUMBER,
    OTHER,
    PENDING,
    RESULT,
    TENSOR,
    TEXT,
    UNKNOWN,
    Gradient,
    Kind,
    Mark,
    Value,
    container,
    element_of,
    join,
    join_all,
    list_of,
    tuple_of,
)

Variables: TypeAlias = dict[str, Value]
# A summary's key is a function, a class or None for the whole file, and then the name of something in it.
Summaries: TypeAlias = dict[tuple[Node | None, str], Value]
_MOST_PASSES = 8
_RETURNED = "<returned>"
_HIDDEN_LEAVES = "<any tensor may need a gradient>"
_ANNOTATIONS = {"torch.Tensor": TENSOR, "torch.nn.Module": Value(Kind.MODULE), "numpy.ndarray": Value(Kind.ARRAY)}
_ANNOTATIONS |= {"pandas.DataFrame": Value(Kind.ARRAY), "pandas.Series": Value(Kind.ARRAY), "builtins.str": TEXT}
_ANNOTATIONS |= {"builtins.int": NUMBER, "builtins.float": NUMBER, "torch.device": Value(Kind.DEVICE)}
_ANNOTATIONS |= {"torch.LongTensor": DATA, "torch.FloatTensor": TENSOR, "torch.optim.Optimizer": Value(Kind.OPTIMIZER)}


def infer(modules: Sequence[cst.Module]) -> Facts:
    """Return the facts about a program. It has one module for a script, or one for each cell of a notebook."""
    facts = Facts(modules)
    summaries: Summaries = {}
    evidence: dict[Node, Value] = {}
    for _ in range(_MOST_PASSES):
        evidence_before = len(evidence)
        reading = _Pass(facts, summaries, evidence)
        reading.read_program()
        if reading.summaries == summaries and len(evidence) == evidence_before:
            break
        summaries = reading.summaries
    return facts


def _join_variables(a: Variables, b: Variables) -> Variables:
    joined = a | b
    for name, value in a.items():
        if joined[name] is not value:
            joined[name] = join(value, joined[name])
    # If only one path assigns an attribute such as `self.x`, the other keeps whatever the attribute was before.
    return {name: value for name, value in joined.items() if "." not in name or (name in a and name in b)}


def _parameters(function: cst.FunctionDef | cst.Lambda) -> list[cst.Param]:
    return [*function.params.posonly_params, *function.params.params, *function.params.kwonly_params]


class _Pass:
    """One reading of the whole program. It writes the value of each expression into `facts`."""

    def __init__(self, facts: Facts, earlier: Summaries, evidence: dict[Node, Value]) -> None:
        self.facts = facts
        self.earlier = earlier  # the summaries from the previous pass
        self.summaries: Summaries = {}
        self.evidence = evidence  # what the uses of a variable have shown, by the place where it is bound
        self.scope: Node | None = None
        self.variables: Variables = {}

    def read_program(self) -> None:
        for module in self.facts.modules:
            self.run(module)
        for function in self.facts.nodes(cst.FunctionDef):
            self.read_function(function)

    # Summaries.

    def record(self, owner: Node | None, name: str, value: Value) -> None:
        self.summaries[owner, name] = join(self.summaries.get((owner, name), PENDING), value)

    def summary(self, owner: Node | None, name: str) -> Value | None:
        return self.earlier.get((owner, name)) or self.summaries.get((owner, name))

    def member(self, owner: Value, name: str) -> Value | None:
        """Return an attribute or a method that the program's own classes give this object, if they do."""
        found = []
        for definition in owner.definitions:
            for relative in self.facts.family(definition):
                value = self.summary(relative, name)
                if value:
                    found.append(value)
                    break
        return join_all(found) if found else None

    # Statements.

    def read_function(self, function: cst.FunctionDef) -> None:
        self.scope = function
        self.variables = {}
        owner = self.facts.class_of(function)
        parameters = _parameters(function)
        if owner and parameters and not self.facts.is_decorated(function, "staticmethod"):
            self.bind(parameters.pop(0).name, self.instance(owner))
        # A module's `forward` is called on a tensor, and so are both methods of an `autograd.Function`.
        base = self.facts.pytorch_base(owner) if owner else ""
        inputs = parameters[:1] if base.startswith("torch.nn.") and function.name.value == "forward" else []
        inputs += parameters[1:2] if base == "torch.autograd.Function" else []
        for parameter in parameters:
            value = self.summary(function, f"<{parameter.name.value}>") or UNKNOWN
            annotation = self.evaluate(parameter.annotation.annotation) if parameter.annotation else UNKNOWN
            if value.is_unknown:
                value = _ANNOTATIONS.get(annotation.name, TENSOR if parameter in inputs else value)
            self.bind(parameter.name, value.marked(Mark.BORROWED))
        for starred in (function.params.star_arg, function.params.star_kwarg):
            if isinstance(starred, cst.Param):
                self.bind(starred.name, container(Kind.LIST if starred.star == "*" else Kind.DICT, UNKNOWN))
        self.run(function.body)
        self.record(function, _RETURNED, NONE)

    def run(self, node: Node) -> None:
        """Follow a statement or a block, and update the variables."""
        match node:
            case cst.Assign():
                value = self.note_sharing(node.value, self.note_borrowing(node, self.evaluate(node.value)))
                if value.kind is Kind.TENSOR and Mark.LEAF not in value.marks and self.facts.is_without_gradients(node):
                    value = value._replace(gradient=Gradient.NO)
                for target in node.targets:
                    self.bind(target.target, value)
            case cst.AnnAssign():
                value = _ANNOTATIONS.get(self.evaluate(node.annotation.annotation).name, UNKNOWN)
                assigned = self.evaluate(node.value) if node.value else UNKNOWN
                self.bind(node.target, value if assigned.is_unknown else assigned)
            case cst.AugAssign():
                old = self.evaluate(node.target)
                new = library.arithmetic_result(old, self.evaluate(node.value))
                if old.kind is new.kind:
                    new = new._replace(origins=old.origins, marks=old.marks)
                self.bind(node.target, new)
                self.facts.values[node.target] = old
            case cst.Return():
                self.record(self.scope, _RETURNED, self.evaluate(node.value) if node.value else NONE)
            case cst.Import() | cst.ImportFrom():
                for name, path in names.imported_by(node):
                    self.set_variable(name, Value(Kind.IMPORTED, path))
            case cst.FunctionDef():
                for decorator in node.decorators:
                    self.evaluate(decorator.decorator)
                if node.returns:
                    self.evaluate(node.returns.annotation)
                self.note_defaults(node)
                self.bind(node.name, Value(Kind.FUNCTION, definitions=frozenset([node])))
            case cst.ClassDef():
                self.facts.set_bases(node, [self.evaluate(base.value) for base in node.bases])
                outer = self.scope, self.variables
                self.scope, self.variables = node, dict(self.variables)
                self.run(node.body)
                self.scope, self.variables = outer
                self.bind(node.name, Value(Kind.CLASS, definitions=frozenset([node])))
            case cst.If():
                self.evaluate(node.test)
                self.run_one_of([node.body, node.orelse])
            case cst.Try():
                self.run(node.body)
                self.run_one_of([node.orelse, *node.handlers])
                self.run_one_of([node.finalbody])
            case cst.Match():
                self.evaluate(node.subject)
                self.run_one_of([None, *node.cases])
            case cst.For() | cst.While():
                self.run_loop(node)
            case cst.WithItem():
                value = self.evaluate(node.item)
                if node.asname:
                    self.bind(node.asname.name, value if value.kind in (Kind.TEXT, Kind.LOADER) else UNKNOWN)
            case cst.BaseExpression():
                self.evaluate(node)
            case _:
                for child in children(node):
                    self.run(child)

    def run_one_of(self, branches: Sequence[Node | None]) -> None:
        before = self.variables
        outcomes = []
        for branch in branches:
            self.variables = dict(before)
            if branch:
                self.run(branch)
            outcomes.append(self.variables)
        for outcome in outcomes[:-1]:
            self.variables = _join_variables(outcome, self.variables)

    def run_loop(self, loop: cst.For | cst.While) -> None:
        items = self.items_of(self.evaluate(loop.iter)) if isinstance(loop, cst.For) else UNKNOWN
        # The second round sees what the first has assigned. It is needed only if that changed an earlier variable.
        for _ in range(2):
            before = dict(self.variables)
            if isinstance(loop, cst.For):
                self.bind(loop.target, items, Mark.BORROWED)
            else:
                self.evaluate(loop.test)
            self.run(loop.body)
            after = self.variables
            self.variables = _join_variables(before, after)
            if all(self.variables.get(name) == value for name, value in before.items()):
                break
        if isinstance(loop, cst.For):
            self.variables = after  # A loop over data runs at least once.
        if loop.orelse:
            self.run(loop.orelse)

    def note_defaults(self, function: cst.FunctionDef) -> None:
        for parameter in _parameters(function):
            if parameter.default:
                default = self.evaluate(parameter.default)
                if default is not NONE:
                    self.record(function, f"<{parameter.name.value}>", default)

    def note_borrowing(self, assignment: cst.Assign, value: Value) -> Value:
        """For `a = b`, `a = b.view(-1)` or `a = [b]`, mark both `a` and `b` as tensors that another variable holds."""
        source = assignment.value
        if isinstance(source, cst.List):
            for element in source.elements:
                self.lend(element.value)
        while isinstance(source, cst.Subscript) or method_name(source) in library.GIVE_VIEWS - {"to", "float"}:
            source = source.value if isinstance(source, cst.Subscript) else receiver(source)
        if not dotted(source) or dotted(source) == dotted(assignment.targets[0].target):
            return value
        self.lend(source)
        return value.marked(Mark.BORROWED)

    def lend(self, node: Expression) -> None:
        held = self.variables.get(dotted(node))
        if held and held.kind is Kind.TENSOR and held.gradient is Gradient.NO:
            self.variables[dotted(node)] = held.marked(Mark.BORROWED)

    def note_sharing(self, source: Expression, value: Value) -> Value:
        """For `a = t.numpy()` and the like, mark `t` as shared too. Nothing is shared with a temporary result."""
        if Mark.SHARED not in value.marks or value.kind is Kind.DICT:
            return value
        while isinstance(source, (cst.Call, cst.Subscript)) or getattr(source, "attr", None):
            if isinstance(source, cst.Call):
                if self.facts.value(source.func).kind is Kind.IMPORTED and source.args:
                    source = source.args[0].value
                elif method_name(source) == "cpu" or (
                    method_name(source) and Mark.SHARED in self.facts.value(source).marks
                ):
                    source = receiver(source)
                else:
                    return value if method_name(source) == "state_dict" else value._replace(marks=Mark.NONE)
            else:
                source = source.value  # type: ignore[attr-defined]
        name = dotted(source)
        if name in self.variables and self.variables[name].kind in (Kind.TENSOR, Kind.ARRAY):
            self.variables[name] = self.variables[name].marked(Mark.SHARED)
        return value if name else value._replace(marks=Mark.NONE)

    # Variables.

    def set_variable(self, name: str, value: Value) -> None:
        self.variables[name] = value
        self.record(None if self.facts.is_global(self.scope, name) else self.scope, name, value)

    def variable(self, name: str) -> Value:
        if name in self.variables:
            own = self.variables[name]
            # A list or a dict that seems empty may have been filled by another function, such as a hook.
            filled = self.earlier.get((self.scope, name), own) if own.parts == (PENDING,) else own
            return own._replace(parts=filled.parts) if filled is not own and filled.kind is own.kind else own
        scope = self.scope
        while scope:
            scope = self.facts.scope_of(scope)
            found = self.summary(scope, name)
            if found:
                return found
        if hasattr(builtins, name):
            return self.facts.unbound(name) or Value(Kind.IMPORTED, f"builtins.{name}")
        # This variable has not been assigned yet: it comes from a later cell, or from a loop's previous iteration.
        return self.earlier.get((self.scope, name)) or self.facts.unbound(name) or UNKNOWN

    def bind(self, target: Node, value: Value, mark: Mark = Mark.NONE) -> None:
        """Assign a value to a target such as `x`, `a, b`, `self.x` or `table[key]`."""
        match target:
            case cst.Name():
                if value.is_unknown and target in self.evidence:
                    value = self.evidence[target].marked(value.marks)
                elif value.kind is Kind.UNKNOWN:
                    value = value._replace(origins=frozenset([target]))  # `conclude` needs to find this place.
                self.set_variable(target.value, value.marked(mark))
            case cst.Tuple() | cst.List():
                is_matched = value.kind is Kind.TUPLE and len(value.parts) == len(target.elements)
                for position, element in enumerate(target.elements):
                    part = value.parts[position] if is_matched else element_of(value)
                    is_starred = isinstance(element, cst.StarredElement)
                    self.bind(element.value, list_of(part) if is_starred else part, mark)
            case cst.Attribute() if self.evaluate(target.value).kind is Kind.IMPORTED:
                value = self.evaluate(target)  # It is a library's setting, which keeps its name.
            case cst.Attribute():
                self.bind_attribute(target, value)
            case cst.Subscript():
                owner = self.evaluate(target.value)
                for index in target.slice:
                    self.run(index)
                if owner.kind in (Kind.LIST, Kind.DICT):
                    self.add_element(target.value, owner, value)
                elif owner.kind is Kind.TENSOR and value.gradient > owner.gradient:
                    self.update(target.value, owner._replace(gradient=value.gradient))
        self.facts.values[target] = value

    def bind_attribute(self, target: cst.Attribute, value: Value) -> None:
        owner = self.evaluate(target.value)
        if target.attr.value == "requires_grad":
            self.conclude(target.value, TENSOR)
            self.note_new_leaf(owner)
            if owner.kind is Kind.TENSOR and Mark.LEAF not in owner.marks:
                self.update(target.value, RESULT._replace(origins=frozenset([target]), marks=Mark.LEAF))
        elif owner.definitions:
            if dotted(target):
                self.variables[dotted(target)] = value
            if not self.facts.is_overwritten(target):
                for definition in owner.definitions:
                    self.record(definition, target.attr.value, value)

    def note_new_leaf(self, tensor: Value) -> None:
        """Note a line such as `for p in parameters: p.requires_grad = True`, which reaches other variables too."""
        if Mark.BORROWED in tensor.marks and tensor.gradient is not Gradient.YES:
            self.record(None, _HIDDEN_LEAVES, OTHER)

    def update(self, place: Expression, value: Value) -> None:
        """Note a new fact about the object that a variable or an attribute holds."""
        if isinstance(place, cst.Name):
            self.variables[place.value] = value
            is_local = self.summaries.get((self.scope, place.value))
            self.record(self.scope if is_local else None, place.value, value)
        elif isinstance(place, cst.Attribute):
            self.variables.pop(dotted(place), None)
            for definition in self.facts.value(place.value).definitions:
                self.record(definition, place.attr.value, value)

    def add_element(self, place: Expression, collection: Value, element: Value) -> None:
        self.update(
            place, container(collection.kind, join(collection.parts[0], element))._replace(name=collection.name)
        )

    def conclude(self, node: Expression, value: Value) -> Value:
        """Note that a use of an expression shows it to be `value`, unless its kind is known. Return its value."""
        known = self.facts.value(node)
        if not known.is_unknown:
            return known
        self.facts.values[node] = value
        if isinstance(node, cst.Name):
            self.variables[node.value] = value
            # A use in one branch of an `if` proves nothing for the other, as under `if torch.is_tensor(x)`.
            for binding in known.origins:
                if isinstance(binding, cst.Name) and self.facts.branch_of(node) is self.facts.branch_of(binding):
                    self.evidence.setdefault(binding, value)
        return value

    # Expressions.

    def evaluate(self, node: Expression) -> Value:
        value = self.value_of(node)
        self.facts.values[node] = value
        return value

    def value_of(self, node: Expression) -> Value:
        match node:
            case cst.Name():
                return {"None": NONE, "True": NUMBER, "False": NUMBER}.get(node.value) or self.variable(node.value)
            case cst.Attribute():
                return self.attribute(node)
            case cst.Call():
                return self.call(node)
            case cst.Integer() | cst.Float():
                return NUMBER
            case cst.Subscript():
                return self.subscript(node)
            case cst.BinaryOperation():
                return library.arithmetic_result(self.evaluate(node.left), self.evaluate(node.right))
            case cst.UnaryOperation():
                operand = self.evaluate(node.expression)
                return NUMBER if isinstance(node.operator, cst.Not) else library.arithmetic_result(operand, NUMBER)
            case cst.Comparison():
                result = self.evaluate(node.left)
                for comparison in node.comparisons:
                    result = library.arithmetic_result(result, self.evaluate(comparison.comparator))
                return result._replace(gradient=Gradient.NO) if result.kind is Kind.TENSOR else result
            case cst.BooleanOperation():
                return join(self.evaluate(node.left), self.evaluate(node.right))
            case cst.IfExp():
                self.evaluate(node.test)
                return join(self.evaluate(node.body), self.evaluate(node.orelse))
            case cst.NamedExpr():
                self.bind(node.target, self.evaluate(node.value))
                return self.facts.value(node.value)
            case cst.Tuple() | cst.List() | cst.Set():
                parts = [self.evaluate(element.value) for element in node.elements]
                starred = [isinstance(element, cst.StarredElement) for element in node.elements]
                if isinstance(node, cst.Tuple) and not any(starred):
                    return tuple_of(*parts)
                return list_of(join_all(element_of(part) if star else part for part, star in zip(parts, starred)))
            case cst.Dict():
                for entry in node.elements:
                    self.run(entry)
                held = join_all(self.facts.value(entry.value) for entry in node.elements)
                return container(Kind.DICT, held)._replace(origins=frozenset([node]))
            case cst.Yield(value=cst.BaseExpression() as yielded):
                self.record(self.scope, _RETURNED, list_of(self.evaluate(yielded)))
                return UNKNOWN
            case cst.Lambda():
                return self.lambda_function(node)
        if isinstance(node, COMPREHENSIONS):
            return self.comprehension(node)
        for child in children(node):
            self.run(child)
        return TEXT if isinstance(node, cst.BaseString) else UNKNOWN

    def lambda_function(self, node: cst.Lambda) -> Value:
        outer = self.scope, self.variables
        self.scope, self.variables = node, dict(self.variables)
        for parameter in _parameters(node):
            if parameter.default:
                self.evaluate(parameter.default)
            self.bind(parameter.name, self.summary(node, f"<{parameter.name.value}>") or UNKNOWN)
        self.record(node, _RETURNED, self.evaluate(node.body))
        self.scope, self.variables = outer
        return Value(Kind.FUNCTION, definitions=frozenset([node]))

    def comprehension(self, node: Any) -> Value:
        outer = self.scope, self.variables
        clause = node.for_in
        while clause:
            items = self.items_of(self.evaluate(clause.iter))
            self.scope, self.variables = node, dict(self.variables)
            self.bind(clause.target, items, Mark.BORROWED)
            for condition in clause.ifs:
                self.evaluate(condition.test)
            clause = clause.inner_for_in
        if isinstance(node, cst.DictComp):
            self.evaluate(node.key)
            result = container(Kind.DICT, self.evaluate(node.value))
        else:
            result = list_of(self.evaluate(node.elt))
        self.scope, self.variables = outer
        return result

    def items_of(self, collection: Value) -> Value:
        """Return what a loop over the collection gives, which the program's own classes may define."""
        iterate, index = self.member(collection, "__iter__"), self.member(collection, "__getitem__")
        if iterate:
            return element_of(self.returned_by(iterate))
        return self.returned_by(index) if index else element_of(collection)

    def subscript(self, node: cst.Subscript) -> Value:
        owner = self.evaluate(node.value)
        for element in node.slice:
            self.run(element)
        index = only_index(node)
        if owner.kind is Kind.DICT:
            # If the dict is written out in the program, each of its entries is known by itself.
            written = [
                (entries(origin) or {}).get(literal(index))
                for origin in owner.origins
                if isinstance(literal(index), str)
            ]
            return join_all(map(self.facts.value, written)) if written and all(written) else owner.parts[0]
        if owner.kind is Kind.LOADED:
            return owner
        if owner.kind is Kind.PARAMETER_GROUP:
            return list_of(library.parameter_of(UNKNOWN)) if literal(index) == "params" else NUMBER
        if index is None and owner.kind in (Kind.LIST, Kind.TUPLE, Kind.SHAPE, Kind.MODULE):
            return list_of(element_of(owner)) if owner.kind is Kind.TUPLE else owner
        position = literal(index) if owner.kind is Kind.TUPLE else None
        if type(position) is int and -len(owner.parts) <= position < len(owner.parts):
            return owner.parts[position]
        return self.items_of(owner)

    def attribute(self, node: cst.Attribute) -> Value:
        owner, name = self.evaluate(node.value), node.attr.value
        is_written_to = name == "data" and method_name(self.facts.call_on(node)).endswith("_")
        if is_written_to or (name == "grad" and not self.facts.defines(name)):
            owner = self.conclude(node.value, TENSOR)
        if name in ("weight", "bias") and owner.is_unknown and method_name(self.facts.call_on(node)).endswith("_"):
            owner = Value(Kind.MODULE)
        if not owner.definitions:
            return library.attribute_of(owner, name)
        member = self.variables.get(dotted(node)) or self.member(owner, name)
        if member is None:
            return library.attribute_of(owner, name)
        if member.kind is Kind.FUNCTION and all(map(self.facts.class_of, member.definitions)):
            if any(self.facts.is_decorated(function, "property") for function in member.definitions):
                return self.returned_by(member)
            return member if owner.kind is Kind.CLASS else member.marked(Mark.BOUND)
        if owner.kind is Kind.MODULE and (member.kind is Kind.MODULE or Mark.LEAF in member.marks):
            return member._replace(
                origins=member.origins | owner.origins
            )  # What belongs to a part belongs to the whole.
        return member

    def instance(self, definition: Node, origins: frozenset[Node] = frozenset()) -> Value:
        is_module = self.facts.pytorch_base(definition).startswith("torch.nn.")
        return Value(Kind.MODULE if is_module else Kind.INSTANCE, definitions=frozenset([definition]), origins=origins)

    def call(self, node: cst.Call) -> Value:
        function = self.evaluate(node.func)
        arguments = Arguments([], {}, node)
        for arg in node.args:
            value = self.evaluate(arg.value)
            if arg.keyword:
                arguments.keywords[arg.keyword.value] = value
            elif arg.star != "**":
                arguments.positional.append(element_of(value) if arg.star else value)
        if function.name == "builtins.super":
            return self.parent_object(node)
        if function.kind is Kind.IMPORTED:
            return self.library_call(function.name, arguments)
        if function.kind is Kind.FUNCTION:
            return self.enter(function, arguments)
        if function.kind is Kind.CLASS:
            made = join_all(self.instance(definition, frozenset([node])) for definition in function.definitions)
            self.enter((self.member(made, "__init__") or OTHER).marked(Mark.BOUND), arguments)
            return made
        if function.kind in (Kind.MODULE, Kind.INSTANCE):
            method = self.member(function, "__call__") or self.member(function, "forward")
            if method and method.kind is Kind.FUNCTION:
                result = self.enter(method.marked(Mark.BOUND), arguments)
                return RESULT if result.is_unknown and function.kind is Kind.MODULE else result
            if function.name not in ("", "Sequential") and node.args and not node.args[0].star:
                self.conclude(node.args[0].value, TENSOR)
            return library.layer_result(function, arguments) if function.kind is Kind.MODULE else UNKNOWN
        if isinstance(node.func, cst.Attribute):
            return self.method_call(node.func.value, node.func.attr.value, arguments)
        if function.definitions:
            self.enter(function._replace(kind=Kind.FUNCTION), arguments)
        return PENDING if function is PENDING else UNKNOWN

    def parent_object(self, node: cst.Call) -> Value:
        """Return the value of `super()`."""
        owner = self.facts.enclosing(node, cst.ClassDef)
        if owner is None:
            return UNKNOWN
        return self.instance(owner)._replace(definitions=frozenset(self.facts.bases.get(owner, [])))

    def library_call(self, path: str, arguments: Arguments) -> Value:
        args = arguments.call.args
        if path == "torch.utils.data.DataLoader":
            items = list_of(self.items_of(arguments.get(0, "dataset")))
            collate = arguments.keywords.pop("collate_fn", NONE)
            arguments = arguments._replace(positional=[items])
            if collate is not NONE:
                arguments.keywords["collate_fn"] = self.enter(collate, Arguments([items], {}, arguments.call))
        elif args and not args[0].star and not args[0].keyword and names.takes_a_tensor_first(path):
            self.conclude(args[0].value, TENSOR)
        result = library.function_result(path, arguments)
        if result.kind is Kind.TENSOR and result.gradient is Gradient.NO and self.summary(None, _HIDDEN_LEAVES):
            return result._replace(gradient=Gradient.MAYBE)
        return result

    def method_call(self, place: Expression, name: str, arguments: Arguments) -> Value:
        owner = self.facts.value(place)
        if owner.is_unknown and not self.facts.defines(name):
            shown = next(self.shown_by_method(name, arguments), None)
            owner = self.conclude(place, shown) if shown else owner
        if owner.kind is Kind.LIST and name in ("append", "extend", "insert") and arguments.positional:
            added = arguments.positional[-1]
            self.add_element(place, owner, element_of(added) if name == "extend" else added)
            self.lend(arguments.call.args[-1].value)
        elif owner.kind is Kind.MODULE and name in ("register_buffer", "register_parameter", "add_module"):
            attribute = literal(arguments.call.args[0].value) if arguments.call.args else ...
            for definition in owner.definitions:
                self.record(definition, str(attribute), DATA if name == "register_buffer" else arguments.get(1))
        elif owner.kind is Kind.MODULE and name == "apply":
            self.enter(arguments.get(0), Arguments([Value(Kind.MODULE)], {}, arguments.call))
        elif name == "register_forward_hook":
            hook_arguments = [Value(Kind.MODULE), list_of(RESULT), RESULT]
            self.enter(arguments.get(0), Arguments(hook_arguments, {}, arguments.call))
        elif owner.kind is Kind.CLASS and name == "apply":
            return RESULT
        result = library.method_result(owner, name, arguments)
        if name == "requires_grad_" and result.kind is Kind.TENSOR:
            self.note_new_leaf(owner)
            self.update(place, result)
        return result

    def shown_by_method(self, name: str, arguments: Arguments) -> Iterator[Value]:
        """Yield what an object of unknown kind must be, if this call of its method shows that."""
        first = arguments.get(0)
        if name in library.ONLY_TENSORS_HAVE or arguments.keywords.keys() & {"dim", "keepdim", "unbiased", "start_dim"}:
            yield TENSOR
        # An array has these methods too, but takes other arguments. Its `size` is not a method.
        if name in ("size", "view", "flatten", "split") and first.kind in (Kind.NUMBER, Kind.SHAPE):
            yield TENSOR
        if len(arguments.positional) > {"view": 1, "repeat": 2}.get(name, len(arguments.positional)):
            yield TENSOR
        if name in library.ONLY_MODULES_HAVE:
            yield Value(Kind.MODULE)

    def enter(self, function: Value, arguments: Arguments) -> Value:
        """Pass the arguments to the parameters of one of the program's own functions, and return its result."""
        if function.kind is not Kind.FUNCTION:
            return UNKNOWN
        has_star = any(arg.star for arg in arguments.call.args)
        for definition in function.definitions:
            assert isinstance(definition, (cst.FunctionDef, cst.Lambda))
            parameters = [parameter.name.value for parameter in _parameters(definition)]
            if Mark.BOUND in function.marks and not self.facts.is_decorated(definition, "staticmethod"):
                parameters = parameters[1:]
            passed = dict.fromkeys(parameters, UNKNOWN) if has_star else dict(zip(parameters, arguments.positional))
            for name, value in (passed | arguments.keywords).items():
                self.record(
                    definition,
                    f"<{name}>",
                    value._replace(origins=frozenset()) if value.kind is Kind.UNKNOWN else value,
                )
        self.facts.callees[arguments.call] = function.definitions
        result = self.returned_by(function)
        # Each call of a function such as `make_model` gives another model, so the call counts as its origin.
        if result.kind is Kind.MODULE and all(
            self.facts.scope_of(origin) in function.definitions for origin in result.origins
        ):
            return result._replace(origins=frozenset([arguments.call]))
        return result

    def returned_by(self, function: Value) -> Value:
        return join_all(self.summary(definition, _RETURNED) or PENDING for definition in function.definitions)

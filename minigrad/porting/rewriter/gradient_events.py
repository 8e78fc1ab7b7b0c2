"""Finding the places where a PyTorch program fills, reads and clears its gradients.

PyTorch keeps each gradient in its tensor. `backward()` adds to it, `step()` and `.grad` read it, and `zero_grad()`
clears it. Each such place is an `Event`. A *store* is a set of gradients that are read and cleared together: those of
one optimizer, or those of a tensor that the program updates by hand.
`gradient_flow.py` turns the stores into variables.
"""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.syntax import (
    Expression,
    Node,
    dotted,
    literal,
    mentions,
    method_name,
    receiver,
    text,
    walk,
)
from minigrad.porting.rewriter.values import Kind, Mark, Value, origins_in

CLIPPING = ("torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_value_")
_ALL_PARAMETERS = "the parameters"  # the store of a model that has no optimizer
_UNTRACED = "the tensors whose origin is not known"
# The store of the results with `retain_grad()`, which are new for each backward pass. Nothing clears it.
INTERMEDIATES = object()


class Action(enum.Enum):
    ADD = enum.auto()  # a backward pass, which adds to every store
    READ = enum.auto()
    SET = enum.auto()  # an assignment to one `.grad`
    CLEAR = enum.auto()


@dataclass(eq=False)
class Event:
    """One thing that the program does to gradients.

    Attributes:
        node: The call or the attribute that does it.
        stores: The stores that it acts on.
        anchor: For clearing, the node after which the store is empty. For a loop that clears each parameter's gradient
            in turn, that is the loop.
    """

    action: Action
    node: Any
    stores: set[Hashable] = field(default_factory=set)
    anchor: Any = None


def is_optimizer(facts: Facts, node: Node) -> bool:
    """Return whether the `node` in `node.step()` is one of PyTorch's optimizers."""
    value = facts.value(node)
    if not value.is_unknown:
        return value.kind is Kind.OPTIMIZER
    is_cleared = any(text(receiver(call)) == text(node) for call in facts.methods["zero_grad"])
    return is_cleared or bool(re.search(r"(?i)(^|[._])opt", text(node)) and "sched" not in text(node))


def optimizer_constructions(facts: Facts) -> list[cst.Call]:
    """Return each call that makes an optimizer of `torch.optim`, and is given its parameters."""
    calls = facts.nodes(cst.Call)
    return [call for call in calls if facts.path(call.func).rpartition(".")[0] == "torch.optim" and call.args]


def optimizer_steps(facts: Facts) -> list[cst.Call]:
    """Return the calls of `opt.step()`, and of `scaler.step(opt)`."""

    def is_a_step(call: cst.Call) -> bool:
        return facts.value(receiver(call)).name == "GradScaler" if call.args else is_optimizer(facts, receiver(call))

    return list(filter(is_a_step, facts.methods["step"]))


def stepped_by(step: cst.Call) -> Expression:
    """Return the optimizer of `opt.step()`, or of `scaler.step(opt)`."""
    return step.args[0].value if step.args else receiver(step)


def backward_passes(facts: Facts) -> list[cst.Call]:
    return [call for call in facts.methods["backward"] if facts.kind(receiver(call)) is Kind.TENSOR]


def is_gradient(facts: Facts, node: Any) -> bool:
    return isinstance(node, cst.Attribute) and node.attr.value == "grad" and facts.kind(node.value) is Kind.TENSOR


def clearing_statement(facts: Facts, gradient: Node) -> Node | None:
    """Return the statement if it is `w.grad.zero_()`, `w.grad = None` or the like, given its `w.grad`."""
    statement = facts.statement_of(gradient)
    call = facts.call_on(gradient)
    if call and facts.is_statement(call):
        fills_zeros = method_name(call) == "fill_" and literal(call.args[0].value) == 0
        return statement if fills_zeros or method_name(call) in ("zero_", "detach_") else None
    if isinstance(statement, cst.Assign) and any(target.target is gradient for target in statement.targets):
        return statement if dotted(statement.value) == "None" else None
    return None


def only_guards_clearing(facts: Facts, gradient: Node) -> bool:
    """Return whether this `w.grad` is in the test of `if w.grad is not None: w.grad.zero_()`."""
    guard = facts.statement_of(gradient)
    if not isinstance(guard, cst.If) or guard.orelse or isinstance(facts.parents[guard], cst.If):
        return False
    if not isinstance(guard.test, cst.Comparison) or guard.test.left is not gradient:
        return False
    cleared = {clearing_statement(facts, node) for node in walk(guard.body) if is_gradient(facts, node)}
    return all(node in cleared for node in walk(guard.body) if isinstance(node, cst.BaseSmallStatement))


class Events:
    """The events of one program, in `found`, and its stores, in `stores`."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # What the parameters of each optimizer come from. An optimizer is known by the call that makes it.
        self._parameters: dict[Node, frozenset[Node]] = {}
        for call in optimizer_constructions(facts):
            self._parameters[call] = frozenset().union(*(origins_in(facts.value(n)) for n in walk(call.args[0])))
        self.doubtful: set[Node] = set()  # the places where it is not certain which gradients are cleared
        self._steps = optimizer_steps(facts)
        gradients = [node for node in facts.nodes(cst.Attribute) if is_gradient(facts, node)]

        # Two optimizers that one variable can hold cannot be told apart, so they share a store. So do two tensors.
        self._merged: dict[Hashable, Hashable] = {}
        owners = [*map(stepped_by, self._steps), *map(receiver, facts.methods["zero_grad"])]
        for node in owners + [gradient.value for gradient in gradients]:
            if facts.kind(node) is Kind.OPTIMIZER or self._is_updated_by_hand(facts.value(node)):
                self._merge(facts.value(node).origins)

        self._known_by_name: set[Hashable] = set()  # the optimizers that only their variables' names tell apart
        self._known_by_name |= self._with_several_names()

        self.found = [Event(Action.READ, call, {self._store_of_optimizer(stepped_by(call))}) for call in self._steps]
        self.found += self._reads(gradients)
        self.stores = list(dict.fromkeys(store for event in self.found for store in event.stores))
        self.found += [Event(Action.ADD, call, set(self.stores)) for call in backward_passes(facts)]
        self.found += self._clearings(gradients)
        self._split_by_name()
        reads = [event for event in self.found if event.action in (Action.READ, Action.SET)]
        self.stores = list(dict.fromkeys(store for event in reads for store in event.stores))

    def _root(self, key: Hashable) -> Hashable:
        while key in self._merged:
            key = self._merged[key]
        return key

    def _merge(self, origins: frozenset[Node]) -> None:
        roots = list({self._root(origin) for origin in origins})
        self._merged.update(dict.fromkeys(roots[1:], roots[0] if roots else None))

    def _store_of_optimizer(self, node: Node) -> Hashable:
        origins = self._facts.value(node).origins if self._facts.kind(node) is Kind.OPTIMIZER else ()
        store = self._root(next(iter(origins))) if origins else None
        return text(node) if store is None or store in self._known_by_name else store

    def _with_several_names(self) -> set[Hashable]:
        """Return the stores that one function steps under two names, such as two results of `make_optimizer()`."""
        names = defaultdict(set)
        for step in self._steps:
            names[self._store_of_optimizer(stepped_by(step)), self._facts.scope_of(step)].add(text(stepped_by(step)))
        return {store for (store, _), found in names.items() if len(found) > 1}

    def _split_by_name(self) -> None:
        """Give a store of its own to each tensor that is cleared by its name, as in `w.grad.zero_()`."""
        facts = self._facts
        clearings = [event for event in self.found if event.action is Action.CLEAR]
        named = [
            event for event in clearings if is_gradient(facts, event.node) and not isinstance(event.anchor, cst.For)
        ]
        for read in self.found:
            if read.action is not Action.READ or not is_gradient(facts, read.node):
                continue
            near = [e for e in named if read.stores <= e.stores and facts.scope_of(e.node) is facts.scope_of(read.node)]
            others = [event for event in near if text(event.node) != text(read.node)]
            if not others:
                continue
            if len(others) == len(near):
                # A loop over `[w, b]` reads what `w.grad.zero_()` and `b.grad.zero_()` clear. Anything else is unsure.
                is_in_a_loop = Mark.BORROWED in facts.value(read.node.value).marks
                if not is_in_a_loop or not all(dotted(event.node) for event in near):
                    self.doubtful.add(read.node)
                continue
            own = (text(read.node), *read.stores)
            for event in self.found:
                if event.action in (Action.ADD, Action.CLEAR) and read.stores <= event.stores and event not in others:
                    event.stores.add(own)
            read.stores = {own}

    def _optimizers_of(self, origins: frozenset[Node]) -> set[Hashable]:
        """Return the stores of the optimizers that hold parameters from these origins."""
        return {self._root(call) for call, held in self._parameters.items() if held & origins}

    def _is_updated_by_hand(self, tensor: Value) -> bool:
        is_own_leaf = tensor.kind is Kind.TENSOR and Mark.LEAF in tensor.marks and tensor.name != "parameter"
        return is_own_leaf and bool(tensor.origins) and not self._optimizers_of(tensor.origins)

    def _store_of_tensors(self, value: Value, place: Node) -> Hashable:
        """Return the store that holds the gradients of a tensor, or of a list of tensors, at some place."""
        while value.parts:
            value = value.parts[0]
        if self._is_updated_by_hand(value):
            return self._root(next(iter(value.origins)))
        candidates = self._optimizers_of(value.origins)
        steps = [step for step in self._steps if self._store_of_optimizer(stepped_by(step)) in candidates]
        steps = steps or [step for step in self._steps if self._facts.scope_of(step) is self._facts.scope_of(place)]
        if not steps:
            return _ALL_PARAMETERS if value.name == "parameter" else _UNTRACED
        # The next step after this place is the one that these gradients are meant for.
        following = [step for step in steps if self._facts.order[step] > self._facts.order[place]]
        return self._store_of_optimizer(stepped_by(following[0] if following else steps[-1]))

    def _reads(self, gradients: list[cst.Attribute]) -> Iterator[Event]:
        facts = self._facts
        for node in gradients:
            if not clearing_statement(facts, node) and not only_guards_clearing(facts, node):
                is_assigned = isinstance(facts.parents[node], cst.AssignTarget)
                store = self._store_of_tensors(facts.value(node.value), node)
                if any(text(receiver(call)) == text(node.value) for call in facts.methods["retain_grad"]):
                    store = INTERMEDIATES
                anchor = facts.statement_of(node) if is_assigned else None
                yield Event(Action.SET if is_assigned else Action.READ, node, {store}, anchor)
        for call in facts.nodes(cst.Call):
            if facts.path(call.func) in CLIPPING and call.args:
                yield Event(Action.READ, call, {self._store_of_tensors(facts.value(call.args[0].value), call)})

    def _clearings(self, gradients: list[cst.Attribute]) -> Iterator[Event]:
        facts = self._facts
        by_hand: set[Hashable] = {
            store for store in self.stores if isinstance(store, cst.CSTNode) and store not in self._parameters
        }
        of_modules = set(self.stores) - by_hand - {INTERMEDIATES}
        # Nothing is known of the owners of these stores, so any call of zero_grad may be meant for them.
        cleared_by_name = {text(receiver(call)) for call in facts.methods["zero_grad"]}
        vague = {store for store in self.stores if isinstance(store, str) and store not in cleared_by_name}
        for call in facts.methods["zero_grad"]:
            owner = facts.value(receiver(call))
            if call in facts.callees or not (owner.is_unknown or owner.kind in (Kind.OPTIMIZER, Kind.MODULE)):
                continue
            if self._store_of_optimizer(receiver(call)) in self.stores or owner.kind is Kind.OPTIMIZER:
                stores = {self._store_of_optimizer(receiver(call))} if owner.origins or owner.is_unknown else of_modules
            else:
                stores = self._optimizers_of(origins_in(owner)) - self._known_by_name
                stores = stores or of_modules | self._owned_by(owner, by_hand)
                if len(self._optimizers_of(origins_in(owner))) > 1 and not dotted(receiver(call)):
                    self.doubtful.add(call)
            yield Event(Action.CLEAR, call, stores | vague, facts.statement_of(call))
        for node in gradients:
            if clearing_statement(facts, node):
                store = self._store_of_tensors(facts.value(node.value), node)
                stores = of_modules if store in (_ALL_PARAMETERS, _UNTRACED) else {store}
                others = vague - {_ALL_PARAMETERS} if store in by_hand else vague
                yield Event(Action.CLEAR, node, stores | others, self._end_of_clearing(node))
        # A new optimizer or tensor has no gradients yet.
        for origin in dict.fromkeys([*self._parameters, *self._merged, *by_hand]):
            if isinstance(origin, cst.CSTNode) and self._makes_a_new_one(origin):
                yield Event(Action.CLEAR, origin, {self._root(origin)}, facts.statement_of(origin))

    def _owned_by(self, module: Value, by_hand: set[Hashable]) -> set[Hashable]:
        """Return the stores of parameters that a module's own class has made with `nn.Parameter`."""
        inside = [store for store in by_hand if self._facts.enclosing(store, cst.ClassDef)]  # type: ignore[arg-type]
        return {*inside, *(self._root(origin) for origin in module.origins)}

    def _makes_a_new_one(self, origin: Any) -> bool:
        """Return whether an origin makes a tensor. `x.requires_grad = True` may also meet the same `x` again."""
        tensor = origin.value if isinstance(origin, cst.Attribute) else None
        if method_name(origin) == "requires_grad_":
            tensor = receiver(origin)
        loop = self._facts.loop_of(origin)
        if not isinstance(tensor, cst.Name) or loop is None:
            return True
        bindings = [use for use in self._facts.uses[tensor.value] if self._facts.is_binding(use)]
        return any(loop in self._facts.ancestors(binding) for binding in bindings)

    def _is_a_guard(self, branch: cst.If) -> bool:
        tested = getattr(branch.test, "left", None)
        return tested is not None and is_gradient(self._facts, tested) and only_guards_clearing(self._facts, tested)

    def _end_of_clearing(self, gradient: cst.Attribute) -> Node:
        """Return the statement that clears `p.grad`, or the loop over every `p` that holds that statement."""
        anchor = self._facts.statement_of(gradient)
        for outer in self._facts.ancestors(anchor):
            if isinstance(outer, cst.If) and self._is_a_guard(outer):
                anchor = outer
            elif isinstance(outer, cst.For):
                return outer if mentions(outer.target, dotted(gradient.value).partition(".")[0]) else anchor
            elif isinstance(outer, (cst.While, cst.FunctionDef)):
                break
        return anchor

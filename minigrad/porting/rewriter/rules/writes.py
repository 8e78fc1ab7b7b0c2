"""Rules for changing a tensor in place: `x.add_(y)`, `x[i] = v`, `x += y`, and any of those on `x.data`.

PyTorch records such a write on the tape. minigrad writes in place only where no gradient is involved, and otherwise
makes a new tensor. So each write becomes one of two things:

- `x.assign(new)`, if no gradient flows through the write. Every variable that holds `x` sees the change.
- `x = new`, if a gradient does. Only this variable changes, so a comment is left where another may hold the tensor.
"""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.syntax import (
    Expression,
    Node,
    dotted,
    mentions,
    method_name,
    only_index,
    receiver,
    text,
    walk,
)
from minigrad.porting.rewriter.values import Gradient, Kind, Mark, element_of, gradient_of

_CHANGE_THE_SHAPE = ("squeeze", "unsqueeze", "t", "transpose", "detach", "resize", "resize_as")
_GIVE_VIEWS = ("view", "reshape", "flatten", "t", "transpose", "permute", "squeeze", "unsqueeze", "diagonal", "narrow")
_OPERATORS = {cst.AddAssign: "+", cst.SubtractAssign: "-", cst.MultiplyAssign: "*", cst.DivideAssign: "/"}
_OPERATORS |= {cst.PowerAssign: "**", cst.ModuloAssign: "%", cst.FloorDivideAssign: "//", cst.MatrixMultiplyAssign: "@"}
_OPERATORS |= {cst.BitAndAssign: "&", cst.BitOrAssign: "|", cst.BitXorAssign: "^"}
# The new values that the methods with no out-of-place form write into `x`.
_NEW_VALUES = {"zero_": "mg.zeros_like(x)", "fill_": "mg.full_like(x, value)", "copy_": "value"}
_ONLY_THIS_VARIABLE = (
    "A write that is on the tape gives a new tensor, so only the variable {} changes. If another variable holds the "
    "same tensor and must change too, assign that one as well."
)


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_") and name != "requires_grad_"


def _detached_from(node: Any) -> Expression | None:
    """Return the `w` of `w.data` or `w.detach()`."""
    if isinstance(node, cst.Attribute) and node.attr.value == "data":
        return node.value
    return receiver(node) if method_name(node) == "detach" else None


def is_written_through(facts: Facts, node: Node) -> bool:
    """Return whether the program writes into this expression, or into a part of it."""
    parent = facts.parents[node]
    if isinstance(parent, cst.Subscript) and parent.value is node:
        return is_written_through(facts, parent)
    if isinstance(parent, cst.Arg):
        call = facts.parents[parent]
        return facts.path(getattr(call, "func", None)).startswith("torch.nn.init.") and call.args[0] is parent
    method = method_name(facts.call_on(node))
    return facts.is_written(node) or (is_in_place(method) and method[:-1] not in _CHANGE_THE_SHAPE)


def _is_off_the_tape(site: Site, target: Any) -> bool:
    """Return whether a write to this target of the source goes through `.data` or `.grad`, or is under `no_grad`."""
    while isinstance(target, cst.Subscript) or is_in_place(method_name(target)):
        target = target.value if isinstance(target, cst.Subscript) else receiver(target)
    is_gradient = isinstance(target, cst.Attribute) and target.attr.value == "grad"
    return bool(_detached_from(target)) or is_gradient or site.facts.is_without_gradients(site.original)


def _warn_if_shared(site: Site, target: Any) -> None:
    while isinstance(target, cst.Subscript) and site.kind(target.value) in (Kind.TENSOR, Kind.ARRAY):
        target = target.value
    if Mark.SHARED in site.value(target).marks and not _detached_from(target) and not method_name(target):
        site.warn(
            f"In PyTorch {site.quoted(target)} shares memory with another tensor or array, so this write changes both. "
            "Here detach(), numpy(), state_dict() and mg.tensor() make copies. If the other must change, write to it."
        )


def warn_of_numpy_writes(site: Site) -> None:
    """Warn of a call such as `np.add(a, 1, out=a)` or `a.fill(0)`, if the array shares its memory with a tensor."""
    call = site.original
    written = [arg.value for arg in call.args if dotted(arg.keyword) == "out"]
    if site.facts.path(call.func) in ("numpy.random.shuffle", "numpy.copyto", "numpy.put", "numpy.fill_diagonal"):
        written += [arg.value for arg in call.args[:1]]
    if method_name(call) in ("fill", "sort", "put"):
        written.append(receiver(call))
    for array in written:
        if site.kind(array) is Kind.ARRAY:
            _warn_if_shared(site, array)


def _warn_if_borrowed(site: Site, target: Expression) -> None:
    source = site.source_of(target)
    if isinstance(source, cst.Name) and (
        Mark.BORROWED in site.value(source).marks or _has_a_live_alias(site.facts, source)
    ):
        site.warn(_ONLY_THIS_VARIABLE.format(site.quoted(source)))


def _write_part(site: Site, target: cst.Subscript, value: Expression, gradient: Gradient) -> Node | None:
    """Return the statement for `target = value`, where the target is a part of a tensor. None means no change."""
    whole: Any = target.value
    index = list(target.slice)
    # `x[i][j]` is `x[i, j]` if `i` is a number.
    while isinstance(whole, cst.Subscript) and site.kind(whole.value) is Kind.TENSOR:
        if site.kind(only_index(whole)) is not Kind.NUMBER:
            break
        whole, index = whole.value, [*whole.slice, *index]
    changed = site.code("part.set(value)", part=cst.Subscript(site.code("x.at", x=whole), index), value=value)
    source = site.source_of(target)
    if site.facts.is_without_gradients(site.original):
        return None
    if _is_off_the_tape(site, source if source is not target else site.source_of(target.value)):
        return site.statement("x.assign(changed)", x=whole, changed=changed)
    if site.value(whole).gradient is Gradient.YES:
        gradient = Gradient.YES
    is_borrowed = Mark.BORROWED in site.value(whole).marks
    # Where the write is left as it is and does need a gradient, minigrad raises, and says what to write.
    if gradient is Gradient.NO or (gradient is Gradient.MAYBE and is_borrowed):
        return None
    if not dotted(whole) and not (isinstance(whole, cst.Subscript) and site.kind(whole.value) is not Kind.TENSOR):
        site.warn("A write cannot be put on the tape. Write x = x.at[index].set(value) for the whole tensor x.")
        return None
    _warn_if_borrowed(site, whole)
    site.explain("A write cannot be put on the tape, so x.at[index].set(value) makes a changed copy.")
    return site.statement("x = changed", x=whole, changed=changed)


def _is_part_of_a_tensor(site: Site, target: Any) -> bool:
    return isinstance(target, cst.Subscript) and site.kind(target.value) is Kind.TENSOR


def assignment(site: Site) -> Node:
    """Return the port of an assignment such as `x[i] = v`, `w.data = v` or `x += y`."""
    is_augmented = isinstance(site.node, cst.AugAssign)
    source = site.original.target if is_augmented else site.original.targets[0].target
    target = site.node.target if is_augmented else site.node.targets[0].target
    value = site.node.value
    gradient = site.value(value).gradient
    if is_augmented or (isinstance(source, cst.Subscript) and site.kind(source.value) in (Kind.TENSOR, Kind.ARRAY)):
        _warn_if_shared(site, source)
    if site.kind(source) is not Kind.TENSOR and not _is_part_of_a_tensor(site, source) and not _is_data(site, source):
        return site.node

    def new_value() -> Expression:
        operator = _OPERATORS.get(type(getattr(site.node, "operator", None)))  # type: ignore[arg-type]
        return site.code(f"old {operator} value", old=target, value=value) if operator else value

    if _is_data(site, source):
        if not is_augmented and Mark.LEAF in site.value(site.original.value).marks:
            site.warn(
                "In PyTorch these two tensors now share memory. This only copies. To tie them, assign the parameter."
            )
        site.explain("assign writes into a tensor with no gradient involved, as a write to .data does.")
        return site.statement("x.assign(new)", x=target, new=new_value())
    if _is_part_of_a_tensor(site, source):
        return _write_part(site, target, new_value(), gradient) or site.node
    own = site.value(source)
    if not is_augmented or not isinstance(source, cst.Name) or own.marks & (Mark.LEAF | Mark.OR_NUMBER):
        return site.node
    # On the result of an op, `x += y` means `x = x + y`, which the other holders of `x` would not see.
    is_borrowed = Mark.BORROWED in own.marks
    if is_borrowed and (max(gradient, own.gradient) is Gradient.NO or site.facts.is_without_gradients(source)):
        site.explain("assign writes in place, so that every variable that holds this tensor sees the change.")
        return site.statement("x.assign(new)", x=target, new=new_value())
    if (is_borrowed and not site.facts.is_read_later(source)) or _has_a_live_alias(site.facts, source):
        site.warn(_ONLY_THIS_VARIABLE.format(site.quoted(source)))
    return site.node


def _is_data(site: Site, node: Any) -> bool:
    return isinstance(node, cst.Attribute) and node.attr.value == "data" and site.kind(node.value) is Kind.TENSOR


def _has_a_live_alias(facts: Facts, name: cst.Name) -> bool:
    """Return whether another variable has been given this one's tensor, as by `identity = x`, and is read later."""
    aliases = [facts.definition_of(name)]
    for use in facts.uses_near(name):
        if facts.order[use] < facts.order[name]:
            is_rebound = facts.is_binding(use) and not isinstance(facts.parents[use], cst.AugAssign)
            aliases = aliases[:1] if is_rebound else [*aliases, facts.assigned_to(use) or name]
    others = [alias for alias in aliases if isinstance(alias, cst.Name) and alias.value != name.value]
    later = [use for other in others for use in facts.uses_near(other) if facts.order[use] > facts.order[name]]
    return any(facts.statement_of(use) is not facts.statement_of(name) and not facts.is_binding(use) for use in later)


def _out_of_place(site: Site, x: Expression) -> Expression:
    """Return the code for the values that an in-place method writes into `x`."""
    if site.name in _NEW_VALUES:
        value = site.node.args[0].value if site.node.args else None
        return site.code(_NEW_VALUES[site.name], x=x, value=value)
    call = site.node.with_changes(func=site.code("x.method", x=x).with_changes(attr=cst.Name(site.name[:-1])))
    plain = Site(site.program, site.original, call, site.path[:-1], is_method=True)
    if not calls.can_rewrite(plain) or site.name in ("bernoulli_", "normal_", "uniform_"):
        raise calls.no_counterpart(site.path, is_member=True)
    return calls.rewrite_call(plain)


def _detaches_each(site: Site) -> bool:
    """Port `for s in state: s.detach_()`, which cuts a recurrent net's tape. Return whether the site is in that."""
    loop = site.facts.loop_of(site.original)
    if not (isinstance(loop, cst.For) and dotted(loop.iter) and dotted(loop.target) == text(receiver(site.original))):
        return False
    if sum(isinstance(node, cst.BaseSmallStatement) for node in walk(loop)) > 1:
        return False
    template = f"state = tuple(each.detach() for {dotted(loop.target)} in state)"
    site.replace_statement(site.statement(template, state=loop.iter, each=loop.target))
    site.explain("detach() gives a new tensor, so the whole state is made anew.")
    site.program.unwrapped.add(loop)
    return True


def in_place_method(site: Site) -> Expression:
    """Return the port of a call such as `x.mul_(y)`."""
    if site.name == "detach_" and _detaches_each(site):
        return site.node
    source = receiver(site.original)
    x: Any = receiver(site.node)
    _warn_if_shared(site, source)
    if site.name in ("normal_", "uniform_"):
        return calls.rewrite_call(site)
    site.explain("There are no methods that end in _. assign writes in place, and any other op gives a new tensor.")
    follows_a_write = is_in_place(method_name(source)) and method_name(x) == "assign"
    if follows_a_write and not any(mentions(arg, dotted(receiver(x))) for arg in site.node.args):
        # A chain such as `x.mul_(a).add_(b)` needs only one write.
        return site.code("x.assign(new)", x=receiver(x), new=_out_of_place(site, x.args[0].value))

    is_temporary = not dotted(x) and not isinstance(x, cst.Subscript) and method_name(x) != "assign"
    if method_name(source) in _GIVE_VIEWS and site.is_statement:
        raise CannotPort(f"{site.quoted()} writes through a view. Compute the whole new tensor, and assign that.")
    if is_temporary:
        if is_in_place(method_name(source)) and site.is_statement:
            raise CannotPort(f"Write the chain {site.quoted()} as one expression, and assign that to the tensor.")
        if site.name in _NEW_VALUES and site.name != "copy_":
            return calls.rewrite_call(site)
        return _out_of_place(site, x)

    gradient = gradient_of(site.value(arg.value) for arg in site.node.args)
    if _is_part_of_a_tensor(site, source) and site.is_statement:
        new = _out_of_place(site, x)
        write = _write_part(site, x, new, gradient)
        return site.replace_statement(write or site.statement("part = new", part=x, new=new))

    own = site.value(source)
    is_plain = max(gradient, own.gradient) is Gradient.NO or Mark.LEAF in own.marks or _is_off_the_tape(site, source)
    may_be_plain = Mark.BORROWED in own.marks and max(gradient, own.gradient) is Gradient.MAYBE and site.is_statement
    if site.name[:-1] not in _CHANGE_THE_SHAPE and (is_plain or may_be_plain):
        if site.name in _NEW_VALUES:
            return calls.rewrite_call(site)
        return site.code("x.assign(new)", x=x, new=_out_of_place(site, x))

    new = _out_of_place(site, x)
    if site.is_statement:
        if not (
            isinstance(source, cst.Name) and site.facts.is_read_later(source) and site.name[:-1] in _CHANGE_THE_SHAPE
        ):
            _warn_if_borrowed(site, x)
        return site.replace_statement(site.statement("x = new", x=x, new=new))
    assigned = site.facts.assigned_to(site.original)
    is_dead = isinstance(source, cst.Name) and not site.facts.is_read_later(source)
    if is_dead or (assigned and text(assigned) == text(source)):
        return new
    if not site.facts.can_hoist(site.original):
        site.warn(f"This no longer changes {site.quoted(source)} itself. If it must, assign the result to it.")
        return new
    site.notes.before.append(site.statement("x = new", x=x, new=new))
    return x


@rule("torch.fill_diagonal", "")
def fill_diagonal(site: Site, input: Code, fill_value: Code) -> Expression:
    return site.code('mg.where(mg.eye(*x.shape, dtype="bool"), value, x)', x=input, value=fill_value)


@rule("torch.detach", "")
def detach(site: Site, input: Code) -> Expression | None:
    if is_written_through(site.facts, site.original) and (dotted(input) or isinstance(input, cst.Subscript)):
        return input
    _warn_if_kept(site, site.source_of(input))
    return None


def data_attribute(site: Site) -> Expression:
    """Return the port of `x.data`, for a tensor `x`."""
    x = site.node.value
    site.explain("There is no .data. detach() reads a tensor without the tape, and assign writes to it.")
    is_read_out = method_name(site.facts.call_on(site.original)) in ("item", "tolist", "numpy", "size")
    is_gradient = isinstance(site.original.value, cst.Attribute) and site.original.value.attr.value == "grad"
    _warn_if_kept(site, site.original.value)
    if is_written_through(site.facts, site.original) or is_read_out or is_gradient:
        return x
    return site.code("x.detach()", x=x)


def _warn_if_kept(site: Site, source: Expression) -> None:
    """Warn of `history.append(w.detach())`, whose entries in PyTorch all follow the parameter as it is trained."""
    node = site.original
    while method_name(site.facts.call_on(node)) in ("numpy", "cpu"):
        node = site.facts.call_on(node)
    holder = site.facts.parents[site.facts.parents[node]]
    is_appended = isinstance(site.facts.parents[node], cst.Arg) and method_name(holder) == "append"
    variable = site.facts.assigned_to(node)
    is_kept = isinstance(variable, cst.Name) and is_read_after_a_step(site.facts, variable)
    if Mark.LEAF in site.value(source).marks and (is_appended or is_kept):
        site.warn(
            f"In PyTorch this shares memory with {site.quoted(source)}, and so changes whenever that is updated. "
            "Here it is a copy. Read it again later if you need the later values."
        )


def is_read_after_a_step(facts: Facts, variable: cst.Name) -> bool:
    """Return whether a backward pass may run between this assignment of a variable and a read of it."""
    reads = [use for use in facts.uses[variable.value] if not facts.is_binding(use)]
    start, loop = facts.order[variable], facts.loop_of(variable)
    trainers = {facts.scope_of(call) for call in facts.methods["backward"]}
    training = [*facts.methods["backward"], *(call for call, called in facts.callees.items() if called & trainers)]
    for read in reads:
        if facts.scope_of(read) is not facts.scope_of(variable) or facts.order[read] < start:
            continue
        if loop and loop not in facts.ancestors(read):
            start = facts.order[loop]  # Later iterations of the loop run before the read.
        if any(start < facts.order[call] < facts.order[read] for call in training):
            return True
    return False


@rule("torch.requires_grad_", "requires_grad is an attribute to assign.")
def requires_grad(site: Site, input: Code, requires_grad: Code = None, mode: Code = None) -> Expression:
    flag = requires_grad or mode or site.code("True")
    if site.is_statement:
        return site.replace_statement(site.statement("x.requires_grad = flag", x=input, flag=flag))
    if dotted(input) or site.value(input).gradient is not Gradient.NO:
        if site.facts.can_hoist(site.original):
            x = input if dotted(input) else site.variable_for(input)[0]
            site.notes.before.append(site.statement("x.requires_grad = flag", x=x, flag=flag))
            return x
        site.warn(f"This makes a new leaf with the values of {site.quoted(input)}, which itself stays as it is.")
    x = receiver(input) if method_name(input) in ("detach", "copy") and not input.args else input
    return site.code("mg.tensor(x, requires_grad=flag)", x=x, flag=flag)


def index(site: Site) -> Node:
    """Return the port of one index in `x[index]`."""
    value = site.value(site.node.value)
    subscript = site.facts.parents[site.parent]
    is_nested = isinstance(site.node.value, cst.List) and element_of(value).kind in (Kind.LIST, Kind.TENSOR)
    if is_nested and only_index(subscript) and site.kind(subscript.value) is Kind.TENSOR:
        site.warn(
            "PyTorch reads a short list of lists as one index for each axis. For that, remove the outer brackets."
        )
    if value.kind is Kind.NUMBER:
        _warn_if_element_is_kept(site, subscript)
    if value.kind is Kind.TENSOR and Mark.BYTES in value.marks:
        site.explain("PyTorch reads an index of uint8 as a mask. minigrad would read it as positions.")
        return site.node.with_changes(value=site.code('mask.astype("bool")', mask=site.node.value))
    return site.node


def _is_collected(facts: Facts, node: Node) -> bool:
    """Return whether the expression goes into a container, as in `items.append(node)` or `items[key] = node`."""
    parent = facts.parents[node]
    if isinstance(parent, cst.Arg):
        return method_name(facts.parents[parent]) == "append"
    target: Any = facts.assigned_to(node)
    return isinstance(target, cst.Subscript) and facts.kind(target.value) not in (Kind.TENSOR, Kind.ARRAY)


def _warn_if_element_is_kept(site: Site, element: Any) -> None:
    """Warn of `history.append(w[0])`. In PyTorch even a single element is a view, which follows later writes."""
    facts, whole = site.facts, element.value
    if not (isinstance(whole, cst.Name) and site.kind(whole) is Kind.TENSOR and _is_collected(facts, element)):
        return
    is_written = any(is_written_through(facts, use) and not _is_assigned(facts, use) for use in facts.uses_near(whole))
    if is_written or Mark.LEAF in site.value(whole).marks:
        site.warn(
            f"In PyTorch this shares memory with `{whole.value}`, and so changes whenever that is written to. "
            "Here a single element is a copy, and keeps its value."
        )


def _is_assigned(facts: Facts, name: Node) -> bool:
    """Return whether this use of a variable gives it another tensor, which changes no memory."""
    return isinstance(facts.parents[name], (cst.AssignTarget, cst.AnnAssign))


def warn_if_a_collected_input_is_overwritten(site: Site) -> None:
    """Warn of `h = layer(h)` in a loop that collects each `h`, if some layer of the program has `inplace=True`."""
    facts, call = site.facts, site.original
    source = call.args[0].value if call.args else None
    if not (isinstance(source, cst.Name) and dotted(facts.assigned_to(call)) == source.value and facts.loop_of(call)):
        return
    is_any_layer = isinstance(call.func, (cst.Name, cst.Subscript)) and not site.value(call.func).definitions
    is_collected = is_any_layer and any(_is_collected(facts, use) for use in facts.uses_near(source))
    if is_collected and any(Mark.IN_PLACE in facts.value(each).marks for each in facts.nodes(cst.Call)):
        site.warn(
            f"In PyTorch a layer with inplace=True overwrites the `{source.value}` that was collected just before it. "
            "Here that keeps its values."
        )


def in_place_function(site: Site, result: Expression) -> Expression:
    """Finish the port of a call such as `F.relu(x, inplace=True)`, or of a layer that was made with `inplace=True`."""
    source = site.original.args[0].value if site.original.args else None
    if not dotted(source):
        return result
    if site.is_statement:
        return site.replace_statement(site.statement("x = result", x=source, result=result))
    facts = site.facts
    if not isinstance(source, cst.Name):
        return result
    is_rebound = dotted(facts.assigned_to(site.original)) == source.value
    # In `x + relu(x)`, the first `x` has been overwritten too by the time that it is added.
    beside = [use for use in facts.uses_near(source) if facts.statement_of(use) is facts.statement_of(source)]
    is_read_again = sum(not facts.is_binding(use) for use in beside) > 1 or (
        not is_rebound and facts.is_read_later(source)
    )
    if is_read_again or Mark.BORROWED in site.value(source).marks or _has_a_live_alias(facts, source):
        site.warn(
            f"In PyTorch this also overwrites `{source.value}`. Here other code that reads it gets the old values."
        )
    return result

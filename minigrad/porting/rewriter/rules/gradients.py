"""Rules for `backward`, `step`, `zero_grad`, `.grad`, clipping and `autograd.grad`.

`gradient_flow.py` has decided which variable holds the gradients at each of these places.
"""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter import gradient_events, partial_clearing
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.gradient_events import CLIPPING, Action
from minigrad.porting.rewriter.gradient_flow import GradientPlan, Variable
from minigrad.porting.rewriter.program import CannotPort, Program, Site
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.syntax import (
    Expression,
    Node,
    dotted,
    elements,
    literal,
    method_name,
    only_index,
    receiver,
    text,
)
from minigrad.porting.rewriter.values import Kind, Mark, element_of


def _plan(site: Site) -> GradientPlan:
    return site.program.study(GradientPlan)


def _variable(site: Site) -> Variable:
    """Return the variable that holds the gradients that this site reads."""
    return next(_plan(site).variables_of(site.original))


def _never_filled(site: Site) -> bool:
    return not _variable(site).expected[_plan(site).events[site.original]]


def add_statements(program: Program) -> None:
    """Ask for the statements that empty the variables of gradients, and for those that declare them global."""
    plan = program.study(GradientPlan)
    for node, warning in partial_clearing.doubts(program.facts):
        Site(program, node, node).warn(warning)
    for places, side in ((plan.starts, "before"), (plan.resets, "after")):
        for statement, variables in places.items():
            site = Site(program, statement, statement)
            for variable in variables:
                empty = "mg.GradientsParams()" if variable.is_edited else "mg.Gradients()"
                statements = getattr(site.notes, "before" if isinstance(statement, cst.Return) else side)
                statements.append(site.statement(f"{variable.name} = {empty}"))
                site.explain("Gradients add up from here on, so their sum starts as an empty map.")
    # A function that only reads a global variable needs no declaration. Clipping assigns to it.
    facts = program.facts
    events = [event for variable in plan.variables for event in variable.effects]
    writing = [
        e.node for e in events if e.action is not Action.READ or facts.path(getattr(e.node, "func", None)) in CLIPPING
    ]
    for function, variables in plan.global_names.items():
        if isinstance(function, cst.FunctionDef) and function in map(facts.scope_of, writing):
            site = Site(program, function, function)
            site.notes.first_inside.append(site.statement(f"global {', '.join(sorted(variables))}"))
            site.explain("The gradients pass between this function and other code, so their variable is global.")


def _retained(site: Site) -> list[Node]:
    """Return the tensors on which `retain_grad()` has been called just before this backward pass."""
    facts = site.facts
    kept: list[Node] = []
    for call in facts.methods["retain_grad"]:
        if _backward_after(site, call) is site.original:
            loop = facts.loop_of(call)
            if loop in (None, facts.loop_of(site.original)):
                kept.append(receiver(call))
            elif text(loop.target) == text(receiver(call)):
                kept.append(cst.StarredElement(loop.iter))
            else:
                each = site.code(f"[h for {text(loop.target)} in source]", h=receiver(call), source=loop.iter)
                kept.append(cst.StarredElement(each))
    return kept


def _backward_after(site: Site, call: Node) -> Any:
    """Return the backward pass that follows a call of `retain_grad`, if the tensor can be named there."""
    facts = site.facts
    later = [node for node in gradient_events.backward_passes(facts) if facts.order[node] > facts.order[call]]
    if not (later and facts.scope_of(later[0]) is facts.scope_of(call) and dotted(receiver(call))):
        return None
    loop = facts.loop_of(call)
    # A loop such as `for h in results: h.retain_grad()` can be written as a list.
    is_a_list = isinstance(loop, cst.For) and list(loop.body.body) in (
        [facts.statement_of(call)],
        [facts.parents[facts.statement_of(call)]],
    )
    return later[0] if is_a_list or loop in (None, facts.loop_of(later[0])) else None


@rule("torch.retain_grad", "backward(keep=...) asks for the gradient of an intermediate result.")
def retain_grad(site: Site, input: Code) -> Expression | None:
    return site.remove() if _backward_after(site, site.original) else None


@rule("torch.backward", "backward() returns the gradients, and does not add them to .grad.")
def backward(
    site: Site, input: Code, gradient: Code = None, retain_graph: Code = None, create_graph: Code = None
) -> Code:
    plan = _plan(site)
    if not site.is_statement or site.original not in plan.events:
        raise CannotPort("backward() returns the gradients. Keep them, and pass them on: opt.step(loss.backward()).")
    if site.facts.scope_of(site.original) in _closures(site):
        return site.remove()
    kept = _retained(site)
    call = site.code(
        "loss.backward(seed, keep=keep, retain_graph=retain, create_graph=create)",
        loss=input,
        seed=gradient,
        keep=site.code("[kept]", kept=kept) if kept else None,
        retain=retain_graph,
        create=create_graph,
    )
    variables = list(plan.variables_of(site.original))
    if not variables:
        site.warn("Nothing in this file reads these gradients. If other code does, keep them and pass them to it.")
        return call
    if len(variables) > 1:
        call = site.variable_for(call, "new_grads")[0]
    statements = []
    for variable in variables:
        if variable.adds(plan.events[site.original]):
            site.explain("Nothing has cleared the earlier gradients, so these are added to them.")
            statements.append(site.statement(f"{variable.name} += call", call=call))
        else:
            value = "mg.GradientsParams(call)" if variable.is_edited else "call"
            statements.append(site.statement(f"{variable.name} = {value}", call=call))
    return site.replace_statement(*statements)


def _closures(site: Site) -> set[Node]:
    """Return the functions that are passed to the `step` of an L-BFGS optimizer."""
    steps = [call for call in site.facts.methods["step"] if site.facts.value(receiver(call)).name == "LBFGS"]
    return {function for call in steps for arg in call.args for function in site.facts.value(arg.value).definitions}


@rule("opt.zero_grad model.zero_grad", "There is nothing to clear: backward() returns new gradients.")
def zero_grad(site: Site, owner: Code, set_to_none: Code = None) -> Expression:
    if literal(set_to_none) is False:
        site.warn("A parameter that the loss does not use has no gradient here, rather than zeros, so a step skips it.")
    if site.original in _plan(site).doubtful:
        site.warn("This was taken to clear the gradients of several optimizers. Check which ones each step should get.")
    return site.remove()


@rule("opt.step", "step takes the gradients that backward() has returned.")
def step(site: Site, optimizer: Code, closure: Code = None) -> Expression:
    if closure is not None:
        if site.value(optimizer).name != "LBFGS":
            raise CannotPort("Only LBFGS takes a closure. Compute the loss here, and call opt.step(loss.backward()).")
        return site.node
    if _never_filled(site):
        site.warn("No backward pass that was found leads to this step. Pass it the result of loss.backward().")
    call = site.code(f"opt.step({_variable(site).name})", opt=optimizer)
    line = site.facts.parents[site.parent]
    if len(site.facts.modules) > 1 and any(module.body[-1:] == (line,) for module in site.facts.modules):
        # `step` returns the new values, which a notebook would show at the end of a cell.
        return site.replace_statement(cst.Expr(call, cst.Semicolon()))
    return call


@rule("torch.amp.GradScaler torch.amp.autocast", "There is no half precision, so there is nothing to cast or to scale.")
def mixed_precision(site: Site, *args: Code, **kwargs: Code) -> Expression:
    if site.name == "GradScaler":
        return site.code("None")
    block = site.facts.statement_of(site.original)
    if not isinstance(block, cst.With) or len(block.items) > 1:
        raise CannotPort("There is no half precision. Leave autocast out.")
    if literal(kwargs.get("enabled")) is not False:
        site.warn("There is no half precision, so this block runs in float32. Its results may differ a little.")
    site.program.unwrapped.add(block)
    return site.node


@rule("scaler.scale scaler.step scaler.update scaler.unscale_", "With no half precision, there is nothing to scale.")
def scaler_method(site: Site, scaler: Code, argument: Code = None) -> Expression:
    if site.name == "step":
        return step(site, argument)
    return argument if site.name == "scale" else site.remove()


def gradient(site: Site) -> Expression:
    """Return the port of `w.grad`."""
    facts, w, parent = site.facts, site.node.value, site.parent
    if gradient_events.clearing_statement(facts, site.original):
        site.explain("There is nothing to clear: backward() returns new gradients.")
        return site.replace_statement()
    if gradient_events.only_guards_clearing(facts, site.original):
        site.program.replacements[facts.statement_of(site.original)] = []
        return site.node
    site.explain("A gradient is looked up in the map that backward() returns.")
    grads = _variable(site).name
    if site.original in _plan(site).doubtful:
        site.warn(
            f"{site.quoted()} was taken to be cleared along with the others. If it is meant to add up, sum it here."
        )
    if isinstance(parent, cst.Comparison) and dotted(parent.comparisons[0].comparator) == "None":
        is_absent = isinstance(parent.comparisons[0].operator, (cst.Is, cst.Equal))
        site.program.replacements[parent] = site.code(f"w {'not in' if is_absent else 'in'} {grads}", w=w)
        return site.node
    if facts.is_written(site.original):
        if isinstance(parent, cst.AugAssign) and not _variable(site).is_edited:
            operator = text(parent.operator).strip().removesuffix("=")
            template = f"{grads}[w].assign({grads}[w] {operator} value)"
            site.program.replacements[parent] = lambda new: [site.statement(template, w=w, value=new.value)]
        return site.code(f"{grads}[w]", w=w)
    _warn_if_zeroed_later(site)
    # The gradient of a tensor that has none is None in PyTorch, and a program may well print that.
    is_only_shown = isinstance(parent, cst.FormattedStringExpression) or site.is_statement
    is_only_shown = is_only_shown or dotted(getattr(facts.parents[parent], "func", None)) == "print"
    if _never_filled(site):
        if any(facts.order[call] < facts.order[site.original] for call in _zeroings(site)):
            return site.code("mg.zeros_like(w)", w=w)
        if not is_only_shown:
            site.warn("No backward pass that was found leads here, so this is None. Pass the gradients to this code.")
        return site.code(f"{grads}.get(w)", w=w)
    may_have_none = is_only_shown and site.value(w).marks & (Mark.LEAF | Mark.BORROWED) != Mark.LEAF
    return site.code(f"{grads}.get(w)" if may_have_none else f"{grads}[w]", w=w)


def _zeroings(site: Site) -> list[cst.Call]:
    """Return each call such as `w.grad.zero_()` or `w.grad.data.zero_()`, for the `w.grad` at this site."""
    zeroings = site.facts.methods["zero_"]
    return [call for call in zeroings if text(receiver(call)).removesuffix(".data") == text(site.original)]


def _warn_if_zeroed_later(site: Site) -> None:
    """Warn of `g = w.grad` or `history.append(w.grad)`, which in PyTorch a later `w.grad.zero_()` turns to zeros."""
    facts = site.facts
    zeroings = [call for call in _zeroings(site) if facts.order[call] > facts.order[site.original]]
    if not zeroings:
        return
    variable = facts.assigned_to(site.original)
    uses = facts.uses_near(variable) if isinstance(variable, cst.Name) else []
    is_read_after = any(facts.order[use] > facts.order[zeroings[0]] and not facts.is_binding(use) for use in uses)
    if is_read_after or method_name(facts.parents[site.parent]) == "append":
        site.warn("This keeps the gradient's values. In PyTorch it is the same tensor that zero_() clears later on.")


def _step_after_clipping(site: Site) -> cst.Call | None:
    """Return the step that follows this clipping, if its optimizer holds just the parameters that are clipped."""
    facts, plan = site.facts, _plan(site)
    steps = [node for node in gradient_events.optimizer_steps(facts) if facts.order[node] > facts.order[site.original]]
    if not steps or plan.events[steps[0]].stores != plan.events[site.original].stores:
        return None
    clipped = site.original.args[0].value
    origins = facts.value(gradient_events.stepped_by(steps[0])).origins
    held = [origin.args[0].value for origin in origins if isinstance(origin, cst.Call) and origin.args]

    def is_the_same(parameters: Expression) -> bool:
        if text(parameters) == text(clipped) or not method_name(parameters) == method_name(clipped) == "parameters":
            return text(parameters) == text(clipped)
        # The model may have another name here, as it has inside a function.
        models = [receiver(parameters), receiver(clipped)]
        first, second = (facts.value(model).origins for model in models)
        return all(isinstance(model, cst.Name) for model in models) and bool(first) and first == second

    return steps[0] if held and all(map(is_the_same, held)) else None


def _clips_nothing(site: Site) -> bool:
    """Remove a clipping that comes before the backward pass, which is a common slip. Return whether this is one."""
    if not _never_filled(site):
        return False
    site.warn(
        f"{site.quoted()} is left out, as there are no gradients yet for it to clip. It belongs after backward()."
    )
    site.remove()
    return True


def _clip_in_the_optimizer(site: Site, kind: str, limit: Code) -> bool:
    """Make the optimizer itself clip, if it is certain that this gives the same steps. Return whether that was done."""
    facts, plan = site.facts, _plan(site)
    step = _step_after_clipping(site)
    if step is None or not site.is_statement or not isinstance(literal(limit), (int, float)):
        return False
    stores = plan.events[step].stores
    reads = [node for node, event in plan.events.items() if event.stores == stores and method_name(node) != "backward"]
    origins = facts.value(gradient_events.stepped_by(step)).origins
    if len(reads) > 2 or facts.block_of(step) is not facts.block_of(site.original) or len(origins) > 1:
        return False
    (creation,) = origins
    optimizer = facts.assigned_to(creation)
    if not dotted(optimizer):
        return False
    clipping = site.statement(
        f"opt.with_grad_clipping(optim.GradientClippingConfig.{kind}(limit))", opt=optimizer, limit=limit
    )
    site.program.notes_on(facts.statement_of(creation)).after.append(clipping)
    site.explain("The optimizer is told once to clip the gradients of every step.")
    site.remove()
    return True


@rule("torch.nn.utils.clip_grad_norm_", "")
def clip_by_norm(
    site: Site, parameters: Code, max_norm: Code, norm_type: Code = None, error_if_nonfinite: Code = None
) -> Expression:
    if _clips_nothing(site):
        return site.node
    if norm_type and literal(norm_type) != 2:
        raise CannotPort("Only the L2 norm is built in. Compute this norm from the gradients, and scale them by hand.")
    if _clip_in_the_optimizer(site, "global_norm", max_norm):
        return site.node
    if not site.facts.can_hoist(site.original):
        raise CannotPort("Clip with opt.with_grad_clipping(optim.GradientClippingConfig.global_norm(limit)).")
    site.explain("The gradients are a value, so clipping them is arithmetic.")
    grads = _variable(site).name
    if site.kind(parameters) is Kind.TENSOR:
        parameters = site.code("[w]", w=parameters)
    elif method_name(parameters) == "parameters":
        parameters = receiver(parameters)
    scale = "(limit / (norm + 1e-6)).clip(max=1)"
    stores = {
        frozenset(event.stores)
        for event in _variable(site).expected
        if site.facts.scope_of(event.node) is site.facts.scope_of(site.original)
    }
    # The whole map can be scaled only if no other optimizer reads it.
    if _step_after_clipping(site) and len(stores) == 1:
        norm = site.variable_for(site.code(f"optim.global_norm({grads}, model)", model=parameters), "grad_norm")[0]
        scaling = site.statement(f"{grads} *= {scale}", limit=max_norm, norm=norm)
    else:
        own = site.code(f"mg.GradientsParams.from_grads({grads}, model)", model=parameters)
        own = site.variable_for(own, "to_clip")[0]
        norm = site.variable_for(site.code("optim.global_norm(own)", own=own), "grad_norm")[0]
        scaling = site.statement(f"{grads} = {grads} - own + own * {scale}", own=own, limit=max_norm, norm=norm)
    site.notes.before.append(scaling)
    return site.remove() if site.is_statement else norm


@rule("torch.nn.utils.clip_grad_value_", "")
def clip_by_value(site: Site, parameters: Code, clip_value: Code) -> Expression:
    if _clips_nothing(site) or _clip_in_the_optimizer(site, "value", clip_value):
        return site.node
    site.explain("The gradients are a value, so clipping them is arithmetic.")
    grads, g = _variable(site).name, site.program.free_name("g")
    if site.kind(parameters) is Kind.TENSOR:
        parameters = site.code("[w]", w=parameters)
    own = site.variable_for(site.code(f"mg.GradientsParams.from_grads({grads}, model)", model=parameters), "to_clip")[0]
    template = f"{grads} = {grads} - own + mg.tree.map(lambda {g}: {g}.clip(-limit, limit), own)"
    return site.replace_statement(site.statement(template, own=own, limit=clip_value))


def _single(site: Site, code: Code) -> Code:
    """Return the one tensor in an argument that may also be a list of tensors, or None if there may be several."""
    listed = elements(code)
    if listed:
        return listed[0] if len(listed) == 1 else None
    return None if site.kind(code) in (Kind.LIST, Kind.TUPLE) else code


@rule("torch.autograd.grad", "backward() returns the gradients, and keep= asks for those of intermediate results.")
def autograd_grad(
    site: Site,
    outputs: Code,
    inputs: Code,
    grad_outputs: Code = None,
    retain_graph: Code = None,
    create_graph: Code = None,
    only_inputs: Code = None,
    allow_unused: Code = None,
) -> Expression:
    y, x = _single(site, outputs), _single(site, inputs)
    seed = _single(site, grad_outputs)
    if y is None or (grad_outputs and seed is None):
        raise CannotPort(
            "backward() starts from one tensor. Add up each output times its seed, and start from the sum."
        )
    # PyTorch frees only the part of the tape that leads to the inputs, so the rest has to be kept for later passes.
    is_partial = Mark.LEAF not in (site.value(x) if x else element_of(site.value(inputs))).marks
    retain = "True" if is_partial and not create_graph else retain_graph
    holes = {"y": y, "seed": seed, "retain": retain, "create": create_graph, "x": x or inputs}
    keep = ("keep=[x], " if x else "keep=x, ") if is_partial else ""
    call = f"y.backward(seed, {keep}retain_graph=retain, create_graph=create)"
    if x is None:
        return site.code(f"tuple(map({call}.get, x))", **holes)
    if site.value(x).is_unknown:
        site.warn(
            f"{site.quoted(x)} was taken for one tensor. If it is a list, look up each of its tensors in the map."
        )
    lookup = f"{call}.get(x)" if allow_unused else f"{call}[x]"
    if literal(only_index(site.parent)) == 0:
        site.program.replacements[site.parent] = site.code(lookup, **holes)
        return site.node
    return site.code(f"({lookup},)", **holes)


@rule("torch.set_grad_enabled", "no_grad and enable_grad switch the tape for a block.")
def set_grad_enabled(site: Site, mode: Code) -> Expression:
    modes = [
        literal(arg.value)
        for call in site.facts.calls_of(site.path)
        if site.facts.is_statement(call)
        for arg in call.args
    ]
    if site.is_statement and all(given is True for given in modes):
        return site.remove()
    if not isinstance(site.parent, (cst.WithItem, cst.Decorator)):
        raise CannotPort("The tape is switched only for a block. Put the code that follows in `with mg.no_grad():`.")
    known = {True: "mg.enable_grad()", False: "mg.no_grad()"}
    return site.code(known.get(literal(mode), "mg.enable_grad() if mode else mg.no_grad()"), mode=mode)


@rule("torch.autograd.functional.jacobian torch.autograd.functional.hessian", "The transform takes the function alone.")
def jacobian(site: Site, func: Code, inputs: Code, *, vectorize: Code = None) -> Expression:
    if site.kind(inputs) is not Kind.TENSOR:
        raise CannotPort(f"Write mg.{site.name}(f)(x). For several inputs, give their positions as argnums=.")
    return site.code(f"mg.{site.name}(f)(x)", f=func, x=inputs)

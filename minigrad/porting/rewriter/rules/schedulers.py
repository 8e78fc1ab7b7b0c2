"""Rules for learning-rate schedulers.

PyTorch's scheduler holds its optimizer, and sets the rate each time that the program calls its `step()`. minigrad's
schedule is a function from a count to a rate. So the port has to find a count. It takes the first of these that fits:

| `scheduler.step()` is called | The port |
|---|---|
| after every step of the optimizer | `opt.lr = scheduler`, once, since the optimizer counts its own steps |
| once in each round of `for epoch in range(n)` | `opt.lr = scheduler(epoch + 1)` |
| in any other way | the scheduler is an iterator of rates, and each call is `opt.lr = next(scheduler)` |
"""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.gradient_events import optimizer_steps, stepped_by
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules.optimizers import has_group_rates, warn_if_groups_have_rates
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.syntax import (
    Expression,
    Node,
    dotted,
    literal,
    only_index,
    receiver,
    text,
    walk,
)
from minigrad.porting.rewriter.values import Kind

# For each scheduler: PyTorch's parameters after the optimizer, with the defaults that the template needs, and the
# template for the schedule. `lr` is the optimizer's rate.
_SCHEDULES = {
    "StepLR": ("step_size gamma", "step(lr, step_size, gamma)"),
    "MultiStepLR": ("milestones gamma", "multi_step(lr, milestones, gamma)"),
    "ExponentialLR": ("gamma", "exponential(lr, gamma)"),
    "CosineAnnealingLR": ("T_max eta_min", "cosine(lr, T_max, eta_min)"),
    "CosineAnnealingWarmRestarts": ("T_0 T_mult=1 eta_min", "cosine_restarts(lr, T_0, T_mult, eta_min)"),
    "LambdaLR": ("lr_lambda", "product(lr, lr_lambda)"),
    "LinearLR": (
        "start_factor=1/3 end_factor=1.0 total_iters=5",
        "linear(start_factor * lr, end_factor * lr, total_iters)",
    ),
    "ConstantLR": ("factor=1/3 total_iters=5", "sequence([factor * lr, lr], [total_iters])"),
    "OneCycleLR": (
        "max_lr total_steps epochs steps_per_epoch pct_start anneal_strategy cycle_momentum "
        "div_factor final_div_factor",
        "one_cycle(max_lr, total_steps, pct_start=pct_start, div_factor=div_factor, final_div_factor=final_div_factor)",
    ),
    "ReduceLROnPlateau": (
        "mode factor patience threshold threshold_mode cooldown min_lr",
        "reduce_on_plateau(lr, mode=mode, factor=factor, patience=patience, threshold=threshold, "
        "threshold_mode=threshold_mode, cooldown=cooldown, min_lr=min_lr)",
    ),
}
_START_AT_ANOTHER_RATE = ("LambdaLR", "LinearLR", "ConstantLR", "OneCycleLR")
_PLATEAU = "ReduceLROnPlateau"
PLATEAU_PATH = f"torch.optim.lr_scheduler.{_PLATEAU}"
_RATE_READERS = ("param_groups", "get_last_lr", "get_lr", "_last_lr")
_BY_THE_OPTIMIZER = "the optimizer counts"


def _optimizer_origins(facts: Facts, creation: Any) -> frozenset[Node]:
    return facts.value(creation.args[0].value).origins if creation.args else frozenset()


def _steps_of(facts: Facts, creation: Node) -> list[cst.Call]:
    return [call for call in facts.methods["step"] if creation in facts.value(receiver(call)).origins]


def _rivals(facts: Facts, creation: Node) -> list[cst.Call]:
    """Return the calls that make other schedulers for the same optimizer."""
    made = [call for call in facts.nodes(cst.Call) if facts.path(call.func).startswith("torch.optim.lr_scheduler.")]
    origins = _optimizer_origins(facts, creation)
    return [call for call in made if call is not creation and _optimizer_origins(facts, call) & origins]


def _epoch_loop(facts: Facts, creation: Node, step: Node) -> Any:
    """Return the `for epoch in range(...)` that follows the scheduler's creation and steps it once a round, or None."""
    loop = facts.parents.get(facts.block_of(step))
    if not isinstance(loop, cst.For) or not isinstance(loop.target, cst.Name):
        return None
    is_a_range = isinstance(loop.iter, cst.Call) and facts.path(loop.iter.func) == "builtins.range"
    skips = any(isinstance(node, cst.Continue) and facts.loop_of(node) is loop for node in walk(loop.body))
    rebinds = any(facts.is_binding(use) and loop.body in facts.ancestors(use) for use in facts.uses[loop.target.value])
    # The loop may also be the body of a function such as `train`, if the program calls that once.
    function = facts.parents.get(facts.block_of(loop))
    callers = [call for call, called in facts.callees.items() if function in called]
    starts = [loop, *callers] if len(callers) == 1 else [loop]
    is_next = any(facts.block_of(start) is facts.block_of(creation) for start in starts)
    return loop if is_a_range and is_next and not skips and not rebinds else None


def _count(facts: Facts, creation: Any) -> str:
    """Return the code for how often the scheduler has been stepped, at its `step()`. It is empty if there is none."""
    steps = _steps_of(facts, creation)
    if len(steps) != 1 or facts.value(receiver(steps[0])).origins != {creation} or steps[0].args:
        return ""
    origins = _optimizer_origins(facts, creation)
    updates = [call for call in optimizer_steps(facts) if facts.value(stepped_by(call)).origins & origins]
    if len(updates) == len(origins) == 1 and facts.value(stepped_by(updates[0])).origins == origins:
        is_paired = facts.block_of(updates[0]) is facts.block_of(steps[0])
        is_fresh = facts.block_of(next(iter(origins))) is facts.block_of(creation)
        if is_paired and is_fresh and facts.order[updates[0]] < facts.order[steps[0]]:
            # `opt.lr` has to stay a number if other code reads it.
            is_read = _rivals(facts, creation) or any(
                node.attr.value in _RATE_READERS for node in facts.nodes(cst.Attribute)
            )
            return "opt.step_count" if is_read or not facts.assigned_to(creation) else _BY_THE_OPTIMIZER
    loop = _epoch_loop(facts, creation, steps[0])
    bounds = [literal(arg.value) for arg in loop.iter.args] if loop else []
    if len(bounds) == 1 or (len(bounds) == 2 and bounds[0] in (0, 1)):
        return "epoch" if len(bounds) == 2 and bounds[0] == 1 else "epoch + 1"
    return ""


def _ends_in_time(facts: Facts, creation: Node, length: Code) -> bool:
    """Return whether the scheduler is certainly stepped at most `length` times."""
    steps = _steps_of(facts, creation)
    loop = _epoch_loop(facts, creation, steps[0]) if len(steps) == 1 else None
    if loop is None:
        return not steps
    bounds = [text(arg.value).replace(" ", "") for arg in loop.iter.args]
    limit = text(length).replace(" ", "")
    return bounds in ([limit], ["0", limit], ["1", f"{limit}+1"])


def _arguments(site: Site, args: tuple[Code, ...], kwargs: dict[str, Code]) -> dict[str, Code]:
    """Return the filling for each hole in the template of the site's schedule."""
    parameters = [parameter.partition("=") for parameter in _SCHEDULES[site.name][0].split()]
    holes: dict[str, Code] = {"optimizer": None} | {name: default or None for name, _, default in parameters}
    given = dict(zip(holes, args)) | {name: code for name, code in kwargs.items() if literal(code) != -1}
    if given.keys() - holes.keys() or len(args) > 7 or any(arg.star for arg in site.node.args):
        raise calls.no_counterpart(site.path)
    return holes | given


@rule(
    " ".join(f"torch.optim.lr_scheduler.{name}" for name in _SCHEDULES),
    "A schedule is a function from a count of steps or epochs to a learning rate.",
)
def scheduler(site: Site, *args: Code, **kwargs: Code) -> Expression:
    facts, holes = site.facts, _arguments(site, args, kwargs)
    variable = facts.assigned_to(site.original)
    optimizer = holes["optimizer"]
    if not dotted(optimizer) or (site.name in _START_AT_ANOTHER_RATE and not dotted(variable)):
        raise calls.no_counterpart(site.path)
    if any(facts.block_of(rival) is facts.block_of(site.original) for rival in _rivals(facts, site.original)):
        site.warn("This optimizer has another scheduler too. If both act, combine them with optim.schedules.product.")
    sets_the_rate = any(literal(only_index(target.target)) == "lr" for target in facts.nodes(cst.AssignTarget))
    if sets_the_rate:
        site.warn("A schedule does not see a rate that is set by hand. PyTorch's scheduler would go on from that rate.")
    if site.name == "CosineAnnealingLR" and not _ends_in_time(facts, site.original, site.source_of(holes["T_max"])):
        site.warn("After T_max steps this schedule stays at its last rate, where PyTorch's rises again.")
    if has_group_rates(facts) and any(holes.get(name) for name in ("eta_min", "min_lr", "max_lr")):
        site.warn(
            "A group's lr_scale multiplies the whole schedule, with its limit. In PyTorch the limit is not scaled."
        )
    if site.name == "OneCycleLR":
        if literal(holes["cycle_momentum"]) is not False:
            site.warn("PyTorch's OneCycleLR also moves the momentum between 0.95 and 0.85. Here it stays as it is.")
        if holes["anneal_strategy"] and literal(holes["anneal_strategy"]) != "cos":
            site.warn("one_cycle follows a cosine. For straight lines, join two optim.schedules.linear with sequence.")
        holes["total_steps"] = holes["total_steps"] or site.code("epochs * steps_per_epoch", **holes)
    schedule = site.code(f"optim.schedules.{_SCHEDULES[site.name][1]}", **holes, lr=site.code("opt.lr", opt=optimizer))
    if site.name == _PLATEAU:
        return schedule

    count = _count(facts, site.original)
    if count == _BY_THE_OPTIMIZER:
        first_rate = "scheduler"
    elif count or _is_given_its_count(facts, site.original):
        first_rate = "scheduler(0)" if site.name in _START_AT_ANOTHER_RATE else ""
    else:
        site.explain(
            "No variable counts this scheduler's steps, so it becomes an iterator that gives one rate after another."
        )
        first_rate = "next(scheduler)" if site.name in _START_AT_ANOTHER_RATE else ""
        schedule = site.code(
            "map(schedule, itertools.count(start))", schedule=schedule, start=None if first_rate else 1
        )
    if first_rate:
        site.notes.after.append(site.statement(f"opt.lr = {first_rate}", opt=optimizer, scheduler=variable))
    return schedule


def _is_given_its_count(facts: Facts, creation: Node) -> bool:
    """Return whether every step is of the old form `scheduler.step(epoch)`."""
    return all(step.args for step in _steps_of(facts, creation))


def _optimizer_of(site: Site, scheduler: Code) -> Expression:
    """Return the code for the scheduler's optimizer, by a name that is in reach at this site."""
    facts = site.facts
    creations: list[Any] = sorted(site.value(scheduler).origins, key=facts.order.__getitem__)
    if not creations or any(facts.path(call.func).rpartition(".")[2] not in _SCHEDULES for call in creations):
        raise calls.no_counterpart(f"scheduler.{site.name}", is_member=True)
    origins = _optimizer_origins(facts, creations[0])
    scope, given = facts.scope_of(site.original), creations[0].args[0].value
    if scope is facts.scope_of(given):
        return given
    for node in [*facts.nodes(cst.Name), *facts.nodes(cst.Attribute)]:
        is_in_reach = facts.scope_of(node) is scope and facts.kind(node) is Kind.OPTIMIZER and dotted(node)
        if is_in_reach and facts.value(node).origins & origins:
            return site.code(dotted(node))
    is_on_self = dotted(given).startswith("self.") and dotted(scheduler).startswith("self.")
    if is_on_self or facts.scope_of(given) is None:
        return given
    raise CannotPort("A schedule does not hold its optimizer. Pass that here too, and set opt.lr from the schedule.")


@rule(
    "scheduler.step", "The program sets the optimizer's rate from the schedule, unless the optimizer has that itself."
)
def step(site: Site, scheduler: Code, metrics: Code = None, epoch: Code = None) -> Expression:
    facts = site.facts
    optimizer = _optimizer_of(site, scheduler)
    creation = next(iter(site.value(scheduler).origins))
    count = _count(facts, creation)
    # The program may ask which kind it has, with `if isinstance(scheduler, ReduceLROnPlateau)`.
    test = getattr(facts.enclosing(site.original, cst.If), "test", None)
    is_tested = test and any(facts.path(node) == PLATEAU_PATH for node in walk(test))
    if site.value(scheduler).name == _PLATEAU or (metrics and is_tested):
        rate = "scheduler.step(given)"
    elif (metrics or epoch) and not site.value(scheduler).name:
        raise CannotPort("For reduce_on_plateau write opt.lr = scheduler.step(metric), and otherwise next(scheduler).")
    elif metrics or epoch:
        rate = "scheduler(given)"
    elif count == _BY_THE_OPTIMIZER:
        return site.remove()
    else:
        rate = f"scheduler({count})" if count else "next(scheduler)"
    if not site.is_statement:
        raise calls.no_counterpart("scheduler.step", is_member=True)
    loop = _epoch_loop(facts, creation, site.original)
    holes = {"opt": optimizer, "scheduler": scheduler, "given": metrics or epoch, "epoch": loop and loop.target}
    return site.replace_statement(site.statement(f"opt.lr = {rate}", **holes))


@rule("scheduler.get_last_lr scheduler.get_lr", "The learning rate is opt.lr.")
def last_rate(site: Site, scheduler: Code) -> Expression:
    optimizer = _optimizer_of(site, scheduler)
    warn_if_groups_have_rates(site)
    if site.name == "get_lr":
        site.warn("This is the present rate. At a step where the rate falls, PyTorch's get_lr() lowers it twice.")
    if literal(only_index(site.parent)) in (0, -1):
        site.program.replacements[site.parent] = site.code("opt.lr", opt=optimizer)
    return site.code("[opt.lr]", opt=optimizer)

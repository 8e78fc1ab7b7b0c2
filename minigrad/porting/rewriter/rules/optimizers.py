"""Rules for making an optimizer, for its parameter groups, and for reading and setting its learning rate."""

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
    argument,
    dotted,
    elements,
    entries,
    literal,
    only_index,
    text,
    walk,
)
from minigrad.porting.rewriter.values import Kind, element_of

# For each of PyTorch's optimizers: its default rate, and the arguments that follow the rate.
_OPTIMIZERS = {
    "SGD": ("1e-3", "momentum dampening weight_decay nesterov"),
    "Adam": ("1e-3", "betas eps weight_decay amsgrad"),
    "AdamW": ("1e-3", "betas eps weight_decay amsgrad"),
    "RMSprop": ("1e-2", "alpha eps weight_decay momentum centered"),
    "Adagrad": ("1e-2", "lr_decay weight_decay initial_accumulator_value eps"),
    "Adadelta": ("1.0", "rho eps weight_decay"),
    "Adamax": ("2e-3", "betas eps weight_decay"),
    "NAdam": ("2e-3", "betas eps weight_decay momentum_decay decoupled_weight_decay"),
    "RAdam": ("1e-3", "betas eps weight_decay decoupled_weight_decay"),
}


def _config(site: Site, options: dict[str, Code]) -> Expression:
    """Return the config that has the same update rule as the site's optimizer with these options."""
    options = {name: value for name, value in options.items() if name not in ("lr", "params")}
    for name in options.keys() - _OPTIMIZERS[site.name][1].split():
        raise CannotPort(f"minigrad's config for {site.name} has no {name}=. Leave it out, or use opt.add_group.")
    if "betas" in options:
        betas = options.pop("betas")
        pair = elements(betas) or [site.code("betas[i]", betas=betas, i=i) for i in (0, 1)]
        options = {"beta1": pair[0], "beta2": pair[1]} | options
    if site.name == "RMSprop":  # Its config has other defaults than PyTorch's.
        options = {"momentum": site.code("0.0"), "eps": site.code("1e-8")} | options
    args = [argument(value, "epsilon" if name == "eps" else name) for name, value in options.items()]
    return site.code(f"optim.{site.name.replace('prop', 'Prop')}Config(args)", args=args)


def _groups(site: Site, params: Code) -> list[dict[str, Code]] | None:
    """Return the options of each parameter group, or None if the optimizer is given just parameters."""
    if element_of(site.value(params)).kind is not Kind.DICT:
        return None
    is_written_here = not dotted(params)
    written = elements(params if is_written_here else site.facts.definition_of(params)) or []
    groups = [group for group in map(entries, written) if group]
    if not groups or len(groups) < len(written):
        raise CannotPort(
            "Pass all the parameters, and then set each group's options with opt.add_group(selector, ...)."
        )
    if is_written_here:
        return groups
    return [{key: site.code(f'groups[{i}]["{key}"]', groups=params) for key in group} for i, group in enumerate(groups)]


@rule(" ".join(f"torch.optim.{name}" for name in _OPTIMIZERS), "add_group gives some parameters a config or a rate.")
def optimizer(site: Site, *args: Code, **kwargs: Code) -> Expression | None:
    default_rate, later = _OPTIMIZERS[site.name]
    options = dict(zip(["params", "lr", *later.split()], args)) | kwargs
    groups = _groups(site, options.get("params"))
    if groups is None:
        return None
    if any(arg.star for arg in site.node.args):
        raise CannotPort(f"The arguments of {site.quoted()} are hidden by a star. Write them out, and port it again.")
    # A single group is the same as no groups, with its options given to the optimizer itself.
    if groups and len(groups) == 1:
        options, groups = options | groups[0], None
    rate = options.get("lr") or next((group["lr"] for group in groups or () if "lr" in group), site.code(default_rate))
    if groups:
        lists = [
            site.code("[w]" if site.kind(g["params"]) is Kind.TENSOR else "list(w)", w=g["params"]) for g in groups
        ]
        options["params"] = site.code("[lists]", lists=lists)
    rest = [argument(value, name) for name, value in (options | {"lr": rate}).items() if name != "params"]
    result = calls.without_a_rule(site, [argument(options["params"]), *rest])
    for position, group in enumerate(groups or ()):
        config = _config(site, options | group) if group.keys() - {"params", "lr"} else None
        own_rate = group.get("lr") or options.get("lr") or site.code(default_rate)
        scale = None if text(own_rate) == text(rate) else site.code("own / rate", own=own_rate, rate=rate)
        if config or scale:
            template = f'opt.add_group("{position}.*", config, lr_scale=scale)'
            result = site.code(template, opt=result, config=config, scale=scale)
    return result


@rule("torch.optim.LBFGS", "")
def lbfgs(site: Site, *args: Code, **kwargs: Code) -> Expression:
    site.warn("minigrad's LBFGS always searches along its line, so it takes other steps towards the same minimum.")
    kept = [arg for arg in site.node.args if dotted(arg.keyword) not in ("line_search_fn", "max_eval")]
    return calls.without_a_rule(site, kept)


def _rate_lookup(site: Site, group: Node) -> Any:
    """Return the `group["lr"]` that this expression for a parameter group stands in, or None."""
    parent = site.facts.parents[group]
    return parent if literal(only_index(parent)) == "lr" and parent.value is group else None


def has_group_rates(facts: Facts) -> bool:
    """Return whether some parameter group in the program has a rate of its own."""
    return any({"params", "lr"} <= (entries(node) or {}).keys() for node in facts.nodes(cst.Dict))


def warn_if_groups_have_rates(site: Site) -> None:
    """Leave a comment where the program reads or sets a rate, if some parameter group has a rate of its own."""
    if has_group_rates(site.facts):
        site.warn("opt.lr is one rate for all the groups. Each group multiplies it by its own lr_scale.")


def parameter_groups(site: Site) -> Expression:
    """Return the port of `opt.param_groups`, which programs use to read and set the learning rate."""
    parent = site.parent
    if isinstance(parent, cst.For) and isinstance(parent.target, cst.Name):
        uses = [node for node in walk(parent.body) if dotted(node) == parent.target.value]
    else:
        uses = [parent] if literal(only_index(parent)) in (0, -1) else [site.original]
    lookups = [_rate_lookup(site, use) for use in uses]
    has_break = isinstance(parent, cst.For) and any(isinstance(n, (cst.Break, cst.Continue)) for n in walk(parent.body))
    if not all(lookups) or has_break:
        raise calls.no_counterpart("opt.param_groups", is_member=True)
    warn_if_groups_have_rates(site)
    site.explain("The learning rate is opt.lr.")
    for lookup in lookups:
        site.program.replacements[lookup] = site.code("opt.lr", opt=site.node.value)
    if isinstance(parent, cst.For):
        site.program.unwrapped.add(parent)
    return site.node

"""Rules for `torch.save` and `torch.load`.

PyTorch pickles any object. minigrad writes safetensors files of two kinds, and never reads a pickle:

| PyTorch saves | minigrad writes | and reads |
|---|---|---|
| `model.state_dict()` | `model.save_weights(path)` | `model.load_weights(path)` |
| a dict of states and other values | `mg.save_checkpoint(path, ...)` | `mg.load_checkpoint(path, ...)` |
"""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules import writes
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.syntax import (
    Expression,
    dotted,
    entries,
    literal,
    method_name,
    only_index,
    receiver,
    text,
)
from minigrad.porting.rewriter.values import Kind

_HOW_TO_SAVE = (
    "minigrad saves no pickles. Use model.save_weights(path), mg.save_checkpoint(path, model=..., optimizer=..., "
    "extra=...), or np.save for a tensor."
)
_HOW_TO_LOAD = "Use model.load_weights(path), or mg.load_checkpoint(path, model=..., optimizer=...)."


def _owner_of_state(site: Site, code: Code) -> tuple[Kind, Code]:
    """Return the kind and the code of the `owner` in `owner.state_dict()`. For any other code, the owner is None."""
    if method_name(code) != "state_dict":
        return Kind.OTHER, None
    owner = receiver(code)
    if site.value(owner).is_unknown:
        return (Kind.OPTIMIZER if "opt" in text(owner).lower() else Kind.MODULE), owner
    return site.kind(owner), owner


def _dict_of(site: Site, items: dict[str, Code]) -> Expression:
    holes = {f"value{position}": value for position, value in enumerate(items.values())}
    return site.code("{" + ", ".join(f'"{key}": {hole}' for key, hole in zip(items, holes)) + "}", **holes)


@rule("torch.save", "minigrad saves weights and checkpoints as safetensors files, and never as pickles.")
def save(site: Site, obj: Code, f: Code) -> Expression:
    definition = site.facts.definition_of(obj)
    is_fresh = definition is obj or not writes.is_read_after_a_step(
        site.facts, site.facts.assigned_to(definition) or obj
    )
    kind, owner = _owner_of_state(site, definition)
    if kind is Kind.MODULE and is_fresh:
        return site.code("model.save_weights(path)", model=owner, path=f)
    if site.kind(obj) is Kind.MODULE:
        site.warn("Only the weights are saved. To load them, build the model and call model.load_weights(path).")
        return site.code("model.save_weights(path)", model=obj, path=f)
    items = entries(definition) if is_fresh else None
    if not items:
        raise CannotPort(_HOW_TO_SAVE)

    states: dict[Kind, dict[str, Code]] = {Kind.MODULE: {}, Kind.OPTIMIZER: {}}
    extra = {}
    for key, code in items.items():
        kind, owner = _owner_of_state(site, code)
        value = code if definition is obj else site.code(f'saved["{key}"]', saved=obj)
        if kind in states:
            states[kind][key] = owner
        elif owner or site.kind(code) in (Kind.MODULE, Kind.OPTIMIZER):
            site.warn(f"The entry '{key}' is left out, since a checkpoint holds only models, optimizers and JSON data.")
        else:
            extra[key] = site.code("x.tolist()", x=value) if site.kind(code) in (Kind.TENSOR, Kind.ARRAY) else value
    models, optimizers = states.values()
    if optimizers and (len(models), len(optimizers)) != (1, 1):
        site.warn("The optimizers are left out. Pass them as optimizer=, in a dict with the keys of their models.")
        optimizers = {}
    return site.code(
        "mg.save_checkpoint(path, model=model, optimizer=optimizer, extra=extra)",
        path=f,
        model=_dict_of(site, models) if len(models) > 1 else next(iter(models.values()), None),
        optimizer=next(iter(optimizers.values()), None),
        extra=_dict_of(site, extra) if extra else None,
    )


def _restorations(site: Site, load: Any) -> list[cst.Call]:
    """Return the calls of `load_state_dict` that are given what this `torch.load` has read, or a part of that."""
    calls = [call for call in site.facts.methods["load_state_dict"] if call.args]
    return [call for call in calls if load in site.facts.value(call.args[0].value).origins]


@rule("torch.load", "minigrad reads safetensors files, and never pickles.")
def load(site: Site, f: Code, map_location: Code = None, *, weights_only: Code = None) -> Expression:
    restorations = _restorations(site, site.original)
    if not site.facts.calls_of("torch.save"):
        site.warn(
            "This file must be in the safetensors format. To convert one of PyTorch's, load it there and write its "
            "state_dict with safetensors.torch.save_file."
        )
    if not restorations:
        raise CannotPort(f"minigrad reads no pickles. {_HOW_TO_LOAD}")
    if any(only_index(call.args[0].value) for call in restorations):
        return site.code("mg.load_checkpoint(path, random_state=False)", path=f)
    return site.code("mg.read_weights(path)", path=f)


@rule("model.load_state_dict opt.load_state_dict", "A file is loaded straight into the model or the optimizer.")
def load_state_dict(site: Site, owner: Code, state_dict: Code, strict: Code = None) -> Expression | None:
    facts, source = site.facts, site.source_of(state_dict)
    if site.kind(state_dict) is not Kind.LOADED:
        return site.node if site.path.startswith("opt.") else None
    if not only_index(source):
        if not isinstance(source, cst.Call):
            return site.node
        return site.code(
            "model.load_weights(path, strict=strict)", model=owner, path=state_dict.args[0].value, strict=strict
        )

    load: Any = next(iter(site.value(state_dict).origins))
    if facts.scope_of(load) is not facts.scope_of(site.original) or not load.args:
        raise CannotPort(f"The states are not among what mg.load_checkpoint returns. {_HOW_TO_LOAD}")
    others = [receiver(call) for call in _restorations(site, load)]
    models = [node for node in others if facts.kind(node) is not Kind.OPTIMIZER and "opt" not in text(node).lower()]
    path = load.args[0].value
    if site.path.startswith("opt."):
        if len(models) != 1:
            raise CannotPort(f"An optimizer is loaded together with its model. {_HOW_TO_LOAD}")
        template = "mg.load_checkpoint(path, model=model, optimizer=opt, random_state=False)"
        return site.code(template, path=path, model=models[0], opt=owner)
    if _saves_several_models(site):
        model = _dict_of(site, {literal(only_index(source)): owner})
        return site.code("mg.load_checkpoint(path, model=model, random_state=False)", path=path, model=model)
    return site.code("model.load_weights(path, strict=strict)", model=owner, path=path, strict=strict)


def _saves_several_models(site: Site) -> bool:
    saved = [site.facts.definition_of(call.args[0].value) for call in site.facts.calls_of("torch.save") if call.args]
    kinds = [[_owner_of_state(site, code)[0] for code in (entries(node) or {}).values()] for node in saved]
    return any(found.count(Kind.MODULE) > 1 for found in kinds)


@rule("model.state_dict", "")
def state_dict(site: Site, model: Code) -> None:
    variable = site.facts.assigned_to(site.original)
    is_kept = isinstance(variable, cst.Name) and writes.is_read_after_a_step(site.facts, variable)
    if is_kept or "." in dotted(variable):
        site.warn(
            "Here state_dict() is a copy of the weights as they are now. In PyTorch it shares their memory, so it goes "
            "on changing as the model trains."
        )

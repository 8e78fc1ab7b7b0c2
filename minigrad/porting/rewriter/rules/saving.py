"""Rules for `torch.save` and `torch.load`.

PyTorch pickles any object. minigrad writes safetensors files of two kinds, and never reads a pickle:

| PyTorch saves | minigrad writes | and reads |
|---|---|---|
| `model.state_dict()` | `model.save_weights(path)` | `model.load_weights(path)` |
| a dict of states and other values | `mg.save_checkpoint(path, ...)` | `mg.load_checkpoint(path, ...)` |
"""

from __future__ import annotations

import json
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.program import CannotPort, Program, Site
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
from minigrad.porting.rewriter.values import Kind, origins_in

_HOW_TO_SAVE = (
    "minigrad saves no pickles. Use model.save_weights(path), mg.save_checkpoint(path, model=..., optimizer=..., "
    "extra=...), or np.save for a tensor."
)
_HOW_TO_LOAD = "Use model.load_weights(path), or mg.load_checkpoint(path, model=..., optimizer=...)."


def _owner_of_state(site: Site, code: Code) -> tuple[Kind, Code]:
    """Return the kind and the code of the `owner` in `owner.state_dict()`. For any other code, the owner is None."""
    if method_name(code) != "state_dict":
        return Kind.OTHER, None
    return _kind_of_owner(site, receiver(code)), receiver(code)


def _kind_of_owner(site: Site, owner: Code) -> Kind:
    """Return the kind of something that has a `state_dict`. If that is not known, its name decides."""
    if not site.value(owner).is_unknown:
        return site.kind(owner)
    name = text(owner).lower()
    return Kind.OPTIMIZER if "opt" in name else Kind.SCHEDULER if "sched" in name else Kind.MODULE


def _dict_of(site: Site, items: dict[str, Code]) -> Expression:
    holes = {f"value{position}": value for position, value in enumerate(items.values())}
    return site.code("{" + ", ".join(f"{json.dumps(key)}: {hole}" for key, hole in zip(items, holes)) + "}", **holes)


def _saved_dicts(program: Program) -> list[Any]:
    """Return the dicts that are written out in the program, and that reach `torch.save`."""
    facts = program.facts
    saved = [facts.value(call.args[0].value) for call in facts.calls_of("torch.save") if call.args]
    found = {origin for value in saved if value.kind is Kind.DICT for origin in value.origins if entries(origin)}
    return sorted(found, key=facts.order.__getitem__)


def _states_in(site: Site, saved: Code, kind: Kind) -> dict[str, Code]:
    """Return the models or the optimizers whose states a dict holds, by their keys."""
    owners = {key: _owner_of_state(site, code) for key, code in (entries(saved) or {}).items()}
    # A copy of a model's weights is saved as the model would be.
    copies = [key for key, code in (entries(saved) or {}).items() if site.value(code).name == "state_dict"]
    owners |= {key: (Kind.MODULE, saved) for key in copies if owners[key][1] is None}
    return {key: owner for key, (its_kind, owner) in owners.items() if owner and its_kind is kind}


def _model_key(site: Site, saved: Code, optimizer: Code) -> str:
    """Return the key in a saved dict of the model that this optimizer trains, or an empty string."""
    creations: list[Any] = list(site.value(optimizer).origins) if site.kind(optimizer) is Kind.OPTIMIZER else []
    trained = {origin for call in creations for arg in call.args[:1] for origin in origins_in(site.value(arg.value))}
    keys = [key for key, model in _states_in(site, saved, Kind.MODULE).items() if site.value(model).origins & trained]
    return keys[0] if len(keys) == 1 else ""


@rule("torch.save", "minigrad saves weights and checkpoints as safetensors files, and never as pickles.")
def save(site: Site, obj: Code, f: Code) -> Expression:
    kind, owner = _owner_of_state(site, obj)
    value = site.value(obj)
    if kind is Kind.MODULE:
        return site.code("model.save_weights(path)", model=owner, path=f)
    if value.kind is Kind.MODULE:
        site.warn("Only the weights are saved. To load them, build the model and call model.load_weights(path).")
        return site.code("model.save_weights(path)", model=obj, path=f)
    if value.name == "state_dict":
        return site.code("mg.save_checkpoint(path, model=weights)", weights=obj, path=f)
    dicts = [saved for saved in site.program.study(_saved_dicts) if saved in value.origins]
    if len({tuple(entries(saved) or ()) for saved in dicts}) != 1:
        raise CannotPort(_HOW_TO_SAVE)

    # `state_dict` below has left each model and optimizer itself in the dict.
    written: Any = entries(dicts[0])
    items = entries(obj) or {key: site.code(f"saved[{json.dumps(key)}]", saved=obj) for key in written}
    models = {key: items[key] for key in _states_in(site, dicts[0], Kind.MODULE)}
    optimizers = _states_in(site, dicts[0], Kind.OPTIMIZER)
    extra = {}
    for key, code in written.items():
        if key in models or key in optimizers:
            continue
        if method_name(code) == "state_dict" or site.kind(code) in (Kind.MODULE, Kind.OPTIMIZER):
            site.warn(f"The entry '{key}' is left out, since a checkpoint holds only states and JSON data.")
        else:
            is_array = site.kind(code) in (Kind.TENSOR, Kind.ARRAY)
            extra[key] = site.code("mg.asarray(x).tolist()", x=items[key]) if is_array else items[key]
    if len(optimizers) > 1:
        paired = {_model_key(site, dicts[0], optimizer): items[key] for key, optimizer in optimizers.items()}
        if "" in paired or len(paired) < len(optimizers):
            site.warn("The optimizers are left out. Pass them as optimizer=, in a dict with the keys of their models.")
            paired = {}
    else:
        paired = {key: items[key] for key in optimizers}
    return site.code(
        "mg.save_checkpoint(path, model=model, optimizer=optimizer, extra=extra)",
        path=f,
        model=_one_or_all(site, models),
        optimizer=_one_or_all(site, paired),
        extra=_dict_of(site, extra) if extra else None,
    )


def _one_or_all(site: Site, items: dict[str, Code]) -> Code:
    return _dict_of(site, items) if len(items) > 1 else next(iter(items.values()), None)


def _restorations(site: Site, load: Any) -> list[cst.Call]:
    """Return the calls of `load_state_dict` that are given what this `torch.load` has read, or a part of that."""
    calls = [call for call in site.facts.methods["load_state_dict"] if call.args]
    return [call for call in calls if load in site.facts.value(call.args[0].value).origins]


def _is_passed_on(site: Site, load: Any) -> bool:
    """Return whether a checkpoint is restored where the path that it was read from is out of reach."""
    scopes = {site.facts.scope_of(node) for node in [load, *_restorations(site, load)]}
    return len(scopes) > 1 or any(len(site.value(call.args[0].value).origins) > 1 for call in _restorations(site, load))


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
    if not any(only_index(call.args[0].value) for call in restorations):
        return site.code("mg.read_weights(path)", path=f)
    if _is_passed_on(site, site.original):
        return site.code('{**(mg.load_checkpoint(path, random_state=False) or {}), "file": path}', path=f)
    return site.code("mg.load_checkpoint(path, random_state=False)", path=f)


@rule("model.load_state_dict opt.load_state_dict", "A file is loaded straight into the model or the optimizer.")
def load_state_dict(site: Site, owner: Code, state_dict: Code, strict: Code = None) -> Expression | None:
    source = site.source_of(state_dict)
    is_optimizer = site.path.startswith("opt.")
    if site.kind(state_dict) is not Kind.LOADED:
        return site.node if is_optimizer else None
    load: Any = next(iter(site.value(state_dict).origins))
    if source is load and not is_optimizer:
        return site.code(
            "model.load_weights(path, strict=strict)", model=owner, path=state_dict.args[0].value, strict=strict
        )
    key = literal(only_index(source))
    if not isinstance(key, str):
        return site.node
    path = site.code('saved["file"]', saved=state_dict.value) if _is_passed_on(site, load) else load.args[0].value
    dicts = [saved for saved in site.program.study(_saved_dicts) if key in (entries(saved) or ())]
    has_several_models = bool(dicts) and len(_states_in(site, dicts[0], Kind.MODULE)) > 1
    if not is_optimizer and not has_several_models:
        return site.code("model.load_weights(path, strict=strict)", model=owner, path=path, strict=strict)
    template = "mg.load_checkpoint(path, model=model, optimizer=opt, random_state=False)"
    if not is_optimizer:
        return site.code(template, path=path, model=_dict_of(site, {key: owner}), opt=None)

    # An optimizer's state is stored by the paths in its model, so the two are loaded together.
    siblings = [call for call in _restorations(site, load) if site.facts.scope_of(call) is site.facts.scope_of(source)]
    models = {literal(only_index(call.args[0].value)): receiver(call) for call in siblings}
    models = {name: model for name, model in models.items() if _kind_of_owner(site, model) is Kind.MODULE}
    optimizers = _states_in(site, dicts[0], Kind.OPTIMIZER) if dicts else {}
    if len(optimizers) > 1:
        name = _model_key(site, dicts[0], optimizers.get(key))
        models, owner = {name: models[name]} if name in models else {}, _dict_of(site, {name: owner})
    if not models:
        raise CannotPort(f"An optimizer is loaded together with its model. {_HOW_TO_LOAD}")
    model = _dict_of(site, models) if has_several_models else _one_or_all(site, models)
    return site.code(template, path=path, model=model, opt=owner)


@rule("model.state_dict opt.state_dict", "")
def state_dict(site: Site, owner: Code) -> Code:
    if site.facts.parents[site.parent] in site.program.study(_saved_dicts):
        site.explain("A checkpoint is saved from the models and optimizers themselves.")
        return owner
    variable = site.facts.assigned_to(site.original)
    is_kept = isinstance(variable, cst.Name) and writes.is_read_after_a_step(site.facts, variable)
    if is_kept or "." in dotted(variable):
        site.warn(
            "Here state_dict() is a copy of the values as they are now. In PyTorch it shares their memory, so it goes "
            "on changing as the model trains."
        )
    return site.node

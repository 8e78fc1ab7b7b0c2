"""Rewriting one node of the program, whose children are done: this file decides which rule it needs."""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting import advice
from minigrad.porting.rewriter import calls, gradient_events, imports, methods, names, table_rules
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules import (
    creation,
    custom_functions,
    gradients,
    loaders,
    modules,
    optimizers,
    reductions,
    saving,
    schedulers,
    shapes,
    writes,
)
from minigrad.porting.rewriter.signatures import keyword_of
from minigrad.porting.rewriter.syntax import Expression, dotted, literal, method_name, receiver
from minigrad.porting.rewriter.values import Kind, Mark

# Importing these files registers their rules.
_REGISTERED = (reductions, saving)
_SWITCH = "minigrad has no such switch, and needs none."


def rewrite(site: Site) -> Any:
    """Return the port of the site's node. If there is none, leave a comment and return the node as it is."""
    rewriter = _BY_TYPE.get(type(site.node))
    try:
        return rewriter(site) if rewriter else site.node
    except CannotPort as problem:
        site.warn(str(problem))
    # The name is still spelled as minigrad's, so that running this line gives an error with the hint.
    function = getattr(site.original, "func", site.original)
    if not site.program.imports.is_spelled_out(function):
        return site.node
    spelled = site.program.imports.respell(function, names.in_minigrad(site.facts.path(function)))
    return site.node.with_changes(func=spelled) if isinstance(site.node, cst.Call) else spelled


def _call(site: Site) -> Expression:
    function = site.facts.value(site.original.func)
    if names.is_pytorch(site.facts.path(site.original.func)):
        site.path = function.name
        result = calls.rewrite_call(site)
        variable = dotted(site.original.func)
        is_a_parameter = any(
            isinstance(site.facts.parents[use], cst.Param) for use in site.facts.uses.get(variable, ())
        )
        if is_a_parameter and dotted(getattr(result, "func", None)) != variable:
            site.warn(
                f"This was ported as a call of `{site.path}`, the only function that `{variable}` is seen to hold."
            )
        is_in_place = any(keyword_of(arg) == "inplace" and literal(arg.value) is not False for arg in site.node.args)
        return writes.in_place_function(site, result) if is_in_place and ".functional." in site.path else result
    if function.kind is Kind.MODULE or function.is_unknown:
        writes.warn_if_a_collected_input_is_overwritten(site)
    if function.kind is Kind.MODULE:
        return site.node if function.definitions else modules.layer_call(site)
    writes.warn_of_numpy_writes(site)
    if function.name == "builtins.next":
        return loaders.next_batch(site)
    if (
        function.name == "builtins.isinstance"
        and site.facts.path(site.original.args[-1].value) == "torch.optim.Optimizer"
    ):
        return site.code('hasattr(x, "step")', x=site.node.args[0].value)
    return _method_call(site) if method_name(site.original) else site.node


def _method_call(site: Site) -> Expression:
    name, kind = method_name(site.original), site.kind(receiver(site.original))
    if kind is Kind.SHAPE and name == "numel":
        return site.code("int(mg.tensor(shape).prod())", shape=receiver(site.node))
    if name == "manual_seed" and site.value(receiver(site.original)).name == "Generator":
        site.explain("There is one generator, which mg.seed seeds.")
        return site.code("mg.seed(seed)", seed=list(site.node.args))
    owner = methods.owner_of(site)
    if not owner or name == "__init__":
        return site.node
    site.path, site.is_method = f"{owner}.{name}", True
    if owner == "torch" and writes.is_in_place(name):
        return writes.in_place_method(site)
    return calls.rewrite_call(site)


def _reference(site: Site) -> Expression:
    """Return the port of one of PyTorch's names that is not being called, such as a base class or a dtype."""
    facts, path = site.facts, site.facts.path(site.original)
    name = path.rpartition(".")[2]
    if path in table_rules.rules() and not table_rules.rules()[path].is_call:
        if "16" in name or name == "half":
            site.warn(str(table_rules.rules()[path].hint))
        return table_rules.apply(site, path, [])
    is_annotation = facts.enclosing(site.original, cst.Annotation) is not None
    is_tested_for = facts.path(getattr(facts.enclosing(site.original, cst.Call), "func", None)) == "builtins.isinstance"
    if name in creation.TENSOR_CLASSES or path in ("torch.Tensor", "torch.autograd.Variable"):
        # A class such as FloatTensor is also a dtype. The calls of a variable that holds one are rewritten themselves.
        is_dtype = not (is_annotation or is_tested_for or name == "Variable")
        is_dtype = is_dtype and (name != "Tensor" or method_name(facts.enclosing(site.original, cst.Call)) == "type")
        ours = creation.TENSOR_CLASSES.get(name, "float32") if is_dtype else "Tensor"
        return site.program.imports.respell(site.original, f"minigrad.{ours}")
    if path == "torch.device":
        return site.code("(str, mg.Device)" if is_tested_for else "mg.Device")
    if path == "torch.utils.data.IterableDataset" or (is_annotation and not names.counterpart(path)):
        return site.code("object")
    if path == schedulers.PLATEAU_PATH and is_tested_for:
        return site.code("optim.schedules.reduce_on_plateau")
    if path == "torch.optim.Optimizer" and is_tested_for:
        return site.node
    if path == "torch.autograd.Function" and custom_functions.is_convertible(facts, facts.statement_of(site.original)):
        return site.node
    if path.startswith("torch.backends.") and facts.is_written(site.original):
        site.explain(_SWITCH)
        return site.replace_statement()
    if not names.counterpart(path):
        raise calls.no_counterpart(path)
    is_kept = facts.assigned_to(site.original) is not None
    if path in calls.RULES and name.islower() and not is_kept and not is_annotation and "softmax" not in name:
        site.warn(f"`{path}` is passed on without being called here. Check that mg.{name} means the same for its use.")
    return site.program.imports.respell(site.original, names.counterpart(path))


def _name(site: Site) -> Expression:
    facts, parent = site.facts, site.parent
    if not names.is_pytorch(facts.path(site.original)) or not site.program.imports.is_spelled_out(site.original):
        return site.node
    is_only_a_part = isinstance(parent, cst.Attribute) or getattr(parent, "func", None) is site.original
    return site.node if is_only_a_part else _reference(site)


def _attribute(site: Site) -> Expression:
    facts, name = site.facts, site.original.attr.value
    owner = facts.value(site.original.value)
    if owner.kind is Kind.IMPORTED:
        return _name(site)
    if owner.kind is Kind.CLASS and name == "apply":
        is_converted = all(custom_functions.is_convertible(facts, definition) for definition in owner.definitions)
        return site.node.value if is_converted else site.node
    if getattr(site.parent, "func", None) is site.original:
        return site.node
    if gradient_events.is_gradient(facts, site.original):
        return gradients.gradient(site)
    if name == "_modules" and not facts.defines(name):
        if writes.is_written_through(facts, site.original):
            raise CannotPort("A module has no _modules. Set a layer with setattr(module, name, layer).")
        site.explain("A module's layers are its named_children().")
        return site.code("dict(module.named_children())", module=site.node.value)
    if name == "param_groups" and not owner.definitions:
        return optimizers.parameter_groups(site)
    if Mark.PAIR in owner.marks and name in ("values", "indices") and dotted(site.original.value):
        return site.code(f"pair[{int(name == 'indices')}]", pair=site.node.value)
    if owner.kind is Kind.TENSOR and name == "data":
        return writes.data_attribute(site)
    if owner.kind is Kind.LOADER and owner.name == "subset" and name in ("dataset", "sampler"):
        return site.code(f"loader.dataset.{name.replace('sampler', 'indices')}", loader=site.node.value)
    if name == "sampler" and (owner.kind is Kind.LOADER or owner.is_unknown) and loaders.only_counts_items(site):
        site.explain("A loader has a sampler only if it is given one.")
        return site.node.with_changes(attr=cst.Name("dataset"))
    if owner.is_unknown and name in ("data", "grad") and not facts.defines(name):
        cure = "read it with detach(), and write to it with assign" if name == "data" else "use grads = loss.backward()"
        raise CannotPort(f"If {site.quoted(site.original.value)} is a tensor, it has no .{name}: {cure}.")
    if owner.kind is Kind.DEVICE and name == "type" and owner.name != "of a tensor":
        site.explain("A device's type is its kind.")
        return site.code("mg.Device(device).kind", device=site.node.value)  # `torch.device(name)` has become the name.
    kind = {Kind.TENSOR: "Tensor", Kind.DEVICE: "device", Kind.OPTIMIZER: "opt"}.get(owner.kind)
    if f"{kind}.{name}" in table_rules.rules():
        return table_rules.apply(site, f"{kind}.{name}", [cst.Arg(site.node.value)])
    if kind in ("Tensor", "opt") and name in advice.attributes_of(kind.lower()) and owner.name != "batch":
        raise calls.no_counterpart(f"{'torch' if kind == 'Tensor' else kind}.{name}", is_member=True)
    if owner.kind is Kind.SCHEDULER:
        raise CannotPort(f"A schedule is a plain function, with no .{name}. The present rate is opt.lr.")
    return site.node


def _assignment(site: Site) -> Any:
    if isinstance(site.node, cst.Assign):
        modules.attribute_assignment(site)
    return writes.assignment(site)


def _import(site: Site) -> Any:
    for module in imports.modules_named_by(site.node):
        names_inside = [path for _, path in names.imported_by(site.node) if path.startswith("torch.utils.tensorboard")]
        if names_inside or module.startswith("torch.utils.tensorboard"):
            site.warn("There is no SummaryWriter. The package tensorboardX has one that needs no PyTorch.")
        elif imports.warning_for(module):
            site.warn(imports.warning_for(module))
    if site.original not in site.program.imports.statements:
        return site.node
    site.explain("minigrad is imported in place of PyTorch.")
    return site.program.imports.rewrite(site.node)


def _class(site: Site) -> Any:
    return custom_functions.convert(site) if custom_functions.is_convertible(site.facts, site.original) else site.node


def _formatted_string(site: Site) -> Expression:
    return site.node if site.node is site.original else site.requoted(site.node)


_BY_TYPE: dict[type, Any] = {cst.Call: _call, cst.Name: _name, cst.Attribute: _attribute, cst.Index: writes.index}
_BY_TYPE |= {cst.Subscript: shapes.subscript}
_BY_TYPE |= {cst.Assign: _assignment, cst.AugAssign: _assignment, cst.For: loaders.loop, cst.CompFor: loaders.loop}
_BY_TYPE |= {cst.Import: _import, cst.ImportFrom: _import, cst.ClassDef: _class, cst.FormattedString: _formatted_string}

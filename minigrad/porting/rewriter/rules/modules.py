"""Rules for layers and models, and for the packed sequences that recurrent layers take."""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.library_values import RECURRENT_LAYERS
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules import writes
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.signatures import keyword_of
from minigrad.porting.rewriter.syntax import (
    Expression,
    Node,
    argument,
    dotted,
    literal,
    walk,
    with_arguments,
)
from minigrad.porting.rewriter.values import Kind, Mark


@rule("model.requires_grad_", "freeze and unfreeze set requires_grad on every parameter.")
def requires_grad(site: Site, model: Code, requires_grad: Code = None) -> Expression:
    known = {True: "model.unfreeze()", False: "model.freeze()"}
    template = known.get(
        literal(requires_grad) if requires_grad else True, "model.unfreeze() if flag else model.freeze()"
    )
    return site.code(template, model=model, flag=requires_grad)


@rule("model.register_parameter", "Assigning a parameter registers it.")
def register_parameter(site: Site, model: Code, name: Code, param: Code) -> Expression:
    if site.is_statement and str(literal(name)).isidentifier() and isinstance(literal(name), str):
        return site.replace_statement(site.statement(f"model.{literal(name)} = param", model=model, param=param))
    return site.code("setattr(model, name, param)", model=model, name=name, param=param)


@rule("model.flatten_parameters", "A recurrent layer needs no such step.")
def flatten_parameters(site: Site, model: Code) -> Expression:
    return site.remove()


@rule("torch.compile torch.nn.DataParallel", "This only made PyTorch faster. mg.jit compiles a whole training step.")
def wrapper(site: Site, model: Code, *args: Code, **kwargs: Code) -> Expression:
    if site.name == "DataParallel":
        site.warn("This now runs on one device, and has no .module. For several, see mg.parallel.Replicas.")
    if dotted(model) and dotted(model) == dotted(site.facts.assigned_to(site.original)):
        return site.replace_statement()
    return model


@rule("torch.nn.Sequential", "")
def sequential(site: Site, *args: Code, **kwargs: Code) -> None:
    if args and Mark.IN_PLACE in site.value(args[0]).marks:
        site.warn(
            "In PyTorch the first layer, with inplace=True, overwrites the input. Here the input keeps its values. "
            "That matters if the caller uses the input again, as a skip connection does."
        )


@rule("torch.nn.UpsamplingNearest2d torch.nn.UpsamplingBilinear2d", "Upsample has every mode.")
def upsampling(site: Site, size: Code = None, scale_factor: Code = None) -> Expression:
    mode = ', mode="bilinear", align_corners=True' if "Bilinear" in site.name else ""
    return site.code(f"nn.Upsample(size, scale_factor=scale{mode})", size=size, scale=scale_factor)


def _as_function(site: Site, template: str, **holes: Code) -> Expression:
    """Return a function in place of a layer that has no parameters. A container of layers takes only modules."""
    if not site.facts.assigned_to(site.original) and getattr(site.parent, "func", None) is not site.original:
        raise calls.no_counterpart(site.path)
    return site.code(template, **holes)


@rule("torch.nn.LogSigmoid", "There is only the function.")
def log_sigmoid(site: Site) -> Expression:
    return _as_function(site, "F.logsigmoid")


@rule("torch.nn.CosineSimilarity", "There is only the function.")
def cosine_similarity(site: Site, dim: Code = None, eps: Code = None) -> Expression:
    return _as_function(site, "lambda x1, x2: F.cosine_similarity(x1, x2, axis=dim, eps=eps)", dim=dim, eps=eps)


@rule("torch.nn.ZeroPad2d torch.nn.ReflectionPad2d torch.nn.ReplicationPad2d", "There is only the function.")
def padding_layer(site: Site, padding: Code) -> Expression:
    if site.kind(padding) is Kind.NUMBER:
        padding = site.code("(size,) * 4", size=padding)
    mode = {"Zero": '"constant"', "Reflection": '"reflect"', "Replication": '"replicate"'}[site.name[: -len("Pad2d")]]
    return _as_function(site, "lambda images: F.pad(images, padding, mode)", padding=padding, mode=mode)


def attribute_assignment(site: Site) -> None:
    """Warn of `self.layers = [nn.Linear(...), ...]`, whose layers minigrad trains and PyTorch does not."""
    facts, target = site.facts, site.original.targets[0].target
    if not isinstance(target, cst.Attribute) or facts.kind(target.value) is not Kind.MODULE:
        return
    if not dotted(target) or facts.kind(target) not in (Kind.LIST, Kind.TUPLE, Kind.DICT):
        return
    holder = facts.enclosing(target, cst.ClassDef) or facts.modules[0]
    uses = [node for node in walk(holder) if dotted(node) == dotted(target)]
    values = [facts.value(node) for node in uses if facts.kind(node) in (Kind.LIST, Kind.TUPLE, Kind.DICT)]
    parts = [part for value in values for part in value.parts]
    if not any(part.kind is Kind.MODULE or Mark.LEAF in part.marks for part in parts):
        return
    # It is fine if the list is only gathered to be passed to `nn.Sequential` or `nn.ModuleList`.
    callers = [facts.enclosing(use, cst.Call) for use in uses if isinstance(facts.parents[use], cst.Arg)]
    if not any(facts.path(call.func).startswith("torch.nn.") for call in callers):
        site.warn(
            "minigrad finds, trains and saves the layers in a plain list or dict. PyTorch leaves them out of "
            "parameters(). For PyTorch's numbers, call freeze() on each of them."
        )


def layer_call(site: Site) -> Expression:
    """Return the port of a call of one of PyTorch's own layers."""
    layer, call = site.value(site.node.func), site.node
    if call.args and keyword_of(call.args[0]) == "input":
        call = with_arguments(call, [argument(call.args[0].value), *call.args[1:]])
    if any(keyword_of(arg) == "output_size" for arg in call.args):
        raise CannotPort("A layer takes no output_size=. Choose the size with the layer's output_padding.")
    packed = site.value(call.args[0].value) if call.args else site.value(None)
    if Mark.PACKED in packed.marks and layer.name in RECURRENT_LAYERS:
        site.explain("Nothing is packed: a recurrent layer takes the padded batch and the lengths.")
        return with_arguments(call, [*call.args, argument(_lengths(site, packed.origins), "lengths")])
    return writes.in_place_function(site, call) if Mark.IN_PLACE in layer.marks else call


def _lengths(site: Site, packings: frozenset[Node]) -> Expression:
    """Return the code for the lengths that a sequence was packed with."""
    lengths = [site.program.studies.get(("lengths", packing)) for packing in packings]
    if len(lengths) != 1 or not lengths[0] or site.facts.scope_of(*packings) is not site.facts.scope_of(site.original):
        raise CannotPort("Nothing is packed. Pass the padded batch to the recurrent layer, together with lengths=.")
    return lengths[0]


def _batch_first(call: Any, position: int) -> object:
    given = [
        arg
        for i, arg in enumerate(call.args)
        if keyword_of(arg) == "batch_first" or (i == position and not arg.keyword)
    ]
    return literal(given[0].value) if given else False


@rule("torch.nn.utils.rnn.pack_padded_sequence", "Nothing is packed: a recurrent layer takes the lengths itself.")
def pack(site: Site, input: Code, lengths: Code, batch_first: Code = None, enforce_sorted: Code = None) -> Expression:
    facts = site.facts
    uses = [node for node in facts.nodes(cst.Name) if site.original in facts.value(node).origins] + [site.original]
    readers = [
        facts.parents.get(facts.parents[use])
        for use in uses
        if not facts.is_binding(use) and not facts.assigned_to(use)
    ]
    functions = [facts.value(getattr(reader, "func", None)) for reader in readers]
    layers = [function for function in functions if function.name in RECURRENT_LAYERS]
    if not layers or any(f not in layers and not f.name.endswith("pad_packed_sequence") for f in functions):
        raise CannotPort("Nothing is packed. Pass the padded batch to the recurrent layer, together with lengths=.")
    made = [origin for layer in layers for origin in layer.origins if facts.value(origin).name in RECURRENT_LAYERS]
    if any(_batch_first(layer, 4) != _batch_first(site.original, 2) for layer in made):
        site.warn("The recurrent layer now reads the padded batch itself, so give it the batch_first of this line.")
    site.program.studies["lengths", site.original] = lengths
    return input


@rule("torch.nn.utils.rnn.pad_packed_sequence", "The outputs are padded already, and only need cutting to the longest.")
def unpack(site: Site, sequence: Code, batch_first: Code = None, *, total_length: Code = None) -> Expression:
    packings = site.value(sequence).origins
    lengths = _lengths(site, packings if Mark.PACKED in site.value(sequence).marks else frozenset())
    (packing,) = packings
    if _batch_first(site.original, 1) != _batch_first(packing, 2):
        site.warn("The outputs have the layout that the recurrent layer was given. Swap axes 0 and 1 for the other.")
    cut = "[:, :longest]" if _batch_first(packing, 2) else "[:longest]"
    longest = total_length or site.code("int(max(lengths))", lengths=lengths)
    return site.code(f"(x{cut}, mg.asarray(lengths))", x=sequence, longest=longest, lengths=lengths)

"""Rules for `DataLoader`, and for the loops that read one.

minigrad's batch is always a tuple. If an item of the data set is one tensor or a dict, PyTorch's batch is not, so the
places that take a batch from such a loader have to unpack it.
"""

from __future__ import annotations

from typing import Any

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.library_values import SHUFFLING_SAMPLERS
from minigrad.porting.rewriter.program import Program, Site
from minigrad.porting.rewriter.rules.creation import changes_the_default_dtype
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.signatures import keyword_of
from minigrad.porting.rewriter.syntax import Expression, Node, argument, dotted, elements, literal, only_index, receiver
from minigrad.porting.rewriter.values import Kind, Value

_PARAMETERS = ["dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"]
_WRAPPED = "Each batch is a tuple, even if it has only one part."


def _is_bare(batch: Value) -> bool:
    """Return whether PyTorch's batch is certainly not a tuple or a list."""
    return batch.kind is Kind.DICT or batch.name == "texts" or (batch.kind is Kind.TENSOR and batch.name != "batch")


def _is_in_doubt(batch: Value) -> bool:
    return batch.name == "batch" or batch.is_unknown


def _uses_float64(facts: Facts) -> bool:
    casts = any(facts.kind(receiver(call)) is Kind.MODULE for call in facts.methods["double"])
    return casts or any(facts.path(node) in ("torch.float64", "torch.double") for node in facts.nodes(cst.Attribute))


@rule("torch.utils.data.DataLoader", "A DataLoader takes its options by keyword, and needs a batch_size.")
def data_loader(site: Site, *args: Code, **kwargs: Code) -> Expression | None:
    given = calls.arguments_of(site)
    named: list[cst.Arg] = []
    for position, arg in enumerate(given):
        keyword = "" if arg.star else keyword_of(arg) or _PARAMETERS[position]
        if keyword == "dataset":
            named.insert(0, argument(arg.value) if arg.keyword else arg)
        elif keyword != "num_workers":
            named.append(argument(arg.value, keyword) if keyword and not arg.keyword else arg)
    if site.value(site.original).name == "subset":
        named = _with_a_subset(site, named)
    if "batch_size" not in map(keyword_of, named) and not any(arg.star for arg in named):
        named.append(argument(site.code("1"), "batch_size"))
    if any(arg.star for arg in named):
        site.warn("Among the options under the star, give batch_size, and leave out num_workers and pin_memory.")
    if _uses_float64(site.facts) and not site.program.study(changes_the_default_dtype):
        site.warn('This loader casts floats to float32. If the data must stay float64, pass dtype="float64".')

    batch = site.value(site.original).parts[0]
    if any(part.name == "transposed" for part in (batch, *batch.parts)):
        site.warn("An item holds a list of numbers. Their batch is one tensor with a row for each item, not a list.")
    is_read_here = site.original in site.program.study(_loaders_that_are_read)
    if not is_read_here and (_is_bare(batch) or _is_in_doubt(batch)):
        site.warn(f"{_WRAPPED} If an item is one tensor or a dict, loop with `for (batch,) in loader`.")
    return calls.without_a_rule(site, named)


@rule(
    "torch.utils.data.SubsetRandomSampler torch.utils.data.RandomSampler torch.utils.data.SequentialSampler",
    "The indices are enough: a loader takes them in order, or shuffles a Subset of them.",
)
def sampler(site: Site, indices: Code) -> Expression:
    facts = site.facts
    uses = [node for node in [*facts.nodes(cst.Name), site.original] if facts.value(node).name == site.name]
    for use in uses:
        is_passed = dotted(getattr(facts.parents[use], "keyword", None)) == "sampler"
        if site.name in SHUFFLING_SAMPLERS and not (is_passed or facts.is_binding(use) or facts.assigned_to(use)):
            site.warn(
                "These indices are not shuffled. Give the loader mg.data.Subset(dataset, indices), and shuffle=True."
            )
    return indices if site.name == "SubsetRandomSampler" else site.code("range(len(dataset))", dataset=indices)


def _with_a_subset(site: Site, args: list[cst.Arg]) -> list[cst.Arg]:
    """Return the arguments of a loader with `Subset(dataset, indices)` and `shuffle=True` in place of its sampler."""
    facts = site.facts
    readers = [node.value for node in facts.nodes(cst.Attribute) if node.attr.value in ("dataset", "sampler")]
    values = [facts.value(reader) for reader in readers if reader in facts.values]
    if any(value.is_unknown or (site.original in value.origins and value.name != "subset") for value in values):
        site.warn("This loader's dataset is now the Subset, and it has no sampler. Check the code that reads those.")
    (indices,) = [arg.value for arg in args if keyword_of(arg) == "sampler"]
    subset = site.code("mg.data.Subset(dataset, indices)", dataset=args[0].value, indices=indices)
    others = [arg for arg in args[1:] if keyword_of(arg) not in ("sampler", "shuffle")]
    return [argument(subset), *others, argument(site.code("True"), "shuffle")]


def only_counts_items(site: Site) -> bool:
    """Return whether this is `len(loader.sampler)` in a program whose loaders have no samplers of their own."""
    facts = site.facts
    made = facts.calls_of("torch.utils.data.DataLoader")
    has_samplers = any(keyword_of(arg) == "sampler" for call in made for arg in call.args)
    is_counted = dotted(getattr(facts.parents[site.parent], "func", None)) == "len"
    return bool(made) and is_counted and not has_samplers


def _reading(facts: Facts, node: Any) -> Node | None:
    """Return the loader that a loop or a call of `next` takes batches from, or None."""
    if isinstance(node, cst.Call):
        source = node.args[0].value if facts.path(node.func) == "builtins.next" and node.args else None
    else:
        source = node.iter
        if isinstance(source, cst.Call) and facts.path(source.func) == "builtins.enumerate":
            source = source.args[0].value
    return source if facts.kind(source) is Kind.LOADER else None


def _loaders_that_are_read(program: Program) -> set[Node]:
    facts = program.facts
    readers = [*facts.nodes(cst.For), *facts.nodes(cst.CompFor), *facts.calls_of("builtins.next")]
    read = {origin for node in readers for origin in facts.value(_reading(facts, node)).origins}
    others = [call for name in ("zip", "list", "tuple", "map") for call in facts.calls_of(f"builtins.{name}")]
    return read - {origin for call in others for arg in call.args for origin in facts.value(arg.value).origins}


def _is_taken_apart(facts: Facts, target: Node | None) -> bool:
    """Return whether the program treats this batch as a tuple of several parts."""
    if not isinstance(target, cst.Name):
        return target is not None
    for use in facts.uses_near(target):
        if elements(facts.assigned_to(use)) or literal(only_index(facts.parents[use])) == 1:
            return True
    return False


def _needs_unpacking(site: Site, target: Node | None) -> bool:
    loader = _reading(site.facts, site.original)
    if loader is None:
        return False
    batch = site.facts.value(loader).parts[0]
    if _is_in_doubt(batch) and not _is_taken_apart(site.facts, target):
        site.warn(f"{_WRAPPED} If an item of the data set is one tensor or a dict, take the batch's part 0.")
    if _is_bare(batch):
        site.explain(_WRAPPED)
    return _is_bare(batch)


def loop(site: Site) -> Node:
    """Return the port of the head of a `for` loop, or of a comprehension's."""
    target = site.node.target
    if _reading(site.facts, site.original) is site.original.iter:
        if _needs_unpacking(site, target):
            return site.node.with_changes(target=site.code("(batch,)", batch=target))
    elif len(elements(target) or ()) == 2 and _needs_unpacking(site, target.elements[1].value):
        number, batch = target.elements
        unpacked = batch.with_changes(value=site.code("(batch,)", batch=batch.value))
        return site.node.with_changes(target=target.with_changes(elements=[number, unpacked]))
    return site.node


def next_batch(site: Site) -> Expression:
    """Return the port of a call of `next`."""
    return (
        site.code("call[0]", call=site.node)
        if _needs_unpacking(site, site.facts.assigned_to(site.original))
        else site.node
    )


@rule("torch.nn.utils.rnn.pad_sequence", "pad_sequence is in mg.data, and always puts the batch first.")
def pad_sequence(site: Site, sequences: Code, batch_first: Code = None, padding_value: Code = None) -> Expression:
    padded = site.code("mg.data.pad_sequence(sequences, value)", sequences=sequences, value=padding_value)
    if literal(batch_first) is True:
        return padded
    axis = site.code("0 if first else 1", first=batch_first) if batch_first and literal(batch_first) is ... else 1
    return site.code("padded.swapaxes(0, axis)", padded=padded, axis=axis)

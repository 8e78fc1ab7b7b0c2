"""Finding the places where a program may clear only some of the gradients that it goes on to read.

`gradient_flow.py` treats the gradients of one optimizer as a whole: they are all cleared, or none is. PyTorch clears
tensor by tensor, so a program can leave some of them to pile up. That is nearly always a slip, and the port does not
copy it. But the numbers then differ, so each such place gets a `# PORT:` comment.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import libcst as cst

from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.gradient_events import (
    CLIPPING,
    backward_passes,
    optimizer_constructions,
    optimizer_steps,
    stepped_by,
)
from minigrad.porting.rewriter.syntax import Expression, Node, dotted, mentions, method_name, receiver, text, walk
from minigrad.porting.rewriter.values import Kind


class _Optimizer(NamedTuple):
    """The call that makes an optimizer, the modules that it holds, and its calls of `step` and of `zero_grad`."""

    creation: cst.Call
    modules: list[Expression]
    steps: list[cst.Call]
    clearings: list[cst.Call]


def _modules_in(facts: Facts, parameters: Expression) -> list[Expression]:
    """Return each `module` that occurs as `module.parameters()` in some code."""
    return [receiver(node) for node in walk(facts.definition_of(parameters)) if method_name(node) == "parameters"]


def _optimizers(facts: Facts) -> Iterator[_Optimizer]:
    all_steps = optimizer_steps(facts)
    for call in optimizer_constructions(facts):
        steps = [step for step in all_steps if call in facts.value(stepped_by(step)).origins]
        clearings = [zero for zero in facts.methods["zero_grad"] if call in facts.value(receiver(zero)).origins]
        yield _Optimizer(call, _modules_in(facts, call.args[0].value), steps, clearings)


def _is_a_part(part: Node, whole: Node) -> bool:
    return text(part).startswith((f"{text(whole)}.", f"{text(whole)}["))


def _are_related(facts: Facts, a: Node, b: Node) -> bool:
    return bool(facts.value(a).origins & facts.value(b).origins)


def _covers(facts: Facts, whole: Node, part: Node) -> bool:
    """Return whether every parameter of the module `part` is also one of `whole`'s."""
    if text(whole) == text(part) or _is_a_part(part, whole):
        return True
    return bool(dotted(whole)) and _are_related(facts, whole, part) and not _is_a_part(whole, part)


def _cleared_in_part(facts: Facts, optimizer: _Optimizer) -> Iterator[tuple[Node, str]]:
    """Find `encoder.zero_grad()`, where the optimizer holds a decoder too."""
    of_modules = [call for call in facts.methods["zero_grad"] if facts.kind(receiver(call)) is Kind.MODULE]
    for call in of_modules:
        block = facts.block_of(call)
        if not any(_are_related(facts, receiver(call), module) for module in optimizer.modules):
            continue
        cleared = [receiver(other) for other in of_modules if facts.block_of(other) is block]
        is_complete = all(any(_covers(facts, whole, module) for whole in cleared) for module in optimizer.modules)
        if not is_complete and block not in map(facts.block_of, optimizer.clearings):
            yield call, "In PyTorch this cleared only some of the optimizer's gradients. Here they all start afresh."


def _clipped_beyond(facts: Facts, optimizer: _Optimizer) -> Iterator[tuple[Node, str]]:
    """Find the clipping of a whole model, where the optimizer holds and clears only a part of it."""
    scopes = set(map(facts.scope_of, optimizer.steps))
    for call in (call for path in CLIPPING for call in facts.calls_of(path) if call.args):
        clipped = _modules_in(facts, call.args[0].value)
        pairs = [(part, whole) for part in optimizer.modules for whole in clipped if text(part) != text(whole)]
        # The whole may also have been built from the part, as by `nn.Sequential(body, head)`.
        built = [(part, facts.definition_of(whole)) for part, whole in pairs if isinstance(whole, cst.Name)]
        is_larger = any(_is_a_part(a, b) for a, b in pairs) or any(mentions(b, text(a)) for a, b in built)
        if facts.scope_of(call) in scopes and is_larger:
            yield call, "The optimizer clears only its own gradients. In PyTorch any others piled up, and count here."


def _clears_last(facts: Facts, optimizer: _Optimizer) -> bool:
    return bool(optimizer.steps and optimizer.clearings) and (
        facts.order[optimizer.steps[0]] < facts.order[optimizer.clearings[0]]
    )


def _shared(facts: Facts, first: _Optimizer, second: _Optimizer) -> Iterator[tuple[Node, str]]:
    """Find the places where one optimizer's clearing, or the lack of it, reaches the gradients of another."""
    pairs = [(a, b) for a in first.modules for b in second.modules if _are_related(facts, a, b)]
    if not any(text(a) == text(b) or _is_a_part(a, b) or _is_a_part(b, a) for a, b in pairs):
        return
    order = facts.order
    is_alike = list(map(text, first.modules)) == list(map(text, second.modules)) and _clears_last(facts, first)
    if order[first.creation] < order[second.creation] and _clears_last(facts, second) and not is_alike:
        yield second.creation, "In PyTorch its first step also used gradients left from before. Here it starts afresh."
    backwards = backward_passes(facts)
    for step in first.steps:
        earlier: list[Any] = [call for call in backwards + first.clearings if order[call] < order[step]]
        latest = max((order[call] for call in earlier if call in first.clearings), default=0)
        filled = min((order[call] for call in earlier if order[call] > latest), default=order[step])
        for clearing in second.clearings:
            if facts.block_of(clearing) is facts.block_of(step) and filled < order[clearing] < order[step]:
                yield (
                    clearing,
                    "In PyTorch this also cleared the gradients that two optimizers share. Here it does not.",
                )


def doubts(facts: Facts) -> Iterator[tuple[Node, str]]:
    """Yield each such place, with the text of its comment."""
    optimizers = list(_optimizers(facts))
    for optimizer in optimizers:
        yield from _cleared_in_part(facts, optimizer)
        yield from _clipped_beyond(facts, optimizer)
        for other in optimizers:
            if other is not optimizer:
                yield from _shared(facts, optimizer, other)

r"""The op behind `mg.custom_vjp`, which gives values that are already computed a derivative rule of the user's choice.

The user's function runs first, off the tape, as ordinary tensor ops. `attach_rule` then passes its results through this
op, which returns them unchanged. The op's further inputs are the tensors that the derivative rule needs, among them the
function's arguments. So the tape goes straight from the results to the arguments:

    x --- (the user's ops, off the tape) --- value --- attach --- result
     \------------------------------------------------/

The function and its derivative rule are both tensor code, so `mg.jit` traces and compiles them like any other code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.custom_rules import CustomRule, Tensors
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import Attrs, Primitive, Tensor, apply, current, no_grad
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.copies import copy
from minigrad.ops.creation import arange, zeros_like
from minigrad.ops.families import Batch
from minigrad.transforms.batching import vmap


def attach_rule(values: Tensors, inputs: Tensors, rule: CustomRule) -> Tensors:
    """Return tensors equal to `values`, whose gradients `rule` turns into gradients of `inputs`."""
    if not values:
        return ()
    current().note_custom_rule()  # tells `mg.jit` that the backward pass will run the user's Python
    results: Any = apply(ATTACH_RULE, *values, *inputs, rule=rule)
    for result, value in zip(results, values):
        result.device = value.device  # `apply` labels every result with the device of the first input.
    return results


def _definition(*inputs: Tensor, rule: CustomRule) -> tuple[Tensor, ...]:
    return tuple(map(copy, inputs[: rule.value_count]))


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> tuple[Tensor, ...]:
    with no_grad():
        values = _definition(*inputs, **attrs)
    return put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, values)))


def _vjp(
    needs: Sequence[bool], g: Sequence[Tensor | None], out: Tensors, *inputs: Tensor, rule: CustomRule
) -> list[Tensor | None]:
    count = rule.value_count
    # The values were computed from detached arguments. If one still needs a gradient, it has another source.
    if any(needs[:count]):
        raise TapeError(
            f"The custom_vjp function {rule.name} uses a tensor that needs a gradient but is not one of its arguments, "
            "so its bwd cannot give that gradient.",
            "Pass that tensor, or its module, as an argument. If it should get no gradient here, use its .detach().",
        )
    # This op's results may be on several devices. So for an unused result, the sweep passes `None` in place of zeros.
    result_grads = [zeros_like(value) if grad is None else grad for grad, value in zip(g, inputs)]
    grads = rule.pull_back(needs[count:], result_grads, inputs[count:])
    return [grads.get(position - count) for position in range(len(inputs))]


def _batch(batch: Batch, op: Primitive, *operands: Tensor, rule: CustomRule) -> Tensors:
    """The batching rule: the same op on all the examples at once, whose derivative rule is `vmap` of the old one."""
    values, inputs = operands[: rule.value_count], operands[rule.value_count :]
    axes = [0 if batch.maps(x) else None for x in inputs]  # a mapped tensor differs between the examples
    size = batch.size

    def compute(stacked_inputs: Tensors) -> Tensors:
        # The examples are counted by an extra argument, since it may be that no input is mapped.
        mapped = vmap(lambda _, example: rule.compute(example), in_axes=(0, axes))
        return mapped(arange(size), list(stacked_inputs))

    def pull_back(needs: Sequence[bool], grads: Tensors, stacked_inputs: Tensors) -> dict[int, Tensor]:
        mapped = vmap(partial(rule.pull_back, needs), in_axes=(0, axes))
        stacked_grads = mapped(list(grads), list(stacked_inputs))
        # An input that all the examples share gets the sum of their gradients.
        return {i: grad.sum(0) if axes[i] is None else grad for i, grad in stacked_grads.items()}

    stacked_inputs = [batch.stacked(x) if batch.maps(x) else x for x in inputs]
    batched_rule = CustomRule(rule.name, rule.value_count, compute, pull_back, rule.is_linear)
    return attach_rule([batch.stacked(value) for value in values], stacked_inputs, batched_rule)


ATTACH_RULE = Primitive(
    "custom_vjp", families.COMPOSITE, None, _vjp, batch=_batch, definition=_definition, run=_run, spans_devices=True
)

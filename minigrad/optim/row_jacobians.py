"""A quick Jacobian of a net's residuals, for the usual case in which each depends on only one row of the batch.

A general Jacobian of `m` residuals takes `m` backward sweeps, each through the whole batch. But if the rows do not
affect each other, one sweep from a gradient of ones serves them all: row `i` of the gradient at any layer then comes
from residual `i` alone. All that is left is to find each layer's weight gradient row by row, instead of summed.

Whether the rows are independent is not known beforehand, as batch norm shows. So the result is checked against one
ordinary sweep, and the general Jacobian is computed if the two disagree.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minigrad.autodiff.backward import gradients
from minigrad.core import Node, Tensor, apply, float64
from minigrad.ops import families
from minigrad.ops.creation import arange, zeros
from minigrad.ops.joining import concatenate, stack
from minigrad.transforms.batching import vmap
from minigrad.transforms.control import cond
from minigrad.transforms.derivatives import Linearized, vjp
from minigrad.transforms.jacobians import jacobian
from minigrad.transforms.probes import irregular_fractions

# These ops take a batch of any number of rows as their first input.
_LAYER_OPS = ("linear", "matmul", "convolution", "transposed_convolution", "layer_norm", "rms_norm", "group_norm")
_FEW = 32  # with no more rows or parameters than this, the general Jacobian is as quick


def jacobian_matrix(f: Callable[[list[Tensor]], Tensor], values: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the Jacobian of the vector `f(values)`, with a column for each element of the values, and that vector."""

    def with_residuals(values: list[Tensor]) -> tuple[Tensor, Tensor]:
        residuals = f(values)
        return residuals, residuals

    def general() -> tuple[Tensor, Tensor]:
        blocks, residuals = jacobian(with_residuals, has_aux=True)(values)
        return _side_by_side(blocks, residuals), residuals

    if sum(x.size for x in values) <= _FEW:
        return general()
    linearized = Linearized(f, [values], has_aux=False)
    layers = _layers_of(linearized)
    if not layers:
        return general()
    matrix = _by_rows(linearized, layers)
    return cond(_is_right(matrix, linearized), lambda: (matrix, linearized.value), general)


def _side_by_side(blocks: list[Tensor], residuals: Tensor) -> Tensor:
    """Join blocks that each have a first axis with one row for each residual."""
    count = len(residuals)
    return concatenate([x.reshape(count, x.size // count).to(residuals.device) for x in blocks], axis=1).astype(float64)


def _layers_of(linearized: Linearized) -> list[Node]:
    """Return the ops that read a variable, provided that they all work on one batch of many rows. Otherwise none."""
    variables = set(linearized.inputs[0])
    nodes = [node for node in linearized.tape if isinstance(node, Node) and variables.intersection(node.inputs or ())]
    nodes.sort(key=lambda node: node.id)
    if not nodes or not all(_is_layer(node, variables) for node in nodes):
        return []
    rows = nodes[0].output.shape[0]
    has_one_batch = all(node.output.shape[0] == rows for node in nodes)
    return nodes if has_one_batch and rows > _FEW and len(linearized.outputs) % rows == 0 else []


def _is_layer(node: Node, variables: set[Tensor]) -> bool:
    """Return whether the op applies some variables to each row of a batch, as `linear` or the adding of a bias does."""
    is_elementwise = node.primitive.family is families.ELEMENTWISE
    if not (is_elementwise or node.primitive.name in _LAYER_OPS) or len(node.output.shape) < 2:
        return False
    has_rows = [_has_rows(node, x) for x in node.inputs or ()]
    has_variable_rows = any(x in variables and is_batch for x, is_batch in zip(node.inputs or (), has_rows))
    if is_elementwise:
        return any(has_rows) and not has_variable_rows
    return has_rows[0] and not any(has_rows[1:]) and not has_variable_rows


def _has_rows(node: Node, x: Tensor) -> bool:
    return x.ndim == len(node.output.shape) and x.shape[0] == node.output.shape[0]


def _by_rows(linearized: Linearized, layers: list[Node]) -> Tensor:
    """Return the Jacobian, on the assumption that the rows of the batch are independent."""
    residuals, variables = linearized.outputs, linearized.inputs[0]
    rows = layers[0].output.shape[0]
    per_row = len(residuals) // rows  # a net with several outputs takes one sweep for each
    activations = linearized.tape - set(variables)
    matrices = []
    for output in range(per_row):
        seed = (arange(len(residuals), device=residuals.device) % per_row == output).astype(residuals.dtype)
        found = gradients([(residuals, seed)], set(layers), activations)
        blocks: dict[Tensor, Tensor] = {}
        for layer in filter(found.__contains__, layers):
            for x, block in _gradients_of_each_row(layer, found[layer], set(variables)):
                blocks[x] = blocks[x] + block if x in blocks else block
        in_order = [blocks[x] if x in blocks else zeros((rows, x.size), x.dtype, x.device) for x in variables]
        matrices.append(_side_by_side(in_order, residuals[:rows]))
    return matrices[0] if per_row == 1 else stack(matrices, axis=1).reshape(len(residuals), -1)


def _gradients_of_each_row(layer: Node, g: Tensor, variables: set[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Return each variable that the layer reads, with the gradient that each row of `g` gives it."""
    inputs = layer.inputs or ()
    if layer.primitive.name == "linear" and g.ndim == 2:  # the commonest layer is spared the overhead of `vmap`
        x, *weight_and_bias = inputs
        grads = [g[:, :, None] * x[:, None, :], g]
        return [(variable, grad) for variable, grad in zip(weight_and_bias, grads) if variable in variables]
    own = [x for x in dict.fromkeys(inputs) if x in variables]
    batches = [x for x in inputs if _has_rows(layer, x)]

    def of_one_row(g_row: Tensor, rows: list[Tensor]) -> list[Tensor]:
        def run_layer(new_variables: list[Tensor]) -> Tensor:
            replacements = dict(zip([*own, *batches], [*new_variables, *(row[None] for row in rows)]))
            return apply(layer.primitive, *(replacements.get(x, x) for x in inputs), **layer.attrs)

        return vjp(run_layer, own)[1](g_row[None])[0]

    return list(zip(own, vmap(of_one_row)(g, batches)))


def _is_right(matrix: Tensor, linearized: Linearized) -> Tensor:
    """Return whether the matrix gives the same gradient as a sweep does, for weights that follow no pattern."""
    residuals = linearized.outputs
    weights = irregular_fractions(residuals, start=0) - 0.5
    (grads,) = linearized.pull_back(weights.astype(residuals.dtype))
    expected = _side_by_side([grad[None] for grad in grads], residuals[:1])[0]
    precision = max(float(np.finfo(x.dtype).eps) for x in (residuals, *grads))
    rounding = precision**0.5 * abs(expected).max()
    return (abs(weights @ matrix - expected) <= rounding).all()

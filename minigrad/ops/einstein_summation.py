"""`einsum`, built from diagonals, sums and batched matrix products, so that it needs no derivative rule of its own.

In `einsum("bij,bjk->bik", x, y)`, each letter is a *label* for an axis. The operands are multiplied with equal labels
lined up, and the labels that are missing from the output are summed over. A *term* is a tensor with its labels.

1. A label that repeats within one term, as in "ii", becomes a diagonal.
2. A label that only one term has, and that is not in the output, is summed away.
3. Two terms at a time are multiplied, until one is left. Each such product is a batched matrix product: in the example,
   `b` is the batch, `i` the rows, `k` the columns, and `j` the inner axis that is summed.
4. The last term is transposed into the order of the output.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TypeAlias

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.operands import TensorLike, promote

__all__ = ["einsum"]

# A label is a letter, or a negative number for an axis that "..." stands for: -1 is the last such axis.
Label: TypeAlias = str | int
Term: TypeAlias = tuple[Tensor, list[Label]]  # a tensor, and the label of each of its axes


def einsum(subscripts: str, *operands: TensorLike, optimize: object = True) -> Tensor:
    r"""Return a sum of products that is written in Einstein's index notation.

    For example, "ij,jk->ik" is the matrix product $C_{ik} = \sum_j A_{ij} B_{jk}$, "ii->" is the trace, and "ij->ji" is
    the transpose.

    Args:
        subscripts: A letter for each axis of each operand, with commas between operands, and then "->" and the letters
            of the result. Letters that are not in the result are summed over, and "..." stands for any further axes.
            Without "->", the result has the letters that occur just once, in alphabetical order.
        operands: The tensors to multiply. An axis of size 1 broadcasts.
        optimize: Ignored, and accepted for compatibility with NumPy. Of several operands, the two whose product is
            smallest are always multiplied first.

    Examples:
        >>> mg.einsum("i,i->", [1, 2], [10, 100])
        tensor(210)
        >>> mg.einsum("bij,bjk->bik", mg.ones((5, 2, 3)), mg.ones((5, 3, 4))).shape
        (5, 2, 4)
    """
    if not isinstance(subscripts, str) or not operands:
        raise TypeError("einsum takes a string and then the tensors, as in einsum('ij,jk->ik', a, b).")
    return contract(subscripts, promote(*operands))


def contract(subscripts: str, tensors: Sequence[Tensor]) -> Tensor:
    """Do the work of `einsum`. Only the operands' methods and operators are used, so they may be complex values too."""
    problem = f"einsum({subscripts!r}) of shapes {', '.join(str(x.shape) for x in tensors)}"
    inputs, output = _parse(subscripts, [x.ndim for x in tensors], problem)
    sizes = _label_sizes(tensors, inputs, problem)

    terms = [_simplified(x, labels, sizes) for x, labels in zip(tensors, inputs)]

    def needed_without(*left_out: int) -> set[Label]:
        """Return the labels that the output has, or that some term has other than those numbered in `left_out`."""
        return set(output).union(*(labels for i, (_, labels) in enumerate(terms) if i not in left_out))

    def result_size(pair: tuple[int, int]) -> int:
        """Return the number of elements in the product of the two terms that are numbered in `pair`."""
        (_, first_labels), (_, second_labels) = terms[pair[0]], terms[pair[1]]
        return math.prod(sizes[label] for label in {*first_labels, *second_labels} & needed_without(*pair))

    terms = [_summed(term, needed_without(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(((i, j) for j in range(len(terms)) for i in range(j)), key=result_size)
        product = _multiplied(terms[i], terms[j], needed_without(i, j), sizes)
        terms = [term for k, term in enumerate(terms) if k not in (i, j)] + [product]
    x, labels = terms[0]
    return x.transpose([labels.index(label) for label in output])


def _label_sizes(tensors: Sequence[Tensor], inputs: list[list[Label]], problem: str) -> dict[Label, int]:
    """Return the size of each label's axis, after checking that the tensors agree on it."""
    sizes: dict[Label, int] = {}
    for x, labels in zip(tensors, inputs):
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            # A size of 1 broadcasts between two tensors, but not between two axes of one tensor.
            differs_within = size != x.shape[labels.index(label)]
            differs_between = size != 1 and known not in (1, size)
            if differs_within or differs_between:
                raise ShapeError(f"{problem}: the sizes for '{label if isinstance(label, str) else '...'}' differ.")
            sizes[label] = known if size == 1 else size
    return sizes


def _parse(subscripts: str, ranks: list[int], problem: str) -> tuple[list[list[Label]], list[Label]]:
    """Return the labels of each operand, and the labels of the output.

    `ranks` holds each operand's number of axes, and `problem` is the start of any error message.
    """
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    words = left.split(",")
    if len(words) != len(ranks):
        raise ShapeError(f"{problem}: the subscripts are for {len(words)} tensors.")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?", word) for word in (*words, right)):
        raise ShapeError(f"{problem}: each term is letters, with at most one '...'.")

    def labels_of(word: str, ellipsis_rank: int) -> list[Label]:
        before, ellipsis, after = word.partition("...")
        return [*before, *(range(-ellipsis_rank, 0) if ellipsis else ()), *after]

    # This is the number of axes that "..." has to stand for in each operand.
    ellipsis_ranks = [rank - len(word.replace("...", "")) for word, rank in zip(words, ranks)]
    inputs = [labels_of(word, ellipsis_rank) for word, ellipsis_rank in zip(words, ellipsis_ranks)]
    if list(map(len, inputs)) != ranks:
        raise ShapeError(f"{problem}: each tensor needs one letter for each axis.")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = labels_of(right, max(ellipsis_ranks))
    has_repeats = len(set(output)) < len(output)
    has_unknown_labels = not set(output) <= set().union(*inputs)
    drops_ellipsis = max(ellipsis_ranks) and "..." not in right
    if has_repeats or has_unknown_labels or drops_ellipsis:
        raise ShapeError(f"{problem}: the output takes the inputs' letters, each once, and their '...'.")
    return inputs, output


def _simplified(x: Tensor, labels: list[Label], sizes: dict[Label, int]) -> Term:
    """Return the term for `x`, with a diagonal taken for each repeated label, and without axes that only broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (i for i, label in enumerate(labels) if label == repeated[0])
        x = x.diagonal(0, first, second)
        labels = [label for i, label in enumerate(labels) if i not in (first, second)] + repeated[:1]
    stretched = [i for i, label in enumerate(labels) if x.shape[i] != sizes[label]]
    return x.squeeze(stretched), [label for i, label in enumerate(labels) if i not in stretched]


def _summed(term: Term, needed: set[Label]) -> Term:
    """Return `term` summed over each axis whose label is not `needed`."""
    x, labels = term
    axes = [i for i, label in enumerate(labels) if label not in needed]
    return x.sum(axes, x.dtype) if axes else x, [label for label in labels if label in needed]


def _multiplied(a: Term, b: Term, needed: set[Label], sizes: dict[Label, int]) -> Term:
    """Return the product of two terms, summed over the labels that they share and that are not `needed` later."""
    (_, a_labels), (_, b_labels) = a, b
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def as_matrices(term: Term, *groups: list[Label]) -> Tensor:
        """Return the term's tensor with one axis for each group of labels."""
        x, own_labels = term
        ordered = x.transpose([own_labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(sizes[label] for label in group) for group in groups])

    if inner and rows:
        a = _with_contiguous_matrices(a, batch)
    if inner and columns:
        b = _with_contiguous_matrices(b, batch)
    left, right = as_matrices(a, batch, rows, inner), as_matrices(b, batch, inner, columns)
    product = left @ right if inner else left * right
    labels = batch + rows + columns
    return product.reshape([sizes[label] for label in labels]), labels


def _with_contiguous_matrices(term: Term, batch: list[Label]) -> Term:
    """Return the term, or if its last axis belongs to the `batch`, a copy that ends in an axis of its matrices.

    With a batch axis last, no two elements of one matrix are neighbours in memory, and each product that reads the
    matrix has to collect them. One copy serves all those products, and their gradients.
    """
    x, labels = term
    if labels[-1] not in batch:
        return term
    last = max(axis for axis, label in enumerate(labels) if label not in batch)
    order = [*range(last), *range(last + 1, x.ndim), last]
    return x.transpose(order).copy(), [labels[axis] for axis in order]

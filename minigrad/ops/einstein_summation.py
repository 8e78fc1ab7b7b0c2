"""`einsum`, as diagonals, sums and batched matrix products."""

from __future__ import annotations

import math
import re
from typing import TypeAlias

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.diagonals import diagonal
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import squeeze, transpose

__all__ = ["einsum"]

Label: TypeAlias = str | int  # a letter, or an axis of the ellipsis counted from its end
Term: TypeAlias = tuple[Tensor, list[Label]]


def einsum(subscripts: str, *operands: TensorLike, optimize: object = True) -> Tensor:
    """Einstein summation. The pair with the smallest result is always multiplied first, whatever `optimize` says.

    >>> mg.einsum("bij,bjk->bik", mg.ones((5, 2, 3)), mg.ones((5, 3, 4))).shape
    (5, 2, 4)
    """
    if not isinstance(subscripts, str) or not operands:
        raise TypeError("einsum takes a string and then the tensors, as in einsum('ij,jk->ik', a, b).")
    tensors = promote(*operands)
    problem = f"einsum({subscripts!r}) of shapes {', '.join(str(x.shape) for x in tensors)}"
    inputs, output = _parse(subscripts, [x.ndim for x in tensors], problem)
    sizes: dict[Label, int] = {}
    for x, labels in zip(tensors, inputs):
        for label, size in zip(labels, x.shape):
            if size != x.shape[labels.index(label)] or (size != 1 and sizes.get(label, 1) not in (1, size)):
                raise ShapeError(f"{problem}: the sizes for '{label if isinstance(label, str) else '...'}' differ.")
            sizes[label] = sizes.get(label, 1) if size == 1 else size

    terms = [_simplified(x, labels, sizes) for x, labels in zip(tensors, inputs)]

    def needed_without(*left_out: int) -> set[Label]:
        return set(output).union(*(labels for i, (_, labels) in enumerate(terms) if i not in left_out))

    def result_size(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in {*terms[pair[0]][1], *terms[pair[1]][1]} & needed_without(*pair))

    terms = [_summed(term, needed_without(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(((i, j) for j in range(len(terms)) for i in range(j)), key=result_size)
        product = _multiplied(terms[i], terms[j], needed_without(i, j), sizes)
        terms = [term for k, term in enumerate(terms) if k not in (i, j)] + [product]
    x, labels = terms[0]
    return transpose(x, [labels.index(label) for label in output])


def _parse(subscripts: str, ranks: list[int], problem: str) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    words = left.split(",")
    if len(words) != len(ranks):
        raise ShapeError(f"{problem}: the subscripts are for {len(words)} tensors.")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?", word) for word in (*words, right)):
        raise ShapeError(f"{problem}: each term is letters, with at most one '...'.")

    def labels_of(word: str, dots: int) -> list[Label]:
        before, ellipsis, after = word.partition("...")
        return [*before, *(range(-dots, 0) if ellipsis else ()), *after]

    spare = [rank - len(word.replace("...", "")) for word, rank in zip(words, ranks)]
    inputs = [labels_of(word, dots) for word, dots in zip(words, spare)]
    if list(map(len, inputs)) != ranks:
        raise ShapeError(f"{problem}: each tensor needs one letter for each axis.")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = labels_of(right, max(spare))
    if len(set(output)) < len(output) or not set(output) <= set().union(*inputs) or (max(spare) and "..." not in right):
        raise ShapeError(f"{problem}: the output takes the inputs' letters, each once, and their '...'.")
    return inputs, output


def _simplified(x: Tensor, labels: list[Label], sizes: dict[Label, int]) -> Term:
    """Take a diagonal for each repeated label, and drop the axes that only broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (i for i, label in enumerate(labels) if label == repeated[0])
        x = diagonal(x, 0, first, second)
        labels = [label for i, label in enumerate(labels) if i not in (first, second)] + repeated[:1]
    stretched = [i for i, label in enumerate(labels) if x.shape[i] != sizes[label]]
    return squeeze(x, stretched), [label for i, label in enumerate(labels) if i not in stretched]


def _summed(term: Term, needed: set[Label]) -> Term:
    x, labels = term
    axes = [i for i, label in enumerate(labels) if label not in needed]
    return x.sum(axes, x.dtype) if axes else x, [label for label in labels if label in needed]


def _multiplied(a: Term, b: Term, needed: set[Label], sizes: dict[Label, int]) -> Term:
    batch = [label for label in a[1] if label in b[1] and label in needed]
    inner = [label for label in a[1] if label in b[1] and label not in needed]
    rows, columns = ([label for label in term[1] if label not in batch + inner] for term in (a, b))

    def as_matrices(term: Term, *groups: list[Label]) -> Tensor:
        ordered = transpose(term[0], [term[1].index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(sizes[label] for label in group) for group in groups])

    left, right = as_matrices(a, batch, rows, inner), as_matrices(b, batch, inner, columns)
    labels = batch + rows + columns
    return (left @ right if inner else left * right).reshape([sizes[label] for label in labels]), labels

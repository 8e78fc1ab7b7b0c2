"""How a case of the sweep and its random inputs are described."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A shape is written as words, such as "rows columns", and these tables give each word its size. Most large inputs have
# about 200,000 elements. Few sizes are multiples of a vector's width, since users' sizes seldom are.
SIZES = {
    "small": {
        **{"rows": 13, "columns": 22, "long": 301, "keys": 11},
        **{"batch": 3, "channels": 4, "side": 10, "wide": 14, "steps": 9, "length": 23, "features": 12},
        **{"matrices": 3, "order": 5, "big": 7},
    },
    "large": {
        **{"rows": 401, "columns": 498, "long": 200_003, "keys": 1009},
        **{"batch": 11, "channels": 20, "side": 30, "wide": 42, "steps": 50, "length": 907, "features": 72},
        **{"matrices": 301, "order": 12, "big": 150},
    },
}
Sizes = dict[str, int]


class Input(NamedTuple):
    """One random input of a case."""

    shape: str  # words from `SIZES`, or numbers
    draw: Callable[[np.random.Generator, tuple[int, ...], Sizes], np.ndarray]
    has_gradient: bool = True


def normal(shape: str, scale: float = 1) -> Input:
    return Input(shape, lambda rng, shape, sizes: rng.normal(0, scale, shape))


def between(low: float, high: float, shape: str) -> Input:
    return Input(shape, lambda rng, shape, sizes: rng.uniform(low, high, shape))


def positive(shape: str) -> Input:
    return between(0.2, 4, shape)


def fraction(shape: str) -> Input:
    return between(0.02, 0.98, shape)


def rising(shape: str) -> Input:
    return Input(shape, lambda rng, shape, sizes: np.linspace(-3, 3, shape[0]), has_gradient=False)


def below(limit: str, shape: str) -> Input:
    """Integers from 0 up to the size that the word `limit` names."""
    return Input(shape, lambda rng, shape, sizes: rng.integers(sizes[limit], size=shape), has_gradient=False)


def shuffled(shape: str) -> Input:
    return Input(shape, lambda rng, shape, sizes: rng.permutation(shape[0]), has_gradient=False)


def mask(shape: str) -> Input:
    return Input(shape, lambda rng, shape, sizes: rng.random(shape) < 0.5, has_gradient=False)


def definite(shape: str) -> Input:
    """Symmetric, positive definite matrices whose eigenvalues are near 1, so that no determinant overflows."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...], sizes: Sizes) -> np.ndarray:
        root = rng.normal(0, shape[-1] ** -0.5, shape)
        return (root @ root.mT + np.eye(shape[-1])) / 1.8

    return Input(shape, draw)


def fixed(given: Input) -> Input:
    """The same input, with no gradient."""
    return given._replace(has_gradient=False)


class Case:
    """One thing to time.

    Args:
        name: What the tables call it.
        function: Takes the library and the inputs, and returns one tensor.
        inputs: The inputs. A shape by itself stands for normal random numbers.
        layer: If given, it takes the library's `nn` and the sizes, and returns a module. `function` then gets that
            module before its inputs. JAX has no layers, so PyTorch is the only peer of such a case.
        compiles: False if the result's shape depends on the values, so that the case runs only in eager mode.
        is_random: Whether the libraries draw different numbers, so that their results cannot be compared.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *inputs: Input | str,
        layer: Callable[[Any, Sizes], Any] | None = None,
        compiles: bool = True,
        is_random: bool = False,
    ) -> None:
        self.name, self.function, self.layer = name, function, layer
        self.inputs = [normal(each) if isinstance(each, str) else each for each in inputs]
        self.compiles, self.is_random = compiles, is_random

    def arrays(self, sizes: Sizes, dtype: str) -> list[np.ndarray]:
        """Return the inputs, which are the same in every process."""
        rng = np.random.default_rng(0)
        arrays = []
        for each in self.inputs:
            shape = tuple(sizes.get(word) or int(word) for word in each.shape.split())
            array = np.asarray(each.draw(rng, shape, sizes))
            arrays.append(array.astype(dtype) if array.dtype.kind == "f" else array)
        return arrays


def calling(path: str, *inputs: Input | str, **keywords: object) -> Case:
    """Return the case that passes the inputs to one function, such as "sum" or "F.softmax", with these keywords."""

    def function(lib: Any, *tensors: Any) -> Any:
        found = lib
        for part in path.split("."):
            found = getattr(found, part)
        return found(*tensors, **keywords)

    name = " ".join([path.removeprefix("F."), *(f"{key}={value}" for key, value in keywords.items())])
    return Case(name, function, *inputs)


def named(name: str, case: Case) -> Case:
    """Rename a case, to tell it from another one that calls the same function."""
    case.name = name
    return case

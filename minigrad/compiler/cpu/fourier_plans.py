"""Choosing how `fourier.h` computes a transform, and making the tables of constants that it reads.

A *row* is one sequence that is transformed. The kernel puts a different row in each lane of a vector. If there are too
few rows to fill the lanes, or if they are too long for the cache, it *splits* each row into many shorter ones.

The choice depends only on the shapes, so a run repeats bit for bit on any number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from minigrad.compiler.cpu.packing import MAX_VECTOR_BYTES
from minigrad.core import DType

# A butterfly's time for each element grows with its radix. Beyond this prime, Bluestein's method is quicker.
LARGEST_RADIX = 97
# Up to this many rows are split, if both of the shorter lengths can be at least `SHORTEST_FACTOR`.
FEW_ROWS = 4
SHORTEST_FACTOR = 8
# Rows that are longer than this are split however many there are.
LONGEST_IN_CACHE = 1 << 14
# NumPy transforms rows that cannot be split and are longer than this, or than the second limit if they are few.
# At the first limit, each thread needs 32 MiB of scratch memory.
LONGEST_UNSPLIT = 1 << 17
LONGEST_UNSPLIT_IF_FEW = 1 << 12
# NumPy also transforms all rows that are longer than this, whose tables would take too much memory.
LONGEST = 1 << 22


class Plan(NamedTuple):
    """How to compute a transform of rows that fill the lanes. `mg_fourier_plan` in fourier.h describes the fields."""

    n: int
    length: int
    padded: int
    radices: tuple[int, ...]


class Method(NamedTuple):
    """How to compute one op."""

    name: str  # the primitive's
    plans: tuple[Plan, ...]  # one plan, or the two for the columns and the rows of a split row

    @property
    def is_split(self) -> bool:
        return len(self.plans) == 2

    @property
    def n(self) -> int:
        return math.prod(plan.n for plan in self.plans)

    @property
    def function(self) -> str:
        """The name of the entry point in fourier.h, without its element type."""
        return f"mg_split_{self.name}" if self.is_split else f"mg_{self.name}"

    def scratch_size(self, dtype: DType) -> int:
        """Return the number of elements of scratch memory that one thread needs, for the widest vectors."""
        lanes = MAX_VECTOR_BYTES // dtype.itemsize
        two_arrays_of_pairs = 4 * lanes * (max(plan.padded for plan in self.plans) + 1)
        two_copies_of_a_row = (4 * self.n // lanes + 1) * lanes if self.is_split else 0
        return two_arrays_of_pairs + two_copies_of_a_row

    def cycles_per_row(self, dtype: DType) -> int:
        """Return a rough estimate of the clock cycles that one row takes."""
        work = 0
        for plan in self.plans:
            transforms = 1 if plan.padded == plan.length else 2
            work += self.n // plan.n * plan.padded * (transforms * sum(plan.radices) + 12)
        return work * dtype.itemsize // 48


def _radices(length: int, largest: int) -> tuple[int, ...] | None:
    """Return factors of `length` that are 4, 2 or an odd prime up to `largest`, or None if it has a larger prime."""
    found = []
    for radix in (4, 2, *range(3, largest + 1, 2)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    if length > 1:
        return None
    # The last radix needs no multiplications by roots, and a larger one there means fewer calls.
    return tuple(sorted(found)) or (1,)


def _plan(n: int, is_real: bool = False) -> Plan:
    length = n // 2 if is_real and n % 2 == 0 else n
    padded, radices = length, _radices(length, LARGEST_RADIX)
    while radices is None:  # Bluestein's convolution must not wrap around, so it needs 2 * length - 1 elements
        padded = max(padded + 1, 2 * length - 1)
        radices = _radices(padded, 5)
    return Plan(n, length, padded, radices)


@functools.lru_cache(256)
def _method(name: str, n: int, has_few_rows: bool) -> Method | None:
    if n > LONGEST:
        return None
    if has_few_rows or n > LONGEST_IN_CACHE:
        for factor in range(math.isqrt(n), SHORTEST_FACTOR - 1, -1):  # two lengths that are nearly equal are best
            if n % factor == 0 and n // factor <= LONGEST_IN_CACHE:
                return Method(name, (_plan(factor), _plan(n // factor)))
    plan = _plan(n, is_real=name != "fft")
    limit = LONGEST_UNSPLIT_IF_FEW if has_few_rows else LONGEST_UNSPLIT
    return Method(name, (plan,)) if plan.padded <= limit else None


def method_for(name: str, n: int, rows: int) -> Method | None:
    """Return the method for the primitive called `name` on signals of length `n`, or None if NumPy should run it."""
    return _method(name, n, rows <= FEW_ROWS) if rows else None


def _roots(turns: np.ndarray, n: int) -> np.ndarray:
    """Return exp(-2 pi i turns / n) for whole numbers `turns`. The quarter turns, such as -i, are exact."""
    quarters = (8 * turns + n) // (2 * n)  # the nearest number of quarter turns
    return np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-0.5j * np.pi * (4 * turns - quarters * n) / n)


def _counting(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int64)


def _tables_of_plan(plan: Plan) -> np.ndarray:
    """Return the plan's complex constants, one table after another, as a real and an imaginary part in turn."""
    n, length, padded, _ = plan
    tables = [_roots(_counting(padded), padded)]
    if padded > length:
        chirp = _roots(_counting(length) ** 2, 2 * length)
        # The convolution's filter is the conjugate chirp, at the positions from 1 - length to length - 1.
        taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
        tables += [np.fft.fft(taps) / padded, chirp]
    if length < n:  # for `mg_untangle`
        tables.append(_roots(_counting(length // 2 + 1), n))
    return np.concatenate(tables).view(np.float64)


@functools.lru_cache(16)
def tables_for(plans: tuple[Plan, ...], dtype: DType) -> np.ndarray:
    """Return all the constants that fourier.h reads. For a split row, they start with a root for each element."""
    tables = list(map(_tables_of_plan, plans))
    if len(plans) == 2:
        n1, n2 = plans[0].n, plans[1].n
        roots = _roots(np.outer(_counting(n1), _counting(n2)).ravel(), n1 * n2)
        tables = [roots.real, roots.imag, *tables]
    return np.concatenate(tables).astype(dtype)

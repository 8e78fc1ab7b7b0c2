"""Random tensors, such as `mg.random.normal((2, 3))`. `mg.seed` makes them repeatable.

A *draw* is a random value, or the call that makes it. All draws come from one counter-based generator, SplitMix64,
whose state is itself a tensor. A draw is made of ops that round in the same way everywhere, so it gives the same bits
with and without `mg.jit`. It is computed in *doubles* (float64) or integers, and converted to its dtype at the end.

The files, in reading order:

- `stream.py`: the generator, and the random bits and uniform numbers that come from it.
- `sampling.py`: running a sampler, which is one compiled kernel for a large draw in eager mode.
- `settings.py`: checking a draw's parameters, and making its result.
- `continuous.py`: the normal, uniform, gamma and beta draws.
- `discrete.py`: draws of integers, classes, permutations and items.
- `poisson_counts.py`: the op that makes Poisson draws.
- `portable_maths.py`: a logarithm, a sine and an exponential that give the same bits on every back end.
- `gammas.py`: the gamma sampler, its gradient, and the gamma distribution's cumulative distribution function.
- `stirling.py`: formulas with the gamma function that stay accurate for large arguments.

The names that are imported here but are not in `__all__` are for the rest of minigrad and for its tests.
"""

from minigrad.random.continuous import beta, gamma, normal, uniform
from minigrad.random.discrete import bernoulli, categorical, choice, integers, permutation, poisson
from minigrad.random.portable_maths import GAUSSIAN as GAUSSIAN
from minigrad.random.portable_maths import box_muller as box_muller
from minigrad.random.sampling import drawing_once as drawing_once
from minigrad.random.stream import FRACTION as FRACTION
from minigrad.random.stream import GAMMA as GAMMA
from minigrad.random.stream import POSITIONS as POSITIONS
from minigrad.random.stream import RANDOM_BITS as RANDOM_BITS
from minigrad.random.stream import bits_after as bits_after
from minigrad.random.stream import generator as generator
from minigrad.random.stream import seed
from minigrad.random.stream import shuffled as shuffled

__all__ = ["bernoulli", "beta", "categorical", "choice", "gamma", "integers", "normal", "permutation", "poisson"]
__all__ += ["seed", "uniform"]

"""Random tensors, from one counter-based generator (SplitMix64) whose state is itself a tensor.

A draw is made of ops that round the same everywhere, so it gives the same bits with and without `mg.jit`.
"""

from minigrad.random.continuous import beta, gamma, normal, uniform
from minigrad.random.discrete import bernoulli, categorical, choice, integers, permutation, poisson
from minigrad.random.portable_maths import GAUSSIAN as GAUSSIAN
from minigrad.random.portable_maths import box_muller as box_muller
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

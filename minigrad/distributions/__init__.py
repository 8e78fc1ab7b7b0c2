"""Probability distributions, with PyTorch's names, arguments and shapes.

One object holds a *batch* of distributions of one *family*, such as the normal. An *event* is one draw from one
distribution: a number for most families, and a vector for `MultivariateNormal` and `Dirichlet`. The *support* is the
set of events that can occur. A distribution is also a *tree* whose leaves are its parameters, so it can be passed to
`mg.jit`, `mg.grad` and `mg.vmap` just as a list of tensors can.

The files, in reading order:

- `base.py`: the class `Distribution`, with the public methods that every family shares.
- `parameters.py`: reading and checking a family's parameters.
- `all_reals.py`, `positive_reals.py`, `bounded.py` and `discrete.py`: the families, grouped by their support.
- `multivariate.py`: the normal distribution over vectors.
- `compound.py`: distributions that are built from other distributions.
- `divergences.py`: the Kullback-Leibler divergence.
"""

from minigrad.distributions.all_reals import Laplace, Normal, StudentT
from minigrad.distributions.base import Distribution as Distribution
from minigrad.distributions.bounded import Beta, Dirichlet, Uniform
from minigrad.distributions.compound import Independent, MixtureSameFamily
from minigrad.distributions.discrete import Bernoulli, Categorical, Poisson
from minigrad.distributions.divergences import kl_divergence
from minigrad.distributions.multivariate import MultivariateNormal
from minigrad.distributions.positive_reals import Exponential, Gamma, LogNormal
from minigrad.porting import hooks as _porting_hooks

__all__ = ["Bernoulli", "Beta", "Categorical", "Dirichlet", "Exponential", "Gamma", "Independent", "Laplace"]
__all__ += ["LogNormal", "MixtureSameFamily", "MultivariateNormal", "Normal", "Poisson", "StudentT", "Uniform"]
__all__ += ["kl_divergence"]

# Code ported from PyTorch may ask for a name that minigrad lacks. This call makes the error say what to write instead.
_porting_hooks.advise_on_names(__name__)

"""Probability distributions, with PyTorch's names, arguments and shapes. Each is a tree of its parameters."""

from minigrad.distributions.all_reals import Laplace, Normal, StudentT
from minigrad.distributions.base import Distribution as Distribution
from minigrad.distributions.bounded import Beta, Dirichlet, Uniform
from minigrad.distributions.compound import Independent, MixtureSameFamily
from minigrad.distributions.discrete import Bernoulli, Categorical, Poisson
from minigrad.distributions.divergences import kl_divergence
from minigrad.distributions.multivariate import MultivariateNormal
from minigrad.distributions.positive_reals import Exponential, Gamma, LogNormal
from minigrad.porting import hooks as _habits

__all__ = ["Bernoulli", "Beta", "Categorical", "Dirichlet", "Exponential", "Gamma", "Independent", "Laplace"]
__all__ += ["LogNormal", "MixtureSameFamily", "MultivariateNormal", "Normal", "Poisson", "StudentT", "Uniform"]
__all__ += ["kl_divergence"]

_habits.advise_on_names(__name__)

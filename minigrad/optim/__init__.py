"""Optimizers. A config is the rule for one tensor; the adaptor applies it to a whole model."""

from minigrad.core.gradients import GradAdaptor, Gradients, GradientsParams, MultiGradientsParams
from minigrad.optim.adaptor import OptimizerAdaptor
from minigrad.optim.bound import SDG, SGD, Adam, AdamW, RMSprop
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.config import OptimizerConfig, State, WeightDecayConfig
from minigrad.optim.kernels import AdamParams, adamw_update, sgd_update
from minigrad.optim.rules.adam import AdamConfig, AdamWConfig
from minigrad.optim.rules.rmsprop import RMSPropConfig
from minigrad.optim.rules.sgd import SGDConfig
from minigrad.optim.validation import ConfigError

__all__ = [
    "SDG",
    "SGD",
    "Adam",
    "AdamConfig",
    "AdamParams",
    "AdamW",
    "AdamWConfig",
    "ConfigError",
    "GradAdaptor",
    "GradientClippingConfig",
    "Gradients",
    "GradientsParams",
    "MultiGradientsParams",
    "OptimizerAdaptor",
    "OptimizerConfig",
    "RMSPropConfig",
    "RMSprop",
    "SGDConfig",
    "State",
    "WeightDecayConfig",
    "adamw_update",
    "sgd_update",
]

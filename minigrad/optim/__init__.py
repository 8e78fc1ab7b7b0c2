"""Optimizers. A config is the rule for one tensor; the adaptor applies it to a whole model."""

from minigrad.autodiff.grad_adaptor import GradAdaptor
from minigrad.autodiff.gradient_maps import Gradients, GradientsParams, MultiGradientsParams
from minigrad.optim import schedules
from minigrad.optim.accumulator import GradientsAccumulator
from minigrad.optim.adaptor import OptimizerAdaptor
from minigrad.optim.averaging import ExponentialMovingAverage
from minigrad.optim.base_rule import State
from minigrad.optim.bound import SDG, SGD, Adam, AdamW, RMSprop
from minigrad.optim.clipping import GradientClippingConfig, global_norm
from minigrad.optim.config import OptimizerConfig, WeightDecayConfig
from minigrad.optim.kernels import AdamParams, adamw_update, sgd_update
from minigrad.optim.lbfgs import LBFGS
from minigrad.optim.member_configs import per_member
from minigrad.optim.rules.adadelta import AdadeltaConfig
from minigrad.optim.rules.adagrad import AdagradConfig
from minigrad.optim.rules.adam import AdamConfig, AdamWConfig
from minigrad.optim.rules.adamax import AdamaxConfig
from minigrad.optim.rules.adan import AdanConfig
from minigrad.optim.rules.lion import LionConfig
from minigrad.optim.rules.muon import MuonConfig
from minigrad.optim.rules.nadam import NAdamConfig
from minigrad.optim.rules.radam import RAdamConfig
from minigrad.optim.rules.rmsprop import RMSPropConfig
from minigrad.optim.rules.sgd import SGDConfig
from minigrad.optim.schedule_formulas import Formula as _Formula
from minigrad.optim.validation import ConfigError, hyperparameter
from minigrad.porting import hooks as _habits

__all__ = [
    "LBFGS",
    "SDG",
    "SGD",
    "AdadeltaConfig",
    "AdagradConfig",
    "Adam",
    "AdamConfig",
    "AdamParams",
    "AdamW",
    "AdamWConfig",
    "AdamaxConfig",
    "AdanConfig",
    "ConfigError",
    "ExponentialMovingAverage",
    "GradAdaptor",
    "GradientClippingConfig",
    "Gradients",
    "GradientsAccumulator",
    "GradientsParams",
    "LionConfig",
    "MultiGradientsParams",
    "MuonConfig",
    "NAdamConfig",
    "OptimizerAdaptor",
    "OptimizerConfig",
    "RAdamConfig",
    "RMSPropConfig",
    "RMSprop",
    "SGDConfig",
    "State",
    "WeightDecayConfig",
    "adamw_update",
    "global_norm",
    "hyperparameter",
    "per_member",
    "schedules",
    "sgd_update",
]

_habits.advise_on_names(__name__)
_habits.advise_on_attributes(OptimizerAdaptor, "opt")
_habits.advise_on_attributes(LBFGS, "opt")
_habits.advise_on_attributes(_Formula, "scheduler")

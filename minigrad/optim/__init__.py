"""Optimizers, learning-rate schedules, gradient clipping and other aids to training.

An optimizer has two parts, whose names come from Burn, a Rust framework:

- A **config**, such as `optim.AdamConfig`, holds the hyperparameters and the **update rule**, which is the maths that
  gives one parameter its next value. A config never changes.
- The **adaptor**, which `config.init()` returns, is the optimizer itself. It applies the update rule to every
  parameter of a model, and keeps each parameter's **state**, such as its momentum, from step to step.

The **bound forms**, such as `optim.Adam`, also hold the parameters and the learning rate, as PyTorch's optimizers do.

Examples:
    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> opt = optim.SGDConfig().init()
    >>> for _ in range(3):  # the gradient is 2 w, so each step halves w
    ...     _ = opt.step(0.25, [w], (w * w).backward())
    >>> w.item()
    0.125
"""

# The files, in reading order.
#
# A step        adaptor.py            the five stages of a step
#               rules/                the update rules, such as SGD's and Adam's
#               base_rule.py          what the adaptor needs of an update rule
#               config.py             `OptimizerConfig`, which adds validation, `init()` and saving
#               matching.py           pairing each parameter with its gradient
#               groups.py             giving some parameters their own config or learning rate
#               clipping.py           limiting the size of gradients
#               rule_calls.py         calling an update rule, and checking what it returns
#               state.py              keeping, saving and restoring the state
# The rate      rates.py              the forms that a learning rate can take
#               schedules.py          learning rates that change with the step number
#               schedule_formulas.py  printing and pickling schedules
#               schedule_state.py     saving the schedules that have state
#               latest_rate.py        `opt.last_lr`
#               rates_and_limits.py   stage 3 of a step: the rate and the clipped gradients
# Other forms   bound.py              optimizers in PyTorch's style
#               rarer_bound.py        more of them: Adagrad, Adadelta, Adamax, NAdam and RAdam
#               lbfgs.py              L-BFGS, which uses line_search.py
#               levenberg_marquardt.py  an optimizer for sums of squares, which uses row_jacobians.py
#               kernels.py            one in-place update of one tensor
# Aids          accumulator.py        adding up the gradients of micro-batches
#               averaging.py          a moving average of the weights
# Ensembles     member_configs.py     a config for each member
#               ensemble_updates.py   stepping all the members at once
# Config files  validation.py         checking hyperparameters
#               config_files.py       saving and loading configs as JSON
#               burn_files.py         reading the configs that Burn writes
#
# More terms that these files use:
#
# - A "rate" is a learning rate, and a "path" is a parameter's name in its model, such as "encoder.0.weight".
# - A "member" is one of the models of an `nn.Ensemble`, whose parameters are stacked along a first axis.
# - A "scalar" is a 0-d tensor that acts like a Python number: see `ops.operands.scalar`.
# - `mg.jit` "traces" a function: it runs the Python once to note the ops, and then runs compiled code in its place.
#   While it traces, tensors have no values (`current().values_known` is false). So whatever changes at every step is
#   kept in tensors, which compiled code can write, and not in Python attributes. `refuse_while_tracing` tells `mg.jit`
#   of an action that only Python can take, and `outside_trace` makes real tensors that outlive the traced call.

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
from minigrad.optim.levenberg_marquardt import LevenbergMarquardt
from minigrad.optim.member_configs import per_member
from minigrad.optim.rarer_bound import Adadelta, Adagrad, Adamax, NAdam, RAdam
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
from minigrad.porting import hooks as _porting_hints

__all__ = [
    "LBFGS",
    "SDG",  # a deliberate second spelling of SGD
    "SGD",
    "Adadelta",
    "AdadeltaConfig",
    "Adagrad",
    "AdagradConfig",
    "Adam",
    "AdamConfig",
    "AdamParams",
    "AdamW",
    "AdamWConfig",
    "Adamax",
    "AdamaxConfig",
    "AdanConfig",
    "ConfigError",
    "ExponentialMovingAverage",
    "GradAdaptor",
    "GradientClippingConfig",
    "Gradients",
    "GradientsAccumulator",
    "GradientsParams",
    "LevenbergMarquardt",
    "LionConfig",
    "MultiGradientsParams",
    "MuonConfig",
    "NAdam",
    "NAdamConfig",
    "OptimizerAdaptor",
    "OptimizerConfig",
    "RAdam",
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

# Code ported from PyTorch may ask for a name that minigrad lacks, such as `opt.zero_grad`. These calls make the error
# say what to write instead.
_porting_hints.advise_on_names(__name__)
_porting_hints.advise_on_attributes(OptimizerAdaptor, "adaptor")  # these come first, so they win over those for "opt"
_porting_hints.advise_on_attributes(OptimizerAdaptor, "opt")
_porting_hints.advise_on_attributes(LBFGS, "opt")
_porting_hints.advise_on_attributes(LevenbergMarquardt, "opt")
_porting_hints.advise_on_attributes(_Formula, "scheduler")

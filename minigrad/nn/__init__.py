"""Neural-network building blocks, with PyTorch's names, arguments and weight layouts."""

import typing as _typing

from minigrad.autodiff.models import Parameter as Parameter
from minigrad.nn import functional as functional
from minigrad.nn import init as init
from minigrad.nn import utils as utils
from minigrad.nn.activations import *
from minigrad.nn.attention import *
from minigrad.nn.containers import *
from minigrad.nn.convolution import *
from minigrad.nn.ensemble import *
from minigrad.nn.layers import *
from minigrad.nn.losses import *
from minigrad.nn.module import Module as Module
from minigrad.nn.normalization import *
from minigrad.nn.pooling import *
from minigrad.nn.recurrent import *
from minigrad.nn.transformers import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(
        [*(name for name, value in globals().items() if isinstance(value, type)), "functional", "init", "utils"]
    )

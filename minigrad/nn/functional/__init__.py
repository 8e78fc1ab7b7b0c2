"""Layers and losses as functions: `from minigrad.nn import functional as F`."""

import typing as _typing

from minigrad.nn.functional.activations import *
from minigrad.nn.functional.attention import *
from minigrad.nn.functional.classification import *
from minigrad.nn.functional.convolution import *
from minigrad.nn.functional.dense import *
from minigrad.nn.functional.losses import *
from minigrad.nn.functional.normalization import *
from minigrad.nn.functional.pooling import *
from minigrad.nn.functional.resampling import *
from minigrad.ops.exponentials import sigmoid as sigmoid
from minigrad.ops.piecewise import relu as relu
from minigrad.ops.trigonometry import tanh as tanh

if not _typing.TYPE_CHECKING:
    __all__ = sorted([name for name, value in globals().items() if name[0] != "_" and callable(value)])

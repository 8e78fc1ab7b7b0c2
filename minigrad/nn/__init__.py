"""Neural-network building blocks, with PyTorch's names, arguments and weight layouts.

A network is a tree of modules. These terms are used throughout the package:

- A **module** is an object with a `forward` method, which may hold weights and other modules. See `nn.Module`.
- A **parameter** is a tensor of a module that an optimizer trains, such as a weight or a bias.
- A **buffer** is a tensor that moves and is saved with its module but is not trained, such as a running mean.
- A **path** names a module or a tensor by the attributes that lead to it, as in `blocks.0.weight`.
- A parameter is **tied** if several paths lead to it.
- An **ensemble** runs several modules of one architecture, its **members**, as a single module.

A layer's class holds its settings and weights, and most classes leave the computation to a function in `nn.functional`.
The files, in reading order:

- `module.py`: `Module`, the base class, which finds, moves, copies and saves the weights of a tree.
- `layers.py`: linear layers, embeddings, dropout and reshaping.
- `activations.py` and `losses.py`: activation functions and losses, as modules.
- `containers.py`: `Sequential`, and lists and dicts of modules or parameters.
- `init.py`: the ways to choose initial weights.
- `convolution.py`, `pooling.py` and `normalization.py`: the layers of convolutional networks.
- `patches.py`: cutting images into patches, and adding them back.
- `recurrent.py`, `attention.py` and `transformers.py`: layers for sequences.
- `utils.py`: weight normalisation and spectral normalisation.
- `ensemble.py`: `Ensemble`. It uses `same_architecture.py` to check that its members match.
- `module_paths.py`: naming the layer that is running, for error messages and debugging tools.
"""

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
from minigrad.nn.patches import *
from minigrad.nn.pooling import *
from minigrad.nn.recurrent import *
from minigrad.nn.transformers import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(
        [*(name for name, value in globals().items() if isinstance(value, type)), "functional", "init", "utils"]
    )

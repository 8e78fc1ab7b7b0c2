"""Layers and losses as functions, imported with `from minigrad.nn import functional as F`.

These functions own no parameters: the caller passes the weights in. The classes of `nn`, such as `nn.Linear`, hold the
weights and call these functions.

The files, in reading order:

- `dense.py`: the fully connected layer, dropout and embeddings.
- `activations.py`: softmax and the element-wise non-linearities.
- `losses.py`: losses that compare two tensors element by element.
- `classification.py`: cross-entropy and the negative log-likelihood.
- `ctc.py`: the loss for a sequence of labels whose timing is not known, as in speech.
- `normalization.py`: layer, RMS, group, batch and instance normalisation.
- `windows.py`: the geometry of a sliding window, which `convolution.py` and `pooling.py` share.
- `patches.py`: cutting images into the patches that such a window covers, and adding them back.
- `attention.py`: scaled dot-product attention and rotary position embeddings.
- `resampling.py`: padding and resizing images, and reading them at arbitrary points.
- `fusing.py`: a helper that runs several element-wise ops as one.
- `lengths.py`: a helper that masks the padding of sequences, for the recurrent layers.

Most files follow one pattern. A public function checks its arguments and then applies a *composite*, which is an op
whose *definition* is a short function written in simpler ops. The definition is the place to read the maths. A *kernel*
is faster code, kept elsewhere in the package, that may run in the definition's place. A `composite` comes with a
hand-written derivative rule, called its vjp (vector-Jacobian product), whereas an `inlined_composite` is differentiated
through its definition.
"""

import typing as _typing

from minigrad.nn.functional.activations import *
from minigrad.nn.functional.attention import *
from minigrad.nn.functional.classification import *
from minigrad.nn.functional.convolution import *
from minigrad.nn.functional.ctc import *
from minigrad.nn.functional.dense import *
from minigrad.nn.functional.losses import *
from minigrad.nn.functional.normalization import *
from minigrad.nn.functional.patches import *
from minigrad.nn.functional.pooling import *
from minigrad.nn.functional.resampling import *
from minigrad.ops.exponentials import sigmoid as sigmoid
from minigrad.ops.piecewise import relu as relu
from minigrad.ops.trigonometry import tanh as tanh

if not _typing.TYPE_CHECKING:
    __all__ = sorted([name for name, value in globals().items() if name[0] != "_" and callable(value)])

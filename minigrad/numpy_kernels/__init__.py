"""NumPy forms of composites and of optimizers' rules: few passes and few temporaries, for eager mode's speed.

Nothing here defines anything. Each form registers itself against a definition, is tested against that, and
declines a case that it would get wrong, such as a NaN where `chain` gives zero.
"""

from minigrad.core.kernel_registry import ON_DEMAND
from minigrad.numpy_kernels import convolutions, elements, extremes, losses, norms, pools, rows  # noqa: F401

ON_DEMAND["assignments_of"] = "minigrad.numpy_kernels.updates"  # `minigrad.optim` loads on first use

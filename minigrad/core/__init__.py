"""Tensors, ops and the tape: all of autodiff. Nothing here imports the rest of minigrad.

Read `primitive.py`, `tensors.py`, `tape.py` and `ops/arithmetic.py`, in that order.
"""

# Tensor's methods are ops, and ops make tensors. The loop is closed by loading this module first;
# the ops look up `tensors.Tensor` only when they run.
from minigrad.core import tensors as tensors

"""NumPy kernels: handwritten, faster implementations of common ops and of an optimizer's step, for eager mode.

A *composite* op, such as layer norm, is defined in terms of other tensor ops. Its definition is easy to read, but makes
many passes over memory and many temporary arrays. A *kernel* computes the same result in fewer passes. Nothing here
defines what an op means: each kernel is registered for a definition, and is tested against that definition. These
kernels run the calls that get no compiled kernel from `minigrad/eager/`, such as small ones.

Most kernels are a pair of functions on NumPy arrays, which `core/kernel_registry.py` describes in full:

- `name(xp, *inputs, **attrs)` returns the op's result, and what to save for the backward pass. `xp` is the array
  module, and `attrs` are the op's arguments that are not tensors.
- `name_vjp(needs, g, out, saved, *inputs, **attrs)` is the *vjp* (vector-Jacobian product). From the gradient `g` of
  the result `out`, it returns a gradient for each input. `needs` says which inputs need one.

Either function may *decline* a call by returning `None`, and the definition then runs instead. A kernel declines any
case that it might get wrong, which is usually one that involves a NaN (see `scratch.unless_nan`).

The files, in reading order:

- `scratch.py` has the helpers that the kernels share.
- `elements.py` has GELU, the derivatives of ReLU and tanh, and normal random numbers.
- `rows.py` has the linear layer, softmax and attention.
- `losses.py` has cross-entropy, `norms.py` has the normalisation layers, and `extremes.py` has argmax and argmin.
- `products_of_many.py` has the derivatives of `prod` and `cumprod`, and `lengths.py` has the usual norm.
- `pools.py` has pooling, and `convolutions.py` has convolution and its transpose.
- `alignments.py` has the loop over time steps of the CTC loss.
- `flat_programs.py` turns an optimizer's update rule into NumPy calls, with which `updates.py` takes a whole step.
"""

from minigrad.core.kernel_registry import ON_DEMAND
from minigrad.numpy_kernels import (  # noqa: F401
    alignments,
    convolutions,
    elements,
    extremes,
    lengths,
    losses,
    norms,
    pools,
    products_of_many,
    rows,
)

# `updates` registers the kernel for `assignments_of`, the function in `optim/rule_calls.py`. It is imported only when
# that kernel is looked up, because it imports `minigrad.optim`, which should load only when it is used.
ON_DEMAND["assignments_of"] = "minigrad.numpy_kernels.updates"

"""Complex values, each of which is a pair of real tensors.

The pair is a tree, like a tuple of two tensors. So the tape, `mg.jit`, `mg.vmap`, the loops and the exporters only ever
see real tensors, and none of them needs to know of complex numbers. Nor do derivatives need a convention: the gradient
for `z` is the pair of the gradients for `z.real` and for `z.imag`.

The files, in reading order:

- `pairs.py` has the class of the pair, and makes pairs out of complex numbers and arrays.
- `formulas.py` has the element-wise functions, such as division and the square root, in terms of the two parts.
- `versions.py` derives the complex version of every other op from its kind, which is linear or bilinear.

`ops/complex_operands.py` explains how a call such as `mg.exp(z)` gets here.
"""

"""The tensor operations, such as `mg.add`, `mg.sum` and `x[key]`. The package `minigrad` exports the public ones.

Terms:

- A *primitive* is an op with its own entry in the table of ops (see `core/primitive.py`). The entry holds the op's
  forward computation, its derivative and, for many ops, an expression in C. Primitives are named in capitals: `ADD`.
- A public function, such as `add`, checks and converts its arguments, and then applies primitives. Most functions have
  no primitive of their own. They are written in other ops, so their derivatives follow by the chain rule.
- *Attributes* (`attrs`) are the arguments of a primitive that are not tensors, such as an axis.
- A *derivative rule* turns `g`, the gradient of an op's result, into the gradient of one input. An op's `vjp`, or
  vector-Jacobian product, has one for each input. The *backward sweep* calls them as it walks back along the tape.
- A *batching rule* tells `mg.vmap` how to apply an op to a whole stack of examples at once.
- `xp` is the array module that a forward computes with: NumPy on the CPU, and CuPy on a GPU.
- A *weak scalar* is a 0-d tensor that takes on the dtype of the tensor that it meets, as a Python number does.
- In *eager mode* each op runs as Python reaches it. Under `mg.jit` the ops are *traced* into a graph instead, and the
  values of tensors are not known until the compiled graph runs.

Read these files first, in this order:

    basics.py           add, multiply, sum and matmul, each beside its derivative
    elementwise.py      the helpers that define and run element-wise ops, and `chain`
    operands.py         turning arguments into tensors of one dtype
    families.py         the shape rules and batching rules that ops of one kind share
    views.py            reshape, transpose and broadcast_to
    data_movement.py    the primitives that slice, gather, scatter and join
    indexing.py         x[key]
    writes.py           x[key] = value, `assign` and +=
    composites.py       ops that are defined in other ops, but can run as one kernel

The other files can be read in any order:

    element-wise maths    arithmetic, exponentials, trigonometry, piecewise, special, logic, floats, shifts
    along axes            reductions, cumulative, statistics, signals, ordering, searching, unique_elements
    products              products, broadcast_products, einstein_summation
    for other packages    fourier, which has the primitives of `mg.fft`, and complex_operands
    making and arranging  creation, copies, joining, repeats, grids, diagonals
    more indexing         at, putting, taking, dynamic_slices
    other libraries       interop, numpy_callers, as_numpy, array_api, einops_backend
    support               axes, checks, failures, undo, unrounding, squared_roots, sorted_order
"""

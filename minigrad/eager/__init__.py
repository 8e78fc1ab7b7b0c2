"""Compiled kernels for the large ops of eager mode, in which each op runs as soon as Python reaches it.

A *kernel* is a faster implementation of an op. Most kernels here are not written by hand: the op's definition or
derivative rule is *traced* (run once, to note its tensor ops as a graph), and the compiler of `mg.jit` turns the graph
into C. A kernel may *decline* a call by returning `None`, and the op then runs on NumPy.

A kernel is compiled for a fixed size, but a batch may have any size. These terms describe how the two are matched:

- A *row* is a slice of an input along axis 0 that the op treats independently, such as one image of a batch.
- A *tile* is a fixed number of rows. A kernel is compiled for one tile, and called once for each tile of the input.
- A *part* is a run of consecutive tiles, which one thread processes.
- A *total* is the gradient of an input that all rows share, such as a weight. Each tile adds its share to the total.
- A *residual* is an intermediate value that a forward kernel saves for its backward kernel.
- A *vjp* (vector-Jacobian product) turns the gradient `g` of an op's result into the gradients of the op's inputs.

The files, in reading order:

- `routes.py` decides which calls get a compiled kernel. The other files, and the compiler, load at the first such call.
- `elements.py`, `along_axes.py`, `indexed.py` and `selection.py` have the kernels that serve a whole family of ops at
  any shape: element-wise ops, reductions and running totals, gathers and scatters, and `top_k`. `strided.py` runs
  element-wise kernels and copies on arrays of any strides. The C files of the same names hold the loops, and `parts.h`
  hands their work to threads.
- `layers.py` says what a row is for softmax, layer norm, pooling, linear layers and convolution.
- `kernels.py` traces a function, or its derivative, for one tile.
- `tiles.py` compiles the traced graph, and `tiles.c` runs the result over all the tiles.
- `cache.py` keeps the kernels, `libraries.py` builds and loads their C, and `notices.py` tells the user of long waits.
- `channel_norms.py` has batch, instance and group norm, whose rows are not independent.
- `recurrence.py` has the recurrent layers, and `residuals.py` splits their graph into a forward and a backward graph.
- `attention.py` and `attention.c` run the compiler's handwritten attention kernel.
- `fourier.py` and `fourier.c` run the compiler's handwritten Fourier transforms.
- `draws.py` runs a large random draw as one kernel.
- `factorisation_routes.py`, `factorisations.py` and `lapack_batches.py` run large linear algebra.
- `updates.py` and `single_updates.py` compile the update rules of optimizers.
"""

from minigrad.eager import factorisation_routes, routes  # noqa: F401

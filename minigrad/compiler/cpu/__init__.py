"""The CPU back end, which turns the ops of a graph into C, and runs that C on several threads.

`compiler/pipeline.py` drives it. The graph is first *lowered*: translated into the simple ops, buffers and values that
`compiler/ir.py` defines.

Terms:

- A **fused kernel** (`FusedKernel`) is a group of ops that run as one loop, or a single op such as a matrix product.
  A `KernelSource` is the text of a C function that computes a fused kernel.
- A **tile** is a piece of a kernel's work, such as some rows of its result, whose data is small enough to stay in
  the cache.
- A **region** is a series of kernels that are all applied to one tile before the next tile is begun.
- A **part** is a group of a region's tiles, next to each other, that one thread takes at a time.
- A **plan** lists kernels, regions and loops in the order in which they run.
- A **carry** is a value that a loop, such as `mg.scan`, passes from one iteration to the next.
- The **arena** is the one block of memory that holds all the temporary buffers.
- A **window** is a buffer with no memory of its own, which points into another buffer, say at the current tile.
- To **pack** a matrix is to copy it into the order in which the matrix product reads it.
- A **lane** is one element of a vector register.

The files, in reading order:

1. Replacing ops while the graph is lowered: `convolution.py` and `attention.py` call handwritten C through
   `handwritten_kernels.py`, `fourier.py` calls the transform that `fourier_plans.py` chooses, and
   `inner_indices.py` reorders gathers and scatters.
2. Passes that rewrite ops: `product_into_loop.py`, `merge_weight_gradients.py`, `packing.py` and
   `cache_conflicts.py`.
3. Making the plan: `plans.py` drives `parallel_loops.py`, `independent_loops.py`, `fuse_concat.py`,
   `in_place_carries.py` and `scalarisation.py`, and then `tiling.py`, `regions.py` and `region_tiles.py`.
   `plan_text.py` prints a plan.
4. Writing C: `kernels.py`, `fused_loops.py`, `running_totals.py`, `range_checks.py`, `factorisations.py` and
   `sorting.py` write single kernels, and `emit.py` puts the whole file together. `vector_maths.py` makes fused loops
   call the functions in `maths/`, and `blocked_kernels.py` calls the larger factorisations.
5. Running it: `program.py` calls the compiled code, `threads.py` and `pool.c` provide the threads, and `bridge.py` and
   `bridge.c` do in C the work that Python would do around each call.
6. Handwritten headers that are pasted into the generated file: `prelude.h`, `lanes.h`, `calls.h`, `workers.h` and
   `timers.h` are support code. `exponentials.h`, `functions.h` and `maths/` hold vectorised maths. `matrices.h` holds
   the small factorisations, and `blocks.h` and `blocked_*.h` hold the larger ones. `matmul.h` holds the matrix product,
   on which `convolution.h`, `winograd.h`, `attention.h` and `fourier.h` build.

`sizes.py` has two small functions for rounding up, which several of these files use.
"""

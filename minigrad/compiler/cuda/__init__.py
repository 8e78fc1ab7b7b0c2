"""The compiler's target for GPUs. It writes CUDA from the same fused kernels as the C target, and runs it through CuPy.

A small kernel takes less time to run than to launch. So this target packs many fused kernels into each CUDA kernel,
and replays whole series of launches as CUDA graphs.

CUDA's own terms:

- The **host** is the CPU, which **launches** kernels by putting them on a **stream**, a queue that a GPU works through.
- A kernel runs as many **threads**, in **blocks** (here of 256). Only the threads of one block can wait for each other,
  at a **barrier**. A **warp** is 32 threads of a block that run together.
- A **CUDA graph** is a captured series of launches, which one call replays. It is unrelated to a traced graph.

This package's terms:

- A **fused kernel** is a group of ops that run as one loop, or a single op such as a matrix product.
- A **part** is the CUDA function for one fused kernel. A CUDA kernel calls one or more parts.
- A **task** is some work for one device, such as a part, together with the buffers that it reads and writes.
- A **level** is a set of tasks that need nothing from each other.
- **Effort** is a rough estimate of time. One block of a simple element-wise part has an effort of 1.
- The **arena** is the one block of memory that a program has on each GPU.
- The **upload buffer** is the section of the arena that the host fills in each call.
- A **check** is an op that can fail at run time, such as a test that an index is in range.
- The **flag** is the first word of the arena. A check that fails sets it, and the host reads it to raise the error.

The files, in reading order:

- `thread_mapping.py` turns loops into threads.
- `kernels.py` writes the part for each family of ops, with help from `fused_loops.py`, `products.py` and `matrices.py`.
- `tasks.py` sorts the parts into levels, and plans their memory.
- `emit.py` packs the levels into CUDA kernels, and writes the source. The `.cuh` files are its hand-written headers.
- `program.py` compiles that source and runs it, using `uploads.py`, `cuda_graphs.py` and `cublas.py`.
- `scalars_to_gpu.py` is the one pass that only this target has.
- `stopwatch.py` times the launches, for the report of `mg.jit`.
- `updates.py` stands apart: it makes eager mode's kernels for `adamw_update` and `sgd_update`.
"""

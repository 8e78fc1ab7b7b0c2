"""The compiler, which turns a traced graph of tensor ops into C or CUDA, and loads the result as running code.

`mg.jit`, `mg.export` and the kernels of eager mode all use it. Set `MINIGRAD_SHOW_IR=1` to see each of its stages.

Terms:

- The **IR** (intermediate representation) is the program as the compiler holds it: a list of ops on flat buffers.
- **Lowering** translates a graph into the IR. A **pass** is a function that rewrites the IR into a better equivalent.
- A **target** is a kind of output: C for this processor, CUDA, or portable C.
- A **kernel** is one generated function. A **fused kernel** is the group of ops that it computes.
- **State** is the tensors that outlive a call, such as weights. A **store** is an op that overwrites state.
- A **check** is an op that can raise an error, such as the test that an index is in range.
- A **temporary** holds an intermediate result. All temporaries share one block of memory, the **arena**.
- A **product** is a matrix product.
- The **host** is the CPU that runs Python, as opposed to a GPU.

Read these files first, in this order:

- `ir.py` defines buffers, values and ops, and `ir_text.py` prints them.
- `pipeline.py` lists the passes and runs the compiler from end to end.
- `lowering.py` translates a graph into ops. `lowered_loops.py` describes a loop, such as `mg.scan`, in the IR.
- `simplify.py`, `sum_after_loop.py`, `long_sums.py` and `in_place_writes.py` hold the passes that all targets share.
  `verifier.py` checks their work in tests.
- `fuse.py` groups the ops into kernels, and `memory.py` gives each temporary its place in the arena.
- `c_text.py`, `fused_loop_body.py`, `data_movement.py` and the headers in `functions/` provide the code that is the
  same in C and in CUDA.
- `cpu/`, `cuda/` and `portable/` are the three targets.

The other files build the generated code, cache it and time it:

- `code_cache.py` finds code that was already made for a graph of the same structure.
- `compilers.py` finds a C compiler, and `toolchain.py` runs it, with help from `windows.py` on Windows.
- `disk_cache.py` keeps compiled libraries between runs of Python.
- `background.py` compiles in another thread.
- `timing.py` measures where the time of a compiled call goes.
"""

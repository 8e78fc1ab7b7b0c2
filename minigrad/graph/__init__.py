"""Graphs: functions written down as lists of ops, and the tracer that makes them from Python code.

`mg.jit`, the loops in `transforms/` and the kernels of eager mode all start by tracing a function. The compiler and the
exporters then read the graph, and never see the Python.

Terms:

- To **trace** a function is to run it on tensors that have shapes but no values, and to note each op that it applies.
- A **graph** is the result. It is pure: it computes outputs from inputs, and reads and changes nothing else.
- **State** is the tensors that a function reads without getting them as arguments, such as parameters. Each is an extra
  input of the graph, and if the function writes into it, its new value is an extra output, called an **update**.
- A **composite** is an op that is defined in terms of other ops, such as `softmax`.
- A **body** is a graph inside an op: the definition of a composite, or one iteration of a loop.
- A **carry** is a value that one iteration of a loop hands to the next.
- The **host** is the Python side of a compiled call. It supplies numbers such as the learning rate.

The files, in reading order:

1. `graphs.py` has the data structure: `Var`, `Call` and `Graph`.
2. `layouts.py` says where the elements of a view lie in the memory that it shares.
3. `tracing.py` has the tracer, which also turns views and in-place writes into pure ops.
4. `evaluation.py` runs a graph on tensors, so that it can be differentiated, or batched by `mg.vmap`.
5. `loop_tracing.py` traces one iteration of a loop.
6. `loops.py` has `Loop`, which holds such an iteration, and finds which of its values depend on which.
7. `cache_key.py` turns a graph's structure into a key for caches.
8. `analysis.py` answers small questions about a graph without running it.
9. `purity.py` proves from bytecode that a method needs to be traced only once.
"""

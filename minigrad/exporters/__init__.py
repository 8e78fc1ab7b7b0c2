"""`mg.export`: writing a function, with its weights, to a C file or an ONNX file that runs without Python.

Exporting starts as `mg.jit` does. The function is *traced*: its Python runs once on example inputs, and its ops are
collected in a graph. A writer then turns the graph into a file. Read the modules in this order:

1. `formats.py` is `mg.export` itself. It checks the arguments and picks a writer.
2. `traces.py` traces the function, and makes sure that this one trace is right for every later call.
3. `c_files.py` writes a C file and its header, with the compiler's help.
4. `onnx_files.py` writes an ONNX file. The package `onnx_graphs/` translates the ops for it.
5. `size_uses.py` finds Python code that branches on the batch size, which an ONNX file could not imitate.

These modules share three terms:

- The *state* is every tensor that the function uses without receiving it as an argument, such as the weights.
- A *check* is an op that fails if a value is out of range, such as an index that is too large.
- A *refusal* is a `JitError` that says what cannot be exported, on which of the user's lines, and what to do instead.
"""

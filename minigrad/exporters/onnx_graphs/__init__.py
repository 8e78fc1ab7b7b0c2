"""Translating a traced graph into the ops of ONNX, a standard file format for graphs of tensor ops.

The result is plain Python data, so nothing here needs the `onnx` package: only `exporters/onnx_files.py` does. A
*translator* is a function that adds the ONNX nodes for one minigrad op. ONNX Runtime is the program that the files are
tested with, and many translators work around a type or a special value that it handles differently from NumPy. Read the
modules in this order:

1. `nodes.py` defines the graph: `Value`, `Node` and `Block`.
2. `translation.py` walks a traced graph, calls a translator for each op, and translates loops and checks itself.
3. `elementwise.py`, `moves.py` and `layers.py` hold the translators.
4. `batches.py` merges the graphs for several batch sizes into one graph that accepts any size.
"""

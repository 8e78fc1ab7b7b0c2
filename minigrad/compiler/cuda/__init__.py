"""The GPU back end: it writes CUDA from the same fused steps as C, and runs it through CuPy."""

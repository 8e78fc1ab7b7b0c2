"""From a graph to running code: lower, simplify, fuse, plan memory, emit C or CUDA, and load it."""

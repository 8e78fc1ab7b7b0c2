"""`mg.jit`: record -> simplify -> fuse -> plan memory -> emit C or CUDA -> run. It knows only primitives."""

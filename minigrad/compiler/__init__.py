"""`mg.jit`: record -> simplify -> fuse -> plan memory -> emit C -> run. It knows only primitives."""

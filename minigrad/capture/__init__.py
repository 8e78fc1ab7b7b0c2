"""`mg.jit`: which arguments a recording fits, whether the Python around it has changed, and its replay."""

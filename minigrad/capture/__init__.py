"""`mg.jit`: which arguments a trace fits, whether the Python around it has changed, and its replay."""

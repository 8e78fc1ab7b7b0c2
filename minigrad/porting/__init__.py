"""Porting hints: error messages that tell a user of PyTorch, JAX or NumPy what to write in minigrad.

For example, `x.clone()` raises an `AttributeError` that ends with "For `x.clone()`, write `x.copy()`." A hint is never
an alias. The foreign code still fails, and only its message changes.

The files, in reading order:

- `table.py` lists the hints, one to a line.
- `advice.py` parses that table, and finds the hints that fit a missing name or a failed call.
- `hooks.py` attaches the hints to classes, modules and functions, so that their errors carry them.
- `rewriter/` is `python -m minigrad port`, which applies the table to a whole program.
"""

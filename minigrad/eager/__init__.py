"""Eager mode on the compiler's kernels. A large op is traced from its definition, compiled once, and cached.

`routes.py` says which calls go this way. The rest of the package, and the compiler, load when the first one does.
"""

from minigrad.eager import routes  # noqa: F401

"""Where this Python is running, for the few places that have to know."""

import sys

# Pyodide, the Python of JupyterLite. It starts no threads and no other programs, so it has no C compiler either.
IN_A_BROWSER = sys.platform == "emscripten"


def is_interactive() -> bool:
    """Whether someone sees what is written to stderr as it comes, in a terminal or a notebook."""
    return bool(sys.stderr) and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))

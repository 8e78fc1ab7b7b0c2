"""Facts about where this Python is running: in a browser or not, and with or without a person watching."""

import sys

# Whether this is Pyodide, the Python of JupyterLite. It can start neither threads nor other programs, so it has no C
# compiler either.
IN_A_BROWSER = sys.platform == "emscripten"


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook, where someone sees the output as it is written."""
    return bool(sys.stderr) and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))

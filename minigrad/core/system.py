"""What this Python cannot do, for the few places that have to know."""

import sys

# Pyodide, the Python of JupyterLite. It starts no threads and no other programs, so it has no C compiler either.
IN_A_BROWSER = sys.platform == "emscripten"

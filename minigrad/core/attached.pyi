# Editors and type checkers read this stub instead of attached.py, so they see the methods that are added at run time.
from minigrad.methods import Methods

class Attached(Methods): ...

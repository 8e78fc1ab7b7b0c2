# What editors and type checkers see in place of the bare class.
from minigrad.methods import Methods

class Attached(Methods): ...

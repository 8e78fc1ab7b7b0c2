"""Functions that turn a function into another: derivatives, batching, and substitute weights."""

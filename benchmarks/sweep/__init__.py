"""The sweep, which times every public op, layer, loss, distribution and transform beside PyTorch and JAX.

Run it from the project's root with `python -m benchmarks.sweep`. It prints the worst cases first.

A *case* is a function that is written once, in minigrad's spelling, on a library that it gets as its argument `lib`.
What is timed is the value and the gradient of `(function(lib, *inputs) * weights).sum()`, for random weights.

- `cases.py` says how a case and its inputs are described.
- `ops.py`, `layers.py` and `programs.py` are the tables of cases. `tests/test_sweep.py` fails if they miss anything.
- `in_pytorch.py` and `in_jax.py` provide minigrad's names in each peer, written as that peer's users would.
- `measure.py` times one contender, in a process of its own, and `__main__.py` compares the contenders.
"""

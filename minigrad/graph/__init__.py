"""A traced function as a value: a pure graph of ops, with its state as inputs and outputs."""

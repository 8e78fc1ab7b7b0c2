"""The tensor as data, the table of ops, and `apply`, with what they stand on. Nothing here imports another part."""

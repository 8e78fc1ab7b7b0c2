"""The CPU back end: it packs weights, cuts steps into tiles for the caches and the threads, and writes C."""

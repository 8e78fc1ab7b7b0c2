"""Rounding sizes up, as the CPU back end does whenever it divides work or memory into whole blocks."""


def ceil_div(size: int, block: int) -> int:
    """Return how many blocks it takes to cover `size`, which is `size / block` rounded up."""
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    """Return the smallest multiple of `block` that is at least `size`."""
    return ceil_div(size, block) * block

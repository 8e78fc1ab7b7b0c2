"""Data sets, and feeding them to a model in batches."""

from minigrad.data.datasets import digits, fashion_mnist, mnist
from minigrad.data.idx import read_idx
from minigrad.data.loader import DataLoader

__all__ = ["DataLoader", "digits", "fashion_mnist", "mnist", "read_idx"]

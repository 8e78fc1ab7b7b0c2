"""Data sets, and feeding them to a model in batches."""

from minigrad.data import augment
from minigrad.data.collation import pad_sequence
from minigrad.data.datasets import digits, fashion_mnist, mnist
from minigrad.data.idx import read_idx
from minigrad.data.indexed import Dataset, Subset, TensorDataset, random_split
from minigrad.data.loader import DataLoader
from minigrad.data.samplers import WeightedRandomSampler
from minigrad.porting import hooks as _habits

__all__ = [
    "DataLoader",
    "Dataset",
    "Subset",
    "TensorDataset",
    "WeightedRandomSampler",
    "augment",
    "digits",
    "fashion_mnist",
    "mnist",
    "pad_sequence",
    "random_split",
    "read_idx",
]

_habits.advise_on_names(__name__)

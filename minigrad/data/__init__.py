"""Data sets, and the loader that feeds them to a model in batches.

An *item* is one example, such as an image with its label. A *data set* is any object that has a length and gives its
items by index. A *batch* is several items stacked along a new first axis, and a *pass*, or epoch, is one loop over a
loader. A *sampler* is an iterable of indices that chooses the items of a pass.

The files, in reading order:

- `datasets.py` has the ready-made data sets, and `idx.py` reads the format of their files.
- `indexed.py` has `Dataset`, `TensorDataset`, `Subset` and `random_split`.
- `loader.py` has `DataLoader`, which decides the order of the items and keeps track of its position.
- `sources.py` fetches the items of a batch, `reading.py` converts and checks arrays, and `collation.py` stacks items.
- `samplers.py` has `WeightedRandomSampler`.
- `provenance.py` checks that a resumed run has the same data as the saved run, by means of `fingerprints.py`.
- `augment.py` changes the images of a batch at random.
"""

from minigrad.data import augment
from minigrad.data.collation import pad_sequence
from minigrad.data.datasets import digits, fashion_mnist, mnist
from minigrad.data.idx import read_idx
from minigrad.data.indexed import Dataset, Subset, TensorDataset, random_split
from minigrad.data.loader import DataLoader
from minigrad.data.samplers import WeightedRandomSampler
from minigrad.porting import hooks as _porting_hints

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

_porting_hints.advise_on_names(__name__)

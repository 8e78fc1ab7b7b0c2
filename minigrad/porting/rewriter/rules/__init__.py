"""The rules: the ports that depend on a call's arguments or surroundings, and so cannot be rows of the table of hints.

A function with the decorator `rule` has PyTorch's own signature, and returns the new code. `../calls.py` explains that.

- `shapes.py`: `size`, `view`, `transpose`, `repeat`, `split`, `scatter` and the like.
- `reductions.py`: `max`, `sort`, `std`, `median` and other arithmetic that has NumPy's meaning in minigrad.
- `creation.py`: making tensors, random draws, dtypes and devices.
- `writes.py`: changing a tensor in place, and `.data`.
- `gradients.py`: `backward`, `step`, `zero_grad`, `.grad` and clipping.
- `optimizers.py` and `schedulers.py`: making them, parameter groups, and the learning rate.
- `modules.py`: layers, models and packed sequences.
- `custom_functions.py`: `autograd.Function`.
- `loaders.py`: `DataLoader` and its batches.
- `saving.py`: `torch.save` and `torch.load`.
"""

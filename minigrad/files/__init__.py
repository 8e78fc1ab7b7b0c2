"""Reading and writing files of tensors, so that neither a crash nor a bad file leaves anything half done.

The files, in reading order:

- `weights.py` saves and loads a model's weights. `minigrad/checkpoint.py` does the same for a whole training run.
- `tensor_files.py` writes and reads the format, which is safetensors with a checksum added.
- `loading.py` copies saved values into existing tensors. It checks all of them before it writes any.
- `atomic.py` replaces a file atomically: a crash leaves either the whole old file or the whole new one.
- `sharded.py` reads a model that is split over several files, called shards.

A tensor's "path" is its name in its model, such as "0.weight". A "tied" tensor is one that a model uses in several
places, so it has several paths.
"""

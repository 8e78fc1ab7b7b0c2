"""Data parallelism: `Replicas` for several devices in one process, and `World` for several processes.

Each batch is divided by rows into *shards*, and a copy of the model computes the gradients for each shard. The mean of
those gradients, weighted by the shards' sizes, is the gradient of the whole batch if the loss is a mean over rows. In
one process, each copy is called a *replica*. With MPI (the Message Passing Interface), each process is called a *rank*.
"""

# The files, in reading order:
#
# - `replicas.py` has `Replicas`, which runs a function on every device at once.
# - `shards.py` divides a batch, and joins the results.
# - `mirror.py` keeps the replicas equal to the model.
# - `streams.py` gives each replica and each rank its own random numbers.
# - `world.py` has `World`, which averages gradients over the ranks.
# - `channel.py` sends the messages between the ranks.
# - `sharded_loader.py` gives each rank its rows of each batch.

from minigrad.parallel.replicas import Replicas
from minigrad.parallel.world import World

__all__ = ["Replicas", "World"]

"""Data parallelism: `Replicas` for several devices in one process, and `World` for several processes."""

from minigrad.parallel.replicas import Replicas
from minigrad.parallel.world import World

__all__ = ["Replicas", "World"]

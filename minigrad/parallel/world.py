"""Data parallelism over several processes, on MPI."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from minigrad import random
from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.gradient_maps import Gradients, GradientsParams
from minigrad.autodiff.models import Model, named_parameters, saved_tensors
from minigrad.checkpoint import Checked, Loaders, Optimizers, check_checkpoint, write_checkpoint
from minigrad.core import Tensor, float32, host_only, no_grad
from minigrad.core.errors import CheckpointError, ShapeError
from minigrad.data.loader import DataLoader, settings_of
from minigrad.files.atomic import FilePath
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.writes import to_the_end
from minigrad.optim.matching import match_gradients
from minigrad.parallel.channel import connect
from minigrad.parallel.sharded_loader import ShardedLoader
from minigrad.parallel.streams import branches

M = TypeVar("M", bound=Model)

_RANK_STATES = "random.ranks"  # in a checkpoint: each rank's generator


class World:
    """This process's place in an MPI job. Every rank must call the same methods, in the same order.

    From the moment one is made, an uncaught exception on any rank ends the whole job. An error
    inside a method is raised on every rank. Under `mpiexec -n 2`:

    >>> from minigrad import parallel
    >>> world = parallel.World()  # doctest: +SKIP
    >>> model = world.broadcast(nn.Linear(1, 1, bias=False))  # doctest: +SKIP
    >>> for (x,) in world.shard(mg.data.DataLoader([[1.0], [2.0], [9.0]], batch_size=3)):  # doctest: +SKIP
    ...     world.all_reduce(model, model(x).mean().backward(), weight=len(x))[model.weight]
    tensor([[4.]])
    """

    def __init__(self) -> None:
        host_only("joining an MPI job", "Make the World once, outside the function.")
        self._channel = connect()
        self._compared: set[frozenset[int]] = set()  # the models whose weights were found equal on all ranks

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._channel.rank

    @property
    def size(self) -> int:
        """How many processes there are."""
        return self._channel.size

    @property
    def local_rank(self) -> int:
        """This process's number among those on its machine, as in `f"cuda:{world.local_rank}"`."""
        return self._channel.local_rank

    def broadcast(self, model: M) -> M:
        """Give every rank the parameters and buffers of rank 0, and a random stream of its own. Returns `model`."""
        tensors: dict[Tensor, str] = {}

        def describe() -> list[str]:
            for path, tensor in sorted(saved_tensors(model).items()):
                tensors.setdefault(tensor, path)
            return [_line(path, tensor) for tensor, path in tensors.items()]

        self._agree("world.broadcast", "models", lambda: (describe(), None))
        for tensor in tensors:
            values = tensor.numpy()
            self._channel.copy_from_first(values)
            tensor.assign(Tensor(values, device=tensor.device))
        self._branch_off(random.generator)
        return model

    def shard(self, loader: DataLoader) -> DataLoader:
        """A loader that yields this rank's rows of each batch of `loader`, which holds all the data on every rank.

        So `batch_size` counts the rows of all ranks together. A batch with fewer rows than there are ranks
        leaves the last ranks with empty tensors.
        """

        def describe() -> tuple[list[str], None]:
            if not isinstance(loader, DataLoader) or isinstance(loader, ShardedLoader):
                raise TypeError(f"shard takes a DataLoader that is not sharded yet, not a {type(loader).__name__}.")
            return [f"{name}={value}" for name, value in settings_of(loader).items()], None

        self._agree("world.shard", "loaders", describe)
        return ShardedLoader(loader, self._channel)

    @no_grad()
    def all_reduce(self, model: Model, grads: AnyGradients | None, weight: float = 1.0) -> GradientsParams:
        """The weighted mean of all the ranks' gradients. `weight` is this rank's number of rows.

        A gradient that a rank lacks counts as zero, and one that all ranks lack stays absent.
        A rank whose weight is 0 does not count at all, and may pass `None`.
        """
        params: dict[str, Tensor] = {}
        found: dict[str, Tensor] = {}

        def describe() -> tuple[list[str], Any]:
            params.update(sorted(named_parameters(model)))  # by path, since ids differ between processes
            if _checked_weight(weight, grads) and not (isinstance(grads, Gradients) and not grads):
                found.update(match_gradients(model, grads).grads)
            is_new = _ids(params.values()) not in self._compared
            report = {
                "weight": float(weight),
                "used": "".join("01"[path in found] for path in params),
                "values": _digest(param.numpy().tobytes() for param in params.values()) if is_new else None,
            }
            return [_line(path, p) + ", frozen" * (not p.requires_grad) for path, p in params.items()], report

        reports = self._agree("world.all_reduce", "models", describe)
        if len({report["values"] for report in reports} - {None}) > 1:
            raise ValueError("The ranks' models have different weights. Call world.broadcast(model) before training.")
        self._compared.add(_ids(params.values()))
        share = float(weight) / _total(report["weight"] for report in reports)

        used = [path for i, path in enumerate(params) if any(report["used"][i] == "1" for report in reports)]
        ends = list(itertools.accumulate((params[path].size for path in used), initial=0))
        flat = np.zeros(ends[-1], np.result_type(float32, *{params[path].dtype for path in used}))
        pieces = {path: flat[start:end].reshape(params[path].shape) for path, start, end in zip(used, ends, ends[1:])}
        for path, grad in found.items():
            pieces[path][...] = (grad * share).numpy()
        self._channel.add_up(flat)
        return GradientsParams(
            {params[path].id: Tensor(piece, params[path].dtype, params[path].device) for path, piece in pieces.items()}
        )

    def mean(self, value: TensorLike | None, weight: float = 1.0) -> float:
        """The weighted mean of one number from each rank, such as a loss. Weights work as in `all_reduce`."""

        def report() -> list[float]:
            if not _checked_weight(weight, value):
                return [0.0, 0.0]
            assert value is not None
            return [float(weight), float(as_tensor(value, np.dtype("float64")).item())]

        weights, values = zip(*self._exchange("world.mean", report))
        return sum(each * number for each, number in zip(weights, values)) / _total(weights)

    def save_checkpoint(
        self,
        path: FilePath,
        *,
        model: Model | None = None,
        optimizer: Optimizers = None,
        loader: Loaders = None,
        schedule: Callable[[int], float] | None = None,
        extra: Any = None,
    ) -> None:
        """`mg.save_checkpoint` on rank 0, with every rank's random state. It returns once the file is there."""
        states = self._exchange("world.save_checkpoint", random.generator.item)

        def write() -> None:
            if self.rank == 0:
                more = {_RANK_STATES: Tensor(np.array(states, np.uint64))}
                write_checkpoint(path, model, optimizer, loader, schedule, extra, more)

        self._exchange("world.save_checkpoint", write)

    def load_checkpoint(
        self,
        path: FilePath,
        *,
        model: Model | None = None,
        optimizer: Optimizers = None,
        loader: Loaders = None,
        schedule: Callable[[int], float] | None = None,
        random_state: bool = True,
    ) -> Any:
        """`mg.load_checkpoint` on all ranks or on none. Each reads the file, and takes back its own random state."""
        read: list[Checked] = []

        def check() -> str:
            read.append(check_checkpoint(path, model, optimizer, loader, schedule))
            return read[0].checksum

        if len(set(self._exchange("world.load_checkpoint", check))) > 1:
            raise CheckpointError(
                f"The ranks read different files as '{path}'.", "Use a folder that all machines share."
            )
        commits, tensors, extra, _ = read[0]
        to_the_end(commits)
        if random_state and self.rank < len(states := tensors.get(_RANK_STATES, ())):
            random.generator.assign(states[self.rank])
        elif random_state:  # the file is from a job with fewer ranks
            self._branch_off(tensors["random"])
        return extra

    def _branch_off(self, state: Tensor) -> None:
        """Rank 0 keeps the generator's own stream, so that one rank does what a plain script does."""
        random.generator.assign(branches(state, self.size)[self.rank] if self.rank else state)

    def _exchange(self, action: str, prepare: Callable[[], Any]) -> list[Any]:
        host_only(
            f"{action}, which talks to other processes",
            "Call it between two compiled functions: `loss, grads = gradients(x, y)`, "
            "then `update(world.all_reduce(model, grads, weight=len(x)))`.",
        )
        return self._channel.exchange(action, prepare)

    def _agree(self, action: str, things: str, describe: Callable[[], tuple[list[str], Any]]) -> list[Any]:
        """`describe` gives lines that must be the same on all ranks, and a report. Returns each rank's report."""
        lines: list[str] = []

        def summarise() -> list[Any]:
            described, report = describe()
            lines.extend(described)
            return [_digest([json.dumps(lines).encode()]), report]

        digests, reports = zip(*self._exchange(action, summarise))
        if len(set(digests)) == 1:
            return list(reports)
        odd = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        everyones = self._exchange(action, lambda: lines)
        differences = [
            f"only rank {a} has {line}"
            for a, b in ((0, odd), (odd, 0))
            for line in sorted(set(everyones[a]) - set(everyones[b]))[:10]
        ]
        cure = "\n  ".join(["Build the same one on every rank:", *differences])
        raise ShapeError(f"The ranks' {things} differ.", cure)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size})"


def _line(path: str, tensor: Tensor) -> str:
    return f"'{path}', {tensor.dtype} of shape {tensor.shape}"


def _ids(params: Iterable[Tensor]) -> frozenset[int]:
    return frozenset(param.id for param in params)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _checked_weight(weight: float, weighed: object) -> float:
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"A rank's weight is its number of rows: finite and not negative. Got {weight}.")
    if weight and weighed is None:
        raise TypeError("Only a rank with no rows may pass None. Give it weight=0.")
    return float(weight)


def _total(weights: Iterable[float]) -> float:
    if not (total := sum(weights)):
        raise ValueError("Every rank has the weight 0, so there is no mean. At least one needs rows.")
    return total

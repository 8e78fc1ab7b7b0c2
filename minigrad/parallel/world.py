"""Data parallelism over several processes, which communicate by MPI (the Message Passing Interface).

Every process, or *rank*, runs the same script on its own copy of the model. Each method of `World` does its checks
inside a small function that it passes to `_exchange` or `_agree`. An error in that function on one rank is then raised
on all the ranks, so that none is left waiting (see `channel.py`).
"""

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
from minigrad.checkpoint import CheckedCheckpoint, Loaders, Optimizers, check_checkpoint, write_checkpoint
from minigrad.core import Tensor, float32, no_grad, refuse_while_tracing
from minigrad.core.errors import CheckpointError, ShapeError
from minigrad.data.loader import DataLoader, settings_of
from minigrad.files.atomic import FilePath
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.writes import run_uninterrupted
from minigrad.optim.matching import match_gradients
from minigrad.parallel.channel import connect
from minigrad.parallel.sharded_loader import ShardedLoader
from minigrad.parallel.streams import branches

M = TypeVar("M", bound=Model)

_RANK_STATES = "random.ranks"  # the name of the tensor in a checkpoint that holds each rank's random state


class World:
    """This process's place in an MPI job, in which several processes train copies of one model.

    Every process, or *rank*, runs the same script. `broadcast` gives all ranks the same weights, `shard` gives each
    rank its rows of every batch, and `all_reduce` averages their gradients. So every rank takes the same optimizer
    step, and the copies stay equal. `World` needs the package mpi4py and an MPI library.

    Every rank must call the same methods in the same order, outside `mg.jit`. An error inside a method is raised on
    every rank. Once a `World` exists, an uncaught exception on any rank ends the whole job.

    Examples:
        Under `mpiexec -n 2`, one rank gets two rows and the other gets one. Both get the gradient of the whole batch,
        which is the mean of the inputs.

        >>> from minigrad import parallel
        >>> world = parallel.World()  # doctest: +SKIP
        >>> model = world.broadcast(nn.Linear(1, 1, bias=False))  # doctest: +SKIP
        >>> for (x,) in world.shard(mg.data.DataLoader([[1.0], [2.0], [9.0]], batch_size=3)):  # doctest: +SKIP
        ...     world.all_reduce(model, model(x).mean().backward(), weight=len(x))[model.weight]
        tensor([[4.]])
    """

    def __init__(self) -> None:
        refuse_while_tracing("joining an MPI job", "Make the World once, outside the function.")
        self._channel = connect()
        # The models whose weights were found to be equal on all ranks, each as the set of its parameters' ids.
        self._compared: set[frozenset[int]] = set()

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
        """Copy the parameters and buffers of rank 0 into `model` on every rank, and return `model`.

        Each rank also gets its own stream of random numbers, so that the ranks' dropout masks differ. Call this method
        after `mg.seed`.
        """
        tensors: dict[Tensor, str] = {}  # each tensor's first path, so that a shared tensor is sent only once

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
        """Return a loader that yields this rank's rows of each batch of `loader`.

        `loader` must hold all the data on every rank, and its `batch_size` counts the rows of all ranks together. If a
        batch has fewer rows than there are ranks, the last ranks get empty tensors.
        """

        def describe() -> tuple[list[str], None]:
            if not isinstance(loader, DataLoader) or isinstance(loader, ShardedLoader):
                raise TypeError(f"shard takes a DataLoader that is not sharded yet, not a {type(loader).__name__}.")
            return [f"{name}={value}" for name, value in settings_of(loader).items()], None

        self._agree("world.shard", "loaders", describe)
        return ShardedLoader(loader, self._channel)

    @no_grad()
    def all_reduce(self, model: Model, grads: AnyGradients | None, weight: float = 1.0) -> GradientsParams:
        r"""Return the weighted mean of all the ranks' gradients. Every rank gets the same result.

        $$
        g = \frac{\sum_r w_r g_r}{\sum_r w_r}
        $$

        A gradient that one rank lacks counts as zero there. A gradient that all ranks lack is absent from the result.

        Args:
            model: The model that the gradients belong to. The first call checks that all ranks have the same weights.
            grads: This rank's gradients $g_r$.
            weight: This rank's weight $w_r$, which is its number of rows. A rank whose weight is 0 does not count at
                all, and may pass `None` for `grads`.
        """
        params: dict[str, Tensor] = {}
        own_grads: dict[str, Tensor] = {}

        def describe() -> tuple[list[str], object]:
            params.update(sorted(named_parameters(model)))  # ranks match parameters by path, since their ids differ
            has_rows = _checked_weight(weight, grads) > 0
            is_empty_map = isinstance(grads, Gradients) and not grads  # `match_gradients` would raise for this
            if has_rows and not is_empty_map:
                own_grads.update(match_gradients(model, grads).grads)
            is_new = _ids(params.values()) not in self._compared
            report = {
                "weight": float(weight),
                "used": "".join("1" if path in own_grads else "0" for path in params),
                "values": _digest(param.numpy().tobytes() for param in params.values()) if is_new else None,
            }
            lines = [_line(path, param) + ("" if param.requires_grad else ", frozen") for path, param in params.items()]
            return lines, report

        reports = self._agree("world.all_reduce", "models", describe)
        if len({report["values"] for report in reports} - {None}) > 1:
            raise ValueError("The ranks' models have different weights. Call world.broadcast(model) before training.")
        self._compared.add(_ids(params.values()))
        share = float(weight) / _total(report["weight"] for report in reports)

        # All the gradients that any rank has go into one flat buffer, already weighted, so that one sum gives the mean.
        used = [path for i, path in enumerate(params) if any(report["used"][i] == "1" for report in reports)]
        ends = list(itertools.accumulate((params[path].size for path in used), initial=0))
        flat = np.zeros(ends[-1], np.result_type(float32, *{params[path].dtype for path in used}))
        pieces = {path: flat[start:end].reshape(params[path].shape) for path, start, end in zip(used, ends, ends[1:])}
        for path, grad in own_grads.items():
            pieces[path][...] = (grad * share).numpy()
        self._channel.add_up(flat)
        return GradientsParams(
            {params[path].id: Tensor(piece, params[path].dtype, params[path].device) for path, piece in pieces.items()}
        )

    def mean(self, value: TensorLike | None, weight: float = 1.0) -> float:
        """Return the weighted mean of one number from each rank, such as a loss. `weight` is as in `all_reduce`."""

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
        extra: object = None,
    ) -> None:
        """Save a checkpoint from rank 0, and include every rank's random state.

        The arguments are as in `mg.save_checkpoint`. Every rank must call this method, which returns once the file has
        been written.
        """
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
        """Load a checkpoint on every rank, and return the `extra` that was saved with it.

        The arguments are as in `mg.load_checkpoint`. Each rank reads the file, so it must be in a folder that all
        machines share, and each rank gets its own random state back. If even one rank finds that the file does not
        match its model or its other arguments, no rank changes anything.
        """
        read: list[CheckedCheckpoint] = []

        def check() -> str:
            read.append(check_checkpoint(path, model, optimizer, loader, schedule))
            return read[0].checksum

        if len(set(self._exchange("world.load_checkpoint", check))) > 1:
            raise CheckpointError(
                f"The ranks read different files as '{path}'.", "Use a folder that all machines share."
            )
        commits, tensors, extra, _ = read[0]
        run_uninterrupted(commits)  # each commit loads one part, and a Ctrl-C is held back until all have run
        if random_state:
            states = tensors.get(_RANK_STATES, ())
            if self.rank < len(states):
                random.generator.assign(states[self.rank])
            else:  # the file is from a job with fewer ranks
                self._branch_off(tensors["random"])
        return extra

    def _branch_off(self, state: Tensor) -> None:
        """Give this rank its own stream of random numbers, derived from the generator state `state`.

        Rank 0 keeps `state` itself, so a job with one rank draws the same numbers as a script without MPI.
        """
        random.generator.assign(branches(state, self.size)[self.rank] if self.rank else state)

    def _exchange(self, action: str, prepare: Callable[[], object]) -> list[Any]:
        """Return every rank's result of `prepare`, as `Channel.exchange` does. Raise if called inside `mg.jit`."""
        refuse_while_tracing(
            f"{action}, which talks to other processes",
            "Call it between two compiled functions: `loss, grads = gradients(x, y)`, "
            "then `update(world.all_reduce(model, grads, weight=len(x)))`.",
        )
        return self._channel.exchange(action, prepare)

    def _agree(self, action: str, things: str, describe: Callable[[], tuple[list[str], object]]) -> list[Any]:
        """Check that all ranks describe the same thing, and return the list of their reports.

        Args:
            action: The name of the calling method, for error messages.
            things: What is compared, such as "models", for error messages.
            describe: Returns lines of text that must be equal on all ranks, and a report, which may be any JSON data.
        """
        lines: list[str] = []

        def summarise() -> list[object]:
            described, report = describe()
            lines.extend(described)
            return [_digest([json.dumps(lines).encode()]), report]

        digests, reports = zip(*self._exchange(action, summarise))
        if len(set(digests)) == 1:
            return list(reports)
        # Only hashes of the lines were sent. Since they differ, fetch the lines themselves to show the difference.
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        lines_by_rank = self._exchange(action, lambda: lines)
        differences = []
        for has, lacks in ((0, other), (other, 0)):
            extra_lines = sorted(set(lines_by_rank[has]) - set(lines_by_rank[lacks]))
            differences += [f"only rank {has} has {line}" for line in extra_lines[:10]]
        remedy = "\n  ".join(["Build the same one on every rank:", *differences])
        raise ShapeError(f"The ranks' {things} differ.", remedy)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size})"


def _line(path: str, tensor: Tensor) -> str:
    """Describe a tensor in one line, for comparing models between ranks."""
    return f"'{path}', {tensor.dtype} of shape {tensor.shape}"


def _ids(params: Iterable[Tensor]) -> frozenset[int]:
    return frozenset(param.id for param in params)


def _digest(parts: Iterable[bytes]) -> str:
    """Return a hash of the bytes, which ranks can compare without sending the bytes themselves."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _checked_weight(weight: float, weighed: object) -> float:
    """Return a rank's weight as a float. Raise if it is invalid, or if it is positive but `weighed` is `None`."""
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"A rank's weight is its number of rows: finite and not negative. Got {weight}.")
    if weight and weighed is None:
        raise TypeError("Only a rank with no rows may pass None. Give it weight=0.")
    return float(weight)


def _total(weights: Iterable[float]) -> float:
    total = sum(weights)
    if not total:
        raise ValueError("Every rank has the weight 0, so there is no mean. At least one needs rows.")
    return total

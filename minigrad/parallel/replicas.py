"""Data parallelism in one process: a copy of the model, called a *replica*, on each device, and a thread for each copy.

`Replicas.run` relies on three helpers. `Shards` divides the batch and joins the results, `Mirror` keeps the replicas
equal to the model, and `Streams` gives each replica its own random numbers. The replicas are made by `Module.fork`, so
`Mirror` calls them `forks`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from minigrad.core import Device, DeviceLike, gpu, mode, no_grad, refuse_while_tracing, using
from minigrad.core.errors import DeviceError, TapeError
from minigrad.core.slots import written_at
from minigrad.core.system import IN_A_BROWSER
from minigrad.files.loading import load_values
from minigrad.nn.module import Module
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.parallel.mirror import Mirror
from minigrad.parallel.shards import Shards
from minigrad.parallel.streams import Streams

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor


class Replicas:
    r"""Copies of a model on several devices, which divide the rows of each batch among themselves.

    Each copy, or *replica*, works on one *shard* of the batch, in a thread of its own. If replica $i$ gets $n_i$ rows
    and computes the gradient $g_i$, an optimizer steps the model with their weighted mean:

    $$
    g = \frac{\sum_i n_i g_i}{\sum_i n_i}
    $$

    For a loss that is a mean over rows, this is the gradient of the whole batch.

    Keep working with `model` itself: step it, save it, load it, freeze it, and call its `train` and `eval`. The
    replicas are brought up to date at the start of each `run`.

    Args:
        model: The module to copy. It may be on any device.
        devices: A list of different devices, such as `["cuda:0", "cuda:1"]`.

    Examples:
        The gradient of the weight is the mean of the inputs, 4, although the shards have two rows and one row.

        >>> from minigrad import parallel
        >>> model = nn.Linear(1, 1, bias=False)
        >>> replicas = parallel.Replicas(model, ["cpu:0", "cpu:1"])
        >>> grads = replicas.run(lambda replica, x: replica(x).mean().backward(), mg.tensor([[1.0], [2.0], [9.0]]))
        >>> grads.weights, mg.GradAdaptor(grads).remove(model.weight)[0]
        ((2.0, 1.0), tensor([[4.]]))
    """

    # These attributes all follow from the model, so mg.jit needs to check only the model for changes.
    __unguarded__ = ("_mirror", "_streams", "_workers")

    def __init__(self, model: Module, devices: Iterable[DeviceLike]) -> None:
        refuse_while_tracing("making replicas", "Make them once, outside the function.")
        if not isinstance(model, Module):
            raise TypeError(f"Replicas copies a module, not a {type(model).__name__}. Hold it in an nn.Module.")
        self._devices = tuple(map(Device, devices)) if not isinstance(devices, (str, Device, int)) else ()
        if not self._devices or len(set(self._devices)) < len(self._devices):
            raise DeviceError(f"Replicas needs a list of different devices, as in ['cpu:0', 'cpu:1'], not {devices!r}.")
        self._model = model
        self._mirror = Mirror(model, self._devices)
        self._streams = Streams(len(self._devices))
        self._workers: list[ThreadPoolExecutor] = []

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices, in the order in which they take a batch's rows."""
        return self._devices

    def run(self, function: Callable[..., object], /, *batch: object, **shared: object) -> Any:
        """Call `function(replica, *rows, **shared)` on every device at once, and return the joined results.

        Afterwards, each float buffer of the model, such as batch norm's running mean, is the weighted mean of the
        replicas' buffers. Any other buffer is the first replica's. If this method raises, the model and the random
        state are unchanged.

        Args:
            function: Computes the results for one shard. It must not change the replica's parameters.
            *batch: Tensors or arrays, alone or in tuples, lists and dicts. They are divided along axis 0. If there are
                fewer rows than devices, the last devices are not used.
            **shared: Arguments that every replica gets whole.

        Returns:
            What `function` returns, joined over the shards. Gradient maps, such as `backward()` returns, become one
            `MultiGradientsParams`, which holds them all for an optimizer to average. Float scalars become their mean.
            Both means are weighted by the shards' sizes. Integer scalars are added up. Tensors with a row for each
            example are concatenated. Tuples, lists and dicts are joined item by item.
        """
        if not callable(function) or isinstance(function, Module):
            raise TypeError("run takes a function of a replica and its rows: replicas.run(lambda m, x: m(x), x).")
        if mode.differentiating:
            raise TapeError(
                "A transform cannot follow the weights into the replicas.",
                "Put it inside: replicas.run(mg.value_and_grad(loss), x, y).",
            )
        shards = Shards(batch, self._devices)
        arguments = [shards.arguments(index, shared) for index in range(len(shards.devices))]
        self._mirror.refresh(self._model, len(arguments))
        stream_starts = self._streams.start()
        # Each thread has its own mode, so the caller's settings have to be passed on.
        settings = {"grad": mode.grad, "nan_on_failure": mode.nan_on_failure}

        def work(index: int) -> object:
            replica = self._mirror.forks[index]
            span = shards.spans[index]
            rows, keywords = arguments[index]
            try:
                with using(**settings), self._streams.drawing_from(index):
                    return _call_without_stepping(function, replica, rows, keywords)
            except Exception as error:
                error.add_note(f"In the replica on '{self._devices[index]}', given rows {span.start}:{span.stop}.")
                raise

        result = shards.join(self._all_at_once([partial(work, index) for index in range(len(arguments))]))
        self._merge_buffers(shards)
        self._streams.finish(stream_starts)
        return result

    def _all_at_once(self, jobs: list[Callable[[], object]]) -> list[object]:
        """Run each job on its device's thread, and return the results in order."""
        # An interpreter, such as the tracer of mg.jit, and `mg.definitions_only` apply only to this thread, and must
        # cover the replicas' ops too. A browser has no other threads. In these cases the jobs run here, one by one.
        if mode.interpreter is not None or not mode.use_kernels or IN_A_BROWSER:
            return [job() for job in jobs]
        from concurrent.futures import ThreadPoolExecutor, wait

        # A device always uses the same thread, because GPU libraries have to set themselves up for each new thread.
        self._workers = self._workers or [ThreadPoolExecutor(1, f"minigrad-{device}") for device in self._devices]
        gpus = [device.index for device in self._devices if device.kind == "cuda"]
        futures = [worker.submit(gpu.on_current_streams(gpus, job)) for worker, job in zip(self._workers, jobs)]
        try:
            return [future.result() for future in futures]
        finally:
            wait(futures)  # leave no replica running, even after an error or Ctrl-C

    @no_grad()
    def _merge_buffers(self, shards: Shards) -> None:
        """Set the model's buffers from the replicas': floats to their weighted mean, and others to the first's."""
        buffers = dict(self._model.named_buffers())
        merged = {}
        copies = [dict(fork.named_buffers()) for fork in self._mirror.forks[: len(shards.devices)]]
        for path, buffer in buffers.items():
            parts = [each[path].to(buffer.device) for each in copies]
            value = parts[0]
            if buffer.dtype.kind == "f":
                # Where the replicas agree, keep their value. Its mean might round, and a constant buffer would drift.
                value = where((stack(parts) == value).all(axis=0), value, shards.mean(parts))
            merged[path] = value
        load_values(buffers, merged, strict=True)

    def __repr__(self) -> str:
        return f"Replicas({type(self._model).__name__}, {[str(device) for device in self._devices]})"


def _call_without_stepping(
    function: Callable[..., object], replica: Module, rows: tuple[object, ...], keywords: dict[str, object]
) -> object:
    """Call `function`, and raise if it has changed a parameter, since the next run would overwrite that change."""
    last_writes = [(path, param, written_at(param)) for path, param in replica.named_parameters()]
    result = function(replica, *rows, **keywords)
    for path, param, last_write in last_writes:
        if written_at(param) != last_write:
            raise RuntimeError(
                f"The function changed '{path}' in a replica, and the model would never get that change. "
                "Return the gradients, and step the model after replicas.run."
            )
    return result

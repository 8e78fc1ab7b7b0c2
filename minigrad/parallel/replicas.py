"""Data parallelism in one process: a fork of the model on each device, and a thread for each fork."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from minigrad.core import Device, DeviceLike, gpu, host_only, mode, no_grad, using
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
    """Copies of `model` on `devices`, which share out the rows of each batch.

    Step, save, load, freeze and switch `model` itself. The copies catch up with it at the start of each `run`.

    >>> from minigrad import parallel
    >>> model = nn.Linear(1, 1, bias=False)
    >>> replicas = parallel.Replicas(model, ["cpu:0", "cpu:1"])
    >>> grads = replicas.run(lambda replica, x: replica(x).mean().backward(), mg.tensor([[1.0], [2.0], [9.0]]))
    >>> grads.weights, mg.GradAdaptor(grads).remove(model.weight)[0]
    ((2.0, 1.0), tensor([[4.]]))
    """

    # All of these follow from the model, so mg.jit need only watch that.
    __unguarded__ = ("_mirror", "_streams", "_workers")

    def __init__(self, model: Module, devices: Iterable[DeviceLike]) -> None:
        host_only("making replicas", "Make them once, outside the function.")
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

    def run(self, function: Callable[..., Any], /, *batch: Any, **shared: Any) -> Any:
        """Call `function(replica, *rows, **shared)` on every device at once, and join the results.

        Gradient maps become a `MultiGradientsParams` and float scalars a mean, both weighted by the shards'
        sizes. Integer scalars add up, and tensors with a row for each example are concatenated. The
        model's float buffers become the weighted mean of the replicas'. If this raises, nothing has changed.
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
        starts, grad = self._streams.start(), mode.grad

        def work(index: int) -> Any:
            replica, span, (rows, keywords) = self._mirror.forks[index], shards.spans[index], arguments[index]
            try:
                with using(grad=grad), self._streams.drawing_from(index):
                    return _call_without_stepping(function, replica, rows, keywords)
            except Exception as error:
                error.add_note(f"In the replica on '{self._devices[index]}', given rows {span.start}:{span.stop}.")
                raise

        result = shards.join(self._all_at_once([partial(work, index) for index in range(len(arguments))]))
        self._merge_buffers(shards)
        self._streams.finish(starts)
        return result

    def _all_at_once(self, jobs: list[Callable[[], Any]]) -> list[Any]:
        # Whatever records or watches this thread must see the replicas' ops too. A browser has no other threads.
        if mode.interpreter is not None or not mode.use_kernels or IN_A_BROWSER:
            return [job() for job in jobs]
        from concurrent.futures import ThreadPoolExecutor, wait

        # A device keeps its thread, because GPU libraries set themselves up once for each.
        self._workers = self._workers or [ThreadPoolExecutor(1, f"minigrad-{device}") for device in self._devices]
        gpus = [device.index for device in self._devices if device.kind == "cuda"]
        futures = [worker.submit(gpu.on_current_streams(gpus, job)) for worker, job in zip(self._workers, jobs)]
        try:
            return [future.result() for future in futures]
        finally:
            wait(futures)  # after an error or Ctrl-C too, no replica is left running

    @no_grad()
    def _merge_buffers(self, shards: Shards) -> None:
        buffers, merged = dict(self._model.named_buffers()), {}
        copies = [dict(fork.named_buffers()) for fork in self._mirror.forks[: len(shards.devices)]]
        for path, buffer in buffers.items():
            parts = [each[path].to(buffer.device) for each in copies]
            value = parts[0]
            if buffer.dtype.kind == "f":  # a mean of equal numbers may round, and a constant must not drift
                value = where((stack(parts) == value).all(axis=0), value, shards.mean(parts))
            merged[path] = value
        load_values(buffers, merged, strict=True)

    def __repr__(self) -> str:
        return f"Replicas({type(self._model).__name__}, {[str(device) for device in self._devices]})"


def _call_without_stepping(
    function: Callable[..., Any], replica: Module, rows: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    dates = [(path, param, written_at(param)) for path, param in replica.named_parameters()]
    result = function(replica, *rows, **keywords)
    for path, param, date in dates:
        if written_at(param) != date:
            raise RuntimeError(
                f"The function changed '{path}' in a replica, and the model would never get that change. "
                "Return the gradients, and step the model after replicas.run."
            )
    return result

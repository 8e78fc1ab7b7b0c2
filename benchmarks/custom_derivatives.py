"""Time a compiled gradient through `mg.custom_vjp` beside JAX, and `check_module` on models of growing size."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import minigrad as mg
from minigrad import nn

SHAPES = [(32, 16), (257, 100), (4096, 256)]  # The batch and the width.


def batch_gradient(library: Any, numpy: Any) -> Callable[..., Any]:
    """Return the compiled gradient of a layer whose activation has a handwritten rule, mapped over a batch."""
    activation = library.custom_vjp(lambda x: x * numpy.tanh(x))

    def fwd(x: Any) -> tuple[Any, Any]:
        gate = numpy.tanh(x)
        return x * gate, (x, gate)

    def bwd(saved: Any, g: Any) -> tuple[Any]:
        x, gate = saved
        return (g * (gate + x * (1 - gate * gate)),)

    activation.defvjp(fwd, bwd)
    return library.jit(library.grad(lambda w, x: library.vmap(activation)(x @ w).sum()))


def microseconds(call: Callable[[], object]) -> float:
    """Return the median time of a call, over half a second of calls that follow a warm-up."""
    for _ in range(20):
        call()
    times: list[float] = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def time_custom_vjp(batch: int, width: int) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("float32") / 4 for shape in [(width, width), (batch, width)]]
    ours, theirs = batch_gradient(mg, mg), batch_gradient(jax, jax.numpy)
    tensors, jax_arrays = [mg.tensor(x) for x in arrays], [jax.numpy.asarray(x) for x in arrays]
    mg.testing.assert_close(ours(*tensors), np.asarray(theirs(*jax_arrays)), rtol=1e-3, atol=1e-2)
    our_time = microseconds(lambda: ours(*tensors))
    their_time = microseconds(lambda: theirs(*jax_arrays).block_until_ready())
    print(f"| {batch:,} by {width} | {our_time:,.1f} | {their_time:,.1f} | {their_time / our_time:.1f} |")


def time_check_module(layers: int, width: int) -> None:
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, layers)
    start = time.perf_counter()
    mg.testing.check_module(model, mg.random.normal((2, 8, width)))
    size = sum(parameter.size for parameter in model.parameters())
    print(f"| {layers} layers of width {width} | {size:,} | {time.perf_counter() - start:.1f} |")


if __name__ == "__main__":
    print("| µs a gradient, batch by width | minigrad | JAX | speed-up |\n|---|---|---|---|")
    for shape in SHAPES:
        time_custom_vjp(*shape)
    print("\n| `check_module` on a transformer | parameters | seconds |\n|---|---|---|")
    for layers, width in [(2, 32), (20, 32), (2, 104)]:
        time_check_module(layers, width)

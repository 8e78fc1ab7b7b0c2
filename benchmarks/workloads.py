"""One contender on one workload: a whole AdamW training step in float32, called from Python.

    python benchmarks/workloads.py CONTENDER WORKLOAD [SIZES_AS_JSON]

prints its figures as JSON. All contenders start from the same weights and see the same batches.
"""

import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"batch": 32, "widths": [2, 16, 16, 2], "activation": "Tanh"},
    "mlp": {"batch": 128, "widths": [784, 256, 128, 10], "activation": "ReLU"},
}
LR, WEIGHT_DECAY, BATCHES, SECONDS = 1e-3, 0.01, 8, 1.5

Weights = dict[str, np.ndarray]
Contender = tuple[Callable[[Any, Any], Any], Callable[[np.ndarray], Any]]  # the step, and how it takes an array


def initial_weights(sizes: dict[str, Any]) -> Weights:
    rng, weights = np.random.default_rng(1), {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes["widths"])):
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            weights[f"{2 * layer}.{name}"] = (rng.uniform(-1, 1, shape) / inputs**0.5).astype("float32")
    return weights


def network(nn: Any, sizes: dict[str, Any]) -> Any:
    """The same source builds the network in minigrad and in PyTorch."""
    layers = []
    for inputs, outputs in itertools.pairwise(sizes["widths"]):
        layers += [nn.Linear(inputs, outputs), getattr(nn, sizes["activation"])()]
    return nn.Sequential(*layers[:-1])


def with_minigrad(sizes: dict[str, Any], mode: str) -> Contender:
    import minigrad as mg

    model, opt = network(mg.nn, sizes), mg.optim.AdamWConfig(weight_decay=WEIGHT_DECAY).init()
    model.load_state_dict(initial_weights(sizes))

    def step(x: Any, y: Any) -> Any:
        loss = mg.nn.functional.cross_entropy(model(x), y)
        opt.step(LR, model, loss.backward())
        return loss

    return mg.jit(step) if mode == "jit" else step, mg.tensor


def with_torch(sizes: dict[str, Any], mode: str) -> Contender:
    import torch

    model = network(torch.nn, sizes)
    model.load_state_dict({path: torch.from_numpy(array) for path, array in initial_weights(sizes).items()})
    opt = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=bool(mode) or None)

    def plain_loss(x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), y)

    loss_of = torch.compile(plain_loss) if mode == "compile" else plain_loss

    def step(x: Any, y: Any) -> Any:
        opt.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        opt.step()
        return loss.detach()

    return step, torch.from_numpy


def with_jax(sizes: dict[str, Any], mode: str) -> Contender:
    import jax
    import optax

    arrays = [jax.numpy.asarray(array.T) for array in initial_weights(sizes).values()]
    layers = list(zip(arrays[::2], arrays[1::2]))
    activation = getattr(jax.nn, sizes["activation"].lower())
    opt = optax.adamw(LR, weight_decay=WEIGHT_DECAY)

    def loss_of(layers: Any, x: Any, y: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = activation(x @ weight + bias)
        return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], y).mean()

    def update(layers: Any, moments: Any, x: Any, y: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(layers, x, y)
        changes, moments = opt.update(grads, moments, layers)
        return optax.apply_updates(layers, changes), moments, loss

    compiled, state = jax.jit(update, donate_argnums=(0, 1)), [layers, opt.init(layers)]

    def step(x: Any, y: Any) -> Any:
        state[0], state[1], loss = compiled(*state, x, y)
        return loss

    return step, jax.numpy.asarray


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(contender: str, workload: str, changes: str = "{}") -> dict[str, float]:
    sizes = SIZES[workload] | json.loads(changes)
    framework, _, mode = contender.partition("-")
    step, convert = {"minigrad": with_minigrad, "torch": with_torch, "jax": with_jax}[framework](sizes, mode)
    rng, (inputs, *_, classes) = np.random.default_rng(0), sizes["widths"]
    batches = [
        (
            convert(rng.normal(size=(sizes["batch"], inputs)).astype("float32")),
            convert(rng.integers(classes, size=sizes["batch"])),
        )
        for _ in range(BATCHES)
    ]

    def timed(chosen: list[Any]) -> tuple[float, float]:
        start = time.perf_counter()
        for x, y in chosen:
            loss = step(x, y)
        value = loss.item()  # waits for JAX, which runs ahead of Python
        return (time.perf_counter() - start) / len(chosen), value

    first_call, _ = timed(batches[:1])
    _, loss = timed(batches * 3)
    times, deadline = [timed(batches)[0]], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times.append(timed(batches)[0])
    return {
        "step_us": statistics.median(times) * 1e6,
        "first_call_s": first_call,
        "loss": loss,
        "peak_mb": peak_megabytes(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

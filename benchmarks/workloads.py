"""Time one contender (a library in one mode) on one network: a whole AdamW step in float32, called from Python.

`compare.py` starts this script in a separate process for each contender, and reads the figures that it prints as JSON.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import networks
import numpy as np

LR, WEIGHT_DECAY, BATCHES, SECONDS = 1e-3, 0.01, 8, 1.5

Weights = dict[str, np.ndarray]
# A training step, and the function that converts a NumPy array into an input for that step.
Contender = tuple[Callable[[Any, Any], Any], Callable[[np.ndarray], Any]]


def with_minigrad(name: str, sizes: networks.Sizes, weights: Weights, mode: str, device: str) -> Contender:
    import minigrad as mg

    model, opt = networks.as_module(name, sizes, mg).to(device), mg.optim.AdamWConfig(weight_decay=WEIGHT_DECAY).init()
    model.load_state_dict(weights)
    lr = sizes.get("lr", LR)

    def step(x: Any, y: Any) -> Any:
        loss = mg.nn.functional.cross_entropy(model(x), y)
        opt.step(lr, model, loss.backward())
        return loss

    return mg.jit(step) if mode == "jit" else step, lambda array: mg.tensor(array, device=device)


def as_cuda_graph(step: Callable[..., Any], params: list[Any], opt: Any) -> Callable[..., Any]:
    """Return PyTorch's whole step as one CUDA graph. The first call captures it, and undoes the warm-up steps."""
    import torch

    graph, inputs, outputs = torch.cuda.CUDAGraph(), list[Any](), list[Any]()

    def capture() -> None:
        start, stream = [param.detach().clone() for param in params], torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                step(*inputs)
        torch.cuda.synchronize()
        opt.zero_grad()
        with torch.cuda.graph(graph):
            outputs.append(step(*inputs))
        for param, value in zip(params, start):
            param.detach().copy_(value)
            for moment in opt.state[param].values():
                moment.zero_()

    def replay(*batch: Any) -> Any:
        if not inputs:
            inputs.extend(x.clone() for x in batch)
            capture()
        for fixed, x in zip(inputs, batch):
            fixed.copy_(x)
        graph.replay()
        return outputs[0]

    return replay


def start_jax(device: str) -> None:
    """Make JAX use exactly this device, in full float32.

    By default, JAX takes any GPU or falls back to the CPU, and on a GPU it rounds the inputs of products to TF32.
    """
    import jax

    kind, _, index = device.partition(":")
    jax.config.update("jax_platforms", "cpu" if kind == "cpu" else "cuda,cpu")
    if kind != "cpu":
        jax.config.update("jax_default_device", jax.devices(kind)[int(index or 0)])
        jax.config.update("jax_default_matmul_precision", "highest")


def start_torch(device: str) -> None:
    import torch

    torch.backends.cudnn.allow_tf32 = False  # the other contenders compute in full float32 too
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)


def with_torch(name: str, sizes: networks.Sizes, weights: Weights, mode: str, device: str) -> Contender:
    import torch

    start_torch(device)
    model = networks.as_module(name, sizes, torch).to(device)
    model.load_state_dict({path: torch.from_numpy(array) for path, array in weights.items()})
    layout = torch.channels_last if mode and "side" in sizes else torch.contiguous_format
    model = model.to(memory_format=layout) if "side" in sizes else model
    params, lr = list(model.parameters()), sizes.get("lr", LR)
    opt = torch.optim.AdamW(params, lr, weight_decay=WEIGHT_DECAY, fused=bool(mode) or None, capturable=mode == "graph")

    def eager_loss(x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), y)

    loss_of = torch.compile(eager_loss) if mode == "compile" else eager_loss

    def step(x: Any, y: Any) -> Any:
        opt.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        opt.step()
        return loss.detach()

    run = as_cuda_graph(step, params, opt) if mode == "graph" else step
    return run, lambda x: torch.from_numpy(x).to(device, memory_format=layout if x.ndim == 4 else None)


def with_jax(name: str, sizes: networks.Sizes, weights: Weights, mode: str, device: str) -> Contender:
    import jax
    import optax

    start_jax(device)
    weights = {path: array for path, array in weights.items() if "running_" not in path and array.ndim}
    params = {path: jax.numpy.asarray(networks.in_jax_layout(path, array)) for path, array in weights.items()}
    opt = optax.adamw(sizes.get("lr", LR), weight_decay=WEIGHT_DECAY)

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(networks.in_jax(name, sizes, params, x), y).mean()

    def update(params: Any, moments: Any, x: Any, y: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        changes, moments = opt.update(grads, moments, params)
        return optax.apply_updates(params, changes), moments, loss

    compiled, state = jax.jit(update, donate_argnums=(0, 1)), [params, opt.init(params)]

    def step(x: Any, y: Any) -> Any:
        state[0], state[1], loss = compiled(*state, x, y)
        return loss

    return step, jax.numpy.asarray


def peak_megabytes() -> float:
    # Prefer Linux's own record of the peak memory, since ru_maxrss starts from the size of the parent process.
    try:
        with open("/proc/self/status", encoding="ascii") as file:
            return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 2**10
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(contender: str, name: str, sizes_as_json: str, weights_file: str, device: str) -> dict[str, float]:
    sizes, (framework, _, mode) = json.loads(sizes_as_json), contender.partition("-")
    build = {"minigrad": with_minigrad, "torch": with_torch, "jax": with_jax}[framework]
    step, convert = build(name, sizes, dict(np.load(weights_file)), mode, device)
    batches = [(convert(x), convert(y)) for x, y in networks.batches(name, sizes, BATCHES)]

    def timed(chosen: list[Any]) -> tuple[float, float]:
        start = time.perf_counter()
        for x, y in chosen:
            loss = step(x, y)
        # Reading the loss waits for JAX or a GPU to finish, since both run ahead of Python.
        value = loss.item()
        return (time.perf_counter() - start) / len(chosen), value

    first_call, _ = timed(batches[:1])
    pace, loss = timed(batches[1:4])
    batches = batches if pace < 0.2 else batches[:2]
    times, deadline = [timed(batches)[0]], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times.append(timed(batches)[0])
    return {"step_us": statistics.median(times) * 1e6, "first_s": first_call, "loss": loss, "peak_mb": peak_megabytes()}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

"""Time one contender (a library in one mode) on one workload that has a loop or a transform such as `vmap`.

What is timed is an Adam step that is called from Python, or many steps for the workload `epoch`. All the libraries run
the same source for the loss. `compare.py --loops` starts this script in a separate process for each contender.
"""

import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from networks import Sizes
from workloads import LR, SECONDS, as_cuda_graph, peak_megabytes, start_jax, start_torch

STANDARD: dict[str, Sizes] = {
    "epoch": {"steps": 500, "batch": 32, "widths": [2, 16, 16, 2]},
    "ode": {"steps": 1000},
    "kalman": {"steps": 300, "state": 4, "seen": 2},
    "node": {"steps": 50, "batch": 16, "widths": [2, 32, 32, 2]},
    "ensemble": {"models": 32, "batch": 64, "widths": [16, 32, 32, 1]},
    "pinn": {"batch": 1000, "widths": [2, 32, 32, 32, 1]},
}
SUITES: dict[str, dict[str, Sizes]] = {
    "standard": {name: {} for name in STANDARD},
    "odd": {
        "epoch": {"steps": 333, "batch": 45, "widths": [3, 21, 13, 3]},
        "ode": {"steps": 2777},
        "kalman": {"steps": 211, "state": 7, "seen": 3},
        "node": {"steps": 37, "batch": 21, "widths": [3, 45, 45, 3]},
        "ensemble": {"models": 21, "batch": 50, "widths": [13, 45, 27, 1]},
        "pinn": {"batch": 777, "widths": [2, 45, 21, 45, 1]},
    },
}
# A workload: its parameters, its data, and the function loss(parameters, *data).
Problem = tuple[Any, tuple[np.ndarray, ...], Callable[..., Any]]


def mlp(xp: Any, layers: Any, x: Any) -> Any:
    for weight, bias in layers[:-1]:
        x = xp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def path(scan: Any, field: Callable[[Any], Any], start: Any, h: float, steps: int) -> Any:
    """Return the states that the classical Runge-Kutta method passes through, with the step size `h`."""

    def advance(y: Any, _: None) -> Any:
        a = field(y)
        b = field(y + h / 2 * a)
        c = field(y + h / 2 * b)
        y = y + h / 6 * (a + 2 * b + 2 * c + field(y + h * c))
        return y, y

    return scan(advance, start, None, length=steps)[1]


def predators(s: Sizes, rng: np.random.Generator, xp: Any, scan: Any) -> Problem:
    def loss(p: Any, start: Any, seen: Any) -> Any:
        def field(y: Any) -> Any:
            return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

        return ((path(scan, field, start, 0.01, s["steps"]) - seen) ** 2).mean()

    return np.array([1.2, 0.8, 0.7, 1.1]), (np.array([1.0, 0.5]), rng.uniform(0.5, 2, (s["steps"], 2))), loss


def kalman(s: Sizes, rng: np.random.Generator, xp: Any, scan: Any) -> Problem:
    def loss(p: Any, seen: Any, eye_n: Any, eye_m: Any) -> Any:
        a, h, noise = p

        def advance(carry: Any, y: Any) -> Any:
            mean, cov = a @ carry[0], a @ carry[1] @ a.T + xp.exp(noise[0]) * eye_n
            spread, miss = h @ cov @ h.T + xp.exp(noise[1]) * eye_m, y - h @ mean
            gain = xp.linalg.solve(spread, h @ cov).T
            cost = miss @ xp.linalg.solve(spread, miss) + xp.linalg.slogdet(spread)[1]
            return (mean + gain @ miss, cov - gain @ h @ cov), cost

        return scan(advance, (0 * eye_n[0], eye_n), seen)[1].mean()

    n, m = s["state"], s["seen"]
    start = [0.9 * np.eye(n), rng.normal(size=(m, n)), np.zeros(2)]
    return start, (rng.normal(size=(s["steps"], m)), np.eye(n), np.eye(m)), loss


def problem(name: str, s: Sizes, xp: Any, scan: Any, vmap: Any, jvp: Any) -> Problem:
    rng = np.random.default_rng(0)
    if name in ("ode", "kalman"):  # in float64
        return (predators if name == "ode" else kalman)(s, rng, xp, scan)

    def draw(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype("float32")

    def error(layers: Any, x: Any, y: Any) -> Any:
        return ((mlp(xp, layers, x) - y) ** 2).mean()

    def error_of_path(layers: Any, start: Any, seen: Any) -> Any:
        return ((path(scan, functools.partial(mlp, xp, layers), start, 0.02, s["steps"]) - seen) ** 2).mean()

    def error_of_all(layers: Any, x: Any, y: Any) -> Any:
        return vmap(lambda one: error(one, x, y))(layers).sum()

    def residual(layers: Any, points: Any, along_t: Any, along_x: Any) -> Any:
        """Return the residual of Burgers' equation at the points."""
        u = functools.partial(mlp, xp, layers)
        value, u_t = jvp(u, (points,), (along_t,))
        u_x, u_xx = jvp(lambda z: jvp(u, (z,), (along_x,))[1], (points,), (along_x,))
        return ((u_t + value * u_x - 0.01 * u_xx - 1) ** 2).mean()

    models, widths = [s["models"]] if name == "ensemble" else [], s["widths"]
    start = [[draw(*models, a, b) / a**0.5, 0 * draw(*models, b)] for a, b in itertools.pairwise(widths)]
    x = draw(*[s["steps"]] if name == "epoch" else [], s["batch"], widths[0])
    if name == "pinn":
        return start, (x, *np.eye(2, dtype="float32")[:, None].repeat(len(x), 1)), residual
    y = draw(*[] if models else [s["steps"]], s["batch"], widths[-1])
    return start, (x, y), {"epoch": error, "node": error_of_path, "ensemble": error_of_all}[name]


def with_minigrad(name: str, s: Sizes, mode: str, device: str) -> Callable[[], float]:
    """Return the step in minigrad. The mode "nn" uses `for_each` for an epoch, and `nn.Ensemble` for an ensemble."""
    import minigrad as mg

    start, arrays, loss = problem(name, s, mg, mg.scan, mg.vmap, mg.jvp)
    params = mg.tree.map(lambda x: mg.tensor(x, requires_grad=True, device=device), start)
    data, opt = [mg.tensor(x, device=device) for x in arrays], mg.optim.AdamConfig().init()
    if (mode, name) == ("nn", "ensemble"):
        layers = [layer for pair in itertools.pairwise(s["widths"]) for layer in (mg.nn.Linear(*pair), mg.nn.Tanh())]
        params = mg.nn.Ensemble([mg.nn.Sequential(*layers[:-1])] * s["models"]).to(device)
        for param, value in zip(params.parameters(), mg.tree.leaves(start)):
            param.assign(value.mT if value.ndim == 3 else value)

        def loss(ensemble: Any, x: Any, y: Any) -> Any:
            return ((ensemble(x) - y) ** 2).mean((1, 2)).sum()

    @mg.jit
    def step(*batch: Any) -> Any:
        value = loss(params, *batch)
        opt.step(LR, params, value.backward())
        return value

    if name != "epoch":
        return lambda: step(*data).item()
    if mode == "nn":
        loader = mg.data.DataLoader(*(x.reshape(-1, x.shape[-1]) for x in arrays), batch_size=s["batch"], device=device)
        return lambda: step.for_each(loader)[-1].item()
    epoch = mg.jit(lambda *data: mg.scan(lambda _, batch: (None, step(*batch)), None, data)[1][-1])
    return lambda: epoch(*data).item()


def with_jax(name: str, s: Sizes, mode: str, device: str) -> Callable[[], float]:
    import jax
    import optax

    start_jax(device)
    jax.config.update("jax_enable_x64", name in ("ode", "kalman"))
    scan = functools.partial(jax.lax.scan, unroll=4 if mode == "unroll" else 1)
    start, arrays, loss = problem(name, s, jax.numpy, scan, jax.vmap, jax.jvp)
    opt, (params, data) = optax.adam(LR), jax.tree.map(jax.numpy.asarray, (start, arrays))

    def step(state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        changes, moments = opt.update(grads, state[1])
        return (optax.apply_updates(state[0], changes), moments), value

    def epoch(state: Any, batches: Any) -> Any:
        state, values = scan(step, state, batches)
        return state, values[-1]

    run, held = jax.jit(epoch if name == "epoch" else step, donate_argnums=0), [(params, opt.init(params))]

    def call() -> float:
        held[0], value = run(held[0], data)
        return value.item()

    return call


def with_torch(name: str, s: Sizes, mode: str, device: str) -> Callable[[], float]:
    """Return the step in PyTorch, whose loops run in Python.

    The mode "graph" replays the step as a CUDA graph, except for the Kalman filter, whose `solve` waits for the GPU.
    """
    import torch

    def scan(f: Any, carry: Any, xs: Any, length: int = 0) -> Any:
        ys = []
        for x in [None] * length if xs is None else xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    def as_parameters(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(as_parameters, x))
        leaves.append(torch.tensor(x, device=device, requires_grad=True))
        return leaves[-1]

    start_torch(device)
    start, arrays, loss = problem(name, s, torch, scan, torch.vmap, torch.func.jvp)
    leaves, is_graph = list[Any](), mode == "graph" and name != "kalman"
    params, data = as_parameters(start), [torch.tensor(x, device=device) for x in arrays]
    opt = torch.optim.Adam(leaves, LR, fused=bool(mode) or None, capturable=is_graph)

    def step(*batch: Any) -> Any:
        opt.zero_grad()
        value = loss(params, *batch)
        value.backward()
        opt.step()
        return value.detach()

    run = as_cuda_graph(step, leaves, opt) if is_graph else step
    batches = list(zip(*data)) if name == "epoch" else [data]
    return lambda: [run(*batch) for batch in batches][-1].item()


def measure(contender: str, name: str, sizes_as_json: str, unused_weights: str, device: str) -> dict[str, float]:
    framework, _, mode = contender.partition("-")
    build = {"minigrad": with_minigrad, "jax": with_jax, "torch": with_torch}[framework]
    call = build(name, json.loads(sizes_as_json), mode, device)
    times, losses, deadline = list[float](), list[float](), float("inf")
    while len(times) < 8 or time.perf_counter() < deadline:
        start = time.perf_counter()
        losses.append(call())
        times.append(time.perf_counter() - start)
        deadline = min(deadline, time.perf_counter() + SECONDS)
    step_us = statistics.median(times[3:]) * 1e6
    return {"step_us": step_us, "first_s": times[0], "loss": losses[3], "peak_mb": peak_megabytes()}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

"""Time the solvers and the fits that scientists write, beside JAX, diffrax and our own L-BFGS.

    python benchmarks/fitting.py               every row
    python benchmarks/fitting.py ode batch     only the rows whose names start with these words

Each side runs in a process of its own, since a library's idle threads would slow the other. Everything is in float64,
and is compiled unless its row says otherwise. The two sides of a row must agree on a number that they both compute.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], float]  # does the work once, and returns a number that checks it


def load(side: str) -> SimpleNamespace:
    """Return the functions of minigrad or of JAX, under common names."""
    top: Any = importlib.import_module("minigrad" if side == "minigrad" else "jax")
    if side == "minigrad":

        def odeint(f: Any, y0: Any, ts: Any, tolerance: float, is_stiff: bool) -> Any:
            method = "rosenbrock" if is_stiff else "dopri5"
            return top.odeint(f, y0, ts, method=method, rtol=tolerance, atol=tolerance)

        return SimpleNamespace(top=top, xp=top, loops=top, array=top.tensor, odeint=odeint, find_root=top.find_root)

    import diffrax

    top.config.update("jax_enable_x64", True)

    def diffeqsolve(f: Any, y0: Any, ts: Any, tolerance: float, is_stiff: bool) -> Any:
        term = diffrax.ODETerm(lambda t, y, _: f(y, t))
        method = diffrax.Kvaerno5() if is_stiff else diffrax.Dopri5()
        controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
        saved = diffrax.SaveAt(ts=ts)
        return diffrax.diffeqsolve(
            term, method, ts[0], ts[-1], None, y0, saveat=saved, stepsize_controller=controller
        ).ys

    def custom_root(f: Any, x0: Any) -> Any:
        def newton(f: Any, x: Any) -> Any:
            def advance(carry: Any) -> Any:
                step = top.numpy.linalg.solve(top.jacfwd(f)(carry[0]), f(carry[0]))
                return carry[0] - step, abs(step).max()

            return top.lax.while_loop(lambda carry: carry[1] > 1e-8, advance, (x, np.inf))[0]

        return top.lax.custom_root(f, x0, newton, lambda linear, b: top.numpy.linalg.solve(top.jacfwd(linear)(b), b))

    array = top.numpy.asarray
    return SimpleNamespace(top=top, xp=top.numpy, loops=top.lax, array=array, odeint=diffeqsolve, find_root=custom_root)


def compiled(lib: SimpleNamespace, f: Callable[..., Any], *arrays: np.ndarray) -> Call:
    jitted, tensors = lib.top.jit(f), [lib.array(x) for x in arrays]
    return lambda: jitted(*tensors).item()


def gradient_norm(lib: SimpleNamespace, loss: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: lib.xp.sqrt((lib.top.grad(loss)(*args) ** 2).sum())


def curve_fit(side: str, points: int) -> Call:
    """Ten iterations of Levenberg-Marquardt, written by hand, for a decay and a peak with six parameters."""
    lib = load(side)
    xp = lib.xp

    def curve(xp: Any, p: Any, t: Any) -> Any:
        return p[0] * xp.exp(-p[1] * t) + p[2] * xp.exp(-(((t - p[3]) / p[4]) ** 2)) + p[5]

    def fit(p: Any, t: Any, measured: Any) -> Any:
        def residuals(p: Any) -> Any:
            return curve(xp, p, t) - measured

        def iteration(carry: Any, _: None) -> Any:
            p, damping = carry
            slopes, now = lib.top.jacfwd(residuals)(p), residuals(p)
            normal = slopes.T @ slopes
            trial = p - xp.linalg.solve(normal + damping * xp.diag(xp.diag(normal)), slopes.T @ now)
            is_better = (residuals(trial) ** 2).sum() < now @ now
            return (xp.where(is_better, trial, p), xp.where(is_better, damping / 3, damping * 3)), None

        (p, _), _ = lib.loops.scan(iteration, (p, xp.full_like(p[0], 0.01)), None, length=10)
        return (residuals(p) ** 2).sum()

    t = np.linspace(0, 10, points)
    measured = curve(np, [3, 0.5, 2, 5, 0.7, 0.2], t) + 0.05 * np.random.default_rng(0).normal(size=points)
    return compiled(lib, fit, np.array([2, 1, 1, 4.5, 1, 0.0]), t, measured)


def implicit_layer(side: str, width: int, batch: int, by_newton: bool) -> Call:
    """The gradient of a layer whose output `z` solves `z = tanh(w @ z + x)`, by iteration or by Newton's method."""
    lib = load(side)
    xp, top = lib.xp, lib.top

    def cell(w: Any, x: Any, z: Any) -> Any:
        return xp.tanh(w @ z + x)

    def fixed_point(f: Callable[[Any], Any], z: Any) -> Any:
        def is_moving(pair: Any) -> Any:
            return abs(pair[0] - pair[1]).max() > 1e-10

        return lib.loops.while_loop(is_moving, lambda pair: (pair[1], f(pair[1])), (z, f(z)))[1]

    def iterate(w: Any, x: Any) -> Any:
        return fixed_point(lambda z: cell(w, x, z), xp.zeros_like(x))

    def forward(w: Any, x: Any) -> Any:
        z = iterate(w, x)
        return z, (w, x, z)

    def backward(saved: Any, g: Any) -> Any:
        w, x, z = saved
        _, pull_to_state = top.vjp(lambda z: cell(w, x, z), z)
        _, pull_to_inputs = top.vjp(lambda w, x: cell(w, x, z), w, x)
        return pull_to_inputs(fixed_point(lambda u: pull_to_state(u)[0] + g, xp.zeros_like(z)))

    def newton(w: Any, x: Any) -> Any:
        return lib.find_root(lambda z: cell(w, x, z) - z, xp.zeros_like(x))

    iterated = top.custom_vjp(iterate)
    iterated.defvjp(forward, backward)
    layer = newton if by_newton else iterated

    def loss(w: Any, xs: Any) -> Any:
        return (top.vmap(lambda x: layer(w, x))(xs) ** 2).sum()

    rng = np.random.default_rng(0)
    w = 0.5 * rng.normal(size=(width, width)) / width**0.5
    return compiled(lib, gradient_norm(lib, loss), w, rng.normal(size=(batch, width)))


def ode_gradient(side: str, equation: str, times: int, tolerance: float, fits: int = 0) -> Call:
    """The gradient of a squared error through an adaptive solve. With `fits`, there are that many under `vmap`."""
    lib = load(side)
    xp = lib.xp

    def predators(y: Any, p: Any) -> Any:
        return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])

    def lorenz(y: Any, p: Any) -> Any:
        return xp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])

    def ring(y: Any, p: Any) -> Any:
        return p + xp.sin(xp.roll(y, 1) - y) + xp.sin(xp.roll(y, -1) - y)

    def van_der_pol(y: Any, p: Any) -> Any:
        return xp.stack([y[1], p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]])

    def network(y: Any, p: Any) -> Any:
        return xp.tanh(y @ p[0]) @ p[1]

    rng = np.random.default_rng(0)
    equations: dict[
        str, tuple[Any, Any, Any, float]
    ] = {  # the slope, the first state, the parameters and the last time
        "predators": (predators, [1, 1], [1.5, 1, 3, 1], 10),
        "Lorenz": (lorenz, [1, 1, 1], [10, 28, 8 / 3], 3),
        "ring": (ring, np.arange(12), np.linspace(0, 3, 12), 10),
        "van der Pol": (van_der_pol, [2, 0], [100, 1], 150),
        "network": (network, rng.normal(size=(64, 32)), rng.normal(size=(2, 32, 32)) / 32**0.5, 2),
    }
    slope, y0, parameters, end = equations[equation]

    def loss(p: Any, y0: Any, ts: Any) -> Any:
        states = lib.odeint(lambda y, t: slope(y, p), y0, ts, tolerance, is_stiff=slope is van_der_pol)
        return ((states - 1) ** 2).mean()

    one_fit = gradient_norm(lib, loss)
    p, start, ts = np.array(parameters, float), np.array(y0, float), np.linspace(0, end, times)
    if not fits:
        return compiled(lib, one_fit, p, start, ts)
    many = p * rng.uniform(0.8, 1.2, (fits, *p.shape))
    return compiled(lib, lambda *args: lib.top.vmap(one_fit, (0, None, None))(*args).mean(), many, start, ts)


def small_net(side: str, width: int, points: int, is_compiled: bool) -> Call:
    """Fit a net with two hidden layers to a sine, until the mean squared error is below 1e-8, from three starts."""
    import minigrad as mg
    from minigrad import nn, optim

    def new_model(seed: int) -> nn.Module:
        mg.seed(seed)
        layers = nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        return nn.Sequential(*layers).astype("float64")

    model = new_model(0)
    starts = [new_model(seed).state_dict() for seed in range(3)]
    x = mg.linspace(-1, 1, points, dtype="float64")[:, None]
    y = mg.sin(3 * x)

    def residuals() -> mg.Tensor:
        return model(x) - y

    @mg.jit
    def loss_and_gradients() -> Any:
        loss = (residuals() ** 2).mean()
        return loss, loss.backward()

    opt: Any
    if side == "minigrad":
        opt, closure = optim.LevenbergMarquardt(model, max_iter=5), residuals
    else:
        opt, closure = optim.LBFGS(model, max_iter=50, tolerance_grad=0, tolerance_change=0), loss_and_gradients
    fresh_state = opt.state_dict()

    def step() -> None:
        opt.step(closure)

    take_step = mg.jit(step) if is_compiled and side == "minigrad" else step

    def fit_all() -> float:
        for start in starts:
            model.load_state_dict(start)
            opt.load_state_dict(fresh_state)
            deadline = time.perf_counter() + 60
            while (residuals() ** 2).mean() > 1e-8:
                take_step()
                if time.perf_counter() > deadline:
                    raise SystemExit(f"{side} has not reached a loss of 1e-8 in a minute.")
        return len(starts)

    return fit_all


class Row(NamedTuple):
    build: Callable[..., Call]
    sizes: tuple[object, ...]
    peer: str
    target: float | None = None


ROWS = {
    "curve fit, 2,000 points": Row(curve_fit, (2000,), "JAX", 2),
    "curve fit, 50,000 points": Row(curve_fit, (50_000,), "JAX", 2),
    "implicit layer, 16 of width 10": Row(implicit_layer, (10, 16, False), "JAX", 2),
    "implicit layer, 100 of width 48": Row(implicit_layer, (48, 100, False), "JAX", 2),
    "root by `find_root`, 16 of width 10": Row(implicit_layer, (10, 16, True), "JAX"),
    "root by `find_root`, 100 of width 48": Row(implicit_layer, (48, 100, True), "JAX"),
    "ODE gradient, predators, 20 times, 1e-6": Row(ode_gradient, ("predators", 20, 1e-6), "diffrax", 10),
    "ODE gradient, predators, 1,000 times, 1e-6": Row(ode_gradient, ("predators", 1000, 1e-6), "diffrax", 10),
    "ODE gradient, Lorenz, 50 times, 1e-9": Row(ode_gradient, ("Lorenz", 50, 1e-9), "diffrax", 10),
    "ODE gradient, ring of 12, 20 times, 1e-6": Row(ode_gradient, ("ring", 20, 1e-6), "diffrax"),
    "ODE gradient, stiff van der Pol, 20 times, 1e-7": Row(ode_gradient, ("van der Pol", 20, 1e-7), "diffrax", 10),
    "ODE gradient, network on 64 by 32, 2 times, 1e-6": Row(ode_gradient, ("network", 2, 1e-6), "diffrax"),
    "batch of 256 ODE gradients, predators": Row(ode_gradient, ("predators", 20, 1e-6, 256), "diffrax", 2),
    "batch of 1,000 ODE gradients, Lorenz": Row(ode_gradient, ("Lorenz", 50, 1e-7, 1000), "diffrax", 2),
    "net 1-16-16-1 on 200 points, eager": Row(small_net, (16, 200, False), "L-BFGS", 4),
    "net 1-16-16-1 on 200 points, compiled": Row(small_net, (16, 200, True), "L-BFGS", 4),
    "net 1-10-10-1 on 600 points, compiled": Row(small_net, (10, 600, True), "L-BFGS", 4),
}


def measure(name: str, side: str) -> dict[str, float]:
    """Return the median time of a call in seconds, the time of the first call, and the call's result."""
    row = ROWS[name]
    call = row.build(side, *row.sizes)
    start = time.perf_counter()
    result = call()
    first = time.perf_counter() - start
    times: list[float] = []
    while sum(times) < 1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "first": first, "result": result}


def print_row(name: str) -> None:
    row = ROWS[name]
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, __file__, name, "--side", side]))
        for side in ("minigrad", row.peer)
    )
    np.testing.assert_allclose(ours["result"], theirs["result"], rtol=1e-2, err_msg=name)
    times = f"{ours['seconds'] * 1e3:,.3f} | {row.peer} | {theirs['seconds'] * 1e3:,.3f}"
    speed_up = f"{theirs['seconds'] / ours['seconds']:.1f} | {row.target or ''}"
    print(f"| {name} | {times} | {speed_up} | {ours['first']:.1f} and {theirs['first']:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[""], help="the starts of the names of the rows to time")
    parser.add_argument("--side", help="time just this side, such as minigrad, and print JSON")
    args = parser.parse_args()
    names = [name for name in ROWS if name.lower().startswith(tuple(start.lower() for start in args.rows))]
    if not names:
        parser.error("no row starts with those words. The rows are:\n" + "\n".join(ROWS))
    if args.side:
        print(json.dumps(measure(names[0], args.side)))
    else:
        print("| | minigrad, ms | peer | its ms | speed-up | target | first calls, s |\n|---|---|---|---|---|---|---|")
        for name in names:
            print_row(name)

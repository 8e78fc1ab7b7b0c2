"""Time one contender on some cases. `__main__.py` starts this module, and reads a line of JSON for each case.

A *contender* is a library in one mode. Each has a function here that prepares a case, and returns a *step*: a function
that computes the loss and all its gradients.
"""

from __future__ import annotations

import faulthandler
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from benchmarks.sweep import in_minigrad, layers, ops, programs
from benchmarks.sweep.cases import Case, Sizes
from minigrad.eager.factorisations import kept_factors

CASES = {case.name: case for case in (*ops.CASES, *layers.CASES, *programs.CASES)}
# Steps are timed in bursts of at least this many seconds, and a case's time is the median of this many bursts.
BURST_SECONDS, BURSTS = 0.003, 9
# The process ends if a case takes this long. JAX sometimes deadlocks on a batch of factorisations.
MOST_SECONDS_FOR_A_CASE = 45

Step = Callable[[], Sequence[Any]]  # returns the loss, and then the gradients


def _weights_like(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Return the weights of the result's elements in the loss. With equal weights, a compiler could skip some work."""
    return np.random.default_rng(1).uniform(0.5, 1.5, tuple(shape)).astype(dtype)


def _layer_for(case: Case, sizes: Sizes, dtype: str) -> mg.nn.Module:
    assert case.layer
    mg.seed(0)
    return case.layer(mg.nn, sizes).astype(dtype)


def with_minigrad(case: Case, sizes: Sizes, dtype: str, compiles: bool = False, lib: Any = in_minigrad) -> Step | None:
    if compiles and not case.compiles:
        return None
    arrays = case.arrays(sizes, dtype)
    inputs = [mg.tensor(array, requires_grad=each.has_gradient) for array, each in zip(arrays, case.inputs)]
    layer = [_layer_for(case, sizes, dtype)] if case.layer else []
    parameters = [parameter for each in layer for parameter in each.parameters()]
    function = case.bound_to(lib)
    weights = mg.tensor(_weights_like(function(*layer, *inputs).shape, dtype))

    def step(weights: mg.Tensor, *inputs: mg.Tensor) -> list[mg.Tensor]:
        kept_factors.clear()  # or else eager mode would use the last step's factors, since the inputs never change
        loss = (function(*layer, *inputs) * weights).sum()
        if not loss.requires_grad:
            return [loss]
        grads = loss.backward()
        return [loss, *(grads[x] for x in (*parameters, *inputs) if x in grads)]

    return partial(mg.jit(step) if compiles else step, weights, *inputs)


def with_pytorch(case: Case, sizes: Sizes, dtype: str) -> Step:
    import torch

    from benchmarks.sweep import in_pytorch

    arrays = case.arrays(sizes, dtype)
    inputs = [torch.tensor(array, requires_grad=each.has_gradient) for array, each in zip(arrays, case.inputs)]
    layer = [case.layer(torch.nn, sizes).to(getattr(torch, dtype))] if case.layer else []
    for each in layer:
        ours = _layer_for(case, sizes, dtype).state_dict()
        each.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.items()})
    variables = [*(x for each in layer for x in each.parameters()), *(x for x in inputs if x.requires_grad)]
    function = case.bound_to(in_pytorch)
    weights = torch.tensor(_weights_like(function(*layer, *inputs).shape, dtype))

    def step() -> list[Any]:
        loss = (function(*layer, *inputs) * weights).sum()
        grads = torch.autograd.grad(loss, variables, allow_unused=True) if loss.requires_grad else ()
        return [loss, *(grad for grad in grads if grad is not None)]

    return step


def with_jax(case: Case, sizes: Sizes, dtype: str) -> Step | None:
    import jax

    from benchmarks.sweep import in_jax

    if case.layer or not case.compiles:
        return None
    jax.config.update("jax_enable_x64", dtype == "float64")  # JAX's integers too have 32 bits unless this is set
    inputs = [jax.numpy.asarray(array) for array in case.arrays(sizes, dtype)]
    key = jax.random.key(0) if case.is_random else None

    def result(key: Any, *inputs: Any) -> Any:
        in_jax.key = key
        return case.bound_to(in_jax)(*inputs)

    def loss(*arguments: Any) -> Any:
        *inputs, weights, key = arguments
        return (result(key, *inputs) * weights).sum()

    out = jax.eval_shape(result, key, *inputs)
    weights = jax.numpy.asarray(_weights_like(out.shape, dtype))
    varying = tuple(i for i, each in enumerate(case.inputs) if each.has_gradient and out.dtype.kind == "f")
    compiled = jax.jit(jax.value_and_grad(loss, varying) if varying else lambda *arguments: (loss(*arguments), ()))

    def step() -> list[Any]:
        value, grads = compiled(*inputs, weights, key)
        return [value.block_until_ready(), *grads]  # the results of one call become ready together

    return step


CONTENDERS: dict[str, Callable[[Case, Sizes, str], Step | None]] = {
    "minigrad-jit": partial(with_minigrad, compiles=True),
    "minigrad": with_minigrad,
    "jax-jit": with_jax,
    "torch": with_pytorch,
}


def summary(step: Step) -> list[float]:
    """Return the loss and the total size of the gradients, by which to see that two libraries did the same work."""
    loss, *grads = (np.array(x.tolist()) for x in step())
    return [loss.item(), float(sum(abs(grad).sum() for grad in grads))]


def microseconds(step: Step) -> float:
    def burst() -> float:
        calls, started = 0, time.perf_counter()
        while not calls or time.perf_counter() - started < BURST_SECONDS:
            step()
            calls += 1
        return (time.perf_counter() - started) / calls

    # The first bursts wake the threads, and let a library finish whatever it sets up in its early calls.
    burst()
    burst()
    return 1e6 * statistics.median(burst() for _ in range(BURSTS))


def main(contender: str, dtype: str, sizes: str, *names: str) -> None:
    warnings.filterwarnings("error", "mg.jit runs the Python")  # such a case would not time the compiled code
    for name in names:
        faulthandler.dump_traceback_later(MOST_SECONDS_FOR_A_CASE, exit=True)
        step = CONTENDERS[contender](CASES[name], json.loads(sizes), dtype)
        if step:
            print(json.dumps({"name": name, "summary": summary(step), "us": microseconds(step)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

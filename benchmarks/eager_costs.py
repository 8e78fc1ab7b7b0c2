"""Time eager mode on work that the benchmark's networks lack: other options of layers, and small ops beside PyTorch."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import minigrad as mg
from minigrad.nn import functional as F

ROUNDS = 25
SCALAR_CODE = ["u[0]", "m[1]", "m[1, 2]", "u[1:]", "lib.stack([a, b])", "lib.concatenate([u, u])"]
SCALAR_CODE += ["a * b", "2.0 * a", "lib.sin(a)", "m @ u", "u.sum()", "m.reshape(9)"]


def best_times(timers: list[timeit.Timer], calls: int) -> list[float]:
    """Return each timer's best time per call. The timers alternate, so that a slow spell affects them all alike."""
    return [min(times) / calls for times in zip(*([timer.timeit(calls) for timer in timers] for _ in range(ROUNDS)))]


def both_ways(layer: Callable[..., Any], *shapes: tuple[int, ...]) -> timeit.Timer:
    """Return a timer for the forward and backward pass of a layer, on random inputs of these shapes."""
    inputs = [mg.tensor(mg.random.normal(shape), requires_grad=True) for shape in shapes]
    seed = mg.ones_like(layer(*inputs))
    return timeit.Timer(lambda: layer(*inputs).backward(seed))


def options() -> dict[str, list[timeit.Timer]]:
    """Return two timers for each option of a layer: the option, and the usual setting on the same amount of work.

    The usual setting is the one in the benchmark's networks. The same work means as many outputs, or for a pool as many
    inputs.
    """
    rows, gain, filters, heads = (768, 512), (512,), (32, 16, 3, 3), [(12, 4, 64, 32)] * 3
    small, large = (64, 16, 14, 14), (64, 16, 28, 28)
    conv, loss = partial(F.conv2d, padding=1), partial(F.cross_entropy, target=mg.arange(768) % 512)
    attend, mask = F.scaled_dot_product_attention, mg.tril(mg.ones((64, 64))) > 0

    def norm(x: Any, *rest: Any) -> Any:
        return F.layer_norm(x, gain, *rest)

    usual_conv, usual_loss = both_ways(conv, small, filters), both_ways(loss, rows)
    usual_pool, usual_norm = both_ways(partial(F.max_pool2d, kernel_size=2), large), both_ways(norm, rows, gain, gain)
    usual_attention = both_ways(partial(attend, is_causal=True), *heads)
    return {
        "the exact GELU": [both_ways(F.gelu, rows), both_ways(partial(F.gelu, approximate="tanh"), rows)],
        "a convolution with a stride of 2": [both_ways(partial(conv, stride=2), large, filters), usual_conv],
        "with a dilation of 2": [both_ways(partial(conv, dilation=2, padding=2), small, filters), usual_conv],
        "with no padding": [both_ways(F.conv2d, (64, 16, 16, 16), filters), usual_conv],
        "with reflected padding": [
            both_ways(lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), w), small, filters),
            usual_conv,
        ],
        "with two groups": [both_ways(partial(conv, groups=2), (64, 32, 14, 14), filters), usual_conv],
        "a transposed convolution": [
            both_ways(partial(F.conv_transpose2d, padding=1), (64, 32, 14, 14), filters),
            usual_conv,
        ],
        "a 3 by 3 pool that overlaps, which compares twice as much": [
            both_ways(lambda x: F.max_pool2d(x, 3, 2, 1), large),
            usual_pool,
        ],
        "an average pool": [both_ways(lambda x: F.avg_pool2d(x, 2), large), usual_pool],
        "layer norm without a bias": [both_ways(norm, rows, gain), usual_norm],
        "RMS norm": [both_ways(lambda x, w: F.rms_norm(x, gain, w), rows, gain), usual_norm],
        "batch norm": [
            both_ways(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), rows, gain, gain),
            usual_norm,
        ],
        "group norm": [both_ways(lambda x, w, b: F.group_norm(x, 8, w, b), (12, 512, 8, 8), gain, gain), usual_norm],
        'cross-entropy with `reduction="sum"`': [both_ways(partial(loss, reduction="sum"), rows), usual_loss],
        "with label smoothing": [both_ways(partial(loss, label_smoothing=0.1), rows), usual_loss],
        'with `reduction="none"`': [both_ways(partial(loss, reduction="none"), rows), usual_loss],
        "with class weights": [both_ways(partial(loss, weight=mg.ones(512)), rows), usual_loss],
        "with ignored labels": [both_ways(partial(loss, ignore_index=0), rows), usual_loss],
        "with probabilities for a target": [both_ways(partial(loss, target=mg.ones(rows) / 512), rows), usual_loss],
        "attention with dropout": [both_ways(partial(attend, is_causal=True, dropout_p=0.1), *heads), usual_attention],
        "attention with a mask": [both_ways(partial(attend, attn_mask=mask), *heads), usual_attention],
    }


def operands(lib: Any) -> dict[str, Any]:
    u, m = lib.ones(3, requires_grad=True), lib.ones((3, 3), requires_grad=True)
    return {"lib": lib, "u": u, "m": m, "a": u[0], "b": u[1]}


if __name__ == "__main__":
    print("\n| Forward and backward | cost over the usual option's |\n|---|---|")
    for label, timers in options().items():
        other, usual = best_times(timers, 2)
        print(f"| {label} | {other / usual:.1f} |")
    print("\n| µs | minigrad | PyTorch |\n|---|---|---|")
    for code in SCALAR_CODE:
        ours, theirs = best_times([timeit.Timer(code, globals=operands(lib)) for lib in (mg, torch)], 500)
        print(f"| `{code}` | {ours * 1e6:.1f} | {theirs * 1e6:.1f} |")

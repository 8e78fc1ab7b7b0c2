"""Seeded random programs: broadcasts, views, reductions, products and writes, on odd and empty shapes."""

import numpy as np

import minigrad as mg
from minigrad.nn import functional as F

UNARY = [mg.tanh, mg.sigmoid, mg.sin, mg.relu, mg.abs, mg.negative, lambda x: mg.log(1 + x * x), lambda x: 0.3 * x + 1]
BINARY = [mg.add, mg.subtract, lambda a, b: a * b.tanh(), lambda a, b: a / (1 + b * b), mg.maximum]
BINARY += [lambda a, b: mg.where(a > 0.1234, a, b)]


def choose(rng, options):
    return options[rng.integers(len(options))]


def some_axes(rng, x):
    return tuple(int(axis) - x.ndim * int(rng.integers(2)) for axis in np.flatnonzero(rng.random(x.ndim) < 0.5))


def some_slices(rng, x):
    return tuple(choose(rng, [slice(None), slice(None), slice(1, None), slice(None, None, -2)]) for _ in x.shape)


def one_op(rng, a, b, state):
    keepdims, axis = bool(rng.integers(2)), int(rng.integers(max(a.ndim, 1)))
    match rng.integers(17):
        case 0 | 1:
            return choose(rng, UNARY)(a)
        case 2 | 3 | 4 | 5:
            return choose(rng, BINARY)(a, b)
        case 6:
            return choose(rng, [mg.sum, mg.max, mg.min])(a, some_axes(rng, a), keepdims=keepdims)
        case 7:
            return a - a.sum(some_axes(rng, a), keepdims=True) / 7
        case 8:
            return a.transpose(rng.permutation(a.ndim))
        case 9:
            return choose(rng, [a.ravel(), a.reshape(a.shape[::-1]), a[..., None], mg.broadcast_to(a, (2, *a.shape))])
        case 10:
            return a[some_slices(rng, a)]
        case 11:
            return a[(slice(None),) * axis + (rng.integers(-1, 2, size=3),)]
        case 12:
            return mg.tanh(a @ (b if keepdims else a.mT))
        case 13:
            return choose(rng, [mg.concatenate, mg.stack])([a, b if keepdims else a], axis)
        case 14:
            return choose(rng, [F.softmax, F.log_softmax])(a, axis)
        case 15:
            return state.detach()
    key = some_slices(rng, state)
    state[key] = choose(rng, [a.detach(), state[key][::-1] * 0.5, state.T.sum() / 50])
    return state.T + 1


def random_program(seed, length=60):
    """Return a random function, and a function that makes its inputs.

    The inputs are five tensors that require gradients, and then one tensor that the function writes to.
    """
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 5, 17, 67], size=3, p=[0.2, 0.2, 0.2, 0.2, 0.1, 0.1]) * (np.arange(3) != seed % 12)
    shapes = [tuple(np.where(rng.random(3) < 0.75, sizes, 1)[rng.integers(3) :]) for _ in range(4)]
    arrays = [rng.normal(size=shape) for shape in [*shapes, (), tuple(sizes[1:])]]

    def make_inputs(device=None):
        return [mg.tensor(np.asarray(array), device=device, requires_grad=i < 5) for i, array in enumerate(arrays)]

    def program(*inputs):
        choices = np.random.default_rng([seed, 1])
        *leaves, state = inputs
        pool = list(leaves)
        while len(pool) < length:
            try:
                out = one_op(choices, choose(choices, pool), choose(choices, pool), state)
            except (ValueError, IndexError):  # the shapes did not fit
                continue
            if out.size < 20_000 and out.ndim < 6:
                pool.append(out)
        grads = sum(x.sin().sum() / (1 + x.size) for x in pool[:5] + pool[5::2]).backward()
        return *pool[-8:], *(grads[x] for x in leaves)

    return program, make_inputs

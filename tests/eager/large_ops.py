"""Checks of the kernels that take any shape, on random shapes and layouts, against NumPy.

`tests/compiler/test_targets.py` runs them with other compilers and under the sanitizers too.
"""

import math

import numpy as np

import minigrad as mg

LARGE = 1 << 16
EXTREMES = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def random_shape(rng, least=LARGE):
    """Return up to four sizes, some of them tiny, whose product is at least `least`."""
    shape = [int(rng.choice([1, 2, 3, 7, 16, 33, 130])) for _ in range(rng.integers(4))]
    shape.insert(rng.integers(len(shape) + 1), -(-least // math.prod(shape)) + int(rng.integers(3)))
    return tuple(shape) if math.prod(shape) < 9 * least else random_shape(rng, least)


def random_tensor(rng, shape, dtype, extremes=0):
    """Return a tensor of this shape that may be a transpose, and may be reversed or have gaps along each axis."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps = [int(rng.choice([1, 1, 1, -1, 2])) for _ in shape]
    values = rng.normal(size=[shape[axis] * abs(step) for axis, step in zip(order, steps)])
    values = (values if dtype.startswith("float") else values * 20).astype(dtype)
    if dtype.startswith("float"):
        values.flat[rng.integers(values.size, size=extremes)] = rng.choice(EXTREMES, extremes)
    return mg.tensor(values)[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order).tolist())


def stretched(rng, shape):
    """Return a shape that broadcasts to `shape`."""
    return tuple(size if rng.random() < 0.5 else 1 for size in shape[rng.integers(len(shape) + 1) :])


def assert_equal(got, expected):
    np.testing.assert_array_equal(got.numpy(), expected, strict=True)


def assert_near(got, expected, scale):
    """`scale` is the size of the terms behind each element, on which its rounding error depends."""
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(got.numpy()[~is_finite], expected[~is_finite])
    tolerance = 8 * np.finfo(got.dtype).eps if got.dtype == "float32" else 1e-13
    assert (abs(got.numpy() - expected) <= tolerance * scale)[is_finite].all()


def check_elementwise(rng, dtype, run):
    shape = random_shape(rng)
    x, y = random_tensor(rng, shape, dtype, 99), random_tensor(rng, stretched(rng, shape), dtype, 2)
    condition = random_tensor(rng, stretched(rng, shape), "int8") > 0
    a, b = x.numpy(), y.numpy()

    def results(x, y, condition):
        return y - x, x * y, x < y, mg.where(condition, x, y), x.copy(), x.reshape(-1), mg.stack([x, x], -1)

    expected = b - a, a * b, a < b, np.where(condition.numpy(), a, b), a, a.reshape(-1), np.stack([a, a], -1)
    for got, wanted in zip(run(results)(x, y, condition), expected, strict=True):
        assert_equal(got, wanted)


def check_gradients_of_a_broadcast(rng, dtype, run):
    shape = random_shape(rng)
    x, weights = random_tensor(rng, shape, "float64"), random_tensor(rng, stretched(rng, shape), "float64")
    y = random_tensor(rng, stretched(rng, shape), "float64")
    x_grad, y_grad = run(mg.grad(lambda x, y, weights: (x * y * weights).sum(), (0, 1)))(x, y, weights)
    assert_equal(x_grad, np.broadcast_to(weights.numpy() * y.numpy(), shape))
    summed = tuple(i for i, size in enumerate((1,) * (len(shape) - y.ndim) + y.shape) if size == 1)
    terms = weights.numpy() * x.numpy()
    assert_near(y_grad, terms.sum(summed).reshape(y.shape), abs(terms).sum(summed).reshape(y.shape))


def check_along_axes(rng, dtype, run):
    x = random_tensor(rng, random_shape(rng), dtype, 4)
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.6)
    axis, keepdims = int(rng.integers(x.ndim)), bool(rng.integers(2))
    signs = mg.where(x > 2, -1, 1).astype(dtype)

    def results(x, signs):
        exact = x.max(axes, keepdims=keepdims), x.min(axes), signs.prod(axes), signs.cumprod(axis)
        return x.sum(axes, keepdims=keepdims), x.cumsum(axis), *exact

    total, running, *exact = run(results)(x, signs)
    a, b = x.numpy(), signs.numpy()
    for got, wanted in zip(exact, (a.max(axes, keepdims=keepdims), a.min(axes), b.prod(axes), b.cumprod(axis))):
        np.testing.assert_array_equal(got.numpy(), wanted)
    if x.dtype.kind == "f":
        wide = a.astype(np.longdouble)
        assert_near(total, wide.sum(axes, keepdims=keepdims), abs(wide).sum(axes, keepdims=keepdims))
        assert_near(running, wide.cumsum(axis), abs(wide).cumsum(axis))
    else:
        assert_equal(total, a.sum(axes, np.int64, keepdims=keepdims))
        assert_equal(running, a.cumsum(axis, np.int64))


def check_indexing(rng, dtype, run):
    x = random_tensor(rng, random_shape(rng), dtype, 9)
    first = int(rng.integers(x.ndim))
    sizes = x.shape[first : rng.integers(first, x.ndim) + 1]
    indices = [rng.integers(-size, size, (math.prod(sizes), 2) if i == 0 else (1, 2)) for i, size in enumerate(sizes)]
    key = (*[slice(None)] * first, *indices)
    values = random_tensor(rng, x.numpy()[key].shape, dtype, 9)

    def results(x, values, *indices):
        key = (*[slice(None)] * first, *indices)
        return x[key], x.at[key].set(values), x.at[key].max(values), x.at[key].add(values)

    read, stored, largest, added = run(results)(x, values, *map(mg.tensor, indices))
    assert_equal(read, x.numpy()[key])
    expected = x.numpy().copy()
    expected[key] = values.numpy()
    assert_equal(stored, expected)
    expected = x.numpy().copy()
    np.maximum.at(expected, key, values.numpy())
    assert_equal(largest, expected)
    expected, scale = x.numpy().astype("float64"), abs(x.numpy()).astype("float64")
    np.add.at(expected, key, values.numpy())
    np.add.at(scale, key, abs(values.numpy()))
    if x.dtype.kind == "f":
        assert_near(added, expected, scale)
    else:
        assert_equal(added, expected.astype("int64").astype(dtype))


def stable_order(a, axis, descending):
    if not descending:
        return np.argsort(a, axis, kind="stable")
    return a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, kind="stable"), axis)


def check_ordering(rng, dtype, run):
    x = random_tensor(rng, random_shape(rng, int(rng.choice([40, 900, 5000, LARGE]))), dtype, 12)
    if dtype == "float64":  # values that are equal, and values that differ only in their last bits
        x = mg.where(x > 0, x.round(1) * (1 + 2e-16 * (x * 1000 % 5).floor()), x)
    a = x.numpy()
    for axis in {int(np.argmax(x.shape)), int(rng.integers(x.ndim))}:
        k, q = min(int(rng.choice([1, 2, 9, 70])), x.shape[axis]), float(rng.choice([0, 0.3, 0.5, 1]))
        is_finite = mg.isfinite(x)

        def results(x, tame, axis=axis, k=k, q=q):
            orders = mg.argsort(x, axis), mg.argsort(x, axis, descending=True), mg.top_k(x, k, axis).indices
            return *orders, mg.quantile(tame, q, axis, method="higher"), mg.median(tame, axis)

        tame = mg.where(is_finite, x, 0)
        rising, falling, best, higher, middle = run(results)(x, tame)
        assert_equal(rising, stable_order(a, axis, False))
        assert_equal(falling, stable_order(a, axis, True))
        assert_equal(best, stable_order(a, axis, True).take(range(k), axis))
        np.testing.assert_array_equal(higher.numpy(), np.quantile(tame.numpy(), q, axis, method="higher"))
        np.testing.assert_allclose(middle.numpy(), np.median(tame.numpy(), axis), 1e-6, 1e-6)


CHECKS = [check_elementwise, check_gradients_of_a_broadcast, check_along_axes, check_indexing, check_ordering]


def check(function, seed, dtype, run=lambda f: f):
    with np.errstate(all="ignore"):
        function(np.random.default_rng(seed), dtype, run)


def check_one_of_each():
    for function in CHECKS:
        for seed in range(6):
            check(function, seed, "float32")
        check(function, 6, "float32", mg.jit)

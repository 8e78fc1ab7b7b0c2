"""Reading, differentiating and writing `x[key]`, compared with NumPy for every kind of key."""

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_same, leaf

SHAPE = (3, 4, 2, 3)


def random_key(rng):
    """Return a random key that NumPy accepts for an array of SHAPE."""
    while True:
        key, axis = [], 0
        while axis < len(SHAPE) and rng.random() < 0.85:
            size = SHAPE[axis]
            kind = rng.choice(["int", "slice", "all", "none", "dots", "array", "list", "mask", "mask2", "flag"])
            key.append(
                {
                    "int": int(rng.integers(-size, size)),
                    "slice": slice(*map(int, rng.integers(-5, 5, 2)), int(rng.choice([1, 2, -1]))),
                    "all": slice(None),
                    "none": None,
                    "dots": ...,
                    "array": rng.integers(-2, 2, [(), (2,), (3, 1)][rng.integers(3)]),
                    "list": rng.integers(-2, 2, 2).tolist(),
                    "mask": rng.random(size) < 0.6,
                    "mask2": rng.random(SHAPE[axis : axis + 2]) < 0.4,
                    "flag": bool(rng.random() < 0.8),
                }[kind]
            )
            axis += {"none": 0, "flag": 0, "mask2": 2}.get(kind, 1)
        try:
            np.empty(SHAPE)[tuple(key)]
        except IndexError:
            continue
        return tuple(key)


def read_and_write(x, keys):
    """For each key, return `x[key]`, the gradient of its weighted sum, and a copy of `x` with the weights at `key`."""
    results = []
    for key in keys:
        picked = x[key]
        weights = np.arange(picked.size, dtype=float).reshape(picked.shape)
        target = x.detach()
        target[key] = weights
        results.append((picked, (picked * weights).sum().backward()[x], target))
    return results


@pytest.mark.parametrize(("compiled", "count"), [(False, 1500), (True, 60)])
@pytest.mark.sampled(every=4)
def test_random_keys_read_differentiate_and_write_as_in_numpy(compiled, count, device):
    rng = np.random.default_rng(count)
    array, keys = rng.normal(size=SHAPE), [random_key(rng) for _ in range(count)]
    function = mg.jit(lambda x: read_and_write(x, keys)) if compiled else lambda x: read_and_write(x, keys)
    for key, (picked, grad, written) in zip(keys, function(leaf(array, device=device))):
        weights = np.arange(picked.size, dtype=float).reshape(picked.shape)
        places = np.arange(array.size).reshape(SHAPE)[key]
        expected = array.copy()
        expected[key] = weights
        assert_same(picked, array[key])
        assert_same(grad, np.bincount(places.ravel(), weights.ravel(), array.size).reshape(SHAPE).astype(float))
        assert_same(written, expected)


def test_tensors_index_tensors():
    x = mg.arange(6).reshape(2, 3)
    assert x[mg.tensor([1, 0], "uint8"), mg.tensor(2)].tolist() == [5, 2]
    assert x[x > 3].tolist() == [4, 5]
    assert x[0, mg.tensor(1) :].tolist() == [1, 2]


@pytest.mark.parametrize("index", [5, -4, 2**40])
def test_an_index_out_of_range_raises(run, index, device):
    pick = run(lambda x, rows: x[:, rows])
    assert pick(mg.ones((2, 3), device=device), mg.tensor([0, -3], device=device)).shape == (2, 2)
    with pytest.raises(IndexError, match=f"Index {index} .* axis 1, of size 3"):
        pick(mg.ones((2, 3), device=device), mg.tensor([0, index], device=device))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "Index 3"),
        ((0, 0, 0), "Too many"),
        ((..., ...), "only one"),
        (0.5, "float64"),
        ("a", "integers"),
        ([True], "mask"),
        (([0, 1], [0, 1, 2]), "broadcast"),
    ],
)
def test_bad_keys(key, message):
    with pytest.raises(IndexError, match=message):
        mg.ones((3, 3))[key]


def test_one_element_is_a_value_and_a_row_is_a_view():
    x = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
    element, (row, _), part, both = x[0, 1], x, x[:1, 1:], mg.stack([x[0], x[1]])
    x[0, 1] = 9.0
    assert (element.item(), row.tolist(), part.tolist(), both.tolist()) == (2, [1, 9], [[9]], [[1, 2], [3, 4]])
    element += 5
    assert x.tolist() == [[1, 9], [3, 4]]


def test_elements_and_their_stack_have_second_derivatives():
    def f(u):
        a, b = u
        return mg.stack([a * a * b, u[-1] ** 3]).sum()

    assert mg.hessian(f)(mg.tensor([2.0, 3.0])).tolist() == [[6, 4], [4, 18]]


@pytest.mark.parametrize(
    "keys",
    [
        [0, 1, 2, 3],
        [0, 2],
        [3, -1],
        [1, 1],
        [np.s_[:2], np.s_[2:]],
        [np.s_[:3], np.s_[2:]],
        [np.s_[:-1], np.s_[1:]],
        [np.s_[::2], np.s_[1:2], np.s_[2:3]],
        [np.s_[0], np.s_[:, :1500]],
        [np.s_[0, :1500], np.s_[0, 1499:], np.s_[1, :1500]],
        [np.s_[None, 0], np.s_[0, None]],
        [np.s_[..., 1], np.s_[1, ...]],
        [np.s_[1], np.s_[1:2], np.s_[3]],
    ],
    ids=str,
)
def test_the_gradients_of_large_slices_add_up_whether_or_not_they_overlap(keys):
    x, expected = mg.zeros((4, 3000), requires_grad=True), np.zeros((4, 3000))
    for key in keys:
        expected[key] += 1
    for order in (keys, keys[::-1]):
        np.testing.assert_array_equal(sum(x[key].sum() for key in order).backward()[x], expected)


def test_the_gradients_of_overlapping_frames_and_of_small_gathers_add_up(run):
    keys = [np.arange(0, 2900, 16)[:, None] + np.arange(size) for size in (64, 100)] + [np.array([5, 5]), np.array([7])]
    gradient = run(mg.grad(lambda x: sum(x[:, key].sum() for key in keys)))(mg.ones((2, 3000)))
    counts = np.bincount(np.concatenate([key.ravel() for key in keys]), minlength=3000)
    assert gradient.tolist() == [counts.tolist()] * 2

"""The basic ops against NumPy, on seeded random shapes and arguments. Gradients are checked by finite differences.

`trials.py` explains the rows of the table. In a row, `f` is the op from NumPy or minigrad, and `c` is the `Case`.
"""

import math
import types

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import leaf, peer
from tests.ops.trials import Trial, check_compiled


def updated(x, key, values, add):
    """Return a copy of the tensor or array `x` with `values` set, or added, at `key`."""
    if isinstance(x, mg.Tensor):
        return x.at[key].add(values) if add else x.at[key].set(values)
    x = x.copy()
    if add:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


# The reference library is NumPy, plus these definitions of the ops that NumPy lacks.
REFERENCE = types.SimpleNamespace(
    erf=np.vectorize(math.erf, otypes=[float]),
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    logsumexp=lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
    top_k=lambda x, k, axis: [np.take(f(x, axis), -1 - np.arange(k), axis) for f in (np.sort, np.argsort)],
)
vars(REFERENCE).update({name: getattr(np, name) for name in mg.__all__ if name in vars(np).keys() - vars(REFERENCE)})
REFERENCE.linalg = np.linalg
ROWS = {}


def rows(names, make):
    """Add a row `make(f, c)` for each op in `names`. A name such as "take:modes" adds a second row for one op."""
    for name in names.split():
        ROWS[name] = lambda lib, c, name=name: make(op_named(lib, name), c)


def op_named(lib, name):
    return getattr(lib.linalg, name[7:]) if name.startswith("linalg.") else getattr(lib, name.partition(":")[0])


def einsum(f, c):
    spec = c.pick(
        *[
            "ij,jk->ik",
            "ij,jk",
            "bij,bjk->kbi",
            "ii",
            "iij->ji",
            "i,j->ij",
            "ij->",
            "...ij,...j->...i",
            "ba,a...",
            ",i",
        ],
        *["ij,jk,kl,l->i", "abi,ai->b", "i,i,i->i"],
    )
    sizes, dots = {letter: c.pick(0, 1, 2, 2, 3, 3, 4) for letter in "abijkl"}, c.shape(most=2)
    words = spec.partition("->")[0].replace("...", ".").split(",")
    return f(
        spec, *(c.x([n for s in word for n in (dots[c.pick(0, 1) :] if s == "." else [sizes[s]])]) for word in words)
    )


def product(f, c):
    k, batch = c.pick(0, 1, 3, 4), c.shape(most=2)
    return f(c.x(c.pick((k,), (*batch, 2, k))), c.x(c.pick((k,), (k, 3), (*batch[1:], k, 1))))


def padding(f, c):
    mode = c.pick("constant", "constant", "edge", "reflect", "symmetric", "wrap")
    x = c.x(least=1, empty=mode == "constant")
    width = c.pick(1, (0, 6), c.rng.integers(3, size=(x.ndim, 2)).tolist())
    return f(x, width, mode, **{"constant_values": c.pick(0, 1.5, (1, 2))} if mode == "constant" else {})


def norm(f, c):
    x = c.x(least=2, empty=False)
    vector = (c.pick(None, 0, 1, 2, 3, 0.5, -2, np.inf, -np.inf), c.axis(x))
    matrix = (c.pick(None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf), c.pick((0, 1), (-1, 0)))
    return f(x, *c.pick((None, None), vector, vector, matrix, matrix), keepdims=c.pick(False, True))


def update(lib, c):
    x = c.x(least=1, empty=False)
    key = c.pick(0, slice(None, None, -2), [0, -1, 0], (..., [0, 0]), c.rng.random(x.shape) < 0.5, slice(0))
    return updated(x, key, c.x(c.pick((), np.empty(x.shape)[key].shape)), add=c.pick(False, True))


rows("abs sign negative square exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh erf", lambda f, c: f(c.x()))
rows("floor ceil relu sigmoid ravel", lambda f, c: f(c.x()))
rows("sqrt log log2 log10 log1p reciprocal arccosh", lambda f, c: f(c.x(low=1.1, high=9)))
rows("arcsin arccos arctanh tan", lambda f, c: f(c.x(low=-0.9, high=0.9)))
rows("isnan isinf isfinite", lambda f, c: f(np.log(np.floor(c.x(high=3)))))
rows("round", lambda f, c: f(c.x() * 9, c.pick(0, 1, -1)))
rows("add subtract multiply logaddexp arctan2 hypot maximum minimum", lambda f, c: f(*c.pair()))
rows("equal not_equal less less_equal greater greater_equal", lambda f, c: f(*map(np.floor, c.pair())))
rows("divide power remainder floor_divide", lambda f, c: f(*c.pair(low=0.5)))
rows("logical_and logical_or logical_xor", lambda f, c: f(*map(np.floor, c.pair())))
rows("bitwise_and bitwise_or bitwise_xor", lambda f, c: f(*((9 * x).astype("int32") for x in c.pair())))
rows("logical_not invert", lambda f, c: f(c.x() > 0))
rows("clip", lambda f, c: f(*c.pair(), a_max=c.pick(None, 0.5)))
rows("where", lambda f, c: f(c.x(()) > 0, *c.pair()))
rows("sum prod logsumexp", lambda f, c: f(x := c.x(), axis=c.axes(x), keepdims=c.pick(False, True)))
rows("any all", lambda f, c: f(x := np.floor(c.x()), axis=c.axes(x), keepdims=c.pick(False, True)))
rows("mean max min", lambda f, c: f(x := c.x(empty=False), axis=c.axes(x), keepdims=c.pick(False, True)))
rows("var std", lambda f, c: f(c.x((3, *c.shape(empty=False))), axis=c.pick(None, 0), ddof=c.pick(0, 1)))
rows("argmax argmin", lambda f, c: f(x := c.x(empty=False), axis=c.pick(None, c.axis(x)), keepdims=c.pick(False, True)))
rows("cumsum cumprod sort argsort", lambda f, c: f(x := c.x(least=1), axis=c.pick(None, c.axis(x), c.axis(x))))
rows("top_k", lambda f, c: f(x := c.x(least=1), c.pick(0, 1, 9, 9) * x.shape[(axis := c.axis(x))] // 9, axis))
rows("reshape", lambda f, c: f(x := c.x(), c.pick(-1, x.shape[::-1], (1, x.size))))
rows("transpose", lambda f, c: f(x := c.x(), c.pick(None, (c.rng.permutation(x.ndim) - x.ndim).tolist())))
rows("swapaxes moveaxis", lambda f, c: f(x := c.x(least=1), c.axis(x), c.axis(x)))
rows("squeeze", lambda f, c: f(c.x((*c.shape(), 1)), c.pick(None, -1)))
rows("expand_dims", lambda f, c: f(c.x(), c.pick(0, -1, (0, -1))))
rows("broadcast_to", lambda f, c: f(x := c.x(), (*c.shape(most=1), *(3 if n == 1 else n for n in x.shape))))
rows("concatenate stack", lambda f, c: f([x := c.x(least=1), c.x(x.shape), x], axis=c.axis(x)))
rows("split", lambda f, c: f(c.x((*c.shape(most=2), 6)), c.pick(1, 3, [], [1, 2, 9], [4, -1]), axis=-1))
rows("flip", lambda f, c: f(x := c.x(), c.axes(x)))
rows("roll", lambda f, c: f(x := c.x(least=1), *c.pick((-7, c.axis(x)), (1, None), ((1, 2), (0, -1)), (2, (0, 0)))))
rows("tile", lambda f, c: f(c.x(), c.pick(2, c.shape())))
rows("repeat", lambda f, c: f(x := c.x(least=1), *c.pick((2, None), (3, c.axis(x)), (list(range(len(x))) or 0, 0))))
rows("pad", padding)
rows("tril triu", lambda f, c: f(c.x(least=1), c.pick(-1, 0, 2)))
rows("diag", lambda f, c: f(c.x(least=1, most=2), c.pick(-2, 0, 1)))
rows("diagonal trace", lambda f, c: f(c.x(least=2), c.pick(-1, 0, 2, 9), *c.pick((0, 1), (-1, 0))))
rows(
    "take",
    lambda f, c: f(x := c.x(least=1, empty=False), c.rng.integers(-1, 1, c.shape(most=2)), c.pick(None, c.axis(x))),
)
rows("take:modes", lambda f, c: f(c.x((4, 2)), [-9, 5, 1], 0, mode=c.pick("wrap", "clip")))
rows("take_along_axis", lambda f, c: f(c.x((c.pick(1, 2), 4, 3)), c.rng.integers(-4, 4, (2, c.pick(0, 5), 1)), -2))
rows("matmul dot", product)
rows("outer kron", lambda f, c: f(c.x(), c.x()))
rows("vecdot", lambda f, c: f(x := c.x(least=2), c.x(x.shape[c.pick(0, -2) :]), axis=c.pick(-1, -2)))
rows("cross", lambda f, c: f(c.x((3, *c.shape(most=1), 3)), c.x((3,)), *c.pick((), (0, 0, 0), (0, -1, -1))))
rows("matrix_transpose", lambda f, c: f(c.x(least=2)))
rows(
    "tensordot",
    lambda f, c: f(
        c.x((*c.shape(most=1), 2, 3)), c.x((2, 3, *c.shape(most=1))), c.pick(0, 2, (-1, 1), ([-1, -2], [1, 0]))
    ),
)
rows("einsum", einsum)
rows("linalg.norm", norm)
rows("linalg.inv linalg.det linalg.slogdet", lambda f, c: f(c.matrices() * c.pick(1, -1)))
rows("linalg.solve", lambda f, c: f(a := c.matrices(), c.x(c.pick(a.shape[-1:], (a.shape[-1], 2), (*a.shape[:-1], 1)))))
rows("linalg.cholesky", lambda f, c: f((a := c.matrices()) @ a.mT, upper=c.pick(False, True)))
ROWS["at"] = update


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for infinities
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.sampled(every=29)
def test_values_and_gradients(name, device):
    trials = [Trial(name, ROWS[name], number, REFERENCE, device) for number in range(30 if device == "cpu" else 12)]
    for trial in trials:
        trial.check(*trial.run(trial.inputs))
    check_compiled(trials[:4])


X = mg.ones((2, 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: mg.split(X, 2, 1), r"split.*\(2, 3\)"),
        (lambda: mg.roll(X, (1, 2, 3), (0, 1)), "roll"),
        (lambda: mg.repeat(X, [1, 2], 1), r"repeat.*\(2, 3\)"),
        (lambda: mg.pad(X, (1, 1, 2, 2)), r"pad.*\(2, 3\)"),
        (lambda: mg.pad(X, 1, "mirror"), "pad's mode"),
        (lambda: mg.take_along_axis(X, [0], 1), r"take_along_axis.*\(2, 3\)"),
        (lambda: mg.top_k(X, 4), r"top_k.*\(2, 3\)"),
        (lambda: mg.diag(X[None]), r"diag.*\(1, 2, 3\)"),
        (lambda: mg.cumsum(X, 2), r"cumsum got axis 2.*\(2, 3\)"),
        (lambda: mg.hypot(X, X.T), r"hypot.*\(2, 3\) and \(3, 2\)"),
        (lambda: mg.dot(X, X), r"dot.*\(2, 3\) and \(2, 3\)"),
        (lambda: mg.vecdot(X, X[:, :1]), r"vecdot.*\(2, 3\) and \(2, 1\)"),
        (lambda: mg.cross(X, X, axis=0), "cross needs vectors of 3"),
        (lambda: mg.matrix_transpose(X[0]), r"matrix_transpose.*\(3,\)"),
        (lambda: mg.tensordot(X, X, 1), r"tensordot.*\(2, 3\)"),
        (lambda: mg.einsum("ij,jk", X, X), r"einsum.*\(2, 3\), \(2, 3\).*'j'"),
        (lambda: mg.einsum("i->i", X), "einsum.*one letter for each axis"),
        (lambda: mg.einsum("ij->k", X), "einsum.*output"),
        (lambda: mg.linalg.inv(X), r"inv.*\(2, 3\)"),
        (lambda: mg.linalg.solve(mg.eye(3), X), r"solve.*\(3, 3\) and \(2, 3\)"),
        (lambda: mg.linalg.inv(mg.ones((2, 2))), "Singular"),
        (lambda: mg.linalg.norm(X, 3), r"norm.*\(2, 3\)"),
        (lambda: X.at[0].set([1, 2]), r"\(3,\).*\(2,\)"),
    ],
)
def test_bad_arguments_name_the_op_and_the_shapes(run, action, message):
    with pytest.raises(ValueError, match=message):
        run(action)()


def test_dlpack_copies_both_ways():
    torch, x = peer("torch"), mg.arange(6).reshape(2, 3).T
    theirs = torch.from_dlpack(x)
    back = mg.from_dlpack(theirs)
    theirs += 1
    assert np.from_dlpack(x).tolist() == back.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(RuntimeError, match="gradient"):
        np.from_dlpack(leaf([1]))

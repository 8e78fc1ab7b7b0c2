"""The linear and bilinear ops on complex values, and what every other op does with one."""

import contextlib
import inspect
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad.ops.complex_operands import COMPLEX_VERSIONS

_rng = np.random.default_rng(0)
Z, W = _rng.normal(size=(2, 3, 3)) + 1j * _rng.normal(size=(2, 3, 3))
X = _rng.normal(size=(3, 3))

# Each line is run with `lib` as NumPy and as minigrad. `z` and `w` are complex, and `x` is real.
EXPRESSIONS = """
    z[1], z[:, [2, 0]], z[None, ::-1], z[X > 0], z.T, z.mT, list(z), +z, z.copy()
    z.reshape(9), z.transpose(1, 0), z.swapaxes(0, 1), z.flatten(), z.ravel(), z[:1].squeeze()
    z.take([1, 2], 1), z.repeat(2, 0), z.diagonal(), z.trace(), z.sum(), z.mean(0, keepdims=True), z.cumsum(1)
    z.astype("complex64"), z.sum(dtype="complex128"), lib.astype(x, "complex128"), lib.asarray(x, dtype=complex)
    lib.array([z[0, 0], 1, 2j, x[0, 0]]), lib.real(z), lib.imag(z), lib.conj(z), lib.positive(z)
    lib.reshape(z, (1, 9)), lib.ravel(z), lib.transpose(z), lib.matrix_transpose(z), lib.swapaxes(z, 0, 1)
    lib.moveaxis(z, 0, 1), lib.expand_dims(z, 1), lib.squeeze(z[:1]), lib.broadcast_to(z, (2, 3, 3))
    lib.concatenate([z, x, W], axis=1), lib.concat((x, z)), lib.stack([z, w]), lib.hstack([z, x]), lib.vstack([x, z])
    lib.column_stack([z[0], x[0]]), lib.split(z, 3), lib.array_split(z, 2, axis=1), lib.unstack(z)
    lib.atleast_1d(z[0, 0]), lib.atleast_2d(z[0], x[0]), lib.atleast_3d(z)
    lib.pad(z, 1), lib.pad(z, 2, "reflect"), lib.pad(z, 1, constant_values=2 - 1j), lib.tile(z, 2), lib.repeat(z, 2)
    lib.flip(z, 0), lib.roll(z, 1, 1), lib.take(z, [4, 0]), lib.take_along_axis(z, np.array([[2], [0], [1]]), 1)
    lib.diag(z[0]), lib.diagonal(z, 1), lib.trace(z), lib.tril(z), lib.triu(z, 1)
    lib.sum(z, 1), lib.mean(a=z), lib.cumsum(z), lib.cumulative_sum(z, axis=0), lib.diff(z, prepend=1j)
    lib.trapezoid(z, dx=0.5), lib.where(x > 0, z, w), lib.where(x > 0, z, 0), lib.where(x > 0, 1j, x)
    lib.zeros_like(z), lib.ones_like(z), lib.full_like(z, 2j)
    z @ w, z @ x, x @ z, W @ x, X @ z, z[0] @ w, z.dot(w), x.dot(z), lib.dot(z[0], w[0]), lib.matmul(z, W)
    lib.outer(z, w[0]), lib.kron(z, x), lib.tensordot(z, w, axes=1), lib.cross(z, w), lib.convolve(z[0], w[1], "same")
    lib.vecdot(z, w), lib.vecdot(x, z, axis=0)
    lib.einsum("ij,jk->ki", z, w), lib.einsum("ii", z), lib.einsum("ij,jk,kl,li", z, x, W, w)
    lib.einsum("...j,j,ij->...", z, x[0], w[:1]), lib.einsum("ib,ob->iob", z, w)
""".strip().splitlines()


def evaluate(expression, lib, z, w, x):
    return eval(expression.strip(), {"lib": lib, "np": np, "z": z, "w": w, "x": x, "W": W, "X": X})


def arrays_of(results):
    return [np.asarray(leaf) for leaf in mg.tree.leaves(results, is_leaf=lambda leaf: hasattr(leaf, "dtype"))]


def assert_same_results(got, expected):
    for ours, theirs in zip(arrays_of(got), arrays_of(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-12, 1e-14, strict=True)


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda line: line.split()[0])
def test_an_op_agrees_with_numpy(expression, device):
    operands = [mg.asarray(array, device=device) for array in (Z, W, X)]
    assert_same_results(evaluate(expression, mg, *operands), evaluate(expression, np, Z, W, X))


@pytest.mark.slow
def test_the_ops_agree_with_numpy_when_mapped_and_compiled():
    def everything(lib, z, w, x):
        return [evaluate(expression, lib, z, w, x) for expression in EXPRESSIONS]

    mapped = mg.jit(mg.vmap(lambda z, w, x: everything(mg, z, w, x)))
    results = mapped(*(mg.asarray(np.stack([array.T, array])) for array in (Z, W, X)))
    assert_same_results(mg.tree.map(lambda stack: stack[1], results), everything(np, Z, W, X))


def test_numpys_own_functions_call_the_complex_versions():
    def loss(lib, z):
        return lib.abs(lib.sum(lib.exp(lib.stack([z, lib.conj(z)])) @ W))

    z = mg.asarray(Z)
    mg.testing.assert_close(mg.grad(lambda z: loss(np, z))(z), mg.grad(lambda z: loss(mg, z))(z), 0, 0)
    np.testing.assert_allclose(np.linalg.det(z), np.linalg.det(Z))  # with no gradient to lose, NumPy gets the values
    assert np.iscomplexobj(z) and np.allclose(z, Z)
    with pytest.raises(mg.TapeError, match=r"cannot differentiate this call of np\.linalg\.det"):
        mg.grad(lambda z: abs(np.linalg.det(z)))(z)


def test_updates_at_a_key_agree_with_numpy(run):
    def updates(z, w):
        picked = z.at[[0, 0, 2]]
        return z.at[1].set(2j), picked.add(w), picked.multiply(w.real), z.at[:, 1].multiply(w[0]), z.at[0].set(1)

    expected = [Z.copy() for _ in range(5)]
    expected[0][1] = 2j
    np.add.at(expected[1], [0, 0, 2], W)
    np.multiply.at(expected[2], [0, 0, 2], W.real)
    expected[3][:, 1] *= W[0]
    expected[4][0] = 1
    assert_same_results(run(updates)(mg.asarray(Z), mg.asarray(W)), expected)


def test_dynamic_slices_take_complex_values():
    z, start = mg.asarray(Z), mg.tensor([1, 0])
    assert_same_results(mg.dynamic_slice(z, start, (2, 1)), Z[1:, :1])
    assert_same_results(mg.dynamic_update_slice(z, mg.ones((2, 3)), start), np.vstack([Z[:1], np.ones((2, 3))]))


def test_every_other_op_refuses_a_complex_value():
    """An op that is written in other ops might take one by accident, and then forget a conjugate."""
    z = mg.asarray(Z)
    allowed = {id(getattr(mg, name)) for name in [*COMPLEX_VERSIONS, "angle", "isnan", "logical_not", "complex"]}
    accepted = []
    for space in (mg, mg.linalg, mg.nn.functional):
        for name in space.__all__:
            op = getattr(space, name)
            if not inspect.isfunction(op) or id(op) in allowed:
                continue
            needed = [p for p in inspect.signature(op).parameters.values() if p.default is p.empty]
            if needed and all(p.annotation in ("TensorLike", "Tensor") for p in needed):
                with contextlib.suppress(TypeError, ValueError):
                    accepted.append((name, op(*[z] * len(needed))))
    assert [name for name, _ in accepted if not (hasattr(mg.linalg, name) and name in COMPLEX_VERSIONS)] == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (mg.tanh, r"tanh is not defined for complex values.*z\.real and z\.imag"),
        (mg.var, r"takes real tensors.*abs\(z\)"),
        (mg.nn.Linear(3, 2), "takes real tensors"),
        (mg.nn.Parameter, r"mg\.complex\(re, im\)"),
        (lambda z: z < 1, "less is not defined"),
        (lambda z: z.max(), "max is not defined"),
        (lambda z: z.sum().backward(), "needs a real loss"),
        (lambda z: float(z[0, 0]), "cannot become a float"),
        (lambda z: z.astype("float64"), r"drop the imaginary part.*z\.real"),
        (lambda z: z.real.at[0].set(z[0]), "takes real tensors"),
        (lambda z: z.real.__iadd__(z), r"Write x = x \+ y"),
        (lambda z: z.at[[0, 0]].multiply(1j), r"set\(z\[key\] \* factors\)"),
        (lambda z: z.sum(dim=0), "axis="),
        (lambda z: mg.tensor(Z), r"mg\.asarray"),
        (lambda z: mg.scan(lambda total, row: (total + row, None), 0j, z), r"mg\.asarray"),
        (lambda z: mg.zeros(3, z.dtype), r"mg\.complex\(x, 0\)"),
        (lambda z: mg.array(Z, requires_grad=True), "one for each part"),
        (lambda z: mg.linspace(0, 1j), r"mg\.linspace\(0, 1, num\)"),
        (lambda z: mg.complex(z, 1), r"a \+ 1j \* b"),
        (lambda z: mg.stack(row for row in z), "in a list"),
    ],
)
def test_what_complex_values_cannot_do_says_what_to_write(call, message):
    with pytest.raises(TypeError, match=message):
        call(mg.asarray(Z))


def test_the_public_functions_can_still_be_pickled():
    functions = [mg.moveaxis, mg.concat, mg.sum, mg.zeros_like, mg.Tensor.sum]
    assert pickle.loads(pickle.dumps(functions)) == functions

"""Derivative rules with the mistakes that students make. Each row has the diagnosis, the function and its inputs."""

import numpy as np

import minigrad as mg
from minigrad import custom_op as op
from minigrad.nn import functional as F

INDEX = mg.tensor([0, 2, 2, 1, 0])
ORDER = np.array([2, 0, 3, 1])


def positive(*shape):
    return lambda: mg.random.uniform(shape) + 0.5


def scaled(scale, *shape):
    return lambda: (mg.random.uniform(shape, dtype="float64") + 0.5) * scale


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def log_softmax(x):
    return np.log(softmax(x))


def log_sum_exp(x):
    return np.log(np.exp(x).sum(1))


def standardise(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


def relu(x):
    return np.maximum(x, 0)


def row_mean(x):
    return x.mean(1, keepdims=True)


def overwriting_scatter(g, out, x, index):
    grad = np.zeros(x.shape)
    grad[index.numpy()] += g.numpy()
    return grad, None


def overwriting_windows(g, out, x):
    grad = np.zeros(x.shape)
    for i, value in enumerate(g.numpy()):
        grad[i : i + 3] = value
    return grad


def cross_entropy(x):
    return -log_softmax(x)[:, 0].mean()


def with_vjp(f, bwd):
    function = mg.custom_vjp(f)
    function.defvjp(lambda *args: (f(*args), args), lambda saved, g: bwd(g, *saved))
    return function


def in_a_net(activation):
    return lambda x, w: F.softmax(activation(x @ w).tanh() @ w, axis=1).log().sum()


# A tuple among the inputs is the shape of normal draws, and a function makes its input.
WRONG_OPS = {
    # Signs
    "cos without its minus": ("sign", op(np.cos, lambda g, out, x: g * mg.sin(x)), (5,)),
    "subtraction passes +g": ("sign", op(np.subtract, lambda g, out, a, b: (g, g)), (3,), (3,)),
    "quotient rule's minus": (
        "sign",
        op(np.divide, lambda g, out, a, b: (g / b, g * a / b**2)),
        (3,),
        positive(3),
    ),
    "target minus prediction": (
        "sign",
        op(lambda x: ((x - 1) ** 2).mean(), lambda g, out, x: g * 2 * (1 - x) / x.size),
        (4,),
    ),
    "tanh with 1 + y**2": ("sign", op(np.tanh, lambda g, out, x: g * (1 + out * out)), (5,)),
    "softmax adds its second term": (
        "sign",
        op(softmax, lambda g, out, x: out * (g + (g * out).sum(1, keepdims=True))),
        (3, 4),
    ),
    "inverse without its minus": (
        "sign",
        op(np.linalg.inv, lambda g, out, x: out.T @ g @ out.T),
        lambda: mg.random.normal((3, 3)) + 3 * mg.eye(3),
    ),
    # Constant factors
    "square without its 2": ("factor", op(np.square, lambda g, out, x: g * x), (4,)),
    "root without its half": ("factor", op(np.sqrt, lambda g, out, x: g / out), positive(4)),
    "mean as a sum": ("factor", op(np.mean, lambda g, out, x: g * mg.ones_like(x)), (3, 4)),
    "mean over the other size": (
        "factor",
        op(lambda x: x.mean(1), lambda g, out, x: g[:, None] * mg.ones_like(x) / len(x)),
        (3, 5),
    ),
    "variance with n - 1": ("factor", op(np.var, lambda g, out, x: g * 2 * (x - x.mean()) / (x.size - 1)), (6,)),
    "log2 as log": ("factor", op(np.log2, lambda g, out, x: g / x), positive(4)),
    "inner slope of exp(3x)": ("factor", op(lambda x: np.exp(3 * x), lambda g, out, x: g * out), (4,)),
    "cross-entropy not averaged": (
        "factor",
        op(cross_entropy, lambda g, out, x: g * (F.softmax(x, 1) - mg.eye(3)[0])),
        (4, 3),
    ),
    "tiny outputs": ("factor", op(lambda x: 1e-12 * x**2, lambda g, out, x: 1e-12 * g * x), (4,)),
    "tiny inputs": ("factor", op(lambda x: x**3, lambda g, out, x: 6 * g * x * x), scaled(1e-9, 4)),
    "huge inputs": ("factor", op(np.log, lambda g, out, x: 2 * g / x), scaled(1e12, 4)),
    "a tiny slope on a large value": ("factor", op(lambda x: 1 + 1e-9 * x**2, lambda g, out, x: 1e-9 * g * x), (4,)),
    "a saturated sigmoid": ("factor", op(sigmoid, lambda g, out, x: 2 * g * out * (1 - out)), scaled(14, 4)),
    "an option left out": (
        "factor",
        lambda x: op(lambda x, by: by * x, lambda g, out, x, by: g)(x, by=2.5),
        (3,),
    ),
    "x * exp(y) without x": (
        "factor",
        op(lambda x, y: x * np.exp(y), lambda g, out, x, y: (g * y.exp(), g * y.exp())),
        (4,),
        (4,),
    ),
    "one term without its 3": ("factor", op(lambda x: x + x**3, lambda g, out, x: g * (1 + x * x)), (5,)),
    "a factor deep in a net": ("factor", in_a_net(op(np.square, lambda g, out, x: g * x)), (2, 3), (3, 3)),
    "a factor in a large input": ("factor", op(np.square, lambda g, out, x: g * x), (40, 50)),
    "a factor in a custom_vjp": ("factor", with_vjp(mg.square, lambda g, x: (g * x,)), (4,)),
    "a factor under vmap": ("factor", mg.vmap(with_vjp(mg.square, lambda g, x: (g * x,))), (2, 3)),
    # Transposes
    "g @ b": ("transpose", op(np.matmul, lambda g, out, a, b: (g @ b, a.T @ g)), (3, 3), (3, 3)),
    "a @ g": ("transpose", op(np.matmul, lambda g, out, a, b: (g @ b.T, a @ g)), (3, 3), (3, 3)),
    "g.T @ a": ("transpose", op(np.matmul, lambda g, out, a, b: (g @ b.T, g.T @ a)), (2, 3), (3, 3)),
    "g.T @ a, not square": ("transpose", op(np.matmul, lambda g, out, a, b: (g @ b.T, g.T @ a)), (2, 3), (3, 4)),
    "g @ b, not square": ("transpose", op(np.matmul, lambda g, out, a, b: (g @ b, a.T @ g)), (2, 3), (3, 4)),
    "b.T @ g": ("transpose", op(np.matmul, lambda g, out, a, b: (b.T @ g, a.T @ g)), (3, 3), (3, 3)),
    "transpose passes g": ("transpose", op(np.transpose, lambda g, out, x: g), (3, 3)),
    "transpose as a reshape": ("transpose", op(np.transpose, lambda g, out, x: g.reshape(x.shape)), (2, 3)),
    "cumsum not reversed": ("transpose", op(np.cumsum, lambda g, out, x: g.cumsum(0)), (5,)),
    "roll the same way": ("transpose", op(lambda x: np.roll(x, 1), lambda g, out, x: mg.roll(g, 1)), (5,)),
    "permutation not inverted": ("transpose", op(lambda x: x[ORDER], lambda g, out, x: g[ORDER]), (4,)),
    "filter not flipped": (
        "transpose",
        op(lambda x: np.correlate(x, [1, 2, 5], "same"), lambda g, out, x: np.correlate(g.numpy(), [1, 2, 5], "same")),
        (6,),
    ),
    "determinant without .T": (
        "transpose",
        op(np.linalg.det, lambda g, out, x: g * out * mg.linalg.inv(x)),
        (3, 3),
    ),
    # Axes
    "softmax sums its columns": (
        "axis",
        op(softmax, lambda g, out, x: out * (g - (g * out).sum(0, keepdims=True))),
        (3, 4),
    ),
    "softmax sums everything": ("axis", op(softmax, lambda g, out, x: out * (g - (g * out).sum())), (3, 4)),
    "softmax without keepdims": ("axis", op(softmax, lambda g, out, x: out * (g - (g * out).sum(1))), (3, 3)),
    "no keepdims, not square": ("axis", op(softmax, lambda g, out, x: out * (g - (g * out).sum(1))), (3, 4)),
    "log-softmax in NumPy": (
        "axis",
        op(log_softmax, lambda g, out, x: g.numpy() - np.exp(out.numpy()) * g.numpy().sum(0, keepdims=True)),
        (3, 4),
    ),
    "sum spread along rows": ("axis", op(lambda x: x.sum(1), lambda g, out, x: g * mg.ones_like(x)), (3, 3)),
    "bias summed over features": ("axis", op(np.add, lambda g, out, x, b: (g, g.sum(1))), (3, 3), (3,)),
    "centring the other axis": (
        "axis",
        op(lambda x: x - x.mean(1, keepdims=True), lambda g, out, x: g - g.mean(0, keepdims=True)),
        (3, 5),
    ),
    "an axis in a custom_vjp": (
        "axis",
        with_vjp(lambda x: x - x.sum(1, keepdims=True), lambda g, x: (g - g.sum(0, keepdims=True),)),
        (3, 4),
    ),
    "both means of a norm": (
        "axis",
        op(standardise, lambda g, out, x: (g - g.mean(0) - out * (g * out).mean(0)) / x.std(1, keepdims=True)),
        (3, 5),
    ),
    "log-sum-exp's softmax": ("axis", op(log_sum_exp, lambda g, out, x: g[:, None] * F.softmax(x, 0)), (3, 4)),
    "g as a row": ("axis", op(log_sum_exp, lambda g, out, x: g * F.softmax(x, 1)), (3, 3)),
    "a running sum down the columns": (
        "axis",
        op(lambda x: x.cumsum(1), lambda g, out, x: mg.flip(mg.flip(g, 0).cumsum(0), 0)),
        (3, 4),
    ),
    "bias summed over features, not square": ("axis", op(np.add, lambda g, out, x, b: (g, g.sum(1))), (4, 3), (3,)),
    # Broadcasts
    "bias not summed": ("broadcast", op(np.add, lambda g, out, x, b: (g, g)), (4, 3), (3,)),
    "bias from the first row": ("broadcast", op(np.add, lambda g, out, x, b: (g, g[0])), (4, 3), (3,)),
    "bias averaged": ("broadcast", op(np.add, lambda g, out, x, b: (g, g.mean(0))), (4, 3), (3,)),
    "a column not summed": ("broadcast", op(np.multiply, lambda g, out, x, s: (g * s, g * x)), (4, 3), (4, 1)),
    "summed over one of two axes": (
        "broadcast",
        op(np.add, lambda g, out, x, b: (g, g.sum(0)[0])),
        (2, 4, 3),
        (3,),
    ),
    "upsampling takes one copy": ("broadcast", op(lambda x: np.repeat(x, 2), lambda g, out, x: g[::2]), (4,)),
    # The incoming gradient
    "a loss ignores g": ("g ignored", op(lambda x: (x * x).sum(), lambda g, out, x: 2 * x), (3,)),
    "an activation ignores g": ("g ignored", op(sigmoid, lambda g, out, x: out * (1 - out)), (4,)),
    "one input ignores g": ("g ignored", op(np.multiply, lambda g, out, a, b: (g * b, a)), (3,), (3,)),
    "missing brackets": ("g ignored", op(np.tanh, lambda g, out, x: g * 1 - out**2), (4,)),
    "g added": ("g ignored", op(np.sin, lambda g, out, x: g + mg.cos(x)), (4,)),
    "g in place of x": ("not linear", op(relu, lambda g, out, x: g * (g > 0)), (6,)),
    "g clipped": ("not linear", op(np.sin, lambda g, out, x: g.clip(-100, 100) * mg.cos(x)), (4,)),
    "abs of a loss's g": ("not linear", op(np.sum, lambda g, out, x: abs(g) * mg.ones_like(x)), (3,)),
    # Repeated indices
    "grad[index] += g": ("repeated indices", op(lambda x, i: x[i], overwriting_scatter), (3, 2), lambda: INDEX),
    ".set for .add": (
        "repeated indices",
        op(lambda x: x[INDEX.numpy()], lambda g, out, x: mg.zeros_like(x).at[INDEX].set(g)),
        (3,),
    ),
    "overlapping windows": (
        "repeated indices",
        op(lambda x: np.convolve(x, np.ones(3), "valid"), overwriting_windows),
        (6,),
    ),
    # Missing gradients and terms
    "None for a weight": ("missing", op(np.multiply, lambda g, out, x, w: (g * w, None)), (3,), (3,)),
    "a second output forgotten": ("missing", op(lambda x: (np.sin(x), x * x), lambda g, out, x: g[1] * 2 * x), (3,)),
    "zeros returned": ("missing", op(np.exp, lambda g, out, x: mg.zeros_like(x)), (3,)),
    "a detached factor": ("missing", lambda x: x * x.detach(), (3,)),
    "through NumPy": ("missing", lambda x: mg.tensor(np.sin(x.numpy())), (3,)),
    "a mean by .item()": ("missing", lambda x: x - x.mean().item(), (4,)),
    "softmax as element-wise": ("term", op(softmax, lambda g, out, x: g * out * (1 - out)), (2, 3)),
    "the skip connection": ("term", op(lambda x: x + np.sin(x), lambda g, out, x: g * mg.cos(x)), (5,)),
    "statistics as constants": ("term", op(standardise, lambda g, out, x: g / x.std(1, keepdims=True)), (2, 6)),
    "variance as a constant": (
        "term",
        op(standardise, lambda g, out, x: (g - row_mean(g)) / x.std(1, keepdims=True)),
        (2, 6),
    ),
    # Others
    "gradients swapped": ("swapped", op(np.multiply, lambda g, out, a, b: (g * a, g * b)), (3,), (3,)),
    "sigmoid from its input": ("operand", op(sigmoid, lambda g, out, x: g * x * (1 - x)), (4,)),
    "log from its output": ("operand", op(np.log, lambda g, out, x: g / out), scaled(4, 4)),
    "relu without a mask": ("mask", op(relu, lambda g, out, x: g), lambda: mg.tensor([-1.0, 2.0, -0.5, 1.5])),
    "relu's mask inverted": ("mask", op(relu, lambda g, out, x: g * (x < 0)), lambda: mg.tensor([-1.0, 2.0, 0.5])),
    "ELU's negative side": (
        "mask",
        op(lambda x: np.where(x > 0, x, np.expm1(x)), lambda g, out, x: g * mg.where(x > 0, 1, out)),
        lambda: mg.tensor([-1.0, 2.0, -0.5, 1.5]),
    ),
    "0 / 0 at the origin": ("not finite", op(np.abs, lambda g, out, x: g * x / out), lambda: mg.tensor([0.0, 1.0])),
    "flip not undone": ("order", op(lambda x: x[::-1] * 2, lambda g, out, x: 2 * g), (4,)),
    "a rounded constant": (
        "precision",
        op(lambda x: np.sin(np.pi * x), lambda g, o, x: g * np.pi * mg.cos(3.14 * x)),
        (4,),
    ),
    "the power rule's exponent": ("factor", op(lambda x: x**4, lambda g, out, x: 4 * g * x**4), positive(4)),
    "SiLU's product rule": ("formula", op(lambda x: x * sigmoid(x), lambda g, out, x: g * mg.sigmoid(x)), (5,)),
    "straight through": ("flat", op(np.round, lambda g, out, x: g), (3,)),
    "noise from NumPy": ("not repeatable", lambda x: x * np.random.default_rng().random(3), (3,)),
}


def inputs_for(specs):
    return [spec() if callable(spec) else mg.random.normal(spec) for spec in specs]

"""A row of a table is `row(lib, case)`: one call with random arguments, which runs on NumPy and on minigrad alike."""

import numpy as np

import minigrad as mg
from tests.helpers import as_on_64_bits, leaf


class Case:
    """Gives a row its random arguments, and its inputs: made on the first run, and handed in on later ones."""

    def __init__(self, seed, inputs=None):
        self.rng, self.given, self.made = np.random.default_rng(seed), inputs and list(inputs), []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, least=0, most=3, empty=True):
        return tuple(self.pick(*[0] * empty, 1, 2, 2, 3, 3, 4, 5) for _ in range(self.rng.integers(least, most + 1)))

    def x(self, shape=None, low=-2.0, high=2.0, **options):
        shape = self.shape(**options) if shape is None else tuple(shape)
        layout = self.pick("dense", "transposed", "strided")
        stored = {"dense": shape, "transposed": shape[::-1], "strided": (*shape, 2)}[layout]
        self.made.append(np.asarray(self.rng.uniform(low, high, stored).astype("float32"), "float64"))
        x = self.given.pop(0) if self.given else self.made[-1]
        return {"dense": x, "transposed": x.T, "strided": x[..., 1] if layout == "strided" else x}[layout]

    def pair(self, **options):
        shape = self.shape()
        cut = [[self.pick(1, size, size) for size in shape][self.pick(0, 0, 1) :] for _ in range(2)]
        return self.x(cut[0], **options), self.x(cut[1], **options)

    def axis(self, x):
        return int(self.rng.integers(-x.ndim, x.ndim)) if x.ndim else None

    def axes(self, x):
        return self.pick(None, self.axis(x), tuple(i - x.ndim for i in range(x.ndim) if self.pick(0, 1)))

    def matrices(self):
        n = self.pick(1, 2, 4)
        return self.x((*self.shape(most=2), n, n), -0.4, 0.4) + 2 * np.eye(n, dtype="float32")


class Trial:
    """One seeded case of a row. NumPy gives its values, and by finite differences its slope in a random direction."""

    def __init__(self, name, row, number, reference, device):
        self.name, self.row, self.seed = f"{name} {number}", row, [number, *name.encode()]
        self.dtype = ("float64", "float32")[number % 2]
        self.outputs, _ = self.outputs_and_score(reference, case := Case(self.seed))
        self.directions = [np.random.default_rng(number).normal(size=x.shape) for x in case.made]
        moved = ([np.asarray(x + step * d) for x, d in zip(case.made, self.directions)] for step in (1e-7, -1e-7))
        above, below = (self.outputs_and_score(reference, Case(self.seed, inputs))[1] for inputs in moved)
        self.slope, self.inputs = (above - below) / 2e-7, [leaf(x, self.dtype, device) for x in case.made]

    def outputs_and_score(self, lib, case):
        outputs = self.row(lib, case)
        outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
        outputs = [out if isinstance(out, mg.Tensor) else np.asarray(out) for out in outputs]
        floats = [out for out in outputs if out.dtype.kind == "f"]
        return outputs, sum((out * np.cos(np.arange(out.size)).reshape(out.shape)).sum() for out in floats)

    def run(self, inputs, lib=mg):
        outputs, score = self.outputs_and_score(lib, Case(self.seed, inputs))
        grads = score.backward() if getattr(score, "requires_grad", False) else {}
        return outputs, [grads.get(x, mg.zeros_like(x)) for x in inputs]

    def check(self, outputs, grads):
        tolerance = 1e-11 if self.dtype == "float64" else 1e-4
        for a, b in zip(outputs, self.outputs, strict=True):
            b = as_on_64_bits(b, a.dtype)
            assert (a.shape, a.dtype) == (b.shape, self.dtype if b.dtype.kind == "f" else b.dtype), self.name
            np.testing.assert_allclose(a.numpy(), b, tolerance, tolerance, err_msg=self.name)
        terms = np.concatenate([(grad.numpy() * d).ravel() for grad, d in zip(grads, self.directions)])
        if np.isfinite(self.slope):
            assert abs(terms.sum() - self.slope) <= max(tolerance, 1e-6) * (1 + np.abs(terms).sum()), self.name


def check_compiled(trials):
    """All in one function, since each compile takes a while."""
    step = mg.jit(lambda inputs: [trial.run(each) for trial, each in zip(trials, inputs)])
    for trial, results in zip(trials, step([trial.inputs for trial in trials]), strict=True):
        trial.check(*results)

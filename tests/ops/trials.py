"""Compares ops with NumPy on random arguments, for `test_against_numpy.py` and `test_everyday_numpy.py`.

Those files each hold a table of *rows*. A row is a function `row(lib, case)` that makes one call of an op. `lib` is
NumPy or minigrad, and `case` is a `Case`, from which the row draws its arguments. A `Trial` runs a row with the same
seed on both libraries, and compares the values and the gradients.
"""

import numpy as np

import minigrad as mg
from tests.helpers import as_on_64_bits, leaf


class Case:
    """A seeded source of random arguments for a row.

    Without `inputs`, it makes new arrays for the row, and lists them in `made`. With `inputs`, it hands those out
    instead, in order, so that the same call can be repeated on tensors or on slightly changed arrays.
    """

    def __init__(self, seed, inputs=None):
        self.rng = np.random.default_rng(seed)
        self.given = inputs and list(inputs)
        self.made = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, least=0, most=3, empty=True):
        """Return a shape of `least` to `most` axes. With `empty`, a size may be 0."""
        sizes = (0, 1, 2, 2, 3, 3, 4, 5) if empty else (1, 2, 2, 3, 3, 4, 5)
        return tuple(self.pick(*sizes) for _ in range(self.rng.integers(least, most + 1)))

    def x(self, shape=None, low=-2.0, high=2.0, **options):
        """Return the next input, in a random memory layout. Its values lie from `low` to `high`, exact in float32."""
        shape = self.shape(**options) if shape is None else tuple(shape)
        layout = self.pick("dense", "transposed", "strided")
        stored = {"dense": shape, "transposed": shape[::-1], "strided": (*shape, 2)}[layout]
        self.made.append(np.asarray(self.rng.uniform(low, high, stored).astype("float32"), "float64"))
        x = self.given.pop(0) if self.given else self.made[-1]
        return {"dense": x, "transposed": x.T, "strided": x[..., 1] if layout == "strided" else x}[layout]

    def pair(self, **options):
        """Return two inputs whose shapes broadcast together."""
        shape = self.shape()
        cut = [[self.pick(1, size, size) for size in shape][self.pick(0, 0, 1) :] for _ in range(2)]
        return self.x(cut[0], **options), self.x(cut[1], **options)

    def axis(self, x):
        return int(self.rng.integers(-x.ndim, x.ndim)) if x.ndim else None

    def axes(self, x):
        return self.pick(None, self.axis(x), tuple(i - x.ndim for i in range(x.ndim) if self.pick(0, 1)))

    def matrices(self):
        """Return a batch of square matrices that are far from singular."""
        n = self.pick(1, 2, 4)
        return self.x((*self.shape(most=2), n, n), -0.4, 0.4) + 2 * np.eye(n, dtype="float32")


class Trial:
    """One seeded case of a row, with the results that `reference`, which is NumPy or like it, gives for that case.

    To check gradients, the outputs are reduced to one number, the *score*. Finite differences on the reference give the
    score's slope in a random direction, and minigrad's gradients must give the same slope.
    """

    def __init__(self, name, row, number, reference, device):
        self.name = f"{name} {number}"
        self.row = row
        self.seed = [number, *name.encode()]
        self.dtype = ("float64", "float32")[number % 2]
        case = Case(self.seed)
        self.outputs, _ = self.outputs_and_score(reference, case)
        self.directions = [np.random.default_rng(number).normal(size=x.shape) for x in case.made]
        moved = ([np.asarray(x + step * d) for x, d in zip(case.made, self.directions)] for step in (1e-7, -1e-7))
        above, below = (self.outputs_and_score(reference, Case(self.seed, inputs))[1] for inputs in moved)
        self.slope = (above - below) / 2e-7
        self.inputs = [leaf(x, self.dtype, device) for x in case.made]

    def outputs_and_score(self, lib, case):
        """Run the row, and return its outputs and the score: a weighted sum of the outputs that are floats."""
        outputs = self.row(lib, case)
        outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
        outputs = [out if isinstance(out, mg.Tensor) else np.asarray(out) for out in outputs]
        floats = [out for out in outputs if out.dtype.kind == "f"]
        return outputs, sum((out * np.cos(np.arange(out.size)).reshape(out.shape)).sum() for out in floats)

    def run(self, inputs, lib=mg):
        """Run the row on the tensors `inputs`, and return its outputs and the score's gradient for each input."""
        outputs, score = self.outputs_and_score(lib, Case(self.seed, inputs))
        grads = score.backward() if getattr(score, "requires_grad", False) else {}
        return outputs, [grads.get(x, mg.zeros_like(x)) for x in inputs]

    def check(self, outputs, grads):
        """Assert that what `run` returned agrees with the reference."""
        tolerance = 1e-11 if self.dtype == "float64" else 1e-4
        for a, b in zip(outputs, self.outputs, strict=True):
            b = as_on_64_bits(b, a.dtype)
            assert (a.shape, a.dtype) == (b.shape, self.dtype if b.dtype.kind == "f" else b.dtype), self.name
            np.testing.assert_allclose(a.numpy(), b, tolerance, tolerance, err_msg=self.name)
        terms = np.concatenate([(grad.numpy() * d).ravel() for grad, d in zip(grads, self.directions)])
        if np.isfinite(self.slope):
            assert abs(terms.sum() - self.slope) <= max(tolerance, 1e-6) * (1 + np.abs(terms).sum()), self.name


def check_compiled(trials):
    """Check the trials under `mg.jit`. They share one compiled function, since each compilation takes a while."""
    step = mg.jit(lambda inputs: [trial.run(each) for trial, each in zip(trials, inputs)])
    for trial, results in zip(trials, step([trial.inputs for trial in trials]), strict=True):
        trial.check(*results)

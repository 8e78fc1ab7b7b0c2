"""Seeded random programs of nested loops and branches, for tests that compare minigrad's loops with Python's.

A program takes its loop functions from a namespace: either `mg`, or `PYTHON`, which has plain Python versions of them.
"""

from types import SimpleNamespace

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.random_graphs import choose


def python_scan(f, carry, xs=None, length=None, reverse=False):
    length = len(mg.tree.leaves(xs)[0]) if length is None else length
    ys = {}
    for i in range(length)[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, mg.tree.map(lambda x, i=i: x[i], xs))
    return carry, mg.tree.map(lambda *rows: mg.stack(rows), *(ys[i] for i in range(length))) if length else None


def python_fori(lower, upper, body, value):
    for i in range(lower, upper):
        value = body(i, value)
    return value


def python_while(cond, body, value, max_steps=None):
    while cond(value):
        value = body(value)
    return value


PYTHON = SimpleNamespace(
    scan=python_scan,
    fori_loop=python_fori,
    while_loop=python_while,
    cond=lambda pred, yes, no, *operands: (yes if pred else no)(*operands),
    remat=lambda f: f,
)


class Program:
    """A random function `self(x, w)` that returns a number, which depends on both arguments through nested loops.

    Each body draws its choice of ops from a seed of its own, so it applies the same ops in every iteration.

    Args:
        seed: Decides the whole program.
        loops: `mg` or `PYTHON`.
        effects: Whether the bodies may also draw random numbers, write into buffers and step an optimizer.
        device: The device of the program's layers.
    """

    def __init__(self, seed, loops, effects=True, device=None):
        mg.seed(seed)
        rng = np.random.default_rng(seed)
        self.seed, self.loops, self.effects = seed, loops, effects
        self.rows, self.width = choose(rng, [(2, 2), (3, 1), (2, 3), (4, 4), (5, 7), (9, 18)])
        self.inputs = [rng.normal(size=(self.rows, self.width)), rng.normal(size=(self.width, self.width)) / 2]
        self.norm, self.layer = nn.BatchNorm1d(self.width), nn.Linear(self.width, self.width)
        self.parts = nn.ModuleList([self.norm, self.layer]).astype("float64").to(device or "cpu")
        self.opt, self.schedule = optim.AdamConfig().init(), optim.schedules.exponential(0.1, 0.8)

    def __call__(self, x, w):
        return (self.loop(np.random.default_rng(self.seed), x, w, 2) * x).sum()

    def state(self):
        """Return all that a run may have changed. The last item shows the state of the random generator."""
        return [*self.parts.state_dict().values(), self.opt.step_count, mg.random.uniform(2)]

    def block(self, seed, x, w, depth):
        """Apply one to three random ops or loops to `x`. Loops nest at most `depth` deep."""
        rng = np.random.default_rng(seed)
        for _ in range(rng.integers(1, 4)):
            x = self.loop(rng, x, w, depth - 1) if depth and rng.random() < 0.35 else self.op(rng, x, w)
        return x

    def op(self, rng, x, w):
        """Apply one random op to `x`. Those from case 8 on have effects."""
        match rng.integers(12 if self.effects else 8):
            case 0:
                return mg.tanh(x @ w)
            case 1:
                return mg.sin(x) * w[0].exp() / 2 + x[::-1] / 3
            case 2:
                return F.softmax(x, int(rng.integers(2))) + x.detach() / 5
            case 3:
                square = w @ w.T + mg.eye(self.width, dtype="float64", device=x.device) * (1 + x.square().mean())
                return mg.linalg.solve(square, x.T).T + mg.linalg.slogdet(square)[1] / 9
            case 4:
                return mg.sort(x, 0) * 0.9 + mg.concatenate([x[:, 1:], x[:, :1]], 1) / 4
            case 5:
                row = mg.dynamic_slice(x, [x[:, 0].argmax(), 0], [1, self.width])
                return mg.dynamic_update_slice(x, row.sin() @ w, [x[:, 0].argmin(), 0])
            case 6:
                return x - mg.grad(lambda y: (mg.tanh(y @ w) ** 2).sum())(x) / 4
            case 7:
                return F.layer_norm(x + w[-1], self.width) / 2 + mg.vmap(lambda row: row.cos() * row.sum())(x) / 9
            case 8:
                return F.dropout(x, 0.3) + mg.random.normal(x.shape, dtype="float64", device=x.device) / 9
            case 9:
                return self.norm(x) / 2 + x / 2
            case 10:
                self.norm.running_mean[0] = x[0, 0].detach()
                return x + self.norm.running_mean.copy()
        loss = (self.layer(x.detach()) - 1).square().mean()
        self.opt.step(self.schedule, self.layer, loss.backward())
        return x * loss.detach().tanh() + self.layer.bias.detach()

    def loop(self, rng, x, w, depth):
        """Apply one random loop, branch or `remat` to `x`, with a random block as its body."""
        seeds = rng.integers(1 << 30, size=2)
        iterations = choose(rng, [0, 1, 2, 3, 3])
        loops = self.loops

        def first(x):
            return self.block(seeds[0], x, w, depth)

        match rng.integers(6):
            case 0 | 1:

                def body(carry, row):
                    new, (old, count) = first(carry["x"] + row[0]), carry["rest"]
                    return {"x": (new + old) / 2, "rest": (carry["x"], count + 1)}, [new * row[1], count]

                xs = mg.stack([w[0] * k for k in range(3)])[:iterations], x.ravel()[:3][:iterations] * 2
                init = {"x": x, "rest": (mg.zeros_like(x), 0)}
                carry, ys = loops.scan(body, init, xs, reverse=bool(rng.integers(2)))
                return carry["x"] + (ys[0][0] + (ys[0][-1] * ys[1][-1].to(x.device)).tanh() if iterations else 0) / 3
            case 2:
                return loops.fori_loop(1, 1 + iterations, lambda i, y: first(y) + w[i % self.width] * i / 7, x)
            case 3:
                end = iterations + (x.sum() > 0).astype("int64")
                return loops.while_loop(lambda c: c[0] < end, lambda c: (c[0] + 1, first(c[1])), (0, x), 5)[1]
            case 4:
                return loops.cond(x[0, 0] > w[0, 0], first, lambda y: self.block(seeds[1], y, w, depth), x)
        return loops.remat(first)(x)


def derivatives(program):
    """Return a function that gives the program's value, its two gradients, and the gradients of a function of those."""

    def run(x, w):
        value = program(x, w) + (x.sum() * w.sum()).sin()
        first = value.backward(create_graph=True)
        second = (first[x].sin().sum() + (first[w] * w).sum()).backward()
        return value, first[x], first[w], second[x], second[w]

    return run

"""Random nestings of `cond`, `scan` and `remat` around optimizers and accumulators. Plain Python is the reference.

Weight decay and momentum move any parameter that is stepped, even with a gradient of zeros. So the test fails if a
parameter gets zeros where it should have no gradient at all.
"""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_close
from tests.random_graphs import choose
from tests.transforms.random_loops import PYTHON

CONFIGS = [optim.AdamWConfig(weight_decay=0.3), optim.SGDConfig(momentum=0.9, weight_decay=0.3)]


class Training:
    """`step(x, switches)` trains six layers. The switches choose the branches, so some layers go unused in a step."""

    def __init__(self, seed, loops):
        mg.seed(seed)
        self.seed, self.loops = seed, loops
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(6)).astype("float64")
        self.opt, self.accumulator = CONFIGS[seed % 2].init(), optim.GradientsAccumulator()

    def step(self, x, switches):
        self.update(self.seed, x, switches, depth=2)
        self.accumulator.accumulate(self.layers, self.gradients(self.seed + 1, x, switches))
        self.opt.step(0.05, self.layers, self.accumulator.grads())

    def gradients(self, seed, x, switches):
        return self.forward(seed, self.layers[0](x), switches, depth=2).square().mean().backward()

    def forward(self, seed, x, switches, depth):
        """Send `x` through a random nest of loops and branches, `depth` deep, with a layer at the bottom."""
        rng = np.random.default_rng(seed)
        (first, second), switch = rng.integers(1 << 30, size=2), switches[int(rng.integers(4))]

        def inner(x, seed=first, switches=switches):
            return self.forward(seed, x, switches, depth - 1)

        match rng.integers(1, 6) if depth else 0:
            case 1 | 2:
                return self.loops.cond(switch, inner, lambda x: inner(x, second), x)
            case 3:  # each iteration has other switches
                rows = mg.stack([switches, switches[::-1]])[: choose(rng, [1, 2, 2])]
                return self.loops.scan(lambda x, row: (inner(x, first, row), None), x, rows)[0]
            case 4:
                return self.loops.remat(inner)(x)
            case 5:  # whether the body runs at all depends on the switch
                iterations = 2 * switch.astype("int64")
                _, y = self.loops.while_loop(lambda c: c[0] < iterations, lambda c: (c[0] + 1, inner(c[1])), (0, x), 2)
                return y
        return self.layers[int(rng.integers(1, 6))](x).tanh()

    def update(self, seed, x, switches, depth):
        """Accumulate gradients or step the optimizer, inside a random nest of loops and branches."""
        rng = np.random.default_rng([seed, 1])
        (first, second), switch = rng.integers(1 << 30, size=2), switches[int(rng.integers(4))]
        kind = rng.integers(2, 5) if depth else rng.integers(2)
        if kind == 0:
            self.accumulator.accumulate(self.layers, self.gradients(first, x, switches))
        elif kind == 1:
            grads = self.gradients(first, x, switches)
            self.opt.step(0.05, self.layers, mg.tree.map(lambda g: g / 2, grads))
        elif kind == 2:
            yes, no = (lambda seed=seed: self.update(seed, x, switches, depth - 1) for seed in (first, second))
            self.loops.cond(switch, yes, no)
        elif kind == 3:
            rows = mg.stack([x, -x]), mg.stack([switches, ~switches])
            self.loops.scan(lambda _, row: (self.update(first, *row, depth - 1), None), None, rows)
        else:
            self.loops.cond(switch, lambda: self.update(first, x, switches, depth - 1), lambda: None)


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("seed", range(12))
def test_compiled_training_is_what_python_does(seed):
    compiled, eager, rng = Training(seed, mg), Training(seed, PYTHON), np.random.default_rng(seed)
    step = mg.jit(compiled.step)
    for _ in range(8):
        x, switches = mg.tensor(rng.normal(size=(3, 2))), mg.tensor(rng.random(4) < 0.5)
        step(x, switches)
        eager.step(x, switches)
        for path, expected in eager.layers.state_dict().items():
            assert_close(compiled.layers.state_dict()[path], expected, 1e-9)
    assert compiled.opt.step_count == eager.opt.step_count

"""Random nets and loop programs as exported C, with each compiler at each level of optimisation."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.exporters.test_c_files import assert_like_python
from tests.random_graphs import choose
from tests.transforms import random_loops


def image_layer(rng, channels):
    """A random layer that keeps the number of channels."""
    size = int(rng.integers(2, 6))
    makers = [
        lambda: nn.Conv2d(channels, channels, choose(rng, [1, 3]), stride=choose(rng, [1, 2]), padding=1),
        lambda: nn.ConvTranspose2d(channels, channels, 2, stride=2),
        lambda: nn.Upsample(scale_factor=2, mode=choose(rng, ["nearest", "bilinear"])),
        lambda: nn.AdaptiveAvgPool2d(size),
        lambda: nn.AdaptiveMaxPool2d(size),
        lambda: nn.GroupNorm(1, channels),
        lambda: nn.Sequential(nn.BatchNorm2d(channels), nn.GELU()),
    ]
    return choose(rng, makers)()


def sequence_layer(rng, width):
    makers = [
        lambda: nn.TransformerEncoderLayer(width, 2, 16, batch_first=True),
        lambda: nn.Sequential(nn.Linear(width, width), nn.Tanh()),
        lambda: nn.LayerNorm(width),
        lambda: nn.Softmax(1),
    ]
    return choose(rng, makers)()


def random_net(rng):
    batch, length, width = int(rng.integers(1, 3)), int(rng.integers(7, 11)), choose(rng, [4, 8])
    if rng.random() < 0.5:
        layers, shape = [image_layer(rng, 3) for _ in range(2)], (batch, 3, length, width)
    else:
        layers, shape = [sequence_layer(rng, width) for _ in range(2)], (batch, length, width)
    return nn.Sequential(*layers).eval(), [mg.random.normal(shape)]


def random_loop_program(seed):
    program = random_loops.Program(seed, mg, effects=False)
    return program, [mg.tensor(x) for x in program.inputs]


BUILDS = list(itertools.product(["gcc", "clang"], ["-O2", "-O3", "-O1", "-O0"], [(), ("-march=native",)]))


@pytest.mark.sampled(every=16)
@pytest.mark.parametrize(("compiler", "level", "target"), BUILDS, ids=[" ".join([a, b, *c]) for a, b, c in BUILDS])
def test_it_gives_what_python_gives(compiler, level, target, tmp_path):
    """Each build has programs of its own, and each program a file, since what is inlined depends on its neighbours."""
    seed = BUILDS.index((compiler, level, target))
    rng = np.random.default_rng(seed)
    cases = {"loops": random_loop_program(seed), **{f"net {i}": random_net(rng) for i in range(3)}}
    # gcc 12 has wrongly taken this layer's kernel for a pure function.
    cases["pooling"] = nn.AdaptiveAvgPool2d(3), [mg.random.normal((2, 3, 9, 8))]
    for name, case in cases.items():
        assert_like_python({name: case}, tmp_path, compiler=compiler, flags=(level, *target))

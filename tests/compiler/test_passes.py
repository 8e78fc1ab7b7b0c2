"""The passes that all targets share: simplifying the ops, fusing them into kernels, and planning their memory."""

import itertools

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.fuse import fuse
from minigrad.compiler.memory import plan_memory
from minigrad.nn import functional as F
from tests.helpers import names, ops_of
from tests.random_graphs import random_program


def test_views_repeats_and_unused_ops_cost_nothing():
    x = mg.ones((4, 4))
    assert names(ops_of(lambda: [x.sin(), x.T[1:].exp() + x.T[1:].exp()][1:])) == ["exp", "add", "copy"]


def test_elementwise_ops_and_their_reduction_share_a_loop():
    x = mg.ones((4, 8))
    kernels = fuse(ops_of(lambda: [((x * 2).tanh() + x[0]).sum(1)]))
    assert names(kernels[0].ops) == ["multiply", "tanh", "add", "sum"]
    assert [buffer.size for buffer in kernels[0].outputs] == [4]


def test_adam_is_one_loop_for_each_parameter_after_the_last_check():
    model, opt = nn.Linear(7, 5, bias=False), optim.AdamWConfig().init()
    kernels = fuse(
        ops_of(lambda: opt.step(0.1, model, F.cross_entropy(model(mg.ones((2, 7))), [0, 1]).backward()) and [])
    )
    (update,) = [kernel for kernel in kernels if "sqrt" in names(kernel.ops)]
    assert sorted(buffer.name for buffer in update.outputs) == ["weight", "weight.m", "weight.v"]
    assert "check_range" in names(
        op for kernel in itertools.takewhile(lambda s: not s.commits, kernels) for op in kernel.ops
    )


def test_a_deep_chain_reuses_its_memory():
    x = mg.ones((32, 32))

    def deep():
        y = x
        for _ in range(50):
            y = (y @ x).tanh()
        return [y]

    assert plan_memory(fuse(ops_of(deep))).size == 2 * x.size * 4


def test_live_buffers_never_overlap():
    for seed in range(10):
        program, make_inputs = random_program(seed)
        inputs = make_inputs()
        kernels = fuse(ops_of(lambda: program(*inputs)))  # noqa: B023
        offsets, uses = plan_memory(kernels).offsets, {}
        for i, kernel in enumerate(kernels):
            for buffer in {*kernel.inputs, *kernel.outputs} & offsets.keys():
                uses.setdefault(buffer, []).append(i)
        for a, b in itertools.permutations(uses, 2):
            if uses[a][0] <= uses[b][0] <= uses[a][-1]:
                ends = [offsets[c] + c.size * c.dtype.itemsize for c in (a, b)]
                assert ends[0] <= offsets[b] or ends[1] <= offsets[a]

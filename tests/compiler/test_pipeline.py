"""The list of passes, its printed stages, and the verifier."""

import dataclasses
import re

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import code_cache, pipeline
from minigrad.compiler.ir import Value
from minigrad.compiler.verifier import verify
from minigrad.graph.layouts import Layout
from tests.helpers import ROOT, ops_of


def test_the_stages_print_as_the_manual_shows(monkeypatch, capsys):
    monkeypatch.setenv("MINIGRAD_SHOW_IR", "1")
    mg.jit(lambda x: x.exp() + x.exp()).source(mg.ones(3))
    said = capsys.readouterr().err
    (shown,) = re.findall(r"(?s)```text\n(# lower the graph.*?)```", (ROOT / "docs/compiler.md").read_text("utf-8"))
    assert said.startswith(shown)
    assert re.findall(r"(?m)^# ([^:\n]*)", said)[1:-1] == [each.name for each in pipeline.CPU_PASSES]
    assert re.search(r"# fuse the ops into kernels\nkernel:\n    .*exp.*\n    .*add", said)


def test_the_plan_shows_tiles(monkeypatch, capsys):
    monkeypatch.setenv("MINIGRAD_SHOW_IR", "1")
    mg.jit(lambda x, w: (x @ w).tanh() @ w).source(mg.ones((4096, 64)), mg.ones((64, 64)))
    assert re.search(r"for each of \d+ tiles.*:\n    kernel:\n        .*matmul", capsys.readouterr().err)


def test_an_export_goes_through_the_pipeline(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("MINIGRAD_SHOW_IR", "1")
    mg.export(lambda x: x.exp(), (mg.ones(3),), tmp_path / "f.c")
    stages = re.findall(r"(?m)^# ([^:\n]*)", capsys.readouterr().err)
    assert stages == ["lower the graph", *(each.name for each in pipeline.PORTABLE_PASSES), "fuse the ops into kernels"]


def test_a_loop_prints_its_body_indented(monkeypatch, capsys):
    monkeypatch.setenv("MINIGRAD_SHOW_IR", "1")
    mg.jit(lambda xs: mg.scan(lambda total, x: (total * x, total), xs[0], xs, reverse=True)).source(mg.ones((5, 2)))
    assert re.search(r"loop 5 times, backwards:\n(    .*\n)*    .*multiply\(t\d\[2\], row_of", capsys.readouterr().err)


def resized(op, shape, strides):
    """Return the op with its only input read through another layout."""
    return dataclasses.replace(op, inputs=(Value(op.inputs[0].buffer, Layout(shape, strides)),))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda ops: ops[::-1], "no earlier op has written"),
        (lambda ops: ops[:1] + ops, "already has a value"),
        (lambda ops: [resized(ops[0], (3,), (2,)), *ops[1:]], "outside a buffer"),
        (lambda ops: [resized(ops[0], (2,), (1,)), *ops[1:]], "does not broadcast"),
    ],
)
def test_the_verifier_names_the_pass_that_has_broken_the_ops(monkeypatch, damage, problem):
    x = mg.ones(3)
    monkeypatch.setattr(pipeline, "observers", [verify])
    ops = pipeline.run_passes(pipeline.CPU_PASSES, ops_of(lambda: [x.exp().sin()]))
    with pytest.raises(AssertionError, match=f"After the pass 'spoil', this op .*{problem}"):
        pipeline.run_passes([pipeline.Pass("spoil", damage)], ops)


def test_a_second_net_with_a_convolution_reuses_the_code_of_the_first():
    for _ in range(2):
        net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2))
        mg.jit(net).source(mg.ones((1, 1, 6, 6)))
    assert len(code_cache._latest) == 1

"""The files that the manual sends a student to are short, and they are the code that runs."""

import ast
import re
import sys

import minigrad as mg
from minigrad import optim
from tests.helpers import ROOT

MANUAL = (ROOT / "docs/internals.md").read_text(encoding="utf-8")
FIRST_READ = ["core/tensors.py", "core/primitive.py", "core/dispatch.py", "ops/basics.py", "autodiff/sweep.py"]
FIRST_READ += ["autodiff/visits.py", "autodiff/grad_adaptor.py", "optim/adaptor.py", "optim/rules/sgd.py"]
FIRST_READ = [ROOT / "minigrad" / name for name in FIRST_READ]
AT_IMPORT = ("define", "per_input")  # these build the table of ops


def train():
    x, y = mg.random.normal((8, 3)), mg.random.normal((8, 1))
    w1, b1, w2, gain = (mg.random.normal(shape, requires_grad=True) for shape in [(3, 4), (4,), (4, 1), ()])
    net, opt = mg.nn.Linear(1, 1), optim.SGDConfig(momentum=0.9).init()
    losses = []
    for _ in range(10):
        error = net(mg.tanh(x @ w1 + b1) @ w2 * gain) - y
        losses.append((error * error).sum())
        opt.step(0.0001, [w1, b1, w2, gain, net], losses[-1].backward())
    assert losses[-1] < losses[0]


def use_the_options():
    """What the plainest step leaves out: slices, a kept gradient, mg.grad, a group, and several devices."""
    w = mg.ones((2, 2), requires_grad=True)
    doubled = 2 * w
    grads = doubled.T[0].sum().backward(keep=[doubled])
    assert grads[doubled].tolist() == mg.grad(lambda x: x[:, 0].sum())(w).tolist() == [[1, 0], [1, 0]]
    both = mg.GradAdaptor(
        mg.MultiGradientsParams([(grads, "cpu"), (mg.tree.map(lambda g: g.to("cpu:1"), grads), "cpu:1")])
    )
    assert optim.global_norm(both) > 0
    optim.SGDConfig().init().add_group("0", lr_scale=0.25).step(1.0, [w], both)
    assert w.tolist() == [[0, 1], [0, 1]]
    assert w.id in both.ids() and both.remove(w) and not both.remove(w)


def must_run(path):
    """The first line of each statement in a function, apart from errors, and the place of each lambda."""
    tree, lines = ast.parse(path.read_text(encoding="utf-8")), set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        pending = [] if function.name in AT_IMPORT else function.body[bool(ast.get_docstring(function)) :]
        while pending:
            lines.add((statement := pending.pop()).lineno)
            body = getattr(statement, "body", [])
            pending += [] if body and isinstance(body[-1], ast.Raise) else body + getattr(statement, "orelse", [])
    return lines, {(node.lineno, node.body.col_offset) for node in ast.walk(tree) if isinstance(node, ast.Lambda)}


def test_every_line_runs_when_a_small_net_trains():
    lines, lambdas = set(), set()

    def watch(frame, event, argument):
        code = frame.f_code
        lines.add((code.co_filename, frame.f_lineno))
        if code.co_name == "<lambda>":
            lambdas.update((code.co_filename, line, column) for line, _, column, _ in code.co_positions())
        return watch if code.co_filename in map(str, FIRST_READ) else None

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        with mg.definitions_only():
            train()
            use_the_options()
    finally:
        sys.settrace(before)
    missed = []
    for path in FIRST_READ:
        its_lines, its_lambdas = must_run(path)
        assert its_lines
        missed += [f"{path.name}:{line}" for line in sorted(its_lines) if (str(path), line) not in lines]
        missed += [f"{path.name}: the lambda at {at}" for at in its_lambdas if (str(path), *at) not in lambdas]
    assert missed == []


def test_it_is_short():
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in FIRST_READ) <= 650


def test_the_manual_lists_these_files():
    listed = re.findall(r"^\d\. `(\S+\.py)`", MANUAL, re.MULTILINE)
    assert [ROOT / "minigrad" / name for name in listed] == FIRST_READ


def test_the_manual_quotes_the_source():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    quotes = re.findall(r'^```python title="(\S+)"\n(.*?)^```', pages, re.MULTILINE | re.DOTALL)
    assert {"minigrad/core/dispatch.py", "minigrad/autodiff/sweep.py"} <= dict(quotes).keys()
    for name, code in quotes:
        assert code in (ROOT / name).read_text(encoding="utf-8"), f"Copy it again from {name}:\n{code}"

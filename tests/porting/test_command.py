"""`python -m minigrad port`: files of every kind, their layout, and the report."""

import codecs
import json
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.porting.running import port_bytes, ported

SCRIPT = """\
import torch

x = torch.ones(2, 3)  # größe
if x.size(0):
    y = x.kthvalue(1)
"""
PORT = """\
import minigrad as mg

x = mg.ones((2, 3))  # größe
if x.shape[0]:
    # PORT: minigrad has no `.kthvalue`. Write what it does from other ops, or leave it out.
    y = x.kthvalue(1)
"""


@pytest.fixture
def port(tmp_path, capsys):
    """Return a function that runs the command on some bytes, and returns its status, its result and what it said."""
    ported("")  # This skips the test if libcst is missing.
    from minigrad.porting.rewriter.command import run

    def port(data, suffix=".py"):
        source, out = tmp_path / f"source{suffix}", tmp_path / f"new/out{suffix}"
        source.write_bytes(data)
        status = run(source, out)
        assert source.read_bytes() == data
        return status, out.read_bytes() if out.exists() else None, "".join(capsys.readouterr())

    return port


def notebook(*sources):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["Use `torch.cat`."]}]
    for source in sources:
        output = {"output_type": "stream", "name": "stdout", "text": ["old"]}
        cells.append({"cell_type": "code", "metadata": {}, "source": source, "outputs": [output], "execution_count": 1})
    return json.dumps({"cells": cells, "metadata": {"title": "é"}, "nbformat": 4, "nbformat_minor": 4}).encode()


@pytest.mark.slow
def test_the_command_writes_the_port_and_reports_on_it(tmp_path):
    ported("")
    (tmp_path / "a.py").write_text(SCRIPT + "raise SystemExit('The source has been run.')\n", encoding="utf-8")
    command = [sys.executable, "-m", "minigrad", "port", tmp_path / "a.py", "-o", tmp_path / "b.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", check=True).stdout
    assert (tmp_path / "b.py").read_text(encoding="utf-8").startswith(PORT)
    assert "line 4:\n  - if x.size(0):\n  + if x.shape[0]:\n    In minigrad x.size is the number" in report
    assert report.endswith(
        ": 1.\n  line 5: minigrad has no `.kthvalue`. Write what it does from other ops, or leave it out.\n"
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    ],
)
def test_a_files_encoding_line_ends_and_indents_are_kept(port, saved):
    assert port(saved(SCRIPT))[:2] == (0, saved(PORT))
    status, again, said = port(saved(PORT))
    assert (status, again) == (0, saved(PORT)) and "does not import PyTorch" in said


@pytest.mark.parametrize(
    ("data", "suffix", "words"),
    [
        (b"import torch\nx = (1,\n", ".py", "Line 2 is not valid Python"),
        (SCRIPT.encode("utf-16"), ".py", "Save it as UTF-8"),
        (SCRIPT.encode("latin-1"), ".py", "Save it as UTF-8"),
        (SCRIPT.encode(), ".ipynb", "not a notebook"),
        (b'{"worksheets": []}', ".ipynb", "it has no 'cells'"),
        (notebook("import torch\nx = "), ".ipynb", "cell 2, line 2"),
    ],
)
def test_a_bad_file_gets_a_message_and_no_port(port, data, suffix, words):
    status, result, said = port(data, suffix)
    assert (status, result) == (1, None) and words in said


def test_the_source_is_never_overwritten(port, tmp_path, capsys):
    from minigrad.porting.rewriter.command import run

    port(SCRIPT.encode())
    assert (
        run(tmp_path / "source.py", tmp_path / "absent/../source.py")
        == run(tmp_path / "absent.py", tmp_path / "x")
        == 1
    )
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "source.py").read_text(encoding="utf-8") == SCRIPT


def test_a_notebook_is_one_program_and_keeps_its_magics(port):
    cells = {
        "%pdb on\n!pip \\\n  list\nimport torch": "%pdb on\n!pip \\\n  list\nimport minigrad as mg",
        "%%time\nx = torch.ones(3)\nif x:\n    a = !ls\nx?": "%%time\nx = mg.ones(3)\nif x:\n    a = !ls\nx?",
        "%%bash\necho torch.cat": "%%bash\necho torch.cat",
        "(x.std()\n % 2);": "(x.std(ddof=1)\n % 2);",
        "%time x.std()": "# PORT: The code in this IPython line has not been ported.\n%time x.std()",
        "": "",
    }
    status, result, said = port(notebook(*cells, "y = # Your code here."), ".ipynb")
    text, *code, exercise = json.loads(result)["cells"]
    assert status == 0 and text["source"] == ["Use `torch.cat`."] and json.loads(result)["metadata"] == {"title": "é"}
    assert ["".join(cell["source"]) for cell in code] == list(cells.values()) and not code[0]["outputs"]
    assert exercise["source"][0].startswith("# PORT: This cell is not valid Python") and "cell 8, line 1: This" in said
    assert port(result, ".ipynb")[1] == result


def test_comments_and_line_breaks_are_kept():
    source = """
        def train(model, x):
            opt = optim.SGD(
                model.parameters(),  # all of them
                lr=0.1,
                foreach=True,  # quicker
            )

            # Start afresh.
            opt.zero_grad()  # or they add up
            loss = torch.matmul(model(x)  # scores
                                .t(), x).sum( dim = 0 )
            loss.backward()  # the chain rule
            if x.dim(): opt.step(); opt.zero_grad()
    """
    port = ported(source)
    assert sorted(re.findall("#.*", port)) == sorted(re.findall("#.*", source))
    assert (
        "(\n        model.parameters(),  # all of them\n        lr=0.1,  # quicker\n    )\n\n    # Start afresh.\n"
        in port
    )
    assert ".sum( axis = 0 )\n    grads = loss.backward()  # the chain rule\n    if x.ndim: opt.step(grads)\n" in port
    compile(port, "<port>", "exec")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, torch as T\nT.cat(x)", "import minigrad as mg\nimport os\nmg.concatenate(x)"),
        (
            "from torch import nn, cat\nnn.ReLU()(cat(x))",
            "import minigrad as mg\nfrom minigrad import nn\nnn.ReLU()(mg.concatenate(x))",
        ),
        (
            "import torch\nmg = F = 1\ntorch.softmax(x, 1)",
            "import minigrad\nmg = F = 1\nminigrad.nn.functional.softmax(x, axis=1)",
        ),
        ("def f():\n    import torch\n    return torch.pi", "import minigrad as mg\ndef f():\n    return mg.pi"),
        ("from torch.distributions.normal import Normal as N", "from minigrad.distributions import Normal as N"),
        ("from torch.nn import *\nSoftmax(dim=1)", "import minigrad as mg\nmg.nn.Softmax(axis=1)"),
        (
            "from utils import *\nF.relu(torch.ones(1, 1))",
            "from utils import *\nimport minigrad as mg\nmg.nn.functional.relu(mg.ones((1, 1)))",
        ),
        ("import torch\ndef f(torch):\n    torch.cat(1)", "def f(torch):\n    torch.cat(1)"),
    ],
)
def test_each_way_of_importing(source, expected):
    assert ported(source, imports="") == expected


def test_the_report_points_out_the_step_to_compile():
    source = b"import torch\ndef f(loss, opt):\n    opt.zero_grad()\n    loss.backward()\n    opt.step()\n"
    report = " ".join(port_bytes(source)[1].split())
    assert "A training step ends at line 5" in report and "@mg.jit" in report and report.endswith("none.")


def test_the_manual_shows_the_real_port_of_its_script():
    page = (ROOT / "docs/coming_from.md").read_text(encoding="utf-8")
    source, port = re.findall(r"(?ms)^```py(?:thon)?\n(.*?)^```", page)[:2]
    assert ported(source, imports="") == port

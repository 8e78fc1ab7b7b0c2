"""Running a small PyTorch program and its port, and comparing what they show."""

import importlib.util
import sys
import textwrap
import warnings

import numpy as np

import minigrad as mg
from tests.helpers import lacking, peer

IMPORTS = """\
import copy
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch import optim
"""


def port_bytes(data, is_notebook=False):
    """Return the port of a file's contents, and the report."""
    if importlib.util.find_spec("libcst") is None:
        lacking("libcst")
    from minigrad.porting.rewriter.command import port_file

    return port_file(data, is_notebook)


def ported(source, imports=IMPORTS):
    return port_bytes((imports + textwrap.dedent(source)).encode())[0].decode()


def _numbers(value):
    if isinstance(value, (tuple, list)):
        return [number for part in value for number in _numbers(part)]
    if hasattr(value, "detach"):
        value = value.detach().numpy()
    return [np.array(value)]


def shown_by(source, library):
    """Run a program, and return all that it has passed to `show`, as pairs of a line of it and an array.

    The program may call `values(*shape)` for an array of floats, and `started(model)` to give a model its weights. Both
    are the same for either library.
    """
    rng, shown = np.random.default_rng(0), []

    def values(*shape):
        return rng.standard_normal(shape).astype("float32")

    def started(model):
        weights = {name: library.tensor(values(*w.shape) / 2) for name, w in model.named_parameters()}
        model.load_state_dict(weights, strict=False)

    def show(*parts):
        line = source.splitlines()[sys._getframe(1).f_lineno - 1]
        shown.extend((line, array) for array in _numbers(parts))

    exec(compile(source, "<program>", "exec"), {"values": values, "started": started, "show": show})
    return shown


def assert_same_numbers(source, comments=0):
    """Assert that the port shows PyTorch's numbers, has this many comments, and stays as it is if ported again."""
    torch = peer("torch")
    port = ported(source)
    print(port)
    with warnings.catch_warnings(action="ignore"):
        expected = shown_by(IMPORTS + textwrap.dedent(source), torch)
    got = shown_by(port, mg)
    assert expected
    for (line, ours), (_, theirs) in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), line
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=2e-4, atol=2e-5, err_msg=line)
    assert port.count("# PORT:") == comments
    assert "torch" not in port.replace("PyTorch", "") and ported(port, imports="") == port
    return port

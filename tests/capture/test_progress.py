"""A long compile shows itself on a terminal, and only there."""

import io
import sys

import pytest

import minigrad as mg
from minigrad.capture import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def layers(x):
    for _ in range(3):
        x = mg.sin(x)
    return x


def unrolled(x):
    for _ in range(400):
        x = layers(x)
    return x


def shown(function, stream, monkeypatch, patience=0.0):
    """Return what compiling the function twice prints on `stream`, if progress shows after `patience` seconds."""
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", patience)
    monkeypatch.setattr(sys, "stderr", stream)
    for _ in range(2):  # a loop around the call is not the cause
        mg.jit(function)(mg.ones(2))
    return stream.getvalue()


@pytest.mark.slow
def test_an_unrolled_loop_is_named_by_its_line(monkeypatch):
    text = shown(unrolled, Terminal(), monkeypatch)
    assert f"{__file__}:{unrolled.__code__.co_firstlineno + 1}: " in text and "mg.scan" in text
    assert "compiling unrolled, 1,200 ops" in text and text.endswith(" \r")


def test_a_scan_is_not_blamed(monkeypatch):
    text = shown(lambda x: mg.fori_loop(0, 400, lambda i, x: layers(x), x), Terminal(), monkeypatch)
    assert "mg.jit: compiling" in text and "mg.scan" not in text


@pytest.mark.parametrize(("stream", "patience"), [(io.StringIO, 0.0), (Terminal, 1000.0)])
def test_a_pipe_and_a_short_compile_get_nothing(stream, patience, monkeypatch):
    assert shown(layers, stream(), monkeypatch, patience) == ""

"""The order of work on a GPU: captures in other threads, uploads, and a stream of the user's own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, parallel
from minigrad.compiler.cuda import program, uploads
from tests.gpu import mock_cupy
from tests.helpers import assert_close

cuda = mock_cupy.cupy.cuda


@contextlib.contextmanager
def on_a_new_stream():
    before, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    stream.use()
    try:
        yield stream
    finally:
        before.use()


@contextlib.contextmanager
def capturing_in_another_thread():
    stream = cuda.Stream(non_blocking=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stream.begin_capture).result()
        try:
            yield
        finally:
            thread.submit(stream.end_capture).result()


def test_the_mock_refuses_to_synchronise_a_gpu_on_which_any_thread_captures():
    with capturing_in_another_thread():
        cuda.Device(1).synchronize()
        with pytest.raises(mock_cupy.CUDARuntimeError):
            cuda.Device(0).synchronize()
    cuda.Device(0).synchronize()


def test_copies_between_gpus_and_a_report_go_on_while_another_thread_captures():
    x, step = mg.arange(3.0, device="cuda:0"), mg.jit(lambda x: x * 2)
    with capturing_in_another_thread():
        assert x.to("cuda:1").to("cuda:0").tolist() == [0, 1, 2]
        assert step(x).tolist() == [0, 2, 4]
        assert "a call" in str(step.report())


def test_an_upload_keeps_its_memory_until_it_is_over_and_does_not_pin_without_limit():
    total = mg.zeros(2, device="cuda:0")
    step = mg.jit(lambda x: total.assign(total + x))
    calls = 3 * uploads.MOST_IN_FLIGHT
    for i in range(calls):
        step(np.full(2, i, "float32"))
    assert len(mock_cupy._pinned) == uploads.MOST_IN_FLIGHT
    assert mock_cupy.freed_too_early == []
    assert_close(total, np.full(2, sum(range(calls))))


def calls_on_several_streams():
    step = mg.jit(lambda x: mg.tanh(mg.asarray(x, device="cuda:0")).sum(0) * 2)
    inputs = [np.full((3, 300), i / 8, "float32") for i in range(8)]
    results = []
    for i, x in enumerate(inputs):
        with on_a_new_stream() if i % 3 != 1 else contextlib.nullcontext():
            results.append(step(x))
    cuda.Device(0).synchronize()
    return results, [6 * np.tanh(x[0]) for x in inputs]


def test_calls_on_the_users_own_streams_wait_for_each_other():
    for got, expected in zip(*calls_on_several_streams()):
        assert_close(got, expected, 1e-6)


@pytest.mark.parametrize("left_out", ["start_call", "end_call"])
def test_the_mock_notices_two_streams_that_do_not_wait(monkeypatch, left_out):
    monkeypatch.setattr(program.GpuArena, left_out, lambda self, xp: None)
    with pytest.raises(RuntimeError, match="neither waits"):
        calls_on_several_streams()


def test_replicas_work_on_the_stream_of_their_caller():
    replicas, seen = parallel.Replicas(nn.Linear(1, 1), ["cuda:0", "cuda:1"]), []

    def look(replica, x):
        seen.append((threading.current_thread(), cuda.get_current_stream()))

    with on_a_new_stream() as stream:
        replicas.run(look, mg.ones((2, 1)))
    replicas.run(look, mg.ones((2, 1)))
    threads, streams = zip(*seen)
    assert threading.current_thread() not in threads
    assert streams == (stream, stream, cuda.get_current_stream(), cuda.get_current_stream())

"""A complex value as an object and as a tree: its memory, and its way through the transforms and `mg.jit`."""

import copy
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import need_a_compiler, python_runs


def test_a_complex_value_is_a_tree_of_two_real_tensors():
    z = mg.complex([[1.0], [2.0]], [3, np.inf])
    assert (z.shape, z.ndim, z.size, len(z), z.dtype, z.device) == ((2, 2), 2, 4, 2, "complex64", mg.Device("cpu"))
    assert [leaf.tolist() for leaf in mg.tree.leaves(z)] == [[[1, 1], [2, 2]], [[3, np.inf], [3, np.inf]]]
    assert (z[0, 1].item(), complex(z[1, 0]), f"{z[0, 0]:.1f}") == (complex(1, np.inf), 2 + 3j, "1.0+3.0j")
    assert repr(z[:, 0]) == "tensor([1.+3.j, 2.+3.j], dtype=complex64)"
    assert mg.asarray(z) is z and not hasattr(z, "argmax") and not hasattr(mg, "Complex")


def test_results_and_copies_have_memory_of_their_own():
    x = mg.tensor([1.0, 2.0])
    z = mg.complex(x, x)
    others = [z + 1, z.conj(), z**1, copy.copy(z), copy.deepcopy(z), pickle.loads(pickle.dumps(z))]
    for other in [*others, mg.asarray(x, "complex64"), x + 1j]:
        other[0] = 9 - 9j
        assert other[0].item() == 9 - 9j
    assert (x.tolist(), z.tolist()) == ([1, 2], [1 + 1j, 2 + 2j])


def test_a_write_filters_a_spectrum(run):
    def without_high_frequencies(x):
        spectrum = mg.fft.rfft(x)
        spectrum[mg.fft.rfftfreq(4) > 0.3] = 0
        spectrum[0] += 4
        return mg.fft.irfft(spectrum)

    assert run(without_high_frequencies)(mg.tensor([2.0, -1.0, 0.0, -1.0])).tolist() == [2, 1, 0, 1]


def test_a_write_that_would_lose_a_gradient_changes_neither_part():
    z = mg.complex([0.0], [0.0])
    with pytest.raises(mg.TapeError, match=r"z\.at\[i\]\.set"):
        z[0] = mg.complex(1.0, mg.tensor(1.0, requires_grad=True))
    assert z.tolist() == [0]


def test_the_gradient_is_the_pair_of_the_gradients_for_the_parts():
    assert mg.grad(lambda z: 2 * z.real + 3 * z.imag)(mg.asarray(1j)).item() == 2 + 3j


def test_a_compiled_function_takes_and_returns_complex_values_with_one_trace():
    need_a_compiler()
    weights = mg.asarray([1j, 2])
    function = mg.jit(lambda z, state: {"out": z * weights + state["bias"]})
    for i in range(6):
        assert function(mg.asarray([i, 1j * i]), {"bias": mg.asarray(1j)})["out"].tolist() == [1j * i + 1j, 2j * i + 1j]
    weights[0] = 0
    assert function(mg.asarray([1, 1j]), {"bias": mg.asarray(0j)})["out"].tolist() == [0, 2j]
    assert python_runs(function) == 1


def test_python_may_make_a_float_or_an_array_argument_complex_without_a_new_trace():
    need_a_compiler()
    k = np.arange(3.0)

    def evolve(x, t, array):
        return mg.exp(-1j * t * x) * np.exp(1j * t * k) + mg.fft.fft(array * 1j).real.astype("float32")

    x, compiled = mg.arange(3.0), mg.jit(evolve)
    for t in (0.1, 0.2, 0.3):
        got = compiled(x, t, k + t)
        assert got.dtype == "complex64"
        np.testing.assert_allclose(got.numpy(), np.fft.fft((k + t) * 1j).real + 1, atol=1e-6)
    assert python_runs(compiled) == 1


def test_a_complex_number_or_array_as_an_argument_is_never_stale():
    function, array = mg.jit(lambda x, factor: x * factor), np.array([1j])
    assert [function(mg.ones(1), factor).item() for factor in (1j, 2j, array, array)] == [1j, 2j, 1j, 1j]
    array[0] = 5j
    assert function(mg.ones(1), array).item() == 5j


def test_a_branch_returns_complex_values(run):
    choose = run(lambda z: mg.cond(z.real > 0, lambda: z * 1j, z.conj))
    assert [choose(mg.asarray(z)).item() for z in (1 + 2j, -1 + 2j)] == [-2 + 1j, -1 - 2j]


def test_two_real_parameters_learn_a_complex_weight(run):
    model = nn.ParameterDict({"real": nn.Parameter(mg.zeros(())), "imag": nn.Parameter(mg.zeros(()))})
    opt = optim.SGDConfig().init()

    @run
    def step(z):
        error = mg.complex(model["real"], model["imag"]) * z - (2 - 1j) * z
        opt.step(0.25, model, (abs(error) ** 2).mean().backward())

    for _ in range(30):
        step(mg.asarray([1, 1j]))
    assert (model["real"].item(), model["imag"].item()) == pytest.approx((2, -1))


def test_assert_close_compares_both_parts():
    z = mg.asarray([1 + 2j])
    mg.testing.assert_close(z, np.array([1 + 2.000001j]))
    with pytest.raises(AssertionError, match=r"\(1\+2j\), but \(1\+3j\) was expected"):
        mg.testing.assert_close(z, z + 1j)


def test_complex_arithmetic_is_exported_as_real_ops(tmp_path):
    mg.export(lambda x: abs(mg.exp(1j * x) / (x + 2j)), (mg.ones(3),), tmp_path / "net.c")
    assert "hypot" in (tmp_path / "net.c").read_text(encoding="utf-8")

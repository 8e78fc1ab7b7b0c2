"""The sweep in `benchmarks/sweep/` times everything, and its contenders do the same work."""

import inspect
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from benchmarks.sweep import in_minigrad, layers, ops, programs
from benchmarks.sweep.cases import SIZES
from benchmarks.sweep.measure import CASES, CONTENDERS, summary, with_minigrad
from minigrad import nn
from minigrad.core import Interpreter
from tests.helpers import peer
from tests.op_table import ROWS

# The public names that have no case, by the reason. A name for the same object as a timed one needs no entry.
NOT_TIMED = {
    "they compute nothing on tensors": """broadcast_shapes can_cast definitions_only detect_anomaly devices diagnose
        draw enable_grad export finfo from_dlpack iinfo isdtype jit load_checkpoint no_grad read_weights result_type
        save_checkpoint seed summary custom_op functional_call nan_on_failure get_default_dtype
        set_default_dtype""",
    "they make a view or a plain copy": """array asarray atleast_1d atleast_2d atleast_3d broadcast_arrays conj
        expand_dims imag matrix_transpose moveaxis positive ravel real squeeze swapaxes tensor Flatten Identity
        Unflatten""",
    "they are like zeros_like": "empty empty_like eye fftfreq full full_like linspace ones ones_like rfftfreq zeros",
    "they call a timed function": """allclose array_split column_stack cumulative_prod cumulative_sum hstack unique_all
        unique_counts unique_inverse unique_values unstack value_and_grad vstack cross diagonal matmul outer tensordot
        trace vecdot BCELoss BCEWithLogitsLoss Upsample Independent""",
    "they hold other layers or their weights": """Ensemble Module ModuleDict ModuleList Parameter ParameterDict
        ParameterList Sequential Transformer TransformerDecoder TransformerEncoder""",
}
# The ops that no case applies in so many words, by the reason.
NOT_APPLIED = {
    "they need a second device": {"transfer"},
    "eager mode applies them only to reach a kernel": {"fused", "recurrence", "two_norm"},
}


class Spy:
    """Stands for a library, and notes each object that is taken from it."""

    def __init__(self, library, taken):
        self.library, self.taken = library, taken

    def __getattr__(self, name):
        found = getattr(self.library, name)
        self.taken.add(id(found))
        return Spy(found, self.taken) if isinstance(found, (ModuleType, SimpleNamespace)) else found


class OpNames(Interpreter):
    def __init__(self):
        self.names = set()

    def apply(self, primitive, inputs, attrs):
        self.names.add(primitive.name)
        return super().apply(primitive, inputs, attrs)


@pytest.fixture(scope="module")
def used():
    """Run every case. Return the ids of the public objects that they take, and the names of the ops that they apply."""
    taken, applied = set(), OpNames()
    for case in CASES.values():
        if case.layer:
            taken.add(id(type(case.layer(nn, SIZES["small"]))))
        with applied:
            with_minigrad(case, SIZES["small"], "float32", lib=Spy(in_minigrad, taken))()
    return taken, applied.names


def test_the_cases_have_different_names():
    assert len(CASES) == len(ops.CASES) + len(layers.CASES) + len(programs.CASES)


def test_every_public_function_layer_and_distribution_is_timed(used):
    taken, _ = used
    excused = {name for names in NOT_TIMED.values() for name in names.split()}
    # A layer such as `BatchNorm2d` or `MSELoss` only calls the function of its name.
    functions = {name.replace("_", "") for name in nn.functional.__all__}
    excused |= {name for name in nn.__all__ if functions & {name.lower(), name.lower()[:-2], name.lower()[:-4]}}
    untimed = []
    for space in (mg, mg.fft, mg.linalg, mg.random, mg.distributions, nn.functional, nn):
        for name in set(space.__all__) - excused:
            found = getattr(space, name)
            is_op = inspect.isroutine(found) or (inspect.isclass(found) and space is not mg)
            if is_op and id(found) not in taken:
                untimed.append(f"{space.__name__}.{name}")
    assert sorted(untimed) == [], "Add a case to benchmarks/sweep/, or a reason to NOT_TIMED."


def test_every_op_in_the_table_of_ops_is_timed(used):
    _, applied = used
    assert {row.primitive for row in ROWS} - applied - set().union(*NOT_APPLIED.values()) == set()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # PyTorch's own `jvp` still uses it
@pytest.mark.parametrize(("contender", "library", "every"), [("torch", "torch", 1), ("jax-jit", "jax", 7)])
def test_a_peer_gets_the_same_numbers(contender, library, every, request):
    """JAX compiles each case, so it gets only a sample. The sweep itself compares them all."""
    module = peer(library)
    if library == "jax":  # the sweep turns this on for the whole process
        request.addfinalizer(lambda: module.config.update("jax_enable_x64", False))
    for case in [case for case in CASES.values() if not case.is_random][::every]:
        theirs = CONTENDERS[contender](case, SIZES["small"], "float64")
        if theirs:
            ours = with_minigrad(case, SIZES["small"], "float64")
            np.testing.assert_allclose(summary(ours), summary(theirs), 1e-5, 1e-5, err_msg=case.name)

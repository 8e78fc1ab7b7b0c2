"""Every way to make a tensor, crossed with every way to use one in compiled code. NumPy gives the expected values."""

import copy
import io
import json
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.exporters.programs import exported
from tests.helpers import assert_close

VALUES = np.array([[1.0, 2.0, 3.0], [4.0, 0.0, 6.0]])  # small whole numbers, which every dtype holds exactly
STORED = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?", "U8": "u1", "I8": "i1"}
STORED |= {f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (16, 32, 64)}


def from_a_file(kind):
    """A tensor from a safetensors file. Three bytes come before it, so that it does not lie aligned."""
    array = VALUES.astype("<f4").view("<u2")[:, 1::2] if kind == "BF16" else VALUES.astype(STORED[kind])
    table = {
        "first": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "x": {"dtype": kind, "shape": [2, 3], "data_offsets": [3, 3 + array.nbytes]},
    }
    header = json.dumps(table).encode()
    return mg.read_weights(io.BytesIO(len(header).to_bytes(8, "little") + header + b"abc" + array.tobytes()))["x"]


def from_saved_weights():
    nn.ParameterDict({"x": nn.Parameter(VALUES)}).save_weights(file := io.BytesIO())
    return mg.read_weights(io.BytesIO(file.getvalue()))["x"]


def inside(owner_dtype, offset, dtype="float32"):
    """The values, `offset` bytes into an array of another dtype."""
    owner = np.full(32, 77, owner_dtype).repeat(4)
    view = owner.view("u1")[offset : offset + 6 * np.dtype(dtype).itemsize].view(dtype).reshape(2, 3)
    view[...] = VALUES
    return view


def field_of_records():
    records = np.zeros((2, 3), [("flag", "u1"), ("value", "f4")])
    records["value"] = VALUES
    return records["value"]


def spread_out():
    wide = np.full((5, 8), 77.0)
    wide[3::-2, 1:7:2] = VALUES
    return wide[3::-2, 1:7:2]


ARRAYS = {
    "plain": lambda: VALUES.copy(),
    "Fortran order": lambda: np.asfortranarray(VALUES),
    "strides and an offset": spread_out,
    "inside bytes": lambda: inside("uint8", 8),
    "inside doubles": lambda: inside("float64", 4),
    "inside integers of the same width": lambda: inside("int32", 12),
    "doubles inside floats": lambda: inside("float32", 16, "float64"),
    "not aligned": lambda: inside("uint8", 3),
    "a field of records": field_of_records,
    "big-endian": lambda: VALUES.astype(">f4"),
    "in a bytearray": lambda: np.frombuffer(bytearray(b"12345678" + VALUES.tobytes()), offset=8).reshape(2, 3),
    "in bytes": lambda: np.frombuffer(VALUES.tobytes()).reshape(2, 3),
}
NOT_FOR_DLPACK = {"a field of records", "big-endian", "in bytes"}  # NumPy does not hand these out


def out_of_band(x):
    buffers = []
    data = pickle.dumps(x, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytearray(buffer.raw()) for buffer in buffers])


def filled(x):
    x[...] = VALUES
    return x


SOURCES = {
    "a list": lambda: mg.tensor(VALUES.tolist()),
    "zeros": lambda: filled(mg.zeros((2, 3))),
    "ones": lambda: filled(mg.ones((3, 2)).T),
    "empty": lambda: filled(mg.empty((2, 3))),
    "full": lambda: filled(mg.full((4, 3), 7.0)[1:3]),
    "arange": lambda: filled(mg.arange(12).reshape(2, 6)[:, ::-2]),
    "linspace": lambda: filled(mg.linspace(0, 1, 6).reshape(2, 3)),
    "eye": lambda: filled(mg.eye(3)[1:]),
    "a draw": lambda: filled(mg.random.normal((2, 3))),
    "a compiled result": lambda: mg.jit(lambda x: (x + 0, x.T * 1))(mg.tensor(VALUES))[1].T,
    "a gradient": lambda: mg.grad(lambda x: (x * VALUES).sum())(mg.zeros((2, 3))),
    "a deep copy of a view": lambda: copy.deepcopy(filled(mg.zeros((3, 4)).T[::2])),
    "a pickled view": lambda: pickle.loads(pickle.dumps(filled(mg.zeros((3, 4)).T[::2]))),
    "a pickle of protocol 5": lambda: pickle.loads(pickle.dumps(mg.tensor(VALUES), 5)),
    "a pickle out of band": lambda: out_of_band(mg.tensor(VALUES)),
    "saved weights": from_saved_weights,
}
SOURCES |= {f"a file of {kind}": lambda kind=kind: from_a_file(kind) for kind in [*STORED, "BF16"]}
for make in (mg.tensor, mg.asarray, mg.from_dlpack):
    names = [name for name in ARRAYS if not (make is mg.from_dlpack and name in NOT_FOR_DLPACK)]
    SOURCES |= {f"{make.__name__}: {name}": lambda make=make, name=name: make(ARRAYS[name]()) for name in names}


@pytest.fixture
def tensors():
    return {name: make() for name, make in SOURCES.items()}


def held_by(x):
    return VALUES.astype(x.dtype).astype("float64")


def formula(x):
    """It reads its input whole, through a view, and in a product."""
    x, view = x.astype("float64"), x[::-1, 1:].astype("float64")
    return x @ x.T + view


def assert_all(found, tensors, expected):
    assert found.keys() == tensors.keys()
    assert [name for name, x in tensors.items() if not np.allclose(found[name], expected(held_by(x)))] == []


def test_as_an_argument(tensors):
    compiled = mg.jit(lambda tensors: mg.tree.map(formula, tensors))
    for _ in range(5):
        assert_all(compiled(tensors), tensors, formula)


def test_an_array_as_an_argument():
    compiled = mg.jit(lambda x: formula(mg.asarray(x)))
    for make in [*ARRAYS.values()] * 4:
        assert_close(compiled(make()), formula(VALUES))


def test_closed_over(tensors):
    compiled = mg.jit(lambda scale: mg.tree.map(lambda x: formula(x) * scale, tensors))
    for scale in range(1, 6):
        assert_all(compiled(mg.tensor(scale)), tensors, lambda x, scale=scale: formula(x) * scale)
    for x in tensors.values():
        x[0, 1] = 0
    assert_all(compiled(mg.tensor(1)), tensors, lambda x: formula(x * [[1, 0, 1], [1, 1, 1]]))


def test_as_the_rows_of_a_scan(tensors, run):
    def squares(x):
        def body(total, row):
            return 2 * total + row.astype("float64") * x[0].astype("float64"), None

        return mg.scan(body, mg.zeros(3, "float64"), x)[0]

    assert_all(run(lambda: mg.tree.map(squares, tensors))(), tensors, lambda x: (2 * x[0] + x[1]) * x[0])


def test_as_the_rows_of_for_each(tensors):
    step = mg.jit(lambda *rows: {name: row.astype("float64") * 2 for name, row in zip(SOURCES, rows)})
    loader = mg.data.DataLoader(*tensors.values(), batch_size=1)
    for _ in range(4):
        assert_all({name: x[:, 0] for name, x in step.for_each(loader).items()}, tensors, lambda x: 2 * x)


def test_as_a_parameter(tensors, run):
    tensors = {name: x for name, x in tensors.items() if x.dtype.kind == "f"}
    model, opt = nn.ParameterList([nn.Parameter(x) for x in tensors.values()]), optim.SGDConfig().init()
    step = run(lambda: opt.step(0.25, model, sum((p * p).sum() for p in model).backward()))
    for _ in range(5):
        step()
    assert_all({name: p.detach() for name, p in zip(tensors, model)}, tensors, lambda x: x / 32)


@pytest.mark.parametrize("is_argument", [True, False])
def test_written_in_place(tensors, is_argument, run):
    def rotate(given):
        for x in (given or tensors).values():
            x[...] = mg.roll(x, 1, 1)

    rotate = run(rotate)
    for _ in range(5):
        rotate(tensors if is_argument else None)
    assert_all(tensors, tensors, lambda x: np.roll(x, 5, 1))


def test_exported_as_c(tensors, tmp_path):
    program = exported(lambda scale: [formula(x) * scale for x in tensors.values()], (mg.tensor(1.0),), tmp_path)
    assert_all(dict(zip(tensors, program(3.0))), tensors, lambda x: 3 * formula(x))

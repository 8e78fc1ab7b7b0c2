"""Files of weights: exchanging them with PyTorch, sharded models, file objects, and the files that are refused."""

import io
import json
import os
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_same, peer


def build(nn):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def test_pytorch_reads_our_file(tmp_path):
    torch, ours = peer("torch"), build(nn)
    from safetensors.torch import load_file

    ours.save_weights(tmp_path / "w")
    theirs = build(torch.nn)
    theirs.load_state_dict(load_file(tmp_path / "w"))
    for path, value in theirs.state_dict().items():
        assert_same(ours.state_dict()[path], value)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_we_read_pytorchs_file_which_stores_a_tied_weight_once(tmp_path, dtype):
    torch, ours = peer("torch"), build(nn)
    from safetensors.torch import save_model

    theirs = build(torch.nn).to(getattr(torch, dtype))
    save_model(theirs, tmp_path / "w")
    assert ours.load_weights(tmp_path / "w") == ([], [])
    for path, value in theirs.state_dict().items():
        assert_same(ours.state_dict()[path], value.float())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_refused_with_the_way_to_convert_it(tmp_path, zipped):
    torch = peer("torch")
    torch.save(build(torch.nn).state_dict(), tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    for load in (build(nn).load_weights, mg.load_checkpoint):
        with pytest.raises(mg.CheckpointError, match="w.pt.*pickle.*save_file"):
            load(tmp_path / "w.pt")


def test_odd_tensors_survive(tmp_path):
    def make(scale):
        model = nn.Module()
        for i, array in enumerate([np.float64(2), np.ones((0, 3)), np.uint8([1, 2]), np.arange(6).reshape(2, 3).T]):
            model.register_buffer(f"é {i}", array * scale)
        model.register_buffer("flags", [bool(scale), False])
        return model

    make(1).save_weights(tmp_path / "w")
    loaded = make(0)
    loaded.load_weights(tmp_path / "w")
    for path, value in make(1).state_dict().items():
        assert_same(loaded.state_dict()[path], value)
        assert_same(load_file(tmp_path / "w")[path], value)


def test_weights_load_from_a_checkpoint_and_into_another_dtype(tmp_path):
    model, wide = build(nn), build(nn).astype("float64")
    mg.save_checkpoint(tmp_path / "run", model=model)
    wide.load_weights(tmp_path / "run")
    assert_same(wide[0].weight, model[0].weight.astype("float64"))


def test_every_mismatch_is_listed_and_nothing_changes(tmp_path):
    model = build(nn)
    before = model[0].weight.numpy()
    save_file({"0.weight": np.ones((3, 3)), "2.weight": np.zeros((3, 3)), "0.bias": np.ones(4)}, tmp_path / "w")
    with pytest.raises(mg.CheckpointError, match=r"(?s)'2.bias' is missing.*'0.bias' has shape \(4,\).*tied"):
        model.load_weights(tmp_path / "w")
    assert_same(model[0].weight, before)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"w":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}', "truncated"),
        (b'{"w":{"dtype":"F8_E4M3","shape":[0],"data_offsets":[0,0]}}', "F8_E4M3"),
        (b'{"w":' + b"[" * 100_000, "header cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "w").write_bytes(len(content).to_bytes(8, "little") * content.startswith(b"{") + content)
    with pytest.raises(mg.CheckpointError, match=message):
        build(nn).load_weights(tmp_path / "w")


def test_a_count_stored_with_one_axis_loads(tmp_path):
    norm = nn.BatchNorm1d(1)
    state = {name: x.numpy() for name, x in norm.state_dict().items()}
    save_file(state | {"num_batches_tracked": np.array([7])}, tmp_path / "w")
    norm.load_weights(tmp_path / "w")
    assert_same(norm.num_batches_tracked, np.int64(7))
    with pytest.raises(mg.ShapeError, match=r"has shape \(2,\)"):
        norm.load_state_dict(state | {"num_batches_tracked": np.array([7, 8])})


@pytest.fixture
def sharded(tmp_path):
    state = {name: x.numpy() for name, x in nn.Linear(2, 3).state_dict().items()}
    for name, value in state.items():
        save_file({name: value}, tmp_path / f"{name}.safetensors")
    return state, tmp_path / "model.safetensors.index.json", {name: f"{name}.safetensors" for name in state}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sharded_model_loads_from_its_index(sharded, encoding):
    state, index, places = sharded
    index.write_text("\n" + json.dumps({"metadata": {"total_size": 36}, "weight_map": places}, indent=2), encoding)
    model = nn.Linear(2, 3)
    assert model.load_weights(index) == ([], [])
    mg.tree.map(assert_same, dict(model.state_dict()), state)
    with pytest.raises(mg.CheckpointError, match="load_weights"):
        mg.load_checkpoint(index)


def test_a_model_loads_from_its_folder(sharded):
    state, index, places = sharded
    model = nn.Linear(2, 3)
    with pytest.raises(IsADirectoryError, match="no model.safetensors or model.safetensors.index.json"):
        model.load_weights(index.parent)
    index.write_text(json.dumps({"weight_map": places}))
    model.load_weights(index.parent)
    mg.tree.map(assert_same, dict(model.state_dict()), state)


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        ('"absent.safetensors"', "'absent.safetensors' is missing"),
        ('"weight.safetensors"', "places 'bias' in 'weight.safetensors'"),
        ('"../bias.safetensors"', "outside its folder"),
        ('"/bias.safetensors"', "outside its folder"),
        ('"model.safetensors.index.json"', "it is JSON"),
        ("3", "no weight_map"),
        ("", "nor valid JSON"),
    ],
)
def test_a_bad_index_changes_nothing(sharded, bias, message):
    index, model = sharded[1], nn.Linear(2, 3)
    before = model.weight.numpy()
    index.write_text(f'{{"weight_map": {{"weight": "weight.safetensors", "bias": {bias}}}}}')
    with pytest.raises(mg.CheckpointError, match=message):
        model.load_weights(index)
    assert_same(model.weight, before)


def test_saving_keeps_links_and_permissions_and_names_a_missing_folder(tmp_path):
    (tmp_path / "real").touch()
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    build(nn).save_weights(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert stat.S_IMODE(os.stat(tmp_path / "real").st_mode) == 0o640
    with pytest.raises(FileNotFoundError, match="no folder"):
        build(nn).save_weights(tmp_path / "nowhere" / "w")


class Pipe(io.RawIOBase):
    """A stream that cannot seek, and gives only a few bytes at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:7])


def test_file_objects_and_plain_dicts(tmp_path):
    model, other, file = nn.BatchNorm1d(3), nn.BatchNorm1d(3), io.BytesIO()
    model.weight.assign([1, 2, 3])
    model.save_weights(file), mg.save_checkpoint(run := io.BytesIO(), model=model, extra=7)
    with pytest.raises(mg.CheckpointError, match=r"this BytesIO.*empty.*seek\(0\)"):
        other.load_weights(file)
    with pytest.raises(mg.CheckpointError, match="checksum"):
        other.load_weights(io.BytesIO(file.getvalue()[:-1] + b"\1"))
    (tmp_path / "w").write_bytes(file.getvalue())
    for source in (tmp_path / "w", Pipe(file.getvalue()), Pipe(run.getvalue())):
        weights = mg.read_weights(source)
        assert type(weights) is dict and weights.keys() == model.state_dict().keys()
        assert weights["weight"].assign(weights["weight"] * 2).tolist() == [2, 4, 6]
    with open(tmp_path / "w", "rb") as opened:
        other.load_weights(opened)
        assert other.weight.tolist() == [1, 2, 3] and not opened.closed
    assert mg.load_checkpoint(Pipe(run.getvalue()), model=other) == 7
    for wrong, cure in ((io.StringIO(), "'rb' or 'wb'"), (file.getvalue(), "io.BytesIO"), (None, "path")):
        for use in (model.save_weights, model.load_weights):
            with pytest.raises(TypeError, match=cure):
                use(wrong)

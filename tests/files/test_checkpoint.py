"""Checkpoints resume a run bit for bit, survive a crash while saving, and refuse a damaged or mismatched file."""

import copy
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import minigrad as mg
from minigrad import nn, optim
from minigrad.files import tensor_files
from tests.files.resumable import train
from tests.helpers import ROOT, RULES, assert_close, assert_same, leaf, python


def assert_same_weights(model, expected):
    for path, value in model.state_dict().items():
        assert_same(value, expected[path])


def take_step(model, opt):
    opt.step(0.1, model, (model(np.ones(2)) ** 2).sum().backward())


@pytest.fixture
def saved(tmp_path):
    model, opt = nn.Linear(2, 2), optim.AdamConfig().init()
    take_step(model, opt)
    loader = mg.data.DataLoader(np.arange(4), batch_size=2)
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt, loader=loader, extra={"epoch": 3})
    return tmp_path / "run"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_every_rule_resumes_bit_for_bit_in_a_new_process(tmp_path, compiled):
    unbroken = {
        rule: train(rule, compiled, seed=1, save_to=tmp_path / rule.__name__, save_at=10).state_dict() for rule in RULES
    }
    python("-W", "error", "-m", "tests.files.resumable", tmp_path, compiled)
    for rule, expected in unbroken.items():
        for path, value in load_file(tmp_path / f"{rule.__name__}.final").items():
            assert_same(value, expected[path])


@pytest.mark.parametrize("step", [1, 4, 8, 12, 13, 16])
def test_any_step_will_do_even_an_epochs_last(tmp_path, step):
    expected = train(optim.AdamConfig, False, seed=1, save_to=tmp_path / "run", save_at=step).state_dict()
    assert_same_weights(train(optim.AdamConfig, False, seed=2, resume_from=tmp_path / "run"), expected)


def test_loading_between_steps_takes_effect_even_back_to_no_state(run, tmp_path):
    model, opt = nn.Linear(2, 2), optim.AdamConfig().init()
    step, weights = run(lambda: take_step(model, opt)), []
    for number in range(3):
        mg.save_checkpoint(tmp_path / str(number), model=model, optimizer=opt)
        step()
        weights.append(model.state_dict())
    for number in (1, 0, 2):
        mg.load_checkpoint(tmp_path / str(number), model=model, optimizer=opt)
        step()
        assert_same_weights(model, weights[number])
        assert opt.step_count == number + 1


def test_state_is_matched_by_path_whatever_the_order_or_the_device(tmp_path):
    def make(names, device):
        model = nn.Module()
        tied = nn.Parameter([1.0, 2.0])
        for name in names:
            setattr(model, name, nn.Parameter([3.0, 4.0]) if name == "b" else tied)
        return model.to(device), optim.AdamConfig().init()

    def step(model, opt):
        opt.step(0.1, model, (model.a**3 * model.b).sum().backward())

    (model, opt), (other, other_opt) = make("abc", "cpu"), make("cba", "cpu:1")
    step(model, opt)
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    mg.load_checkpoint(tmp_path / "run", model=other, optimizer=other_opt)
    step(model, opt)
    step(other, other_opt)
    assert_same_weights(other, model.state_dict())


def test_one_state_loaded_into_two_optimizers_shares_no_memory():
    model, opt = nn.Linear(2, 2), optim.AdamConfig().init()
    take_step(model, opt)
    state, twins = opt.state_dict(model), [(copy.deepcopy(model), optim.AdamConfig().init()) for _ in range(2)]
    for _ in range(3):
        take_step(model, opt)
    for twin, twin_opt in twins:
        twin_opt.load_state_dict(twin, state)
    for twin, twin_opt in twins:
        for _ in range(3):
            take_step(twin, twin_opt)
        assert_same_weights(twin, model.state_dict())


def test_dicts_of_models_bound_optimizers_and_lbfgs(tmp_path):
    def make():
        nets = {"g": nn.Linear(2, 2), "d": [leaf([1, 2, 3])]}
        nets["average"] = optim.ExponentialMovingAverage(nets["g"]).model
        return nets, {"g": optim.Adam(nets["g"], 0.1), "d": optim.LBFGS(nets["d"], max_iter=2)}

    def step(nets, opts):
        opts["g"].step((nets["g"]([1, 2]) ** 2).sum().backward())
        opts["g"].lr *= 0.5
        opts["d"].step(lambda: (nets["d"][0] ** 4).sum())

    (nets, opts), (other, other_opts) = make(), make()
    step(nets, opts)
    mg.save_checkpoint(tmp_path / "gan", model=nets, optimizer=opts)
    alone = nn.Linear(2, 2)
    mg.load_checkpoint(tmp_path / "gan", model={"g": alone})
    assert_same_weights(alone, nets["g"].state_dict())
    mg.load_checkpoint(tmp_path / "gan", model=other, optimizer=other_opts)
    step(nets, opts)
    step(other, other_opts)
    assert_same(other["d"][0], nets["d"][0])
    for key in ("g", "average"):
        assert_same_weights(other[key], nets[key].state_dict())


def test_a_schedule_inside_a_function_is_saved_by_name(tmp_path):
    first, second = (optim.schedules.reduce_on_plateau(1.0, patience=1) for _ in range(2))
    first.step(1), first.step(np.nan)
    mg.save_checkpoint(tmp_path / "run", schedule=first)
    mg.load_checkpoint(tmp_path / "run", schedule=second)
    assert (second.lr, second.step(1)) == (1, 0.1)


def test_extra_and_the_random_state(tmp_path):
    extra = {"best": np.inf, "note": 'é"\n"minigrad.sha256":"' + "0" * 64 + '"', "steps": [np.int64(3), None]}
    mg.save_checkpoint(tmp_path / "run", extra=extra)
    first = mg.random.uniform(2).tolist()
    assert mg.load_checkpoint(tmp_path / "run", random_state=False) == extra
    assert mg.random.uniform(2).tolist() != first
    mg.load_checkpoint(tmp_path / "run")
    assert mg.random.uniform(2).tolist() == first
    for bad, message in [({"loss": mg.ones(1)}, r"extra\['loss'\].*\.item\(\)"), ({1: 2}, "strings")]:
        with pytest.raises(TypeError, match=message):
            mg.save_checkpoint(tmp_path / "run", extra=bad)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(3, 2)}, r"(?s)'weight' has shape \(2, 2\).*'weight/m'"),
        ({"model": nn.Linear(2, 2, dtype="float64")}, "saved as float32"),
        ({"optimizer": optim.SGDConfig().init()}, "AdamConfig, but its config is SGDConfig"),
        ({"optimizer": optim.AdamConfig(amsgrad=True).init()}, "'weight/v_max' is missing"),
        ({"loader": mg.data.DataLoader(np.arange(4), batch_size=3)}, "batch_size=2"),
        ({"loader": {"train": mg.data.DataLoader(np.arange(4), batch_size=2)}}, "without the loader 'train'"),
        ({"schedule": optim.schedules.reduce_on_plateau(1)}, "without a schedule"),
    ],
)
def test_a_mismatch_says_what_and_changes_nothing(saved, change, message):
    given = {"model": nn.Linear(2, 2), "optimizer": optim.AdamConfig().init(), **change}
    before, draw = given["model"].state_dict(), (mg.seed(5), mg.random.uniform(1), mg.seed(5))[1]
    with pytest.raises(mg.CheckpointError, match=message):
        mg.load_checkpoint(saved, **given)
    assert_same_weights(given["model"], before)
    assert given["optimizer"].state_dict(given["model"]) == {"version": 1, "step": 0, "parameters": {}, "schedule": []}
    assert_same(mg.random.uniform(1), draw)


@pytest.mark.slow
def test_any_changed_byte_and_any_truncation_is_noticed(saved):
    content = saved.read_bytes()
    damaged = [
        content[:i] + bytes([content[i] ^ flip]) + content[i + 1 :]
        for i in range(len(content))
        for flip in (1, 0x29, 0x80)
    ]
    for bad in [*damaged, *(content[:length] for length in range(len(content))), content + b"\0"]:
        saved.write_bytes(bad)
        with pytest.raises(mg.CheckpointError, match="damaged|truncated|dtype|version"):
            mg.load_checkpoint(saved)


def test_a_newer_version_and_a_weights_file_are_explained(saved):
    with safe_open(saved, "np") as file:
        metadata = file.metadata()
    assert json.loads(metadata["minigrad.state"])["extra"] == {"epoch": 3}
    save_file(load_file(saved), saved, metadata | {"minigrad.version": "2"})
    with pytest.raises(mg.CheckpointError, match="version 2.*Upgrade"):
        mg.load_checkpoint(saved)
    nn.Linear(1, 1).save_weights(saved)
    with pytest.raises(mg.CheckpointError, match="load_weights"):
        mg.load_checkpoint(saved)


SAVER = """
import itertools, sys, minigrad as mg
weights = [mg.zeros(500_000)]
for count in itertools.count():
    mg.save_checkpoint(sys.argv[1], model=[weights[0].assign(count)], extra=count)
    if not count:
        print(flush=True)
"""


@pytest.mark.slow
def test_a_killed_save_always_leaves_a_whole_checkpoint(tmp_path):
    for delay in np.linspace(0, 0.03, 20):
        with subprocess.Popen(
            [sys.executable, "-c", SAVER, tmp_path / "run"], stdout=subprocess.PIPE, cwd=ROOT
        ) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        weights = [mg.ones(500_000)]
        count = mg.load_checkpoint(tmp_path / "run", model=weights)
        assert (weights[0] == count).all()

    for draft in tmp_path.iterdir():
        os.utime(draft, (0, 0))
    mg.save_checkpoint(tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]


def test_a_save_that_runs_out_of_room_keeps_the_earlier_file(saved):
    program = """
import resource, sys, minigrad as mg
model = [mg.zeros(100_000)]
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    mg.save_checkpoint(sys.argv[1], model=model)
except OSError as error:
    print(error)
"""
    assert "earlier file is unchanged" in python("-c", program, saved).stdout
    assert mg.load_checkpoint(saved) == {"epoch": 3}
    assert os.listdir(saved.parent) == ["run"]


def test_version_1_still_opens():
    """The files hold a weight that took one SGD step from 1, with gradient 2, rate 0.1 and momentum 0.9."""
    model, opt = nn.Linear(1, 1, bias=False), optim.SGDConfig(momentum=0.9).init()
    loader, plateau = (
        mg.data.DataLoader(np.arange(6), batch_size=2, shuffle=True),
        optim.schedules.reduce_on_plateau(1.0, patience=0),
    )
    model.load_weights(ROOT / "tests/formats/weights-v1.safetensors")
    assert_close(model.weight, [[0.8]], 1e-7)
    model.weight.assign(0)
    extra = mg.load_checkpoint(
        ROOT / "tests/formats/checkpoint-v1.safetensors", model=model, optimizer=opt, loader=loader
    )
    assert mg.random.uniform(2).tolist() == extra["next_draws"]
    assert [x.tolist() for (x,) in loader] == extra["remaining_batches"]
    opt.step(plateau, model, (2 * model.weight).backward())  # two equal reports have cut the rate to 0.1
    assert_close(model.weight, [[0.8 - 0.1 * 3.8]], 1e-6)


def spoilt(value):
    """Copies of JSON data, each with one part missing or of another kind."""
    yield from (junk for junk in (None, "a", -1, 1e300, [[]], {}, {"$tensor": "absent"}) if junk != value)
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        without = copy.copy(value)
        del without[key]
        yield without
        for part in spoilt(value[key]):
            (changed := copy.copy(value))[key] = part
            yield changed


def test_a_file_that_holds_its_checksum_but_no_whole_state_is_a_checkpoint_error(tmp_path, monkeypatch):
    plateau, models = optim.schedules.reduce_on_plateau(0.1), {"a": [leaf([1.0])], "b": [leaf([1.0, 2.0])]}
    opts = {"a": optim.SGD(models["a"], 0.1, 0.9), "b": optim.LBFGS(models["b"], max_iter=1)}
    opts["a"].step(models["a"][0].sum().backward())
    opts["b"].step(lambda: (models["b"][0] ** 4).sum())
    plateau.step(1)
    next(iter(loader := mg.data.DataLoader([1, 2], batch_size=1, sampler=[1, 0])))
    (accumulator := optim.GradientsAccumulator()).accumulate(models, models["a"][0].sum().backward(), weight=2)
    parts = {"model": models, "optimizer": opts, "loader": loader, "schedule": plateau, "accumulator": accumulator}
    mg.save_checkpoint(tmp_path / "run", **parts)
    _, tensors, metadata = tensor_files.read(tmp_path / "run")
    whole = {"minigrad.state": metadata["minigrad.state"]}

    for its_tensors, its_metadata in [
        *((tensors, {"minigrad.state": text}) for text in ("{}", "[]", "{", "[" * 100_000)),
        (tensors, {}),
        ({name: x for name, x in tensors.items() if name != "random"}, whole),
        (tensors | {"random": mg.ones(2)}, whole),
    ]:
        tensor_files.write(tmp_path / "odd", "checkpoint", its_tensors, its_metadata)
        with pytest.raises(mg.CheckpointError, match="odd.*not a whole checkpoint"):
            mg.load_checkpoint(tmp_path / "odd")

    refused = 0
    monkeypatch.setattr(tensor_files, "read", lambda path: ("checkpoint", tensors, metadata))
    for state in spoilt(json.loads(whole["minigrad.state"])):
        metadata["minigrad.state"] = json.dumps(state)
        try:
            mg.load_checkpoint("run", **parts)
        except mg.CheckpointError:
            refused += 1
    assert refused > 300  # the others are valid, such as another `extra`

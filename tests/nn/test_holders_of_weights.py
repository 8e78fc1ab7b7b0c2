"""Parameter containers and normalised weights work in copies, ensembles, summaries and higher derivatives."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from minigrad.nn.utils import spectral_norm, weight_norm
from tests.helpers import assert_close, assert_same


class Mixed(nn.Module):
    """A model that passes images through most kinds of layer, with normalised weights and parameter containers."""

    def __init__(self):
        self.images = nn.Sequential(
            spectral_norm(nn.Conv2d(1, 4, 1, bias=False)),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.PReLU(4),
            nn.PixelShuffle(2),
            nn.Upsample(5, mode="bilinear"),
            nn.AdaptiveMaxPool2d(2),
        )
        self.where = nn.ParameterDict({"grid": mg.random.uniform((2, 2, 2, 2), low=-1)})
        self.gains = nn.ParameterList([mg.random.normal(4), mg.random.normal(())])
        self.widen = weight_norm(nn.ConvTranspose1d(2, 3, 3), axis=None)
        self.reader = spectral_norm(weight_norm(nn.GRU(4, 4, batch_first=True), "weight_ih_l0"), "weight_hh_l0")
        self.add_module("body", nn.Transformer(4, 2, 1, 1, 4, 0.0, "gelu", batch_first=True))

    def forward(self, x, lengths=(3, 1)):
        x = self.widen(F.grid_sample(F.pad(self.images(x), (1, 0), "reflect"), self.where["grid"])[:, 0])
        return self.body(self.reader(x, lengths=lengths)[0], x * self.gains[0]) * self.gains[1]


IMAGES = np.random.default_rng(0).normal(size=(2, 1, 2, 3))


@pytest.mark.slow
def test_members_of_an_ensemble_train_as_they_would_alone(device):
    models = [Mixed().astype("float64").to(device) for _ in range(2)]
    ensemble = nn.Ensemble(models)
    for model in (ensemble, *models):
        for _ in range(2):
            optim.SGDConfig().init().step(0.1, model, model(IMAGES).sin().sum().backward())
    for i, model in enumerate(models):
        for path, expected in model.state_dict().items():
            assert_close(ensemble[i].state_dict()[path], expected, 1e-9)
        assert_close(ensemble.images[0].weight[i], model.images[0].weight, 1e-9)
        assert_close(ensemble.widen.weight[i], model.widen.weight, 1e-9)


def test_a_summary_lists_every_layer_and_changes_nothing():
    model = Mixed()
    before, summary = model.state_dict(), mg.summary(model, IMAGES)
    rows = {row.path: row[1:4] for row in summary.rows}
    assert rows["images.0"] == ("Conv2d(1, 4, (1, 1))", (2, 4, 2, 3), 4)
    assert rows["gains"][1:] == (None, 5) and rows["body.decoder.layers.0"][1] == (2, 3, 4)
    assert not any("not called" in row.notes for row in summary.rows)
    assert sum(row.parameters for row in summary.rows) == sum(param.size for param in model.parameters())
    for path, value in model.state_dict().items():
        assert_same(value, before[path])


@pytest.mark.slow
def test_second_derivatives():
    model = Mixed().astype("float64").eval()
    mg.testing.gradcheck(lambda x: model(x).sin().sum(), IMAGES[..., :2], order=2)
    for wrap in (weight_norm, spectral_norm):
        mg.testing.gradcheck(lambda layer: layer(IMAGES).sin(), wrap(nn.Linear(3, 2)).eval(), order=2)


def test_weight_norm_leaves_the_layer_as_it_was_and_its_weight_is_never_stale():
    layer = nn.Linear(3, 2)
    before = layer(IMAGES)
    assert weight_norm(layer) is layer and isinstance(layer, nn.Linear) and repr(layer) == "Linear(3, 2)"
    assert_close(layer(IMAGES), before, 1e-6)
    twin = copy.deepcopy(layer)
    twin.weight_g.assign([[2], [3]])
    assert_close(mg.linalg.norm(twin.weight, axis=1), [2, 3], 1e-6)
    assert_close(layer(IMAGES), before, 1e-6)
    assert not weight_norm(nn.Linear(3, 2).freeze()).weight_g.requires_grad


@pytest.mark.parametrize("wrap", [weight_norm, spectral_norm])
@pytest.mark.parametrize(
    "write", [nn.init.zeros_, nn.init.xavier_normal_, lambda w: w.__setitem__(0, 1), lambda w: w.T[0].assign(1)]
)
def test_a_write_to_a_computed_weight_is_refused_and_not_lost(wrap, write):
    layer = wrap(nn.Linear(3, 2))
    with mg.no_grad(), pytest.raises(RuntimeError, match=r"'Linear.weight' is computed from other parameters"):
        write(layer.weight)
    with pytest.raises(RuntimeError, match="computed from other parameters"):
        write(layer.freeze().weight)
    for duplicate in (layer.weight.copy(), layer.weight.detach(), copy.deepcopy(layer.weight)):
        assert not nn.init.zeros_(duplicate).any()


def test_spectral_norm_starts_with_a_largest_singular_value_of_one():
    layer = nn.Linear(3, 3)
    layer.weight.assign(np.diag([1, -4, 2]))
    assert_close(spectral_norm(layer).eval().weight, np.diag([0.25, -1, 0.5]), 1e-6)


def test_parameter_containers_act_as_a_list_and_a_dict():
    first = nn.Parameter(mg.ones(1))
    rows = nn.ParameterList([first, np.zeros(2)]).append(mg.ones(3))
    rows[1] = mg.ones(4)
    assert rows[0] is first and rows[1:][-1] is rows[2] and [len(row) for row in rows] == [1, 4, 3]
    named = nn.ParameterDict({"b": first, "a": mg.ones(2), "c": mg.ones(3)})
    del named["c"]
    assert named.b is named["b"] is first and list(named.state_dict()) == ["b", "a"] and "a" in named
    with pytest.raises(ValueError, match="order"):
        nn.Ensemble([named, nn.ParameterDict(sorted(named.items()))])


def test_pretrained_embeddings_are_a_copy_and_draw_no_numbers():
    table, expected = mg.ones((3, 2), "float64"), mg.random.normal()
    mg.seed(0)
    layer = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=0)
    table.assign(5)
    assert mg.random.normal() == expected and (layer.num_embeddings, layer.embedding_dim) == (3, 2)
    assert_same(layer([0, 1]), np.ones((2, 2)))
    assert layer([0, 1]).sum().backward()[layer.weight].tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: weight_norm(nn.Linear), TypeError, "takes a layer"),
        (lambda: weight_norm(nn.Sequential(nn.Linear(1, 1))), ValueError, "no parameter 'weight'"),
        (lambda: weight_norm(spectral_norm(nn.Linear(1, 1))), ValueError, "normalised already"),
        (lambda: weight_norm(nn.Linear(1, 1), dim=0), TypeError, "axis="),
        (lambda: spectral_norm(nn.Linear(1, 1), axis=2), IndexError, "axis 2"),
        (lambda: spectral_norm(nn.Linear(1, 1), n_power_iterations=0), ValueError, "at least 1"),
        (lambda: spectral_norm(nn.Ensemble([nn.Linear(1, 1)])), TypeError, "to the members"),
        (lambda: setattr(weight_norm(nn.Linear(1, 1)), "weight", mg.ones(1)), AttributeError, "computed"),
        (lambda: nn.ParameterList([nn.ReLU()]), TypeError, "must be a parameter"),
        (lambda: nn.ParameterDict({"keys": mg.ones(1)}), ValueError, "called 'keys'"),
        (lambda: nn.ParameterDict({"a.b": mg.ones(1)}), ValueError, "no dot"),
        (lambda: nn.ParameterList()[0], IndexError, "no parameter 0"),
        (lambda: nn.Linear(1, 1).add_module("weight", nn.ReLU()), ValueError, "free"),
        (lambda: nn.Module().add_module("a.b", nn.ReLU()), ValueError, "no dot"),
        (lambda: nn.Module().add_module(0, nn.ReLU()), TypeError, r"str\(0\)"),
        (lambda: nn.Module().add_module("act", F.relu), TypeError, "then a module"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize("wrap", [weight_norm, spectral_norm])
def test_a_normalised_weight_of_zeros_stays_zero_and_can_be_trained(wrap):
    layer, x = nn.Linear(3, 2), mg.random.normal((8, 3))
    layer.weight.assign(0)
    assert_same(wrap(layer).weight, mg.zeros((2, 3)))
    for _ in range(3):
        optim.SGDConfig().init().step(0.1, layer, (layer(x) - x[:, :2]).square().mean().backward())
    assert mg.isfinite(layer.weight).all() and layer.weight.any()

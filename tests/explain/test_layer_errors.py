"""Errors inside a model name the layer, what it got, and how to fix it."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


class Lambda(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, *layers):
        self.classifier = nn.Sequential(*layers)

    def forward(self, x):
        return self.classifier(x)

    def predict(self, x):
        return self.classifier(x).argmax(-1)


def test_a_shape_error_names_the_layer_once(run):
    model = Net(nn.Linear(784, 128))
    with pytest.raises(mg.ShapeError) as caught:
        run(lambda x: model(x))(np.ones((32, 28, 28), "float32"))
    message = str(caught.value)
    assert message.startswith("layer 'classifier.0' is Linear(784, 128), but its input has shape (32, 28, 28).")
    assert "must be 784" in message and "nn.Flatten()" in message
    assert message.count("Linear(") == 1


@pytest.mark.parametrize(
    ("layer", "shape", "fix"),
    [
        (lambda: nn.Linear(8, 2), (4, 6), "in_features=6"),
        (lambda: nn.Linear(8, 2), (4, 8, 5), r"moveaxis\(x, 1, -1\)"),
        (lambda: nn.Linear(8, 2), (4, 3, 5, 5), "Flatten.*in_features=75"),
        (lambda: nn.Linear(1, 2), (4,), r"x\[:, None\]"),
        (lambda: nn.Conv2d(3, 2, 3), (4, 5, 8, 8), "in_channels=5"),
        (lambda: nn.Conv2d(3, 2, 3), (4, 8, 8, 3), "moveaxis"),
        (lambda: nn.BatchNorm2d(3), (4, 5, 8, 8), "num_features=5"),
        (lambda: nn.BatchNorm2d(3), (4, 3), "BatchNorm1d for rows"),
        (lambda: nn.BatchNorm1d(3), (4, 7, 3), "moveaxis"),
        (lambda: nn.LayerNorm(3), (4, 7), r"normalized_shape=\(7,\)"),
        (lambda: nn.GRU(3, 2), (4, 2, 7), "input_size=7"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), (4, 2, 6), "embed_dim=6"),
    ],
)
def test_each_layer_suggests_a_fix(layer, shape, fix):
    with pytest.raises(mg.ShapeError, match=f"layer 'classifier.1.*{fix}"):
        Net(nn.ReLU(), layer())(mg.ones(shape))


def test_a_users_own_module_is_named(run):
    model = Net(Lambda(lambda x: x @ mg.ones((5, 2))))
    with pytest.raises(mg.ShapeError, match=r"layer 'classifier.0' is Lambda.*\(4, 3\).*inner sizes 3 and 5"):
        run(lambda x: model.predict(x))(mg.ones((4, 3)))


def test_a_dtype_error_gives_the_dtype(run):
    model = Net(nn.Embedding(5, 2))
    with pytest.raises(mg.DTypeError, match=r"'classifier.0' is Embedding.*dtype float32.*astype"):
        run(lambda x: model(x))(mg.ones(3))


def test_a_device_error_says_what_to_move(run):
    model = Net(nn.Linear(3, 3), nn.Linear(3, 3).to("cpu:1"))
    with pytest.raises(mg.DeviceError, match=r"'classifier.1'.*This layer is on 'cpu:1'.*model.to"):
        run(lambda x: model(x))(mg.ones((2, 3)))
    model.to("cpu:1")
    with pytest.raises(mg.DeviceError, match=r"'classifier.0'.*Move the input with .to\('cpu:1'\)"):
        run(lambda x: model(x))(mg.ones((2, 3)))


def test_a_plain_tensor_left_behind_is_named():
    layer = Lambda(lambda x: x + layer.offset)
    layer.offset = mg.ones(3)
    with pytest.raises(mg.DeviceError, match=r"'offset' is a plain tensor.*register_buffer"):
        Net(layer).to("cpu:1")(mg.ones(3, device="cpu:1"))


def test_a_recurrent_layers_tuple_is_explained():
    with pytest.raises(mg.ShapeError, match=r"'classifier.1'.*is a tuple.*unpack"):
        Net(nn.GRU(3, 4), nn.Linear(4, 2))(mg.ones((5, 2, 3)))


def test_other_errors_keep_their_message_and_gain_a_note():
    def unpack(x):
        _batch, _steps, _features = x.shape

    with pytest.raises(ValueError, match="^not enough values") as caught:
        Net(Lambda(unpack))(mg.ones((4, 3)))
    assert type(caught.value) is ValueError
    (note,) = caught.value.__notes__
    assert "'classifier.0'" in note and "(4, 3)" in note


def test_a_layer_made_on_the_spot_is_placed_in_its_maker():
    with pytest.raises(mg.ShapeError, match="layer 'classifier.0.<Linear>'"):
        Net(Lambda(lambda x: nn.Linear(2, 2)(x)))(mg.ones((4, 3)))


def test_a_broken_repr_does_not_hide_the_error():
    class Broken(nn.Linear):
        def extra_repr(self):
            raise KeyError

    with pytest.raises(mg.ShapeError, match="must be 2"):
        Net(Broken(2, 2))(mg.ones((4, 3)))

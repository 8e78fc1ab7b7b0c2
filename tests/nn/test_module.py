"""`nn.Module` finds, copies, moves and loads the layers and tensors that it holds."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_same


class Net(nn.Module):
    """A module with layers in nested containers, a tied weight, a reference to a parent, and two buffers."""

    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 2), {"last": (nn.Linear(2, 2, bias=False),)}]
        self.gain = nn.Parameter(mg.ones(2))
        self.again = nn.Linear(2, 2, bias=False)
        self.again.weight = self.layers[0].weight
        self.again.parent = self
        self.register_buffer("count", mg.tensor(0))
        self.register_buffer("scratch", np.zeros(2), persistent=False)

    def forward(self, x):
        return self.again(self.layers[1]["last"][0](self.layers[0](x))) * self.gain


PATHS = ["gain", "layers.0.weight", "layers.0.bias", "layers.1.last.0.weight"]


def test_layers_in_plain_containers_are_found_trained_and_saved():
    net = Net()
    assert [path for path, _ in net.named_parameters()] == PATHS
    before = net.state_dict()
    assert set(before) == {*PATHS, "again.weight", "count"}
    optim.SGDConfig().init().step(0.1, net, net(np.ones(2)).sum().backward())
    assert all((net.state_dict()[path] != before[path]).any() for path in PATHS)
    assert "(layers.1.last.0): Linear(2, 2, bias=False)" in repr(net)


def test_deepcopy_gives_fresh_ids_keeps_ties_and_shares_nothing():
    net = Net()
    twin = copy.deepcopy(net)
    assert twin.again.weight is twin.layers[0].weight
    assert isinstance(twin.gain, nn.Parameter)
    assert not {p.id for p in net.parameters()} & {p.id for p in twin.parameters()}
    twin.gain.assign(5)
    twin.count += 1
    assert (net.gain.tolist(), net.count.item(), twin.count.item()) == ([1, 1], 0, 1)


def test_a_fork_keeps_ids_and_is_refreshed_by_copy_from():
    net = Net()
    replica = net.fork("cpu:1")
    assert [(p.id, p.device) for p in replica.parameters()] == [(p.id, "cpu:1") for p in net.parameters()]
    net.gain.assign(3)
    assert replica.gain.tolist() == [1, 1]
    assert replica.copy_from(net).gain.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="one id"):
        (net.gain.sum() + replica.gain.sum().to("cpu")).backward()


def test_whole_tree_changes_are_in_place_and_keep_ids():
    net = Net()
    ids = [p.id for p in net.parameters()]
    assert net.to("cpu:1").astype("float64").eval().freeze() is net
    assert [(p.id, p.device, p.dtype, p.requires_grad) for p in net.parameters()] == [
        (i, "cpu:1", "float64", False) for i in ids
    ]
    assert (net.count.dtype, net.count.device) == ("int64", "cpu:1")
    assert not any(module.training for module in net.modules())
    assert net.unfreeze()(np.ones(2, "float32")).dtype == "float64"
    assert all(module.training for module in net.train().modules())


def test_loading_lists_every_mismatch_and_changes_nothing():
    net = Net()
    before = net.state_dict()
    values = {path: value.numpy() + 1 for path, value in before.items()}
    bad = {**values, "gain": np.ones(3), "layers.0.bias": np.ones((2, 1)), "extra": 1}
    del bad["count"]
    with pytest.raises(ValueError, match=r"(?s)'count' is missing.*'extra'.*'gain'.*\(3,\).*'layers.0.bias'"):
        net.load_state_dict(bad)
    for path, value in net.state_dict().items():
        assert_same(value, before[path])

    assert net.load_state_dict({"gain": [7, 8], "extra": 1}, strict=False).unexpected_keys == ["extra"]
    assert net.gain.tolist() == [7, 8]
    del values["again.weight"]  # a tied weight may be given once
    net.load_state_dict(values)
    assert_same(net.again.weight, values["layers.0.weight"])


def test_sequential_indexes_like_a_list():
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).append(nn.Tanh())
    net[-1] = nn.Sigmoid()
    assert [type(layer) for layer in net[1:]] == [nn.Linear, nn.Sigmoid]
    assert net(np.ones((3, 2, 2))).shape == (3, 2)
    assert list(nn.Sequential({"head": net[1]}).state_dict()) == ["head.weight", "head.bias"]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: setattr(Net(), "gain", mg.ones(2)), TypeError, "assign"),
        (lambda: Net().zero_grad(), AttributeError, "nothing to clear"),
        (lambda: Net().astype("float16"), TypeError, "float32"),
        (lambda: nn.Parameter(np.ones(2, "float16")), TypeError, "float32"),
        (lambda: Net().register_buffer("gain", 1), ValueError, "free"),
        (lambda: Net().update_params({0: 1}), ValueError, "another model"),
        (lambda: nn.Module()(1), NotImplementedError, "forward"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, r"ReLU\(\)"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: nn.Linear(784, 8)(np.ones((32, 28, 28))), ValueError, r"\(32, 28, 28\).*nn.Flatten"),
        (lambda: nn.Dropout(1.5), ValueError, "probability"),
        (lambda: nn.Softmax(dim=1), TypeError, "axis="),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()

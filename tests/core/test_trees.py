"""Every kind of container is handled in the same way, by `mg.tree` and by each function that takes nested values."""

import dataclasses
from collections import OrderedDict, defaultdict
from typing import NamedTuple

import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.parallel import Replicas
from tests.helpers import assert_close, leaf, peer


class Pair(NamedTuple):
    a: object
    b: object


@dataclasses.dataclass
class Data:
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


class Named(dict):
    def __init__(self, a, b):  # the arguments differ from dict's, so a rebuilt tree must bypass this
        super().__init__(a=a, b=b)


class Row(list):
    pass


class Box:
    def __init__(self, a, b):
        self.a, self.b = a, b


mg.tree.register(Box, lambda box: ((box.a, box.b), None), lambda extra, children: Box(*children))

KINDS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"a": a, "b": b},
    "OrderedDict": lambda a, b: OrderedDict(a=a, b=b),
    "defaultdict": lambda a, b: defaultdict(list, a=a, b=b),
    "list subclass": lambda a, b: Row([a, b]),
    "nested": lambda a, b: {"x": [Data(a, None)], "y": Pair((), b)},
    **{kind.__name__: kind for kind in (Pair, Data, Frozen, Named, Box)},
}


@pytest.fixture(params=KINDS)
def make(request):
    """A function that puts two values into a container. Each test runs once for each kind of container."""
    return KINDS[request.param]


def assert_tree(got, expected):
    assert mg.tree.flatten(got)[1] == mg.tree.flatten(expected)[1]
    assert type(got) is type(expected)
    for a, b in zip(mg.tree.leaves(got), mg.tree.leaves(expected), strict=True):
        assert_close(a, b, 1e-6)


def product(tree):
    a, b = mg.tree.leaves(tree)
    return a * b


def test_map_flatten_and_unflatten(make):
    leaves, structure = mg.tree.flatten(make(2, 3))
    assert leaves == mg.tree.leaves(make(2, 3)) == [2, 3]
    assert_tree(mg.tree.unflatten(structure, [4, 5]), make(4, 5))
    assert_tree(mg.tree.map(lambda x, y: x * y, make(2, 3), make(10, 100)), make(20, 300))


def test_grad_and_jvp(make):
    point = make(mg.tensor(2.0), mg.tensor(3.0))
    assert_tree(mg.grad(product)(point), make(3, 2))
    assert_tree(mg.jvp(lambda tree: mg.tree.map(mg.square, tree), (point,), (point,))[1], make(8, 18))


def test_vmap(make):
    doubled = mg.vmap(lambda tree: make(product(tree), product(tree) * 2))
    assert_tree(
        doubled(make(mg.tensor([1.0, 2.0]), mg.tensor([3.0, 4.0]))), make(mg.tensor([3, 8]), mg.tensor([6, 16]))
    )


def test_jit_traces_once(make, capsys):
    @mg.jit
    def swapped(tree):
        print("traced")
        return make(*reversed(mg.tree.leaves(tree)))

    for i in range(3):
        assert_tree(swapped(make(mg.tensor(1.0 * i), mg.tensor(5.0))), make(5, i))
    assert capsys.readouterr().out == "traced\n"


def test_replicas(make):
    model = nn.Linear(1, 1, bias=False)
    batch = make(mg.tensor([[1.0], [2.0], [3.0]]), mg.tensor([[4.0], [5.0], [6.0]]))
    grads = Replicas(model, ["cpu:0", "cpu:1"]).run(lambda model, batch: model(product(batch)).mean().backward(), batch)
    assert_close(mg.GradAdaptor(grads).remove(model.weight.id)[0], [[32 / 3]], 1e-6)


def test_gradcheck(make):
    assert mg.testing.gradcheck(product, make(leaf([2.0]), leaf([3.0])))


def test_layers_in_an_attribute_are_found_trained_and_saved(make, run, tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = make(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))

        def forward(self, x):
            first, second = mg.tree.leaves(self.parts)
            return first(x) + second(x)

    model, opt = Net(), optim.SGDConfig().init()
    before = [param.item() for param in model.parameters()]
    run(lambda x: opt.step(0.5, model, model(x).sum().backward()) and None)(mg.ones((1, 1)))
    model.save_weights(tmp_path / "weights.safetensors")
    loaded = Net()
    loaded.load_weights(tmp_path / "weights.safetensors")
    assert len(before) == 2
    assert [param.item() for param in loaded.parameters()] == pytest.approx([value - 0.5 for value in before])
    assert not any(layer.training for layer in mg.tree.leaves(model.eval().parts))


def test_a_gradient_map_is_a_tree():
    w = leaf([1.0, 2.0])
    halved = mg.tree.map(lambda g: g / 2, (w * w).sum().backward())
    assert isinstance(halved, mg.Gradients)
    assert halved[w].tolist() == [1, 2]


def test_extra_attributes_are_mapped_if_they_hold_arrays_and_are_otherwise_kept():
    @dataclasses.dataclass
    class Scaled:
        x: object

        def __post_init__(self):
            self.twice, self.unit = self.x * 2, "metres"

    result = mg.tree.map(lambda x: x + 1, Scaled(mg.tensor(1.0)))
    assert (result.x.item(), result.twice.item(), result.unit) == (2, 3, "metres")
    assert mg.tree.map(abs, defaultdict(list, a=-1))["absent"] == []


def test_dicts_match_by_key_and_none_is_empty():
    assert mg.tree.map(lambda a, b: a - b, {"x": 5, "y": 7, "z": None}, {"y": 1, "z": None, "x": 2}) == {
        "x": 3,
        "y": 6,
        "z": None,
    }
    assert mg.tree.leaves([[1, 2], (3,)], is_leaf=lambda x: isinstance(x, tuple)) == [1, 2, (3,)]


def test_trees_that_do_not_match_raise_clear_errors():
    with pytest.raises(ValueError, match=r"like a dict with the keys \['a'\], but got a dict with the keys \['b'\]"):
        mg.tree.map(max, {"a": 1}, {"b": 1})
    with pytest.raises(ValueError, match="like a list of 2, but got a list of 1"):
        mg.tree.map(max, [1, 2], [1])
    with pytest.raises(ValueError, match="has 2 leaves, but unflatten got 3"):
        mg.tree.unflatten(mg.tree.flatten([1, 2])[1], "abc")
    with pytest.raises(TypeError, match="and then the leaves"):
        mg.tree.unflatten([1, 2], mg.tree.flatten([1, 2])[1])
    with pytest.raises(TypeError, match="a class of your own"):
        mg.tree.register(dict, list, dict)


def test_the_same_leaves_as_jax():
    jax, tree = peer("jax"), {"a": [1, (2, None)], "b": Pair(3, OrderedDict(z=4, y=5)), "c": "text"}
    assert mg.tree.leaves(tree) == jax.tree.leaves(tree)
    assert mg.tree.map(lambda x: x * 2, tree) == jax.tree.map(lambda x: x * 2, tree)

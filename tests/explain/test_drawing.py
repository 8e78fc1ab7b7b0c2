"""`mg.draw`."""

import copy
import itertools
import random
import re
import shutil
from functools import partial
from xml.etree import ElementTree

import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import leaf

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def no_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


def labels(drawing):
    return [label.split("\\n") for label in re.findall(r'label="(.*)", fillcolor', drawing)]


def test_scalars_show_values_and_gradients_and_the_tape_survives():
    a, b = leaf(2.0), leaf(-3.0)
    product = a * b
    y = product * product
    drawing = mg.draw(y, {"a": a, "b": b, "ab": product})
    assert [label[:-1] for label in labels(drawing)] == [
        ["a", "value 2", "grad 36"],
        ["b", "value -3", "grad -24"],
        ["ab", "multiply", "value -6", "grad -12"],
        ["multiply", "value 36", "grad 1"],
    ]
    assert re.findall(r"n(\d) -> n(\d)", drawing) == [("0", "2"), ("1", "2"), ("2", "3"), ("2", "3")]
    assert y.backward()[a].item() == 36


def test_parameters_carry_their_paths_without_the_model_being_passed():
    model = nn.Sequential({"hidden": nn.Linear(3, 4), "head": nn.Linear(4, 1).freeze()})
    shown = labels(mg.draw(model(mg.ones((2, 3)))))
    assert ["hidden.weight", "(4, 3)"] in shown and ["head.weight", "frozen", "(1, 4)"] in shown


def test_two_models_are_told_apart():
    first, second = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    assert {"Linear.weight", "Sequential.0.weight"} <= {x[0] for x in labels(mg.draw(second(first(mg.ones(2)))))}


@pytest.mark.parametrize(("most", "wanted"), [(100, "2.linear1"), (8, "2"), (5, "2")])
def test_big_graphs_fold_by_module(most, wanted):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(4)))
    shown = labels(mg.draw(model(mg.ones((3, 2, 4))).sum(), max_nodes=most))
    assert len(shown) <= most and wanted in [label[0] for label in shown]


def test_a_loop_over_modules_folds_to_one_box_for_each():
    model, h = nn.ModuleDict({"cell": nn.Linear(2, 2), "head": nn.Linear(2, 2)}), mg.ones((1, 2))
    for _ in range(100):
        h = model["head"](model["cell"](h).tanh())
    assert [label[0] for label in labels(mg.draw(h))] == ["data", "cell", "100 ops", "head"]


@pytest.mark.slow
def test_a_chain_of_100_000_ops():
    y = x = leaf([1.0, 2.0])
    for _ in range(100_000):
        y = -y
    assert [label[0] for label in labels(mg.draw(y, {"x": x}, max_nodes=6))] == [
        "x",
        "99,998 ops",
        "negative",
        "negative",
    ]


@pytest.mark.parametrize("has_graphviz", [pytest.param(True, marks=needs_dot), False])
@pytest.mark.parametrize("name", ['a"]; b [label="', "back\\N\\", "<b>&amp;</b>", "{a|b}", "two\nlines\x00", "θ"])
def test_any_name_stays_text(name, has_graphviz, request):
    if not has_graphviz:
        request.getfixturevalue("no_graphviz")
    x = leaf([1.0, 2.0])
    svg = ElementTree.fromstring(mg.draw(x, {name: x})._repr_svg_())
    texts = [element.text for element in svg.iter(f"{SVG}text")]
    assert texts == [name.replace("\n", "\\n").replace("\x00", "\\x00"), "(2,) float64"]


@needs_dot
@pytest.mark.parametrize(("suffix", "start"), [("dot", b"digraph"), ("svg", b"<?xml"), ("png", b"\x89PNG")])
def test_saving(tmp_path, suffix, start):
    mg.draw(leaf(1.0).exp()).save(tmp_path / f"tape.{suffix}")
    assert (tmp_path / f"tape.{suffix}").read_bytes().startswith(start)


def test_without_graphviz_there_is_still_a_table_and_an_svg(tmp_path, no_graphviz):
    x = leaf(0.0)
    drawing = mg.draw(x.exp(), {"x": x})
    assert drawing.startswith("digraph")
    assert repr(drawing).splitlines()[2:] == [
        "#0           x, value 0, grad 1, float64",
        "#1   #0      exp, value 1, grad 1, float64",
    ]
    with pytest.raises(RuntimeError, match="install graphviz"):
        drawing.save(tmp_path / "tape.png")
    assert not list(tmp_path.iterdir())
    drawing.save(tmp_path / "tape.svg")
    assert (tmp_path / "tape.svg").read_text(encoding="utf-8") == drawing._repr_svg_()
    assert copy.deepcopy(drawing)._repr_svg_() == drawing._repr_svg_()


def random_tape(seed):
    rng, tensors = random.Random(seed), [leaf([1.0, 2.0]) for _ in range(3)]
    for _ in range(20):
        tensors.append(rng.choice(tensors) + rng.choice(tensors[-4:]))
    return sum(tensors[-3:])


def loop_over_modules():
    """Its folded graph has a cycle."""
    model, h = nn.ModuleDict({"cell": nn.Linear(2, 2), "head": nn.Linear(2, 2)}), mg.ones((1, 2))
    for _ in range(100):
        h = model["head"](model["cell"](h).tanh())
    return h


@pytest.mark.parametrize("make", [lambda: leaf(1.0), loop_over_modules, *(partial(random_tape, n) for n in range(5))])
def test_without_graphviz_boxes_lie_apart_and_arrows_join_the_right_ones(make, no_graphviz):
    drawing = mg.draw(make())
    svg = ElementTree.fromstring(drawing._repr_svg_())
    boxes = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in svg.iter(f"{SVG}rect")]
    assert len(boxes) == len(labels(drawing))
    for (x, y, width, height), (other_x, other_y, other_width, other_height) in itertools.combinations(boxes, 2):
        assert x + width < other_x or other_x + other_width < x or y + height < other_y or other_y + other_height < y

    def boxes_at(point):
        px, py = map(float, point.split(","))
        return [str(i) for i, (x, y, w, h) in enumerate(boxes) if x - 1 < px < x + w + 1 and y - 1 < py < y + h + 1]

    paths = [re.findall(r"[-\d.]+,[-\d.]+", path.get("d")) for path in svg.findall(f"{SVG}path")]
    touched = [tuple(dict.fromkeys(box for point in path for box in boxes_at(point))) for path in paths]
    assert touched == re.findall(r"n(\d+) -> n(\d+)", drawing)


def test_after_a_step_the_graph_is_drawn_without_gradients():
    w = leaf(3.0)
    loss = w * w
    optim.SGDConfig().init().step(0.1, [w], loss.backward(retain_graph=True))
    assert "multiply" in mg.draw(loss) and "grad" not in mg.draw(loss)


def test_errors():
    y = leaf(1.0).exp()
    with pytest.raises(ValueError, match=r"\.svg"):
        mg.draw(y).save("tape.txt")
    with pytest.raises(TypeError, match="needs a tensor"):
        mg.draw(nn.ReLU())
    with pytest.raises(TypeError, match="dict from names"):
        mg.draw(y, {y: "y"})
    with pytest.raises(mg.TapeError, match="without mg.jit"):
        mg.draw(mg.jit(mg.exp)(leaf(1.0)))
    y.backward()
    with pytest.raises(mg.TapeError, match="freed.*retain_graph=True"):
        mg.draw(y)

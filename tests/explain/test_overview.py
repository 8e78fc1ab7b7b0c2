"""`mg.summary`."""

import pytest

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_same, python


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.rnn = nn.Embedding(1000, 4), nn.GRU(4, 4, batch_first=True).freeze()
        self.act, self.spare, self.head = nn.Tanh(), nn.Linear(2, 2), nn.Linear(4, 1000, bias=False)
        self.head.weight = self.embed.weight
        self.calls = 0

    def forward(self, ids, scale=1.0):
        self.calls += 1
        return self.head(self.act(self.act(self.rnn(self.embed(ids))[0]))) * scale


def test_shapes_counts_and_notes():
    report = mg.summary(Tied(), [[1, 2, 3]], scale=2.0)
    gru = 2 * (12 * 4 + 12)
    assert {row.path: row[2:] for row in report.rows} == {
        "": ((1, 3, 1000), 0, ""),
        "embed": ((1, 3, 4), 4000, ""),
        "rnn": ([(1, 3, 4), (1, 1, 4)], gru, "frozen"),
        "act": ((1, 3, 4), 0, "called 2 times"),
        "spare": (None, 6, "not called"),
        "head": ((1, 3, 1000), 0, "tied to 'embed.weight'"),
    }
    assert (report.total, report.trainable, report.frozen) == (4006 + gru, 4006, gru)
    assert "4,126 parameters" in str(report)


def test_with_no_input_the_model_is_not_run():
    assert [row.output for row in mg.summary(nn.Sequential(nn.Linear(2, 3))).rows] == [None, None]


@pytest.mark.parametrize("width", [4, 5])
def test_nothing_changes_even_if_the_model_fails(width):
    class Counting(nn.Module):
        def __init__(self):
            self.calls, self.cache = 0, []
            self.register_buffer("seen", 0)

        def forward(self, x):
            self.calls += 1
            self.seen += 1
            self.cache.append(x)
            return x

    model = nn.Sequential(Counting(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(width, 2))
    state, attributes = model.state_dict(), [list(vars(module)) for module in model.modules()]
    mg.seed(1)
    expected = mg.random.uniform(3)
    mg.seed(1)
    if width == 4:
        assert mg.summary(model, mg.ones((1, 4))).rows[0].output == (1, 2)
    else:
        with pytest.raises(mg.ShapeError, match="layer '3'"):
            mg.summary(model, mg.ones((1, 4)))
    assert_same(mg.random.uniform(3), expected)
    for path, value in model.state_dict().items():
        assert_same(value, state[path])
    assert model[0].calls == 0 and model[0].cache == [] and model[1].training
    assert [list(vars(module)) for module in model.modules()] == attributes


def test_a_jitted_forward_shows_its_layers():
    class Fast(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(2, 3)

        @mg.jit
        def forward(self, x):
            return self.layer(x)

    assert mg.summary(Fast(), mg.ones((4, 2))).rows[1].output == (4, 3)


def test_names_stay_text():
    report = mg.summary(nn.Sequential({"<b>\n": nn.ReLU()}))
    assert "<b>\\n" in str(report)
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()


def test_it_needs_a_module():
    with pytest.raises(TypeError, match=r"Make one with Tied\("):
        mg.summary(Tied)


def test_importing_minigrad_loads_no_extras():
    code = "import sys, minigrad; print({'matplotlib', 'graphviz', 'html'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"

"""The gradient maps and `GradAdaptor`: reading, editing, arithmetic, and combining the shards of several devices."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_close, leaf


def shard(device, **grads):
    """Return a `(map, device)` pair. Each keyword is one character and an id: `_1=2.0` gives id 1 the gradient 2."""
    params = mg.GradientsParams()
    for key, grad in grads.items():
        params.register(int(key[1:]), mg.tensor(grad, device=device))
    return params, device


def test_gradients_are_a_read_only_map_by_tensor_or_id():
    w, unused = leaf(3), leaf(1)
    grads = (w * w).backward()
    assert grads[w] is grads[w.id] is grads.get(w)
    assert (list(grads), len(grads), w in grads, unused in grads, grads.get(unused)) == ([w.id], 1, True, False, None)
    with pytest.raises(KeyError, match="not used"):
        grads[unused]
    with pytest.raises(TypeError):
        grads[w] = w


def test_gradients_params_holds_a_modules_share():
    model, x = nn.Linear(2, 1), leaf([1, 2], "float32")
    grads = model(x).sum().backward()
    params = mg.GradientsParams.from_grads(grads, model)
    assert set(params) == {model.weight.id, model.bias.id}
    assert params.to_device("cpu:1")[model.weight].device == "cpu:1"
    assert params.remove(model.weight).tolist() == [[1, 2]]
    assert params.remove(model.weight) is None
    assert model.weight in grads
    with pytest.raises(ValueError, match="shape"):
        params.register(model.bias, np.ones(3))


def test_the_adaptor_hands_out_each_gradient_once_and_leaves_the_map_whole():
    params, _ = shard("cpu:1", _1=2.0)
    for source in (params, mg.Gradients(params), mg.MultiGradientsParams([(params, "cpu:1")])):
        for _ in range(2):
            adaptor = mg.GradAdaptor(source)
            grad, device = adaptor.remove(1)
            assert (grad.item(), device, adaptor.remove(1), adaptor.remove(2)) == (2, "cpu:1", None, None)


def test_shards_sum_on_a_device_that_does_not_depend_on_who_holds_the_id():
    adaptor = mg.GradAdaptor(mg.MultiGradientsParams([shard("cpu:2", _1=1.0, _2=5.0), shard("cpu:1", _1=2.0)]))
    assert [(grad.item(), device) for grad, device in map(adaptor.remove, (1, 2))] == [(3, "cpu:1"), (5, "cpu:1")]


def test_weights_count_a_missing_gradient_as_zero_and_an_empty_shard_not_at_all():
    shards = [shard("cpu:0", _1=4.0), shard("cpu:1"), shard("cpu:2", _1=np.nan)]
    assert mg.GradAdaptor(mg.MultiGradientsParams(shards, weights=[1, 3, 0])).remove(1)[0].item() == 1


def test_uneven_shards_give_the_full_batchs_gradient(run):
    model, opt = nn.Linear(1, 1, bias=False), optim.SGDConfig().init()
    model.weight.assign(1)
    replicas = {device: model.fork(device) for device in ("cpu:0", "cpu:1")}

    def step():
        shards = []
        for (device, replica), x in zip(replicas.items(), ([[1], [2], [3]], [[10]])):
            grads = replica.copy_from(model)(x).mean().backward()
            shards.append((mg.GradientsParams.from_grads(grads, replica), device))
        opt.step(0.1, model, mg.MultiGradientsParams(shards, weights=[3, 1]))

    run(step)()
    assert_close(model.weight, [[1 - 0.1 * 4]], 1e-6)


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [np.nan, 1], [np.inf, 1]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="eights"):
        mg.MultiGradientsParams([shard("cpu"), shard("cpu:1")], weights)


def test_a_shard_must_be_on_its_device():
    with pytest.raises(ValueError, match="cpu:1"):
        mg.MultiGradientsParams([(shard("cpu:1", _1=1.0)[0], "cpu")])


def test_the_maps_are_also_in_optim():
    for name in ("Gradients", "GradientsParams", "MultiGradientsParams", "GradAdaptor"):
        assert getattr(optim, name) is getattr(mg, name)


def test_maps_add_and_scale_and_a_missing_gradient_is_zero(run, device):
    a, b, c = (leaf([1.0, 2.0], "float32", device) for _ in range(3))

    @run
    def combined(factor):
        first, second = (a * a + b).sum().backward(), (3 * a + 5 * c).sum().backward()
        return first + second, 0.5 * first - second / 2, np.float64(2) * -first, sum([first, first]) * factor

    expected = [
        {a: [5, 7], b: [1, 1], c: [5, 5]},
        {a: [-0.5, 0.5], b: [0.5, 0.5], c: [-2.5, -2.5]},
        {a: [-4, -8], b: [-2, -2]},
        {a: [12, 24], b: [6, 6]},
    ]
    for grads, wanted in zip(combined(mg.tensor(3, "float64")), expected, strict=True):
        assert {key: grad.tolist() for key, grad in grads.items()} == {w.id: v for w, v in wanted.items()}
        assert all((grad.dtype, grad.device) == ("float32", device) for grad in grads.values())


def test_arithmetic_on_maps_is_differentiable_and_takes_several_devices():
    w, factor = leaf(2.0), leaf(5.0)
    grads = (w**3).backward(create_graph=True)
    second = (grads * factor + grads)[w].backward()
    assert (second[w].item(), second[factor].item()) == (6 * 12, 12)
    both = mg.MultiGradientsParams([shard("cpu:0", g1=[1.0]), shard("cpu:1", g1=[5.0])], [3, 1])
    assert (2 * both + both)[1].tolist() == [6]
    assert isinstance(grads + mg.GradientsParams(), mg.GradientsParams)


def test_a_gradient_that_a_compiled_branch_left_out_stays_out_of_a_sum(run):
    a, b = leaf(1.0), leaf(1.0)
    opt = optim.SGDConfig(weight_decay=1.0).init()

    @run
    def step(flag):
        first, second = (mg.cond(flag, lambda: 1 * a, lambda: 1 * b).backward() for _ in range(2))
        opt.step(0.25, [a, b], 0.5 * (first + second))

    step(mg.tensor(True))
    assert (a.item(), b.item()) == (0.5, 1)


def test_a_map_is_edited_by_key_and_misuse_is_named():
    w = leaf([1.0, 2.0])
    grads = w.sum().backward()
    edited = mg.GradientsParams(grads)
    edited[w] = [3, 4]
    edited[w] *= 2
    assert (edited[w].tolist(), edited[w].dtype, grads[w].tolist()) == ([6, 8], "float64", [1, 1])
    del edited[w]
    assert w not in edited
    for misuse, message in [
        (lambda: grads.__setitem__(w, 0), r"GradientsParams\(grads\)"),
        (lambda: edited.__setitem__(w, [1]), "must have shape"),
        (lambda: edited.__delitem__(w), "No gradient"),
        (lambda: grads * grads, "tree.map"),
        (lambda: grads * mg.ones(2), "one number"),
        (lambda: grads + 1, "unsupported"),
        (lambda: mg.multiply(2, grads), "not an array"),
        (lambda: grads + mg.Gradients({w.id: mg.ones(1)}), "cannot be added"),
    ]:
        with pytest.raises((TypeError, ValueError, KeyError), match=message):
            misuse()


def test_a_printed_map_shows_names_and_shapes():
    model, x = nn.Sequential(nn.Linear(2, 3)), mg.ones(2, requires_grad=True)
    grads = model(x).sum().backward()
    assert repr(grads) == f"Gradients({{'0.weight': shape (3, 2), '0.bias': shape (3,), {x.id}: shape (2,)}})"

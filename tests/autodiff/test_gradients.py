import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_close, leaf


def shard(device, **grads):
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

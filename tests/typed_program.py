"""A program that is type-checked and never run. Each `type: ignore` marks an error that must be found."""

from dataclasses import dataclass
from typing import Any, assert_type

import numpy as np

import minigrad as mg
from minigrad import GradientsParams, Tensor, nn, optim


class Net(nn.Module):
    def __init__(self) -> None:
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU())

    def forward(self, x: Tensor, *, scale: float = 1.0) -> Tensor:
        return self.body(x) * scale


class Counted(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
        return x + y, len(x)


@dataclass(frozen=True)
class HomeMadeConfig(optim.OptimizerConfig):
    beta: float = 0.9


def energy(x: Tensor, power: int = 2) -> Tensor:
    return (x**power).sum()


def loss(model: Net, x: Tensor) -> Tensor:
    return model(x).sum()


def loss_and_name(model: Net, x: Tensor) -> tuple[Tensor, str]:
    return model(x).sum(), "train"


def tree_loss(weights: dict[str, Tensor]) -> Tensor:
    return weights["w"].sum()


def a_call_has_the_type_of_forward(model: Net, x: Tensor) -> None:
    assert_type(model(x, scale=2), Tensor)
    assert_type(model.eval().to("cpu")(x), Tensor)
    assert_type(Counted()(x, x), tuple[Tensor, int])
    assert_type(nn.Linear(3, 3)(np.ones(3)), Tensor)
    assert_type(nn.CrossEntropyLoss()(x, [0, 1]), Tensor)
    assert_type(nn.GRU(3, 3)(x, lengths=[1]), tuple[Tensor, Tensor])
    assert_type(nn.LSTM(3, 3)(x), tuple[Tensor, tuple[Tensor, Tensor]])
    assert_type(nn.LSTMCell(3, 3)(x), tuple[Tensor, Tensor])
    assert_type(nn.utils.weight_norm(nn.Linear(3, 3))(x), Tensor)
    assert_type(mg.remat(model)(x), Tensor)
    model(x, scael=2)  # type: ignore[call-arg]
    model("x")  # type: ignore[arg-type]
    Counted()(x)  # type: ignore[call-arg]


def a_derivative_has_the_type_that_its_argument_gives_it(model: Net, x: Tensor) -> None:
    assert_type(mg.grad(energy)(x, power=3), Tensor)
    assert_type(mg.grad(mg.grad(energy))(2.0), Tensor)
    assert_type(mg.grad(mg.sin)(np.ones(())), Tensor)
    assert_type(mg.grad(loss)(model, x), GradientsParams)
    assert_type(mg.grad(loss_and_name, has_aux=True)(model, x), tuple[GradientsParams, str])
    assert_type(mg.value_and_grad(energy)(x), tuple[Tensor, Tensor])
    assert_type(mg.value_and_grad(loss)(model, x), tuple[Tensor, GradientsParams])
    assert_type(mg.value_and_grad(loss_and_name, has_aux=True)(model, x), tuple[tuple[Tensor, str], GradientsParams])
    assert_type(mg.jacobian(model)(x), Tensor)
    assert_type(mg.hessian(energy)(x), Tensor)
    assert_type(mg.vjp(energy, x)[0], Tensor)
    assert_type(mg.vjp(loss_and_name, model, x, has_aux=True)[2], str)
    assert_type(mg.jvp(energy, (x,), (x,)), tuple[Tensor, Tensor])
    mg.grad(energy)(x).shpae  # type: ignore[attr-defined]  # noqa: B018


def a_lambda_needs_no_annotations(model: Net, x: Tensor) -> None:
    assert_type(mg.grad(lambda x: x**3)(2.0), Tensor)
    assert_type(mg.grad(lambda m, x: m(x).sum())(model, x), GradientsParams)
    assert_type(mg.grad(lambda pair: pair[0] * pair[1])([x, x]), Any)
    assert_type(mg.value_and_grad(lambda m: m(x).sum())(model)[1], GradientsParams)
    assert_type(mg.vmap(mg.grad(lambda m, row: m(row).sum()), in_axes=(None, 0))(model, x), GradientsParams)


def what_cannot_be_told_is_any_and_no_error(model: Net, x: Tensor) -> None:
    assert_type(mg.grad(tree_loss)({"w": x}), Any)
    assert_type(mg.grad(loss, argnums=1)(model, x), Any)
    assert_type(mg.value_and_grad(loss, (0, 1))(model, x), tuple[Tensor, Any])
    assert_type(mg.jacobian(Counted())(x, x), Any)


def transforms_nest(model: Net, x: Tensor) -> None:
    assert_type(mg.vmap(model)(np.ones((2, 3))), Tensor)
    assert_type(mg.vmap(mg.grad(energy))(x), Tensor)
    assert_type(mg.vmap(mg.grad(loss), in_axes=(None, 0))(model, np.ones((2, 3))), GradientsParams)
    assert_type(mg.grad(mg.jit(energy))(x), Tensor)
    mg.jit(mg.value_and_grad(loss))(model, x)


def a_config_knows_its_setters() -> None:
    clipping = optim.GradientClippingConfig.norm(1)
    assert_type(optim.AdamWConfig().with_beta2(0.95).with_weight_decay(None), optim.AdamWConfig)
    assert_type(optim.SGDConfig.new().with_grad_clipping(clipping).with_nesterov(True).momentum, float)
    optim.AdamWConfig().with_weigth_decay(0.1)  # type: ignore[attr-defined]
    optim.AdamConfig().with_momentum(0.9)  # type: ignore[attr-defined]
    optim.SGDConfig().with_momentum("0.9")  # type: ignore[arg-type]
    # Where the fields are not declared, any name passes.
    assert_type(HomeMadeConfig().with_beta(0.5), HomeMadeConfig)
    optim.per_member([optim.AdamConfig()]).with_beta2(0.95)


def a_bound_optimizer_knows_its_setters(model: Net) -> None:
    assert_type(optim.AdamW(model).with_beta2(0.95).with_lr(0.1).with_grad_clipping(None), optim.AdamW)
    assert_type(optim.SGD(model).with_momentum(0.9).with_nesterov(True), optim.SGD)
    optim.Adam(model).with_momentum(0.9)  # type: ignore[attr-defined]
    optim.RMSprop(model).with_alpha("0.9")  # type: ignore[arg-type]
    optim.Adam(model).zero_grad()  # type: ignore[attr-defined]


def a_jitted_function_keeps_its_signature(model: Net, x: Tensor) -> None:
    assert_type(mg.jit(energy)(x, power=3), Tensor)
    assert_type(mg.jit(model)(x), Tensor)
    mg.jit(energy)(x, pwoer=3)  # type: ignore[call-arg]


class Trainer(nn.Module):
    @mg.jit
    def step(self, x: Tensor, *, lr: float = 0.1) -> Tensor:
        return x * lr


def a_jitted_method_keeps_its_signature(trainer: Trainer, x: Tensor) -> None:
    assert_type(trainer.step(x, lr=0.5), Tensor)
    trainer.step(x, rate=0.5)  # type: ignore[call-arg]

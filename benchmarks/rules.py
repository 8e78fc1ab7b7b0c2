"""Time one eager `opt.step` for every update rule, as a multiple of AdamW's time.

Besides the built-in update rules, there are two that a student might write: AdaBelief and LARS.
"""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import networks

import minigrad as mg
from minigrad import optim

ROUNDS = 15


@dataclass(frozen=True)
class AdaBeliefConfig(optim.OptimizerConfig):
    def init_state(self, param: mg.Tensor) -> optim.State:
        return {"step": mg.tensor(0), "m": mg.zeros_like(param), "s": mg.zeros_like(param)}

    def update(
        self, lr: mg.Tensor, param: mg.Tensor, grad: mg.Tensor, state: optim.State
    ) -> tuple[mg.Tensor, optim.State]:
        t, m = state["step"] + 1, 0.9 * state["m"] + 0.1 * grad
        s = 0.999 * state["s"] + 0.001 * (grad - m) ** 2 + 1e-16
        return param - lr * (m / (1 - 0.9**t)) / ((s / (1 - 0.999**t)).sqrt() + 1e-8), {"step": t, "m": m, "s": s}


@dataclass(frozen=True)
class LARSConfig(optim.OptimizerConfig):
    """An update rule that is not element-wise: it takes the norms of each parameter and of its gradient."""

    def init_state(self, param: mg.Tensor) -> optim.State:
        return {"velocity": mg.zeros_like(param)}

    def update(
        self, lr: mg.Tensor, param: mg.Tensor, grad: mg.Tensor, state: optim.State
    ) -> tuple[mg.Tensor, optim.State]:
        trust = (param * param).sum().sqrt() / ((grad * grad).sum().sqrt() + 1e-9)
        velocity = 0.9 * state["velocity"] + 0.001 * trust * grad
        return param - lr * velocity, {"velocity": velocity}


def stepper(rule: type[optim.OptimizerConfig], name: str) -> Callable[[], object]:
    model = networks.as_module(name, networks.STANDARD[name], mg)
    grads = mg.GradientsParams({param.id: mg.random.normal(param.shape) for param in model.parameters()})
    opt = rule().init()
    if rule is optim.MuonConfig:
        opt.add_group(lambda path, param: param.ndim != 2, optim.AdamWConfig())
    return lambda: opt.step(1e-5, model, grads)


def main() -> None:
    built_in = [getattr(optim, name) for name in optim.__all__ if name.endswith("Config")]
    rules = [rule for rule in built_in if optim.OptimizerConfig in rule.__mro__[1:]] + [AdaBeliefConfig, LARSConfig]
    names, columns = ["tiny", "mlp", "gpt"], []
    for name in names:
        steps, number = {rule: stepper(rule, name) for rule in rules}, 64 if name == "tiny" else 3
        rounds = [{rule: timeit.timeit(step, number=number) for rule, step in steps.items()} for _ in range(ROUNDS)]
        ratios = [statistics.median(times[rule] / times[optim.AdamWConfig] for times in rounds) for rule in rules]
        unit = statistics.median(times[optim.AdamWConfig] for times in rounds) / number * 1e6
        columns.append([*(f"{ratio:.1f}" for ratio in ratios), f"{unit:,.0f}"])
    print(f"\n| Cost over AdamW's | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for label, *cells in zip([*(rule.__name__.removesuffix("Config") for rule in rules), "AdamW's µs"], *columns):
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""Teach XOR to a net in which every weight is a tensor of its own, since the rules for arrays come only in lab 4."""

import numpy as np

from engine.tensors import Tensor

EXAMPLES = [(-1, -1, 0), (-1, 1, 1), (1, -1, 1), (1, 1, 0)]  # two inputs, and whether they differ
NEURONS = 8


def predict(neurons: list[list[Tensor]], a: float, b: float) -> Tensor:
    total = Tensor(0.0)
    for weight_a, weight_b, bias, weight_out in neurons:
        total = total + weight_out * (weight_a * a + weight_b * b + bias).tanh()
    return total


def run(rng: np.random.Generator) -> float:
    neurons = [[Tensor(rng.normal() * 0.7, requires_grad=True) for _ in range(4)] for _ in range(NEURONS)]
    for step in range(1, 301):
        loss = Tensor(0.0)
        for a, b, target in EXAMPLES:
            loss = loss + (predict(neurons, a, b) - target) ** 2 / len(EXAMPLES)
        grads = loss.backward()
        for neuron in neurons:
            for weight in neuron:
                weight.data = weight.data - 0.1 * grads[weight].data
        if step % 50 == 0:
            print(f"step {step}: loss {float(loss.data):.6f}")

    errors = []
    for a, b, target in EXAMPLES:
        answer = float(predict(neurons, a, b).data)
        print(f"inputs {a:2} and {b:2}: the net says {answer:5.2f}, and the target is {target}")
        errors.append(abs(answer - target))
    return float(np.max(errors))


if __name__ == "__main__":
    run(np.random.default_rng(0))

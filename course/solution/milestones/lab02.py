"""Print the tape of one neuron, and then run that tape on a new input without calling the neuron again."""

import numpy as np

from engine.tensors import Tensor, tape


def neuron_loss(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    error = (weight * x + bias).tanh() - 1
    return error * error


def run(rng: np.random.Generator) -> tuple[float, float]:
    x, weight, bias = (Tensor(rng.normal(), requires_grad=True) for _ in range(3))
    loss = neuron_loss(x, weight, bias)
    for tensor in tape(loss):
        source = "a leaf"
        if tensor.node is not None:
            source = f"{tensor.node.primitive.name}({', '.join(f't{x.id}' for x in tensor.node.inputs)})"
        print(f"t{tensor.id} = {source:20} which is {float(tensor.data):7.3f}")

    new_x = Tensor(rng.normal())
    values = {x.id: new_x.data}
    for tensor in tape(loss):
        if tensor.node is None:
            values.setdefault(tensor.id, tensor.data)
        else:
            primitive, inputs, attrs = tensor.node
            values[tensor.id] = primitive.forward(*(values[operand.id] for operand in inputs), **attrs)
    replayed, direct = float(values[loss.id]), float(neuron_loss(new_x, weight, bias).data)
    print(f"With {float(new_x.data):.3f} for t{x.id}, the tape gives {replayed:.6f}, and the function {direct:.6f}.")
    return replayed, direct


if __name__ == "__main__":
    run(np.random.default_rng(0))

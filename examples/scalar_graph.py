"""Follow the gradient back through one neuron, check it by nudging a weight, and draw the graph.

This example teaches what `backward()` computes. The neuron is y = tanh(w * x + b), and its loss is (y - target) ** 2.
As the ops run, minigrad records them on a tape. `backward()` then goes through the tape in reverse, and applies the
chain rule to find the derivative of the loss with respect to each value. `mg.draw` shows the tape as a graph.
"""

import argparse

import minigrad as mg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--x", type=float, default=2.0, help="the neuron's input")
parser.add_argument("--target", type=float, default=1.0, help="what it should give")
parser.add_argument("--seed", type=int, default=0, help="random seed for the weight and the bias")
parser.add_argument("--out", default="scalar_graph.svg", help="a .svg or .dot; a .png or .pdf needs Graphviz")
args = parser.parse_args()


def neuron(w: mg.Tensor, b: mg.Tensor) -> dict[str, mg.Tensor]:
    """Run the neuron, and return every value on the way to the loss, by name."""
    z = w * args.x + b
    y = z.tanh()
    return {"w": w, "b": b, "z": z, "y": y, "loss": (y - args.target) ** 2}


mg.seed(args.seed)
# `requires_grad=True` asks minigrad to record the ops that use these tensors.
w, b = (mg.random.normal((), std=0.5, dtype="float64", requires_grad=True) for _ in range(2))
values = neuron(w, b)
# Draw before calling backward(), which frees the tape.
picture = mg.draw(values["loss"], values)
# By default, backward() returns only the gradients of w and b. `keep` asks for those of the values in between too.
grads = values["loss"].backward(keep=values.values())

print("From the loss back to the weights:")
for name, value in reversed(values.items()):
    print(f"{name:>6} = {value:8.4f}    d loss / d {name:4} = {grads[value]:8.4f}")

# A gradient says how fast the loss changes when one value is nudged. So we can check it, by nudging w up and down.
nudge = 1e-6
slope = (neuron(w + nudge, b)["loss"] - neuron(w - nudge, b)["loss"]) / (2 * nudge)
print(f"Nudging w gives {slope:.6f}, and the tape gives {grads[w]:.6f}")

try:
    picture.save(args.out)
except (OSError, RuntimeError, ValueError) as error:
    raise SystemExit(error) from None
print(f"Saved {args.out}")

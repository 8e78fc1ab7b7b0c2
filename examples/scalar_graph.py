"""Follow the gradient back through one neuron, check it by nudging, and draw the graph. A picture needs Graphviz."""

import argparse

import minigrad as mg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--x", type=float, default=2.0, help="the neuron's input")
parser.add_argument("--target", type=float, default=1.0, help="what it should give")
parser.add_argument("--seed", type=int, default=0, help="for the weight and the bias")
parser.add_argument("--out", default="scalar_graph.png", help="a .png, .svg or .pdf; or a .dot, without Graphviz")
args = parser.parse_args()


def neuron(w: mg.Tensor, b: mg.Tensor) -> dict[str, mg.Tensor]:
    """Every value on the way to the loss, by name."""
    z = w * args.x + b
    y = z.tanh()
    return {"w": w, "b": b, "z": z, "y": y, "loss": (y - args.target) ** 2}


mg.seed(args.seed)
w, b = (mg.random.normal((), std=0.5, dtype="float64", requires_grad=True) for _ in range(2))
values = neuron(w, b)
picture = mg.draw(values["loss"], values)  # before backward(), which frees the tape
grads = values["loss"].backward(keep=values.values())

print("From the loss back to the weights:")
for name, value in reversed(values.items()):
    print(f"{name:>6} = {value:8.4f}    d loss / d {name:4} = {grads[value]:8.4f}")

# A gradient says how far the loss moves when that one value is nudged.
nudge = 1e-6
slope = (neuron(w + nudge, b)["loss"] - neuron(w - nudge, b)["loss"]) / (2 * nudge)
print(f"Nudging w gives {slope:.6f}, and the tape gives {grads[w]:.6f}")

try:
    picture.save(args.out)
except (OSError, RuntimeError, ValueError) as error:
    raise SystemExit(error) from None
print(f"Saved {args.out}")

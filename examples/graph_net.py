"""Find the communities of a graph from a few labels, with a graph convolutional network. Needs matplotlib.

This example teaches message passing, written with indexing and `.at[...].add`. The graph has 400 nodes in four
communities, and only a few nodes are labelled. A node's own features are too noisy to classify it well. But most of its
links stay within its community, so averaging over its neighbours removes much of the noise. The same network is trained
twice, without the links and with them, to show what they add.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--steps", type=int, default=200, help="steps, each on the whole graph")
parser.add_argument("--labels", type=int, default=10, help="labelled nodes in each community of 100")
parser.add_argument("--lr", type=float, default=0.01, help="the learning rate")
parser.add_argument("--seed", type=int, default=0, help="random seed for the graph, the weights and the dropout")
parser.add_argument("--device", default="cpu", help="where to train, such as cpu or cuda")
parser.add_argument("--out", default="graph_net.png", help="where the picture goes")
args = parser.parse_args()
if not (args.steps > 0 and args.lr > 0 and 0 < args.labels < 100):
    parser.error("--steps and --lr must be above 0, and --labels from 1 to 99")
if not Path(args.out).parent.is_dir() or Path(args.out).suffix not in (".png", ".svg", ".pdf"):
    parser.error(f"--out must be a .png, .svg or .pdf file in a folder that exists, not '{args.out}'")
try:
    mg.zeros((), device=args.device)  # fail now, with a clear message, if the device is not available
except mg.DeviceError as error:
    parser.error(str(error))
try:
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("This example draws with matplotlib. In the clone, run: pip install '.[plot]'") from None

NODES, COMMUNITIES, FEATURES = 400, 4, 8

# Make up a graph. Most links stay within a community, and a node's features give only a noisy hint of its community.
rng = np.random.default_rng(args.seed % 2**32)
communities = np.arange(NODES) % COMMUNITIES
link_probability = np.where(communities[:, None] == communities, 0.08, 0.004)
is_linked = np.triu(rng.random((NODES, NODES)) < link_probability, 1)
# List each link in both directions, and link each node to itself, so that a node also hears its own message.
links = np.argwhere(is_linked | is_linked.T | np.eye(NODES, dtype=bool))
features = mg.tensor(np.eye(FEATURES)[communities] + rng.normal(size=(NODES, FEATURES)), "float32", args.device)
known = args.labels * COMMUNITIES  # only this many nodes, the first ones, have labels
labels = mg.tensor(communities[:known], device=args.device)


class GraphConvolution(nn.Module):
    """A layer in which each node adds up messages from its neighbours (Kipf and Welling, 2017).

    `x` has a row of features for each node, and `edges` has a row (sender, receiver) for each link.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.message = nn.Linear(inputs, outputs)

    def forward(self, x: mg.Tensor, edges: mg.Tensor) -> mg.Tensor:
        senders, receivers = edges[:, 0], edges[:, 1]
        # A node's degree is its number of links. Dividing by its square root at both ends of a link keeps nodes with
        # many links from drowning out the rest.
        degrees = mg.zeros((len(x), 1), device=x.device).at[receivers].add(1)
        scale = degrees**-0.5
        messages = scale * self.message(x)
        # Look up each link's message by its sender, and add it to the row of its receiver.
        return scale * mg.zeros_like(messages).at[receivers].add(messages[senders])


class GraphNet(nn.Module):
    """Two graph convolutions, so that each node hears from nodes up to two links away."""

    def __init__(self) -> None:
        super().__init__()
        self.first = GraphConvolution(FEATURES, 16)
        self.dropout = nn.Dropout(0.5)
        self.second = GraphConvolution(16, COMMUNITIES)

    def forward(self, x: mg.Tensor, edges: mg.Tensor) -> mg.Tensor:
        return self.second(self.dropout(F.relu(self.first(x, edges))), edges)


def train_and_guess(name: str, edges: mg.Tensor) -> np.ndarray:
    """Train a new network on the labelled nodes, and return the community that it guesses for every node."""
    model = GraphNet().to(args.device)
    opt = optim.AdamWConfig(weight_decay=0.1).init()

    @mg.jit
    def step() -> None:
        loss = F.cross_entropy(model(features, edges)[:known], labels)
        opt.step(args.lr, model, loss.backward())

    for _ in trange(args.steps, desc=name, unit="step"):
        step()
    with mg.no_grad():
        return model.eval()(features, edges).argmax(axis=1).numpy()


mg.seed(args.seed)
graphs = {"Without the links": links[links[:, 0] == links[:, 1]], "With the links": links}
guesses = {name: train_and_guess(name, mg.tensor(edges, device=args.device)) for name, edges in graphs.items()}

# Draw the results. Each true community gets a corner of the picture; the network never sees these positions.
places = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])[communities] + rng.normal(0, 0.33, (NODES, 2))
figure = Figure(figsize=(9, 4.6), layout="constrained")
figure.supxlabel("Each cluster is a community, and each colour a guess. Squares are the labelled nodes.", size=10)
for plane, (name, guess) in zip(figure.subplots(1, 2), guesses.items()):
    accuracy = (guess == communities)[known:].mean()
    print(f"{name}: {accuracy:.1%} of the other nodes are right")
    plane.add_collection(LineCollection(list(places[graphs[name]]), color="0.8", linewidth=0.2, zorder=0))
    plane.scatter(*places[known:].T, c=[f"C{n}" for n in guess[known:]], s=16)
    plane.scatter(*places[:known].T, c=[f"C{n}" for n in guess[:known]], s=28, marker="s", edgecolors="black")
    plane.set(title=f"{name}: {accuracy:.0%} right", xticks=[], yticks=[])
figure.savefig(args.out, dpi=90)
print(f"Saved {args.out}")

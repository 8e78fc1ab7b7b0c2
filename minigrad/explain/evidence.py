"""What `mg.diagnose` knows of one forward pass: its tape, its weight layers and all their gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.core import Tensor
from minigrad.core.slots import node_of
from minigrad.explain.probing import norm_of, rms_of
from minigrad.explain.tapes import Names, inputs_of, key_of, only_moves, op_of, read_tape, source_of
from minigrad.nn.module import Module


class Layer(NamedTuple):
    """A weight matrix or kernel, with the ops that apply it to something."""

    path: str
    weight: Tensor
    depth: int  # how many layers come before its first use
    results: list[Tensor]


class Evidence:
    def __init__(self, model: Module, loss: Tensor) -> None:
        self.model, self.loss = model, loss
        self.params = dict(model.named_parameters())
        self.leaves, self.results = read_tape("mg.diagnose", loss)
        self.names = Names([model])
        self.users: dict[int, list[Tensor]] = defaultdict(list)
        for result in self.results:
            for x in inputs_of(result):
                self.users[key_of(x)].append(result)

        self.layers: list[Layer] = []
        self.last_layer: dict[int, Layer] = {}  # for each result, the deepest layer that it comes from
        self._applying: set[int] = set()
        self._find_layers()
        self.hidden: set[int] = set()  # the results that go on into a layer
        for result in reversed(self.results):
            if key_of(result) in self._applying or key_of(result) in self.hidden:
                self.hidden.update(map(key_of, inputs_of(result)))

        self.classifiers = [x for x in self.results if op_of(x) in ("log_softmax", "cross_entropy")]
        self.classifiers = [x for x in self.classifiers if key_of(x) not in self.hidden]
        keep = [x for layer in self.layers for x in layer.results]
        keep += [*self.classifiers, *(inputs_of(x)[0] for x in self.classifiers)]
        self.grads = loss.backward(keep=keep, retain_graph=True) if loss.requires_grad else dict[int, Tensor]()
        self.class_losses = list(self._class_losses())
        # A net that has got this far learns, however its units and gradients look.
        shares = [got / math.log(classes) for got, classes, _ in self.class_losses] or list(self._unexplained())
        self.has_learnt = bool(shares) and all(share < 0.5 for share in shares)

    def _find_layers(self) -> None:
        layers: dict[int, Layer] = {}
        for result in self.results:
            before = [self.last_layer[key_of(x)] for x in inputs_of(result) if key_of(x) in self.last_layer]
            last = max(before, key=lambda layer: layer.depth, default=None)
            sources = [] if only_moves(result) else [source_of(x) for x in inputs_of(result)]
            weights = [x for x in sources if id(x) in self.names.paths and isinstance(x, Parameter) and x.ndim > 1]
            # A penalty on the weights has no other operand, and is no layer.
            if weights and any(not isinstance(x, Parameter) and x.ndim for x in sources):
                weight = weights[0]
                new = Layer(self.names.paths[id(weight)][0], weight, last.depth + 1 if last else 0, [])
                layer = layers.setdefault(id(weight), new)
                layer.results.append(result)
                self._applying.add(key_of(result))
                last = layer._replace(depth=new.depth)
            if last is not None:
                self.last_layer[key_of(result)] = last
        self.layers = list(layers.values())

    def gradient(self, tensor: Tensor) -> np.ndarray | None:
        return self.grads[tensor.id].numpy() if tensor.id in self.grads else None

    def signal(self, layer: Layer) -> float:
        """The norm of the gradient that arrives at a layer's output."""
        return math.hypot(*(norm_of(grad) for x in layer.results if (grad := self.gradient(x)) is not None))

    def place_of(self, result: Tensor) -> str:
        """The path of the last layer before a result."""
        layer = self.last_layer.get(key_of(result))
        return "" if layer is None else self.module_of(layer)

    def module_of(self, layer: Layer) -> str:
        return (self.names.scope(layer.path) or (layer.path,))[-1]

    def _unexplained(self) -> Iterator[float]:
        """For each `prediction - target` in the loss, the squared error over that of guessing the mean."""
        for result in self.results:
            if op_of(result) == "subtract" and key_of(result) not in self.hidden and result.size > 1:
                for target in inputs_of(result):
                    if not target.requires_grad and target.shape == result.shape and (spread := target.numpy().var()):
                        yield rms_of(result.numpy()) ** 2 / spread

    def _class_losses(self) -> Iterator[tuple[float, int, Tensor]]:
        """Each mean cross-entropy on the tape, with its number of classes, whatever the loss adds or multiplies."""
        for result in self.classifiers:
            node = node_of(result)
            assert node is not None
            if op_of(result) == "log_softmax":
                grad, logs = self.gradient(result), result.numpy()
                shares = None if grad is None else -grad  # the gradient of -sum(shares * logs)
                classes = result.shape[node.attrs.get("axis", -1)]
            else:
                logits = inputs_of(result)[0].numpy().astype(float)
                logs, classes = logits - np.logaddexp.reduce(logits, -1, keepdims=True), logits.shape[-1]
                shares = self._targets(result, logits)
            if shares is not None and classes > 1 and shares.any() and (shares >= 0).all():
                yield float(-(shares * logs)[shares > 0].sum() / shares.sum()), classes, result

    def _targets(self, result: Tensor, logits: np.ndarray) -> np.ndarray | None:
        """Each class's share of the target of a `cross_entropy` op."""
        scores, *others = inputs_of(result)
        grad = self.gradient(scores)
        for x in others:
            if x.dtype.kind == "f" and x.shape == logits.shape:
                return x.numpy()
            if x.dtype.kind in "iu" and x.shape == logits.shape[:-1] and grad is not None:
                labels = x.numpy()
                counts = grad.any(-1) | (labels == logits.argmax(-1))  # an ignored row has no gradient
                return ((labels[..., None] == np.arange(logits.shape[-1])) & counts[..., None]).astype(float)
        return None

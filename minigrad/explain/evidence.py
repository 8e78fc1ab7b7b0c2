"""The measurements that `mg.diagnose` takes of one forward pass, for the checks in `symptoms.py`.

They all come from the tape, the record of the ops behind the loss. A *result* is a tensor that an op made, and a *leaf*
is any other tensor on the tape. The tape does not know about modules, so a *layer* here means a weight with two or more
axes, together with the ops that apply it to data. A result is *hidden* if it goes on into a layer, as the activations
inside a network do. The logits, and the steps from them to the loss, are not hidden.
"""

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
    """A weight matrix or a convolution's filters, with the ops that apply the weight to data.

    Attributes:
        path: The weight's path in the model, such as `0.weight`.
        weight: The parameter itself.
        depth: How many layers come before the weight's first use.
        results: The result of each op that applies the weight. A recurrent layer may have several.
    """

    path: str
    weight: Tensor
    depth: int
    results: list[Tensor]


class Evidence:
    """The tape behind a loss, its layers and their gradients. The sets and dicts of tensors are keyed by `key_of`.

    Attributes:
        params: The model's parameters, by path.
        leaves: The leaves of the tape, the oldest first.
        results: The results on the tape, the oldest first.
        names: The paths of the model's tensors and modules.
        users: For each tensor, the results of the ops that take it as an input.
        layers: The layers, in the order of their first use.
        last_layer: For each result, the deepest layer that it comes from.
        hidden: The tensors that go on into a layer.
        classifiers: The results of the `log_softmax` and `cross_entropy` ops that are not hidden.
        grads: The gradients of the leaves, of the layers' results, and of the classifiers and their logits.
        class_losses: A tuple `(mean cross-entropy, number of classes, result)` for each classifier with known targets.
        has_learnt: Whether the loss is already well below that of guessing.
    """

    def __init__(self, model: Module, loss: Tensor) -> None:
        self.model = model
        self.loss = loss
        self.params = dict(model.named_parameters())
        self.leaves, self.results = read_tape("mg.diagnose", loss)
        self.names = Names([model])
        self.users: dict[int, list[Tensor]] = defaultdict(list)
        for result in self.results:
            for x in inputs_of(result):
                self.users[key_of(x)].append(result)

        self.layers: list[Layer] = []
        self.last_layer: dict[int, Layer] = {}
        self._layer_results: set[int] = set()
        self._find_layers()
        self.hidden: set[int] = set()
        for result in reversed(self.results):
            if key_of(result) in self._layer_results or key_of(result) in self.hidden:
                self.hidden.update(map(key_of, inputs_of(result)))

        self.classifiers = [x for x in self.results if op_of(x) in ("log_softmax", "cross_entropy")]
        self.classifiers = [x for x in self.classifiers if key_of(x) not in self.hidden]
        keep = [x for layer in self.layers for x in layer.results]
        keep += [*self.classifiers, *(inputs_of(x)[0] for x in self.classifiers)]
        self.grads = loss.backward(keep=keep, retain_graph=True) if loss.requires_grad else dict[int, Tensor]()
        self.class_losses = list(self._class_losses())
        # Guessing among n classes gives a cross-entropy of log(n). A network with under half the loss of guessing is
        # learning, however odd its units and gradients look.
        relative_losses = [entropy / math.log(classes) for entropy, classes, _ in self.class_losses]
        if not relative_losses:
            relative_losses = list(self._unexplained_variances())
        self.has_learnt = bool(relative_losses) and all(relative < 0.5 for relative in relative_losses)

    def _find_layers(self) -> None:
        """Fill in `layers`, `last_layer` and `_layer_results`, in one pass over the tape from its oldest op."""
        layers: dict[int, Layer] = {}
        for result in self.results:
            before = [self.last_layer[key_of(x)] for x in inputs_of(result) if key_of(x) in self.last_layer]
            last = max(before, key=lambda layer: layer.depth, default=None)
            # Views, copies and casts apply no weight, and are looked through: in `x @ weight.T`, a source is `weight`.
            sources = [] if only_moves(result) else [source_of(x) for x in inputs_of(result)]
            weights = [x for x in sources if id(x) in self.names.paths and isinstance(x, Parameter) and x.ndim > 1]
            # A layer needs data as well as a weight. This rules out a penalty such as `weight.square().sum()`.
            if weights and any(not isinstance(x, Parameter) and x.ndim for x in sources):
                weight = weights[0]
                new = Layer(self.names.paths[id(weight)][0], weight, last.depth + 1 if last else 0, [])
                layer = layers.setdefault(id(weight), new)
                layer.results.append(result)
                self._layer_results.add(key_of(result))
                # A weight that is used again keeps its first depth in `layers`, but the depth goes on counting.
                last = layer._replace(depth=new.depth)
            if last is not None:
                self.last_layer[key_of(result)] = last
        self.layers = list(layers.values())

    def gradient(self, tensor: Tensor) -> np.ndarray | None:
        """Return the gradient of the loss with respect to `tensor`, or None if it is not in `grads`."""
        return self.grads[tensor.id].numpy() if tensor.id in self.grads else None

    def output_gradient_norm(self, layer: Layer) -> float:
        """Return the norm of the gradient that arrives at a layer's output, over all the uses of the layer."""
        return math.hypot(*(norm_of(grad) for x in layer.results if (grad := self.gradient(x)) is not None))

    def place_of(self, result: Tensor) -> str:
        """Return the path of the module that holds the last layer before `result`, or an empty string."""
        layer = self.last_layer.get(key_of(result))
        return "" if layer is None else self.module_of(layer)

    def module_of(self, layer: Layer) -> str:
        """Return the path of the module that holds a layer's weight, or the weight's path if that is the model."""
        return (self.names.scope(layer.path) or (layer.path,))[-1]

    def _unexplained_variances(self) -> Iterator[float]:
        """Yield, for each `prediction - target` in the loss, the mean squared error divided by the targets' variance.

        The ratio is 1 for a model that always predicts the mean of the targets.
        """
        for result in self.results:
            if op_of(result) == "subtract" and key_of(result) not in self.hidden and result.size > 1:
                for target in inputs_of(result):
                    if target.requires_grad or target.shape != result.shape:
                        continue
                    variance = target.numpy().var()
                    if variance:
                        yield rms_of(result.numpy()) ** 2 / variance

    def _class_losses(self) -> Iterator[tuple[float, int, Tensor]]:
        """Yield `(mean cross-entropy, number of classes, result)` for each classifier whose targets can be recovered.

        The cross-entropy is computed afresh, so it does not depend on what the user's loss adds to it or multiplies it
        by.
        """
        for result in self.classifiers:
            node = node_of(result)
            assert node is not None
            if op_of(result) == "log_softmax":
                grad = self.gradient(result)
                log_probs = result.numpy()
                # The loss is `-sum(targets * log_probs)`, up to a factor, so its gradient here reveals the targets.
                targets = None if grad is None else -grad
                classes = result.shape[node.attrs.get("axis", -1)]
            else:
                logits = inputs_of(result)[0].numpy().astype(float)
                log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
                classes = logits.shape[-1]
                targets = self._targets(result, logits)
            if targets is not None and classes > 1 and targets.any() and (targets >= 0).all():
                yield float(-(targets * log_probs)[targets > 0].sum() / targets.sum()), classes, result

    def _targets(self, result: Tensor, logits: np.ndarray) -> np.ndarray | None:
        """Return the target probability of each class for a `cross_entropy` op, in the logits' shape, or None."""
        scores, *others = inputs_of(result)
        grad = self.gradient(scores)
        for x in others:
            if x.dtype.kind == "f" and x.shape == logits.shape:
                return x.numpy()
            if x.dtype.kind in "iu" and x.shape == logits.shape[:-1] and grad is not None:
                labels = x.numpy()
                # A row whose label is ignored has no gradient, and is left out. A row that is predicted with certainty
                # may have no gradient either, but it counts.
                is_counted = grad.any(-1) | (labels == logits.argmax(-1))
                return ((labels[..., None] == np.arange(logits.shape[-1])) & is_counted[..., None]).astype(float)
        return None

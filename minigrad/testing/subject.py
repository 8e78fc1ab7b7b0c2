"""The function that `gradcheck` examines, as a map from named float64 *variables* to one flat vector of outputs.

The variables are copies of the float inputs and of the modules' parameters. To check many outputs with one backward
pass, the outputs are multiplied by *weights* and added up. The weights are thus the incoming gradient of the outputs.

A second derivative is checked in the same way. The subject of order 2 is the function whose outputs are the gradients
of the subject of order 1, and so on.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np

from minigrad.autodiff.backward import gradients
from minigrad.autodiff.pruning import tape_between
from minigrad.core import Node, Tensor, float64, mode, tick, trees, using
from minigrad.core.errors import DTypeError
from minigrad.nn.layers import Embedding
from minigrad.nn.module import Module
from minigrad.nn.utils import hold_singular_vectors
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import as_tensor
from minigrad.ops.undo import Undo

# An array for each of some variables, by name: their gradients, or the amounts by which to shift them.
ByVariable = dict[str, np.ndarray]
Block = AbstractContextManager[Any]


class Subject:
    """`f(*inputs)`, on copies of the inputs. `changed` gives a variant that shares those copies.

    Attributes:
        variables: The tensors to differentiate with respect to, by a name such as "input 0" or "'0.weight'".
        held: For a variable with elements that get no gradient by design, a mask of those elements.
        order: The order of the derivative that is being checked.
        by_definition: Whether ops run by their definitions, rather than on kernels.
        sums_outputs: Whether each lower order adds its outputs up with weights of 1, rather than random weights.
        offset: A shift of the variables that applies to every evaluation.
    """

    def __init__(self, f: Callable[..., Any], inputs: Sequence[Any], input_names: Sequence[str] = ()) -> None:
        self._started_at = tick()
        self.variables: dict[str, Tensor] = {}
        self.held: ByVariable = {}
        self.order = 1
        self.by_definition = False
        self.sums_outputs = False
        self.offset: ByVariable = {}
        self._layers: list[Module] = []
        self._copies: dict[int, Any] = {}  # This is shared by all the deep copies, so that tied weights stay tied.
        self._f = self._copy("", f) if isinstance(f, Module) else f
        names = input_names or [f"input {position}" for position in range(len(inputs))]
        self._inputs = [
            trees.map_with_paths(self._copy, value, is_leaf=trees.is_settings, path=name)
            for name, value in zip(names, inputs)
        ]
        self._start = {name: variable.numpy() for name, variable in self.variables.items()}

    def changed(self, **attributes: Any) -> Self:
        variant = copy.copy(self)
        vars(variant).update(attributes)
        return variant

    def _copy(self, name: str, value: Any) -> Any:
        """Return what `f` gets for one leaf of the inputs, and add the variables that are in it."""
        if isinstance(value, Module):
            return self._copy_module(name, value)
        if isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f":
            self.variables[name] = Tensor(value, float64, requires_grad=True)
            return self.variables[name]
        return value

    def _copy_module(self, name: str, module: Module) -> Module:
        duplicate = copy.deepcopy(module, self._copies).astype(float64)
        names = {variable: known_name for known_name, variable in self.variables.items()}
        for path, parameter in duplicate.named_parameters():
            if parameter.requires_grad and parameter not in names:
                names[parameter] = f"'{path}' of {name}" if name else f"'{path}'"
                self.variables[names[parameter]] = parameter
        for layer in duplicate.modules():
            self._layers.append(layer)
            # As in PyTorch, spectral norm's gradient ignores its power iteration, and an embedding's its padding row.
            # Finite differences must ignore them too.
            hold_singular_vectors(layer)
            if isinstance(layer, Embedding) and layer.padding_idx is not None and layer.weight in names:
                mask = self.held.setdefault(names[layer.weight], np.zeros(layer.weight.shape, bool))
                mask[..., layer.padding_idx, :] = True
        return duplicate

    def point(self, name: str) -> np.ndarray:
        """Return the values of a variable at which the derivatives are taken."""
        return np.asarray(self._start[name] + self.offset.get(name, 0))

    @contextmanager
    def _evaluation(self, shifts: ByVariable) -> Iterator[None]:
        """Shift the variables, and afterwards undo all changes. So every evaluation sees the same random draws."""
        uses_kernels = mode.use_kernels and not self.by_definition
        # This is the tick, on the tape's clock, at which the outermost derivative began.
        differentiating = mode.differentiating or self._started_at
        with using(grad=True, use_kernels=uses_kernels, differentiating=differentiating), Undo() as undo:
            for layer in self._layers:
                undo.note_changing(layer)
            for name in {*shifts, *self.offset}:
                self.variables[name].assign(self.point(name) + shifts.get(name, 0))
            yield

    def _run(self) -> dict[str, Tensor]:
        """Return the outputs of this order, on the tape, by a name for messages."""
        outputs: dict[str, Tensor] = {}

        def add_output(path: str, leaf: Any) -> None:
            tensor = as_tensor(leaf)
            if tensor.dtype.kind == "f":
                outputs[f"output {path}" if path else "the output"] = tensor

        trees.map_with_paths(add_output, self._f(*self._inputs))
        for order in range(1, self.order):
            size = sum(out.size for out in outputs.values())
            weights = np.ones(size) if self.sums_outputs else random_weights(size, seed=order)
            grads = self._pull_back(outputs, weights, create_graph=True)
            outputs = {f"the gradient of {name}": grad for name, grad in grads.items()}
        return outputs

    def _pull_back(self, outputs: dict[str, Tensor], weights: np.ndarray, create_graph: bool) -> dict[str, Tensor]:
        seeds = []
        start = 0
        for out in outputs.values():
            if out.requires_grad:
                seed = weights[start : start + out.size].reshape(out.shape)
                seeds.append((out, as_tensor(seed, out.dtype, out.device)))
            start += out.size
        with using(grad=create_graph):
            found = gradients(seeds)
            return {name: found[x] if x in found else zeros_like(x) for name, x in self.variables.items()}

    def outputs(self, shifts: ByVariable | None = None, observer: Block | None = None) -> dict[str, np.ndarray]:
        """Return each output's values, with the variables shifted. `observer` is an interpreter to run under."""
        with self._evaluation(shifts or {}), observer or nullcontext():
            return {name: out.numpy() for name, out in self._run().items()}

    def values(self, shifts: ByVariable | None = None) -> np.ndarray:
        """Return all the outputs as one flat vector."""
        return np.concatenate([out.ravel() for out in self.outputs(shifts).values()])

    def gradients(self, weights: np.ndarray, observer: Block | None = None) -> ByVariable:
        """Return the tape's gradients of `weights @ values()`. The backward pass runs under `observer`, if given."""
        with self._evaluation({}):
            outputs = self._run()
            with observer or nullcontext():
                grads = self._pull_back(outputs, weights, create_graph=False)
            return {name: grad.numpy() for name, grad in grads.items()}

    def require_float64_outputs(self) -> None:
        """Raise unless the function has float outputs, and computes them from the variables in float64 throughout."""
        with self._evaluation({}):
            outputs = list(self._run().values())
        if not outputs:
            raise ValueError("gradcheck needs a function that returns float tensors.")
        nodes, _ = tape_between(list(self.variables.values()), outputs, self._started_at)
        for node in nodes:
            if isinstance(node, Node) and node.output.dtype != float64:
                raise DTypeError(
                    f"The function computes {node.primitive.name} in float32, which is too coarse for finite "
                    "differences.",
                    "Pass each module that it uses as an input, so that gradcheck can copy it to float64.",
                )


def random_weights(size: int, seed: int = 0) -> np.ndarray:
    """Return weights that all differ, so that errors cannot cancel. A weight near 1 would hide an ignored `g`."""
    rng = np.random.default_rng(seed)
    return rng.uniform(1.25, 2.5, size) * rng.choice([-1, 1], size)


def jittered(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the values moved a little at random. Each keeps its sign, and a zero becomes a small positive number."""
    noise = rng.uniform(0.05, 0.2, values.shape)
    return np.where(values == 0, noise, values * (1 - noise))


def unit(shape: tuple[int, ...], position: int) -> np.ndarray:
    """Return zeros with a 1 at one flat position."""
    array = np.zeros(shape)
    array.flat[position] = 1
    return array

"""The checks of lab 9. The right answers come from minigrad."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

import minigrad as mg
from checks.comparing import expect, require, trying
from checks.derivatives import DEVICE, OFF_THE_TAPE, check_function, data_of, in_minigrad, tensor
from checks.lab05 import module_with
from engine import attention
from engine.convolution import take
from engine.nn import Linear, Module
from engine.tensors import Tensor
from milestones import lab09
from minigrad.nn import functional as F

causal = partial(F.scaled_dot_product_attention, is_causal=True)


def their_norm(x: mg.Tensor, eps: float = 1e-5) -> mg.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def check_9_1(rng: Generator) -> None:
    hint = "the result is (x - mean) / sqrt(variance + eps), where both statistics are over the last axis."
    advice = "the mean and the variance depend on x too. Compute them with tensor ops, and not from `.data`."
    eps = rng.uniform(0.1, 0.3)  # a large eps makes its place in the formula matter
    for shape in [(4, 4), (2, 3, 5)]:
        x = rng.normal(size=shape)
        centred, variance = x - x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
        suspects = {
            "eps belongs under the square root.": centred / (np.sqrt(variance) + eps),
            "the argument eps is not used.": centred / np.sqrt(variance),
            "eps is fixed at 1e-5. Use the argument.": centred / np.sqrt(variance + 1e-5),
            "the square root is missing.": centred / (variance + eps),
            "the variance divides by n - 1. Here it is a plain mean.": (
                centred / np.sqrt(x.var(-1, keepdims=True, ddof=1) + eps)
            ),
            "the statistics are over the examples, and not the last axis.": (x - x.mean(0)) / np.sqrt(x.var(0) + eps),
        }
        yours, reference = partial(attention.layer_norm, eps=eps), partial(their_norm, eps=eps)
        check_function(rng, "layer_norm", yours, reference, {"x": x}, hint, suspects, gradient_hint=advice)


def check_9_2(rng: Generator) -> None:
    hint = "the result is softmax(query @ key.mT / sqrt(features) + mask) @ value, and the mask is -inf on the future."
    for shape in [(4, 3), (2, 3, 5, 4)]:
        q, k = rng.normal(size=(2, *shape))
        v = rng.normal(size=(*shape[:-1], 2))  # a value need not have as many features as a query
        time, features = shape[-2:]
        past = np.tri(time, dtype=bool)
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(features)
        softmax = partial(in_minigrad, partial(F.softmax, axis=-1))
        suspects = {
            "the scores are not divided by sqrt(features).": in_minigrad(partial(causal, scale=1.0), q, k, v),
            "the scores are divided by `features`, and not by its square root.": (
                in_minigrad(partial(causal, scale=1 / features), q, k, v)
            ),
            "the scores are scaled by the size of a value, and not that of a query.": (
                in_minigrad(partial(causal, scale=0.5**0.5), q, k, v)
            ),
            "there is no mask, so each position sees the future.": softmax(scores) @ v,
            "the mask hides the past, and not the future.": softmax(np.where(past.T, scores, -np.inf)) @ v,
            "a score of 0 still gets a weight. The future needs scores of -inf.": softmax(scores * past) @ v,
            "the mask comes after the softmax, so the weights no longer add up to 1.": (softmax(scores) * past) @ v,
            "the queries and the keys are swapped.": in_minigrad(causal, k, q, v),
        }
        with trying(f"Calling causal_attention with query.shape={shape}", hint):
            result = attention.causal_attention(tensor(q), tensor(k), tensor(v))
        if isinstance(result, Tensor):
            advice = "the mask hides the diagonal too, or holds +inf or 0 * inf. Or the weights are still logarithms."
            require(np.isfinite(result.data).all(), "The result of causal_attention has NaN or infinity.", advice)
        arrays = {"query": q, "key": k, "value": v}
        check_function(rng, "causal_attention", attention.causal_attention, causal, arrays, hint, suspects)


def their_linear(layer: Linear, x: mg.Tensor) -> mg.Tensor:
    return F.linear(x, mg.tensor(layer.weight.data, "float64"), mg.tensor(layer.bias.data, "float64"))


def their_attention(layer: attention.SelfAttention, x: mg.Tensor, heads: int, projects: bool = True) -> mg.Tensor:
    """Run one head after another, each on its own slice of the features."""
    slices = [mg.split(their_linear(linear, x), heads, axis=-1) for linear in (layer.query, layer.key, layer.value)]
    joined = mg.concatenate([causal(q, k, v) for q, k, v in zip(*slices)], axis=-1)
    return their_linear(layer.output, joined) if projects else joined


def randomise(module: Module, rng: Generator) -> None:
    """Give every parameter random values, since a bias of zeros would hide a mistake."""
    for param in module.parameters():
        param.data = rng.normal(size=param.shape) / 2
        param.device = DEVICE


def require_gradients(module: Module, out: Tensor) -> None:
    grads = (out * out).sum().backward()
    problem = "The result is right, but a parameter gets no gradient."
    require(all(param.id in grads.by_id for param in module.parameters()), problem, OFF_THE_TAPE)


def check_9_3(rng: Generator) -> None:
    hints = {
        1: "project x to queries, keys and values, attend, and apply `self.output`.",
        3: "split the *last* axis among the heads, and transpose the heads in front of time. Afterwards undo both.",
    }
    for heads, hint in hints.items():
        layer, x = attention.SelfAttention(6, heads, rng), rng.normal(size=(2, 4, 6))
        randomise(layer, rng)
        reference = partial(their_attention, layer, heads=heads)
        suspects = {
            "`self.output` is not applied.": in_minigrad(partial(reference, projects=False), x),
            "the features are not split among the heads.": in_minigrad(partial(reference, heads=1), x),
        }
        check_function(rng, f"SelfAttention(heads={heads})", layer, reference, {"x": x}, hint, suspects)
        require_gradients(layer, layer(tensor(x)))


def their_model(model: attention.LanguageModel, tokens: np.ndarray, without: str = "") -> np.ndarray:
    """Return the model's logits, computed in minigrad. `without` names a piece to leave out, as a mistake would."""

    def norm(name: str, x: mg.Tensor) -> mg.Tensor:
        return x if without == name else their_norm(x)

    def residual(name: str, x: mg.Tensor, change: mg.Tensor) -> mg.Tensor:
        return change if without == name else x + change

    x = mg.tensor(model.token_embedding.data[tokens], "float64")
    if without != "the position embedding":
        x = x + mg.tensor(model.position_embedding.data[: tokens.shape[1]], "float64")
    attended = their_attention(model.attention, norm("the layer norm before the attention", x), model.attention.heads)
    x = residual("the residual connection around the attention", x, attended)
    first, _, second = model.mlp.layers
    assert isinstance(first, Linear) and isinstance(second, Linear)
    hidden = mg.relu(their_linear(first, norm("the layer norm before the MLP", x)))
    x = residual("the residual connection around the MLP", x, their_linear(second, hidden))
    return their_linear(model.readout, norm("the layer norm before the readout", x)).numpy()


def check_9_4(rng: Generator) -> None:
    model = attention.LanguageModel(vocabulary=7, context=5, width=6, heads=2, rng=rng)
    randomise(model, rng)
    pieces = [
        "the position embedding",
        *(f"the layer norm before the {part}" for part in ("attention", "MLP", "readout")),
        *(f"the residual connection around the {part}" for part in ("attention", "MLP")),
    ]
    hints = {
        5: "follow the four lines in the lab's text. A residual connection adds the x from *before* the norm.",
        3: "a text may be shorter than the context, so take only the first `time` position embeddings.",
    }
    for time, hint in hints.items():
        tokens = rng.integers(0, 7, (2, time))
        what = f"LanguageModel with tokens.shape={tokens.shape}"
        with trying(f"Calling {what}", hint):
            logits = model(tokens)
        suspects = {f"{piece} is missing.": their_model(model, tokens, without=piece) for piece in pieces}
        expect(f"The result of {what}", data_of(what, logits), their_model(model, tokens), hint, suspects)
        require_gradients(model, logits)


def check_9_5(rng: Generator) -> None:
    tokens, table = np.stack([rng.permutation(6)[:5] for _ in range(3)]), rng.normal(size=(6, 6))

    def yours(table: Tensor) -> Tensor:
        def forward(given: np.ndarray) -> Tensor:
            """A model whose logits depend on just the latest token."""
            problem = f"For tokens of the shape {tokens.shape}, the model is given the shape {np.shape(given)}."
            hint = "nothing follows the last token, so give the model all the tokens of each row but that one."
            require(np.shape(given) == (3, 4), problem, hint)
            return take(table, given)

        return attention.next_token_loss(module_with(forward=forward), tokens)

    def loss_for(inputs: np.ndarray, targets: np.ndarray) -> Callable[[mg.Tensor], mg.Tensor]:
        return lambda table: F.cross_entropy(table[inputs.ravel()], targets.ravel())

    earlier, later = tokens[:, :-1], tokens[:, 1:]
    suspects = {
        "the targets are not shifted, so the model only learns to copy.": in_minigrad(
            loss_for(earlier, earlier), table
        ),
        "the inputs and the targets are swapped.": in_minigrad(loss_for(later, earlier), table),
    }
    hint = "`cross_entropy` needs logits of the shape (examples, classes), so merge batch and time, in the targets too."
    check_function(rng, "next_token_loss", yours, loss_for(earlier, later), {"logits": table}, hint, suspects)


def check_9_6(rng: Generator) -> None:
    accuracy = lab09.run(rng)
    require(accuracy >= 0.95, f"{accuracy:.1%} of the answers are right, and not 95%.", "a layer is wrong somewhere.")
